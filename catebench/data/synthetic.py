"""Generators that simulate covariates, treatment and outcome."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Literal

import numpy as np

from catebench.data.simulation import (
    MinFiveColumns,
    MinTwoColumns,
    compute_logistic_propensity,
    expit,
    make_centered_truth,
    make_normal_sampler,
    make_uniform_sampler,
    normal_cdf,
    simulate,
)
from catebench.parameters import Columns, NonNegative, Range, Rows
from catebench.registry import generators
from catebench.types import Array, Draw, Truth


@generators.register("sleeping_pill")
def generate_sleeping_pill(seed: int, *, n: Rows = 3000, noise: NonNegative = 0.25) -> Draw:
    """A sleep drug confounded by age: older people sleep worse, take it more and gain most near 70."""
    rng = np.random.RandomState(seed)

    def compute_truth(X: Array) -> Truth:
        age = X[:, 0]
        return Truth.from_effect(
            mu0=4 - 0.04 * (age - 40) - 0.4 * np.sin(0.1 * (age - 40)),
            effect=1.5 * np.exp(-((age - 70) ** 2) / (2 * 12**2)),
            e=0.05 + 0.4 * expit((age - 55) / 10),
        )

    def draw_ages(row_count: int) -> Array:
        return rng.uniform(18, 90, (row_count, 1))

    return simulate(
        rng, n, draw_ages, compute_truth, noise, columns=("age",), outcome="sleep quality", treatment="pill"
    )


# Setups A to D of Nie and Wager (2021), where y = baseline + (w - 1/2) effect + noise.


@generators.register("nie_wager_a")
def generate_nie_wager_a(seed: int, *, n: Rows = 3000, d: MinFiveColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """Nie and Wager (2021) A: hard nuisances and an easy effect."""

    def compute_truth(X: Array) -> Truth:
        x1, x2, x3, x4, x5 = X.T[:5]
        wave = np.sin(np.pi * x1 * x2)
        return make_centered_truth(wave + 2 * (x3 - 0.5) ** 2 + x4 + 0.5 * x5, (x1 + x2) / 2, wave.clip(0.1, 0.9))

    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_uniform_sampler(rng, d), compute_truth, noise)


@generators.register("nie_wager_b")
def generate_nie_wager_b(seed: int, *, n: Rows = 3000, d: MinFiveColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """Nie and Wager (2021) B: a randomized trial."""

    def compute_truth(X: Array) -> Truth:
        x1, x2, x3, x4, x5 = X.T[:5]
        baseline = np.maximum(x1 + x2, x3).clip(min=0) + (x4 + x5).clip(min=0)
        return make_centered_truth(baseline, x1 + np.logaddexp(0, x2), np.full(len(X), 0.5))

    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_normal_sampler(rng, d), compute_truth, noise)


@generators.register("nie_wager_c")
def generate_nie_wager_c(seed: int, *, n: Rows = 3000, d: MinFiveColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """Nie and Wager (2021) C: strong confounding, an easy propensity and a constant effect."""

    def compute_truth(X: Array) -> Truth:
        x1, x2, x3 = X.T[:3]
        return make_centered_truth(2 * np.logaddexp(0, x1 + x2 + x3), np.ones(len(X)), expit(-(x2 + x3)))

    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_normal_sampler(rng, d), compute_truth, noise)


@generators.register("nie_wager_d")
def generate_nie_wager_d(seed: int, *, n: Rows = 3000, d: MinFiveColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """Nie and Wager (2021) D: unrelated treated and control arms."""

    def compute_truth(X: Array) -> Truth:
        x1, x2, x3, x4, x5 = X.T[:5]
        return Truth.from_arms((x4 + x5).clip(min=0), (x1 + x2 + x3).clip(min=0), 1 / (1 + np.exp(-x1) + np.exp(-x2)))

    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_normal_sampler(rng, d), compute_truth, noise)


# The three designs of Wager and Athey (2018), where y = baseline + (w - 1/2) effect + noise on uniform covariates.


@generators.register("wager_athey_1")
def generate_wager_athey_1(seed: int, *, n: Rows = 3000, d: Columns = 6, noise: NonNegative = 1.0) -> Draw:
    """Wager and Athey (2018) 1: no effect, and x1 drives both the outcome and the treatment."""

    def compute_truth(X: Array) -> Truth:
        x1 = X[:, 0]
        return make_centered_truth(2 * x1 - 1, np.zeros(len(X)), (1 + 20 * x1 * (1 - x1) ** 3) / 4)

    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_uniform_sampler(rng, d), compute_truth, noise)


@generators.register("wager_athey_2")
def generate_wager_athey_2(seed: int, *, n: Rows = 3000, d: MinTwoColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """Wager and Athey (2018) 2: a trial with the effect f(x1) f(x2), where f(t) = 1 + expit(20 (t - 1/3))."""
    rng = np.random.RandomState(seed)
    return simulate(
        rng,
        n,
        make_uniform_sampler(rng, d),
        lambda X: _compute_product_truth(1 + expit(20 * (X[:, :2] - 1 / 3))),
        noise,
    )


@generators.register("wager_athey_3")
def generate_wager_athey_3(seed: int, *, n: Rows = 3000, d: MinTwoColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """Wager and Athey (2018) 3: a trial with the effect f(x1) f(x2), where f(t) = 2 expit(12 (t - 1/2))."""
    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_uniform_sampler(rng, d), _compute_corner_truth, noise)


def _compute_corner_truth(X: Array) -> Truth:
    """Build the truth of a trial whose effect rises from 0 to 4 where x1 and x2 both pass 1/2."""
    return _compute_product_truth(2 * expit(12 * (X[:, :2] - 0.5)))


def _compute_product_truth(factors: Array) -> Truth:
    return make_centered_truth(np.zeros(len(factors)), factors.prod(axis=1), np.full(len(factors), 0.5))


# Simulations 1 to 6 of Künzel et al. (2019). The seed fixes the coefficients and the covariates' correlations.


_MAX_CORRELATED_COLUMNS = 1_000  # the correlation matrix is dense
CorrelatedColumns = Annotated[int, Range(2, _MAX_CORRELATED_COLUMNS)]
MinTwentyColumns = Annotated[int, Range(20, _MAX_CORRELATED_COLUMNS)]
Alpha = Annotated[float, Range(0, 1)]


@generators.register("kunzel_1")
def generate_kunzel_1(
    seed: int, *, n: Rows = 10000, d: CorrelatedColumns = 20, noise: NonNegative = 1.0, correlation: Alpha = 0.1
) -> Draw:
    """Künzel et al. (2019) 1: a trial that treats 1% of the rows, with the effect 8 where x2 > 0.1."""
    rng = np.random.RandomState(seed)
    beta = rng.uniform(-5, 5, d)

    def compute_truth(X: Array) -> Truth:
        return Truth.from_effect(X @ beta + 5 * (X[:, 0] > 0.5), 8.0 * (X[:, 1] > 0.1), np.full(len(X), 0.01))

    return simulate(rng, n, _make_vine_sampler(rng, d, correlation), compute_truth, noise)


@generators.register("kunzel_2")
def generate_kunzel_2(
    seed: int, *, n: Rows = 3000, d: CorrelatedColumns = 20, noise: NonNegative = 1.0, correlation: Alpha = 0.1
) -> Draw:
    """Künzel et al. (2019) 2: a trial with unrelated linear arms."""
    rng = np.random.RandomState(seed)
    beta0, beta1 = rng.uniform(1, 30, (2, d))
    return simulate(
        rng, n, _make_vine_sampler(rng, d, correlation), lambda X: _make_trial_truth(X @ beta0, X @ beta1), noise
    )


@generators.register("kunzel_3")
def generate_kunzel_3(
    seed: int, *, n: Rows = 3000, d: CorrelatedColumns = 20, noise: NonNegative = 1.0, correlation: Alpha = 0.1
) -> Draw:
    """Künzel et al. (2019) 3: a trial with opposite non-linear arms."""
    rng = np.random.RandomState(seed)
    return simulate(rng, n, _make_vine_sampler(rng, d, correlation), _compute_corner_truth, noise)


@generators.register("kunzel_4")
def generate_kunzel_4(
    seed: int, *, n: Rows = 3000, d: CorrelatedColumns = 5, noise: NonNegative = 1.0, correlation: Alpha = 0.1
) -> Draw:
    """Künzel et al. (2019) 4: a trial with a linear outcome and no effect."""
    rng = np.random.RandomState(seed)
    beta = rng.uniform(1, 30, d)

    def compute_truth(X: Array) -> Truth:
        mean = X @ beta
        return _make_trial_truth(mean, mean)

    return simulate(rng, n, _make_vine_sampler(rng, d, correlation), compute_truth, noise)


@generators.register("kunzel_5")
def generate_kunzel_5(
    seed: int, *, n: Rows = 3000, d: MinTwentyColumns = 20, noise: NonNegative = 1.0, correlation: Alpha = 0.1
) -> Draw:
    """Künzel et al. (2019) 5: a trial with no effect, where x20 decides which five columns the outcome is linear in."""
    rng = np.random.RandomState(seed)
    beta = rng.uniform(-15, 15, 15)

    def compute_truth(X: Array) -> Truth:
        low, middle, high = (X[:, :15] * beta).reshape(-1, 3, 5).sum(axis=2).T
        mean = np.select([X[:, 19] < -0.4, X[:, 19] > 0.4], [low, high], middle)
        return _make_trial_truth(mean, mean)

    return simulate(rng, n, _make_vine_sampler(rng, d, correlation), compute_truth, noise)


@generators.register("kunzel_6")
def generate_kunzel_6(seed: int, *, n: Rows = 3000, d: Columns = 20, noise: NonNegative = 1.0) -> Draw:
    """Künzel et al. (2019) 6: confounding with no effect, which is wager_athey_1 with 20 columns."""
    return generate_wager_athey_1(seed, n=n, d=d, noise=noise)


def _make_trial_truth(mu0: Array, mu1: Array) -> Truth:
    return Truth.from_arms(mu0, mu1, np.full(len(mu0), 0.5))


def _make_vine_sampler(rng: np.random.RandomState, d: int, alpha: float) -> Callable[[int], Array]:
    """Build a standard normal sampler with correlations from a C-vine (Lewandowski, Kurowicka and Joe 2009).

    The vine's partial correlations are Beta(1/alpha, 1/alpha) on (-1, 1), and give the Cholesky factor directly.
    """
    independent = make_normal_sampler(rng, d)
    if alpha == 0:
        return independent
    partial_correlations = np.tril(2 * rng.beta(1 / alpha, 1 / alpha, (d, d)) - 1, -1) + np.eye(d)
    residual_variance = np.hstack([np.ones((d, 1)), np.cumprod(1 - partial_correlations[:, :-1] ** 2, axis=1)])
    factor = (partial_correlations * np.sqrt(residual_variance))[rng.permutation(d)]
    return lambda row_count: independent(row_count) @ factor.T


@generators.register("kennedy")
def generate_kennedy(seed: int, *, n: Rows = 3000, noise: NonNegative = 0.2) -> Draw:
    """Kennedy (2023): no effect under a jagged outcome, and a propensity that jumps from 0.1 to 0.9."""

    def compute_truth(X: Array) -> Truth:
        x = X[:, 0]
        pieces = [(x + 2) ** 2 / 2, x / 2 + 0.875, 1.075 - 5 * (x - 0.2) ** 2]
        mean = np.select([x <= -0.5, x <= 0, x <= 0.5], pieces, x + 0.125)
        return Truth.from_effect(mean, np.zeros(len(X)), np.where(x > 0, 0.9, 0.1))

    def compute_noise_sd(X: Array) -> Array:
        return noise * (1 - np.cos(2 * np.pi * X[:, 0]) / 2)  # its mean is `noise`

    rng = np.random.RandomState(seed)
    return simulate(rng, n, lambda row_count: rng.uniform(-1, 1, (row_count, 1)), compute_truth, compute_noise_sd)


_HAHN_LEVEL_EFFECTS = np.array([2.0, -1.0, -4.0])
_HAHN_LEVEL_PROBABILITIES = (0.3, 0.4, 0.3)
_REFERENCE_ROWS = 100_000


@generators.register("hahn")
def generate_hahn(
    seed: int,
    *,
    n: Rows = 3000,
    noise: NonNegative | None = None,
    baseline: Literal["linear", "nonlinear"] = "nonlinear",
    effect: Literal["constant", "varying"] = "varying",
) -> Draw:
    """Hahn, Murray and Carvalho (2020): the probability of treatment rises with the untreated outcome."""
    rng = np.random.RandomState(seed)
    baseline_sd, signal_sd = _estimate_hahn_sds(baseline, effect)

    def compute_truth(X: Array) -> Truth:
        mu0 = _compute_hahn_baseline(X, baseline)
        return Truth.from_effect(mu0, _compute_hahn_effect(X, effect), _compute_hahn_propensity(X, mu0 / baseline_sd))

    return simulate(
        rng,
        n,
        partial(_draw_hahn_covariates, rng),
        compute_truth,
        signal_sd / 2 if noise is None else noise,
        categorical=(4,),
    )


def _draw_hahn_covariates(rng: np.random.RandomState, row_count: int) -> Array:
    return np.column_stack(
        [
            rng.normal(size=(row_count, 3)),
            rng.choice([1, 2], row_count),
            rng.choice(3, row_count, p=_HAHN_LEVEL_PROBABILITIES),
        ]
    )


def _compute_hahn_baseline(X: Array, kind: str) -> Array:
    x1, _, x3, _, x5 = X.T
    return _HAHN_LEVEL_EFFECTS[x5.astype(int)] + (1 + x1 * x3 if kind == "linear" else 6 * np.abs(x3 - 1) - 6)


def _compute_hahn_effect(X: Array, kind: str) -> Array:
    return np.full(len(X), 3.0) if kind == "constant" else 1 + 2 * X[:, 1] * X[:, 3]


def _compute_hahn_propensity(X: Array, scaled_baseline: Array) -> Array:
    # The paper adds 0.05 and an unobserved U(0, 0.1) that affects nothing else. Given x, that is 0.1.
    return 0.8 * normal_cdf(3 * scaled_baseline - X[:, 0] / 2) + 0.1


@cache
def _estimate_hahn_sds(baseline: str, effect: str) -> tuple[float, float]:
    """Estimate the population SDs of mu0 and mu0 + w effect. The paper's sample SDs would depend on n."""
    rng = np.random.RandomState(0)
    X = _draw_hahn_covariates(rng, _REFERENCE_ROWS)
    mu0 = _compute_hahn_baseline(X, baseline)
    w = rng.binomial(1, _compute_hahn_propensity(X, mu0 / mu0.std()))
    return float(mu0.std()), float((mu0 + w * _compute_hahn_effect(X, effect)).std())


_CAUSSIM_VARIANCES = np.array([2.0, 5.0])
_CAUSSIM_GAMMA = 0.1


@generators.register("caussim")
def generate_caussim(
    seed: int,
    *,
    n: Rows = 5000,
    noise: NonNegative = 0.1,
    overlap: Annotated[float, Range(0, 10)] = 1.0,
    treated_share: Annotated[float, Range(above=0, below=1)] = 0.1,
    effect_size: Annotated[float, Range(0, 1)] = 0.2,
) -> Draw:
    """Caussim (Doutreligne and Varoquaux 2025): Gaussian arms that move apart as `overlap` grows from 0, a trial."""
    rng = np.random.RandomState(seed)
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])

    def draw_covariates(row_count: int) -> Array:
        # Drawing x from the mixture and then w given x has the same law as drawing x given w.
        unrotated = rng.normal(size=(row_count, 2)) * np.sqrt(_CAUSSIM_VARIANCES)
        unrotated[:, 0] += np.where(rng.uniform(size=row_count) < treated_share, overlap, -overlap)
        return unrotated @ rotation.T

    basis = draw_covariates(2)
    values, vectors = np.linalg.eigh(_compute_rbf_kernel(basis, basis))
    whitening = vectors / np.sqrt(values.clip(min=1e-12)) @ vectors.T
    coefficients = rng.normal(0, np.sqrt(1 / 3), (3, 2))

    def compute_truth(X: Array) -> Truth:
        baseline, effect = (_compute_rbf_kernel(X, basis) @ whitening @ coefficients[:2] + coefficients[2]).T
        log_density_ratio = 2 * overlap * (X @ rotation[:, 0]) / _CAUSSIM_VARIANCES[0]
        e = compute_logistic_propensity(np.log(treated_share / (1 - treated_share)) + log_density_ratio)
        return Truth.from_effect((1 - effect_size) * baseline, effect_size * effect, e)

    return simulate(rng, n, draw_covariates, compute_truth, noise)


def _compute_rbf_kernel(X: Array, basis: Array) -> Array:
    return np.exp(-_CAUSSIM_GAMMA * ((X[:, None] - basis) ** 2).sum(axis=2))


@generators.register("binary_outcome")
def generate_binary_outcome(seed: int, *, n: Rows = 3000, d: MinFiveColumns = 6, noise: NonNegative = 1.0) -> Draw:
    """A confounded probit: the outcome is 1 where a latent score, plus normal noise, is above 0."""

    def compute_risk(score: Array) -> Array:
        return normal_cdf(score / noise) if noise else (score > 0).astype(float)

    def compute_truth(X: Array) -> Truth:
        x1, x2, x3, x4, x5 = X.T[:5]
        score = (x1 + x3 + x4 * x5 - 1) / 2
        return Truth.from_arms(
            compute_risk(score), compute_risk(score + (1 + x1) / 2 - x2.clip(min=0)), 0.1 + 0.8 * expit(x1 + x3)
        )

    rng = np.random.RandomState(seed)
    return simulate(rng, n, make_normal_sampler(rng, d), compute_truth, noise=None)


@generators.register("hidden_confounder")
def generate_hidden_confounder(
    seed: int, *, n: Rows = 3000, d: MinFiveColumns = 6, noise: NonNegative = 1.0, strength: NonNegative = 1.0
) -> Draw:
    """Hidden confounding: a hidden binary variable adds +/- `strength` to both the outcome and the treatment's logit.

    The truth is given the observed covariates alone: the causal means E[y(w) | x], their difference, and P(w = 1 | x).
    """
    rng = np.random.RandomState(seed)
    observed = make_normal_sampler(rng, d)

    def draw_with_confounder(row_count: int) -> Array:
        return np.column_stack([observed(row_count), rng.choice([-strength, strength], row_count)])

    def hide_confounder(draw: Draw) -> Draw:
        X = draw.sample.X[:, :-1]
        e = (_compute_hidden_propensity(X, -strength) + _compute_hidden_propensity(X, strength)) / 2
        truth = Truth.from_effect(_compute_hidden_baseline(X), _compute_hidden_effect(X), e)
        return Draw(replace(draw.sample, X=X), truth, fresh=draw_rows)

    def compute_conditional_truth(X: Array) -> Truth:
        return Truth.from_effect(
            _compute_hidden_baseline(X) + X[:, -1], _compute_hidden_effect(X), _compute_hidden_propensity(X, X[:, -1])
        )

    def draw_rows(row_count: int) -> Draw:
        return hide_confounder(simulate(rng, row_count, draw_with_confounder, compute_conditional_truth, noise))

    return draw_rows(n)


def _compute_hidden_baseline(X: Array) -> Array:
    return X[:, 2] + (X[:, 3] + X[:, 4]).clip(min=0)


def _compute_hidden_effect(X: Array) -> Array:
    return X[:, 0] + np.logaddexp(0, X[:, 1])


def _compute_hidden_propensity(X: Array, shift: Array | float) -> Array:
    return compute_logistic_propensity((X[:, 0] + X[:, 2]) / 2 + shift)
