"""Every class that an adapter accepts recovers a known effect on one core, or is skipped with a listed reason."""

import threading
from importlib.util import find_spec
from multiprocessing.process import BaseProcess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

from catebench.errors import NotApplicable, UserError
from catebench.learners import CausalMLLearner, EconMLLearner

needs_econml = pytest.mark.skipif(not find_spec("econml"), reason="needs the extra econml")
needs_causalml = pytest.mark.skipif(not find_spec("causalml"), reason="needs the extra causalml")

pytestmark = pytest.mark.filterwarnings(
    "ignore:The number of features in the final model",
    "ignore:The final model has a nonzero intercept",
    "ignore:Could not generate out-of-bag predictions",
    "ignore::FutureWarning:sklearn.linear_model._logistic",  # causalml's default propensity model
)

ADAPTERS = {"econml": EconMLLearner, "causalml": CausalMLLearner}
ADAPTER_CLASSES = [
    (library, name) for library, adapter in ADAPTERS.items() if find_spec(library) for name in adapter().get_classes()
]
EFFECTS = {"continuous": 2.0, "binary": 0.25}
TOLERANCES = {"continuous": 0.15, "binary": 0.07}

# Faster replacements for the libraries' grid searches and large forests. All other parameters keep their defaults.
DML_MODELS = {"model_y": "linear", "model_t": "linear"}
DR_MODELS = {"model_regression": "linear", "model_propensity": "linear"}
ORTHOGONAL_FOREST = {"n_trees": 4, "max_depth": 1, "model_Y": "linear"}
FAST_PARAMETERS = {
    **dict.fromkeys(["LinearDML", "SparseLinearDML", "KernelDML"], DML_MODELS),
    **dict.fromkeys(["DRLearner", "LinearDRLearner", "SparseLinearDRLearner"], DR_MODELS),
    "CausalForestDML": DML_MODELS | {"n_estimators": 12},
    "ForestDRLearner": DR_MODELS | {"n_estimators": 12},
    "DMLOrthoForest": ORTHOGONAL_FOREST | {"model_T": "linear"},
    "DROrthoForest": ORTHOGONAL_FOREST | {"propensity_model": "linear"},
    "CausalRandomForestRegressor": {"n_estimators": 10},
    **{name: {"propensity_learner": "linear"} for name in ["BaseRLearner", "BaseRClassifier"]},
}

REQUIRE_BINARY_OUTCOME = {
    ("causalml", "BaseSClassifier"),
    ("causalml", "BaseTClassifier"),
    ("causalml", "BaseXClassifier"),
    ("causalml", "BaseRClassifier"),
    ("causalml", "BaseDRClassifier"),
    ("causalml", "UpliftTreeClassifier"),
    ("causalml", "UpliftRandomForestClassifier"),
}
REQUIRE_CONSTANT_PROPENSITY = {
    ("econml", "XLearner"),
    ("econml", "DomainAdaptationLearner"),
    ("econml", "DMLOrthoForest"),
    ("econml", "DROrthoForest"),
    ("causalml", "BaseXLearner"),
    ("causalml", "BaseXRegressor"),
    ("causalml", "BaseXClassifier"),
}


def simulate_data(design, outcome, row_count=4000):
    """Return X, w, y and the known propensity, if any. X[:, 0] raises both the baseline and the propensity."""
    random = np.random.RandomState(0)
    X = random.uniform(-1, 1, (row_count, 2))
    if design == "stratified":
        X[:, 0] = np.sign(X[:, 0])
        propensity = 0.5 + 0.3 * X[:, 0]
    else:
        propensity = expit(2 * X[:, 0])
    w = random.binomial(1, propensity)
    if outcome == "binary":
        y = random.binomial(1, 0.35 + 0.3 * X[:, 0] + EFFECTS[outcome] * w)
    else:
        y = 1.5 * X[:, 0] + EFFECTS[outcome] * w + random.normal(0, 0.5, row_count)
    return X, w, y, propensity if design == "stratified" else None


def get_expected_skip_reason(library, name, design, outcome):
    if outcome == "continuous" and (library, name) in REQUIRE_BINARY_OUTCOME:
        return f"{name} needs an outcome that is 0 or 1"
    if design == "stratified" and (library, name) in REQUIRE_CONSTANT_PROPENSITY:
        return f"{name} cannot take a known propensity that varies by row"
    return None


@pytest.fixture(autouse=True)
def single_core(monkeypatch):
    """Fail any test of this module that starts a thread or a process."""

    def reject_start(worker):
        pytest.fail(f"The estimator started {worker!r}.")

    monkeypatch.setattr(threading.Thread, "start", reject_start)
    monkeypatch.setattr(BaseProcess, "start", reject_start)


@pytest.mark.parametrize("outcome", EFFECTS)
@pytest.mark.parametrize("design", ["confounded", "stratified"])
@pytest.mark.parametrize(("library", "name"), ADAPTER_CLASSES)
def test_every_class_recovers_the_effect_or_has_an_expected_skip(library, name, design, outcome):
    X, w, y, propensity = simulate_data(design, outcome)
    assert y[w == 1].mean() - y[w == 0].mean() > EFFECTS[outcome] + 2 * TOLERANCES[outcome]
    learner = ADAPTERS[library](estimator=name, params=FAST_PARAMETERS.get(name))
    if skip_reason := get_expected_skip_reason(library, name, design, outcome):
        with pytest.raises(NotApplicable, match=skip_reason):
            learner.fit(X, w, y, propensity=propensity)
        return
    # An orthogonal forest refits its nuisances for each predicted row.
    effects = learner.fit(X, w, y, propensity=propensity).predict(X[:20] if "OrthoForest" in name else X)
    assert effects.mean() == pytest.approx(EFFECTS[outcome], abs=TOLERANCES[outcome])


@needs_econml
@needs_causalml
def test_the_expected_skips_name_accepted_classes():
    assert set(ADAPTER_CLASSES) > REQUIRE_BINARY_OUTCOME | REQUIRE_CONSTANT_PROPENSITY


@needs_econml
@pytest.mark.parametrize("propensity", [None, 0.5])
@pytest.mark.parametrize("final_model", [None, "linear", "lasso", "Ridge", {"name": "linear", "alpha": 1.0}], ids=str)
def test_dml_recovers_an_effect_that_is_linear_in_a_year(final_model, propensity):
    random = np.random.RandomState(0)
    X = np.column_stack([random.randint(2000, 2021, 1000), random.lognormal(size=1000)])
    w, expected = random.randint(2, size=1000), 2 + 0.2 * (X[:, 0] - 2010)
    y = (w - 0.5) * expected + random.normal(0, 0.2, 1000)
    learner = EconMLLearner(estimator="DML", params={"model_y": "linear", "model_final": final_model})
    errors = learner.fit(X, w, y, propensity=propensity).predict(X) - expected
    assert np.sqrt(np.mean(errors**2)) < 0.1


@needs_econml
@pytest.mark.parametrize("final_model", ["boosting", "forest", "tree", "spline", "knn", "SVR", "PoissonRegressor"])
def test_dml_rejects_a_nonlinear_final_model_before_fitting(final_model):
    with pytest.raises(UserError, match=f"linear model_final, and {final_model} is not linear.*NonParamDML"):
        EconMLLearner(estimator="DML", params={"model_final": final_model}).validate_parameters()


@needs_econml
def test_dml_rejects_a_final_model_that_is_nonlinear_only_on_a_large_sample():
    final_model = {"name": "DecisionTreeRegressor", "min_samples_leaf": 500}
    learner = EconMLLearner("linear", estimator="DML", params={"model_final": final_model})
    with pytest.raises(UserError, match="linear model_final"):
        learner.fit(*simulate_data("confounded", "continuous")[:3])


@needs_econml
def test_a_constructed_dml_requires_a_linear_final_model():
    from econml.dml import DML

    X, w, y, _ = simulate_data("confounded", "continuous")
    arguments = {"model_y": LinearRegression(), "model_t": LogisticRegression(), "discrete_treatment": True}
    with pytest.raises(UserError, match="RandomForestRegressor is not linear"):
        EconMLLearner(estimator=DML(**arguments, model_final=RandomForestRegressor(3))).validate_parameters()
    estimator = DML(**arguments, model_final=Lasso(1e-4, fit_intercept=False), featurizer=PolynomialFeatures())
    assert EconMLLearner(estimator=estimator).fit(X, w, y).predict(X).mean() == pytest.approx(2, abs=0.1)


@needs_econml
def test_a_constructed_estimator_and_its_nested_models_use_one_core():
    from econml.dml import CausalForestDML

    X, w, y, _ = simulate_data("confounded", "continuous", 300)
    estimator = CausalForestDML(
        model_y=RandomForestRegressor(4, n_jobs=2),
        model_t=LogisticRegression(),
        discrete_treatment=True,
        n_estimators=8,
        n_jobs=2,
    )
    EconMLLearner(estimator=estimator).fit(X, w, y).predict(X)
    assert estimator.n_jobs == 2


@needs_causalml
@pytest.mark.parametrize(
    "name",
    ["CausalTreeRegressor", "CausalRandomForestRegressor", "UpliftTreeClassifier", "UpliftRandomForestClassifier"],
)
def test_a_tree_combines_row_weights_with_the_propensity_of_an_unobserved_stratum(name):
    random = np.random.RandomState(0)
    stratum, responder = random.randint(2, size=(2, 8000))
    X, propensity = random.normal(size=(8000, 2)), 0.2 + 0.6 * stratum
    w = random.binomial(1, propensity)
    y = random.binomial(1, 0.05 + 0.4 * stratum + 0.5 * responder * w)
    learner = CausalMLLearner(estimator=name, params=FAST_PARAMETERS.get(name))
    learner.fit(X, w, y, propensity=propensity, sample_weight=1 + 8 * responder)
    # The effect is 0.25 without the row weights, and the contrast is 0.69 without the propensity.
    assert learner.predict(X).mean() == pytest.approx(0.5 * 0.9, abs=0.06)


@needs_causalml
def test_a_tree_is_unweighted_under_a_constant_known_propensity():
    X, w, y, _ = simulate_data("confounded", "continuous", 1000)
    learner = CausalMLLearner(estimator="CausalTreeRegressor", params={"random_state": 1})
    expected = learner.get_classes()["CausalTreeRegressor"](random_state=1).fit(X=X, treatment=w, y=y).predict(X)
    assert_array_equal(learner.fit(X, w, y, propensity=0.5).predict(X), expected)


@needs_causalml
def test_the_causalml_dr_learner_does_not_clip_a_known_propensity():
    w = (np.arange(3000) % 100 == 0).astype(int)
    # With outcome models that predict 0, the pseudo-outcome is w y / 0.01, whose mean is 2. Clipping at 0.02 gives 1.
    zero_model = {"name": "DummyRegressor", "strategy": "constant", "constant": 0}
    params = {"learner": zero_model, "treatment_effect_learner": "DummyRegressor"}
    X = np.random.RandomState(0).normal(size=(3000, 2))
    learner = CausalMLLearner(estimator="BaseDRRegressor", params=params).fit(X, w, 2.0 * w, propensity=0.01)
    assert_allclose(learner.predict(X), 2)
