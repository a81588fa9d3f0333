"""Bind a registered nuisance to its models, and estimate it under a protocol."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from sklearn.model_selection import StratifiedKFold

from catebench.errors import NotApplicable, UserError
from catebench.models.model import Model
from catebench.pseudo import clip_propensity, get_default_clip
from catebench.registry import Component, NuisanceTraits, nuisances
from catebench.seeds import derive_seed
from catebench.types import Array, Nuisances, Sample, Truth, as_read_only, make_read_only

NuisanceProtocol = Literal["crossfit", "pooled", "in_sample", "train"]


class Predictor(Protocol):
    """A fitted object whose predictions have the rows on their last axis."""

    @property
    def predict(self) -> Callable[[Array], Array]: ...


class FoldedRows(NamedTuple):
    """Covariates to predict, and the fold whose model predicts each row."""

    X: Array
    fold_of_row: Array


@dataclass(frozen=True, eq=False)
class NuisanceSettings:
    """The models, fold count and propensity clip of a first stage or a nuisance option.

    A model that is None stands for the true function.
    """

    outcome_model: Model | None
    propensity_model: Model | None
    folds: int = 5
    clip: float | None = None

    def build_estimator(self, name: str, learner: Any = None, dependents: tuple[str, ...] = ()) -> NuisanceEstimator:
        """Bind the nuisance ``name``, and recursively its ``needs``, to these settings."""
        component = nuisances[name]
        if name in dependents:
            raise UserError(f"The nuisance {name!r} needs itself: {' -> '.join((*dependents, name))}.")
        if dependents and component.traits.transductive:
            raise UserError(f"The nuisance {name!r} is transductive, so only a metric can list it in `needs`.")
        if component.has_parameter("learner") and learner is None:
            raise UserError(f"The nuisance {name!r} fits a learner, so its metric must have a `learner` parameter.")
        return NuisanceEstimator(
            component,
            self.propensity_model if component.traits.is_propensity else self.outcome_model,
            self.folds,
            self.clip,
            learner if component.has_parameter("learner") else None,
            {need: self.build_estimator(need, learner, (*dependents, name)) for need in component.traits.needs},
        )


@dataclass(frozen=True, eq=False)
class NuisanceEstimator:
    """A nuisance with everything that its fit needs, so that it can run in any process."""

    component: Component[NuisanceTraits]
    model: Model | None
    folds: int
    clip: float | None
    learner: Any = None
    inputs: dict[str, NuisanceEstimator] = field(default_factory=dict)

    def get_known_values(self, sample: Sample) -> Array | None:
        """Return the propensity that is known by design, if this nuisance is the propensity."""
        return sample.propensity if self.component.traits.is_propensity else None

    def get_clip(self, sample: Sample) -> float | None:
        """Return the bound for estimates on ``sample``, or None unless this nuisance is the propensity."""
        if not self.component.traits.is_propensity:
            return None
        return get_default_clip(min(sample.get_arm_sizes()) / len(sample)) if self.clip is None else self.clip

    def iter_fitted_estimators(self, sample: Sample) -> Iterator[NuisanceEstimator]:
        """Yield this estimator and those that its fit runs on ``sample``."""
        yield self
        for estimator in self.inputs.values():
            if estimator.get_known_values(sample) is None:
                yield from estimator.iter_fitted_estimators(sample)

    def fit(self, sample: Sample, seed: int) -> Predictor:
        """Fit on ``sample``. The inputs are estimated from those rows alone, so no held-out row can leak in."""
        protocol = self.component.traits.input_protocol
        inputs = {name: estimator.compute_values(sample, protocol, seed) for name, estimator in self.inputs.items()}
        return self.call_target(sample, seed, inputs=inputs)

    def fit_clipped(self, sample: Sample, seed: int) -> Predictor:
        """As `fit`, for predictions that are clipped to `get_clip`."""
        predictor, clip = self.fit(sample, seed), self.get_clip(sample)
        return predictor if clip is None else _ClippedPredictor(predictor, clip)

    def call_target(self, sample: Sample, seed: int, scored_count: int = 0, inputs: Any = ()) -> Any:
        """Call the registered function with the arguments that it names."""
        available = {
            "sample": make_read_only(sample),
            "seed": seed,
            "model": self.model,
            "nuisances": Nuisances({name: as_read_only(values) for name, values in dict(inputs).items()}),
            "learner": self.learner,
            "scored_count": scored_count,
        }
        return self.component.target(**{k: v for k, v in available.items() if self.component.has_parameter(k)})

    def estimate_values(
        self, sample: Sample, protocol: NuisanceProtocol, seed: int, train: Sample | None = None
    ) -> Array:
        """Estimate unclipped values of shape (..., rows). Only ``pooled`` and ``train`` read ``train``."""
        if protocol in ("crossfit", "pooled"):
            fold_of_row = assign_folds(sample, self.folds, derive_seed(seed, "folds"))
            return cross_fit(self.fit, sample, fold_of_row, seed, train if protocol == "pooled" else None)
        return self.fit(train if protocol == "train" and train else sample, seed).predict(sample.X)

    def compute_values(self, sample: Sample, protocol: NuisanceProtocol, seed: int) -> Array:
        """Return the known values on ``sample``, or else the clipped estimate."""
        if (known := self.get_known_values(sample)) is not None:
            return known
        values, clip = self.estimate_values(sample, protocol, seed), self.get_clip(sample)
        return values if clip is None else clip_propensity(values, clip)


@dataclass(frozen=True, eq=False)
class _ClippedPredictor:
    predictor: Predictor
    clip: float

    def predict(self, X: Array) -> Array:
        return clip_propensity(self.predictor.predict(X), self.clip)


def get_true_nuisance(name: str, truth: Truth | None) -> Array:
    """Return the true values of a nuisance, or raise `NotApplicable` if they are unknown."""
    get_values = nuisances[name].traits.truth
    if truth is None or get_values is None:
        raise NotApplicable(f"The true values of the nuisance {name!r} are unknown for these data.")
    return get_values(truth)


def require_rows(sample: Sample, min_count: int, partition_name: str, purpose: str) -> None:
    """Raise `NotApplicable` if an arm has fewer than ``min_count`` rows, or clusters."""
    (control_count, treated_count), unit = sample.get_arm_sizes(), "rows"
    if sample.clusters is not None:
        control_count, treated_count = (len(np.unique(sample.clusters[sample.w == arm])) for arm in (0, 1))
        unit = "clusters"
    if min(control_count, treated_count) < min_count:
        raise NotApplicable(
            f"Too few {partition_name} {unit} for {purpose}: {control_count} control and {treated_count} treated, and "
            f"each arm needs {min_count}. Use more rows (data.n){', or fewer folds' if min_count > 2 else ''}."
        )


def assign_folds(sample: Sample, fold_count: int, seed: int) -> Array:
    """Return each row's fold: shuffled, stratified by treatment, and with clusters kept whole."""
    require_rows(sample, fold_count, "fitted", f"{fold_count} folds")
    if sample.clusters is None:
        fold_of_row = np.empty(len(sample), dtype=int)
        splitter = StratifiedKFold(fold_count, shuffle=True, random_state=seed)
        for fold, (_, row_indices) in enumerate(splitter.split(sample.w, sample.w)):
            fold_of_row[row_indices] = fold
        return fold_of_row
    _, cluster_of_row, sizes = np.unique(sample.clusters, return_inverse=True, return_counts=True)
    treated_fractions = np.bincount(cluster_of_row, sample.w) / sizes
    order = np.lexsort([np.random.RandomState(seed).uniform(size=len(sizes)), treated_fractions])
    return (np.argsort(order) % fold_count)[cluster_of_row]


def cross_fit(
    fit: Callable[[Sample, int], Predictor],
    sample: Sample,
    fold_of_row: Array,
    seed: int,
    extra: Sample | None = None,
    map_folds: Callable[..., Iterable[Array]] = map,
    targets: FoldedRows | None = None,
) -> Array:
    """Predict each row from a fit on the other folds.

    Parameters
    ----------
    fit : callable
        Fits a predictor to a sample, given a seed.
    sample : Sample
        The rows to predict.
    fold_of_row : ndarray of shape (rows,)
        From `assign_folds`.
    seed : int
    extra : Sample, optional
        Further rows that every fit learns from.
    map_folds : callable
        Replaces ``map``, to fit the folds in parallel.
    targets : FoldedRows, optional
        The rows to predict instead of those of ``sample``.

    Returns
    -------
    ndarray of shape (..., rows)
    """
    targets = targets or FoldedRows(sample.X, fold_of_row)

    def predict_fold(fold: int) -> Array:
        train = sample.take(fold_of_row != fold)
        train = train if extra is None else train.concatenate_rows(extra)
        predictor = fit(train, derive_seed(seed, "fold", fold))
        del train  # as large as the table
        X = targets.X[targets.fold_of_row == fold]
        values = np.asarray(predictor.predict(X))
        if values.shape[-1:] != (len(X),):
            raise ValueError(f"The nuisance gives shape {values.shape} for {len(X)} rows, which must be its last axis.")
        return values

    return merge_folds(list(map_folds(predict_fold, range(fold_of_row.max() + 1))), targets.fold_of_row)


def merge_folds(fold_values: list[Array], fold_of_row: Array) -> Array:
    """Put each fold's values, of shape (..., rows in the fold), back into row order."""
    return np.concatenate(fold_values, axis=-1)[..., np.argsort(np.argsort(fold_of_row, kind="stable"))]
