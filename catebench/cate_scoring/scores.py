"""The public scoring functions, and the squared losses and intervals that they return."""

from collections.abc import Hashable
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from catebench import pseudo
from catebench.cate_scoring import validation
from catebench.data.validation import require_aligned
from catebench.errors import UserError
from catebench.scoring import compute_standard_error
from catebench.types import Array, Nuisances, RowLosses, Sample

_BOOTSTRAP_BATCH_SIZE = 25


def compute_dr_pseudo_outcomes(
    X: ArrayLike,
    treatment: ArrayLike,
    y: ArrayLike,
    p: ArrayLike | None = None,
    learner: Any = None,
    control_outcome_learner: Any = None,
    treatment_outcome_learner: Any = None,
    n_folds: int = 5,
    p_clip_bounds: tuple[float, float] = (0.02, 0.98),
    random_state: int | None = None,
    groups: ArrayLike | None = None,
) -> Array:
    """Compute the cross-fitted doubly robust score of each row (Kennedy 2023).

    The score is mu1 - mu0 + w (y - mu1) / e - (1 - w) (y - mu0) / (1 - e). Its mean given the covariates is the
    effect, if either the outcome models or the propensity are right.

    Parameters
    ----------
    X : array-like or DataFrame of shape (n_samples, n_features)
        Covariates, passed to the learners unchanged.
    treatment, y : array-like of shape (n_samples,)
        The treatment (0/1, true/false or yes/no) and the outcome.
    p : float or array-like of shape (n_samples,), optional
        Known or out-of-fold propensities. By default they are cross-fitted with a tuned logistic regression, or
        set to the treated fraction if the covariates pass a balance test.
    learner : estimator, optional
        The outcome model of both arms. A classifier of a binary outcome gives its probabilities. By default
        ``LGBMRegressor(num_leaves=64, learning_rate=0.05, n_estimators=100)``.
    control_outcome_learner, treatment_outcome_learner : estimator, optional
        Separate outcome models for the arms, which override ``learner``. Pass both or neither.
    n_folds : int
        The number of cross-fitting folds, shuffled and stratified by treatment.
    p_clip_bounds : (float, float)
        Propensities, given or estimated, are clipped to this range. A warning counts the rows that it changes.
    random_state : int, optional
        Seeds the folds, and any learner that would otherwise be random.
    groups : array-like of shape (n_samples,), optional
        Group labels, such as customer ids. No group is split across folds.

    Returns
    -------
    ndarray of shape (n_samples,)
        The scores, which `dr_score` accepts through ``pseudo_outcome_col``.

    Raises
    ------
    UserError
        A ``ValueError`` that names the invalid argument.
    """
    learners = validation.resolve_arm_learners(learner, control_outcome_learner, treatment_outcome_learner)
    sample = validation.build_sample(X, treatment, y, p, groups)
    return _fit_dr_scores(X, sample, learners, n_folds, p_clip_bounds, validation.resolve_seed(random_state))


def dr_score(
    df: pd.DataFrame,
    X: ArrayLike | None = None,
    treatment_col: Hashable = "w",
    outcome_col: Hashable = "y",
    pseudo_outcome_col: Hashable | None = None,
    p: ArrayLike | None = None,
    learner: Any = None,
    control_outcome_learner: Any = None,
    treatment_outcome_learner: Any = None,
    n_folds: int = 5,
    p_clip_bounds: tuple[float, float] = (0.02, 0.98),
    return_ci: bool = False,
    n_bootstrap: int | None = 200,
    alpha: float = 0.05,
    random_state: int | None = None,
    groups: ArrayLike | None = None,
) -> pd.Series | pd.DataFrame:
    """Compute each model's DR loss (Kennedy 2023): the mean of (effect - DR score)^2. Lower is better.

    Parameters
    ----------
    df : DataFrame of shape (n_samples, n_columns)
        Each column that no ``*_col`` parameter names holds one model's held-out predictions of the effect.
    X : array-like or DataFrame of shape (n_samples, n_features), optional
        Covariates, passed to the learners unchanged. Required unless ``pseudo_outcome_col`` is given.
    treatment_col, outcome_col : str
        The columns of the treatment (0/1, true/false or yes/no) and of the outcome.
    pseudo_outcome_col : str, optional
        A column of scores from `compute_dr_pseudo_outcomes`. With it nothing is fitted.
    p : float or array-like of shape (n_samples,), optional
        Known or out-of-fold propensities. By default they are cross-fitted with a tuned logistic regression, or
        set to the treated fraction if the covariates pass a balance test.
    learner : estimator, optional
        The outcome model of both arms. A classifier of a binary outcome gives its probabilities. By default
        ``LGBMRegressor(num_leaves=64, learning_rate=0.05, n_estimators=100)``.
    control_outcome_learner, treatment_outcome_learner : estimator, optional
        Separate outcome models for the arms, which override ``learner``. Pass both or neither.
    n_folds : int
        The number of cross-fitting folds, shuffled and stratified by treatment.
    p_clip_bounds : (float, float)
        Propensities, given or estimated, are clipped to this range. A warning counts the rows that it changes.
    return_ci : bool
        Whether to add standard errors and normal intervals.
    n_bootstrap : int or None
        The number of half-sample draws for the standard error. None uses their limit, sd / sqrt(n_samples).
    alpha : float
        The confidence level is 1 - alpha.
    random_state : int, optional
        Seeds the folds, the draws, and any learner that would otherwise be random.
    groups : array-like of shape (n_samples,), optional
        Group labels, such as customer ids. No group is split across folds.
        The bootstrap resamples rows; with ``n_bootstrap=None`` the standard error is cluster-robust.

    Returns
    -------
    Series or DataFrame
        Each model's loss, named ``dr_loss``. With ``return_ci``, a table indexed by ``model``, with that column,
        ``se``, ``ci_lower`` and ``ci_upper``.

    Raises
    ------
    UserError
        A ``ValueError`` that names the invalid argument.

    Examples
    --------
    >>> df = pd.DataFrame({"phi": [4, 2, 0, -2], "ranked": [3, 2, 0, -1], "constant": 1})
    >>> dr_score(df, pseudo_outcome_col="phi").to_dict()
    {'ranked': 0.5, 'constant': 5.0}
    """
    validation.validate_interval_options(return_ci, n_bootstrap, alpha)
    seed = validation.resolve_seed(random_state)
    roles = {"treatment_col": treatment_col, "outcome_col": outcome_col}
    if pseudo_outcome_col is not None:
        predictions = validation.read_predictions(df, precomputed=True, **roles, pseudo_outcome_col=pseudo_outcome_col)
        validation.warn_unused(
            "pseudo_outcome_col",
            X=X,
            p=p,
            learner=learner,
            control_outcome_learner=control_outcome_learner,
            treatment_outcome_learner=treatment_outcome_learner,
        )
        require_aligned(df=df, groups=groups)
        scores, clusters = (
            validation.read_numeric_column(df[pseudo_outcome_col]),
            validation.encode_groups(groups, len(df)),
        )
    else:
        predictions = validation.read_predictions(df, precomputed=False, **roles)
        learners = validation.resolve_arm_learners(learner, control_outcome_learner, treatment_outcome_learner)
        sample = validation.read_sample(df, X, treatment_col, outcome_col, p, groups)
        scores, clusters = _fit_dr_scores(X, sample, learners, n_folds, p_clip_bounds, seed), sample.clusters
    return _summarize_losses("dr_loss", predictions, scores, 1.0, return_ci, n_bootstrap, alpha, seed, clusters)


def plug_in_t_score(
    df: pd.DataFrame,
    X: ArrayLike,
    treatment_col: Hashable = "w",
    outcome_col: Hashable = "y",
    learner: Any = None,
    control_outcome_learner: Any = None,
    treatment_outcome_learner: Any = None,
    n_folds: int = 5,
    return_ci: bool = False,
    n_bootstrap: int | None = 200,
    alpha: float = 0.05,
    random_state: int | None = None,
) -> pd.Series | pd.DataFrame:
    """Compute each model's T plug-in loss: the mean of (effect - (mu1 - mu0))^2, cross-fitted. Lower is better.

    It needs no propensity, but favors models that resemble the T-learner it is built from.

    Parameters
    ----------
    df : DataFrame of shape (n_samples, n_columns)
        Each column that no ``*_col`` parameter names holds one model's held-out predictions of the effect.
    X : array-like or DataFrame of shape (n_samples, n_features)
        Covariates, passed to the learners unchanged.
    treatment_col, outcome_col : str
        The columns of the treatment (0/1, true/false or yes/no) and of the outcome.
    learner : estimator, optional
        The outcome model of both arms. A classifier of a binary outcome gives its probabilities. By default
        ``LGBMRegressor(num_leaves=64, learning_rate=0.05, n_estimators=100)``.
    control_outcome_learner, treatment_outcome_learner : estimator, optional
        Separate outcome models for the arms, which override ``learner``. Pass both or neither.
    n_folds : int
        The number of cross-fitting folds, shuffled and stratified by treatment.
    return_ci : bool
        Whether to add standard errors and normal intervals.
    n_bootstrap : int or None
        The number of half-sample draws for the standard error. None uses their limit, sd / sqrt(n_samples).
    alpha : float
        The confidence level is 1 - alpha.
    random_state : int, optional
        Seeds the folds, the draws, and any learner that would otherwise be random.

    Returns
    -------
    Series or DataFrame
        Each model's loss, named ``plug_in_t_loss``. With ``return_ci``, a table indexed by ``model``, with that column,
        ``se``, ``ci_lower`` and ``ci_upper``.

    Raises
    ------
    UserError
        A ``ValueError`` that names the invalid argument.
    """
    validation.validate_interval_options(return_ci, n_bootstrap, alpha)
    seed = validation.resolve_seed(random_state)
    roles = {"treatment_col": treatment_col, "outcome_col": outcome_col}
    predictions = validation.read_predictions(df, precomputed=False, **roles)
    learners = validation.resolve_arm_learners(learner, control_outcome_learner, treatment_outcome_learner)
    nuisances = _fit_nuisances(X, validation.read_sample(df, X, treatment_col, outcome_col), learners, n_folds, seed)
    target = nuisances.mu1 - nuisances.mu0
    return _summarize_losses("plug_in_t_loss", predictions, target, 1.0, return_ci, n_bootstrap, alpha, seed)


def rlearner_score(
    df: pd.DataFrame,
    X: ArrayLike | None = None,
    treatment_col: Hashable = "w",
    outcome_col: Hashable = "y",
    y_residual_col: Hashable | None = None,
    w_residual_col: Hashable | None = None,
    outcome_learner: Any = None,
    propensity_learner: Any = None,
    n_folds: int = 5,
    return_ci: bool = False,
    n_bootstrap: int | None = 200,
    alpha: float = 0.05,
    random_state: int | None = None,
) -> pd.Series | pd.DataFrame:
    """Compute each model's R-loss (Nie and Wager 2021): the mean of ((y - m) - (w - e) effect)^2. Lower is better.

    Parameters
    ----------
    df : DataFrame of shape (n_samples, n_columns)
        Each column that no ``*_col`` parameter names holds one model's held-out predictions of the effect.
    X : array-like or DataFrame of shape (n_samples, n_features), optional
        Covariates, passed to the learners unchanged. Required unless the residuals are given.
    treatment_col, outcome_col : str
        The columns of the treatment (0/1, true/false or yes/no) and of the outcome.
    y_residual_col, w_residual_col : str, optional
        Columns of out-of-fold y - m and w - e. Pass both or neither. With them nothing is fitted.
    outcome_learner : estimator, optional
        The model of m = E[y | x]. A classifier of a binary outcome gives its probabilities. By default
        ``LGBMRegressor(num_leaves=64, learning_rate=0.05, n_estimators=100)``.
    propensity_learner : estimator, optional
        The model of e = P(w = 1 | x): a classifier, or an estimator whose ``predict`` returns probabilities.
        By default that of `dr_score`. Its predictions are clipped to [0.001, 0.999].
    n_folds : int
        The number of cross-fitting folds, shuffled and stratified by treatment.
    return_ci : bool
        Whether to add standard errors and normal intervals.
    n_bootstrap : int or None
        The number of half-sample draws for the standard error. None uses their limit, sd / sqrt(n_samples).
    alpha : float
        The confidence level is 1 - alpha.
    random_state : int, optional
        Seeds the folds, the draws, and any learner that would otherwise be random.

    Returns
    -------
    Series or DataFrame
        Each model's loss, named ``r_loss``. With ``return_ci``, a table indexed by ``model``, with that column,
        ``se``, ``ci_lower`` and ``ci_upper``.

    Raises
    ------
    UserError
        A ``ValueError`` that names the invalid argument.
    """
    validation.validate_interval_options(return_ci, n_bootstrap, alpha)
    seed = validation.resolve_seed(random_state)
    roles = {"treatment_col": treatment_col, "outcome_col": outcome_col}
    residual_roles = {"y_residual_col": y_residual_col, "w_residual_col": w_residual_col}
    if validation.has_both_arguments(**residual_roles):
        predictions = validation.read_predictions(df, precomputed=True, **roles, **residual_roles)
        validation.warn_unused(
            "residual columns", X=X, outcome_learner=outcome_learner, propensity_learner=propensity_learner
        )
        y_residual, w_residual = (validation.read_numeric_column(df[name]) for name in residual_roles.values())
        if (maximum := np.abs(w_residual).max()) > 2:  # a linear model of e can exceed 1, but not by this much
            raise UserError(f"w_residual_col must hold w - e, but reaches {maximum:g}. Are the two columns swapped?")
    else:
        predictions = validation.read_predictions(df, precomputed=False, **roles)
        sample = validation.read_sample(df, X, treatment_col, outcome_col)
        nuisances = _fit_nuisances(X, sample, {"m": outcome_learner, "e": propensity_learner}, n_folds, seed)
        y_residual, w_residual = sample.y - nuisances.m, sample.w - nuisances.e
    return _summarize_losses("r_loss", predictions, y_residual, w_residual, return_ci, n_bootstrap, alpha, seed)


def _fit_nuisances(X: Any, sample: Sample, learners: dict[str, Any], n_folds: int, seed: int) -> Nuisances:
    from catebench.cate_scoring.cross_fitting import fit_nuisances  # precomputed columns need no scikit-learn import

    return fit_nuisances(X, sample, learners, n_folds, seed)


def _fit_dr_scores(X: Any, sample: Sample, learners: dict[str, Any], n_folds: int, bounds: Any, seed: int) -> Array:
    low, high = validation.validate_clip_bounds(bounds)
    supplied = sample.propensity
    nuisances = _fit_nuisances(X, sample, learners | {"e": None} if supplied is None else learners, n_folds, seed)
    unclipped = nuisances.e if supplied is None else supplied
    e = unclipped.clip(low, high)
    if clipped_count := np.count_nonzero(e != unclipped):
        source = "estimated" if supplied is None else "supplied"
        validation.warn_caller(
            f"{clipped_count} of {len(e)} {source} propensities were clipped to p_clip_bounds=({low:g}, {high:g})."
        )
    if zero_count := np.count_nonzero(np.abs(e - (1 - sample.w)) < 1e-12):
        raise UserError(f"{zero_count} rows have a probability of 0 for their observed arm. Narrow p_clip_bounds.")
    return pseudo.doubly_robust(sample, nuisances.mu0, nuisances.mu1, e)


def _summarize_losses(
    name: str,
    predictions: validation.Predictions,
    target: Array,
    slope: Array | float,
    return_ci: bool,
    n_bootstrap: int | None,
    alpha: float,
    seed: int,
    clusters: Array | None = None,
) -> pd.Series | pd.DataFrame:
    """Average (target - slope * effect)^2 for each model, with normal intervals if ``return_ci`` is set."""
    models, effects = predictions
    row_losses = ((target - slope * effect) ** 2 for effect in effects)  # one model at a time fits the CPU cache
    if not return_ci:
        return pd.Series([losses.mean() for losses in row_losses], models, name=name)
    if n_bootstrap is None:
        design = Sample(np.empty((len(target), 0)), target, target, clusters=clusters)
        loss, se = np.array([(losses.mean(), compute_standard_error(losses, design)) for losses in row_losses]).T
    else:
        if clusters is not None and clusters.max() + 1 < len(clusters):
            validation.warn_caller(
                "The bootstrap resamples rows, not groups, so the intervals are too narrow if a group's rows are "
                "correlated. Pass n_bootstrap=None for cluster-robust standard errors."
            )
        stacked = np.fromiter(row_losses, (float, len(target)), len(models))
        loss, se = stacked.mean(axis=1), _bootstrap_standard_error(stacked, n_bootstrap, seed)
    half_width = -NormalDist().inv_cdf(alpha / 2) * se
    columns = {name: loss, "se": se, "ci_lower": loss - half_width, "ci_upper": loss + half_width}
    return pd.DataFrame(columns, pd.Index(list(models), name="model", tupleize_cols=False))


def _bootstrap_standard_error(row_losses: RowLosses, n_bootstrap: int, seed: int) -> Array:
    """Compute the standard deviation of each model's mean loss over half-samples drawn without replacement."""
    generator, row_count = np.random.default_rng(seed), row_losses.shape[1]
    totals = []
    for start in range(0, n_bootstrap, _BOOTSTRAP_BATCH_SIZE):
        masks = np.zeros((min(_BOOTSTRAP_BATCH_SIZE, n_bootstrap - start), row_count))
        for mask in masks:
            mask[generator.choice(row_count, row_count // 2, replace=False)] = 1
        totals.append(masks @ row_losses.T)
    return np.vstack(totals).std(axis=0, ddof=1) / (row_count // 2)
