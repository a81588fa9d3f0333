"""Shared code of the adapters: class lookup, nested base models, and fits that preserve global state.

Configs are untrusted, so a class is looked up only among a library's estimators, and parameters that start threads,
processes or a cluster are rejected.
"""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from joblib import parallel_config
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.preprocessing import StandardScaler

from catebench.errors import NotApplicable, UserError, make_unknown_name_error
from catebench.learners.base import Learner
from catebench.models.encoding import Encoder, get_schema
from catebench.models.fitting import fit_model
from catebench.models.linear import PENALTIES, TunedLasso, TunedRidge
from catebench.models.model import Model, as_model, build_model
from catebench.models.preprocessing import Winsorizer
from catebench.parameters import validate_parameter
from catebench.registry import models
from catebench.seeds import derive_seed
from catebench.types import Array, Nuisances, Sample


def build_nested_model(key: str, specification: Any) -> Model:
    """Build a model from a name, a mapping of ``name`` and parameters, or an estimator."""
    if not isinstance(specification, str | dict):
        return as_model(specification)
    params = {"name": specification} if isinstance(specification, str) else dict(specification)
    name = validate_parameter(f"{key}.name", params.pop("name", None), str)
    if name in models.get_plugins():
        raise UserError(f"{key} cannot name the plugin {name}: the cache would miss its edits. Use a built-in model.")
    component = models[name]
    for parameter, value in params.items():
        if parameter in component.parameters:
            params[parameter] = validate_parameter(
                f"{key}.{parameter}", value, component.parameters[parameter].annotation
            )
        elif not component.takes_any_parameter:
            raise make_unknown_name_error(f"{name} parameter", parameter, component.parameters)
    return build_model(name, params)


class MeanModel(RegressorMixin, BaseEstimator):
    """Predicts a mean. For a target that is 0 or 1 this is a probability, and never a class label."""

    def __init__(self, model: Model, seed: int) -> None:
        self.model = model
        self.seed = seed

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fit as any base model is fitted."""
        target = np.ravel(y).astype(float)
        sample = Sample(np.asarray(X, dtype=float), np.zeros(len(target)), target)
        binary = bool(np.isin(target, (0, 1)).all())
        self.fitted_ = fit_model(self.model, sample, target, self.seed, weights=sample_weight, probability=binary)
        return self

    def predict(self, X: Array) -> Array:
        """Predict the mean."""
        return self.fitted_.predict(np.asarray(X, dtype=float))


class LinearFinalModel(RegressorMixin, BaseEstimator):
    """The base model ``linear`` or ``lasso`` without outlier handling, so that it is linear for every input.

    EconML's ``DML`` fits its final model to the covariates times the treatment residual, and predicts at a residual of
    1. That is outside the fitted range, so limiting the inputs to that range would shrink the effect.
    """

    def __init__(self, name: str, alpha: float | None = None, random_state: int | None = None) -> None:
        self.name = name
        self.alpha = alpha
        self.random_state = random_state

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """Fit the penalized regression to the standardized features and target."""
        self.scaler_ = StandardScaler().fit(X, sample_weight=sample_weight)
        self.target_scale_ = float(np.std(y)) or 1.0
        if self.name == "lasso":
            self.regressor_: Any = TunedLasso(self.alpha, self.random_state)
        else:
            self.regressor_ = TunedRidge(PENALTIES if self.alpha is None else (self.alpha,))
        self.regressor_.fit(self.scaler_.transform(X), np.ravel(y) / self.target_scale_, sample_weight)
        return self

    def predict(self, X: Array) -> Array:
        """Predict the mean, in the target's units."""
        return self.target_scale_ * self.regressor_.predict(self.scaler_.transform(X))


class _PredictProbaMixin:
    classes_ = np.array([0, 1])
    predict: Any

    def predict_proba(self, X: Array) -> Array:
        """Predict the probabilities of 0 and 1, of shape (rows, 2)."""
        probability = self.predict(X)
        return np.column_stack([1 - probability, probability])


class ProbabilityModel(_PredictProbaMixin, MeanModel):
    """A `MeanModel` for an argument on which the library calls ``predict_proba``."""


class KnownPropensity(_PredictProbaMixin, RegressorMixin, BaseEstimator):
    """Stands in for a propensity model. It gives ``constant``, or without one, the last column of its input."""

    def __init__(self, constant: float | None = None) -> None:
        self.constant = constant

    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        """There is nothing to learn."""
        return self

    def predict(self, X: Array) -> Array:
        """The probability of treatment."""
        return X[:, -1] if self.constant is None else np.full(len(X), self.constant)


_EXECUTION_DEFAULTS = {"n_jobs": 1, "cv_n_jobs": 1, "verbose": 0}
_EXECUTION_PARAMETERS = {
    *_EXECUTION_DEFAULTS,
    "use_ray",
    "ray_remote_func_options",
    "backend",
    "batch_size",
    "joblib_prefer",
}
_DATA_PARAMETERS = {"discrete_treatment", "discrete_outcome", "treatment_featurizer", "categories", "control_name"}


@dataclass(eq=False, repr=False)
class Adapter(Learner):
    """Another library's estimator as a learner.

    Parameters
    ----------
    model : str or estimator
        Fills the model arguments that the estimator requires and ``params`` leaves out.
    random_state : int
        Seeds the estimator and its models, unless they state a ``random_state`` of their own.
    estimator : str
        The estimator's class name.
    params : dict, optional
        Its arguments. One that takes a model takes a model's name, or a mapping of ``name`` and its parameters.
    """

    library: ClassVar[str]
    uses_model = False

    estimator: Any = None
    params: dict[str, Any] | None = None

    def get_classes(self) -> Mapping[str, type]:
        """Return the library's estimator classes, by name."""
        raise NotImplementedError

    def build_arguments(self, estimator_class: type, sample: Sample | None) -> dict[str, Any]:
        """Build the library-specific constructor arguments: nested models and the treatment's coding."""
        raise NotImplementedError

    def fit_estimator(self, X: Array, sample: Sample) -> None:
        """Fit ``estimator_`` on covariates that are all numbers."""
        raise NotImplementedError

    def predict_estimator(self, X: Array) -> Array:
        """Predict effects with ``estimator_``, of shape (rows,)."""
        raise NotImplementedError

    def validate_parameters(self) -> None:
        self.build(None)

    def build(self, sample: Sample | None) -> Any:
        """Build an unfitted estimator. ``sample`` is None during validation."""
        classes = self.get_classes()
        if not isinstance(self.estimator, str) or self.estimator not in classes:
            raise make_unknown_name_error(f"{self.library} estimator", self.estimator, classes)
        estimator_class = classes[self.estimator]
        accepted = get_keywords(estimator_class)
        for key in self.user_params:
            if key in _EXECUTION_PARAMETERS:
                raise UserError(f"{key} is an execution option, and each fit runs on one core. Use --jobs.")
            if key in _DATA_PARAMETERS:
                raise UserError(f"{key} is set from the data. Remove it from learner.params.")
            if key not in accepted:
                raise make_unknown_name_error(
                    f"{self.estimator} parameter", key, accepted.keys() - _EXECUTION_PARAMETERS - _DATA_PARAMETERS
                )
        arguments = (
            _EXECUTION_DEFAULTS
            | {"random_state": self.seed}
            | self.user_params
            | self.build_arguments(estimator_class, sample)
        )
        return estimator_class(**{key: value for key, value in arguments.items() if key in accepted})

    @property
    def user_params(self) -> dict[str, Any]:
        """The arguments that the user gave."""
        return self.params or {}

    @property
    def seed(self) -> int:
        """The seed that the library gets."""
        return derive_seed(self.random_state, self.library)

    def build_base_model(self, key: str, specification: Any, probabilities: bool) -> MeanModel:
        """Build the base model for the estimator's argument ``key``."""
        model = build_nested_model(f"learner.params.{key}", specification)
        model = replace(model, upstream_encoding=getattr(self, "encoding_", None))
        return (ProbabilityModel if probabilities else MeanModel)(model, derive_seed(self.seed, key))

    def get_fit_arguments(self, sample: Sample, **names: str) -> dict[str, Array]:
        """Map the sample's weights and clusters to the keywords ``names`` of the estimator's ``fit``."""
        fit_arguments = {}
        for feature in ("weights", "clusters"):
            if (values := getattr(sample, feature)) is not None:
                if names.get(feature) not in get_keywords(self.estimator_.fit):
                    raise self.make_unsupported_error(feature)
                fit_arguments[names[feature]] = values / values.mean() if feature == "weights" else values.copy()
        return fit_arguments

    def make_unsupported_error(self, feature: str) -> NotApplicable:
        """Build the error for a ``feature`` of the data that the estimator would ignore."""
        name = self.estimator if isinstance(self.estimator, str) else type(self.estimator).__name__
        return NotApplicable(f"{self.library}'s {name} cannot take {feature}, which these data have.")

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        self.encode_ = Encoder(sample.X, sample.categorical)
        self.encoding_ = self.encode_, get_schema(sample)
        X = self.encode_(sample.X)
        self.winsorizer_ = Winsorizer().fit(X)  # the libraries' linear stages would extrapolate to a sentinel
        with preserve_global_state(self.seed), parallel_config(backend="sequential"):
            self.estimator_ = self.build(sample)
            _disable_parallelism(self.estimator_)
            self.fit_estimator(self.winsorizer_.transform(X), sample)

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        X = self.winsorizer_.transform(self.encode_(X))
        with preserve_global_state(self.seed), parallel_config(backend="sequential"):
            return np.asarray(self.predict_estimator(X), dtype=float).reshape(len(X))


def _disable_parallelism(estimator: Any) -> None:
    """Set the job counts that constructor arguments do not reach.

    Some subclasses inherit ``cv_n_jobs=-1`` without accepting it, and a constructed estimator has its own ``n_jobs``.
    joblib's sequential backend is not sufficient, because EconML's forests select their backend explicitly.
    """
    for attribute in vars(estimator).keys() & {"n_jobs", "cv_n_jobs"}:
        setattr(estimator, attribute, 1)


def get_keywords(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function or class."""
    return inspect.signature(function).parameters


def get_constant_propensity(sample: Sample) -> float | None:
    """Return the known propensity if it is constant, and otherwise None."""
    e = sample.propensity
    return None if e is None or np.ptp(e) else float(e[0])


@contextmanager
def preserve_global_state(seed: int = 0) -> Iterator[None]:
    """Seed NumPy's global generator, which unseeded estimators draw from. Then restore it and the warning filters."""
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(seed)  # noqa: NPY002
    try:
        with warnings.catch_warnings():
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002
