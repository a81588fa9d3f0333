"""The command's actions and exit status. Slow imports are deferred until the flags are validated."""

import gc
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

from catebench.cli.flags import parse_flags
from catebench.errors import UserError
from catebench.runner.run_options import RunOptions, format_size, parse_size
from catebench.runner.workers import ParallelMapper, preload_module

if TYPE_CHECKING:
    from catebench.runner.cache import CacheUsage
    from catebench.storage.study_directory import StudyResults
    from catebench.study import Study

EXIT_SUCCESS, EXIT_FITS_FAILED, EXIT_USER_ERROR, EXIT_INTERRUPTED = 0, 1, 2, 130
_MAX_REPORT_WORKERS = 3  # the main process builds a figure in a quarter of the time that rendering it takes
_RESUME_HINT = "Run the same command to resume from the fits in the cache."
_NO_CACHE_HINT = "With --no-cache no fits were stored, so the same command restarts the study."


def main(arguments: list[str] | None = None) -> int:
    """Run the command with ``arguments`` (default ``sys.argv[1:]``), and return its exit status."""
    flags = Namespace(debug=False, no_cache=False, predict=None)
    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows uses a code page that lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        flags = parse_flags(arguments)
        status = _dispatch_action(flags)
        with _ignore_broken_pipe():
            sys.stdout.flush()
        return status
    except UserError as error:
        if flags.debug:
            raise
        print(f"catebench: {error}", file=sys.stderr)
        return EXIT_USER_ERROR
    except KeyboardInterrupt:
        hint = "--output is unchanged." if flags.predict else _NO_CACHE_HINT if flags.no_cache else _RESUME_HINT
        print(f"\ncatebench: Stopped. {hint}", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as in `catebench --list | head`
        _discard_stdout()
        return EXIT_SUCCESS


def _discard_stdout() -> None:
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), sys.stdout.fileno())


@contextmanager
def _ignore_broken_pipe() -> Iterator[None]:
    """Discard the remaining output if the reader closes stdout, so that the command can finish."""
    try:
        yield
    except BrokenPipeError:
        _discard_stdout()


def _dispatch_action(flags: Namespace) -> int:
    if flags.list:
        from catebench.config.catalogue import format_listing

        print(format_listing(flags.config_dir, flags.plugin))
    elif flags.clear_cache:
        _clear_cache(flags)
    elif flags.report:
        _rebuild_report(flags)
    elif flags.predict:
        from catebench.cli.predict import score_file

        score_file(flags)
    else:
        cache, limit = None if flags.no_cache else flags.cache, parse_size(flags.cache_limit)
        options = RunOptions(flags.out, cache, flags.jobs, flags.debug, flags.fit_timeout, flags.scheduler, limit)
        with closing(options.processes):
            return _dispatch_study(flags, options)
    return EXIT_SUCCESS


def _dispatch_study(flags: Namespace, options: RunOptions) -> int:
    gc.disable()  # imports create a million long-lived objects, and scanning them takes a fifth of a short run
    try:
        from catebench.config.compose import compose_study
        from catebench.config.record import dump_yaml
        from catebench.config.sweep import extract_output_directory

        overrides, hydra_out = extract_output_directory(flags.overrides)
        start = (lambda: None) if flags.cfg or flags.dry_run else options.prestart_workers
        study = compose_study(overrides, flags.config_dir, flags.plugin, record=flags.rerun, before_slow_imports=start)
    finally:
        gc.freeze()
        gc.enable()
    if flags.baseline is not None:
        _require_baseline(study, flags)
    if flags.cfg:
        print(dump_yaml(study.definition), end="")
    elif flags.dry_run:
        _print_workload(study, options)
    else:
        options = replace(options, out=Path(hydra_out)) if hydra_out and not flags.out else options
        with closing(ParallelMapper()) as mapper:
            return _run_study(study, options, flags, mapper)
    return EXIT_SUCCESS


def _require_baseline(study: Study, flags: Namespace) -> None:
    """Check ``--baseline`` before any fit."""
    import pandas as pd

    from catebench.evaluation.summary import SELECTOR
    from catebench.report.tables import find_baseline
    from catebench.storage.study_directory import StudyResults

    if flags.no_report:
        raise UserError("--baseline adds a section to the report, so it cannot be combined with --no-report.")
    labels = [selector.labels for scenario in study.scenarios for selector in scenario.selectors]
    find_baseline(StudyResults(None, {}, {"validity": pd.DataFrame(labels, columns=SELECTOR)}), flags.baseline)


def _run_study(study: Study, options: RunOptions, flags: Namespace, mapper: ParallelMapper) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from catebench.report.summary_text import describe_rerun
    from catebench.report.terminal import print_line, print_results
    from catebench.runner.run import run_study
    from catebench.storage.study_directory import lock_directory, read_original_results

    class PipeConsole(Console):
        def on_broken_pipe(self) -> None:  # the default exits with status 1
            _discard_stdout()

    def keep_report_workers() -> None:
        max_count = 0 if flags.no_report else min(options.slots - 1, _MAX_REPORT_WORKERS)
        mapper.adopt_workers(options.processes, max_count, "catebench.report.drawing")

    original, usages = read_original_results(flags.rerun) if flags.rerun else None, list["CacheUsage"]()
    is_terminal = sys.stdout.isatty() and sys.stderr.isatty()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_terminal) as progress:
        bar = progress.add_task("Trials", total=len(study.scenarios) * len(study.seeds))
        results = run_study(study, options, lambda: progress.advance(bar), usages.append, keep_report_workers)
    with _ignore_broken_pipe():
        console = PipeConsole(width=None if sys.stdout.isatty() else 240)
        print_results(results, console)
        if options.cache is not None:
            limit, freed = f"--cache-limit {format_size(options.cache_limit).replace(' ', '')}", usages[0].freed_bytes
            suffix = f", after deleting {format_size(freed)} for {limit}" if freed else f" ({limit})"
            print(f"Cache: {format_size(usages[0].total_bytes)} in {options.cache}{suffix}")
        if study.original:
            print_line(console, "\n".join(describe_rerun(study.original, original, results)))
    assert results.folder is not None
    with lock_directory(results.folder), _ignore_broken_pipe():
        _update_report(results, enabled=not flags.no_report, baseline=flags.baseline, map_charts=mapper.map_items)
    return EXIT_SUCCESS if results.failures.empty else EXIT_FITS_FAILED


def _print_workload(study: Study, options: RunOptions) -> None:
    from catebench.report.terminal import format_inputs
    from catebench.runner.cache import PredictionCache
    from catebench.runner.run import estimate_workload

    workload = estimate_workload(study, options)
    for name, count in workload.get_counts().items():
        print(f"{name}: {count}")
    for url in workload.download_urls:
        print(f"download: {url} (the counts of fits and disk omit its trials)")
    new_fits = f"{format_size(workload.cache_bytes)} of new fits, and " if options.cache else ""
    print(f"disk: {new_fits}about {format_size(workload.table_bytes)} of tables")
    if options.cache:
        cached_bytes = PredictionCache(options.cache).get_total_bytes()
        exceeds_limit = cached_bytes + workload.cache_bytes > options.cache_limit
        suffix = ", and exceeds --cache-limit until the study ends" if exceeds_limit else ""
        print(f"cache: holds {format_size(cached_bytes)} now{suffix}")
    for inputs in workload.inputs.build_frames().values():
        for summary in format_inputs(inputs):
            print(indent(f"\n{summary}", "# "), end="")  # as comments, so that the output is valid YAML


def _clear_cache(flags: Namespace) -> None:
    from catebench.runner.cache import PredictionCache

    if flags.overrides or flags.rerun or flags.no_cache or flags.dry_run:
        raise UserError("--clear-cache deletes every study's fits and exits; combine it only with --cache DIR.")
    usage = PredictionCache(flags.cache).trim(0)
    print(f"Deleted {format_size(usage.freed_bytes)} of fits from {flags.cache}.")
    if usage.entry_count:
        raise UserError(f"Cannot delete {usage.entry_count:,} fits in {flags.cache}: in use, or permission denied.")


def _rebuild_report(flags: Namespace) -> None:
    if flags.overrides or flags.rerun or flags.no_report or flags.dry_run:
        raise UserError(
            "--report renders a finished study, so it takes no overrides and only the flags --out and --baseline."
        )
    from catebench.storage.study_directory import read_results

    results = read_results(flags.report)
    try:
        _update_report(replace(results, folder=flags.out or results.folder), enabled=True, baseline=flags.baseline)
    except KeyError as error:
        raise UserError(f"The tables in {results.folder} lack {error}. If they were edited, restore them.") from error


def _update_report(
    results: StudyResults, enabled: bool, baseline: str | None, map_charts: Callable[..., Any] = map
) -> None:
    """Write the report and print its path. If not ``enabled``, remove a previous run's report, which is stale."""
    from catebench.report.files import PAGE, remove_report

    if not enabled or results.folder is None:
        remove_report(results.folder)
        return
    preload_module("catebench.report.page")
    from catebench.report.page import write_report

    if warning := write_report(results, results.folder, baseline=baseline, map_charts=map_charts):
        print(f"catebench: {warning}", file=sys.stderr)
    print(f"Report: {results.folder / PAGE}")
