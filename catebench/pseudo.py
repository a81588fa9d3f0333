"""Pseudo-outcomes: transforms of a row whose mean, given its covariates, is the effect."""

import numpy as np

from catebench.types import Array, Nuisances, Sample

_MAX_CLIP = 0.02


def get_default_clip(arm_fraction: float) -> float:
    """Return the lower bound for the estimated probability of an arm with this fraction of the rows."""
    # A fixed bound above a rare arm's fraction would shrink its inverse weights, and so every interval.
    return min(_MAX_CLIP, arm_fraction / 10)


def clip_propensity(e: Array, clip: float) -> Array:
    """Keep the propensity ``e`` within [clip, 1 - clip]."""
    return e.clip(clip, 1 - clip)


def select_observed_arm(sample: Sample, control: Array, treated: Array) -> Array:
    """Select ``treated`` for the treated rows and ``control`` for the others, along the last axis."""
    return np.where(sample.w == 1, treated, control)


def compute_inverse_propensity(sample: Sample, e: Array) -> Array:
    """Compute 1 / e for a treated row and -1 / (1 - e) for a control."""
    return (2 * sample.w - 1) / select_observed_arm(sample, 1 - e, e)


def doubly_robust(sample: Sample, mu0: Array, mu1: Array, e: Array) -> Array:
    """Compute the DR score: mu1 - mu0, plus the observed arm's residual weighted by its inverse propensity.

    Parameters
    ----------
    sample : Sample
    mu0, mu1, e : ndarray of shape (rows,)
        The mean outcomes under control and treatment, and the propensity.

    Returns
    -------
    ndarray of shape (rows,)
    """
    return mu1 - mu0 + compute_inverse_propensity(sample, e) * (sample.y - select_observed_arm(sample, mu0, mu1))


def compute_ipw_transform(sample: Sample, e: Array) -> Array:
    """Compute the IPW transform: the outcome weighted by its inverse propensity."""
    return compute_inverse_propensity(sample, e) * sample.y


def compute_ra_transform(sample: Sample, mu0: Array, mu1: Array) -> Array:
    """Compute the RA transform: the difference between the observed outcome and the other arm's predicted one."""
    return select_observed_arm(sample, mu1 - sample.y, sample.y - mu0)


def compute_residual_ratio(sample: Sample, m: Array, e: Array) -> Array:
    """Compute the U transform, (y - m) / (w - e). Its squared error weighted by (w - e)^2 is the R-loss."""
    return (sample.y - m) / (sample.w - e)


def compute_mean_outcome(nuisances: Nuisances) -> Array:
    """Compute E[y | x] from ``mu0``, ``mu1`` and ``e``. Under a large effect this is less noisy than ``m``."""
    return nuisances.mu0 + nuisances.e * (nuisances.mu1 - nuisances.mu0)
