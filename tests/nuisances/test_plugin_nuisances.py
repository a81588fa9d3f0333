"""A plugin's nuisance is cross-fitted, cached, recorded and run in workers as a built-in one is."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from catebench import learners, metrics, nuisances, registry, testing
from catebench.errors import UserError
from catebench.models.model import build_model
from catebench.nuisances.cross_fitting import NuisanceSettings
from catebench.types import Sample

PLUGIN = """
import numpy as np
from catebench import metrics, nuisances

@nuisances.register("variance", needs=("mu0", "mu1"))
def fit_variance(sample, seed, model, nuisances):
    from catebench.nuisances import fit_model
    residuals = sample.y - np.where(sample.w == 1, nuisances.mu1, nuisances.mu0)
    return fit_model(model, sample, SCALE * residuals**2, seed)

@metrics.register("mean_variance", needs=("variance",))
def compute_mean_variance(effects, sample, nuisances):
    return nuisances.variance + 0 * effects

SCALE = 1
"""
STUDY = ["data=nie_wager_d", "learner=t", "metric=mean_variance", "replicates=1"]


@pytest.fixture
def plugin():
    Path("variance_plugin.py").write_text(PLUGIN)
    yield "variance_plugin"
    sys.modules.pop("variance_plugin", None)


def test_it_estimates_the_noise_variance_under_every_protocol(run, plugin):
    overrides = [
        "data=nie_wager_c",
        "data.noise=10",
        "data.n=3000",
        "nuisance.protocol=crossfit,pooled,train,in_sample",
    ]
    scores = run(*STUDY, *overrides, plugins=plugin).scores
    assert_allclose(scores["score"], [100] * 4, rtol=0.12)
    assert scores["score"].nunique() == 4


def test_it_runs_in_workers_and_is_cached_until_its_source_changes(run, plugin):
    def get_cached_by_fit(results):
        return dict(results.table("timings")[["fit", "cached"]].to_numpy())

    cold = run(*STUDY, plugins=plugin, cache="cache", jobs=1)
    warm = run(*STUDY, plugins=plugin, cache="cache")
    assert get_cached_by_fit(warm) == {"variance (crossfit)": True, "mu0": True, "mu1": True}
    assert cold.scores.equals(warm.scores)
    assert "nuisance_function/variance" in cold.record["plugins"]

    Path("variance_plugin.py").write_text(PLUGIN.replace("SCALE = 1", "SCALE = 2.0"))
    del sys.modules[plugin]
    edited = run(*STUDY, plugins=plugin, cache="cache")
    assert get_cached_by_fit(edited) == {"variance (crossfit)": False, "mu0": True, "mu1": True}
    assert_allclose(edited.scores["score"], 2 * cold.scores["score"])


@pytest.mark.parametrize("protocol", ["crossfit", "pooled", "train"])
def test_an_outcome_does_not_leak_through_the_inputs(plugin, protocol):
    __import__(plugin)
    rng = np.random.RandomState(0)
    sample, train = (Sample(rng.normal(size=(90, 2)), np.arange(90) % 2.0, rng.normal(size=90)) for _ in range(2))
    estimator = NuisanceSettings(build_model("linear"), None, folds=3).build_estimator("variance")
    perturbed = replace(sample, y=sample.y + 100 * (np.arange(90) == 0))
    before, after = (estimator.estimate_values(rows, protocol, 0, train) for rows in (sample, perturbed))
    assert before[0] == after[0]
    assert np.array_equal(before, after) == (protocol == "train")


def test_a_learner_gets_the_same_values_standalone_and_in_a_study(run, plugin):
    __import__(plugin)
    recorded = []

    @learners.register("recorder")
    class Recorder(learners.TwoStageLearner):
        needs = ("variance",)

        def fit_effect(self, sample, nuisances):
            recorded.append((sample, nuisances.variance))

        def predict_effect(self, X, nuisances):
            return X[:, 0]

    run(*STUDY, "learner=recorder", "metric=dr")
    Recorder(outcome_model="linear").fit_sample(recorded[0][0])
    assert_allclose(recorded[0][1], recorded[1][1])


def test_a_transductive_nuisance_sees_the_train_rows_only_if_pooled(run):
    nuisances.register("row_count", transductive=True)(lambda sample, scored_count: np.full(scored_count, len(sample)))
    metrics.register("count", needs=("row_count",))(
        lambda effects, sample, nuisances: nuisances.row_count + 0 * effects
    )
    scores = run(*STUDY[:2], "replicates=1", "metric=count", "nuisance.protocol=pooled,crossfit,train").scores
    assert scores["score"].tolist()[:2] == [300, 90]
    assert scores["status"].tolist() == ["ok", "ok", "skipped"]


def test_without_a_truth_it_is_skipped_under_an_oracle_option(run, plugin):
    validity = run(*STUDY, "metric=dr,mean_variance", "nuisance=linear,oracle", plugins=plugin).validity
    (reason,) = validity.loc[validity["status"] == "skipped", "reason"]
    assert "true values of the nuisance 'variance'" in reason


@pytest.mark.parametrize(
    ("needs", "message"), [(("cyclic",), "needs itself"), (("reference",), "transductive"), (("mu2",), "Did you mean")]
)
def test_invalid_needs_are_refused(run, needs, message):
    nuisances.register("cyclic", needs=needs)(lambda sample: None)
    metrics.register("uses_cyclic", needs=("cyclic",))(lambda effects, sample, nuisances: effects)
    with pytest.raises(UserError, match=message):
        run("metric=uses_cyclic")


@pytest.mark.parametrize("name", list(registry.nuisances))
def test_built_in_nuisances_pass_the_contract_check(name):
    assert testing.check_nuisance(name) is None


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda X: np.ones((len(X), 3)), "gives shape"),
        (lambda X: np.full(len(X), np.nan), "NaN"),
        (lambda X: np.random.default_rng().normal(size=len(X)), "not deterministic"),
        (lambda X: X[:, 0], "ignores row weights"),
    ],
)
def test_the_contract_check_finds_a_broken_nuisance(predict, message):
    nuisances.register("broken")(lambda sample: SimpleNamespace(predict=predict))
    with pytest.raises(testing.BrokenContract, match=message):
        testing.check_nuisance("broken")
