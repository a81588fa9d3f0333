"""EconML's estimators as learners."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any
from warnings import catch_warnings

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

from catebench.errors import UserError
from catebench.learners.adapters.base import (
    Adapter,
    KnownPropensity,
    LinearFinalModel,
    MeanModel,
    get_constant_propensity,
    get_keywords,
    preserve_global_state,
)
from catebench.models.model import import_extra
from catebench.registry import learners
from catebench.types import Array, Sample

_MODULES = ("dml", "dr", "metalearners", "orf")
_PROPENSITY_MODELS = (
    *("model_t", "model_propensity", "propensity_model"),
    *("model_T", "model_T_final", "propensity_model_final"),  # the orthogonal forests
)
_LINEARITY_CHECK_ROWS = 200


@learners.register("econml")
@dataclass(eq=False, repr=False)
class EconMLLearner(Adapter):
    """An EconML estimator, named by its class: any of econml.dml, dr, metalearners and orf.

    In Python, ``estimator`` can also be an estimator that is already constructed. A copy of it is fitted.
    """

    library = "EconML"

    estimator: Any = "LinearDML"

    def get_classes(self) -> Mapping[str, type]:
        with preserve_global_state():
            modules = [import_extra(f"econml.{name}") for name in _MODULES]
        return {
            name: member for module in modules for name, member in vars(module).items() if hasattr(member, "effect")
        }

    def build_arguments(self, estimator_class: type, sample: Sample | None) -> dict[str, Any]:
        arguments: dict[str, Any] = {"discrete_treatment": True}
        for key, parameter in get_keywords(estimator_class).items():
            is_propensity_model = key in _PROPENSITY_MODELS
            required = parameter.default is parameter.empty
            specification = self.user_params.get(
                key, ("linear" if is_propensity_model else self.model) if required else None
            )
            if is_propensity_model and sample is not None and sample.propensity is not None:
                arguments[key] = KnownPropensity(get_constant_propensity(sample))
            elif key == "model_final" and _requires_linear_final_model(estimator_class):
                arguments |= self._build_linear_final_stage()
            elif "model" in key and key != "multitask_model_final" and specification not in (None, "auto"):
                arguments[key] = self.build_base_model(key, specification, probabilities=is_propensity_model)
        return arguments

    def build(self, sample: Sample | None) -> Any:
        if not hasattr(self.estimator, "effect"):
            return super().build(sample)
        if self.user_params or isinstance(self.estimator, type):
            raise UserError("Give either a class's name and params, or a constructed estimator and no params.")
        for key in ("models", "overall_model"):
            nested_models = getattr(self.estimator, key, None)
            if any(
                hasattr(model, "predict_proba")
                for model in (nested_models if isinstance(nested_models, list | tuple) else [nested_models])
            ):
                raise UserError(f"EconML takes class labels from a classifier in {key}. Name the estimator instead.")
        if sample is not None and sample.propensity is not None and self._models_propensity(self.estimator):
            raise self.make_unsupported_error("a known propensity once it is constructed")
        if _requires_linear_final_model(type(self.estimator)):
            _validate_final_model(self.estimator.model_final)
        return deepcopy(self.estimator)

    def fit_estimator(self, X: Array, sample: Sample) -> None:
        fit_arguments = self.get_fit_arguments(sample, weights="sample_weight", clusters="groups")
        varies = sample.propensity is not None and get_constant_propensity(sample) is None
        if varies and self._models_propensity(self.estimator_):
            if "groups" not in get_keywords(self.estimator_.fit):  # only cross-fitting estimators forward W unchanged
                raise self.make_unsupported_error("a known propensity that varies by row")
            assert sample.propensity is not None
            fit_arguments["W"] = sample.propensity[:, None].copy()  # follows each row into its fold, as the last column
        self.estimator_.fit(sample.y.copy(), sample.w.astype(int), X=X, inference=None, **fit_arguments)
        if _requires_linear_final_model(type(self.estimator_)):
            # A tree with large leaves is constant on the synthetic rows of the first check, and splits only here.
            featurizer = self.estimator_.featurizer_
            features = X[:_LINEARITY_CHECK_ROWS]
            _require_linearity(self.estimator_.model_final_, featurizer.transform(features) if featurizer else features)

    def predict_estimator(self, X: Array) -> Array:
        return self.estimator_.effect(X, T0=0, T1=1)

    def _build_linear_final_stage(self) -> dict[str, Any]:
        """Build the final-stage arguments of ``DML``. The default is least squares, as in ``LinearDML``."""
        configured = self.user_params.get("model_final")
        if configured in (None, "auto"):
            return {"model_final": LinearRegression(fit_intercept=False)}
        final_model: Any = self.build_base_model("model_final", configured, probabilities=False)
        options = configured if isinstance(configured, dict) else {"name": configured}
        if options["name"] in ("linear", "lasso"):
            final_model = LinearFinalModel(**({"random_state": final_model.seed} | options))
        else:
            _validate_final_model(final_model)
        if "featurizer" in self.user_params or not self.user_params.get("fit_cate_intercept", True):
            return {"model_final": final_model}
        # Centered covariates make a penalized fit independent of their offsets.
        return {"model_final": final_model, "featurizer": StandardScaler(with_std=False)}

    @staticmethod
    def _models_propensity(estimator: Any) -> bool:
        return any(key in _PROPENSITY_MODELS for key in get_keywords(type(estimator)))


def _requires_linear_final_model(estimator_class: type) -> bool:
    """Whether the class accepts a ``model_final`` that must be linear. EconML's subclasses of ``DML`` fix theirs."""
    return issubclass(estimator_class, import_extra("econml.dml").DML) and "model_final" in get_keywords(
        estimator_class
    )


def _validate_final_model(model: Any) -> None:
    """Fit a copy of ``model`` to a synthetic non-linear target, and raise `UserError` unless the fit is linear."""
    features = np.random.RandomState(0).uniform(-1, 1, (_LINEARITY_CHECK_ROWS, 2))
    with preserve_global_state(), catch_warnings(action="ignore"):
        fitted = clone(model, safe=False)
        fitted.fit(features, np.exp(features.sum(axis=1)))
    _require_linearity(fitted, features)


def _require_linearity(model: Any, features: Array) -> None:
    """Raise `UserError` unless f(a) + 2 f(-a / 2) = 3 f(0) for each row a of ``features``."""
    positive, negative, origin = (np.ravel(model.predict(scale * features)) for scale in (1.0, -0.5, 0.0))
    tolerance = 1e-5 * np.abs([positive, negative, origin]).max()
    if np.abs(positive + 2 * negative - 3 * origin).max() > tolerance:
        name = model.model.name if isinstance(model, MeanModel) else type(model).__name__
        raise UserError(
            f"EconML's DML requires a linear model_final, and {name} is not linear. "
            "Omit model_final, set it to linear or lasso, or use NonParamDML."
        )
