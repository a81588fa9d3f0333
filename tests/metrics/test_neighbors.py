import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from catebench.metrics import neighbors
from catebench.metrics.neighbors import compute_worst_case_mean, estimate_kl_divergence
from catebench.types import Sample


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize(("columns", "levels"), [(1, 4), (3, 5), (20, 2), (4, 1000)])
def test_neighborhoods_agree_with_all_pairwise_distances(monkeypatch, columns, levels, k):
    monkeypatch.setattr(neighbors, "_BATCH_VALUES", 2000)
    random = np.random.RandomState(0)
    queries, points = random.randint(levels, size=(2, 150, columns))
    values, distances = random.normal(size=(2, 150)), cdist(queries, points)
    expected = np.sort(distances)[:, k - 1]
    radii, sums = neighbors.sum_neighborhoods(queries / 10, points / 10, values, k)
    assert_allclose(radii, expected / 10)
    assert_allclose(sums, values @ (distances <= expected[:, None]).T, atol=1e-10)


def test_divergence_matches_reference_value():
    # The third nearest distances are 3, 2, 2, 3 within, and 12, 11, 10, 9 to the reference.
    divergence = estimate_kl_divergence(np.arange(4.0)[:, None], np.arange(10.0, 15)[:, None])
    assert_allclose(divergence, np.log([12 / 3, 11 / 2, 10 / 2, 9 / 3]).mean() + np.log(5 / 3))


def test_divergence_of_normal_and_bernoulli_samples():
    random = np.random.RandomState(0)
    narrow, wide = random.normal(size=(8000, 2)), 2 * random.normal(size=(5000, 2))
    assert_allclose(estimate_kl_divergence(narrow, wide), 2 * (np.log(2) + 1 / 8 - 1 / 2), atol=0.06)
    biased, fair = random.binomial(1, 0.9, (8000, 1)) * 1.0, random.binomial(1, 0.5, (5000, 1)) * 1.0
    assert_allclose(estimate_kl_divergence(biased, fair), 0.9 * np.log(1.8) + 0.1 * np.log(0.2), atol=0.05)


@pytest.mark.parametrize("radius", [1e-4, 0.1, 2, 10])
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_worst_mean_agrees_with_its_dual(radius, scale):
    random = np.random.RandomState(0)
    values, fractions = random.normal(size=200), random.dirichlet(np.full(200, 5))
    dual = minimize_scalar(
        lambda log_multiplier: (
            np.exp(log_multiplier) * (radius + logsumexp(values / np.exp(log_multiplier), b=fractions))
        ),
        bounds=(-25, 10),
        method="bounded",
    )
    assert_allclose(compute_worst_case_mean(scale * values, fractions, radius) / scale, dual.fun, atol=1e-6)


@pytest.mark.parametrize("name", ["matching", "drm"])
def test_a_wide_table_is_subsampled_independently_of_row_order(case, name):
    random = np.random.RandomState(0)
    X, w = random.normal(size=(3000, 9)), np.arange(3000) % 2.0
    X[:, 0] += w
    rows, effect, order = case(Sample(X, w, 2 * w + 0.1 * X[:, 1])), 2 + X[:, 2], random.permutation(3000)
    full_score, subsampled_score = (rows.score(name, effect, max_rows=max_rows) for max_rows in (1500, 500))
    assert subsampled_score != full_score
    assert_allclose(subsampled_score, full_score, rtol=0.1)
    assert_allclose(rows.select_rows(order).score(name, effect[order], max_rows=500), subsampled_score)
