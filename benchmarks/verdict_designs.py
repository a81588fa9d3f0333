"""Simulated designs for the verdict's benchmarks. Tune only on those with ``is_development``."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from arm_designs import ARM_DESIGNS, compute_zhou_truth

from catebench.data.simulation import expit, make_normal_sampler, simulate
from catebench.data.synthetic import generate_nie_wager_a, generate_nie_wager_b
from catebench.types import Draw, Truth

ROW_COUNT = 1500
CLUSTER_SIZE = 15
NIE_WAGER_B_ATE = 0.8060592  # E[log(1 + exp(Z))] for a standard normal Z


@dataclass(frozen=True)
class Design:
    """A data generator and its population facts. A trial's samples carry their known propensity."""

    draw: Callable[[int], Draw]
    ate: float
    has_heterogeneity: bool = False
    has_targeting_gain: bool = False  # over both treating all and treating nobody
    is_trial: bool = False
    is_development: bool = False


def transform_samples(draw, transform):
    """Replace the sample of `draw`, and of its fresh draws, with `transform(draw)`."""
    return replace(draw, sample=transform(draw), fresh=lambda count: transform_samples(draw.fresh(count), transform))


def attach_propensity(draw):
    return transform_samples(draw, lambda rows: replace(rows.sample, propensity=rows.truth.e))


def simulate_confounded(seed, intercept, strength, effect, heterogeneity=0, row_count=ROW_COUNT, column_count=5):
    def compute_truth(X):
        baseline = X[:, 0] + np.maximum(X[:, 1], 0)
        return Truth.from_effect(baseline, effect + heterogeneity * X[:, 2], expit(intercept + strength * X[:, 0]))

    rng = np.random.RandomState(seed)
    return simulate(rng, row_count, make_normal_sampler(rng, column_count), compute_truth, noise=1.0)


def simulate_nie_wager_c_without_effect(seed):
    def compute_truth(X):
        return Truth.from_effect(2 * np.logaddexp(0, X[:, :3].sum(axis=1)), np.zeros(len(X)), expit(-X[:, 1] - X[:, 2]))

    rng = np.random.RandomState(seed)
    return simulate(rng, ROW_COUNT, make_normal_sampler(rng, 6), compute_truth, noise=1.0)


def simulate_rare_outcome(seed):
    def compute_truth(X):
        return Truth.from_effect(expit(-3.5 + 0.7 * X[:, 0]), np.full(len(X), 0.02), expit(0.5 * X[:, 0]))

    rng = np.random.RandomState(seed)
    return simulate(rng, ROW_COUNT, make_normal_sampler(rng, 5), compute_truth, noise=None)


def simulate_cluster_trial(seed):
    """Randomize clusters, which also share 20% of the noise variance."""
    rng = np.random.RandomState(seed)

    def draw_rows(row_count):
        draw = simulate_confounded(rng.randint(2**31), 0, 0, effect=0.5, row_count=row_count)
        clusters = np.arange(row_count) // CLUSTER_SIZE
        w = rng.binomial(1, 0.5, clusters[-1] + 1)[clusters].astype(float)
        noise = rng.normal(0, 0.5, clusters[-1] + 1)[clusters] + rng.normal(size=row_count)
        y = draw.truth.mu0 + w * draw.truth.effect + noise
        sample = replace(draw.sample, w=w, y=y, clusters=clusters, propensity=draw.truth.e)
        return replace(draw, sample=sample, fresh=draw_rows)

    return draw_rows(ROW_COUNT)


def simulate_skewed_weights(seed):
    rng = np.random.default_rng(seed)
    draw = simulate_confounded(seed, 0, 0.5, effect=0.5)
    return transform_samples(draw, lambda rows: replace(rows.sample, weights=rng.lognormal(0, 1, len(rows.sample))))


def simulate_stepwise_confounding(seed):
    """Draw Zhou, Athey and Wager's design with only the control and arm 1, at the same odds."""

    def compute_truth(X):
        means, propensities = compute_zhou_truth(X)
        return Truth.from_arms(means[:, 0], means[:, 1], propensities[:, 1] / propensities[:, :2].sum(axis=1))

    rng = np.random.RandomState(seed)
    return simulate(rng, ROW_COUNT, lambda row_count: rng.uniform(size=(row_count, 10)), compute_truth, noise=2.0)


DESIGNS: dict[str, Design] = {
    "trial, strong variation": Design(
        lambda seed: attach_propensity(generate_nie_wager_b(seed, n=ROW_COUNT)),
        ate=NIE_WAGER_B_ATE,
        has_heterogeneity=True,
        has_targeting_gain=True,
        is_trial=True,
    ),
    "confounded, slight variation": Design(
        partial(generate_nie_wager_a, n=ROW_COUNT, noise=0.5), ate=0.5, has_heterogeneity=True, is_development=True
    ),
    "weak overlap, varying": Design(
        partial(simulate_confounded, intercept=0, strength=2.5, effect=1, heterogeneity=0.5),
        ate=1,
        has_heterogeneity=True,
        has_targeting_gain=True,  # by only 0.004: 2.3% of rows have a negative effect
    ),
    "weak overlap, constant": Design(
        partial(simulate_confounded, intercept=0, strength=2.5, effect=1), ate=1, is_development=True
    ),
    "confounded, no effect": Design(simulate_nie_wager_c_without_effect, ate=0),
    "6% treated, no effect": Design(
        partial(simulate_confounded, intercept=-2.9, strength=0.5, effect=0), ate=0, is_development=True
    ),
    "trial, weak effect": Design(
        lambda seed: attach_propensity(simulate_confounded(seed, 0, 0, 0.3, heterogeneity=0.25, column_count=6)),
        ate=0.3,
        has_heterogeneity=True,
        has_targeting_gain=True,
        is_trial=True,
        is_development=True,
    ),
    "rare binary outcome": Design(simulate_rare_outcome, ate=0.02),
    "1% treated": Design(
        partial(simulate_confounded, intercept=-4.7, strength=0.5, effect=0.5, row_count=6000), ate=0.5
    ),
    "cluster trial": Design(simulate_cluster_trial, ate=0.5, is_trial=True),
    "skewed weights": Design(simulate_skewed_weights, ate=0.5, is_development=True),
    "stepwise confounding": Design(
        simulate_stepwise_confounding,
        ate=ARM_DESIGNS["confounded, varying"].average_effects[0],
        has_heterogeneity=True,
        has_targeting_gain=True,
        is_development=True,
    ),
}
