import numpy as np
import pandas as pd
import pytest
from scipy import stats

from catebench.evaluation.baseline_comparison import adjust_p_values, compare_with_baseline
from catebench.evaluation.summary import summarize_selectors

BASELINE = ("a", "n", "best")


def make_validity(regret, metric="a", data="d", **columns):
    fixed = {"nuisance": "n", "rule": "best", "status": "ok", "aside": "", "unit": "", "objective": "pehe"}
    fixed |= dict.fromkeys(["median_gap", "outcome_sd"], 1.0)
    fixed |= dict.fromkeys(["kendall", "spearman", "top1", "relative_regret"], np.nan)
    varying = {"seed": range(len(regret)), "regret": np.array(regret, dtype=float)}
    return pd.DataFrame({"data": data, "metric": metric, **fixed, **varying, **columns})


def compare(*frames, scope="overall", statistic="scaled_regret", **keywords):
    validity = pd.concat(frames, ignore_index=True)
    selectors = [(metric, "n", "best") for metric in validity["metric"].unique() if metric != "a"]
    rows = compare_with_baseline({"validity": validity}, BASELINE, selectors, **keywords)
    return rows[(rows["scope"] == scope) & (rows["statistic"] == statistic)]


def test_paired_test_adds_the_variance_of_an_unseen_seed():
    baseline, other = np.array([0.4, 0.2, 0.8, 0.6, 0.5]), np.array([0.1, 0.2, 0.3, 0.7, 0.0])
    frames = make_validity(3 * baseline, median_gap=3.0), make_validity(3 * other, "b", median_gap=3.0)
    row = compare(*frames).iloc[0]
    error = np.hypot(stats.sem(other - baseline), (2 - other.mean()) / 5)
    assert [row["difference_low"], row["difference_high"]] == pytest.approx(stats.t.interval(0.95, 4, -0.24, error))
    assert row["p_value"] == pytest.approx(2 * stats.t.sf(0.24 / error, 4))
    assert row[["win_rate", "tie_rate", "loss_rate"]].tolist() == [0.6, 0.2, 0.2]
    unscaled = compare(*frames, scope="scenario", statistic="regret").iloc[0]
    assert unscaled["difference"] == pytest.approx(-0.72)
    assert unscaled["replicates_needed"] == row["replicates_needed"]


def test_only_trials_that_both_scored_are_compared_and_higher_kendall_wins():
    baseline = make_validity([0.1, 0.2, np.nan, 0.4], kendall=[0.5, np.nan, np.nan, 0.1])
    other = make_validity([0.2, 0.3, 9.0, 0.5], "b", kendall=[0.7, 0.0, 0.0, 0.5])
    assert compare(baseline, other)[["trials", "difference"]].iloc[0].tolist() == pytest.approx([3, 0.1])
    kendall = compare(baseline, other, statistic="kendall").iloc[0]
    assert kendall[["trials", "difference", "win_rate"]].tolist() == pytest.approx([2, 0.3, 1])


def test_repeated_scenarios_and_resplits_add_no_precision():
    regrets = dict(zip("ab", np.random.RandomState(0).exponential(0.5, (2, 8)), strict=True))
    expected = compare(*(make_validity(values, metric) for metric, values in regrets.items()))
    copies = [make_validity(values, metric, data) for metric, values in regrets.items() for data in "de"]
    resplits = [make_validity(np.tile(values, 2), key, unit=list("stuvwxyz" * 2)) for key, values in regrets.items()]
    for frames in (copies, resplits):
        row = compare(*frames).iloc[0]
        assert (row["trials"], row["independent_seeds"]) == (16, 8)
        assert row["p_value"] == pytest.approx(expected["p_value"].item())


def test_one_seed_has_no_test():
    row = compare(make_validity([0.1]), make_validity([0.9], "b")).iloc[0]
    assert row[["difference_low", "p_value", "replicates_needed"]].isna().all()
    assert not row["told_apart"]


def test_selectors_that_always_tie_give_no_sample_size():
    row = compare(make_validity([0.1, 0.4, 0.0]), make_validity([0.1, 0.4, 0.0], "b")).iloc[0]
    assert (row["p_value"], row["tie_rate"], np.isnan(row["replicates_needed"])) == (1, 1, True)


def test_holm_correction_covers_selectors_and_scenarios():
    adjusted = adjust_p_values(pd.Series([0.01, 0.04, np.nan, 0.03, 0.005]))
    assert adjusted.tolist() == pytest.approx([0.03, 0.06, np.nan, 0.06, 0.02], nan_ok=True)
    frames = [make_validity([0.3 * index] * 30, key, data) for index, key in enumerate("abc") for data in "de"]
    for scope, family_size in (("overall", 2), ("scenario", 4)):
        row = compare(*frames, scope=scope).sort_values("p_value").iloc[0]
        assert row["p_value"] / row["uncorrected_p_value"] == pytest.approx(family_size)


def test_required_replicates_match_the_power_formula_with_many_seeds():
    frames = make_validity([0.5] * 1000), make_validity([0.0, 1.0] * 500, "b")
    expected = ((stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) * 0.5 / 0.02) ** 2
    assert compare(*frames, difference=0.02)["replicates_needed"].item() == pytest.approx(expected, rel=0.01)


def test_false_positive_rate_holds_where_a_paired_t_test_fails():
    studies = 2.0 * (np.random.RandomState(0).rand(40, 10) < 0.1)
    frames = [make_validity(regret, f"b{index}") for index, regret in enumerate(studies)]
    assert (compare(make_validity([0.2] * 10), *frames)["uncorrected_p_value"] < 0.05).mean() <= 0.05
    assert (np.abs(studies.mean(axis=1) - 0.2) > stats.t.ppf(0.975, 9) * stats.sem(studies, axis=1)).mean() > 0.25


def test_mean_rank_is_not_decided_by_one_scenario():
    regrets = {"a": [0.1, 0.1, 0.3, 45], "b": [0.2, 0.2, 0.3, 0.2], "c": [0, 0, 0, 0]}
    frames = [
        make_validity([regret], metric, f"d{index}", aside="yardstick" * (metric == "c"))
        for metric, values in regrets.items()
        for index, regret in enumerate(values)
    ]
    overall = summarize_selectors(pd.concat(frames, ignore_index=True))[1]
    assert overall["mean_rank"].tolist() == pytest.approx([5.5 / 4, 6.5 / 4, np.nan], nan_ok=True)
