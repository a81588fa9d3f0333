"""What must not change a score, on rows with weights, ties, categories and missing values."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from catebench.errors import NotApplicable
from catebench.registry import metrics

ROW_COUNT = 301
NAMES = list(metrics)


@pytest.fixture
def mixed_case(simulated):
    metric_case, random = simulated(ROW_COUNT), np.random.RandomState(1)
    X = np.column_stack([metric_case.sample.X.round(1), random.randint(3, size=ROW_COUNT), np.full(ROW_COUNT, 0.1)])
    X[random.uniform(size=X.shape) < [0.1, 0.1, 0]] = np.nan
    metric_case.sample = replace(metric_case.sample, X=X, categorical=(1,))
    tau = metric_case.truth.effect
    return metric_case, np.array([tau, tau.round(), 0 * tau, 0 * tau + 0.7, *random.normal(size=(5, ROW_COUNT))])


def add_weights(metric_case, name):
    """Assign integer row weights, and return the parameters that the metric then needs."""
    metric_case.sample = replace(
        metric_case.sample, weights=np.random.RandomState(2).randint(1, 4, ROW_COUNT).astype(float)
    )
    return {"radius": 0.3} if name == "drm" else {}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_scores_are_invariant_to_row_order_and_other_candidates(mixed_case, name, weighted):
    metric_case, effects = mixed_case
    parameters = add_weights(metric_case, name) if weighted else {}
    scores = metric_case.score(name, effects, **parameters)
    assert np.isfinite(scores).all()
    order = np.random.RandomState(3).permutation(ROW_COUNT)
    assert_allclose(metric_case.select_rows(order).score(name, effects[:, order], **parameters), scores, atol=1e-10)
    if not metrics[name].traits.pool_dependent:
        assert_array_equal([metric_case.score(name, effect, **parameters)[0] for effect in effects], scores)


# AUTOC is a sum over rows and not an integral, so splitting a row in two moves it a little. Copies would also narrow
# the standard errors that `recommended` reads.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"random", "autoc", "recommended"}))
def test_a_weight_counts_as_copies_of_the_row(mixed_case, name):
    metric_case, effects = mixed_case
    if name == "matching":  # missing values take the unweighted median
        metric_case.sample = replace(metric_case.sample, X=np.nan_to_num(metric_case.sample.X))
    parameters = add_weights(metric_case, name)
    copies = np.repeat(np.arange(ROW_COUNT), metric_case.sample.weights.astype(int))
    repeated = metric_case.select_rows(copies)
    repeated.sample = replace(repeated.sample, weights=None)
    expected = repeated.score(name, effects[:, copies], **parameters)
    assert_allclose(metric_case.score(name, effects, **parameters), expected, atol=1e-10)


def test_drm_refuses_to_estimate_its_radius_from_weighted_rows(mixed_case):
    metric_case, effects = mixed_case
    add_weights(metric_case, "drm")
    with pytest.raises(NotApplicable, match="weights"):
        metric_case.score("drm", effects)


@pytest.mark.parametrize(("name", "expected"), [("qini", 0), ("autoc", 0), ("auuc", 0), ("blp", 1)])
def test_a_constant_scores_exactly_even_with_rounding_noise(mixed_case, name, expected):
    metric_case, _ = mixed_case
    add_weights(metric_case, name)
    mu0 = metric_case.truth.mu0
    assert_array_equal(metric_case.score(name, [0 * mu0, 0 * mu0 + 0.1, (mu0 + 0.1) - mu0]), expected)


@pytest.mark.parametrize("name", ["qini", "autoc"])
def test_areas_depend_only_on_the_ranking(mixed_case, name):
    metric_case, effects = mixed_case
    assert_array_equal(metric_case.score(name, np.exp(effects)), metric_case.score(name, effects))


@pytest.mark.parametrize("name", ["matching", "drm"])
def test_a_covariates_unit_matters_only_without_standardizing(simulated, name):
    metric_case = simulated(ROW_COUNT)
    X, scores = np.column_stack([metric_case.sample.X, np.random.RandomState(1).normal(size=ROW_COUNT)]), []
    for unit in (1, 1000):
        metric_case.sample = replace(metric_case.sample, X=X * [1, unit])
        scores.append(
            [metric_case.score(name, metric_case.truth.effect, standardise=flag)[0] for flag in (True, False)]
        )
    assert list(np.isclose(*scores)) == [True, False]


@pytest.mark.parametrize("name", [name for name in NAMES if metrics[name].traits.quadratic])
def test_quadratic_trait_matches_the_loss(mixed_case, name):
    metric_case, effects = mixed_case
    losses = metric_case.compute_scores(name, np.outer([0, 1, 2, 3], effects[0])).row_losses
    assert_allclose(np.diff(losses, 3, axis=0), 0, atol=1e-9)
    assert (np.diff(losses, 2, axis=0) >= -1e-9).all()
