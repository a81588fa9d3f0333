"""The logistic regression, LightGBM's trees, the encoder and the stack."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from catebench.models.encoding import Encoder, find_exclusive_indicators
from catebench.models.fitting import fit_model, fit_weighted, predict_mean
from catebench.models.linear import TunedLogistic, TunedRidge
from catebench.models.model import build_model
from catebench.models.stack import build_stack, solve_convex_weights
from catebench.models.trees import build_boosting, build_forest, build_lightgbm
from catebench.nuisances.cross_fitting import NuisanceSettings
from catebench.types import Sample


def draw_data(n, columns=3, seed=0):
    random = np.random.RandomState(seed)
    X = random.normal(size=(n, columns))
    return X, X[:, 0] + random.normal(size=n), 1.0 * (random.uniform(size=n) < expit(X[:, 0]))


def compute_rms(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("alpha", [0.01, 1, 100])
@pytest.mark.parametrize("weights", [None, np.linspace(0.2, 1.8, 200)], ids=["plain", "weighted"])
def test_logistic_agrees_with_scikit_learn(alpha, weights):
    X, _, y = draw_data(200)
    # Dividing the weights by alpha multiplies the penalty by it.
    expected = LogisticRegression(tol=1e-10).fit(X, y, (np.ones(200) if weights is None else weights) / alpha)
    assert_allclose(TunedLogistic((alpha,)).fit(X, y, weights).predict_proba(X), expected.predict_proba(X), atol=1e-4)


def test_logistic_tunes_as_exact_leave_one_out_does():
    X, _, y = draw_data(60, 5)
    exact = dict.fromkeys((0.1, 3.0, 100.0), 0.0)
    for alpha in exact:
        for row in range(60):
            left_out_fit = LogisticRegression().fit(
                np.delete(X, row, axis=0), np.delete(y, row), np.full(59, 1 / alpha)
            )
            exact[alpha] -= left_out_fit.predict_log_proba(X[[row]])[0, int(y[row])]
        approximate = log_loss(y, TunedLogistic((alpha,)).fit_leave_one_out(X, y), normalize=False)
        assert approximate == pytest.approx(exact[alpha], rel=0.01)
    assert TunedLogistic(tuple(exact)).fit(X, y).alpha_ == min(exact, key=exact.get)


def test_logistic_handles_separable_classes():
    X, _, _ = draw_data(50)
    assert_array_equal(TunedLogistic().fit(X, 1.0 * (X[:, 0] > 0)).predict(3 * np.eye(3)[:1] * [[1], [-1]]), [1, 0])


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_model_lightgbm_has_lightgbms_defaults():
    X, y, binary = draw_data(300)
    quiet = {"n_jobs": 1, "verbose": -1}
    assert_allclose(build_lightgbm().fit(X, y).predict(X), LGBMRegressor(**quiet).fit(X, y).predict(X), atol=1e-5)
    expected = LGBMClassifier(**quiet).fit(X, binary).predict_proba(X)
    assert_allclose(build_lightgbm(True).fit(X, binary).predict_proba(X), expected, atol=1e-9)


@pytest.mark.parametrize("rows", [2, 5, 15])
@pytest.mark.parametrize("model", [build_forest, build_boosting])
def test_trees_on_a_tiny_sample_predict_the_mean(model, rows):
    X, y, _ = draw_data(rows)
    assert_allclose(model().fit(X, y + 100).predict(X), y.mean() + 100, atol=1e-5)


def test_encoder_learns_categories_and_medians_from_the_fitted_rows_alone():
    nan = np.nan
    encode = Encoder(np.array([[1, 0, 5], [nan, 2, 6], [3, nan, 7], [9, 0, 8]]), categorical=(1,))
    # The two numbers, then the categories missing, 0 and 2, then whether the first number was missing.
    expected = [[3, 7, 0, 0, 1, 1], [4, 0, 0, 0, 0, 0], [4, 0, 1, 0, 0, 0]]
    assert_array_equal(encode(np.array([[nan, 2, nan], [4, 1, 0], [4, nan, 0]])), expected)


def test_encoder_passes_finite_numbers_through_and_imputes_an_empty_column():
    X = np.ones((2, 2))
    assert Encoder(X, ())(X) is X
    missing = np.full((2, 1), np.nan)
    assert_array_equal(Encoder(missing, ())(missing), [[0, 1], [0, 1]])


def test_convex_weights_match_reference_values():
    predictions = np.array([[0.0, 4], [0, 4]])
    assert_allclose(solve_convex_weights(predictions, np.array([0.0, 2])), [0.75, 0.25])
    assert_allclose(solve_convex_weights(predictions, np.array([0.0, 2]), np.array([1.0, 3])), [0.625, 0.375])
    assert_allclose(solve_convex_weights(predictions, np.array([9.0, 9])), [0, 1])


def test_stack_finds_a_curve_beside_a_constant_column():
    X, y, _ = draw_data(1500)
    mean, X[:, 2] = X[:, 0] + np.sin(2 * X[:, 1]), 7
    fitted = build_stack(random_state=0).fit(X[:1000], (y + mean - X[:, 0])[:1000])
    assert sum(weight for weight, _ in fitted.members_) == pytest.approx(1)
    assert compute_rms(fitted.predict(X[1000:]) - mean[1000:]) < 0.3  # a linear fit has the error 0.65


def test_stack_gives_probabilities():
    X, _, y = draw_data(1000)
    assert compute_rms(build_stack(True, random_state=0).fit(X, y).predict_proba(X)[:, 1] - expit(X[:, 0])) < 0.07


@pytest.mark.parametrize("classifier", [False, True])
def test_stack_follows_row_weights(classifier):
    X, y = draw_data(400)[0], np.arange(400) % 2.0
    fitted = build_stack(classifier, random_state=0).fit(X, y, 0.4 + 1.2 * y)
    assert fitted.predict(X).mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize(("rows", "constant"), [(2, False), (11, False), (12, True), (100, True)])
def test_stack_predicts_the_mean_where_there_is_nothing_to_learn(classifier, rows, constant):
    X, y = np.ones((rows, 2)) if constant else draw_data(rows)[0], np.arange(rows) % 2.0
    assert_allclose(build_stack(classifier, random_state=0).fit(X, y).predict(X), y.mean(), atol=1e-3)


@pytest.mark.parametrize("name", ["stack", "linear"])
def test_estimated_propensity_of_a_randomized_treatment_is_near_one_half(name):
    errors = []
    for seed in range(8):
        X, y, _ = draw_data(500, 6, seed)
        sample = Sample(X, np.random.RandomState(seed + 100).randint(2, size=500).astype(float), y)
        e = NuisanceSettings(None, build_model(name)).build_estimator("e").estimate_values(sample, "crossfit", seed)
        errors.append(compute_rms(e - 0.5))
    # One draw in fifty or so is imbalanced enough by chance that a sound model follows it a little past 0.06.
    assert compute_rms(np.array(errors)) < 0.04
    assert sorted(errors)[-2] < 0.06
    assert max(errors) < 0.08


@pytest.mark.parametrize("name", ["stack", "linear"])
@pytest.mark.parametrize("probability", [False, True])
def test_a_table_above_the_row_limits_is_fitted_accurately(name, probability, monkeypatch):
    for cap in ("stack._MAX_ROWS", "fitting._BLOCK_ROWS"):
        monkeypatch.setattr(f"catebench.models.{cap}", 1500)
    rng = np.random.RandomState(0)
    X = rng.normal(size=(4000, 3))
    X = X[X[:, 0].argsort()]  # so that the first rows are not representative
    mean = 1 / (1 + np.exp(-X[:, 0])) if probability else X[:, 0]
    y = rng.binomial(1, mean).astype(float) if probability else mean + rng.normal(0, 0.3, 4000)
    weights = rng.uniform(0.5, 1.5, 4000)
    # The stack's seed draws the sample, so its error is pooled over several.
    parameter_sets = [{"random_state": seed} for seed in range(4)] if name == "stack" else [{}]
    fits = [
        fit_weighted(build_model(name, params).get_estimator(probability), X, y, weights) for params in parameter_sets
    ]
    assert compute_rms(np.concatenate([predict_mean(fit, X) - mean for fit in fits])) < 0.05


def test_wide_logistic_regression_agrees_with_scikit_learn():
    X, _, y = draw_data(30, 200)
    expected = LogisticRegression(C=0.1, tol=1e-10).fit(X, y)
    assert_allclose(TunedLogistic((10.0,)).fit(X, y).predict_proba(X + 1), expected.predict_proba(X + 1), atol=1e-4)


@pytest.mark.parametrize("column_count", [3, 60])
def test_ridge_returns_its_leave_one_out_predictions(column_count):
    X, y, _ = draw_data(25, column_count)
    weights, ridge = np.linspace(0.5, 1.5, 25), TunedRidge((3.0, 30.0))
    predictions = ridge.fit_leave_one_out(X, y, weights)
    expected = cross_val_predict(Ridge(ridge.alpha_), X, y, cv=LeaveOneOut(), params={"sample_weight": weights})
    assert_allclose(predictions, expected)


def test_exclusive_indicators_are_the_longest_run_without_two_ones_in_a_row():
    X = np.column_stack([np.arange(6) / 5, np.eye(2)[[0, 1, 0, 1, 0, 1]], np.eye(4)[[0, 0, 1, 2, 3, 3]]])
    assert_array_equal(find_exclusive_indicators(X, np.ones(7, dtype=bool)), [3, 4, 5, 6])
    assert_array_equal(find_exclusive_indicators(X, np.arange(7) != 4), [3, 5, 6])
    assert not len(find_exclusive_indicators(X, np.arange(7) == 0))


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize(("row_count", "column_count"), [(600, 3), (120, 25)])
def test_stack_with_many_levels_equals_the_stack_on_dense_indicators(monkeypatch, classifier, row_count, column_count):
    random = np.random.RandomState(0)
    X, y, _ = draw_data(row_count + 100, column_count)
    codes = np.where(random.uniform(size=len(y)) < 0.2, 0, random.randint(100, size=len(y)))
    y = y + np.sin(3 * X[:, 1]) + 2 * random.normal(size=100)[codes]
    X = np.column_stack([X, np.eye(100)[codes]])
    rows = X[100:], (1.0 * (y > 0) if classifier else y)[100:], random.uniform(0.5, 1.5, row_count)

    def predict_members():
        stack = build_stack(classifier, random_state=0)
        held_out = stack.cross_validate_members(*rows, [np.arange(30)])
        return np.r_[held_out.ravel(), predict_mean(stack.fit(*rows), X[:100])]

    predictions = predict_members()
    monkeypatch.setattr("catebench.models.stack._MAX_DENSE_LEVELS", X.shape[1])
    assert_allclose(predictions, predict_members(), atol=1e-6)


def test_predictions_in_blocks_keep_each_rows_treatment(monkeypatch):
    X, y, w = draw_data(100)
    fitted = fit_model(build_model("linear", {}), Sample(X, w, y + w), y + w, 0, treatment_as="interactions")
    expected = fitted.predict(X, w)
    monkeypatch.setattr("catebench.models.fitting._BLOCK_ROWS", 30)
    assert_allclose(fitted.predict(X, w), expected)
