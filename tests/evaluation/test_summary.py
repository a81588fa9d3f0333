import numpy as np
import pandas as pd
import pytest
from scipy import stats

from catebench.evaluation import intervals
from catebench.evaluation.summary import summarize_selectors
from catebench.report.summary_text import describe_leader
from catebench.storage.study_directory import StudyResults


def make_validity(regret, metric="a", data="d", **columns):
    fixed = {"nuisance": "n", "rule": "best", "status": "ok", "aside": "", "unit": "", "median_gap": 1.0}
    fixed |= {"outcome_sd": 1.0, "kendall": 0.5, "spearman": 0.5, "top1": (np.array(regret) == 0) * 1.0}
    varying = {"seed": range(len(regret)), "regret": regret, "relative_regret": regret}
    return pd.DataFrame({"data": data, "metric": metric, **fixed, **varying, **columns})


def test_scaled_regret_is_a_ratio_of_means_in_outcome_sds():
    summary = summarize_selectors(make_validity([1.0, 100.0], median_gap=[4.0, 200.0], outcome_sd=[1.0, 100.0]))[0]
    assert summary["scaled_regret"].item() == pytest.approx((1 + 1) / (4 + 2))


def test_overall_weights_scenarios_equally():
    overall = summarize_selectors(pd.concat([make_validity([0.1] * 8), make_validity([0.4, 0.6], data="e")]))[1].iloc[0]
    assert (overall["scaled_regret"], overall["worst_scaled_regret"]) == pytest.approx((0.3, 0.5))


def test_intervals_are_nan_with_one_unit():
    assert summarize_selectors(make_validity([0.3]))[0].filter(like="_low").isna().all(axis=None)
    assert np.isnan(summarize_selectors(make_validity([0.0, 0.0], median_gap=0.0))[0]["scaled_regret"].item())


def test_zero_regret_interval_allows_for_unobserved_bad_selection():
    validity = make_validity([0.0] * 10, median_gap=3.0, best_value=6.0, kendall=0.9, spearman=1.0)
    summary = summarize_selectors(validity)[0].iloc[0]
    rate = 1 - 0.025 ** (1 / 10)  # the highest rate of bad picks that gives none in 10 trials 2.5% of the time
    expected = {
        "scaled_regret_low": 0,
        "scaled_regret_high": rate * 2,
        "regret_high": rate * 2 * 3,
        "relative_regret_high": rate * 2 * 3 / 6,
        "kendall_low": (1 - rate) * 0.9,
        "spearman_low": (1 - rate) - rate,
        "top1_low": 1 - rate,
    }
    assert summary[list(expected)].to_dict() == pytest.approx(expected, rel=0.03)


def test_a_blend_can_have_an_interval_below_zero():
    summary = summarize_selectors(make_validity(np.linspace(-0.6, -0.4, 30), top1=np.nan))[0].iloc[0]
    assert summary["scaled_regret_low"] < -0.5 < summary["scaled_regret_high"] < 0


def test_undefined_correlations_are_counted_and_not_taken_as_zero():
    summary = summarize_selectors(make_validity([0.0] * 3, kendall=[1.0, np.nan, 0.5]))[0].iloc[0]
    assert (summary["kendall"], summary["undefined_correlations"]) == (0.75, 1)


@pytest.mark.parametrize("hit_count", [0, 1, 3, 7, 10])
def test_top1_has_the_clopper_pearson_interval(hit_count):
    summary = summarize_selectors(make_validity([0.0] * hit_count + [1.0] * (10 - hit_count)))[0].iloc[0]
    expected = stats.binomtest(hit_count, 10).proportion_ci(method="exact")
    assert (summary["top1_low"], summary["top1_high"]) == pytest.approx(expected, abs=0.01)


def test_more_top1_hits_on_the_same_trials_never_lower_a_bound():
    validity = pd.concat([make_validity([1.0] * 5, data=name) for name in "def"])
    order = np.random.RandomState(0).permutation(15)
    hit_counts = [0, 0.25, 0.75, *range(1, 16)]  # a tie is a fraction of a hit
    selectors = [
        validity.assign(metric=str(count), top1=np.clip(count - order, 0, 1), aside="x") for count in hit_counts
    ]
    overall = summarize_selectors(pd.concat(selectors))[1]
    assert (np.diff(overall[["top1", "top1_low", "top1_high"]], axis=0) > -1e-12).all()


def test_independent_seeds_counts_a_shared_seed_or_file_once():
    def count_seeds(**columns):
        tables = summarize_selectors(
            pd.concat([make_validity([0.1, 0.5] * 3), make_validity([0.2, 0.3] * 3, data="e", **columns)])
        )
        return [table["independent_seeds"].tolist() for table in tables]

    assert count_seeds() == [[6, 6], [6], [6, 6, 6]]
    assert count_seeds(unit=list("abcabc")) == [[6, 3], [3], [6, 3, 3]]


@pytest.mark.parametrize(
    ("offset", "unit", "expected"),
    [
        (0.0, "", "a and b do not differ significantly (8 trials, 4 independent seeds)"),
        (9.0, "", "a did best (8 trials, 4 independent seeds),"),
        (0.0, "one", "a and b do not differ significantly (8 trials, 4 random splits)"),
    ],
)
def test_the_leader_sentence_states_the_seed_count(offset, unit, expected):
    regrets = {"a": [0.1, 0.5, 0.2, 0.3], "b": offset + np.array([0.4, 0.1, 0.6, 0.2])}
    validity = pd.concat([make_validity(regrets[metric], metric, data, unit=unit) for metric in "ab" for data in "de"])
    tables = dict(
        zip(("summary", "overall", "comparisons"), summarize_selectors(validity), strict=True), validity=validity
    )
    assert describe_leader(StudyResults(None, {}, tables)).startswith(expected)
    tables["comparisons"] = tables["comparisons"].drop(columns="independent_seeds")
    assert "(8 trials)" in describe_leader(StudyResults(None, {}, tables))


def test_resplits_of_a_file_add_no_precision():
    regret = [0.1, 0.5, 0.2, 0.9]
    single, repeated = (
        summarize_selectors(make_validity(regret * repeat_count, unit=list("abcd") * repeat_count))
        for repeat_count in (1, 10)
    )
    for table in (0, 1):
        pd.testing.assert_frame_equal(single[table].drop(columns="trials"), repeated[table].drop(columns="trials"))
    assert summarize_selectors(make_validity(regret, unit="one"))[0]["interval_over"].item() == "splits"


def test_perfectly_correlated_scenarios_add_no_precision():
    regret = np.random.RandomState(0).exponential(size=10)
    summary, overall, _ = summarize_selectors(pd.concat([make_validity(regret, data=name) for name in "def"]))
    assert overall["scaled_regret_high"].item() == pytest.approx(summary["scaled_regret_high"].iloc[0])


def test_two_selectors_get_the_paired_t_interval():
    rng = np.random.RandomState(0)
    first = rng.exponential(size=12)
    second = first + rng.normal(0.1, 0.05, 12)
    row = summarize_selectors(pd.concat([make_validity(first), make_validity(second, "b")]))[2].iloc[-1]
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(expected)
    assert row["told_apart"]


def test_excluded_selector_is_never_the_leader():
    frames = [make_validity([0.0, 0.0], "baseline", data, aside="yardstick") for data in "de"]
    frames += [make_validity([0.1, 0.1], "partial"), *(make_validity([0.5, 0.7], "eligible", data) for data in "de")]
    _, overall, comparisons = summarize_selectors(pd.concat(frames))
    assert comparisons.query("scope == 'overall'")["metric"].tolist() == ["eligible"]
    assert overall["aside"].tolist() == ["yardstick", "some scenarios only", ""]


def test_pairwise_critical_value_matches_tukey_for_independent_estimates():
    assert intervals.compute_pairwise_critical_value(np.eye(6)) == pytest.approx(
        stats.studentized_range.ppf(0.95, 6, np.inf) / 2**0.5, rel=0.02
    )
