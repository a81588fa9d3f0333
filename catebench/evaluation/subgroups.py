"""Who responds: effects by quantile of the prediction and by covariate, and the profile of the extreme quantiles."""

from collections.abc import Iterator
from dataclasses import replace
from decimal import ROUND_FLOOR, Decimal
from itertools import count, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from catebench.data.covariates import clean_label
from catebench.evaluation.intervals import convert_to_student_quantile
from catebench.evaluation.policy import BOUND_LEVEL, HeldOutTable, compute_selection_critical_value
from catebench.evaluation.verdict.claims import MODIFIER_LEVEL, get_covariate_name, score_effect_modifiers
from catebench.evaluation.verdict.diagnostics import build_r_loss
from catebench.evaluation.verdict.moments import compute_adjusted_contributions
from catebench.types import Array, Nuisances, Sample

PREDICTED_EFFECT = "predicted effect"
"""The value of ``by`` for the quantiles of the selected model's prediction."""
QUANTILE_LABELS = ("lowest fifth", "second fifth", "middle fifth", "fourth fifth", "highest fifth")

_COVARIATE_BIN_COUNT = 3
_MAX_DISCRETE_VALUES = 5  # a numeric covariate with no more values has a group for each
_MAX_LEVELS = 20
_MIN_GROUP_ROWS = 10  # a smaller group could identify a row
_MIN_ARM_UNITS = 3

type _Record = dict[str, Any]


def evaluate_subgroups(table: HeldOutTable) -> dict[str, pd.DataFrame]:
    """Describe how each treated arm's effect against control varies.

    Parameters
    ----------
    table : HeldOutTable

    Returns
    -------
    dict of str to DataFrame
        Those of ``subgroups``, ``subgroup_profiles`` and ``effect_modifiers`` that have rows, without the column
        ``data``.
    """
    subgroups, profiles, modifiers = [], [], []
    for arm, label in enumerate(table.arms[1:], start=1):
        quantiles = assign_quantiles(table.scored, arm, table.selected[arm - 1])
        quantile_effects = _estimate_quantile_effects(table.scored, arm, quantiles)
        if len(quantile_effects) > 1:
            subgroups += [{"arm": label, **record} for record in quantile_effects]
            bottom, top = (quantiles[QUANTILE_LABELS.index(quantile_effects[index]["group"])] for index in (0, -1))
            profiles += [{"arm": label, **record} for record in _profile_groups(table.scored, bottom, top)]
        ranking = _rank_modifiers(table, arm)
        modifiers += [{"arm": label, **record} for record in ranking.values()]
        columns = [column for column, record in ranking.items() if record["significant"]]
        subgroups += [{"arm": label, **record} for record in _iter_covariate_effects(table, arm, columns)]
    records = {"subgroups": subgroups, "subgroup_profiles": profiles, "effect_modifiers": modifiers}
    return {name: pd.DataFrame(rows) for name, rows in records.items() if rows}


def _assign_bins(values: Array, weights: Array, bin_count: int) -> Array:
    """Cut ``values`` by weighted midrank into an odd number of bins. Ties stay together, and negation mirrors them."""
    codes = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(codes, weights)
    centered_ranks = (totals.cumsum() - totals / 2) / totals.sum() - 0.5
    offsets = np.round(np.round(centered_ranks * bin_count, 9))  # rounds half to even, which is symmetric about 0
    return (offsets + bin_count // 2).clip(0, bin_count - 1).astype(int)[codes]


def assign_quantiles(table: HeldOutTable, arm: int, candidate: int) -> Array:
    """Compute the fraction of its splits in which a row is in each quantile of its fold, of shape (quantiles, rows)."""
    counts = np.zeros((len(QUANTILE_LABELS), len(table.sample)))
    scale = table.sample.y.std() or 1.0
    for split in table.splits:
        for positions in split.fold_positions:
            rows = split.rows[positions]
            effects = np.round(split.effects[arm - 1][candidate, positions] / scale, 9)  # rounding error is no ranking
            counts[_assign_bins(effects, table.weights[rows], len(counts)), rows] += 1
    return counts / table.split_counts


def _is_estimable(table: HeldOutTable, arm: int, membership: Array) -> bool:
    return membership.sum() >= _MIN_GROUP_ROWS and table.count_units((0, arm), membership > 0) >= _MIN_ARM_UNITS


def _compute_group_mean(table: HeldOutTable, arm: int, membership: Array) -> tuple[float, Array]:
    """Return a group's mean DR score, and each unit's contribution to its error."""
    scores, weights = table.scores[arm] - table.scores[0], membership * table.weights
    mean = weights @ scores / weights.sum()
    return mean, compute_adjusted_contributions(membership * (scores - mean) / weights.sum(), table.sample)


def _estimate_group_effect(
    table: HeldOutTable, arm: int, membership: Array, critical_value: float, variance_factor: float = 1.0
) -> _Record:
    effect, contributions = _compute_group_mean(table, arm, membership)
    pseudo_variance = table.pseudo_variances[arm - 1] / (membership @ table.weights) ** 2
    error = np.sqrt(variance_factor * contributions @ contributions + pseudo_variance)
    half_width = error * convert_to_student_quantile(critical_value, table.count_units((0, arm), membership > 0) - 1)
    return {
        "row_count": round(membership.sum()),
        "effect": effect,
        "effect_low": effect - half_width,
        "effect_high": effect + half_width,
    }


def _estimate_quantile_effects(table: HeldOutTable, arm: int, quantiles: Array) -> list[_Record]:
    """Estimate each quantile's effect, with an interval that holds for all candidates at once."""
    contributions = []
    for candidate in np.flatnonzero(table.valid_masks[arm - 1]):
        if (top := assign_quantiles(table, arm, int(candidate))[-1]).any():
            contributions.append(_compute_group_mean(table, arm, top)[1])
    critical_value = compute_selection_critical_value(np.array(contributions, ndmin=2))
    return [
        {"by": PREDICTED_EFFECT, "group": label}
        | _estimate_group_effect(table, arm, membership, critical_value, table.variance_factor)
        for label, membership in zip(QUANTILE_LABELS, quantiles, strict=True)
        if _is_estimable(table, arm, membership)
    ]


def _rank_modifiers(table: HeldOutTable, arm: int) -> dict[int, _Record]:
    """Test every covariate on the rows of ``arm`` and the control. Return records by column, strongest first."""
    row_mask = np.isin(table.sample.w, (0, arm))
    rows = slice(None) if row_mask.all() else row_mask
    sample = replace(table.sample, w=(table.sample.w == arm).astype(float)).take(rows)
    (mu0, mu1), (e0, e1) = (values[[0, arm]][:, rows] for values in (table.outcomes, table.propensities))
    p_values = score_effect_modifiers(sample, build_r_loss(sample, Nuisances(mu0=mu0, mu1=mu1, e=e1 / (e0 + e1))))
    return {
        column: {
            "covariate": get_covariate_name(sample, column),
            "rank": rank,
            "p_value": (adjusted := min(p_value * len(table.selected), 1.0)),
            "significant": adjusted < MODIFIER_LEVEL,
        }
        for rank, (column, p_value) in enumerate(p_values.items(), start=1)
    }


def _iter_covariate_effects(table: HeldOutTable, arm: int, columns: list[int]) -> Iterator[_Record]:
    """Yield the groups of ``columns``, with intervals that hold for all groups of all covariates and arms at once."""
    if not columns:
        return
    group_count = sum(len(group_rows(table, column)[0]) for column in range(table.sample.X.shape[1]))
    critical_value = -ndtri((1 - BOUND_LEVEL) / (max(group_count, 1) * len(table.selected)))
    for column in columns:
        labels, codes = group_rows(table, column)
        for code, label in labels.items():
            if _is_estimable(table, arm, membership := (codes == code).astype(float)):
                estimate = _estimate_group_effect(table, arm, membership, critical_value)
                yield {"by": get_covariate_name(table.sample, column), "group": label} | estimate


def _get_level_names(sample: Sample, column: int) -> dict[float, Any]:
    if not sample.schema:
        return {}
    schema = sample.schema[column]
    return dict(schema.levels) or ({0.0: "False", 1.0: "True"} if pd.api.types.is_bool_dtype(schema.dtype) else {})


def group_rows(table: HeldOutTable, column: int) -> tuple[dict[int, str], Array]:
    """Return the labels of a covariate's groups of at least `_MIN_GROUP_ROWS` rows by code, and each row's code."""
    values, names = table.sample.X[:, column], _get_level_names(table.sample, column)
    observed_mask = ~np.isnan(values)
    levels, level_codes, counts = np.unique(values[observed_mask], return_inverse=True, return_counts=True)
    if column in table.sample.categorical or len(levels) <= _MAX_DISCRETE_VALUES:
        min_count = max(_MIN_GROUP_ROWS, np.sort(counts)[-_MAX_LEVELS - 1] + 1 if len(counts) > _MAX_LEVELS else 0)
        indices = np.flatnonzero(counts >= min_count)
        labels = {
            int(index): clean_label(names[levels[index]]) if levels[index] in names else f"{levels[index]:.15g}"
            for index in indices
        }
        if column in table.sample.categorical:
            labels = dict(sorted(labels.items(), key=lambda item: (-counts[item[0]], item[1])))
        labels[len(levels)] = "(other)"
        level_codes = np.where(counts >= min_count, np.arange(len(levels)), len(levels))[level_codes]
    else:
        bins = _assign_bins(values[observed_mask], table.weights[observed_mask], _COVARIATE_BIN_COUNT)
        level_codes = np.unique(bins, return_inverse=True)[1]
        labels = dict(enumerate(_label_ranges(values[observed_mask], level_codes)))
    codes = np.full(len(values), -1)
    codes[observed_mask], labels[-1] = level_codes, "(missing)"
    return {code: label for code, label in labels.items() if (codes == code).sum() >= _MIN_GROUP_ROWS}, codes


def _label_ranges(values: Array, codes: Array) -> Iterator[str]:
    """Label consecutive ranges by the thresholds between them, so that no label is a row's extreme value."""
    ranges = [(values[codes == code].min(), values[codes == code].max()) for code in range(codes.max() + 1)]
    thresholds = [_format_threshold(below[1], above[0]) for below, above in pairwise(ranges)]
    for (low, high), start, end in zip(ranges, ["", *thresholds], [*thresholds, ""], strict=True):
        if low == high:
            yield f"{low:.15g}"
        elif start and end:
            yield f"{start} to under {end}"
        else:
            yield f"{start} or more" if start else f"under {end}" if end else "(not missing)"


def _format_threshold(below: float, above: float) -> str:
    """Format the number with the fewest digits that is greater than ``below`` and at most ``above``."""
    low, high = Decimal(str(below)), Decimal(str(above))
    exponents = count(max(abs(low), abs(high)).adjusted() + 1, -1)
    thresholds = (high.quantize(Decimal(1).scaleb(exponent), ROUND_FLOOR) for exponent in exponents)
    return f"{float(next(threshold for threshold in thresholds if threshold > low)) + 0.0:.15g}"


def _profile_groups(table: HeldOutTable, bottom: Array, top: Array) -> list[_Record]:
    """Compare covariate means in two groups, in descending order of the standardized difference."""
    records = []
    for column, level, values in _iter_profile_features(table):
        mask = ~np.isnan(values)
        if min(bottom[mask].sum(), top[mask].sum()) < _MIN_GROUP_ROWS or not np.ptp(values := values[mask]):
            continue
        weights = table.weights[mask]
        bottom_mean, top_mean = (np.average(values, weights=weights * group[mask]) for group in (bottom, top))
        deviation = np.sqrt(np.cov(values, aweights=weights, ddof=0))
        records.append(
            {
                "covariate": get_covariate_name(table.sample, column),
                "level": level,
                "bottom_mean": bottom_mean,
                "top_mean": top_mean,
                "standardized_difference": (top_mean - bottom_mean) / deviation,
            }
        )
    # Of a binary covariate's two levels, the one that is frequent in the top group comes first.
    return sorted(records, key=lambda row: (-round(abs(value := row["standardized_difference"]), 9), -value))


def _iter_profile_features(table: HeldOutTable) -> Iterator[tuple[int, str, Array]]:
    """Yield a column, a level and its indicator, or for a numeric column an empty level and its values."""
    sample = table.sample
    for column, values in enumerate(sample.X.T):
        if column in sample.categorical or _get_level_names(sample, column):
            labels, codes = group_rows(table, column)
            yield from ((column, label, (codes == code).astype(float)) for code, label in labels.items())
        else:
            yield column, "", values
            if (missing_mask := np.isnan(values)).sum() >= _MIN_GROUP_ROWS:
                yield column, "(missing)", missing_mask.astype(float)
