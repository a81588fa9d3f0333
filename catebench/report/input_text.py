"""What was read from each table, from the ``inputs`` table: its rows, arms, columns and merged labels."""

from collections.abc import Iterator

import pandas as pd

from catebench.evaluation.leaderboard import get_option_name, group_contrasts
from catebench.report.blocks import (
    Block,
    Bullets,
    Table,
    format_count,
    format_name_list,
    make_number_column,
    make_text_column,
)
from catebench.storage.study_directory import StudyResults

_EXCLUSION_REASONS = {
    "title": "above the header",
    "empty": "empty",
    "footer": "of totals or notes",
    "other_arm": "in other arms",
    "missing": "with missing values",
}


def get_input_rows(study: StudyResults, data: str, item: str) -> pd.DataFrame:
    """Return one scenario's rows of ``inputs`` for ``item``. Generated data and format 1 have none."""
    rows = study.table("inputs")
    data = group_contrasts(study.table("diagnostics")).get(data, [data])[0]  # a table's contrasts have the same rows
    return rows[(rows["data"] == data) & (rows["item"] == item)] if len(rows) else rows


def format_data_name(study: StudyResults, data: str) -> str:
    """Return the scenario label ``data``, with the file's name in place of the option name ``file``."""
    if get_option_name(data) != "file" or (rows := get_input_rows(study, data, "used_rows")).empty:
        return data
    name = rows["name"].fillna("DataFrame").iloc[0]
    return data if name in data else name + data.removeprefix("file")


def describe_inputs(inputs: pd.DataFrame, max_names: int | None = None) -> list[list[str]]:
    """Summarize each distinct table as a headline and details, with at most ``max_names`` entries in each list."""
    summaries = []
    for rows, scenarios in _group_scenarios(inputs):
        headline, *details = _describe_rows(rows, scenarios)
        columns = rows[rows["item"] == "column"]
        entries = {}
        for role, group in columns[columns["role"] != "treatment"].groupby(["role", "type"], sort=False):
            noun = f"{role[0]}s".replace("ys", "ies") if len(group) > 1 else role[0]
            heading = f"{noun.capitalize()} ({role[1]})"
            entries[heading] = [
                f"{name} ({count:,} missing)" if count else name for name, count in group[["name", "count"]].to_numpy()
            ]
        entries["Merged labels"] = _list_merged_labels(rows)
        for heading, names in entries.items():
            if max_names and len(names) > max_names:
                names = [*names[:max_names], f"and {len(names) - max_names:,} more in inputs.csv"]
            details += [f"{heading}: {', '.join(names)}"] if names else []
        summaries.append([headline, *details])
    return summaries


def build_input_section(study: StudyResults) -> Iterator[Block]:
    """Yield the rows, arms and columns of each distinct table."""
    for rows, scenarios in _group_scenarios(study.table("inputs")):
        headline, *details = _describe_rows(rows, scenarios)
        yield Bullets(headline, details + [f"Merged labels: {entry}" for entry in _list_merged_labels(rows)])
        rows = rows[rows["item"] == "column"]
        columns = [make_text_column(key.capitalize(), rows[key]) for key in ("name", "role", "type")]
        columns.append(make_number_column("Missing", rows, "count", ",.0f"))
        yield Table(
            "Columns", "The columns that have a role. All others are ignored.", columns, collapsed=len(rows) > 12
        )


def _group_scenarios(inputs: pd.DataFrame) -> list[tuple[pd.DataFrame, list[str]]]:
    """Return each distinct summary with its scenarios. The scenarios are omitted if all share one summary."""
    groups: dict[str, tuple[pd.DataFrame, list[str]]] = {}
    for data, rows in inputs.groupby("data", sort=False) if len(inputs) else ():
        groups.setdefault(rows.drop(columns="data").to_csv(index=False), (rows, []))[1].append(str(data))
    return [(rows, scenarios if len(groups) > 1 else []) for rows, scenarios in groups.values()]


def _describe_rows(rows: pd.DataFrame, scenarios: list[str]) -> list[str]:
    def get_items(item: str) -> list[dict]:
        return rows[rows["item"] == item].to_dict("records")

    (used,), arms = get_items("used_rows"), get_items("arm")
    source = "the DataFrame" if pd.isna(used["name"]) else used["name"]
    source += "".join(f" as {row['label']}" for row in get_items("encoding"))
    source += f" for {format_name_list(scenarios)}" if scenarios else ""
    lines = [f"Read {source}: {format_count(used['count'], 'row')}"]
    for row in get_items("subsampled_rows"):
        lines[0] += f", of which each trial uses a random {row['count']:,} (data.n)"
    if excluded := [f"{row['count']:,} {_EXCLUSION_REASONS[row['label']]}" for row in get_items("excluded_rows")]:
        lines.append(f"Other rows, excluded: {', '.join(excluded)}")
    labels = (f"{arm['role']} {arm['label']!r} ({format_count(arm['count'], 'row')})" for arm in arms)
    return [*lines, f"Arms of {arms[0]['name']}: {', '.join(labels)}"]


def _list_merged_labels(rows: pd.DataFrame) -> list[str]:
    merged = rows.loc[rows["item"] == "merged_label", ["name", "label", "count"]].to_numpy()
    return [f"{label} in {name} ({format_count(count, 'row')})" for name, label, count in merged]
