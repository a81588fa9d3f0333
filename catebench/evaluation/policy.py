"""Allocate arms under costs and a budget, and estimate what that gains over policies that ignore the covariates."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from catebench.errors import UserError
from catebench.evaluation import intervals
from catebench.evaluation.verdict.assumptions import count_effective_units
from catebench.evaluation.verdict.average_effect import compute_arm_scores
from catebench.evaluation.verdict.moments import compute_adjusted_contributions
from catebench.study import Policy, format_value
from catebench.types import Array, Sample

TARGETED, UNTARGETED = "targeted", "untargeted"
BOUND_LEVEL = 0.975
"""The one-sided level of each bound of a 95% interval."""

_CURVE_POINT_COUNT = 10
_PSEUDO_ROW_COUNT = 2


@dataclass(frozen=True, eq=False)
class SplitPredictions:
    """The held-out predictions of one trial.

    Attributes
    ----------
    rows : ndarray of int, of shape (scored rows,)
        Indices into `HeldOutTable.sample`.
    effects : sequence of ndarray of shape (candidates, scored rows)
        For each treated arm, every candidate's predicted effect against control. A failed candidate has NaN.
    folds : ndarray of shape (scored rows,), optional
        Under cross-validation, the fold whose models predicted each row.
    """

    rows: Array
    effects: Sequence[Array]
    folds: Array | None = None

    @cached_property
    def fold_positions(self) -> list[Array]:
        """For each set of fitted models, the positions in ``rows`` that it predicted."""
        folds = np.zeros(len(self.rows)) if self.folds is None else self.folds
        return [np.flatnonzero(folds == fold) for fold in np.unique(folds)]


@dataclass(frozen=True, eq=False)
class HeldOutTable:
    """One table with its out-of-fold estimates, for any number of arms. Arm 0 is the control.

    Attributes
    ----------
    sample : Sample
        The rows with overlap. Its ``w`` holds each row's arm, from 0 to ``arms``.
    arms : tuple of str
        The labels of the control and of each treated arm.
    outcomes, propensities : ndarray of shape (arms + 1, rows)
        Each arm's out-of-fold mean outcome and probability. `scores` is derived from them.
    is_estimated : bool
        Whether ``propensities`` are estimated.
    splits : sequence of SplitPredictions
    selected : tuple of int
        For each treated arm, the index of its selected candidate.
    costs : ndarray of shape (arms, rows)
        The result of `build_costs`.
    variance_factor : float
        The result of `compute_variance_factor`.
    has_heterogeneity : bool
        Whether the verdict of any arm finds that its effect varies.
    """

    sample: Sample
    arms: tuple[str, ...]
    outcomes: Array
    propensities: Array
    is_estimated: bool
    splits: Sequence[SplitPredictions]
    selected: tuple[int, ...]
    costs: Array
    variance_factor: float
    has_heterogeneity: bool

    @cached_property
    def scores(self) -> Array:
        """The DR scores, of shape (arms + 1, rows)."""
        return compute_arm_scores(self.sample, self.outcomes, self.propensities, self.is_estimated)

    @cached_property
    def weights(self) -> Array:
        """Each row's fraction of the total weight."""
        return np.broadcast_to(self.sample.get_weight_fractions(), len(self.sample))

    @cached_property
    def split_counts(self) -> Array:
        """The number of splits that scored each row."""
        return np.bincount(np.concatenate([split.rows for split in self.splits]), minlength=len(self.sample))

    @cached_property
    def valid_masks(self) -> list[Array]:
        """For each treated arm, which candidates have predictions in every split."""
        by_arm = zip(*(split.effects for split in self.splits), strict=True)
        return [~np.any([np.isnan(effects).any(axis=1) for effects in arm_effects], axis=0) for arm_effects in by_arm]

    def count_units(self, arms: Sequence[int], row_mask: Array | slice = slice(None)) -> float:
        """Count the effective units of the smallest of ``arms``, among the rows in ``row_mask``."""
        rows = replace(self.sample, X=self.sample.X[:, :0]).take(row_mask)
        if not len(rows):
            return 0.0
        return min(count_effective_units(replace(rows, w=rows.w == arm))[1] for arm in arms)

    def take(self, row_mask: Array) -> HeldOutTable:
        """Return the rows in ``row_mask``, with the splits reindexed."""
        if row_mask.all():
            return self
        new_indices, splits = row_mask.cumsum() - 1, []
        for split in self.splits:
            mask = row_mask[split.rows]
            effects, folds = [values[:, mask] for values in split.effects], split.folds
            splits.append(
                SplitPredictions(new_indices[split.rows[mask]], effects, None if folds is None else folds[mask])
            )
        arrays = {name: getattr(self, name)[:, row_mask] for name in ("outcomes", "propensities", "costs")}
        return replace(self, sample=self.sample.take(row_mask), splits=splits, **arrays)

    @property
    def scored(self) -> HeldOutTable:
        """The rows that some split scored."""
        return self if self.split_counts.all() else self._scored_subset

    @cached_property
    def _scored_subset(self) -> HeldOutTable:
        return self.take(self.split_counts > 0)

    @cached_property
    def pseudo_variances(self) -> Array:
        """For each treated arm, the variance that `_PSEUDO_ROW_COUNT` influential rows add to its mean effect.

        A few rows without a rare event have almost no sample variance. As in Agresti and Coull's interval, pseudo-rows
        prevent that. Their square is the size-biased mean square, which for a rare event is that of one event.
        """
        effects = self.scores[1:] - self.scores[0]
        squares = ((effects - self.sample.mean(effects)[:, None]) * self.weights) ** 2
        return np.array([_PSEUDO_ROW_COUNT * row @ (row / (row.sum() or 1)) for row in squares])


def build_costs(policy: Policy, arm_count: int, row_count: int, columns: Mapping[str, Array]) -> Array:
    """Expand ``policy.cost`` to a cost for each treated arm and row.

    Parameters
    ----------
    policy : Policy
    arm_count, row_count : int
        The numbers of treated arms and of rows.
    columns : mapping of str to ndarray of shape (rows,)
        The values of ``policy.cost_columns``.

    Returns
    -------
    ndarray of shape (arms, rows)
    """
    if isinstance(policy.cost, list) and len(policy.cost) != arm_count:
        raise UserError(
            f"policy.cost={format_value(policy.cost)} has {len(policy.cost)} items; expected {arm_count}, one for each "
            "treated arm in the order of data.treated. The control has no cost."
        )
    for name in policy.cost_columns:
        if (invalid_mask := ~(np.isfinite(columns[name]) & (columns[name] >= 0))).any():
            raise UserError(
                f"policy.cost: the column {name!r} is missing or negative in {invalid_mask.sum():,} of {row_count:,} "
                "rows. Give every row the cost that treating it would have."
            )
    costs = np.broadcast_arrays(*(columns[item] if isinstance(item, str) else [item] for item in policy.cost_items))
    return np.broadcast_to(np.array(costs, dtype=float), (arm_count, row_count))


def allocate_arms(effects: Array, costs: Array, policy: Policy) -> Array:
    """Assign each row the arm with the highest predicted net benefit, within ``policy.budget``.

    Under a budget, upgrades are made in order of net benefit for each unit of cost (Sverdrup et al., maq), and stop
    before the first that would exceed it. Ties go to the earlier row, and to the cheaper arm.

    Parameters
    ----------
    effects : ndarray of shape (arms, rows)
        Each treated arm's predicted effect against control.
    costs : ndarray of shape (arms, rows)
        The result of `build_costs`.
    policy : Policy

    Returns
    -------
    ndarray of int, of shape (rows,)
        0 for the control, and k for the arm of ``effects[k - 1]``.
    """
    arms, steps = _list_upgrades(policy.signed_value * effects - costs, costs)
    limit = np.inf if policy.budget is None else policy.budget * len(arms) * (1 + 1e-9)  # allows for rounding
    taken_count = np.searchsorted(steps.costs.cumsum(), limit, side="right")
    rows, last_indices = np.unique(steps.rows[:taken_count][::-1], return_index=True)
    arms[rows] = steps.targets[:taken_count][::-1][last_indices]
    return arms


def compute_allocation(benefits: Array, costs: Array, weights: Array, budget: float | None) -> Array:
    """Compute the probability of each arm under the allocation that maximizes the mean of ``benefits``.

    It differs from `allocate_arms` only at the budget's margin, which tied rows share equally.

    Parameters
    ----------
    benefits, costs : ndarray of shape (arms, rows)
        Relative to control.
    weights : ndarray of shape (rows,)
    budget : float or None
        The limit on the weighted mean cost.

    Returns
    -------
    ndarray of shape (arms + 1, rows)
    """
    if budget is None:
        benefits, costs = _prepend_control(benefits), _prepend_control(costs)
        arms = np.where(benefits == benefits.max(axis=0), costs, np.inf).argmin(axis=0)
        return (arms == np.arange(len(benefits))[:, None]).astype(float)
    arms, steps = _list_upgrades(benefits, costs)
    allocation = (arms == np.arange(len(benefits) + 1)[:, None]).astype(float)
    ties = np.unique(-steps.slopes, return_inverse=True)[1]
    spends = np.bincount(ties, steps.costs * weights[steps.rows]) / weights.sum()
    fractions = np.clip((budget - spends.cumsum() + spends) / spends, 0, 1)[ties]
    np.add.at(allocation, (steps.targets, steps.rows), fractions)
    np.subtract.at(allocation, (steps.sources, steps.rows), fractions)
    return allocation


def _prepend_control(values: Array) -> Array:
    return np.vstack([np.zeros(values.shape[1]), values])


class _Upgrades(NamedTuple):
    """Moves of a row from the arm in ``sources`` to the costlier one in ``targets``, by descending slope."""

    rows: Array
    sources: Array
    targets: Array
    costs: Array
    slopes: Array


def _list_upgrades(benefits: Array, costs: Array) -> tuple[Array, _Upgrades]:
    """Return each row's best free arm, and the rising steps along its upper concave hull of benefit against cost."""
    benefits, costs = _prepend_control(benefits), _prepend_control(costs)
    free_arms = np.where(costs == 0, benefits, -np.inf).argmax(axis=0)
    rows, sources, slopes, parts = np.arange(len(free_arms)), free_arms, np.full(len(free_arms), np.inf), []
    for _ in range(len(benefits) - 1):
        rises, runs = (values[:, rows] - values[sources, rows] for values in (benefits, costs))
        ratios = np.divide(rises, runs, out=np.zeros_like(rises), where=runs > 0)
        targets = np.where(ratios == ratios.max(axis=0), runs, np.inf).argmin(axis=0)
        slopes = np.minimum(slopes, ratios.max(axis=0))  # so that rounding cannot reorder a row's steps
        step = (rows, sources, targets, runs[targets, np.arange(len(rows))], slopes)
        parts.append(upgrades := _Upgrades(*(values[slopes > 0] for values in step)))
        rows, sources, slopes = upgrades.rows, upgrades.targets, upgrades.slopes
        if not len(rows):
            break
    upgrades = _Upgrades(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.lexsort((upgrades.rows, -upgrades.slopes))
    return free_arms, _Upgrades(*(values[order] for values in upgrades))


def evaluate_policy(table: HeldOutTable, policy: Policy) -> dict[str, pd.DataFrame]:
    """Estimate the value of the selected models' policy, and its gain over the best untargeted policy.

    Parameters
    ----------
    table : HeldOutTable
    policy : Policy

    Returns
    -------
    dict of str to DataFrame
        ``policy`` and, if the policy has a cost, ``policy_curve``. Neither has the column ``data``.
    """
    table = table.scored
    evaluator, identity = _PolicyEvaluator(table, policy), np.eye(len(table.arms))
    # The selection could have been one candidate for all arms, or have differed in any one arm.
    choices = {table.selected, *_iter_uniform_choices(table)}
    for arm, valid_mask in enumerate(table.valid_masks):
        choices |= {
            (*table.selected[:arm], int(index), *table.selected[arm + 1 :]) for index in np.flatnonzero(valid_mask)
        }
    critical_value = evaluator.compute_selection_critical_value(sorted(choices))
    rows = [{"policy": TARGETED, **evaluator.estimate_targeted(table.selected, critical_value)}]
    uniform = list(zip(table.arms, identity, strict=True))
    if policy.budget is not None:
        uniform.insert(0, (UNTARGETED, evaluator.rivals[np.argmax(evaluator.rivals @ evaluator.arm_values)]))
    rows += [{"policy": label, **evaluator.estimate_untargeted(mixture)} for label, mixture in uniform]
    frames = {"policy": pd.DataFrame(rows)}

    unconstrained = _PolicyEvaluator(table, replace(policy, budget=None))
    if (max_spend := unconstrained.summarize_allocation(unconstrained.allocate_rows(table.selected))["mean_cost"]) > 0:
        points = []
        for budget in max_spend * np.arange(1, _CURVE_POINT_COUNT + 1) / _CURVE_POINT_COUNT:
            constrained = _PolicyEvaluator(table, replace(policy, budget=budget))
            points.append({"budget": budget, **constrained.estimate_targeted(table.selected, critical_value)})
        frames["policy_curve"] = pd.DataFrame(points)
    return frames


def evaluate_candidates(table: HeldOutTable, policy: Policy) -> pd.DataFrame:
    """Estimate the gain of each candidate's policy, with that candidate used for every arm.

    Parameters
    ----------
    table : HeldOutTable
    policy : Policy

    Returns
    -------
    DataFrame
        The numeric columns of ``policy.csv``, indexed by candidate. A failed candidate has no row.
    """
    evaluator, choices = _PolicyEvaluator(table.scored, policy), list(_iter_uniform_choices(table))
    critical_value = evaluator.compute_selection_critical_value(choices)
    rows = [evaluator.estimate_targeted(choice, critical_value) for choice in choices]
    return pd.DataFrame(rows, index=[choice[0] for choice in choices])


def _iter_uniform_choices(table: HeldOutTable) -> Iterator[tuple[int, ...]]:
    for index in np.flatnonzero(np.all(table.valid_masks, axis=0)):
        yield (int(index),) * len(table.selected)


def compute_selection_critical_value(contributions: Array) -> float:
    """Compute the normal critical value of a bound that holds for all of several estimates at once.

    Parameters
    ----------
    contributions : ndarray of shape (estimates, units)
        Each unit's contribution to each estimate's error.

    Returns
    -------
    float
    """
    covariance = contributions @ contributions.T
    mask = np.diag(covariance) > 0
    covariance = covariance[np.ix_(mask, mask)] if mask.any() else np.eye(1)
    return intervals.compute_maximum_critical_value(covariance, level=BOUND_LEVEL)


class _PolicyEvaluator:
    """Compares allocations with ``rivals``: the mixtures of arms, of shape (rivals, arms + 1), that could be best."""

    def __init__(self, table: HeldOutTable, policy: Policy) -> None:
        self._table, self._policy, self._sample = table, policy, table.sample
        self._costs = _prepend_control(table.costs)
        self._net_scores = policy.signed_value * table.scores - self._costs
        self.arm_values = table.sample.mean(self._net_scores)
        self.rivals = _list_rivals(table.sample.mean(self._costs), policy.budget)
        self._degrees_of_freedom = max(table.count_units(range(len(table.arms))) - 1, 1)
        self._pseudo_variance = policy.value**2 * table.pseudo_variances.max()

    def allocate_rows(self, choice: tuple[int, ...]) -> Array:
        """Average over splits the allocation by the candidates in ``choice``, one for each arm."""
        table, total = self._table, np.zeros(self._costs.shape)
        for split in table.splits:
            effects = np.array([values[index] for values, index in zip(split.effects, choice, strict=True)])
            # Each fold spends its own budget: the other folds' predictions depend on this fold's outcomes.
            for positions in split.fold_positions:
                costs = table.costs[:, (rows := split.rows[positions])]
                benefits = self._policy.signed_value * effects[:, positions] - costs
                total[:, rows] += compute_allocation(benefits, costs, table.weights[rows], self._policy.budget)
        return total / table.split_counts

    def summarize_allocation(self, allocation: Array) -> dict[str, Any]:
        """Compute the treated fraction, in all and for each of several arms, the mean cost and the net value."""
        fractions = self._sample.mean(allocation[1:]) if len(allocation) > 2 else ()
        return {
            "treated_fraction": self._sample.mean(1 - allocation[0]),
            **{f"arm_{arm}_fraction": fraction for arm, fraction in enumerate(fractions, 1)},
            "mean_cost": self._sample.mean((allocation * self._costs).sum(axis=0)),
            "value": self._sample.mean((allocation * self._net_scores).sum(axis=0)),
        }

    def compute_selection_critical_value(self, choices: Sequence[tuple[int, ...]]) -> float:
        """Compute the critical value of a lower bound that holds for all ``choices``, against the strongest rival."""
        rivals = self.rivals[[np.argmax(self.rivals @ self.arm_values)]]
        differences = (self._subtract_rivals(self.allocate_rows(choice), rivals)[0][0] for choice in choices)
        return compute_selection_critical_value(
            np.array([compute_adjusted_contributions(values, self._sample) for values in differences])
        )

    def estimate_targeted(self, choice: tuple[int, ...], critical_value: float) -> dict[str, Any]:
        """Compute the columns of ``policy.csv`` for the candidates in ``choice``."""
        table, allocation = self._table, self.allocate_rows(choice)
        columns = self._estimate_gain(allocation, table.variance_factor, critical_value)
        # If neither the effects nor the costs vary, no policy gains.
        can_gain = table.has_heterogeneity or np.ptp(table.costs, axis=1).any()
        if columns["gain_low"] > 0 and not (can_gain and self._is_confirmed_by_r_scores(allocation)):
            columns["gain_low"] = 0.0
        return columns

    def estimate_untargeted(self, mixture: Array) -> dict[str, Any]:
        """Compute the columns of ``policy.csv`` for arms that are assigned at random, in the proportions given."""
        allocation = np.broadcast_to(mixture[:, None], self._costs.shape)
        return self._estimate_gain(allocation, 1.0, intervals.compute_critical_value(np.inf))

    def _subtract_rivals(self, allocation: Array, rivals: Array) -> tuple[Array, Array]:
        """Return each row's gain over each rival, and for each rival the largest difference in a probability."""
        distances = np.maximum(allocation.max(axis=1) - rivals, rivals - allocation.min(axis=1)).max(axis=1).round(12)
        differences = (allocation * self._net_scores).sum(axis=0) - rivals @ self._net_scores
        # A rounding error in the probabilities would be a significant multiple of the average effect.
        differences[distances == 0] = 0
        return differences, distances

    def _estimate_gain(self, allocation: Array, variance_factor: float, critical_value: float) -> dict[str, Any]:
        """Bound the least gain over the rivals. Only the upper bound must hold for all of them at once."""
        differences, distances = self._subtract_rivals(allocation, self.rivals)
        gains, contributions = self._sample.mean(differences), compute_adjusted_contributions(differences, self._sample)
        errors = np.sqrt(variance_factor * (contributions**2).sum(axis=1) + distances**2 * self._pseudo_variance)
        lower, upper = (
            intervals.convert_to_student_quantile(value, self._degrees_of_freedom)
            for value in (critical_value, ndtri(1 - (1 - BOUND_LEVEL) / max(int(np.count_nonzero(errors)), 1)))
        )
        return self.summarize_allocation(allocation) | {
            "gain": gains.min(),
            "gain_low": (gains - lower * errors).min(),
            "gain_high": (gains + upper * errors).min(),
        }

    def _is_confirmed_by_r_scores(self, allocation: Array) -> bool:
        """Test the gain over each single arm again, on the R-loss's scores for each pair of arms.

        Where an arm is rare and its propensity is estimated, DR scores repeat the outcome models' errors, which the
        candidates share. These scores give such rows almost no weight.
        """
        table, sample = self._table, self._sample
        if not table.is_estimated:
            return True
        critical_value = intervals.compute_maximum_critical_value(np.eye(1), self._degrees_of_freedom)
        for rival in np.nonzero(self.rivals == 1)[1]:
            values = np.zeros(len(sample))
            for arm in set(range(len(table.arms))) - {rival}:
                e = table.propensities[arm] / (table.propensities[arm] + table.propensities[rival])
                treatment_residual = np.isin(sample.w, (arm, rival)) * ((sample.w == arm) - e)
                outcome_residual = sample.y - e * table.outcomes[arm] - (1 - e) * table.outcomes[rival]
                cost = treatment_residual * (self._costs[arm] - self._costs[rival])
                values += allocation[arm] * treatment_residual * (self._policy.signed_value * outcome_residual - cost)
            variance = table.variance_factor * (compute_adjusted_contributions(values, sample) ** 2).sum()
            if sample.mean(values) <= critical_value * np.sqrt(variance):
                return False
        return True


def _list_rivals(mean_costs: Array, budget: float | None) -> Array:
    """List the vertices of the untargeted policies: each affordable arm, and each pair that spends ``budget``."""
    identity, limit = np.eye(len(mean_costs)), np.inf if budget is None else budget
    is_affordable = mean_costs <= limit * (1 + 1e-9)  # allows for rounding in the mean
    rivals = list(identity[is_affordable])
    for cheap, costly in product(np.flatnonzero(mean_costs < limit * (1 - 1e-9)), np.flatnonzero(~is_affordable)):
        fraction = (limit - mean_costs[cheap]) / (mean_costs[costly] - mean_costs[cheap])
        rivals.append((1 - fraction) * identity[cheap] + fraction * identity[costly])
    return np.array(rivals)
