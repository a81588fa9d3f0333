"""The recommended selector: win probabilities in closed form, its reference on known effects, and invariances."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from catebench.metrics.losses import compute_recommended_loss
from catebench.nuisances.targets import fit_reference
from catebench.report.verdict_text import describe_verdict
from catebench.scoring import estimate_win_probabilities
from catebench.types import Nuisances, Sample


def draw_data(effect, rows=2000, seed=0):
    rng = np.random.RandomState(seed)
    X = rng.uniform(-1, 1, (rows, 3))
    e, mu0, tau = 0.5 + 0.3 * X[:, 1], 2 * X[:, 1], effect(X)
    w = rng.binomial(1, e).astype(float)
    return Sample(X, w, mu0 + w * tau + rng.normal(0, 0.5, rows)), {"mu0": mu0, "mu1": mu0 + tau, "e": e}, tau


def compute_scores(effects, sample, known, reference):
    return compute_recommended_loss(
        np.array(effects), sample, Nuisances(known, reference=np.stack([reference] * 2))
    ).mean(axis=1)


def test_win_probability_is_the_normal_tail_of_the_paired_difference():
    sample, _, _ = draw_data(lambda X: X[:, 0], rows=4)
    losses = np.array([[5.0, 1, 7, 3], [7, 0, 9, 2]])  # differences 2, -1, 2, -1: mean 0.5, standard error sqrt(3) / 2
    assert estimate_win_probabilities(losses, sample)[0] == pytest.approx(norm.cdf(1 / np.sqrt(3)), abs=0.04)
    assert_allclose(estimate_win_probabilities(losses[::-1], sample), estimate_win_probabilities(losses, sample)[::-1])
    # Two clusters with the same mean difference leave no doubt.
    assert_allclose(estimate_win_probabilities(losses, replace(sample, clusters=np.array([0, 0, 1, 1]))), [1, 0])


@pytest.mark.parametrize(
    ("effect", "bound"),
    [(lambda X: 0 * X[:, 0], 0.1), (lambda X: 1 + X[:, 0], 0.1), (lambda X: 2.0 * (X[:, 0] * X[:, 2] > 0), 0.6)],
)
def test_the_reference_finds_the_effect_on_the_last_rows(effect, bound):
    # Least squares on the first two has the error 0.5 * sqrt(4 / (2000 * 0.22)) = 0.05. A line on the third has 1.
    sample, known, tau = draw_data(effect)
    reference = fit_reference(sample, 0, Nuisances(known), 500)
    assert reference.shape == (2, 500)
    assert np.sqrt(((reference - tau[-500:]) ** 2).mean(axis=1)).max() < bound


def test_the_held_out_reference_does_not_follow_a_rows_own_noise():
    sample, known, tau = draw_data(lambda X: np.sin(4 * X[:, 0]) + X[:, 2], rows=600)
    fitted, held_out = fit_reference(sample, 0, Nuisances(known), 600)
    noise = (sample.y - known["mu0"] - sample.w * tau) * (sample.w - known["e"])
    assert np.corrcoef(held_out - tau, noise)[0, 1] < 0.08 < np.corrcoef(fitted - tau, noise)[0, 1]


def test_a_candidate_that_clearly_beats_a_wrong_reference_wins():
    sample, known, tau = draw_data(lambda X: X[:, 0])
    assert_allclose(compute_scores([tau, tau + 1], sample, known, tau + 1), [0, 1], atol=1e-9)


def test_reference_is_compared_on_its_held_out_fit_with_a_handicap():
    sample, known, tau = draw_data(lambda X: X[:, 0])
    memorized = (sample.y - known["mu0"] - known["e"] * tau) / (sample.w - known["e"])
    wrong = Nuisances(known, reference=np.stack([memorized, tau + 1]))
    assert_allclose(compute_recommended_loss(tau[None], sample, wrong), 0, atol=1e-9)
    # A candidate as good as the reference would win half the time, but for the handicap.
    near_duplicate = tau + 0.01 * np.sign(sample.X[:, 2])
    assert compute_scores([near_duplicate], sample, known, tau)[0] > 0.6 * 0.01**2


def test_zero_weight_rows_do_not_affect_the_reference():
    sample, known, tau = draw_data(lambda X: 1 + X[:, 0])
    corrupted_mask = np.arange(2000) < 1000
    sample = replace(sample, y=sample.y + 3 * sample.w * corrupted_mask, weights=np.where(corrupted_mask, 1e-9, 1))
    assert np.abs(fit_reference(sample, 0, Nuisances(known), 500) - tau[-500:]).mean() < 0.15


def test_an_accurate_reference_is_the_target_despite_duplicated_poor_candidates():
    sample, known, tau = draw_data(lambda X: X[:, 0])
    copies = [tau + 1 + step / 1000 for step in range(50)]
    assert_allclose(compute_scores([tau + 0.5, -tau, *copies], sample, known, tau)[:3], [0.25, 4 * np.mean(tau**2), 1])


def test_it_leads_the_verdict_and_its_blend_needs_it(run):
    results = run("data=nhefs", "data.n=600", "learner=t,constant", "metric=r,recommended", "rule=best,recommended")
    claim, verdict = results.claims.iloc[0], results.verdict.set_index(["metric", "candidate"])
    possible = verdict.loc["r"].index[verdict.loc["r", "could_be_best"].astype(bool)]
    assert claim["recommended"] == verdict.loc["recommended"].loc[possible, "score"].idxmin()
    assert describe_verdict(results, "nhefs")[1].startswith(f"Recommended: {claim['recommended']}, if you")
    assert verdict.loc["recommended", "gap_low"].isna().all()
    assert results.refit().weights == {claim["recommended"]: 1.0}
    status = results.validity.groupby(["metric", "rule"])["status"].first()
    assert status[status != "ok"].to_dict() == {("r", "recommended"): "skipped"}
    assert_allclose(results.weights.groupby("seed")["weight"].sum(), 1)
