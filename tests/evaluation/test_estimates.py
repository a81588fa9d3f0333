"""Coverage on distributions whose means are known in closed form."""

import numpy as np
import pytest
from scipy import stats

from catebench.evaluation.intervals import (
    bound_gaps_to_best,
    compute_maximum_critical_value,
    compute_pairwise_critical_value,
)
from catebench.evaluation.summary import UnitMeans, compare_scaled_regrets, estimate_statistic

STUDY_COUNT = 400
DISTRIBUTIONS = {
    "exponential": ("scaled_regret", 1.0, lambda rng, size: rng.exponential(size=size)),
    "lognormal": ("scaled_regret", np.exp(-0.5), lambda rng, size: rng.lognormal(-1, 1, size)),
    "zero-inflated": ("scaled_regret", 0.15, lambda rng, size: rng.binomial(1, 0.15, size) * rng.exponential(1, size)),
    "rare bad selection": (
        "scaled_regret",
        0.4,
        lambda rng, size: rng.exponential(0.2, size) + rng.binomial(1, 0.05, size) * 4,
    ),
    "blend": ("scaled_regret", -0.1, lambda rng, size: rng.exponential(0.3, size) - 0.4),
    "skewed correlation": ("kendall", 0.6, lambda rng, size: 2 * rng.beta(4, 1, size) - 1),
    "two candidates": ("kendall", 0.6, lambda rng, size: 2.0 * rng.binomial(1, 0.8, size) - 1),
    "rate": ("top1", 0.3, lambda rng, size: rng.binomial(1, 0.3, size)),
}


def make_units(values, median_regrets=1.0):
    return UnitMeans(np.asarray(values, float), np.broadcast_to(median_regrets, len(values)), np.arange(len(values)))


def measure_coverage(statistic, studies, expected, is_blend=False):
    _, low, high = np.transpose([estimate_statistic(statistic, scenarios, is_blend) for scenarios in studies])
    return np.mean((low <= expected) & (expected <= high))  # an empty interval is a miss


@pytest.mark.parametrize("seed_count", [3, 10])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_interval_covers_the_mean(name, seed_count):
    statistic, expected, draw_values = DISTRIBUTIONS[name]
    studies = [[make_units(values)] for values in draw_values(np.random.RandomState(0), (STUDY_COUNT, seed_count))]
    assert measure_coverage(statistic, studies, expected, is_blend=name == "blend") >= 0.93


def test_the_interval_covers_a_ratio_with_a_noisy_denominator():
    rng = np.random.RandomState(0)
    studies = [[make_units(rng.exponential(0.5, 10), rng.lognormal(-0.5, 1, 10))] for _ in range(STUDY_COUNT)]
    assert measure_coverage("scaled_regret", studies, 0.5) >= 0.93


@pytest.mark.parametrize("copy_count", [1, 4, 8])
def test_the_overall_interval_covers_however_correlated_the_scenarios_are(copy_count):
    statistic, expected, draw_values = DISTRIBUTIONS["zero-inflated"]
    draws = draw_values(np.random.RandomState(0), (STUDY_COUNT, 8 // copy_count, 10))
    studies = [[make_units(values) for values in scenarios] * copy_count for scenarios in draws]
    assert measure_coverage(statistic, studies, expected) >= 0.93


def test_the_interval_approaches_students_with_many_seeds():
    values = np.random.RandomState(0).uniform(size=2000)
    _, low, high = estimate_statistic("scaled_regret", [make_units(values)], is_blend=False)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (low, high) == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))


def test_equal_selectors_rarely_differ_significantly():
    draws = DISTRIBUTIONS["zero-inflated"][2](np.random.RandomState(0), (STUDY_COUNT, 4, 10))
    comparisons = [compare_scaled_regrets([[make_units(values)] for values in selectors]) for selectors in draws]
    assert np.mean([(differences > half_widths).any() for differences, half_widths in comparisons]) <= 0.05


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed_count", [2, 10])
def test_selectors_equal_up_to_rounding_do_not_widen_comparisons(seed_count):
    rng = np.random.RandomState(0)
    best = rng.uniform(0.1, 0.2, seed_count)
    worse = best + rng.uniform(1, 2, seed_count)
    selectors = [best, worse, best * (1 + 1e-15 * np.arange(seed_count)), worse, best, worse]
    _, half_widths = compare_scaled_regrets([[make_units(values)] for values in selectors])
    expected = stats.ttest_rel(worse, best).confidence_interval()
    tolerance = 0.15 if seed_count == 2 else 0.03  # Monte Carlo error, amplified at 1 degree of freedom
    assert half_widths[1::2] == pytest.approx((expected.high - expected.low) / 2, rel=tolerance)
    assert np.isnan(half_widths[::2]).all()


def test_pairwise_critical_value_never_exceeds_bonferroni():
    loadings = np.array([1.0, 0, 1e-11, 2, 3])  # one difference is far below the simulation's rounding error
    critical_value = compute_pairwise_critical_value(np.outer(loadings, loadings))
    assert stats.norm.isf(0.025) <= critical_value <= stats.norm.isf(0.025 / 10) + 1e-12


def test_large_pool_critical_value_ignores_duplicates_and_matches_sidak():
    covariance = np.kron(np.ones((3, 3)), np.eye(50))  # singular: each estimate appears three times
    assert compute_maximum_critical_value(covariance) == pytest.approx(3.083, abs=0.06)  # ndtri(0.95 ** (1 / 50))


@pytest.mark.parametrize(("z_score", "could_be_best"), [(3.0, True), (3.3, False)])
def test_large_pool_could_be_best_follows_dunnetts_critical_value(z_score, could_be_best):
    # For 149 comparisons with a correlation of 0.5 that value is 3.14, and Bonferroni's is 3.40.
    losses = np.r_[z_score * np.sqrt(2), np.zeros(149)]
    assert (bound_gaps_to_best(losses, np.eye(150))[0, 0] <= 0) == could_be_best
