"""The input of a rule, and the rules that select one candidate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from catebench.registry import rules
from catebench.types import Array, Effects, RowLosses, Sample, Scores


@dataclass(frozen=True, eq=False)
class Evidence:
    """The candidates that a metric scored on the validation rows. Lower is better throughout, whatever the metric.

    Attributes
    ----------
    losses : ndarray of shape (candidates,)
        The metric's scores, negated if higher is better.
    row_losses : ndarray of shape (candidates, rows), optional
        Their row values, where the metric has them.
    effects : ndarray of shape (candidates, rows)
    sample : Sample
    learners : tuple of str
        Each candidate's learner, by its registered name.
    evaluate : callable
        The metric's row losses, or its scores, for any other effects of shape (k, rows).
    consulted : mapping of str to ndarray
        The candidates' losses under each metric that the rule ``consults``, by metric name.
    seed : int
    """

    losses: Scores
    row_losses: RowLosses | None
    effects: Effects
    sample: Sample
    learners: tuple[str, ...]
    evaluate: Callable[[Effects], Array]
    consulted: Mapping[str, Scores] = field(default_factory=dict)
    seed: int = 0


TRAINING_LOSSES = {
    "s": "factual",
    "s_interactions": "factual",
    "t": "factual",
    "projected_s": "plugin_s",
    "x": "ra",
    "ra": "ra",
    "domain_adaptation": "ra",
    "ipw": "ipw",
    "dr": "dr",
    "r": "r",
    "u": "u",
}
"""For each learner, the metric that matches what its last stage minimizes."""


@rules.register("best")
def select_best(evidence: Evidence) -> Array:
    """The candidate with the best score. Ties get equal weights."""
    return _select_minimum(evidence.losses)


@rules.register("two_level", consults=TRAINING_LOSSES)
def select_two_level(evidence: Evidence) -> Array:
    """Two-level selection (Mahajan et al. 2024): each learner's best by its training loss, then the best of those."""
    learners = np.array(evidence.learners)
    finalists = evidence.losses.copy()
    for learner in TRAINING_LOSSES.keys() & evidence.learners:
        learner_mask = learners == learner
        training_losses = np.where(learner_mask, evidence.consulted[TRAINING_LOSSES[learner]], np.nan)
        if not np.isnan(training_losses).all():
            finalists[learner_mask & (training_losses != np.nanmin(training_losses))] = np.inf
    return _select_minimum(finalists)


def _select_minimum(losses: Scores) -> Array:
    tie_mask = losses == losses.min()
    return tie_mask / tie_mask.sum()
