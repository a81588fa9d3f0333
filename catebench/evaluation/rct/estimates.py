"""Unbiased estimates of an objective on a randomized trial's test rows, by group of rows.

Each estimate is an array whose last axis has one value for each of the trial's random groups of test rows. The groups
keep clusters whole and are the same for every seed, so they are the independent units of all standard errors.
"""

from functools import cached_property

import numpy as np

from catebench.data.rct import encode_covariate
from catebench.data.splitting import Trial
from catebench.errors import UserError
from catebench.pseudo import compute_inverse_propensity
from catebench.registry import objectives
from catebench.study import PEHE, ComponentConfig
from catebench.types import Array, Effects, Sample, as_read_only

_MAX_OUTCOME_MODEL_ROWS = 50_000
_OUTCOME_MODEL_PARAMS = {
    "num_leaves": 8,
    "learning_rate": 0.08,
    "min_data_in_leaf": 30,
    "num_threads": 1,
    "force_row_wise": True,
    "verbosity": -1,
}


class ObjectiveEstimator:
    """Estimates objectives with the score (w - p) / (p (1 - p)) (y - u(x)) in place of the true effect.

    The score's conditional mean is the effect for any u that was fitted without the test rows.

    Attributes
    ----------
    sample : Sample
        The test rows, as the candidates get them.
    scores : ndarray of shape (test rows,)
    source_ate : float
        The inverse-propensity estimate of the ATE on the source rows, before thinning.
    group_weights : ndarray of shape (groups,)
        Each group's fraction of the test rows' weight.
    """

    def __init__(self, trial: Trial) -> None:
        assert trial.rct is not None
        assert trial.test is not None
        table, self.sample, self._groups = trial.draw.sample, trial.test.sample, trial.rct.test_groups
        assert table.propensity is not None
        inverse_propensity = compute_inverse_propensity(table, table.propensity)
        source_rows, test_rows = trial.rct.source_rows, trial.test.rows
        baseline = _predict_baseline(table, inverse_propensity, source_rows, test_rows)
        self.scores = as_read_only(inverse_propensity[test_rows] * (self.sample.y - baseline))
        self.source_ate = compute_mean_difference(table.take(source_rows), np.abs(inverse_propensity[source_rows]))
        self._row_weights = np.broadcast_to(self.sample.get_weight_fractions(), len(self.sample))
        self.group_weights = np.bincount(self._groups, self._row_weights)
        self._validated: set[ComponentConfig] = set()

    def average_groups(self, values: Array) -> Array:
        """Average row ``values`` of shape (n, test rows) within groups, to the shape (n, groups)."""
        return np.array([np.bincount(self._groups, row * self._row_weights) for row in values]) / self.group_weights

    def estimate_objective(self, config: ComponentConfig, effects: Effects) -> Array:
        """Estimate an objective for ``effects`` of shape (n, test rows), of shape (n, groups).

        For ``pehe`` it is the mean squared error minus that of predicting zero.
        """
        if config.name == PEHE.name:
            values = self.average_groups(effects * (effects - 2 * self.scores))
        else:
            if config not in self._validated:
                self._require_linear_objective(config, effects)
                self._validated.add(config)
            values = _call_objective(config, effects, self.scores, self.sample)
            values = (
                self.average_groups(values)
                if values.ndim == 2
                else self._compute_pseudo_values(config, effects, values)
            )
        if not np.isfinite(values).all():
            raise UserError(f"objective={config.label} is NaN or infinite for a candidate on the test rows.")
        return values

    def _compute_pseudo_values(self, config: ComponentConfig, effects: Effects, totals: Array) -> Array:
        """Compute delete-a-group pseudo-values whose weighted mean is ``totals``."""
        masks = (self._groups != group for group in range(len(self.group_weights)))
        partial = np.column_stack(
            [_call_objective(config, effects[:, mask], self.scores[mask], self.sample.take(mask)) for mask in masks]
        )
        deviations = (totals[:, None] - partial) * (1 / self.group_weights - 1)
        return deviations + (totals - deviations @ self.group_weights)[:, None]

    def _require_linear_objective(self, config: ComponentConfig, effects: Effects) -> None:
        """Reject an objective that the scores' noise would bias: one with a second difference along that noise."""
        mean = self.sample.mean(self.scores)
        targets = (mean + step * (self.scores - mean) for step in range(3))
        results = (_call_objective(config, effects, target, self.sample) for target in targets)
        values = np.array([self.sample.mean(result) if result.ndim == 2 else result for result in results])
        curvature = np.abs(np.diff(values, 2, axis=0)).max()
        if objectives[config.name].traits.transform or curvature > 1e-8 * np.abs(values).max():
            raise UserError(
                f"objective={config.label} is not linear in the true effect, so split=rct cannot estimate it without "
                "bias. Use pehe or a linear objective, or data with a true effect."
            )

    @cached_property
    def ate(self) -> Array:
        """The mean score in each group."""
        return self.average_groups(self.scores[None])[0]


def compute_mean_difference(sample: Sample, weights: Array | float = 1.0) -> float:
    """Compute the treated rows' mean outcome minus the controls', with ``weights`` times the sample's own."""
    arms = sample.w.astype(int)
    weights = np.broadcast_to(weights * sample.get_weight_fractions(), len(sample))
    with np.errstate(invalid="ignore"):  # an empty arm gives NaN
        control, treated = np.bincount(arms, weights * sample.y, 2) / np.bincount(arms, weights, 2)
    return float(treated - control)


def estimate_reference_losses(losses: Array, group_weights: Array) -> tuple[Array, Array]:
    """Estimate the losses of a pool's best and median candidates, each named on the other half of the groups.

    Parameters
    ----------
    losses : ndarray of shape (candidates, groups)
    group_weights : ndarray of shape (groups,)

    Returns
    -------
    best, median : ndarray of shape (groups,)
        Unlike the pool's lowest estimate, they are unbiased for the candidates that were named.
    """
    best, median = np.empty((2, len(group_weights)))
    is_odd = np.arange(len(group_weights)) % 2 == 1
    for mask in (is_odd, ~is_odd):
        # Identical candidates count once.
        order = np.unique((losses[:, ~mask] * group_weights[~mask]).sum(axis=1), return_index=True)[1]
        best[mask] = losses[order[0], mask]
        median[mask] = losses[order[[(len(order) - 1) // 2, len(order) // 2]]][:, mask].mean(axis=0)
    return best, median


def _call_objective(config: ComponentConfig, effects: Effects, target: Array, sample: Sample) -> Array:
    values = np.asarray(objectives[config.name].target(effects, target, sample, **config.params), dtype=float)
    if values.shape not in (effects.shape, effects.shape[:1]):
        raise UserError(
            f"objective={config.label} returned shape {values.shape}; expected {effects.shape} or {effects.shape[:1]}."
        )
    return values


def _predict_baseline(table: Sample, inverse_propensity: Array, source_rows: Array, test_rows: Array) -> Array:
    """Fit u(x) on the source rows with the weights that minimize the score's variance, and predict the test rows."""
    import lightgbm  # slow to import, and reading a study does not need it

    rows = source_rows[:_MAX_OUTCOME_MODEL_ROWS]
    used = table.take(np.concatenate([rows, test_rows]))
    features = np.column_stack([np.ones(len(used)), *(encode_covariate(used, i) for i in range(table.X.shape[1]))])
    weights = inverse_propensity[rows] ** 2 * (1 if table.weights is None else table.weights[rows])
    center, scale = table.y[rows].mean(), table.y[rows].std() or 1.0
    dataset = lightgbm.Dataset(features[: len(rows)], (table.y[rows] - center) / scale, weight=weights / weights.mean())
    model = lightgbm.train(_OUTCOME_MODEL_PARAMS, dataset, num_boost_round=60)
    return center + scale * np.asarray(model.predict(features[len(rows) :], num_threads=1))
