"""Metrics of a candidate's ranking, treatment policy and calibration."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from catebench.metrics.losses import DR_NEEDS, compute_dr_scores, get_observed_arm_probability
from catebench.parameters import Clip, Count
from catebench.registry import metrics
from catebench.types import Array, Effects, Nuisances, RowLosses, Sample, Scores

_RELATIVE_TOLERANCE = 1e-10


def is_constant(effect: Array) -> bool:
    """Return whether predictions differ by rounding at most, as a linear S-learner's do."""
    return bool(np.ptp(effect) <= _RELATIVE_TOLERANCE * np.abs(effect).max())


class EffectRanking:
    """The distinct predictions, highest first.

    Attributes
    ----------
    of_row : ndarray of shape (rows,)
        Each row's level.
    shares : ndarray of shape (levels,)
        Each level's fraction of the sample's weight.
    depths : ndarray of shape (levels,)
        The fraction above a level plus half its own: near 0 at the top, and near 1 at the bottom.
    """

    def __init__(self, effect: Array, sample: Sample) -> None:
        self.level_indices = np.unique(np.zeros_like(effect) if is_constant(effect) else -effect, return_inverse=True)[
            1
        ]
        self._weights = 1.0 if sample.weights is None else sample.weights
        masses = np.bincount(self.level_indices, sample.weights)
        self._total = masses.sum()
        self.fractions = masses / self._total
        self.midranks = (masses.cumsum() - masses / 2) / self._total

    def sum_by_level(self, values: Array) -> Array:
        """Return each level's contribution to the weighted mean of the row ``values``."""
        return np.bincount(self.level_indices, self._weights * values) / self._total

    def center_on_rows(self, values: Array) -> Array:
        """Center per-level ``values`` on their weighted mean, and expand them to rows. A single level gives 0."""
        return (values - (self.fractions * values).sum())[self.level_indices]


RankWeighting = Callable[[EffectRanking], tuple[Array, Array | float]]
"""Returns each level's rank weight, and its derivative with respect to the midrank."""


@metrics.register("qini", needs=DR_NEEDS, direction="higher", protocol="pooled")
def compute_qini(effects: Effects, sample: Sample, nuisances: Nuisances) -> RowLosses:
    """Qini (Yadlowsky et al. 2025): the mean over q of q (mean DR score in the top fraction q - mean DR score)."""
    return compute_toc_area(effects, sample, compute_dr_scores(sample, nuisances), compute_qini_weights)


@metrics.register("autoc", needs=DR_NEEDS, direction="higher", protocol="pooled")
def compute_autoc(effects: Effects, sample: Sample, nuisances: Nuisances) -> RowLosses:
    """AUTOC (Yadlowsky et al. 2025): the mean over q of (mean DR score in the top fraction q - mean DR score)."""
    return compute_toc_area(effects, sample, compute_dr_scores(sample, nuisances), compute_autoc_weights)


@metrics.register("auuc", needs=DR_NEEDS, direction="higher", protocol="pooled")
def compute_auuc(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, above: Literal["random", "zero"] = "random"
) -> RowLosses:
    """AUUC (Gutierrez and Gerardy 2017): the area of q (mean DR score in the top fraction q) above random targeting.

    On DR scores that is `compute_qini`. With ``above="zero"`` it is the whole area, which adds half the average effect.
    """
    area = compute_qini(effects, sample, nuisances)
    return area if above == "random" else area + compute_dr_scores(sample, nuisances) / 2


def compute_qini_weights(ranking: EffectRanking) -> tuple[Array, float]:
    """Compute the `RankWeighting` of Qini."""
    return -ranking.midranks, -1.0


def compute_autoc_weights(ranking: EffectRanking) -> tuple[Array, Array]:
    """Compute the `RankWeighting` of AUTOC."""
    sizes = np.bincount(ranking.level_indices)
    steps = np.repeat(ranking.fractions / sizes, sizes)  # equal within a tie, or the order of its weights would matter
    by_position = _compute_suffix_sums(steps / steps.cumsum())
    return np.add.reduceat(by_position, sizes.cumsum() - sizes) / sizes, -1 / ranking.midranks


def compute_toc_area(effects: Effects, sample: Sample, scores: Array, compute_rank_weights: RankWeighting) -> RowLosses:
    """Compute row values whose mean is an area under the TOC curve.

    TOC(q) is the mean DR score in the top fraction q of the rows, minus the overall mean. An area under it is the
    covariance of the DR score with a weight that decreases with the rank. Tied rows get equal rank weights.
    """
    lift = scores - sample.mean(scores)
    values = np.empty(effects.shape)
    for index, effect in enumerate(effects):
        ranking = EffectRanking(effect, sample)
        rank_weights, slope = compute_rank_weights(ranking)
        # A row also shifts the ranks below it. That zero-mean term changes only the standard error.
        rank_influence = slope * ranking.sum_by_level(lift)
        values[index] = lift * ranking.center_on_rows(rank_weights) + ranking.center_on_rows(
            _compute_suffix_sums(rank_influence) - rank_influence / 2
        )
    return values


def _compute_suffix_sums(values: Array) -> Array:
    """Sum ``values`` from each index to the end."""
    return values[::-1].cumsum()[::-1]


Goal = Literal["raise", "lower"]
GOAL_SIGNS = {"raise": 1, "lower": -1}


@metrics.register("policy_value", needs=("e",), direction="higher", protocol="pooled")
def compute_policy_value(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0, goal: Goal = "raise"
) -> RowLosses:
    """Policy value (Schuler et al. 2018): y / P(own arm) on the rows whose treatment agrees with effect > 0."""
    agrees = (GOAL_SIGNS[goal] * effects > 0) == (sample.w == 1)
    return agrees * (GOAL_SIGNS[goal] * sample.y / get_observed_arm_probability(sample, nuisances, clip))


@metrics.register("policy_value_dr", needs=DR_NEEDS, direction="higher", protocol="pooled")
def compute_dr_policy_value(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0, goal: Goal = "raise"
) -> RowLosses:
    """DR policy value (Mahajan et al. 2024): the DR score where effect > 0, which is the gain over treating nobody."""
    return (GOAL_SIGNS[goal] * effects > 0) * (GOAL_SIGNS[goal] * compute_dr_scores(sample, nuisances, clip))


_BIN_EDGE_TOLERANCE = 1e-9  # so that rounding never decides the bin of a level that lies on an edge


@metrics.register("calibration", needs=DR_NEEDS, protocol="pooled")
def compute_calibration_error(effects: Effects, sample: Sample, nuisances: Nuisances, *, bins: Count = 4) -> Scores:
    """Calibration error (Dwivedi et al. 2020): |mean DR score - mean effect|, averaged over quantile bins of effect."""
    scores = compute_dr_scores(sample, nuisances)

    def compute_error(effect: Array) -> float:
        ranking = EffectRanking(effect, sample)
        bin_of_level = (ranking.midranks * bins + _BIN_EDGE_TOLERANCE).astype(int)
        return np.abs(np.bincount(bin_of_level, ranking.sum_by_level(scores - effect))).sum()

    return np.array([compute_error(effect) for effect in effects])


@metrics.register("blp", needs=DR_NEEDS, protocol="pooled")
def compute_blp_error(effects: Effects, sample: Sample, nuisances: Nuisances) -> Scores:
    """Best linear predictor (Chernozhukov et al. 2018): |slope of the DR score on effect - 1|. A constant scores 1."""
    scores = compute_dr_scores(sample, nuisances)
    centered = effects - sample.mean(effects)[:, None]
    variance = np.where([is_constant(effect) for effect in effects], np.inf, sample.mean(centered**2))
    return np.abs(sample.mean(centered * (scores - sample.mean(scores))) / variance - 1)
