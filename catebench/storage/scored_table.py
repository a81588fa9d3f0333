"""Write a user's rows with added columns, as text that a spreadsheet does not run or as Parquet."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetWriter

from catebench.data.covariates import normalize_label
from catebench.data.tables.cells import Cells, format_cells
from catebench.errors import UserError, format_error
from catebench.storage.files import stage_file

_PARQUET_SUFFIXES = (".parquet", ".pq")
_FORMULA = r"^([\t\r]|[\s\p{Z}]*[-+=@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}])"
# A signed amount, or a placeholder for a missing value. Neither can hold an operator, a reference or a function.
_LITERAL = r"(?i)^ *([-+][\p{Sc}\p{Zs}]*[.,]?\d[\d.,'\x{2019}\p{Zs}]*(e[-+]?\d+)?[%\p{Sc}]?|[-+]inf(inity)?|-+|\++) *$"


def require_output_format(path: Path) -> None:
    """Raise `UserError` unless the extension of ``path`` is one that `write_scored_table` writes."""
    if path.suffix.lower() not in (".csv", ".tsv", *_PARQUET_SUFFIXES) or path.is_dir():
        raise UserError(f"--output must name a .csv, .tsv or .parquet file, not {str(path)!r}.")


def write_scored_table(path: Path, cells: Cells, added: Mapping[str, pa.Array]) -> int:
    """Replace ``path`` atomically with ``cells`` and the columns ``added``. Return the count of escaped cells."""
    is_parquet, names = path.suffix.lower() in _PARQUET_SUFFIXES, cells.schema.names
    for name in names:
        if normalize_label(name) in map(normalize_label, added):
            raise UserError(f"--input already has a column {name!r}, which --predict adds. Rename or remove it.")
        if is_parquet and names.count(name) > 1:
            raise UserError(f"--input has two columns called {name!r}. Rename one, or write a .csv file.")
    schema = pa.schema([*cells.schema, *((name, column.type) for name, column in added.items())], cells.schema.metadata)
    batches, escaped_count = _append_columns(cells, added, schema), 0
    try:
        # The replacement of a private file stays private.
        with stage_file(path, b"", path.stat().st_mode | 0o200 if path.exists() else 0o666) as temporary_path:
            if is_parquet:
                with ParquetWriter(temporary_path, schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)
            else:
                separator = "\t" if path.suffix.lower() == ".tsv" else cells.dialect.separator
                escaped_count = _write_text(temporary_path, schema.names, batches, cells, separator)
            temporary_path.replace(path)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Cannot write --output {path}, which is unchanged. {format_error(error)}") from error
    return escaped_count


def _append_columns(cells: Cells, added: Mapping[str, pa.Array], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    offset, row_count = 0, len(next(iter(added.values())))
    for batch in cells.batches:
        if (offset := offset + len(batch)) > row_count:
            break
        columns = [column[offset - len(batch) : offset] for column in added.values()]
        yield pa.record_batch([*batch.columns, *columns], schema=schema)
    if offset != row_count:
        raise UserError("--input changed while it was read. Run again when it is complete.")


def _write_text(path: Path, names: list[str], batches: Iterator[pa.RecordBatch], cells: Cells, separator: str) -> int:
    dialect, escaped_count = cells.dialect, 0

    def encode_column(column: pa.Array) -> list[str]:
        nonlocal escaped_count
        text = format_cells(column)
        if pa.types.is_floating(column.type):
            text = pc.replace_substring(text, ".", dialect.decimal)
        values = text.fill_null("").to_pylist()
        candidates = pc.indices_nonzero(pc.match_substring_regex(text, _FORMULA))
        for index in candidates.filter(
            pc.invert(pc.match_substring_regex(text.take(candidates), _LITERAL))
        ).to_pylist():
            values[index] = f"'{values[index]}"
            escaped_count += 1
        return values

    with path.open("w", encoding=dialect.encoding, newline="") as file:
        file.write(dialect.byte_order_mark)
        writer = csv.writer(file, delimiter=separator, lineterminator=dialect.line_terminator)
        writer.writerow(encode_column(pa.array(names)))
        for batch in batches:
            writer.writerows(zip(*map(encode_column, batch.columns), strict=True))
    return escaped_count
