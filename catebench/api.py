"""Run and load studies from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from catebench.config.compose import compose_study
from catebench.config.sweep import extract_output_directory
from catebench.data.covariates import as_pandas
from catebench.data.validation import as_finite_array, as_sample, require_aligned
from catebench.errors import UserError
from catebench.learners.adapters.instances import is_fitted, predict_fitted, predict_out_of_fold
from catebench.nuisances.cross_fitting import assign_folds
from catebench.parameters import Folds, validate_parameter
from catebench.report.files import remove_report
from catebench.results import Results
from catebench.runner.run import run_in_memory, run_study
from catebench.runner.run_options import CACHE_LIMIT, RunOptions, parse_size
from catebench.seeds import derive_seed
from catebench.storage.merge import merge_results
from catebench.storage.study_directory import lock_directory, read_original_results, read_results
from catebench.types import Draw, Provenance

PathLike = str | Path


def run(
    overrides: Sequence[str] = (),
    *,
    data: Any = None,
    rerun: PathLike | None = None,
    out: PathLike | None = None,
    cache: PathLike | None = "outputs/cache",
    cache_limit: str = CACHE_LIMIT,
    jobs: int | None = None,
    scheduler: str | None = None,
    fit_timeout: float | None = None,
    config_dir: PathLike | Sequence[PathLike] = (),
    plugins: PathLike | Sequence[PathLike] = (),
    report: bool = True,
    debug: bool = False,
) -> Results:
    """Run a study, as the command does.

    Parameters
    ----------
    overrides : list of str
        Hydra overrides, such as ``["learner=s,t", "metric=dr,r"]``.
    data : DataFrame, optional
        A table to use instead of ``data=file data.path=...``. The other ``data`` keys assign its columns' roles.
    rerun : path, optional
        A ``study.yaml`` to run again. The overrides extend it.
    out : path, optional
        The output directory: new, empty, or containing the same study. Default ``outputs/DATE/TIME``.
    cache : path or None
        The cache directory. None disables the cache.
    cache_limit : str
        A size such as ``"500MB"``. After the study, the least recently used entries are evicted down to it.
    jobs : int, optional
        The number of worker processes. Default one per core; 0 fits in this process.
    scheduler : str, optional
        The address of a Dask scheduler, whose workers run the fits.
    fit_timeout : float, optional
        Seconds after which a fit, including all its folds, is killed and recorded as failed.
    config_dir, plugins : path or list of paths
        YAML config directories, and modules or files that register components.
    report : bool
        Whether to write ``report.html`` and ``figures/`` beside the tables.
    debug : bool
        Fit in this process, and raise the first error.

    Returns
    -------
    Results
        The study's tables and output directory.

    Raises
    ------
    UserError
        If the overrides, a config or the data are invalid. A failed fit is recorded in ``failures`` instead.
    """
    if isinstance(overrides, str):
        raise UserError(f"Pass the overrides as a list, such as {overrides.split()}.")
    overrides, hydra_out = extract_output_directory(list(overrides))
    if not isinstance(data := as_pandas(data), pd.DataFrame | None):
        raise UserError(
            f"data must be a pandas, polars or Arrow table, not {type(data).__name__}. For a file, use data.path=."
        )
    limit = parse_size(cache_limit)
    options = RunOptions(_as_path(out or hydra_out), _as_path(cache), jobs, debug, fit_timeout, scheduler, limit)
    directories = [Path(directory) for directory in _as_list(config_dir)]
    study = compose_study(overrides, directories, _as_list(plugins), table=data, record=_as_path(rerun))
    if rerun is not None:
        read_original_results(Path(rerun))  # rejects corrupt tables
    results = Results(**vars(run_study(study, options)), cache=options.cache)
    assert results.folder is not None
    with lock_directory(results.folder):
        remove_report(results.folder)
        if report:
            results.report()
    return results


def compare(
    predictions: Any,
    X: Any,
    w: Any,
    y: Any,
    *,
    propensity: Any = None,
    weights: Any = None,
    clusters: Any = None,
    control: Any = None,
    metrics: Sequence[str] = ("dr", "r", "recommended"),
    nuisance: str = "auto",
    folds: int = 5,
    replicates: int = 3,
    seed: int = 0,
    overrides: Sequence[str] = (),
    jobs: int | None = None,
) -> Results:
    """Compare CATE estimators or predictions from any library. Nothing is written to disk.

    Unfitted estimators are cross-fitted. Fitted ones and predictions must come from a fit on other rows.

    Parameters
    ----------
    predictions : mapping of str to estimator or array-like, DataFrame, or array-like of shape (n_rows, n_models)
        For each model, its predicted effect for each row, or an estimator: catebench's, EconML's, causalml's, or a
        class with ``fit(X, w, y)`` and ``predict(X)``. Estimators are copied, and never modified.
    X : array-like or DataFrame of shape (n_rows, n_covariates)
        Covariates, which may contain text and missing values.
    w, y : array-like of shape (n_rows,)
        The treatment (0/1, true/false or yes/no) and the outcome.
    propensity : float or array-like of shape (n_rows,), optional
        The known probability of treatment, as in a trial. It is used as given, and none is fitted.
    weights, clusters : array-like of shape (n_rows,), optional
        Row weights, and cluster labels for rows that are not independent.
    control : optional
        The control arm's label, where ``w`` is coded in another way.
    metrics, nuisance
        Options of those config groups.
    folds : int
        The number of folds on which all unfitted estimators are cross-fitted, once and in this process.
    replicates, seed : int
        The nuisances are cross-fitted ``replicates`` times, on the folds of seeds from ``seed``.
    overrides : list of str
        Further overrides, such as ``["nuisance.clip=0.05"]``.
    jobs : int, optional
        As for `run`.

    Returns
    -------
    Results
        Print it for the verdict in words. The tables are ``verdict``, ``claims`` and ``diagnostics``.
    """
    columns = _get_prediction_columns(predictions)
    estimators = {name: value for name, value in columns.items() if hasattr(value, "fit")}
    unfitted = {name: estimator for name, estimator in estimators.items() if not is_fitted(name, estimator)}
    arrays = {f"predictions[{name!r}]": values for name, values in columns.items() if name not in estimators}
    require_aligned(X=X, w=w, y=y, **arrays)
    sample, _ = as_sample(X, w, y, weights=weights, clusters=clusters, propensity=propensity, control=control)
    fold_count = validate_parameter("folds", folds, Folds)
    fold_of_row = assign_folds(sample, fold_count, derive_seed(seed, "folds")) if unfitted else None
    effects = {}
    for name, values in columns.items():
        if fold_of_row is not None and name in unfitted:
            values = predict_out_of_fold(name, values, sample, fold_of_row, seed)
        elif name in estimators:
            values = predict_fitted(values, X, sample.propensity)
        effects[name] = as_finite_array(f"predictions[{name!r}]", values, len(sample))
    keys = [f"metric={','.join(_as_list(metrics))}", f"nuisance={nuisance}", f"replicates={replicates}", f"seed={seed}"]
    roles = ["data.treatment=w", "data.outcome=y", "data.covariates=[X]"]
    draw = Draw(
        sample,
        unit="arrays",
        predictions=effects,
        provenance=Provenance().apply_index(X),
        prediction_folds=fold_of_row,
        cross_fitted_names=tuple(unfitted),
    )
    study = compose_study([*roles, *keys, *overrides], table=draw)
    return Results(**vars(run_in_memory(study, RunOptions(jobs=jobs))))


def load(folder: PathLike | Iterable[PathLike]) -> Results:
    """Load a finished study, or merge several. No code from their directories is executed.

    Parameters
    ----------
    folder : path or list of paths
        The study's output directory. Several studies on the same pool are merged in memory, with their summaries
        recomputed and a repeated trial counted once.

    Returns
    -------
    Results

    Raises
    ------
    UserError
        If a directory holds no intact study, or the studies conflict.
    """
    directories = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    if not directories:
        raise UserError("folder is an empty list. Pass the output directory of at least one study.")
    studies = [read_results(Path(directory)) for directory in directories]
    return Results(**vars(merge_results(studies) if studies[1:] else studies[0]))


def _get_prediction_columns(predictions: Any) -> dict[str, Any]:
    if hasattr(predictions, "fit") and not isinstance(predictions, pd.DataFrame | pd.Series):
        predictions = {"model": predictions}
    if isinstance(predictions, list | tuple) and any(hasattr(value, "fit") for value in predictions):
        predictions = {f"model_{index}": value for index, value in enumerate(predictions)}
    original, predictions = predictions, as_pandas(predictions)
    if isinstance(predictions, pd.Series):
        predictions = predictions.to_frame("model" if predictions.name is None else predictions.name)
    if not isinstance(predictions, Mapping | pd.DataFrame):
        array = np.asarray(predictions)
        predictions = {f"model_{index}": column for index, column in enumerate(array.reshape(len(array), -1).T)}
    columns = {str(name): values for name, values in predictions.items()}
    if isinstance(predictions, pd.DataFrame) and not hasattr(original, "iloc"):  # it has no index to align
        columns = {name: values.to_numpy() for name, values in columns.items()}
    names = [str(name) for name, _ in predictions.items()]
    if not 0 < len(columns) == len(names):
        raise UserError(f"predictions must contain at least one model, with unique names; got {names}.")
    return columns


def _as_list(value: Any) -> Sequence[Any]:
    return [value] if isinstance(value, str | Path) else value


def _as_path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)
