"""The building blocks of a report, and the formatting of their values. Text is plain: each renderer escapes it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MISSING = "–"
CONTROL_CHARACTERS = r"[\x00-\x1f\x7f-\x9f]"
_MAX_LISTED_NAMES = 4


@dataclass(frozen=True)
class Chart:
    """A figure that is not yet rendered. ``name`` is its file stem."""

    name: str
    title: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class RenderedChart:
    """A `Chart` as file contents. ``pixels`` is the size of the PNG."""

    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes
    pixels: tuple[int, int]


@dataclass(frozen=True)
class Cell:
    """A table cell. ``value`` is the sort key of a number."""

    text: str
    value: float | None = None
    interval: str = ""


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[Cell]
    numeric: bool = False


@dataclass(frozen=True)
class Table:
    """A table. One with a ``name`` is also exported as LaTeX and Markdown.

    If ``splits_columns``, LaTeX continues a wide table in further floats, each with its first column.
    """

    title: str
    caption: str
    columns: list[Column]
    name: str = ""
    collapsed: bool = False
    splits_columns: bool = False

    @property
    def rows(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


@dataclass(frozen=True)
class Bullets:
    title: str
    sentences: list[str]


type Block = Chart | RenderedChart | Table | Bullets | str


def format_number(value: float, spec: str = ".2f") -> str:
    """Format ``value`` with a Unicode minus sign, or as a dash if it is missing."""
    if pd.isna(value):
        return MISSING
    text = format(value, spec if abs(value) < 1e6 or "g" in spec else ".2g")
    return (text if text.strip("-0.%") else text.lstrip("-")).replace("-", "−")


def choose_number_format(values: Iterable[float]) -> str:
    """Return the format spec that gives the median magnitude of ``values`` three significant digits."""
    magnitudes = np.abs(np.fromiter(values, float))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    exponent = int(np.floor(np.log10(np.median(magnitudes)))) if len(magnitudes) else 0
    return f",.{max(2 - exponent, 0)}f" if -5 < exponent < 6 else ".3g"


def format_name_list(names: list[str]) -> str:
    """Join ``names`` with commas and "and", truncating a long list."""
    if len(names) > _MAX_LISTED_NAMES:
        names = [*names[: _MAX_LISTED_NAMES - 1], f"{len(names) - _MAX_LISTED_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def capitalize_first(text: str) -> str:
    """Make the first letter uppercase. Unlike `str.capitalize`, leave the rest unchanged."""
    return text[:1].upper() + text[1:]


def format_slug(label: str) -> str:
    """Reduce ``label`` to lowercase letters, digits and hyphens, for a file name."""
    return re.sub(r"[^a-z0-9]+", "-", label.lower())[:48].strip("-")


def format_count(count: int, noun: str) -> str:
    """Format ``count`` with its ``noun``, as in ``1 trial`` or ``2 trials``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def make_text_column(heading: str, values: Iterable[object]) -> Column:
    return Column(heading, [Cell("" if pd.isna(value) else str(value)) for value in values])


def make_number_column(heading: str, rows: pd.DataFrame, key: str, spec: str = ".2f") -> Column:
    """Format ``rows[key]``, with intervals if ``rows`` has ``_low`` and ``_high`` columns for it."""
    cells = []
    for value, low, high in rows.reindex(columns=[key, f"{key}_low", f"{key}_high"]).to_numpy(float):
        interval = "" if pd.isna(low) or low == high else f"[{format_number(low, spec)}, {format_number(high, spec)}]"
        cells.append(Cell(format_number(value, spec), None if pd.isna(value) else value, interval))
    return Column(heading, cells, numeric=True)


def build_matrix_table(rows: pd.DataFrame, scenarios: list[str], caption: str, name: str) -> Table:
    """Pivot ``scaled_regret`` by ``label`` and ``data``. Rows with a missing ``data`` form the last column."""
    labels, overall = rows["label"].unique(), rows[rows["data"].isna()]
    parts = [(data, rows[rows["data"] == data]) for data in scenarios] + [("Overall", overall)] * (len(overall) > 0)
    columns = [
        make_number_column(heading, part.set_index("label")[["scaled_regret"]].reindex(labels), "scaled_regret")
        for heading, part in parts
    ]
    title = "Scaled regret by metric and scenario"
    return Table(
        title, caption, [make_text_column("Metric", labels), *columns], name, collapsed=True, splits_columns=True
    )


def drop_empty_columns(*columns: Column) -> list[Column]:
    return [column for column in columns if any(cell.text not in ("", MISSING) for cell in column.cells)]
