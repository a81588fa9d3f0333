"""Atomic file writes, and CSV tables with spreadsheet formulas escaped."""

import io
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pandas as pd

PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
"""Matches the name of a temporary file from `stage_file`."""


@contextmanager
def stage_file(path: Path, content: bytes, mode: int = 0o666) -> Iterator[Path]:
    """Write ``content`` to a temporary file beside ``path``, and delete it on exit unless it was renamed."""
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        yield temporary_path
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Replace ``path`` with ``content`` atomically. The umask applies to ``mode``."""
    with stage_file(path, content, mode) as temporary_path:
        temporary_path.replace(path)


_FORMULA_PREFIXES = ("=", "+", "-", "@", "'", "\t", "\r")
TEXT_COLUMNS = (
    *("data", "candidate", "learner", "model", "first_stage", "metric", "nuisance", "rule", "selected"),
    *("status", "reason", "aside", "unit", "fit", "scope", "interval_over", "name", "note", "source", "message"),
    *("recommended", "leader", "runner_up", "beats_constant_by", "beats_treating_all_by", "baseline", "key"),
    *("objective", "column", "title", "description", "label", "target"),
    *("baseline_metric", "baseline_nuisance", "baseline_rule", "confounders", "hidden"),
    *("joint_data", "policy", "arm", "by", "group", "covariate", "level", "heterogeneity_by"),
)


def as_stored(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with the dtypes and missing values that it has after a CSV round trip."""
    return read_table(io.BytesIO(encode_csv(table)))


def encode_csv(table: pd.DataFrame) -> bytes:
    """Encode ``table`` as UTF-8 CSV, with the same bytes on every platform."""
    escaped = _map_strings(table, lambda text: f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text)
    content = io.BytesIO()
    escaped.to_csv(content, index=False, lineterminator="\n", encoding="utf-8")
    return content.getvalue()


def read_table(path: Path | io.BytesIO) -> pd.DataFrame:
    """Read a stored table. Only an empty cell is a missing value: a candidate may be named ``NA`` or ``007``."""
    text = dict.fromkeys(TEXT_COLUMNS, str)
    table = pd.read_csv(path, dtype=text, keep_default_na=False, na_values=[""], low_memory=False)
    return _map_strings(table, lambda text: text.removeprefix("'"))


def _map_strings(table: pd.DataFrame, transform: Callable[[str], str]) -> pd.DataFrame:
    table = table.copy(deep=False)
    for name, column in table.items():
        if column.dtype.kind == "O":
            replacements = {
                text: result
                for text in column.unique()
                if isinstance(text, str) and (result := transform(text)) != text
            }
            if replacements:
                table[name] = column.map(lambda cell, replacements=replacements: replacements.get(cell, cell)).astype(
                    column.dtype
                )
    return table
