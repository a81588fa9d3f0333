"""Compare selectors with a baseline that was chosen in advance: paired tests, win rates and sample sizes.

A difference has up to three independent errors: between seeds, of one extreme seed that was not drawn, and under
``split=rct`` between test rows. The second keeps the test's level where a selector is rarely but greatly wrong.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from catebench.evaluation import intervals
from catebench.evaluation.leaderboard import TRIAL
from catebench.evaluation.rct.collector import BASELINE_SELECTOR
from catebench.evaluation.summary import (
    OVERALL,
    SELECTOR,
    compute_unit_means,
    estimate_paired_difference,
    find_seed_blocks,
    label_units,
)

type SelectorLabels = tuple[str, str, str]

DEFAULT_DIFFERENCE = 0.1
_ALPHA, _POWER, _MAX_REPLICATES = 0.05, 0.8, 1_000_000
_FAMILY = ["objective", "oracle", "scope", "statistic"]
_COLUMNS = [
    *("objective", "oracle", "scope", "data", *SELECTOR, "statistic", "trials", "independent_seeds"),
    *("difference", "difference_low", "difference_high", "p_value", "uncorrected_p_value", "told_apart"),
    *("win_rate", "tie_rate", "loss_rate", "replicates_needed"),
]


def compare_with_baseline(
    tables: Mapping[str, pd.DataFrame],
    baseline: SelectorLabels,
    selectors: Sequence[SelectorLabels],
    difference: float = DEFAULT_DIFFERENCE,
) -> pd.DataFrame:
    """Test each of ``selectors`` against ``baseline``, on the trials that both scored.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        A study's stored tables.
    baseline, selectors
        Labels of the metric, nuisance and rule.
    difference : float
        The true difference, in scaled regret or Kendall's tau, that ``replicates_needed`` refers to.

    Returns
    -------
    DataFrame
        One row for each objective, scenario or overall, selector and statistic.
    """
    records = [*_iter_oracle_rows(tables, baseline, selectors), *_iter_rct_rows(tables, baseline, selectors)]
    if not records:
        return pd.DataFrame(columns=_COLUMNS)
    return add_test_results(pd.DataFrame(records), difference)[_COLUMNS]


def add_test_results(rows: pd.DataFrame, difference: float) -> pd.DataFrame:
    """Add intervals, p-values and the replicates that ``difference`` needs to ``rows`` of differences and errors."""
    rows = rows.copy()
    errors = np.sqrt(rows["row_error"] ** 2 + rows["seed_error"] ** 2 + rows["unseen_error"] ** 2)
    errors = errors.where((errors > 0) & (rows["independent_seeds"] > 1))
    degrees_of_freedom = intervals.compute_satterthwaite_degrees(
        (rows["row_error"] / errors) ** 2, rows["groups"], rows["independent_seeds"]
    )
    half_widths = stdtrit(degrees_of_freedom, 1 - _ALPHA / 2) * errors
    rows["difference_low"], rows["difference_high"] = rows["difference"] - half_widths, rows["difference"] + half_widths
    rows["uncorrected_p_value"] = 2 * stdtr(degrees_of_freedom, -rows["difference"].abs() / errors)
    families = rows.groupby(_FAMILY)["uncorrected_p_value"]
    rows["p_value"], rows["alpha"] = families.transform(adjust_p_values), _ALPHA / families.transform("count")
    rows["told_apart"] = rows["p_value"] < _ALPHA
    rows["replicates_needed"] = [_count_required_replicates(row, difference) for row in rows.itertuples()]
    return rows


def adjust_p_values(p_values: pd.Series) -> pd.Series:
    """Apply Holm's step-down correction to the ``p_values`` that are not missing."""
    ordered = p_values.dropna().sort_values()
    return (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1).reindex(p_values.index)


def _count_required_replicates(row: Any, difference: float) -> float:
    """Return the fewest independent seeds whose Bonferroni test detects ``difference``, or infinity if none do."""
    # Selectors that always tied say nothing about the variance of a difference.
    if np.isnan(row.p_value) or not row.scale > 0 or row.tie_rate == 1:
        return np.nan

    def has_power(seed_count: int) -> bool:
        ratio = row.independent_seeds / seed_count
        sampling_variance = row.row_error**2 + row.seed_error**2 * ratio
        variance = sampling_variance + (row.unseen_error * ratio) ** 2
        degrees = intervals.compute_satterthwaite_degrees(row.row_error**2 / variance, row.groups, seed_count)
        critical_difference = stdtrit(degrees, 1 - row.alpha / 2) * np.sqrt(variance)
        return difference * row.scale >= critical_difference + stdtrit(degrees, _POWER) * np.sqrt(sampling_variance)

    seed_count = bisect_left(range(_MAX_REPLICATES), True, lo=2, key=has_power)
    return float(seed_count) if seed_count < _MAX_REPLICATES else np.inf


def _iter_oracle_rows(
    tables: Mapping[str, pd.DataFrame], baseline: SelectorLabels, selectors: Sequence[SelectorLabels]
) -> Iterator[dict[str, Any]]:
    """Yield the differences and their errors in the scenarios that have a true effect."""
    validity = tables["validity"].dropna(subset="regret")
    for objective, trials in validity.groupby("objective", sort=False):
        has_scale = (trials["outcome_sd"] > 0) & (trials.groupby("data")["median_gap"].transform("max") > 0)
        trials = trials.assign(unit=label_units(trials), has_scale=has_scale)
        scopes = [(OVERALL, np.nan, trials), *(("scenario", *item) for item in trials.groupby("data", sort=False))]
        for scope, data, rows in scopes:
            seed_blocks = find_seed_blocks(rows)
            keys = {"objective": objective, "oracle": "truth", "scope": scope, "data": data}
            for labels, first, second in _iter_paired_trials(rows, baseline, selectors):
                # Scenarios differ in units, so regret has no overall row.
                for statistic in ("scaled_regret", "kendall", *["regret"] * (scope != OVERALL)):
                    if estimate := _estimate_difference(statistic, first, second, seed_blocks):
                        yield keys | dict(zip(SELECTOR, labels, strict=True)) | estimate


def _iter_paired_trials(
    rows: pd.DataFrame, baseline: SelectorLabels, selectors: Sequence[SelectorLabels]
) -> Iterator[tuple[SelectorLabels, pd.DataFrame, pd.DataFrame]]:
    """Yield each selector's labels, its ``rows`` and the baseline's, aligned on the trials that both have."""
    frames = {labels: frame.set_index(TRIAL) for labels, frame in rows.groupby(SELECTOR)}
    for labels in filter(frames.__contains__, selectors if baseline in frames else ()):
        first, second = frames[labels].align(frames[baseline], join="inner", axis=0)
        yield labels, first.reset_index(), second.reset_index()


def _estimate_difference(
    statistic: str, first: pd.DataFrame, second: pd.DataFrame, seed_blocks: pd.Series
) -> dict[str, Any] | None:
    column, sign = ("kendall", -1) if statistic == "kendall" else ("regret", 1)
    row_mask = ~np.isnan(first[column].to_numpy() + second[column].to_numpy())
    if statistic == "scaled_regret":
        row_mask &= first["has_scale"].to_numpy()
    if not row_mask.any():
        return None
    if not row_mask.all():
        first, second = first[row_mask], second[row_mask]
    unit_means = (compute_unit_means(frame, seed_blocks, [statistic])[statistic] for frame in (first, second))
    if (estimate := estimate_paired_difference(statistic, *unit_means)) is None:
        return None
    scale = first["median_gap"].mean() if statistic == "regret" else 1.0
    row = {"statistic": statistic, "trials": len(first), "row_error": 0.0, "groups": np.inf, "scale": scale}
    return row | estimate | _compute_win_rates(sign * first[column], sign * second[column], first["data"])


def _compute_win_rates(losses: pd.Series, baseline_losses: pd.Series, scenarios: pd.Series) -> dict[str, float]:
    """Return the fractions of trials with a lower, equal and higher loss, with ``scenarios`` weighted equally."""
    first, second, indices = losses.to_numpy(), baseline_losses.to_numpy(), pd.factorize(scenarios)[0]
    signs = np.where(np.isclose(first, second, rtol=1e-12, atol=0), 0, np.sign(first - second))
    return {
        name: np.mean(np.bincount(indices, signs == sign) / np.bincount(indices))
        for name, sign in {"win_rate": -1, "tie_rate": 0, "loss_rate": 1}.items()
    }


def _iter_rct_rows(
    tables: Mapping[str, pd.DataFrame], baseline: SelectorLabels, selectors: Sequence[SelectorLabels]
) -> Iterator[dict[str, Any]]:
    """Yield the stored differences of ``split=rct``, with their errors over test rows and seeds."""
    if (pairs := tables.get("rct_comparisons")) is None:
        return
    pairs = pairs[(pairs[BASELINE_SELECTOR] == list(baseline)).all(axis=1)]
    design = tables["rct_design"].set_index(["objective", "data"])
    regrets = tables["rct_regrets"].join(design["can_rank"], on=["objective", "data"])
    pairs = pairs.sort_values("scope", kind="stable")
    for (objective, scope, data), rows in pairs.groupby(["objective", "scope", "data"], sort=False, dropna=False):
        is_in_scope = regrets["can_rank"] if scope == OVERALL else regrets["data"] == data
        trials = regrets[is_in_scope & (regrets["objective"] == objective)]
        # A trial that any contender lacks is not in the stored differences.
        trials = trials.merge(rows[SELECTOR])
        trials = trials[trials.groupby(TRIAL)["seed"].transform("size") == len(rows)]
        keys = {"oracle": "rct", "statistic": "scaled_regret", "scale": 1.0}
        if scope != OVERALL:
            can_rank, median_gap = design.loc[(objective, data), ["can_rank", "median_gap"]]
            keys |= {"statistic": "regret", "scale": median_gap if can_rank else np.nan}
        stored = rows.set_index(SELECTOR, drop=False)
        for labels, first, second in _iter_paired_trials(trials, baseline, selectors):
            win_rates = _compute_win_rates(first["regret"], second["regret"], first["data"])
            yield stored.loc[labels].to_dict() | keys | win_rates
