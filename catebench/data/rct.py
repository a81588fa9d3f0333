"""``split=rct``: untouched test rows of a randomized trial, and a confounded subsample of its other rows."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from catebench.data.splitting import DataPartition, RctDesign, Split, Trial, find_cut, shuffle_rows, split_draw
from catebench.errors import NotApplicable, UserError, make_unknown_name_error
from catebench.parameters import Range
from catebench.seeds import derive_seed
from catebench.types import Array, Draw, Sample, make_read_only

_DEFAULT_CONFOUNDER_COUNT = 3
_MAX_SCORE = 2.0  # in SDs; bounds the target propensity where the confounder is a rare category
_MIN_LEVEL_FRACTION, _MIN_LEVEL_ROWS = 0.01, 5
_MIN_UNITS = 20  # rows or clusters, in the test rows and in the source rows
_MAX_GROUPS = 50


@dataclass(frozen=True)
class RctSplit:
    """The keys of ``split=rct``.

    Attributes
    ----------
    test : float
        The fraction of the rows that scores the candidates.
    validation : float
        The fraction of the confounded subsample that metrics score.
    confounding : float
        The logit slope of the target propensity per SD of the confounding score.
    confounders : list of str, optional
        The covariates of that score. None selects those that best predict the outcome in the source rows.
    hidden : bool or list of str
        The confounders that learners and metrics do not get. True is all of them.
    """

    test: Annotated[float, Range(above=0, below=1)] = 0.5
    validation: Annotated[float, Range(above=0, below=1)] = 0.3
    confounding: Annotated[float, Range(-10, 10)] = 1.0
    confounders: list[str] | str | None = None
    hidden: bool | list[str] | str = False


def get_split_class(name: object) -> type[Split | RctSplit]:
    """Return the class that holds the keys of a ``split`` option with this ``name``."""
    return RctSplit if name == "rct" else Split


def split_randomized_draw(draw: Draw, split: RctSplit, seed: int, n: int | None = None) -> Trial:
    """Set the test rows aside, and thin the source rows into ``n`` confounded train and validation rows.

    Only the thinning and the validation split depend on ``seed``. No partition has a propensity or a truth.
    """
    sample = draw.sample
    if draw.predictions is not None:
        raise UserError("split=rct fits its candidates on a subsample, so it cannot use data.predictions. Remove it.")
    if sample.propensity is None:
        raise NotApplicable(
            "split=rct needs a randomized trial with a known propensity, and these data state none. For data=file, "
            "set data.propensity to the probability of treatment or to its column. Otherwise use split=auto."
        )
    test_rows, source_rows, test_groups = _split_test_rows(sample, split.test)
    source, names = sample.take(source_rows), sample.columns or tuple(f"x{i + 1}" for i in range(sample.X.shape[1]))
    if min(source.get_arm_sizes()) == 0:
        raise UserError(f"split.test={split.test:g} leaves no source rows in one arm. Lower it.")
    confounders = (
        _select_confounders(source)
        if split.confounders is None
        else _find_columns("covariate in split.confounders", split.confounders, dict(enumerate(names)))
    )
    hidden = _find_hidden_columns(split.hidden, confounders, names)
    target = _compute_target_propensity(source, confounders, split.confounding)
    acceptance = compute_acceptance_probabilities(source.w, sample.propensity[source_rows], target)
    # The limit does not depend on the seed, so that a study cannot fail at a later one.
    max_count = max(math.floor(acceptance.sum() - 4 * np.sqrt(acceptance @ (1 - acceptance)) + 1e-6), 0)
    if n is not None and n > max_count:
        raise UserError(
            f"data.n={n} is too many: thinning keeps about {acceptance.sum():,.0f} of the {len(source):,} rows outside "
            f"the test rows. The maximum is {max_count}; a lower split.test or split.confounding raises it."
        )
    kept_rows = source_rows[np.random.RandomState(derive_seed(seed, "thinning")).rand(len(source)) < acceptance]

    visible = _remove_columns(replace(sample, propensity=None), hidden)
    n = n and min(n, len(kept_rows))
    thinned = split_draw(Draw(visible.take(kept_rows)), Split(validation=split.validation), seed, n)
    train, validation = (replace(part, rows=kept_rows[part.rows]) for part in thinned.parts)
    design = RctDesign(
        source_rows,
        test_groups,
        tuple(names[index] for index in confounders),
        tuple(names[index] for index in hidden),
        (float(target.min()), float(target.max())),
    )
    test = DataPartition(make_read_only(visible.take(test_rows)), None, test_rows)
    return Trial(seed, draw, train, validation, test, rct=design)


def compute_acceptance_probabilities(w: Array, propensity: Array, target: Array) -> Array:
    """Compute the probability of keeping each row in the rejection sampler of Keith et al. (2023).

    Parameters
    ----------
    w, propensity, target : ndarray of shape (rows,)
        The treatment, its probability in the trial, and its required probability in the kept rows.

    Returns
    -------
    ndarray of shape (rows,)
        P*(w | x) / (M P(w | x)), with the least bound M. The kept rows have the trial's covariate distribution.
    """
    control, treated = (1 - target) / (1 - propensity), target / propensity
    return np.where(w == 1, treated, control) / max(control.max(), treated.max())


def encode_covariate(sample: Sample, index: int) -> Array:
    """Encode a column, of any unit or level names, as ranks or as indicators of its frequent levels."""
    values = sample.X[:, index]
    if index in sample.categorical:
        _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
        levels = np.flatnonzero(counts >= max(_MIN_LEVEL_FRACTION * len(values), _MIN_LEVEL_ROWS))
        return (codes[:, None] == levels).astype(float)
    missing_mask, ranks = np.isnan(values), np.full(len(values), 0.5)
    ranks[~missing_mask] = _compute_midranks(values[~missing_mask])
    return np.column_stack([ranks, missing_mask]) if missing_mask.any() else ranks[:, None]


def _compute_midranks(values: Array) -> Array:
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[codes] / len(values)


def _split_test_rows(sample: Sample, fraction: float) -> tuple[Array, Array, Array]:
    """Return the test rows, the source rows, and each test row's random group. Clusters stay whole."""
    rows, cuts = shuffle_rows(sample, np.random.RandomState(derive_seed(0, "test rows")))
    end = find_cut(cuts, fraction * len(rows))
    test_unit_count = int(np.searchsorted(cuts, end))
    if min(test_unit_count, source_unit_count := len(cuts) - 1 - test_unit_count) < _MIN_UNITS:
        unit = "rows" if sample.clusters is None else "clusters"
        raise UserError(
            f"split.test={fraction:g} gives {test_unit_count:,} test {unit} and {source_unit_count:,} others, and "
            f"split=rct needs {_MIN_UNITS} of each. Change split.test, or use a larger trial."
        )
    groups = np.repeat(np.arange(test_unit_count) % _MAX_GROUPS, np.diff(cuts[: test_unit_count + 1]))
    return rows[:end], rows[end:], groups


def _find_columns(description: str, requested: list[str] | str, names: dict[int, str]) -> list[int]:
    requested = [requested] if isinstance(requested, str) else requested
    for name in requested:
        if name not in names.values():
            raise make_unknown_name_error(description, name, list(names.values()))
    return [index for index, name in names.items() if name in requested]


def _find_hidden_columns(hidden: bool | list[str] | str, confounders: list[int], names: tuple[str, ...]) -> list[int]:
    if isinstance(hidden, bool):
        indices = confounders if hidden else []
    else:
        indices = _find_columns("confounder in split.hidden", hidden, {index: names[index] for index in confounders})
    if len(indices) == len(names):
        raise UserError(f"split.hidden removes every covariate ({', '.join(names)}). List fewer names in it.")
    return indices


def _predict_outcome(source: Sample, columns: list[int]) -> tuple[Array, float]:
    """Regress the outcome, centered within arms, on ``columns``. Return the fitted values and the residual variance."""
    features = np.column_stack([np.ones(len(source)), *(encode_covariate(source, index) for index in columns)])
    arms = source.w.astype(int)
    centered = source.y - (np.bincount(arms, source.y) / np.bincount(arms))[arms]
    coefficients, _, rank, _ = np.linalg.lstsq(features, centered)
    fitted = (features * coefficients).sum(axis=1)  # unlike BLAS, this gives equal rows equal values
    return fitted, ((centered - fitted) ** 2).sum() / max(len(source) - rank, 1)


def _select_confounders(source: Sample) -> list[int]:
    """Select the covariates with the highest adjusted R² for the outcome, each on its own."""
    variances = [_predict_outcome(source, [index])[1] for index in range(source.X.shape[1])]
    return sorted(map(int, np.argsort(variances, kind="stable")[:_DEFAULT_CONFOUNDER_COUNT]))


def _compute_target_propensity(source: Sample, confounders: list[int], slope: float) -> Array:
    """Compute a propensity whose logit is linear in the rank of the outcome that ``confounders`` predict."""
    from scipy.special import expit, logit  # slow to import, and validating the keys does not need it

    assert source.propensity is not None
    fitted = _predict_outcome(source, confounders)[0]
    if fitted.std() <= 1e-9 * source.y.std():
        if slope:
            raise UserError(
                "split.confounders is empty, or constant outside the test rows, so it cannot confound the treatment. "
                "Name a covariate that varies, or set split.confounding=0."
            )
        return np.full(len(source), source.propensity.mean())
    ranks = _compute_midranks(np.round(fitted / fitted.std(), 9))
    score = ((ranks - 0.5) / ranks.std()).clip(-_MAX_SCORE, _MAX_SCORE)
    return expit(logit(source.propensity.mean()) + slope * score)


def _remove_columns(sample: Sample, removed: list[int]) -> Sample:
    if not removed:
        return sample
    kept = [index for index in range(sample.X.shape[1]) if index not in removed]
    return replace(
        sample,
        X=sample.X[:, kept],
        columns=sample.columns and tuple(sample.columns[index] for index in kept),
        categorical=tuple(position for position, index in enumerate(kept) if index in sample.categorical),
        schema=sample.schema and tuple(sample.schema[index] for index in kept),
    )
