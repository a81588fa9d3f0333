"""Estimators that a user constructed in Python: detect whether they are fitted, and cross-fit or predict."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator, clone

from catebench.errors import NotApplicable, UserError
from catebench.learners.adapters.base import preserve_global_state
from catebench.learners.adapters.causalml import KNOWN_PROPENSITY_BOUNDS, CausalMLLearner
from catebench.learners.adapters.econml import EconMLLearner
from catebench.learners.adapters.wrapper import EstimatorWrapper, has_own_fit
from catebench.learners.base import Learner
from catebench.seeds import derive_seed
from catebench.types import Array, Sample

# Attributes that only `fit` sets, in the meta-learners, the trees and the forests.
_CAUSALML_FIT_ATTRIBUTES = ("t_groups", "tree_", "estimators_")


def is_fitted(name: str, estimator: Any) -> bool:
    """Return whether ``estimator`` is fitted, or raise `UserError` if its state is ambiguous."""
    estimator_class = estimator if isinstance(estimator, type) else type(estimator)
    if estimator_class.__module__.startswith(("sklearn.", "lightgbm.", "xgboost.")):
        raise UserError(f"{name!r} predicts outcomes, not effects. Wrap it in a learner, as in TLearner(model).")
    if isinstance(estimator, type):
        return False
    if isinstance(estimator, Learner) and not has_own_fit(type(estimator)):
        return hasattr(estimator, "binary_outcome_")
    if _get_library_classes(estimator, "econml"):
        if not hasattr(estimator, "effect"):
            raise UserError(f"{name!r} has no effect(X) method. Pass an EconML CATE estimator, or its predictions.")
        return getattr(estimator, "_d_t", None) is not None  # set by BaseCateEstimator._prefit
    if _get_library_classes(estimator, "causalml"):
        return any(getattr(estimator, attribute, None) is not None for attribute in _CAUSALML_FIT_ATTRIBUTES)
    if hasattr(estimator, "__sklearn_is_fitted__"):
        return bool(estimator.__sklearn_is_fitted__())
    if isinstance(estimator, BaseEstimator):
        state, initial_state = vars(estimator), vars(clone(estimator))
        if any(key.endswith("_") for key in state.keys() - initial_state.keys()):
            return True
        if state.keys() == initial_state.keys() <= estimator.get_params(deep=False).keys():
            return False
    raise UserError(
        f"Cannot determine whether {name!r} is fitted. To cross-fit it, pass its class. If it was fitted on other "
        "rows, pass its predictions. Alternatively, define __sklearn_is_fitted__ on it."
    )


def predict_fitted(estimator: Any, X: Any, propensity: Array | None) -> Any:
    """Predict effects with a copy of a fitted ``estimator``. ``X`` is not encoded, as in the user's own fit."""
    estimator, X = deepcopy(estimator), deepcopy(X)
    with preserve_global_state():
        if isinstance(estimator, Learner) and not has_own_fit(type(estimator)):
            return estimator.predict(X, propensity=propensity)
        if _get_library_classes(estimator, "econml"):
            return estimator.effect(X).squeeze()
        if class_names := _get_library_classes(estimator, "causalml"):
            keywords = {"p": propensity.copy()} if "BaseXLearner" in class_names and propensity is not None else {}
            predicted = estimator.predict(X, **keywords)
            if "UpliftTreeClassifier" in class_names:  # one column per arm, the control's first
                predicted = predicted[:, 1:] - predicted[:, :1]
            return predicted.squeeze()
        return estimator.predict(X)


def predict_out_of_fold(name: str, estimator: Any, sample: Sample, fold_of_row: Array, seed: int) -> Array:
    """Predict each row's effect with a copy of the unfitted ``estimator`` that is fitted on the other folds."""
    effects = sample.y.astype(float)
    for fold in range(fold_of_row.max() + 1):
        row_mask = fold_of_row == fold
        held_out = sample.take(row_mask)
        try:
            learner = _build_learner(estimator, derive_seed(seed, f"fold {fold}")).fit_sample(sample.take(~row_mask))
        except (NotApplicable, UserError) as error:
            raise UserError(f"Cannot cross-fit {name!r}: {error}") from error
        effects[row_mask] = learner.predict_encoded(held_out.X, held_out.propensity)
    return effects


def _build_learner(estimator: Any, seed: int) -> Learner:
    if isinstance(estimator, type):
        try:
            estimator = estimator()
        except TypeError as error:
            raise UserError(f"{error}. Pass an instance, or a class whose arguments all have defaults.") from error
    if isinstance(estimator, Learner) and not has_own_fit(type(estimator)):
        return deepcopy(estimator)
    if _get_library_classes(estimator, "econml"):
        return EconMLLearner(random_state=seed, estimator=estimator)
    if class_names := _get_library_classes(estimator, "causalml"):
        base_name = next(name for name in class_names if not name.startswith(("XGB", "MLP")))
        return _CausalMLInstanceLearner(random_state=seed, estimator=base_name, instance=estimator)
    factory: Any = partial(deepcopy, estimator)
    factory.__name__ = type(estimator).__name__
    return EstimatorWrapper(None, seed, factory)


@dataclass(eq=False, repr=False)
class _CausalMLInstanceLearner(CausalMLLearner):
    """Fits a copy of ``instance``, whose causalml class is named by ``estimator``."""

    instance: Any = None

    def build(self, sample: Sample | None) -> Any:
        estimator = deepcopy(self.instance)
        estimator.control_name = self._get_arm_label(0)
        if sample is not None and sample.propensity is not None and hasattr(estimator, "p_clip_bounds"):
            estimator.p_clip_bounds = KNOWN_PROPENSITY_BOUNDS
        return estimator


def _get_library_classes(estimator: Any, library: str) -> list[str]:
    """Return the names of the classes of ``library`` that ``estimator`` is an instance of, most derived first."""
    return [base.__name__ for base in type(estimator).__mro__ if base.__module__.partition(".")[0] == library]
