"""The default study of a table without a truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from catebench import metrics
from catebench.config.compose import compose_study
from catebench.errors import UserError
from catebench.learners import DRLearner
from catebench.models.model import build_model
from catebench.nuisances.cross_fitting import FoldedRows, NuisanceSettings, assign_folds
from catebench.runner.tasks import cross_fit_without_each_fold
from catebench.seeds import derive_seed
from catebench.types import Sample

ROLES = ["data.treatment=w", "data.outcome=y", "data.covariates=[x*]", "data.n=null", "replicates=null", "metric=dr"]


def draw_table(row_count=600, get_propensity=lambda x: 0.5, get_effect=lambda x: 1 + x, seed=0):
    rng = np.random.RandomState(seed)
    x, other = rng.normal(size=(2, row_count))
    w = rng.binomial(1, get_propensity(x), row_count)
    return pd.DataFrame({"x": x, "x2": other, "w": w, "y": other + w * get_effect(x) + rng.normal(size=row_count)})


@pytest.fixture
def get_predictions(run):
    """Run a study, and return the predictions that its metrics were given."""
    recorded = []

    @metrics.register("recorder")
    def record_effects(effects, sample, nuisances):
        recorded.append(effects)
        return effects

    def run_study(table, *overrides):
        run(*ROLES, "metric=recorder", *overrides, data=table)
        return recorded.pop()

    return run_study


@pytest.mark.parametrize(
    ("overrides", "seed_count"),
    [
        (["data=nsw"], 1),
        (["data=nsw", "replicates=3"], 3),
        (["data=nsw", "split=random"], 10),
        (["data=nsw", "split.validation=0.3"], 10),
        (["data=nsw,ihdp"], 10),
        ([], 10),
    ],
)
def test_only_cross_validation_defaults_to_one_replicate(overrides, seed_count):
    study = compose_study(overrides)
    assert len(study.seeds) == study.definition["replicates"] == seed_count


def test_each_row_is_predicted_by_a_fit_on_the_other_folds(get_predictions):
    table = draw_table()
    X, w, y = table[["x", "x2"]].to_numpy(), table["w"].to_numpy(float), table["y"].to_numpy()
    fold_of_row, expected = assign_folds(Sample(X, w, y), 5, derive_seed(0, "folds")), np.empty(len(y))
    for fold in range(5):
        masks = [(fold_of_row != fold) & (w == arm) for arm in (0, 1)]
        mu0, mu1 = (LinearRegression().fit(X[mask], y[mask]).predict(X[fold_of_row == fold]) for mask in masks)
        expected[fold_of_row == fold] = mu1 - mu0
    assert_allclose(get_predictions(table, "learner=t", "model=LinearRegression")[0], expected)


def test_no_candidate_sees_the_outcome_of_a_row_that_it_predicts(get_predictions):
    table = draw_table()
    perturbed = table.assign(y=table["y"] + 5 * (table.index == 0))
    before, after = (get_predictions(rows, "learner=s,t,x,dr,r,constant") for rows in (table, perturbed))
    assert np.array_equal(before[:, 0], after[:, 0])
    assert (before != after).mean(axis=1) == pytest.approx(0.8, abs=0.01)


def test_the_first_stage_of_a_fold_excludes_that_fold_and_each_rows_own():
    y, fold_of_row = np.array([1.0, 1, 2, 2, 4, 4]), np.repeat([0, 1, 2], 2)
    estimator = NuisanceSettings(build_model("DummyRegressor"), None).build_estimator("m")
    sample = Sample(np.zeros((6, 1)), np.arange(6.0) % 2, y)
    values = cross_fit_without_each_fold(estimator, sample, fold_of_row, FoldedRows(sample.X, fold_of_row), 0)
    assert values[:, ::2].tolist() == [[0, 4, 2], [4, 0, 1], [2, 1, 0]]


@pytest.mark.parametrize("overrides", [[], ["replicates=2"], ["split=random", "replicates=2"], ["metric=r"]])
def test_the_average_effect_uses_all_rows(run, overrides):
    diagnostics = run(*ROLES, "learner=t", *overrides, data=draw_table()).diagnostics.iloc[0]
    assert diagnostics["scored_rows"] == 600
    efficient_half_width = 1.96 * np.sqrt((4 + 1) / 600)
    assert diagnostics["ate_high"] - diagnostics["ate"] == pytest.approx(efficient_half_width, rel=0.12)


def test_the_protocols_pooled_and_train_fit_on_the_other_folds(run):
    results = run(*ROLES, "learner=t", "nuisance.protocol=crossfit,pooled,train", data=draw_table())
    assert results.scores["status"].tolist() == ["ok"] * 3
    assert results.scores["score"].nunique() == 1


def test_more_random_splits_narrow_the_intervals(run):
    def get_width(replicates):
        verdict = run(*ROLES, "learner=t", "split=random", f"replicates={replicates}", data=draw_table(2000)).verdict
        return (verdict["qini_high"] - verdict["qini_low"]).item()

    assert get_width(10) < 0.9 * get_width(1)


def test_rows_without_overlap_are_excluded_from_the_claims(run):
    table = draw_table(3000, lambda x: np.where(x > 0.5, 1.0, 0.5), lambda x: 1 + 0 * x)
    table["y"] += 10 * np.maximum(table["x"] - 0.6, 0)  # a baseline that only the treated rows show
    results = run(*ROLES, "learner=t", "nuisance=auto", data=table)
    diagnostics = results.diagnostics.iloc[0]
    assert diagnostics["no_overlap_rows"] == pytest.approx((table["x"] > 0.5).sum(), rel=0.1)
    assert diagnostics["ate"] == pytest.approx(1, abs=0.2)
    assert not results.claims["heterogeneity"].item()


def test_a_table_that_contradicts_an_assumption_is_refused_before_any_fit(run, tmp_path):
    with pytest.raises(UserError, match="'x'"):
        run(*ROLES, data=draw_table(get_propensity=lambda x: 1.0 * (x > 0)), cache=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*/*"))


def test_an_extreme_outcome_is_named(run):
    table = draw_table()
    table.loc[41, "y"] = 1000
    diagnostics = run(*ROLES, "learner=t", data=table).diagnostics.iloc[0]
    assert (diagnostics["influential_row"], diagnostics["influential_fraction"] > 0.8) == (41, True)


@pytest.mark.parametrize(("treated_count", "expected"), [(500, 0.02), (200, 0.02), (10, 0.001), (995, 0.0005)])
def test_the_default_clip_follows_the_smaller_arm(treated_count, expected):
    sample = Sample(np.zeros((1000, 1)), 1.0 * (np.arange(1000) < treated_count), np.zeros(1000))
    settings = DRLearner().get_first_stage()
    assert settings.build_estimator("e").get_clip(sample) == pytest.approx(expected)
    assert replace(settings, clip=0.05).build_estimator("e").get_clip(sample) == 0.05
