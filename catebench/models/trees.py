"""Tree models: LightGBM, XGBoost and a single regression tree.

Only the parameters in these signatures can be set. The libraries have others that write files or open connections,
which a shared config must not reach.
"""

import sys
from typing import Annotated, Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.tree import DecisionTreeRegressor

from catebench.errors import UserError
from catebench.models.model import import_extra
from catebench.models.preprocessing import StandardizedRegressor, find_inlier_ranges
from catebench.parameters import Count, Fraction, NonNegative, Positive, Range, Seed
from catebench.registry import models
from catebench.types import Array

Leaves = Annotated[int, Range(2, 131_072)]
Bins = Annotated[int, Range(2, 65_535)]
Depth = Annotated[int, Range(-1, 1000)]
TrainingRows = tuple[Array, Array, Array | None]
"""Covariates, a target, and any weights."""

# One thread, and no timing test to choose a layout: the same trees on every run.
_FIXED_PARAMETERS = {"num_threads": 1, "deterministic": True, "force_col_wise": True, "verbosity": -1}
_EARLY_STOPPING_ROUNDS = 10


@models.register("boosting")
def build_boosting(
    classifier: bool = False,
    *,
    n_estimators: Count = 100,
    learning_rate: Positive = 0.1,
    num_leaves: Leaves | None = None,
    max_depth: Depth = -1,
    min_child_samples: Count = 20,
    extra_trees: bool = True,
    max_bin: Bins | None = None,
    random_state: Seed | None = None,
) -> Any:
    """Gradient-boosted trees for noisy targets: LightGBM with random split points, and trees sized to the rows."""
    return build_lightgbm(
        classifier,
        n_estimators=n_estimators,
        learning_rate=learning_rate,
        num_leaves=num_leaves,
        max_depth=max_depth,
        min_child_samples=min_child_samples,
        extra_trees=extra_trees,
        max_bin=max_bin,
        random_state=random_state,
    ).set_params(scale_leaf_size=True)


@models.register("lightgbm")
def build_lightgbm(
    classifier: bool = False,
    *,
    n_estimators: Count = 100,
    learning_rate: Positive = 0.1,
    num_leaves: Leaves | None = 31,
    max_depth: Depth = -1,
    min_child_samples: Count = 20,
    subsample: Fraction = 1.0,
    colsample_bytree: Fraction = 1.0,
    reg_alpha: NonNegative = 0.0,
    reg_lambda: NonNegative = 0.0,
    extra_trees: bool = False,
    max_bin: Bins | None = 255,
    random_state: Seed | None = None,
) -> Any:
    """Gradient-boosted trees: LightGBM, with its default parameters."""
    import_lightgbm()
    params = {
        "learning_rate": learning_rate,
        "num_leaves": num_leaves,
        "max_depth": max_depth,
        "min_data_in_leaf": min_child_samples,
        "bagging_fraction": subsample,
        "bagging_freq": int(subsample < 1),
        "feature_fraction": colsample_bytree,
        "lambda_l1": reg_alpha,
        "lambda_l2": reg_lambda,
        "extra_trees": extra_trees,
        "max_bin": max_bin,
    }
    return (TreeClassifier if classifier else TreeRegressor)(params, n_estimators, random_state)


@models.register("forest")
def build_forest(
    *,
    n_estimators: Count = 50,
    num_leaves: Leaves = 255,
    max_depth: Depth = -1,
    min_child_samples: Count = 10,
    subsample: Annotated[float, Range(above=0, below=1)] = 0.5,
    colsample_bynode: Fraction = 1.0,
    max_bin: Bins = 63,
    random_state: Seed | None = None,
) -> Any:
    """A random forest on binned covariates: LightGBM's random-forest mode."""
    import_lightgbm()
    params = {
        "boosting": "rf",
        "num_leaves": num_leaves,
        "max_depth": max_depth,
        "min_data_in_leaf": min_child_samples,
        "bagging_fraction": subsample,
        "bagging_freq": 1,
        "feature_fraction_bynode": colsample_bynode,
        "max_bin": max_bin,
    }
    # No classifier: in this mode LightGBM averages one-step logits, while leaf means are already probabilities.
    return TreeRegressor(params, n_estimators, random_state, scale_leaf_size=True)


def import_lightgbm() -> Any:
    """Import LightGBM, or raise `UserError` if the system has no OpenMP library for it."""
    try:
        import lightgbm
    except OSError as error:
        remedy = "brew install libomp" if sys.platform == "darwin" else "apt-get install libgomp1"
        raise UserError(f"LightGBM needs the system's OpenMP library. Install it with `{remedy}`. ({error})") from error
    return lightgbm


def _compute_tree_sizes(row_count: int) -> dict[str, int]:
    """Compute a null ``num_leaves`` and ``max_bin``. They reach LightGBM's defaults near 25,000 rows."""
    leaf_count = int(np.clip(np.sqrt(row_count) / 5, 4, 31))
    return {"num_leaves": leaf_count, "max_bin": max(63, 8 * leaf_count + 7)}


class _LightGBMEstimator(BaseEstimator):
    objective: str

    def __init__(
        self,
        params: dict[str, Any],
        n_estimators: int = 100,
        random_state: int | None = None,
        scale_leaf_size: bool = False,
    ) -> None:
        self.params = params
        self.n_estimators = n_estimators
        self.random_state = random_state
        self.scale_leaf_size = scale_leaf_size

    def fit(
        self, X: Array, y: Array, sample_weight: Array | None = None, early_stopping_rows: TrainingRows | None = None
    ) -> Self:
        """Grow the trees. With ``early_stopping_rows``, stop once they no longer help on those held-out rows."""
        lightgbm = import_lightgbm()
        # Centered, because LightGBM keeps labels as float32, and because a forest's unsplit tree predicts 0.
        self.offset_ = float(np.average(y, weights=sample_weight)) if self.objective == "regression" else 0.0
        params: dict[str, Any] = (
            self.params | _FIXED_PARAMETERS | {"objective": self.objective, "seed": self.random_state or 0}
        )
        params |= {key: size for key, size in _compute_tree_sizes(len(y)).items() if params[key] is None}
        if params.get("boosting") == "rf" and len(y) < max(2 * params["min_data_in_leaf"], 20):
            params["bagging_fraction"] = 1 - 1e-9  # a bag drawn from so few rows can be empty, and predicts NaN
        if self.scale_leaf_size and sample_weight is not None:
            # LightGBM counts a leaf's rows by their fraction of the weight, so one heavy row could fill a leaf. Scaling
            # by Kish's whole design effect would underfit a target with little noise.
            design_effect = np.mean(sample_weight**2) / np.mean(sample_weight) ** 2
            params["min_data_in_leaf"] = round(params["min_data_in_leaf"] * np.sqrt(design_effect))
        self.inlier_ranges_ = None
        if params.get("extra_trees"):
            self.inlier_ranges_ = find_inlier_ranges(X)
            params["max_bin"] += 1  # the empty bin of `_shift_below_zero`
        dataset = lightgbm.Dataset(self._shift_below_zero(X), y - self.offset_, weight=sample_weight, params=params)
        # On small samples, the callbacks of `lightgbm.train` cost up to a tenth of the fit.
        self.booster_ = lightgbm.Booster(params, dataset)
        if early_stopping_rows is None:
            for _ in range(self.n_estimators):
                self.booster_.update()
        else:
            self._grow_with_early_stopping(dataset, *early_stopping_rows)
        return self

    def _grow_with_early_stopping(self, dataset: Any, X: Array, y: Array, weights: Array | None) -> None:
        """Add trees until the loss on the held-out rows stops falling. Predictions use ``best_iteration`` of them."""
        booster, best_loss = self.booster_, np.inf
        held_out = dataset.create_valid(self._shift_below_zero(X), y - self.offset_, weights, params=dataset.params)
        booster.add_valid(held_out, "held_out")
        for round_count in range(1, self.n_estimators + 1):
            booster.update()
            if (loss := booster.eval_valid()[0].metric_value) < best_loss or round_count == 1:
                booster.best_iteration, best_loss = round_count, loss
            elif round_count - booster.best_iteration >= _EARLY_STOPPING_ROUNDS:
                break

    def _shift_below_zero(self, X: Array) -> Array:
        """Make every value negative, so that ``extra_trees`` can draw every threshold.

        LightGBM draws among all thresholds of a column but the last (``BeforeNumerical`` in feature_histogram.hpp), and
        always keeps a bin for zero (``FindBinWithZeroAsOneBin`` in bin.cpp). Above a negative column that bin is empty,
        so the threshold that is never drawn separates nothing.
        """
        if self.inlier_ranges_ is None:
            return X
        low, high = self.inlier_ranges_
        width = np.where(high > low, high - low, 1.0)
        shifted = X - low
        shifted /= width
        shifted -= 3
        return shifted.clip(-4, -1, out=shifted)  # outliers stay one range beyond the inliers

    def _predict_mean(self, X: Array) -> Array:
        return self.booster_.predict(self._shift_below_zero(X), num_threads=1) + self.offset_


class TreeRegressor(RegressorMixin, _LightGBMEstimator):
    """LightGBM under squared error."""

    objective = "regression"

    def predict(self, X: Array) -> Array:
        """Predict the mean."""
        return self._predict_mean(X)


class TreeClassifier(ClassifierMixin, _LightGBMEstimator):
    """LightGBM under log loss, for targets that are 0 or 1."""

    objective = "binary"

    def predict_proba(self, X: Array) -> Array:
        """Predict the probabilities of 0 and 1, of shape (rows, 2)."""
        probability = self._predict_mean(X)
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Array) -> Array:
        """Predict the more likely class."""
        return (self._predict_mean(X) > 0.5).astype(int)


@models.register("xgboost")
def build_xgboost(
    classifier: bool = False,
    *,
    n_estimators: Count = 100,
    learning_rate: Positive = 0.3,
    max_depth: Annotated[int, Range(1, 1000)] = 6,
    min_child_weight: NonNegative = 1.0,
    gamma: NonNegative = 0.0,
    subsample: Fraction = 1.0,
    colsample_bytree: Fraction = 1.0,
    reg_alpha: NonNegative = 0.0,
    reg_lambda: NonNegative = 1.0,
    max_bin: Bins = 256,
    random_state: Seed | None = None,
) -> Any:
    """Gradient-boosted trees: XGBoost, with its default parameters. Needs the extra xgboost."""
    library = import_extra("xgboost")
    return (library.XGBClassifier if classifier else library.XGBRegressor)(
        n_estimators=n_estimators,
        learning_rate=learning_rate,
        max_depth=max_depth,
        min_child_weight=min_child_weight,
        gamma=gamma,
        subsample=subsample,
        colsample_bytree=colsample_bytree,
        reg_alpha=reg_alpha,
        reg_lambda=reg_lambda,
        max_bin=max_bin,
        random_state=random_state,
        n_jobs=1,
    )


@models.register("tree")
def build_tree(*, max_depth: Count | None = 6, min_samples_leaf: Count = 20, random_state: Seed | None = None) -> Any:
    """One regression tree (CART)."""
    # Standardized, because scikit-learn's trees round covariates to float32 and take tiny differences for ties.
    return StandardizedRegressor(
        DecisionTreeRegressor(max_depth=max_depth, min_samples_leaf=min_samples_leaf, random_state=random_state)
    )
