"""Summarize the validity table over trials, and compare selectors in pairs.

The independent unit is a draw of outcomes: a seed for a simulator, and a file where outcomes are stored. Trials are
averaged within a unit. Scenarios share random streams, so seeds are grouped into mutually independent blocks. Each
statistic is reduced to one value per block, whose mean is the estimate, and the interval is that of a mean. Scaled
regret is a ratio, so its values come from the delta method, which includes the variance of the denominator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from catebench.evaluation import intervals
from catebench.evaluation.oracle import Objective, concatenate_objectives
from catebench.study import is_swept_column
from catebench.types import Array

SELECTOR = ["metric", "nuisance", "rule"]
OVERALL = "overall"
"""The ``scope`` of a comparison across all scenarios."""
STATISTICS = ["kendall", "spearman", "top1", "regret", "relative_regret", "scaled_regret"]
_STUDY_WIDE_PREFIXES = tuple(f"{group}." for group in (*SELECTOR, "objective"))
_CORRELATIONS = ("kendall", "spearman")


@dataclass(frozen=True, eq=False)
class UnitMeans:
    """One statistic of one selector in one scenario. Arrays have one entry per unit where it is defined.

    Attributes
    ----------
    values : Array
        The statistic, or the numerator of scaled regret.
    median_regrets : Array
        The same statistic for the pool's median candidate: the denominator of scaled regret. Only regrets use it.
    blocks : Array
        The index of the unit's block.
    """

    values: Array
    median_regrets: Array
    blocks: Array


def estimate_statistic(statistic: str, scenarios: Sequence[UnitMeans], is_blend: bool) -> tuple[float, float, float]:
    """Return the mean of ``statistic`` over ``scenarios``, and the lower and upper bounds of its 95% interval."""
    samples = _linearize_scenarios(statistic, scenarios)
    if not samples:
        return np.nan, np.nan, np.nan
    estimate, values = _combine_scenarios(samples)
    if len(values) < 2:
        return estimate, np.nan, np.nan
    if statistic == "top1":
        # The limits of a rate do not depend on the data, so one more hit never lowers a bound.
        low, high = intervals.compute_mean_interval(values, 0, 1)
        return estimate, max(low, 0), min(high, 1)

    lowest, highest = _combine_unseen_extremes(statistic, samples)
    minimum, maximum = (-1, 1) if statistic in _CORRELATIONS else (-np.inf if is_blend else 0, np.inf)
    predicted_low, predicted_high = np.clip(intervals.compute_prediction_interval(values), minimum, maximum)
    low, high = intervals.compute_mean_interval(values, min(lowest, predicted_low), max(highest, predicted_high))
    return estimate, max(low, minimum), min(high, maximum)


def estimate_paired_difference(
    statistic: str, first: Sequence[UnitMeans], second: Sequence[UnitMeans]
) -> dict[str, float] | None:
    """Estimate ``statistic`` of ``first`` minus that of ``second``, which must have the same units.

    ``seed_error`` is the standard error over blocks, and ``unseen_error`` is how far one more block at either
    selector's pseudo-observation would move the mean. The result is None if the statistic is undefined.
    """
    samples = [_linearize_scenarios(statistic, scenarios) for scenarios in (first, second)]
    if not all(samples):
        return None
    estimates, values = map(np.array, zip(*map(_combine_scenarios, samples), strict=True))
    extremes = np.array([_combine_unseen_extremes(statistic, selector) for selector in samples])
    block_count = values.shape[1]
    return {
        "difference": estimates[0] - estimates[1],
        "independent_seeds": block_count,
        "seed_error": pd.Series(values[0] - values[1]).sem(),
        "unseen_error": np.abs(extremes - estimates[:, None]).max() / block_count,
    }


def compare_scaled_regrets(selectors: Sequence[Sequence[UnitMeans]]) -> tuple[Array, Array] | None:
    """Return each selector's scaled regret minus the lowest, and the half-width of its simultaneous 95% interval.

    All ``selectors`` must have the same units. The result is None if scaled regret is undefined, and a half-width is
    NaN if there is one block or the difference does not vary.
    """
    samples = [_linearize_scenarios("scaled_regret", scenarios) for scenarios in selectors]
    if not samples or not all(samples):
        return None
    estimates, values = map(np.array, zip(*map(_combine_scenarios, samples), strict=True))
    leader, block_count = estimates.argmin(), values.shape[1]
    half_widths = np.full(len(estimates), np.nan)
    if block_count > 1:
        differences = values - values[leader]
        differences[differences.std(axis=1) <= 1e-12] = 0  # rounding error would count as a distinct selector
        covariance = np.atleast_2d(np.cov(differences)) / block_count
        errors = intervals.compute_difference_errors(covariance)[leader]
        critical_value = intervals.compute_pairwise_critical_value(covariance, block_count - 1)
        half_widths = np.where(errors > 1e-12, errors * critical_value, np.nan)
    return estimates - estimates[leader], half_widths


@dataclass(frozen=True, eq=False)
class _LinearSample:
    """One scenario's unit values, whose mean is ``estimate``, and the median candidate's regret on their scale."""

    estimate: float
    values: Array
    median_regret: float
    blocks: Array


def _linearize_scenarios(statistic: str, scenarios: Sequence[UnitMeans]) -> list[_LinearSample]:
    """Express ``statistic`` as a plain mean in each scenario that defines it."""
    samples = []
    for units in scenarios:
        if not len(units.values):
            continue
        mean, median_regret = units.values.mean(), units.median_regrets.mean()
        if statistic != "scaled_regret":
            samples.append(_LinearSample(mean, units.values, median_regret, units.blocks))
        elif median_regret > 0:
            ratio = mean / median_regret
            values = ratio + (units.values - ratio * units.median_regrets) / median_regret
            samples.append(_LinearSample(ratio, values, 1.0, units.blocks))
    return samples


def _combine_scenarios(samples: Sequence[_LinearSample]) -> tuple[float, Array]:
    """Return the mean over scenarios, and one value per block. In a balanced study that is the block's own mean."""
    estimate = float(np.mean([sample.estimate for sample in samples]))
    blocks = np.concatenate([sample.blocks for sample in samples])
    deviations = np.concatenate([(sample.values - sample.estimate) / len(sample.values) for sample in samples])
    totals = np.bincount(blocks, deviations)[np.bincount(blocks) > 0]
    return estimate, estimate + totals * len(totals) / len(samples)


def _combine_unseen_extremes(statistic: str, samples: Sequence[_LinearSample]) -> Array:
    """Return the low and the high pseudo-observation of the mean over ``samples``."""
    estimate, values = _combine_scenarios(samples)
    # A bad trial in one scenario is a bad trial in the others only as far as the scenarios are correlated.
    mean_sd = np.mean([sample.values.std() for sample in samples])
    sd_ratio = np.clip(values.std() / mean_sd, len(samples) ** -0.5, 1) if mean_sd > 1e-12 * abs(estimate) else 1
    extremes = np.mean([_get_unseen_extremes(statistic, sample) for sample in samples], axis=0)
    return estimate + sd_ratio * (extremes - estimate)


def _get_unseen_extremes(statistic: str, sample: _LinearSample) -> tuple[float, float]:
    """Return the lowest and highest plausible values of a correlation or a regret in a unit that was not drawn."""
    lowest = min(sample.values.min(), 0)
    if statistic not in _CORRELATIONS:
        return lowest, max(sample.values.max(), sample.median_regret) + sample.median_regret
    # With two candidates a correlation is 1 or -1, so the only wrong ranking is the reversed one.
    return -1 if (np.abs(sample.values) == 1).all() else lowest, 1


def summarize_validity(validity: pd.DataFrame, objectives: Sequence[Objective]) -> dict[str, pd.DataFrame]:
    """Aggregate the validity table over trials, separately for each objective.

    Parameters
    ----------
    validity : DataFrame
        One row per trial, selector and objective.
    objectives : sequence of Objective

    Returns
    -------
    dict of str to DataFrame
        ``summary``, ``overall`` and ``comparisons``, as from `summarize_selectors` with the column ``objective``.
        They omit the scenarios that have no regret, and the dict is empty if none has.
    """
    tables: dict[str, dict[Objective, pd.DataFrame]] = {}
    for objective in objectives:
        rows = validity[validity["objective"] == objective.label]
        rows = rows[rows.groupby("data")["regret"].transform("count") > 0]
        if len(rows):
            rows = rows.assign(best_value=rows[objective.column] - objective.sign * rows["regret"])
            for name, table in zip(("summary", "overall", "comparisons"), summarize_selectors(rows), strict=True):
                tables.setdefault(name, {})[objective] = table
    return {name: concatenate_objectives(parts) for name, parts in tables.items()}


def summarize_selectors(validity: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Aggregate one objective's rows of the validity table over trials.

    Parameters
    ----------
    validity : DataFrame
        One row per trial and selector. The optional column ``best_value`` is the denominator of relative regret.

    Returns
    -------
    summary : DataFrame
        One row per scenario and selector.
    overall : DataFrame
        One row per selector, with scenarios weighted equally.
    comparisons : DataFrame
        Paired differences from the leader, per scenario and overall.
    """
    trials = validity.assign(unit=label_units(validity))
    summary, comparisons = [], []
    for data, scenario in trials.groupby("data", sort=False):
        selectors, differences = _summarize_trials(scenario)
        for frame, row in selectors.values():
            swept_parameters = {key: frame[key].iloc[0] for key in frame.columns if is_swept_column(key)}
            summary.append({"data": data, **row, **swept_parameters})
        comparisons += [{"scope": "scenario", "data": data, **row} for row in differences]
    if trials["data"].nunique() > 1:  # otherwise the only scenario's results are the overall ones
        selectors, differences = _summarize_trials(trials)
    worst_regrets = pd.DataFrame(summary).groupby(SELECTOR)["scaled_regret"].max()
    scenario_count = trials.loc[trials["status"] == "ok", "data"].nunique()
    overall = []
    for labels, (frame, statistics) in selectors.items():
        swept_parameters = {key: frame[key].iloc[0] for key in frame.columns if key.startswith(_STUDY_WIDE_PREFIXES)}
        row = statistics | {"worst_scaled_regret": worst_regrets[labels], **swept_parameters}
        row["scenarios"] = frame.loc[frame["status"] == "ok", "data"].nunique()
        if row["trials"] and row["scenarios"] < scenario_count:
            row["aside"] = row["aside"] or "some scenarios only"
        overall.append(row)
    comparisons += [{"scope": OVERALL, "data": "", **row} for row in differences]
    columns = ["scope", "data", *SELECTOR, "leads", "trials", "independent_seeds"]
    columns += ["difference", "difference_low", "difference_high", "told_apart"]
    by_scenario = pd.DataFrame(summary)
    return by_scenario, add_mean_ranks(pd.DataFrame(overall), by_scenario), pd.DataFrame(comparisons, columns=columns)


def _summarize_trials(
    trials: pd.DataFrame,
) -> tuple[dict[Any, tuple[pd.DataFrame, dict[str, Any]]], list[dict[str, Any]]]:
    """Return each selector's rows of ``trials`` with their summary row, and the selectors' paired differences."""
    seed_blocks = find_seed_blocks(trials)
    selectors = {
        labels: (frame, _summarize_selector(labels, frame, seed_blocks))
        for labels, frame in trials.groupby(SELECTOR, sort=False)
    }
    return selectors, _compare_selectors(trials, seed_blocks)


def add_mean_ranks(overall: pd.DataFrame, summary: pd.DataFrame) -> pd.DataFrame:
    """Add each eligible selector's rank by scaled regret, averaged over the scenarios of one objective."""
    rows = summary.merge(overall.loc[overall["aside"].fillna("") == "", SELECTOR])
    # Rounded, so that equal selections tie whatever the order of summation.
    ranks = rows["scaled_regret"].round(12).groupby(rows["data"]).rank()
    mean_ranks = ranks.groupby([rows[key] for key in SELECTOR]).mean()
    return overall.assign(mean_rank=mean_ranks.reindex(pd.MultiIndex.from_frame(overall[SELECTOR])).to_numpy())


def label_units(validity: pd.DataFrame) -> pd.Series:
    """Label each trial's unit: its outcome file if the scenario has several, otherwise its seed."""
    file_ids = validity["unit"].fillna("")
    has_multiple_files = file_ids.groupby(validity["data"]).transform("nunique") > 1
    seed_labels = np.where(file_ids == "", "draw ", "split ") + validity["seed"].astype(str)
    return ("table " + file_ids).where(has_multiple_files, seed_labels)


def find_seed_blocks(trials: pd.DataFrame) -> pd.Series:
    """Return each seed's block index. Seeds that share a unit in any scenario are one block."""
    seed, seeds = pd.factorize(trials["seed"], sort=True)
    unit = trials.groupby(["data", "unit"]).ngroup().to_numpy()
    membership = coo_array((np.ones(len(seed)), (seed, unit))).tocsr()
    return pd.Series(connected_components(membership @ membership.T, directed=False)[1], index=seeds)


def compute_unit_means(
    frame: pd.DataFrame, seed_blocks: pd.Series, statistics: Sequence[str] = STATISTICS
) -> dict[str, list[UnitMeans]]:
    """Average one selector's validity rows within units, and return one entry per statistic and scenario."""
    regret, median_gap = frame["regret"].to_numpy(float), frame["median_gap"].to_numpy(float)
    scale = np.where(frame["outcome_sd"] > 0, frame["outcome_sd"], np.nan)
    best = frame["best_value"].to_numpy(float) if "best_value" in frame else np.zeros(len(frame))
    values = {statistic: frame[statistic].to_numpy(float) for statistic in STATISTICS[:-1]} | {
        "scaled_regret": regret / scale
    }
    median_regrets = {
        "regret": median_gap,
        "relative_regret": np.divide(median_gap, best, out=np.zeros(len(frame)), where=best > 0),
        "scaled_regret": median_gap / scale,
    }
    blocks = seed_blocks.loc[frame["seed"]].to_numpy()
    scenario, unit = pd.factorize(frame["data"], sort=True)[0], pd.factorize(frame["unit"], sort=True)[0]
    unit_means: dict[str, list[UnitMeans]] = {statistic: [] for statistic in statistics}
    for statistic in statistics:
        columns = values[statistic], median_regrets.get(statistic, np.zeros(len(frame)))
        for index in range(scenario.max() + 1):
            row_mask = (scenario == index) & ~np.isnan(values[statistic])
            _, first_indices, unit_indices = np.unique(unit[row_mask], return_index=True, return_inverse=True)
            means, medians = (
                np.bincount(unit_indices, column[row_mask]) / np.bincount(unit_indices) for column in columns
            )
            unit_means[statistic].append(UnitMeans(means, medians, blocks[row_mask][first_indices]))
    return unit_means


def _summarize_selector(labels: Any, frame: pd.DataFrame, seed_blocks: pd.Series) -> dict[str, Any]:
    """Build one selector's summary row from its rows of the validity table."""
    scored = frame[frame["status"] == "ok"]
    row = {**dict(zip(SELECTOR, labels, strict=True)), "trials": len(scored)}
    row["independent_seeds"] = seed_blocks.loc[scored["seed"]].nunique()
    is_blend = bool(scored["top1"].isna().any())
    for statistic, scenarios in compute_unit_means(frame, seed_blocks).items():
        row[statistic], row[f"{statistic}_low"], row[f"{statistic}_high"] = estimate_statistic(
            statistic, scenarios, is_blend
        )
    unit_kinds = sorted(set(frame["unit"].str.split(" ").str[0]))
    return row | {
        "undefined_correlations": int(scored["kendall"].isna().sum()),
        "interval_over": " and ".join(f"{kind}s" for kind in unit_kinds),
        "aside": _get_exclusion_reason(scored) if len(scored) else frame["status"].iloc[0],
    }


def _get_exclusion_reason(scored: pd.DataFrame) -> str:
    """Return why the selector cannot be the leader, or an empty string if it can."""
    return max(scored["aside"].fillna(""))


def _compare_selectors(trials: pd.DataFrame, seed_blocks: pd.Series) -> list[dict[str, Any]]:
    """Compute each eligible selector's scaled regret minus the leader's, on the trials that all of them scored."""
    scored = trials[trials["status"] == "ok"]
    eligible = {
        labels: frame
        for labels, frame in scored.groupby(SELECTOR, sort=False)
        if not _get_exclusion_reason(frame) and frame["data"].nunique() == scored["data"].nunique()
    }
    if not eligible:
        return []
    paired = pd.concat(eligible.values())
    paired = paired[paired.groupby(["data", "seed"])["seed"].transform("size") == len(eligible)]
    unit_means = {
        labels: compute_unit_means(frame, seed_blocks, ["scaled_regret"])["scaled_regret"]
        for labels, frame in paired.groupby(SELECTOR, sort=False)
    }
    if (comparison := compare_scaled_regrets(list(unit_means.values()))) is None:
        return []
    differences, half_widths = comparison
    seed_count = seed_blocks.loc[paired["seed"]].nunique()
    return [
        {
            **dict(zip(SELECTOR, labels, strict=True)),
            "leads": index == int(differences.argmin()),
            "trials": len(paired) // len(eligible),
            "independent_seeds": seed_count,
            "difference": differences[index],
            "difference_low": differences[index] - half_widths[index],
            "difference_high": differences[index] + half_widths[index],
            "told_apart": bool(differences[index] > half_widths[index]),
        }
        for index, labels in enumerate(unit_means)
    ]
