"""Generators on real covariates, with a known effect."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations_with_replacement, compress
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from catebench.data.covariates import Covariates
from catebench.data.downloads import (
    compute_checksum,
    compute_shipped_checksum,
    fetch_file,
    get_download_directory,
    read_shipped,
)
from catebench.data.simulation import (
    compute_logistic_propensity,
    draw_treatment_and_outcome,
    rescale_noise,
    standardize_columns,
    sum_column_products,
)
from catebench.errors import UserError, format_error
from catebench.parameters import NonNegative, Range
from catebench.registry import generators
from catebench.types import Array, Draw, Provenance, Sample, Truth, as_read_only

# Hill's (2011) simulated outcomes on the real covariates and assignment of the IHDP trial.


_IHDP_REPLICATION_COUNT = 50


@generators.register("ihdp")
def generate_ihdp(seed: int, *, noise: NonNegative = 1.0) -> Draw:
    """IHDP surface B (Hill 2011): 747 real children, with an exponential control arm and a linear treated one."""

    def draw_surface(rng: np.random.RandomState, X: Array, w: Array) -> Truth:
        beta = rng.choice([0, 0.1, 0.2, 0.3, 0.4], X.shape[1] + 1, p=[0.6, 0.1, 0.1, 0.1, 0.1])
        mu0 = np.exp(beta[0] + (X + 0.5) @ beta[1:])
        linear = beta[0] + X @ beta[1:]
        return Truth.from_arms(mu0, linear - (linear - mu0)[w == 1].mean() + 4)  # the treated gain 4 on average

    return _draw_ihdp(seed, draw_surface, noise)


@generators.register("ihdp_a")
def generate_ihdp_a(seed: int, *, noise: NonNegative = 1.0) -> Draw:
    """IHDP surface A (Hill 2011): 747 real children, with linear arms and a constant effect of 4."""

    def draw_surface(rng: np.random.RandomState, X: Array, w: Array) -> Truth:
        beta = rng.choice([0, 1, 2, 3, 4], X.shape[1] + 1, p=[0.5, 0.2, 0.15, 0.1, 0.05])
        return Truth.from_effect(beta[0] + X @ beta[1:], np.full(len(X), 4.0))

    return _draw_ihdp(seed, draw_surface, noise)


@generators.register("ihdp_npci")
def generate_ihdp_npci(
    seed: int,
    *,
    instance: Annotated[int, Range(1, _IHDP_REPLICATION_COUNT)] | None = None,
    noise: NonNegative | None = None,
    folder: str | None = None,
) -> Draw:
    """IHDP as published (Hill 2011; Shi et al. 2019): 50 downloaded replications of surface B, picked by the seed."""
    path, checksum = fetch_file(f"ihdp_npci_{instance or seed % _IHDP_REPLICATION_COUNT + 1}.csv", folder)
    table = np.loadtxt(path, delimiter=",")
    w, y, _, mu0, mu1 = table.T[:5]
    _, _, columns = _load_ihdp_table()
    sample = Sample(table[:, 5:], w, rescale_noise(y, np.where(w == 1, mu1, mu0), noise), columns)
    return Draw(sample, Truth.from_arms(mu0, mu1), unit=path.stem, provenance=Provenance(checksum))


def _draw_ihdp(seed: int, draw_surface: Callable[[np.random.RandomState, Array, Array], Truth], noise: float) -> Draw:
    rng = np.random.RandomState(seed)
    X, w, columns = _load_ihdp_table()
    truth = draw_surface(rng, X, w)
    y = truth.mu0 + w * truth.effect + rng.normal(0, noise, len(X))
    return Draw(Sample(X, w, y, columns), truth, provenance=Provenance(compute_shipped_checksum("ihdp")))


@cache
def _load_ihdp_table() -> tuple[Array, Array, tuple[str, ...]]:
    table = read_shipped("ihdp")
    # Hill confounds the trial by dropping the treated children of non-white mothers.
    table = table[(table["treat"] == 0) | (table["momwhite"] == 1)]
    covariates = table.loc[:, "bw":"site7"].astype(float)
    covariates["first"] += 1  # coded 1/2 in the published replications, which sets the scale of surface B
    X = covariates.to_numpy(copy=True)
    X[:, :6] = (X[:, :6] - X[:, :6].mean(axis=0)) / X[:, :6].std(axis=0, ddof=1)
    return X, table["treat"].to_numpy(float), tuple(covariates.columns)


# The 2016 Atlantic Causal Inference Conference competition (Dorie et al. 2019).


_ACIC_INSTANCES = [f"acic2016_zymu_{number}" for number in range(1, 11)]
_ACIC_OUTCOME_COLUMNS = ["z", "y0", "y1", "mu0", "mu1"]
# The columns that the designs of Curth and van der Schaar (2023) and Huang et al. (2024) are built on.
CONTINUOUS_COLUMNS = tuple(
    f"x_{j}" for j in (1, 5, 6, 18, 19, 20, 23, 25, 26, 27, 28, 29, 34, 35, 36, 37, 43, 44, 45, 57, 58)
)


@generators.register("acic2016")
def generate_acic2016(
    seed: int,
    *,
    instance: Annotated[int, Range(1)] | None = None,
    noise: NonNegative | None = None,
    folder: str | None = None,
    setting: Annotated[int, Range(1, 77)] | None = None,
) -> Draw:
    """ACIC 2016 (Dorie et al. 2019): 4802 real births with files of simulated outcomes, picked by the seed."""
    if (folder is None) != (setting is None):
        raise UserError("The full ACIC 2016 set needs both data.folder (its directory) and data.setting (1 to 77).")
    if folder is None:
        unit = _select_file(_ACIC_INSTANCES, seed, instance)
        (X, encoder), outcomes, sha256 = (
            _load_acic_covariates(),
            read_shipped(unit)[_ACIC_OUTCOME_COLUMNS],
            compute_shipped_checksum(unit),
        )
    else:
        directory = get_download_directory(folder)
        files = sorted(directory.glob(f"{setting}/*.csv"), key=lambda path: path.name)
        if not files or not (directory / "x.csv").is_file():
            raise UserError(f"data.folder={folder} must hold x.csv, and a directory {setting} of CSV files.")
        path = _select_file(files, seed, instance)
        X, encoder = _encode_table(_read_acic_csv(directory / "x.csv"))
        outcomes, unit, sha256 = _read_outcomes(path, len(X)), f"acic2016_{setting}_{path.stem}", compute_checksum(path)
    w, y0, y1, mu0, mu1 = outcomes.to_numpy(float).T
    y = rescale_noise(np.where(w == 1, y1, y0), np.where(w == 1, mu1, mu0), noise)
    sample = Sample(X, w, y, encoder.names, tuple(encoder.categories))
    return Draw(sample, Truth.from_arms(mu0, mu1), unit=unit, provenance=Provenance(sha256))


@cache
def _load_standardized_acic() -> tuple[Array, tuple[str, ...], list[int]]:
    """Return the 55 standardized numeric columns, their names, and the indices of `CONTINUOUS_COLUMNS`."""
    table = read_shipped("acic2016_x").select_dtypes("number")
    names = tuple(table.columns)
    return (
        as_read_only(standardize_columns(table.to_numpy(float))),
        names,
        [names.index(name) for name in CONTINUOUS_COLUMNS],
    )


def _select_file[File](files: Sequence[File], seed: int, instance: int | None) -> File:
    if instance and instance > len(files):
        raise UserError(f"data.instance must be at most {len(files)}, the number of outcome files, not {instance}.")
    return files[instance - 1 if instance else seed % len(files)]


@cache
def _load_acic_covariates() -> tuple[Array, Covariates]:
    return _encode_table(read_shipped("acic2016_x"))


def _encode_table(table: Any) -> tuple[Array, Covariates]:
    encoder = Covariates.from_table(table)
    return encoder.encode(table), encoder


def _read_acic_csv(path: Path, **options: Any) -> Any:
    import pandas as pd

    try:
        return pd.read_csv(path, **options)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not an ACIC 2016 file: replace it. {format_error(error)}") from error


def _read_outcomes(path: Path, row_count: int) -> Any:
    outcomes = _read_acic_csv(path, usecols=_ACIC_OUTCOME_COLUMNS, dtype=float)[_ACIC_OUTCOME_COLUMNS]
    if len(outcomes) != row_count or not np.isfinite(outcomes.to_numpy()).all():
        raise UserError(f"{path} must hold five numbers for each of the {row_count} rows of x.csv: replace it.")
    return outcomes


# Setups A to D of Curth and van der Schaar (2023): step functions of the ACIC 2016 covariates.


# The paper's rates are fractions of all 55 columns, and its code scales them up for its list of 22.
_RATE_SCALE = 55 / 22
Heterogeneity = Annotated[float, Range(0, 1 / _RATE_SCALE)]


@generators.register("curth_a")
def generate_curth_a(seed: int, *, noise: NonNegative = 0.1, heterogeneity: Heterogeneity = 0.1) -> Draw:
    """Curth and van der Schaar (2023) A: a trial whose outcomes are step functions of the columns that learners see."""
    return _draw_curth(seed, noise, heterogeneity, confounding=0, show_steps=False)


@generators.register("curth_b")
def generate_curth_b(seed: int, *, noise: NonNegative = 0.1, heterogeneity: Heterogeneity = 0.1) -> Draw:
    """Curth and van der Schaar (2023) B: a trial where learners see the steps, so that the effect is linear."""
    return _draw_curth(seed, noise, heterogeneity, confounding=0, show_steps=True)


@generators.register("curth_c")
def generate_curth_c(
    seed: int, *, noise: NonNegative = 0.1, heterogeneity: Heterogeneity = 0.1, confounding: NonNegative = 3.0
) -> Draw:
    """Curth and van der Schaar (2023) C: setup A, confounded by the columns that drive the outcome."""
    return _draw_curth(seed, noise, heterogeneity, confounding, show_steps=False)


@generators.register("curth_d")
def generate_curth_d(
    seed: int, *, noise: NonNegative = 0.1, heterogeneity: Heterogeneity = 0.1, confounding: NonNegative = 3.0
) -> Draw:
    """Curth and van der Schaar (2023) D: setup B, confounded by the steps that drive the outcome."""
    return _draw_curth(seed, noise, heterogeneity, confounding, show_steps=True)


def _draw_curth(seed: int, noise: float, heterogeneity: float, confounding: float, show_steps: bool) -> Draw:
    rng = np.random.RandomState(seed)
    covariates, names, continuous = _load_standardized_acic()
    d = len(continuous)
    thresholds = covariates[rng.choice(len(covariates), d), continuous]
    steps = (covariates[:, continuous] > thresholds).astype(float)
    X = covariates.copy()
    if show_steps:
        X[:, continuous] = steps

    prognostic = rng.uniform(size=d) < 0.3 * _RATE_SCALE
    products = [term for size in (2, 3, 4) for term in rng.permutation(d)[: d - d % size].reshape(-1, size)]
    active = [term for term in products if rng.uniform() < 0.2 * _RATE_SCALE]
    mu0 = rng.choice(np.linspace(-1, 1, 9)) + steps @ prognostic + sum_column_products(steps, active)
    gain = steps @ (rng.uniform(size=d) < heterogeneity * _RATE_SCALE)
    e = compute_logistic_propensity(confounding * standardize_columns(X[:, continuous] @ prognostic))

    truth = Truth.from_effect(mu0, gain - gain.mean(), e)
    return Draw(
        Sample(X, *draw_treatment_and_outcome(rng, truth, noise), names),
        truth,
        provenance=Provenance(compute_shipped_checksum("acic2016_x")),
    )


# The design of Huang et al. (2024): a cubic baseline on the ACIC 2016 covariates, some of which can be hidden.


@generators.register("huang")
def generate_huang(
    seed: int,
    *,
    noise: NonNegative = 0.1,
    heterogeneity: Annotated[float, Range(0, 1)] = 0.1,
    confounding: NonNegative = 1.0,
    hidden: Annotated[float, Range(0, below=1)] = 0.0,
) -> Draw:
    """Huang et al. (2024): a sparse linear effect under a large cubic baseline, with most rows treated."""
    rng = np.random.RandomState(seed)
    covariates, _, continuous = _load_standardized_acic()
    X, d = covariates[:, continuous], len(continuous)
    monomials = [term for degree in (1, 2, 3) for term in combinations_with_replacement(range(d), degree)]
    mu0 = sum_column_products(X, compress(monomials, rng.uniform(size=len(monomials)) < 0.2))
    modifiers, confounders = rng.uniform(size=d) < heterogeneity, rng.uniform(size=d) < 0.2
    observed_mask = rng.permutation(d) >= int(hidden * d)

    truth = Truth.from_effect(mu0, X @ modifiers, compute_logistic_propensity(confounding * (X @ confounders + 3)))
    sample = Sample(
        X[:, observed_mask],
        *draw_treatment_and_outcome(rng, truth, noise),
        tuple(compress(CONTINUOUS_COLUMNS, observed_mask)),
    )
    # The covariates' distribution is unknown, so hidden ones cannot be averaged out of the means or the propensity.
    return Draw(
        sample,
        truth if observed_mask.all() else Truth(truth.effect),
        noisy_effect=bool(modifiers[~observed_mask].any()),
        provenance=Provenance(compute_shipped_checksum("acic2016_x")),
    )


# Twin births (Almond, Chay and Lee 2005), as prepared by Yoon, Jordon and van der Schaar (2018).


_SURVIVED = 9999  # in place of the days lived


@generators.register("twins")
def generate_twins(seed: int, *, confounding: NonNegative = 1.0, folder: str | None = None) -> Draw:
    """Twins (Almond et al. 2005): real deaths in 11400 downloaded pairs, of which the seed shows one twin each."""
    import pandas as pd

    path, checksum = fetch_file("Twin_data.csv.gz", folder)
    table = pd.read_csv(path)
    names = tuple(name.strip("'") for name in table.columns[:-2])
    X = table.iloc[:, :-2].to_numpy(float)
    lighter, heavier = (table.iloc[:, -2:] < _SURVIVED).to_numpy(float).T

    rng = np.random.RandomState(seed)
    slopes = rng.normal(0, 0.1, len(names))
    slopes[names.index("gestat")] += 1  # gestation is the strongest predictor of death
    e = compute_logistic_propensity(confounding * standardize_columns(X) @ slopes)
    w = rng.binomial(1, e).astype(float)
    return Draw(
        Sample(X, w, np.where(w == 1, heavier, lighter), names, binary=True),
        Truth(heavier - lighter, e=e),
        unit="twins",
        noisy_effect=True,
        provenance=Provenance(checksum, outcome="death in the first year", treatment="heavier twin"),
    )


# RealCause (Neal, Huang and Raghupathi 2020): samples of a generative model that was fitted to LaLonde's data.


_REALCAUSE_SAMPLE_COUNT = 10


@generators.register("lalonde_realcause")
def generate_lalonde_realcause(
    seed: int,
    *,
    instance: Annotated[int, Range(0, _REALCAUSE_SAMPLE_COUNT - 1)] | None = None,
    folder: str | None = None,
) -> Draw:
    """RealCause LaLonde PSID (Neal et al. 2020): ten downloaded samples with very poor overlap, picked by the seed."""
    import pandas as pd

    path, checksum = fetch_file(
        f"lalonde_psid_sample{seed % _REALCAUSE_SAMPLE_COUNT if instance is None else instance}.csv", folder
    )
    table = pd.read_csv(path)
    covariates = table.loc[:, "age":"re75"]
    w, y0, y1 = table[["t", "y0", "y1"]].to_numpy(float).T
    return Draw(
        Sample(covariates.to_numpy(float), w, np.where(w == 1, y1, y0), tuple(covariates.columns)),
        Truth(y1 - y0),
        unit=path.stem,
        noisy_effect=True,
        provenance=Provenance(checksum, outcome="earnings in 1978", treatment="job training"),
    )
