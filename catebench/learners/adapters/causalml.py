"""causalml's estimators as learners."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from typing import Any

import numpy as np

from catebench.errors import NotApplicable
from catebench.learners.adapters.base import Adapter, get_constant_propensity, get_keywords, preserve_global_state
from catebench.learners.base import TwoStageLearner
from catebench.models.model import import_extra
from catebench.registry import learners
from catebench.types import Array, Nuisances, Sample

_MODULES = ("meta", "tree")
# These hand any argument on to another library. The Base classes with `learner: xgboost` or `mlp` do their job.
_EXCLUDED_PREFIXES = ("XGB", "MLP")
# The DR-learners clip a known propensity as they clip an estimated one, and require bounds strictly inside (0, 1).
KNOWN_PROPENSITY_BOUNDS = (1e-12, 1 - 1e-12)


@learners.register("causalml")
@dataclass(eq=False, repr=False)
class CausalMLLearner(Adapter):
    """A causalml estimator, named by its class: a meta-learner, a causal tree or forest, or an uplift one."""

    library = "causalml"

    estimator: Any = "BaseRRegressor"

    def get_classes(self) -> Mapping[str, type]:
        import_extra("causalml")
        import matplotlib

        # Importing these restyles every later figure, and prints a notice about a package that nothing here needs.
        with preserve_global_state(), matplotlib.rc_context(), redirect_stderr(io.StringIO()):
            modules = [import_extra(f"causalml.inference.{name}") for name in _MODULES]
        return {
            name: member
            for module in modules
            for name, member in vars(module).items()
            if hasattr(member, "fit") and hasattr(member, "predict") and not name.startswith(_EXCLUDED_PREFIXES)
        }

    def build_arguments(self, estimator_class: type, sample: Sample | None) -> dict[str, Any]:
        classifier = self.estimator.endswith("Classifier")
        if classifier and sample is not None and not sample.binary:
            raise NotApplicable(f"causalml's {self.estimator} needs an outcome that is 0 or 1.")
        accepted = get_keywords(estimator_class)
        required = ["learner"] if "learner" in accepted else ["outcome_learner", "effect_learner"]
        models = dict.fromkeys(accepted.keys() & required, self.model) | self.user_params
        arguments: dict[str, Any] = {"control_name": self._get_arm_label(0)}
        if sample is not None and sample.propensity is not None and "p_clip_bounds" not in self.user_params:
            arguments["p_clip_bounds"] = KNOWN_PROPENSITY_BOUNDS
        return arguments | {
            key: self.build_base_model(
                key, specification, key == "propensity_learner" or (classifier and "effect" not in key)
            )
            for key, specification in models.items()
            if key.endswith("learner") and specification is not None
        }

    def fit_estimator(self, X: Array, sample: Sample) -> None:
        accepted = get_keywords(self.estimator_.fit)
        if sample.weights is not None and self.estimator.startswith("BaseR"):  # only its last stage would heed them
            raise self.make_unsupported_error("weights")
        fit_arguments: dict[str, Any] = self.get_fit_arguments(sample, weights="sample_weight")
        if "p" not in accepted and get_constant_propensity(sample) is None:
            # The trees and forests compare the arms' means in each leaf, so only weights can remove confounding.
            if "sample_weight" not in accepted:
                raise NotApplicable(f"causalml's {self.estimator} takes neither a propensity nor row weights.")
            fit_arguments["sample_weight"] = _compute_inverse_propensity_weights(sample, self.seed)
        self.propensity_ = None
        if sample.propensity is not None and "p" in accepted:
            fit_arguments["p"] = sample.propensity.copy()
            if self.estimator.startswith("BaseX"):  # it weighs its predictions by the propensity of new rows
                self.propensity_ = get_constant_propensity(sample)
                if self.propensity_ is None:
                    raise self.make_unsupported_error("a known propensity that varies by row")
        if "seed" in accepted:
            fit_arguments["seed"] = self.seed
        treatment = np.where(sample.w == 1, self._get_arm_label(1), self._get_arm_label(0))
        self.estimator_.fit(X=X, treatment=treatment, y=sample.y.copy(), **fit_arguments)

    def predict_estimator(self, X: Array) -> Array:
        keywords = {} if self.propensity_ is None else {"p": np.full(len(X), self.propensity_)}
        predicted = self.estimator_.predict(X, **keywords)
        # A single uplift tree predicts each arm's outcome, the control's first.
        return predicted[:, 1] - predicted[:, 0] if self.estimator == "UpliftTreeClassifier" else predicted

    def _get_arm_label(self, arm: int) -> int | str:
        """Return an arm's label: a string for the uplift trees, and an integer otherwise."""
        return str(arm) if self.estimator.startswith("Uplift") else arm


class _PropensityEstimator(TwoStageLearner):
    """Stores the propensity that a two-stage learner receives: the known one, or the default cross-fitted estimate."""

    needs = ("e",)

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        self.propensity_ = nuisances["e"]


def _compute_inverse_propensity_weights(sample: Sample, seed: int) -> Array:
    """Compute stabilized inverse-propensity weights, multiplied by ``sample.weights`` and scaled to mean 1."""
    propensity = _PropensityEstimator(random_state=seed).fit_sample(sample).propensity_
    treated_fraction = np.average(sample.w, weights=sample.weights)
    weights = np.where(sample.w == 1, treated_fraction / propensity, (1 - treated_fraction) / (1 - propensity))
    if sample.weights is not None:
        weights = weights * sample.weights
    return weights / weights.mean()
