"""A base model: a regressor and a classifier under one identity, built from a registered or a class name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib import import_module
from typing import Any

from sklearn.base import is_classifier

from catebench.errors import NotApplicable, UserError, format_error, make_unknown_name_error
from catebench.models.encoding import Encoder
from catebench.models.meta_estimators import get_weight_keyword
from catebench.registry import Component, NoTraits, models
from catebench.seeds import compute_digest
from catebench.types import ColumnSchema


@dataclass(frozen=True, eq=False)
class Model:
    """Unfitted estimators. ``identity`` digests what they were built from, and goes into each fit's seed."""

    name: str
    regressor: Any
    classifier: Any
    identity: str = ""
    upstream_encoding: tuple[Encoder, tuple[ColumnSchema, ...]] | None = None
    """Set when the caller passes rows that it has already encoded: its encoder, and the schema of the original rows."""

    def get_estimator(self, probability: bool) -> Any:
        """Return the classifier if ``probability`` is true and there is one, and otherwise the regressor."""
        if probability and self.classifier is not None:
            return self.classifier
        if self.regressor is None:
            raise NotApplicable(f"The model {self.name} is a classifier, and this target is not 0 or 1.")
        return self.regressor

    @cached_property
    def takes_weights(self) -> bool:
        """Whether its estimators can fit weighted rows."""
        return all(
            get_weight_keyword(estimator) for estimator in (self.regressor, self.classifier) if estimator is not None
        )

    def require_weights(self) -> None:
        """Raise `NotApplicable` if an estimator would ignore row weights."""
        if not self.takes_weights:
            raise NotApplicable(f"The model {self.name} takes no row weights, which this fit needs.")


def build_model(name: str, params: Mapping[str, Any] | None = None) -> Model:
    """Build a registered model, or a scikit-learn estimator by its class name."""
    component = models[name]
    params = {key: parameter.default for key, parameter in component.parameters.items()} | dict(params or {})
    try:
        if component.has_parameter("classifier"):
            estimators = [component.target(classifier=flag, **params) for flag in (False, True)]
        else:
            estimators = [component.target(**params)]
    except UserError:
        raise
    except (TypeError, ValueError) as error:
        raise UserError(f"The model {name} cannot be built. {format_error(error)}") from error
    return _build_from_estimators(name, estimators, compute_digest(name, params))


def as_model(model: Any) -> Model:
    """Convert a model's name or a scikit-learn estimator to a `Model`."""
    if isinstance(model, Model):
        return model
    return build_model(model) if isinstance(model, str) else _build_from_estimators(type(model).__name__, [model], "")


def _build_from_estimators(name: str, estimators: list[Any], identity: str) -> Model:
    for estimator in estimators:
        if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
            raise UserError(f"The model {name} must be an estimator with fit and predict, not {estimator!r}.")
    classifiers = [estimator for estimator in estimators if hasattr(estimator, "predict_proba")]
    regressors = [estimator for estimator in estimators if estimator not in classifiers]
    if any(hasattr(estimator, "__sklearn_tags__") and is_classifier(estimator) for estimator in regressors):
        raise UserError(f"The model {name} predicts classes but no probabilities. Use a model with predict_proba.")
    return Model(name, next(iter(regressors), None), next(iter(classifiers), None), identity)


def import_extra(module: str) -> Any:
    """Import a module of an optional library, or raise `NotApplicable` with the command that installs its extra."""
    extra = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise NotApplicable(
            f'This needs {extra} ({error}). In catebench\'s checkout, run: pip install ".[{extra}]"'
        ) from error


# Other libraries' classes have parameters that write files or open connections. These models have the safe ones.
_LIBRARY_MODELS = {"LGBMRegressor": "lightgbm", "XGBRegressor": "xgboost"}
_MULTI_TARGET_CLASSES = ("CCA", "PLSCanonical")  # which their tags do not say


@models.register("random_forest")
def build_random_forest(**params: Any) -> Any:
    """scikit-learn's random forest, with any of its parameters."""
    from sklearn.ensemble import RandomForestRegressor

    return build_estimator(RandomForestRegressor, **params)


def build_estimator(estimator_class: type, /, **params: Any) -> Any:
    """Build a scikit-learn estimator, and check its parameters now and not at the first fit."""
    estimator = estimator_class()
    for key in params.keys() - estimator.get_params():
        raise make_unknown_name_error(f"{estimator_class.__name__} parameter", key, estimator.get_params())
    if params.get("n_jobs") not in (None, 1):
        raise UserError(f"model.n_jobs={params['n_jobs']} is not allowed: each fit runs on one core. Use --jobs.")
    estimator.set_params(**params)
    estimator._validate_params()  # scikit-learn has no public way to validate parameters without fitting
    return estimator


def _find_estimator_component(name: str) -> Component[NoTraits] | None:
    if not name[:1].isupper():
        return None
    if name in _LIBRARY_MODELS:
        return replace(models[_LIBRARY_MODELS[name]], name=name)
    if name not in _get_estimator_classes():
        raise make_unknown_name_error(
            "scikit-learn regressor or classifier", name, [*_get_estimator_classes(), *_LIBRARY_MODELS, *models]
        )
    _validate_estimator_class(_get_estimator_classes()[name])
    return Component(name, partial(build_estimator, _get_estimator_classes()[name]), NoTraits())


def _validate_estimator_class(estimator_class: type) -> None:
    from sklearn.utils import get_tags

    name, arguments = estimator_class.__name__, inspect.signature(estimator_class).parameters.values()
    if any(argument.default is argument.empty for argument in arguments) or name.endswith(
        ("Chain", "SelfTrainingClassifier")
    ):
        raise UserError(f"{name} wraps other estimators, which a config cannot give it. Register it in a --plugin.")
    tags = get_tags(estimator_class())
    if not tags.target_tags.single_output or name in _MULTI_TARGET_CLASSES:
        raise UserError(f"{name} is made for several targets, and a base model has one. Pick another model.")
    if not tags.input_tags.two_d_array:
        raise UserError(f"{name} does not take a table of covariates. Pick another model.")


@cache
def _get_estimator_classes() -> dict[str, type]:
    from sklearn.utils import all_estimators

    return dict(all_estimators(type_filter=["regressor", "classifier"]))


models.find_unregistered = _find_estimator_component
