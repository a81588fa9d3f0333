"""Split a table with several treated arms into contrasts: one two-arm trial for each arm against the control.

Such a table's `Sample` codes the control as ``w = 0`` and the treated arms as 1 to K. A known ``propensity`` has the
shape (rows, K), and holds each arm's probability within its contrast.
"""

from dataclasses import replace

import numpy as np

from catebench.data.rct import RctSplit
from catebench.data.splitting import Contrast, DataPartition, Split, Trial, split_draw
from catebench.data.validation import require_plausible_propensity
from catebench.errors import NotApplicable, UserError
from catebench.types import Array, Draw, Sample, make_read_only


def split_contrast(draw: Draw, arm: int, split: Split | RctSplit, seed: int, n: int | None = None) -> Trial:
    """Build the cross-validated trial of ``arm`` against the control. ``n`` subsamples the rows of all arms."""
    remedy = "Remove it, or run each arm as a scenario of its own: list the arms without brackets."
    if draw.truth is not None or draw.predictions is not None:
        key = "effect" if draw.truth else "predictions"
        raise UserError(f"data.{key} holds the effects of one arm, so it cannot be used with a list of arms. {remedy}")
    if isinstance(split, RctSplit) or split.fold_count is None:
        key = "split=rct" if isinstance(split, RctSplit) else "a random split (split=random or split.validation)"
        raise UserError(f"A list of arms is cross-validated on shared folds, so it cannot use {key}. {remedy}")
    contrast = Contrast(draw, split_draw(draw, split, seed, n).validation, arm)
    pair = select_contrast(draw, arm)
    indices = np.searchsorted(np.flatnonzero(np.isin(draw.sample.w, (0, arm))), contrast.table.rows[contrast.own_rows])
    sample = pair.sample if len(indices) == len(pair.sample) else make_read_only(pair.sample.take(indices))
    train, validation = DataPartition(sample.take(slice(0)), None, indices[:0]), DataPartition(sample, None, indices)
    return Trial(seed, pair, train, validation, None, fold_count=split.fold_count, contrast=contrast)


def list_contrasts(draw: Draw) -> list[Draw]:
    """List the two-arm draw of each treated arm. A draw with two arms is its own only contrast."""
    arm_count = len(draw.provenance.arms)
    return [select_contrast(draw, arm) for arm in range(1, arm_count)] if arm_count > 2 else [draw]


def select_contrast(draw: Draw, arm: int) -> Draw:
    """Return the two-arm draw of ``arm`` against the control."""
    row_mask, provenance = np.isin(draw.sample.w, (0, arm)), draw.provenance
    sample = take_arms(draw.sample, row_mask, arm)
    require_plausible_propensity(sample)
    arms = list(provenance.arms.values())
    provenance = replace(
        provenance,
        arms={"control": arms[0], "treated": arms[arm]},
        row_numbers=provenance.row_numbers[row_mask],
    )
    return replace(draw, sample=sample, provenance=provenance, cost_columns={})


def take_arms(table: Sample, rows: Array, arm: int) -> Sample:
    """Return ``rows``, with ``w = 1`` in ``arm``, and cluster codes that do not depend on the other rows."""
    import pandas as pd

    sample = table.take(rows)
    return make_read_only(
        replace(
            sample,
            w=(sample.w == arm).astype(float),
            clusters=None if sample.clusters is None else pd.factorize(sample.clusters)[0],
            propensity=None if sample.propensity is None else sample.propensity[:, arm - 1].copy(),
        )
    )


def assign_shared_folds(table: Sample, fold_count: int, seed: int) -> Array:
    """Return each row's fold, stratified by arm and with clusters whole.

    Each arm is shuffled by itself, so its folds do not depend on the other arms. A cluster that spans several arms is
    shuffled with the one that is in the fewest clusters.
    """
    import pandas as pd

    units, arms = np.arange(len(table)) if table.clusters is None else pd.factorize(table.clusters)[0], table.w
    is_member = np.array([np.bincount(units, arms == arm) > 0 for arm in np.unique(arms)])
    strata = np.where(is_member, is_member.sum(axis=1, keepdims=True), np.inf).argmin(axis=0)
    fold_of_unit = np.empty(len(strata), dtype=int)
    for stratum in np.unique(strata):
        unit_mask = strata == stratum
        fold_of_unit[unit_mask] = np.random.RandomState(seed).permutation(unit_mask.sum()) % fold_count
    if (filled_count := min(len(np.unique(fold_of_unit[mask])) for mask in is_member)) < fold_count:
        raise NotApplicable(
            f"An arm has rows in only {filled_count} of {fold_count} folds. Use more rows (data.n) or clusters, or "
            "fewer folds."
        )
    return fold_of_unit[units]
