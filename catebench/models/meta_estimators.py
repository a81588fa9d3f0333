"""Pass columns, the treatment and row weights through a user's pipelines and meta-estimators."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, TargetEncoder
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import has_fit_parameter

from catebench.errors import NotApplicable
from catebench.types import Array


def iterate_estimators(value: Any, leaf_types: tuple[type, ...] = ()) -> Iterator[Any]:
    """Yield every estimator in ``value``, search candidates included, without descending into ``leaf_types``."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        for item in value:
            yield from iterate_estimators(item, leaf_types)
    elif hasattr(value, "fit") and not isinstance(value, type):
        yield value
        if hasattr(value, "get_params") and not isinstance(value, leaf_types):
            yield from iterate_estimators(value.get_params(deep=False), leaf_types)


# The scikit-learn classes that forward sample_weight, and the parameters that hold the recipients. Names avoid
# importing their modules. Any other fit(**params) may discard the weights, and bagging resamples by them.
_FORWARDING_PARAMETERS = {
    "BaseSearchCV": ("estimator", "param_grid", "param_distributions"),
    "CalibratedClassifierCV": ("estimator",),
    "RANSACRegressor": ("estimator",),
    "RFE": ("estimator",),
    "StackingClassifier": ("estimators", "final_estimator"),
    "StackingRegressor": ("estimators", "final_estimator"),
    "TransformedTargetRegressor": ("regressor",),
    "VotingClassifier": ("estimators",),
    "VotingRegressor": ("estimators",),
}


class WeightedPipeline(Pipeline):
    """A pipeline whose ``fit`` takes ``sample_weight``: the only keyword that a search also passes to its scorer."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit all steps, and pass ``sample_weight`` to the last."""
        return super().fit(X, y, **prepare_weighted_fit(Pipeline(self.steps), sample_weight))


def get_weight_keyword(estimator: Any) -> str | None:
    """Return the keyword under which ``fit`` takes row weights, or None if a predictor inside would not get them."""
    if isinstance(estimator, Pipeline) and not isinstance(estimator, WeightedPipeline):
        step_name, last_step = estimator.steps[-1]
        keyword = get_weight_keyword(last_step)
        return keyword and f"{step_name}__{keyword}"
    recipients = _get_recipients(estimator)
    if recipients is None:
        return "sample_weight" if has_fit_parameter(estimator, "sample_weight") else None
    for recipient in recipients:
        keyword = get_weight_keyword(recipient)
        if keyword is None or (keyword != "sample_weight" and type(recipient) is not Pipeline):
            return None
    return "sample_weight"


def prepare_weighted_fit(estimator: Any, weights: Any) -> dict[str, Any]:
    """Return the keyword arguments of a fit with ``weights``, and convert nested pipelines in place to accept them."""
    if weights is None:
        return {}
    _convert_nested_pipelines(estimator)
    return {get_weight_keyword(estimator) or "sample_weight": weights}


def _convert_nested_pipelines(estimator: Any) -> None:
    for recipient in _get_recipients(estimator) or ():
        if type(recipient) is Pipeline:
            recipient.__class__ = WeightedPipeline  # keeps the step names that a parameter grid refers to
        _convert_nested_pipelines(recipient)


def _get_recipients(estimator: Any) -> list[Any] | None:
    """Return the predictors to which ``estimator`` forwards weights, or None if it is not known to forward them."""
    if isinstance(estimator, Pipeline):
        return [estimator.steps[-1][1]]
    class_names = [base.__name__ for base in type(estimator).__mro__ if base.__module__.startswith("sklearn.")]
    parameters = next((_FORWARDING_PARAMETERS[name] for name in class_names if name in _FORWARDING_PARAMETERS), None)
    if parameters is None or "RFECV" in class_names:  # RFECV takes weights only through metadata routing
        return None
    children = iterate_estimators([getattr(estimator, name, None) for name in parameters], leaf_types=(object,))
    return [child for child in children if hasattr(child, "predict")]


TreatmentAs = Literal["column", "interactions"] | None
InputKind = Literal["columns", "unknown", "numbers"]

_PROBE_ROW_COUNT = 1000


def get_input_kind(estimator: Any) -> InputKind:
    """Classify the input that ``estimator`` expects. A custom first step is ``unknown``: it may expect either."""
    parts = list(iterate_estimators(estimator))
    steps = [pipeline.steps for pipeline in parts if isinstance(pipeline, Pipeline) and hasattr(pipeline, "predict")]
    if not steps:
        return "numbers"
    grids = [getattr(part, name, None) for part in parts for name in ("param_grid", "param_distributions")]
    first_steps = _get_first_steps([*(Pipeline(pipeline_steps) for pipeline_steps in steps), grids])
    if any(map(_is_column_step, first_steps)):
        return "columns"
    return "unknown" if any(map(_is_custom_step, first_steps)) or any(map(_is_column_step, parts)) else "numbers"


def _get_first_steps(value: Any) -> list[Any]:
    steps = []
    for part in iterate_estimators(value, leaf_types=(object,)):
        if isinstance(part, Pipeline):
            steps += _get_first_steps([step for _, step in part.steps if hasattr(step, "fit")][:1])
        else:
            steps += _get_first_steps(part.transformer_list) if isinstance(part, FeatureUnion) else [part]
    return steps


def _is_column_step(step: Any) -> bool:
    from sklearn.compose import ColumnTransformer

    return isinstance(step, ColumnTransformer | OneHotEncoder | OrdinalEncoder | TargetEncoder)


def _is_custom_step(step: Any) -> bool:
    if isinstance(step, FunctionTransformer):
        return not (step.func is None or isinstance(step.func, np.ufunc))
    is_transformer = hasattr(step, "transform") and not hasattr(step, "predict")
    return is_transformer and not type(step).__module__.startswith(("sklearn.", "catebench."))


def append_treatment(X: Any, w: Array | float, treatment_as: TreatmentAs, center: Array | float = 0.0) -> Any:
    """Append ``w`` to an array or a DataFrame, and for ``interactions`` also its product with each column."""
    if treatment_as is None:
        return X
    column = np.broadcast_to(w, X.shape[0])[:, None]
    if not hasattr(X, "iloc"):
        X = X.toarray() if hasattr(X, "toarray") else np.asarray(X)
        return np.hstack([X, column, *([(X - center) * column] if treatment_as == "interactions" else [])])
    import pandas as pd

    if treatment_as == "interactions":
        column = np.hstack([column, pd.get_dummies(X).to_numpy(float, na_value=np.nan) * column])
    prefix = "treatment"
    while any(str(name).startswith(prefix) for name in X.columns):
        prefix += "_"
    appended = pd.DataFrame(column, X.index, [f"{prefix}{index or ''}" for index in range(column.shape[1])])
    if not all(isinstance(name, str) for name in X.columns):  # scikit-learn refuses names of mixed types
        appended.columns = max(X.columns) + 1 + np.arange(column.shape[1])
    return pd.concat([X, appended], axis=1)


def route_treatment(estimator: Any, treatment_as: TreatmentAs) -> None:
    """Convert the outermost pipelines of ``estimator`` in place, so that their column steps cannot drop ``w``."""
    for part in iterate_estimators(estimator, leaf_types=(Pipeline,)):
        if treatment_as and isinstance(part, Pipeline) and hasattr(part, "predict"):
            if type(part) is not Pipeline and not isinstance(part, WeightedPipeline):
                raise NotApplicable(f"The column steps of {type(part).__name__} may drop the treatment; use Pipeline.")
            part.__class__ = TreatmentPipeline if treatment_as == "column" else InteractionPipeline


def _make_delegating_method(name: str) -> Any:
    def call_method(self: TreatmentPipeline, X: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.predictor_, name)(self.compute_features(X), *args, **kwargs)

    call_method.__name__ = name  # scorers dispatch on it
    return available_if(lambda self: hasattr(self.steps[-1][1], name))(call_method)


class TreatmentPipeline(WeightedPipeline):
    """A pipeline whose last input column is the treatment, which bypasses the steps that select or encode columns."""

    treatment_as: ClassVar[TreatmentAs] = "column"

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the column steps on the covariates, and the remaining steps on their output and the treatment."""
        selects_columns = [
            any(_is_column_step(part) or _is_custom_step(part) for part in iterate_estimators(step))
            for _, step in self.steps
        ]
        split_index = min(max(np.flatnonzero(selects_columns) + 1, default=0), len(self.steps) - 1)
        covariates, w = _split_treatment(X)
        self.appended_as_ = self.treatment_as
        if get_input_kind(self.steps[-1][1]) != "numbers":
            route_treatment(self.steps[-1][1], self.treatment_as)
            self.appended_as_ = "column"
        self.numeric_ = self.appended_as_ == self.treatment_as and _is_basis_expansion(self.steps[:split_index], X, y)
        split_index = 0 if self.numeric_ else split_index
        self.preprocessor_ = _build_preprocessor(self.steps[:split_index])
        self.predictor_ = Pipeline(self.steps[split_index:])
        features = self._build_features(partial(self.preprocessor_.fit_transform, y=y), covariates, w)
        self.predictor_.fit(features, y, **prepare_weighted_fit(self.predictor_, sample_weight))
        return self

    def compute_features(self, X: Any) -> Any:
        """Compute the input of ``predictor_``."""
        return self._build_features(self.preprocessor_.transform, *_split_treatment(X))

    def _build_features(self, transform: Callable[[Any], Any], covariates: Any, w: Array) -> Any:
        features = np.asarray(covariates, dtype=float) if self.numeric_ else transform(covariates)
        return append_treatment(features, w, self.appended_as_)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Score the predictions for ``X``."""
        return self.predictor_.score(self.compute_features(X), y, sample_weight=sample_weight)

    predict = _make_delegating_method("predict")
    predict_proba = _make_delegating_method("predict_proba")
    decision_function = _make_delegating_method("decision_function")


class InteractionPipeline(TreatmentPipeline):
    """A `TreatmentPipeline` that also appends the product of the treatment with each transformed column."""

    treatment_as = "interactions"


def _build_preprocessor(steps: list[tuple[str, Any]]) -> Pipeline:
    # A pipeline that ends in a custom step without fitted attributes would count as unfitted.
    return make_pipeline(*(step for _, step in steps), FunctionTransformer())


def _split_treatment(X: Any) -> tuple[Any, Array]:
    indexer = getattr(X, "iloc", X)
    return indexer[:, :-1], np.asarray(indexer[:, -1], dtype=float)


def _is_basis_expansion(steps: list[tuple[str, Any]], X: Any, y: Any) -> bool:
    """Test whether custom ``steps`` are a numeric basis expansion, whose output depends on the last two columns.

    Such steps must get the treatment as input, or a linear model after them could only fit a constant effect.
    """
    if not steps or any(map(_is_column_step, iterate_estimators(steps))):
        return False
    rows = slice(None, None, len(X) // _PROBE_ROW_COUNT + 1)
    try:
        numbers = np.asarray(X, dtype=float)[rows]
        transform = clone(_build_preprocessor(steps)).fit(numbers.copy(), np.asarray(y)[rows]).transform
        baseline = np.asarray(transform(numbers.copy()), dtype=float)
        shifted = (numbers + (np.arange(numbers.shape[1]) == numbers.shape[1] - offset) for offset in (1, 2))
        return not any(np.array_equal(baseline, transform(probe), equal_nan=True) for probe in shifted)
    except Exception:  # the steps need column names or text
        return False
