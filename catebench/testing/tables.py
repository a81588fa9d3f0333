"""Seeded tables with a known truth, whose columns are coded as in surveys, registries and customer databases."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from scipy.special import expit, logit

from catebench.types import Array, Sample, Truth

ColumnKind = Literal["binary", "likert", "year", "count", "text", "normal", "amount", "sentinel"]
COLUMN_KINDS: tuple[ColumnKind, ...] = get_args(ColumnKind)

NOISE_SD = 0.5
_FIRST_YEAR = 2015
_MEAN_COUNT = 2.0
_SENTINEL = 999.0
_SENTINEL_FRACTION = 0.01
_MIN_ROW_COUNT = 100


@dataclass(frozen=True)
class Column:
    """The distribution and coding of one covariate.

    Parameters
    ----------
    kind : {"binary", "likert", "year", "count", "text", "normal", "amount", "sentinel"}
        ``likert`` counts from 1 and ``year`` from 2015. ``count`` is Poisson, ``amount`` is lognormal, and ``text`` is
        categorical. ``normal`` has mean 27 and SD 5, and ``sentinel`` is the same with 999 in 1% of the rows.
    codes : tuple of two floats
        The values of a ``binary`` column.
    level_count : int
        The number of levels of a ``likert``, ``year`` or ``text`` column.
    missing_fraction : float
        The probability that a cell is NaN.
    """

    kind: ColumnKind
    codes: tuple[float, float] = (1, 2)
    level_count: int = 5
    missing_fraction: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in COLUMN_KINDS:
            raise ValueError(f"kind must be one of {', '.join(COLUMN_KINDS)}; got {self.kind!r}.")
        if len(self.codes) != 2 or self.codes[0] == self.codes[1]:
            raise ValueError(f"codes must be two distinct numbers; got {self.codes}.")
        if self.level_count < 2:
            raise ValueError(f"level_count must be at least 2; got {self.level_count}.")
        if not 0 <= self.missing_fraction < 1:
            raise ValueError(f"missing_fraction must be in [0, 1); got {self.missing_fraction}.")

    @property
    def is_discrete(self) -> bool:
        """Whether the column has a small set of levels."""
        return self.kind not in ("normal", "amount", "sentinel")


@dataclass(frozen=True)
class Table:
    """A confounded data-generating process, in which every column affects both the outcome and its effect.

    Parameters
    ----------
    columns : tuple of Column
        By default: a binary column coded 1/2, a Likert scale, a normal column with missing values, a lognormal amount,
        and text.
    row_count : int
        At least 100.
    treated_fraction : float
        The propensity of an average row.
    binary_outcome : bool
        Whether the outcome is 0 or 1. Otherwise its noise is normal with SD 0.5.
    seed : int
    """

    columns: tuple[Column, ...] = (
        Column("binary"),
        Column("likert"),
        Column("normal", missing_fraction=0.05),
        Column("amount"),
        Column("text", level_count=3),
    )
    row_count: int = 600
    treated_fraction: float = 0.5
    binary_outcome: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.columns:
            raise ValueError("columns must hold at least one Column.")
        if self.row_count < _MIN_ROW_COUNT:
            raise ValueError(f"row_count must be at least {_MIN_ROW_COUNT}; got {self.row_count}.")
        if not 0 < self.treated_fraction < 1:
            raise ValueError(f"treated_fraction must be in (0, 1); got {self.treated_fraction}.")

    def draw_sample(self, replicate: int = 0) -> tuple[Sample, Truth]:
        """Draw ``row_count`` rows.

        Parameters
        ----------
        replicate : int
            Non-negative. Different values give independent rows.

        Returns
        -------
        sample : Sample
        truth : Truth
        """
        rng = np.random.default_rng([self.seed, replicate])
        drawn = [_draw_column(column, self.row_count, rng) for column in self.columns]
        X, signals = (np.column_stack(arrays) for arrays in zip(*drawn, strict=True))
        column_count = len(self.columns)
        total = signals.sum(axis=1) / np.sqrt(column_count)
        contrast = signals @ (-1.0) ** np.arange(column_count) / np.sqrt(column_count)
        e = expit(logit(self.treated_fraction) + 0.5 * total)
        mu0, mu1 = 1.5 * total, 1.5 * total + 1 + contrast
        if self.binary_outcome:
            mu0, mu1 = expit(mu0 - 1), expit(mu1 - 1)
        w = rng.binomial(1, e).astype(float)
        mean = np.where(w == 1, mu1, mu0)
        y = rng.binomial(1, mean).astype(float) if self.binary_outcome else rng.normal(mean, NOISE_SD)
        names = tuple(f"{column.kind}_{index}" for index, column in enumerate(self.columns))
        categorical = tuple(index for index, column in enumerate(self.columns) if column.kind == "text")
        return Sample(X, w, y, names, categorical, self.binary_outcome), Truth.from_arms(mu0, mu1, e)


def _draw_column(column: Column, row_count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draw the cells, and the signal (mean 0, SD about 1) that the truth depends on. Unrecorded cells have signal 0."""
    match column.kind:
        case "binary":
            levels = rng.integers(2, size=row_count)
            values, signal = np.array(column.codes)[levels], 2.0 * levels - 1
        case "likert" | "year" | "text":
            levels = rng.integers(column.level_count, size=row_count)
            values = levels + {"likert": 1, "year": _FIRST_YEAR, "text": 0}[column.kind]
            signal = (levels - (column.level_count - 1) / 2) / np.arange(column.level_count).std()
        case "count":
            values = rng.poisson(_MEAN_COUNT, row_count)
            signal = (values - _MEAN_COUNT) / np.sqrt(_MEAN_COUNT)
        case "amount":
            signal = rng.normal(size=row_count)
            values = np.exp(4 + signal).round(2)
        case _:
            signal = rng.normal(size=row_count)
            values = (27 + 5 * signal).round(1)
    sentinel_mask = rng.random(row_count) < (_SENTINEL_FRACTION if column.kind == "sentinel" else 0)
    missing_mask = rng.random(row_count) < column.missing_fraction
    cells = np.where(missing_mask, np.nan, np.where(sentinel_mask, _SENTINEL, values))
    return cells, np.where(missing_mask | sentinel_mask, 0.0, signal)
