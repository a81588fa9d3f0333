"""Means, intervals and paired differences over both the seeds and the test rows of randomized trials.

Seeds reuse the same test rows, so more seeds do not reduce those rows' sampling error. The variance of a mean is the
variance between groups of test rows, after averaging over seeds, plus the variance between seeds. Selectors agree in
most seeds and differ greatly in a few, so the second part also allows for one such seed that was not drawn.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from catebench.evaluation import intervals
from catebench.types import Array


@dataclass(frozen=True, eq=False)
class Panel:
    """One scenario's estimates.

    Attributes
    ----------
    values : ndarray of shape (items, seeds, groups)
        An item is a selector or a candidate.
    seeds : ndarray of shape (seeds,)
    group_weights : ndarray of shape (groups,)
    source, test_digest : str
        The data set, and the identity of the test rows. Panels of one source may share people.
    unseen_deviation : float
        How far from the mean a seed that was not drawn may be. See `compute_unseen_deviation`.
    """

    values: Array
    seeds: Array
    group_weights: Array
    source: str = ""
    test_digest: str = ""
    unseen_deviation: float = 0.0

    def compute_means(self) -> Array:
        """Compute each item's mean, of shape (items,)."""
        return (self.values.mean(axis=1) * self.group_weights).sum(axis=1)

    def scale_by_last_item(self) -> Self:
        """Return the delta-method values of each item's mean divided by the last item's, without that item."""
        *numerators, denominator = self.compute_means()
        ratios = np.array(numerators)[:, None, None] / denominator
        values = ratios + (self.values[:-1] - ratios * self.values[-1]) / denominator
        return replace(self, values=values, unseen_deviation=self.unseen_deviation / denominator)


def compute_unseen_deviation(pool_losses: Sequence[Array]) -> float:
    """Compute the cost of a poor selection from each seed's candidate losses: the largest gap of median to best."""
    return max(float(np.median(np.unique(losses)) - losses.min()) for losses in pool_losses)


@dataclass(frozen=True, eq=False)
class PanelMoments:
    """The items' means over some panels, and the two parts of their covariance."""

    means: Array
    row_covariance: Array
    seed_covariance: Array
    unseen_variance: float
    group_count: int
    seed_count: int

    @classmethod
    def from_panels(cls, panels: Sequence[Panel]) -> Self:
        """Weight ``panels`` equally. They must have the same items."""
        seeds = np.unique(np.concatenate([panel.seeds for panel in panels]))
        means = [panel.compute_means() for panel in panels]
        seed_errors = np.zeros((len(means[0]), len(seeds)))
        row_errors: dict[str, dict[str, Array]] = defaultdict(dict)
        for panel, mean in zip(panels, means, strict=True):
            deviations, weights = (panel.values - mean[:, None, None]) / len(panels), panel.group_weights
            seed_errors[:, seeds.searchsorted(panel.seeds)] += (deviations * weights).sum(axis=2) / len(panel.seeds)
            errors = deviations.mean(axis=1) * weights / np.sqrt(1 - weights)  # HC2
            row_errors[panel.source][panel.test_digest] = row_errors[panel.source].get(panel.test_digest, 0) + errors
        # Different test rows of one source may overlap, and the factor bounds any correlation between them.
        row_covariance = np.sum(
            [len(tables) * errors @ errors.T for tables in row_errors.values() for errors in tables.values()], axis=0
        )
        seed_covariance = seed_errors @ seed_errors.T * len(seeds) / max(len(seeds) - 1, 1)
        group_count = min(round(1 / (panel.group_weights**2).sum()) for panel in panels)  # Kish's effective number
        unseen_variance = sum((panel.unseen_deviation / len(panel.seeds) / len(panels)) ** 2 for panel in panels)
        return cls(np.mean(means, axis=0), row_covariance, seed_covariance, unseen_variance, group_count, len(seeds))

    def compute_half_widths(self, row_variances: Array, seed_variances: Array, critical_value: float) -> Array:
        """Convert a normal ``critical_value`` to half-widths, with Satterthwaite's degrees of freedom.

        They are NaN for a single seed, or a variance of zero.
        """
        variances = row_variances + seed_variances + self.unseen_variance
        half_widths = np.full(variances.shape, np.nan)
        for index in zip(*np.nonzero((variances > 0) & (self.seed_count > 1)), strict=True):
            fraction = row_variances[index] / variances[index]
            degrees_of_freedom = intervals.compute_satterthwaite_degrees(fraction, self.group_count, self.seed_count)
            quantile = intervals.convert_to_student_quantile(critical_value, degrees_of_freedom)
            half_widths[index] = quantile * np.sqrt(variances[index])
        return half_widths


def estimate_mean(panels: Sequence[Panel], name: str) -> dict[str, float]:
    """Return the only item's mean and its 95% interval, as ``name``, ``name_low`` and ``name_high``."""
    moments = PanelMoments.from_panels(panels)
    (half_width,) = moments.compute_half_widths(
        moments.row_covariance[0], moments.seed_covariance[0], intervals.compute_critical_value(np.inf)
    )
    return _label_interval(name, moments.means[0], half_width)


def estimate_mean_given_seeds(panel: Panel, name: str) -> dict[str, float]:
    """As `estimate_mean`, with an interval over the test rows alone."""
    moments = PanelMoments.from_panels([panel])
    critical_value = intervals.compute_critical_value(max(moments.group_count - 1, 1))
    return _label_interval(name, moments.means[0], critical_value * np.sqrt(moments.row_covariance[0, 0]))


def estimate_mean_over_seeds(values: Array, name: str) -> dict[str, float]:
    """As `estimate_mean`, for one value for each seed."""
    if len(values) < 2:
        return _label_interval(name, values.mean(), np.nan)
    error = values.std(ddof=1) / np.sqrt(len(values))
    return _label_interval(name, values.mean(), intervals.compute_critical_value(len(values) - 1) * error)


def _label_interval(name: str, mean: float, half_width: float) -> dict[str, float]:
    return {name: mean, f"{name}_low": mean - half_width, f"{name}_high": mean + half_width}


def compare_items(panels: Sequence[Panel]) -> pd.DataFrame:
    """Compute the paired differences of losses, with 95% intervals that hold for all pairs at once.

    Returns
    -------
    DataFrame
        One row for each ordered pair of indices, ``item`` and ``baseline``, including an item with itself.
    """
    # Centering removes the noise that all items share, which would leave its rounding error in the differences.
    moments = PanelMoments.from_panels([replace(panel, values=panel.values - panel.values[0]) for panel in panels])
    covariances = moments.row_covariance, moments.seed_covariance
    row_variances, seed_variances = (intervals.compute_difference_errors(part) ** 2 for part in covariances)
    critical_value = intervals.compute_pairwise_critical_value(covariances[0] + covariances[1])
    half_widths = moments.compute_half_widths(row_variances, seed_variances, critical_value).ravel()
    items, baselines = np.indices(row_variances.shape).reshape(2, -1)
    half_widths[items == baselines] = np.nan
    differences = moments.means[items] - moments.means[baselines]
    return pd.DataFrame(
        {
            "item": items,
            "baseline": baselines,
            "baseline_leads": baselines == moments.means.argmin(),
            "trials": sum(len(panel.seeds) for panel in panels),
            "difference": differences,
            "difference_low": differences - half_widths,
            "difference_high": differences + half_widths,
            "told_apart": np.abs(differences) > half_widths,
            "row_error": np.sqrt(row_variances).ravel(),
            "seed_error": np.sqrt(seed_variances).ravel(),
            "unseen_error": np.sqrt(moments.unseen_variance),
            "groups": moments.group_count,
            "independent_seeds": moments.seed_count,
        }
    )
