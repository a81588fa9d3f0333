"""``--predict``: refit a study's selection, and write the user's rows with its predictions."""

import warnings
from annotationlib import get_annotations
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from rich.console import Console

from catebench.api import load
from catebench.config.compose import build_policy, compose_study
from catebench.config.options import load_plugins
from catebench.config.record import PATH_KEYS, get_section
from catebench.config.sweep import POLICY_KEYS, parse_override
from catebench.data.real import DECIMAL_MARKS, as_strings, load_file
from catebench.data.tables.cells import Cells, read_cells
from catebench.data.tables.loading import TableEncoder
from catebench.data.tables.readers import compute_content_checksum, resolve_path
from catebench.data.tables.roles import LAYOUT_DEFAULTS
from catebench.errors import UserError, format_suggestion
from catebench.evaluation.leaderboard import group_contrasts
from catebench.parameters import validate_parameter
from catebench.report.policy_text import TableSummary
from catebench.report.terminal import print_line
from catebench.results import Results
from catebench.runner.refit import FittedSelection, recommend_arms
from catebench.storage.scored_table import require_output_format, write_scored_table

_SELECTION_KEYS = ("candidate", "rule", "scenario")
_TABLE_KEYS = tuple(f"data.{key}" for key in PATH_KEYS)
_READ_KEYS = tuple(f"data.{key}" for key in (*LAYOUT_DEFAULTS, "decimal", "blanks"))


def score_file(flags: Namespace) -> None:
    """Write ``flags.input`` with the predictions of the study ``flags.predict`` to ``flags.output``."""
    settings = _parse_settings(flags.overrides)
    read_options = _get_read_options(settings)
    table_path = next((Path(str(settings[key])).expanduser() for key in _TABLE_KEYS if key in settings), None)
    input_path, output_path = resolve_path(flags.input, "--input"), flags.output.expanduser()
    newer_path = flags.newer_table and resolve_path(flags.newer_table, "--newer-table")
    results = load(flags.predict)
    load_plugins(flags.plugin)
    _require_safe_output(
        output_path, results, {"--input": input_path, "--newer-table": newer_path, "data.path": table_path}
    )
    policy_keys = {key.removeprefix("policy."): settings[key] for key in POLICY_KEYS if key in settings}
    policy_keys = {**get_section(results.record, "policy"), **policy_keys}
    policy = build_policy({key: value for key, value in policy_keys.items() if value is not None})
    model = results.refit(table_path, newer_table=newer_path, **{key: settings.get(key) for key in _SELECTION_KEYS})
    if not isinstance(model.encoder, TableEncoder):
        raise UserError("This study's data have no column names to find in --input. Use refit().predict() in Python.")
    model = replace(model, encoder=model.encoder.adapt_to_file(input_path, **read_options), policy=policy)
    try:
        cells, added, notes = _score_rows(model, input_path)
    except UserError as error:
        raise UserError(f"--input {input_path}: {error}") from error
    if escaped_count := write_scored_table(output_path, cells, added):
        notes.append(f"Cells prefixed with an apostrophe, so that no spreadsheet runs them: {escaped_count:,}.")
    summary = TableSummary(results, settings.get("scenario") or next(iter(group_contrasts(results.diagnostics))))
    # The study's estimate of the gain describes only its own selection, table and policy.
    if policy and not newer_path and settings.keys().isdisjoint(("candidate", "rule", *POLICY_KEYS)):
        notes += [f"In the study: {' '.join(summary.describe_decision())}"]
    diagnostics = summary.diagnostics[0]
    if (no_overlap_count := diagnostics.filter(["no_overlap_rows", "joint_no_overlap_rows"]).max()) > 0:
        notes.append(
            f"The study excluded {no_overlap_count:,.0f} rows without overlap from its claims. Predictions for similar "
            "rows are extrapolations, which it did not validate."
        )
    heading = f"Refitted {', '.join(model.weights)} on {newer_path or "the study's table"}."
    row_count = len(next(iter(added.values())))
    print_line(Console(), "\n".join([heading, *notes, f"Scored {row_count:,} rows: {output_path}"]))


def _score_rows(model: FittedSelection, path: Path) -> tuple[Cells, dict[str, pa.Array], list[str]]:
    """Return the cells of ``path``, the columns to add to them, and the lines to print."""
    encoder, policy = model.encoder, model.policy
    cost_names = policy.cost_columns if policy else []
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        table = encoder.read_new_rows(path, cost_names)
        cost_columns, X = encoder.parse_costs(table, cost_names), encoder.encode_table(table)
    if not len(X):
        raise UserError("The table has a header, but no rows.")
    notes = [str(warning.message) for warning in caught]
    if skipped_count := sum(table.excluded_rows.get(reason, 0) for reason in ("title", "empty")):
        notes.append(f"Lines that are empty or above the header, and not in the output: {skipped_count:,}.")
    if empty_count := np.isnan(X).all(axis=1).sum():
        notes.append(f"Rows in which every covariate is missing, which are scored all the same: {empty_count:,}.")
    effects = model.predict_encoded(X).reshape(len(X), -1).T
    del X
    names = [f"effect_{arm}" for arm in model.arms[1:]] if len(effects) > 1 else ["effect"]
    added = dict(zip(names, map(pa.array, effects), strict=True))
    if policy:
        arms, costs = recommend_arms(effects, cost_columns, policy, table)
        if unused_count := len(arms) - len(costs):
            notes.append(f"Rows of only empty cells, which get the control and add no budget: {unused_count:,}.")
        added["recommended_arm"] = pa.array(model.arms).take(arms)
        counts = np.bincount(arms, minlength=len(model.arms))
        parts = (f"{label} for {count:,} rows" for label, count in zip(model.arms, counts, strict=True))
        notes.append(f"Recommended: {', '.join(parts)}.")
        if costs.any():
            budget = "" if policy.budget is None else f" (policy.budget={policy.budget:g})"
            notes.append(f"Cost: {costs.sum():,.10g} in total, or {costs.mean():.4g} a row{budget}.")
    else:
        notes.append("For recommended_arm, add policy.direction=maximize if a higher outcome is better, or minimize.")
    return read_cells(path, table, encoder.options), added, notes


def _parse_settings(overrides: list[str]) -> dict[str, Any]:
    """Parse the few overrides that apply to a finished study."""
    settings, keys = {}, (*_SELECTION_KEYS, *_TABLE_KEYS, *_READ_KEYS, *POLICY_KEYS)
    for text in overrides:
        key, _, label = text.partition("=")
        if key not in keys:
            raise UserError(f"--predict cannot change {key!r} in a finished study. {format_suggestion(key, keys)}")
        values = [label] if key in _SELECTION_KEYS else parse_override(text).values  # a label may hold = ( and ,
        if not (label and isinstance(values, list) and len(values) == 1):
            raise UserError(f"--predict takes one value for {key}, not {label!r}.")
        settings[key] = values[0]
    return settings


def _get_read_options(settings: dict[str, Any]) -> dict[str, Any]:
    """Validate the keys that say how to read ``--input``, and return them as fields of `ReadOptions`."""
    annotations = get_annotations(load_file)
    options = {
        name: validate_parameter(key, settings[key], annotations[name])
        for key in _READ_KEYS
        if key in settings and (name := key.removeprefix("data."))
    }
    if "decimal" in options:
        options["decimal"] = DECIMAL_MARKS.get(options["decimal"])
    if "blanks" in options:
        options["missing"] = as_strings(options.pop("blanks"))
    return options


def _require_safe_output(path: Path, results: Results, sources: dict[str, Path | None]) -> None:
    """Reject an output that would replace or extend a table that is read, or add rows to the study directory."""
    require_output_format(path)
    for name, source in (sources | {"the study directory": results.folder}).items():
        if (
            source
            and source.exists()
            and any(item.exists() and item.samefile(source) for item in (path, *path.resolve().parents))
        ):
            relation = "is inside" if source.is_dir() else "would overwrite"
            raise UserError(f"--output {path} {relation} {name} {source}. Choose another path.")
    checksums = get_section(results.record, "checksums").values()
    # The study records only the name of its table, which may be a Parquet directory.
    names = {scenario.data.params.get("path") for scenario in compose_study([], record=results.record).scenarios}
    directories = [parent for parent in path.resolve().parents if parent.name in names]
    if any(
        item.exists() and ((item is path and path.name in names) or compute_content_checksum(item) in checksums)
        for item in (path, *directories)
    ):
        raise UserError(f"--output {path} would overwrite the study's table. Choose another path.")
