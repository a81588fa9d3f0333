from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import catebench
from catebench import UserError, metrics
from catebench.registry import REGISTRIES

ROLES = ["data.treatment=w", "data.outcome=y", "data.covariates=[x]", "learner=s,t", "metric=r", "replicates=1"]


def get_stored_scores(results, trial, metric, nuisance=None):
    rows = results.scores.query("data == @trial.data and seed == @trial.seed and metric == @metric")
    rows = rows if nuisance is None else rows[rows["nuisance"] == nuisance]
    return rows.set_index("candidate").loc[trial.candidates, "score"].tolist()


def compute_r_loss(trial, key="r"):
    sample, nuisances = trial.validation, trial.nuisances[key]
    return [
        np.mean((sample.y - nuisances.m - (sample.w - nuisances.e) * trial.predictions[name].to_numpy()) ** 2)
        for name in trial.candidates
    ]


def test_metrics_reproduce_stored_scores_exactly_from_the_cache(run, monkeypatch):
    names = ["dr", "recommended", "random", "oracle", "factual"]
    results = run("data=nie_wager_b,sleeping_pill", "learner=s,t", f"metric={','.join(names)}", cache="fits")
    monkeypatch.setattr("catebench.runner.executors.InProcessExecutor.submit", None)
    trial = catebench.load(results.folder).get_trial("nie_wager_b", 1, cache="fits")
    assert (len(trial.train), len(trial.validation), len(trial.test), trial.differences) == (210, 90, 200, [])
    for name in names:
        function = REGISTRIES["metric"][name].target
        values = function(trial.effects, trial.validation, trial.nuisances[name], **trial.arguments[name])
        scores = trial.validation.mean(values) if values.ndim == 2 else values
        assert scores.tolist() == get_stored_scores(results, trial, name)
    errors = np.sqrt((trial.test_predictions.sub(trial.truth["test"].effect, axis=0) ** 2).mean())
    stored = results.candidates.query("data == 'nie_wager_b' and seed == 1").set_index("candidate")["root_pehe"]
    assert errors.to_dict() == pytest.approx(stored.to_dict(), rel=1e-12)
    assert results.get_trial("sleeping_pill").seed == 0
    for arguments, expected in {
        (): "several scenarios",
        ("nie",): "Unknown scenario",
        ("nie_wager_b", 7): "seed=7",
    }.items():
        with pytest.raises(UserError, match=expected):
            results.get_trial(*arguments)


def test_refit_labels_swept_nuisances_and_creates_no_cache(run):
    results = run("learner=s,t", "metric=r", "nuisance=linear,oracle", "replicates=1")
    trial = results.get_trial()
    assert list(trial.nuisances) == ["r/linear", "r/oracle"]
    assert compute_r_loss(trial, "r/oracle") == pytest.approx(
        get_stored_scores(results, trial, "r", "oracle"), rel=1e-12
    )
    assert not Path("outputs").exists()


@pytest.mark.parametrize("is_file", [False, True])
def test_cross_validated_table_must_be_the_original(run, is_file):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "w": rng.integers(2, size=300), "y": rng.normal(size=300)})
    Path("private").mkdir()
    table.to_csv(path := "private/trial.csv", index=False)
    results = run(*ROLES, "data=file", f"data.path={path}") if is_file else run(*ROLES, data=table)
    trial = results.get_trial(table=path if is_file else table)
    assert (len(trial.train), trial.test, trial.truth, set(trial.folds)) == (0, None, {}, set(range(5)))
    assert trial.validation.y.tolist() == table["y"][trial.rows["validation"]].tolist()
    assert compute_r_loss(trial) == pytest.approx(get_stored_scores(results, trial, "r"), rel=1e-12)
    with pytest.raises(UserError, match="Pass the table"):
        results.get_trial()
    with pytest.raises(UserError, match="checksum"):
        results.get_trial(table=table.assign(y=-table["y"]))


def test_changed_plugin_is_reported(run):
    metrics.register("mine")(lambda effects, sample, nuisances: effects**2)
    results = run("learner=s,t", "metric=mine,r", "replicates=1")
    assert results.get_trial().differences == []
    metrics.register("mine")(lambda effects, sample, nuisances: effects**2 + 1)
    with pytest.warns(UserWarning, match=r"(?s)no longer matches.*scores.score differs in 2 of 4 .* metric mine"):
        assert results.get_trial().differences
