"""The one routine that fits every base model, so that seeds, weights and encoding live in one place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.dummy import DummyRegressor

from catebench.errors import NotApplicable
from catebench.models.encoding import Encoder, get_schema, restore_columns
from catebench.models.meta_estimators import (
    InputKind,
    append_treatment,
    get_input_kind,
    prepare_weighted_fit,
    route_treatment,
)
from catebench.models.meta_estimators import TreatmentAs as TreatmentAs
from catebench.models.model import Model
from catebench.seeds import derive_seed
from catebench.types import Array, ColumnSchema, Sample

_BLOCK_ROWS = 30_000


def split_into_blocks(row_count: int) -> list[slice]:
    """Split the rows into slices, so that no step copies a long table."""
    return [slice(start, start + _BLOCK_ROWS) for start in range(0, row_count, _BLOCK_ROWS)]


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fitted base model."""

    estimator: Any
    encode: Callable[[Array], Any]
    probability: bool
    treatment_as: TreatmentAs
    interaction_center: Array | float = 0.0

    def predict(self, X: Array, w: Array | float = 0.0) -> Array:
        """Predict the mean, of shape (rows,). ``w`` matters only to a model that was given the treatment."""
        if len(X) > _BLOCK_ROWS:
            return np.concatenate(
                [self.predict(X[rows], np.broadcast_to(w, len(X))[rows]) for rows in split_into_blocks(len(X))]
            )
        features = append_treatment(self.encode(X), w, self.treatment_as, self.interaction_center)
        predictions = predict_mean(self.estimator, features)
        return predictions.clip(0, 1) if self.probability else predictions


def fit_model(
    model: Model,
    sample: Sample,
    target: Array,
    seed: int,
    *,
    weights: Array | None = None,
    probability: bool = False,
    treatment_as: TreatmentAs = None,
) -> FittedModel:
    """Fit a copy of the model to a target on the sample's covariates.

    Parameters
    ----------
    model : Model
    sample : Sample
        Gives the covariates and any row weights.
    target : ndarray of shape (rows,)
    seed : int
        The seed of this fit's role. The model's own ``random_state`` takes precedence.
    weights : ndarray of shape (rows,), optional
        Multiplied with the sample's own.
    probability : bool
        Whether the target is 0 or 1, so that predictions are probabilities.
    treatment_as : {"column", "interactions"}, optional
        Also give the model the treatment, or the treatment and its product with each covariate.

    Returns
    -------
    FittedModel
    """
    if len(sample) == 0:
        raise NotApplicable("There are no rows to fit on.")
    if sample.weights is not None:
        weights = sample.weights if weights is None else weights * sample.weights
    estimator = _clone_with_seed(model.get_estimator(probability), derive_seed(seed, model.identity))
    if weights is not None:
        model.require_weights()
        weights = weights / weights.mean()  # penalties and leaf sizes assume that a row weighs about 1
    if probability and np.ptp(target) == 0:
        estimator = DummyRegressor()  # a rare outcome can be absent from an arm, and classifiers refuse one class

    def fit_estimator(estimator: Any, encode: Callable[[Array], Any], treatment_as: TreatmentAs) -> FittedModel:
        features = encode(sample.X)
        # Uncentered, the product with a column such as a year would be collinear with the treatment.
        center = np.median(features, axis=0) if treatment_as == "interactions" else 0.0
        features = append_treatment(features, sample.w, treatment_as, center)
        fit_weighted(estimator, features, target, weights)
        return FittedModel(estimator, encode, probability, treatment_as, center)

    input_kind = get_input_kind(estimator)
    if input_kind == "numbers":
        return fit_estimator(estimator, Encoder(sample.X, sample.categorical), treatment_as)
    route_treatment(estimator, treatment_as)
    errors = []
    for encode in _list_input_formats(model, sample, input_kind):
        try:
            return fit_estimator(clone(estimator, safe=False), encode, treatment_as and "column")
        except Exception as error:  # a custom step can raise any type of error for an input format
            errors.append(error)
    raise errors[0]


def _list_input_formats(model: Model, sample: Sample, input_kind: InputKind) -> list[Callable[[Array], Any]]:
    """List the conversions of ``sample.X`` to try: the user's columns, then for a custom step arrays in their order."""
    encoder, schema = model.upstream_encoding or (None, get_schema(sample))
    formats: list[Callable[[Array], Any]] = [partial(_restore_input, encoder, schema, False)]
    if input_kind == "unknown":
        formats += [partial(_restore_input, encoder, schema, True), Encoder(sample.X, sample.categorical).align_columns]
    return formats


def _restore_input(encoder: Encoder | None, schema: tuple[ColumnSchema, ...], as_array: bool, X: Array) -> Any:
    return restore_columns(schema, X if encoder is None else encoder.invert_encoding(X), as_array)


def fit_weighted(estimator: Any, X: Array, y: Array, weights: Array | None) -> Any:
    """Fit an estimator in place, with row weights if there are any, whether or not metadata routing is enabled."""
    with config_context(enable_metadata_routing=False):  # thread-local, and restored on exit
        estimator.fit(X, y, **prepare_weighted_fit(estimator, weights))
    return estimator


def predict_mean(estimator: Any, X: Array) -> Array:
    """Predict the mean, of shape (rows,): for a classifier, the probability of 1."""
    predictions = estimator.predict_proba(X)[:, 1] if hasattr(estimator, "predict_proba") else estimator.predict(X)
    return np.asarray(predictions, dtype=float).reshape(len(X))


def _clone_with_seed(estimator: Any, seed: int) -> Any:
    estimator = clone(estimator, safe=False)
    params = estimator.get_params() if hasattr(estimator, "get_params") else {}
    unset = {key: seed for key, value in params.items() if key.rpartition("__")[2] == "random_state" and value is None}
    return estimator.set_params(**unset) if unset else estimator
