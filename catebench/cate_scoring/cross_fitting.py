"""Cross-fit the nuisances of the scoring functions, on the same folds and inputs as causalml."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from scipy.special import chdtrc
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from threadpoolctl import threadpool_limits

from catebench.cate_scoring.validation import validate_count, warn_caller
from catebench.data.covariates import Covariates
from catebench.data.validation import as_finite_array
from catebench.errors import UserError
from catebench.models.encoding import Encoder
from catebench.models.fitting import predict_mean
from catebench.models.linear import build_linear
from catebench.models.model import as_model
from catebench.models.trees import import_lightgbm
from catebench.seeds import derive_seed
from catebench.types import Array, Nuisances, Sample

_MIN_RELIABLE_ARM_SIZE = 30
_PROPENSITY_BOUNDS = (0.001, 0.999)
_FIXED_SEED_MODULES = ("lightgbm", "xgboost")  # deterministic without a random_state, so seeding breaks parity
_BALANCE_TEST_LEVEL = 0.01
_MIN_ROWS_PER_FEATURE = 10  # below this the balance test has too little power


def fit_nuisances(X: Any, sample: Sample, learners: Mapping[str, Any], n_folds: int, seed: int) -> Nuisances:
    """Return out-of-fold estimates, of shape (n_samples,), from the caller's unmodified ``X``.

    ``learners`` maps any of ``"mu0"``, ``"mu1"``, ``"m"`` and ``"e"`` to an estimator, or to None for the default.
    """
    fitter = _CrossFitter(X, sample, _split_folds(sample, n_folds, seed), seed)
    global_state = np.random.get_state()  # noqa: NPY002 (SVR, for one, draws from it and has no random_state)
    try:
        nuisances = Nuisances({name: fitter.estimate_nuisance(name, learner) for name, learner in learners.items()})
    finally:
        np.random.set_state(global_state)  # noqa: NPY002
    if "e" in nuisances:
        nuisances["e"] = nuisances.e.clip(*_PROPENSITY_BOUNDS)
    return nuisances


def _split_folds(sample: Sample, n_folds: int, seed: int) -> list[tuple[Array, Array]]:
    """Return the train and test indices of each fold: stratified by treatment, with no group split."""
    validate_count("n_folds", n_folds)
    control_count, treated_count = arm_sizes = sample.get_arm_sizes()
    sizes = f"{control_count} control and {treated_count} treated rows"
    if min(arm_sizes) < n_folds:
        raise UserError(f"Too few rows for {n_folds} folds: there are {sizes}. Use more rows, or a lower n_folds.")
    if min(arm_sizes) < _MIN_RELIABLE_ARM_SIZE:
        warn_caller(f"There are only {sizes}, so the losses and their intervals are unreliable.")
    if sample.clusters is not None and (group_count := sample.clusters.max() + 1) < n_folds:
        raise UserError(f"groups has {group_count} distinct labels, too few for n_folds={n_folds}. Lower n_folds.")
    splitter = StratifiedKFold if sample.clusters is None else StratifiedGroupKFold
    folds = list(splitter(n_folds, shuffle=True, random_state=seed).split(sample.w, sample.w, sample.clusters))
    if any(np.ptp(sample.w[train]) == 0 for train, _ in folds):
        raise UserError("With these groups, a training fold has only one arm. Each arm must span several groups.")
    return [(train, test) for train, test in folds if len(test)]


@dataclass(frozen=True)
class _CrossFitter:
    X: Any
    sample: Sample
    folds: list[tuple[Array, Array]]
    seed: int

    def estimate_nuisance(self, name: str, learner: Any) -> Array:
        """Cross-fit ``learner`` on the caller's covariates or, if it rejects them, on their numeric encoding."""
        X = self.X if isinstance(self.X, pd.DataFrame) or hasattr(self.X, "toarray") else np.asarray(self.X)
        if isinstance(learner, type):
            raise UserError(f"A learner must be an instance, not a class: pass {learner.__name__}().")
        if learner is not None:
            estimator = as_model(learner).get_estimator(name == "e" or self.sample.binary)
            job_count = 1  # it may start its own threads, or not be thread-safe
        else:
            job_count = min(cpu_count(), len(self.folds))
            estimator = _DefaultPropensity() if name == "e" else _build_default_regressor(cpu_count() // job_count)
            if isinstance(X, pd.DataFrame):
                X = X.set_axis(range(X.shape[1]), axis="columns")  # LightGBM rejects names with JSON characters
        if isinstance(estimator, _DefaultPropensity) or hasattr(X, "toarray"):
            return self._predict_folds(name, estimator, X, job_count, Covariates.from_table(self.X))
        try:
            return self._predict_folds(name, estimator, X, job_count)
        except Exception:  # libraries reject text, missing values and column names with their own exception types
            covariates = Covariates.from_table(self.X)
            steps = _get_parameters(estimator).values()
            if covariates.categories and any(isinstance(step, ColumnTransformer) for step in steps):
                raise  # encoding reorders the columns, so it would select the wrong ones
            return self._predict_folds(name, estimator, X, job_count, covariates)

    def _predict_folds(
        self, name: str, estimator: Any, X: Any, job_count: int, covariates: Covariates | None = None
    ) -> Array:
        """Return out-of-fold predictions. With ``covariates``, each fit encodes and imputes from its own rows."""
        X = getattr(X, "iloc", X) if covariates is None else covariates.encode(self.X)
        target = self.sample.w if name == "e" else self.sample.y
        predictions = np.empty(len(target))

        def predict_fold(fold: int, train: Array, test: Array) -> None:
            if name in ("mu0", "mu1"):
                train = train[self.sample.w[train] == (name == "mu1")]
            X_train, X_test = X[train], X[test]
            if covariates is not None:
                encoder = Encoder(X_train, tuple(covariates.categories))
                X_train, X_test = encoder(X_train), encoder(X_test)
            model = _clone_with_seed(estimator, derive_seed(self.seed, name, fold))
            if hasattr(model, "predict_proba") and np.ptp(target[train]) == 0:
                model = DummyRegressor()  # classifiers reject a single class
            model.fit(X_train, target[train])
            predictions[test] = predict_mean(model, X_test)

        with threadpool_limits(1 if job_count > 1 else None, "blas"):
            parallel = Parallel(job_count, backend="threading")
            parallel(delayed(predict_fold)(fold, *indices) for fold, indices in enumerate(self.folds))
        return as_finite_array(f"The prediction of the learner for {name}", predictions, len(target))


def _build_default_regressor(thread_count: int) -> Any:
    execution = {"n_jobs": thread_count, "deterministic": True, "force_col_wise": True, "verbose": -1}
    return import_lightgbm().LGBMRegressor(num_leaves=64, learning_rate=0.05, n_estimators=100, **execution)


def _clone_with_seed(estimator: Any, seed: int) -> Any:
    """Clone ``estimator``, and set each ``random_state`` that would otherwise use NumPy's global generator."""
    estimator = clone(estimator, safe=False)
    parameters = _get_parameters(estimator)
    for key, value in parameters.items():
        prefix, _, parameter = key.rpartition("__")
        module = type(parameters.get(prefix, estimator)).__module__
        if parameter == "random_state" and value is None and not module.startswith(_FIXED_SEED_MODULES):
            estimator.set_params(**{key: seed})
    return estimator


def _get_parameters(estimator: Any) -> dict[str, Any]:
    return estimator.get_params() if hasattr(estimator, "get_params") else {}


class _DefaultPropensity(BaseEstimator):
    """Tuned logistic regression, or the treated fraction if the covariates pass a balance test.

    Without the test, tuning fits chance imbalance in a few percent of small randomized trials.
    """

    def fit(self, X: Array, w: Array) -> Self:
        self.model_ = (DummyRegressor() if _is_balanced(X, w) else build_linear(classifier=True)).fit(X, w)
        return self

    def predict(self, X: Array) -> Array:
        return predict_mean(self.model_, X)


def _is_balanced(X: Array, w: Array) -> bool:
    """Return whether the logistic score test, n_samples * R^2, retains the hypothesis that all slopes are 0."""
    if len(X) < _MIN_ROWS_PER_FEATURE * X.shape[1]:
        return False
    scaled = (X - X.mean(axis=0)) / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), np.inf)
    slopes, _, rank, _ = np.linalg.lstsq(scaled, w - w.mean(), rcond=None)
    return bool(rank == 0 or chdtrc(rank, len(X) * (scaled @ slopes).var() / w.var()) > _BALANCE_TEST_LEVEL)
