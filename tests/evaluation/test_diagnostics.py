import numpy as np
from numpy.testing import assert_allclose

from catebench.evaluation.selection import NuisanceEstimates
from catebench.evaluation.verdict.diagnostics import NuisanceAverages, derive_dr_nuisances
from catebench.pseudo import compute_mean_outcome
from catebench.types import Nuisances, Provenance, Sample

W, E = np.array([1.0, 1, 0, 0]), np.array([0.5, 0.25, 0.5, 0.8])
MU0 = np.array([1.0, 0, 2, 1])


def test_the_mean_outcome_weights_the_treated_arm_by_the_propensity():
    assert_allclose(compute_mean_outcome(Nuisances(mu0=MU0, mu1=MU0 + 4, e=E)), [3, 1, 4, 4.2])


def test_the_r_loss_nuisances_give_both_arms_under_a_constant_effect():
    nuisances = derive_dr_nuisances(Sample(np.empty((4, 0)), W, MU0 + 4 * W), Nuisances(m=MU0 + 4 * E, e=E))
    assert_allclose([nuisances.mu0, nuisances.mu1], [MU0, MU0 + 4], atol=1e-12)


def test_repeated_estimates_are_averaged_for_each_row():
    effects = np.array([0.0, 2, 4, 8])
    sample = Sample(np.zeros((4, 1)), W, MU0 + W * effects, weights=np.array([1.0, 1, 2, 4]))
    averages = NuisanceAverages(sample, trims=False)
    for error in (-1, 0, 1):
        values = Nuisances(mu0=MU0 + error, mu1=MU0 + effects, e=E.clip(0.3, 0.7))
        averages.add_estimates(np.arange(4), sample, NuisanceEstimates(values, {"e": E}))
    diagnostics, _ = averages.compute_diagnostics(Provenance())
    assert (diagnostics["ate"], diagnostics["clipped"], diagnostics["outcome_r2"]) == (5.25, 2, 1)
