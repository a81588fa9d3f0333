"""A pipeline that selects or encodes columns gets the user's columns. Expected values come from direct fits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, PolynomialFeatures, StandardScaler

from catebench import learners
from catebench.data.real import load_file
from catebench.data.validation import as_sample
from catebench.errors import NotApplicable
from catebench.learners.adapters.wrapper import wrap_estimator
from catebench.models.encoding import get_schema, restore_columns
from catebench.runner.components import ComponentFactory
from catebench.runner.planner import TaskIndex

ROW_COUNT = 400
rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "city": rng.choice(["Paris", "New York", "ROME"], ROW_COUNT),
        "age": np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(size=ROW_COUNT)),
        "smoker": rng.choice(["Yes", "No"], ROW_COUNT),
        "visits": rng.poisson(3, ROW_COUNT),
    }
)
w = rng.integers(0, 2, ROW_COUNT)
EFFECT = 1 + 2 * (X["city"] == "Paris").to_numpy()
y = X["age"].fillna(0).to_numpy() + w * EFFECT + rng.normal(0, 0.1, ROW_COUNT)


def build_selector(text=("city",), numbers=("age",)):
    text, numbers = (list(columns) if isinstance(columns, tuple) else columns for columns in (text, numbers))
    encoder = OneHotEncoder(sparse_output=False)
    return make_column_transformer((encoder, text), (SimpleImputer(strategy="constant", fill_value=-0.2), numbers))


class NamedFeatures(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return pd.DataFrame({"is_paris": X["city"] == "Paris", "age": X["age"].fillna(-0.2)})


def predict_t_learner(model, X):
    control, treated = (clone(model).fit(X[w == arm], y[w == arm]).predict(X) for arm in (0, 1))
    return treated - control


FIRST_STEPS = {
    "name": build_selector(),
    "position": build_selector((0,), (-3,)),
    "dtype": build_selector(make_column_selector(dtype_exclude="number"), make_column_selector(dtype_include=float)),
    "pandas_output": build_selector().set_output(transform="pandas"),
    "custom": NamedFeatures(),
    "function": FunctionTransformer(NamedFeatures().transform),
    "nested": make_pipeline(build_selector(), StandardScaler()),
    "spellings": make_column_transformer((OrdinalEncoder(categories=[["ROME", "New York", "Paris"]]), ["city"])),
}


@pytest.mark.parametrize("name", FIRST_STEPS)
@pytest.mark.parametrize("search", [False, True])
def test_t_learner_equals_direct_fits(name, search):
    model = make_pipeline(FIRST_STEPS[name], Ridge())
    model = GridSearchCV(model, {"ridge__alpha": [0.1, 100]}, cv=2) if search else model
    effects = learners.TLearner(model=model).fit(X, w, y).predict(X[X.columns[::-1]])
    np.testing.assert_allclose(effects, predict_t_learner(model, X))


@pytest.mark.parametrize(
    ("steps", "rows"),
    [
        ([OneHotEncoder(sparse_output=False)], X[["city", "smoker"]]),
        ([SimpleImputer(strategy="most_frequent"), build_selector((0,), (3,))], X),
        ([build_selector((0,), (1,))], X.to_numpy()),
    ],
)
def test_encoders_later_selectors_and_arrays_equal_direct_fits(steps, rows):
    model = make_pipeline(*steps, Ridge())
    effects = learners.TLearner(model=model).fit(rows, w, y).predict(rows)
    np.testing.assert_allclose(effects, predict_t_learner(model, rows))


@pytest.mark.parametrize("name", FIRST_STEPS)
@pytest.mark.parametrize("interactions", [False, True])
def test_s_learners_append_the_treatment_after_the_column_steps(name, interactions):
    features = np.asarray(clone(FIRST_STEPS[name]).fit_transform(X), dtype=float)

    def build_design(arm):
        column = np.broadcast_to(arm, ROW_COUNT)[:, None]
        return np.hstack([features, column, features * column] if interactions else [features, column])

    ridge = Ridge(0.1).fit(build_design(w), y)
    model = GridSearchCV(make_pipeline(FIRST_STEPS[name], Ridge()), {"ridge__alpha": [1e6, 0.1]}, cv=2)
    learner = (learners.SInteractionsLearner if interactions else learners.SLearner)(model=model)
    expected = ridge.predict(build_design(1)) - ridge.predict(build_design(0))
    np.testing.assert_allclose(learner.fit(X, w, y).predict(X), expected)


def test_s_learner_fits_a_weighted_classifier_in_a_search():
    outcome, weights = y > 1, 1.0 + X["visits"].to_numpy()
    features = build_selector().fit_transform(X)
    direct = LogisticRegression().fit(np.c_[features, w], outcome, weights / weights.mean())
    control, treated = (direct.predict_proba(np.c_[features, np.full(ROW_COUNT, arm)])[:, 1] for arm in (0, 1))
    pipeline = make_pipeline(build_selector(), LogisticRegression())
    model = GridSearchCV(pipeline, {"logisticregression__C": [1e-6, 1]}, cv=2, scoring="neg_log_loss")
    effects = learners.SLearner(model=model).fit(X, w, outcome, sample_weight=weights).predict(X)
    np.testing.assert_allclose(effects, treated - control, atol=1e-8)


def test_custom_basis_expansion_gets_the_treatment():
    rows = X[["age", "visits"]].fillna(0)
    custom = FunctionTransformer(lambda values: PolynomialFeatures().fit_transform(values))
    direct = make_pipeline(PolynomialFeatures(), Ridge()).fit(np.c_[rows, w], y)
    control, treated = (direct.predict(np.c_[rows, np.full(ROW_COUNT, arm)]) for arm in (0, 1))
    effects = learners.SLearner(model=make_pipeline(custom, Ridge())).fit(rows, w, y).predict(rows)
    np.testing.assert_allclose(effects, treated - control)


def test_custom_step_for_numeric_arrays_gets_the_users_positions():
    model = make_pipeline(FunctionTransformer(lambda values: values.astype(float)[:, [3]]), Ridge())
    effects = learners.TLearner(model=model).fit(X, w, y).predict(X)
    np.testing.assert_allclose(effects, predict_t_learner(Ridge(), X[["visits"]]))


def test_numeric_pipeline_gets_encoded_numbers():
    model, rows = make_pipeline(StandardScaler(), Ridge()), X.drop(columns="age")
    effects = learners.TLearner(model=model).fit(rows, w, y).predict(rows)
    np.testing.assert_allclose(effects, predict_t_learner(model, pd.get_dummies(rows)))


@pytest.mark.parametrize("name", ["XLearner", "DRLearner", "RLearner", "DomainAdaptationLearner"])
def test_every_role_accepts_a_pipeline(name):
    model = make_pipeline(build_selector(), Ridge())
    propensity_model = make_pipeline(build_selector(), LogisticRegression())
    learner = getattr(learners, name)(model=model, outcome_model=model, propensity_model=propensity_model)
    assert np.abs(learner.fit(X, w, y).predict(X) - EFFECT).mean() < 0.1


class PlainT:
    uses_model = True

    def __init__(self, model, column_count: int = 100):
        self.model, self.column_count = model, column_count

    def fit(self, X, w, y):
        self.arms = [clone(self.model).fit(X[w == arm, : self.column_count], y[w == arm]) for arm in (0, 1)]

    def predict(self, X):
        return self.arms[1].predict(X) - self.arms[0].predict(X)


def test_plain_learner_passes_the_users_columns_to_its_model():
    model = make_pipeline(build_selector(), Ridge())
    effects = wrap_estimator(PlainT, random_state=0, model=model).fit(X, w, y).predict(X)
    np.testing.assert_allclose(effects, predict_t_learner(model, X))
    with pytest.raises(NotApplicable, match="other features"):
        wrap_estimator(PlainT, random_state=0, model=model, column_count=4).fit(X, w, y)


def test_categorical_dtype_reaches_the_last_step():
    rows = X.astype({"city": "category", "smoker": "category"})
    model = make_pipeline(FunctionTransformer(pd.DataFrame.copy), HistGradientBoostingRegressor(max_iter=30))
    assert np.abs(learners.SLearner(model=model).fit(rows, w, y).predict(rows) - EFFECT).mean() < 0.4


TYPED = X.assign(
    grade=pd.Categorical(rng.choice(["low", "High", None], ROW_COUNT), ["low", "High", "unused"], ordered=True),
    member=w == w[::-1],
    postcode=rng.choice(["02139", "10001"], ROW_COUNT),
    children=pd.array(rng.choice([0, 2, None], ROW_COUNT), "Int64"),
    plan=pd.Series(rng.choice(["Basic", "Plus"], ROW_COUNT), dtype=object).where(X["age"] > 0),
)


@pytest.mark.parametrize("source", ["fit", "study", "csv"])
def test_columns_are_restored(source, tmp_path):
    roles = {"treatment": "w", "outcome": "y", "covariates": ["*"]}
    expected = X.astype({"visits": float}) if source == "csv" else TYPED
    if source == "csv":
        X.assign(w=w, y=y).to_csv(tmp_path / "table.csv", index=False)
        sample = load_file(0, path=str(tmp_path / "table.csv"), **roles).sample
    elif source == "study":
        sample = load_file(0, table=TYPED.assign(w=w, y=y), categorical=["visits"], **roles).sample
    else:
        sample, _ = as_sample(TYPED, w, y)
    pd.testing.assert_frame_equal(restore_columns(get_schema(sample), sample.X), expected)


def test_row_digest_covers_names_levels_and_dtypes():
    variants = [X, X.rename(columns={"age": "bmi"}), X.replace("ROME", "Rome"), X.astype({"visits": float})]
    samples = [as_sample(rows, w, y)[0] for rows in variants]
    samples += [replace(samples[0], schema=()), replace(samples[1], schema=())]
    task_index = TaskIndex(ComponentFactory(), 0)
    assert len({task_index.get_row_digest(sample) for sample in samples}) == len(samples)
