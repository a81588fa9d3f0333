"""Compare the rows that two versions of a per-trial table share."""

import numpy as np
import pandas as pd

_TOLERANCE = 1e-9  # relative, because processors round differently
_KEY_COLUMNS = ("data", "seed", "candidate", "metric", "nuisance", "rule", "objective")
_IGNORED_COLUMNS = ("reason",)  # its wording changes between versions


def get_key_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that identify a row of ``table``."""
    return [column for column in _KEY_COLUMNS if column in table]


def list_differences(name: str, first: pd.DataFrame, second: pd.DataFrame) -> list[str]:
    """Describe, for each column, where rows with the same key differ. A value that only one table has is ignored."""
    keys = get_key_columns(first)
    columns = [column for column in first if column in second and column not in (*keys, *_IGNORED_COLUMNS)]
    joined = first[keys + columns].merge(second[keys + columns], on=keys, suffixes=("", " (second)"))
    differences = []
    for column in columns:
        before, after = joined[column], joined[f"{column} (second)"]
        if "." in column:  # a swept parameter, whose value is in the label
            continue
        if before.dtype.kind in "if" and after.dtype.kind in "if":
            changes = (after - before).abs()
            changes = changes.where(changes > _TOLERANCE * np.maximum(before.abs(), after.abs()), 0)
        else:
            changes = ((before.astype(object) != after.astype(object)) & before.notna() & after.notna()).astype(float)
        if count := int((changes > 0).sum()):
            index = changes.idxmax()
            location = ", ".join(f"{key} {joined.at[index, key]}" for key in keys)
            differences.append(
                f"{name}.{column} differs in {count:,} of {len(joined):,} shared rows, such as {before[index]} "
                f"against {after[index]} ({location})."
            )
    return differences
