"""Run a user's class that has its own ``fit(X, w, y)`` and ``predict(X)`` as a `Learner`."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from catebench.errors import NotApplicable, UserError
from catebench.learners.adapters.base import MeanModel, get_keywords, preserve_global_state
from catebench.learners.base import Learner
from catebench.models.encoding import Encoder, get_schema
from catebench.models.model import Model, as_model
from catebench.types import Array, ColumnSchema, Nuisances, Sample


def has_own_fit(target: Any) -> bool:
    """Return whether ``target`` overrides ``fit`` or ``predict``, which `Learner.fit_effect` would bypass."""
    return any(getattr(target, method, None) is not getattr(Learner, method) for method in ("fit", "predict"))


def wrap_estimator(target: Any, /, *, random_state: int, **settings: Any) -> EstimatorWrapper:
    """Wrap the class ``target`` as a learner. ``settings`` are its parameters and any base model."""
    if not (hasattr(target, "fit") and hasattr(target, "predict")):
        raise UserError("Register a class with the methods fit(X, w, y) and predict(X), or a subclass of Learner.")
    takes_model = "model" in get_keywords(target)
    if takes_model and not hasattr(target, "uses_model"):
        raise UserError("The class takes `model`. Set `uses_model = True` in it to receive each model of the study.")
    if "model" in settings and not takes_model:
        raise UserError("The class takes no `model`. Add that argument, or set `uses_model = False` in the class.")
    return EstimatorWrapper(settings.pop("model", None), random_state, target, settings)


@dataclass(eq=False, repr=False)
class EstimatorWrapper(Learner):
    """Builds ``target`` anew for each fit, and hands it finite numbers, as a base model gets."""

    target: Any = None
    settings: dict[str, Any] = field(default_factory=dict)

    def validate_parameters(self) -> None:
        estimator = self._build()
        if isinstance(estimator, Learner):
            estimator.validate_parameters()

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        self.encode_ = Encoder(sample.X, sample.categorical)
        self.fitted_ = self._build((self.encode_, get_schema(sample)))
        accepted = get_keywords(self.fitted_.fit)
        if sample.weights is not None and "sample_weight" not in accepted:
            raise NotApplicable(f"{self.target.__name__}.fit takes no sample_weight, which these data need.")
        design = {"sample_weight": sample.weights, "clusters": sample.clusters, "propensity": sample.propensity}
        fit_arguments = {
            name: values.copy() for name, values in design.items() if values is not None and name in accepted
        }
        with preserve_global_state(self.random_state):
            self.fitted_.fit(self.encode_(sample.X).copy(), sample.w.copy(), sample.y.copy(), **fit_arguments)

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        with preserve_global_state(self.random_state):
            effect = np.asarray(self.fitted_.predict(self.encode_(X).copy()), dtype=float)
        return effect[:, 0] if effect.shape == (len(X), 1) else effect

    def _build(self, encoding: tuple[Encoder, tuple[ColumnSchema, ...]] | None = None) -> Any:
        arguments = {
            name: replace(value, upstream_encoding=encoding) if isinstance(value, Model) else value
            for name, value in self.settings.items()
        }
        if "random_state" in get_keywords(self.target):
            arguments["random_state"] = self.random_state
        if self.model is not None:
            # A subclass of a complete learner fits its model through catebench. Any other class does so itself.
            complete = getattr(self.target, "predict_effect", Learner.predict_effect) is not Learner.predict_effect
            model = replace(as_model(self.model), upstream_encoding=encoding)
            arguments["model"] = model if complete else MeanModel(model, self.random_state)
        return self.target(**arguments)
