"""Prepare, write, read and migrate a study directory."""

import csv
import io
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from catebench.config.record import RECORD_FILENAME, dump_yaml, read_record
from catebench.config.yaml_files import read_yaml
from catebench.errors import UserError
from catebench.evaluation.leaderboard import add_derived_tables
from catebench.evaluation.oracle import Objective, get_objectives, select_objective, tabulate_objectives
from catebench.evaluation.summary import add_mean_ranks
from catebench.storage import format_1, integrity
from catebench.storage.files import PARTIAL, as_stored, encode_csv, read_table, stage_file, write_atomically
from catebench.study import PEHE

UNFINISHED_FILENAME = "study.unfinished.yaml"
_LOCK_FILENAME = ".catebench.lock"
_REQUIRED_TABLES = ("candidates", "scores", "validity")
_REMEDY = "Free some space, close any program that has its files open, or pass another directory to --out."


def prepare_output_directory(directory: Path | None, record: Mapping[str, Any]) -> Path:
    """Return a directory that is new, empty or holds the same study. The default is ``outputs/DATE/TIME``."""
    with translate_write_errors(directory or Path("outputs")):
        directory = directory or _create_dated_directory()
        directory.mkdir(parents=True, exist_ok=True)
        if not (directory / _LOCK_FILENAME).exists():  # so that a rejected directory gets no lock file
            _find_matching_record(directory, record)
        with lock_directory(directory):
            record_path = _find_matching_record(directory, record)
            # Staged even when it is not kept, to fail early on a read-only directory.
            content = dump_yaml({**record, "tables": []}).encode()
            with stage_file(directory / UNFINISHED_FILENAME, content) as temporary_path:
                if record_path is None:
                    temporary_path.replace(directory / UNFINISHED_FILENAME)
    return directory


def _find_matching_record(directory: Path, record: Mapping[str, Any]) -> Path | None:
    """Return the path of the record in ``directory``, or None if it is empty. Reject any other content."""
    entries = [path for path in directory.iterdir() if not path.name.startswith(".")]
    record_path = next(
        (path for path in (directory / RECORD_FILENAME, directory / UNFINISHED_FILENAME) if path in entries), None
    )
    if record_path is None and entries:
        raise UserError(f"{directory} is not empty and holds no study. Pass a new or empty directory to --out.")
    if record_path is not None and read_yaml(record_path)[0].get("id") != record["id"]:
        raise UserError(f"{directory} holds a different study. Pass a new directory to --out; cached fits are reused.")
    return record_path


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the inter-process write lock of ``directory``, blocking until it is free. It is not reentrant."""
    with ExitStack() as stack:
        with translate_write_errors(directory):
            stack.enter_context(FileLock(directory / _LOCK_FILENAME))
        yield


def write_results(directory: Path, record: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> None:
    """Write ``tables``, under `lock_directory`. ``study.yaml`` exists only while all are complete and from one run."""
    with translate_write_errors(directory), ExitStack() as stack:
        for path in directory.rglob(".*.partial"):  # left by a killed run
            if PARTIAL.fullmatch(path.name):
                path.unlink(missing_ok=True)
        record_content = dump_yaml({**record, "tables": list(tables)}).encode()
        staged, checksums = {}, {RECORD_FILENAME: integrity.compute_checksum(record_content)}
        # Stage every table before replacing any, so that a full disk leaves an earlier run's tables intact.
        for name, table in tables.items():
            path, content = directory / f"{name}.csv", encode_csv(table)
            staged[path] = stack.enter_context(stage_file(path, content))
            checksums[f"{name}.csv"] = integrity.compute_checksum(content)
        manifest_path = directory / integrity.MANIFEST_FILENAME
        staged[manifest_path] = stack.enter_context(stage_file(manifest_path, integrity.encode_manifest(checksums)))
        write_atomically(directory / UNFINISHED_FILENAME, record_content)
        record_path = directory / RECORD_FILENAME
        had_warnings = record_path.is_file() and "warnings" in (read_yaml(record_path)[0].get("tables") or ())
        record_path.unlink(missing_ok=True)
        if had_warnings:  # this run may have none, for example after a fix to a plugin
            (directory / "warnings.csv").unlink(missing_ok=True)
        for path, temporary_path in staged.items():
            temporary_path.replace(path)
        (directory / UNFINISHED_FILENAME).replace(directory / RECORD_FILENAME)


@contextmanager
def translate_write_errors(directory: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, to a `UserError` that names ``directory``."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror}. {_REMEDY}") from error


def _create_dated_directory() -> Path:
    base_path = Path("outputs", f"{datetime.now():%Y-%m-%d/%H-%M-%S}")
    base_path.parent.mkdir(parents=True, exist_ok=True)
    directory, suffixes = base_path, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            directory.mkdir()
            return directory
        directory = base_path.with_name(f"{base_path.name}-{next(suffixes)}")


@dataclass(frozen=True, eq=False, repr=False)
class StudyResults:
    """A study's record and tables. ``folder`` is None for an in-memory study."""

    folder: Path | None
    record: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    sources: tuple[StudyResults, ...] = ()  # the studies that were merged into this one

    def get_sources(self, data: str, seed: int | None = None) -> list[StudyResults]:
        """Return the unmerged studies that contain the scenario ``data``, or its trial with ``seed``."""

        def contains_trial(source: StudyResults) -> bool:
            trials = source.tables["candidates"]
            return bool(((trials["data"] == data) & (seed is None or trials["seed"] == seed)).any())

        return list(filter(contains_trial, self.sources or (self,)))

    def table(self, name: str) -> pd.DataFrame:
        """Return the table stored as ``name``.csv, or an empty DataFrame if the study has none."""
        return self.tables.get(name, pd.DataFrame())

    @property
    def failures(self) -> pd.DataFrame:
        """The candidates and selectors that failed, with their errors."""
        failed = [table[table["status"] == "failed"] for table in (self.tables["candidates"], self.tables["validity"])]
        columns = ["data", "seed", "candidate", "metric", "nuisance", "rule", "reason"]
        return pd.concat(failed)[columns].drop_duplicates(ignore_index=True)  # each objective repeats a selector's row

    def split_by_objective(self) -> dict[Objective, StudyResults]:
        """Return, for each objective that has a summary, the study with only that objective's rows."""
        return {
            objective: StudyResults(self.folder, self.record, select_objective(self.tables, objective))
            for objective in get_objectives(self.tables)
            if objective.label in set(self.table("summary").get("objective", ()))
        }


def read_original_results(path: Path) -> StudyResults | None:
    """Read the tables beside the record that ``path`` reruns, or return None if it was shared without them."""
    directory = path.parent if path.name == RECORD_FILENAME else path
    if not (directory / RECORD_FILENAME).is_file():
        return None
    if not any((directory / f"{name}.csv").exists() for name in _REQUIRED_TABLES):
        return None
    if not read_record(directory / RECORD_FILENAME)["tables"]:
        return None
    return read_results(directory, allow_edited_record=True)


def read_results(directory: Path, *, allow_edited_record: bool = False) -> StudyResults:
    """Read a finished study of any format, without executing anything in ``directory``."""
    directory = directory.parent if directory.name == RECORD_FILENAME else directory
    if not (directory / RECORD_FILENAME).is_file():
        if (directory / UNFINISHED_FILENAME).is_file():
            raise UserError(f"The study in {directory} did not finish. Run its command again to resume it.")
        raise UserError(f"{directory} holds no study: {RECORD_FILENAME} is missing. Pass a study's output directory.")
    record = read_record(record_path := directory / RECORD_FILENAME)
    for name in record["tables"]:
        if not all(part.isidentifier() for part in str(name).split("/")):
            raise UserError(f"{record_path} lists {name!r}, an invalid table name. Restore the file.")
    if missing := [name for name in _REQUIRED_TABLES if name not in record["tables"]]:
        raise integrity.make_corruption_error(record_path, f"`tables` lacks {missing[0]}")
    manifest = integrity.read_manifest(directory) if record["format"] >= 2 else None
    if manifest is not None and not allow_edited_record:
        integrity.verify_checksum(directory, RECORD_FILENAME, integrity.read_stored_file(record_path), manifest)
    tables = {name: _read_verified_table(directory, name, manifest) for name in record["tables"]}
    if manifest is None:
        # An edited record may extend the study, so its replicate count does not describe the tables.
        replicate_count = tables["candidates"]["seed"].nunique() if allow_edited_record else record.get("replicates")
        if not isinstance(replicate_count, int):
            raise integrity.make_corruption_error(record_path, "`replicates` is not an integer")
        format_1.validate_row_counts(directory, replicate_count, tables)
    return StudyResults(directory, record, _migrate_tables(tables, record["format"], directory))


def _read_verified_table(directory: Path, name: str, manifest: Mapping[str, str] | None) -> pd.DataFrame:
    """Read the table ``name``, and verify it against ``manifest``, or against format 1's schema if that is None."""
    path = directory / f"{name}.csv"
    content = integrity.read_stored_file(path)
    if manifest is not None:
        integrity.verify_checksum(directory, f"{name}.csv", content, manifest)
    try:
        table = read_table(io.BytesIO(content))
        if manifest is None:
            format_1.validate_table(name, path, content, table)
    except UserError:
        raise
    except (ValueError, csv.Error) as error:
        raise integrity.make_corruption_error(path, str(error).strip().rstrip(".")) from None
    return table


def _migrate_tables(tables: dict[str, pd.DataFrame], stored_format: int, directory: Path) -> dict[str, pd.DataFrame]:
    """Upgrade ``tables`` from ``stored_format`` to the current format, in memory."""
    try:
        if stored_format < 2:
            names = tables.keys() & {"validity", "summary", "overall", "comparisons"}
            tables = tables | {name: tables[name].assign(objective=PEHE.label) for name in names}
            if "overall" in tables:
                tables["overall"] = add_mean_ranks(tables["overall"], tables["summary"])
            tables["objectives"] = as_stored(tabulate_objectives([PEHE]))
            derived = {name: table for name, table in add_derived_tables(tables).items() if name not in tables}
            tables = tables | {name: as_stored(table) for name, table in derived.items()}
        return tables
    except KeyError as error:
        raise UserError(f"The tables in {directory} lack {error}. If they were edited, restore them.") from error
