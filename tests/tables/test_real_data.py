"""The real studies match their published figures."""

import pytest

from catebench.data.real import load_hillstrom, load_nhefs, load_nsw


def compute_mean_difference(sample):
    return sample.y[sample.w == 1].mean() - sample.y[sample.w == 0].mean()


def test_nsw():
    sample = load_nsw(0).sample
    assert (sample.get_arm_sizes(), sample.X.shape[1]) == ((260, 185), 8)
    assert compute_mean_difference(sample) == pytest.approx(1794, abs=0.5)
    assert set(sample.propensity) == {185 / 445}


def test_nhefs():
    draw = load_nhefs(0)
    assert (draw.sample.get_arm_sizes(), draw.provenance.excluded_rows["missing"], draw.sample.propensity) == (
        (1163, 403),
        63,
        None,
    )
    assert compute_mean_difference(draw.sample) == pytest.approx(2.54, abs=0.005)


def test_hillstrom(shared_data):
    sample = load_hillstrom(0, folder=str(shared_data)).sample
    assert (sample.get_arm_sizes(), sample.binary, set(sample.propensity)) == ((21306, 21307), True, {0.5})
    assert compute_mean_difference(sample) == pytest.approx(0.0766, abs=5e-5)
    assert [sample.columns[index] for index in sample.categorical] == ["history_segment", "zip_code", "channel"]
    spend = load_hillstrom(0, arm="womens", outcome="spend", folder=str(shared_data)).sample
    assert (spend.get_arm_sizes(), spend.binary) == ((21306, 21387), False)


def test_the_shipped_studies_run(run):
    scores = run("data=nsw,nhefs", "data.n=null", "replicates=1", "learner=t", "metric=dr").scores
    assert set(scores.dropna(subset="score")["data"]) == {"nsw", "nhefs"}
