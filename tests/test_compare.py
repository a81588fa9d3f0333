"""`compare` on estimators, and the sentences of the verdict."""

import pickle

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, Ridge

import catebench
from catebench import UserError
from catebench.learners import TLearner
from catebench.learners.adapters.instances import is_fitted, predict_fitted
from catebench.report.verdict_text import describe_verdict

FAST_OPTIONS = {"nuisance": "linear", "replicates": 1, "jobs": 0, "metrics": ["dr"]}


def make_arrays(seed=0, column_count=2, effect=0.5, slope=1.0):
    rng = np.random.RandomState(seed)
    X, w = rng.normal(size=(600, column_count)), rng.binomial(1, 0.5, 600)
    return X, w, X[:, 0] + w * (effect + slope * X[:, 0]) + rng.normal(size=600)


class LeastSquaresTLearner:
    def fit(self, X, w, y):
        self.training_values = X[:, 0]
        self.models = [LinearRegression().fit(X[w == arm], y[w == arm]) for arm in (0, 1)]
        return self

    def predict(self, X):
        assert not np.isin(X[:, 0], self.training_values).any()
        return self.models[1].predict(X) - self.models[0].predict(X)


@pytest.mark.parametrize("seed", range(3))
def test_cross_fitted_estimators_find_no_heterogeneity_in_constant_effect(seed):
    models = {"built_in": TLearner("linear"), "custom": LeastSquaresTLearner}
    results = catebench.compare(models, *make_arrays(seed, 20, slope=0), propensity=0.5, **FAST_OPTIONS)
    assert not results.claims[["heterogeneity", "beats_constant"]].any(axis=None)


def test_only_external_predictions_are_suspected_of_being_in_sample():
    X, w, y = make_arrays(slope=2.0)
    models = {"cross_fitted": TLearner(Ridge(alpha=500)), "array": 0.5 + 0.5 * X[:, 0]}
    results = catebench.compare(models, X, w, y, propensity=0.5, **FAST_OPTIONS)
    assert (results.verdict["slope_low"] > 1.5).all()
    assert results.verdict.dropna(subset="note")["candidate"].tolist() == ["array"]
    assert results.claims[["leader", "beats_constant_by"]].iloc[0].tolist() == ["cross_fitted"] * 2


def test_fitted_estimator_matches_its_predictions_and_inputs_are_not_modified():
    fitted, (X, w, y) = TLearner("linear").fit(*make_arrays(1)), make_arrays()
    models = {"fitted": fitted, "array": fitted.predict(X), "unfitted": TLearner("linear")}
    before = pickle.dumps(models)
    scores = catebench.compare(models, X, w, y, **FAST_OPTIONS).verdict.set_index("candidate")["score"]
    assert scores["fitted"] == pytest.approx(scores["array"])
    assert scores["fitted"] != scores["unfitted"]
    assert pickle.dumps(models) == before


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (LeastSquaresTLearner(), {}, "whether 'model' is fitted"),
        (LinearRegression(), {}, "outcomes, not effects"),
        (LeastSquaresTLearner, {"weights": np.arange(1, 601)}, "no sample_weight"),
        (TLearner("linear"), {"folds": 1}, "folds"),
    ],
)
def test_unusable_estimator_is_rejected(estimator, options, message):
    with pytest.raises(UserError, match=message):
        catebench.compare(estimator, *make_arrays(), **options, **FAST_OPTIONS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "class_name", "arguments"),
    [
        ("econml.metalearners", "TLearner", {"models": LinearRegression()}),
        ("econml.dml", "LinearDML", {"model_y": LinearRegression(), "model_t": LinearRegression()}),
        ("causalml.inference.meta", "BaseTRegressor", {"learner": LinearRegression()}),
        ("causalml.inference.tree", "CausalTreeRegressor", {"max_depth": 2}),
    ],
)
def test_library_estimator_is_cross_fitted_unless_fitted(module, class_name, arguments):
    estimator, (X, w, y) = getattr(pytest.importorskip(module), class_name)(**arguments), make_arrays()
    assert catebench.compare(estimator, X, w, y, **FAST_OPTIONS).claims["heterogeneity"].all()
    assert not is_fitted("model", estimator)
    if module.startswith("econml"):
        estimator.fit(y, w, X=X)
    else:
        estimator.fit(X=X, treatment=w, y=y)
    assert is_fitted("model", estimator)
    assert np.corrcoef(predict_fitted(estimator, X, None), X[:, 0])[0, 1] > 0.7


def test_verdict_opens_with_ate_and_names_influential_row():
    X, w, y = make_arrays()
    y[41] = 1000
    results = catebench.compare(X[:, 0], X, w, y, propensity=0.5, **FAST_OPTIONS)
    sentences = describe_verdict(results, results.diagnostics["data"].item())
    assert sentences[0].startswith("Average effect")
    assert sentences[1].startswith("Recommended: model_0")
    assert "\n  The row at position 41 (from 0) " in repr(results)


@pytest.mark.filterwarnings("ignore")
def test_slope_autoc_and_qini_match_drtester(monkeypatch):
    validate = pytest.importorskip("econml.validate")
    from catebench.evaluation.verdict import collector
    from catebench.metrics.losses import compute_dr_scores

    captured, compute_qini = [], collector.compute_qini

    def capture_scores(effects, sample, nuisances):
        captured.append((effects[0], compute_dr_scores(sample, nuisances)))
        return compute_qini(effects, sample, nuisances)

    monkeypatch.setattr(collector, "compute_qini", capture_scores)
    X, w, y = make_arrays()
    row = catebench.compare(X[:, 0], X, w, y, propensity=0.5, **FAST_OPTIONS).verdict.iloc[0]
    effects, scores = captured[0]
    tester = validate.DRTester(model_regression=None, model_propensity=None, cate=None)
    tester.treatments, tester.n_treat, tester.dr_val_ = np.array([0, 1]), 1, scores[:, None]
    tester.cate_preds_train_ = tester.cate_preds_val_ = effects[:, None]
    # DRTester's default grid spans percentiles 5 to 95, which truncates the areas.
    percentiles = np.linspace(0, 100, 601)
    expected = {"slope": tester.evaluate_blp()}
    for key, metric in (("autoc", "toc"), ("qini", "qini")):
        expected[key] = tester.evaluate_uplift(X, X, percentiles=percentiles, metric=metric, n_bootstrap=10)
    # DRTester's errors treat the rank weights as fixed. The verdict's include their estimation, as a bootstrap does.
    rank_weights = {"autoc": np.cumsum(1 / np.arange(600, 0, -1)), "qini": np.arange(600) / 600}
    rank_weights = {key: weights - weights.mean() for key, weights in rank_weights.items()}
    sorted_scores = scores[np.argsort(effects)] - scores.mean()
    resamples = sorted_scores[np.sort(np.random.RandomState(0).randint(600, size=(2000, 600)))]
    for key, result in expected.items():
        standard_error = (row[f"{key}_high"] - row[f"{key}_low"]) / (2 * 1.968)
        assert row[key] == pytest.approx(result.params[0], rel=1e-6)
        if key == "slope":  # DRTester's error assumes homoscedasticity
            assert standard_error == pytest.approx(result.errs[0], rel=0.05)
        else:
            assert result.errs[0] == pytest.approx(np.std(sorted_scores * rank_weights[key]) / np.sqrt(600), rel=0.01)
            assert standard_error == pytest.approx(np.std(resamples @ rank_weights[key] / 600), rel=0.05)
