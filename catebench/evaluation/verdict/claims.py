"""From the statistics of a pool to each candidate's gap to the best, and to the claims that they support."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import stdtr

from catebench.evaluation import intervals
from catebench.evaluation.oracle import rank_losses
from catebench.evaluation.verdict.moments import Moments, QuadraticLoss, compute_adjusted_contributions
from catebench.types import Array, Sample, Scores

NOT_ALWAYS_SCORED = "not scored in every split"
LOOKS_IN_SAMPLE = "may have been fitted on these rows"

# Predictions for their own training rows follow those rows' noise, which makes the slope far too steep.
_SUSPECT_SLOPE = 1.25
_SUSPECT_Z_SCORE = 2.5
_HETEROGENEITY_LEVEL = 0.975  # for each of the two tests: along the candidates, and along the covariates
MODIFIER_LEVEL = 1 - _HETEROGENEITY_LEVEL
_MIN_LEVEL_ROWS = 20


def rank_candidates(losses: Scores) -> dict[str, Any]:
    """Return the verdict's columns for a metric without valid intervals."""
    missing_mask = np.isnan(losses)
    gap = losses if missing_mask.all() else losses - np.nanmin(losses)
    note = np.where(missing_mask, NOT_ALWAYS_SCORED, "").astype(object)
    return {"gap": gap, "rank": rank_losses(losses), "note": note}


def compute_verdict(
    names: Array,
    losses: Scores,
    statistics: Mapping[str, Moments],
    degrees_of_freedom: float,
    *,
    is_external: Array | bool = False,
    recommended_losses: Scores | None = None,
    effect_modifier: str = "",
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Compute the verdict's columns for each candidate, and the claims about the pool.

    Parameters
    ----------
    names, losses : ndarray of shape (candidates,)
    statistics : mapping
        The moments of `iter_statistics`, and optionally of ``autoc`` and ``qini``.
    degrees_of_freedom : float
        One less than the effective units of the smaller arm.
    is_external : bool or ndarray of shape (candidates,)
        Whether the predictions came from outside, so that nothing ensures that they are held out.
    recommended_losses : ndarray of shape (candidates,), optional
        The losses of the metric that selects among the candidates that could be best.
    effect_modifier : str
        The result of `find_effect_modifier`.

    Returns
    -------
    columns, claims : dict
    """
    columns, gain, slope = rank_candidates(losses), statistics["gain"], statistics["slope"]
    critical_value = intervals.compute_critical_value(degrees_of_freedom)
    for name in statistics.keys() & {"slope", "autoc", "qini"}:
        mean, half_width = statistics[name].mean, critical_value * statistics[name].se
        columns |= {name: mean, f"{name}_low": mean - half_width, f"{name}_high": mean + half_width}
    suspect_mask = is_external & (slope.mean > _SUSPECT_SLOPE) & (slope.mean - 1 > _SUSPECT_Z_SCORE * slope.se)
    columns["note"][suspect_mask] = LOOKS_IN_SAMPLE
    valid_mask = ~np.isnan(losses) & ~suspect_mask
    if not valid_mask.any():
        return columns, {}

    leader = int(np.where(valid_mask, losses, np.inf).argmin())
    gap, bounds = losses - losses[leader], np.full((2, len(losses)), np.nan)
    tolerance = 1e-6 * np.nanmax(gain.se) + 1e-12 * abs(losses[leader])
    errors = intervals.compute_difference_errors(gain.covariance)[leader]
    duplicate_mask = valid_mask & (errors == 0) & (np.abs(gap) <= tolerance)
    gap[duplicate_mask] = 0
    covariance = gain.covariance[np.ix_(valid_mask, valid_mask)]
    bounds[:, valid_mask] = intervals.bound_gaps_to_best(gap[valid_mask], covariance, degrees_of_freedom)
    bounds[0, bounds[0] <= tolerance] = 0
    could_be_best = bounds[0] == 0

    def test_positive(name: str, level: float = 0.95) -> Array:
        return statistics[name].test_positive(valid_mask, degrees_of_freedom, level)

    def select_name(mask: Array, by: Array = losses) -> Any:
        return names[np.where(mask, by, np.inf).argmin()] if mask.any() else ""

    heterogeneity_by = effect_modifier or select_name(test_positive("alignment", _HETEROGENEITY_LEVEL))
    # No model can beat a constant unless the effect varies.
    beats_constant = test_positive("gain") & bool(heterogeneity_by)
    columns |= {
        "gap": gap,
        "gap_low": bounds[0],
        "gap_high": bounds[1],
        "could_be_best": np.where(valid_mask, could_be_best.astype(object), np.nan),
        "gain": gain.mean,
        "beats_constant": np.where(valid_mask, beats_constant.astype(object), np.nan),
    }
    rival_mask = valid_mask & ~duplicate_mask
    recommended = ""
    if recommended_losses is not None:
        recommended = select_name(could_be_best & ~np.isnan(recommended_losses), recommended_losses)
    return columns, {
        "recommended": recommended,
        "leader": names[leader],
        "runner_up": select_name(rival_mask),
        "told_apart": bool(rival_mask.any() and not could_be_best[names == select_name(rival_mask)].any()),
        "could_be_best": int(could_be_best.sum()),
        "score": losses[leader],
        "constant_score": losses[leader] + gain.mean[leader],
        "beats_constant": bool(beats_constant.any()),
        "beats_constant_by": select_name(beats_constant),
        "heterogeneity": bool(heterogeneity_by),
        "heterogeneity_by": heterogeneity_by,
    }


def find_effect_modifier(sample: Sample, r_loss: QuadraticLoss) -> str:
    """Return the covariate along which the effect varies most significantly, or an empty string if none does."""
    column, p_value = next(iter(score_effect_modifiers(sample, r_loss).items()), (0, 1.0))
    return get_covariate_name(sample, column) if p_value < MODIFIER_LEVEL else ""


def get_covariate_name(sample: Sample, column: int) -> str:
    """Return the name of the covariate at index ``column``."""
    return str(sample.columns[column]) if sample.columns else f"x{column + 1}"


def score_effect_modifiers(sample: Sample, r_loss: QuadraticLoss) -> dict[int, float]:
    """Return each testable column's Bonferroni-adjusted p-value for a constant effect, most significant first.

    Each score test needs no fitted model of the effect, so it pays no penalty for cross-validation.
    """
    residual, weight = r_loss.fit_constant(sample)[1], r_loss.weight
    tests = []
    for column, feature in _iter_features(sample):
        values = residual * (feature - sample.mean(weight * feature) / sample.mean(weight))
        squares = compute_adjusted_contributions(values, sample) ** 2
        if (variance := squares.sum()) > 0:
            # Satterthwaite's degrees of freedom, since a few units can hold most of a rare level's variance.
            degrees_of_freedom = 1 / np.sum((squares / variance) ** 2)
            statistic = -abs(sample.mean(values)) / np.sqrt(variance)
            tests.append((2 * stdtr(degrees_of_freedom, statistic), statistic, column))
    p_values: dict[int, float] = {}
    for p_value, _, column in sorted(tests):
        p_values.setdefault(column, min(p_value * len(tests), 1.0))
    return p_values


def _iter_features(sample: Sample) -> Iterator[tuple[int, Array]]:
    """Yield each covariate's index with its ranks, or with an indicator of each frequent level or of missing values."""
    for column, values in enumerate(sample.X.T):
        missing_mask = np.isnan(values)
        if _MIN_LEVEL_ROWS <= missing_mask.sum() <= len(values) - _MIN_LEVEL_ROWS:
            yield column, missing_mask
        levels, codes, counts = np.unique(values[~missing_mask], return_inverse=True, return_counts=True)
        if len(levels) > 2 and column in sample.categorical:
            yield from ((column, values == level) for level in levels[counts >= _MIN_LEVEL_ROWS])
        elif len(levels) > 1:
            ranks = np.full(len(values), (len(codes) + 1) / 2)
            ranks[~missing_mask] = (counts.cumsum() - (counts - 1) / 2)[codes]  # rankdata would sort again
            yield column, ranks
