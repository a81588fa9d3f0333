"""Validate observed data from arrays or a table, and build a `Sample`."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import numpy as np

from catebench.data.covariates import Covariates, as_pandas, clean_label, factorize_labels, infer_schema
from catebench.errors import UserError
from catebench.types import Array, ColumnSchema, Sample, make_read_only

BOOLEAN_LABELS = dict.fromkeys(("0", "false", "no", "off"), "0") | dict.fromkeys(("1", "true", "yes", "on"), "1")
"""The spellings of 0 and 1. YAML reads each of the words as a boolean."""

_MAX_LISTED_LABELS = 8
_MAX_TYPO_ROWS = 5  # a label on fewer rows, and similar to an arm's label, is a typo
_TEST_LEVEL = 1e-4  # one-sided probability of rejecting a true propensity
_RELATIVE_TOLERANCE = 0.05  # deviations below this fraction of the smaller arm pass at any sample size
# Cross-fitting doubles the null variance of cov(e, w), since each pair of rows enters it twice. This is the normal
# quantile at 0.001 times sqrt(2).
_SLOPE_CRITICAL_VALUE = 4.37


def as_sample(
    X: Any,
    w: Any,
    y: Any,
    *,
    weights: Any = None,
    clusters: Any = None,
    propensity: Any = None,
    control: Any = None,
    treated: Any = None,
) -> tuple[Sample, Covariates]:
    """Validate array or DataFrame input. Return the sample, and the covariates that encode new rows.

    ``w`` is 0/1, true/false or yes/no, or else ``control`` and ``treated`` name its labels. If they select two of
    several arms, the sample holds only the rows that `encode_arms` selects.
    """
    require_aligned(X=X, w=w, y=y, weights=weights, clusters=clusters, propensity=propensity)
    covariates = Covariates.from_table(X := as_pandas(X))
    encoded = covariates.encode(X)
    arms = encode_arms(_as_label_column("w", w, len(encoded)), control, treated)
    sample = build_sample(encoded, covariates, infer_schema(X, encoded), arms, y, propensity, weights, clusters)
    return sample, covariates.fit_bounds(sample.X)


def build_sample(
    X: Array,
    covariates: Covariates,
    schema: Sequence[ColumnSchema],
    arms: Array,
    y: Any,
    propensity: Any = None,
    weights: Any = None,
    clusters: Any = None,
) -> Sample:
    """Build a read-only sample from encoded ``X`` and ``arms``, excluding the rows where ``arms`` is NaN.

    With several treated arms, ``propensity`` is a list with an entry for each, and each contrast checks its own.
    """
    row_count, in_arms, has_several_arms = len(X), ~np.isnan(arms), np.nanmax(arms) > 1
    if propensity is not None and has_several_arms:
        propensity = np.column_stack([validate_propensity(values, row_count) for values in propensity])
    elif propensity is not None:
        propensity = validate_propensity(propensity, row_count)
    sample = Sample(
        X,
        arms,
        _validate_outcome(y, row_count),
        covariates.names,
        tuple(covariates.categories),
        weights=None if weights is None else _validate_weights(weights, row_count),
        clusters=None if clusters is None else _encode_clusters(_as_label_column("clusters", clusters, row_count)),
        propensity=propensity,
        schema=tuple(schema),
    )
    sample = sample if in_arms.all() else sample.take(in_arms)
    if not has_several_arms:
        require_plausible_propensity(sample)
    return make_read_only(replace(sample, binary=bool(np.isin(sample.y, (0, 1)).all())))


def as_two_arm_sample(X: Any, w: Any, y: Any, **design: Any) -> tuple[Sample, Covariates]:
    """As `as_sample`, with an error message for callers that have no ``control`` parameter."""
    import pandas as pd

    values = as_pandas(w)
    if np.ndim(values) in (1, 2) and np.size(values) and parse_booleans(column := pd.Series(np.ravel(values))) is None:
        labels = column.dropna().unique().tolist()
        listing = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS])) + ", ..." * (len(labels) > _MAX_LISTED_LABELS)
        raise UserError(
            f"The treatment must be 0/1, true/false or yes/no, but holds {listing}. Keep the rows of two arms, and "
            "code the control as 0 and the treated as 1."
        )
    return as_sample(X, w, y, **design)


def require_aligned(**inputs: Any) -> None:
    """Reject pandas inputs whose indexes differ, since rows are matched by position."""
    indexed = {name: value.index for name, value in inputs.items() if hasattr(value, "iloc")}
    first = next(iter(indexed), "")
    for name, index in indexed.items():
        if not index.equals(indexed[first]):
            raise UserError(f"{first} and {name} have different indexes, so their rows may not match. Align them.")


def as_finite_array(name: str, values: Any, row_count: int) -> Array:
    """Convert ``values`` to finite floats of shape (row_count,)."""
    column = _as_column(name, values, row_count)
    try:
        if column.dtype.kind in "mMc":
            raise TypeError(f"found {column.dtype}")
        array = column.to_numpy(dtype=float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} must hold numbers: {error}.") from None
    if (invalid := np.flatnonzero(~np.isfinite(array))).size:
        raise UserError(f"{name} has {invalid.size} missing or infinite values, the first at position {invalid[0]}.")
    return array


def parse_booleans(column: Any) -> Array | None:
    """Convert true/false or yes/no to 1 and 0, with NaN for missing values. Return None for any other Series."""
    if column.nunique() > 10 * len(BOOLEAN_LABELS):
        return None
    codes, labels = factorize_labels(column, case_sensitive=False)
    if not BOOLEAN_LABELS.keys() >= set(labels):
        return None
    return np.array([*map(BOOLEAN_LABELS.get, labels), np.nan], dtype=float)[codes]


def encode_arms(
    column: Any, control: Any = None, treated: Any = None, prefix: str = "", case_sensitive: bool | None = None
) -> Array:
    """Encode a Series as 0 for control, 1 for treated, and NaN for a missing value or another arm.

    If ``treated`` is a tuple, its arms are 1, 2, and so on. Error messages prepend ``prefix`` to the parameter names
    ``control`` and ``treated``.
    """
    codes, labels = factorize_labels(column, case_sensitive)
    arm_labels = np.array([*(BOOLEAN_LABELS.get(label.casefold(), label) for label in labels), ""], dtype=object)
    counts = np.bincount(codes[codes >= 0], minlength=len(labels))
    present = set(arm_labels[:-1])
    listing = ", ".join(
        f"{labels[code]!r} ({counts[code]:,} rows)"
        if counts[code] > 1
        else f"{labels[code]!r} (only row {column.index[np.argmax(codes == code)]})"
        for code in np.argsort(-counts, kind="stable")[:_MAX_LISTED_LABELS]
    )
    more = f" and {len(labels) - _MAX_LISTED_LABELS:,} more" if len(labels) > _MAX_LISTED_LABELS else ""
    description = f"The treatment {column.name!r} holds {listing or 'no values'}{more}"

    configured = [control, *(treated if isinstance(treated, tuple) else [treated])]
    named = {arm: clean_label(value) for arm, value in enumerate(configured) if value is not None}
    for arm, label in named.items():
        named[arm] = label if label in present else BOOLEAN_LABELS.get(label.casefold(), label.casefold())
    if len(present) < 2:
        raise UserError(f"{description}, but it must hold both control and treated rows.")
    for arm, label in named.items():
        if label not in present:
            key = "treated" if arm else "control"
            raise UserError(f"{description}, so {prefix}{key} must be one of these, not {configured[arm]!r}.")
    if len(set(named.values())) < len(named):
        raise UserError(f"{prefix}control and {prefix}treated must be different arms. {description}.")
    if len(present) != len(configured) > len(named):
        list_hint = f" For several treated arms, list them: '{prefix}treated=[A,B]'." if prefix else ""
        raise UserError(
            f"{description}. Select two arms with {prefix}control and {prefix}treated, or correct an invalid value."
            f"{list_hint}"
            if len(configured) == 2
            else f"{description}. Name the control with {prefix}control=LABEL, and omit it from {prefix}treated."
        )
    if not named and present != {"0", "1"}:
        raise UserError(f"{description}. Name the control with {prefix}control=LABEL.")
    others = sorted(present - set(named.values()))
    selected = [named[arm] if arm in named else others.pop(0) for arm in range(len(configured))]
    for label, count in zip(arm_labels, counts, strict=False):
        if label in others and count < _MAX_TYPO_ROWS and (matches := get_close_matches(label, selected, cutoff=0.8)):
            raise UserError(f"{description}. {label!r} looks like a typo for {matches[0]!r}: correct it.")
    return np.select([arm_labels == label for label in selected], np.arange(len(selected), dtype=float), np.nan)[codes]


def validate_propensity(propensity: Any, row_count: int) -> Array:
    """Validate a known propensity, given as a scalar or with shape (row_count,)."""
    e = as_finite_array(
        "propensity", np.full(row_count, propensity) if np.ndim(propensity) == 0 else propensity, row_count
    )
    if (invalid := e[(e <= 0) | (e >= 1)]).size:
        raise UserError(f"A propensity must lie strictly between 0 and 1, and not be in percent: found {invalid[0]:g}.")
    return e


def require_plausible_propensity(sample: Sample) -> None:
    """Raise `UserError` if the treatments contradict the mean or the direction of ``sample.propensity``.

    Calibration is not tested, because out-of-fold estimates are noisy and would fail that test.
    """
    if (e := sample.propensity) is None:
        return
    if _has_wrong_mean(sample, e):
        raise UserError(
            f"The stated propensity averages {sample.mean(e):.3g}, but {sample.mean(sample.w):.1%} of the rows are "
            "treated. It must be the probability of treatment within the two chosen arms: 0.5 for any two equal arms."
        )
    if _has_negative_slope(sample, e):
        is_high = e > sample.mean(e)
        high, low = (sample.mean(sample.w * mask) / sample.mean(mask) for mask in (is_high, ~is_high))
        raise UserError(
            f"Rows with a higher stated propensity are treated less often ({high:.1%} against {low:.1%}). "
            "It must be each row's probability of treatment, not of control."
        )


def _has_wrong_mean(sample: Sample, e: Array) -> bool:
    """Run a binomial test of the treated fraction against the mean of ``e``, at the effective sample size."""
    from scipy.special import betainc

    expected, fraction = float(sample.mean(e)), float(sample.mean(sample.w))
    # var(e) - cov(e, w) is 0 for a true propensity, and the noise variance for an estimate. Noise on the logit scale
    # shifts the mean: an overfitted classifier underpredicts a rare arm.
    noise_sd = np.sqrt(max(float(sample.mean((e - expected) * (e - sample.w))), 0))
    tolerance = max(_RELATIVE_TOLERANCE * min(expected, 1 - expected), min(noise_sd, fraction, 1 - fraction))
    if abs(fraction - expected) <= tolerance:
        return False
    variance = _estimate_mean_variance(sample, np.sqrt(e * (1 - e)), sample.w - e - fraction + expected)
    effective_size = expected * (1 - expected) / variance
    if fraction < expected:
        expected, fraction = 1 - expected, 1 - fraction
    return bool(betainc(fraction * effective_size, (1 - fraction) * effective_size + 1, expected) < _TEST_LEVEL)


def _has_negative_slope(sample: Sample, e: Array) -> bool:
    """Run a one-sided score test of cov(e, w) = 0, which holds even for an estimate that is pure noise."""
    mean, fraction = float(sample.mean(e)), float(sample.mean(sample.w))
    e_centered, w_centered = e - mean, sample.w - fraction
    e_variance, covariance = sample.mean(e_centered**2), sample.mean(e_centered * w_centered)
    # A nearly constant e is harmless, and a leave-one-out mean has a correlation of -1 with w.
    if covariance >= 0 or np.sqrt(e_variance) <= _RELATIVE_TOLERANCE * min(mean, 1 - mean):
        return False
    residuals = w_centered - covariance / e_variance * e_centered
    variance = _estimate_mean_variance(sample, e_centered * np.sqrt(fraction * (1 - fraction)), e_centered * residuals)
    return bool(covariance < -_SLOPE_CRITICAL_VALUE * np.sqrt(variance))


def _estimate_mean_variance(sample: Sample, null_sd: Array, residuals: Array) -> float:
    """Estimate the variance of a weighted mean from its terms' signed null SDs and, across clusters, residuals."""
    from scipy.special import ndtri, stdtrit

    weights = sample.get_weight_fractions()
    variance = float(np.sum((weights * null_sd) ** 2))
    if sample.clusters is None:
        return variance
    _, codes, sizes = np.unique(sample.clusters, return_inverse=True, return_counts=True)
    if not (np.bincount(codes, sample.w) % sizes).any():  # treatment is assigned by cluster
        return float(np.sum(np.bincount(codes, weights * null_sd) ** 2))
    if (degrees_of_freedom := len(sizes) - 1) == 0:
        return variance
    robust_variance = np.sum(np.bincount(codes, weights * residuals) ** 2) * len(sizes) / degrees_of_freedom
    return max(variance, robust_variance * (stdtrit(degrees_of_freedom, _TEST_LEVEL) / ndtri(_TEST_LEVEL)) ** 2)


def _as_column(name: str, values: Any, row_count: int) -> Any:
    """Convert ``values`` to a Series of length ``row_count``, indexed by position."""
    import pandas as pd

    if np.shape(values := as_pandas(values)) not in ((row_count,), (row_count, 1)):
        raise UserError(
            f"{name} must hold one value for each of the {row_count} rows, not the shape {np.shape(values)}."
        )
    return pd.DataFrame(values).iloc[:, 0].reset_index(drop=True).rename(name)


def _as_label_column(name: str, values: Any, row_count: int) -> Any:
    column = _as_column(name, values, row_count)
    is_missing = column.isna() if column.dtype.kind in "biuf" else factorize_labels(column, False)[0] < 0
    if (invalid := np.flatnonzero(is_missing)).size:
        raise UserError(f"{name} has {invalid.size} missing values, the first at position {invalid[0]}.")
    return column


def _validate_outcome(y: Any, row_count: int) -> Array:
    column = _as_column("y", y, row_count)
    binary = None if column.dtype.kind in "biuf" else parse_booleans(column)
    return as_finite_array("y", column if binary is None else binary, row_count)


def _encode_clusters(column: Any) -> Array:
    """Assign codes in order of appearance, which is the same for numeric and text labels."""
    import pandas as pd

    is_exact = column.dtype.kind in "biu" or (column.dtype.kind == "f" and column.abs().max() < 2**53)
    return pd.factorize(column if is_exact else factorize_labels(column)[0])[0]


def _validate_weights(weights: Any, row_count: int) -> Array:
    values = as_finite_array("weights", weights, row_count)
    if values.min() <= 0:
        raise UserError(f"Weights must be above 0: found {values.min():g}. Remove the rows that should not count.")
    return values
