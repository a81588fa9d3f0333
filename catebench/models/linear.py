"""Ridge, lasso and logistic regression with a tuned penalty, on the covariates or on features of them."""

from typing import Annotated, Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.linear_model import Lasso, LassoCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline

from catebench.models.fitting import split_into_blocks
from catebench.models.newton import fit_penalized
from catebench.models.preprocessing import RBFFeatures, SplineFeatures, StandardizedRegressor, Standardizer
from catebench.parameters import Positive, Range, Seed
from catebench.registry import models
from catebench.types import Array

PENALTIES = tuple(np.logspace(-3, 5, 17).tolist())
_LASSO_FOLDS = 5
_LASSO_PENALTIES = np.logspace(0, -3, 25)  # on standardized data, a penalty of 1 selects no covariate


@models.register("linear")
def build_linear(classifier: bool = False, *, alpha: Positive | None = None) -> Any:
    """Ridge or logistic regression on scaled covariates, its penalty tuned by leave-one-out error."""
    return make_pipeline(Standardizer(), build_penalized_regression(classifier, alpha))


@models.register("spline")
def build_spline(
    classifier: bool = False, *, knots: Annotated[int, Range(1, 100)] = 6, alpha: Positive | None = None
) -> Any:
    """An additive model: ridge or logistic regression on splines of each covariate, its penalty tuned."""
    return make_pipeline(Standardizer(), SplineFeatures(knots), build_penalized_regression(classifier, alpha))


@models.register("kernel_ridge")
def build_kernel_ridge(
    classifier: bool = False,
    *,
    length_scale: Positive = 1.0,
    alpha: Positive | None = None,
    centres: Annotated[int, Range(1, 10_000)] = 300,
    random_state: Seed | None = None,
) -> Any:
    """Gaussian kernel ridge or logistic regression, its penalty tuned: exact up to `centres` rows, then Nystroem."""
    features = RBFFeatures(length_scale, centres, random_state)
    return make_pipeline(Standardizer(), features, build_penalized_regression(classifier, alpha))


def build_penalized_regression(classifier: bool, alpha: float | None = None) -> TunedLogistic | TunedRidge:
    """Build a logistic or ridge regression with the L2 penalty ``alpha``, or with the best of `PENALTIES`."""
    return (TunedLogistic if classifier else TunedRidge)(PENALTIES if alpha is None else (alpha,))


class TunedRidge(RegressorMixin, BaseEstimator):
    """Ridge regression whose penalty minimizes the leave-one-out squared error.

    It gives the result of ``RidgeCV`` without its copies of the rows and its overhead, which matters because every
    trial fits hundreds of small ridge regressions. One eigendecomposition serves all of ``alphas``.
    """

    def __init__(self, alphas: tuple[float, ...] = PENALTIES) -> None:
        self.alphas = alphas

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Choose the penalty, and fit the coefficients."""
        self.fit_leave_one_out(X, y, sample_weight)
        return self

    def fit_leave_one_out(self, X: Array, y: Array, sample_weight: Array | None = None) -> Array:
        """Fit, and return each row's prediction from a fit without it. That needs several ``alphas``."""
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        fractions, root_weights, blocks = weights / weights.sum(), np.sqrt(weights), split_into_blocks(len(y))
        feature_means, target_mean = fractions @ X, fractions @ y
        target = root_weights * (y - target_mean)

        def center_rows(rows: slice) -> Array:
            centered = X[rows] - feature_means
            return centered if sample_weight is None else np.multiply(centered, root_weights[rows, None], out=centered)

        is_wide = X.shape[1] > len(y)
        if is_wide:
            centered = center_rows(slice(None))
            eigenvalues, row_vectors = np.linalg.eigh(centered @ centered.T)
            rank_mask = eigenvalues > 1e-10 * eigenvalues[-1]
            eigenvalues, row_vectors = eigenvalues[rank_mask], row_vectors[:, rank_mask]
            scores = row_vectors * np.sqrt(eigenvalues)
            projections = target @ scores
        else:
            gram, products = np.zeros((X.shape[1], X.shape[1])), np.zeros(X.shape[1])
            for rows in blocks:
                centered = center_rows(rows)
                gram += centered.T @ centered
                products += target[rows] @ centered
            eigenvalues, basis = np.linalg.eigh(gram)
            projections = products @ basis
        inverse_eigenvalues = 1 / (eigenvalues.clip(min=0)[:, None] + self.alphas)
        solutions = projections[:, None] * inverse_eigenvalues
        losses, residuals = np.zeros(len(self.alphas)), np.zeros((len(y), len(self.alphas)))
        for rows in blocks if len(self.alphas) > 1 and len(y) > 1 else ():
            rotated = scores[rows] if is_wide else center_rows(rows) @ basis
            leverage = fractions[rows, None] + rotated**2 @ inverse_eigenvalues
            residuals[rows] = block_residuals = (target[rows, None] - rotated @ solutions) / (1 - leverage)
            losses += (block_residuals**2).sum(axis=0)
        best_index = losses.argmin()
        self.alpha_, solution = self.alphas[best_index], solutions[:, best_index]
        self.coef_ = (scores @ (solution / eigenvalues)) @ centered if is_wide else basis @ solution
        self.intercept_ = target_mean - feature_means @ self.coef_
        return y - residuals[:, best_index] / root_weights

    def predict(self, X: Array) -> Array:
        """Predict the mean."""
        return X @ self.coef_ + self.intercept_


class TunedLogistic(ClassifierMixin, BaseEstimator):
    """L2 logistic regression whose penalty minimizes the approximate leave-one-out log loss.

    One Newton step from the full fit gives each row's left-out logit (Rad and Maleki 2020), so tuning needs no folds
    and no random numbers. It does the job of ``LogisticRegressionCV`` at a fraction of the cost, which matters because
    every trial fits a dozen propensity models. ``alphas`` are 1 / C.
    """

    def __init__(self, alphas: tuple[float, ...] = PENALTIES) -> None:
        self.alphas = alphas

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Choose the penalty, and fit the coefficients."""
        self.fit_leave_one_out(X, y, sample_weight)
        return self

    def fit_leave_one_out(self, X: Array, y: Array, sample_weight: Array | None = None) -> Array:
        """Fit, and return each row's approximate probability of 1 from a fit without it."""
        self.alpha_, self.intercept_, self.coef_, _, logits = fit_penalized(X, y, sample_weight, self.alphas, True)
        self.classes_ = np.array([0, 1])
        return expit(logits)

    def predict_proba(self, X: Array) -> Array:
        """Predict the probabilities of 0 and 1, of shape (rows, 2)."""
        probability = expit(X @ self.coef_ + self.intercept_)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Array) -> Array:
        """Predict the more likely class."""
        return self.predict_proba(X).argmax(axis=1)


@models.register("lasso")
def build_lasso(classifier: bool = False, *, alpha: Positive | None = None, random_state: Seed | None = None) -> Any:
    """Lasso on scaled covariates and target, its penalty cross-validated; for 0 or 1, logistic on what it keeps."""
    regressor = StandardizedRegressor(TunedLasso(alpha, random_state), min_rows=_LASSO_FOLDS if alpha is None else 1)
    return PostLassoLogistic(regressor) if classifier else regressor


class TunedLasso(RegressorMixin, BaseEstimator):
    """The lasso, with ``alpha`` or else the best penalty on shuffled folds."""

    def __init__(self, alpha: float | None = None, random_state: int | None = None) -> None:
        self.alpha = alpha
        self.random_state = random_state

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fit the coefficients."""
        folds = KFold(_LASSO_FOLDS, shuffle=True, random_state=self.random_state)
        fitted = LassoCV(alphas=_LASSO_PENALTIES, cv=folds) if self.alpha is None else Lasso(self.alpha)
        fitted.fit(X, y, sample_weight=sample_weight)
        self.coef_, self.intercept_ = fitted.coef_, fitted.intercept_
        return self

    def predict(self, X: Array) -> Array:
        """Predict the mean."""
        return X @ self.coef_ + self.intercept_


class PostLassoLogistic(ClassifierMixin, BaseEstimator):
    """Logistic regression on the covariates that a lasso keeps, so that probabilities stay between 0 and 1."""

    def __init__(self, selector: StandardizedRegressor) -> None:
        self.selector = selector

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Select the covariates, then fit the logistic regression."""
        selector = clone(self.selector).fit(X, y, sample_weight)
        self.scaler_, self.selected_columns_ = (
            selector.scaler_,
            np.flatnonzero(getattr(selector.regressor_, "coef_", [])),
        )
        self.logistic_ = TunedLogistic().fit(self._select_columns(X), y, sample_weight)
        self.classes_ = self.logistic_.classes_
        return self

    def predict_proba(self, X: Array) -> Array:
        """Predict the probabilities of 0 and 1, of shape (rows, 2)."""
        return self.logistic_.predict_proba(self._select_columns(X))

    def predict(self, X: Array) -> Array:
        """Predict the more likely class."""
        return self.logistic_.predict(self._select_columns(X))

    def _select_columns(self, X: Array) -> Array:
        return self.scaler_.transform(X)[:, self.selected_columns_]
