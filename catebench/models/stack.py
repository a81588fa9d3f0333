"""A stack of fast models that tunes itself on the rows it is given, and so cannot leak under any protocol."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, RegressorMixin

from catebench.models.encoding import find_exclusive_indicators
from catebench.models.fitting import predict_mean, split_into_blocks
from catebench.models.linear import PENALTIES, build_penalized_regression
from catebench.models.newton import PenalizedFit, fit_penalized
from catebench.models.preprocessing import SplineFeatures, Standardizer, WeightedRBFFeatures
from catebench.models.trees import TrainingRows, build_boosting, import_lightgbm
from catebench.parameters import Seed
from catebench.registry import models
from catebench.simplex import minimize_on_simplex
from catebench.types import Array

_MEMBERS = ("mean", "linear", "spline", "kernel", "boosting")
_SIMPLE_MEMBER_COUNT = 2  # the mean and the linear model
_INNER_FOLDS = 4
_MIN_HELD_OUT_ROWS = 300  # to weight the members on: small samples use several folds, large ones only one
_MIN_ROWS = 12
_MAX_ROWS = 30_000  # to weight members on, and to fit smooth ones on: splines take twenty times their rows' memory
_MIN_GAIN_Z_SCORE = 1.5
_MAX_DENSE_LEVELS = 40  # more indicators are faster as one column of codes


@models.register("stack")
def build_stack(classifier: bool = False, *, random_state: Seed | None = None) -> Any:
    """A convex blend of the mean, ridge, splines, a Gaussian kernel and boosting, weighted on held-out rows."""
    import_lightgbm()
    return (ProbabilityStack if classifier else Stack)(random_state)


@dataclass(frozen=True, eq=False)
class _FittedMember:
    """A regression on a chain of feature maps, without the overhead of a ``Pipeline``."""

    feature_maps: list[Any]
    regression: Any

    def predict(self, X: Array) -> Array:
        for feature_map in self.feature_maps:
            X = feature_map.transform(X)
        return predict_mean(self.regression, X)


@dataclass(frozen=True, eq=False)
class _ColumnSelector:
    column_mask: Array

    def transform(self, X: Array) -> Array:
        return X if self.column_mask.all() else X.compress(self.column_mask, axis=1)


@dataclass(frozen=True, eq=False)
class _LevelMember:
    """A regression on a chain of feature maps, plus the effects of a category's indicators, in ``level_columns``."""

    feature_maps: list[Any]
    fit: PenalizedFit
    level_columns: Array
    classifier: bool

    def predict(self, X: Array) -> Array:
        effects = np.zeros(X.shape[1])
        effects[self.level_columns[: len(self.fit.level_effects) - 1]] = self.fit.level_effects[1:]
        predictions = self.fit.intercept + X @ effects
        for feature_map in self.feature_maps:
            X = feature_map.transform(X)
        predictions += X @ self.fit.coefficients
        return expit(predictions) if self.classifier else predictions


@dataclass(frozen=True)
class _Constant:
    value: float

    def predict(self, X: Array) -> Array:
        return np.full(len(X), self.value)


class Stack(RegressorMixin, BaseEstimator):
    """Weight the members by their held-out error: on inner folds, or leave-one-out for the smooth regressors."""

    classifier = False

    def __init__(self, random_state: int | None = None, extra_trees: bool = False) -> None:
        self.random_state = random_state
        self.extra_trees = extra_trees

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fit the members and their weights."""
        all_rows = X, y, sample_weight
        X, y, sample_weight = self._subsample_rows(*all_rows)
        minority_count = min(y.sum(), len(y) - y.sum()) if self.classifier else math.inf
        if len(y) < _MIN_ROWS or minority_count < _INNER_FOLDS:
            self.members_: list[tuple[float, Any]] = [(1.0, _Constant(np.average(all_rows[1], weights=all_rows[2])))]
            return self
        folds = self._split_folds(y)
        held_out = np.concatenate(folds)
        _, held_out_y, held_out_weights = _select_rows(X, y, sample_weight, held_out)
        if self.classifier:
            # Leave-one-out errors are optimistic at the tuned penalty, which would make a propensity too extreme.
            predictions = self.cross_validate_members(X, y, sample_weight, folds)
            return self.refit_members(*all_rows, _weight_classifiers(predictions, held_out_y, held_out_weights))
        booster_predictions, _ = self._cross_validate_booster(X, y, sample_weight, folds)
        members, predictions = self._fit_smooth_members(_MEMBERS[:-1], (X, y, sample_weight), self.gains_)
        predictions = np.column_stack([predictions[held_out], booster_predictions])
        member_weights = solve_convex_weights(predictions, held_out_y, held_out_weights)
        members.append(self._refit_booster(*all_rows) if member_weights[-1] > 0 else None)
        self.members_ = [(weight, member) for weight, member in zip(member_weights, members, strict=True) if weight > 0]
        return self

    def cross_validate_members(self, X: Array, y: Array, weights: Array | None, folds: list[Array]) -> Array:
        """Predict each fold's rows from members fitted without them. Return shape (rows, members)."""
        booster_predictions, gains = self._cross_validate_booster(X, y, weights, folds)
        predictions = []
        for fold, fold_gains in zip(folds, gains, strict=True):
            members, _ = self._fit_smooth_members(_MEMBERS[:-1], _exclude_rows(X, y, weights, fold), fold_gains)
            predictions.append(np.column_stack([_predict_in_blocks(member, X[fold]) for member in members]))
        return np.column_stack([np.vstack(predictions), booster_predictions])

    def refit_members(self, X: Array, y: Array, weights: Array | None, member_weights: Array) -> Self:
        """After `cross_validate_members`, refit the members whose entry of ``member_weights`` is positive."""
        names = tuple(name for name, weight in zip(_MEMBERS[:-1], member_weights, strict=False) if weight > 0)
        members, _ = self._fit_smooth_members(names, (X, y, weights), self.gains_)
        if member_weights[-1] > 0:
            members.append(self._refit_booster(X, y, weights))
        self.members_ = list(zip(member_weights[member_weights > 0], members, strict=True))
        return self

    def predict(self, X: Array) -> Array:
        """Predict the weighted sum of the members' means."""
        return sum((weight * _predict_in_blocks(member, X) for weight, member in self.members_), np.zeros(len(X)))

    def _split_folds(self, y: Array) -> list[Array]:
        order = np.random.RandomState(self.random_state).permutation(len(y))
        if self.classifier:
            order = order[np.argsort(y[order], kind="stable")]
        fold_count = min(_INNER_FOLDS, math.ceil(_MIN_HELD_OUT_ROWS * _INNER_FOLDS / len(y)))
        return [order[fold::_INNER_FOLDS] for fold in range(fold_count)]

    def _subsample_rows(self, X: Array, y: Array, weights: Array | None) -> TrainingRows:
        if len(y) <= _MAX_ROWS:
            return X, y, weights
        row_indices = np.random.RandomState(self.random_state).choice(len(y), _MAX_ROWS, replace=False)
        return _select_rows(X, y, weights, np.sort(row_indices))

    def _cross_validate_booster(
        self, X: Array, y: Array, weights: Array | None, folds: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Return the predictions for the folds' rows, and each fold's gain for each column."""
        predictions, round_counts, gains = [], [], []
        selector = _select_splittable_columns(X)
        X = selector.transform(X)
        for fold in folds:
            held_out = _select_rows(X, y, weights, fold)
            booster = self._build_booster(300, len(y)).fit(*_exclude_rows(X, y, weights, fold), held_out)
            predictions.append(_predict_in_blocks(booster, held_out[0]))
            round_counts.append(booster.booster_.best_iteration)
            gains.append(np.zeros(len(selector.column_mask)))
            gains[-1][selector.column_mask] = booster.booster_.feature_importance("gain")
        self.round_count_ = math.ceil(1.1 * np.mean(round_counts)) or 1  # more rows support more trees
        self.gains_ = np.mean(gains, axis=0)
        return np.concatenate(predictions), gains

    def _refit_booster(self, X: Array, y: Array, weights: Array | None) -> Any:
        selector, booster = _select_splittable_columns(X), self._build_booster(self.round_count_, len(y))
        return _FittedMember([selector], booster.fit(selector.transform(X), y, weights))

    def _build_booster(self, round_count: int, row_count: int) -> Any:
        return build_boosting(
            self.classifier,
            n_estimators=round_count,
            min_child_samples=_compute_min_leaf_rows(row_count),
            extra_trees=self.extra_trees,
            max_bin=63,
            random_state=self.random_state,
        )

    def _fit_smooth_members(self, names: tuple[str, ...], rows: TrainingRows, gains: Array) -> tuple[list[Any], Array]:
        """Fit the named members, and also return their leave-one-out predictions, of shape (rows, members).

        ``gains`` are the booster's for each column, which set the kernel's length scales.
        """
        X, y, weights = self._subsample_rows(*rows)
        selector, level_columns, codes = _split_levels(X, gains)
        X, gains = selector.transform(X), gains[selector.column_mask]
        standardizer = Standardizer().fit(X)
        X = standardizer.transform(X)
        relevance = np.sqrt(np.r_[gains, gains[standardizer.indicator_columns_]])
        feature_maps: dict[str, Any] = {
            "spline": SplineFeatures(),
            "kernel": WeightedRBFFeatures(relevance, 80, self.random_state),
        }
        members: list[Any] = []
        predictions = np.empty((len(y), len(names)))
        for index, name in enumerate(names):
            if name == "mean":
                fractions = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
                members.append(_Constant(fractions @ y))
                predictions[:, index] = (fractions @ y - fractions * y) / (1 - fractions)
                continue
            maps = [feature_maps[name].fit(X)] if name in feature_maps else []
            features, chain = maps[0].transform(X) if maps else X, [selector, standardizer, *maps]
            if codes is None:
                regression = build_penalized_regression(self.classifier)
                predictions[:, index] = regression.fit_leave_one_out(features, y, weights)
                members.append(_FittedMember(chain, regression))
            else:
                fit = fit_penalized(features, y, weights, PENALTIES, self.classifier, codes)
                predictions[:, index] = expit(fit.leave_one_out) if self.classifier else fit.leave_one_out
                members.append(_LevelMember(chain, fit, level_columns, self.classifier))
        return members, predictions


class ProbabilityStack(Stack):
    """The stack for targets that are 0 or 1: classifiers as members, weighted by their Brier score."""

    classifier = True

    def predict_proba(self, X: Array) -> Array:
        """Predict the probabilities of 0 and 1, of shape (rows, 2)."""
        probability = self.predict(X)
        return np.column_stack([1 - probability, probability])


def _compute_min_leaf_rows(row_count: int) -> int:
    return int(np.clip(row_count / 20, 3, 20))


def _select_splittable_columns(X: Array) -> _ColumnSelector:
    """Omit many indicators that are too rare to fill a leaf. LightGBM would bin them, and then discard them."""
    column_mask = np.count_nonzero(X, axis=0) >= _compute_min_leaf_rows(len(X))
    column_mask[0] = True  # LightGBM needs a column
    return _ColumnSelector(column_mask | (np.count_nonzero(~column_mask) <= _MAX_DENSE_LEVELS))


def _split_levels(X: Array, gains: Array) -> tuple[_ColumnSelector, Array, Array | None]:
    """Return a selector of the other columns, the indicators of a category with many levels, and each row's code.

    An indicator with a gain stays a column, because the kernel uses it.
    """
    column_mask, level_columns = np.ones(X.shape[1], dtype=bool), np.arange(0)
    if X.shape[1] > _MAX_DENSE_LEVELS:
        level_columns = find_exclusive_indicators(X, gains == 0)
        level_columns = level_columns[level_columns > 0]  # the feature maps need a column
    if len(level_columns) <= _MAX_DENSE_LEVELS:
        return _ColumnSelector(column_mask), level_columns, None
    column_mask[level_columns], column_codes = False, np.zeros(X.shape[1])
    column_codes[level_columns] = np.arange(1, len(level_columns) + 1)
    return _ColumnSelector(column_mask), level_columns, (X @ column_codes).astype(int)


def _weight_classifiers(predictions: Array, y: Array, weights: Array | None) -> Array:
    """Use the flexible members only for a significant gain, or they would overfit a randomized treatment."""
    flexible, simple = solve_convex_weights(predictions, y, weights), np.zeros(predictions.shape[1])
    simple[:_SIMPLE_MEMBER_COUNT] = solve_convex_weights(predictions[:, :_SIMPLE_MEMBER_COUNT], y, weights)
    gains = (predictions @ simple - y) ** 2 - (predictions @ flexible - y) ** 2
    gains = gains if weights is None else gains * weights
    return flexible if gains.mean() > _MIN_GAIN_Z_SCORE * gains.std() / math.sqrt(len(y)) else simple


def _select_rows(X: Array, y: Array, weights: Array | None, row_indices: Array) -> TrainingRows:
    return X[row_indices], y[row_indices], None if weights is None else weights[row_indices]


def _exclude_rows(X: Array, y: Array, weights: Array | None, row_indices: Array) -> TrainingRows:
    return _select_rows(X, y, weights, np.delete(np.arange(len(y)), row_indices))


def _predict_in_blocks(member: Any, X: Array) -> Array:
    return np.concatenate([predict_mean(member, X[rows]) for rows in split_into_blocks(len(X))])


def solve_convex_weights(predictions: Array, target: Array, weights: Array | None = None) -> Array:
    """Find the weights on the simplex that minimize the squared error of blending the columns of (rows, members)."""
    errors = predictions - target[:, None]
    if weights is not None:
        errors = errors * np.sqrt(weights)[:, None]
    best_index = int(np.square(errors).sum(axis=0).argmin())
    offsets = errors - errors[:, [best_index]]  # relative to the best member, so that shared noise costs no precision
    return minimize_on_simplex(offsets.T @ offsets, 2 * errors[:, best_index] @ offsets, best_index)
