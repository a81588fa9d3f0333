import numpy as np
import pytest

from catebench.errors import UserError
from catebench.evaluation.verdict.assumptions import check_assumptions
from catebench.registry import generators


@pytest.fixture
def load(shared_data):
    return lambda name, **params: generators[name].target(0, folder=str(shared_data), **params)


def get_column(sample, name):
    return sample.X[:, sample.columns.index(name)]


@pytest.mark.parametrize(
    ("name", "row_count", "difference", "tolerance"),
    [
        ("welfare", 36_501 - 1518, -0.3302, 5e-5),  # from the raw file; -0.338 with the unrandomized rows
        ("social_pressure", 191_243 + 38_201, 0.081, 5e-4),
        ("charitable_giving", 50_083, 0.0042, 5e-5),
        ("job_corps", 9240, 16.1, 0.05),
        ("actg175", 2139, 46.8, 0.05),
    ],
)
def test_trial_has_the_published_effect_and_passes_the_assumption_checks(load, name, row_count, difference, tolerance):
    sample = load(name).sample
    assert len(sample) == row_count
    assert sample.y[sample.w == 1].mean() - sample.y[sample.w == 0].mean() == pytest.approx(difference, abs=tolerance)
    assert sample.propensity.mean() == pytest.approx(sample.w.mean(), abs=0.005)
    assert np.nanmin(sample.X) >= 0  # -999 marks a missing value
    check_assumptions(sample)


def test_welfare_has_a_propensity_by_year_and_no_imputed_views(load):
    draw = load("welfare")
    years, views = get_column(draw.sample, "year"), get_column(draw.sample, "polviews")
    for year in np.unique(years):
        rows = draw.sample.take(years == year)
        assert rows.propensity == pytest.approx(rows.w.mean(), abs=0.02)
    assert draw.provenance.excluded_rows == {"other_arm": 1518}
    assert set(views[~np.isnan(views)]) == set(range(1, 8))


def test_social_pressure_is_clustered_by_household(load):
    sample = load("social_pressure", arm="civic_duty").sample
    assert sample.y[sample.w == 1].mean() == pytest.approx(0.3145, abs=5e-5)
    assert len(np.unique(sample.clusters)) == pytest.approx(120_000, abs=5)
    assert not set(sample.clusters[sample.w == 1]) & set(sample.clusters[sample.w == 0])


def test_missing_donation_amounts_are_counted(load):
    assert load("charitable_giving", outcome="amount").provenance.excluded_rows == {"missing": 2}


def test_actg175_compares_any_two_therapies(load):
    assert load("actg175", arm="zdv_ddi", control="zdv_ddc").sample.get_arm_sizes() == (524, 522)
    with pytest.raises(UserError, match="both ddi"):
        load("actg175", arm="ddi", control="ddi")
