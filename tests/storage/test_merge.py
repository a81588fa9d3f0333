from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import catebench
from catebench import UserError, metrics
from catebench.registry import REGISTRIES

BASE = ["learner=s,t", "metric=r", "data=nie_wager_b", "nuisance.folds=2", "model.alpha=1"]
ROLES = ["data=file", "data.treatment=w", "data.outcome=y", "data.covariates=[x]", "replicates=1"]


@pytest.fixture
def run_part(run):
    return lambda *overrides, **options: run(*BASE, *overrides, **options).folder


def make_table(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": rng.normal(size=300), "w": rng.integers(2, size=300), "y": rng.normal(size=300)})


@pytest.mark.parametrize(
    ("parts", "whole"),
    [
        (["seed=1 rule=best,average", "seed=0 rule=best,average"], "replicates=3 rule=best,average"),
        (["data.noise=1,2", "data=sleeping_pill"], "data=nie_wager_b,sleeping_pill data.nie_wager_b.noise=1,2"),
        (["metric=r", "metric=r,dr", "metric=ipw"], "metric=r,dr,ipw"),
        (["objective=pehe", "objective=policy_value"], "objective=pehe,policy_value"),
    ],
    ids=["overlapping seeds", "scenarios", "metrics", "objectives"],
)
def test_merged_tables_equal_those_of_one_study(run_part, parts, whole):
    merged = catebench.load([run_part(*part.split()) for part in parts])
    expected = catebench.load(run_part(*whole.split()))
    assert merged.tables.keys() == expected.tables.keys()
    for name in expected.tables.keys() - {"timings"}:
        pd.testing.assert_frame_equal(
            merged.tables[name], expected.tables[name], check_exact=True, check_like=True, obj=name
        )


def test_merged_results_print_report_and_rebuild_trials_of_every_study(run_part):
    metrics.register("mine")(lambda effects, sample, nuisances: effects**2)
    directories = [run_part(), run_part("metric=mine")]
    trial = catebench.load(directories).get_trial(seed=1)
    assert (list(trial.nuisances), trial.differences) == (["r", "mine"], [])
    del REGISTRIES["metric"]._components["mine"]
    merged = catebench.load(directories)
    assert "mine" in repr(merged)
    assert f"Merged from the studies {merged.sources[0].record['id']}, " in merged.report("merged").read_text("utf-8")


def test_conflicts_are_named(run_part):
    first = run_part()
    for overrides, expected in {
        "data.n=400": "scenario nie_wager_b has different parameters: data.n is 300 against 400",
        "model.alpha=2 seed=5": "model linear has different parameters: alpha is 1 against 2",
        "learner=s,t,zero": "only the second has zero",
        "data.n=300,400": r"nie_wager_b and nie_wager_b\(n=300\) have the same parameters",
        "metric=dr seed=1": "metric=r nuisance=linear rule=best lacks 1 of the 3 seeds, such as 2",
    }.items():
        with pytest.raises(UserError, match=expected):
            catebench.load([first, run_part(*overrides.split())])


def test_different_values_of_one_row_conflict(run_part):
    directories = []
    for offset in (0, 1):
        metrics.register("mine")(lambda effects, sample, nuisances, offset=offset: effects * 0 + offset)
        directories.append(run_part("metric=mine"))
    with pytest.raises(UserError, match="offset is 0 against 1"):
        catebench.load(directories)
    state = {}
    metrics.register("mine")(lambda effects, sample, nuisances: effects * 0 + state["offset"])
    directories = [state.update(offset=offset) or run_part("metric=mine") for offset in (0, 1)]
    with pytest.raises(UserError, match=r"scores.score differs in 4 of 4 shared rows, such as 0.0 against 1.0 \(data"):
        catebench.load(directories)


def test_table_without_a_truth_keeps_its_verdict_or_is_rejected(run_part):
    first = run_part(*ROLES, data=make_table(0))
    merged = catebench.load([run_part(), first, first])
    pd.testing.assert_frame_equal(merged.verdict, catebench.load(first).verdict, check_exact=True)
    assert merged.refit(make_table(0)).predict([[0.0]]) == catebench.load(first).refit(make_table(0)).predict([[0.0]])
    with pytest.raises(UserError, match="different checksums"):
        catebench.load([first, run_part(*ROLES, data=make_table(1))])
    with pytest.raises(UserError, match="verdict of data=file cannot be recomputed.*--rerun"):
        catebench.load([first, run_part(*ROLES, "seed=1", data=make_table(0))])


def test_fixed_table_with_a_truth_omits_its_verdict(run_part):
    directories = [run_part("data=acic2016", "data.instance=1", f"seed={seed}") for seed in (0, 2)]
    with pytest.warns(UserWarning, match="verdict of data=acic2016 cannot be recomputed"):
        merged = catebench.load(directories)
    assert (merged.summary["trials"].tolist(), merged.verdict.empty) == ([4], True)
    assert "acic2016" in repr(merged)


def test_format_1_study_merges_with_itself():
    directory = Path(__file__).parents[1] / "fixtures/format_1"
    merged, original = catebench.load([directory, directory]), catebench.load([directory])
    for name in ("scores", "verdict"):
        pd.testing.assert_frame_equal(merged.tables[name], original.tables[name], check_exact=True)
    assert merged.summary["regret"].tolist() == pytest.approx(original.summary["regret"].tolist())
