"""Run docs/paper-tutorial.md at a small size, and test comparisons, figures and tables on its two studies."""

import contextlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import matplotlib.style
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from scipy import stats

import catebench
from catebench import UserError
from catebench.cli import main
from catebench.registry import REGISTRIES

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/paper-tutorial.md").read_text("utf-8")
SHARED_DATA = ROOT.parent / "shared/data"
SMALL_OVERRIDES = ["replicates=3", "nuisance.folds=2", "model.linear.alpha=1", "--jobs", "0", "--no-cache"]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The variables of the tutorial's Python blocks, after the plugin is unregistered."""
    (_, plugin), *blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    namespace = {"directory": tmp_path_factory.mktemp("paper")}
    trial = ["data=welfare", f"data.folder={SHARED_DATA}", "data.n=500"]
    trial = trial if SHARED_DATA.is_dir() else ["data=nsw", "data.n=null", "split.confounding=0", "split.test=0.3"]
    with contextlib.chdir(namespace["directory"]), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(namespace["directory"])
        patch.setattr("catebench.report.page._select_scenarios", lambda *_: [])  # their figures are slow
        Path("weighted_dr.py").write_text(plugin, "utf-8")
        for block in (block for language, block in blocks if language == "sh"):
            arguments = shlex.split(block.replace("\\\n", " "))[1:]
            sizes = trial if "split=rct" in arguments else ["data.n=300", "split.n_test=200"]
            assert main([*arguments, *SMALL_OVERRIDES, *sizes]) == 0
        patch.undo()
        del sys.modules["weighted_dr"], REGISTRIES["metric"]._components["dr_weighted"]
        del REGISTRIES["nuisance_function"]._components["variance"]
        for block in (block for language, block in blocks if language == "python"):
            exec(block, namespace)
    return namespace | {name: catebench.load(namespace["directory"] / name) for name in ("simulated", "real")}


def get_row_labels(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def test_every_file_that_the_tutorial_names_exists(tutorial):
    names = re.findall(r"`(\S+\.(?:tex|html))`", PAGE) + re.findall(r'savefig\("(.*?)"', PAGE)
    assert len(names) == 8
    assert [name for name in names if not (tutorial["directory"] / name).is_file()] == []


def test_differences_equal_those_of_the_summaries(tutorial):
    results = tutorial["simulated"]
    rows = results.compare_selectors("dr").fillna({"data": ""})
    assert len(rows) == 2 * 3 * (2 + 2 * 3)
    means = pd.concat([results.summary, results.overall.assign(data="")]).set_index(["objective", "data", "metric"])
    for row in rows.itertuples():
        values = means.loc[:, row.statistic]
        expected = values[row.objective, row.data, row.metric] - values[row.objective, row.data, "dr"]
        assert row.difference == pytest.approx(expected, abs=1e-12)
    overall = tutorial["tests"].query("scope == 'overall'")
    assert overall["p_value"].tolist() == overall["uncorrected_p_value"].tolist()


def test_rct_comparison_uses_the_stored_errors_of_the_test_rows(tutorial):
    rows = tutorial["real"].compare_selectors("dr").set_index("metric")
    stored = tutorial["real"].table("rct_comparisons").query("baseline_metric == 'dr'").set_index("metric")
    assert (set(rows["statistic"]), len(rows)) == ({"regret"}, 3)
    assert rows["difference"].to_dict() == stored["difference"].drop("dr").to_dict()
    errors = np.linalg.norm(stored.loc[rows.index, ["row_error", "seed_error", "unseen_error"]], axis=1)
    assert (rows["difference_high"] - rows["difference"] >= stats.norm.ppf(0.975) * errors).all()
    assert (rows["difference_high"] <= stored["difference_high"].drop("dr") + 1e-12).all()


def test_plot_draws_the_chosen_metrics_the_baseline_and_plugins_in_the_callers_style(tutorial):
    # From the defaults, because importing causalml in another test changes the global style.
    with matplotlib.style.context(["default", {"font.size": 12, "axes.facecolor": "ivory"}]):
        figure = tutorial["simulated"].plot("spread", metrics=["r"], baseline="dr")
    assert sorted(get_row_labels(figure)) == ["dr", "dr_weighted", "r"]
    assert {text.get_size() for text in figure.findobj(Text) if text.get_text()} == {12}
    assert figure.axes[0].get_facecolor() == matplotlib.colors.to_rgba("ivory")
    figure = tutorial["simulated"].plot("scores", metrics="r", objective="qini", scenario="nie_wager_d")
    assert sorted(axes.get_title() for axes in figure.axes) == ["dr_weighted", "r"]
    assert figure.get_supxlabel().startswith("Qini")


def test_a_full_figure_keeps_the_baseline_and_plugins(tutorial, monkeypatch):
    monkeypatch.setattr("catebench.report.drawing.MAX_ROWS", 1)
    assert sorted(get_row_labels(tutorial["simulated"].plot("spread", baseline="r"))) == ["dr_weighted", "r"]


def test_report_explains_the_plugin_without_importing_it(tutorial, command):
    assert command("--report", tutorial["real"].folder, "--baseline", "r", "--out", "again")[0] == 0
    page = Path("again/report.html").read_text("utf-8")
    assert "<dt>dr_weighted</dt><dd>The DR loss, with each row weighted" in page
    assert "Paired tests against r" in page
    assert "weighted_dr" not in sys.modules


def test_matrix_has_every_metric_and_baseline_in_every_scenario(tutorial):
    results = tutorial["simulated"]
    lines = (results.folder / "figures/matrix-1-pehe.md").read_text("utf-8").splitlines()[2:]
    cells = {name: values for name, *values in (re.split(r"\s*\|\s*", line)[1:-1] for line in lines)}
    assert cells["Metric"] == ["nie_wager_a", "nie_wager_d", "Overall"]
    assert {"dr", "r", "plugin_t", "dr_weighted", "random choice", "best fixed candidate"} < cells.keys()
    expected = results.baselines.query("objective == 'pehe' and baseline == 'random choice'")["scaled_regret"]
    assert cells["random choice"] == [f"{value:.2f}" for value in expected]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda results: results.compare_selectors("drr"), "'drr'.*dr"),
        (lambda results: results.compare_selectors("dr", metrics=["dr"]), "No other contender"),
        (lambda results: results.compare_selectors(difference=0), "difference must be a positive number"),
        (lambda results: results.plot("leaderboard", metrics=["ipw"]), "'ipw'"),
        (lambda results: results.plot("leaderboard", objective="autoc"), "'autoc'"),
        (lambda results: results.plot("leaderboard", scenario="nie_wager_a"), "covers all scenarios"),
        (lambda results: results.plot("baseline"), "needs a baseline"),
        (lambda results: results.plot("other", "r"), "Pass one of: objectives, leaderboard, .*scores, "),
    ],
)
def test_invalid_arguments_are_named(tutorial, call, message):
    with pytest.raises(UserError, match=message):
        call(tutorial["simulated"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["metric=r"], "'dr'"), (["rule=best,average"], "matches 2 selectors. Pass one of: dr/best, dr/average")],
)
def test_baseline_flag_is_checked_before_any_fit(arguments, message, capsys):
    assert main([*arguments, "--baseline", "dr", "--jobs", "0", "--out", "study"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("study").exists()


def test_nuisance_quality_matches_the_arrays_of_the_trials(run):
    results = run("learner=t", "metric=dr", "data=nie_wager_d", "nuisance.clip=0.2", "nuisance.folds=2")
    expected = []
    for trial in (results.get_trial(seed=seed, cache="cache") for seed in (0, 1)):
        estimates, truth = trial.nuisances["dr"], trial.truth["validation"]
        errors = [np.sqrt(np.mean((estimates[name] - getattr(truth, name)) ** 2)) for name in ("e", "mu1")]
        expected.append([*errors, truth.e.std(), np.isin(estimates.e, [0.2, 0.8]).mean()])
    rows = results.nuisance_quality.set_index("target")
    actual = [*rows.loc[["e", "mu1"], "rmse"], *rows.loc["e", ["true_sd", "clipped"]]]
    assert actual == pytest.approx(np.mean(expected, axis=0))
    assert actual[-1] > 0


def test_format_1_gets_mean_ranks_and_comparisons():
    results = catebench.load(shutil.copytree(ROOT / "tests/fixtures/format_1", "old"))
    overall = results.overall[results.overall["aside"].isna()]
    assert overall["mean_rank"].tolist() == stats.rankdata(overall["scaled_regret"]).tolist()
    with pytest.raises(UserError, match="matches 2 selectors"):
        results.compare_selectors(overall["metric"].iloc[0])
    rows = results.compare_selectors("{metric}/{rule}".format(**overall.iloc[0]))
    expected = overall["scaled_regret"].iloc[1:] - overall["scaled_regret"].iloc[0]
    actual = rows.query("scope == 'overall' and statistic == 'scaled_regret'")["difference"]
    assert actual.tolist() == pytest.approx(expected.tolist())
