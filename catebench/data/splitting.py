"""Split a draw into the train, validation and test rows of a trial."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from catebench.errors import UserError
from catebench.limits import MAX_ROWS
from catebench.parameters import Range
from catebench.types import Array, Draw, Sample, Truth, make_read_only

_VALIDATION_FRACTION = 0.3


@dataclass(frozen=True)
class Split:
    """The ``split`` keys.

    Attributes
    ----------
    validation : float, optional
        The fraction of the train and validation rows that metrics score. None is 0.3, unless ``folds`` applies.
    n_test : int
        The size of a simulator's fresh test draw.
    test : float
        The fraction of a fixed table with a truth that is kept for the oracle.
    folds : int, optional
        Cross-validate a table without a truth in this many folds, unless ``validation`` is set.
    """

    validation: Annotated[float, Range(above=0, below=1)] | None = 0.3
    n_test: Annotated[int, Range(0, MAX_ROWS)] = 5000
    test: Annotated[float, Range(0, below=1)] = 0.25
    folds: Annotated[int, Range(3, 100)] | None = None

    @property
    def fold_count(self) -> int | None:
        """The number of folds for a table without a truth, or None for random splits."""
        return self.folds if self.validation is None else None


@dataclass(frozen=True, eq=False)
class DataPartition:
    """Some rows of a trial, their truth, and their indices in the draw that they come from."""

    sample: Sample
    truth: Truth | None
    rows: Array

    def concatenate_rows(self, other: DataPartition) -> DataPartition:
        """Return these rows, then the other partition's."""
        truth = self.truth.concatenate_rows(other.truth) if self.truth and other.truth else None
        return DataPartition(
            make_read_only(self.sample.concatenate_rows(other.sample)), truth, np.concatenate([self.rows, other.rows])
        )


@dataclass(frozen=True, eq=False)
class RctDesign:
    """How ``split=rct`` divided a randomized trial. It is the same for every seed.

    Attributes
    ----------
    source_rows : ndarray
        The indices in the draw of the rows outside the test rows, before thinning.
    test_groups : ndarray of shape (test rows,)
        A random partition of the test rows that keeps clusters whole, for standard errors.
    confounders, hidden : tuple of str
        The covariates that the thinning depends on, and those of them that were then removed.
    propensity_range : tuple of float
        The lowest and highest probability of treatment after thinning.
    """

    source_rows: Array
    test_groups: Array
    confounders: tuple[str, ...]
    hidden: tuple[str, ...]
    propensity_range: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Contrast:
    """The table with several treated arms that a two-arm trial comes from.

    Attributes
    ----------
    draw : Draw
        The rows of all arms, coded as in `catebench.data.arms`.
    table : DataPartition
        Those of them that this seed uses.
    arm : int
        The code of the trial's treated arm.
    """

    draw: Draw
    table: DataPartition
    arm: int

    @cached_property
    def own_rows(self) -> Array:
        """The indices in ``table`` of the trial's validation rows."""
        return np.flatnonzero(np.isin(self.table.sample.w, (0, self.arm)))

    @cached_property
    def predicted_rows(self) -> Array:
        """``own_rows``, then the other arms' rows: the order of the trial's predictions."""
        return np.argsort(~np.isin(self.table.sample.w, (0, self.arm)), kind="stable")


@dataclass(frozen=True, eq=False)
class Trial:
    """One draw, split. With no test rows, the validation rows stand in for them."""

    seed: int
    draw: Draw
    train: DataPartition
    validation: DataPartition
    test: DataPartition | None
    predictions: dict[str, Array] | None = None
    """Finished predictions on the validation rows."""
    fold_count: int | None = None
    """Under cross-validation, where all rows are validation rows: the number of folds."""
    rct: RctDesign | None = None
    contrast: Contrast | None = None

    @property
    def parts(self) -> list[DataPartition]:
        """Train, validation and any test rows, in that order."""
        return [self.train, self.validation, *([self.test] if self.test else [])]


def split_draw(draw: Draw, split: Split, seed: int, n: int | None = None) -> Trial:
    """Split a draw, keeping clusters whole. ``n`` subsamples a fixed table's train and validation rows.

    Without clusters, the rows and their order are those of scikit-learn's ``train_test_split`` with this seed.
    """
    has_predictions = draw.predictions is not None
    rows, cuts = shuffle_rows(draw.sample, np.random.RandomState(seed))

    def take_partition(indices: Array) -> DataPartition:
        return DataPartition(
            make_read_only(draw.sample.take(indices)), draw.truth and draw.truth.take(indices), indices
        )

    test_end = find_cut(cuts, split.test * len(rows)) if draw.truth and not draw.fresh and not has_predictions else 0
    available = len(rows) - test_end
    if n is not None and n > available:
        test_note = f", {test_end:,} of them kept for testing (split.test)" if test_end else ""
        raise UserError(
            f"data.n={n} is too many: the table has {len(rows):,} rows{test_note}. The maximum is {available}."
        )
    end = find_cut(cuts, test_end + (n or available))

    if has_predictions or (draw.truth is None and split.fold_count):
        indices = np.sort(rows[:end])
        is_whole_table = len(indices) == len(draw.sample)  # which needs no copy
        validation = (
            DataPartition(make_read_only(draw.sample), draw.truth, indices)
            if is_whole_table
            else take_partition(indices)
        )
        predictions = {name: values[indices] for name, values in (draw.predictions or {}).items()} or None
        fold_count = None if has_predictions else split.fold_count
        return Trial(seed, draw, take_partition(indices[:0]), validation, None, predictions, fold_count)

    test = take_partition(rows[:test_end]) if test_end else None
    if draw.fresh and split.n_test:
        fresh = draw.fresh(split.n_test)
        test = DataPartition(make_read_only(fresh.sample), fresh.truth, np.arange(split.n_test))
    validation_end = find_cut(cuts, test_end + (split.validation or _VALIDATION_FRACTION) * (end - test_end))
    return Trial(
        seed, draw, take_partition(rows[validation_end:end]), take_partition(rows[test_end:validation_end]), test
    )


def find_cut(cuts: Array, position: float) -> int:
    """Return the first of ``cuts`` at or after ``position``, or else the last."""
    return int(cuts[np.searchsorted(cuts, min(math.ceil(position), cuts[-1]))])


def shuffle_rows(sample: Sample, rng: np.random.RandomState) -> tuple[Array, Array]:
    """Return the rows in random order with each cluster together, and the indices where a cut splits no cluster."""
    if sample.clusters is None:
        return rng.permutation(len(sample)), np.arange(len(sample) + 1)
    names, cluster = np.unique(sample.clusters, return_inverse=True)
    cluster_ranks = rng.permutation(len(names))[cluster]
    return np.argsort(cluster_ranks, kind="stable"), np.concatenate([[0], np.bincount(cluster_ranks).cumsum()])
