"""Run a study from end to end."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from catebench.data.downloads import defer_downloads
from catebench.errors import NotApplicable, TaskFailure, UserError
from catebench.evaluation.leaderboard import add_derived_tables
from catebench.evaluation.plot_data import PlotDataCollector
from catebench.evaluation.rct.collector import RctCollector
from catebench.evaluation.selection import ScoredTrial
from catebench.evaluation.tables import InputCollector, TableCollector
from catebench.evaluation.verdict.collector import VerdictCollector
from catebench.runner.cache import CacheUsage, PredictionCache
from catebench.runner.cluster import DaskExecutor
from catebench.runner.components import ComponentFactory, get_library_versions
from catebench.runner.executors import Executor, InProcessExecutor, ProcessExecutor
from catebench.runner.planner import TrialPlan
from catebench.runner.preflight import Workload, check_study, plan_trial
from catebench.runner.run_options import RunOptions
from catebench.runner.scheduler import Scheduler
from catebench.runner.trials import draw_data, get_data_name
from catebench.storage import study_directory
from catebench.storage.files import as_stored
from catebench.storage.provenance import make_record, require_same_data
from catebench.storage.study_directory import StudyResults, read_results
from catebench.study import Scenario, Study


def run_study(
    study: Study,
    options: RunOptions,
    on_trial: Callable[[], None] = lambda: None,
    on_trimmed: Callable[[CacheUsage], None] = lambda usage: None,
    on_fitted: Callable[[], None] = lambda: None,
) -> StudyResults:
    """Check the study, fit and score every trial, write its directory, and trim the cache.

    ``on_trial`` is called as each trial ends, ``on_fitted`` after the last one, while the workers are still alive, and
    ``on_trimmed`` with what the cache then holds.
    """
    factory = ComponentFactory()
    with threadpool_limits(1):  # as in the workers, so that sums are added in the same order everywhere
        record = _build_checked_record(study, factory)
        with closing(
            _create_executor(options, record)
        ) as executor:  # first, so that a cluster's refusal leaves no directory
            out = study_directory.prepare_output_directory(options.out, record)
            tables = _run_trials(study, options, executor, factory, record, on_trial, on_fitted)
    with study_directory.lock_directory(out):
        study_directory.write_results(out, record, tables)
        del tables
        results = read_results(out)
    on_trimmed(PredictionCache(options.cache).trim(options.cache_limit))
    return results


def run_in_memory(study: Study, options: RunOptions) -> StudyResults:
    """As `run_study`, without a study directory."""
    factory = ComponentFactory()
    with threadpool_limits(1):
        record = _build_checked_record(study, factory)
        with closing(_create_executor(options, record)) as executor:
            tables = _run_trials(study, options, executor, factory, record, lambda: None, lambda: None)
    return StudyResults(None, record, {name: as_stored(table) for name, table in tables.items()})


def _build_checked_record(study: Study, factory: ComponentFactory) -> dict[str, Any]:
    checksums = check_study(study, factory)
    require_same_data(study.original or {}, checksums)
    return make_record(study, checksums, get_library_versions())


def _run_trials(
    study: Study,
    options: RunOptions,
    executor: Executor,
    factory: ComponentFactory,
    record: dict[str, Any],
    on_trial: Callable[[], None],
    on_fitted: Callable[[], None],
) -> dict[str, pd.DataFrame]:
    tables, rct, inputs = TableCollector(study), RctCollector(study), InputCollector(study)
    collectors = tables, rct, VerdictCollector(study), PlotDataCollector(study)

    def iter_plans() -> Iterator[TrialPlan]:
        for seed, scenario in itertools.product(study.seeds, study.scenarios):
            plan = plan_trial(study, scenario, seed, factory)
            if isinstance(plan, TaskFailure):
                tables.add_skipped_trial(scenario, seed, plan)
                on_trial()
            else:
                _record_data(record, study, plan)
                inputs.add_split(scenario, plan.trial)
                yield plan
            del plan  # a large trial must be gone before the next one is drawn

    for fitted in Scheduler(executor, PredictionCache(options.cache)).run_trials(iter_plans()):
        scored = ScoredTrial(fitted, options.debug)
        for collector in collectors:
            collector.add_trial(scored)
        del fitted, scored
        on_trial()
    on_fitted()
    executor.close()  # the workers' memory is free before the tables are built
    frames = {name: frame for collector in (*collectors, inputs) for name, frame in collector.build_frames().items()}
    return add_derived_tables(frames | {"candidates": rct.add_estimates(frames["candidates"])})


def _record_data(record: dict[str, Any], study: Study, plan: TrialPlan) -> None:
    """Record what only a draw reveals: later seeds can read files that the first did not."""
    draw = plan.trial.draw
    if draw.noisy_effect:
        record["noisy_effect"] = sorted({*record.get("noisy_effect", ()), plan.scenario.data.option})
    if draw.provenance.checksum:
        name = get_data_name(plan.scenario, draw)
        require_same_data(study.original or {}, {name: draw.provenance.checksum})
        if record["checksums"].setdefault(name, draw.provenance.checksum) != draw.provenance.checksum:
            raise UserError(f"The data of {name} changed while the study ran. Run it again.")


def estimate_workload(study: Study, options: RunOptions) -> Workload:
    """Check the study and count its work. Nothing is fitted, written or downloaded."""
    factory, workload = ComponentFactory(), Workload(study, PredictionCache(options.cache))
    with threadpool_limits(1), defer_downloads() as urls:

        def needs_download(scenario: Scenario) -> bool:
            url_count = len(urls)
            with suppress(NotApplicable):
                draw_data(study, scenario, study.seeds[0])
            return len(urls) > url_count

        available = tuple(itertools.filterfalse(needs_download, study.scenarios))
        if available:  # a named option may apply only to the data that are not here yet
            named = frozenset() if urls else study.named
            check_study(replace(study, scenarios=available, named=named), factory, workload.add_plan)
        for scenario, seed in itertools.product(study.scenarios, study.seeds):
            if (scenario, seed) not in workload.counted:
                plan = plan_trial(study, scenario, seed, factory)
                if isinstance(plan, TrialPlan):
                    workload.add_plan(plan)
    workload.download_urls = list(dict.fromkeys(urls))
    return workload


def _create_executor(options: RunOptions, record: dict[str, Any]) -> Executor:
    if options.scheduler:
        return DaskExecutor(options.scheduler, options.fit_timeout, record["plugins"])
    if options.in_process:
        return InProcessExecutor(options.debug)
    return ProcessExecutor(options.slots, options.fit_timeout, options.processes)
