"""Rules that blend candidates."""

from typing import Annotated, Literal

import numpy as np

from catebench.parameters import Positive, Range
from catebench.registry import rules
from catebench.rules.selection import Evidence
from catebench.seeds import compute_digest
from catebench.simplex import minimize_on_simplex
from catebench.types import Array


@rules.register("average", blend=True)
def compute_average_weights(evidence: Evidence) -> Array:
    """Equal weights on every candidate that the metric scores, whatever the scores."""
    return np.full(len(evidence.losses), 1 / len(evidence.losses))


@rules.register("softmax", blend=True)
def compute_softmax_weights(
    evidence: Evidence, *, temperature: Positive = 1.0, unit: Literal["median_gap", "score"] = "median_gap"
) -> Array:
    """Softmax (Mahajan et al. 2024): weights proportional to exp(-gap to the best / (temperature * median gap)).

    The median is over the distinct scores behind the best, so neither the metric's scale nor one outlying score
    sets the temperature. With ``unit="score"`` the temperature is in the metric's own units.
    """
    gaps = evidence.losses - evidence.losses.min()
    if unit == "median_gap" and gaps.any():
        gaps = gaps / np.median(np.unique(gaps[gaps > 0]))
    weights = np.exp(-gaps / temperature)
    return weights / weights.sum()


@rules.register("stack", blend=True, accepts="quadratic")
def compute_stack_weights(evidence: Evidence) -> Array:
    """Convex stacking (Breiman 1996): the weights, none negative and summing to 1, whose blend has the least loss."""
    return compute_q_aggregation_weights(evidence, nu=0.0)


@rules.register("q_aggregation", blend=True, accepts="quadratic")
def compute_q_aggregation_weights(evidence: Evidence, *, nu: Annotated[float, Range(0, below=1)] = 0.5) -> Array:
    """Q-aggregation (Lan and Syrgkanis 2024): minimizes (1 - nu) loss of the blend + nu weighted mean of the losses."""
    return _minimize_blend_loss(evidence, nu, _compute_curvatures(evidence))


@rules.register("recommended", blend=True, accepts="row_losses", metric="recommended")
def compute_recommended_weights(evidence: Evidence) -> Array:
    """Recommended: the weights, none negative and summing to 1, whose blend is nearest that metric's target."""
    return _minimize_blend_loss(evidence, 0.0, evidence.sample.get_weight_fractions())


def _minimize_blend_loss(evidence: Evidence, nu: float, curvatures: Array | float) -> Array:
    # Identical candidates are solved for once and share the weight. Digests also give an order that is not the pool's.
    _, unique_indices, inverse_indices, duplicate_counts = np.unique(
        [compute_digest(effect) for effect in evidence.effects],
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    losses = evidence.losses[unique_indices]
    best_index = int(losses.argmin())
    # Measured from the best candidate, a large common effect costs no precision.
    offsets = evidence.effects[unique_indices] - evidence.effects[unique_indices[best_index]]
    offsets *= np.sqrt(curvatures)
    gram = (1 - nu) * (offsets @ offsets.T)
    # A blend's loss is the weighted mean of its members' losses, less their weighted variance around it.
    weights = minimize_on_simplex(gram, losses - losses[best_index] - gram.diagonal(), start=best_index)
    return (weights / duplicate_counts)[inverse_indices]


def _compute_curvatures(evidence: Evidence) -> Array:
    """Compute each row's coefficient of prediction^2 in the score, by a second difference on the outcome's scale."""
    sample = evidence.sample
    step = max(np.abs(sample.y).max(), np.abs(evidence.effects[evidence.losses.argmin()]).max()) or 1.0
    below, middle, above = evidence.evaluate(np.outer([-step, 0.0, step], np.ones(len(sample))))
    return sample.get_weight_fractions() * np.maximum((below + above) / 2 - middle, 0) / step**2
