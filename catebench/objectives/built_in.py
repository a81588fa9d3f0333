"""Objectives for a candidate's accuracy, its treatment policy and its ranking of the rows."""

from typing import Literal

import numpy as np

from catebench.metrics.targeting import (
    GOAL_SIGNS,
    Goal,
    compute_autoc_weights,
    compute_qini_weights,
    compute_toc_area,
    is_constant,
)
from catebench.registry import objectives
from catebench.types import Array, Effects, RowLosses, Sample


@objectives.register(
    "pehe", column="root_pehe", title="root PEHE", transform=np.sqrt, in_outcome_units=True, tie_tolerance=0.0
)
def compute_squared_errors(effects: Effects, target: Array, sample: Sample) -> RowLosses:
    """Root PEHE (Hill 2011): the root of the mean of (prediction - true effect)^2."""
    return (effects - target) ** 2


@objectives.register("policy_value", direction="higher", title="policy value", in_outcome_units=True)
def compute_policy_gains(
    effects: Effects, target: Array, sample: Sample, *, cost: float | Literal["ate"] = 0.0, goal: Goal = "raise"
) -> RowLosses:
    """Policy value: the mean of (true effect - cost) x 1[prediction > cost], the gain over treating nobody.

    With ``goal="lower"`` both effects are negated. ``cost="ate"`` is the mean of the resulting true effect.
    """
    sign = GOAL_SIGNS[goal]
    if cost != "ate":
        return (sign * effects > cost) * (sign * target - cost)
    return (sign * effects > sign * sample.mean(target)) * (sign * _center_target(target, sample))


@objectives.register("autoc", direction="higher", title="AUTOC", in_outcome_units=True)
def compute_true_autoc(effects: Effects, target: Array, sample: Sample, *, goal: Goal = "raise") -> RowLosses:
    """AUTOC (Yadlowsky et al. 2025): the mean over q of (mean true effect in the top fraction q - ATE)."""
    sign = GOAL_SIGNS[goal]
    return compute_toc_area(sign * effects, sample, sign * _center_target(target, sample), compute_autoc_weights)


@objectives.register("qini", direction="higher", title="Qini", in_outcome_units=True)
def compute_true_qini(effects: Effects, target: Array, sample: Sample) -> RowLosses:
    """Qini (Yadlowsky et al. 2025): the mean over q of q (mean true effect in the top fraction q - ATE)."""
    return compute_toc_area(effects, sample, _center_target(target, sample), compute_qini_weights)


def _center_target(target: Array, sample: Sample) -> Array:
    """Subtract the mean. A constant ``target`` gives exact zeros, so that rounding error ranks no candidate."""
    return np.zeros_like(target) if is_constant(target) else target - sample.mean(target)
