"""A random table, written in each format and dialect, is read back equal."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

LABELS = ["Total", "zürich", "a, b", "x; y", 'the "old" town', "two\nlines", "Source: web", "東京", "p|q"]
WRITERS = {
    "comma.csv": lambda table, path: table.to_csv(path, index=False),
    "quoted.csv": lambda table, path: table.to_csv(path, quoting=csv.QUOTE_ALL, na_rep="NA"),
    "german.csv": lambda table, path: table.to_csv(path, index=False, sep=";", decimal=",", lineterminator="\r\n"),
    "bom.csv": lambda table, path: table.to_csv(path, index=False, encoding="utf-8-sig", sep="|"),
    "titles.csv": lambda table, path: path.write_text(f"Trial 7\n\n{table.to_csv(index=False)}\nSource: us\n", "utf-8"),
    "row_names.tsv": lambda table, path: table.to_csv(path, sep="\t", index_label=False),
    "table.tsv.gz": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "table.xlsx": lambda table, path: table.to_excel(path, startrow=2, startcol=1),
    "table.parquet": lambda table, path: table.to_parquet(path, index=True),
    "table.dta": lambda table, path: table.to_stata(path, write_index=False, version=118),
}


@st.composite
def generate_table(draw):
    # Excel stores 15 significant digits.
    numbers = st.floats(-1e30, 1e30, allow_subnormal=False).map(lambda value: float(f"{value:.15g}"))
    numbers |= st.integers(-99_999, 99_999).map(lambda value: value / 1000)
    row = st.tuples(st.sampled_from([*LABELS, None]), numbers | st.just(np.nan), st.integers(0, 1), numbers)
    # These rows supply both arms, and decimals that identify the decimal mark.
    rows = [("north", 0.5, 0, 0.25), ("north", 0.75, 1, -0.5), *draw(st.lists(row, max_size=30))]
    return pd.DataFrame(draw(st.permutations(rows)), columns=["label", "x", "w", "y"])


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(table=generate_table())
def test_round_trip(read, name, table):
    WRITERS[name](table, Path(name))
    sample = read(Path(name)).sample
    assert sample.columns == ("label", "x")
    assert_array_equal([sample.X[:, 1], sample.w, sample.y], table[["x", "w", "y"]].T)
    labels = [sample.schema[0].levels.get(code, "") for code in sample.X[:, 0]]
    assert labels == table["label"].fillna("").tolist()
