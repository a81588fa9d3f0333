"""An active-set solver for a convex quadratic over weights that are not negative and sum to 1.

It adds one weight at a time, so its work follows the size of the answer's support, and the rest stay exactly 0.
"""

import numpy as np

from catebench.types import Array

_RIDGE = 1e-13


def minimize_on_simplex(quadratic: Array, linear: Array, start: int) -> Array:
    """Minimize ``x @ quadratic @ x + linear @ x`` over the probability simplex.

    Parameters
    ----------
    quadratic : ndarray of shape (k, k)
        Positive semidefinite, and possibly singular.
    linear : ndarray of shape (k,)
    start : int
        Index of the initial vertex.

    Returns
    -------
    ndarray of shape (k,)
    """
    weights = np.zeros(len(linear))
    weights[start] = 1
    value = quadratic[start, start] + linear[start]
    while True:
        # Along the line to each vertex, the objective changes by curvature * step^2 - descent * step.
        product = quadratic @ weights
        gradient = 2 * product + linear
        descent = np.where(weights > 0, 0, gradient @ weights - gradient).clip(min=0)
        if not descent.any():
            return weights
        curvature = quadratic.diagonal() - 2 * product + product @ weights
        steps = np.divide(descent, np.maximum(2 * curvature, descent), out=np.zeros_like(descent), where=descent > 0)
        entering = (steps * (descent - curvature * steps)).argmax()
        proposal = (1 - steps[entering]) * weights
        proposal[entering] += steps[entering]
        proposal = _minimize_on_support(quadratic, linear, proposal)
        proposal_value = proposal @ (quadratic @ proposal + linear)
        if not proposal_value < value:  # only rounding is left
            return weights
        weights, value = proposal, proposal_value


def _minimize_on_support(quadratic: Array, linear: Array, weights: Array) -> Array:
    """Minimize over the positive entries of ``weights``, dropping each entry that reaches 0."""
    while (support := np.flatnonzero(weights)).size > 1:
        # The largest weight is eliminated through the constraint that the sum is 1.
        pivot = weights.argmax()
        free = support[support != pivot]
        gradient = 2 * quadratic @ weights + linear
        cross, pivot_value = quadratic[free, pivot], quadratic[pivot, pivot]
        curvature = quadratic[np.ix_(free, free)] - cross - cross[:, None] + pivot_value
        # Where the objective is flat, the ridge gives a very long step downhill, which the boundary cuts short.
        curvature += np.diag(_RIDGE * (quadratic[free, free] + pivot_value))
        direction = np.zeros_like(weights)
        direction[free] = np.linalg.solve(2 * curvature, gradient[pivot] - gradient[free])
        direction[pivot] = -direction.sum()
        blocked = np.flatnonzero(weights + direction < 0)
        if not blocked.size:
            return weights + direction
        max_steps = weights[blocked] / -direction[blocked]
        weights = (weights + max_steps.min() * direction).clip(min=0)
        weights[blocked[max_steps.argmin()]] = 0
    return weights / weights.sum()
