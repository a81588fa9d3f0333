"""Encode a user's covariates, which may hold text and missing values, as the floats of a `Sample`."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from catebench.errors import UserError, make_unknown_name_error
from catebench.limits import MAX_CATEGORIES, MAX_COLUMNS, MAX_ROWS, MAX_TABLE_VALUES
from catebench.types import Array, ColumnSchema

_MAX_SPELLINGS = 10  # per category; a column with more is rejected before its values are normalized
_MAX_TYPO_FRACTION = 0.05
_MIN_UNSEEN_ROWS = 20
_MIN_OUT_OF_RANGE_ROWS = 5
_ROUNDED_ID = re.compile(r"\d(\.\d+)?e\+(1[6-9]|[2-9]\d)")
_FLOAT_SPELLING = re.compile(r"-?\d{1,15}[.,]0|[01]\.0+|-?\d\.\d+e[-+]\d+")
_NUMBER_LIKE = re.compile(r"[-+−(<>$€£¥ ]*[.,]?\d[\d.,' ]*(e[-+]?\d+)?[-)%$€£¥ ]*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_LIKE = re.compile(
    rf"(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|\d\d?[- ]?{_MONTH}[- ]?\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ t].*)?"
    r"|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?"
)


@dataclass(frozen=True, eq=False)
class Covariates:
    """The names of a table's columns, and the categories of each categorical column by its index.

    ``bounds``, of shape (columns, 4), has each column's training minimum and maximum, then its plausible ones.
    """

    names: tuple[str, ...]
    categories: dict[int, tuple[str, ...]]
    named: bool
    bounds: Array | None = None

    @classmethod
    def from_table(cls, X: Any) -> Self:
        """Infer the columns of a DataFrame or a two-dimensional array."""
        frame = _as_frame(X)
        names = tuple(map(str, frame.columns))
        if len(set(names)) < len(names):
            raise UserError(f"Two covariates are called {max(names, key=names.count)!r}: rename one.")
        inferred = (_infer_categories(name, column) for name, (_, column) in zip(names, frame.items(), strict=True))
        categories = {index: labels for index, labels in enumerate(inferred) if labels is not None}
        covariates = cls(names, categories, named=hasattr(X, "columns"))
        covariates.require_size(len(frame))
        return covariates

    def require_size(self, row_count: int) -> None:
        """Reject a table that exceeds the limits after one-hot encoding."""
        try:
            require_table_size(row_count, len(self.names) + sum(len(labels) - 1 for labels in self.categories.values()))
        except UserError as error:
            raise UserError(f"{error} Each category of a text covariate counts as a column.") from None

    def fit_bounds(self, encoded: Array) -> Self:
        """Return a copy with the ``bounds`` of the training rows ``encoded``."""
        minimum, maximum = (reduce(encoded, initial=np.nan) for reduce in (np.fmin.reduce, np.fmax.reduce))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column of only NaN
            low, high = np.nanquantile(encoded[:: len(encoded) // 5000 + 1], (0.01, 0.99), axis=0)
        # Quantiles keep an outlier from hiding a change of unit, and the ratios allow for a drifting year.
        lower = np.fmin(minimum, np.minimum(2 * low - high, 2 * low))
        lower = np.where(low > 0, np.fmin(minimum, low / 3), lower)
        upper = np.fmax(maximum, np.maximum(2 * high - low, 2 * high))
        for index in np.flatnonzero((maximum - minimum == 1) & np.isin(minimum, (0, 1))):
            if not (encoded[:, index] % 1 > 0).any():  # an indicator has no other plausible value
                lower[index], upper[index] = minimum[index], maximum[index]
        return replace(self, bounds=np.column_stack([minimum, maximum, lower, upper]))

    def encode(self, X: Any) -> Array:
        """Encode ``X`` as floats of shape (rows, columns), matching columns by name. An unseen category is NaN."""
        frame = _as_frame(X)
        columns = [column for _, column in frame.items()]
        if self.named and hasattr(X, "columns"):
            by_name = dict(zip(map(str, frame.columns), columns, strict=True))
            duplicates = {str(name) for name in frame.columns[frame.columns.duplicated()]}
            for name in self.names:
                if name not in by_name:
                    raise make_unknown_name_error("covariate", name, by_name)
                if name in duplicates:
                    raise UserError(f"Two covariates are called {name!r}: rename one.")
            columns = [by_name[name] for name in self.names]
        if len(columns) != len(self.names):
            raise UserError(f"X has {len(columns)} columns, but the model was fitted on {len(self.names)}.")
        encoded = np.empty((len(frame), len(columns)))
        for index, (name, column) in enumerate(zip(self.names, columns, strict=True)):
            if index in self.categories:
                values = _encode_categories(name, column, self.categories[index])
            elif (numbers := _as_floats(column)) is not None:
                values = numbers
            else:
                raise UserError(f"The covariate {name!r} must hold numbers, as it did in the training rows.")
            if np.isinf(values).any():
                raise UserError(f"The covariate {name!r} holds an infinite value. Correct it, or make it missing.")
            encoded[:, index] = values
        return encoded

    def encode_new_rows(self, X: Any) -> Array:
        """As `encode`, with a warning that counts each column's unseen categories or out-of-range values.

        Raises `UserError` if they are frequent enough to indicate another coding or unit.
        """
        encoded, frame = self.encode(X := as_pandas(X)), _as_frame(X)
        by_name = dict(zip(map(str, frame.columns), range(frame.shape[1]), strict=True))
        for index, name in enumerate(self.names):
            if index in self.categories:
                column = frame.iloc[:, by_name[name] if self.named and hasattr(X, "columns") else index]
                message = _check_categories(name, column, encoded[:, index], self.categories[index])
            else:
                message = "" if self.bounds is None else _check_range(name, encoded[:, index], *self.bounds[index])
            if message:
                warnings.warn(message, stacklevel=3)
        return encoded


def _encode_categories(name: str, column: Any, categories: tuple[str, ...]) -> Array:
    codes, labels = factorize_labels(column, case_sensitive=any(label != label.casefold() for label in categories))
    by_digits = defaultdict(list)
    for category in filter(str.isdigit, categories):
        by_digits[category.lstrip("0")].append(category)
    code_by_label = {category: code for code, category in enumerate(categories)}
    for label in filter(str.isdigit, labels):
        padded = [category for category in by_digits[label.lstrip("0")] if category != label]
        if padded and (label not in code_by_label or column.dtype.kind in "iuf"):
            raise UserError(
                f"The covariate {name!r} holds {label} where the training rows hold {padded[0]!r}. Read the column as "
                "text in both tables, so that it keeps its leading zeros."
            )
    return np.array([*(code_by_label.get(label, np.nan) for label in labels), np.nan])[codes]


def _check_categories(name: str, column: Any, values: Array, categories: tuple[str, ...]) -> str:
    present = factorize_labels(column, case_sensitive=False)[0] >= 0
    if not (count := (unseen := present & np.isnan(values)).sum()):
        return ""
    message = (
        f"{count:,} of {present.sum():,} values of {name!r}, such as {clean_label(column.iloc[unseen.argmax()])!r}, "
        f"are not among the training categories, such as {next(iter(categories), '')!r}."
    )
    if count >= _MIN_UNSEEN_ROWS and count > present.sum() / 2:
        raise UserError(f"{message} Use the coding of the training rows, or make them missing.")
    return f"{message} They are treated as missing."


def _check_range(name: str, values: Array, minimum: float, maximum: float, lower: float, upper: float) -> str:
    values, width = values[~np.isnan(values)], maximum - minimum
    is_indicator = (lower, upper) == (minimum, maximum) and width == 1
    # Zero and below are not the result of a smaller unit, so they count only beyond the width of the range.
    far = (values > upper) | ((values < lower) & (is_indicator | (values > 0) | (values < minimum - width)))
    extreme = far & ((values > maximum + width) | (values < minimum - width))
    if not (extreme.any() or far.sum() > _MAX_TYPO_FRACTION * len(values)):
        return ""
    message = (
        f"{far.sum():,} of {len(values):,} values of {name!r}, such as {values[far][0]:g}, are far outside the "
        f"training range [{minimum:g}, {maximum:g}]."
    )
    if width > 0 and far.sum() >= _MIN_OUT_OF_RANGE_ROWS and far.mean() > (0.2 if is_indicator else 0.5):
        raise UserError(f"{message} Use the unit and coding of the training rows.")
    return message


def infer_schema(X: Any, encoded: Array) -> tuple[ColumnSchema, ...]:
    """Record the names, dtypes and levels of ``X``, whose floats are ``encoded``."""
    schema = []
    for (name, column), values in zip(_as_frame(X).items(), encoded.T, strict=True):
        levels = {} if column.dtype.kind in "biuf" else infer_levels(column, values)
        schema.append(ColumnSchema(name if hasattr(X, "columns") else None, column.dtype, levels))
    return tuple(schema)


def infer_levels(column: Any, values: Array) -> dict[float, Any]:
    """Map each float in ``values`` to its most frequent value in ``column``. Empty above `MAX_CATEGORIES` floats."""
    codes, originals = column.factorize()
    present = (codes >= 0) & ~np.isnan(values)
    distinct, first_rows, counts = np.unique(codes[present], return_index=True, return_counts=True)
    order = np.argsort(counts, kind="stable")
    floats = values[present][first_rows[order]]
    if len(np.unique(floats)) > MAX_CATEGORIES:
        return {}
    return dict(zip(floats.tolist(), originals[distinct[order]].tolist(), strict=True))


def require_table_size(row_count: int, column_count: int) -> None:
    """Reject a table with too many rows, columns or values."""
    sizes = {"rows": row_count, "columns": column_count, "values": row_count * column_count}
    for (unit, size), limit in zip(sizes.items(), (MAX_ROWS, MAX_COLUMNS, MAX_TABLE_VALUES), strict=True):
        if size > limit:
            raise UserError(f"The table has at least {size:,} {unit}, and the limit is {limit:,}. Use a subset.")


def clean_label(value: Any) -> str:
    """Convert a value to text that does not depend on spaces, Unicode form, or 1 being written 1.0."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).replace("\0", "").split()).strip('"')
    return repr(float(text.replace(",", "."))).removesuffix(".0") if _FLOAT_SPELLING.fullmatch(text.lower()) else text


def normalize_label(value: Any) -> str:
    """As `clean_label`, and independent of letter case."""
    return clean_label(value).casefold()


def factorize_labels(
    column: Any, case_sensitive: bool | None = None, missing: Collection[str] = ()
) -> tuple[Array, list[str]]:
    """Return each row's code, which is -1 if it is empty or in ``missing``, and the sorted labels.

    Labels are case-folded unless ``case_sensitive``, which None infers from the spellings.
    """
    codes, distinct = column.factorize()
    spellings = ["" if label.casefold() in missing else label for label in map(clean_label, distinct.tolist())]
    if rounded := next(filter(_ROUNDED_ID.fullmatch, spellings), None):
        raise UserError(
            f"The column {column.name!r} holds the label {rounded}, a float that has lost its last digits. Store the "
            "column as text or integers."
        )
    if case_sensitive is None:
        counts = np.bincount(codes[codes >= 0], minlength=len(spellings))
        case_sensitive = _infer_case_sensitivity(column, spellings, counts.tolist())
    spellings = spellings if case_sensitive else [label.casefold() for label in spellings]
    labels = sorted(set(spellings) - {""})
    code_by_label = {label: code for code, label in enumerate(labels)}
    return np.array([*(code_by_label.get(label, -1) for label in spellings), -1])[codes], labels


def _infer_case_sensitivity(column: Any, spellings: list[str], counts: list[int]) -> bool:
    """Decide whether spellings that differ only in case are codes (Aa, aa) or one word (Paris, paris)."""
    if len(set(spellings)) == len(set(map(str.casefold, spellings))):
        return False
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for spelling, count in zip(spellings, counts, strict=True):
        groups[spelling.casefold()][spelling] += count
    ambiguous: list[str] = []
    for folded, group in groups.items():
        if len(group) == 1 or folded in ("no", "on"):
            continue
        mixed = [label for label in group if label not in (label.lower(), label.upper())]
        irregular = [label for label in mixed if label not in (label.title(), label.capitalize())]
        is_genotype = re.fullmatch(r"(([^\W\d])[/|]?\2+ ?)+", folded)
        if is_genotype or not re.search(r"[^\W\d_]{3}", folded):
            if irregular or (is_genotype and mixed):
                return True
            is_ambiguous = max(group.values()) < (1 - _MAX_TYPO_FRACTION) * group.total()
        else:
            is_ambiguous = len(irregular) + bool(re.search(r"\d", folded)) > 1
        ambiguous = ambiguous or (list(group) if is_ambiguous else [])
    if ambiguous and column.dtype != "category":
        raise UserError(
            f"The column {column.name!r} holds {ambiguous[0]!r} and {ambiguous[1]!r}, which may be one label or two. "
            "Set data.case_sensitive=true or false. For arrays, use one spelling or the dtype 'category'."
        )
    return bool(ambiguous)


def require_category_count(name: str, column: Any, exact: bool = False) -> None:
    """Reject a covariate with too many values, allowing for several spellings of each unless ``exact``."""
    if (count := column.nunique()) > MAX_CATEGORIES * (1 if exact else _MAX_SPELLINGS):
        raise UserError(
            f"The covariate {name!r} has {count:,} different text values, and the limit is {MAX_CATEGORIES:,}. "
            "If it is an id, remove it from the covariates."
        )


def list_categories(name: str, column: Any, case_sensitive: bool | None = None) -> list[str]:
    """List the sorted labels of a covariate, within the limit on their number."""
    require_category_count(name, column)
    labels = factorize_labels(column, case_sensitive)[1]
    require_category_count(name, type(column)(labels, dtype=object), exact=True)
    return labels


def is_mostly_numeric(column: Any) -> bool:
    """Test whether most rows or most distinct values of a text column look like numbers."""
    return _has_matching_majority(_NUMBER_LIKE, column) and not _has_matching_majority(_DATE_LIKE, column)


def require_no_dates(name: str, column: Any) -> None:
    """Reject a covariate of dates, which would lose their order as categories."""
    if (
        column.dtype.kind in "mM"
        or str(column.dtype).startswith("period")
        or _has_matching_majority(_DATE_LIKE, column)
    ):
        raise UserError(f"The covariate {name!r} holds dates or times. Convert it to a number, such as days.")


def as_pandas(data: Any) -> Any:
    """Convert a DataFrame or Series of another library, such as polars or Arrow. Return anything else unchanged."""
    if data is None or isinstance(data, np.ndarray) or hasattr(data, "iloc"):
        return data
    import narwhals

    wrapped = narwhals.from_native(data, pass_through=True, allow_series=True)
    if isinstance(wrapped, narwhals.Series):
        return as_pandas(wrapped.to_frame().to_native()).iloc[:, 0].rename(wrapped.name or None)
    if not isinstance(wrapped, narwhals.DataFrame | narwhals.LazyFrame):
        return data
    table = (wrapped.collect() if isinstance(wrapped, narwhals.LazyFrame) else wrapped).to_arrow()
    return restore_integers(table.to_pandas(integer_object_nulls=True))


def restore_integers(frame: Any) -> Any:
    """Convert Arrow's integers with nulls from objects to floats as pandas does, unless floats would round them."""
    from pandas.api.types import infer_dtype

    for index, (_, column) in enumerate(frame.items()):
        if column.dtype == object and infer_dtype(column) == "integer" and column.dropna().abs().max() < 2**53:
            frame.isetitem(index, column.astype(float))
    return frame


def _has_matching_majority(pattern: re.Pattern[str], column: Any) -> bool:
    present = column.dropna()
    counts = present.iloc[:: len(present) // 20_000 + 1].map(normalize_label).value_counts().drop("", errors="ignore")
    matches = np.array([bool(pattern.fullmatch(label)) for label in counts.index])
    return bool(matches.any() and (matches.mean() > 0.5 or np.average(matches, weights=counts) >= 0.5))


def _infer_categories(name: str, column: Any) -> tuple[str, ...] | None:
    """Return the categories of a column, or None if it is numeric."""
    if column.dtype != "category":
        if _as_floats(column) is not None:
            return None
        require_no_dates(name, column)
        if is_mostly_numeric(column):
            text = next(value for value in column.dropna() if _as_floats(type(column)([value], dtype=object)) is None)
            raise UserError(
                f"The covariate {name!r} holds numbers, but also {text!r}. Correct that, or give the column the dtype "
                "'category' if its values are labels."
            )
    return tuple(list_categories(name, column))


def _as_floats(column: Any) -> Array | None:
    if column.dtype.kind in "mMc":
        return None
    try:
        return column.to_numpy(dtype=float, na_value=np.nan)
    except TypeError, ValueError:
        return None


def _as_frame(X: Any) -> Any:
    import pandas as pd

    if isinstance(X := as_pandas(X), pd.DataFrame):
        return X
    if np.ndim(X) != 2:
        raise UserError(f"X must have two dimensions (rows, columns), not the shape {np.shape(X)}.")
    if hasattr(X, "toarray"):
        require_table_size(*X.shape)
        X = X.toarray()
    return pd.DataFrame(X, columns=getattr(X, "columns", None), copy=False)
