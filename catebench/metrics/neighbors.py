"""Metrics on nearest neighbors, which need no outcome or propensity model."""

from typing import Annotated

import numpy as np

from catebench import pseudo
from catebench.errors import NotApplicable
from catebench.limits import MAX_ROWS
from catebench.models.encoding import Encoder
from catebench.parameters import Count, NonNegative, Range
from catebench.registry import metrics
from catebench.types import Array, Effects, Nuisances, RowLosses, Sample, Scores

SearchRows = Annotated[int, Range(2, MAX_ROWS)]

_TIE_RATIO = 1 + 1e-9  # distances within this ratio differ by rounding alone
_BATCH_VALUES = 2**21
_MAX_TREE_COLUMNS = 8  # with more, a tree is slower than comparing all pairs in chunks


def _encode_covariates(sample: Sample, standardize: bool) -> Array:
    """Return the centered covariates, with categories one-hot encoded and missing values imputed."""
    columns = Encoder(sample.X, sample.categorical)(sample.X).T
    centered = columns - sample.mean(columns)[:, None]
    if standardize:
        sd = np.sqrt(sample.mean(centered**2))
        centered /= np.where(sd > 0, sd, 1)[:, None]
    return centered.T


def _select_search_rows(X: Array, sample: Sample, arm: Array, max_rows: int) -> Array:
    """Return the arm's row indices to search: at most ``max_rows`` where a k-d tree would be too slow."""
    rows = np.flatnonzero(arm)
    if len(rows) <= max_rows or X.shape[1] <= _MAX_TREE_COLUMNS:
        return rows
    # Evenly spaced after sorting by value, so that the selection does not depend on the row order.
    last_keys = [column[rows] for column in (sample.weights, sample.y) if column is not None]
    return rows[np.lexsort([*last_keys, *X[rows].T])[(2 * np.arange(max_rows) + 1) * len(rows) // (2 * max_rows)]]


def sum_neighborhoods(
    queries: Array, points: Array, values: Array, k: int, min_radius: Array | float = 0.0
) -> tuple[Array, Array]:
    """Find the smallest ball around each query that holds ``k`` points, and sum the values of all the points in it.

    Parameters
    ----------
    queries, points : ndarray of shape (queries, columns) and (points, columns)
    values : ndarray of shape (sums, points)
    k : int
        At most the number of points.
    least_radius : float or ndarray of shape (queries,)
        No ball is smaller. Equal queries must have equal values.

    Returns
    -------
    radii : ndarray of shape (queries,)
    sums : ndarray of shape (sums, queries)
    """
    from sklearn.neighbors import NearestNeighbors

    # Repeated rows are merged, or discrete covariates would tie every row with a fraction of all the others.
    points, point_indices, point_counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    values = np.array([np.bincount(point_indices.ravel(), column) for column in values])
    queries, first, query_indices = np.unique(queries, axis=0, return_index=True, return_inverse=True)
    min_radii = np.broadcast_to(min_radius, query_indices.size)[first]
    index = NearestNeighbors(algorithm="kd_tree" if points.shape[1] <= _MAX_TREE_COLUMNS else "brute").fit(points)
    radii, sums = np.empty(len(queries)), np.empty((len(values), len(queries)))
    pending, neighbor_count = np.arange(len(queries)), k + 1
    while len(pending):
        neighbor_count = min(neighbor_count, len(points))
        saturated, batch_size = [], max(1, _BATCH_VALUES // (neighbor_count * points.shape[1]))
        for batch in np.split(pending, range(batch_size, len(pending), batch_size)):
            nearest = index.kneighbors(queries[batch], neighbor_count, return_distance=False)
            distances = np.linalg.norm(points[nearest] - queries[batch, None], axis=-1)  # the index's are less exact
            kth = (point_counts[nearest].cumsum(axis=1) >= k).argmax(axis=1)
            radii[batch] = np.maximum(distances[np.arange(len(batch)), kth], min_radii[batch])
            inside_mask = distances <= _TIE_RATIO * radii[batch, None]
            sums[:, batch] = (values[:, nearest] * inside_mask).sum(axis=-1)
            saturated.append(
                batch[inside_mask[:, -1] & (neighbor_count < len(points))]
            )  # more points may lie in these balls
        pending, neighbor_count = np.concatenate(saturated), 4 * neighbor_count
    return radii[query_indices.ravel()], sums[:, query_indices.ravel()]


@metrics.register("matching", quadratic=True)
def compute_matching_loss(
    effects: Effects,
    sample: Sample,
    nuisances: Nuisances,
    *,
    neighbours: Count = 1,
    standardise: bool = True,
    max_rows: SearchRows = 10_000,
) -> RowLosses:
    """Matching (Rolling and Yang 2014): (effect - (y1 - y0))^2, imputing y from the other arm's nearest row."""
    X = _encode_covariates(sample, standardise)
    weights = np.ones(len(sample)) if sample.weights is None else sample.weights
    matched = np.empty(len(sample))
    for arm_mask in (sample.w == 0, sample.w == 1):
        others = _select_search_rows(X, sample, ~arm_mask, max_rows)
        values = np.stack([weights, weights * sample.y])[:, others]
        _, (weight, total) = sum_neighborhoods(X[arm_mask], X[others], values, min(neighbours, len(others)))
        matched[arm_mask] = total / weight
    return (effects - pseudo.compute_ra_transform(sample, matched, matched)) ** 2


_KL_NEIGHBOR_COUNT = 3
_LOG_TILT_BOUNDS = (-12.0, 30.0)  # for values that span 1, from no tilt to all the weight on the largest


@metrics.register("drm")
def compute_drm_score(
    effects: Effects,
    sample: Sample,
    nuisances: Nuisances,
    *,
    radius: NonNegative | None = None,
    margin: NonNegative = 0.0,
    standardise: bool = True,
    center_outcome: bool = True,
    max_rows: SearchRows = 10_000,
) -> Scores:
    """Distributionally robust metric (Huang et al. 2024): the worst mean(effect^2 - 2 effect (y1 - y0)) in a KL ball.

    Each arm stands in for the other's unseen outcomes, reweighted as badly as a KL divergence of ``radius`` +
    ``margin`` allows. The radius defaults to an estimate of the divergence between the arms' covariates. The bound
    holds for any offset of y, but its width grows with the offset, so ``center_outcome`` subtracts the mean of y.
    """
    if radius is None and sample.weights is not None:
        raise NotApplicable("The metric drm cannot estimate its radius from rows with weights: set metric.radius.")
    X = _encode_covariates(sample, standardise)
    y = sample.y - sample.mean(sample.y) if center_outcome else sample.y
    scores = sample.mean(effects**2)
    for arm_mask, sign in ((sample.w == 0, 1), (sample.w == 1, -1)):
        arm, arm_fraction = sample.take(arm_mask), sample.mean(arm_mask)
        others, reference = (X[_select_search_rows(X, sample, rows, max_rows)] for rows in (~arm_mask, arm_mask))
        kl_radius = margin + (max(0.0, estimate_kl_divergence(others, reference)) if radius is None else radius)
        weights = np.ones(len(arm)) if arm.weights is None else arm.weights
        observed = sign * effects[:, arm_mask] * y[arm_mask]
        counterfactual = np.array(
            [compute_worst_case_mean(values, weights / weights.sum(), kl_radius) for values in observed]
        )
        scores += 2 * (arm_fraction * arm.mean(observed) + (1 - arm_fraction) * counterfactual)
    return scores


def compute_worst_case_mean(values: Array, fractions: Array, radius: float) -> float:
    """Maximize the mean of ``values`` over weights within a KL divergence of ``radius`` from ``fractions``."""
    from scipy.optimize import brentq

    maximum, span = values.max(), np.ptp(values)
    if radius == 0 or span == 0:
        return (fractions * values).sum()
    normalized = (values - maximum) / span

    def compute_tilt(log_strength: float) -> tuple[float, float]:
        """Return the mean of ``normalized`` under an exponential tilt, and its KL divergence minus ``radius``."""
        strength = np.exp(log_strength)
        tilted = fractions * np.exp(strength * normalized)
        total = tilted.sum()
        mean = (tilted * normalized).sum() / total
        return mean, strength * mean - np.log(total) - radius

    weakest, strongest = _LOG_TILT_BOUNDS
    if compute_tilt(strongest)[1] <= 0:
        return maximum
    log_tilt = (
        weakest
        if compute_tilt(weakest)[1] >= 0
        else brentq(lambda log_strength: compute_tilt(log_strength)[1], weakest, strongest)
    )
    return maximum + span * compute_tilt(log_tilt)[0]


def estimate_kl_divergence(rows: Array, reference: Array) -> float:
    """Estimate KL(rows || reference) from the distances to each row's third nearest neighbor in both.

    Repeated rows make a distance 0. There the counts within one common radius are compared instead.
    """
    from scipy.special import digamma

    k = min(_KL_NEIGHBOR_COUNT, len(rows) - 1, len(reference))

    def measure_neighborhoods(queries: Array, min_radius: Array | float = 0.0) -> tuple[Array, Array, Array]:
        own, (own_count,) = sum_neighborhoods(queries, rows, np.ones((1, len(rows))), k + 1, min_radius)
        other, (other_count,) = sum_neighborhoods(queries, reference, np.ones((1, len(reference))), k, min_radius)
        return own, other, digamma(own_count - 1) - digamma(other_count)  # a row is not its own neighbor

    own, other, _ = measure_neighborhoods(rows)
    distinct_mask = (own > 0) & (other > 0)
    total = (
        np.count_nonzero(np.ptp(np.vstack([rows, reference]), axis=0))
        * np.log(other[distinct_mask] / own[distinct_mask]).sum()
    )
    if not distinct_mask.all():
        total += measure_neighborhoods(rows[~distinct_mask], np.maximum(own, other)[~distinct_mask])[2].sum()
    return total / len(rows) + np.log(len(reference) / (len(rows) - 1))
