"""Checks that a component's output does not depend on how a table is coded.

Each tolerance is measured on independent replicates of the table. A check stops at the first replicates that show no
difference, and fails only if the difference is significant over all of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import stats

from catebench.errors import NotApplicable
from catebench.nuisances.cross_fitting import get_true_nuisance
from catebench.testing.contract import Contract
from catebench.testing.tables import NOISE_SD, Column, Table
from catebench.types import Array, Sample, Truth

_Params = Mapping[str, Any] | None

_DEFAULT_TABLE = Table()
_REPLICATE_COUNT = 8
_TEST_REPLICATE = 1000  # training replicates count from 0
_SIGNIFICANCE_LEVEL = 0.005
_ROUNDING_TOLERANCE = 1e-5  # some libraries predict in float32
_LARGE_FACTOR = 1000.0
_LEVEL_EFFECT = 2.0
_LEVEL_ROW_COUNT = 2000
_MIN_LEVEL_FRACTION = 0.1
_CONTRAST_ROW_COUNT = 100
_OUTPUTS = {"model": ("m", "e"), "learner": ("tau",), "metric": ("scores",)}
_OUTPUT_LABELS = {"m": "outcome predictions", "e": "propensities", "tau": "effects", "scores": "standardized scores"}


@dataclass(frozen=True, eq=False)
class _Transform:
    """A change to a table. ``description`` completes the clause "when ..." in a failure message."""

    description: str = "nothing changes"
    recode_covariates: Callable[[Array], Array] = np.copy
    """Applies to training and test rows."""
    corrupt_covariates: Callable[[Array], Array] = np.copy
    """Applies to training rows only."""
    swap_arms: bool = False
    outcome_scale: float = 1.0
    outcome_shift: float = 0.0

    @property
    def effect_scale(self) -> float:
        """The factor by which the true effect changes."""
        return -self.outcome_scale if self.swap_arms else self.outcome_scale

    def transform_sample(self, sample: Sample) -> Sample:
        """Apply the change to training or validation rows."""
        X = self.corrupt_covariates(self.recode_covariates(sample.X))
        w = 1 - sample.w if self.swap_arms else sample.w
        return replace(sample, X=X, w=w, y=self.outcome_scale * sample.y + self.outcome_shift)

    def transform_truth(self, truth: Truth) -> Truth:
        """Apply the change to true or estimated outcome means, effects and propensities."""
        mu0, mu1 = (self.outcome_scale * get_true_nuisance(name, truth) + self.outcome_shift for name in ("mu0", "mu1"))
        e, effect = get_true_nuisance("e", truth), self.effect_scale * truth.effect
        return Truth(effect, mu1, mu0, 1 - e) if self.swap_arms else Truth(effect, mu0, mu1, e)


_IDENTITY = _Transform()


class _Runner:
    """A component on the replicates of one table, with its output converted back to the table's original coding.

    ``outputs`` are ``"m"`` and ``"e"`` for a model, ``"tau"`` for a learner, and ``"scores"`` for a metric.
    """

    def __init__(self, group: str, name: str, params: _Params, table: Table, model: str, numeric: bool = False) -> None:
        if group not in _OUTPUTS:
            raise ValueError(f"group must be 'model', 'learner' or 'metric'; got {group!r}.")
        self.contract, self.table, self._numeric = Contract(group, name, params or {}, model), table, numeric
        self.test_sample, self.test_truth = table.draw_sample(_TEST_REPLICATE)
        self.compute_output = cache(self._compute_output)
        is_classifier = group == "model" and self.contract.factory.build_model(self.contract.config).regressor is None
        self.outputs = ("e",) if is_classifier and not table.binary_outcome else _OUTPUTS[group]

    def _compute_output(self, output: str, transform: _Transform, replicate: int) -> Array:
        sample, truth = self.table.draw_sample(replicate)
        sample = transform.transform_sample(replace(sample, binary=sample.binary and not self._numeric))
        if output == "scores":
            return self._score_candidates(sample, truth, transform, replicate)
        train = replace(sample, y=sample.w, binary=True) if output == "e" else sample
        predictions = self.contract.fit_predictor(train, replicate)(transform.recode_covariates(self.test_sample.X))
        if output == "e":
            return 1 - predictions if transform.swap_arms else predictions
        if output == "m":
            return (predictions - transform.outcome_shift) / transform.outcome_scale
        return predictions / transform.effect_scale

    def _score_candidates(self, sample: Sample, truth: Truth, transform: _Transform, replicate: int) -> Array:
        """Score a fixed pool. The scores are standardized, because selection ignores their offset and unit."""
        rng = np.random.default_rng([self.table.seed, replicate, 1])
        mu0, tau, e = get_true_nuisance("mu0", truth), truth.effect, get_true_nuisance("e", truth)
        effect_sd = max(tau.std(), 0.1 * mu0.std())

        def perturb_truth(effect: Array, noise_fraction: float) -> Truth:
            noise = noise_fraction * effect_sd * rng.normal(size=(2, len(sample)))
            return transform.transform_truth(Truth.from_effect(mu0 + noise[0], effect + noise[1], e))

        estimate = perturb_truth(tau, 0.1)
        effects = (tau, tau / 2, 2 * tau, tau - effect_sd, tau + effect_sd, tau + mu0 - mu0.mean(), np.abs(tau - 1))
        pool = [perturb_truth(effect, 0.2) for effect in effects] + [perturb_truth(tau, 1.0)]
        scores = self.contract.score_pool(pool, sample, estimate, transform.transform_truth(truth), replicate).score
        return (scores - scores.mean()) / scores.std() if np.ptp(scores) else np.zeros(len(scores))


def check_covariate_coding(
    group: str,
    name: str,
    params: _Params = None,
    *,
    table: Table = _DEFAULT_TABLE,
    model: str = "linear",
    rescale: bool = True,
) -> None:
    """Check that shifting or rescaling covariates, or renaming their levels, changes nothing beyond sampling noise.

    A model or learner must keep its error against the truth, and a metric its standardized scores.

    Parameters
    ----------
    group : {"model", "learner", "metric"}
    name : str
        The registered name.
    params : mapping, optional
        The component's parameters.
    table : Table
        The data-generating process.
    model : str
        A learner's base model and first-stage outcome model.
    rescale : bool
        False exempts a component that is documented as unscaled from rescaling. Shifts and renaming still apply.

    Raises
    ------
    BrokenContract
        If the difference is significant.
    NotApplicable
        If the component cannot run on ``table``.
    """
    runner = _Runner(group, name, params, table, model)
    for transform in _build_recodings(runner, rescale):
        if group == "metric":
            _require_same_output(runner, "scores", transform)
        else:
            _require_same_error(runner, runner.outputs[0], transform)


def check_arm_swap(
    group: str, name: str, params: _Params = None, *, table: Table = _DEFAULT_TABLE, model: str = "linear"
) -> None:
    """Check that swapping the arms negates the effect, up to sampling noise.

    A learner must predict the negated effect, and a model the propensity 1 - e. A metric must give the negated
    candidates the same standardized scores.

    Parameters
    ----------
    group, name, params, table, model
        As for `check_covariate_coding`.
    """
    runner = _Runner(group, name, params, table, model)
    _require_same_output(runner, runner.outputs[-1], _Transform("the arms are swapped", swap_arms=True))


def check_outcome_units(
    group: str,
    name: str,
    params: _Params = None,
    *,
    table: Table = _DEFAULT_TABLE,
    model: str = "linear",
    shift: bool = True,
) -> None:
    """Check that the output follows a rescaled or shifted outcome, up to sampling noise.

    A learner's effect must scale with the outcome and ignore its shift. A model's prediction must follow both, and a
    metric must keep its standardized scores. A binary outcome is treated as numeric. A classifier is not applicable.

    Parameters
    ----------
    group, name, params, table, model
        As for `check_covariate_coding`.
    shift : bool
        False exempts inverse propensity weighting, whose variance grows with the outcome's mean, from the shift.
    """
    runner = _Runner(group, name, params, table, model, numeric=True)
    scales = (_LARGE_FACTOR, 1 / _LARGE_FACTOR)
    transforms = [_Transform(f"the outcome is multiplied by {scale:g}", outcome_scale=scale) for scale in scales]
    if shift:
        transforms.append(_Transform(f"the outcome is shifted by {_LARGE_FACTOR:g}", outcome_shift=_LARGE_FACTOR))
    for transform in transforms:
        _require_same_output(runner, "m" if group == "model" else runner.outputs[0], transform)


def check_extreme_cell(
    group: str, name: str, params: _Params = None, *, table: Table = _DEFAULT_TABLE, model: str = "linear"
) -> None:
    """Check that one extreme cell in each numeric covariate moves the other rows' output by less than sampling noise.

    Each cell is 1000 SDs from its column's median, in a row of its own. The output is a model's outcome predictions and
    propensities, a learner's effects, or a metric's standardized scores. Cross-fitting also predicts such a row from a
    fit without it, and that prediction enters every mean score. So a model's prediction for it must not exceed the
    outcome's range by more than the width of that range.

    Parameters
    ----------
    group, name, params, table, model
        As for `check_covariate_coding`.
    """
    runner = _Runner(group, name, params, table, model)

    def insert_extreme_cells(X: Array) -> Array:
        X = X.copy()
        for index, column in enumerate(table.columns):
            if column.kind != "text":
                X[index, index] = np.nanmedian(X[:, index]) + _LARGE_FACTOR * np.nanstd(X[:, index])
        return X

    transform = _Transform("one cell of each numeric covariate is extreme", corrupt_covariates=insert_extreme_cells)
    for output in runner.outputs:
        _require_same_output(runner, output, transform)
    if "m" in runner.outputs:
        sample, _ = table.draw_sample()
        predictions = runner.contract.fit_predictor(sample)(insert_extreme_cells(runner.test_sample.X))
        low, high = sample.y.min(), sample.y.max()
        runner.contract.require(
            np.abs(predictions - predictions.clip(low, high)).max() <= high - low,
            f"extrapolates when a held-out cell is extreme: it predicts from {predictions.min():.3g} to "
            f"{predictions.max():.3g} for outcomes from {low:.3g} to {high:.3g}.",
        )


def check_single_level(
    group: str, name: str, params: _Params = None, *, table: Table = _DEFAULT_TABLE, model: str = "boosting"
) -> None:
    """Check that a flexible model, or a learner on one, finds an effect at any single level of a discrete covariate.

    Each discrete column of ``table`` is tested beside one normal covariate, in a balanced trial of 2000 rows. For each
    level that holds 10% of the rows, the effect is 2 at that level and 0 elsewhere. The predicted contrast with every
    other such level must be closer to 2 than to 0, up to sampling noise. The check does not apply to linear models.

    Parameters
    ----------
    group : {"model", "learner"}
    name, params, table, model
        As for `check_covariate_coding`. ``table`` must have a discrete column.
    """
    if group not in ("model", "learner"):
        raise ValueError(f"group must be 'model' or 'learner'; got {group!r}.")
    columns = [column for column in dict.fromkeys(table.columns) if column.is_discrete]
    if not columns:
        raise NotApplicable("table.columns has no discrete column.")
    for column in columns:
        trial = Table((column, Column("normal")), _LEVEL_ROW_COUNT, seed=table.seed)
        runner = _Runner(group, name, params, trial, model)
        values = runner.test_sample.X[:, 0]
        levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        levels = levels[counts >= _MIN_LEVEL_FRACTION * _LEVEL_ROW_COUNT]
        for level in levels if len(levels) > 1 else ():
            _require_level_contrast(runner, level, levels)


def _require_level_contrast(runner: _Runner, level: float, levels: Array) -> None:
    estimate_contrast = cache(partial(_estimate_level_contrast, runner, level, levels))
    if _is_significantly_positive(lambda replicate: _LEVEL_EFFECT / 2 - estimate_contrast(replicate), 1):
        contrast = np.mean([estimate_contrast(replicate) for replicate in range(_REPLICATE_COUNT)])
        runner.contract.require(
            False,
            f"misses an effect at level {level:g} of a {runner.table.columns[0].kind} covariate with levels "
            f"{levels.tolist()}: the predicted contrast is {contrast:.2f}; expected {_LEVEL_EFFECT:g}.",
        )


def _estimate_level_contrast(runner: _Runner, level: float, levels: Array, replicate: int) -> float:
    """Fit on an effect at ``level``, and return the smallest predicted contrast with another of ``levels``."""
    sample, _ = runner.table.draw_sample(replicate)
    rng = np.random.default_rng([runner.table.seed, replicate, _TEST_REPLICATE])
    w = rng.binomial(1, 0.5, len(sample)).astype(float)
    effect = _LEVEL_EFFECT * (sample.X[:, 0] == level)
    baseline = (sample.X[:, 1] - sample.X[:, 1].mean()) / sample.X[:, 1].std() / 2
    y = rng.normal(baseline + (w * effect if "tau" in runner.outputs else effect), NOISE_SD)
    predict = runner.contract.fit_predictor(replace(sample, w=w, y=y), replicate)
    X = np.tile(runner.test_sample.X[:_CONTRAST_ROW_COUNT], (len(levels), 1))
    X[:, 0] = np.repeat(levels, _CONTRAST_ROW_COUNT)
    means = predict(X).reshape(len(levels), -1).mean(axis=1)
    return float(means[levels == level][0] - means[levels != level].max())


def _build_recodings(runner: _Runner, rescale: bool) -> list[_Transform]:
    sample = runner.test_sample
    columns = runner.table.columns
    numeric_mask = np.array([column.kind != "text" for column in columns])
    minimums = np.nanmin(sample.X, axis=0) * numeric_mask
    scales = np.where(numeric_mask, _LARGE_FACTOR ** (-1.0) ** np.arange(len(columns)), 1.0)

    def rename_levels(X: Array) -> Array:
        X = X.copy()
        for index, column in enumerate(columns):
            if column.kind == "binary":
                X[:, index] = sum(column.codes) - X[:, index]
            elif column.kind == "text":
                X[:, index] = (X[:, index] + 1) % column.level_count
        return X

    transforms = [
        _Transform("the covariates are shifted to start at 0", lambda X: X - minimums),
        _Transform(f"the covariates are shifted by {_LARGE_FACTOR:g}", lambda X: X + _LARGE_FACTOR * numeric_mask),
    ]
    if any(column.kind in ("binary", "text") for column in columns):
        transforms.append(_Transform("the levels of binary and text covariates are renamed", rename_levels))
    if rescale:
        transforms.append(
            _Transform(f"the covariates are rescaled by a factor {_LARGE_FACTOR:g}", lambda X: X * scales)
        )
    return transforms


def _require_same_error(runner: _Runner, output: str, transform: _Transform) -> None:
    """Compare the log errors against the truth, with and without ``transform``, in a two-sample t-test."""
    truth = get_true_nuisance(output, runner.test_truth)
    errors = []
    for replicate in range(_REPLICATE_COUNT):
        original, changed = (runner.compute_output(output, item, replicate) for item in (_IDENTITY, transform))
        errors.append([_compute_distance(original, truth), _compute_distance(changed, truth)])
        log_errors = np.log(errors)
        difference = abs(np.diff(log_errors.mean(axis=0))[0])
        if replicate == 0:
            # One replicate has no spread. The test rows' own standard error is a lower bound on the sampling noise.
            squared_errors = np.maximum((original - truth) ** 2, _ROUNDING_TOLERANCE**2)
            noise_sd = stats.sem(squared_errors) / (2 * squared_errors.mean())
        else:
            noise_sd = np.sqrt(log_errors.var(axis=0, ddof=1).mean())
        if difference <= noise_sd:
            return
    critical_value = stats.t.isf(_SIGNIFICANCE_LEVEL / 2, 2 * _REPLICATE_COUNT - 2)
    original_error, changed_error = np.exp(log_errors.mean(axis=0))
    runner.contract.require(
        difference <= critical_value * noise_sd * np.sqrt(2 / _REPLICATE_COUNT),
        f"changes its error when {transform.description}: the RMSE of its {_OUTPUT_LABELS[output]} goes from "
        f"{original_error:.3g} to {changed_error:.3g}, and its SD over replicates is {noise_sd:.0%}.",
    )


def _require_same_output(runner: _Runner, output: str, transform: _Transform) -> None:
    """Require that ``transform`` moves the output by no more than redrawing the rows does."""

    def measure_change(replicate: int) -> float:
        return _compute_distance(*(runner.compute_output(output, item, replicate) for item in (_IDENTITY, transform)))

    def measure_noise(replicate: int) -> float:
        return _compute_distance(*(runner.compute_output(output, _IDENTITY, replicate + step) for step in (0, 1)))

    if measure_change(0) <= _ROUNDING_TOLERANCE:
        return
    if _is_significantly_positive(lambda replicate: np.log(measure_change(replicate) / measure_noise(replicate)), 2):
        change, noise = (
            np.median([*map(measure, range(_REPLICATE_COUNT))]) for measure in (measure_change, measure_noise)
        )
        runner.contract.require(
            False,
            f"is not invariant when {transform.description}: its {_OUTPUT_LABELS[output]} differ from the expected "
            f"ones by {change:.3g} (RMS), and by {noise:.3g} between replicates.",
        )


def _is_significantly_positive(measure: Callable[[int], float], min_replicate_count: int) -> bool:
    """Run a one-sided t-test on ``measure(replicate)``. Stop with False as soon as the running mean is not positive."""
    values = []
    for replicate in range(_REPLICATE_COUNT):
        values.append(measure(replicate))
        if len(values) >= min_replicate_count and np.mean(values) <= 0:
            return False
    return bool(np.mean(values) > stats.t.isf(_SIGNIFICANCE_LEVEL, len(values) - 1) * stats.sem(values))


def _compute_distance(first: Array, second: Array) -> float:
    """Compute the root mean squared difference, bounded below by the rounding tolerance."""
    return max(float(np.sqrt(np.mean((first - second) ** 2))), _ROUNDING_TOLERANCE)
