"""The one routine that turns row losses into scores and standard errors, with weights and clusters."""

from dataclasses import dataclass

import numpy as np

from catebench.errors import UserError
from catebench.seeds import draw_gaussian_errors
from catebench.types import Array, RowLosses, Sample, Scores

_DRAW_COUNT = 1000


@dataclass(frozen=True, eq=False)
class MetricScores:
    """A metric's result. ``se`` is NaN, and ``row_losses`` None, for a metric that returns only scores."""

    score: Scores
    se: Array
    row_losses: RowLosses | None


def summarize_losses(values: Array, sample: Sample, candidates: int) -> MetricScores:
    """Summarize the return value of a metric.

    Parameters
    ----------
    values : ndarray of shape (candidates, rows) or (candidates,)
        Row losses, or scores.
    sample : Sample
    candidates : int
        The number of candidates.

    Returns
    -------
    MetricScores
        Scores and standard errors of shape (candidates,).
    """
    values = np.asarray(values, dtype=float)
    if values.shape == (candidates,):
        return MetricScores(values, np.full(candidates, np.nan), None)
    if values.shape != (candidates, len(sample)):
        raise UserError(
            f"A metric must return the shape {candidates, len(sample)} or {(candidates,)}, not {values.shape}."
        )
    return MetricScores(sample.mean(values), compute_standard_error(values, sample), values)


def compute_standard_error(values: RowLosses, sample: Sample) -> Array:
    """Compute the standard error of `Sample.mean` over the last axis, accounting for weights and clusters."""
    contributions = compute_contributions(values, sample)
    return np.sqrt(np.square(contributions, out=contributions).sum(axis=-1))


def compute_covariance(values: RowLosses, sample: Sample) -> Array:
    """Compute the covariance of the mean losses, of shape (candidates, candidates)."""
    contributions = compute_contributions(values, sample)
    return contributions @ contributions.T


def estimate_win_probabilities(row_losses: RowLosses, sample: Sample) -> Array:
    """Estimate each candidate's probability of the lowest mean loss on a new sample, of shape (candidates,).

    It is the bootstrap's normal limit, so it needs no resampling, and accounts for weights and clusters.
    """
    order = np.argsort(sample.mean(row_losses), kind="stable")  # so that the draws do not follow the pool's order
    differences = row_losses[order] - row_losses[order[0]]
    losses = sample.mean(differences) + draw_gaussian_errors(compute_covariance(differences, sample), _DRAW_COUNT)
    return np.bincount(order[losses.argmin(axis=1)], minlength=len(order)) / _DRAW_COUNT


def compute_contributions(values: Array, sample: Sample) -> Array:
    """Compute the contribution of each independent unit (a row or a cluster) to the error of the mean."""
    errors = np.subtract(values, sample.mean(values)[..., None], order="C", dtype=float)
    errors *= sample.get_weight_fractions()
    if sample.clusters is not None:
        order = np.argsort(sample.clusters, kind="stable")
        starts = np.unique(sample.clusters[order], return_index=True)[1]
        errors = np.ascontiguousarray(np.add.reduceat(errors[..., order], starts, axis=-1))
    unit_count = errors.shape[-1]
    errors *= np.sqrt(unit_count / (unit_count - 1)) if unit_count > 1 else np.nan
    return errors
