"""Every built-in model, learner and metric passes the invariance checks, and deliberately broken plugins fail them."""

import subprocess
import sys
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import example, given, settings
from sklearn.base import BaseEstimator
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor

from catebench import testing
from catebench.config.options import Options
from catebench.errors import NotApplicable
from catebench.registry import REGISTRIES
from catebench.testing import BrokenContract, Column, Table
from catebench.testing.strategies import SETTINGS, tables
from catebench.testing.tables import COLUMN_KINDS

CHECKS = {
    "covariate_coding": testing.check_covariate_coding,
    "arm_swap": testing.check_arm_swap,
    "outcome_units": testing.check_outcome_units,
    "extreme_cell": testing.check_extreme_cell,
    "single_level": testing.check_single_level,
}
# docs/extending.md gives the reason for each exemption.
SHIFT_EXEMPT = {"learner=ipw", "metric=ipw", "metric=policy_value", "metric=influence"}
ARM_SWAP_EXEMPT = {"metric=autoc", "metric=influence"}
INFLEXIBLE = {"model=linear", "model=lasso", "learner=zero", "learner=constant", "learner=econml"}
ALL_EXEMPT = {"metric=random"}
OPTIONAL_LIBRARIES = {"econml", "causalml", "xgboost"}
# Smaller ensembles and fewer folds, for speed only.
FAST_PARAMS = {
    "model=kernel_ridge": {"centres": 100},
    "model=mlp": {"width": 32},
    "model=random_forest": {"n_estimators": 15},
    "model=xgboost": {"n_estimators": 30},
    "learner=causal_forest": {"params": {"model_y": "tree", "model_t": "linear", "cv": 2, "n_estimators": 8}},
    "learner=causalml": {"params": {"propensity_learner": "linear", "n_fold": 2}},
    "learner=econml": {"params": {"model_y": "linear", "model_t": "linear"}},
}
LIKERT_TABLE = Table((Column("likert", level_count=3),))
RARE_ARM_TABLE = Table(
    (Column("year"), Column("count", missing_fraction=0.2), Column("sentinel"), Column("binary", codes=(5, 1))),
    treated_fraction=0.05,
    binary_outcome=True,
)


def load_built_in_options():
    """Map `group=option` to (group, name, params). A grid is taken at its last point, which is the most flexible."""
    options, loaded = Options.discover(), {}
    for group in ("model", "learner", "metric"):
        for option in options.files[group]:
            key, params = f"{group}={option}", dict(options.get_body(group, option))
            last_point = {parameter: values[-1] for parameter, values in params.pop("grid", {}).items()}
            loaded[key] = group, params.pop("name"), params | last_point | FAST_PARAMS.get(key, {})
    return loaded


OPTIONS = load_built_in_options()


def list_checks(option):
    excluded = {
        "arm_swap": option in ARM_SWAP_EXEMPT,
        "single_level": option in INFLEXIBLE or option.startswith("metric="),
    }
    return [] if option in ALL_EXEMPT else [check for check in CHECKS if not excluded.get(check)]


def run_check(option, check, **keywords):
    group, name, params = OPTIONS[option]
    if name in OPTIONAL_LIBRARIES and find_spec(name) is None:
        pytest.skip(f"{name} is not installed")
    if check == "outcome_units":
        keywords["shift"] = option not in SHIFT_EXEMPT
    if check == "single_level" and group == "learner":  # the models' own tests cover the other column kinds
        keywords = {"table": LIKERT_TABLE, "model": "tree"} | keywords
    CHECKS[check](group, name, params, **keywords)


@pytest.mark.parametrize(("option", "check"), [(option, check) for option in OPTIONS for check in list_checks(option)])
def test_built_in_option_on_the_default_table(option, check):
    run_check(option, check)


@pytest.mark.parametrize("learner", ["s", "t", "x", "dr", "r"])
def test_learner_on_boosting_finds_an_effect_of_a_column_coded_1_and_2(learner):
    testing.check_single_level("learner", learner, table=Table((Column("binary", codes=(1, 2)),)))


def run_table_checks(option, table):
    for check in list_checks(option):
        if check != "single_level":
            run_check(option, check, table=table)


@pytest.mark.parametrize("option", ["model=boosting", "model=forest", "model=linear", "learner=t", "learner=dr"])
@settings(SETTINGS, max_examples=4)
@given(table=tables())
@example(table=RARE_ARM_TABLE)
def test_default_estimators_on_generated_tables(option, table):
    run_table_checks(option, table)


@settings(SETTINGS, max_examples=3)
@given(table=tables())
@example(table=RARE_ARM_TABLE)
def test_metrics_on_generated_tables(table):
    for option in OPTIONS:
        if option.startswith("metric="):
            run_table_checks(option, table)


@settings(SETTINGS, max_examples=4)
@given(table=tables(("binary", "likert", "year", "count", "text")))
def test_boosting_finds_a_single_level_on_generated_tables(table):
    run_check("model=boosting", "single_level", table=table)


def test_exemptions_name_built_in_options():
    assert SHIFT_EXEMPT | ARM_SWAP_EXEMPT | INFLEXIBLE | ALL_EXEMPT | FAST_PARAMS.keys() <= OPTIONS.keys()


@pytest.mark.parametrize("option", sorted(SHIFT_EXEMPT))
def test_shift_exemption_is_needed(option):
    with pytest.raises(BrokenContract, match="outcome is shifted"):
        testing.check_outcome_units(*OPTIONS[option])


def test_corrected_influence_passes_the_arm_swap():
    testing.check_arm_swap("metric", "influence", {"corrected": True})


def test_unscaled_model_is_exempt_from_rescaling_only():
    table = Table((Column("normal"),) * 2)
    with pytest.raises(BrokenContract, match="covariates are rescaled"):
        testing.check_covariate_coding("model", "KNeighborsRegressor", table=table)
    testing.check_covariate_coding("model", "KNeighborsRegressor", table=table, rescale=False)


def build_tree(preprocess):
    return make_pipeline(FunctionTransformer(preprocess), DecisionTreeRegressor(min_samples_leaf=10))


class MergedTopLevel(BaseEstimator):
    """A tree that cannot split between a column's two largest values."""

    def fit(self, X, y):
        self.caps_ = [np.unique(column)[-2] for column in X.T]
        self.tree_ = DecisionTreeRegressor(min_samples_leaf=10, random_state=0).fit(np.minimum(X, self.caps_), y)
        return self

    def predict(self, X):
        return self.tree_.predict(np.minimum(X, self.caps_))


class TrimmedRegression(LinearRegression):
    """Least squares that drops extreme training rows, but extrapolates to extreme new rows."""

    def fit(self, X, y):
        inlier_mask = (np.abs(X - X.mean(axis=0)) < 10 * X.std(axis=0)).all(axis=1)
        return super().fit(X[inlier_mask], y[inlier_mask])


class LinearTLearner:
    """A T-learner by least squares, with hooks for its broken variants."""

    def fit(self, X, w, y):
        self.arms_ = [LinearRegression().fit(X[w == arm], y[w == arm]) for arm in (0, 1)]

    def predict(self, X):
        return self.combine_arms(*(arm.predict(X) for arm in self.arms_))

    def combine_arms(self, mu0, mu1):
        return mu1 - mu0


def build_learner(combine_arms):
    return type("Broken", (LinearTLearner,), {"__module__": "__main__", "combine_arms": staticmethod(combine_arms)})


def compute_treated_loss(effects, sample, nuisances):
    return sample.w * (effects - sample.y) ** 2


def compute_extrapolated_loss(effects, sample, nuisances):
    return (effects - np.nan_to_num(sample.X[:, 0]) ** 2 + 2) ** 2


@pytest.mark.parametrize(
    ("group", "target", "check", "message"),
    [
        ("model", lambda: build_tree(np.sign), "covariate_coding", "covariates are shifted"),
        (
            "model",
            lambda: make_pipeline(FunctionTransformer(np.round), LinearRegression()),
            "covariate_coding",
            "covariates are rescaled",
        ),
        ("model", lambda: LinearRegression(positive=True), "arm_swap", "arms are swapped"),
        ("model", lambda: DecisionTreeRegressor(min_impurity_decrease=0.01), "outcome_units", "multiplied by 0.001"),
        ("model", lambda: LinearRegression(), "extreme_cell", "is extreme"),
        ("model", lambda: TrimmedRegression(), "extreme_cell", "held-out cell is extreme"),
        ("model", lambda: MergedTopLevel(), "single_level", "misses an effect at level 1 of a binary"),
        ("learner", build_learner(lambda mu0, mu1: np.maximum(mu1 - mu0, 0)), "arm_swap", "arms are swapped"),
        ("learner", build_learner(lambda mu0, mu1: np.clip(mu1 - mu0, -9, 9)), "outcome_units", "multiplied by 1000"),
        ("learner", build_learner(lambda mu0, mu1: mu1 - 0.9 * mu0), "outcome_units", "shifted by 1000"),
        ("learner", LinearTLearner, "extreme_cell", "is extreme"),
        ("learner", LinearTLearner, "single_level", "of a likert covariate"),
        ("metric", compute_extrapolated_loss, "covariate_coding", "covariates are shifted"),
        ("metric", compute_treated_loss, "arm_swap", "arms are swapped"),
        ("metric", compute_treated_loss, "outcome_units", "shifted by 1000"),
        ("metric", compute_extrapolated_loss, "extreme_cell", "is extreme"),
    ],
)
def test_broken_plugin_fails(group, target, check, message):
    REGISTRIES[group].register("broken")(target)
    with pytest.raises(BrokenContract, match=f"^{group}=broken .*{message}"):
        CHECKS[check](group, "broken")


def test_model_that_depends_on_level_names_fails():
    REGISTRIES["model"].register("broken")(lambda: LinearRegression(positive=True))
    with pytest.raises(BrokenContract, match="are renamed"):
        testing.check_covariate_coding("model", "broken")


@pytest.mark.parametrize("seed", range(3))
def test_seed_noise_passes(seed):
    class ChaoticTree(DecisionTreeRegressor):
        """A randomized tree whose seed changes with any change to its input."""

        def fit(self, X, y):
            self.random_state = hash((X.sum(), y.sum())) % 2**32
            return super().fit(X, y)

    REGISTRIES["model"].register("chaotic")(lambda: ChaoticTree(max_features=0.5, min_samples_leaf=5))
    for check in CHECKS.keys() - {"single_level"}:
        CHECKS[check]("model", "chaotic", table=Table(seed=seed))


def test_table_draws_the_configured_columns():
    table = Table(tuple(Column(kind, codes=(7, 3)) for kind in COLUMN_KINDS), row_count=5000, treated_fraction=0.05)
    sample, truth = table.draw_sample()
    values = dict(zip(COLUMN_KINDS, map(set, sample.X.T), strict=True))
    assert (values["binary"], values["likert"], min(values["year"])) == ({3, 7}, {1, 2, 3, 4, 5}, 2015)
    assert (max(values["sentinel"]), sample.categorical) == (999, (COLUMN_KINDS.index("text"),))
    assert sample.w.mean() == pytest.approx(0.055, abs=0.01)
    assert np.std(sample.y - truth.mu0 - sample.w * truth.effect) == pytest.approx(0.5, abs=0.02)
    assert np.array_equal(sample.y, table.draw_sample()[0].y)
    assert not np.array_equal(sample.y, table.draw_sample(1)[0].y)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(Column, "date"), ValueError, "kind must be"),
        (partial(Column, "binary", codes=(1, 1)), ValueError, "codes must be"),
        (partial(Column, "text", level_count=1), ValueError, "level_count must be"),
        (partial(Column, "count", missing_fraction=1), ValueError, "missing_fraction must be"),
        (partial(Table, ()), ValueError, "columns must"),
        (partial(Table, row_count=10), ValueError, "row_count must be"),
        (partial(Table, treated_fraction=0), ValueError, "treated_fraction must be"),
        (partial(testing.check_arm_swap, "rule", "best"), ValueError, "group must be"),
        (partial(testing.check_single_level, "metric", "dr"), ValueError, "group must be"),
        (partial(testing.check_single_level, "model", "tree", table=Table((Column("amount"),))), NotApplicable, "no"),
        (partial(testing.check_outcome_units, "model", "LogisticRegression"), NotApplicable, "is a classifier"),
    ],
)
def test_invalid_input_is_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_checks_need_neither_pytest_nor_hypothesis():
    script = (
        "import sys; sys.modules.update(pytest=None, hypothesis=None); from catebench import testing; "
        "testing.check_metric('dr'); testing.check_arm_swap('metric', 'dr')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
