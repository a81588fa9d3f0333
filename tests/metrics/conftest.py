import numpy as np
import pytest

from catebench.registry import metrics
from catebench.scoring import summarize_losses
from catebench.types import Nuisances, Sample, Truth


class MetricCase:
    """Rows with their nuisances. A metric receives only those that it declares."""

    def __init__(self, sample, truth=None, **nuisances):
        self.sample, self.truth = sample, truth
        self.nuisances = {name: np.asarray(values, dtype=float) for name, values in nuisances.items()}

    def compute_scores(self, name, effects, **parameters):
        metric, effects = metrics[name], np.atleast_2d(np.asarray(effects, dtype=float))
        supplied = {"truth": self.truth, "seed": 0, "learner": "t"}
        if metric.has_parameter("outcomes") and "outcomes" not in parameters:
            control = np.broadcast_to(self.nuisances["mu0"], effects.shape)
            supplied["outcomes"] = np.stack([control, control + effects], axis=1)
        arguments = {key: value for key, value in supplied.items() if metric.has_parameter(key)} | parameters
        nuisances = Nuisances({need: self.nuisances[need] for need in metric.traits.needs})
        return summarize_losses(metric.target(effects, self.sample, nuisances, **arguments), self.sample, len(effects))

    def score(self, name, effects, **parameters):
        return self.compute_scores(name, effects, **parameters).score

    def select_rows(self, row_indices):
        nuisances = {name: values[..., row_indices] for name, values in self.nuisances.items()}
        return MetricCase(self.sample.take(row_indices), self.truth and self.truth.take(row_indices), **nuisances)


@pytest.fixture
def case():
    return MetricCase


@pytest.fixture
def with_dr_scores():
    """A factory of cases whose DR scores equal `scores`."""

    def build_case(scores, weights=None):
        scores, w = np.array(scores, dtype=float), np.arange(len(scores)) % 2.0
        sample = Sample(w[:, None], w, w * scores, weights=None if weights is None else np.array(weights, dtype=float))
        return MetricCase(sample, mu0=0 * scores, mu1=scores, e=np.full(len(scores), 0.5))

    return build_case


@pytest.fixture
def simulated():
    """A confounded design with its true nuisances: x uniform on (-1, 1), mu0 = 1 + x and an effect of 0.5 + 2 x."""

    def draw_case(row_count, seed=0, noise=0.5):
        rng = np.random.RandomState(seed)
        x = rng.uniform(-1, 1, row_count)
        e, mu0, tau = 0.5 + 0.35 * x, 1 + x, 0.5 + 2 * x
        w = (rng.uniform(size=row_count) < e).astype(float)
        sample, arms = Sample(x[:, None], w, mu0 + w * tau + noise * rng.normal(size=row_count)), [mu0, mu0 + tau]
        known = {"e": e, "mu0": mu0, "mu1": mu0 + tau, "m": mu0 + e * tau, "tau": tau, "reference": [tau, tau]}
        return MetricCase(sample, Truth.from_effect(mu0, tau, e), mu_s=arms, mu_balanced=arms, **known)

    return draw_case
