"""Confidence intervals and critical values, at the 95% level."""

from functools import lru_cache
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from catebench.seeds import MAX_SMALL_POOL, draw_gaussian_errors
from catebench.types import Array

_CONFIDENCE_LEVEL = 0.95
_DRAW_COUNT = 2000
_BLOCK_RIVALS = 16  # their z-scores fit in the processor's cache
_UPPER_QUANTILE = (1 + _CONFIDENCE_LEVEL) / 2


def compute_mean_interval(values: Array, lowest: float, highest: float) -> tuple[float, float]:
    """Compute a 95% interval for the mean of independent ``values`` that allows for an extreme value not yet drawn.

    Each bound is a quantile of the Bayesian bootstrap with one pseudo-observation: ``lowest`` for the lower bound and
    ``highest`` for the upper one, or the sample's own extreme if that is farther out. With the limits of a bounded
    variable this is Gaffke's bound, and for values of 0 and 1 it is the Clopper-Pearson interval.
    """
    weights = _draw_dirichlet_weights(len(values) + 1)
    ordered = np.sort(values)  # makes the Monte Carlo error independent of the order of the seeds
    lower_means = np.append(min(lowest, ordered[0]), ordered) @ weights
    upper_means = np.append(max(highest, ordered[-1]), ordered[::-1]) @ weights
    tail_count = round((1 - _UPPER_QUANTILE) * weights.shape[1])
    low = np.partition(lower_means, tail_count - 1)[tail_count - 1]
    high = np.partition(upper_means, -tail_count)[-tail_count]
    return float(low), float(high)


@lru_cache(maxsize=4)
def _draw_dirichlet_weights(count: int) -> Array:
    """Draw uniform Dirichlet weights of shape (count, draws), from a Latin hypercube to reduce Monte Carlo error."""
    rng, draw_count = np.random.RandomState(0), 2 * _DRAW_COUNT
    quantiles = -np.log((np.arange(draw_count) + 0.5) / draw_count)
    exponentials = np.array([rng.permutation(quantiles) for _ in range(count)])
    return exponentials / exponentials.sum(axis=0)


def compute_prediction_interval(values: Array) -> tuple[float, float]:
    """Compute Student's 95% prediction interval for one more value, from two or more ``values``."""
    count, mean = len(values), values.mean()
    half_width = stdtrit(count - 1, _UPPER_QUANTILE) * values.std(ddof=1) * np.sqrt(1 + 1 / count)
    return mean - half_width, mean + half_width


def compute_difference_errors(covariance: Array) -> Array:
    """Compute the (n, n) standard errors of pairwise differences, with 0 for those within rounding error."""
    variances = np.diag(covariance)
    sums = variances[:, None] + variances
    squared = sums - 2 * covariance
    return np.sqrt(np.where(squared > 1e-13 * sums, squared, 0))


def compute_pairwise_critical_value(covariance: Array, degrees_of_freedom: float = np.inf) -> float:
    """Compute the simultaneous 95% critical value for pairwise differences from ``covariance`` of shape (n, n).

    It covers all pairs, because the leader is itself selected from the data.
    """
    errors = compute_difference_errors(covariance)
    inverse_errors = np.divide(1, errors, out=np.zeros_like(errors), where=errors > 0)
    critical_value = ndtri(_UPPER_QUANTILE)
    if (pair_count := np.count_nonzero(inverse_errors) // 2) > 1:
        draws = _draw_errors(covariance)
        maxima = np.zeros(len(draws))
        for index in range(len(covariance) - 1):
            z_scores = np.abs(draws[:, index + 1 :] - draws[:, [index]]) * inverse_errors[index, index + 1 :]
            maxima = np.maximum(maxima, z_scores.max(axis=1))
        # Rounding error in the draws inflates the z-score of a nearly constant difference, so cap it (Bonferroni).
        bonferroni_value = ndtri(1 - (1 - _UPPER_QUANTILE) / pair_count)
        critical_value = np.clip(np.quantile(maxima, _CONFIDENCE_LEVEL), critical_value, bonferroni_value)
    return convert_to_student_quantile(critical_value, degrees_of_freedom)


def bound_gaps_to_best(losses: Array, covariance: Array, degrees_of_freedom: float = np.inf) -> Array:
    """Bound each of ``losses`` minus the lowest one, by comparisons with the best (Hsu 1984). Return shape (2, n).

    Each bound holds with probability 95%. The best candidate's lower bound is therefore 0 with that probability.
    """
    errors, differences = compute_difference_errors(covariance), losses[:, None] - losses
    inverse_errors = np.divide(1, errors, out=np.zeros_like(errors), where=errors > 0)
    draws = np.ascontiguousarray(_draw_errors(covariance).T)
    bounds, is_small_pool = np.empty((2, len(losses))), len(losses) <= MAX_SMALL_POOL
    for index, inverse_row in enumerate(inverse_errors):
        single_value = ndtri(_CONFIDENCE_LEVEL)
        critical_value = ndtri(1 - (1 - _CONFIDENCE_LEVEL) / max(int(np.count_nonzero(inverse_row)), 1))  # Bonferroni
        z_score = (differences[index] * inverse_row).max()
        # In a large pool, simulate only while the result can decide whether the lower bound is 0.
        if is_small_pool or single_value < z_score < critical_value:
            simulated_value = _simulate_critical_value(draws, index, inverse_row, np.inf if is_small_pool else z_score)
            critical_value = np.clip(simulated_value, single_value, critical_value)
        half_widths = convert_to_student_quantile(critical_value, degrees_of_freedom) * errors[index]
        bounds[:, index] = (differences[index] - half_widths).max(), (differences[index] + half_widths).max()
    return bounds


def _draw_errors(covariance: Array) -> Array:
    return draw_gaussian_errors(covariance, _DRAW_COUNT if len(covariance) > MAX_SMALL_POOL else 5 * _DRAW_COUNT)


def _simulate_critical_value(draws: Array, index: int, inverse_errors: Array, limit: float) -> float:
    """Simulate the 95% quantile of the largest z-score of row ``index`` of ``draws`` against the other rows.

    Return infinity as soon as some of those rows show that it exceeds ``limit``.
    """
    maxima = np.zeros((2, draws.shape[1]))  # antithetic, since the quantile is one-sided
    block_count = len(draws) // _BLOCK_RIVALS + 1
    for start in range(block_count):
        z_scores = draws[index] - draws[start::block_count]
        z_scores *= inverse_errors[start::block_count, None]
        np.maximum(maxima, [z_scores.max(axis=0), -z_scores.min(axis=0)], out=maxima)
        if np.count_nonzero(maxima > limit) > (1 - _CONFIDENCE_LEVEL) * maxima.size:
            return np.inf
    return float(np.quantile(maxima, _CONFIDENCE_LEVEL))


def convert_to_student_quantile(critical_value: float, degrees_of_freedom: float) -> float:
    """Return the Student quantile with the same tail probability as the normal quantile ``critical_value``."""
    return float(
        stdtrit(degrees_of_freedom, ndtr(critical_value)) if np.isfinite(degrees_of_freedom) else critical_value
    )


def compute_satterthwaite_degrees(row_fraction: Any, group_count: Any, seed_count: Any) -> Any:
    """Compute the degrees of freedom of a variance with ``row_fraction`` from row groups and the rest from seeds."""
    return 1 / (row_fraction**2 / np.maximum(group_count - 1, 1) + (1 - row_fraction) ** 2 / (seed_count - 1))


def compute_maximum_critical_value(
    covariance: Array, degrees_of_freedom: float = np.inf, level: float = _CONFIDENCE_LEVEL
) -> float:
    """Compute the one-sided critical value for the largest z-score, from ``covariance`` of shape (n, n)."""
    errors = np.sqrt(np.diag(covariance))
    draws = _draw_errors(covariance / np.outer(errors, errors))
    maxima = draws.max(axis=1) if len(errors) <= MAX_SMALL_POOL else np.r_[draws.max(axis=1), -draws.min(axis=1)]
    return convert_to_student_quantile(max(ndtri(level), np.quantile(maxima, level)), degrees_of_freedom)


def compute_critical_value(degrees_of_freedom: float) -> float:
    """Compute the two-sided 95% critical value for one estimate."""
    return convert_to_student_quantile(ndtri(_UPPER_QUANTILE), degrees_of_freedom)
