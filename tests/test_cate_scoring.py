import inspect
import pickle
import random
import warnings

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from scipy.sparse import csr_array
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeRegressor

import catebench
from catebench import UserError, compute_dr_pseudo_outcomes, dr_score, rlearner_score

SCORES = ["dr_score", "plug_in_t_score", "rlearner_score"]
PRECOMPUTED = pd.DataFrame({"phi": [4, 2, 0, -2], "ranked": [3, 2, 0, -1], "constant": 1})


def draw_data(row_count=301, seed=0, confounding=0.5):
    rng = np.random.RandomState(seed)
    X = rng.normal(size=(row_count, 4))
    p = 1 / (1 + np.exp(-confounding * X[:, 0]))
    w = rng.binomial(1, p)
    effect = 1 + X[:, 1]
    y = X[:, 0] + w * effect + rng.normal(size=row_count)
    return pd.DataFrame({"true": effect, "w": w, "zero": 0, "y": y, "noise": rng.normal(size=row_count)}), X, p


def call_score(name, df, X, learner=None, module=catebench, **options):
    key = "outcome_learner" if name == "rlearner_score" else "learner"
    return getattr(module, name)(df, X, **{key: Ridge() if learner is None else learner, "random_state": 3, **options})


def assert_same(actual, expected):
    same = pd.testing.assert_frame_equal if isinstance(expected, pd.DataFrame) else pd.testing.assert_series_equal
    same(actual, expected, rtol=0, atol=1e-9)


def get_propensity_options(name, p):
    return {"dr_score": {"p": p}, "rlearner_score": {"propensity_learner": LogisticRegression()}}.get(name, {})


@pytest.fixture
def causalml():
    return pytest.importorskip("causalml.metrics.cate_scoring", reason="the comparison needs causalml")


class TestAgainstCausalml:
    @pytest.mark.parametrize("name", ["compute_dr_pseudo_outcomes", *SCORES])
    def test_arguments_have_the_same_names_order_and_defaults(self, causalml, name):
        actual, expected = (inspect.signature(getattr(module, name)).parameters for module in (catebench, causalml))
        assert list(actual) == list(expected)
        for key in actual.keys() - {"learner", "outcome_learner"}:
            assert actual[key].default == expected[key].default

    @pytest.mark.parametrize("name", SCORES)
    @pytest.mark.parametrize(
        "intervals", [{}, {"return_ci": True}, {"return_ci": True, "n_bootstrap": 60, "alpha": 0.2}]
    )
    def test_losses_and_seeded_bootstraps(self, causalml, name, intervals):
        df, X, p = draw_data()
        df = df.set_axis(df.index[::-1] * 2).rename_axis(columns="fit")
        options = get_propensity_options(name, p) | intervals | {"n_folds": 3, "random_state": 2**32 - 1}
        with use_joblib_threads():
            assert_same(call_score(name, df, X, **options), call_score(name, df, X, module=causalml, **options))

    @pytest.mark.parametrize("name", SCORES)
    @pytest.mark.parametrize("kind", ["array", "float32", "categories and missing values"])
    def test_the_default_outcome_model(self, causalml, name, kind, monkeypatch):
        arguments = inspect.signature(getattr(causalml, name)).parameters
        default = arguments.get("learner", arguments.get("outcome_learner")).default
        monkeypatch.setattr(default, "n_jobs", 1)  # its threads would spin while other tests hold the cores
        df, X, p = draw_data(400)
        table = pd.DataFrame(X, columns=list("abcd")).mask(X > 1.5).assign(b=pd.cut(X[:, 1], 6, labels=list("uvwxyz")))
        X = {"array": X, "float32": X.astype("float32")}.get(kind, table)
        options = {"dr_score": {"p": p}, "rlearner_score": {"propensity_learner": DummyClassifier()}}.get(name, {})
        options |= {"n_folds": 2, "random_state": 1, "return_ci": True}
        with use_joblib_threads():
            assert_same(getattr(catebench, name)(df, X, **options), getattr(causalml, name)(df, X, **options))

    @pytest.mark.parametrize("kind", ["forest", "lightgbm", "xgboost"])
    def test_learners_that_subsample(self, causalml, kind):
        sampled = {"n_estimators": 5, "subsample": 0.5, "colsample_bytree": 0.5, "n_jobs": 1}
        learner = {
            "forest": RandomForestRegressor(3, random_state=7),
            "lightgbm": make_pipeline(StandardScaler(), LGBMRegressor(**sampled, subsample_freq=1, verbose=-1)),
            "xgboost": pytest.importorskip("xgboost").XGBRegressor(**sampled),
        }[kind]
        df, X, p = draw_data()
        actual, expected = (
            module.compute_dr_pseudo_outcomes(X, df.w, df.y, p, learner, random_state=0)
            for module in (catebench, causalml)
        )
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)

    def test_a_learner_for_each_arm_a_binary_outcome_and_clipping(self, causalml):
        df, X, p = draw_data(confounding=2)
        arguments = X, df.w, df.y > 0, p, None, LinearRegression(), Ridge(50), 4, (0.1, 0.8), 5
        with pytest.warns(UserWarning, match=f"{((p < 0.1) | (p > 0.8)).sum()} of 301 supplied"):
            actual = compute_dr_pseudo_outcomes(*arguments)
        np.testing.assert_allclose(actual, causalml.compute_dr_pseudo_outcomes(*arguments), rtol=0, atol=1e-9)

    def test_its_own_propensity_model(self, causalml):
        from causalml.propensity import GradientBoostedPropensityModel

        df, X, _ = draw_data()
        options = {"propensity_learner": GradientBoostedPropensityModel(n_estimators=5, nthread=1)}
        with use_joblib_threads():
            expected = call_score("rlearner_score", df, X, module=causalml, **options)
        assert_same(call_score("rlearner_score", df, X, **options), expected)

    @pytest.mark.parametrize("kind", ["integer", "text", "categorical"])
    def test_groups(self, causalml, kind):
        df, X, p = draw_data()
        codes = np.random.RandomState(0).randint(40, size=len(df))
        text = np.array([f"{'aA'[code % 2]}{code // 2}" for code in codes])
        groups = {"integer": codes, "text": text, "categorical": pd.Categorical(text, np.unique(text)[::-1])}[kind]
        actual, expected = (
            module.compute_dr_pseudo_outcomes(X, df.w, df.y, p, Ridge(), None, None, 4, (0.02, 0.98), 0, groups)
            for module in (catebench, causalml)
        )
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)
        options = {"p": p, "groups": groups, "return_ci": True}
        with pytest.warns(UserWarning, match="resamples rows"):
            table = call_score("dr_score", df, X, **options)
        assert_same(table, call_score("dr_score", df, X, module=causalml, **options))

    @pytest.mark.parametrize("name", SCORES)
    @pytest.mark.parametrize("columns", [(["site"], ["x"]), ([0], [2])])
    def test_a_pipeline_receives_the_dataframe(self, causalml, name, columns):
        df, X, p = draw_data()
        table = pd.DataFrame({"site": np.where(X[:, 1] > 0, "north", "south"), "day": pd.Timestamp(0), "x": X[:, 0]})
        transformer = make_column_transformer((OneHotEncoder(), columns[0]), ("passthrough", columns[1]))
        options = {
            "dr_score": {"p": p},
            "rlearner_score": {"propensity_learner": make_pipeline(transformer, LogisticRegression())},
        }.get(name, {})
        learner = make_pipeline(transformer, Ridge())
        with use_joblib_threads():
            expected = call_score(name, df, table, learner, causalml, **options)
        assert_same(call_score(name, df, table, learner, **options), expected)

    @pytest.mark.parametrize("learner", [KNeighborsClassifier(2), LinearRegression()])
    def test_propensity_learner_is_clipped(self, causalml, learner):
        df, X, _ = draw_data(confounding=4)
        with use_joblib_threads():
            expected = call_score("rlearner_score", df, X, module=causalml, propensity_learner=learner)
        assert_same(call_score("rlearner_score", df, X, propensity_learner=learner), expected)

    def test_estimated_propensities_of_zero_and_one_are_clipped(self, causalml):
        df, X, _ = draw_data(confounding=2)
        p = cross_val_predict(KNeighborsClassifier(5), X, df.w, method="predict_proba")[:, 1]
        with pytest.warns(UserWarning, match=f"{np.isin(p, (0, 1)).sum()} of 301 supplied"):
            assert_same(call_score("dr_score", df, X, p=p), call_score("dr_score", df, X, module=causalml, p=p))

    def test_precomputed_columns(self, causalml):
        df, _, p = draw_data()
        df = df.assign(a=df.y - 1, b=df.w - p)
        for name, columns in [
            ("dr_score", {"pseudo_outcome_col": "a"}),
            ("rlearner_score", {"y_residual_col": "a", "w_residual_col": "b"}),
        ]:
            options = columns | {"return_ci": True, "n_bootstrap": 30, "random_state": 4}
            assert_same(getattr(catebench, name)(df, **options), getattr(causalml, name)(df, **options))


def use_joblib_threads():
    """causalml's R-loss would start a process for each core."""
    return pytest.importorskip("joblib").parallel_config("threading")


def test_loss_and_interval_match_reference_values():
    table = dr_score(PRECOMPUTED, pseudo_outcome_col="phi", return_ci=True, n_bootstrap=None)
    # The row losses are 1, 0, 0, 1 and 9, 1, 1, 9.
    loss, se = np.array([0.5, 5]), np.sqrt([1 / 3, 64 / 3]) / 2
    expected = {
        "dr_loss": loss,
        "se": se,
        "ci_lower": loss - 1.959963984540 * se,
        "ci_upper": loss + 1.959963984540 * se,
    }
    assert_same(table, pd.DataFrame(expected, pd.Index(["ranked", "constant"], name="model")))


def test_cluster_robust_standard_error_matches_reference_value():
    table = dr_score(PRECOMPUTED, pseudo_outcome_col="phi", return_ci=True, n_bootstrap=None, groups=list("abba"))
    # The group means of the row losses are 1, 0 and 9, 1; the standard error of two means is half their difference.
    np.testing.assert_allclose(table.se, [0.5, 4])


def test_a_group_does_not_influence_its_own_nuisances():
    df, X, p = draw_data()
    groups = np.arange(len(df)) % 20
    before, after = (
        compute_dr_pseudo_outcomes(X, df.w, y, p, Ridge(), random_state=0, groups=groups)
        for y in (df.y, df.y + 1000 * (df.index == 0))
    )
    np.testing.assert_array_equal(before[20::20], after[20::20])


def test_propensity_check_counts_groups_as_units():
    df, X, _ = draw_data(300)
    groups = np.arange(300) // 30
    assert call_score("dr_score", df.assign(w=groups < 7), X, p=0.5, groups=groups).notna().all()
    with pytest.raises(UserError, match="only one arm"):
        call_score("dr_score", df.assign(w=groups < 1), X, groups=groups)


def test_r_loss_matches_reference_value():
    df = pd.DataFrame({"yr": [1.0, -2.0], "wr": [0.5, -0.5], "two": 2})
    assert rlearner_score(df, y_residual_col="yr", w_residual_col="wr").to_dict() == {"two": 0.5}
    with pytest.raises(UserError, match="swapped"):
        rlearner_score(df.assign(yr=[3, -9]), y_residual_col="wr", w_residual_col="yr")


def test_the_closed_form_is_the_limit_of_the_bootstrap():
    df, _, _ = draw_data()
    closed_form, bootstrapped = (
        dr_score(df, pseudo_outcome_col="noise", return_ci=True, n_bootstrap=draws, random_state=0).se
        for draws in (None, 4000)
    )
    np.testing.assert_allclose(bootstrapped, closed_form, rtol=0.05)


@pytest.mark.parametrize("name", SCORES)
def test_the_true_effect_wins_on_all_defaults(name):
    df, X, _ = draw_data(600)
    assert getattr(catebench, name)(df, X, n_folds=2, random_state=0).idxmin() == "true"


def test_scores_computed_once_give_the_same_losses():
    df, X, _ = draw_data()
    phi = compute_dr_pseudo_outcomes(X, df.w, df.y, learner=Ridge(), random_state=3)
    assert_same(dr_score(df.assign(phi=phi), pseudo_outcome_col="phi"), call_score("dr_score", df, X))


def estimate_default_propensity(df, X, seed):
    zero = DummyRegressor(strategy="constant", constant=0)
    phi = compute_dr_pseudo_outcomes(X, df.w, np.ones(len(df)), learner=zero, random_state=seed)
    return np.where(df.w == 1, 1 / phi, 1 + 1 / phi)  # with y = 1 and mu = 0, the score is the signed inverse


def test_the_default_propensity_is_calibrated_in_a_trial():
    estimates = [estimate_default_propensity(*draw_data(500, seed, confounding=0)[:2], seed) for seed in range(100)]
    errors = np.sqrt(np.mean((np.array(estimates) - 0.5) ** 2, axis=1))
    # The treated fraction itself is further than 0.06 from 0.5 in 0.7% of such trials.
    assert np.sum(errors > 0.06) <= 2
    assert errors.mean() < 0.025


def test_the_default_propensity_follows_confounding_on_any_scale():
    df, X, p = draw_data(2000)
    X = np.column_stack([X * [1e-9, 1e9, 1, 1], np.full(2000, 0.1), X[:, 3]])
    assert np.sqrt(np.mean((estimate_default_propensity(df, X, 0) - p) ** 2)) < p.std() / 3


def test_a_rows_own_outcome_does_not_reach_its_nuisances():
    df, X, p = draw_data()
    moved = df.y + 1000 * (df.index == 0)
    before, after = (compute_dr_pseudo_outcomes(X, df.w, y, p, Ridge(), random_state=0)[0] for y in (df.y, moved))
    assert after - before == pytest.approx(1000 / (p[0] if df.w[0] else p[0] - 1))


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("learner", [RandomForestRegressor(2), SVR()])
def test_inputs_and_global_random_state_are_unchanged(name, learner):
    df, X, p = draw_data(100)
    options = get_propensity_options(name, p)

    def serialize_state():
        return pickle.dumps([df.to_dict(), X, p, learner, options, np.random.get_state(), random.getstate()])  # noqa: NPY002

    before = serialize_state()
    first, second = (
        call_score(name, df, X, learner, **options, random_state=None, return_ci=True, n_bootstrap=5) for _ in range(2)
    )
    assert serialize_state() == before
    assert not first.equals(second)


def test_a_seed_also_fixes_a_learner_that_has_none():
    df, X, _ = draw_data(100)
    assert_same(*(call_score("dr_score", df, X, DecisionTreeRegressor(splitter="random")) for _ in range(2)))


@pytest.mark.parametrize("labels", [(False, True), (0.0, 1.0), ("no", "YES"), ("False", "true")])
def test_plain_treatment_codings_agree(labels):
    df, X, _ = draw_data()
    assert_same(
        call_score("dr_score", df.assign(w=df.w.map(dict(enumerate(labels)))), X), call_score("dr_score", df, X)
    )


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("labels", [[1, 2], [0, 1, 2], ["holdout", "email"], [1]])
def test_other_treatment_codings_are_refused(name, labels):
    df, X, _ = draw_data()
    with pytest.raises(UserError, match=f"holds.*{labels[-1]}.*(code the control as 0|both control and treated)"):
        call_score(name, df.assign(w=np.resize(labels, len(df))), X)


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("column", ["w", "y", "true"])
@pytest.mark.parametrize("dtype", [float, "Float64", object])
def test_missing_values_are_refused_with_their_column_count_and_index(name, column, dtype):
    df, X, _ = draw_data()
    df[column] = df[column].astype(dtype).mask(df.index.isin([7, 9]))
    with pytest.raises(UserError, match=f"'{column}' has 2 (missing|blank).*position 7"):
        call_score(name, df, X)


def test_text_and_missing_covariates_are_encoded_within_each_fold():
    df, X, _ = draw_data()
    table = pd.DataFrame({"site": np.where(X[:, 1] > 0, "north", "south"), "x": X[:, 0]})
    encoded = np.column_stack([X[:, 0], X[:, 1] > 0, X[:, 1] <= 0])
    assert_same(call_score("dr_score", df, table), call_score("dr_score", df, encoded))
    assert call_score("dr_score", df, table.mask(X[:, 2:] > 1.5)).idxmin() == "true"
    assert dr_score(df, table.rename(columns={"x": 'x["a"]'}), n_folds=2, random_state=0).idxmin() == "true"


def test_a_failing_column_transformer_is_not_retried_on_reordered_columns():
    df, X, _ = draw_data()
    table = pd.DataFrame({"site": np.where(X[:, 1] > 0, "north", "south"), "x": X[:, 0]})
    pipeline = make_pipeline(make_column_transformer((StandardScaler(), [0])), Ridge())
    with pytest.raises(ValueError, match="could not convert string"):
        call_score("dr_score", df, table, pipeline)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, csr_array])
def test_lists_and_sparse_covariates(convert):
    df, X, _ = draw_data()
    assert_same(call_score("dr_score", df, convert(X)), call_score("dr_score", df, X))


def test_a_classifier_gives_probabilities():
    df, X, _ = draw_data()
    df["y"] = (df.y > 2).astype(int)
    folds = list(StratifiedKFold(5, shuffle=True, random_state=3).split(X, df.w))
    m, e = (
        cross_val_predict(model, X, target, cv=folds, method="predict_proba")[:, 1]
        for model, target in [(LogisticRegression(), df.y), (DummyClassifier(), df.w)]
    )
    losses = call_score("rlearner_score", df, X, LogisticRegression(), propensity_learner=DummyClassifier())
    assert losses["true"] == pytest.approx(np.mean((df.y - m - (df.w - e) * df["true"]) ** 2))


def test_a_yes_no_outcome():
    df, X, _ = draw_data()
    text, ones = df.assign(y=np.where(df.y > 0, "Yes", "no")), df.assign(y=df.y > 0)
    assert_same(call_score("dr_score", text, X), call_score("dr_score", ones, X))


@pytest.mark.parametrize("name", ["dr_score", "plug_in_t_score"])
def test_the_truth_beats_zero_on_a_rare_binary_outcome(name):
    df, X, _ = draw_data(2000, confounding=0)
    df = df.assign(y=np.random.RandomState(0).binomial(1, 0.05 + 0.2 * df.w), true=0.2)
    assert call_score(name, df, X, LogisticRegression()).idxmin() == "true"


@pytest.mark.parametrize("p", [0.0, 1.0, -0.2, 50, np.nan, np.full(300, 0.5), np.full((301, 2), 0.5), 1 / 4])
def test_impossible_propensities_are_refused(p):
    df, X, _ = draw_data()
    with pytest.raises(UserError, match="propensity"):
        call_score("dr_score", df, X, p=p)


def test_flipped_percent_and_degenerate_propensities_are_refused():
    df, X, p = draw_data(confounding=1)
    for invalid, message in [(1 - p, "not of control"), (100 * p, "percent"), (df.w, "strictly between")]:
        with pytest.raises(UserError, match=message):
            call_score("dr_score", df, X, p=invalid)


def test_clipping_warning_has_the_count_and_the_callers_location():
    df, X, p = draw_data()
    with warnings.catch_warnings(action="error"):
        call_score("dr_score", df, X, p=p)
    p[:2] = 0.001, 0.999
    with pytest.warns(UserWarning, match="2 of 301 supplied propensities were clipped") as caught:
        clipped = call_score("dr_score", df, X, p=p)
    assert caught[0].filename == __file__
    assert_same(clipped, call_score("dr_score", df, X, p=p.clip(0.02, 0.98)))
    with pytest.warns(UserWarning, match=r"\d+ of 301 estimated propensities were clipped"):
        call_score("dr_score", *draw_data(confounding=4)[:2])


@pytest.mark.parametrize("name", SCORES)
def test_six_treated_rows(name):
    df, X, _ = draw_data(100)
    df["w"] = df.index < 6
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        call_score(name, df, X)
    assert "94 control and 6 treated" in str(caught[0].message)
    with pytest.raises(UserError, match="7 folds.*94 control and 6 treated.*n_folds"):
        call_score(name, df, X, n_folds=7)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dr_score", {"pseudo_outcome_col": "noize"}, "Did you mean 'noise'"),
        ("dr_score", {"pseudo_outcome_col": "noise", "outcome_col": "Y"}, "Did you mean 'y'"),
        ("plug_in_t_score", {"treatment_col": "W"}, "Did you mean 'w'"),
        ("rlearner_score", {"y_residual_col": "noize", "w_residual_col": "zero"}, "Did you mean 'noise'"),
        ("rlearner_score", {"y_residual_col": "noise"}, "both y_residual_col and w_residual_col"),
        ("dr_score", {"outcome_col": "w"}, "both name the column 'w'"),
        ("dr_score", {"control_outcome_learner": Ridge()}, "or neither"),
        ("dr_score", {"learner": Ridge}, r"Ridge\(\)"),
        ("dr_score", {"learner": LogisticRegression()}, "classifier"),
        ("rlearner_score", {"propensity_learner": SVC()}, "no probabilities"),
        ("dr_score", {"n_folds": 1}, "n_folds"),
        ("dr_score", {"groups": np.arange(300)}, "groups.*301 rows"),
        ("dr_score", {"groups": np.arange(301) % 4}, "4 distinct labels.*n_folds=5"),
        ("dr_score", {"groups": [None, *range(300)]}, "'groups' has 1 missing"),
        ("dr_score", {"groups": pd.Series(range(301))[::-1]}, "df and groups have different indexes"),
        ("dr_score", {"p_clip_bounds": (0.98, 0.02)}, "p_clip_bounds"),
        ("dr_score", {"p_clip_bounds": 0.02}, "p_clip_bounds"),
        ("dr_score", {"return_ci": True, "alpha": 95}, "alpha"),
        ("dr_score", {"return_ci": True, "n_bootstrap": 1}, "n_bootstrap"),
        ("dr_score", {"random_state": -1}, "random_state"),
    ],
)
def test_invalid_arguments_raise(name, options, message):
    with pytest.raises(UserError, match=message):
        call_score(name, *draw_data()[:2], **options)


@pytest.mark.parametrize("name", SCORES)
def test_rows_that_may_not_match_are_refused(name):
    df, X, _ = draw_data()
    for covariates, message in [
        (pd.DataFrame(X)[::-1], "different indexes"),
        (X[1:], "301 rows"),
        (None, "X is needed"),
    ]:
        with pytest.raises(UserError, match=message):
            call_score(name, df, covariates)


def test_a_propensity_in_another_order_is_refused():
    df, X, p = draw_data()
    with pytest.raises(UserError, match="df and p have different indexes"):
        call_score("dr_score", df, X, p=pd.Series(p)[::-1])
    with pytest.raises(UserError, match="different indexes"):
        compute_dr_pseudo_outcomes(X, df.w, df.y[::-1])


@pytest.mark.parametrize(
    ("df", "message"),
    [
        (PRECOMPUTED.assign(id=["1", "2", "3", "4"]), "'id'.*not numbers.*drop it"),
        (PRECOMPUTED.assign(day=pd.date_range("2020", periods=4)), "'day'.*not numbers"),
        (PRECOMPUTED.assign(group=pd.Categorical([1, 2, 1, 2])), "'group'.*not numbers"),
        (PRECOMPUTED.assign(ranked=np.inf), "'ranked' has 4 missing or infinite"),
        (PRECOMPUTED.assign(phi=[1, np.nan, 2, 3]), "'phi' has 1 .*position 1"),
        (PRECOMPUTED[["phi", "ranked", "ranked"]], "Two columns.*'ranked'"),
        (PRECOMPUTED[["phi"]], "no model"),
        (PRECOMPUTED[:0], "at least 2 rows"),
        (PRECOMPUTED.to_numpy(), "DataFrame"),
    ],
)
def test_frames_that_cannot_be_scored(df, message):
    with pytest.raises(UserError, match=message):
        dr_score(df, pseudo_outcome_col="phi")


def test_precomputed_columns_name_the_arguments_left_unused():
    with pytest.warns(UserWarning, match="not used: p, learner"):
        losses = dr_score(PRECOMPUTED, pseudo_outcome_col="phi", p=0.5, learner=Ridge())
    assert losses.to_dict() == {"ranked": 0.5, "constant": 5}
