"""Merge compatible studies into one set of tables, or name their conflicts."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from catebench.config.labels import SCENARIO, get_parameters_by_label
from catebench.config.record import FORMAT, PATH_KEYS, get_section
from catebench.errors import UserError
from catebench.evaluation.leaderboard import TRIAL, add_derived_tables, group_contrasts
from catebench.evaluation.oracle import get_objectives
from catebench.evaluation.summary import SELECTOR, summarize_validity
from catebench.storage.differences import get_key_columns, list_differences
from catebench.storage.files import as_stored
from catebench.storage.study_directory import StudyResults
from catebench.study import format_value

_COMPARED_TABLES = ("candidates", "scores", "validity")
_BLOCK_KEYS = {
    "weights": SELECTOR,
    "nuisance_errors": ["metric", "nuisance"],
    "warnings": ["source", "model"],
    "timings": ["fit", "model"],
}
"""For the other per-trial tables, the columns that identify a block of rows within a trial."""
_ROW_LEVEL_TABLES = ("verdict", "claims", "diagnostics", "policy", "subgroup", "effect_modifiers", "rct_")
"""Prefixes of the tables that pool each data row over a scenario's seeds. No directory stores what they need."""
_MAX_LISTED_CONFLICTS = 12

type _Parameters = dict[tuple[str, str], dict[str, Any]]


def merge_results(studies: Sequence[StudyResults]) -> StudyResults:
    """Merge ``studies``, and recompute their summaries. A repeated trial counts once."""
    _require_compatible(studies)
    tables = {name: _merge_rows(studies, name) for name in _COMPARED_TABLES}
    for name, keys in _BLOCK_KEYS.items():
        if frames := [study.tables[name] for study in studies if name in study.tables]:
            tables[name] = _merge_blocks(frames, [*TRIAL, *keys])
    scenarios = list(dict.fromkeys(tables["candidates"]["data"]))
    tables = {name: _sort_trials(table, scenarios) for name, table in tables.items()}
    _require_paired_trials(tables["validity"])
    tables["objectives"] = _merge_blocks([study.tables["objectives"] for study in studies], ["objective"])
    tables |= summarize_validity(tables["validity"], get_objectives(tables))
    tables |= _select_scenario_tables(studies, tables, scenarios)
    tables = {name: as_stored(table) for name, table in add_derived_tables(tables).items()}
    return StudyResults(None, _merge_records([study.record for study in studies]), tables, tuple(studies))


def _require_compatible(studies: Sequence[StudyResults]) -> None:
    parameters = {study: get_parameters_by_label(study.record) for study in studies}
    for first, second in itertools.combinations(studies, 2):
        # Different definitions explain different values, which are then not listed.
        conflicts = [
            *_iter_parameter_conflicts(parameters[first], parameters[second]),
            *_iter_provenance_conflicts(first.record, second.record),
            *_iter_pool_conflicts(first.tables["candidates"], second.tables["candidates"]),
        ] or [
            difference
            for name in _COMPARED_TABLES
            for difference in list_differences(name, first.tables[name], second.tables[name])
        ]
        if conflicts:
            lines = conflicts[:_MAX_LISTED_CONFLICTS] + ["..."] * (len(conflicts) > _MAX_LISTED_CONFLICTS)
            raise UserError(
                f"Cannot merge {first.folder} and {second.folder}:\n- "
                + "\n- ".join(lines)
                + "\nRerun one of them to match, or run one study that sweeps both; cached fits are reused."
            )


def _iter_parameter_conflicts(first: _Parameters, second: _Parameters) -> Iterator[str]:
    for kind, label in filter(second.__contains__, first):
        before, after = first[kind, label], second[kind, label]
        for key in _list_changed_keys(before, after):
            if key.removeprefix("data.") not in PATH_KEYS:  # the checksum identifies a file
                values = f"{format_value(before.get(key))} against {format_value(after.get(key))}"
                yield f"The {kind} {label} has different parameters: {key} is {values}."
    for (kind, label), (other_kind, other_label) in itertools.product(first.keys() - second, second.keys() - first):
        if kind == other_kind == SCENARIO and not _list_changed_keys(first[kind, label], second[kind, other_label]):
            yield f"The scenarios {label} and {other_label} have the same parameters, and would count twice."


def _list_changed_keys(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [key for key in first | second if first.get(key) != second.get(key) and key != "split.name"]


def _iter_provenance_conflicts(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    policies = get_section(first, "policy"), get_section(second, "policy")
    for key in _list_changed_keys(*map(dict, policies)):
        yield f"policy.{key} is {' against '.join(format_value(policy.get(key)) for policy in policies)}."
    for name, checksum in get_section(first, "checksums").items():
        if (other := get_section(second, "checksums").get(name, checksum)) != checksum:
            yield f"The data of {name} have different checksums: {str(checksum)[:12]} against {str(other)[:12]}."
    for name, plugin in get_section(first, "plugins").items():
        other = get_section(second, "plugins").get(name, plugin)
        if get_section({name: plugin}, name).get("source") != get_section({name: other}, name).get("source"):
            yield f"The plugin {name} has different source code."


def _iter_pool_conflicts(first: pd.DataFrame, second: pd.DataFrame) -> Iterator[str]:
    """Compare the pools, since regret is relative to its pool. A label omits a first stage that is not swept."""
    pools = [dict(zip(table["candidate"], table["first_stage"].fillna(""), strict=True)) for table in (first, second)]
    for ordinal, (pool, other) in zip(("first", "second"), (pools, pools[::-1]), strict=True):
        if extra := [label for label in pool if label not in other]:
            yield f"The pools differ: only the {ordinal} has {', '.join(extra[:5])}{', ...' * (len(extra) > 5)}."
    if changed := [label for label, stage in pools[0].items() if pools[1].get(label, stage) != stage]:
        yield f"The pools differ: {changed[0]} has first_stage={pools[0][changed[0]]} against {pools[1][changed[0]]}."


def _concatenate_tables(frames: Sequence[pd.DataFrame], **keywords: Any) -> pd.DataFrame:
    """Concatenate ``frames``, without converting an integer column that only some of them have to floats."""
    shared = set.intersection(*(set(frame) for frame in frames))
    frames = [frame.astype(dict.fromkeys(set(frame.select_dtypes("integer")) - shared, object)) for frame in frames]
    return pd.concat(frames, **keywords)


def _merge_rows(studies: Sequence[StudyResults], name: str) -> pd.DataFrame:
    """Merge a table with one row for each key. A repeated row takes each column from the first study that has it."""
    rows = _concatenate_tables([study.tables[name] for study in studies], ignore_index=True)
    return rows.groupby(get_key_columns(rows), sort=False, dropna=False, as_index=False).first()[rows.columns]


def _merge_blocks(frames: Sequence[pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    """Take all the rows of each value of ``keys`` from the first of ``frames`` that has it."""
    rows = _concatenate_tables(frames, keys=range(len(frames)))
    source_indices = pd.Series(rows.index.get_level_values(0))
    rows = rows.reset_index(drop=True)
    first_indices = source_indices.groupby([rows[key] for key in keys], dropna=False).transform("min")
    return rows[source_indices == first_indices].reset_index(drop=True)


def _sort_trials(table: pd.DataFrame, scenarios: list[str]) -> pd.DataFrame:
    order = table[TRIAL].assign(data=table["data"].map(scenarios.index)).sort_values(TRIAL, kind="stable").index
    return table.loc[order].reset_index(drop=True)


def _require_paired_trials(validity: pd.DataFrame) -> None:
    """Require a scenario's selectors to have the same seeds, since means over different trials cannot be ranked."""
    for (data, _), rows in validity.groupby(["data", "objective"], sort=False):
        seeds = set(rows["seed"])
        for labels, selector_seeds in rows.groupby(SELECTOR, sort=False)["seed"]:
            if missing := sorted(seeds - set(selector_seeds)):
                selector = " ".join(f"{key}={label}" for key, label in zip(SELECTOR, labels, strict=True))
                raise UserError(
                    f"Cannot merge the studies: in data={data}, {selector} lacks {len(missing)} of the {len(seeds)} "
                    f"seeds, such as {missing[0]}, so the selectors would be ranked on different trials. Add a study "
                    "that runs it on those seeds."
                )


def _select_scenario_tables(
    studies: Sequence[StudyResults], tables: dict[str, pd.DataFrame], scenarios: list[str]
) -> dict[str, pd.DataFrame]:
    """Take a scenario's views and inputs from a study with its first trial, and row-level tables from one with all."""
    parts: dict[str, list[pd.DataFrame]] = {}
    owners: dict[str, set[StudyResults]] = {}
    for data in scenarios:
        rows = {study: _select_scenario(study.tables["validity"], data) for study in studies}
        sources = sorted((study for study in studies if len(rows[study])), key=lambda study: -len(rows[study]))
        first = min(sources, key=lambda study: rows[study]["seed"].min())
        selected = _get_scenario_tables(first, data, ("views/", "inputs"))
        if len(rows[sources[0]]) == len(_select_scenario(tables["validity"], data)):
            for name, table in _get_scenario_tables(sources[0], data, _ROW_LEVEL_TABLES).items():
                selected[name] = table
                owners.setdefault(name, set()).add(sources[0])
        elif names := sorted(
            {name for study in sources for name in _get_scenario_tables(study, data, _ROW_LEVEL_TABLES)}
        ):
            reason = f"{', '.join(names)} of data={data} cannot be recomputed, because a study stores no data rows."
            remedy = (
                "Extend one study with --rerun, as in replicates=20 or 'metric=extend_list(r)'; cached fits are reused."
            )
            if data not in set(tables.get("summary", {"data": ()})["data"]):
                raise UserError(f"Cannot merge other seeds, metrics or objectives: {reason} {remedy}")
            warnings.warn(f"The tables {reason} The merged results omit them. {remedy}", stacklevel=4)
        for name, table in selected.items():
            parts.setdefault(name, []).append(table)
    for name, (owner, *others) in owners.items():
        overall = owner.tables[name][owner.tables[name]["data"].isna()]
        if not others and sum(map(len, parts[name])) + len(overall) == len(owner.tables[name]):
            parts[name].append(overall)
        elif any(study.tables[name]["data"].isna().any() for study in (owner, *others)):
            message = f"The merged {name} has no overall rows: they need the test rows. Run one study for them."
            warnings.warn(message, stacklevel=4)
    return {name: _concatenate_tables(frames, ignore_index=True) for name, frames in parts.items()}


def _select_scenario(table: pd.DataFrame, data: str) -> pd.DataFrame:
    return table[table["data"] == data]


def _get_scenario_tables(study: StudyResults, data: str, prefixes: tuple[str, ...]) -> dict[str, pd.DataFrame]:
    tables = {name: table for name, table in study.tables.items() if name.startswith(prefixes) and "data" in table}
    # The rows that describe all arms of a table go with its last contrast.
    labels = [
        data,
        *(label for label, group in group_contrasts(study.table("diagnostics")).items() if group[-1] == data),
    ]
    return {name: rows for name, table in tables.items() if len(rows := table[table["data"].isin(labels)])}


def _merge_records(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Merge the provenance of ``records``. The result defines no sweep."""
    versions: dict[str, list[str]] = {}
    for name, version in dict.fromkeys(
        (name, str(version)) for record in records for name, version in get_section(record, "versions").items()
    ):
        versions.setdefault(name, []).append(version)
    if changed := [f"{name} {' and '.join(values)}" for name, values in versions.items() if values[1:]]:
        warnings.warn(f"The merged studies ran with different versions: {', '.join(changed)}.", stacklevel=4)
    return {
        "format": FORMAT,
        "merged": list(dict.fromkeys(str(record.get("id")) for record in records)),
        **{key: value for key, value in records[0].items() if key == "policy"},
        "versions": {name: " and ".join(values) for name, values in versions.items()},
        "noisy_effect": sorted({option for record in records for option in record.get("noisy_effect", ())}),
        **{
            section: {key: value for record in records for key, value in get_section(record, section).items()}
            for section in ("checksums", "plugins")
        },
    }
