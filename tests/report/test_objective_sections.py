import re

import pytest

from catebench import objectives


def test_each_objective_has_its_sections_and_none_mentions_pehe(helpers, tmp_path):
    overrides = ["data=nie_wager_d", "replicates=2", "learner=s,t,x", "model=linear", "metric=dr,r"]
    report = helpers.render_report(helpers.run_study(tmp_path / "study", *overrides, "objective=qini,policy_value"))
    assert report.layout_errors == []
    assert {"objectives", "leaderboard-1-qini", "scores-2-policy-value", "learners-2-policy-value"} <= report.figures
    page = re.sub(r"base64,[^\"]*", "", report.page.read_text("utf-8"))
    assert "By Qini: " in page
    assert "Here cost=0, goal=raise." in page
    assert "Qini, the true value (left is better)" in report.texts
    text = page.partition('<section id="names">')[0] + repr(report.results) + " ".join(report.texts)
    assert "PEHE" not in text

    values = report.results.candidates.query("seed == 0").set_index("candidate")["true_qini"]
    assert any(label.startswith(f"{values.idxmax()}: best") for label in report.texts)
    best_candidate = report.results.candidates.groupby("candidate")["true_qini"].mean().idxmax()
    table = (report.results.folder / "figures" / "candidates-1-qini.md").read_text("utf-8")
    assert re.findall(r"\w+/linear", table)[0] == best_candidate


@pytest.mark.parametrize("objective", ["qini", "broken"])
def test_report_renders_without_any_scaled_regret(helpers, tmp_path, objective):
    objectives.register("broken")(lambda effects, target, sample: 1 / 0)
    overrides = ["data=nie_wager_c", "replicates=2", "learner=s,t", "model=linear", "metric=dr"]
    report = helpers.render_report(helpers.run_study(tmp_path / "study", *overrides, f"objective={objective}"))
    expected = {"qini": "Scaled regret by Qini is undefined for nie_wager_c", "broken": "ZeroDivisionError"}
    assert expected[objective] in report.page.read_text("utf-8")
