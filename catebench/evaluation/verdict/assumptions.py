"""Checks of the verdict's assumptions that run before any candidate is fitted."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtr, stdtr
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from catebench.errors import UserError
from catebench.types import Array, Sample

_ARMS = ("control", "treated")
_MIN_UNITS = 5  # in each arm; benchmarks/assumption_checks.py simulates the t interval at this limit
_MIN_EVENTS = 3  # an arm that expects 3 events has none, and so no estimated variance, in 5% of samples
_BALANCE_LEVEL = 0.003  # family-wise
_BALANCE_TOLERANCE = 0.1  # of min(e, 1 - e); at e = 0.5, a standardized mean difference of about 0.1
_QUANTILES = (0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98)
_MAX_LEVELS = 30
_MAX_SEPARATION_ROWS = 20_000
_MIN_EXCEPTIONS, _MIN_EXCEPTION_FRACTION = 50, 0.05  # the fraction is of the smaller arm
_MIN_COPY_FRACTION = 0.05
_OVERLAP_REMEDY = (
    "No effect can be estimated without similar rows in both arms. Add such rows, or use data.exclude for a covariate "
    "that is measured after treatment. Assignment at a threshold needs a regression discontinuity analysis."
)


def check_assumptions(sample: Sample) -> None:
    """Raise `UserError` if ``sample`` contradicts an assumption of the verdict.

    Parameters
    ----------
    sample : Sample
        All rows of the table. It is checked for effective units, events, duplicate rows, and either covariate balance
        (if ``sample.propensity`` is known) or overlap (if it is not).
    """
    _check_effective_units(sample)
    _check_events(sample)
    if sample.propensity is None:
        _check_overlap(sample)
    _check_duplicates(sample)
    if sample.propensity is not None:
        _check_balance(sample, sample.propensity)


def count_effective_units(sample: Sample) -> tuple[float, float]:
    """Compute Kish's effective number of clusters, or of rows if there are no clusters.

    Returns
    -------
    control, treated : float
        (sum of t)^2 / (sum of t^2), where t is a unit's total weight within the arm.
    """
    return _count_units(sample, sample.w == 0), _count_units(sample, sample.w == 1)


def find_overlap_rows(sample: Sample, e: Array) -> Array:
    """Exclude each tail of the propensity in which an arm has under 1% of its overall frequency.

    Parameters
    ----------
    sample : Sample
    e : ndarray of shape (rows,)
        The unclipped out-of-fold propensity. Only its order is used, because regularization keeps it from 0 and 1.

    Returns
    -------
    ndarray of bool, of shape (rows,)
        The rows to keep. `UserError` is raised if they are too few for any claim.
    """
    mask, units = np.ones(len(sample), dtype=bool), _get_unit_codes(sample)
    for in_arm, score in ((sample.w == 1, e), (sample.w == 0, -e)):
        _, ranks, counts = np.unique(score, return_inverse=True, return_counts=True)
        tail_fraction = counts.cumsum()[:-1] / len(sample)
        arm_fraction = np.bincount(ranks, in_arm).cumsum()[:-1] / in_arm.sum()
        unit_count = np.count_nonzero(np.bincount(units[in_arm]))
        # The left side is -log P(no unit in the tail) under randomization. Its limit grows with the sample, since
        # the extreme tail of any unbounded logit lacks an arm.
        is_large = -unit_count * np.log1p(-tail_fraction) >= max(20, 2.2 * np.sqrt(unit_count))
        if (is_absent := is_large & (arm_fraction <= 0.01 * tail_fraction)).any():
            mask &= ranks > np.argmax(np.where(is_absent, 0.1 * tail_fraction - arm_fraction, -np.inf))
    control, treated = (_count_units(sample, mask & (sample.w == arm)) for arm in (0, 1))
    if not mask.all() and min(control, treated) < 2 * _MIN_UNITS:
        raise UserError(
            f"The covariates determine the treatment in {(~mask).sum():,} of {len(sample):,} rows, which leaves "
            f"{control:.0f} control and {treated:.0f} treated effective units. {_OVERLAP_REMEDY}"
        )
    return mask


def _get_weights(sample: Sample) -> Array:
    return np.ones(len(sample)) if sample.weights is None else sample.weights / sample.weights.max()


def _get_unit_codes(sample: Sample) -> Array:
    return np.arange(len(sample)) if sample.clusters is None else _factorize(sample.clusters)


def _get_column_name(sample: Sample, index: int) -> str:
    return repr(sample.columns[index]) if sample.columns else f"column {index}"


def _factorize(values: Array) -> Array:
    """Assign codes in order of appearance, with one code for NaN."""
    import pandas as pd

    return pd.factorize(values, use_na_sentinel=False)[0]


def _split_units(units: Array) -> Array:
    """Select the rows of a reproducible random half of the units."""
    return (np.random.RandomState(0).permutation(units.max() + 1) % 2 == 0)[units]


def _count_units(sample: Sample, mask: Array) -> float:
    totals = np.bincount(_get_unit_codes(sample)[mask], _get_weights(sample)[mask])
    return float(totals.sum() ** 2 / (totals @ totals)) if mask.any() else 0.0


def _check_effective_units(sample: Sample) -> None:
    for arm, count in enumerate(count_effective_units(sample)):
        if round(count, 6) >= _MIN_UNITS:
            continue
        in_arm, remedy = sample.w == arm, "Use more rows."
        if in_arm.sum() >= _MIN_UNITS:
            totals = np.bincount(_get_unit_codes(sample)[in_arm], _get_weights(sample)[in_arm])
            unit, action = "cluster", "Use more clusters, or check data.cluster"
            if sample.clusters is None:
                unit, action = "row", "Correct or cap the largest values of data.weight"
            remedy = f"One {unit} has {totals.max() / totals.sum():.0%} of the arm's weight. {action}."
        raise UserError(
            f"The {in_arm.sum():,} {_ARMS[arm]} rows count as {count:.1f} effective units (Kish), and an interval "
            f"needs {_MIN_UNITS} in each arm. {remedy}"
        )


def _check_events(sample: Sample) -> None:
    """Require events in each arm, either observed or expected at the pooled rate. An event differs from the median."""
    median = np.quantile(sample.y, 0.5, method="lower") + 0.0  # never -0
    masks = [(sample.y != median) & (sample.w == arm) for arm in (0, 1)]
    events, units = np.array([_count_units(sample, mask) for mask in masks]), np.array(count_effective_units(sample))
    if (np.maximum(events, events.sum() * units / units.sum()).round(6) < _MIN_EVENTS).any():
        control, treated = sample.get_arm_sizes()
        is_plain = sample.weights is None and sample.clusters is None
        effective = "" if is_plain else f" ({events[0]:.1f} and {events[1]:.1f} effective units)"
        raise UserError(
            f"Too few events: the outcome differs from {median:g} in {masks[0].sum():,} of {control:,} control rows "
            f"and {masks[1].sum():,} of {treated:,} treated rows{effective}. Each arm needs {_MIN_EVENTS}, observed or "
            "expected at the pooled rate. Use more rows, or a more frequent data.outcome."
        )


def _check_duplicates(sample: Sample) -> None:
    """Refuse more identical rows in different units than discrete columns explain."""
    patterns = np.zeros(len(sample), dtype=np.int64)
    for column in (*sample.X.T, _get_weights(sample)):
        patterns = _factorize(patterns * len(sample) + _factorize(column))
        if patterns.max() == len(sample) - 1:
            return
    responses = _factorize(2 * _factorize(sample.y) + sample.w)
    groups = _factorize(patterns * len(sample) + responses)
    _, rows = np.unique(groups * len(sample) + _get_unit_codes(sample), return_index=True)  # copies in a unit are one
    rows = np.random.RandomState(0).permutation(rows)
    patterns, responses, groups, w, y = (values[rows] for values in (patterns, responses, groups, sample.w, sample.y))
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    is_replicated = len(sizes) >= 20 and np.gcd.reduce(sizes) > 1
    # Covariates that repeat by chance also occur with another treatment or outcome.
    is_matched = np.bincount(patterns)[patterns[first_rows]] > sizes
    match_probability = 1 - (np.bincount(responses)[responses[first_rows]] / len(rows)) ** sizes
    for arm in (0, 1):
        is_repeated = (sizes > 1) & (w[first_rows] == arm)
        copy_count, expected = (sizes[is_repeated] - 1).sum(), match_probability[is_repeated].sum()
        if copy_count < max(10, _MIN_COPY_FRACTION * (w == arm).sum()):
            continue
        is_unmatched = expected >= 10 and is_matched[is_repeated].sum() < 0.2 * expected
        if is_replicated or is_unmatched or _has_copied_outcomes(patterns[w == arm], y[w == arm]):
            control, treated = ((sizes[w[first_rows] == code] - 1).sum() for code in (0, 1))
            raise UserError(
                f"{control:,} control and {treated:,} treated rows of {len(sample):,} are copies of other rows, more "
                "than chance explains, as after resampling or appending a file twice. Copies leak across folds. "
                "Remove them, or give the copies of a row one id in data.cluster."
            )


def _has_copied_outcomes(patterns: Array, y: Array) -> bool:
    """Test whether rows with equal continuous outcomes share covariates far more often than rows with adjacent ones."""
    order = np.argsort(y, kind="stable")
    is_tied, is_same = np.diff(y[order]) == 0, np.diff(patterns[order]) == 0
    if (~is_tied).sum() < max(50, 2 * len(np.unique(patterns))):
        return False
    # Rounding gives ties that share covariates at the adjacent rate; copies always share them.
    rate, tie_count = is_same[~is_tied].mean(), is_tied.sum()
    excess = is_same[is_tied].mean() - rate
    return bool(excess > max(0.4 * (1 - rate), 2.5 * np.sqrt(1 / tie_count + 1 / (~is_tied).sum())))


def _check_balance(sample: Sample, e: Array) -> None:
    """Run a score test of w - e in each subgroup against the other rows, with a Bonferroni correction."""
    weights, units = _get_weights(sample), _get_unit_codes(sample)
    residuals, null_sd = weights * (sample.w - e), weights * np.sqrt(e * (1 - e))
    unit_count, is_clustered = units.max() + 1, sample.clusters is not None
    is_cluster_randomized = is_clustered and not (np.bincount(units, sample.w) % np.bincount(units)).any()
    tolerance = _BALANCE_TOLERANCE * sample.mean(np.minimum(e, 1 - e))

    def compute_variances(bins: Array, contrasts: Array, terms: Array, by_cluster: bool) -> Array:
        if not by_cluster:
            return contrasts**2 @ np.bincount(bins, terms**2, contrasts.shape[1])
        sums = csr_array((terms, (units, bins)), shape=(unit_count, contrasts.shape[1]))
        return ((contrasts @ (sums.T @ sums).toarray()) * contrasts).sum(axis=1)

    failures = []
    for index in range(sample.X.shape[1]):
        for bins, members, labels, is_one_sided in _generate_subgroups(sample, index, residuals, units):
            fractions = members @ np.bincount(bins, weights, members.shape[1]) / weights.sum()
            contrasts = members - fractions[:, None]
            scores = contrasts @ np.bincount(bins, residuals, members.shape[1])
            # The empirical variance bounds the tail of a rare level, and the null variance that of an absent arm.
            variances = np.maximum(
                compute_variances(bins, contrasts, residuals, is_cluster_randomized),
                compute_variances(bins, contrasts, null_sd, is_cluster_randomized),
            )
            z = (scores if is_one_sided else abs(scores)) / np.sqrt(variances.clip(min=1e-12))
            z *= abs(scores) > tolerance * weights.sum() * fractions * (1 - fractions)
            level = _BALANCE_LEVEL / (2 * len(z) * sample.X.shape[1])
            if is_clustered and not is_cluster_randomized and ndtr(-z.max()) < level:
                # Treatments may still be correlated within a cluster, so a t test on cluster sums must agree.
                squares = (compute_variances(bins, contrasts, residuals, True) - scores**2 / unit_count).clip(min=1e-12)
                z *= stdtr(unit_count - 1, -abs(scores) * np.sqrt((1 - 1 / unit_count) / squares)) < level
            if ndtr(-z.max()) < level:
                failures.append((z.max(), index, labels[z.argmax()], members[z.argmax()][bins]))
    if failures:
        _, index, label, mask = max(failures, key=lambda failure: failure[0])
        inside, outside = (
            f"{np.average(sample.w[rows], weights=weights[rows]):.1%} (expected "
            f"{np.average(e[rows], weights=weights[rows]):.1%}) of the {rows.sum():,}"
            for rows in (mask, ~mask)
        )
        other_indices = sorted({failure[1] for failure in failures} - {index})
        others = ", ".join(_get_column_name(sample, other) for other in other_indices)
        raise UserError(
            f"Covariate {_get_column_name(sample, index)} contradicts the known propensity: the treated are {inside} "
            f"rows where it is {label}, and {outside} other rows. "
            f"{f'Also imbalanced: {others}. ' if others else ''}If it is measured after treatment, add it to "
            "data.exclude. Otherwise correct data.propensity, or omit that key to estimate the propensity."
        )


def _generate_subgroups(
    sample: Sample, index: int, residuals: Array, units: Array
) -> Iterator[tuple[Array, Array, list[str], bool]]:
    """Yield each row's bin, a membership matrix of shape (subgroups, bins), labels, and whether to test one side."""
    column = np.ascontiguousarray(sample.X[:, index])
    if index in sample.categorical:
        codes = _factorize(column)
        order = np.argsort(-np.bincount(codes), kind="stable")
        names = sample.schema[index].levels if sample.schema else {}
        levels = [column[np.argmax(codes == code)] for code in order[:_MAX_LEVELS]]
        labels = ["missing" if np.isnan(level) else repr(names.get(level, int(level))) for level in levels]
        yield np.argsort(order).clip(max=len(levels))[codes], np.eye(len(levels), len(levels) + 1) == 1, labels, False
        # Pool small levels by their residuals in the other half. Blocked designs make this score negative.
        is_train = _split_units(units)
        is_high = (np.bincount(codes, residuals * is_train) > 0)[codes] & ~is_train
        yield is_high.astype(int), np.array([[False, True]]), ["a level often treated in other rows"], True
        return
    is_missing = np.isnan(column)
    values, counts = np.unique(column[~is_missing], return_counts=True)
    starts = np.arange(len(values))
    if len(values) > len(_QUANTILES) + 1:
        midranks = (counts.cumsum() - counts / 2) / counts.sum()
        starts = np.unique(np.searchsorted(_QUANTILES, midranks), return_index=True)[1]
    lower, upper = values[starts], values[np.roll(starts, -1) - 1]
    bins = np.where(is_missing, len(starts), sum((column >= edge).view(np.int8) for edge in lower[1:]))
    first, last = np.triu_indices(len(starts))
    labels = [
        f"{low:g}" if low == high else f"{low:g} to {high:g}"
        for low, high in zip(lower[first], upper[last], strict=True)
    ]
    grid = np.arange(len(starts) + 1)
    members = np.vstack([grid == len(starts), (first[:, None] <= grid) & (grid <= last[:, None])])
    yield bins.astype(np.intp), members, ["missing", *labels], False


def _check_overlap(sample: Sample) -> None:
    """Refuse a treatment that a rule on the covariates predicts with few exceptions."""
    if len(sample) > _MAX_SEPARATION_ROWS:
        sample = sample.take(np.random.default_rng(0).choice(len(sample), _MAX_SEPARATION_ROWS, replace=False))
    if min(count_effective_units(replace(sample, weights=None))) < 2 * _MIN_UNITS:  # separation may be chance
        return
    for rule, w, exception_count in _generate_assignment_rules(sample):
        if exception_count < min(_MIN_EXCEPTIONS, _MIN_EXCEPTION_FRACTION * min(w.sum(), len(w) - w.sum())):
            raise UserError(
                f"The arms do not overlap: {rule} determines the treatment in {len(w) - exception_count:,.0f} of "
                f"{len(w):,} rows checked. {_OVERLAP_REMEDY}"
            )


def _generate_assignment_rules(sample: Sample) -> Iterator[tuple[str, Array, float]]:
    """Yield a rule's description, the treatments that it was scored on, and its number of errors."""
    w, is_train, features, sources = sample.w, _split_units(_get_unit_codes(sample)), [], []
    for index, column in enumerate(sample.X.T):
        name, is_missing = _get_column_name(sample, index), np.isnan(column)
        if index in sample.categorical:
            codes = _factorize(column)
            sizes, treated = np.bincount(codes), np.bincount(codes, w)
            if len(sizes) <= len(w) / 10:  # smaller levels hold one arm by chance
                yield f"the level of {name}", w, np.minimum(treated, sizes - treated).sum()
            encoded = [(np.bincount(codes, (w - w.mean()) * is_train) / (np.bincount(codes, is_train) + 1))[codes]]
        elif not is_missing.all():
            values, ranks = np.unique(column[~is_missing], return_inverse=True)
            # Errors of "treated if above each value". The reverse rule makes the complementary errors.
            errors = np.bincount(ranks, 2 * w[~is_missing] - 1).cumsum() + (1 - w[~is_missing]).sum()
            errors = np.minimum(errors, len(ranks) - errors)
            best, missing_errors = errors.argmin(), min(w[is_missing].sum(), (1 - w[is_missing]).sum())
            rule = f"is above {values[best]:g}" if best < len(values) - 1 else "is missing"
            yield f"whether {name} {rule}", w, errors[best] + missing_errors
            encoded = [np.where(is_missing, column[~is_missing].mean(), column), is_missing.astype(float)]
        else:
            continue
        features += (varying := [(feature - feature.mean()) / feature.std() for feature in encoded if np.ptp(feature)])
        sources += [name] * len(varying)
    if not features or not (np.ptp(w[is_train]) and np.ptp(w[~is_train])):
        return
    X = np.column_stack(features)
    tree = DecisionTreeClassifier(max_leaf_nodes=48, random_state=0).fit(X[is_train], w[is_train])
    solver = "newton-cholesky" if X.shape[1] <= is_train.sum() else "newton-cg"  # Cholesky is cubic in the columns
    linear = LogisticRegression(C=100, solver=solver).fit(X[is_train], w[is_train])
    for model, importances in ((tree, tree.feature_importances_), (linear, abs(linear.coef_[0]))):
        indices = np.flatnonzero(importances >= 0.2 * importances.max())
        names = ", ".join(dict.fromkeys(sources[index] for index in indices))
        yield f"a function of {names}", w[~is_train], (model.predict(X[~is_train]) != w[~is_train]).sum()
