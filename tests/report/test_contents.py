"""The report's figures, text and layout, and the derived tables behind them."""

import html
import re

import matplotlib
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from catebench.registry import models
from catebench.report.drawing import create_figure, use_report_style, wrap_label
from catebench.report.metric_sections import build_robustness_section
from catebench.report.summary_text import list_findings
from catebench.report.tables import Leaderboard

PER_SCENARIO = {"data", "truth", "effects", "scores"}


def read_page_text(report):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", report.page.read_text("utf-8"))).split())


def test_swept_study_has_every_figure(swept_report):
    assert swept_report.figures == {
        *("leaderboard", "differences", "scenarios", "sweep-data-n", "spread", "nuisances", "rules"),
        *("favourite-learners", "learners", "learners-swept"),
        *(f"{name}-1-sleeping-pill-n-300" for name in PER_SCENARIO),
    }
    assert {"age", "sleep quality", "effect on sleep quality", "pill"} <= swept_report.texts
    assert swept_report.layout_errors == []
    directory = swept_report.results.folder / "figures"
    assert {path.stem for path in directory.glob("*.png")} == swept_report.figures
    table_names = {"leaderboard", "differences", "scenarios", "matrix", "nuisance-quality", "candidates"}
    assert {path.stem for path in directory.glob("*.tex")} == table_names
    assert all(f"## {name}\n" in (directory / "captions.md").read_text("utf-8") for name in swept_report.figures)
    assert not any(b"/Type3" in path.read_bytes() for path in directory.glob("*.pdf"))


def test_data_without_truth_has_verdict_figures(special_names):
    assert special_names.figures == {"subgroups", "verdict", "calibration", "targeting", "data", "effects"}
    assert special_names.layout_errors == []
    assert "Recommended: a&b_%" in read_page_text(special_names)
    assert "caled regret" not in read_page_text(special_names)


def test_baselines_match_direct_computation(swept_report):
    trials = swept_report.results.validity.drop_duplicates(["data", "seed"]).set_index(["data", "seed"])
    errors = swept_report.results.candidates.pivot(index=["data", "seed"], columns="candidate", values="root_pehe")
    regret = errors.sub(errors.min(axis=1), axis=0).div(trials["outcome_sd"], axis=0).groupby("data").mean()
    by_scenario = regret.div((trials["median_gap"] / trials["outcome_sd"]).groupby("data").mean(), axis=0)
    scaled = by_scenario.mean()
    stored = swept_report.results.baselines.pivot(index="data", columns="baseline", values="scaled_regret").loc[
        regret.index
    ]
    assert stored["random choice"].tolist() == pytest.approx(by_scenario.mean(axis=1).tolist())
    assert stored["best fixed candidate"].tolist() == pytest.approx(by_scenario[scaled.idxmin()].tolist())
    baselines = swept_report.results.baselines.query("scope == 'overall'")
    assert baselines["scaled_regret"].tolist() == pytest.approx([scaled.mean(), scaled.min()])
    assert baselines["top1"].iloc[0] == pytest.approx(1 / 6)
    assert f"random choice scores {scaled.mean():.2f}, and always using {scaled.idxmin()}," in read_page_text(
        swept_report
    )


def test_findings_name_the_leader_and_its_worst_scenario(swept_report):
    best = swept_report.results.overall.query("aside.isna()").sort_values("scaled_regret").iloc[0]
    name = "/".join(best[["metric", "nuisance", "rule"]])
    leader_rows = swept_report.results.summary.merge(best[["metric", "nuisance", "rule"]].to_frame().T)
    _, margin, _, worst_case = list_findings(Leaderboard(swept_report.results))
    assert f"{name} scored {best['scaled_regret']:.2f}".replace("-", "−") in margin
    assert worst_case.startswith(
        f"{name} did worst on {leader_rows.loc[leader_rows['scaled_regret'].idxmax(), 'data']}"
    )


def test_trial_regrets_average_to_overall_scaled_regret(swept_report):
    leaderboard = Leaderboard(swept_report.results)
    means = leaderboard.trials.groupby("name")["scaled_regret"].mean()[leaderboard.selectors["name"]]
    assert means.tolist() == pytest.approx(leaderboard.selectors["scaled_regret"].tolist())
    assert (leaderboard.selectors.groupby("metric")["color"].nunique() == 1).all()


def test_candidate_summary_matches_direct_computation(swept_report):
    errors = swept_report.results.candidates.pivot_table("root_pehe", "candidate", "data")
    summary = swept_report.results.table("candidate_summary").query("scope == 'overall'").set_index("candidate")
    assert summary["rank"].to_dict() == pytest.approx(errors.rank().mean(axis=1).to_dict())
    assert summary["root_pehe"].to_dict() == pytest.approx(errors.mean(axis=1).to_dict())
    assert summary["trials"].tolist() == [6] * 6


def test_selection_shares_match_direct_computation(swept_report):
    shares, selector = (
        swept_report.results.table("selections").set_index("candidate"),
        "metric == 'dr' and nuisance == 'linear'",
    )
    expected = swept_report.results.validity.query(f"{selector} and rule == 'best'")["selected"].value_counts(
        normalize=True
    )
    assert shares.query(f"{selector} and rule == 'best'")["share"].to_dict() == pytest.approx(expected.to_dict())
    expected = swept_report.results.weights.query(selector).groupby("candidate")["weight"].sum() / 6
    assert shares.query(f"{selector} and rule == 'stack'")["share"].to_dict() == pytest.approx(expected.to_dict())
    assert shares.query("source == 'pool'")["share"].tolist() == pytest.approx([1 / 6] * 6)


def test_the_smallest_study_with_a_failed_fit(helpers, tmp_path, monkeypatch):
    class Raises(Ridge):
        def fit(self, *arguments, **keywords):
            raise RuntimeError("no <b>luck</b>")

    models.register("raises")(lambda: Raises())
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)  # the user's own settings are ignored and restored
    before = dict(matplotlib.rcParams)
    report = helpers.render_report(
        helpers.run_study(tmp_path / "study", "learner=s,t", "model=linear,raises", "replicates=1")
    )
    assert dict(matplotlib.rcParams) == before
    assert report.figures == {"leaderboard", "favourite-learners", "learners", *PER_SCENARIO}
    assert report.layout_errors == []
    assert "RuntimeError: no <b>luck</b>" in read_page_text(report)

    empty_report = helpers.render_report(
        helpers.run_study(tmp_path / "nothing", "learner=s,t", "model=raises", "replicates=1")
    )
    assert empty_report.figures == {"data", "truth"}
    assert "nothing to compare" in read_page_text(empty_report)


def test_the_largest_study_stays_readable(helpers, tmp_path):
    results = helpers.make_largest_study(tmp_path / "study")
    report = helpers.render_report(results, scenarios="nie_wager_a(n=500,noise=2)")
    assert report.layout_errors == []
    assert set(results.overall["metric"]) | set(results.summary["data"]) <= report.texts
    assert report.page.stat().st_size < 3_000_000


def test_layout_check_detects_overlap_and_clipping(swept_report):
    check = type(swept_report)(swept_report.results)
    with use_report_style():
        figure = create_figure(1)
        for x, text in ((0.5, "one"), (0.505, "two"), (0.99, "outside")):
            figure.text(x, 0.5, text)
        matplotlib.backends.backend_agg.FigureCanvasAgg(figure)
        check.inspect_layout(figure)
    assert check.layout_errors == ["'one' overlaps 'two'", "'outside' is cut off"]


def test_long_names_wrap_and_keep_their_ends():
    assert wrap_label("dr/boosting_grid(rate=0.1,leaves=4)", 20) == "dr/boosting_grid\n(rate=0.1,leaves=4)"
    cut = wrap_label("".join(np.repeat(list("abc"), 100)), 20, 1)
    assert (cut[0], "…" in cut, cut[-1], len(cut)) == ("a", True, "c", 20)


def test_swept_selector_key_has_a_sweep_figure(helpers, tmp_path):
    results = helpers.run_study(
        tmp_path / "study", "model=linear", "metric=dr,r", "nuisance.clip=0.01,0.2", "replicates=1"
    )
    with use_report_style():
        assert [chart.name for chart in build_robustness_section(Leaderboard(results))] == ["sweep-nuisance-clip"]
