from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from catebench.evaluation.verdict.average_effect import compute_arm_scores, estimate_average_effect
from catebench.types import Sample


def simulate_sample(row_count=2000):
    """Simulate an effect of 1, confounded by the product of two covariates."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(-1, 1, (row_count, 2)), rng.integers(4, size=row_count)])
    w = (rng.random(row_count) < 0.5 + 0.4 * X[:, 0] * X[:, 1]) * 1.0
    return Sample(X, w, 3 * X[:, 0] * X[:, 1] + w + rng.normal(0, 0.1, row_count), categorical=(2,))


def simulate_stepwise_sample(row_count=2000):
    """Simulate an effect of 1, confounded by the indicator of a rectangle."""
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.uniform(-1, 1, (row_count, 2)), rng.integers(4, size=row_count)])
    region_mask = (X[:, 0] > 0.2) & (np.abs(X[:, 1]) < 0.6)
    w = (rng.random(row_count) < 0.3 + 0.5 * region_mask) * 1.0
    return Sample(X, w, 3 * region_mask + w + rng.normal(0, 0.1, row_count), categorical=(2,))


def estimate_with_misspecified_nuisances(sample, is_estimated=True):
    mu0 = np.linspace(0, 0.01, len(sample))
    return estimate_average_effect(sample, mu0, mu0 + 1, np.full(len(sample), 0.5), is_estimated)


def test_known_propensity_gives_the_t_interval_of_the_dr_scores():
    sample = simulate_sample()
    zeros, scores = np.zeros(len(sample)), (4 * sample.w - 2) * sample.y
    result = estimate_average_effect(sample, zeros, zeros, zeros + 0.5, False)
    assert result["ate"] == pytest.approx(scores.mean())
    assert result["ate_high"] - result["ate"] == pytest.approx(1.96 * stats.sem(scores), rel=0.005)


@pytest.mark.parametrize("row_count", [2000, 45_000])
def test_correction_removes_confounding_that_both_nuisances_miss(row_count):
    sample = simulate_sample(row_count)
    assert estimate_with_misspecified_nuisances(sample, False)["ate"] == pytest.approx(1 + 4.8 / 9, abs=0.1)
    assert estimate_with_misspecified_nuisances(sample)["ate"] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("row_count", [2000, 45_000])
def test_correction_removes_stepwise_confounding(row_count):
    sample = simulate_stepwise_sample(row_count)
    assert estimate_with_misspecified_nuisances(sample, False)["ate"] > 1.5
    assert estimate_with_misspecified_nuisances(sample)["ate"] == pytest.approx(1, abs=0.03)


def test_correction_removes_stepwise_confounding_in_each_of_three_arms():
    sample = simulate_stepwise_sample(3000)
    is_second_arm = (sample.w == 1) & (np.arange(3000) % 2 == 0)
    sample = replace(sample, w=sample.w + is_second_arm, y=sample.y + is_second_arm)
    means = compute_arm_scores(sample, np.zeros((3, 3000)), np.full((3, 3000), 1 / 3), True).mean(axis=1)
    assert means[1:] - means[0] == pytest.approx([1, 2], abs=0.03)


def test_correction_keeps_the_efficient_width_in_a_randomized_trial():
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(2000, 6)), rng.integers(2, size=2000) * 1.0
    sample = Sample(X, w, X[:, 0] + w + rng.normal(size=2000))
    widths = []
    for is_estimated in (False, True):
        result = estimate_average_effect(sample, X[:, 0], X[:, 0] + 1, np.full(2000, 0.5), is_estimated)
        widths.append(result["ate_high"] - result["ate_low"])
    assert widths[1] == pytest.approx(widths[0], rel=0.05)


@pytest.mark.parametrize("simulate", [simulate_sample, simulate_stepwise_sample])
def test_result_is_invariant_to_covariate_coding(simulate):
    sample = simulate()
    X = np.column_stack([(sample.X[:, 2] + 1) % 4, np.exp(5 * sample.X[:, 0]), -sample.X[:, 1]])
    result = estimate_with_misspecified_nuisances(replace(sample, X=X, categorical=(0,)))
    assert result == pytest.approx(estimate_with_misspecified_nuisances(sample))


@pytest.mark.parametrize(("column_count", "value"), [(0, 0.0), (3, 1.0), (3, np.nan)])
def test_uninformative_covariates_give_a_finite_interval(column_count, value):
    sample = replace(simulate_sample(), X=np.full((2000, column_count), value), categorical=())
    assert np.isfinite(list(estimate_with_misspecified_nuisances(sample).values())).all()


@pytest.mark.parametrize("simulate", [simulate_sample, simulate_stepwise_sample])
def test_duplicate_rows_in_a_cluster_add_no_precision(simulate):
    sample = simulate()
    duplicated = replace(sample, clusters=np.arange(2000)).take(np.arange(2000).repeat(3))
    expected = estimate_with_misspecified_nuisances(sample)["ate_high"]
    assert estimate_with_misspecified_nuisances(duplicated)["ate_high"] == pytest.approx(expected, abs=0.001)


def test_outlier_is_the_influential_row():
    sample = simulate_sample()
    result = estimate_with_misspecified_nuisances(replace(sample, y=sample.y + 1000 * (np.arange(2000) == 7)))
    assert result["influential_index"] == 7
    assert result["influential_fraction"] > 0.99
