"""The summary that opens the report on a table, and the figures of its policy and subgroups."""

import html
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import catebench
from catebench.report.policy_text import build_table_summaries

POLICY_COLUMNS = "treated_fraction arm_1_fraction arm_2_fraction mean_cost value gain gain_low gain_high"
UNPROVEN_TARGETING = (0.5, 0.3, 0.2, 0.5, 1.1, 0.1, -0.2, 0.4)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The arm <b> changes churn by -2 where plan is $pro$, and by 1 elsewhere. The arm 2 has no effect."""
    rng = np.random.RandomState(0)
    table = pd.DataFrame({"plan": rng.choice(["basic", "$pro$"], 900), "offer": rng.choice(["none", "<b>", "2"], 900)})
    table["churn"] = (table["offer"] == "<b>") * np.where(table["plan"] == "basic", 1, -2) + rng.normal(0, 0.1, 900)
    keys = "data.treatment=offer data.outcome=churn data.control=none data.treated=['<b>','2'] data.covariates=[plan] "
    keys += "data.propensity=0.5 learner=t model=linear nuisance=linear metric=dr "
    keys += "policy.direction=minimize policy.value=3 policy.cost=1"
    out = tmp_path_factory.mktemp("summary")
    return catebench.run(keys.split(), data=table, out=out, cache=None, jobs=0, report=False)


def build_paragraphs(results, policy_keys=None, **tables):
    record = results.record if policy_keys is None else {**results.record, "policy": policy_keys}
    (summary,) = build_table_summaries(catebench.Results(results.folder, record, results.tables | tables))
    return summary.build_paragraphs()


def describe_decision(results, *rows, **policy_keys):
    policy = pd.DataFrame(rows, columns=POLICY_COLUMNS.split()).assign(data="file")
    return build_paragraphs(results, {"direction": "minimize", **policy_keys}, policy=policy)["Decision"]


def test_page_opens_with_the_summary_and_keeps_labels_as_text(helpers, results):
    report = helpers.render_report(results, scenarios="file(treated=<b>)")
    source = report.page.read_text("utf-8").split("<nav")[0]
    assert "<b>" not in source
    for expected in (
        "<h1>The effect of offer on churn</h1>",
        "DataFrame, 900 rows",
        "Compared with 'none', '<b>' lowers churn by 0.",
        "offer = 2 is not shown to change churn",
        "Target by the predicted effect: treat 5",
        "a fall of 1 in churn as worth 3, net of the cost of treating a row (on average 1).",
        "The effect of '<b>' on churn varies with plan. It is −",
        "where plan is $pro$, and ",
        "though the effect of offer = 2 may still vary",
    ):
        assert expected in html.unescape(source)
    assert "Recommended" not in source
    assert {"policy", "subgroups-1-file-treated-b"} <= report.figures
    assert {"plan: $pro$", "treated: <b>", "effect on churn (lower is better)"} <= report.texts
    assert "treated: 2" not in report.texts
    assert report.layout_errors == []
    for sentences in build_paragraphs(results).values():
        assert all(sentence.replace("−", "-") in repr(results) for sentence in sentences)


def test_curve_shows_the_true_gains(results):
    """Each unit spent on $pro$ gains 3 * 2 - 1. At random, it gains about 3 * 0.5 - 1."""
    targeted, untargeted = (line.get_xydata()[5] for line in results.plot("policy").axes[0].lines[:2])
    assert targeted[1] / targeted[0] == pytest.approx(5, abs=0.2)
    assert untargeted[1] / untargeted[0] == pytest.approx(0.5, abs=0.4)


def test_without_a_direction_only_the_key_is_named(results):
    assert build_paragraphs(results, {})["Decision"] == [
        "No advice without a goal.",
        "To learn whom to treat, set policy.direction=maximize if a higher churn is better, or minimize.",
    ]


def test_a_single_arm_is_advised_only_if_it_beats_all_others(results):
    control, first = (0, 0, 0, 0, 0, -1, -1.5, -0.4), (1, 1, 0, 1, 1, 0, 0, 0)
    assert describe_decision(results, UNPROVEN_TARGETING, control, first, (1, 0, 1, 1, 0.5, -0.5, -0.9, -0.1))[:3] == [
        "Give every row '<b>'. Targeting is not shown to do better.",
        "Giving every row '<b>' beats treating nobody by 1.00 per row (95% interval 0.40 to 1.50).",
        "Targeting would treat 50% of rows (30% with '<b>', 20% with offer = 2), at a mean cost of 0.5 per row. "
        "Its further gain is estimated at 0.10 per row (95% interval −0.20 to 0.40).",
    ]
    assert describe_decision(results, UNPROVEN_TARGETING, control, first, (1, 0, 1, 1, 0.5, -0.5, -1.1, 0))[:2] == [
        "No option is shown to be best. Giving every row '<b>' scores best without targeting, but is not shown to beat "
        "giving every row offer = 2.",
        "The best untargeted option beats treating nobody by 1.00 per row (95% interval 0.40 to 1.50).",
    ]


def test_harmful_arms_are_not_advised(results):
    control, first, second = (0,) * 8, (1, 1, 0, 1, -2, -2, -2.5, -1.5), (1, 0, 1, 1, -1, -1, -1.3, -0.6)
    assert describe_decision(results, control, control, first, second)[:3] == [
        "Treat nobody. Targeting is not shown to do better.",
        "Giving every row offer = 2 would lose 1.00 per row (95% interval 0.60 to 1.30).",
        "Targeting does not differ from treating nobody.",
    ]


@pytest.mark.parametrize(
    ("control_high", "untargeted_low", "expected"),
    [
        (-0.1, 0, "Treat 50% of rows at random (giving them '<b>'). Targeting is not shown to do better."),
        (-0.1, -0.2, "but is not shown to beat every other untargeted option."),
        (0, -0.2, "but is not shown to beat treating nobody."),
    ],
)
def test_a_budget_never_advises_an_arm_that_exceeds_it(results, control_high, untargeted_low, expected):
    untargeted, control = (0.5, 0.5, 0, 0.5, 1, 0, untargeted_low, 0), (0, 0, 0, 0, 0, -1, -1.9, control_high)
    arms = (1, 1, 0, 1, 2, 1, 0.5, 1.5), (1, 0, 1, 1, 0, -1, -2, -0.1)
    headline, *_, terms = describe_decision(results, UNPROVEN_TARGETING, untargeted, control, *arms, budget=0.5)
    assert headline.endswith(expected)
    assert terms.endswith("The budget is 0.5 per row, treated or not.")


def test_binary_outcome_is_in_percentage_points(results):
    diagnostics = results.diagnostics.assign(ate=[-0.05, 0.01], ate_low=[-0.07, -0.01], ate_high=[-0.03, 0.03])
    inputs = results.inputs.astype({"type": object}).replace({"type": {"numeric": "binary"}})
    assert build_paragraphs(results, diagnostics=diagnostics, inputs=inputs)["Average effect"] == [
        "Compared with 'none', '<b>' lowers churn by 5.0 percentage points (95% interval 3.0 to 7.0).",
        "Compared with 'none', offer = 2 is not shown to change churn: the estimate is 1.0 percentage points "
        "(95% interval −1.0 to 3.0).",
    ]


def test_format_1_has_a_summary_without_arm_labels():
    paragraphs = build_paragraphs(catebench.load(Path(__file__).parents[1] / "fixtures" / "format_1"))
    assert paragraphs["Average effect"] == [
        "Compared with the control, the treatment is not shown to change re78: the estimate is 1,618 "
        "(95% interval −560 to 3,796)."
    ]
    assert paragraphs["Who responds"] == ["No group is shown to respond differently, though the effect may still vary."]
