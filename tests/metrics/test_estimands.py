"""What each metric estimates, on a large draw with the true nuisances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kstest

ROW_COUNT = 200_000


def build_pool(metric_case):
    """Return the true effect, zero, and the effect negated, halved and shifted."""
    tau = metric_case.truth.effect
    return np.array([tau, 0 * tau, -tau, tau / 2, tau + 1])


def assert_gaps(metric_case, name, expected, **parameters):
    """Assert that score differences match those of `expected`, within four paired standard errors."""
    errors = metric_case.compute_scores(name, build_pool(metric_case), **parameters).row_losses - expected
    errors = errors[1:] - errors[0]
    se = errors.std(axis=1) / np.sqrt(errors.shape[1])
    assert se.max() < 0.07  # the gaps run from about 0.4 to 6
    assert (np.abs(errors.mean(axis=1)) <= 4 * se + 1e-9).all()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *((name, {}) for name in ["dr", "ipw", "ra", "u", "cfcv", "tmle", "plugin_t", "plugin_s", "plugin", "oracle"]),
        ("matching", {}),
        ("dr_switch", {"threshold": 0.3}),
        ("dr_cab", {"threshold": 0.3}),
        ("influence", {"corrected": True}),
    ],
)
def test_loss_estimates_pehe_plus_a_constant(simulated, name, parameters):
    metric_case = simulated(ROW_COUNT)
    assert_gaps(metric_case, name, (build_pool(metric_case) - metric_case.truth.effect) ** 2, **parameters)


@pytest.mark.parametrize("name", ["dr", "cfcv", "tmle"])
@pytest.mark.parametrize("misspecified", ["outcomes", "propensity"])
def test_one_correct_nuisance_suffices(simulated, name, misspecified):
    metric_case = simulated(ROW_COUNT)
    if misspecified == "outcomes":
        metric_case.nuisances |= {
            "mu0": np.ones(ROW_COUNT),
            "mu1": np.ones(ROW_COUNT),
            "mu_balanced": np.ones((2, ROW_COUNT)),
        }
    else:
        metric_case.nuisances["e"] = np.full(ROW_COUNT, 0.4)
    assert_gaps(metric_case, name, (build_pool(metric_case) - metric_case.truth.effect) ** 2)


def test_r_loss_estimates_overlap_weighted_pehe(simulated):
    metric_case = simulated(ROW_COUNT)
    assert_gaps(
        metric_case,
        "r",
        metric_case.truth.e * (1 - metric_case.truth.e) * (build_pool(metric_case) - metric_case.truth.effect) ** 2,
    )


def test_the_published_influence_score_targets_the_treated_outcome(simulated):
    metric_case = simulated(ROW_COUNT)
    assert_gaps(metric_case, "influence", (build_pool(metric_case) - metric_case.truth.mu1) ** 2)


def test_factual_losses_weigh_an_arm_by_its_propensity_or_fully(simulated):
    metric_case = simulated(ROW_COUNT)
    # These candidates predict the control arm exactly.
    treated_arm_error = (build_pool(metric_case) - metric_case.truth.effect) ** 2
    assert_gaps(metric_case, "factual", metric_case.truth.e * treated_arm_error)
    assert_gaps(metric_case, "factual_ipw", treated_arm_error)


@pytest.mark.parametrize(("name", "untreated"), [("policy_value", 1), ("policy_value_dr", 0)])
def test_policy_values(simulated, name, untreated):
    metric_case = simulated(ROW_COUNT)
    result = metric_case.compute_scores(name, build_pool(metric_case))
    expected = untreated + ((build_pool(metric_case) > 0) * metric_case.truth.effect).mean(axis=1)
    assert (np.abs(result.score - expected) <= 4 * result.se).all()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The true TOC is 2 (1 - q), and the effect has mean 0.5.
        ("autoc", [1, 0, -1, 1, 1]),
        ("qini", [1 / 3, 0, -1 / 3, 1 / 3, 1 / 3]),
        ("auuc", [1 / 3, 0, -1 / 3, 1 / 3, 1 / 3]),
        ("blp", [0, 1, 2, 1, 0]),
        # The effect's quartiles have the means -1, 0, 1 and 2.
        ("calibration", [0, 0.5, 2, 0.5, 1]),
    ],
)
def test_closed_forms(simulated, name, expected):
    metric_case = simulated(ROW_COUNT)
    assert_allclose(metric_case.score(name, build_pool(metric_case)), expected, atol=0.02)


@pytest.mark.parametrize("name", ["qini", "autoc", "tmle"])
def test_standard_errors_match_the_spread_over_draws(simulated, name):
    draws = [simulated(400, seed, noise=0.1) for seed in range(400)]
    result = [
        metric_case.compute_scores(name, [metric_case.truth.effect + 1, metric_case.truth.effect > 1])
        for metric_case in draws
    ]
    assert_allclose(
        np.mean([scores.se for scores in result], 0), np.std([scores.score for scores in result], 0), rtol=0.12
    )


@pytest.mark.parametrize("name", ["qini", "autoc"])
def test_the_interval_of_noise_covers_zero(simulated, name):
    result = [
        simulated(400, seed).compute_scores(name, np.random.default_rng(seed).normal(size=400)) for seed in range(200)
    ]
    assert 0.91 <= np.mean([abs(scores.score) < 1.96 * scores.se for scores in result]) <= 0.99


def test_drm_bounds_pehe_and_is_tight_in_a_trial(simulated):
    metric_case = simulated(10_000)
    target = (build_pool(metric_case) ** 2 - 2 * build_pool(metric_case) * metric_case.truth.effect).mean(axis=1)
    assert (metric_case.score("drm", build_pool(metric_case)) >= target).all()
    metric_case = simulated(ROW_COUNT)
    own_arm = np.where(metric_case.sample.w == 1, metric_case.truth.e, 1 - metric_case.truth.e)
    trial = metric_case.select_rows(np.random.RandomState(1).uniform(size=ROW_COUNT) < 0.15 / own_arm)
    target = (build_pool(trial) ** 2 - 2 * build_pool(trial) * trial.truth.effect).mean(axis=1)
    assert_allclose(trial.score("drm", build_pool(trial), radius=0), target, atol=0.15)


def test_random_is_uniform_and_follows_the_seed(simulated):
    metric_case, effects = simulated(20), np.random.RandomState(0).normal(size=(500, 20))
    scores = metric_case.score("random", effects)
    assert kstest(scores, "uniform").pvalue > 0.001
    assert abs(np.corrcoef(scores, metric_case.score("random", effects, seed=1))[0, 1]) < 0.2


def test_r_loss_agrees_with_econml(simulated):
    scoring = pytest.importorskip("econml.score", reason="needs the econml extra")
    from sklearn.linear_model import LinearRegression, LogisticRegression

    class Linear:
        def __init__(self, slope):
            self.const_marginal_effect = lambda X: 0.5 + slope * X

    metric_case = simulated(500)
    X, w, y = metric_case.sample.X, metric_case.sample.w, metric_case.sample.y
    halves = [(np.arange(250), np.arange(250, 500)), (np.arange(250, 500), np.arange(250))]
    reference_scorer = scoring.RScorer(
        model_y=LinearRegression(), model_t=LogisticRegression(), discrete_treatment=True, cv=halves
    )
    reference_scorer.fit(y, w, X=X)
    for fitted, held_out in halves:
        metric_case.nuisances["m"][held_out] = LinearRegression().fit(X[fitted], y[fitted]).predict(X[held_out])
        metric_case.nuisances["e"][held_out] = (
            LogisticRegression().fit(X[fitted], w[fitted]).predict_proba(X[held_out])[:, 1]
        )
    slopes = [-1, 0, 2]
    scores = metric_case.score("r", [0.5 + slope * X[:, 0] for slope in slopes])
    assert_allclose(
        1 - scores / reference_scorer.base_score_,
        [reference_scorer.score(Linear(slope)) for slope in slopes],
        atol=1e-8,
    )
