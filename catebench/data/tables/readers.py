"""Read the columns that have a role from a file or a DataFrame, without interpreting their values."""

import csv
import gzip
import hashlib
import re
import warnings
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from io import BytesIO
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pyarrow as pa

from catebench.data.covariates import normalize_label, require_table_size, restore_integers
from catebench.data.downloads import compute_checksum
from catebench.data.tables.parsing import TEXT, NumberFormat, as_text, infer_number_format, parse_numbers
from catebench.data.tables.roles import DataRows, Header, ReadOptions, Roles, find_header, select_rows
from catebench.errors import UserError, format_error, format_suggestion, make_unknown_name_error
from catebench.limits import MAX_HEADER_ROW, MAX_LINE_LENGTH, MAX_WORKBOOK_BYTES
from catebench.types import Array

_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|", "space": " "}
_BLOCK_BYTES = 1 << 23
_CHUNK_CELLS = 1_000_000
_MIN_DEFERRED_ROWS = 200_000
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Layout:
    """The location of a table in a text file or a sheet. ``cells`` and ``unsaved_formulas`` are the sheet's."""

    header: Header
    rows: DataRows
    separator: str = ""
    cells: Array | None = None
    unsaved_formulas: tuple[str, ...] = ()


@dataclass
class Table:
    """The columns that have a role, as Series of numbers, times, categories or `TEXT`, indexed by row number."""

    roles: Roles
    columns: dict[str, Any]
    number_format: NumberFormat
    excluded_rows: dict[str, int] = field(default_factory=dict)
    value_labels: dict[str, dict[int, str]] = field(default_factory=dict)
    encoding: str | None = None
    layout: Layout | None = None

    def pop_column(self, name: str) -> Any:
        """Remove and return a column, reading it now if its reader deferred that."""
        column = self.columns.pop(name)
        return column() if callable(column) else column


def resolve_path(path: str | Path, key: str = "data.path") -> Path:
    """Return the path of an existing local file in a supported format, or of a Parquet directory."""
    if "://" in str(path):
        raise UserError(f"{key} must be a file on this machine, not a URL. Download it first.")
    path = Path(path).expanduser()
    if not path.exists():
        siblings = [sibling.name for sibling in path.parent.glob("*.*") if get_format(sibling) in _READERS]
        suggestion = format_suggestion(path.name, siblings) if siblings else f"Correct {key}."
        raise UserError(f"{key}: there is no file {str(path)!r}. {suggestion}")
    if get_format(path) not in _READERS:
        raise UserError(f"Cannot read {path.suffix} files. Save {path.name} as .csv, .tsv, .xlsx, .parquet or .dta.")
    return path


def get_format(path: Path) -> str:
    """Return the extension that selects the reader, ignoring a gzip extension."""
    if path.is_dir():
        return ".parquet"
    if path.suffix.lower() in (".gz", ".gzip"):
        return suffix if (suffix := Path(path.stem).suffix.lower()) in _READERS else ""
    return path.suffix.lower()


def read_table(source: Any, roles: Roles, options: ReadOptions) -> Table:
    """Read a DataFrame, which is not modified, or a path from `resolve_path`."""
    if not isinstance(source, Path):
        options.require_unset("a DataFrame", "sheet", "header_row", "separator", "encoding")
        names = [str(name).strip() for name in source.columns]
        roles = roles.resolve_names(names)
        columns = {name: source.iloc[:, names.index(name)] for name in roles.columns}
        return _build_table(columns, source.index, roles, options)
    try:
        return _READERS[get_format(source)](source, roles, options)
    except UserError, MemoryError, ImportError:
        raise
    except Exception as error:  # each library has its own exception types
        raise UserError(f"{source.name} is damaged, or has the wrong extension. {format_error(error)}") from error


def compute_content_checksum(source: Any) -> str:
    """Compute the SHA-256 of a file, of a directory's data files, or of a DataFrame's names, dtypes and values."""
    digest = hashlib.sha256()
    if isinstance(source, Path):
        if not source.is_dir():
            return compute_checksum(source)
        for path in _list_data_files(source):
            digest.update(f"{path.relative_to(source).as_posix()}\0{compute_checksum(path)}".encode())
        return digest.hexdigest()
    require_table_size(len(source), 0)
    for name, column in source.items():
        digest.update(repr((name, str(column.dtype), len(column))).encode())
        if column.dtype.kind == "O" and pd.api.types.infer_dtype(column) not in ("string", "categorical"):
            column = column.astype(object).map(repr)
        digest.update(pd.util.hash_pandas_object(column, index=False).to_numpy().tobytes())
    return digest.hexdigest()


def list_timestamps(path: Path) -> list[tuple[int, int, int]]:
    """List the size and change times of a file or of a directory's data files, to detect a concurrent write."""
    statuses = map(Path.stat, _list_data_files(path) if path.is_dir() else [path])
    return [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def _build_table(columns: dict[str, Any], index: Any, roles: Roles, options: ReadOptions, default: Any = ".") -> Table:
    require_table_size(len(index), len(columns))
    for name, column in columns.items():
        column = pd.Series(column.array, index, name=name, copy=False)
        columns[name] = column if column.dtype.kind in "biufmM" or column.dtype == "category" else as_text(column)
    return Table(
        roles, columns, _get_number_format(columns.values(), roles, options, options.default_decimal or default)
    )


def _get_number_format(columns: Iterable[Any], roles: Roles, options: ReadOptions, default: Any) -> NumberFormat:
    label_columns = roles.label_columns
    text = (column for column in columns if column.dtype == TEXT and column.name not in label_columns)
    return NumberFormat(options.decimal) if options.decimal else infer_number_format(text, default)


def get_opener(path: Path) -> Callable[..., IO[Any]]:
    """Select by content, because pandas' docs name a Parquet file with internal compression ``.parquet.gzip``."""
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    return partial(opener, path)


def decompress_file(path: Path) -> Any:
    """Return ``path``, or for a gzipped file its content, since the binary formats need random access."""
    if path.is_dir():
        return path
    with get_opener(path)("rb") as file:
        if not isinstance(file, gzip.GzipFile):
            return path
        if len(content := file.read(MAX_WORKBOOK_BYTES + 1)) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{path.name} unzips to over the limit of {MAX_WORKBOOK_BYTES:,} bytes. Decompress it.")
    return BytesIO(content)


def _read_csv(path: Path, roles: Roles, options: ReadOptions) -> Table:
    options.require_unset("a text file", "sheet")
    configured = _SEPARATORS.get(options.separator or "", options.separator)
    if configured is not None and len(configured) != 1:
        raise UserError(f"data.separator must be one character, or comma, semicolon, tab or space, not {configured!r}.")
    encoding = options.encoding or _detect_encoding(path)
    open_text = partial(get_opener(path), "rt", encoding=encoding, errors="surrogateescape")
    iterate_records = partial(_iterate_records, open_text, reject_utf8=not options.encoding and encoding == "cp1252")
    headers = {
        separator: find_header(iterate_records(separator, strict=False), roles, options.header_row)
        for separator in ([configured] if configured else dict.fromkeys(_SEPARATORS.values()))
    }
    separator = max(headers, key=lambda key: (headers[key].match_count, key != " ", len(headers[key].names)))
    header = headers[separator]
    if len(header.names) == 1 < len(roles.columns):
        raise UserError(f"The header {header.names[0][:60]!r} is a single column. Set data.separator.")
    roles = roles.resolve_names(header.names)
    require_table_size(_count_lines(path) - header.row_number, len(roles.columns))
    # pandas pads a short row and accepts an unclosed quote, so the csv module checks the structure first.
    rows = select_rows(iterate_records(separator, strict=True), header, roles, separator != ",")
    names = {header.names.index(name) + rows.column_offset: name for name in roles.columns}
    if not len(rows.numbers):
        return _build_table({name: pd.Series(dtype=TEXT) for name in roles.columns}, rows.numbers, roles, options)

    def read_chunks(positions: list[int]) -> Iterator[Any]:
        with open_text() as file:
            for chunk in pd.read_csv(
                file,
                sep=separator,
                header=None,
                usecols=positions,
                skiprows=set(np.setdiff1d(np.arange(rows.numbers[-1]), rows.numbers - 1, True).tolist()),
                nrows=len(rows.numbers),
                dtype=TEXT,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                chunksize=_CHUNK_CELLS // len(header.names) + 1,
                names=range(len(header.names) + rows.column_offset),
                index_col=False,
            ):
                yield chunk.rename(columns=names)

    # Text needs several times the memory of floats, so each chunk is parsed as soon as that is unambiguous.
    default = "." if separator == "," else options.default_decimal
    number_format, offset = NumberFormat(), 0
    numbers = {name: np.empty(len(rows.numbers)) for name in roles.columns if name not in roles.label_columns}
    text: dict[str, list[Any]] = {}
    for chunk in read_chunks(list(names)):
        if offset == 0:
            inferred = _get_number_format((column for _, column in chunk.items()), roles, options, None)
            number_format = number_format if inferred.ambiguous_marks else inferred
        for name, column in chunk.items():
            if name in numbers:
                values, invalid = parse_numbers(column, number_format, options.missing)
                numbers[name][offset : offset + len(chunk)] = values
                if invalid.any():
                    del numbers[name]
            if name not in numbers and (offset == 0 or name in text):
                text.setdefault(name, []).append(column)
        offset += len(chunk)
    if remaining := [position for position, name in names.items() if name not in numbers and name not in text]:
        text |= {name: [column] for name, column in pd.concat(read_chunks(remaining)).items()}
    columns = {
        name: pd.concat(text[name]) if name in text else pd.Series(numbers[name], copy=False) for name in roles.columns
    }
    decimal = number_format.decimal
    table = _build_table(columns, pd.Index(rows.numbers), roles, ReadOptions(decimal=decimal), default)
    table.excluded_rows, table.encoding, table.layout = rows.excluded, encoding, Layout(header, rows, separator)
    return table


def _detect_encoding(path: Path) -> str:
    """Return the encoding that a byte-order mark names, or UTF-8 if the first block is valid in it, or cp1252."""
    from bs4 import UnicodeDammit

    with get_opener(path)("rb") as file:
        block = file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES).removesuffix(b"\n")  # ends between characters
    # latin-1 accepts any bytes, so that no statistical detector runs. Reading then rejects what cp1252 lacks.
    encoding = UnicodeDammit(block or b" ", user_encodings=["utf-8", "cp1252", "latin-1"]).original_encoding
    return str(encoding).replace("latin-1", "cp1252")


def _iterate_records(open_text: Any, separator: str, strict: bool, reject_utf8: bool) -> Iterator[list[str]]:
    def iterate_lines(file: Any) -> Iterator[str]:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise UserError(f"Line {number} is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
            if not line.isascii():
                _require_decoded(line, number, file.encoding, reject_utf8)
            yield line.removeprefix("\ufeff")

    row_count = 0
    try:
        with open_text() as file:
            for cells in csv.reader(iterate_lines(file), delimiter=separator, skipinitialspace=True, strict=strict):
                yield cells
                row_count += 1
    except (UnicodeError, LookupError) as error:
        raise UserError(f"The file cannot be decoded ({error}). Correct data.encoding.") from None
    except csv.Error as error:
        if strict:
            raise UserError(
                f'Row {row_count + 1} cannot be read ({error}). Check it for a quote (") that is not closed, or that '
                "is not followed by the separator."
            ) from None


def _require_decoded(line: str, number: int, encoding: str, reject_utf8: bool) -> None:
    """Reject an undecoded byte, and with ``reject_utf8`` a UTF-8 character that ``encoding`` has garbled."""
    if reject_utf8 and not (text := line.encode(encoding, "surrogateescape").decode(errors="ignore")).isascii():
        raise UserError(
            f"Line {number} holds {max(text)!r} in UTF-8, but the file also has bytes that are not UTF-8. Set "
            "data.encoding=utf-8 to find the first of them, or data.encoding=cp1252 if that is the file's encoding."
        )
    if match := _UNDECODED_BYTE.search(line):
        raise UserError(
            f"Line {number} holds the byte {ord(match[0]) & 0xFF:#x}, which is not valid {encoding}. Correct it, or "
            "set data.encoding, such as cp1252, cp1251 or shift_jis."
        )


def _count_lines(path: Path) -> int:
    """Count lines, stopping once they exceed the row limit."""
    line_count = 0
    with get_opener(path)("rb") as file, suppress(UserError):
        while block := file.read(_BLOCK_BYTES):
            line_count += block.count(b"\n")
            require_table_size(line_count - MAX_HEADER_ROW, 0)
    return line_count


def _read_excel(path: Path, roles: Roles, options: ReadOptions) -> Table:
    options.require_unset("an Excel file", "separator", "encoding")
    with ZipFile(source := decompress_file(path)) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_WORKBOOK_BYTES:
            raise UserError(
                f"The workbook unzips to {size:,} bytes, and the limit is {MAX_WORKBOOK_BYTES:,}. Save it as CSV."
            )
        with pd.ExcelFile(source, engine="calamine") as book:
            title, header = _find_sheet(book, roles, options)
            frame = _read_sheet(book, title)
        errors, formulas = _find_valueless_cells(archive, title)
    roles = roles.resolve_names(header.names)
    overrides = {cell: text for cell, text in (errors | formulas).items() if cell[1] < len(header.names)}
    cells = frame.reindex(range(max([len(frame), *(row for row, _ in overrides)])), fill_value="").to_numpy(copy=True)
    for (row, position), text in overrides.items():
        cells[row - 1, position] = text
    rows = select_rows((list(map(str, row)) for row in cells[:, : len(header.names)]), header, roles)
    positions, row_numbers = {header.names.index(name): name for name in roles.columns}, set(rows.numbers.tolist())
    if unsaved := [(row, position) for row, position in formulas if row in row_numbers and position in positions]:
        raise UserError(
            f"Cell {formulas[unsaved[0]]} (column {positions[unsaved[0][1]]!r}) is the first of {len(unsaved):,} "
            "formulas with no saved value. Open the workbook in a spreadsheet program, recalculate it and save it."
        )
    cells[cells == ""] = None
    columns = {
        name: pd.Series(cells[rows.numbers - 1, position]).infer_objects() for position, name in positions.items()
    }
    table = _build_table(columns, pd.Index(rows.numbers), roles, options, None)
    references = tuple(reference for (row, _), reference in formulas.items() if row in row_numbers)
    table.excluded_rows, table.layout = rows.excluded, Layout(header, rows, cells=cells, unsaved_formulas=references)
    return table


def _read_sheet(book: Any, title: str, row_count: int | None = None) -> Any:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from pandas' call to calamine
            return pd.read_excel(book, title, header=None, nrows=row_count, dtype=object, na_filter=False)
    except Exception as error:
        if "Cell limit" not in str(error):
            raise
        raise UserError(f"The sheet {title!r} is too large: {error}. Delete the cells far outside the table.") from None


def _find_sheet(book: Any, roles: Roles, options: ReadOptions) -> tuple[str, Header]:
    """Find the configured sheet, by name or 1-based index, or else the only one that has the configured columns."""
    titles = book.sheet_names
    if (sheet := options.sheet) is not None:
        by_index = titles[sheet - 1 : sheet] if isinstance(sheet, int) and sheet > 0 else []
        if not (titles := [title for title in titles if normalize_label(title) == normalize_label(sheet)] or by_index):
            raise make_unknown_name_error("data.sheet", sheet, book.sheet_names)
    frames = {title: _read_sheet(book, title, options.header_row or MAX_HEADER_ROW) for title in titles}
    headers = {
        title: find_header((list(map(str, row)) for row in frame.to_numpy()), roles, options.header_row)
        for title, frame in frames.items()
    }
    best = max(headers, key=lambda title: (headers[title].match_count, len(headers[title].names)))
    roles.resolve_names(headers[best].names)
    if len(ties := [title for title in headers if headers[title].match_count == headers[best].match_count > 0]) > 1:
        raise UserError(f"The sheets {', '.join(map(repr, ties))} all have the columns. Set data.sheet.")
    return best, headers[best]


def _find_valueless_cells(archive: ZipFile, title: str) -> tuple[dict[tuple[int, int], str], ...]:
    """Find the error cells and the uncalculated formulas, both of which calamine reads as empty.

    Returns each error's text and each formula's reference, by row number and column index.
    """
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    sheet = next(sheet for sheet in workbook.iterfind(".//{*}sheet") if sheet.get("name") == title)
    identifier = next(value for key, value in sheet.items() if key.endswith("}id"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(item.attrib["Target"] for item in relationships if item.get("Id") == identifier)
    content = archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    # XlsxWriter saves 0 as the value of every formula, and requests a recalculation.
    is_stale = any(item.get("fullCalcOnLoad") in ("1", "true") for item in workbook.iterfind("{*}calcPr"))
    errors, formulas, row_number = {}, {}, 0
    if re.search(rb"[<:]f[ >/]|t=.e[\"']", content):
        for _, row in ElementTree.iterparse(BytesIO(content)):
            if row.tag.endswith("}row"):
                row_number, position = int(row.get("r", row_number + 1)), -1
                for cell in row:
                    letters = cell.get("r", "").rstrip("0123456789")
                    number = reduce(lambda total, letter: 26 * total + ord(letter) - 64, letters, 0)
                    position = number - 1 if letters else position + 1
                    value = cell.findtext("{*}v")
                    is_empty = not value and cell.get("t") not in ("str", "inlineStr")
                    if cell.get("t") == "e":
                        errors[row_number, position] = value or "#VALUE!"
                    elif cell.find("{*}f") is not None and (is_empty or (is_stale and value in (None, "", "0"))):
                        formulas[row_number, position] = f"{letters}{row_number}"
                row.clear()
    return errors, formulas


def _list_data_files(directory: Path) -> list[Path]:
    """List the files that Arrow reads, which excludes markers such as Spark's ``_SUCCESS``."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return [path for path in files if not any(part[0] in "._" for part in path.relative_to(directory).parts)]


def _read_parquet(path: Path, roles: Roles, options: ReadOptions) -> Table:
    from pyarrow.parquet import ParquetDataset

    options.require_unset("a Parquet file", "sheet", "header_row", "separator", "encoding")
    dataset = ParquetDataset(source := decompress_file(path))
    if not dataset.fragments:
        raise UserError(f"data.path: the directory {path.name} holds no Parquet files.")
    # Parquet restores only text categoricals, and makes a categorical of every partition key.
    metadata = dataset.fragments[0].metadata.metadata or {}
    saved = metadata.get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(b64decode(saved))) if saved else pa.schema([])
    pandas_metadata = dataset.schema.pandas_metadata or {}
    categorical = {item.name for item in schema if pa.types.is_dictionary(item.type)}
    categorical |= {item["name"] for item in pandas_metadata.get("columns", ()) if item["pandas_type"] == "categorical"}
    names = {name.strip(): name for name in dataset.schema.names}
    index_names = [name for name in pandas_metadata.get("index_columns", ()) if isinstance(name, str)]
    roles = roles.resolve_names([name.strip() for name in dataset.schema.names], index_names)
    require_table_size(row_count := sum(part.count_rows() for part in dataset.fragments), len(roles.columns))
    index = pd.RangeIndex(1, row_count + 1)

    def read_columns(selection: list[str]) -> dict[str, Any]:
        conversion = {"ignore_metadata": True, "use_threads": False, "integer_object_nulls": True, "split_blocks": True}
        frame = pd.read_parquet(source, columns=[names[name] for name in selection], to_pandas_kwargs=conversion)
        restore_integers(frame)
        columns = {name: frame[names[name]].set_axis(index).rename(name) for name in selection}
        for name, column in columns.items():
            if names[name] in categorical:
                columns[name] = column.astype("category")
            elif column.dtype == "category":
                columns[name] = column.astype(object).infer_objects()
        return columns

    # Reading a long numeric column only when it is encoded avoids a second copy of the table.
    numeric = {item.name for item in dataset.schema if pa.types.is_floating(item.type) or item.type == pa.int64()}
    deferred = [name for name in roles.covariates if row_count > _MIN_DEFERRED_ROWS and names[name] in numeric]
    table = _build_table(read_columns([name for name in roles.columns if name not in deferred]), index, roles, options)
    table.columns |= {name: partial(lambda name: read_columns([name])[name], name) for name in deferred}
    return table


def _read_stata(path: Path, roles: Roles, options: ReadOptions) -> Table:
    options.require_unset("a Stata file", "sheet", "header_row", "separator", "encoding")
    with pd.read_stata(decompress_file(path), iterator=True, convert_categoricals=False, convert_dates=False) as reader:
        names = list(reader.variable_labels())
        roles = roles.resolve_names(names)
        # pandas has no public access to the row count, the display formats or each variable's label set.
        require_table_size(row_count := reader._nobs, len(roles.columns))
        formats = dict(zip(names, reader._fmtlist, strict=True))
        label_sets = dict(zip(names, reader._lbllist, strict=True))
        chunk_size = _CHUNK_CELLS // len(names) + 1
        frame = pd.concat(reader.read(chunk_size)[roles.columns] for _ in range(0, row_count or 1, chunk_size))
        labels = reader.value_labels()
    for name in roles.covariates:
        if re.match(r"%-?(t[cCdwmqh]|d)", formats[name]) and name not in roles.categorical:
            raise UserError(f"The covariate {name!r} holds dates or times. Convert it to a number, such as days.")
    table = _build_table(dict(frame.items()), pd.RangeIndex(1, row_count + 1), roles, options)
    table.value_labels = {name: labels[label_sets[name]] for name in roles.columns if label_sets[name] in labels}
    return table


_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat", ""), _read_csv),
    **dict.fromkeys((".xlsx", ".xlsm"), _read_excel),
    **dict.fromkeys((".parquet", ".pq"), _read_parquet),
    ".dta": _read_stata,
}
