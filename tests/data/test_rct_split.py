from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from catebench.data.rct import RctSplit, compute_acceptance_probabilities, split_randomized_draw
from catebench.errors import UserError
from catebench.types import Draw, Sample, Truth

NAMES = ("age", "noise", "region", "score", "other")


def make_draw(row_count=6000, propensity=0.5, cluster_size=None):
    """A trial with a constant effect of 1, whose outcome depends on age, region (categorical) and score."""
    rng = np.random.RandomState(0)
    X = rng.normal(size=(row_count, 5))
    X[:, 2] = rng.randint(3, size=row_count)
    e = propensity(X) if callable(propensity) else np.full(row_count, propensity)
    clusters = None if cluster_size is None else np.arange(row_count) // cluster_size
    w = (rng.rand(row_count)[slice(None) if clusters is None else clusters] < e).astype(float)
    y = 2 * X[:, 0] + 2 * (X[:, 2] == 1) - X[:, 3] + w + rng.normal(size=row_count)
    return Draw(Sample(X, w, y, NAMES, (2,), clusters=clusters, propensity=e), Truth(np.ones(row_count)))


def get_thinned_rows(trial):
    return np.concatenate([trial.train.rows, trial.validation.rows])


def test_sampler_reproduces_the_first_setting_of_keith_et_al():
    confounder, w = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    acceptance = compute_acceptance_probabilities(w, np.full(4, 0.3), expit(-1 + 2.5 * confounder))
    masses = 0.5 * np.where(w == 1, 0.3, 0.7) * acceptance
    assert masses.sum() == pytest.approx(0.367, abs=5e-4)
    assert masses[2:].sum() / masses.sum() == pytest.approx(0.5)
    assert masses[[1, 3]] / (masses[[0, 2]] + masses[[1, 3]]) == pytest.approx([0.2689, 0.8176], abs=5e-5)


@pytest.mark.parametrize("slope", [0, 1])
def test_thinning_replaces_a_row_propensity_and_preserves_the_covariates(slope):
    draw = make_draw(80_000, lambda X: np.where(X[:, 1] > 0, 0.6, 0.2))
    trial = split_randomized_draw(draw, RctSplit(test=0.1, confounding=slope, confounders="age"), 0)
    thinned = draw.sample.take(get_thinned_rows(trial))
    assert thinned.X[:, :2].mean(axis=0) == pytest.approx([0, 0], abs=0.03)
    assert thinned.w[thinned.X[:, 1] > 0].mean() == pytest.approx(thinned.w[thinned.X[:, 1] < 0].mean(), abs=0.025)
    upper_half = np.linspace(0, np.sqrt(3), 1000)  # a standardized rank is uniform on ±sqrt(3)
    expected = expit(logit(0.4) + slope * upper_half).mean()
    assert thinned.w[thinned.X[:, 0] > 0].mean() == pytest.approx(expected, abs=0.02)


def test_test_rows_are_fixed_untouched_and_share_no_cluster():
    draw = make_draw(cluster_size=3)
    first, second = (split_randomized_draw(draw, RctSplit(), seed, 900) for seed in (0, 1))
    np.testing.assert_array_equal(first.test.rows, second.test.rows)
    np.testing.assert_array_equal(first.test.sample.y, draw.sample.y[first.test.rows])
    np.testing.assert_array_equal(first.train.sample.y, draw.sample.y[first.train.rows])
    assert len(first.test.rows) == 3000
    assert 900 <= len(get_thinned_rows(first)) <= 902
    assert set(get_thinned_rows(first)) != set(get_thinned_rows(second))
    clusters = [set(part.sample.clusters) for part in first.parts]
    assert sum(map(len, clusters)) == len(set.union(*clusters))
    assert len(set(zip(first.test.sample.clusters, first.rct.test_groups, strict=True))) == 1000
    assert all(part.sample.propensity is None and part.truth is None for part in first.parts)


def test_default_confounders_bias_the_naive_estimate_without_reading_test_outcomes():
    draw = make_draw()
    trial = split_randomized_draw(draw, RctSplit(), 0)
    assert trial.rct.confounders == ("age", "region", "score")
    thinned = draw.sample.take(get_thinned_rows(trial))
    assert thinned.y[thinned.w == 1].mean() - thinned.y[thinned.w == 0].mean() > 2.5
    y = draw.sample.y.copy()
    y[trial.test.rows] = 100 * trial.test.sample.X[:, 1]
    changed = split_randomized_draw(Draw(replace(draw.sample, y=y)), RctSplit(), 0)
    np.testing.assert_array_equal(get_thinned_rows(changed), get_thinned_rows(trial))


def test_thinning_does_not_depend_on_units_or_level_codes():
    draw = make_draw()
    X = draw.sample.X * [-1000, 1, 1, 0.01, 1] + [5, 0, 0, 1e4, 0]
    X[:, 2] = (X[:, 2] + 1) % 3
    recoded = Draw(replace(draw.sample, X=X, y=100 * draw.sample.y + 7))
    rows = [get_thinned_rows(split_randomized_draw(table, RctSplit(), 0)) for table in (draw, recoded)]
    np.testing.assert_array_equal(*rows)


def test_no_confounding_keeps_every_source_row():
    assert len(get_thinned_rows(split_randomized_draw(make_draw(), RctSplit(confounding=0), 0, 3000))) == 3000


@pytest.mark.parametrize(
    ("hidden", "kept", "categorical"), [(True, [1, 4], ()), ("age", [1, 2, 3, 4], (1,))], ids=["all", "one"]
)
def test_hidden_confounders_are_removed_from_every_partition(hidden, kept, categorical):
    draw = make_draw()
    for part in split_randomized_draw(draw, RctSplit(hidden=hidden), 0).parts:
        assert (part.sample.columns, part.sample.categorical) == (tuple(NAMES[i] for i in kept), categorical)
        np.testing.assert_array_equal(part.sample.X, draw.sample.X[part.rows][:, kept])


@pytest.mark.parametrize(
    ("split", "n", "message"),
    [
        (RctSplit(confounders=["aeg"]), None, "split.confounders 'aeg'.*age"),
        (RctSplit(confounders=[]), None, "split.confounders is empty"),
        (RctSplit(hidden=["noise"]), None, "confounder in split.hidden 'noise'"),
        (RctSplit(confounders=list(NAMES), hidden=True), None, "removes every covariate"),
        (RctSplit(test=0.001), None, "gives 6 test rows"),
        (RctSplit(), 2500, "data.n=2500 is too many"),
    ],
)
def test_invalid_keys_are_rejected(split, n, message):
    with pytest.raises(UserError, match=message):
        split_randomized_draw(make_draw(), split, 0, n)


def test_a_table_needs_a_propensity_and_no_finished_predictions():
    draw = make_draw()
    with pytest.raises(UserError, match="known propensity.*data.propensity"):
        split_randomized_draw(Draw(replace(draw.sample, propensity=None)), RctSplit(), 0)
    with pytest.raises(UserError, match="data.predictions"):
        split_randomized_draw(replace(draw, predictions={"a": draw.sample.y}), RctSplit(), 0)
