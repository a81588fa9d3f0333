"""The real tables agree with their published figures."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from catebench.data.semi_synthetic import (
    generate_acic2016,
    generate_ihdp,
    generate_ihdp_a,
    generate_ihdp_npci,
    generate_lalonde_realcause,
    generate_twins,
)
from catebench.errors import UserError

ACIC_ATES = [2.128, 4.679, 4.752, 4.796, 3.353, 2.928, 3.949, 1.521, 3.799, 4.223]


def compute_residuals(draw):
    return draw.sample.y - np.where(draw.sample.w == 1, draw.truth.mu1, draw.truth.mu0)


def test_ihdp_has_the_published_covariates_and_assignment(shared_data):
    published = np.loadtxt(shared_data / "ihdp" / "ihdp_npci_1.csv", delimiter=",")
    sample = generate_ihdp(0).sample
    assert sample.get_arm_sizes() == (608, 139)
    np.testing.assert_allclose(sample.X, published[:, 5:], atol=1e-9)
    np.testing.assert_array_equal(sample.w, published[:, 0])


@pytest.mark.parametrize(
    ("generate", "econml_name"), [(generate_ihdp_a, "ihdp_surface_A"), (generate_ihdp, "ihdp_surface_B")]
)
def test_ihdp_surfaces_agree_with_econml(generate, econml_name):
    econml_dgps = pytest.importorskip("econml.data.dgps", reason="needs the econml extra")
    for seed in range(5):
        y, w, _, effect = getattr(econml_dgps, econml_name)(random_state=seed)
        draw = generate(seed)
        np.testing.assert_array_equal(draw.sample.w, w)
        # EconML standardizes with ddof=0, and the published covariates with ddof=1: they differ by 0.07%.
        np.testing.assert_allclose([draw.sample.y, draw.truth.effect], [y, effect], rtol=5e-3, atol=0.03)
        assert draw.truth.effect[w == 1].mean() == pytest.approx(4)


def test_acic_seeds_cycle_through_the_ten_files():
    draws = [generate_acic2016(seed) for seed in range(11)]
    assert [draw.truth.effect.mean() for draw in draws[:10]] == pytest.approx(ACIC_ATES, abs=1e-3)
    assert len({draw.unit for draw in draws}) == len({draw.provenance.checksum for draw in draws}) == 10
    assert draws[10].unit == draws[0].unit == generate_acic2016(5, instance=1).unit
    assert [draws[0].sample.columns[position] for position in draws[0].sample.categorical] == ["x_2", "x_21", "x_24"]
    assert all(
        abs(compute_residuals(draw).mean()) < 0.07 and abs(compute_residuals(draw).std() - 1) < 0.05 for draw in draws
    )


@pytest.mark.parametrize("noise", [0.0, 2.5])
def test_acic_noise_is_dropped_or_scaled(noise):
    own, scaled = compute_residuals(generate_acic2016(0)), compute_residuals(generate_acic2016(0, noise=noise))
    np.testing.assert_allclose(scaled, noise * own / own.std(), atol=1e-12)


@pytest.fixture
def full_acic(tmp_path):
    root = tmp_path / "full set"
    (root / "7").mkdir(parents=True)
    (root / "x.csv").write_text('"x_1","x_2"\n29,"C"\n27,"A"\n')
    (root / "7" / "zymu_9.csv").write_text("z,y0,y1,mu0,mu1\n0,1,5,1,4\n1,2,6,3,6\n")
    (root / "7" / "zymu_10.csv").write_text("mu1,mu0,y1,y0,z\n9,2,10,1,1\n8,4,7,3,0\n")
    return root


def test_the_full_acic_set_is_read_from_a_directory(full_acic):
    first, second, third = (generate_acic2016(seed, folder=str(full_acic), setting=7) for seed in range(3))
    assert first.sample.X.tolist() == [[29, 1], [27, 0]]
    assert (first.sample.y.tolist(), first.truth.effect.tolist()) == ([10, 3], [7, 4])
    assert (second.sample.y.tolist(), second.truth.effect.tolist()) == ([1, 6], [3, 3])
    assert first.unit == third.unit != second.unit
    assert second.provenance.checksum == hashlib.sha256((full_acic / "7" / "zymu_9.csv").read_bytes()).hexdigest()
    assert generate_acic2016(0, folder=str(full_acic), setting=7, noise=0.0).sample.y.tolist() == [9, 4]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"setting": None}, "needs both"),
        ({"folder": None}, "needs both"),
        ({"folder": "nowhere"}, "not a directory"),
        ({"setting": 8}, "a directory 8"),
        ({"instance": 3}, "at most 2"),
        ({"folder": None, "setting": None, "instance": 11}, "at most 10"),
        ({"instance": 2, "noise": 1.0}, "no noise to scale"),
    ],
)
def test_acic_errors_name_their_remedy(full_acic, params, message):
    with pytest.raises(UserError, match=message):
        generate_acic2016(0, **{"folder": str(full_acic), "setting": 7, **params})


@pytest.mark.parametrize(
    "rows", ["", "z,y\n1,2\n0,1\n", "H\n1,1,1,1,1\n", "H\n1,1,1,1,1\n0,,1,1,1\n", "H\n1,a,1,1,1\n"]
)
def test_a_corrupt_acic_file_is_named(full_acic, rows):
    (full_acic / "7" / "zymu_10.csv").write_text(rows.replace("H", "z,y0,y1,mu0,mu1"))
    with pytest.raises(UserError, match="zymu_10.csv.*replace it"):
        generate_acic2016(0, folder=str(full_acic), setting=7)


def test_the_published_ihdp_replications(shared_data):
    folder = str(shared_data / "ihdp")
    draws = [generate_ihdp_npci(seed, folder=folder) for seed in (0, 1, 2, 50)]
    assert [draw.truth.effect.mean() for draw in draws] == pytest.approx([4.016, 4.051, 4.099, 4.016], abs=1e-3)
    assert [draw.unit for draw in draws] == ["ihdp_npci_1", "ihdp_npci_2", "ihdp_npci_3", "ihdp_npci_1"]
    assert all(abs(compute_residuals(draw).std() - 1) < 0.1 and not draw.noisy_effect for draw in draws)
    assert (
        generate_ihdp_npci(0, instance=3, folder=folder).provenance.checksum
        == draws[2].provenance.checksum
        != draws[0].provenance.checksum
    )
    assert not compute_residuals(generate_ihdp_npci(0, noise=0.0, folder=folder)).any()


def test_twins_has_the_published_mortality_and_propensity(shared_data):
    draw = generate_twins(0, folder=str(shared_data))
    sample, truth = draw.sample, draw.truth
    lighter = sample.y - sample.w * truth.effect
    assert (lighter.mean(), (lighter + truth.effect).mean()) == pytest.approx((0.1769, 0.1608), abs=1e-4)
    assert (sample.X.shape, sample.columns[0], sample.columns[-1]) == ((11400, 30), "dtotord", "adequacy")
    assert (sample.binary, draw.noisy_effect, truth.mu0) == (True, True, None)
    for rows in np.array_split(np.argsort(truth.e), 4):
        assert sample.w[rows].mean() == pytest.approx(truth.e[rows].mean(), abs=0.035)
    assert sample.y[sample.w == 1].mean() - sample.y[sample.w == 0].mean() < truth.effect.mean() - 0.05
    assert sample.columns[np.abs(np.corrcoef(lighter, sample.X.T)[0, 1:]).argmax()] == "gestat"

    trial = generate_twins(1, confounding=0.0, folder=str(shared_data))
    assert set(trial.truth.e) == {0.5}
    assert trial.unit == draw.unit is not None


def test_realcause_agrees_with_the_files_own_columns(shared_data):
    table = pd.read_csv(shared_data / "realcause" / "lalonde_psid_sample1.csv")
    draw = generate_lalonde_realcause(11, folder=str(shared_data))
    np.testing.assert_allclose(draw.sample.y, table["y"])
    np.testing.assert_allclose(draw.truth.effect, table["ite"], atol=0.02)  # stored in single precision
    assert draw.sample.columns == ("age", "education", "black", "hispanic", "married", "nodegree", "re74", "re75")
    assert (draw.noisy_effect, draw.truth.mu0, draw.truth.e) == (True, None, None)
    assert (
        generate_lalonde_realcause(11, instance=0, folder=str(shared_data)).unit == "lalonde_psid_sample0" != draw.unit
    )


def test_one_directory_serves_a_study_of_all_the_downloaded_sets(run, shared_data):
    results = run("data=ihdp_npci,twins,lalonde_realcause", f"data.folder='{shared_data}'", "data.n=500", "learner=s,t")
    assert set(results.candidates["status"]) == {"ok"}
    assert results.candidates["data"].nunique() == 3
