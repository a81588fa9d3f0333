"""Estimates on the rows of all arms."""

import shutil

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import catebench
from catebench.cli import main
from catebench.evaluation.arms import clip_arm_propensities, combine_propensities

OVERRIDES = [
    *("data.treatment=arm", "data.outcome=y", "data.covariates=[x,z]", "data.treated=[A,B]", "learner=s,t"),
    *("metric=dr", "model=linear", "nuisance=linear", "first_stage=linear"),
]


def draw_table(row_count=3000, probabilities=((0.15, 0.75, 0.1), (0.15, 0.1, 0.75))):
    """Draw a binary x that sets the arms' probabilities. A's effect is 4 x - 2, and B's is 3 - 4 x."""
    rng = np.random.RandomState(0)
    x, z = np.arange(row_count) % 2, rng.normal(size=row_count)
    e = np.array(probabilities)[x]
    arms = (rng.uniform(size=(row_count, 1)) > e.cumsum(axis=1)).sum(axis=1)
    y = z + x + np.choose(arms, [0, 4 * x - 2, 3 - 4 * x]) + rng.normal(0, 0.5, row_count)
    table = pd.DataFrame({"x": x, "z": z, "arm": np.array(["none", "A", "B"])[arms], "y": y})
    return table.assign(e0=e[:, 0], e1=e[:, 1], e2=e[:, 2])


def run_study(table, directory, *overrides):
    return catebench.run([*OVERRIDES, *overrides], data=table, out=directory, cache=None, jobs=0, report=False)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("arms") / "study"
    return run_study(draw_table(), directory, "policy.direction=maximize", "policy.cost=[0.5,1]")


def test_contrast_propensities_combine_into_the_multinomial():
    assert_allclose(combine_propensities(np.array([[0.6 / 0.8], [0.2 / 0.4]])), [[0.2], [0.6], [0.2]])
    assert_allclose(combine_propensities(np.array([[1.0], [0.0]])), [[0], [1], [0]], atol=1e-8)


def test_the_clip_follows_each_arm_and_keeps_the_sum():
    propensities = np.array([[0.5, 1.0, 0.0], [0.49, 0.0, 0.0], [0.01, 0.0, 1.0]])
    expected = [[0.5, 0.979, 0.02], [0.49, 0.02, 0.02], [0.01, 0.001, 0.96]]
    assert_allclose(clip_arm_propensities(propensities, np.array([0.5, 0.49, 0.01])), expected)


def test_average_effects_describe_all_rows(results, tmp_path):
    # On their own rows, the contrasts would average -1.13 and -0.13.
    known = run_study(draw_table(), tmp_path / "known", "data.propensity=[e0,e1,e2]", "replicates=2")
    for diagnostics in results.diagnostics, known.diagnostics:
        assert diagnostics[["data", "joint_data", "arm", "joint_rows"]].to_numpy().tolist() == [
            ["file(treated=A)", "file", "A", 3000],
            ["file(treated=B)", "file", "B", 3000],
        ]
        assert_allclose(diagnostics["ate"], [0, 1], atol=0.1)
        # Var(score) = Var(effect) + 0.25 E[1 / e_0 + 1 / e_k] = 7.08
        assert_allclose(diagnostics["ate_high"] - diagnostics["ate"], 1.96 * (7.08 / 3000) ** 0.5, rtol=0.1)


def test_one_policy_and_the_subgroups_cover_all_arms(results):
    # Net of cost, A gains -2.5 or 1.5 and B 2 or -2. The control's mean is 0.5.
    policy = results.policy.set_index("policy")
    assert policy["data"].to_dict() == dict.fromkeys(["targeted", "none", "A", "B"], "file")
    assert_allclose(policy["value"], [2.25, 0.5, 0, 0.5], atol=0.12)
    assert_allclose(
        policy.loc["targeted", ["arm_1_fraction", "arm_2_fraction", "mean_cost"]].tolist(), [0.5, 0.5, 0.75]
    )
    assert 1.5 < policy.loc["targeted", "gain_low"] < 1.75 < policy.loc["targeted", "gain_high"]
    by_x = results.subgroups.query("by == 'x'")
    assert by_x[["data", "arm", "row_count"]].to_numpy().tolist() == [["file", arm, 1500] for arm in "AABB"]
    assert_allclose(by_x["effect"], [-2, 2, 3, -1], atol=0.15)


def test_a_budget_is_spent_across_arms_at_each_rows_cost(tmp_path):
    table = draw_table().assign(price=lambda rows: 1 + rows["x"])
    overrides = "policy.direction=maximize", "policy.cost=[0.25,price]", "policy.budget=0.25", "data.n=2000"
    targeted = run_study(table, tmp_path / "study", *overrides).policy.iloc[0]
    # A has the higher gain for its cost, and takes 0.125 of the budget. B costs 1 where it gains.
    assert_allclose(targeted[["arm_1_fraction", "arm_2_fraction", "mean_cost"]].tolist(), [0.5, 0.125, 0.25], atol=0.02)


def test_merging_keeps_the_rows_of_all_arms(results, tmp_path):
    merged = catebench.load([results.folder, shutil.copytree(results.folder, tmp_path / "copy")])
    for name in "policy", "subgroups", "diagnostics":
        pd.testing.assert_frame_equal(merged.table(name), results.table(name))


def test_the_text_names_each_contrast(results):
    text = " ".join(repr(results).split())
    assert text.count("Arms of arm: control 'none'") == 1
    for label in "AB":
        assert f"when arm is '{label}' instead of 'none', over 3,000 rows of all 3 arms" in text
    assert text.count("treat 100% of rows (50% with 'A', 50% with 'B')") == 1


def test_rows_at_which_one_arm_is_absent_are_excluded_for_all_arms(tmp_path):
    table = draw_table(probabilities=((0.4, 0.3, 0.3), (0.5, 0.5, 0)))
    diagnostics = run_study(table, tmp_path / "study").diagnostics
    assert_allclose(diagnostics["joint_no_overlap_rows"], 1500, atol=20)
    assert diagnostics["no_overlap_rows"].iloc[0] == 0
    assert_allclose(diagnostics["ate"], [-2, 3], atol=0.12)


def test_refit_predicts_a_column_for_each_arm(results):
    rows, expected = pd.DataFrame({"x": [0, 1], "z": [0.0, 0.0]}), [[-2, 3], [2, -1]]
    model = results.refit(draw_table())
    assert list(model.weights) == ["A: t/linear", "B: t/linear"]
    assert_allclose(model.predict(rows), expected, atol=0.2)
    rows.to_csv("rows.csv", index=False)
    draw_table(2000).to_csv("newer.csv", index=False)
    flags = "--input", "rows.csv", "--output", "scored.csv", "--newer-table", "newer.csv"
    assert main(["--predict", str(results.folder), *flags]) == 0
    assert_allclose(pd.read_csv("scored.csv")[["effect_A", "effect_B"]], expected, atol=0.2)
    assert pd.read_csv("scored.csv")["recommended_arm"].tolist() == model.predict_policy(rows).tolist() == ["B", "A"]


def test_get_trial_reproduces_a_contrast(results):
    table = draw_table()
    trial = results.get_trial("file(treated=B)", table=table, cache="cache")
    assert trial.differences == []
    assert trial.effects.shape == (2, table["arm"].isin(["none", "B"]).sum())
