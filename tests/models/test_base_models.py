import sys
from importlib.util import find_spec

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import scale

from catebench.config.compose import compose_study
from catebench.errors import NotApplicable, UserError
from catebench.models.fitting import fit_model
from catebench.models.model import build_model
from catebench.types import Sample

needs_xgboost = pytest.mark.skipif(not find_spec("xgboost"), reason="needs the extra xgboost")
SCALE_FREE = ["lasso", "spline", "kernel_ridge", "knn", "tree", "mlp"]
MODELS = [*SCALE_FREE, pytest.param("xgboost", marks=needs_xgboost)]


def fit_named_model(name, X, y, params=None, **options):
    return fit_model(build_model(name, params), Sample(X, np.zeros(len(y)), y), y, 0, **options)


def draw_data(n, columns=2):
    random = np.random.RandomState(0)
    return random.uniform(-2, 2, (n, columns)), random.normal(size=n), random.uniform(size=n)


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("name", MODELS)
def test_learns_a_mean(name):
    X, noise, _ = draw_data(900)
    mean = X[:, 0] + (0 if name == "lasso" else np.abs(X[:, 1]))
    assert (
        compute_rms(fit_named_model(name, X[:600], (mean + 0.2 * noise)[:600]).predict(X[600:]) - mean[600:])
        < 0.3 * mean.std()
    )


@pytest.mark.parametrize("name", SCALE_FREE)
def test_learns_a_probability(name):
    X, _, uniform = draw_data(1000)
    p = expit(1.5 * X[:, 0])
    params = {"min_samples_leaf": 60} if name == "tree" else {}  # the mean of a default leaf has an SD of 0.1
    predicted = fit_named_model(name, X, 1.0 * (uniform < p), params, probability=True).predict(X)
    assert compute_rms(predicted - p) < 0.12  # a constant has the error 0.33


@pytest.mark.parametrize("name", SCALE_FREE)
def test_predictions_are_invariant_to_units(name):
    X, noise, _ = draw_data(120)
    y, other_units = X[:, 0] + noise, X * [1e-9, 1e6] + [0, 1e7]
    converted = (fit_named_model(name, other_units, 1e-8 * y + 1e-6).predict(other_units) - 1e-6) * 1e8
    assert_allclose(converted, fit_named_model(name, X, y).predict(X), atol=1e-4)


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_row_weights_affect_the_fit(name, probability):
    X, _, _ = draw_data(300)
    X = np.repeat(X[:150], 2, axis=0)
    y = np.arange(300.0) % 2
    fitted = fit_named_model(name, X, y, weights=1 + 3 * y, probability=probability)
    assert fitted.predict(X).mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("rows", [2, 4, 21])
@pytest.mark.parametrize("name", MODELS)
def test_tiny_samples_and_constant_columns_give_finite_predictions(name, rows):
    X, _, _ = draw_data(rows)
    X[:, 1], y = 7, np.arange(rows) % 2.0
    for probability in (False, True):
        assert np.isfinite(fit_named_model(name, X, y, probability=probability).predict(X + 1)).all()
    assert_allclose(fit_named_model(name, X, np.full(rows, 3.0)).predict(X), 3)


def test_lasso_soft_thresholds_a_standardized_slope():
    X, noise, _ = draw_data(200, 1)
    x, y = scale(X[:, 0]), X[:, 0] + noise
    slope = (np.corrcoef(x, y)[0, 1] - 0.2) * y.std()
    assert_allclose(fit_named_model("lasso", X, y, {"alpha": 0.2}).predict(X), y.mean() + slope * x)


def test_kernel_ridge_is_exact_on_few_rows_and_bounded_on_many():
    X, y, _ = draw_data(400, 4)
    K = rbf_kernel(scale(X[:50]), gamma=1 / 8)
    system = np.block([[K + 0.5 * np.eye(50), np.ones((50, 1))], [np.ones(50), 0]])  # with a free intercept
    *dual, intercept = np.linalg.solve(system, np.r_[y[:50], 0])
    assert_allclose(
        fit_named_model("kernel_ridge", X[:50], y[:50], {"alpha": 0.5}).predict(X[:50]), K @ dual + intercept, 1e-5
    )
    assert fit_named_model("kernel_ridge", X, y).estimator[-1].coef_.shape == (300,)


def test_knn_agrees_with_scikit_learn():
    X, y, _ = draw_data(100)
    assert_allclose(fit_named_model("knn", X, y).predict(X), KNeighborsRegressor(10).fit(scale(X), y).predict(scale(X)))


def test_knn_is_unbiased_on_tied_rows_sorted_by_outcome():
    X, y = np.zeros((2500, 1)), np.linspace(0, 1, 2500)
    assert fit_named_model("knn", X, y).predict(X[:1]) == pytest.approx(0.5, abs=0.12)


@needs_xgboost
def test_xgboost_has_the_librarys_defaults():
    from xgboost import XGBRegressor

    X, y, _ = draw_data(100)
    assert_array_equal(fit_named_model("XGBRegressor", X, y).predict(X), XGBRegressor(n_jobs=1).fit(X, y).predict(X))


def test_missing_xgboost_names_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(NotApplicable, match=r'pip install "\.\[xgboost\]"'):
        build_model("xgboost")


@pytest.mark.parametrize("name", ["LGBMRegressor", "XGBRegressor"])
def test_other_libraries_class_names_take_only_safe_parameters(name):
    assert compose_study([f"model={name}", "+model.max_depth=3"]).scenarios[0].pool[0].model.params["max_depth"] == 3
    with pytest.raises(UserError, match="no key 'n_jobs'"):
        compose_study([f"model={name}", "+model.n_jobs=2"])


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("StackingRegressor", {}, "wraps other estimators"),
        ("RegressorChain", {}, "wraps other estimators"),
        ("SelfTrainingClassifier", {}, "wraps other estimators"),
        ("MultiTaskLasso", {}, "several targets"),
        ("CCA", {}, "several targets"),
        ("IsotonicRegression", {}, "table of covariates"),
        ("LinearSVC", {}, "no probabilities"),
        ("Rigde", {}, "Did you mean 'Ridge'"),
        ("Ridge", {"alpah": 1}, "Did you mean 'alpha'"),
        ("Ridge", {"alpha": -1}, "'alpha' parameter of Ridge must be"),
        ("ExtraTreesRegressor", {"n_jobs": 4}, "Use --jobs"),
    ],
)
def test_an_unsupported_scikit_learn_class_raises_with_the_reason(name, params, message):
    with pytest.raises(UserError, match=message):
        build_model(name, params)


def test_one_file_makes_a_pool_of_hundreds():
    assert len(compose_study(["model=boosting_grid"]).scenarios[0].pool) == 240
