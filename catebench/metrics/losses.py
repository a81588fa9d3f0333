"""Losses against a pseudo-outcome, a plug-in estimate or the observed outcome, and the two baselines."""

from typing import Literal

import numpy as np

from catebench import pseudo
from catebench.parameters import Clip, Fraction, NonNegative
from catebench.pseudo import compute_mean_outcome
from catebench.registry import metrics
from catebench.scoring import compute_standard_error, estimate_win_probabilities
from catebench.seeds import derive_seed
from catebench.types import Array, Effects, Nuisances, RowLosses, Sample, Scores, Truth

DR_NEEDS = ("mu0", "mu1", "e")


def get_clipped_propensity(nuisances: Nuisances, clip: float) -> Array:
    """Return the propensity under a metric's own ``clip``, which unlike ``nuisance.clip`` bounds a known one too."""
    return pseudo.clip_propensity(nuisances.e, clip)


def get_observed_arm_probability(sample: Sample, nuisances: Nuisances, clip: float = 0.0) -> Array:
    """Return each row's probability of its observed arm, of shape (rows,)."""
    e = get_clipped_propensity(nuisances, clip)
    return pseudo.select_observed_arm(sample, 1 - e, e)


def compute_dr_scores(sample: Sample, nuisances: Nuisances, clip: float = 0.0) -> Array:
    """Compute the DR scores, of shape (rows,), from the nuisances in `DR_NEEDS`."""
    return pseudo.doubly_robust(sample, nuisances.mu0, nuisances.mu1, get_clipped_propensity(nuisances, clip))


@metrics.register("dr", needs=DR_NEEDS, protocol="pooled", quadratic=True, paired_intervals=True, verdict_priority=1)
def compute_dr_loss(effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0) -> RowLosses:
    """DR loss (Kennedy 2023): (effect - DR score)^2, which is PEHE plus a constant."""
    return (effects - compute_dr_scores(sample, nuisances, clip)) ** 2


@metrics.register("r", needs=("m", "e"), protocol="pooled", quadratic=True, paired_intervals=True)
def compute_r_loss(effects: Effects, sample: Sample, nuisances: Nuisances) -> RowLosses:
    """R-loss (Nie and Wager 2021): ((y - m) - (w - e) effect)^2, which is overlap-weighted PEHE plus a constant."""
    return ((sample.y - nuisances.m) - (sample.w - nuisances.e) * effects) ** 2


@metrics.register("ipw", needs=("e",), protocol="pooled", quadratic=True)
def compute_ipw_loss(effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0) -> RowLosses:
    """IPW loss (Schuler et al. 2018): (effect - y (w - e) / (e (1 - e)))^2."""
    return (effects - pseudo.compute_ipw_transform(sample, get_clipped_propensity(nuisances, clip))) ** 2


@metrics.register("ra", needs=("mu0", "mu1"), quadratic=True)
def compute_ra_loss(effects: Effects, sample: Sample, nuisances: Nuisances) -> RowLosses:
    """RA loss (Curth and van der Schaar 2023): (effect - (w (y - mu0) + (1 - w) (mu1 - y)))^2."""
    return (effects - pseudo.compute_ra_transform(sample, nuisances.mu0, nuisances.mu1)) ** 2


@metrics.register("u", needs=("m", "e"), protocol="pooled", quadratic=True)
def compute_u_loss(effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0) -> RowLosses:
    """U loss (Doutreligne and Varoquaux 2025): (effect - (y - m) / (w - e))^2."""
    return (effects - pseudo.compute_residual_ratio(sample, nuisances.m, get_clipped_propensity(nuisances, clip))) ** 2


Transform = Literal["dr", "ipw"]


@metrics.register("dr_switch", needs=DR_NEEDS, quadratic=True)
def compute_dr_switch_loss(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, threshold: Fraction = 0.1, transform: Transform = "dr"
) -> RowLosses:
    """Switch DR (Mahajan et al. 2024): the DR loss, but the T plug-in on rows where P(own arm) < threshold."""
    blend_weight = get_observed_arm_probability(sample, nuisances) >= threshold
    return (effects - _blend_with_plugin(sample, nuisances, transform, blend_weight.astype(float))) ** 2


@metrics.register("dr_cab", needs=DR_NEEDS, quadratic=True)
def compute_dr_cab_loss(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, threshold: Fraction = 0.1, transform: Transform = "dr"
) -> RowLosses:
    """Blended DR (Mahajan et al. 2024): (effect - a DR - (1 - a) (mu1 - mu0))^2, a = min(1, P(own arm) / threshold)."""
    blend_weight = np.minimum(1, get_observed_arm_probability(sample, nuisances) / threshold)
    return (effects - _blend_with_plugin(sample, nuisances, transform, blend_weight)) ** 2


def _blend_with_plugin(sample: Sample, nuisances: Nuisances, transform: Transform, blend_weight: Array) -> Array:
    weighted = (
        compute_dr_scores(sample, nuisances) if transform == "dr" else pseudo.compute_ipw_transform(sample, nuisances.e)
    )
    return blend_weight * weighted + (1 - blend_weight) * (nuisances.mu1 - nuisances.mu0)


@metrics.register("tmle", needs=DR_NEEDS, protocol="pooled")
def compute_tmle_loss(effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0) -> RowLosses:
    """TMLE (after Mahajan et al. 2024): the T plug-in, with its term mean(effect * true effect) targeted.

    PEHE depends on the truth through mean(effect * true effect) alone, up to a constant. For each candidate, y - mu_w
    is regressed on that term's clever covariate, effect (w - e) / (e (1 - e)), and both arms move by the fitted step.
    """
    e = get_clipped_propensity(nuisances, clip)
    residual = sample.y - pseudo.select_observed_arm(sample, nuisances.mu0, nuisances.mu1)
    clever_covariate = effects * pseudo.compute_inverse_propensity(sample, e)
    second_moment = sample.mean(clever_covariate**2)
    step = (sample.mean(clever_covariate * residual) / np.where(second_moment > 0, second_moment, 1))[:, None]
    update = step * effects / (e * (1 - e))
    # This has mean zero by the choice of step. It puts the step's own noise into the standard error.
    remainder = clever_covariate * (residual - step * clever_covariate)
    return (effects - (nuisances.mu1 - nuisances.mu0)) ** 2 - 2 * (effects * update + remainder)


@metrics.register("cfcv", needs=("mu_balanced", "e"), protocol="pooled", quadratic=True)
def compute_cfcv_loss(effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0) -> RowLosses:
    """Counterfactual CV (Saito and Yasui 2020): the DR loss, each arm's model weighted toward the other arm."""
    mu0, mu1 = nuisances.mu_balanced
    return (effects - pseudo.doubly_robust(sample, mu0, mu1, get_clipped_propensity(nuisances, clip))) ** 2


@metrics.register("influence", needs=DR_NEEDS, quadratic=True)
def compute_influence_score(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, clip: Clip = 0.0, corrected: bool = False
) -> RowLosses:
    """Influence score (Alaa and van der Schaar 2019): as the studies code it, minimal at mu1 and not at the effect.

    With t = mu1 - mu0 it is (1 - b) t^2 + b y (t - effect) - (w - e) (t - effect)^2 + effect^2. The studies take
    b = 2 w (w - e) / (e (1 - e)), which is 2 w / e, so the controls' outcomes drop out. ``corrected`` removes the
    factor w, and the score is then PEHE plus a constant.
    """
    e, plug_in = get_clipped_propensity(nuisances, clip), nuisances.mu1 - nuisances.mu0
    b = 2 * (1 if corrected else sample.w) * (sample.w - e) / (e * (1 - e))
    difference = plug_in - effects
    return (1 - b) * plug_in**2 + b * sample.y * difference - (sample.w - e) * difference**2 + effects**2


@metrics.register("plugin_t", needs=("mu0", "mu1"), quadratic=True)
def compute_plugin_t_loss(effects: Effects, sample: Sample, nuisances: Nuisances) -> RowLosses:
    """T plug-in (Curth and van der Schaar 2023): (effect - (mu1 - mu0))^2, with one outcome model an arm."""
    return (effects - (nuisances.mu1 - nuisances.mu0)) ** 2


@metrics.register("plugin_s", needs=("mu_s",), quadratic=True)
def compute_plugin_s_loss(effects: Effects, sample: Sample, nuisances: Nuisances) -> RowLosses:
    """S plug-in (Curth and van der Schaar 2023): (effect - (mu(x, 1) - mu(x, 0)))^2, with one model for both arms."""
    mu0, mu1 = nuisances.mu_s
    return (effects - (mu1 - mu0)) ** 2


@metrics.register("plugin", needs=("tau",), quadratic=True)
def compute_plugin_loss(effects: Effects, sample: Sample, nuisances: Nuisances, *, learner: str) -> RowLosses:
    """Plug-in of any learner (Curth and van der Schaar 2023): (effect - that learner's effect)^2.

    ``learner`` names a learner option. The runner fits it on the nuisance option's models to give ``nuisances.tau``.
    """
    return (effects - nuisances.tau) ** 2


@metrics.register("factual")
def compute_factual_loss(effects: Effects, sample: Sample, nuisances: Nuisances, outcomes: Array) -> RowLosses:
    """Factual loss (Schuler et al. 2018): (y - the candidate's own prediction of y)^2."""
    return (sample.y - pseudo.select_observed_arm(sample, outcomes[:, 0], outcomes[:, 1])) ** 2


@metrics.register("factual_ipw", needs=("e",), protocol="pooled")
def compute_factual_ipw_loss(
    effects: Effects,
    sample: Sample,
    nuisances: Nuisances,
    outcomes: Array,
    *,
    clip: Clip = 0.0,
    stabilise: bool = False,
) -> RowLosses:
    """Weighted factual loss (Schuler et al. 2018): the factual loss / P(own arm), so each arm counts on all rows."""
    weight = 1 / get_observed_arm_probability(sample, nuisances, clip)
    if stabilise:
        treated_fraction = sample.mean(sample.w)
        weight *= pseudo.select_observed_arm(sample, 1 - treated_fraction, treated_fraction)
    return weight * compute_factual_loss(effects, sample, nuisances, outcomes)


@metrics.register(
    "recommended", needs=("reference", *DR_NEEDS), protocol="pooled", pool_dependent=True, recommends=True
)
def compute_recommended_loss(
    effects: Effects, sample: Sample, nuisances: Nuisances, *, handicap: NonNegative = 2.0
) -> RowLosses:
    """Recommended: (effect - target)^2, where the target is the reference, or the candidates that clearly beat it.

    The reference has seen the train rows too, so it is far less noisy than any loss on the validation rows. But it
    can be wrong, so each candidate challenges it on the R-loss, from ``handicap`` standard errors behind. The target
    averages them all by their win probabilities.
    """
    fitted, held_out = nuisances.reference
    outcome_residual, treatment_residual = sample.y - compute_mean_outcome(nuisances), sample.w - nuisances.e
    losses = (outcome_residual - treatment_residual * np.vstack([held_out, effects])) ** 2
    excess = losses - losses[0]
    probabilities = estimate_win_probabilities(
        excess + handicap * compute_standard_error(excess, sample)[:, None], sample
    )
    return (effects - (probabilities[0] * fitted + probabilities[1:] @ effects)) ** 2


@metrics.register("random", yardstick=True)
def compute_random_scores(effects: Effects, sample: Sample, nuisances: Nuisances, seed: int) -> Scores:
    """Random (a baseline): a uniform draw that follows from the seed and the candidate's own predictions."""
    # Sorted, in single precision and with no -0, so that neither row order nor a last digit changes the draw.
    return np.array([derive_seed(seed, np.sort(effect).astype(np.float32) + 0) for effect in effects]) / 2**31


@metrics.register("oracle", quadratic=True, oracle=True)
def compute_oracle_loss(effects: Effects, sample: Sample, nuisances: Nuisances, truth: Truth) -> RowLosses:
    """Oracle (a baseline): (effect - true effect)^2 on the validation rows, the ceiling for any metric."""
    return (effects - truth.effect) ** 2
