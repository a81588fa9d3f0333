"""One-hot encoding and imputation, learned from the rows that a model is fitted on."""

from contextlib import suppress
from typing import Any

import numpy as np

from catebench.errors import NotApplicable
from catebench.types import Array, ColumnSchema, Sample


class Encoder:
    """Convert covariates to finite numbers.

    A categorical column becomes one indicator for each level of the fitted rows, with missing as a level. A missing
    number becomes the column's median, with an indicator if the column had missing values in the fitted rows.
    """

    def __init__(self, X: Array, categorical: tuple[int, ...]) -> None:
        self._categories = {column: np.unique(_fill_missing_code(X[:, column])) for column in categorical}
        self._numeric = np.setdiff1d(np.arange(X.shape[1]), categorical).astype(int)
        self._has_missing = np.asarray(np.isnan(X).any(axis=0))[self._numeric]
        self._medians = np.array([_compute_median(X[:, column]) for column in self._numeric])

    def __call__(self, X: Array) -> Array:
        """Encode rows of shape (rows, columns). Finite numeric input passes through without a copy."""
        numbers = X[:, self._numeric] if self._categories else X
        missing_mask = np.isnan(numbers)
        if missing_mask.any():
            numbers = np.where(missing_mask, self._medians, numbers)
        indicators = [_fill_missing_code(X[:, column])[:, None] == codes for column, codes in self._categories.items()]
        if self._has_missing.any():
            indicators.append(missing_mask[:, self._has_missing])
        return np.hstack([numbers, *indicators]) if indicators else numbers

    def align_columns(self, X: Array) -> Array:
        """Encode ``X`` so that each numeric column keeps its index. Surplus indicators go last."""
        encoded = self(X)
        first_indicators = len(self._numeric) + np.cumsum([0, *map(len, self._categories.values())])[:-1]
        leading = np.r_[: len(self._numeric), first_indicators][np.argsort([*self._numeric, *self._categories])]
        return encoded[:, np.r_[leading, np.setdiff1d(np.arange(encoded.shape[1]), leading)].astype(int)]

    def invert_encoding(self, encoded: Array) -> Array:
        """Recover category codes and missing values. Raise `NotApplicable` if the columns are not this encoder's."""
        widths = [len(self._numeric), *map(len, self._categories.values()), self._has_missing.sum()]
        if encoded.shape[1] != sum(widths) or not np.isin(encoded[:, widths[0] :], (0, 1)).all():
            raise NotApplicable(
                "The model selects or encodes the table's columns, but the learner passes it other features."
            )
        numbers, *indicators, missing = np.split(encoded.astype(float), np.cumsum(widths)[:-1], axis=1)
        numbers[:, self._has_missing] = np.where(missing, np.nan, numbers[:, self._has_missing])
        X = np.empty((len(encoded), len(self._numeric) + len(self._categories)))
        X[:, self._numeric] = numbers
        for (column, codes), block in zip(self._categories.items(), indicators, strict=True):
            X[:, column] = np.where(block[:, codes >= 0].any(axis=1), block @ codes, np.nan)
        return X


def find_exclusive_indicators(X: Array, column_mask: Array) -> Array:
    """Return the indices of the longest run of 0/1 columns, among ``column_mask``, in which no row has two ones."""
    one_mask = X == 1
    columns = np.flatnonzero(column_mask & (one_mask | (X == 0)).all(axis=0))
    if not len(columns):
        return columns
    rows, positions = np.divmod(np.flatnonzero(one_mask.take(columns, axis=1)), len(columns))
    is_conflict, starts = rows[1:] == rows[:-1], np.zeros(len(columns), dtype=int)
    np.maximum.at(starts, positions[1:][is_conflict], positions[:-1][is_conflict] + 1)
    starts = np.maximum.accumulate(starts)  # of the longest run that ends at each position
    end = (np.arange(len(columns)) - starts).argmax()
    return columns[starts[end] : end + 1]


def get_schema(sample: Sample) -> tuple[ColumnSchema, ...]:
    """Return ``sample.schema``, or for generated data the schema that its names and category codes imply."""
    return sample.schema or tuple(
        ColumnSchema(name, "category" if index in sample.categorical else float, {})
        for index, name in enumerate(sample.columns or [None] * sample.X.shape[1])
    )


def restore_columns(schema: tuple[ColumnSchema, ...], X: Array, as_array: bool = False) -> Any:
    """Rebuild the user's columns from the floats ``X``: a DataFrame if they have names, otherwise an array."""
    import pandas as pd

    as_array = as_array or all(column.name is None for column in schema)
    if as_array and not any(column.levels for column in schema):
        return X.copy()
    frame = pd.concat([_restore_column(column, values) for column, values in zip(schema, X.T, strict=True)], axis=1)
    return frame.to_numpy(object, na_value=np.nan) if as_array else frame


def _restore_column(column: ColumnSchema, values: Array) -> Any:
    import pandas as pd

    series = pd.Series(values, name=column.name)
    if column.levels:
        distinct, codes = np.unique(values, return_inverse=True)
        levels = pd.Series([column.levels.get(value, value) for value in distinct.tolist()], dtype=object)
        series = pd.Series(levels.to_numpy()[codes], name=column.name, dtype=object)
        has_no_nan = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu"
        return series.astype(float if has_no_nan and series.hasnans else column.dtype)
    with suppress(TypeError, ValueError):  # new rows may not fit an integer or boolean dtype
        converted = series.astype(column.dtype)
        if np.array_equal(converted.to_numpy(float, na_value=np.nan), values, equal_nan=True):
            return converted
    return series


def _fill_missing_code(column: Array) -> Array:
    return np.nan_to_num(column, nan=-1)


def _compute_median(column: Array) -> float:
    observed = column[~np.isnan(column)]
    return float(np.partition(observed, len(observed) // 2)[len(observed) // 2]) if len(observed) else 0.0
