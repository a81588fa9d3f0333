"""Newton's method for L2 regression with a tuned penalty, in time linear in the columns and in a category's levels."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, cholesky, lapack, solve_triangular
from scipy.sparse import csc_array
from scipy.special import expit, logit

from catebench.models.fitting import split_into_blocks
from catebench.types import Array

# In nats, summed over all rows.
_SEARCH_TOLERANCE, _FINAL_TOLERANCE, _MIN_LOSS_GAIN = 1.0, 1e-3, 0.01


class PenalizedFit(NamedTuple):
    """A fit on the scale of the linear predictor. ``leave_one_out`` is exact under squared error."""

    alpha: float
    intercept: float
    coefficients: Array
    level_effects: Array
    leave_one_out: Array


def fit_penalized(
    X: Array, y: Array, weights: Array | None, alphas: tuple[float, ...], logistic: bool, codes: Array | None = None
) -> PenalizedFit:
    """Fit a logistic or ridge regression, with the penalty in ``alphas`` that has the least leave-one-out loss.

    Parameters
    ----------
    X : ndarray of shape (rows, columns)
    y, weights : ndarray of shape (rows,)
    alphas : tuple of float
    logistic : bool
    codes : ndarray of int, of shape (rows,), optional
        Each row's level, from 1, or 0 for none. The fit equals that with a standardized indicator of each level in
        ``X``, but solves for their diagonal block of the Hessian separately.

    Returns
    -------
    PenalizedFit
    """
    is_wide = X.shape[1] > len(y)
    features, pivots = _factorize_rows(X) if is_wide else (X, None)  # an L2 penalty is rotation invariant
    weights = np.ones(len(y)) if weights is None else weights
    mean = np.average(y, weights=weights)
    offset = 0.0 if logistic else mean
    problem = _Problem(np.hstack([np.ones((len(y), 1)), features]), y - offset, weights, logistic, codes)
    parameters = np.zeros(problem.design.shape[1] + (0 if codes is None else codes.max() + 1))
    parameters[0] = logit(np.clip(mean, 1e-6, 1 - 1e-6)) if logistic else 0.0

    if logistic:
        alpha, parameters = _search_downhill(problem, sorted(alphas), parameters)
        parameters, predictions = problem.minimize(alpha, parameters, _FINAL_TOLERANCE)
    else:
        fits = ((alpha, *problem.minimize(alpha, parameters, _FINAL_TOLERANCE)) for alpha in alphas)
        alpha, parameters, predictions = min(fits, key=lambda fit: problem.compute_loss(fit[2]))

    coefficients, level_effects = np.split(parameters[1:], [features.shape[1]])
    if is_wide:
        coefficients = solve_triangular(features[pivots], coefficients, trans="T", lower=True) @ X[pivots]
    return PenalizedFit(alpha, parameters[0] + offset, coefficients, level_effects, predictions + offset)


def _search_downhill(problem: _Problem, alphas: list[float], parameters: Array) -> tuple[float, Array]:
    """Return the best of the ascending ``alphas`` and its parameters. The log loss has one minimum in practice."""
    best_index = start_index = len(alphas) * 3 // 5
    parameters, predictions = problem.minimize(alphas[best_index], parameters, _SEARCH_TOLERANCE)
    best_loss = problem.compute_loss(predictions)
    for indices in (range(start_index - 1, -1, -1), range(start_index + 1, len(alphas))):
        for index in indices if best_index == start_index else ():
            fitted, predictions = problem.minimize(alphas[index], parameters, _SEARCH_TOLERANCE)
            gain = best_loss - problem.compute_loss(predictions)
            if gain > 0:
                best_index, best_loss, parameters = index, best_loss - gain, fitted
            if gain < _MIN_LOSS_GAIN:
                break
    return alphas[best_index], parameters


def _factorize_rows(X: Array) -> tuple[Array, Array]:
    """Return features of shape (rows, rank) with the inner products of ``X``, and the rows that form their triangle."""
    gram = X @ X.T
    factor, pivots, rank, _ = lapack.dpstrf(gram, tol=1e-10 * gram.diagonal().max(), lower=True)
    return np.tril(factor)[np.argsort(pivots), :rank], pivots[:rank] - 1


@dataclass(frozen=True, eq=False)
class _Problem:
    """Its parameters are the coefficients of ``design``, then the effect of each level in ``codes``."""

    design: Array
    y: Array
    weights: Array
    logistic: bool
    codes: Array | None

    def compute_loss(self, predictions: Array) -> float:
        """Compute the log loss, or half the squared error, summed over the rows."""
        if self.logistic:
            return self.weights @ (np.logaddexp(0, predictions) - self.y * predictions)
        return self.weights @ (predictions - self.y) ** 2 / 2

    def minimize(self, alpha: float, parameters: Array, tolerance: float) -> tuple[Array, Array]:
        """Run Newton's method from a warm start. Return the parameters and the leave-one-out linear predictor."""
        design, codes, width = self.design, self.codes, self.design.shape[1]
        penalty = np.r_[1e-8, np.full(width - 1, alpha)]
        if codes is not None:
            fractions = np.bincount(codes) / len(codes)
            # An indicator's variance converts its effect to a standardized coefficient. Code 0 keeps the effect 0.
            penalty = np.r_[penalty, 1e100, alpha * np.maximum(fractions * (1 - fractions), 1e-9)[1:]]

        def compute_objective(values: Array) -> float:
            return self.compute_loss(self._predict(values)) + penalty @ values**2 / 2

        for _ in range(100):
            slope, curvature = self._differentiate(self._predict(parameters))
            gradient = penalty * parameters
            gradient[:width] += slope @ design
            gram, level_sums = self._sum_products(curvature) if self.logistic else self._weighted_products
            # The inflated diagonal keeps it positive definite despite rounding, under any alpha.
            hessian = gram + np.diag(1e-13 * gram.diagonal() + penalty[:width])
            reduced_gradient = gradient[:width]
            if codes is not None:  # eliminate the levels: the Schur complement of their diagonal block
                gradient[width:] += np.bincount(codes, slope)
                diagonal = level_sums[:, 0] + penalty[width:]
                level_means = level_sums / diagonal[:, None]
                hessian -= level_sums.T @ level_means
                reduced_gradient = reduced_gradient - gradient[width:] @ level_means
            factor = cholesky(hessian, lower=True, check_finite=False)
            step = lapack.dpotrs(factor, reduced_gradient, lower=True)[0]
            if codes is not None:
                step = np.r_[step, gradient[width:] / diagonal - level_means @ step]
            decrement = gradient @ step if self.logistic else 0.0  # one step minimizes squared error
            while decrement > 1 and compute_objective(parameters - step) > compute_objective(parameters):
                step /= 2
            parameters = parameters - step
            if decrement < tolerance:
                break

        # One more step, without the row, gives its left-out prediction (Rad and Maleki 2020).
        inverse_factor = lapack.dtrtri(factor, lower=True)[0]
        variance = np.zeros(len(design)) if codes is None else 1 / diagonal[codes]
        for rows in split_into_blocks(len(design)):
            block = design[rows].copy() if codes is None else design[rows] - level_means.take(codes[rows], axis=0)
            whitened = blas.dtrmm(1.0, inverse_factor, block.T, lower=True, overwrite_b=True)
            variance[rows] += np.einsum("ij,ij->j", whitened, whitened)
        predictions = self._predict(parameters)
        return parameters, predictions + self._differentiate(predictions)[0] * variance / (1 - curvature * variance)

    def _sum_products(self, curvature: Array) -> tuple[Array, Array]:
        """Return the weighted Gram matrix of ``design``, and its weighted sum over the rows of each level."""
        design, codes = self.design, self.codes
        gram = np.zeros((design.shape[1], design.shape[1]))
        for rows in split_into_blocks(len(design)):
            block = design[rows] * np.sqrt(curvature[rows])[:, None]
            gram += block.T @ block
        return gram, gram[:0] if codes is None else csc_array((curvature, codes, np.arange(len(codes) + 1))) @ design

    @cached_property
    def _weighted_products(self) -> tuple[Array, Array]:
        return self._sum_products(self.weights)

    def _predict(self, parameters: Array) -> Array:
        predictions = self.design @ parameters[: self.design.shape[1]]
        return predictions if self.codes is None else predictions + parameters[self.design.shape[1] + self.codes]

    def _differentiate(self, predictions: Array) -> tuple[Array, Array]:
        """Return the first and second derivatives of each row's loss with respect to its linear predictor."""
        if not self.logistic:
            return self.weights * (predictions - self.y), self.weights
        probabilities = expit(predictions)
        return self.weights * (probabilities - self.y), self.weights * probabilities * (1 - probabilities)
