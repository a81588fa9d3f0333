"""Sampling code shared by the simulators."""

from collections.abc import Callable, Iterable
from typing import Annotated

import numpy as np

from catebench.errors import UserError
from catebench.limits import MAX_COLUMNS, MAX_TABLE_VALUES
from catebench.parameters import Range
from catebench.types import Array, Draw, Provenance, Sample, Truth

MinTwoColumns = Annotated[int, Range(2, MAX_COLUMNS)]
MinFiveColumns = Annotated[int, Range(5, MAX_COLUMNS)]


def simulate(
    rng: np.random.RandomState,
    n: int,
    covariates: Callable[[int], Array],
    truth: Callable[[Array], Truth],
    noise: float | Callable[[Array], Array] | None,
    *,
    columns: tuple[str, ...] = (),
    categorical: tuple[int, ...] = (),
    outcome: str = "outcome",
    treatment: str = "treatment",
) -> Draw:
    """Draw covariates, then normal noise, then the treatment. Test rows continue the same stream.

    Parameters
    ----------
    rng : RandomState
        The trial's generator. Its streams are frozen across NumPy releases.
    n : int
        The number of rows.
    covariates : callable
        Draws an array of shape (rows, columns) from ``rng``, given the number of rows.
    truth : callable
        Maps that array to both arms' means and the propensity, each of shape (rows,).
    noise : float, callable or None
        The SD of the outcome around its mean, or a function that gives each row's. With None the outcome is 0 or 1,
        and the means are its probabilities.
    columns, outcome, treatment
        Display names of the covariates, the outcome and the treatment.
    categorical : tuple of int
        Zero-based indices of the columns that hold category codes.

    Returns
    -------
    Draw
        A sample with ``X`` of shape (n, columns), and its truth.
    """

    def draw_rows(row_count: int) -> Draw:
        X = covariates(row_count)
        row_truth = truth(X)
        w, y = draw_treatment_and_outcome(rng, row_truth, noise(X) if callable(noise) else noise)
        sample = Sample(X, w, y, columns, categorical, binary=noise is None)
        return Draw(sample, row_truth, fresh=draw_rows, provenance=Provenance(outcome=outcome, treatment=treatment))

    return draw_rows(n)


def draw_treatment_and_outcome(
    rng: np.random.RandomState, truth: Truth, noise: float | Array | None
) -> tuple[Array, Array]:
    """Draw each row's treatment and outcome. ``noise`` is an SD, or None for an outcome of 0 or 1."""
    if truth.mu0 is None or truth.mu1 is None or truth.e is None:
        raise UserError("The Truth returned by `truth` must set mu0, mu1 and e; use Truth.from_arms(mu0, mu1, e).")
    row_count = len(truth.effect)
    disturbance = rng.uniform(size=row_count) if noise is None else rng.normal(0, noise, row_count)
    w = rng.binomial(1, truth.e).astype(float)
    mean = np.where(w == 1, truth.mu1, truth.mu0)
    return w, (disturbance < mean).astype(float) if noise is None else mean + disturbance


def rescale_noise(y: Array, mean: Array, noise: float | None) -> Array:
    """Scale the residuals ``y - mean`` to the SD ``noise``, or return ``y`` if ``noise`` is None."""
    if noise is None:
        return y
    errors = y - mean
    if noise and not errors.std():
        raise UserError(f"data.noise={noise}, but the stored outcomes have no noise to scale. Set data.noise=null.")
    return mean + errors * (noise and noise / errors.std())


def make_centered_truth(baseline: Array, effect: Array, e: Array) -> Truth:
    """Build the truth of y = baseline + (w - 1/2) effect."""
    return Truth.from_effect(baseline - effect / 2, effect, e)


def make_uniform_sampler(rng: np.random.RandomState, d: int) -> Callable[[int], Array]:
    """Build a sampler of ``d`` independent U(0, 1) covariates."""
    return lambda row_count: rng.uniform(size=_validate_shape(row_count, d))


def make_normal_sampler(rng: np.random.RandomState, d: int) -> Callable[[int], Array]:
    """Build a sampler of ``d`` independent standard normal covariates."""
    return lambda row_count: rng.normal(size=_validate_shape(row_count, d))


def expit(logits: Array) -> Array:
    """Compute 1 / (1 + exp(-logits)). SciPy is imported lazily, to keep start-up fast."""
    from scipy import special

    return special.expit(logits)


def compute_logistic_propensity(logits: Array) -> Array:
    """Compute expit(logits), bounded away from 0 and 1 so that inverse weights stay finite."""
    return expit(logits.clip(-30, 30))


def normal_cdf(values: Array) -> Array:
    """Compute the standard normal distribution function."""
    from scipy.special import ndtr

    return ndtr(values)


def standardize_columns(values: Array) -> Array:
    """Scale each column to mean 0 and SD 1. Only for fixed tables: it makes simulated rows dependent."""
    return (values - values.mean(axis=0)) / values.std(axis=0)


def sum_column_products(X: Array, terms: Iterable[Iterable[int]]) -> Array:
    """Sum, over ``terms``, the product of the columns that each term indexes."""
    columns = np.ascontiguousarray(X.T)
    return sum((columns[list(term)].prod(axis=0) for term in terms), np.zeros(len(X)))


def _validate_shape(row_count: int, d: int) -> tuple[int, int]:
    if row_count * d > MAX_TABLE_VALUES:
        raise UserError(
            f"{row_count:,} rows of {d:,} columns exceed {MAX_TABLE_VALUES:,} values. Reduce data.n or data.d."
        )
    return row_count, d
