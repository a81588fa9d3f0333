"""The doubly robust average effect of one table, with its interval.

The DR estimate's bias is the mean product of the propensity's error and the outcome model's. Regressing each arm's
residuals on a basis removes the part of that product which the basis spans (compare Liu, Mukherjee and Robins 2020):
polynomials for smooth confounding, and tree leaves for discontinuities. The regression is applied as a calibration of
the inverse propensity weights, so that the scores' variance includes the correction's.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from catebench.evaluation import intervals
from catebench.evaluation.verdict.assumptions import count_effective_units
from catebench.evaluation.verdict.moments import compute_adjusted_contributions
from catebench.types import Array, Sample

_MAX_COLUMNS = 8
_MAX_QUARTIC_COLUMNS = 3
_MIN_UNITS_PER_TERM = 10  # in the rarer arm
_MAX_SCREENING_ROWS = 20_000
_CHUNK_ROWS = 20_000
_TREE_COUNT = 4
_MAX_LEAVES = 16
_MIN_UNITS_PER_LEAF = 5  # expected in the rarer arm
_LEARNING_RATE = 0.2
_MIN_TREATMENT_CHI_SQUARE = 16  # a randomized treatment seldom has a split that reaches it
_MIN_SPLIT_CHI_SQUARE = 4


def estimate_average_effect(sample: Sample, mu0: Array, mu1: Array, e: Array, is_estimated: bool) -> dict[str, Any]:
    """Estimate the ATE and its 95% interval.

    Parameters
    ----------
    sample : Sample
    mu0, mu1, e : ndarray of shape (rows,)
        Out-of-fold nuisances, with ``e`` strictly between 0 and 1.
    is_estimated : bool
        Whether ``e`` is estimated. A known ``e`` needs no bias correction.

    Returns
    -------
    dict
        ``ate``, ``ate_low`` and ``ate_high``; ``influential_index``, the row with the largest squared contribution,
        and ``influential_fraction``, its fraction of the sum over rows.
    """
    (scores,) = np.diff(compute_arm_scores(sample, np.array([mu0, mu1]), np.array([1 - e, e]), is_estimated), axis=0)
    return summarize_scores(sample, scores, min(count_effective_units(sample)))


def summarize_scores(sample: Sample, scores: Array, unit_count: float) -> dict[str, Any]:
    """Compute the result of `estimate_average_effect` from DR scores, given the smaller arm's effective units."""
    ate = float(sample.mean(scores))
    error = (compute_adjusted_contributions(scores, sample) ** 2).sum() ** 0.5
    half_width = float(intervals.compute_critical_value(max(unit_count - 1, 1)) * error)
    squares = ((scores - ate) * sample.get_weight_fractions()) ** 2
    return {
        "ate": ate,
        "ate_low": ate - half_width,
        "ate_high": ate + half_width,
        "influential_index": int(squares.argmax()),
        "influential_fraction": float(squares.max() / (squares.sum() or 1)),
    }


def compute_arm_scores(sample: Sample, outcomes: Array, propensities: Array, is_estimated: bool) -> Array:
    """Compute each arm's DR score, mu_k + 1[w = k] (y - mu_k) / e_k, with calibrated weights if ``is_estimated``.

    Parameters
    ----------
    sample : Sample
        Its ``w`` holds each row's arm, from 0 for the control.
    outcomes, propensities : ndarray of shape (arms + 1, rows)
        Out-of-fold mean outcomes and probabilities of each arm.
    is_estimated : bool

    Returns
    -------
    ndarray of shape (arms + 1, rows)
    """
    arm_masks = sample.w == np.arange(len(outcomes))[:, None]
    inverse_weights = arm_masks / propensities
    if is_estimated:
        unit_counts = [count_effective_units(replace(sample, w=mask))[1] for mask in arm_masks]
        ranks = _select_ranked_columns(sample, outcomes.sum(axis=0), propensities[1:], min(unit_counts))
        leaf_masks = _find_leaves(sample, arm_masks, ranks, unit_counts)
        inverse_weights = _calibrate_weights(sample, inverse_weights, ranks, leaf_masks, min(unit_counts))
    return outcomes + inverse_weights * (sample.y - outcomes)


def _draw_screening_rows(row_count: int) -> Array:
    return np.random.default_rng(0).choice(row_count, min(row_count, _MAX_SCREENING_ROWS), replace=False)


def _select_ranked_columns(sample: Sample, outcome: Array, propensities: Array, unit_count: float) -> Array:
    """Return the ranks, of shape (columns, rows), of the covariates that best explain the nuisances."""
    max_terms = unit_count / _MIN_UNITS_PER_TERM
    column_count = sum((count + 1) * (count + 2) / 2 <= max_terms for count in range(1, _MAX_COLUMNS + 1))
    rows = _draw_screening_rows(len(sample))
    targets = np.column_stack([_compute_ranks(values[rows]) for values in (outcome, *propensities)])
    relevance = np.zeros(sample.X.shape[1])
    for index in range(len(relevance)):
        ranks = _rank_covariate(sample.X[rows, index], outcome[rows], index in sample.categorical)
        basis = np.vander(ranks, 3)
        relevance[index] = (basis @ np.linalg.lstsq(basis, targets)[0]).var(axis=0).sum()
    indices = np.argsort(-relevance, kind="stable")[:column_count]
    columns = [_rank_covariate(sample.X[:, index], outcome, index in sample.categorical) for index in indices]
    return np.reshape(columns, (len(indices), len(sample)))


def _rank_covariate(values: Array, outcome: Array, is_categorical: bool) -> Array:
    """Rank ``values``. Categories are ordered by their mean ``outcome``, so their codes do not matter."""
    if is_categorical:
        codes = np.unique(values, return_inverse=True)[1]
        values = (np.bincount(codes, outcome) / np.bincount(codes))[codes]
    return _compute_ranks(values)


def _compute_ranks(values: Array) -> Array:
    """Compute midranks, scaled to mean 0 and, without ties, variance 1. NaN maps to 0."""
    ranks, is_observed = np.zeros(len(values)), ~np.isnan(values)
    _, codes, counts = np.unique(values[is_observed], return_inverse=True, return_counts=True)
    ranks[is_observed] = ((counts.cumsum() - counts / 2)[codes] / max(len(codes), 1) - 0.5) * 12**0.5
    return ranks


def _list_terms(column_count: int, unit_count: float) -> list[tuple[int, ...]]:
    """List monomials as column indices: quadratic in all columns, and quartic in the first few if units suffice."""
    terms = [term for degree in (0, 1, 2) for term in combinations_with_replacement(range(column_count), degree)]
    for count in range(min(column_count, _MAX_QUARTIC_COLUMNS), 0, -1):
        higher_terms = [term for degree in (3, 4) for term in combinations_with_replacement(range(count), degree)]
        if len(terms) + len(higher_terms) <= unit_count / _MIN_UNITS_PER_TERM:
            return terms + higher_terms
    return terms


def _find_leaves(sample: Sample, arm_masks: Array, ranks: Array, unit_counts: list[float]) -> list[Array]:
    """Return a row mask for each leaf of a few boosted trees, fitted jointly to the arms and to each arm's outcome.

    The targets are the data, because the nuisances smooth the discontinuities that cause the bias. There are no leaves
    unless some split predicts the treatment: in a randomized trial they would only add variance.
    """
    leaf_count = min(int(min(unit_counts) / (_TREE_COUNT * _MIN_UNITS_PER_TERM)), _MAX_LEAVES)
    if leaf_count < 2 or not len(ranks):
        return []
    X, rows = ranks.T.astype(np.float32), _draw_screening_rows(len(sample))
    weights = np.broadcast_to(sample.get_weight_fractions(), len(sample))[rows]
    arm_means = sample.mean(arm_masks * sample.y) / sample.mean(arm_masks)
    targets = np.vstack([arm_masks[:, rows], arm_masks[:, rows] * (sample.y[rows] - arm_means[:, None])]).T
    deviations = np.diag(np.cov(targets.T, aweights=weights, ddof=0)) ** 0.5
    targets /= np.where(deviations > 0, deviations, 1)

    def fit_tree(values: Array, min_chi_square: float) -> DecisionTreeRegressor:
        return DecisionTreeRegressor(
            max_leaf_nodes=leaf_count,
            min_weight_fraction_leaf=_MIN_UNITS_PER_LEAF / min(unit_counts),
            min_impurity_decrease=min_chi_square / min(sum(unit_counts), len(rows)),
            random_state=0,
        ).fit(X[rows], values, weights)

    if fit_tree(targets[:, : len(arm_masks)], _MIN_TREATMENT_CHI_SQUARE).get_n_leaves() == 1:
        return []
    leaf_masks: list[Array] = []
    for _ in range(_TREE_COUNT):
        tree = fit_tree(targets, _MIN_SPLIT_CHI_SQUARE)
        targets -= _LEARNING_RATE * tree.predict(X[rows])
        leaves = tree.apply(X)
        leaf_masks.extend(leaves == np.unique(leaves)[:, None])
    return leaf_masks


def _iterate_basis(
    ranks: Array, terms: list[tuple[int, ...]], leaf_masks: list[Array]
) -> Iterator[tuple[slice, Array]]:
    """Yield row slices with their basis of shape (terms + leaves, rows)."""
    for start in range(0, ranks.shape[1], _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        monomials = [ranks[list(term), rows].prod(axis=0) for term in terms]
        yield rows, np.array(monomials + [mask[rows] for mask in leaf_masks])


def _calibrate_weights(
    sample: Sample, inverse_weights: Array, ranks: Array, leaf_masks: list[Array], unit_count: float
) -> Array:
    """Adjust ``inverse_weights``, of shape (arms + 1, rows), so that each arm reproduces the table's basis means."""
    fractions = np.broadcast_to(sample.get_weight_fractions(), len(sample))
    arm_masks = inverse_weights > 0
    terms = _list_terms(len(ranks), unit_count)
    term_count = len(terms) + len(leaf_masks)
    grams, imbalances = np.zeros((len(arm_masks), term_count, term_count)), np.zeros((len(arm_masks), term_count))
    for rows, basis in _iterate_basis(ranks, terms, leaf_masks):
        imbalances += (fractions[rows] * (1 - inverse_weights[:, rows])) @ basis.T
        for gram, mask in zip(grams, arm_masks, strict=True):
            gram += (basis * (fractions[rows] * mask[rows])) @ basis.T
    # A ridge penalty of one unit's weight handles collinear terms. The intercept is not penalized.
    penalties = grams[:, :1, :1] / unit_count * np.diag(np.arange(term_count) > 0)
    coefficients = np.linalg.solve(grams + penalties, imbalances[..., None])[..., 0]
    adjustments = np.hstack([coefficients @ basis for _, basis in _iterate_basis(ranks, terms, leaf_masks)])
    return inverse_weights + arm_masks * adjustments
