"""Allocations, gains and subgroups against published, hand-computed and simulated values."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from catebench.evaluation.policy import (
    HeldOutTable,
    SplitPredictions,
    allocate_arms,
    build_costs,
    compute_allocation,
    evaluate_candidates,
    evaluate_policy,
)
from catebench.evaluation.subgroups import evaluate_subgroups
from catebench.study import Policy
from catebench.types import ColumnSchema, Sample

EFFECTS = np.array([[30.0, 40, 10], [10, 50, 55]])
COSTS = np.array([[3.0] * 3, [6.0] * 3])


def test_the_allocation_matches_maq():
    rng = np.random.RandomState(42)
    effects, costs, scores = rng.randn(1000, 5).T, rng.rand(1000, 5).T, rng.randn(1000, 5).T
    allocation = compute_allocation(effects, costs, np.ones(1000), 0.1)
    assert (allocation[1:] * scores).sum() / 1000 == pytest.approx(0.005729002695991717, rel=1e-9)


@pytest.mark.parametrize(("budget", "expected"), [(1, 40 / 3), (2, 70 / 3), (4, 125 / 3), (5, 45), (None, 45)])
def test_the_allocation_by_hand(budget, expected):
    allocation = compute_allocation(EFFECTS - COSTS, COSTS, np.ones(3), budget)
    assert (allocation[1:] * EFFECTS).sum() / 3 == pytest.approx(expected)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [1, 2, 2]),
        ({"budget": 0.9}, [0, 0, 0]),
        ({"budget": 1}, [0, 1, 0]),
        ({"budget": 4.5}, [1, 1, 2]),
        ({"value": 0.1}, [0, 1, 0]),
    ],
)
def test_new_rows_get_whole_arms_within_the_budget(keys, expected):
    assert allocate_arms(EFFECTS, COSTS, Policy("maximize", **keys)).tolist() == expected
    assert allocate_arms(-EFFECTS, COSTS, Policy("minimize", **keys)).tolist() == expected


def test_a_free_arm_needs_no_budget():
    costs = np.array([[0.0] * 3, [6.0] * 3])
    assert allocate_arms(EFFECTS, costs, Policy("maximize", budget=2)).tolist() == [1, 1, 2]


def test_tied_rows_share_the_margin_by_weight():
    allocation = compute_allocation(np.array([[2.0, 1, 1]]), np.ones((1, 3)), np.array([2.0, 1, 5]), 0.625)
    assert allocation[1] == pytest.approx([1, 0.5, 0.5])


def make_table(true_effects, predictions, cost=0.0, *, noise=0.0, seed=0, X=None, folds=None, **fields):
    """Build a randomized table with exact outcome models. Without noise, its scores are the true mean outcomes."""
    outcomes = np.vstack([np.zeros(np.shape(true_effects)[1]), true_effects])
    (arm_count, row_count), rng = outcomes.shape, np.random.RandomState(seed)
    w = rng.permutation(row_count) % arm_count
    y = outcomes[w, np.arange(row_count)] + noise * rng.normal(size=row_count)
    return HeldOutTable(
        sample=Sample(np.zeros((row_count, 1)) if X is None else X, w.astype(float), y, **fields),
        arms=tuple("0AB"[:arm_count]),
        outcomes=outcomes,
        propensities=np.full(outcomes.shape, 1 / arm_count),
        is_estimated=False,
        splits=[SplitPredictions(np.arange(row_count), np.array(predictions, dtype=float), folds)],
        selected=(0,) * (arm_count - 1),
        costs=build_costs(Policy("maximize", cost=cost), arm_count - 1, row_count, {}),
        variance_factor=1.0,
        has_heterogeneity=True,
    )


def get_policies(table, direction="maximize", **keys):
    return evaluate_policy(table, Policy(direction, **keys))["policy"].set_index("policy")


@pytest.mark.parametrize(
    ("direction", "value", "cost", "expected_values", "expected_gain"),
    [
        ("maximize", 1, 0, [1.5, 0, 1], 0.5),
        ("minimize", 1, 0, [0.5, 0, -1], 0.5),
        ("maximize", 2, 5, [0.75, 0, -3], 0.75),
    ],
)
def test_the_gain_by_hand(direction, value, cost, expected_values, expected_gain):
    policies = get_policies(make_table([[4, 2, 0, -2]], [[[3, 2, -1, -1]]], cost), direction, value=value)
    assert policies["value"].tolist() == pytest.approx(expected_values)
    assert policies.at["targeted", "gain"] == pytest.approx(expected_gain)


def test_the_rival_under_a_budget_mixes_two_arms():
    """The arms' mean net benefits are 23.67 and 32.33, and a budget of 4 buys the second for a third of the rows."""
    table = make_table(EFFECTS, EFFECTS[:, None], [3, 6])
    policies, untargeted = get_policies(table, budget=4), (2 * 80 / 3 + 115 / 3) / 3 - 4
    assert policies.index.tolist() == ["targeted", "untargeted", "0", "A", "B"]
    assert policies["value"].tolist()[:2] == pytest.approx([125 / 3 - 4, untargeted])
    assert policies.at["targeted", "gain"] == pytest.approx(125 / 3 - 4 - untargeted)
    curve = evaluate_policy(table, Policy("maximize"))["policy_curve"]
    assert (curve["value"] + curve["mean_cost"]).iloc[[1, 3, 7, 9]].tolist() == pytest.approx(
        [40 / 3, 70 / 3, 125 / 3, 45]
    )


@pytest.mark.parametrize("budget", [0.01, 0.03, 0.07])
def test_a_constant_prediction_spends_a_budget_untargeted(budget):
    table = make_table(np.ones((1, 700)), np.ones((1, 1, 700)), 0.1, noise=1, folds=np.arange(700) % 3)
    assert get_policies(table, budget=budget).loc["targeted", ["gain_low", "gain_high"]].tolist() == [0, 0]


def test_splits_are_averaged_and_unscored_rows_are_excluded():
    splits = [
        SplitPredictions(np.array(rows), [np.array([signs])]) for rows, signs in [([0, 3], [1, -1]), ([0, 1], [-1, 1])]
    ]
    table = replace(make_table([[4, 2, 100, -2]], [[[0] * 4]]), splits=splits)
    assert get_policies(table)["value"].tolist() == pytest.approx([(4 / 2 + 2) / 3, 0, 4 / 3])


def test_the_interval_is_a_paired_one_that_widens_with_the_pool_and_the_shared_rows():
    x = np.random.RandomState(1).normal(size=(10, 20_000))
    table = make_table([1 + x[0]], [1 + x[:1]], noise=1)
    error = stats.sem((table.scores[1] - table.scores[0]) * (x[0] < -1))

    def get_z_score(table):
        return np.subtract(*get_policies(table).loc["targeted", ["gain", "gain_low"]]) / error

    assert get_z_score(table) == pytest.approx(1.96, rel=0.02)
    assert get_z_score(replace(table, variance_factor=2)) == pytest.approx(1.96 * 2**0.5, rel=0.02)
    assert 2.6 < get_z_score(make_table([1 + x[0]], [1 + x], noise=1)) < 2.9  # Bonferroni's value is 2.81


def test_the_luckiest_of_many_candidates_seldom_claims_a_gain():
    claim_count = 0
    for seed in range(60):
        predictions = 1 + np.random.RandomState(1000 + seed).normal(size=(1, 20, 300))
        table = make_table(np.ones((1, 300)), predictions, cost=1, noise=1, seed=seed)
        claim_count += (evaluate_candidates(table, Policy("maximize"))["gain_low"] > 0).any()
    assert claim_count <= 3


def test_rows_without_an_event_do_not_prove_a_saving():
    """The effect equals the cost. By chance, the 100 rows that the policy leaves untreated have no event."""
    is_targeted = np.arange(2000) >= 100
    table = make_table(np.zeros((1, 2000)), [[is_targeted]], cost=0.02)
    events = (table.sample.w == 1) & is_targeted & (np.arange(2000) % 10 == 0)
    table = replace(table, sample=replace(table.sample, y=events.astype(float)))
    assert get_policies(table).at["targeted", "gain_low"] < 0


def test_outcome_models_that_err_where_an_arm_is_rare_give_few_claims():
    """The treatment has no effect. The treated arm's model, and the candidate built on it, extrapolate badly."""
    claims = []
    for seed in range(40):
        rng = np.random.RandomState(seed)
        x = rng.normal(size=400)
        e, error = special.expit(8 * x), np.minimum(x + 1, 0) + np.maximum(x - 1, 0)
        table = replace(
            make_table([error], [[error]]),
            sample=Sample(np.zeros((400, 1)), rng.binomial(1, e).astype(float), rng.normal(size=400)),
            outcomes=np.array([-np.maximum(error, 0), np.minimum(error, 0)]) * 4,
            propensities=np.array([1 - e, e]),
            splits=[SplitPredictions(np.arange(400), [np.where(abs(x) > 1, x, 1)[None]])],
        )
        tables = table, replace(table, is_estimated=True)
        claims.append([evaluate_candidates(item, Policy("maximize")).at[0, "gain_low"] > 0 for item in tables])
    unchecked_rate, checked_rate = np.mean(claims, axis=0)
    assert unchecked_rate > 0.2
    assert checked_rate <= 0.05


def test_quantiles_are_cut_within_folds():
    """The effect is uniform on [-1, 3], and each fold's model has another intercept."""
    effects, folds = np.linspace(-1, 3, 1000), np.arange(1000) % 2
    frames = evaluate_subgroups(make_table([effects], [[effects + 9 * folds]], X=effects[:, None], folds=folds))
    quantiles = frames["subgroups"].query("by == 'predicted effect'")
    assert quantiles["effect"].tolist() == pytest.approx([-0.6, 0.2, 1, 1.8, 2.6], abs=0.01)
    assert quantiles["row_count"].tolist() == [200] * 5
    profile = frames["subgroup_profiles"].iloc[0]
    assert [profile["bottom_mean"], profile["top_mean"]] == pytest.approx([-0.6, 2.6], abs=0.01)
    assert evaluate_subgroups(make_table([0 * effects], [[folds]], noise=1, folds=folds)) == {}


def make_coded_table(age_sign=1, city_codes=(0, 1, 2, 3)):
    age = np.tile(np.arange(20.0, 80), 30)
    city = np.random.RandomState(2).permutation(np.repeat([0, 1, 2, 3], [1000, 786, 7, 7]))
    X = np.column_stack([np.arange(1800) % 7, age_sign * age, np.take(city_codes, city)])
    levels = dict(zip(city_codes, ["Oslo", "007", "Rome", "Bern"], strict=True))
    schema = ColumnSchema("day", int, {}), ColumnSchema("age", int, {}), ColumnSchema("city", str, levels)
    effects = np.array([2.0 * (age >= 60) + (city == 1), np.ones(1800)])
    fields = {"columns": ("day", "age", "city"), "categorical": (2,), "schema": schema}
    return make_table(effects, effects[:, None], noise=1, X=X, **fields)


def test_covariate_groups_have_the_labels_of_the_data():
    frames = evaluate_subgroups(make_coded_table())
    assert frames["effect_modifiers"].query("significant")[["arm", "covariate", "rank"]].to_numpy().tolist() == [
        ["A", "age", 1],
        ["A", "city", 2],
    ]
    groups = frames["subgroups"].query("by != 'predicted effect'")
    assert groups["group"].tolist() == ["under 40", "40 to under 60", "60 or more", "Oslo", "007", "(other)"]
    assert groups["row_count"].tolist() == [600, 600, 600, 1000, 786, 14]
    expected = np.array([0, 0, 2, 0, 1, 0]) + np.repeat([786 / 1800, 2 / 3], 3)
    assert ((groups["effect_low"] < expected) & (expected < groups["effect_high"])).all()
    assert not any(name in frame.to_csv() for frame in frames.values() for name in ("Rome", "Bern"))


def test_a_boolean_covariate_has_boolean_labels():
    flags = np.arange(200.0) % 2
    table = make_table([flags], [[0 * flags]], noise=0.01, X=flags[:, None], schema=(ColumnSchema("member", bool, {}),))
    groups = evaluate_subgroups(table)["subgroups"]
    assert dict(zip(groups["group"], groups["effect"], strict=True)) == pytest.approx({"False": 0, "True": 1}, abs=0.01)


def test_groups_do_not_depend_on_the_coding():
    original, recoded = (
        evaluate_subgroups(table)["subgroups"].sort_values(["by", "effect"]).select_dtypes("number").to_numpy()
        for table in (make_coded_table(), make_coded_table(-0.1, (7, 2, 0, 5)))
    )
    assert recoded == pytest.approx(original)
