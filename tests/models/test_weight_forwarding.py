"""Row weights reach the predictors and the scorer of a meta-estimator, under any metadata routing configuration."""

import numpy as np
import pytest
from sklearn import config_context, get_config
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.feature_selection import RFE, RFECV
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from catebench.errors import NotApplicable
from catebench.learners import RLearner
from catebench.models.fitting import fit_model
from catebench.models.model import as_model
from catebench.types import Sample

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 2))
w = rng.integers(0, 2, 300).astype(float)
# Only a weighted scorer prefers the small penalty: the slope is 1 in the heavy rows and -1 in the others.
is_heavy = np.arange(300) % 3 == 0
y = np.where(is_heavy, 1, -1) * X[:, 0] + rng.normal(0, 0.1, 300)
weights = np.where(is_heavy, 2.98, 0.01)
ALPHAS = [1e6, 1.0]


def wrap_in_pipeline(estimator):
    return Pipeline([("identity", FunctionTransformer()), ("last", estimator)])


META_ESTIMATORS = [
    GridSearchCV(Ridge(), {"alpha": ALPHAS}),
    RandomizedSearchCV(wrap_in_pipeline(Ridge()), {"last__alpha": ALPHAS}, n_iter=2),
    GridSearchCV(wrap_in_pipeline(Ridge()), {"last__alpha": ALPHAS}, scoring="neg_mean_squared_error"),
    GridSearchCV(wrap_in_pipeline(Ridge()), {"last": [Ridge(1e6), wrap_in_pipeline(Ridge())]}),
    wrap_in_pipeline(GridSearchCV(wrap_in_pipeline(Ridge()), {"last__alpha": ALPHAS})),
    TransformedTargetRegressor(wrap_in_pipeline(Ridge())),
    VotingRegressor([("first", wrap_in_pipeline(Ridge())), ("second", Ridge()), ("third", "drop")]),
    RFE(Ridge(), n_features_to_select=2),
]


@pytest.mark.parametrize("estimator", META_ESTIMATORS)
@pytest.mark.parametrize("routing", [False, True])
def test_meta_estimator_equals_weighted_ridge(estimator, routing):
    original_repr = repr(estimator)
    with config_context(enable_metadata_routing=routing):
        predictions = fit_model(as_model(estimator), Sample(X, w, y), y, 0, weights=weights).predict(X)
        assert get_config()["enable_metadata_routing"] is routing
    np.testing.assert_allclose(predictions, Ridge().fit(X, y, weights).predict(X))
    assert repr(estimator) == original_repr


def test_stacking_forwards_weights():
    expected = StackingRegressor([("ridge", Ridge())], LinearRegression()).fit(X, y, sample_weight=weights).predict(X)
    model = as_model(StackingRegressor([("ridge", wrap_in_pipeline(Ridge()))], LinearRegression()))
    np.testing.assert_allclose(fit_model(model, Sample(X, w, y), y, 0, weights=weights).predict(X), expected)


@pytest.mark.parametrize(
    "name", ["linear", "lasso", "spline", "kernel_ridge", "knn", "tree", "mlp", "boosting", "stack"]
)
@pytest.mark.parametrize("probability", [False, True])
def test_routing_does_not_change_built_in_models(name, probability):
    predictions = []
    for routing in (False, True):
        with config_context(enable_metadata_routing=routing):
            sample = Sample(X, w, y, weights=weights)
            fitted = fit_model(as_model(name), sample, w if probability else y, 0, probability=probability)
            predictions.append(fitted.predict(X))
    np.testing.assert_array_equal(*predictions)


@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(make_pipeline(KNeighborsRegressor()), {}),
        GridSearchCV(wrap_in_pipeline(Ridge()), {"last": [Ridge(), KNeighborsRegressor()]}),
        VotingRegressor([("ridge", Ridge()), ("knn", KNeighborsRegressor())]),
        StackingRegressor([("ridge", Ridge())], KNeighborsRegressor()),
        CalibratedClassifierCV(KNeighborsClassifier()),
        RFECV(Ridge()),
    ],
)
def test_estimator_that_would_drop_weights_is_refused(estimator):
    with pytest.raises(NotApplicable, match="takes no row weights"):
        RLearner(model=estimator).fit(X, w, y)
