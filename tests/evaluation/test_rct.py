import numpy as np
import pandas as pd
import pytest
from scipy import stats

import catebench
from catebench import data, objectives
from catebench.data.rct import RctSplit, split_randomized_draw
from catebench.errors import UserError
from catebench.evaluation.rct import summary
from catebench.evaluation.rct.estimates import ObjectiveEstimator, estimate_reference_losses
from catebench.evaluation.rct.summary import Panel
from catebench.study import PEHE, ComponentConfig
from catebench.types import Draw, Sample

STUDY_OVERRIDES = [
    *("split=rct", "data.n=500", "replicates=3", "learner=zero,s,t", "model=linear", "metric=dr,plugin_t"),
    *("nuisance=linear", "nuisance.folds=2", "data=file", "data.treatment=w", "data.outcome=y"),
    *("data.covariates=[a,b,c,d]", "data.propensity=e"),
]


def simulate_sample(seed, row_count=4000, cluster_size=1):
    """A trial whose effect is 1 + 2 x1, with a propensity of 0.3 or 0.6 and noise that clusters share."""
    rng, clusters = np.random.RandomState(seed), np.arange(row_count) // cluster_size
    X = rng.normal(size=(row_count, 4))[clusters]
    e = np.where(X[:, 1] > 0, 0.6, 0.3)
    w = (rng.rand(row_count)[clusters] < e).astype(float)
    y = 3 + 2 * X[:, 1] + w * (1 + 2 * X[:, 0]) + rng.normal(size=row_count)[clusters]
    return Sample(X, w, y, propensity=e, clusters=clusters if cluster_size > 1 else None)


def make_estimator(sample):
    return ObjectiveEstimator(split_randomized_draw(Draw(sample), RctSplit(confounders="x2"), 0))


def make_panel(values, **fields):
    values = np.array(values, dtype=float)
    return Panel(values, np.arange(values.shape[1]), np.full(values.shape[2], 1 / values.shape[2]), **fields)


@pytest.fixture
def run_rct(tmp_path):
    sample = simulate_sample(0)
    frame = pd.DataFrame(sample.X, columns=list("abcd")).assign(w=sample.w, y=sample.y, e=sample.propensity)
    frame.assign(noise=np.random.RandomState(1).normal(size=len(frame))).to_csv(tmp_path / "trial.csv", index=False)

    def run_study(*overrides, report=False):
        arguments = [*STUDY_OVERRIDES, "data.path=trial.csv", *overrides]
        return catebench.run(arguments, out=tmp_path / "study", cache=None, jobs=0, report=report)

    return run_study


@pytest.mark.parametrize("cluster_size", [1, 5])
def test_differences_of_pehe_are_unbiased_and_their_intervals_cover(cluster_size):
    estimates = []
    for seed in range(60):
        estimator = make_estimator(simulate_sample(seed, 1000, cluster_size))
        x = estimator.sample.X[:, 0]
        first, second = estimator.estimate_objective(PEHE, np.array([np.zeros_like(x) + 2, 1 + x]))
        panel = Panel((first - second)[None, None], np.zeros(1), estimator.group_weights)
        estimates.append(list(summary.estimate_mean_given_seeds(panel, "difference").values()))
    means, lows, highs = np.transpose(estimates)
    expected = (1 + 4) - 1  # E(2 - tau)^2 - E(1 + x - tau)^2
    assert abs(means.mean() - expected) < 3 * stats.sem(means) < 0.5
    assert ((lows <= expected) & (expected <= highs)).sum() >= stats.binom.ppf(0.005, 60, 0.95)
    assert (highs - lows).mean() / 4 == pytest.approx(means.std(), rel=0.3)


def test_each_objective_matches_its_closed_form():
    estimator = make_estimator(simulate_sample(0, 40_000))
    effects = 1 + 2 * estimator.sample.X[None, :, 0]
    policy_value = stats.norm.cdf(0.5) + 2 * stats.norm.pdf(0.5)
    for name, expected in {"pehe": -5, "policy_value": policy_value, "autoc": 0.9032 * 2, "qini": 0.2821 * 2}.items():
        values = estimator.estimate_objective(ComponentConfig("objective", name, name, {}), effects)
        assert values[0] @ estimator.group_weights == pytest.approx(expected, rel=0.05)


def test_an_objective_without_row_values_gets_the_same_groups_by_jackknife():
    objectives.register("rows")(lambda effects, target, sample: effects * target)
    objectives.register("total")(lambda effects, target, sample: sample.mean(effects * target))
    estimator = make_estimator(simulate_sample(0, 1030, 5))
    configs = [ComponentConfig("objective", name, name, {}) for name in ("rows", "total")]
    np.testing.assert_allclose(*(estimator.estimate_objective(config, estimator.sample.X.T) for config in configs))


def test_a_nonlinear_objective_is_rejected():
    objectives.register("mae")(lambda effects, target, sample: np.abs(effects - target))
    estimator = make_estimator(simulate_sample(0, 1000))
    with pytest.raises(UserError, match="objective=mae is not linear"):
        estimator.estimate_objective(ComponentConfig("objective", "mae", "mae", {}), estimator.sample.X.T)


def test_best_and_median_candidates_are_named_on_the_other_half():
    losses = np.array([[0, 9, 0, 9], [5, 1, 5, 1], [3, 4, 3, 4], [0, 9, 0, 9]])
    best, median = estimate_reference_losses(losses, np.full(4, 0.25))
    assert (best.tolist(), median.tolist()) == ([5, 9, 5, 9], [3, 4, 3, 4])


@pytest.mark.parametrize("seed_count", [2, 50])
def test_more_seeds_do_not_remove_the_error_of_the_test_rows(seed_count):
    groups = [1, 2, 4, 9]
    estimate = summary.estimate_mean([make_panel([[groups] * seed_count])], "x")
    assert (estimate["x_low"], estimate["x_high"]) == pytest.approx(stats.t.interval(0.95, 3, 4, stats.sem(groups)))


def test_seeds_add_their_variance_and_that_of_an_unseen_seed():
    seeds = np.array([1, 2, 4, 9])
    estimate = summary.estimate_mean([make_panel([np.tile(seeds[:, None], 6)], unseen_deviation=8)], "x")
    expected = stats.t.interval(0.95, 3, 4, np.hypot(stats.sem(seeds), 8 / 4))
    assert (estimate["x_low"], estimate["x_high"]) == pytest.approx(expected)
    assert np.isnan(summary.estimate_mean([make_panel([[[1, 2, 4]]])], "x")["x_low"])


@pytest.mark.parametrize(
    ("other", "variance_ratio"), [({}, 1), ({"test_digest": "overlapping"}, 1), ({"source": "another"}, 0.5)]
)
def test_only_scenarios_of_other_data_add_precision(other, variance_ratio):
    values = [[[1, 2, 4, 9]] * 2]
    moments = summary.PanelMoments.from_panels([make_panel(values), make_panel(values, **other)])
    assert moments.row_covariance[0, 0] == pytest.approx(variance_ratio * stats.sem([1, 2, 4, 9]) ** 2)


def test_differences_are_paired():
    shared = np.random.RandomState(0).normal(0, 100, (5, 20))
    gaps = np.tile([1.0, 3.0], (5, 10))
    pairs = summary.compare_items([make_panel([shared + gaps, shared])]).set_index(["item", "baseline"])
    expected = (2, *stats.t.interval(0.95, 19, 2, stats.sem(gaps[0])))
    assert pairs.loc[(0, 1), ["difference", "difference_low", "difference_high"]].tolist() == pytest.approx(expected)
    assert pairs["told_apart"].tolist() == [False, True, True, False]
    assert pairs["baseline_leads"].tolist() == [False, True, False, True]


def test_a_study_scores_candidates_and_blends_without_a_verdict(run_rct):
    results = run_rct("rule=best,softmax", "objective=pehe,autoc", report=True)
    assert not {"verdict", "claims", "diagnostics", "summary"} & results.tables.keys()
    assert "root_pehe" not in results.candidates
    candidates = results.candidates.groupby("candidate")[["relative_mse", "true_autoc"]].mean()
    assert candidates.loc["zero"].tolist() == [0, 0]
    assert candidates.loc["t/linear"].tolist() == pytest.approx([-5, 0.9032 * 2], rel=0.2)

    regrets = results.table("rct_regrets").query("objective == 'pehe'")
    selected = results.validity.query("rule == 'best'").merge(regrets, on=["seed", "objective", "metric", "rule"])
    selected = selected.merge(results.candidates, left_on=["seed", "selected"], right_on=["seed", "candidate"])
    assert len(selected) == 6
    np.testing.assert_allclose(selected["value"], selected["relative_mse"])
    values = regrets.groupby(["metric", "rule"])["value"].mean()
    pairs = results.table("rct_comparisons").query("objective == 'pehe'")
    pairs = pairs.set_index(["metric", "rule", "baseline_metric", "baseline_rule"])["difference"]
    assert pairs["dr", "softmax", "dr", "best"] == pytest.approx(values["dr", "softmax"] - values["dr", "best"])

    design = results.table("rct_design").iloc[0]
    assert design[["test_rows", "thinned_rows", "can_rank", "beats_constant"]].tolist() == [2000, 500, True, True]
    assert design["ate_low"] < 1 < design["ate_high"]
    assert design["naive_bias_low"] > 1
    page = (results.folder / "report.html").read_text()
    for text in (repr(results), page):
        assert "biased the difference in means by" in text
        assert "oot PEHE" not in text
        assert "verdict" not in text
    assert max(map(len, results.tables.values())) < 100


def test_a_trial_that_cannot_rank_the_pool_is_set_apart(run_rct):
    results = run_rct("data.outcome=y,noise", "split.confounding=0,1", "learner=zero,s")
    can_rank = results.table("rct_design").groupby("data.outcome")["can_rank"].sum()
    assert can_rank.to_dict() == {"noise": 0, "y": 2}
    rows = results.table("rct_summary").query("metric == 'random choice'")
    assert rows.loc[rows["data.outcome"] == "noise", "scaled_regret"].isna().all()
    overall = rows.loc[rows["scope"] == "overall", "scaled_regret"].item()
    assert overall == pytest.approx(rows.loc[rows["data.outcome"] == "y", "scaled_regret"].mean())
    assert repr(results).count("Set apart: its 2,000 test rows cannot rank the pool") == 2


def test_assumptions_are_checked_on_the_whole_trial(run_rct):
    with pytest.raises(UserError, match="'b' contradicts the known propensity.* other rows"):
        run_rct("data.propensity=0.45")


def test_a_generator_must_return_one_table(tmp_path):
    data.register("redrawn", has_truth=False)(lambda seed: Draw(simulate_sample(seed)))
    with pytest.raises(UserError, match="needs one fixed table"):
        catebench.run([*STUDY_OVERRIDES[:8], "data=redrawn"], out=tmp_path / "study", cache=None, jobs=0)


def test_the_default_is_ten_replicates(command):
    status, output, _ = command("data=nsw", "split=rct", "learner=zero", "metric=dr", "--dry-run", "--no-cache")
    assert (status, output.splitlines()[0]) == (0, "trials: 10")


def test_a_stored_study_reruns_loads_and_rebuilds_a_trial(run_rct, command):
    results = run_rct("split.hidden=[b]", "replicates=2")
    status, output, _ = command("--rerun", results.folder, "--out", "rerun", "--no-cache")
    assert (status, "have the same results" in output) == (0, True)
    assert "(hidden from learners and metrics: b)" in output
    merged = catebench.load([results.folder, "rerun"])
    pd.testing.assert_frame_equal(merged.table("rct_summary"), results.table("rct_summary"))
    trial = results.get_trial()
    assert (trial.test.columns, trial.test.propensity) == (("a", "c", "d"), None)


def test_merging_more_seeds_of_a_scenario_is_rejected(run_rct):
    first = run_rct("replicates=1", "learner=zero,s").folder.rename("first")
    second = run_rct("replicates=1", "learner=zero,s", "seed=1").folder
    with pytest.raises(UserError, match="Cannot merge other seeds.*rct_summary of data=file.*--rerun"):
        catebench.load([first, second])
