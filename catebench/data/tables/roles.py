"""Locate a table by the column names in its config: its header, its columns and its data rows."""

import re
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import translate
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from catebench.data.covariates import normalize_label, require_table_size
from catebench.data.validation import BOOLEAN_LABELS
from catebench.errors import UserError, format_suggestion
from catebench.limits import MAX_HEADER_ROW
from catebench.types import Array

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: \d+")
_TOTAL = re.compile(r"((grand |sub)?total[se]?|totaal|sum|summe|gesamt) ?:?")
_NOTE = re.compile(r"^[*#`]|[^\W\d]([:.]|\s+\S)")
_FOOTER_SEARCH_ROWS = 100
LAYOUT_DEFAULTS: dict[str, Any] = dict.fromkeys(("sheet", "header_row", "separator", "encoding"))
"""The read options that are specific to one file format, each unset."""


@dataclass(frozen=True)
class ReadOptions:
    """The config keys that resolve an ambiguous file. ``default_decimal`` applies if the cells do not show a mark."""

    sheet: str | int | None = None
    header_row: int | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    default_decimal: str | None = None
    missing: tuple[str, ...] = ("NA", "N/A", "NaN", "null", "#N/A", "#NULL!", "<NA>", ".")

    def require_unset(self, source: str, *keys: str) -> None:
        """Reject the ``keys`` that do not apply to ``source``."""
        for key in keys:
            if getattr(self, key) is not None:
                raise UserError(f"data.{key} does not apply to {source}. Remove it.")


@dataclass(frozen=True)
class Roles:
    """The columns of each role, as configured or, after `resolve_names`, as the header spells them.

    Attributes
    ----------
    covariates, predictions, categorical, exclude : tuple of str
        Column names, in which ``*`` and ``?`` are wildcards.
    single : dict of str to str
        The roles that take one column, by config key: treatment, outcome, weight, cluster, effect, propensity.
    control, treated
        Labels of the treatment: the control's, and a tuple of the treated arms'.
    propensity : float or tuple, optional
        A constant propensity, or each arm's probability as a number or a column. Columns are also in ``single``, as
        ``propensity`` or ``propensity[index]``.
    known_labels : frozenset of str
        For new rows, the categories of the training rows. A row that starts with one is not a footer.
    wildcard_matches : tuple of str
        The covariates that only a wildcard selected.
    """

    covariates: tuple[str, ...]
    single: dict[str, str] = field(default_factory=dict)
    predictions: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    control: str | float | None = None
    treated: tuple[str | float, ...] | None = None
    propensity: float | tuple[float | str, ...] | None = None
    known_labels: frozenset[str] = frozenset()
    wildcard_matches: tuple[str, ...] = ()

    @property
    def columns(self) -> list[str]:
        """Every column with a role."""
        return [*self.single.values(), *self.predictions, *self.covariates]

    @property
    def arms(self) -> list[str | float | None]:
        """The labels of the control and the treated arms, with None for one that is not configured."""
        return [self.control, *(self.treated or [None])]

    @property
    def label_columns(self) -> set[str]:
        """The columns whose values are labels, even if they look like numbers."""
        return {*self.categorical, *(name for key, name in self.single.items() if key in ("treatment", "cluster"))}

    def count_matches(self, cells: Sequence[str]) -> int:
        """Count the configured names that occur in ``cells``."""
        header = _ColumnLookup(cells)
        return sum(bool(header.match_name(name)) for name in self.columns if name != "*")

    def expand_names(self, key: str, patterns: Sequence[str]) -> list[str]:
        """List the columns with a role that match the ``patterns`` of the config key ``key``."""
        return _ColumnLookup(self.columns).expand_patterns(key, patterns)

    def resolve_names(self, names: Sequence[str], index_names: Sequence[str] = ()) -> Self:
        """Expand the wildcards against the header ``names``. No wildcard selects a saved pandas index."""
        if not names:
            raise UserError("The header row is empty. Add a row of column names, or correct data.header_row.")
        require_table_size(0, len(names))
        header = _ColumnLookup(names)
        assigned: dict[str, str] = {}

        def assign_role(key: str, name: str) -> str:
            if assigned.setdefault(name, key) != key:
                raise UserError(f"The column {name!r} is both data.{assigned[name]} and data.{key}. Give it one role.")
            if header.spellings[normalize_label(name)].count(name) > 1:
                raise UserError(f"Two columns are called {name!r}: rename one.")
            return name

        single = {
            key: assign_role(key, *header.expand_patterns(key, [name], False)) for key, name in self.single.items()
        }
        lists = {"predictions": self.predictions, "covariates": self.covariates}
        explicit = {
            assign_role(key, name)
            for key, patterns in lists.items()
            for name in header.expand_patterns(key, [pattern for pattern in patterns if not header.is_pattern(pattern)])
        }
        excluded = set(header.expand_patterns("exclude", self.exclude))
        if both := explicit & excluded:
            raise UserError(f"The column {min(both)!r} is both data.{assigned[min(both)]} and in data.exclude.")
        excluded |= {*index_names, *filter(_UNNAMED_INDEX.fullmatch, names)} - explicit
        for key, patterns in lists.items():
            unassigned = (name for name in header.expand_patterns(key, patterns) if assigned.get(name, key) == key)
            lists[key] = tuple(assign_role(key, name) for name in unassigned if name not in excluded)
            if not lists[key] and (patterns or key == "covariates"):
                raise UserError(f"data.{key} names no column that is free of other roles. Name at least one.")
        covariates = lists["covariates"]
        for pattern in self.categorical:
            if set(header.expand_patterns("categorical", [pattern])).isdisjoint(covariates):
                raise UserError(f"data.categorical names {pattern!r}, which is not among data.covariates.")
        return replace(
            self,
            single=single,
            covariates=covariates,
            predictions=lists["predictions"],
            categorical=tuple(
                name for name in header.expand_patterns("categorical", self.categorical) if name in covariates
            ),
            exclude=(),
            wildcard_matches=tuple(name for name in covariates if name not in explicit),
        )


class _ColumnLookup:
    """Column lookup that ignores letter case and spaces, unless a name matches exactly."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = [(name, normalize_label(name)) for name in names if name]
        self.spellings: dict[str, list[str]] = defaultdict(list)
        for name, normalized in self._names:
            self.spellings[normalized].append(name)

    def is_pattern(self, name: str) -> bool:
        return ("*" in name or "?" in name) and normalize_label(name) not in self.spellings

    def match_name(self, name: str, wildcards: bool = True) -> list[str]:
        if wildcards and self.is_pattern(name):
            pattern = re.compile(translate(normalize_label(name).replace("[", "[[]")))
            return [column for column, normalized in self._names if pattern.fullmatch(normalized)]
        matches = self.spellings.get(normalize_label(name), [])
        return [name] if name in matches else list(dict.fromkeys(matches))

    def expand_patterns(self, key: str, patterns: Sequence[str], wildcards: bool = True) -> list[str]:
        """List the matching columns in the order of ``patterns``, and for one wildcard in header order."""
        columns = []
        for pattern in patterns:
            if not (matches := self.match_name(pattern, wildcards)):
                suggestion = format_suggestion(pattern, (name[:60] for name, _ in self._names))
                hint = "" if pattern.isascii() else " If the names are garbled, set data.encoding."
                raise UserError(f"data.{key}: the table has no column {pattern!r}. {suggestion}{hint}")
            if len(matches) > 1 and not self.is_pattern(pattern):
                options = " or ".join(map(repr, matches))
                raise UserError(f"data.{key}: {pattern!r} could be {options}. Spell it exactly.")
            columns += matches
        return list(dict.fromkeys(columns))


class Header(NamedTuple):
    """A row of column names, and the number of configured names in it."""

    row_number: int
    names: list[str]
    match_count: int


class DataRows(NamedTuple):
    """The 1-based numbers of the data rows, the other rows' counts by reason, and 1 if row names shift the cells.

    ``empty_mask`` marks the data rows in which every cell is empty.
    """

    numbers: Array
    excluded: dict[str, int]
    column_offset: int
    empty_mask: Array


def find_header(rows: Iterable[list[str]], roles: Roles, configured_row: int | None) -> Header:
    """Return the configured row, or else the first of the top rows that holds the most configured names."""
    headers = [Header(0, [], 0)]
    for number, cells in enumerate(islice(rows, configured_row or MAX_HEADER_ROW), 1):
        if configured_row in (None, number):
            names = [cell.strip().lstrip("\ufeff") for cell in cells]
            while names and not names[-1]:
                names.pop()
            headers.append(Header(number, names, roles.count_matches(names)))
    return max(headers, key=lambda header: (header.match_count, sum(map(bool, header.names))))


def select_rows(rows: Iterable[list[str]], header: Header, roles: Roles, allow_row_names: bool = False) -> DataRows:
    """Separate the data rows from titles, empty rows and footers, and check their lengths against the header.

    Without a treatment role the rows are new ones, so a row of empty cells is data and gets its prediction.
    """
    width, treatment = len(header.names), roles.single.get("treatment")
    numbers, lengths, used_lengths = array("q"), array("i"), array("i")
    tail: deque[list[str]] = deque(maxlen=_FOOTER_SEARCH_ROWS)
    row_names, empty_count, empty_numbers = set(), 0, []
    for number, cells in islice(enumerate(rows, 1), header.row_number, None):
        if not (cells and cells[0][:1].isalnum()) and not "".join(cells).strip().strip("\0\x1a \t"):
            if treatment or (len(cells) < width > 1):
                empty_count += 1
                continue
            cells = [""] * width
            empty_numbers.append(number)
        used_length = len(cells)
        while used_length > width and not cells[used_length - 1].strip():
            used_length -= 1
        if allow_row_names and len(cells) == width + 1:
            row_names.add(cells[0])
        numbers.append(number)
        lengths.append(len(cells))
        used_lengths.append(used_length)
        tail.append(cells)
    # R's write.table starts each row with a unique row name, for which the header has no cell.
    offset = int(len(row_names) == len(numbers) > 1 and max(used_lengths) > width)
    footer_count = 0 if offset else _count_footer_rows(list(tail), header, roles)
    row_count = len(numbers) - footer_count
    if not offset and (invalid := np.flatnonzero(np.asarray(used_lengths)[:row_count] != width)).size:
        raise UserError(
            f"Row {numbers[invalid[0]]} has {lengths[invalid[0]]} cells, and the header has {width}. Give every column "
            "a name and a cell, quote any value that holds the separator, or set data.separator and data.header_row."
        )
    excluded = {"title": header.row_number - 1, "empty": empty_count, "footer": footer_count}
    return DataRows(np.asarray(numbers)[:row_count], excluded, offset, np.isin(numbers, empty_numbers)[:row_count])


def _count_footer_rows(rows: list[list[str]], header: Header, roles: Roles) -> int:
    """Count the trailing totals and notes. A row with a valid treatment is never one of them."""
    treatment = roles.single.get("treatment")
    arms = {normalize_label(arm) for arm in roles.arms if arm is not None} | BOOLEAN_LABELS.keys()
    for count, cells in enumerate(reversed(rows)):
        first, *others = [cell.strip() for cell in cells if cell.strip()] or [""]
        is_short_text = len(cells) < len(header.names) and not any(cell[-1].isdigit() for cell in others)
        is_note = _NOTE.search(first) and (is_short_text or (not others and len(header.names) > 1))
        if not (is_note or _TOTAL.fullmatch(normalize_label(first))):
            return count
        index = header.names.index(treatment) if treatment else list(map(str.strip, cells)).index(first)
        values = [normalize_label(row[index]) if index < len(row) else "" for row in rows]
        value = values[-1 - count]
        if value and (values.count(value) > 1 or value in (arms if treatment else roles.known_labels)):
            return count
    return len(rows)
