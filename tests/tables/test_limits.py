"""Tables past a limit are refused before they fill the memory."""

import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook

from catebench import limits
from catebench.data.validation import as_sample
from catebench.errors import UserError


def test_ten_million_rows_are_refused_unread(read):
    Path("long.csv").write_bytes(b"x,w,y\n" + b"1,0,1\n" * (limits.MAX_ROWS + 1))
    read("x,w,y\n1,0,1\n2,1,1\n")  # loads the libraries
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="rows, and the limit is 10,000,000"):
            read(Path("long.csv"))
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


def test_too_many_columns_and_too_long_a_line(read):
    with pytest.raises(UserError, match="columns, and the limit is 10,000"):
        read("w,y," + ",".join(f"x{column}" for column in range(limits.MAX_COLUMNS)))
    with pytest.raises(UserError, match="Line 2 is longer"):
        read("x,w,y\n" + "1," * limits.MAX_LINE_LENGTH)


@pytest.mark.parametrize("writer", ["to_csv", "to_parquet", "to_stata", "to_excel"])
def test_too_many_values(read, frame, monkeypatch, writer):
    path = Path(f"t.{ {'to_stata': 'dta', 'to_excel': 'xlsx'}.get(writer, writer[3:]) }")
    getattr(frame.drop(columns="region"), writer)(path)
    monkeypatch.setattr("catebench.data.covariates.MAX_TABLE_VALUES", 700)
    with pytest.raises(UserError, match="800 values"):
        read(path, covariates=["age", "income"])


def test_categories_count_as_columns(read, frame, monkeypatch):
    monkeypatch.setattr("catebench.data.covariates.MAX_TABLE_VALUES", 2000)
    with pytest.raises(UserError, match="Each category"):
        read(frame, categorical="age")


def test_an_id_of_many_strings(read):
    rows = np.arange(50_000)
    table = pd.DataFrame({"id": [f"user{row}" for row in rows], "w": rows % 2, "y": 0.0})
    for attempt in (lambda: read(table), lambda: as_sample(table[["id"]], table["w"], table["y"])):
        with pytest.raises(UserError, match="'id' has 50,000 different text values, and the limit is 1,000"):
            attempt()
    assert read(table.assign(x=1), cluster="id").sample.clusters.max() == 49_999


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a memory limit")
def test_the_command_refuses_under_a_memory_limit():
    Path("ids.csv").write_text("id,w,y\n" + "".join(f"user{row},{row % 2},1\n" for row in range(1_000_000)))
    script = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from catebench.cli import main
table = "data=file data.path=ids.csv data.treatment=w data.outcome=y data.covariates=id"
for overrides in ("seed=range(0,1000000000)", "data=nie_wager_a data.n=10000000 data.d=10000", table):
    assert main(["--jobs", "0", *overrides.split()]) == 2
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # each thread reserves memory of its own
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    seeds, values, ids = process.stderr.splitlines()
    assert "1,000,000,000 values" in seeds
    assert "exceed 500,000,000 values" in values
    assert "'id' has 1,000,000 different text values" in ids


def test_a_workbook_that_unzips_too_large(read, frame, monkeypatch):
    frame.to_excel("t.xlsx", index=False)
    with ZipFile("t.xlsx", "a", ZIP_DEFLATED) as archive:
        archive.writestr("xl/large.xml", " " * 2_000_000)
    monkeypatch.setattr("catebench.data.tables.readers.MAX_WORKBOOK_BYTES", 1_000_000)
    with pytest.raises(UserError, match="unzips to"):
        read(Path("t.xlsx"))


def test_a_cell_outside_the_table(read, frame):
    frame.to_excel("t.xlsx", index=False)
    book = load_workbook("t.xlsx")
    book.active["Z5000"] = "stray"
    book.save("t.xlsx")
    assert len(read(Path("t.xlsx")).sample) == 200
    book.active["XFD100000"] = "stray"
    book.save("t.xlsx")
    with pytest.raises(UserError, match="'Sheet1' is too large.*Delete the cells"):
        read(Path("t.xlsx"))


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs" / "own-data.md").read_text("utf-8")
    documented = {name: int(value.replace(",", "")) for value, name in re.findall(r"\| ([\d,]+) \| `(MAX_\w+)`", page)}
    assert documented == {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
