import pickle
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from catebench import models
from catebench.errors import NotApplicable, UserError
from catebench.learners import CausalMLLearner, EconMLLearner, TLearner

needs_econml = pytest.mark.skipif(not find_spec("econml"), reason="needs the extra econml")
needs_causalml = pytest.mark.skipif(not find_spec("causalml"), reason="needs the extra causalml")
DML = {"model_y": "linear", "model_t": "linear"}
DR = {"model_regression": "linear", "model_propensity": "linear"}


def make_econml_case(estimator, *expected, **params):
    learner = EconMLLearner("linear", estimator=estimator, params=params)
    return pytest.param(learner, *expected, marks=needs_econml, id=f"{estimator}({','.join(params)})")


def make_causalml_case(estimator, *expected, **params):
    learner = CausalMLLearner("linear", estimator=estimator, params=params)
    return pytest.param(learner, *expected, marks=needs_causalml, id=f"{estimator}({','.join(params)})")


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


RANDOM = [
    make_econml_case("CausalForestDML", **DML, n_estimators=20),
    make_econml_case("NonParamDML", model_final={"name": "forest", "n_estimators": 10}),
    make_econml_case("LinearDRLearner", **DR),
    make_causalml_case("BaseRRegressor", propensity_learner="linear"),
    make_causalml_case("BaseDRRegressor"),
    make_causalml_case("CausalRandomForestRegressor", n_estimators=10, min_samples_leaf=30, min_group_samples=5),
]


@pytest.mark.parametrize("learner", RANDOM)
def test_recovers_an_effect_with_text_and_missing_values(learner, mixed_type_data):
    assert (
        compute_rms(
            clone(learner).fit(*mixed_type_data.rows, propensity=0.5).predict(mixed_type_data.X)
            - mixed_type_data.effect
        )
        < 0.4
    )


@pytest.mark.parametrize("learner", RANDOM)
def test_predictions_depend_only_on_the_seed(learner, design):
    data = design(300)
    first, repeated, other = (
        clone(learner).set_params(random_state=seed).fit(*data.rows, propensity=0.5) for seed in (1, 1, 2)
    )
    assert_array_equal(first.predict(data.X), pickle.loads(pickle.dumps(repeated)).predict(data.X))
    assert not np.allclose(first.predict(data.X), other.predict(data.X))


@pytest.mark.parametrize(
    "learner",
    [make_econml_case("TLearner"), make_causalml_case("BaseTRegressor"), make_causalml_case("BaseTClassifier")],
)
def test_a_binary_outcome_gives_probabilities_and_not_labels(learner, design):
    data = design(binary=True)
    assert_allclose(learner.fit(*data.rows).predict(data.X), TLearner("linear").fit(*data.rows).predict(data.X))


@pytest.mark.parametrize(
    "learner", [make_causalml_case("UpliftTreeClassifier"), make_causalml_case("UpliftRandomForestClassifier")]
)
def test_uplift_trees_give_treated_minus_control(learner):
    random = np.random.RandomState(0)
    X, w = random.normal(size=(1000, 2)), random.randint(2, size=1000)
    y = random.uniform(size=1000) < 0.2 + 0.5 * w
    assert learner.fit(X, w, y).predict(X).mean() == pytest.approx(0.5, abs=0.1)
    with pytest.raises(NotApplicable, match="0 or 1"):
        learner.fit(X, w, X[:, 0])


@pytest.mark.parametrize(
    "learner", [make_econml_case("NonParamDML"), make_causalml_case("CausalTreeRegressor", max_depth=1)]
)
def test_weights_reach_the_estimator(learner):
    random = np.random.RandomState(0)
    X, w, heavy_mask = random.normal(size=(1000, 3)), random.randint(2, size=1000), np.arange(1000) % 2
    fitted = learner.fit(
        X, w, w * (1 + 2 * heavy_mask) + 0.2 * random.normal(size=1000), sample_weight=1 + 8 * heavy_mask
    )
    assert fitted.predict(X).mean() == pytest.approx(1 + 2 * 0.9, abs=0.2)  # 2 without the weights


@pytest.mark.parametrize(
    "learner",
    [
        make_econml_case("LinearDML", **DML),
        make_econml_case("LinearDRLearner", **DR),
        make_causalml_case("BaseRRegressor"),
    ],
)
def test_a_known_propensity_removes_confounding_that_the_covariates_cannot(learner, design):
    data = design(3000)
    X = data.X[:, 1:]
    assert learner.fit(X, data.w, data.y, propensity=data.e).predict(X).mean() == pytest.approx(1, abs=0.1)


@needs_econml
def test_econml_folds_do_not_split_clusters():
    cluster_sizes = []

    class Spy(LinearRegression):
        def fit(self, X, y, sample_weight=None):
            cluster_sizes.append(np.unique(X[:, 0], return_counts=True)[1])
            return super().fit(X, y, sample_weight)

    clusters, random = np.arange(200) // 5, np.random.RandomState(0)
    learner = EconMLLearner(params={**DML, "model_y": Spy()})
    learner.fit(clusters[:, None], random.randint(2, size=200), random.normal(size=200), clusters=clusters)
    assert len(cluster_sizes) >= 2
    assert set(np.concatenate(cluster_sizes)) == {5}


@pytest.mark.parametrize(
    ("learner", "given", "named"),
    [
        make_econml_case("TLearner", "sample_weight", "weights"),
        make_econml_case("TLearner", "clusters", "clusters"),
        make_econml_case("XLearner", "propensity", "propensity that varies"),
        make_causalml_case("BaseTRegressor", "sample_weight", "weights"),
        make_causalml_case("BaseRRegressor", "sample_weight", "weights"),
        make_causalml_case("BaseRRegressor", "clusters", "clusters"),
        make_causalml_case("BaseXRegressor", "propensity", "propensity that varies"),
    ],
)
def test_unsupported_data_feature_is_named_in_the_error(learner, given, named, design):
    data = design()
    with pytest.raises(NotApplicable, match=f"{learner.estimator} cannot take.*{named}"):
        learner.fit(*data.rows, **{given: data.e})


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        make_econml_case("CausalForest", "Did you mean 'CausalForestDML'"),
        make_econml_case("econml.dml.LinearDML", "Unknown EconML estimator"),
        make_econml_case("LinearDML", "use_ray is an execution option", use_ray=True),
        make_econml_case("CausalForestDML", "n_jobs is an execution option", n_jobs=2),
        make_econml_case("LinearDML", "is set from the data", discrete_treatment=False),
        make_econml_case("CausalForestDML", "Did you mean 'n_estimators'", n_estimator=4),
        make_econml_case("LinearDML", "Did you mean 'boosting'", model_y="bosting"),
        make_econml_case("LinearDML", "Unknown boosting parameter 'leaves'", model_y={"name": "boosting", "leaves": 2}),
        make_econml_case("LinearDML", "model_y.alpha must be a number", model_y={"name": "linear", "alpha": -1}),
        make_econml_case("LinearDML", "model_y.name must be text", model_y={"alpha": 1}),
        make_causalml_case("XGBTRegressor", "Unknown causalml estimator"),
        make_causalml_case("BaseRLearner", "cv_n_jobs is an execution option", cv_n_jobs=2),
    ],
)
def test_invalid_parameters_raise_before_any_fit(learner, message):
    with pytest.raises(UserError, match=message):
        learner.validate_parameters()


@needs_econml
def test_plugin_model_is_rejected_as_a_nested_model():
    models.register("mine")(lambda: LinearRegression())
    with pytest.raises(UserError, match="cannot name the plugin mine"):
        EconMLLearner(params={"model_y": "mine"}).validate_parameters()


@pytest.mark.parametrize(("learner", "module"), [(EconMLLearner, "econml.dml"), (CausalMLLearner, "causalml")])
def test_a_missing_extra_names_what_to_install(learner, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(NotApplicable, match=rf'pip install "\.\[{module.partition(".")[0]}\]"'):
        learner().validate_parameters()


@needs_econml
def test_wraps_a_constructed_estimator_without_modifying_it(design):
    from econml.dml import LinearDML
    from econml.metalearners import TLearner

    data = design()
    given = LinearDML(model_y=LinearRegression(), model_t=LogisticRegression(), discrete_treatment=True, random_state=1)
    wrapped = EconMLLearner(estimator=given).fit(*data.rows).predict(data.X)
    assert not hasattr(given, "_models_nuisance")
    assert_allclose(wrapped, given.fit(data.y, data.w, X=data.X).effect(data.X))
    with pytest.raises(NotApplicable, match="known propensity"):
        EconMLLearner(estimator=given).fit(*data.rows, propensity=0.5)
    with pytest.raises(UserError, match="class labels"):
        EconMLLearner(estimator=TLearner(models=LogisticRegression())).validate_parameters()
    unseeded = EconMLLearner(estimator=TLearner(models=RandomForestRegressor(3)))
    assert_array_equal(*(clone(unseeded).fit(*data.rows).predict(data.X) for _ in range(2)))


@needs_causalml
def test_causalml_preserves_global_state_in_a_fresh_process():
    script = """
import multiprocessing, threading, warnings, matplotlib, numpy as np
from catebench.learners import CausalMLLearner
def state():
    style = {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
    return style, list(warnings.filters), np.random.get_state()[1].tolist(), np.random.get_state()[2]
X = np.random.RandomState(0).normal(size=(60, 2))
before = state()
CausalMLLearner("linear").fit(X, np.arange(60) % 2, X[:, 0], propensity=0.5).predict(X)
assert state() == before
assert (multiprocessing.active_children(), threading.active_count()) == ([], 1)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


@needs_econml
@needs_causalml
def test_the_built_in_options_run_in_a_study(run):
    pool = run("learner=causal_forest,econml,causalml", "model=linear,tree", "replicates=1").candidates
    assert dict(zip(pool.candidate, pool.status, strict=True)) == dict.fromkeys(
        ["causal_forest", "econml", "causalml"], "ok"
    )
