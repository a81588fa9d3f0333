"""Outlier replacement, standardization and non-linear feature maps."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.dummy import DummyRegressor
from sklearn.kernel_approximation import Nystroem

from catebench.models.fitting import fit_weighted
from catebench.types import Array

_MAX_OUTLIER_FRACTION = 0.05  # in each tail
_MIN_OUTLIER_SAMPLE_ROWS = 20  # in a smaller sample, wide gaps arise by chance
_MIN_INDICATOR_ROWS = 5
_BLOCK_VALUES = 100_000


class Winsorizer(BaseEstimator):
    """Replace each outlier by the nearest inlier of the fitted rows.

    An outlier, such as a sentinel of 999 among ages, lies farther beyond a column's inliers than their whole range. All
    other values pass through, so a linear model stays linear on ordinary data. Where several fitted rows are outliers
    of one column, an indicator column keeps them distinct from the inliers.
    """

    def fit(self, X: Array, y: Array | None = None) -> Self:
        """Learn each column's inlier range."""
        self.low_, self.high_ = find_inlier_ranges(X)
        margin = np.where(self.high_ > self.low_, self.high_ - self.low_, np.inf)
        self.fences_ = self.low_ - margin, self.high_ + margin
        self.indicator_columns_ = np.flatnonzero(self._detect_outliers(X).sum(axis=0) >= _MIN_INDICATOR_ROWS)
        return self

    def transform(self, X: Array) -> Array:
        """Return a new array of shape (rows, columns + indicators)."""
        outlier_mask = self._detect_outliers(X)
        features = np.hstack([X, outlier_mask[:, self.indicator_columns_]], dtype=float)
        if outlier_mask.any():
            X.clip(self.low_, self.high_, out=features[:, : X.shape[1]], where=outlier_mask)
        return features

    def _detect_outliers(self, X: Array) -> Array:
        return (self.fences_[0] > X) | (self.fences_[1] < X)


class Standardizer(Winsorizer):
    """Replace outliers as `Winsorizer` does, then scale each column to mean 0 and SD 1."""

    def fit(self, X: Array, y: Array | None = None, sample_weight: Array | None = None) -> Self:
        """Learn each column's inlier range, mean and SD."""
        super().fit(X)
        features = super().transform(X)
        varying_mask = np.ptp(features, axis=0) > 0
        fractions = np.full(len(X), 1 / len(X)) if sample_weight is None else sample_weight / sample_weight.sum()
        self.mean_ = fractions @ features
        features -= self.mean_
        # A column that was constant carries no information, whatever it holds in new rows.
        self.scale_ = np.where(varying_mask, np.sqrt(fractions @ np.square(features, out=features)), np.inf)
        return self

    def transform(self, X: Array) -> Array:
        """Return a new array of shape (rows, columns + indicators)."""
        features = super().transform(X)
        features -= self.mean_
        features /= self.scale_
        return features


class StandardizedRegressor(RegressorMixin, BaseEstimator):
    """Fit a regressor on `Standardizer`'s features, with the target at mean 0 and SD 1.

    A constant target, or fewer than ``min_rows`` rows, gives the mean.
    """

    def __init__(self, regressor: Any, min_rows: int = 1) -> None:
        self.regressor = regressor
        self.min_rows = min_rows

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fit a copy of the regressor."""
        self.scaler_ = Standardizer().fit(X, sample_weight=sample_weight)
        self.mean_ = np.average(y, weights=sample_weight)
        self.sd_ = np.sqrt(np.average((y - self.mean_) ** 2, weights=sample_weight)) or 1.0
        regressor = clone(self.regressor) if len(y) >= self.min_rows and np.ptp(y) else DummyRegressor()
        self.regressor_ = fit_weighted(regressor, self.scaler_.transform(X), (y - self.mean_) / self.sd_, sample_weight)
        return self

    def predict(self, X: Array) -> Array:
        """Predict the mean, in the target's units."""
        return self.mean_ + self.sd_ * self.regressor_.predict(self.scaler_.transform(X))


def find_inlier_ranges(X: Array) -> Array:
    """Return the lowest and highest inlier of each column, of shape (2, columns)."""
    return np.hstack([np.empty((2, 0)), *map(_find_sorted_inlier_ranges, _iter_sorted_columns(X))])


def _iter_sorted_columns(X: Array) -> Iterator[Array]:
    """Yield blocks of sorted columns, each of shape (columns, rows)."""
    step = _BLOCK_VALUES // len(X) + 1
    for start in range(0, X.shape[1], step):
        block = X[:, start : start + step].T.copy()
        block.sort()
        yield block


def _find_sorted_inlier_ranges(values: Array) -> Array:
    """Extend the central range of each sorted row of ``values``, up to the first gap that is wider than the range."""
    columns, row_count = np.arange(len(values)), values.shape[1]
    # Ties with the median are not counted, or a rare indicator would have a central range of zero.
    median = values[:, [row_count // 2]]
    below_count, above_count = (values < median).sum(axis=1), (values > median).sum(axis=1)
    tail_count = np.maximum(1, (_MAX_OUTLIER_FRACTION * (below_count + above_count)).astype(int))
    first = np.where(tail_count < below_count, tail_count, row_count // 2)
    last = np.where(tail_count < above_count, row_count - 1 - tail_count, row_count // 2)
    has_range = (values[columns, first] < values[columns, last]) & (row_count >= _MIN_OUTLIER_SAMPLE_ROWS)
    bounds = np.where(has_range, values[columns, [first, last]], values[:, [0, -1]].T)
    while True:
        # The tolerance keeps evenly spaced levels together in any unit.
        width = (bounds[1] - bounds[0]) * (1 + 1e-6)
        first = (values < (bounds[0] - width)[:, None]).sum(axis=1)
        last = row_count - 1 - (values > (bounds[1] + width)[:, None]).sum(axis=1)
        extended = values[columns, [first, last]]
        if not ((extended[0] < bounds[0]) | (extended[1] > bounds[1])).any():
            return bounds
        bounds = extended


_MAX_DISCRETE_LEVELS = 12


class SplineFeatures(BaseEstimator):
    """The covariates, plus a smooth step around each of ``knots`` quantiles of each column.

    The steps are constant outside the fitted range, so an additive model on them extrapolates linearly. Under a ridge
    penalty, overlapping steps give a smooth curve. A discrete column gets a step between each pair of adjacent levels
    instead, so that any one level can differ from its neighbors.
    """

    def __init__(self, knots: int = 6) -> None:
        self.knots = knots

    def fit(self, X: Array, y: Array | None = None) -> Self:
        """Choose the knots."""
        values = np.sort(X, axis=0)
        level_counts = 1 + np.count_nonzero(values[1:] != values[:-1], axis=0)
        columns = np.flatnonzero(level_counts > 2)
        positions = np.linspace(0.01, 0.99, self.knots + 2) * (len(X) - 1)  # np.quantile would sort again
        below, above = values[positions.astype(int)], values[np.ceil(positions).astype(int)]
        quantiles = (below + (positions % 1)[:, None] * (above - below)).T.tolist()
        steps = []
        for column in columns.tolist():
            is_discrete = level_counts[column] <= _MAX_DISCRETE_LEVELS
            edges, span = (np.unique(values[:, column]), 1) if is_discrete else (sorted(set(quantiles[column])), 2)
            steps += [(column, low, high) for low, high in zip(edges, edges[span:], strict=False)]
        columns, self.low_, self.high_ = np.array(steps).reshape(-1, 3).T
        self.columns_ = columns.astype(int)
        return self

    def transform(self, X: Array) -> Array:
        """Return the features, of shape (rows, columns + steps)."""
        fractions = X.take(self.columns_, axis=1) - self.low_
        fractions /= self.high_ - self.low_
        fractions.clip(0, 1, out=fractions)
        steps = 3 - 2 * fractions
        steps *= np.square(fractions, out=fractions)
        steps -= 0.5
        return np.hstack([X, steps])


class WeightedRBFFeatures(BaseEstimator):
    """The covariates, plus Nystroem features of a Gaussian kernel with one length scale for each column.

    The length scales follow ``relevance``, of shape (columns,), so that noise covariates do not blur the kernel.
    """

    def __init__(self, relevance: Array, center_count: int = 80, random_state: int | None = None) -> None:
        self.relevance = relevance
        self.center_count = center_count
        self.random_state = random_state

    def fit(self, X: Array, y: Array | None = None) -> Self:
        """Choose the centers among the rows."""
        self.inverse_scales_ = np.sqrt(self.relevance / max(self.relevance.sum(), 1e-300) / 2)
        centers = X[np.random.RandomState(self.random_state).permutation(len(X))[: self.center_count]]
        self.centers_ = centers * self.inverse_scales_
        eigenvalues, eigenvectors = np.linalg.eigh(self._compute_kernel(centers))
        rank_mask = eigenvalues > 1e-8 * eigenvalues[-1]
        self.whitening_ = 5 * eigenvectors[:, rank_mask] / np.sqrt(eigenvalues[rank_mask])
        return self

    def transform(self, X: Array) -> Array:
        """Return the features, of shape (rows, columns + center_count) at most."""
        return np.hstack([X, self._compute_kernel(X) @ self.whitening_])

    def _compute_kernel(self, X: Array) -> Array:
        points = X * self.inverse_scales_
        squared_norms = (points**2).sum(axis=1)[:, None] + (self.centers_**2).sum(axis=1)
        return np.exp(2 * points @ self.centers_.T - squared_norms)


class RBFFeatures(BaseEstimator):
    """Features whose inner product is exp(-mean squared difference of two rows / (2 length_scale^2)).

    The mean over columns keeps one length scale sensible for any number of them.
    """

    def __init__(self, length_scale: float = 1.0, center_count: int = 300, random_state: int | None = None) -> None:
        self.length_scale = length_scale
        self.center_count = center_count
        self.random_state = random_state

    def fit(self, X: Array, y: Array | None = None) -> Self:
        """Choose the centers among the rows."""
        gamma, center_count = 1 / (2 * X.shape[1] * self.length_scale**2), min(self.center_count, len(X))
        self.map_ = Nystroem(gamma=gamma, n_components=center_count, random_state=self.random_state).fit(X)
        return self

    def transform(self, X: Array) -> Array:
        """Return the features, of shape (rows, center_count) at most."""
        return np.asarray(self.map_.transform(X))
