"""The arrays that pass between layers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Effects = Array
"""Predicted effects, of shape (candidates, rows)."""
type RowLosses = Array
"""A metric's value on each row, of shape (candidates, rows). The score is their weighted mean."""
type Scores = Array
"""One score a candidate, of shape (candidates,)."""

_ROW_FIELDS = ("X", "w", "y", "weights", "clusters", "propensity")


@dataclass(frozen=True, eq=False)
class ColumnSchema:
    """A covariate as the user supplied it.

    ``name`` is None for a column of an array. ``levels`` maps the floats in `Sample.X` to the user's values, and is
    empty for a column of numbers.
    """

    name: Any
    dtype: Any
    levels: Mapping[float, Any]


@dataclass(frozen=True, eq=False)
class Sample:
    """What an analyst can observe.

    Attributes
    ----------
    X : ndarray of shape (rows, columns)
        Covariates as floats. Missing values are NaN, and a text column holds the codes of its categories.
    w, y : ndarray of shape (rows,)
        The treatment (0.0 or 1.0) and the outcome.
    columns : tuple of str
        The covariates' names, where they have any.
    categorical : tuple of int
        The indices of the text columns in ``X``.
    binary : bool
        Whether the outcome is 0 or 1, so that outcome models predict probabilities.
    weights, clusters, propensity : ndarray of shape (rows,), optional
        Positive row weights, integer cluster codes, and a propensity that is known by design.
    schema : tuple of ColumnSchema
        Restores the user's columns from ``X``, for a pipeline that selects or encodes them. Empty for generated data.
    """

    X: Array
    w: Array
    y: Array
    columns: tuple[str, ...] = ()
    categorical: tuple[int, ...] = ()
    binary: bool = False
    weights: Array | None = None
    clusters: Array | None = None
    propensity: Array | None = None
    schema: tuple[ColumnSchema, ...] = ()

    def __len__(self) -> int:
        return len(self.y)

    def get_row_arrays(self) -> dict[str, Array]:
        """Return the fields that hold a value for each row, by name."""
        return {name: values for name in _ROW_FIELDS if (values := getattr(self, name)) is not None}

    def take(self, rows: Array | slice) -> Self:
        """Return the given rows, by index or mask."""
        taken: dict[str, Any] = {name: values[rows] for name, values in self.get_row_arrays().items()}
        return replace(self, **taken)

    def concatenate_rows(self, other: Sample) -> Self:
        """Return these rows, then the other sample's."""
        joined: dict[str, Any] = {
            name: np.concatenate([values, getattr(other, name)]) for name, values in self.get_row_arrays().items()
        }
        return replace(self, **joined)

    def mean(self, values: Array) -> Array:
        """Compute the weighted mean over rows, which are the last axis of ``values``."""
        # Contiguous rows are summed one by one, so a candidate's mean does not depend on its neighbors.
        return np.average(np.ascontiguousarray(values), axis=-1, weights=self.weights)

    def get_weight_fractions(self) -> Array | float:
        """Return each row's fraction of the weight in `mean`."""
        return 1 / len(self) if self.weights is None else self.weights / self.weights.sum()

    def get_arm_sizes(self) -> tuple[int, int]:
        """Return the numbers of control and treated rows."""
        treated = int(self.w.sum())
        return len(self) - treated, treated


@dataclass(frozen=True, eq=False)
class Truth:
    """What only a simulation knows, for each row. Fields that even it does not know are None."""

    effect: Array
    mu0: Array | None = None
    mu1: Array | None = None
    e: Array | None = None

    @classmethod
    def from_arms(cls, mu0: Array, mu1: Array, e: Array | None = None) -> Self:
        """Build it from the two arms' mean outcomes."""
        return cls(mu1 - mu0, mu0, mu1, e)

    @classmethod
    def from_effect(cls, mu0: Array, effect: Array, e: Array | None = None) -> Self:
        """Build it from the control mean and the effect. A constant effect stays exactly constant."""
        return cls(effect, mu0, mu0 + effect, e)

    def take(self, rows: Array | slice) -> Self:
        """Return the given rows, by index or mask."""
        return replace(self, **{name: values[rows] for name, values in vars(self).items() if values is not None})

    def concatenate_rows(self, other: Truth) -> Self:
        """Return these rows, then the other truth's."""
        known = {name: values for name, values in vars(self).items() if values is not None}
        return replace(self, **{name: np.concatenate([values, getattr(other, name)]) for name, values in known.items()})


@dataclass(frozen=True)
class ColumnSummary:
    """One column that has a role. ``type`` is numeric, binary or categorical.

    ``merged_labels`` counts the rows whose spelling was merged into another, with keys such as
    ``'paris' -> 'Paris'``. Cluster ids and rare labels are counted together under ``other labels``.
    """

    name: str
    role: str
    type: str
    missing_count: int
    merged_labels: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Provenance:
    """The source of a draw's rows. The attributes from ``file_name`` on are set only for a loaded table.

    Attributes
    ----------
    checksum : str, optional
        The SHA-256 of the file or DataFrame.
    outcome, treatment : str
        Their display names.
    file_name : str, optional
        The file's name, without its directories.
    encoding : str, optional
        The encoding of a text file.
    row_count : int, optional
        The number of rows used, before any subsampling by ``data.n``.
    excluded_rows : mapping of str to int
        Nonzero row counts by reason: title, empty, footer, other_arm or missing.
    arms : mapping of str to (str, int)
        The label and row count of ``control``, ``treated`` and any further arms: ``treated_2`` and so on.
    columns : tuple of ColumnSummary
    row_numbers : pandas.Index, optional
        The number of each used row in its source. None is its position, from 0.
    row_numbering : str
        What those numbers are: ``file`` (from 1, as in error messages), a DataFrame's ``index``, or ``position``.
    encoder : object, optional
        A picklable object whose ``encode_new_rows(rows)`` returns floats coded like ``sample.X``.
    """

    checksum: str | None = None
    outcome: str = "outcome"
    treatment: str = "treatment"
    file_name: str | None = None
    encoding: str | None = None
    row_count: int | None = None
    excluded_rows: Mapping[str, int] = field(default_factory=dict)
    arms: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    columns: tuple[ColumnSummary, ...] = ()
    row_numbers: Any = None
    row_numbering: str = "position"
    encoder: Any = None

    def apply_index(self, source: Any) -> Self:
        """Replace row positions by the index of the pandas object ``source``, if it holds distinct integers."""
        index = source.index if hasattr(source, "iloc") else None
        # A study directory stores the number as a float, and stores none of a user's text.
        if index is None or index.dtype.kind not in "iu" or index.hasnans or not index.is_unique or index.max() > 2**53:
            return self
        numbers = index if self.row_numbers is None else index[self.row_numbers]
        return replace(self, row_numbers=numbers, row_numbering="index")

    def to_rows(self, subsample_count: int | None = None) -> list[dict[str, Any]]:
        """Return the summary of a table as records with the keys item, name, role, type, label and count.

        ``item`` is used_rows, encoding, subsampled_rows (``subsample_count``), excluded_rows, arm, column (which
        counts missing values) or merged_label.
        """
        if self.row_count is None:
            return []
        rows: list[dict[str, Any]] = [{"item": "used_rows", "name": self.file_name, "count": self.row_count}]
        rows += [{"item": "encoding", "label": self.encoding, "count": self.row_count}] if self.encoding else []
        rows += [{"item": "subsampled_rows", "count": subsample_count}] if subsample_count else []
        rows += [{"item": "excluded_rows", "label": key, "count": count} for key, count in self.excluded_rows.items()]
        for arm, (label, count) in enumerate(self.arms.values()):
            role = "treated" if arm else "control"
            rows.append({"item": "arm", "name": self.treatment, "role": role, "label": label, "count": count})
        for column in self.columns:
            keys = {"name": column.name, "role": column.role, "type": column.type}
            rows.append({"item": "column", **keys, "count": column.missing_count})
            for label, count in column.merged_labels.items():
                rows.append({"item": "merged_label", **keys, "label": label, "count": count})
        return [{key: row.get(key) for key in ("item", "name", "role", "type", "label", "count")} for row in rows]


@dataclass(frozen=True, eq=False)
class Draw:
    """What a data generator returns for one seed.

    Attributes
    ----------
    sample, truth
        The rows, and their truth where there is one.
    fresh : callable, optional
        Draws that many more rows from the same population. Without it the rows are a fixed table.
    unit : str, optional
        Names the stored outcomes that the rows come from. Seeds that share a unit only re-split one table, and
        intervals do not count them as independent. None means that each seed draws new outcomes.
    noisy_effect : bool
        Whether ``truth.effect`` is an individual's noisy effect and not the CATE.
    predictions : mapping of str to ndarray, optional
        Finished CATE predictions for the rows, which take the place of the pool.
    prediction_folds : ndarray of shape (rows,), optional
        If ``predictions`` were cross-fitted on these rows, the fold of each row.
    cross_fitted_names : tuple of str
        The keys of ``predictions`` that were cross-fitted on those folds, and so are known to be held out.
    provenance : Provenance
        The source of the rows, and how it was read.
    cost_columns : mapping of str to ndarray of shape (rows,)
        The columns that ``policy.cost`` names. The runner adds them, and no fit reads them.
    """

    sample: Sample
    truth: Truth | None = None
    fresh: Callable[[int], Draw] | None = None
    unit: str | None = None
    noisy_effect: bool = False
    predictions: Mapping[str, Array] | None = None
    provenance: Provenance = field(default_factory=Provenance)
    prediction_folds: Array | None = None
    cross_fitted_names: tuple[str, ...] = ()
    cost_columns: Mapping[str, Array] = field(default_factory=dict)


class Nuisances(dict[str, Array]):
    """The estimates that a learner or metric declared in ``needs``, as attributes: ``nuisances.e``."""

    def __getattr__(self, name: str) -> Array:
        if name not in self:
            raise AttributeError(f"The nuisance {name!r} was not declared: add it to `needs`.")
        return self[name]


def as_read_only(values: Array) -> Array:
    """Return a read-only view, for arrays that several components share."""
    view = values.view()
    view.flags.writeable = False
    return view


def make_read_only(sample: Sample) -> Sample:
    """Return the sample on read-only views."""
    views: dict[str, Any] = {name: as_read_only(values) for name, values in sample.get_row_arrays().items()}
    return replace(sample, **views)
