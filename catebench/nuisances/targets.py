"""The built-in nuisances."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from catebench import pseudo
from catebench.errors import NotApplicable
from catebench.models.encoding import Encoder
from catebench.models.fitting import TreatmentAs, fit_model
from catebench.models.model import Model
from catebench.models.stack import Stack
from catebench.nuisances.cross_fitting import Predictor, assign_folds
from catebench.registry import nuisances as registry
from catebench.scoring import estimate_win_probabilities
from catebench.seeds import derive_seed
from catebench.types import Array, Nuisances, Sample, Truth

_MAX_ODDS = 100  # as in Saito and Yasui (2020)
_REFERENCE_FOLDS = 4


@dataclass(frozen=True, eq=False)
class _FunctionPredictor:
    predict: Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class _BothArms:
    """Predicts the control and the treated outcome, of shape (2, rows)."""

    control: Callable[[Array], Array]
    treated: Callable[[Array], Array]

    def predict(self, X: Array) -> Array:
        return np.stack([self.control(X), self.treated(X)])


def _get_true_propensity(truth: Truth) -> Array:
    if truth.e is None:
        raise NotApplicable("The true propensity of these data is unknown.")
    return truth.e


def _get_true_arms(truth: Truth) -> Array:
    if truth.mu0 is None or truth.mu1 is None:
        raise NotApplicable("The true outcome means of these data are unknown.")
    return np.stack([truth.mu0, truth.mu1])


@registry.register("e", is_propensity=True, truth=_get_true_propensity)
def fit_propensity(sample: Sample, seed: int, model: Model) -> Predictor:
    """The propensity, P(w = 1 given x)."""
    return fit_model(model, sample, sample.w, derive_seed(seed, "e"), probability=True)


@registry.register("m", truth=lambda truth: _get_true_arms(truth)[0] + _get_true_propensity(truth) * truth.effect)
def fit_mean_outcome(sample: Sample, seed: int, model: Model) -> Predictor:
    """The mean outcome, E[y given x]."""
    return _fit_outcome(model, sample, derive_seed(seed, "m"))


@registry.register("mu0", control_only=True, truth=lambda truth: _get_true_arms(truth)[0])
def fit_control_outcome(sample: Sample, seed: int, model: Model) -> Predictor:
    """The mean outcome under control, from the control rows."""
    return _fit_outcome(model, sample.take(sample.w == 0), derive_seed(seed, "mu0"))


@registry.register("mu1", truth=lambda truth: _get_true_arms(truth)[1])
def fit_treated_outcome(sample: Sample, seed: int, model: Model) -> Predictor:
    """The mean outcome under treatment, from the treated rows."""
    return _fit_outcome(model, sample.take(sample.w == 1), derive_seed(seed, "mu1"))


@registry.register("mu_s", output_count=2, truth=_get_true_arms)
def fit_single_model(sample: Sample, seed: int, model: Model) -> Predictor:
    """Both arms, from one model on (x, w)."""
    return _fit_with_treatment(model, sample, derive_seed(seed, "mu_s"), "column")


@registry.register("mu_interactions", output_count=2, truth=_get_true_arms)
def fit_interaction_model(sample: Sample, seed: int, model: Model) -> Predictor:
    """Both arms, from one model on (x, w, w x)."""
    return _fit_with_treatment(model, sample, derive_seed(seed, "mu_interactions"), "interactions")


@registry.register(
    "mu_balanced", needs=("e",), input_protocol="in_sample", weighted=True, output_count=2, truth=_get_true_arms
)
def fit_balanced_arms(sample: Sample, seed: int, model: Model, nuisances: Nuisances) -> Predictor:
    """Both arms, from models whose rows are weighted by their odds of being in the other arm."""
    e = pseudo.clip_propensity(nuisances.e, 1e-6)  # keeps the odds finite under clip=0
    odds = np.where(sample.w == 1, (1 - e) / e, e / (1 - e)).clip(max=_MAX_ODDS)
    control, treated = (
        _fit_outcome(model, sample.take(arm_mask), derive_seed(seed, "balanced", arm), weights=odds[arm_mask])
        for arm, arm_mask in enumerate((sample.w == 0, sample.w == 1))
    )
    return _BothArms(control.predict, treated.predict)


@registry.register("tau", truth=lambda truth: truth.effect)
def fit_plug_in(sample: Sample, seed: int, learner: Any) -> Predictor:
    """The effects of the learner that the metric's `learner` key names."""
    return _FunctionPredictor(copy(learner).set_params(random_state=seed).fit_sample(sample).predict_encoded)


@registry.register(
    "reference",
    needs=("mu0", "mu1", "e"),
    transductive=True,
    output_count=2,
    truth=lambda truth: np.stack([truth.effect, truth.effect]),
)
def fit_reference(sample: Sample, seed: int, nuisances: Nuisances, scored_count: int) -> Array:
    """The effect, from an R-learner that averages the stack's members: as fitted, and out of fold.

    Zero and each member are weighted by their probability of having the least out-of-fold R-loss. The result has the
    shape (2, scored_count).
    """
    target = pseudo.compute_residual_ratio(sample, pseudo.compute_mean_outcome(nuisances), nuisances.e)
    overlap = (sample.w - nuisances.e) ** 2
    weights = overlap if sample.weights is None else overlap * sample.weights
    X, weights = Encoder(sample.X, sample.categorical)(sample.X), weights / weights.mean()

    seed = derive_seed(seed, "reference")
    fold_of_row = assign_folds(sample, _REFERENCE_FOLDS, seed)
    folds = [np.flatnonzero(fold_of_row == fold) for fold in range(_REFERENCE_FOLDS)]
    stack = Stack(seed, extra_trees=True)
    held_out = stack.cross_validate_members(X, target, weights, folds)[np.argsort(np.concatenate(folds))].T
    row_losses = overlap * (np.vstack([held_out, np.zeros(len(sample))]) - target) ** 2
    member_weights = estimate_win_probabilities(row_losses, sample)[:-1]  # the remainder goes to an effect of zero
    fitted = stack.refit_members(X, target, weights, member_weights).predict(X[-scored_count:])
    return np.stack([fitted, member_weights @ held_out[:, -scored_count:]])


def _fit_outcome(model: Model, sample: Sample, seed: int, **options: Any) -> Any:
    return fit_model(model, sample, sample.y, seed, probability=sample.binary, **options)


def _fit_with_treatment(model: Model, sample: Sample, seed: int, treatment_as: TreatmentAs) -> Predictor:
    predict = _fit_outcome(model, sample, seed, treatment_as=treatment_as).predict
    return _BothArms(partial(predict, w=0.0), partial(predict, w=1.0))
