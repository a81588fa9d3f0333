"""Convert the cells of a column to numbers or labels, or name the cell that prevents it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from catebench.data.covariates import (
    factorize_labels,
    is_mostly_numeric,
    list_categories,
    normalize_label,
    require_no_dates,
)
from catebench.data.validation import parse_booleans
from catebench.errors import UserError
from catebench.types import Array

TEXT = pd.ArrowDtype(pa.large_string())

_EXPONENT = r"(e[-+]?\d+)?"
_UNMARKED = r"\d+|\d+(\.\d+)?e[-+]?\d+|[1-9]\d{0,2}([ ']\d{3})+|inf(inity)?"
_NUMBER_PATTERNS = {
    None: _UNMARKED,
    ".": rf"{_UNMARKED}|(\d+\.?\d*|\.\d+){_EXPONENT}|[1-9]\d{{0,2}}(([, ']\d{{3}})+|(,\d\d)+,\d{{3}})(\.\d*)?",
    ",": rf"{_UNMARKED}|(\d+,?\d*|,\d+){_EXPONENT}|[1-9]\d{{0,2}}([. ']\d{{3}})+(,\d*)?",
}
_MULTI_SELECT = r"[1-9]\d?,[1-9]\d?"
_MIN_EVIDENCE_FRACTION = 0.05
_QUANTITY_WITH_UNIT = r"\s*-?\d[\d.,]*\s*[^\d\s]{1,8}\s*"
_SMALL_CATEGORY_COUNT = 20
_NONRESPONSE_LABEL = re.compile(r"refus|n.t know|missing|unknown|not (appl|asked|stated)|no (answer|resp)|^(n/?a|dk)$")
_NONRESPONSE_CODE = re.compile(r"-\d+|9+[5-9]|([678])\1+")


@dataclass(frozen=True)
class NumberFormat:
    """A decimal mark, and the marks for which a cell such as 1,234 or 1.234 is rejected as ambiguous."""

    decimal: str | None = None
    ambiguous_marks: str = ""


def infer_number_format(columns: Iterable[Any], default: str | None) -> NumberFormat:
    """Infer the decimal mark from the cells that are valid under only one, such as 0,25 or 12.5.

    That mark resolves the ambiguous cells only if enough cells support it, so that a typo or a multi-select answer
    such as 1,2 never rescales another cell.
    """
    point_count = comma_count = multi_select_count = ambiguous_count = 0
    for column in columns:
        cells = _normalize_cells(pa.array(column))
        cells = cells.filter(pc.match_substring_regex(cells, "[.,]"))
        point, comma = (_match_cells(cells, _NUMBER_PATTERNS[mark]) for mark in ".,")
        point_count += int((point & ~comma).sum())
        comma_count += int((comma & ~point).sum())
        multi_select_count += _match_cells(cells.filter(comma & ~point), _MULTI_SELECT).sum()
        ambiguous_count = max(ambiguous_count, (~_match_cells(cells.filter(point & comma), _UNMARKED)).sum())
    mark, evidence = (",", comma_count - multi_select_count) if comma_count > point_count else (".", point_count)
    if evidence >= max(2, _MIN_EVIDENCE_FRACTION * ambiguous_count):
        return NumberFormat(mark)
    if default:
        return NumberFormat(default, "," if default == "." else "")
    return NumberFormat(mark, ".,")


def parse_numbers(column: Any, number_format: NumberFormat, missing: Sequence[str]) -> tuple[Array, Array]:
    """Parse a text column. Return floats, and a mask of the cells that are neither a number nor missing."""
    cells = pa.array(column, pa.large_string())
    is_point = number_format.decimal == "." and "." not in number_format.ambiguous_marks
    if is_point or not pc.any(pc.match_substring(cells, ".")).as_py():
        with suppress(pa.ArrowInvalid):  # fast path for plain numbers
            present = pc.if_else(pc.is_in(cells, pa.array(["", *missing], cells.type)), None, cells)
            return present.cast(pa.float64()).to_numpy(zero_copy_only=False), np.zeros(len(cells), dtype=bool)
    cells = _normalize_cells(cells)
    valid = _match_cells(cells, _NUMBER_PATTERNS[number_format.decimal])
    if number_format.ambiguous_marks:
        valid &= ~_match_cells(cells, rf"[1-9]\d{{0,2}}[{number_format.ambiguous_marks}]\d{{3}}")
    # A point before an exponent is a decimal point in every format.
    thousands = r"[ ']|\.(\d{3})\b" if number_format.decimal == "," else r"[ ',]()"
    digits = pc.replace_substring(pc.replace_substring_regex(cells.filter(valid), thousands, r"\1"), ",", ".")
    values = np.full(len(cells), np.nan)
    values[valid] = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_missing = pc.is_in(cells, pa.array(["", *map(normalize_label, missing)], cells.type))
    return values, ~(valid | is_missing.to_numpy(zero_copy_only=False))


def as_text(column: Any) -> Any:
    """Convert a Series to `TEXT`. A float gets an exponent, so that every `NumberFormat` parses it exactly."""
    if pd.api.types.infer_dtype(column) != "string":
        column = pd.Series(list(map(_format_cell, column.astype(object))), column.index, object, column.name)
    return column.astype(TEXT)


def _format_cell(value: Any) -> str | None:
    if isinstance(value, list | dict | set | np.ndarray):
        raise UserError(f"A column holds lists, such as {str(value)[:40]}. Give each value its own column.")
    if pd.isna(value):
        return None
    if isinstance(value, float | np.floating):
        return str(int(value)) if value.is_integer() and abs(float(value)) < 2**53 else f"{value:.17e}"
    if isinstance(value, Decimal):
        return str(int(value)) if value == int(value) else f"{float(value):.17e}"
    return str(value)


def _normalize_cells(cells: Any) -> Any:
    cells = cells.fill_null("")
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-"), "\u2019", "'")
    return pc.ascii_lower(pc.ascii_trim(cells, " \t\r\n\0"))


def _match_cells(cells: Any, pattern: str) -> Array:
    return pc.match_substring_regex(cells, rf"^[-+]?({pattern})$").to_numpy(zero_copy_only=False)


@dataclass(frozen=True)
class ColumnParser:
    """Parser for the columns of one table. ``value_labels`` has Stata's label for each code, by column name."""

    number_format: NumberFormat
    missing: Sequence[str]
    value_labels: Mapping[str, Mapping[int, str]]

    def parse_numeric(self, column: Any, remedy: str = "") -> Array:
        """Return finite floats, with NaN for missing values. True/false and yes/no become 1 and 0."""
        if labels := self.get_value_labels(column):
            return self._parse_labeled_numbers(column, labels)
        values, invalid = self._parse_cells(column)
        if invalid.any():
            raise self._make_number_error(column, invalid, remedy)
        return values

    def parse_labels(self, column: Any, case_sensitive: bool | None = None, keep: Sequence[Any] = ()) -> Any:
        """Return a categorical Series of normalized labels. A label in ``keep`` is never missing."""
        missing = set(map(normalize_label, self.missing)) - {normalize_label(arm) for arm in keep if arm is not None}
        codes, labels = factorize_labels(column, case_sensitive, missing)
        return pd.Series(pd.Categorical.from_codes(codes, pd.Index(labels, object)), column.index, name=column.name)

    def parse_covariate(self, column: Any) -> Array | None:
        """Return the floats of a numeric covariate, or None for a categorical one. Reject dates and ids."""
        name, remedy = column.name, f" If its values are labels, add {column.name!r} to data.categorical."
        if column.dtype == "category":
            return None
        if column.dtype.kind in "mM":
            require_no_dates(name, column)
        values, invalid = self._parse_cells(column)
        if not invalid.any():
            return values
        present = column[invalid | ~np.isnan(values)]
        if is_mostly_numeric(present) or invalid.sum() <= len(present) / 2:
            raise self._make_number_error(column, invalid, remedy)
        require_no_dates(name, present)
        if (count := len(labels := list_categories(name, present, False))) > _SMALL_CATEGORY_COUNT:
            if pd.Series(labels).str.fullmatch(_QUANTITY_WITH_UNIT).mean() > 0.5:
                raise self._make_number_error(column, invalid, remedy)
            if count > len(present) / 2:
                raise UserError(
                    f"The covariate {name!r} has {count:,} different text values in {len(present):,} rows, like an id "
                    f"or free text. Add it to data.exclude.{remedy}"
                )
        return None

    def get_value_labels(self, column: Any) -> dict[float, str]:
        """Return the Stata labels of the codes that occur. Codes that share a label stay distinct."""
        if not (labels := self.value_labels.get(column.name)) or column.dtype.kind not in "iuf":
            return {}
        missing = set(map(normalize_label, self.missing))
        labels = {code: labels[code] for code in column.dropna().unique().tolist() if labels.get(code)}
        counts = Counter(map(normalize_label, labels.values()))
        return {
            code: "" if missing & {normalize_label(code), key} else f"{label} ({code:g})" if counts[key] > 1 else label
            for code, label in labels.items()
            if (key := normalize_label(label))
        }

    def apply_value_labels(self, column: Any) -> Any:
        """Replace Stata codes by their labels. A quantity with a few labeled codes becomes text, not categorical."""
        if not (labels := self.get_value_labels(column)):
            return column
        text = as_text(column.astype(object).map(lambda code: labels.get(code, code)))
        return text if not any(labels.values()) or is_mostly_numeric(text) else text.astype("category")

    def _parse_labeled_numbers(self, column: Any, labels: Mapping[float, str]) -> Array:
        """Use the codes, unless the labels are yes/no, or show that the codes are not quantities."""
        column = column.mask(column.isin([code for code, label in labels.items() if not label]))
        values = self._parse_cells(column)[0]
        if (binary := parse_booleans(self.apply_value_labels(column.where(~np.isnan(values))))) is not None:
            return binary
        codes = set(np.unique(values[~np.isnan(values)]).tolist())
        for code, label in labels.items():
            is_sentinel = _NONRESPONSE_CODE.fullmatch(f"{code:g}") and codes.isdisjoint((-code, abs(code) - 1))
            if label and (_NONRESPONSE_LABEL.search(normalize_label(label)) or (is_sentinel and label[0].isalpha())):
                raise UserError(
                    f"The column {column.name!r} holds {code:g} in row {column.index[np.argmax(values == code)]}, "
                    f"which is labeled {label!r} and is not a quantity. Add {code:g} to data.blanks, or drop its label."
                )
        if len(codes) == 2 and codes != {0, 1} and re.match(r"(?i)(no|not|never)\b", labels.get(max(codes), "")):
            raise UserError(
                f"The column {column.name!r} has the higher code for {labels[max(codes)]!r}, which would reverse the "
                "sign of the effect. Recode it as 0/1."
            )
        return values

    def _parse_cells(self, column: Any) -> tuple[Array, Array]:
        if column.dtype.kind in "biuf":
            values, invalid = column.to_numpy(dtype=float, na_value=np.nan), np.zeros(len(column), dtype=bool)
        else:
            values, invalid = parse_numbers(as_text(column), self.number_format, self.missing)
            if invalid.any() and (binary := parse_booleans(column.where(invalid | ~np.isnan(values)))) is not None:
                values, invalid = binary, np.zeros_like(invalid)
        missing_codes, _ = parse_numbers(self.missing, NumberFormat("."), ())
        if (is_missing := np.isin(values, missing_codes[~np.isnan(missing_codes)])).any():
            values = np.where(is_missing, np.nan, values)
        if (infinite := np.isinf(values)).any():
            row = column.index[infinite.argmax()]
            raise UserError(f"The column {column.name!r} is infinite in row {row}. Correct it, or leave it empty.")
        return values, invalid

    def _make_number_error(self, column: Any, invalid: Array, remedy: str) -> UserError:
        cell = str(column.iloc[index := int(invalid.argmax())])
        prefix = f"The column {column.name!r} holds {cell[:40]!r} in row {column.index[index]}"
        valid_marks = [mark for mark in ".," if not parse_numbers([cell], NumberFormat(mark), ())[1][0]]
        if len(valid_marks) == 2:
            return UserError(f"{prefix}, which is ambiguous. Set data.decimal=point or data.decimal=comma.")
        if valid_marks:
            return UserError(
                f"{prefix}, but the table is read with the decimal mark {self.number_format.decimal!r}. Use one mark "
                f"for all numbers, or set data.decimal.{remedy}"
            )
        others = f" (one of {invalid.sum():,} such cells)" if invalid.sum() > 1 else ""
        return UserError(
            f"{prefix}, which is not a number{others}. Correct it, or add it to data.blanks if it is missing.{remedy}"
        )
