"""The statistics that a verdict rests on, averaged over the trials of one table."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from catebench.evaluation import intervals
from catebench.scoring import compute_contributions
from catebench.types import Array, Effects, RowLosses, Sample

RowLoss = Callable[[Effects], RowLosses]

_ROUNDING = 1e-9  # relative to the outcome's SD


@dataclass(frozen=True, eq=False)
class Moments:
    """One mean for each candidate, and the covariance of those means. A candidate that failed has NaN."""

    mean: Array
    covariance: Array

    @property
    def se(self) -> Array:
        return np.sqrt(np.diag(self.covariance))

    def test_positive(self, tested_mask: Array, degrees_of_freedom: float, level: float = 0.95) -> Array:
        """Return which means exceed 0, with a family-wise error rate of 1 - ``level`` over ``tested_mask``."""
        mask = tested_mask & (self.se > 0)
        is_positive = np.zeros(len(self.mean), dtype=bool)
        if mask.any():
            covariance = self.covariance[np.ix_(mask, mask)]
            critical_value = intervals.compute_maximum_critical_value(covariance, degrees_of_freedom, level)
            is_positive[mask] = self.mean[mask] > critical_value * self.se[mask]
        return is_positive


class MomentAccumulator:
    """Averages one statistic over trials that score the same table.

    Each unit (a row or a cluster) sums its contributions to the trials' means before the covariance is taken. A unit
    that is scored again thus adds no false precision, while one that is scored for the first time adds information.
    """

    def __init__(self, unit_count: int) -> None:
        self._unit_count, self._trial_count = unit_count, 0
        self._mean_sum: Array | float = 0.0
        self._contributions: Array | None = None
        self._covariance: Array | None = None

    def add_values(self, values: RowLosses, sample: Sample, row_indices: Array) -> None:
        """Add one trial's ``values``, of shape (candidates, rows), for the rows at ``row_indices`` of the table."""
        units = row_indices if sample.clusters is None else np.unique(sample.clusters)
        if self._contributions is None:
            self._contributions = np.zeros((len(values), self._unit_count))
        for total, contributions in zip(
            self._contributions, compute_adjusted_contributions(values, sample), strict=True
        ):
            total[units] += contributions  # by candidate, since fancy indexing copies
        self._mean_sum = self._mean_sum + sample.mean(values)
        self._trial_count += 1

    def release_units(self) -> None:
        """Reduce the contributions to their covariance, after the last trial."""
        if self._contributions is not None:
            self._covariance, self._contributions = self._contributions @ self._contributions.T, None

    def get_moments(self, variance_factor: float = 1.0) -> Moments:
        """Return the moments of the average over trials, with the covariance multiplied by ``variance_factor``."""
        self.release_units()
        assert self._covariance is not None
        count = self._trial_count
        return Moments(np.asarray(self._mean_sum) / count, variance_factor * self._covariance / count**2)


def compute_adjusted_contributions(values: Array, sample: Sample) -> Array:
    """Compute each unit's contribution to the error of the mean, enlarged for a heavy unit as in HC3.

    A unit with much of the weight pulls the mean toward itself, which would hide its own error.
    """
    contributions = compute_contributions(values, sample)
    if sample.weights is None and sample.clusters is None:
        return contributions
    fractions = np.broadcast_to(sample.get_weight_fractions(), len(sample))
    if sample.clusters is not None:
        fractions = np.bincount(np.unique(sample.clusters, return_inverse=True)[1], fractions)
    return contributions * ((1 - 1 / len(fractions)) / (1 - fractions))


def compute_variance_factor(trial_count: int, validation_fraction: float, is_cross_validated: bool) -> float:
    """Compute the factor by which the variance grows because the scored rows also train the other splits' models.

    The noise of a fitted model enters a statistic through pairs of a scored row and a training row. Cross-validation
    uses each pair in both directions, which doubles that part of the variance. Random splits do so with a probability
    that grows with their number. The factor is applied to the whole variance, and so is conservative.
    """
    if is_cross_validated:
        return 2.0
    reuse = (trial_count - 1) * validation_fraction * (1 - validation_fraction)
    return 1 + reuse / (1 + reuse)


@dataclass(frozen=True, eq=False)
class QuadraticLoss:
    """A row loss of the form weight * (effect - target)^2 + constant, which covers the DR loss and the R-loss."""

    weight: Array
    weighted_target: Array

    @classmethod
    def from_row_loss(cls, row_loss: RowLoss, sample: Sample, row_mask: Array | slice = slice(None)) -> QuadraticLoss:
        """Recover the coefficients on the rows in ``row_mask`` from three evaluations of ``row_loss``."""
        step = float(sample.y.std()) or 1.0  # on the outcome's scale, so that the differences lose no digits
        below, zero, above = row_loss(np.outer([-step, 0.0, step], np.ones(len(sample))))[:, row_mask]
        return cls(((above + below) / 2 - zero) / step**2, (below - above) / (4 * step))

    def fit_constant(self, sample: Sample) -> tuple[float, Array]:
        """Return the constant effect with the least loss, and each row's weighted residual from it."""
        constant = float(sample.mean(self.weighted_target) / sample.mean(self.weight))
        return constant, self.weighted_target - self.weight * constant


def center_effects(effects: Effects, sample: Sample, weight: Array, fold_of_row: Array | None) -> Effects:
    """Center each candidate's predictions within each fold, so that the folds' intercepts do not count as variation."""
    weight = weight * sample.get_weight_fractions()
    centered = np.empty(effects.shape)
    for rows in [slice(None)] if fold_of_row is None else (fold_of_row == fold for fold in np.unique(fold_of_row)):
        centered[:, rows] = effects[:, rows] - (effects[:, rows] @ weight[rows] / weight[rows].sum())[:, None]
    centered[np.ptp(centered, axis=1) <= _ROUNDING * (sample.y.std() or 1.0)] = 0
    return centered


def iter_statistics(
    effects: Effects, sample: Sample, loss: QuadraticLoss, r_loss: QuadraticLoss, fold_of_row: Array | None = None
) -> Iterator[tuple[str, RowLosses]]:
    """Yield the name and row values, of shape (candidates, rows), of each statistic behind the claims.

    ``gain``
        The best constant's loss minus the candidate's.
    ``slope``
        The slope of the loss's target on the prediction: 1 if it is calibrated, and NaN for a constant.
    ``alignment``
        The covariance of the prediction with the R-loss's target, which is 0 if the effect is constant. Where an arm is
        rare, DR scores repeat the outcome models' errors, which the candidates share, and so suggest false variation.
    """
    constant, residual = loss.fit_constant(sample)
    shift = effects - constant
    shift[np.abs(shift).max(axis=1) <= _ROUNDING * (sample.y.std() or 1.0)] = 0
    yield "gain", (2 * residual - loss.weight * shift) * shift
    del shift

    centered = center_effects(effects, sample, loss.weight, fold_of_row)
    variance = sample.mean(loss.weight * centered**2)[:, None]
    variance[variance == 0] = np.nan
    slope = sample.mean(residual * centered)[:, None] / variance
    yield "slope", slope + (residual - slope * loss.weight * centered) * centered / variance
    del centered

    yield "alignment", r_loss.fit_constant(sample)[1] * center_effects(effects, sample, r_loss.weight, fold_of_row)
