"""Nearest neighbors and a small neural network."""

import math
from typing import Annotated, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.neighbors import NearestNeighbors
from sklearn.neural_network import MLPRegressor
from sklearn.utils import gen_batches

from catebench.models.fitting import fit_weighted
from catebench.models.preprocessing import StandardizedRegressor
from catebench.parameters import Count, NonNegative, Positive, Range, Rows, Seed
from catebench.registry import models
from catebench.types import Array

_BATCH_NEIGHBORS = 1_000_000
_MIN_MLP_ROWS = 20


@models.register("knn")
def build_knn(*, n_neighbors: Count | None = None, max_rows: Rows = 20_000, random_state: Seed | None = None) -> Any:
    """The mean of the nearest rows on scaled covariates: by default the square root of their number."""
    return StandardizedRegressor(NeighborMean(n_neighbors, max_rows, random_state))


class NeighborMean(RegressorMixin, BaseEstimator):
    """The weighted mean of the nearest rows, among a random ``max_rows`` of them so that a search stays cheap."""

    def __init__(self, n_neighbors: int | None = None, max_rows: int = 20_000, random_state: int | None = None) -> None:
        self.n_neighbors = n_neighbors
        self.max_rows = max_rows
        self.random_state = random_state

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Index the rows."""
        # Shuffled even when all are kept: ties go to early rows, and a table may be sorted by its outcome.
        row_indices = np.random.RandomState(self.random_state).permutation(len(y))[: self.max_rows]
        self.targets_ = y[row_indices]
        self.weights_ = np.ones(len(row_indices)) if sample_weight is None else sample_weight[row_indices]
        neighbor_count = min(self.n_neighbors or math.isqrt(len(row_indices)), len(row_indices))
        self.index_ = NearestNeighbors(n_neighbors=neighbor_count).fit(X[row_indices])
        return self

    def predict(self, X: Array) -> Array:
        """Predict the mean."""
        means = np.empty(len(X))
        for rows in gen_batches(len(X), math.ceil(_BATCH_NEIGHBORS / self.index_.n_neighbors)):
            nearest = self.index_.kneighbors(X[rows], return_distance=False)
            means[rows] = np.average(self.targets_[nearest], axis=1, weights=self.weights_[nearest])
        return means


@models.register("mlp")
def build_mlp(
    *,
    width: Annotated[int, Range(1, 4096)] = 64,
    depth: Annotated[int, Range(1, 32)] = 2,
    alpha: NonNegative = 0.1,
    learning_rate: Positive = 0.003,
    max_epochs: Count = 200,
    random_state: Seed | None = None,
) -> Any:
    """A ReLU network on scaled covariates and target, stopped early on a fifth of the rows."""
    network = MLPRegressor(
        hidden_layer_sizes=(width,) * depth,
        alpha=alpha,
        learning_rate_init=learning_rate,
        max_iter=max_epochs,
        early_stopping=True,
        validation_fraction=0.2,
        random_state=random_state,
    )
    # No classifier: scikit-learn's stops on accuracy, which says little about its probabilities.
    return StandardizedRegressor(BatchScaledMLP(network), _MIN_MLP_ROWS)


class BatchScaledMLP(RegressorMixin, BaseEstimator):
    """Grows a network's batches with the rows, so that a small sample gets enough steps and a large one stays quick."""

    def __init__(self, network: MLPRegressor) -> None:
        self.network = network

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fit a copy of the network."""
        network = clone(self.network).set_params(batch_size=int(np.clip(len(y) // 10, 8, 512)))
        self.network_ = fit_weighted(network, X, y, sample_weight)
        return self

    def predict(self, X: Array) -> Array:
        """Predict the mean."""
        return self.network_.predict(X)
