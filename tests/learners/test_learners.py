import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from catebench.config.compose import compose_study
from catebench.errors import NotApplicable, UserError
from catebench.learners import ConstantLearner, DomainAdaptationLearner, RLearner, TwoStageLearner, ZeroLearner
from catebench.registry import learners
from catebench.runner.trials import make_trial
from catebench.types import Nuisances, Sample

FLEXIBLE = ["s_interactions", "t", "x", "dr", "r", "ra", "ipw", "u", "domain_adaptation"]
CONSTANT_EFFECT = ["s", "projected_s", "constant"]  # on a linear model
ALL = [*FLEXIBLE, *CONSTANT_EFFECT, "zero"]


def build_learner(name, model="linear", **params):
    learner = learners[name].target
    first_stage = {"outcome_model": "linear", "propensity_model": "linear"}
    return learner(model, **(first_stage if issubclass(learner, TwoStageLearner) else {}) | params)


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("name", FLEXIBLE + CONSTANT_EFFECT)
def test_recovers_a_known_effect_despite_confounding(name, design):
    data = design(6000, slope=float(name in FLEXIBLE))
    assert data.y[data.w == 1].mean() - data.y[data.w == 0].mean() > 1.6  # the average effect is 1
    learner = build_learner(name)
    if name == "u":  # error in m enters it at first order, and m holds the product of the propensity and the effect
        learner.set_params(outcome_model=make_pipeline(PolynomialFeatures(), LinearRegression()))
    assert compute_rms(learner.fit(*data.rows).predict(data.X) - data.effect) < (0.15 if name == "ipw" else 0.05)


@pytest.mark.parametrize(
    ("params", "shift", "message"),
    [({"clip": 0.7}, 0, "clip must be.*below 0.5"), ({"folds": 1}, 0, "folds must be"), ({}, 1, "control as 0")],
)
def test_invalid_input_raises_outside_a_study(design, params, shift, message):
    X, w, y = design().rows
    with pytest.raises(UserError, match=message):
        build_learner("dr", **{"folds": np.int64(2), **params}).fit(X, w + shift, y)


@pytest.mark.parametrize("name", ["s", "projected_s"])
def test_s_learners_recover_a_heterogeneous_effect_with_trees(name, design):
    data = design(2000)
    assert (
        compute_rms(build_learner(name, "boosting").fit(*data.rows).predict(data.X) - data.effect) < 0.2
    )  # constant: 0.58


@pytest.mark.parametrize("name", FLEXIBLE + CONSTANT_EFFECT)
def test_a_binary_outcome_gives_a_risk_difference(name, design):
    data = design(6000, binary=True)
    assert build_learner(name).fit(*data.rows).predict(data.X).mean() == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    ("name", "target"),
    [("ra", [2, 0]), ("ipw", [12, -8 / 3]), ("u", [2, -2]), ("r", [2, -2]), ("dr", [5, -1 / 3])],
)
def test_pseudo_outcomes_match_reference_values(name, target):
    sample = Sample(np.zeros((2, 1)), w=np.array([1.0, 0]), y=np.array([3.0, 2]))
    known = Nuisances({key: np.full(2, value) for key, value in {"mu0": 1, "mu1": 2, "m": 1.5, "e": 0.25}.items()})
    assert_allclose(build_learner(name).pseudo_outcome(sample, known), target)


def test_r_learner_minimizes_the_weighted_r_loss(design):
    data = design()
    m, weights = data.X[:, 0], np.random.RandomState(1).uniform(0.2, 3, 400)
    learner = RLearner(LinearRegression())
    learner.fit_effect(Sample(*data.rows, weights=weights), Nuisances(m=m, e=data.e))
    basis = np.column_stack([np.ones(400), data.X])
    Z = basis * (data.w - data.e)[:, None]
    beta = np.linalg.solve(Z.T @ (weights[:, None] * Z), Z.T @ (weights * (data.y - m)))
    assert_allclose(learner.predict_effect(data.X, Nuisances()), basis @ beta)


def test_constant_is_the_weighted_mean_of_the_doubly_robust_score():
    sample = Sample(np.zeros((2, 1)), w=np.array([1.0, 0]), y=np.array([3.0, 2]), weights=np.array([1.0, 3]))
    learner = ConstantLearner()
    learner.fit_effect(sample, Nuisances(mu0=np.ones(2), mu1=np.full(2, 2.0), e=np.full(2, 0.25)))
    assert_allclose(learner.predict_effect(np.zeros((3, 1)), Nuisances()), [1, 1, 1])  # (5 - 3 / 3) / 4


@pytest.mark.parametrize("learner", [ConstantLearner(outcome_model=DummyRegressor()), learners["dr"].target("linear")])
def test_a_correct_propensity_compensates_for_a_misspecified_outcome_model(learner, design):
    data = design(6000)
    fitted = clone(learner).set_params(outcome_model=DummyRegressor()).fit(*data.rows, propensity=data.e)
    assert fitted.predict(data.X).mean() == pytest.approx(1, abs=0.1)


def test_zero_predicts_zero(design):
    assert_array_equal(ZeroLearner().fit(*design().rows).predict(np.ones((2, 3))), [0, 0])


def test_baselines_appear_once_in_a_pool(run):
    pool = run("learner=zero,constant,t", "model=linear,tree", "replicates=1").candidates
    assert sorted(pool.candidate) == ["constant", "t/linear", "t/tree", "zero"]


@pytest.mark.parametrize("learner", [RLearner, DomainAdaptationLearner])
def test_a_weighted_learner_refuses_a_model_without_weights(learner, design):
    with pytest.raises(NotApplicable, match="takes no row weights"):
        learner(KNeighborsRegressor()).fit(*design().rows)


@pytest.mark.parametrize("name", ALL)
def test_clones_and_pickles_predict_the_same_and_inputs_are_unchanged(name, design):
    data, model = design(), LinearRegression()
    fitted = build_learner(name, model, random_state=3).fit(*data.rows)
    expected = fitted.predict(data.X)
    assert_array_equal(clone(fitted).fit(*data.rows).predict(data.X), expected)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(data.X), expected)
    assert vars(model) == vars(LinearRegression())
    for passed, original in zip(data.rows, design().rows, strict=True):
        assert_array_equal(passed, original)
        assert passed.flags.writeable


@pytest.mark.parametrize("name", [*FLEXIBLE, "s", "projected_s"])
def test_accepts_a_dataframe_with_text_and_missing_values(name, mixed_type_data):
    assert (
        compute_rms(
            build_learner(name, "tree").fit(*mixed_type_data.rows).predict(mixed_type_data.X) - mixed_type_data.effect
        )
        < 0.35
    )  # constant: 0.94


def test_a_standalone_fit_equals_the_fit_in_a_study(run, small):
    overrides = [f"learner={','.join(ALL)}", "model=lasso", "replicates=1", "seed=4"]
    study = compose_study([*small, *overrides])
    trial = make_trial(study, study.scenarios[0], 4)
    train, test = trial.train.sample, trial.parts[-1]
    in_study = run(*overrides).candidates.set_index("learner").root_pehe
    for name in ALL:
        standalone = build_learner(name, "lasso", random_state=4).fit(train.X, train.w, train.y).predict(test.sample.X)
        assert compute_rms(standalone - test.truth.effect) == pytest.approx(in_study[name], rel=1e-9), name
