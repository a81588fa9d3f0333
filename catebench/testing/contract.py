"""Build and call a component as a study does, and raise `BrokenContract` when it violates a requirement."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from catebench.config.grid import GridPoint, resolve_parameters
from catebench.errors import NotApplicable, format_error
from catebench.learners import Learner, TLearner
from catebench.models.fitting import fit_model
from catebench.nuisances.cross_fitting import NuisanceEstimator, NuisanceProtocol, NuisanceSettings, get_true_nuisance
from catebench.registry import REGISTRIES
from catebench.registry import nuisances as nuisance_registry
from catebench.runner.components import ComponentFactory
from catebench.scoring import MetricScores, summarize_losses
from catebench.study import ComponentConfig, FirstStageKeys, format_label, uses_first_stage
from catebench.types import Array, Nuisances, Sample, Truth

Predictor = Callable[[Array], Array]


class BrokenContract(AssertionError):
    """A component violates an assumption that a study makes about it."""


class Contract:
    """A component under test. ``model`` names a learner's base model and first-stage outcome model."""

    def __init__(self, group: str, name: str, params: Mapping[str, Any], model: str = "linear") -> None:
        self.component, self.config = REGISTRIES[group][name], make_config(group, name, params)
        self.factory, self._model = ComponentFactory(), model
        self._label = f"{group}={format_label(name, params)}"
        self.require(
            not self.component.has_parameter("truth") or getattr(self.component.traits, "oracle", False),
            "has the parameter `truth`, which only a metric registered with oracle=True receives.",
        )

    def require(self, condition: Any, message: str) -> None:
        """Raise `BrokenContract` unless ``condition`` holds. ``message`` follows the component's label."""
        if not condition:
            raise BrokenContract(f"{self._label} {message}")

    def call(self, function: Callable[..., Any], /, **inputs: Any) -> Any:
        """Call ``function`` on copies of ``inputs``, and require that it neither raises nor mutates them."""
        copies = deepcopy(inputs)
        try:
            result = function(**copies)
        except NotApplicable, BrokenContract:
            raise
        except Exception as error:
            raise BrokenContract(f"{self._label} fails on valid input. {format_error(error)}") from error
        for name in inputs:
            self.require(is_identical(inputs[name], copies[name]), f"mutates its input `{name}`. Work on a copy.")
        return result

    def require_deterministic(self, first: Any, second: Any, seed_source: str) -> None:
        """Require that the results of two identical calls are identical."""
        self.require(is_identical(first, second), f"is not deterministic. Seed it from {seed_source}.")

    def require_weights_used(self, compute: Callable[[Sample], Array], sample: Sample) -> None:
        """Require that ``compute`` depends on the row weights, or rejects them with `NotApplicable`."""
        mask = sample.X[:, 0] > 0
        try:
            results = [compute(replace(sample, weights=np.where(rows, 20.0, 1.0))) for rows in (mask, ~mask)]
        except NotApplicable:
            return
        self.require(not is_close(results[0], results[1]), "ignores row weights. Use them, or raise NotApplicable.")

    def build_learner(self, seed: int = 0, **model_params: Any) -> Learner:
        """Build the learner. ``model_params`` apply to its base model, and not to its first stage."""
        learner_class, first_stage = self.component.target, None
        if uses_first_stage(learner_class):
            models = {
                "outcome": make_config("model", self._model, {}),
                "propensity": make_config("model", "linear", {}),
            }
            first_stage = ComponentConfig("first_stage", "check", "check", vars(FirstStageKeys(folds=2)), models=models)
        model = make_config("model", self._model, model_params) if getattr(learner_class, "uses_model", False) else None
        return self.factory.build_learner(self.config, model, first_stage, seed)

    def build_nuisance_estimator(self, name: str) -> NuisanceEstimator:
        """Bind a nuisance to linear models. One that fits a learner gets a T-learner."""
        model = self.factory.build_model(make_config("model", "linear", {}))
        return NuisanceSettings(model, model, folds=2).build_estimator(name, TLearner(model))

    def estimate_nuisance(self, name: str, sample: Sample, protocol: NuisanceProtocol) -> Array:
        """Estimate a nuisance on the rows of ``sample``."""
        estimator = self.build_nuisance_estimator(name)
        if not estimator.component.traits.transductive:
            return np.asarray(estimator.compute_values(sample, protocol, 0), dtype=float)
        inputs = {need: self.estimate_nuisance(need, sample, protocol) for need in estimator.inputs}
        return np.asarray(estimator.call_target(sample, 0, len(sample), inputs), dtype=float)

    def _derive_nuisance(self, name: str, sample: Sample, estimate: Truth) -> Array:
        if nuisance_registry[name].traits.truth:
            return get_true_nuisance(name, estimate)
        order = np.lexsort([sample.y, *sample.X.T])  # so that the folds do not depend on the order of the rows
        return self.estimate_nuisance(name, sample.take(order), "crossfit")[..., np.argsort(order)]

    def fit_predictor(self, sample: Sample, seed: int = 0, **model_params: Any) -> Predictor:
        """Fit the learner, or the model to ``sample.y``, and return a prediction function that checks its output."""

        def fit_component(sample: Sample) -> Predictor:
            if self.config.group == "learner":
                return self.build_learner(seed, **model_params).fit_sample(sample).predict_encoded
            return fit_model(
                self.factory.build_model(self.config), sample, sample.y, seed, probability=sample.binary
            ).predict

        predictor = self.call(fit_component, sample=sample)

        def predict(X: Array) -> Array:
            values = self.call(lambda X: np.asarray(predictor(X), dtype=float), X=X)
            self.require(values.shape == (len(X),), f"predicts shape {values.shape}; expected {(len(X),)}.")
            self.require(np.isfinite(values).all(), "predicts NaN or infinite values.")
            return values

        return predict

    def score_pool(
        self, pool: Sequence[Truth], sample: Sample, estimate: Truth, truth: Truth, seed: int = 0
    ) -> MetricScores:
        """Score the candidates' predictions in ``pool`` with the metric, deriving its nuisances from ``estimate``."""
        metric = self.component

        def call_metric(effects: Array, sample: Sample, nuisances: Nuisances, **optional: Any) -> MetricScores:
            requested = {name: value for name, value in optional.items() if metric.has_parameter(name)}
            values = metric.target(effects, sample, nuisances, **requested, **self.config.params)
            return summarize_losses(values, sample, len(effects))

        scores = self.call(
            call_metric,
            effects=np.array([candidate.effect for candidate in pool]),
            sample=sample,
            nuisances=Nuisances({name: self._derive_nuisance(name, sample, estimate) for name in metric.traits.needs}),
            outcomes=np.array([[candidate.mu0, candidate.mu1] for candidate in pool]),
            truth=truth,
            seed=seed,
        )
        self.require(np.isfinite(scores.score).all(), "returns NaN or infinite scores for finite predictions.")
        return scores


def make_config(group: str, name: str, params: Mapping[str, Any]) -> ComponentConfig:
    """Validate ``params`` and fill in the component's defaults."""
    return ComponentConfig(group, name, *resolve_parameters(GridPoint(group, name, dict(params), {}, (), {})))


def is_close(first: Array, second: Array, tolerance: float = 1e-7) -> bool:
    """Return whether two arrays have the same shape and are equal within ``tolerance``."""
    return first.shape == second.shape and np.allclose(first, second, tolerance, tolerance, equal_nan=True)


def is_identical(first: Any, second: Any) -> bool:
    """Return whether two values contain the same arrays, bit for bit."""
    return list(_iterate_arrays(first)) == list(_iterate_arrays(second))


def _iterate_arrays(value: Any) -> Iterator[object]:
    if isinstance(value, np.ndarray):
        yield value.shape, value.tobytes()
    elif is_dataclass(value) or isinstance(value, Mapping):
        for name, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield name
            yield from _iterate_arrays(item)
