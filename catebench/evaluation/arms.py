"""Join the contrasts of a table with several treated arms, and estimate on the rows of all arms.

A contrast's own rows are tilted toward the covariates at which its two arms are likely, so averages over them describe
a different population for each arm.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from catebench.data.splitting import Contrast
from catebench.evaluation.policy import HeldOutTable, SplitPredictions, build_costs
from catebench.evaluation.selection import NuisanceEstimates, ScoredTrial, pad_with_nan
from catebench.evaluation.verdict.assumptions import count_effective_units, find_overlap_rows
from catebench.evaluation.verdict.average_effect import compute_arm_scores, summarize_scores
from catebench.evaluation.verdict.diagnostics import locate_influential_row
from catebench.pseudo import clip_propensity, get_default_clip
from catebench.study import Policy
from catebench.types import Array

_MIN_PROBABILITY = 1e-9  # keeps the odds finite under clip=0


def combine_propensities(contrast_propensities: Array) -> Array:
    """Compute multinomial propensities from each arm's odds against the control (Begg and Gray 1984).

    Parameters
    ----------
    contrast_propensities : ndarray of shape (arms, rows)
        Each treated arm's e_k / (e_0 + e_k).

    Returns
    -------
    ndarray of shape (arms + 1, rows)
        The probabilities of the control and of each arm, which sum to 1 in every row.
    """
    e = clip_propensity(contrast_propensities, _MIN_PROBABILITY)
    odds = np.vstack([np.ones(e.shape[1]), e / (1 - e)])
    return odds / odds.sum(axis=0)


def clip_arm_propensities(propensities: Array, arm_fractions: Array) -> Array:
    """Raise each arm's probability to its default clip, and take the difference from the other arms.

    Parameters
    ----------
    propensities : ndarray of shape (arms + 1, rows)
    arm_fractions : ndarray of shape (arms + 1,)
        Each arm's fraction of the rows.

    Returns
    -------
    ndarray of shape (arms + 1, rows)
        Its columns still sum to 1.
    """
    floors = np.array([get_default_clip(fraction) for fraction in arm_fractions])[:, None]
    excess = (propensities - floors).clip(min=0)
    return floors + (1 - floors.sum()) * excess / excess.sum(axis=0)


class ContrastClaims(NamedTuple):
    """What the joint policy takes from one contrast's verdict."""

    selected: int
    has_heterogeneity: bool
    variance_factor: float


class JointTable:
    """The out-of-fold estimates of all arms of one table, over the seeds in which every contrast has them."""

    def __init__(self, contrast: Contrast) -> None:
        self.draw = contrast.draw
        self.arms = tuple(label for label, _ in self.draw.provenance.arms.values())
        self.is_estimated = self.draw.sample.propensity is None
        # The outcomes, the propensities, and those before any clip.
        self._sums = np.zeros((3, len(self.arms), len(self.draw.sample)))
        self._counts = np.zeros(len(self.draw.sample))
        self._splits: list[SplitPredictions] = []
        self._pending: dict[int, list[tuple[Array, Array]]] = {}

    def add_trial(self, scored: ScoredTrial) -> None:
        """Add one contrast. Those of a seed must come in the order of their arms."""
        contrast, estimates = scored.trial.contrast, scored.fitted.arm_nuisances
        if not (contrast and scored.pool and isinstance(estimates, NuisanceEstimates)):
            return
        values, order = estimates.values, np.argsort(contrast.predicted_rows)
        nuisances = np.array([values.mu0, values.mu1, values.e, estimates.unclipped.get("e", values.e)])[:, order]
        effects = pad_with_nan(scored.stack_effects(slice(None))[:, order], scored.fitted_mask)
        parts = self._pending.setdefault(scored.trial.seed, [])
        parts.append((nuisances, effects))
        if len(parts) < len(self.arms) - 1:
            return
        by_arm, arm_effects = zip(*self._pending.pop(scored.trial.seed), strict=True)
        mu0, mu1, e, unclipped = np.stack(by_arm, axis=1)
        propensities, rows = combine_propensities(e), contrast.table.rows
        if self.is_estimated:
            propensities = clip_arm_propensities(
                propensities, np.bincount(contrast.table.sample.w.astype(int)) / len(rows)
            )
        self._sums[..., rows] += [np.vstack([mu0[0], mu1]), propensities, combine_propensities(unclipped)]
        self._counts[rows] += 1
        self._splits.append(SplitPredictions(rows, arm_effects, scored.fitted.shared_folds))

    def build_table(self, policy: Policy, claims: Sequence[ContrastClaims | None]) -> HeldOutTable | None:
        """Combine the seeds with each contrast's ``claims``, or return None if one has no selected candidate."""
        known = [claim for claim in claims if claim]
        if not self._splits or len(known) < len(self.arms) - 1:
            return None
        outcomes, propensities, _ = self._means
        return HeldOutTable(
            sample=self.draw.sample,
            arms=self.arms,
            outcomes=outcomes,
            propensities=propensities,
            is_estimated=self.is_estimated,
            splits=self._splits,
            selected=tuple(claim.selected for claim in known),
            costs=build_costs(policy, len(known), len(self.draw.sample), self.draw.cost_columns),
            variance_factor=known[0].variance_factor,
            has_heterogeneity=any(claim.has_heterogeneity for claim in known),
        ).take(self._row_mask)

    @cached_property
    def diagnostics(self) -> list[dict[str, Any]]:
        """Each contrast's columns of ``diagnostics.csv``, with its average effect over the rows of all arms."""
        rows = np.flatnonzero(self._row_mask)
        counts = {"joint_rows": len(rows), "joint_no_overlap_rows": np.count_nonzero(self._counts) - len(rows)}
        if not len(rows):
            missing = dict.fromkeys(("ate", "ate_low", "ate_high", "influential_fraction", "influential_row"), np.nan)
            return [{"arm": label, **counts, **missing} for label in self.arms[1:]]
        sample, (outcomes, propensities, _) = self.draw.sample.take(rows), self._means[..., rows]
        scores = compute_arm_scores(sample, outcomes, propensities, self.is_estimated)
        unit_counts = [count_effective_units(replace(sample, w=sample.w == arm))[1] for arm in range(len(self.arms))]
        diagnostics = []
        for arm, label in enumerate(self.arms[1:], 1):
            effect = summarize_scores(sample, scores[arm] - scores[0], min(unit_counts[0], unit_counts[arm]))
            diagnostics.append({"arm": label, **counts, **locate_influential_row(effect, rows, self.draw.provenance)})
        return diagnostics

    @cached_property
    def _means(self) -> Array:
        return self._sums / self._counts.clip(min=1)

    @cached_property
    def _row_mask(self) -> Array:
        """The scored rows at which every arm has comparable rows."""
        mask = self._counts > 0
        if self.is_estimated and len(rows := np.flatnonzero(mask)):
            sample = replace(self.draw.sample, X=self.draw.sample.X[:, :0]).take(rows)
            for arm, e in enumerate(self._means[2]):
                mask[rows] &= find_overlap_rows(replace(sample, w=(sample.w == arm).astype(float)), e[rows])
        return mask
