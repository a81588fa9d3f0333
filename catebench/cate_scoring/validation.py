"""Validate the arguments of the scoring functions, and convert them to arrays."""

import secrets
import warnings
from collections.abc import Hashable
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from catebench.data.validation import as_finite_array, as_two_arm_sample, require_aligned
from catebench.errors import UserError, format_suggestion
from catebench.types import Array, Sample

type Predictions = tuple[pd.Index, list[Array]]
"""The names of the models, and for each an array of shape (n_samples,)."""

_DEFAULT_COLUMNS = {"treatment_col": "w", "outcome_col": "y"}
_EPSILON = 1e-15


def read_predictions(df: pd.DataFrame, *, precomputed: bool, **roles: Hashable) -> Predictions:
    """Validate ``df``, and return the models' names and predicted effects.

    ``roles`` maps each ``*_col`` parameter to its column. With ``precomputed``, the default treatment and outcome
    columns are optional.
    """
    if not isinstance(df, pd.DataFrame):
        raise UserError(f"df must be a pandas DataFrame with a column for each model, not a {type(df).__name__}.")
    if df.columns.has_duplicates:
        raise UserError(f"Two columns of df are named {df.columns[df.columns.duplicated()][0]!r}: rename one.")
    if len(df) < 2:
        raise UserError(f"df must have at least 2 rows, and has {len(df)}.")
    role_by_column: dict[Hashable, str] = {}
    for role, name in roles.items():
        if precomputed and role in _DEFAULT_COLUMNS and name in (None, _DEFAULT_COLUMNS[role]):
            continue
        if name not in df.columns:
            raise UserError(f"{role}={name!r} is not a column of df. {format_suggestion(name, df.columns)}")
        if role_by_column.setdefault(name, role) != role:
            raise UserError(f"{role_by_column[name]} and {role} both name the column {name!r}. Use two columns.")
    models = df.columns[[name not in roles.values() for name in df.columns]]
    if models.empty:
        raise UserError("df has no model to score. Add a column of predicted effects for each model.")
    remedy = "Each column that no *_col parameter names is scored as a model, so drop it from df."
    return models, [read_numeric_column(df[name], remedy) for name in models]


def read_numeric_column(column: pd.Series, remedy: str = "Convert it to floats.") -> Array:
    """Return ``column`` as finite floats. ``remedy`` ends the error message for a non-numeric dtype."""
    if column.dtype.kind != "f":
        _require_no_missing(column)
        if column.infer_objects().dtype.kind not in "biuf":
            raise UserError(f"The column {column.name!r} holds {column.dtype} values, not numbers. {remedy}")
    values = np.ascontiguousarray(column.to_numpy(dtype=float, na_value=np.nan))
    return as_finite_array(f"The column {column.name!r}", values, len(values))


def read_sample(
    df: pd.DataFrame, X: Any, treatment_col: Hashable, outcome_col: Hashable, p: Any = None, groups: Any = None
) -> Sample:
    """Call `build_sample` on the treatment and outcome columns of ``df``."""
    if X is None:
        raise UserError("X is needed to fit the nuisance models. Pass the covariates of the rows of df.")
    require_aligned(df=df, X=X, p=p, groups=groups)
    if (shape := np.shape(X))[:1] != (len(df),):
        raise UserError(f"X must have one row for each of the {len(df)} rows of df, not the shape {shape}.")
    for name in (treatment_col, outcome_col):
        _require_no_missing(df[name])
    return build_sample(X, df[treatment_col], df[outcome_col], p, groups)


def build_sample(X: Any, treatment: Any, y: Any, p: Any, groups: Any) -> Sample:
    """Validate everything but the values of ``X``, which are left to the learners: the sample's ``X`` is a stub."""
    require_aligned(X=X, treatment=treatment, y=y, p=p, groups=groups)
    if len(shape := np.shape(X)) != 2:
        raise UserError(f"X must have the shape (n_samples, n_features), not {shape}.")
    if np.ndim(p) > 0:
        p = as_finite_array("The propensity p", p, shape[0])
        if not np.isin(p, (0, 1)).all():  # a forest can estimate exactly 0 or 1 on some rows; p_clip_bounds applies
            p = np.select([p == 0, p == 1], [_EPSILON, 1 - _EPSILON], p)
    clusters = encode_groups(groups, shape[0])
    sample, _ = as_two_arm_sample(np.zeros((shape[0], 1)), treatment, y, propensity=p, clusters=clusters)
    return replace(sample, clusters=clusters)


def encode_groups(groups: Any, row_count: int) -> Array | None:
    """Return integer codes in the sort order of the labels, on which scikit-learn's grouped folds depend."""
    if groups is None:
        return None
    if (shape := np.shape(groups)) != (row_count,):
        raise UserError(f"groups must have one label for each of the {row_count} rows, not the shape {shape}.")
    _require_no_missing(labels := pd.Series(groups, name="groups"))
    codes, unique_labels = pd.factorize(labels.to_numpy(), sort=True)
    if len(unique_labels) < 2:
        raise UserError(f"groups must have at least 2 distinct labels, and has only {unique_labels[0]!r}.")
    return codes


def _require_no_missing(column: pd.Series) -> None:
    if (missing := np.flatnonzero(column.isna())).size:
        raise UserError(
            f"The column {column.name!r} has {missing.size} missing values, the first at position {missing[0]}."
        )


def validate_count(name: str, value: Any) -> None:
    """Require the parameter ``name`` to be an integer of at least 2."""
    if not isinstance(value, Integral) or int(value) < 2:
        raise UserError(f"{name} must be an integer of at least 2, not {value!r}.")


def validate_interval_options(return_ci: bool, n_bootstrap: Any, alpha: Any) -> None:
    """Validate ``n_bootstrap`` and ``alpha`` if ``return_ci`` is set."""
    if return_ci and n_bootstrap is not None:
        validate_count("n_bootstrap", n_bootstrap)
    if return_ci and not (isinstance(alpha, Real) and 0 < float(alpha) < 1):
        raise UserError(f"alpha must be strictly between 0 and 1 (0.05 for a 95% interval), not {alpha!r}.")


def validate_clip_bounds(p_clip_bounds: Any) -> tuple[float, float]:
    """Return ``p_clip_bounds`` as a pair of floats."""
    try:
        low, high = map(float, p_clip_bounds)
        if 0 <= low < high <= 1:
            return low, high
    except TypeError, ValueError:
        pass
    raise UserError(f"p_clip_bounds must be a pair (low, high) with 0 <= low < high <= 1, not {p_clip_bounds!r}.")


def resolve_seed(random_state: Any) -> int:
    """Return ``random_state``, or for None a seed from the operating system."""
    if random_state is None:
        return secrets.randbits(32)
    if not isinstance(random_state, Integral) or not 0 <= int(random_state) < 2**32:
        raise UserError(f"random_state must be None or an integer from 0 to 2**32 - 1, not {random_state!r}.")
    return int(random_state)


def resolve_arm_learners(learner: Any, control: Any, treated: Any) -> dict[str, Any]:
    """Return the learners of ``mu0`` and ``mu1``."""
    if has_both_arguments(control_outcome_learner=control, treatment_outcome_learner=treated):
        return {"mu0": control, "mu1": treated}
    return {"mu0": learner, "mu1": learner}


def has_both_arguments(**pair: Any) -> bool:
    """Return whether both arguments are set, and raise `UserError` if only one is."""
    is_set = [value is not None for value in pair.values()]
    if any(is_set) and not all(is_set):
        raise UserError(f"Pass both {' and '.join(pair)}, or neither.")
    return all(is_set)


def warn_unused(reason: str, **arguments: Any) -> None:
    """Warn about the ``arguments`` that are set although precomputed columns leave nothing to fit."""
    if names := [name for name, value in arguments.items() if value is not None]:
        warn_caller(f"Nothing is fitted with {reason}, so these are not used: {', '.join(names)}.")


def warn_caller(message: str) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
