import numpy as np
import pytest
from scipy import special, stats

from catebench import pseudo
from catebench.evaluation.intervals import bound_gaps_to_best
from catebench.evaluation.verdict.claims import (
    LOOKS_IN_SAMPLE,
    NOT_ALWAYS_SCORED,
    compute_verdict,
    find_effect_modifier,
)
from catebench.evaluation.verdict.diagnostics import build_r_loss
from catebench.evaluation.verdict.moments import (
    MomentAccumulator,
    QuadraticLoss,
    center_effects,
    compute_variance_factor,
    iter_statistics,
)
from catebench.types import Nuisances, Sample

MAX_FALSE_POSITIVE_RATE = stats.binom.ppf(0.99, 200, 0.05) / 200


def compute_moments(effects, sample, loss, r_loss, repeat_count=1):
    moments = {}
    for name, values in iter_statistics(effects, sample, loss, r_loss):
        accumulator = MomentAccumulator(len(sample))
        for _ in range(repeat_count):
            accumulator.add_values(values, sample, np.arange(len(sample)))
        moments[name] = accumulator.get_moments()
    return moments


def get_verdict(effects, target, is_external=False, repeat_count=1, **fields):
    """Compute the verdict under the squared error against given DR scores."""
    effects, target = np.array(effects, dtype=float), np.array(target, dtype=float)
    sample = Sample(np.zeros((len(target), 1)), np.zeros(len(target)), target, **fields)
    loss = QuadraticLoss.from_row_loss(lambda values: (values - target) ** 2, sample)
    names = np.array(list("abcdefgh")[: len(effects)], dtype=object)
    moments = compute_moments(effects, sample, loss, loss, repeat_count)
    return compute_verdict(names, sample.mean((effects - target) ** 2), moments, np.inf, is_external=is_external)


def draw_scores(seed, row_count=400, heterogeneity=1.0):
    rng = np.random.RandomState(seed)
    x = rng.normal(size=(4, row_count))
    return x, 1 + heterogeneity * x[0] + rng.normal(0, 2, row_count)


def test_scores_of_the_leader_and_the_constant_by_hand():
    _, claims = get_verdict([[3, 2, 0, -1]], [4, 2, 0, -2])
    assert (claims["score"], claims["constant_score"]) == pytest.approx((0.5, 5))


def test_two_close_models_get_one_sided_paired_bounds():
    x, target = draw_scores(0, row_count=4000)
    effects = np.array([1 + 0.5 * x[0], 1 + 0.45 * x[0]])
    losses = (effects - target) ** 2
    columns, claims = get_verdict(effects, target)
    expected = stats.ttest_rel(losses[1], losses[0]).confidence_interval(0.9)
    assert (columns["gap_low"][1], columns["gap_high"][1]) == pytest.approx(expected, rel=1e-3)
    assert claims["told_apart"]
    assert stats.ttest_ind(*losses).pvalue > 0.5  # separate intervals overlap


@pytest.mark.parametrize(("count", "dunnett_value"), [(3, 1.92), (6, 2.23), (10, 2.42)])
def test_comparisons_with_the_best_use_dunnetts_one_sided_value(count, dunnett_value):
    losses = np.r_[10.0, np.zeros(count - 1)]
    low, _ = bound_gaps_to_best(losses, np.eye(count) / 2)  # each difference has a standard error of 1
    assert low.tolist() == pytest.approx([10 - dunnett_value, *[0] * (count - 1)], abs=0.04)


def test_scoring_the_same_rows_again_adds_no_precision():
    x, target = draw_scores(1)
    once, often = (get_verdict(1 + x, target, repeat_count=count)[0] for count in (1, 20))
    assert often["gap_high"] == pytest.approx(once["gap_high"])


def test_scoring_other_rows_adds_precision():
    values = np.random.RandomState(0).normal(size=(1, 1000))
    accumulator = MomentAccumulator(1000)
    for rows in np.split(np.arange(1000), 4):
        accumulator.add_values(values[:, rows], Sample(np.empty((250, 0)), np.zeros(250), np.zeros(250)), rows)
    assert accumulator.get_moments().se == pytest.approx(stats.sem(values[0]), rel=0.01)


def test_cross_validation_doubles_the_variance_of_a_fitted_covariance():
    """Each fold's noise is regressed on x, and the other folds' slope is scored on it."""
    rng = np.random.RandomState(0)
    terms = rng.normal(size=(4000, 5, 40))
    others = (terms.sum(axis=(1, 2), keepdims=True) - terms.sum(axis=2, keepdims=True)) / 160
    values = (terms * others).reshape(4000, -1)
    ratio = values.mean(axis=1).var() / np.mean(values.var(axis=1) / 200)
    assert compute_variance_factor(1, 1.0, True) == pytest.approx(ratio, rel=0.12)
    assert compute_variance_factor(1, 0.3, False) == compute_variance_factor(3, 1.0, False) == 1


def test_the_intercepts_of_folds_are_not_variation():
    sample, fold_of_row = Sample(np.empty((4, 0)), np.zeros(4), np.arange(4.0)), np.array([0, 1, 0, 1])
    centered = center_effects(np.array([[1.0, 2, 1, 2], [1, 2, 3, 6]]), sample, np.ones(4), fold_of_row)
    assert centered.tolist() == [[0, 0, 0, 0], [-1, -2, 1, 2]]


def test_identical_candidates_count_once():
    x, target = draw_scores(2)
    columns, claims = get_verdict([1 + x[0], 1 + x[0] + 1e-16, 9 + x[1]], target)
    assert (columns["could_be_best"].tolist(), claims["runner_up"]) == ([True, True, False], "c")
    expected = get_verdict([1 + x[0], 9 + x[1]], target)[0]["gap_low"][1]
    assert columns["gap_low"][2] == pytest.approx(expected, rel=0.01)


def test_a_candidate_that_failed_in_a_split_is_excluded():
    x, target = draw_scores(3)
    columns, claims = get_verdict([np.full(400, np.nan), 1 + x[0], x[1]], target)
    assert (columns["note"][0], claims["leader"], claims["could_be_best"]) == (NOT_ALWAYS_SCORED, "b", 1)


def test_predictions_that_follow_the_noise_support_no_claim():
    x, target = draw_scores(4, heterogeneity=0)
    columns, claims = get_verdict([(1 + target) / 2, 1 + 0.1 * x[1]], target, is_external=True)
    assert (columns["note"][0], columns["slope"][0]) == (LOOKS_IN_SAMPLE, pytest.approx(2))
    assert (claims["leader"], claims["beats_constant"], claims["heterogeneity"]) == ("b", False, False)


def test_the_slope_has_the_interval_of_least_squares():
    x, target = draw_scores(6, row_count=5000)
    columns, fit = get_verdict([0.5 * x[0]], target)[0], stats.linregress(0.5 * x[0], target)
    assert columns["slope"][0] == pytest.approx(fit.slope)
    assert columns["slope_high"][0] - fit.slope == pytest.approx(1.96 * fit.stderr, rel=0.04)


@pytest.mark.parametrize("weights", [None, np.r_[30, np.ones(399)]], ids=["unweighted", "one heavy row"])
def test_equally_good_candidates_stay_in_the_set_and_noise_gives_few_claims(weights):
    in_set, false_claims = [], []
    for seed in range(200):
        x, target = draw_scores(seed, heterogeneity=0)
        columns, claims = get_verdict(1 + 0.05 * x, target, weights=weights)
        in_set.append(columns["could_be_best"][0])
        false_claims.append(claims["beats_constant"] or claims["heterogeneity"])
    assert 1 - np.mean(in_set) <= MAX_FALSE_POSITIVE_RATE
    assert np.mean(false_claims) <= MAX_FALSE_POSITIVE_RATE


def test_copies_in_a_cluster_do_not_narrow_the_gaps():
    x, target = draw_scores(5, row_count=100)
    copied = get_verdict(np.tile(x, 5), np.tile(target, 5), clusters=np.tile(np.arange(100), 5))[0]
    assert copied["gap_high"] == pytest.approx(get_verdict(x, target)[0]["gap_high"])


def test_outcome_models_that_err_where_an_arm_is_rare_give_few_claims():
    """The treatment has no effect. The treated arm's model, and the candidate built on it, extrapolate badly."""
    claims = {"dr": [], "r": []}
    for seed in range(200):
        rng = np.random.RandomState(seed)
        x = rng.normal(size=400)
        e, error = special.expit(3 * x), np.minimum(x + 1, 0)
        sample = Sample(x[:, None], rng.binomial(1, e).astype(float), rng.normal(size=400))
        dr_loss = QuadraticLoss(np.ones(400), pseudo.doubly_robust(sample, np.zeros(400), error, e))
        for name, loss in ("dr", dr_loss), ("r", build_r_loss(sample, Nuisances(mu0=0 * x, mu1=error, e=e))):
            moments = compute_moments(0.01 + error[None], sample, dr_loss, loss)
            claims[name].append(moments["alignment"].test_positive(np.array([True]), np.inf)[0])
    assert np.mean(claims["dr"]) > 0.2
    assert np.mean(claims["r"]) <= MAX_FALSE_POSITIVE_RATE


def draw_coded_trial(seed, get_effect):
    rng = np.random.RandomState(seed)
    income = np.where(rng.uniform(size=800) < 0.2, np.nan, rng.lognormal(10, 2, 800))
    X = np.column_stack([income, rng.choice([1, 2], 800), rng.randint(5, size=800), rng.uniform(size=800) < 0.005])
    w, effect = rng.binomial(1, 0.5, 800).astype(float), get_effect(X)
    sample = Sample(X, w, w * effect + rng.normal(size=800), ("income", "sex", "city", "rare"), categorical=(2,))
    return sample, build_r_loss(sample, Nuisances(mu0=0 * w, mu1=0 * w + np.mean(effect), e=0 * w + 0.5))


@pytest.mark.parametrize(
    ("get_effect", "expected"),
    [
        (lambda X: X[:, 0] > 22_000, "income"),
        (lambda X: np.isnan(X[:, 0]), "income"),
        (lambda X: X[:, 1] == 2, "sex"),
        (lambda X: X[:, 2] == 2, "city"),
    ],
)
def test_the_effect_modifier_is_named(get_effect, expected):
    assert find_effect_modifier(*draw_coded_trial(0, get_effect)) == expected


def test_a_constant_effect_seldom_has_a_modifier():
    names = [find_effect_modifier(*draw_coded_trial(seed, lambda X: 1.0)) for seed in range(200)]
    assert sum(map(bool, names)) <= stats.binom.ppf(0.99, 200, 0.025)
