"""Binned curves and histograms of one trial, with at least `MIN_ROWS` rows per bin for privacy."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from catebench.metrics.targeting import is_constant
from catebench.scoring import compute_standard_error
from catebench.types import Array, Sample, Truth

MIN_ROWS = 10
_HISTOGRAM_BINS = 24


@dataclass(frozen=True, eq=False)
class Bins:
    """Each row's bin index and weight. The index is -1 for a row in no bin."""

    indices: Array
    weights: Array

    @classmethod
    def from_values(cls, values: Array, weights: Array | None, max_bins: int, categorical: bool = False) -> Self:
        """Build up to ``max_bins`` quantile bins that keep ties together. NaN and rare categories get no bin."""
        observed_mask = ~np.isnan(values)
        _, level_indices, counts = np.unique(values[observed_mask], return_inverse=True, return_counts=True)
        if categorical:
            most_frequent = np.argsort(-counts, kind="stable")[:max_bins]
            kept_mask = np.isin(np.arange(len(counts)), most_frequent) & (counts >= MIN_ROWS)
            level_bins = np.where(kept_mask, kept_mask.cumsum() - 1, -1)
        else:
            bin_size = MIN_ROWS if len(counts) <= max_bins else max(MIN_ROWS, int(observed_mask.sum()) // max_bins)
            level_bins = np.full(len(counts), -1)
            if ends := _find_bin_ends(counts, bin_size):
                level_bins = np.repeat(np.arange(len(ends)), np.diff([0, *ends]))
        indices = np.full(len(values), -1)
        indices[observed_mask] = level_bins[level_indices]
        return cls(indices, np.ones(len(values)) if weights is None else weights)

    @property
    def row_counts(self) -> Array:
        """The number of rows in each bin."""
        return np.bincount(self.indices + 1)[1:]

    def sum(self, values: Array | float) -> Array:
        """Compute the weighted sum of ``values`` in each bin."""
        return np.bincount(self.indices + 1, self.weights * values)[1:]

    def mean(self, values: Array) -> Array:
        """Compute the weighted mean of ``values`` in each bin."""
        return self.sum(values) / self.sum(1.0)

    def sd(self, values: Array) -> Array:
        """Compute the weighted standard deviation of ``values`` in each bin."""
        return np.sqrt(self.mean((values - np.append(self.mean(values), 0)[self.indices]) ** 2))


def compute_round_edges(values: Array) -> Array:
    """Compute evenly spaced round edges over the trimmed range of ``values``, at half-integers for integers."""
    ordered = np.sort(values[~np.isnan(values)])
    if len(ordered) < 2 * MIN_ROWS:
        return np.array([])
    trim_count = max(MIN_ROWS - 1, len(ordered) // 500)
    low, high = ordered[trim_count], ordered[-1 - trim_count]
    min_step = (high - low or abs(high) or 1.0) / np.clip(len(ordered) // 25, 10, _HISTOGRAM_BINS)
    step = next(
        width for width in np.array([1, 2, 5, 10, 20]) * 10 ** np.floor(np.log10(min_step)) if width >= min_step
    )
    if step <= 1 and not (ordered % 1).any():
        return np.arange(low - 0.5, high + 1)
    return np.arange(np.floor(low / step), np.floor(high / step) + 2) * step


def compute_histogram(values: Array, weights: Array | None, edges: Array) -> dict[str, Array]:
    """Compute row counts and weight fractions. Sparse bins are merged, and outliers go to the outer bins."""
    observed_mask = ~np.isnan(values)
    if len(edges) < 2 or observed_mask.sum() < MIN_ROWS:
        return {}
    interval_indices = np.searchsorted(edges[1:-1], values[observed_mask], side="right")
    first_index = interval_indices.min()
    counts = np.bincount(interval_indices - first_index)
    mass = np.bincount(interval_indices - first_index, None if weights is None else weights[observed_mask])
    ends = np.array(_find_bin_ends(counts, MIN_ROWS))
    starts = np.array([start + np.argmax(counts[start:] > 0) for start in [0, *ends[:-1]]])
    return {
        "low": edges[first_index + starts],
        "high": edges[first_index + ends],
        "rows": np.add.reduceat(counts, starts),
        "share": np.add.reduceat(mass, starts) / mass.sum(),
    }


def _find_bin_ends(counts: Array, bin_size: int) -> list[int]:
    """Return end indices that group ``counts`` into bins of ``bin_size`` rows, merging a small remainder."""
    cumulative_counts = counts.cumsum().tolist()
    ends, assigned_count = [], 0
    while cumulative_counts and cumulative_counts[-1] - assigned_count >= max(MIN_ROWS, bin_size / 2):
        ends.append(min(bisect_left(cumulative_counts, assigned_count + bin_size) + 1, len(counts)))
        assigned_count = cumulative_counts[ends[-1] - 1]
    return [*ends[:-1], len(counts)] if ends else []


Block = dict[str, Any]

_CURVE_BINS = 40
_OUTCOME_BINS = 15  # outcomes are noisy, so their means need larger bins
_MAX_CATEGORIES = 8
_CALIBRATION_BINS = 5
_TARGETING_STEPS = 20
_MAX_SELECTION_ROWS = 5000
_PROPENSITY_EDGES = np.arange(41) / 40


def select_plot_covariate(sample: Sample, signal: Array) -> int:
    """Return the index of the column whose bins explain the most variance of ``signal``, corrected for bin count."""
    row_slice = slice(None, None, len(sample) // _MAX_SELECTION_ROWS + 1)
    centered = signal[row_slice] - signal[row_slice].mean()
    explained = []
    for index, column in enumerate(sample.X[row_slice].T):
        bins = Bins.from_values(column, None, _MAX_CATEGORIES, index in sample.categorical)
        bin_count = len(bins.row_counts)
        explained.append(
            bins.row_counts @ bins.mean(centered) ** 2 - bin_count * centered.var() if bin_count > 1 else -np.inf
        )
    return int(np.argmax(explained))


def bin_covariate(sample: Sample, column: int) -> Bins:
    """Bin ``sample`` by the covariate at index ``column``."""
    categorical, max_bins = column in sample.categorical, int(np.clip(len(sample) // 20, _MAX_CATEGORIES, _CURVE_BINS))
    return Bins.from_values(
        sample.X[:, column], sample.weights, _MAX_CATEGORIES if categorical else max_bins, categorical
    )


def compute_curve(bins: Bins, x: Array, values: Array) -> Block:
    """Compute the mean of ``x``, and the mean and standard deviation of ``values``, in each bin."""
    return {"x": bins.mean(x), "mean": bins.mean(values), "sd": bins.sd(values), "rows": bins.row_counts}


def compute_data_curves(sample: Sample, truth: Truth | None, column: int) -> Iterator[Block]:
    """Yield binned curves of the true functions and of each arm's observed outcome against a covariate."""
    bins = bin_covariate(sample, column)
    for name, values in vars(truth).items() if truth else ():
        if values is not None:
            yield {"curve": name, **compute_curve(bins, sample.X[:, column], values)}
    for arm, name in enumerate(("control", "treated")):
        x, y = sample.X[sample.w == arm, column], sample.y[sample.w == arm]
        weights = None if sample.weights is None else sample.weights[sample.w == arm]
        categorical = column in sample.categorical
        if categorical:  # use the same categories as the truth curves
            x = np.where(bins.indices[sample.w == arm] < 0, np.nan, x)
        yield {"curve": name, **compute_curve(Bins.from_values(x, weights, _OUTCOME_BINS, categorical), x, y)}


def compute_data_histograms(sample: Sample, column: int) -> Iterator[Block]:
    """Yield each arm's histograms of a covariate, the outcome and the treatment."""
    x = sample.X[:, column]
    if column in sample.categorical:
        yield from _compute_category_histograms(sample, np.where(bin_covariate(sample, column).indices < 0, np.nan, x))
    else:
        yield from _compute_arm_histograms("covariate", sample, x, compute_round_edges(x))
    yield from _compute_arm_histograms(
        "outcome", sample, sample.y, np.arange(-0.5, 2) if sample.binary else compute_round_edges(sample.y)
    )
    yield from _compute_arm_histograms("treatment", sample, sample.w, np.arange(-0.5, 2))


def compute_overlap_histograms(source: str, sample: Sample, propensity: Array) -> Iterator[Block]:
    """Yield each arm's histogram of ``propensity``. ``source`` is "true", "stated" or "estimated"."""
    return _compute_arm_histograms(f"{source} propensity", sample, propensity, _PROPENSITY_EDGES)


def bin_true_effect(sample: Sample, true_effect: Array) -> Bins:
    """Bin ``sample`` by ``true_effect``."""
    return _bin_effect(sample, true_effect, _CURVE_BINS // 2)


def compute_calibration_curve(sample: Sample, effect: Array, scores: Array) -> Block:
    """Compute the mean prediction and the mean DR score in quantile bins of ``effect``."""
    bins = _bin_effect(sample, effect, _CALIBRATION_BINS)
    observed = bins.mean(scores)
    membership = np.arange(len(observed))[:, None] == bins.indices
    influence = membership * (scores - observed[:, None]) / sample.mean(membership)[:, None]
    error = compute_standard_error(influence, sample)
    return {"predicted": bins.mean(effect), "observed": observed, "se": error, "rows": bins.row_counts}


def compute_targeting_curve(sample: Sample, effect: Array, scores: Array) -> Block:
    """Compute the TOC: the mean DR score in each top fraction by ``effect``, minus the overall mean."""
    bins = _bin_effect(sample, -effect, _TARGETING_STEPS)
    weight = bins.sum(1.0).cumsum()
    fraction, top_mean, overall_mean = (
        weight / bins.weights.sum(),
        bins.sum(scores).cumsum() / weight,
        sample.mean(scores),
    )
    influence = scores - top_mean[:, None]
    influence *= np.arange(len(fraction))[:, None] >= bins.indices
    influence /= fraction[:, None]
    influence -= scores - overall_mean
    errors = compute_standard_error(influence, sample)
    return {"share": fraction, "toc": top_mean - overall_mean, "se": errors, "rows": bins.row_counts.cumsum()}


def _bin_effect(sample: Sample, effect: Array, max_bins: int) -> Bins:
    """Bin by ``effect``, with a single bin if it is constant up to rounding error."""
    return Bins.from_values(np.zeros(len(effect)) if is_constant(effect) else effect, sample.weights, max_bins)


def _compute_arm_histograms(variable: str, sample: Sample, values: Array, edges: Array) -> Iterator[Block]:
    for arm in (0, 1):
        if block := compute_histogram(np.where(sample.w == arm, values, np.nan), sample.weights, edges):
            yield {"variable": variable, "arm": arm, **block}


def _compute_category_histograms(sample: Sample, codes: Array) -> Iterator[Block]:
    """Yield each arm's category frequencies. Categories are unordered, so rare ones are omitted, not merged."""
    for arm in (0, 1):
        arm_codes = np.where(sample.w == arm, codes, np.nan)
        bins = Bins.from_values(arm_codes, sample.weights, _MAX_CATEGORIES, categorical=True)
        if bins.row_counts.sum() >= MIN_ROWS:
            code, fraction = bins.mean(arm_codes).round(), bins.sum(1.0) / bins.weights[sample.w == arm].sum()
            yield {
                "variable": "covariate",
                "arm": arm,
                "low": code - 0.5,
                "high": code + 0.5,
                "rows": bins.row_counts,
                "share": fraction,
            }
