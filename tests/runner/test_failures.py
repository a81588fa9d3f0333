import numpy as np
import pytest
from sklearn.dummy import DummyRegressor

import catebench
from catebench import metrics, models, rules


class RaisingRegressor(DummyRegressor):
    def fit(self, X, y, sample_weight=None):
        raise RuntimeError("fit failed\nsecond line")


class NaNRegressor(DummyRegressor):
    def predict(self, X):
        return np.full(len(X), np.nan)


@pytest.fixture(autouse=True)
def _broken_models():
    models.register("raises")(lambda: RaisingRegressor())
    models.register("predicts_nan")(lambda: NaNRegressor())


def test_failed_fits_are_recorded_and_the_study_continues(command, small, run):
    status, output, _ = command(*small, "learner=t,x", "model=linear,raises,predicts_nan", "--out", "study")
    assert status == 1
    assert "RuntimeError: fit failed second line" in output
    assert "NaN" in output
    results, expected = catebench.load("study"), run("learner=t,x")
    assert results.candidates.groupby("model")["status"].unique().map(list).to_dict() == {
        "linear": ["ok"], "predicts_nan": ["failed"], "raises": ["failed"],
    }  # fmt: skip
    assert results.scores.equals(expected.scores)
    assert results.validity.equals(expected.validity)


def test_a_failed_nuisance_fails_only_the_selectors_that_need_it(run):
    results = run("learner=s,t", "metric=dr,plugin_t", "nuisance.propensity=raises")
    assert results.validity.groupby("metric")["status"].first().to_dict() == {"dr": "failed", "plugin_t": "ok"}
    assert results.scores.query("metric == 'dr'")["score"].isna().all()
    assert results.summary.set_index("metric").loc["dr", ["trials", "regret"]].fillna(-1).tolist() == [0, -1]


def test_a_metric_that_mutates_its_inputs_fails_alone(run):
    @metrics.register("mutating")
    def mutate_effects(effects, sample, nuisances):
        effects[:] = 0

    results = run("learner=s,t", "metric=mutating,r")
    assert "read-only" in results.failures["reason"].iloc[0]
    assert (
        results.scores.query("metric == 'r'")["score"].tolist()
        == run("learner=s,t", "metric=r").scores["score"].tolist()
    )


def test_a_study_in_which_every_fit_fails_terminates(command, small):
    status, output, _ = command(*small, "learner=s,t", "model=raises")
    assert (status, "fit failed" in output) == (1, True)


def test_debug_propagates_the_exception(run):
    with pytest.raises(RuntimeError, match="fit failed"):
        run("learner=t", "model=raises", debug=True)


def test_a_draw_with_too_few_rows_in_an_arm_is_skipped(run):
    validity = run("data.n=60", "replicates=8", "learner=s,t", "metric=r").validity
    assert set(validity["status"]) == {"ok", "skipped"}
    skipped = validity.query("status == 'skipped'")
    assert skipped["reason"].str.contains("Too few validation rows").all()
    assert skipped["regret"].isna().all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("has_row_losses", [True, False])
def test_a_non_finite_score_fails_the_metric_and_names_the_candidate(command, small, value, has_row_losses):
    @metrics.register("non_finite")
    def compute_loss(effects, sample, nuisances, outcomes):
        losses = effects**2
        losses[1, 0] = value
        return losses if has_row_losses else losses.mean(axis=1)

    status, output, _ = command(*small, "learner=zero,s,t", "metric=non_finite,factual", "--out", "study")
    assert status == 1
    assert "NaN or infinity for 1 of 2 candidates: t/linear." in output
    results = catebench.load("study")
    assert results.failures["metric"].tolist() == ["non_finite"] * 2
    assert set(results.scores.query("metric == 'non_finite'")["status"]) == {"failed"}
    assert results.scores.query("metric == 'factual'")["status"].tolist() == ["skipped", "ok", "ok"] * 2


def test_nan_weights_and_nan_losses_of_a_blend_fail_the_rule(run):
    @metrics.register("nan_for_blends")
    def compute_loss(effects, sample, nuisances):
        return effects**2 * (1 if len(effects) == 2 else np.nan)

    @rules.register("nan_weights")
    def compute_weights(evidence):
        return np.array([1, np.nan])

    @rules.register("evaluates_blend")
    def evaluate_blend(evidence):
        evidence.evaluate(evidence.effects.mean(axis=0, keepdims=True))
        return np.array([1, 0])

    failures = run("learner=s,t", "metric=nan_for_blends", "rule=best,nan_weights,evaluates_blend").failures
    assert set(failures["rule"]) == {"nan_weights", "evaluates_blend"}
    assert failures["reason"].str.contains("NaN").all()
