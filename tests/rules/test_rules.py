import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

from catebench.registry import metrics, rules
from catebench.rules import Evidence
from catebench.rules.selection import TRAINING_LOSSES
from catebench.types import Sample


def apply_rule(name, evidence, **parameters):
    return rules[name].target(evidence, **parameters)


def build_score_evidence(losses, learners=(), **consulted):
    consulted = {name: np.array(values, dtype=float) for name, values in consulted.items()}
    return Evidence(np.array(losses, dtype=float), None, None, None, tuple(learners), None, consulted)


def build_squared_error_evidence(effects, target, curvature=1.0, row_weights=None):
    effects, target = np.array(effects, dtype=float), np.array(target, dtype=float)
    sample = Sample(target[:, None], 0 * target, target, weights=row_weights)

    def compute_row_losses(effects):
        return curvature * (effects - target) ** 2

    row_losses = compute_row_losses(effects)
    return Evidence(sample.mean(row_losses), row_losses, effects, sample, (), compute_row_losses)


def draw_problem(seed, candidate_count, row_count):
    random = np.random.RandomState(seed)
    truth = random.normal(size=row_count)
    effects = truth * random.uniform(0.5, 1.5, (candidate_count, 1)) + random.normal(size=(candidate_count, row_count))
    return (
        effects,
        truth + random.normal(size=row_count),
        random.uniform(0.1, 1, row_count),
        random.uniform(0.5, 2, row_count),
    )


def compute_gradient(evidence, target, curvature, blend_weights, nu):
    blend = blend_weights @ evidence.effects
    return (1 - nu) * evidence.sample.mean(2 * curvature * (blend - target) * evidence.effects) + nu * evidence.losses


def test_best_weights_tied_candidates_equally():
    assert_array_equal(apply_rule("best", build_score_evidence([2, 1, 1])), [0, 0.5, 0.5])


def test_two_level_selects_within_each_learner_first():
    evidence = build_score_evidence(
        [0, 3, 1, 2, 4], ["dr", "dr", "r", "r", "mine"], dr=[9, 8, 0, 0, 0], r=[0, 0, 7, 6, 0]
    )
    assert_array_equal(apply_rule("two_level", evidence), [0, 0, 0, 1, 0])


def test_two_level_uses_the_metric_where_the_training_loss_is_uninformative():
    assert_array_equal(apply_rule("two_level", build_score_evidence([2, 1], ["mine", "mine"])), [0, 1])
    assert_array_equal(apply_rule("two_level", build_score_evidence([2, 1], ["t", "t"], factual=[5, 5])), [0, 1])
    assert_array_equal(
        apply_rule("two_level", build_score_evidence([2, 1], ["t", "t"], factual=[np.nan, np.nan])), [0, 1]
    )
    assert_array_equal(apply_rule("two_level", build_score_evidence([2, 1], ["t", "t"], factual=[5, np.nan])), [1, 0])


def test_two_level_consults_registered_metrics():
    assert set(TRAINING_LOSSES.values()) <= set(metrics)


def test_average_gives_equal_weights():
    assert_array_equal(apply_rule("average", build_score_evidence([1, 2, 3, 4])), 0.25)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_softmax_measures_gaps_by_their_median(scale):
    evidence = build_score_evidence(scale * np.array([5, 6, 7, 1e12]))  # the median gap is 2
    assert_allclose(apply_rule("softmax", evidence, temperature=0.5 / np.log(2)), [4 / 7, 2 / 7, 1 / 7, 0])


def test_softmax_in_the_metrics_units_and_on_a_tie():
    assert_allclose(
        apply_rule("softmax", build_score_evidence([0, np.log(3)]), temperature=1, unit="score"), [0.75, 0.25]
    )
    assert_array_equal(apply_rule("softmax", build_score_evidence([4, 4])), 0.5)


@pytest.mark.parametrize(
    ("name", "parameters", "second"),
    # The objective is (1 - nu) (t - 0.4)^2 + nu (0.16 + 0.2 t).
    [("stack", {}, 0.4), ("q_aggregation", {}, 0.3), ("q_aggregation", {"nu": 0.9}, 0)],
)
def test_blend_of_two_constants_matches_closed_form(name, parameters, second):
    evidence = build_squared_error_evidence([[0, 0], [1, 1]], [0.4, 0.4])
    assert_allclose(apply_rule(name, evidence, **parameters), [1 - second, second])


@pytest.mark.parametrize("nu", [0, 0.1, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_blends_agree_with_a_general_solver(seed, nu):
    effects, target, curvature, row_weights = draw_problem(seed, 8, 100)
    evidence = build_squared_error_evidence(effects, target, curvature, row_weights)
    expected = minimize(
        lambda x: (1 - nu) * evidence.sample.mean(evidence.evaluate(x @ effects)) + nu * x @ evidence.losses,
        np.full(8, 1 / 8),
        method="SLSQP",
        bounds=[(0, 1)] * 8,
        constraints={"type": "eq", "fun": lambda x: x.sum() - 1},
        tol=1e-14,
    )
    assert_allclose(apply_rule("q_aggregation", evidence, nu=nu), expected.x, atol=1e-5)


@pytest.mark.parametrize("nu", [0, 0.1, 0.5])
@pytest.mark.parametrize("kind", ["many", "few rows", "low rank", "near duplicates", "outlier"])
@pytest.mark.parametrize("seed", range(3))
def test_blend_is_optimal_on_an_ill_conditioned_pool(seed, kind, nu):
    effects, target, curvature, row_weights = draw_problem(seed, 400, 5 if kind == "few rows" else 300)
    random = np.random.RandomState(seed)
    if kind == "low rank":
        effects = random.dirichlet([0.3] * 4, 400) @ effects[:4]
    elif kind == "near duplicates":
        effects = np.tile(effects[:20], (20, 1)) + 10.0 ** random.uniform(-16, -4, (400, 1)) * effects
    evidence = build_squared_error_evidence(effects, target, curvature, row_weights)
    if kind == "outlier":
        outlier_evidence = build_squared_error_evidence(
            [*effects, 1e12 * random.normal(size=300)], target, curvature, row_weights
        )
        blend_weights = apply_rule("q_aggregation", outlier_evidence, nu=nu)
        baseline_loss = evidence.sample.mean(evidence.evaluate(apply_rule("q_aggregation", evidence, nu=nu) @ effects))
        assert evidence.sample.mean(evidence.evaluate(blend_weights @ outlier_evidence.effects)) <= baseline_loss + 1e-7
        return
    blend_weights = apply_rule("q_aggregation", evidence, nu=nu)
    slopes = compute_gradient(evidence, target, curvature, blend_weights, nu)
    assert blend_weights.min() >= 0
    assert_allclose(blend_weights.sum(), 1)
    # For a convex objective, this duality gap bounds the distance to its minimum.
    assert blend_weights @ slopes - slopes.min() < 1e-7


@pytest.mark.parametrize("name", ["stack", "q_aggregation"])
def test_blends_are_invariant_to_scale_offset_order_and_duplicates(name):
    effects, target, curvature, _ = draw_problem(0, 12, 200)
    expected = apply_rule(name, build_squared_error_evidence(effects, target, curvature))
    for scale, level in [(1e-12, 0), (1e12, 0), (1, 1e6)]:
        transformed = build_squared_error_evidence(scale * effects + level, scale * target + level, curvature)
        assert_allclose(apply_rule(name, transformed), expected, atol=1e-8)
    assert_array_equal(apply_rule(name, build_squared_error_evidence(effects[::-1], target, curvature)), expected[::-1])
    assert_array_equal(
        apply_rule(name, build_squared_error_evidence([*effects, *effects], target, curvature)),
        np.tile(expected / 2, 2),
    )
    assert_array_equal(apply_rule(name, build_squared_error_evidence(effects[:1], target)), [1])


def test_every_metric_and_rule_in_one_study(run, tmp_path):
    run("data=nie_wager_b", "learner=s,t,dr", "metric=glob(*)", "rule=glob(*)", "replicates=1", out=tmp_path / "o")
    validity = pd.read_csv(tmp_path / "o" / "validity.csv")
    assert {"plugin_x", "plugin_dr", "plugin_r"} <= set(validity["metric"])
    skipped = validity[validity["status"] != "ok"]
    not_quadratic = {name for name in metrics if not metrics[name].traits.quadratic}
    assert skipped.groupby("rule")["metric"].apply(set).to_dict() == {
        "stack": not_quadratic,
        "q_aggregation": not_quadratic,
        "recommended": set(validity["metric"]) - {"recommended"},
    }
    assert np.isfinite(validity.drop(skipped.index)["regret"]).all()
