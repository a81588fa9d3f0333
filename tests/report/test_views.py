"""The binned tables that a study keeps for its figures."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import sem

from catebench.evaluation import curves
from catebench.evaluation.curves import Bins, compute_histogram, compute_round_edges
from catebench.types import Sample

ROLES = ["data.treatment=w", "data.outcome=y", "data.covariates=[x,town]", "learner=s,t"]


def make_table(rows=400):
    rng = np.random.RandomState(0)
    x, w = rng.lognormal(size=rows), np.arange(rows) % 2
    town = np.where(np.arange(rows) < 3, "hamlet", rng.choice(["north", "south"], rows))
    return pd.DataFrame({"x": x, "town": town, "w": w, "y": w * x + rng.normal(size=rows), "tau": x})


def get_views(results):
    return {name: rows for name, rows in results.tables.items() if name.startswith("views/")}


def test_bins_are_even_and_keep_ties_together():
    assert Bins.from_values(np.arange(100.0), None, 4).row_counts.tolist() == [25] * 4
    tied = np.repeat([1.0, 2, 3, 4, np.nan], [3, 40, 12, 4, 5])
    assert Bins.from_values(tied, None, 10).indices.tolist() == [0] * 43 + [1] * 16 + [-1] * 5
    assert Bins.from_values(tied, None, 10, categorical=True).row_counts.tolist() == [40, 12]
    assert Bins.from_values(np.arange(9.0), None, 4).row_counts.tolist() == []


def test_bin_statistics_are_weighted():
    values, weights = np.arange(20.0) ** 2, np.arange(1.0, 21)
    bins = Bins.from_values(values, weights, 2)
    assert bins.mean(values)[1] == pytest.approx(np.average(values[10:], weights=weights[10:]))
    assert bins.sd(values)[1] ** 2 == pytest.approx(np.cov(values[10:], aweights=weights[10:], ddof=0))


def test_histogram_merges_sparse_bins_and_preserves_row_count():
    result = compute_histogram(np.repeat([-7.0, 0.5, 1.5, 3.5, 99], [1, 11, 4, 16, 1]), None, np.arange(6.0))
    assert {key: result[key].tolist() for key in ("low", "high", "rows")} == {
        "low": [0, 1], "high": [1, 5], "rows": [12, 21],
    }  # fmt: skip


def test_outlier_does_not_change_bin_edges():
    values = np.random.RandomState(0).normal(size=500)
    raised = np.where(values == values.max(), 1e6, values)
    assert compute_round_edges(raised).tolist() == compute_round_edges(values).tolist()


def test_calibration_and_targeting_match_direct_computation():
    effect = np.arange(100.0)
    scores = effect + np.random.RandomState(0).normal(size=100)
    sample = Sample(np.empty((100, 0)), np.zeros(100), np.zeros(100))
    groups = curves.compute_calibration_curve(sample, effect, scores)
    assert groups["predicted"].tolist() == [9.5, 29.5, 49.5, 69.5, 89.5]
    assert groups["observed"] == pytest.approx(scores.reshape(5, 20).mean(axis=1))
    assert groups["se"] == pytest.approx(sem(scores.reshape(5, 20), axis=1), rel=0.03)
    toc = curves.compute_targeting_curve(sample, effect, scores)
    assert toc["share"] == pytest.approx(np.arange(1, 11) / 10)
    assert toc["toc"] == pytest.approx([scores[-top:].mean() - scores.mean() for top in range(10, 101, 10)])
    assert len(curves.compute_targeting_curve(sample, 1 + 1e-15 * effect, scores)["toc"]) == 1


def test_targeting_standard_error_matches_simulation():
    rng, effect = np.random.RandomState(0), np.arange(200.0)
    sample = Sample(np.empty((200, 0)), np.zeros(200), np.zeros(200))
    draws = pd.DataFrame(
        {key: values[4] for key, values in curves.compute_targeting_curve(sample, effect, rng.normal(size=200)).items()}
        for _ in range(400)
    )
    assert draws["se"].mean() == pytest.approx(draws["toc"].std(), rel=0.1)


@pytest.mark.parametrize("truth", [[], ["data.effect=tau"]], ids=["no truth", "truth"])
def test_views_store_no_input_row(run, truth):
    rows = make_table()
    result = get_views(run(*ROLES, *truth, data=rows))
    assert len(result) == (4 if truth else 6)
    stored = np.concatenate([item.select_dtypes("float").to_numpy().ravel() for item in result.values()])
    assert not np.isclose(stored[:, None], rows[["x", "y"]].to_numpy().ravel(), rtol=1e-9, atol=0).any()
    assert min(item["rows"].min() for item in result.values() if "rows" in item) >= 10


def test_a_rare_category_is_not_named(run):
    rows = make_table().assign(tau=lambda rows: 5.0 * (rows["town"] == "north"))
    names = get_views(run(*ROLES, "data.effect=tau", data=rows))["views/names"]
    assert names["name"].tolist() == ["town", "y", "w", "north", "south"]


@pytest.mark.parametrize("truth", [[], ["data.effect=tau"]], ids=["no truth", "truth"])
def test_a_table_too_small_to_bin_still_runs(run, truth):
    small = ["data.n=14", "split.validation=0.5", "nuisance.folds=2", "replicates=1", "seed=3"]
    results = run(*ROLES, *truth, *small, data=make_table(19), report=True)
    assert results.failures.empty
    assert set(get_views(results)) <= {"views/names", "views/curves", "views/histograms"}


def test_sleeping_pill_is_plotted_against_age(run):
    result = get_views(run("learner=t", "data.n=3000", "replicates=1"))
    assert result["views/names"]["name"].tolist() == ["age", "sleep quality", "pill"]
    effect = result["views/curves"].query("curve == 'effect'")
    assert effect["mean"].tolist() == pytest.approx(1.5 * np.exp(-((effect["x"] - 70) ** 2) / 288), abs=0.01)


def test_views_depend_only_on_the_first_trial(run):
    one, three = (get_views(run("learner=s,t", f"replicates={count}")) for count in (1, 3))
    assert all(one[name].equals(three[name]) for name in one.keys() | three.keys())
