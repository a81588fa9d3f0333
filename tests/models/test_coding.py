"""The built-in models on covariates as people code them: arbitrary level codes, sentinels and unequal weights."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge, RidgeCV

from catebench.learners import ConstantLearner, DRLearner, IPWLearner, RLearner, TLearner
from catebench.models.linear import PENALTIES, TunedRidge
from catebench.models.preprocessing import Standardizer, find_inlier_ranges
from catebench.models.trees import build_boosting, build_forest
from catebench.nuisances.targets import fit_reference
from catebench.registry import generators
from catebench.runner.tasks import fit_candidate
from catebench.types import Nuisances, Sample


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


def simulate_trial(codes, level, row_count=2000):
    """A 50/50 trial whose effect is 2 at one level of the first covariate, and 0 elsewhere."""
    rng = np.random.RandomState(0)
    X = np.column_stack([rng.choice(codes, row_count), rng.normal(size=(row_count, 2))])
    effect, w = 2.0 * (X[:, 0] == level), rng.binomial(1, 0.5, row_count).astype(float)
    return X, w, X[:, 1] + w * effect + rng.normal(size=row_count), effect


@pytest.mark.parametrize("codes", [(1, 2), (-1, 1), (2019, 2020), (-7, -3), (0, 1e-9)])
def test_boosting_gives_the_same_effects_under_any_two_codes(codes):
    X, w, y, effect = simulate_trial((0, 1), 1)
    recoded = np.column_stack([np.array(codes)[X[:, 0].astype(int)], X[:, 1:]])
    predictions = TLearner("boosting").fit(recoded, w, y).predict(recoded)
    assert_allclose(predictions, TLearner("boosting").fit(X, w, y).predict(X))
    assert compute_rms(predictions - effect) < 0.3  # a constant has the error 1.0


@pytest.mark.parametrize("model", ["boosting", "forest", "spline", "stack"])
@pytest.mark.parametrize(("codes", "level"), [((0, 1, 2), 1), ((0, 1, 2), 2), ((1, 2, 3, 4, 5), 5)])
def test_flexible_models_separate_one_level(model, codes, level):
    X, w, y, _ = simulate_trial(codes, level)
    predictions = TLearner(model).fit(X, w, y).predict(X)
    level_means = [predictions[X[:, 0] == code].mean() for code in codes]
    assert_allclose(level_means, 2.0 * np.equal(codes, level), atol=0.45)


def test_reference_finds_an_interaction_with_a_column_coded_one_and_two():
    X, w, y, _ = simulate_trial((1, 2), 0)
    effect = 2.0 * (X[:, 0] == 2) * (X[:, 2] > 0)
    nuisances = {"mu0": X[:, 1], "mu1": X[:, 1] + effect, "e": np.full(len(X), 0.5)}
    fitted, _ = fit_reference(Sample(X, w, y + w * effect), 0, Nuisances(nuisances), len(X))
    assert compute_rms(fitted - effect) < 0.45  # an additive model is 0.5 off, and one without the column 0.71


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([*range(18, 91), 999], (18, 90)),
        ([-9999, *range(18, 91), 999, 999], (18, 90)),
        ([1, 2, 3, 4, 5] * 20 + [99] * 3, (1, 5)),
        ([0] * 200 + [1] * 2, (0, 1)),  # a rare indicator
        ([0] * 200 + [1] * 4 + [999], (0, 1)),
        ([0] * 200 + [1] * 30 + [2], (0, 2)),
        ([1, 2, 3, 100] * 25, (1, 100)),  # a distant level that is frequent
        ([1.5**power for power in range(30)], (1, 1.5**29)),  # a long tail without a gap
        ([1, 2, 999], (1, 999)),  # too few rows to tell
    ],
)
def test_inlier_range_matches_reference_values(column, expected):
    assert_array_equal(find_inlier_ranges(np.array(column, dtype=float)[:, None])[:, 0], expected)


def test_standardizer_extrapolates_up_to_one_range_and_flags_repeated_sentinels():
    column = np.array([*range(101), *[999] * 5], dtype=float)
    clipped = np.minimum(column, 100)
    features = Standardizer().fit(column[:, None]).transform(np.array([[-50.0], [150], [999]]))
    assert_allclose(features[:, 0], (np.array([-50, 150, 100]) - clipped.mean()) / clipped.std())
    assert_array_equal(features[:, 1] > 0, [False, False, True])


@pytest.mark.parametrize("sentinel", [999, 999_999, -1e30])
@pytest.mark.parametrize("model", ["linear", "stack"])
def test_one_sentinel_does_not_move_the_doubly_robust_average(model, sentinel):
    X, w, y, _ = simulate_trial((0, 1), 1, row_count=400)
    X[:, 1] = 27 + 4 * X[:, 1]
    corrupted = X.copy()
    corrupted[7, 1] = sentinel
    learner = ConstantLearner(outcome_model=model)
    clean_ate, ate = (learner.fit(covariates, w, y, propensity=0.5).ate_ for covariates in (X, corrupted))
    assert ate == pytest.approx(clean_ate, abs=0.04)  # its standard error is 0.11


def iter_leaf_sizes(node):
    if "left_child" in node:
        yield from iter_leaf_sizes(node["left_child"])
        yield from iter_leaf_sizes(node["right_child"])
    else:
        yield node["leaf_count"]


@pytest.mark.parametrize(("build_model", "min_rows"), [(build_forest, 10), (build_boosting, 20)])
def test_heavy_rows_do_not_fill_a_leaf(build_model, min_rows):
    rng = np.random.RandomState(0)
    X, w = rng.normal(size=(2000, 3)), rng.binomial(1, 0.1, 2000).astype(float)
    learner = RLearner(build_model(), outcome_model="linear")
    trees = learner.fit(X, w, w * X[:, 0] + rng.normal(size=2000), propensity=0.1).effect_.estimator.booster_
    sizes = np.array(
        [size for tree in trees.dump_model()["tree_info"] for size in iter_leaf_sizes(tree["tree_structure"])]
    )
    assert np.mean(sizes < min_rows) < 0.02
    assert sizes.min() > 1


@pytest.mark.parametrize("shape", [(60, 4), (20, 50)])
@pytest.mark.parametrize("weighted", [False, True])
def test_ridge_agrees_with_scikit_learn(shape, weighted):
    rng = np.random.RandomState(0)
    X = rng.lognormal(size=shape)
    y, weights = X[:, 0] + 3 * rng.normal(size=len(X)), rng.uniform(0.2, 2, len(X)) if weighted else None
    fitted, expected = TunedRidge().fit(X, y, weights), RidgeCV(PENALTIES).fit(X, y, weights)
    assert fitted.alpha_ == expected.alpha_
    assert_allclose(fitted.predict(X + 1), expected.predict(X + 1))
    assert_allclose(TunedRidge((2.0,)).fit(X, y, weights).coef_, Ridge(2.0).fit(X, y, weights).coef_)


@pytest.mark.parametrize("learner_class", [DRLearner, RLearner])
def test_effects_on_a_binary_outcome_are_differences_of_probabilities(learner_class):
    rng = np.random.RandomState(0)
    X, w = rng.lognormal(size=(1000, 1)), rng.binomial(1, 0.5, 1000)
    y = rng.binomial(1, np.where(w, np.minimum(X[:, 0] / 4, 0.95), 0.05))
    effects = learner_class("linear", outcome_model="linear").fit(X, w, y, propensity=0.5).predict(X)
    assert effects.max() == 1  # the regression line passes 1 in the tail
    assert effects.min() >= -1


def test_a_study_bounds_effects_on_a_binary_outcome():
    rng = np.random.RandomState(0)
    train = Sample(rng.uniform(size=(50, 1)), np.arange(50) % 2.0, np.arange(50) % 2.0, binary=True)
    learner = IPWLearner("linear")  # with e = 0.25, the transformed outcomes are 0 and 4
    assert_array_equal(fit_candidate(learner, train, train.X[:3], {"e": np.full(50, 0.25)}), [[1, 1, 1]])


def test_default_first_stage_is_safe_under_a_propensity_that_is_not_logistic():
    draw = generators["hahn"].target(0, n=1400)
    sample = draw.sample
    effects = DRLearner("boosting").fit_sample(sample).predict_encoded(sample.X)
    assert compute_rms(effects - draw.truth.effect) < compute_rms(draw.truth.effect)  # better than predicting zero
