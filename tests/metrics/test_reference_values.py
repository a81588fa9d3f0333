"""Every metric on a few rows, against explicit arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from catebench.registry import metrics
from catebench.types import Sample, Truth

EFFECT = [1, 2, -1, 0]
ARMS = np.array([[[1, 1, 0, 1], [2, 3, -1, 1]]])


@pytest.fixture
def four_rows(case):
    """P(own arm) is 1/2, 1/4, 1/2, 1/5; mu1 - mu0 is 1, 1, 2, 0; y - mu_w is 1, -1, 1, 1; DR scores 3, -3, 0, -5."""
    return case(
        Sample(np.array([[0.0], [10], [1], [8]]), w=np.array([1.0, 1, 0, 0]), y=np.array([3.0, 1, 1, 2])),
        Truth(np.array([2.0, 2, 2, 2])),
        e=[0.5, 0.25, 0.5, 0.8],
        mu0=[1, 1, 0, 1],
        mu1=[2, 2, 2, 1],
        m=[2, 1.75, 1, 1.2],
        mu_s=[[0, 1, 2, 3], [3, 3, 3, 3]],
        mu_balanced=[[0, 0, 1, 1], [3, 0, 2, 2]],
        tau=[0, 0, 1, 1],
        reference=[[2, 0, 1, 1], [3, -1 / 3, 0, -1.25]],
    )


def compute_mse(*target):
    return np.mean((np.array(EFFECT) - target) ** 2)


REFERENCE_VALUES = [
    ("plugin_t", {}, compute_mse(1, 1, 2, 0)),
    ("plugin_s", {}, compute_mse(3, 2, 1, 0)),
    ("plugin", {}, compute_mse(0, 0, 1, 1)),
    ("recommended", {"handicap": 10}, compute_mse(2, 0, 1, 1)),  # the held-out reference has an R-loss of 0
    ("oracle", {}, compute_mse(2, 2, 2, 2)),
    ("dr", {}, (4 + 25 + 1 + 25) / 4),
    ("dr", {"clip": 0.25}, compute_mse(3, -3, 0, -4)),
    ("r", {}, ((1 - 0.5) ** 2 + (-0.75 - 1.5) ** 2 + (0 - 0.5) ** 2 + 0.8**2) / 4),
    ("ipw", {}, compute_mse(6, 4, -2, -10)),
    ("ipw", {"clip": 0.25}, compute_mse(6, 4, -2, -8)),
    ("ra", {}, compute_mse(2, 0, 1, -1)),
    ("u", {}, compute_mse(2, -1, 0, -1)),
    ("u", {"clip": 0.25}, compute_mse(2, -1, 0, -0.8 / 0.75)),
    ("matching", {}, compute_mse(2, -1, 2, -1)),
    ("matching", {"neighbours": 2}, compute_mse(1.5, -0.5, 1, 0)),
    ("matching", {"neighbours": 9}, compute_mse(1.5, -0.5, 1, 0)),
    ("dr_switch", {"threshold": 0.25}, compute_mse(3, -3, 0, 0)),
    ("dr_switch", {"threshold": 0.3, "transform": "ipw"}, compute_mse(6, 1, -2, 0)),
    ("dr_cab", {"threshold": 0.5}, compute_mse(3, -1, 0, -2)),
    ("dr_cab", {"threshold": 0.5, "transform": "ipw"}, compute_mse(6, 2.5, -2, -4)),
    ("cfcv", {}, compute_mse(3, 4, 1, -4)),
    ("cfcv", {"clip": 0.25}, compute_mse(3, 4, 1, -3)),
    # The clever covariate is 2, 8, 2, 0, so the step is -4/72; effect^2 / (e (1 - e)) is 4, 64/3, 4, 0.
    ("tmle", {}, compute_mse(1, 1, 2, 0) + 2 * (4 / 72) * (8 + 64 / 3) / 4),
    ("tmle", {"clip": 0.4}, compute_mse(1, 1, 2, 0) + 2 * (1 / 33) * (8 + 4 / 0.24) / 4),
    ("factual", {"outcomes": ARMS}, (1 + 4 + 1 + 1) / 4),
    ("factual_ipw", {"outcomes": ARMS}, (2 + 16 + 2 + 5) / 4),
    ("factual_ipw", {"outcomes": ARMS, "clip": 0.25, "stabilise": True}, (2 + 16 + 2 + 4) / 8),
    # b is 4, 8, 0, 0, or corrected 4, 8, -4, -10; t - effect is 0, -1, 3, 0.
    ("influence", {}, ((-3 + 1) + (-7 - 8 - 0.75 + 4) + (4 + 4.5 + 1) + 0) / 4),
    ("influence", {"corrected": True}, ((-3 + 1) + (-7 - 8 - 0.75 + 4) + (20 - 12 + 4.5 + 1) + 0) / 4),
    ("influence", {"clip": 0.4}, ((-3 + 1) + (-4 - 5 - 0.6 + 4) + (4 + 4.5 + 1) + 0) / 4),
    ("policy_value", {}, (6 + 4 + 2 + 10) / 4),
    ("policy_value", {"goal": "lower", "clip": 0.25}, -8 / 4),
    ("policy_value_dr", {}, (3 - 3) / 4),
    # effect * y is -1, 0 for the controls, and -effect * y is -3, -2 for the treated.
    ("drm", {"radius": 0, "center_outcome": False}, 1.5 + 2 * (-0.5 - 2.5)),
    ("drm", {"margin": 5.2, "center_outcome": False}, 1.5 + (-0.5 - 2.5) + (0 - 2)),
    (
        "drm",
        {"radius": 0.25 * np.log(0.5) + 0.75 * np.log(1.5), "center_outcome": False},
        1.5 + (-0.5 - 2.5) + (-0.25 - 2.25),
    ),
    ("calibration", {"bins": 2}, (abs(0 - 1.5) + abs(-2.5 + 0.5)) / 2),
    ("calibration", {}, (2 + 5 + 1 + 5) / 4),
    ("blp", {}, abs(-0.5 / 5 - 1)),
    # In the candidate's order the DR scores less their mean are -1.75, 4.25, -3.75, 1.25.
    ("autoc", {}, (-1.75 + 2.5 / 2 - 1.25 / 3) / 4),
    ("qini", {}, (-1.75 + 2.5 - 1.25) / 16),
    ("auuc", {}, (-1.75 + 2.5 - 1.25) / 16),
    ("auuc", {"above": "zero"}, (0 / 2 - 3 + 0 - 5 - 5 / 2) / 16),
]


@pytest.mark.parametrize(("name", "parameters", "expected"), REFERENCE_VALUES)
def test_score_matches_reference_value(four_rows, name, parameters, expected):
    assert_allclose(four_rows.score(name, EFFECT, **parameters), [expected], atol=1e-9)


def test_every_metric_has_a_reference_value():
    assert {name for name, *_ in REFERENCE_VALUES} | {"random"} == set(metrics)


def test_dr_policy_value_in_both_directions(four_rows):
    assert_allclose(four_rows.score("policy_value_dr", [1, -1, 1, -1]), 3 / 4)
    assert_allclose(four_rows.score("policy_value_dr", [1, -1, 1, -1], goal="lower"), 8 / 4)
    assert_allclose(four_rows.score("policy_value_dr", [1, -1, 1, -1], goal="lower", clip=0.25), 7 / 4)


@pytest.mark.parametrize("shift", [0, 1, 5])
def test_areas_follow_grf_whatever_the_average_effect(with_dr_scores, shift):
    metric_case = with_dr_scores(np.array([4, 2, 0, -2]) - shift)
    assert_allclose(metric_case.score("autoc", [3, 2, 0, -1]), 1.5)
    assert_allclose(metric_case.score("qini", [3, 2, 0, -1]), 0.625)


def test_tied_rows_share_their_dr_scores(with_dr_scores):
    metric_case = with_dr_scores([4, 2, 0, -2])  # as 3, 3, 0, -2, whose TOC is 2, 2, 1, 0
    assert_allclose(metric_case.score("autoc", [1, 1, 0, -1]), 5 / 4)
    assert_allclose(metric_case.score("qini", [1, 1, 0, -1]), (0.5 + 1 + 0.75) / 4)


def test_dr_loss_of_a_constant_and_with_weights(with_dr_scores):
    assert_allclose(with_dr_scores([4, 2, 0, -2]).score("dr", [[3, 2, 0, -1], [1, 1, 1, 1]]), [0.5, 5])
    assert_allclose(with_dr_scores([0, 0, 3], weights=[1, 1, 2]).score("dr", [0, 0, 0]), 4.5)


def test_weighted_autoc(with_dr_scores):
    metric_case = with_dr_scores([4, 2, -1], weights=[1, 1, 2])  # the mean is 1, and TOC is 3, 2, 0
    assert_allclose(metric_case.score("autoc", [3, 2, 1]), (3 + 2) / 4)


def test_matching_averages_equidistant_rows_by_weight(case):
    sample = Sample(np.array([[0.2], [0.1], [0.3], [0.9]]), np.array([1.0, 0, 0, 0]), np.array([10.0, 2, 6, 100]))
    assert_allclose(case(sample).compute_scores("matching", np.zeros(4)).row_losses[0, 0], (10 - 4) ** 2)
    weighted = case(replace(sample, weights=np.array([1.0, 3, 1, 1])))
    assert_allclose(weighted.compute_scores("matching", np.zeros(4)).row_losses[0, 0], (10 - 3) ** 2)


def test_matching_reads_text_codes_as_categories(case):
    X = np.array([[0.0], [1], [7]])
    sample = Sample(X, np.array([1.0, 0, 0]), np.array([10.0, 2, 6]), categorical=(0,))
    assert_allclose(case(sample).compute_scores("matching", np.zeros(3)).row_losses[0, 0], (10 - 4) ** 2)
