"""The base classes of learners, which declare their nuisances and do not fit them.

`Learner.build_nuisance_estimators` binds the declared nuisances to their models. `Learner.fit` runs those estimators
itself, and a study runs each distinct one once for the whole pool. Both give the same numbers.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from catebench.data.validation import as_two_arm_sample, validate_propensity
from catebench.models.fitting import FittedModel, fit_model
from catebench.models.model import as_model
from catebench.nuisances.cross_fitting import NuisanceEstimator, NuisanceSettings
from catebench.parameters import Clip, Folds, validate_parameter
from catebench.seeds import derive_seed
from catebench.types import Array, Nuisances, Sample


def validate_effect(effect: Array, row_count: int, binary_outcome: bool) -> Array:
    """Check the shape of predicted effects, and keep a difference of probabilities within [-1, 1]."""
    if np.shape(effect) != (row_count,):
        raise ValueError(f"The learner predicted the shape {np.shape(effect)}; expected {(row_count,)}.")
    # An infinite prediction is a failed fit, and must stay detectable.
    return np.where(np.isinf(effect), effect, np.clip(effect, -1, 1)) if binary_outcome else np.asarray(effect)


@dataclass(eq=False, repr=False)
class Learner(BaseEstimator):
    """A model of the conditional average treatment effect.

    Parameters
    ----------
    model : str or estimator
        The base model: a registered name, or any scikit-learn estimator.
    random_state : int
        Seeds the folds, and every base model whose own ``random_state`` is None.
    """

    needs: ClassVar[tuple[str, ...]] = ()
    """First-stage nuisances, cross-fitted on the train rows and available only there."""
    builds_on: ClassVar[tuple[str, ...]] = ()
    """Nuisances fitted once on all train rows and available for new rows too. Their outcome model is ``model``."""
    uses_model: ClassVar[bool] = True
    weighted: ClassVar[bool] = False
    """Whether it needs a base model that takes row weights."""
    predicts_arms: ClassVar[bool] = False
    """A tag, set for each subclass that defines `predict_arms`."""
    fits_effect: ClassVar[bool] = False
    """A tag, set for each subclass that defines `fit_effect`. Any other only combines its nuisances."""

    model: Any = "boosting"
    random_state: int = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        defined = {name for base in cls.__mro__[: cls.__mro__.index(Learner)] for name in vars(base)}
        cls.predicts_arms, cls.fits_effect = "predict_arms" in defined, "fit_effect" in defined

    def validate_parameters(self) -> None:
        """Raise `UserError` for invalid parameters, or `NotApplicable` for a model that it cannot use."""
        if self.weighted:
            as_model(self.model).require_weights()

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        """Fit the last stage, given the declared nuisances on the rows of ``sample``."""

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        """Predict effects of shape (rows,) for encoded rows, given the ``builds_on`` nuisances there."""
        raise NotImplementedError

    def predict_arms(self, X: Array, nuisances: Nuisances) -> Array:
        """Predict both arms' outcomes, of shape (2, rows). Only learners that model outcomes define this."""
        raise NotImplementedError

    def fit(
        self, X: Any, w: Any, y: Any, *, sample_weight: Any = None, clusters: Any = None, propensity: Any = None
    ) -> Self:
        """Fit the learner and its nuisances.

        Parameters
        ----------
        X : array-like or DataFrame of shape (rows, columns)
            Covariates, which may hold text and missing values.
        w, y : array-like of shape (rows,)
            The treatment (0 or 1) and the outcome.
        sample_weight, clusters : array-like of shape (rows,), optional
            Row weights, and labels of groups that folds keep whole.
        propensity : float or array-like of shape (rows,), optional
            The known probability of treatment, used as given in place of a fitted one.

        Returns
        -------
        self
        """
        design = {"weights": sample_weight, "clusters": clusters, "propensity": propensity}
        sample, self.covariates_ = as_two_arm_sample(X, w, y, **design)
        return self.fit_sample(sample)

    def predict(self, X: Any, *, propensity: Any = None) -> Array:
        """Predict the treatment effect.

        Parameters
        ----------
        X : array-like or DataFrame of shape (rows, columns)
        propensity : float or array-like of shape (rows,), optional
            Used only by a learner that weights by it, such as the X-learner, after a fit on a known one. It defaults
            to the mean of the propensity given to `fit`.

        Returns
        -------
        ndarray of shape (rows,)
        """
        check_is_fitted(self, "covariates_")
        X = self.covariates_.encode_new_rows(X)
        return self.predict_encoded(X, None if propensity is None else validate_propensity(propensity, len(X)))

    def fit_sample(self, sample: Sample) -> Self:
        """As `fit`, on rows that are already validated and encoded."""
        self.validate_parameters()
        estimators = self.build_nuisance_estimators(self.get_first_stage())
        self.binary_outcome_, self.nuisance_predictors_, self.known_means_ = sample.binary, {}, {}
        for name in self.builds_on:
            if (known := estimators[name].get_known_values(sample)) is None:
                self.nuisance_predictors_[name] = estimators[name].fit_clipped(sample, self.random_state)
            else:
                self.known_means_[name] = known.mean()
        nuisances = self.predict_nuisances(sample.X, sample.propensity)
        nuisances |= {
            name: estimators[name].compute_values(sample, "crossfit", self.random_state) for name in self.needs
        }
        self.fit_effect(sample, nuisances)
        return self

    def predict_encoded(self, X: Array, propensity: Array | None = None) -> Array:
        """As `predict`, on rows that are already encoded."""
        effect = self.predict_effect(X, self.predict_nuisances(X, propensity))
        return validate_effect(effect, len(X), self.binary_outcome_)

    def predict_nuisances(self, X: Array, propensity: Array | None = None) -> Nuisances:
        """Predict the ``builds_on`` nuisances for encoded rows."""
        nuisances = Nuisances({name: predictor.predict(X) for name, predictor in self.nuisance_predictors_.items()})
        for name, mean in self.known_means_.items():
            nuisances[name] = np.full(len(X), mean) if propensity is None else propensity
        return nuisances

    def fit_base(self, role: str, sample: Sample, target: Array, **options: Any) -> FittedModel:
        """Fit a copy of the base model. ``role`` distinguishes its seed, and ``options`` go to `fit_model`."""
        return fit_model(as_model(self.model), sample, target, derive_seed(self.random_state, role), **options)

    def get_first_stage(self) -> NuisanceSettings:
        """Return the settings for the nuisances of a fit outside a study."""
        model = as_model(self.model) if self.needs or self.builds_on else None
        return NuisanceSettings(model, model)

    def build_nuisance_estimators(self, first_stage: NuisanceSettings) -> dict[str, NuisanceEstimator]:
        """Bind ``builds_on`` to the base model, and ``needs`` and any propensity to ``first_stage``."""
        own = replace(first_stage, outcome_model=as_model(self.model)) if self.builds_on else first_stage
        settings_by_name = dict.fromkeys(self.builds_on, own) | dict.fromkeys(self.needs, first_stage)
        dependents = (type(self).__name__,)
        return {name: settings.build_estimator(name, None, dependents) for name, settings in settings_by_name.items()}


@dataclass(eq=False, repr=False)
class TwoStageLearner(Learner):
    """A learner with a first stage of outcome and propensity models.

    Parameters
    ----------
    model, random_state
        As for `Learner`.
    outcome_model, propensity_model : str or estimator
        The first stage.
    folds : int
        The number of cross-fitting folds.
    clip : float, optional
        Estimated propensities are kept within [clip, 1 - clip]. The default is 0.02, or a tenth of the smaller arm's
        fraction of the rows if that is less.
    """

    outcome_model: Any = "stack"
    propensity_model: Any = "stack"
    folds: int = 5
    clip: float | None = None

    def validate_parameters(self) -> None:
        super().validate_parameters()
        validate_parameter("folds", self.folds, Folds)
        validate_parameter("clip", self.clip, Clip | None)

    def get_first_stage(self) -> NuisanceSettings:
        return NuisanceSettings(as_model(self.outcome_model), as_model(self.propensity_model), self.folds, self.clip)


class PseudoOutcomeLearner(TwoStageLearner):
    """A learner that regresses one transform of the rows on the covariates."""

    def pseudo_outcome(self, sample: Sample, nuisances: Nuisances) -> Array:
        """Compute the target of the final regression, of shape (rows,)."""
        raise NotImplementedError

    def compute_row_weights(self, sample: Sample, nuisances: Nuisances) -> Array | None:
        """Compute the weights of the final regression, of shape (rows,), if it has any."""
        return None

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        target, weights = self.pseudo_outcome(sample, nuisances), self.compute_row_weights(sample, nuisances)
        self.effect_ = self.fit_base("effect", sample, target, weights=weights)

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return self.effect_.predict(X)
