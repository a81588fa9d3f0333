"""Overlap, the fit of the nuisances, and the average effect of one table."""

from dataclasses import replace
from typing import Any

import numpy as np

from catebench import pseudo
from catebench.evaluation.selection import NuisanceEstimates
from catebench.evaluation.verdict.assumptions import find_overlap_rows
from catebench.evaluation.verdict.average_effect import estimate_average_effect
from catebench.evaluation.verdict.claims import find_effect_modifier
from catebench.evaluation.verdict.moments import QuadraticLoss
from catebench.types import Array, Nuisances, Provenance, Sample

_MIN_INFLUENTIAL_FRACTION = 0.25  # of the ATE's variance


def derive_dr_nuisances(sample: Sample, nuisances: Nuisances) -> Nuisances | None:
    """Return ``mu0``, ``mu1`` and ``e``, if they can be derived. ``m`` gives the arms under a constant effect."""
    if {"mu0", "mu1", "e"} <= nuisances.keys():
        return Nuisances(mu0=nuisances.mu0, mu1=nuisances.mu1, e=nuisances.e)
    if not {"m", "e"} <= nuisances.keys():
        return None
    m, e = nuisances.m, nuisances.e
    effect = sample.mean((sample.y - m) * (sample.w - e)) / sample.mean((sample.w - e) ** 2)
    return Nuisances(mu0=m - e * effect, mu1=m + (1 - e) * effect, e=e)


def build_r_loss(sample: Sample, nuisances: Nuisances) -> QuadraticLoss:
    """Build the R-loss from ``mu0``, ``mu1`` and ``e``."""
    treatment_residual = sample.w - nuisances.e
    return QuadraticLoss(
        treatment_residual**2, treatment_residual * (sample.y - pseudo.compute_mean_outcome(nuisances))
    )


class NuisanceAverages:
    """Each row's out-of-fold nuisances, averaged over the trials that estimated them.

    Parameters
    ----------
    table : Sample
    trims : bool
        Whether rows without overlap are excluded. A benchmark with a truth studies them on purpose.
    """

    def __init__(self, table: Sample, trims: bool) -> None:
        self._table, self._trims = table, trims
        self._sums, self._counts = np.zeros((4, len(table))), np.zeros(len(table))
        self.is_estimated = False

    def add_estimates(self, row_indices: Array, sample: Sample, estimates: NuisanceEstimates) -> None:
        """Add one trial's estimates for ``sample``, whose rows are at ``row_indices`` of the table."""
        if (values := derive_dr_nuisances(sample, estimates.values)) is not None:
            self._sums[:, row_indices] += [values.mu0, values.mu1, values.e, estimates.unclipped.get("e", values.e)]
            self._counts[row_indices] += 1
            self.is_estimated = bool(estimates.unclipped)

    def find_overlap_mask(self) -> Array:
        """Return a mask over the table that excludes the rows without overlap."""
        mask, seen_mask = np.ones(len(self._table), dtype=bool), self._counts > 0
        if self._trims and self.is_estimated:
            assignment = replace(self._table, X=self._table.X[:, :0]).take(seen_mask)
            mask[seen_mask] = find_overlap_rows(assignment, self._sums[3, seen_mask] / self._counts[seen_mask])
        return mask

    def get_arm_nuisances(self) -> tuple[Array, Array, Array]:
        """Return both arms' outcomes and propensities, of shape (2, rows), and a mask of the rows that claims cover."""
        mu0, mu1, e = self._sums[:3] / self._counts.clip(min=1)
        return np.array([mu0, mu1]), np.array([1 - e, e]), (self._counts > 0) & self.find_overlap_mask()

    def compute_diagnostics(self, provenance: Provenance) -> tuple[dict[str, Any], str]:
        """Compute the columns of ``diagnostics.csv``, and the result of `find_effect_modifier`."""
        seen_mask = self._counts > 0
        if not seen_mask.any():
            return {}, ""
        all_clipped, all_e = self._sums[2:, seen_mask] / self._counts[seen_mask]
        weights = None if self._table.weights is None else self._table.weights[seen_mask]
        mask = seen_mask & self.find_overlap_mask()
        sample = self._table if mask.all() else self._table.take(mask)
        mu0, mu1, e, unclipped = self._sums[:, mask] / self._counts[mask]
        average_effect = estimate_average_effect(sample, mu0, mu1, e, self.is_estimated)
        diagnostics = {
            "scored_rows": len(sample),
            "no_overlap_rows": int(seen_mask.sum()) - len(sample),
            "propensity_min": all_e.min(),
            "propensity_max": all_e.max(),
            "poor_overlap": float(np.average((all_e < 0.05) | (all_e > 0.95), weights=weights)),
            "clipped": int(np.count_nonzero(all_clipped != all_e)),
            "outcome_r2": _compute_r2(sample, sample.y, pseudo.select_observed_arm(sample, mu0, mu1)),
            "propensity_r2": _compute_r2(sample, sample.w, unclipped),
            **locate_influential_row(average_effect, np.flatnonzero(mask), provenance),
            "row_numbering": provenance.row_numbering,
        }
        return diagnostics, find_effect_modifier(sample, build_r_loss(sample, Nuisances(mu0=mu0, mu1=mu1, e=e)))


def locate_influential_row(
    average_effect: dict[str, Any], row_indices: Array, provenance: Provenance
) -> dict[str, Any]:
    """Replace ``influential_index``, an index into ``row_indices``, by the source's row number if that row matters."""
    columns = dict(average_effect)
    row_index = row_indices[columns.pop("influential_index")]
    row_number = row_index if provenance.row_numbers is None else provenance.row_numbers[row_index]
    is_influential = columns["influential_fraction"] >= _MIN_INFLUENTIAL_FRACTION
    return columns | {"influential_row": row_number if is_influential else np.nan}


def _compute_r2(sample: Sample, target: Array, predictions: Array) -> float:
    variance = sample.mean((target - sample.mean(target)) ** 2)
    return float(1 - sample.mean((target - predictions) ** 2) / variance) if variance > 0 else np.nan
