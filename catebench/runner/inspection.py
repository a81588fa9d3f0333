"""Rebuild one trial of a finished study, as labeled arrays."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from catebench.errors import TaskFailure, UserError, make_unknown_name_error
from catebench.evaluation.selection import ScoredTrial
from catebench.evaluation.tables import TableCollector
from catebench.runner.cache import PredictionCache
from catebench.runner.components import ComponentFactory, get_library_versions
from catebench.runner.executors import InProcessExecutor
from catebench.runner.planner import TrialPlan
from catebench.runner.refit import require_recorded_data, restore_study
from catebench.runner.scheduler import Scheduler
from catebench.runner.trials import make_trial
from catebench.storage.differences import list_differences
from catebench.storage.files import as_stored
from catebench.storage.provenance import list_version_differences, make_record
from catebench.storage.study_directory import StudyResults
from catebench.study import Scoring, Study
from catebench.types import Effects, Nuisances, Sample, Truth


@dataclass(frozen=True, eq=False)
class TrialData:
    """The arrays of one trial. They are read-only.

    Attributes
    ----------
    data : str
    seed : int
    train, validation : Sample
        Metrics score ``validation``. Under cross-validation it has all the rows, and ``train`` has none.
    test : Sample or None
    truth : dict of str to Truth
        By sample: ``train``, ``validation`` and ``test``. Empty if the data have no true effect.
    rows : dict of str to ndarray
        By sample, the index of each row in the draw, after any rows were dropped. A simulator's test rows are a draw
        of their own.
    folds : ndarray of shape (validation rows,) or None
        Under cross-validation, the fold whose model predicted each row.
    candidates : list of str
        The labels of the fitted candidates.
    effects : ndarray of shape (candidates, validation rows)
        Their predictions, as a metric receives them.
    test_effects : ndarray of shape (candidates, test rows) or None
    nuisances : dict of str to Nuisances
        On the validation rows, by metric: ``dr``, or ``dr/linear`` if the metric has several nuisance options.
    arguments : dict of str to dict
        By metric, its keyword arguments: its parameters, and any of ``seed``, ``truth`` and ``outcomes``.
    failures : dict of str to str
        The reason for each candidate, or metric's nuisances, that failed or was skipped.
    differences : list of str
        How this trial differs from the study's tables. Empty if it reproduces them.
    """

    data: str
    seed: int
    train: Sample
    validation: Sample
    test: Sample | None
    truth: dict[str, Truth]
    rows: dict[str, Any]
    folds: Any
    candidates: list[str]
    effects: Effects
    test_effects: Effects | None
    nuisances: dict[str, Nuisances]
    arguments: dict[str, dict[str, Any]]
    failures: dict[str, str]
    differences: list[str]

    @property
    def predictions(self) -> pd.DataFrame:
        """The predicted effects on the validation rows, with one column for each candidate."""
        return pd.DataFrame(self.effects.T, index=self.rows["validation"], columns=self.candidates)

    @property
    def test_predictions(self) -> pd.DataFrame | None:
        """The predicted effects on the test rows, with one column for each candidate."""
        if self.test_effects is None:
            return None
        return pd.DataFrame(self.test_effects.T, index=self.rows["test"], columns=self.candidates)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(rows):,} {name}" for name, rows in self.rows.items())
        return (
            f"TrialData(data={self.data!r}, seed={self.seed}: {sizes} rows; {len(self.candidates)} candidates; "
            f"nuisances of {list(self.nuisances)})"
        )


def rebuild_trial(
    results: StudyResults, label: str | None, seed: int | None, table: Any, cache: Path | None, plugins: Any
) -> TrialData:
    """Draw a trial again, take its fits from ``cache`` or fit them, and compare it with the stored tables."""
    label, seed = _select_trial(results, label, seed)
    sources = results.get_sources(label, seed)
    study, *others = (restore_study(source, label, table, plugins) for source in sources)
    selectors = {selector.labels: selector for item in (study, *others) for selector in item.scenarios[0].selectors}
    scenario = replace(study.scenarios[0], selectors=tuple(selectors.values()))
    study = replace(study, scenarios=(scenario,), seeds=(seed,))
    with threadpool_limits(1):
        trial = make_trial(study, scenario, seed)
        require_recorded_data(sources[0], scenario, trial.draw)
        scheduler = Scheduler(InProcessExecutor(), PredictionCache(cache))
        (fitted,) = scheduler.run_trials([TrialPlan(scenario, trial, ComponentFactory())])
        scored = ScoredTrial(fitted)
        differences = _compare_with_tables(sources, study, scored)
    partitions = dict(zip(("train", "validation", "test"), trial.parts, strict=False))
    failures = {candidate.label: failure.reason for candidate, failure in scored.failures.items()}
    nuisances, arguments = {}, {}
    for name, scoring in _label_scorings(scored).items():
        estimates = fitted.nuisances[scoring]
        if isinstance(estimates, TaskFailure):
            failures[name] = estimates.reason
        else:
            nuisances[name], arguments[name] = estimates.values, scored.get_metric_arguments(scoring[0])
    return TrialData(
        data=label,
        seed=seed,
        train=trial.train.sample,
        validation=trial.validation.sample,
        test=trial.test.sample if trial.test else None,
        truth={name: partition.truth for name, partition in partitions.items() if partition.truth},
        rows={name: partition.rows for name, partition in partitions.items()},
        folds=fitted.fold_of_row,
        candidates=[candidate.label for candidate in scored.pool],
        effects=scored.effects,
        test_effects=scored.test_effects if trial.test else None,
        nuisances=nuisances,
        arguments=arguments,
        failures=failures,
        differences=differences,
    )


def _select_trial(results: StudyResults, label: str | None, seed: int | None) -> tuple[str, int]:
    candidates = results.tables["candidates"]
    labels = list(candidates["data"].unique())
    if label is None and len(labels) > 1:
        raise UserError(f"The study has several scenarios. Pass data= one of: {', '.join(labels)}.")
    if not isinstance(label, str | None):
        raise UserError(f"data must be a scenario's label, not {type(label).__name__}. Pass a table as table=.")
    if (label := labels[0] if label is None else label) not in labels:
        raise make_unknown_name_error("scenario", label, labels)
    seeds = sorted(set(candidates.loc[candidates["data"] == label, "seed"]))
    if seed is not None and seed not in seeds:
        raise UserError(f"{label} has no trial with seed={seed!r}. Its seeds span {seeds[0]} to {seeds[-1]}.")
    return label, int(seeds[0] if seed is None else seed)


def _label_scorings(scored: ScoredTrial) -> dict[str, Scoring]:
    scorings = {
        tuple(config.label for config in selector.scorings[0] if config): selector.scorings[0]
        for selector in scored.selectors
    }
    counts = Counter(labels[0] for labels in scorings)
    return {"/".join(labels) if counts[labels[0]] > 1 else labels[0]: scoring for labels, scoring in scorings.items()}


def _compare_with_tables(sources: list[StudyResults], study: Study, scored: ScoredTrial) -> list[str]:
    """Describe how the trial differs from its stored rows and, if it does, how the software differs."""
    collector = TableCollector(study)
    collector.add_trial(scored)
    frames, record = collector.build_frames(), make_record(study, {}, get_library_versions())
    differences = []
    for source in sources:
        changes = [
            change
            for name in ("candidates", "scores")
            for change in list_differences(name, source.tables[name], as_stored(frames[name]))
        ]
        differences += [*changes, *list_version_differences(source.record, record)] if changes else []
    return list(dict.fromkeys(differences))
