"""Objectives against their closed forms, and their path through a study."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import catebench
from catebench import metrics, objectives, testing
from catebench.evaluation.oracle import Oracle
from catebench.testing.contract import make_config
from catebench.types import Sample

POOL = ["learner=s,t,x", "metric=dr,r", "data=nie_wager_d"]
QUANTILES = (np.arange(100_000) + 0.5) / 100_000


def make_oracle(name, effects, target, weights=None, **params):
    target = np.array(target, dtype=float)
    sample = Sample(np.zeros((len(target), 1)), np.zeros(len(target)), np.zeros(len(target)), weights=weights)
    return Oracle(make_config("objective", name, params), np.array(effects, dtype=float), target, sample)


@pytest.mark.parametrize(
    ("name", "uniform", "normal"),
    [("autoc", 1 / 4, 0.9032), ("qini", 1 / 12, 1 / (2 * np.pi**0.5)), ("policy_value", 1 / 2, 0.3989)],
)
def test_perfect_prediction_matches_the_closed_form(name, uniform, normal):
    assert make_oracle(name, [QUANTILES], QUANTILES).values == pytest.approx([uniform], abs=1e-4)
    effect = stats.norm.ppf(QUANTILES, scale=2)
    assert make_oracle(name, [effect], effect).values == pytest.approx([2 * normal], abs=5e-4)


@pytest.mark.parametrize(("name", "constant"), [("autoc", 0.9032), ("qini", 0.2821), ("policy_value", 0.3989)])
def test_regret_of_a_correlated_prediction_matches_the_closed_form(name, constant):
    effect, noise = np.random.RandomState(0).normal(size=(2, 400_000))
    oracle = make_oracle(name, [effect, 0.6 * effect + 0.8 * noise], effect)
    result = oracle.evaluate_selection(np.array([0.0, 1.0]), blend=False)
    assert (result["regret"], result["relative_regret"]) == pytest.approx((0.4 * constant, 0.4), rel=0.015)
    assert result[f"true_{name}"] == pytest.approx(0.6 * constant, rel=0.015)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, (1 + 2 + 7) / 4),
        ({"cost": 1}, (1 + 6) / 4),  # a prediction equal to the cost is not treated
        ({"cost": "ate"}, (2 - 2 + 7 - 2) / 4),
        ({"goal": "lower"}, 2 / 4),
        ({"goal": "lower", "cost": "ate"}, (2 + 2 - 1 + 2) / 4),
    ],
)
def test_policy_value_matches_hand_calculation(params, expected):
    assert make_oracle("policy_value", [[-1, 1, 3, 4]], [-2, 1, 2, 7], **params).values == pytest.approx([expected])


def test_autoc_follows_the_goal():
    # From the top, TOC is 2, 1/2 and 0. From the bottom, with the sign reversed, it is 1, 1 and 0.
    values = [make_oracle("autoc", [[1, 2, 3]], [0, 0, 3], goal=goal).values[0] for goal in ("raise", "lower")]
    assert values == pytest.approx([5 / 6, 2 / 3])


@pytest.mark.parametrize(("name", "params"), [("policy_value", {"cost": "ate"}), ("qini", {}), ("pehe", {})])
def test_row_weight_equals_repeating_the_row(name, params):
    effects, target, counts = np.array([[2, 0, 1, 5]]), np.array([3, -1, 4, 2]), np.array([1, 3, 2, 1])
    repeated = make_oracle(name, effects.repeat(counts, axis=1), target.repeat(counts), **params)
    assert make_oracle(name, effects, target, counts * 1.0, **params).values == pytest.approx(repeated.values)


@pytest.mark.parametrize("name", ["autoc", "qini"])
def test_rounding_error_breaks_no_tie(name):
    rng = np.random.RandomState(0)
    target = rng.choice([0.1, 0.7], 1000)
    perfect_rankings = target + rng.uniform(0, 0.1, (9, 1000))
    oracle = make_oracle(name, [*perfect_rankings, np.ones(1000)], target)
    assert (np.ptp(oracle.values[:-1]), oracle.median_gap, oracle.values[-1]) == (0, 0, 0)


@pytest.mark.parametrize(("name", "params"), [("autoc", {}), ("qini", {}), ("policy_value", {"cost": "ate"})])
def test_constant_effect_ties_every_candidate(name, params):
    rng = np.random.RandomState(0)
    baseline = rng.normal(size=50)
    assert not make_oracle(name, rng.normal(size=(4, 50)), (baseline + 0.1) - baseline, **params).values.any()


def test_blend_is_evaluated_by_its_own_policy():
    oracle = make_oracle("policy_value", [[3, -1, 1], [-1, 3, -3]], [3, 6, -3])  # the values are 0 and 2
    assert oracle.evaluate_selection(np.array([0.5, 0.5]), blend=False) == {
        "top1": 0.5, "regret": 1, "relative_regret": 0.5, "true_policy_value": 1
    }  # fmt: skip
    blend = oracle.evaluate_selection(np.array([0.5, 0.5]), blend=True)
    assert (blend["true_policy_value"], blend["regret"]) == (3, -1)
    assert oracle.compute_rank_correlations(np.array([2.0, 1.0])) == {"kendall": 1, "spearman": 1}


def test_sweep_refits_and_rescores_nothing_and_changes_no_value(run, tmp_path):
    calls = []
    metrics.register("counted")(lambda effects, sample, nuisances: calls.append(1) or effects.std(axis=1))
    overrides = [*POOL, "metric=dr,counted", "rule=best,average"]
    singles = {name: run(*overrides, f"objective={name}", cache=tmp_path / "cache") for name in ("pehe", "qini")}
    calls.clear()
    swept = run(*overrides, "objective=qini,pehe", cache=tmp_path / "cache")
    assert (len(calls), swept.table("timings")["cached"].all()) == (2, True)
    assert len({results.record["id"] for results in (swept, *singles.values())}) == 3
    for name, single in singles.items():
        for key in single.tables.keys() - {"timings", "views/effects"}:
            expected, table = single.tables[key], swept.tables[key]
            rows = table[table["objective"] == name].reset_index(drop=True) if "objective" in table else table
            pd.testing.assert_frame_equal(rows[expected.columns], expected, check_dtype=False)


def test_tables_follow_a_higher_is_better_objective(run):
    results = run(*POOL, "model=linear,tree", "objective=policy_value", "objective.cost=0.5,ate")
    labels = ["policy_value(cost=0.5)", "policy_value(cost=ate)"]
    assert results.overall["objective"].unique().tolist() == labels
    assert results.overall["objective.cost"].unique().tolist() == ["0.5", "ate"]
    assert not results.summary.columns.str.startswith("true_").any()
    assert results.candidates["root_pehe"].notna().all()
    for label in labels:
        values = results.candidates.pivot(index="seed", columns="candidate", values=f"true_{label}")
        rows = results.validity.query("objective == @label and metric == 'dr'")
        selected = [values.loc[seed, name] for seed, name in zip(rows["seed"], rows["selected"], strict=True)]
        assert rows["regret"].tolist() == pytest.approx((values.max(axis=1) - selected).tolist())
        assert rows["median_gap"].tolist() == pytest.approx((values.max(axis=1) - values.median(axis=1)).tolist())
        random, fixed = results.baselines.query("objective == @label and scope == 'overall'").itertuples()
        assert random.regret == pytest.approx((values.max(axis=1) - values.mean(axis=1)).mean())
        assert fixed.candidate == values.div(rows["outcome_sd"].to_numpy(), axis=0).mean().idxmax()
        ranks = results.table("candidate_summary").query("objective == @label").set_index("candidate")["rank"]
        assert ranks.idxmin() == values.mean().idxmax()


def test_plugin_results_load_without_the_plugin(run):
    @objectives.register("sign_accuracy", direction="higher", title="sign accuracy")
    def compute_sign_accuracy(effects, target, sample):
        """The fraction of rows whose effect has the right sign."""
        return (effects > 0) == (target > 0)

    testing.check_objective("sign_accuracy")
    directory = run(*POOL, "objective=sign_accuracy", "data.n=200,300").folder
    del catebench.registry.objectives._components["sign_accuracy"]
    results = catebench.load(directory)
    means = results.table("candidate_summary")
    assert means["standardized_true_sign_accuracy"].equals(means["true_sign_accuracy"])
    assert "mean sign accuracy" in repr(results)
    assert "PEHE" not in repr(results)
    with pytest.raises(catebench.UserError, match="uses the objective 'sign_accuracy' from the plugin"):
        run(rerun=directory)


@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        (lambda effects, target, sample: effects * np.nan, "returned NaN or infinity for 3 of 3 candidates"),
        (lambda effects, target, sample: target, r"returned shape \(200,\); expected \(3, 200\) or \(3,\)"),
    ],
)
def test_failed_objective_is_reported_and_leaves_the_others(run, objective, reason):
    objectives.register("broken")(objective)
    results = run(*POOL, "objective=broken,qini")
    assert results.failures["reason"].str.contains(f"Objective 'broken' {reason}").tolist() == [True] * 4
    assert set(results.summary["objective"]) == {"qini"}
    assert results.candidates["true_broken"].isna().all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective=qinni"], "Did you mean 'qini'"),
        (["objective=policy_value", "objective.cost=mean"], "objective.cost must be a number or one of ate"),
        (["objective=ate"], "objective=ate would overwrite the column 'true_ate'"),
        (["objective=qini", "data=nsw"], "objective=qini has nothing to do.*known true effects"),
    ],
)
def test_invalid_objective_is_rejected_before_any_fit(run, overrides, message):
    objectives.register("ate")(lambda effects, target, sample: abs(sample.mean(effects - target)))
    with pytest.raises(catebench.UserError, match=message):
        run(*POOL, *overrides, out="study")
    assert not Path("study").exists()


def test_undefined_scaled_regret_stays_empty_and_is_explained(run):
    results = run(*POOL, "data=nie_wager_c,nie_wager_d", "objective=qini")  # C has a constant effect
    assert results.summary.groupby("data")["scaled_regret"].count().to_dict() == {"nie_wager_c": 0, "nie_wager_d": 2}
    assert "Scaled regret by Qini is undefined for nie_wager_c: in every trial, most candidates tie" in repr(results)


def test_format_1_study_gains_the_column_and_accepts_its_rerun():
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1", Path("sent"))
    before = catebench.load(directory)
    for name in ("validity", "summary", "overall", "comparisons", "baselines"):
        assert set(before.table(name)["objective"]) == {"pehe"}
    after = catebench.run(rerun=directory, out=directory, cache=None, jobs=0, report=False)
    assert after.record["id"] == before.record["id"]
    assert after.table("objectives").equals(before.table("objectives"))


@pytest.mark.parametrize(
    ("objective", "traits", "message"),
    [
        (lambda effects, target, sample: effects * target, {}, "Check direction='lower'"),
        (lambda effects, target, sample: abs(effects - target).mean(axis=1), {}, "ignores row weights"),
        (lambda effects, target, sample: abs(effects - target) / (1 + effects.std()), {}, "the other candidates"),
        (lambda effects, target, sample: abs(effects - target).cumsum(axis=1), {}, "the order of the rows"),
        (lambda effects, target, sample: (effects - target) ** 2, {"in_outcome_units": True}, "does not scale"),
        (lambda effects, target, sample: np.abs(effects, out=effects), {}, "mutates its input"),
        (lambda effects, target, sample: effects + np.random.default_rng().normal(), {}, "not deterministic"),
    ],
)
def test_contract_check_rejects_a_broken_objective(objective, traits, message):
    objectives.register("broken", **traits)(objective)
    with pytest.raises(testing.BrokenContract, match=message):
        testing.check_objective("broken")
