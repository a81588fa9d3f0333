"""The same learners on the same base models, as EconML and causalml compute them."""

import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVR

from catebench.learners import CausalMLLearner, DomainAdaptationLearner, SLearner, TLearner, XLearner


def build_quadratic_model():
    return make_pipeline(PolynomialFeatures(), LinearRegression())


def build_learner(name):
    # On least squares the X-learner equals the T-learner, so it gets another model.
    two_stage = {"propensity_model": LogisticRegression(), "clip": 0}
    return {
        "S": SLearner(build_quadratic_model()),
        "T": TLearner(build_quadratic_model()),
        "X": XLearner(SVR(tol=1e-9), **two_stage),
        "DomainAdaptation": DomainAdaptationLearner(build_quadratic_model(), **two_stage),
    }[name]


@pytest.mark.parametrize("name", ["S", "T", "X", "DomainAdaptation"])
def test_agrees_with_econml(name, design):
    library = pytest.importorskip("econml.metalearners", reason="needs the extra econml")
    data, model = design(), build_learner(name).model
    arguments = {"S": ["overall_model"], "DomainAdaptation": ["models", "final_models"]}.get(name, ["models"])
    reference = getattr(library, f"{name}Learner")(**dict.fromkeys(arguments, model)).fit(data.y, data.w, X=data.X)
    assert_allclose(build_learner(name).fit(*data.rows).predict(data.X), reference.effect(data.X), atol=1e-5)


@pytest.mark.parametrize("name", ["S", "T", "X"])
def test_agrees_with_causalml(name, design):
    pytest.importorskip("causalml", reason="needs the extra causalml")
    data = design()
    reference = CausalMLLearner().get_classes()[f"Base{name}Regressor"](build_learner(name).model)
    expected = reference.fit_predict(X=data.X, treatment=data.w, y=data.y, p=data.e).ravel()
    fitted = build_learner(name).fit(*data.rows, propensity=data.e)
    assert_allclose(fitted.predict(data.X, propensity=data.e), expected, atol=1e-5)
