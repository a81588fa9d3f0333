from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

from catebench.data.real import load_nhefs, load_nsw
from catebench.data.validation import as_sample
from catebench.errors import UserError
from catebench.evaluation.verdict.assumptions import check_assumptions, count_effective_units, find_overlap_rows
from catebench.types import Sample

ROWS = 2000
INDICES = np.arange(ROWS)


def make_sample(e=0.5, known=None, transform=None, rows=ROWS, seed=0):
    """Draw columns a, b and c, with treatment probability `e`, which is a number or a function of the three."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    X = transform(X) * 1.0 if transform else X
    w = (rng.random(rows) < (e(*X.T) if callable(e) else e)) * 1.0
    propensity = None if known is None else np.full(rows, known)
    return Sample(X, w, w + rng.normal(size=rows), ("a", "b", "c"), propensity=propensity)


def replace_column(sample, values, categorical=False):
    return replace(sample, X=np.column_stack([sample.X[:, :2], values]), categorical=(2,) if categorical else ())


def assert_refused(sample, message):
    with pytest.raises(UserError, match=message):
        check_assumptions(sample)


def assert_accepted(sample):
    assert check_assumptions(sample) is None


def test_post_treatment_covariate_is_refused_with_its_counts():
    sample = replace(make_sample(known=0.5), w=INDICES % 2 * 1.0)
    sample = replace_column(sample, np.where(sample.w == 1, 5, 2) > INDICES // 2 % 10)
    assert_refused(sample, r"'c' contradicts.*71.4% \(expected 50.0%\) of the 700 .*data.exclude")


@pytest.mark.parametrize("recode", [lambda x: x, lambda x: 1e9 - 1000 * x, np.exp])
@pytest.mark.parametrize("e", [lambda a, b, c: 0.1 + 0.8 * (b > 0), lambda a, b, c: 0.35 + 0.3 * (abs(b) > 0.67)])
def test_imbalance_is_refused_under_any_coding_unless_the_propensity_explains_it(e, recode):
    sample = make_sample(e, known=0.5)
    recoded = replace(sample, X=recode(sample.X))
    assert_refused(recoded, "Covariate 'b' contradicts")
    assert_accepted(replace(recoded, propensity=e(*sample.X.T)))


def test_imbalanced_missingness_is_refused():
    sample = make_sample(known=0.5)
    is_missing = (sample.w == 1) & (INDICES % 20 == 0)
    assert_refused(replace_column(sample, np.where(is_missing, np.nan, sample.X[:, 2])), "where it is missing")


def test_imbalanced_level_is_named():
    sample = make_sample(known=0.5)
    city = np.where((sample.w == 1) & (INDICES < 200), "Nice", np.where(INDICES % 2, "Paris", "Lyon"))
    assert_refused(as_sample(pd.DataFrame({"city": city}), sample.w, sample.y, propensity=0.5)[0], "'city'.*'Nice'")


def test_imbalance_across_small_levels_is_refused_but_matched_pairs_are_not():
    levels, sample = INDICES // 8, make_sample(known=0.5)
    w = np.random.default_rng(1).random(ROWS) < 0.15 + 0.7 * (levels % 2)
    assert_refused(replace_column(replace(sample, w=w * 1.0), levels, categorical=True), "'c' contradicts")
    assert_accepted(replace_column(replace(sample, w=INDICES % 2 * 1.0), INDICES // 2, categorical=True))


def test_two_treated_rows_in_a_rare_level_are_accepted():
    sample = make_sample(0.02, known=0.02)
    assert_accepted(replace_column(sample, np.isin(INDICES, np.flatnonzero(sample.w)[:2]), categorical=True))


def test_trivial_imbalance_in_a_large_trial_is_accepted():
    assert_accepted(make_sample(lambda a, b, c: 0.49 + 0.02 * (a > 0), known=0.5, rows=200_000))  # z is about 9


def test_weights_that_restore_balance_are_honored():
    sample = make_sample(lambda a, b, c: 0.2 + 0.6 * (a > 0), known=0.5)
    assert_accepted(replace(sample, weights=np.where(sample.w == (sample.X[:, 0] > 0), 1.0, 4.0)))


@pytest.mark.parametrize("cluster_count", [40, 8])
def test_correlated_treatments_within_clusters_are_not_imbalance(cluster_count):
    sample = make_sample(known=0.5, rows=40).take(INDICES % 40)
    sample = replace(sample, y=make_sample().y)
    assert_refused(sample, "contradicts")
    assert_accepted(replace(sample, clusters=INDICES % cluster_count))


def test_imbalance_within_few_clusters_is_refused():
    sample = make_sample(lambda a, b, c: 0.2 + 0.6 * (a > 0), known=0.5)
    assert_refused(replace(sample, clusters=INDICES % 10), "'a' contradicts")


def test_threshold_is_named():
    sample = make_sample(lambda a, b, c: b > 50, transform=lambda X: (50 + 10 * X).round())
    assert_refused(sample, "whether 'b' is above 50 determines the treatment in 2,000 of 2,000 rows")


@pytest.mark.parametrize(
    ("e", "message"),
    [
        (lambda a, b, c: 0.99 - 0.98 * (a > 0), "whether 'a' is above"),
        (lambda a, b, c: a > 2.3, "whether 'a' is above 2.2"),
        (lambda a, b, c: abs(c) < 0.7, "a function of 'c' determines"),
        (lambda a, b, c: a + c > 0, "a function of 'a', 'c' determines"),
        (lambda a, b, c: (a > -0.5) & (b > -0.5), "a function of 'a', 'b' determines"),
    ],
)
def test_determined_treatment_is_refused(e, message):
    assert_refused(make_sample(e), message)


def test_treatment_determined_by_level_or_missingness_is_refused():
    sample = make_sample()
    assert_refused(replace_column(sample, INDICES % 10 * 2 + sample.w, categorical=True), "the level of 'c'")
    assert_refused(replace_column(sample, np.where(sample.w, np.nan, INDICES)), "whether 'c' is missing")


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("known", [None, 0.5])
@pytest.mark.parametrize("values", [np.full(ROWS, np.nan), np.ones(ROWS), INDICES])
def test_empty_constant_and_unique_columns_are_accepted(values, known, categorical):
    assert_accepted(replace_column(make_sample(known=known), values, categorical))


@pytest.mark.parametrize("e", [0.01, 0.995, lambda a, b, c: expit(a + b)])
def test_valid_design_keeps_all_rows(e):
    sample = make_sample(e, rows=20_000)
    assert_accepted(sample)
    assert find_overlap_rows(sample, expit(sample.X[:, 0] + sample.X[:, 1])).all()


def test_regions_with_one_arm_are_excluded():
    sample = make_sample(lambda a, b, c: 0.5 * (a >= 0) + 0.5 * (a > 0), transform=np.round)
    assert_accepted(sample)
    assert_array_equal(find_overlap_rows(sample, expit(sample.X[:, 0] / 10)), sample.X[:, 0] == 0)


def test_too_few_overlap_rows_are_refused():
    sample = make_sample(lambda a, b, c: a * b > 0)
    with pytest.raises(UserError, match="determine the treatment in 2,000 of 2,000 rows"):
        find_overlap_rows(sample, expit(sample.X[:, 0] * sample.X[:, 1]))


@pytest.mark.parametrize("transform", [None, lambda X: X > 0])
def test_resampled_arm_is_refused_unless_clusters_group_the_copies(transform):
    sample = make_sample(0.9, transform=transform)
    controls = np.random.default_rng(0).choice(np.flatnonzero(sample.w == 0), 1800)
    rows = np.r_[np.flatnonzero(sample.w), controls]
    assert_refused(sample.take(rows), f"{1800 - len(set(controls)):,} control and 0 treated rows .* are copies")
    assert_accepted(replace(sample.take(rows), clusters=rows))


def test_discrete_table_is_accepted_until_it_is_appended_to_itself():
    sample = make_sample(transform=lambda X: X > 0)
    sample = replace(sample, y=(sample.y > 0.5) * 1.0)
    assert_accepted(sample)
    assert_refused(sample.concatenate_rows(sample), "are copies")


def test_copies_with_missing_values_are_counted():
    sample = replace_column(replace(make_sample(), w=INDICES % 2 * 1.0), np.full(ROWS, np.nan))
    assert_refused(sample.take(np.r_[:ROWS, :400]), "200 control and 200 treated rows of 2,400")
    assert_accepted(sample.take(np.r_[:ROWS, :10]))


def test_effective_units_use_cluster_totals_within_each_arm():
    w, weights = np.array([0.0, 0, 0, 1, 1]), np.array([1.0, 1, 2, 1, 3])
    sample = Sample(np.empty((5, 0)), w, w)
    assert_allclose(count_effective_units(sample), [3, 2])
    assert_allclose(count_effective_units(replace(sample, weights=weights)), [16 / 6, 16 / 10])
    assert_allclose(count_effective_units(replace(sample, weights=weights, clusters=np.array([7, 7, 2, 2, 2]))), [2, 1])


def test_dominant_weight_or_cluster_is_refused():
    sample = replace(make_sample(rows=1000), w=np.arange(1000) % 2 * 1.0)
    assert_refused(
        replace(sample, weights=np.r_[1000, np.ones(999)]), "500 control rows count as 2.2 .*One row has 67%"
    )
    assert_refused(replace(sample, clusters=np.arange(1000).clip(min=899)), "1.2 effective .*One cluster has 90%")


@pytest.mark.parametrize("y", [INDICES == 0, INDICES != 0, np.where(INDICES == 0, 3.5, -2)])
def test_single_event_is_refused(y):
    sample = replace(make_sample(), w=INDICES % 2 * 1.0, y=y * 1.0)
    assert_refused(sample, "in 1 of 1,000 control rows and 0 of 1,000 treated rows")


def test_arm_without_events_is_accepted_only_if_it_expects_some():
    sample = replace(make_sample(), y=(INDICES < 40) * 1.0)
    assert_accepted(replace(sample, w=(INDICES >= 1000) * 1.0))
    assert_refused(replace(sample, w=(INDICES >= 1980) * 1.0), "40 of 1,980 control rows and 0 of 20 treated")


def test_events_in_one_cluster_count_once():
    sample = replace(make_sample(), y=(INDICES < 40) * 1.0, clusters=INDICES // 40)
    assert_refused(sample, r"Too few events.*\(1.0 and 1.0 effective units\)")


@pytest.mark.parametrize("generate", [load_nsw, load_nhefs])
def test_shipped_table_is_accepted(generate):
    assert_accepted(generate(0).sample)


@pytest.mark.parametrize("arms", list(combinations(["No E-Mail", "Mens E-Mail", "Womens E-Mail"], 2)))
def test_hillstrom_is_accepted_unless_visit_is_a_covariate(shared_data, arms):
    frame = pd.read_csv(shared_data / "hillstrom/hillstrom.csv").query("segment in @arms")
    w = frame["segment"] == arms[1]
    for outcome in ("visit", "conversion", "spend"):
        assert_accepted(as_sample(frame.iloc[:, :8], w, frame[outcome], propensity=0.5)[0])
    X = frame.drop(columns=["segment", "conversion", "spend"])
    assert_refused(as_sample(X, w, frame["conversion"], propensity=0.5)[0], "'visit' contradicts")
