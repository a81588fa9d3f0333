"""Read every column of a file's data rows without interpreting them, so that they can be written again intact."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from catebench.data.tables.parsing import infer_number_format
from catebench.data.tables.readers import Layout, Table, decompress_file, get_format, get_opener
from catebench.data.tables.roles import ReadOptions
from catebench.errors import UserError

_BATCH_CELLS = 500_000
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class Dialect:
    """How a text file is written."""

    separator: str = ","
    decimal: str = "."
    encoding: str = "utf-8"
    line_terminator: str = "\n"
    byte_order_mark: str = ""


@dataclass(frozen=True)
class Cells:
    """All the columns of a file's data rows, in order. A text file's cells are strings, as they are spelled."""

    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]
    dialect: Dialect = Dialect()


def read_cells(path: Path, table: Table, options: ReadOptions) -> Cells:
    """Read the rows that `read_table` found in ``path`` and returned as ``table``, with all their columns."""
    if table.layout is None:
        return _read_stata_cells(path) if get_format(path) == ".dta" else _read_parquet_cells(path)
    if table.layout.cells is None:
        return _read_text_cells(path, table, table.layout, options)
    return _read_sheet_cells(table.layout.cells, table.layout)


def _read_text_cells(path: Path, table: Table, layout: Layout, options: ReadOptions) -> Cells:
    encoding, separator, header, rows = table.encoding or "utf-8", layout.separator, layout.header, layout.rows
    with get_opener(path)("rt", encoding=encoding, newline="") as file:
        first_line = file.readline()
    records = _iterate_verbatim_records(path, encoding, separator)
    names = [""] * rows.column_offset + next(islice(records, header.row_number - 1, None))[: len(header.names)]
    schema, padding = pa.schema([(name, pa.string()) for name in names]), [""] * len(names)
    is_data = np.isin(np.arange(header.row_number, rows.numbers[-1]) + 1, rows.numbers)
    data_records = ((cells + padding)[: len(names)] for keep, cells in zip(is_data, records, strict=False) if keep)
    batches = (
        pa.record_batch(list(zip(*batch, strict=True)), schema=schema)
        for batch in batched(data_records, _BATCH_CELLS // len(names) + 1, strict=False)
    )
    first_batch = next(batches)
    if any(
        pc.match_substring_regex(column, r"^\s*[-+]?[\d.,]*[.,]\d+\s*$").true_count for column in first_batch.columns
    ):
        decimal = infer_number_format(first_batch.columns, table.number_format.decimal).decimal
    else:  # spreadsheets separate by semicolons where the decimal mark is a comma
        decimal = "," if separator == ";" else "."
    prefix = _BYTE_ORDER_MARK if first_line.startswith(_BYTE_ORDER_MARK) else ""
    dialect = Dialect(
        separator, options.decimal or decimal or ".", encoding, "\r\n" if "\r" in first_line else "\n", prefix
    )
    return Cells(schema, chain([first_batch], batches), dialect)


def _iterate_verbatim_records(path: Path, encoding: str, separator: str) -> Iterator[list[str]]:
    """Yield the records that `read_table` sees, with the leading spaces and the line breaks of their cells."""
    record_lines: list[str] = []

    def iterate_lines(file: Any) -> Iterator[str]:
        for line in file:
            record_lines.append(line.removeprefix(_BYTE_ORDER_MARK))
            yield record_lines[-1]

    with get_opener(path)("rt", encoding=encoding, newline="") as file:
        for cells in csv.reader(iterate_lines(file), delimiter=separator, skipinitialspace=True):
            text = separator + "".join(record_lines)
            # Spaces before an opening quote are padding, and any others belong to the cell.
            if separator != " " and f"{separator} " in text:
                verbatim = next(csv.reader(record_lines, delimiter=separator))
                if [cell.lstrip(" ") for cell in verbatim] == [cell.lstrip(" ") for cell in cells]:
                    cells = verbatim
            record_lines.clear()
            yield cells


def _read_sheet_cells(cells: Any, layout: Layout) -> Cells:
    if layout.unsaved_formulas:
        raise UserError(
            f"Cell {layout.unsaved_formulas[0]} is a formula with no saved value, so it cannot be copied. Open the "
            "workbook in a spreadsheet program, recalculate it and save it."
        )
    cells = cells[np.r_[layout.header.row_number, layout.rows.numbers] - 1]
    cells = cells[:, : np.flatnonzero(pd.notna(cells).any(axis=0))[-1] + 1]
    names = ["" if name is None else str(name) for name in cells[0]]
    # Excel reads a CSV file as UTF-8 only if it has a byte-order mark.
    return _make_cells(names, [pd.Series(column) for column in cells[1:].T], Dialect(byte_order_mark=_BYTE_ORDER_MARK))


def _read_stata_cells(path: Path) -> Cells:
    """Read values by their labels, and extended missing values as ``.a`` to ``.z``, as Stata's export does."""
    with pd.read_stata(decompress_file(path), iterator=True, convert_categoricals=False) as reader:
        frame, labels = reader.read(), reader.value_labels()
        label_sets = dict(zip(frame.columns, reader._lbllist, strict=True))  # pandas has no public access to it
    with pd.read_stata(decompress_file(path), iterator=True) as reader:
        incomplete = [name for name in frame if frame[name].dtype.kind == "f" and frame[name].hasnans]
        codes: dict[str, list[Any]] = {name: [] for name in incomplete}
        for _ in range(0, len(frame) if incomplete else 0, chunk_size := _BATCH_CELLS // frame.shape[1] + 1):
            chunk = reader.read(chunk_size, convert_dates=False, convert_categoricals=False, convert_missing=True)
            for name in incomplete:
                spellings = chunk[name][frame[name][chunk.index].isna()].map(str)
                codes[name].append(spellings[spellings != "."])
    columns = []
    for name, column in frame.items():
        text = pd.concat([column.map(labels.get(label_sets[name], {})).dropna(), *codes.get(name, ())])
        columns.append(
            text.reindex(column.index).fillna(format_cells(pa.array(column)).to_pandas()) if len(text) else column
        )
    return _make_cells(list(frame.columns), columns, Dialect())


def _make_cells(names: list[str], columns: list[Any], dialect: Dialect) -> Cells:
    """Convert Series to Arrow. A column of mixed types becomes text, and one of times at midnight becomes dates."""
    arrays = []
    for column in columns:
        column = column.infer_objects() if column.dtype == object and column.notna().all() else column
        kind = pd.api.types.infer_dtype(column)
        if kind.startswith("datetime") and ((times := pd.to_datetime(column).dropna()) == times.dt.normalize()).all():
            column = pd.to_datetime(column).dt.date
        elif column.dtype == object and kind not in ("string", "boolean", "date", "datetime"):
            is_exact = kind in ("integer", "floating", "mixed-integer-float") and column.dropna().abs().max() < 2**53
            column = column if is_exact else column.map(str, na_action="ignore")
        arrays.append(pa.array(column, from_pandas=True))
    table = pa.table(arrays, names)
    return Cells(table.schema, iter(table.to_batches(_BATCH_CELLS // len(names) + 1)), dialect)


def _read_parquet_cells(path: Path) -> Cells:
    from pyarrow.dataset import partitioning
    from pyarrow.parquet import ParquetDataset, ParquetFile

    if not path.is_dir():
        file = ParquetFile(decompress_file(path), pre_buffer=False, buffer_size=1 << 16)
        batches = file.iter_batches(_BATCH_CELLS // len(file.schema_arrow) + 1, use_threads=False)
        return Cells(file.schema_arrow, batches)
    # A partition key that Arrow reads as a number would lose its leading zeros.
    keys = [
        part.partition("=")[0] for part in Path(ParquetDataset(path).files[0]).relative_to(path).parts if "=" in part
    ]
    dataset = ParquetDataset(
        path, partitioning=partitioning(pa.schema([(key, pa.string()) for key in keys]), flavor="hive")
    )
    options = {"schema": dataset.schema, "batch_size": _BATCH_CELLS // len(dataset.schema) + 1, "use_threads": False}
    return Cells(dataset.schema, chain.from_iterable(part.to_batches(**options) for part in dataset.fragments))


def format_cells(column: pa.Array) -> pa.Array:
    """Convert a column to text that loses no digit. A missing value stays missing."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_floating(column.type):
        # Arrow would write a whole number of 11 or more digits, such as an id, with an exponent.
        values = column.to_numpy(zero_copy_only=False).astype(float)
        is_whole = (values == np.trunc(values)) & (np.abs(values) < 2**53)
        integers = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(is_whole, integers, column.cast(pa.string()))
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        return pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
    type_name = str(column.type)
    if pa.types.is_nested(column.type) or any(name in type_name for name in ("binary", "duration", "extension")):
        return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    return column.cast(pa.string())
