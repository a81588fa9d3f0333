"""Units of work. Each takes arrays, returns one array, and has no access to the cache or the truth."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from catebench.errors import NotApplicable, TaskFailure
from catebench.learners.base import Learner, validate_effect
from catebench.nuisances.cross_fitting import FoldedRows, NuisanceEstimator, cross_fit, merge_folds
from catebench.pseudo import clip_propensity
from catebench.seeds import derive_seed
from catebench.types import Array, Nuisances, Sample, as_read_only, make_read_only
from catebench.warning_counts import WarningCounts, count_warnings


@dataclass(frozen=True, eq=False)
class Task:
    """One distinct computation.

    Attributes
    ----------
    key : str
        A digest of everything that can change the result.
    function, arguments
        The call. If there are ``inputs``, a dict of their arrays follows as one more argument.
    name, model : str
        Labels of the fit and of its base model, for the tables.
    size : int
        The number of values in its result.
    inputs : dict
        Other tasks whose results it needs, or arrays that are already known.
    cacheable : bool
        False if it runs code that has no source file.
    fits : bool
        False if it only combines its inputs. It then runs in the main process, and is not cached.
    """

    key: str
    function: Callable[..., Array]
    arguments: tuple[Any, ...]
    name: str
    model: str
    size: int
    inputs: dict[str, Task | Array] = field(default_factory=dict)
    cacheable: bool = True
    fits: bool = True

    def iter_tasks(self) -> Iterator[Task]:
        """Yield this task and all that it depends on, some more than once."""
        yield self
        for source in self.inputs.values():
            if isinstance(source, Task):
                yield from source.iter_tasks()


@dataclass(frozen=True, eq=False)
class TaskResult:
    """A task's result, its duration and the warnings that it raised."""

    result: Array | TaskFailure
    seconds: float = 0.0
    warning_counts: WarningCounts = field(default_factory=Counter)


def run_task(function: Callable[..., Array], arguments: tuple[Any, ...], debug: bool = False) -> TaskResult:
    """Run a task. Without ``debug``, an exception becomes its result, so that only its dependents fail."""
    start_time = time.perf_counter()
    result: Array | TaskFailure
    warning_counts: WarningCounts = Counter()
    try:
        with count_warnings(warning_counts, debug):
            result = np.asarray(function(*arguments), dtype=float)
        if not np.isfinite(result).all():
            raise FloatingPointError("The fit predicted NaN or infinite values.")
    except (Exception, SystemExit) as error:
        if debug and not isinstance(error, NotApplicable):
            raise
        result = TaskFailure.from_error(error)
    return TaskResult(result, time.perf_counter() - start_time, warning_counts)


def predict_all_rows(estimator: NuisanceEstimator, train: Sample, held_out_X: Array, seed: int) -> Array:
    """Fit a nuisance on the train rows. Predict it for those, then for the held-out rows."""
    predictor = estimator.fit(train, seed)
    return np.concatenate([predictor.predict(train.X), predictor.predict(held_out_X)], axis=-1)


def clip_nuisance(clip: float, inputs: dict[str, Array]) -> Array:
    """Clip an estimated propensity. As a task of its own, it lets every ``clip`` share one fit."""
    return clip_propensity(inputs["unclipped"], clip)


def take_rows(row_indices: Array, inputs: dict[str, Array]) -> Array:
    """Select one contrast's rows from a nuisance that was predicted for all arms."""
    return inputs["all_arms"][..., row_indices]


def fit_candidate(learner: Learner, train: Sample, held_out_X: Array, inputs: dict[str, Array] | None = None) -> Array:
    """Fit a learner's last stage. Return shape (1 or 3, held-out rows): the effect, then any arms' outcomes."""
    learner, inputs = copy(learner), inputs or {}
    train_nuisances = Nuisances({name: as_read_only(values[..., : len(train)]) for name, values in inputs.items()})
    held_out_nuisances = Nuisances({name: as_read_only(inputs[name][..., len(train) :]) for name in learner.builds_on})
    learner.fit_effect(make_read_only(train), train_nuisances)
    effect = learner.predict_effect(as_read_only(held_out_X), held_out_nuisances)
    arms = learner.predict_arms(held_out_X, held_out_nuisances) if learner.predicts_arms else ()
    return np.vstack([validate_effect(effect, len(held_out_X), train.binary), *arms])


def cross_fit_nuisance(
    estimator: NuisanceEstimator, sample: Sample, fold_of_row: Array, targets: FoldedRows, seed: int
) -> Array:
    """Predict each row of ``targets`` from a fit without its fold. Return shape (..., target rows)."""
    return cross_fit(estimator.fit, sample, fold_of_row, seed, targets=targets)


def predict_without_each_fold(
    estimator: NuisanceEstimator, sample: Sample, fold_of_row: Array, targets: FoldedRows, seed: int
) -> Array:
    """Fit a nuisance without each fold in turn, and predict all ``targets``. Return shape (folds, ..., target rows)."""
    predictors = (
        estimator.fit(sample.take(fold_of_row != fold), derive_seed(seed, "fold", fold))
        for fold in range(fold_of_row.max() + 1)
    )
    return np.array([predictor.predict(targets.X) for predictor in predictors])


def cross_fit_without_each_fold(
    estimator: NuisanceEstimator, sample: Sample, fold_of_row: Array, targets: FoldedRows, seed: int
) -> Array:
    """For each fold, cross-fit a nuisance over the other folds. Return shape (folds, ..., target rows).

    The fit without two folds serves both, which halves the fits. A fold's own rows hold 0 in its entry.
    """
    fold_count = fold_of_row.max() + 1
    values = None
    for first, second in itertools.combinations(range(fold_count), 2):
        pair_mask = (fold_of_row == first) | (fold_of_row == second)
        predictor = estimator.fit(sample.take(~pair_mask), derive_seed(seed, "folds", first, second))
        for fold, other in (first, second), (second, first):
            predictions = np.asarray(predictor.predict(targets.X[target_mask := targets.fold_of_row == other]))
            values = np.zeros((fold_count, *predictions.shape[:-1], len(targets.X))) if values is None else values
            values[fold][..., target_mask] = predictions
    return np.asarray(values)


def cross_validate_candidate(
    learner: Learner, sample: Sample, targets: FoldedRows, inputs: dict[str, Array] | None = None
) -> Array:
    """Run `fit_candidate` once for each fold.

    ``targets`` holds the rows of ``sample``, then any of other arms. ``inputs`` have the shape (folds, ..., rows), on
    all ``targets`` if the learner builds on them.
    """
    fold_of_row = targets.fold_of_row
    # A learner without a last stage reads no train rows, and runs in the main process, so they are not copied.
    train_source = sample if learner.fits_effect else replace(sample, X=sample.X[:, :0])
    fold_values = []
    for fold in range(fold_of_row.max() + 1):
        held_out_mask = fold_of_row == fold
        train_rows = np.flatnonzero(~held_out_mask[: len(sample)])
        train_first = np.concatenate([train_rows, np.flatnonzero(held_out_mask)])
        fold_inputs = {
            name: values[fold][..., train_first[train_first < values.shape[-1]]]
            for name, values in (inputs or {}).items()
        }
        train = train_source.take(train_rows)
        fold_values.append(fit_candidate(learner, train, targets.X[held_out_mask], fold_inputs))
        del train  # as large as the table
    return merge_folds(fold_values, fold_of_row)
