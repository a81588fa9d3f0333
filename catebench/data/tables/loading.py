"""Build a `Draw` from a table and its roles, and encode new rows in the same way."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from catebench.data.covariates import (
    Covariates,
    as_pandas,
    clean_label,
    infer_levels,
    normalize_label,
    require_category_count,
)
from catebench.data.tables.parsing import TEXT, ColumnParser
from catebench.data.tables.readers import (
    Table,
    compute_content_checksum,
    get_format,
    list_timestamps,
    read_table,
    resolve_path,
)
from catebench.data.tables.roles import LAYOUT_DEFAULTS, ReadOptions, Roles
from catebench.data.validation import build_sample, encode_arms, parse_booleans, validate_propensity
from catebench.errors import UserError
from catebench.types import Array, ColumnSchema, ColumnSummary, Draw, Provenance, Truth, as_read_only

_CACHE_BYTES = 200_000_000  # a sweep reads its tables again for every seed
_MIN_ID_ROWS = 50
_MIN_NAMED_LABEL_ROWS = 10  # a rarer label could identify a row
_CONTROL_LABEL = re.compile(r"\b(control|placebo|sham|untreated|unexposed|hold ?out|comparison|usual|non?e?|not)\b")
_TREATED_LABEL = re.compile(r"\b(treat(ed|ment)?|exposed|intervention|experimental|active|yes)\b")
_BOUNDS = {"weight": (np.inf, "above 0"), "propensity": (1, "strictly between 0 and 1, and not in percent")}
_cache: dict[str, Draw] = {}


@dataclass(frozen=True)
class TableEncoder:
    """Encoder for new rows, with the covariates, read options and file format of the training table."""

    covariates: Covariates
    options: ReadOptions
    file_format: str | None

    def adapt_to_file(self, path: Path, **read_options: Any) -> Self:
        """Return an encoder for the file ``path``, in which ``read_options`` replace fields of `ReadOptions`."""
        options = self.options if get_format(path) == self.file_format else replace(self.options, **LAYOUT_DEFAULTS)
        return replace(self, options=replace(options, **read_options), file_format=get_format(path))

    def encode_new_rows(self, rows: Any) -> Array:
        """Encode a DataFrame, a file, or an array in training column order, as floats of shape (rows, covariates)."""
        return self.encode_table(self.read_new_rows(rows))

    def read_new_rows(self, rows: Any, cost_columns: Sequence[str] = ()) -> Table:
        """Read the covariates and ``cost_columns`` of ``rows``, for `parse_costs` and `encode_table`."""
        names, categories, options = self.covariates.names, self.covariates.categories, self.options
        if isinstance(rows, str | PathLike):
            rows = resolve_path(str(rows))
        elif not isinstance(rows := as_pandas(rows), pd.DataFrame):
            if np.ndim(rows) != 2 or np.shape(rows)[1] != len(names):
                raise UserError(f"New rows need the columns {', '.join(names)}, not the shape {np.shape(rows)}.")
            rows = pd.DataFrame(rows, columns=names)
        if not (isinstance(rows, Path) and get_format(rows) == self.file_format):
            options = replace(options, **LAYOUT_DEFAULTS)
        known_labels = frozenset(label.casefold() for labels in categories.values() for label in labels)
        categorical = tuple(names[index] for index in categories)
        roles = Roles((*names, *cost_columns), categorical=categorical, known_labels=known_labels)
        try:
            table = read_table(rows, roles, options)
        except UserError as error:
            if any(f"no column {name!r}" in str(error) for name in cost_columns):
                raise UserError(str(error).replace("data.covariates", "policy.cost")) from error
            raise
        if footer_count := table.excluded_rows.get("footer"):
            warnings.warn(f"The last {footer_count} rows are totals or notes, and get no prediction.", stacklevel=4)
        return table

    def parse_costs(self, table: Table, cost_columns: Sequence[str]) -> dict[str, Array]:
        """Return the floats of each of ``cost_columns``, which stay in ``table`` since they may be covariates."""
        parser, costs = ColumnParser(table.number_format, self.options.missing, table.value_labels), {}
        for name in cost_columns:
            column_name = table.roles.expand_names("cost", [name])[0]
            table.columns[column_name] = column = table.pop_column(column_name)
            costs[name] = parser.parse_numeric(column)
        return costs

    def encode_table(self, table: Table) -> Array:
        """Consume the covariates of a table from `read_new_rows`, and return floats of shape (rows, covariates)."""
        names, categories = self.covariates.names, self.covariates.categories
        parser = ColumnParser(table.number_format, self.options.missing, table.value_labels)
        columns = {}
        for index, name in enumerate(table.roles.covariates[: len(names)]):
            column = table.pop_column(name)
            if index in categories:
                column = parser.apply_value_labels(column)
                columns[names[index]] = column.where(parser.parse_labels(column, True).notna()).array
            else:
                columns[names[index]] = parser.parse_numeric(column)
        return self.covariates.encode_new_rows(pd.DataFrame(columns, copy=False))


def load_table(
    source: Any, unit: str, roles: Roles, options: ReadOptions, drop_missing: bool = False, case_sensitive: Any = None
) -> Draw:
    """Load a path or a DataFrame. Every call computes its checksum, and only new content is parsed.

    ``case_sensitive`` is a bool for all columns, the names of the case-sensitive columns, or None to infer it.
    """
    source = resolve_path(source) if (is_file := isinstance(source, str | Path)) else as_pandas(source)
    if not (is_file or isinstance(source, pd.DataFrame)):
        raise UserError(f"The table must be a pandas, polars or Arrow DataFrame, not {type(source).__name__}.")
    timestamps = list_timestamps(source) if is_file else None
    checksum, file_format = compute_content_checksum(source), get_format(source) if is_file else None
    dtypes = {} if is_file else {str(name).strip(): dtype for name, dtype in source.dtypes.items()}
    categories = [(list(dtype.categories), dtype.ordered) for dtype in dtypes.values() if dtype == "category"]
    key = repr((checksum, file_format, roles, options, drop_missing, case_sensitive, categories))
    if key not in _cache:
        while sum(draw.sample.X.nbytes for draw in _cache.values()) > _CACHE_BYTES:
            del _cache[next(iter(_cache))]
        builder = _DrawBuilder(read_table(source, roles, options), options, drop_missing, case_sensitive)
        draw = builder.build_draw(file_format, dtypes)
        if is_file and list_timestamps(source) != timestamps:
            raise UserError(f"{source.name} changed while it was read. Run again when it is complete.")
        _cache[key] = draw
    provenance = replace(_cache[key].provenance, checksum=checksum, file_name=source.name if is_file else None)
    return replace(_cache[key], unit=unit, provenance=provenance.apply_index(source))


class _DrawBuilder:
    """Consumes the columns of a `Table` one at a time, and records what it excludes and merges."""

    def __init__(self, table: Table, options: ReadOptions, drop_missing: bool, case_sensitive: Any) -> None:
        self.table, self.roles, self.options, self.drop_missing = table, table.roles, options, drop_missing
        self.parser = ColumnParser(table.number_format, options.missing, table.value_labels)
        self.row_mask = np.array(True)
        self.summaries: list[ColumnSummary] = []
        self.case_sensitive = dict.fromkeys(table.columns, case_sensitive)
        if isinstance(case_sensitive, tuple):
            names = self.roles.expand_names("case_sensitive", case_sensitive)
            self.case_sensitive = {name: name in names for name in table.columns}

    def build_draw(self, file_format: str | None, dtypes: dict[str, Any]) -> Draw:
        roles, number_format = self.roles, self.table.number_format
        labels, w = self._parse_treatment()
        self.row_mask = (in_arms := ~np.isnan(w)).copy()
        values, incomplete = {roles.single["treatment"]: w[in_arms]}, np.zeros(in_arms.sum(), dtype=bool)
        keys = {name: key for key, name in roles.single.items() if key != "treatment"}
        for name, key in (keys | dict.fromkeys(roles.predictions, "prediction")).items():
            values[name] = self._parse_role(key.partition("[")[0], self._pop_column(name))
            incomplete |= np.isnan(values[name])
        self.row_mask[in_arms] = ~incomplete
        values = {name: as_read_only(column[~incomplete]) for name, column in values.items()}
        by_role = {key: values[name] for key, name in roles.single.items()}
        arm_sizes = np.bincount(by_role["treatment"].astype(int), minlength=len(roles.arms)).tolist()
        if not all(arm_sizes):
            raise UserError(f"data.drop_blank leaves an arm empty: {incomplete.sum():,} rows have missing values.")

        X, covariates, schema = self._parse_covariates(len(by_role["outcome"]), dtypes)
        design = {"weights": by_role.get("weight"), "clusters": by_role.get("cluster")}
        propensity = self._get_propensity(by_role)
        sample = build_sample(X, covariates, schema, by_role["treatment"], by_role["outcome"], propensity, **design)
        unlabeled_count = self.summaries[0].missing_count
        excluded = self.table.excluded_rows | {
            "other_arm": int((~in_arms).sum()) - unlabeled_count,
            "missing": unlabeled_count + int(incomplete.sum()),
        }
        arm_labels = [clean_label(labels[w == arm].value_counts().index[0]) for arm in range(len(arm_sizes))]
        arm_roles = ["control", "treated", *(f"treated_{arm}" for arm in range(2, len(arm_sizes)))]
        decimal = None if number_format.ambiguous_marks else number_format.decimal
        encoder = TableEncoder(covariates.fit_bounds(X), replace(self.options, default_decimal=decimal), file_format)
        provenance = Provenance(
            outcome=roles.single["outcome"],
            treatment=roles.single["treatment"],
            encoding=self.table.encoding,
            row_count=len(sample),
            excluded_rows={reason: count for reason, count in excluded.items() if count},
            arms=dict(zip(arm_roles, zip(arm_labels, arm_sizes, strict=True), strict=True)),
            columns=tuple(self.summaries),
            row_numbers=(labels.index if file_format is not None else pd.RangeIndex(len(w)))[self.row_mask],
            row_numbering="position" if file_format is None else "file",
            encoder=encoder,
        )
        truth = Truth(by_role["effect"]) if "effect" in by_role else None
        predictions = {name: values[name] for name in roles.predictions} or None
        return Draw(sample, truth, predictions=predictions, provenance=provenance)

    def _get_propensity(self, by_role: dict[str, Array]) -> Any:
        """Return the treated arm's known probability within it and the control, or a list for several arms."""
        configured, treated_count = self.roles.propensity, len(self.roles.arms) - 1
        if not isinstance(configured, tuple):
            e = by_role.get("propensity", configured)
            return e if e is None or treated_count == 1 else [e] * treated_count
        control, *treated = (
            by_role[f"propensity[{configured.index(value)}]"]
            if isinstance(value, str)
            else validate_propensity(value, len(by_role["outcome"]))
            for value in configured
        )
        propensities = [e / (control + e) for e in treated]
        return propensities if treated_count > 1 else propensities[0]

    def _parse_treatment(self) -> tuple[Any, Array]:
        """Return each row's label as written, and its arm from 0, or NaN if it is missing or another arm."""
        column, arms = self._pop_column(self.roles.single["treatment"]), self.roles.arms
        if column.empty:
            raise UserError("The table has a header, but no rows.")
        if value_labels := self.parser.get_value_labels(column):
            arms = _translate_arms(column, value_labels, arms, self.parser)
            column = self.parser.apply_value_labels(column)
        labels = self.parser.parse_labels(column, self.case_sensitive[column.name], keep=arms)
        self._record_column("treatment", column, labels)
        return column, encode_arms(labels, arms[0], tuple(arms[1:]), prefix="data.", case_sensitive=True)

    def _parse_role(self, key: str, column: Any) -> Array:
        if key == "cluster":
            self._record_column(
                key, column, labels := self.parser.parse_labels(column, self.case_sensitive[column.name])
            )
            return np.where(labels.isna(), np.nan, labels.cat.codes)
        self._record_column(key, column, values := self.parser.parse_numeric(column))
        if key in _BOUNDS and (invalid := (values <= 0) | (values >= _BOUNDS[key][0])).any():
            raise UserError(
                f"The column {column.name!r} holds {values[invalid][0]:g} in row {column.index[invalid.argmax()]}, but "
                f"a {key} must be {_BOUNDS[key][1]}. Correct or remove such rows."
            )
        return values

    def _parse_covariates(self, row_count: int, dtypes: dict[str, Any]) -> tuple[Array, Covariates, list[ColumnSchema]]:
        X, categories, schema = np.empty((row_count, len(self.roles.covariates))), {}, []
        block = np.empty((8, row_count))  # filling X by single columns would miss the CPU cache on every row
        for index, name in enumerate(self.roles.covariates):
            column = self.parser.apply_value_labels(self._pop_column(name))
            values = None if name in self.roles.categorical else self.parser.parse_covariate(column)
            if values is None:
                require_category_count(name, column)
                labels = self.parser.parse_labels(column, self.case_sensitive[name])
                require_category_count(name, labels, exact=True)
                values = np.where(labels.isna(), np.nan, labels.cat.codes)
                categories[index] = tuple(labels.cat.categories)
            elif name in self.roles.wildcard_matches and _is_row_id(values):
                raise UserError(
                    f"A wildcard in data.covariates matches {name!r}, a different integer in every row, like an id. "
                    "Add it to data.exclude, or name it explicitly if it is a covariate."
                )
            self._record_column("covariate", column, labels if index in categories else values)
            if self.summaries[-1].missing_count == row_count:
                raise UserError(f"The covariate {name!r} has no values. Fill it in, or add it to data.exclude.")
            block[index % len(block)] = values
            if (filled := index % len(block) + 1) == len(block) or index + 1 == X.shape[1]:
                X[:, index + 1 - filled : index + 1] = block[:filled].T
            schema.append(_infer_column_schema(column, values, index in categories, dtypes.get(name)))
        covariates = Covariates(self.roles.covariates, categories, named=True)
        covariates.require_size(row_count)
        return X, covariates, schema

    def _pop_column(self, name: str) -> Any:
        column = self.table.pop_column(name)
        return column if self.row_mask.all() else column[self.row_mask]

    def _record_column(self, role: str, column: Any, parsed: Any) -> None:
        """Summarize a column, and reject missing values where its role allows none."""
        is_missing, merged = np.asarray(pd.isna(parsed)), {}
        if is_missing.any() and role != "covariate" and not self.drop_missing:
            raise UserError(
                f"The column {column.name!r} is missing in {is_missing.sum():,} of {len(column):,} rows, first in row "
                f"{column.index[is_missing.argmax()]}. Fill them in, or exclude those rows with data.drop_blank=true."
            )
        if isinstance(parsed, pd.Series):
            column_type, merged = "categorical", _find_merged_labels(column, parsed, role != "cluster")
        else:
            column_type = "binary" if _is_binary(parsed) else "numeric"
        self.summaries.append(ColumnSummary(column.name, role, column_type, int(is_missing.sum()), merged))


def _translate_arms(column: Any, value_labels: dict[float, str], arms: list[Any], parser: ColumnParser) -> list[Any]:
    """Name the arms of a Stata treatment by their labels, and reject 0/1 codes that contradict those."""
    if parse_booleans(parser.apply_value_labels(column)) is None:
        if arms == [None, None] and set(column[~column.map(value_labels).eq("")].dropna()) == {0, 1}:
            zero, one = (normalize_label(value_labels.get(code, "")) for code in (0, 1))
            if not _CONTROL_LABEL.search(zero) and (_TREATED_LABEL.search(zero) or _CONTROL_LABEL.search(one)):
                raise UserError(
                    f"The treatment {column.name!r} labels 0 as {zero!r} and 1 as {one!r}, but 0 is the control by "
                    "default. Set data.control to the control arm's label or code."
                )
            arms = [0, 1]
        arms = [int(arm) if isinstance(arm, bool) else arm for arm in arms]
    by_code = {str(int(code)): label for code, label in value_labels.items()}
    return [by_code.get(normalize_label(arm), arm) for arm in arms]


def _find_merged_labels(column: Any, labels: Any, name_labels: bool) -> dict[str, int]:
    """Count the rows whose spelling was merged into a more frequent one, by "spelling -> most frequent spelling"."""
    codes, spellings = column.factorize()
    present = (label_codes := labels.cat.codes.to_numpy()) >= 0
    distinct, first_rows, counts = np.unique(codes[present], return_index=True, return_counts=True)
    if len(distinct) == len(labels.cat.categories):
        return {}
    most_frequent: dict[int, int] = {}
    merged: dict[str, int] = {}
    owners = label_codes[present][first_rows]
    for index in np.argsort(-counts, kind="stable"):
        if (target := most_frequent.setdefault(owners[index], index)) != index:
            is_named = name_labels and counts[target] >= _MIN_NAMED_LABEL_ROWS
            pair = (repr(str(spellings[distinct[position]])) for position in (index, target))
            key = " -> ".join(pair) if is_named else "other labels"
            merged[key] = merged.get(key, 0) + int(counts[index])
    return merged


def _infer_column_schema(column: Any, values: Array, is_categorical: bool, dtype: Any) -> ColumnSchema:
    """Describe a covariate as it was supplied. ``dtype`` is its dtype in a DataFrame, or None for a file."""
    is_text, levels = column.dtype == TEXT, {}
    if is_categorical or (is_text and (dtype is not None or _is_binary(values))):
        levels = infer_levels(column, values)
    if dtype is None:
        if not (is_categorical or any(level.strip().isalpha() for level in levels.values())):  # 0/1, not yes/no
            levels = {}
        dtype = ("str" if levels else float) if is_text else column.dtype
    return ColumnSchema(column.name, dtype, levels)


def _is_binary(values: Array) -> bool:
    return all(((part == 0) | (part == 1) | np.isnan(part)).all() for part in (values[:100], values))


def _is_row_id(values: Array) -> bool:
    """Test for distinct integers in a range too narrow to have no repeats by chance."""
    row_count = len(values)
    if row_count < _MIN_ID_ROWS or (values[:100] % 1).any() or not np.ptp(values) < row_count**2 / 40:
        return False
    return len(np.unique(values)) == row_count
