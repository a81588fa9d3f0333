"""Each file format and dialect gives the clean table, or an error that names the cell and the key."""

import gzip
import unicodedata
from decimal import Decimal
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from openpyxl import Workbook

from catebench.errors import UserError

CLEAN = "größe,region,w,y\n1234.5,Zürich,0,-1.5\n20,north,1,2\n,north,0,0.25\n7,Zürich,1,3\n"
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
CELLS = [["größe", "region", "w", "y"], [1234.5, "Zürich", 0, -1.5], [20, "north", 1, 2], [None, "north", 0, 0.25]]
CELLS += [[7, "Zürich", 1, 3]]


def assert_clean(draw):
    assert_array_equal(draw.sample.X, [[1234.5, 1], [20, 0], [np.nan, 0], [7, 1]])
    assert_array_equal([draw.sample.w, draw.sample.y], [[0, 1, 0, 1], [-1.5, 2, 0.25, 3]])
    assert draw.provenance.encoder.covariates.categories == {1: ("north", "zürich")}


def write_workbook(**sheets):
    book = Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save("table.xlsx")
    return Path("table.xlsx")


DIALECTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "byte-order mark": CLEAN.replace("größe", '"größe"').encode("utf-8-sig"),
    "windows": GERMAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "titles": "sep=,\nOur trial; by region\noutcome,y\n\n" + CLEAN,
    "empty rows": CLEAN.replace("2\n", "2\n\n,,,\n  \n") + ",,,\n",
    "spaces": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("größe,region,w", "GRÖSSE,Region,W").replace("north", "NORTH", 1),
    "decomposed accents": CLEAN.replace("Zürich", unicodedata.normalize("NFD", "Zürich"), 1),
    "minus sign": CLEAN.replace("-", "−"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "unnamed index": "".join(f"{row or ''},{line}\n" for row, line in enumerate(CLEAN.splitlines())),
    "totals and notes": CLEAN + "Total,,2,3.75\n\nSource: our records, as of May\n* provisional,,,\n",
    **{
        f"missing as {marker}": CLEAN.replace("\n,", f"\n{marker},")
        for marker in ("NA", "n/a", "NaN", ".", "#N/A", "NULL")
    },
}


@pytest.mark.parametrize("saved", DIALECTS.values(), ids=DIALECTS)
def test_text_files_give_the_clean_table(read, saved):
    assert_clean(read(saved, covariates=["größe", "region"]))


@pytest.mark.parametrize("name", ["t.parquet", "t.dta", "T.XLSX", "t.csv.gz", "memory"])
def test_other_formats_give_the_clean_table(read, name):
    table, path = pd.DataFrame(CELLS[1:], columns=CELLS[0]), Path(name)
    writers = {
        "t.parquet": table.to_parquet,
        "t.dta": lambda path: table.to_stata(path, version=118, write_index=False),
        "T.XLSX": lambda path: write_workbook(data=CELLS).rename(path),
        "t.csv.gz": lambda path: path.write_bytes(gzip.compress(CLEAN.encode())),
    }
    if name in writers:
        writers[name](path)
    assert_clean(read(path if name in writers else table))


@pytest.mark.parametrize(
    ("saved", "message", "keys"),
    [
        ("x;w;y\n1.234;0;1\n5;1;2\n", "'1.234' in row 2.*data.decimal", {"decimal": "comma"}),
        ('x,w,y\n"1,234",0,1\n5,1,2\n', "'1,234' in row 2.*data.decimal", {"decimal": "point"}),
        ("x:w:y\n1234:0:1\n5:1:2\n", "single column.*data.separator", {"separator": ":"}),
        ("x,w,y\nkg,,m\n1234,0,1\n5,1,2\n", "'w' is missing.*row 2.*data.drop_blank", {"drop_blank": True}),
        ("x,w,y\n" + "a title\n" * 3 + "x,w,y\n1234,0,1\n5,1,2\n", "Row 2.*data.header_row", {"header_row": 5}),
    ],
)
def test_ambiguity_names_the_row_and_the_key(read, saved, message, keys):
    with pytest.raises(UserError, match=message):
        read(saved)
    assert read(saved, **keys).sample.X.tolist() == [[1234], [5]]


@pytest.mark.parametrize(
    ("encoding", "expected"), [("cp1252", "cp1252"), ("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16le")]
)
def test_documented_encodings_need_no_key(read, encoding, expected):
    provenance = read(("x,w,y\n" + "bern,0,1\n" * 5000 + "zürich €,1,2\n").encode(encoding)).provenance
    assert (provenance.encoder.covariates.categories, provenance.encoding) == ({0: ("bern", "zürich €")}, expected)


@pytest.mark.parametrize("label", ["zürich", "łódź", "あ"])
def test_utf8_with_one_invalid_byte_is_not_read_as_cp1252(read, label):
    saved = ("x,w,y\n" + "bern,0,1\n" * 5000 + f"{label},1,2\n").encode() + b"gen\xe8ve,1,2\n"
    with pytest.raises(UserError, match="Line 5002 holds '.' in UTF-8.*data.encoding=utf-8"):
        read(saved)
    with pytest.raises(UserError, match="Line 5003 holds the byte 0xe8"):
        read(saved, encoding="utf-8")


def test_another_encoding_needs_its_key(read):
    saved = "x,w,y\nbern,0,1\n朝,1,2\n愛、朝,1,2\n".encode("shift_jis")
    with pytest.raises(UserError, match="Line 4 holds the byte 0x81.*data.encoding"):
        read(saved)
    assert read(saved, encoding="shift_jis").provenance.encoder.covariates.categories == {0: ("bern", "愛、朝", "朝")}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace("1234.5", "1,234.5"), "Row 2 has 5 cells"),
        (CLEAN + "8,north", "Row 6 has 2 cells"),
        (CLEAN.replace(",2\n", ',"2\n'), "Row 3 cannot be read.*quote"),
        (CLEAN.replace("\n20,", '\n"2,5",'), "'2,5' in row 3.*decimal mark '.'"),
        (CLEAN.replace("\n20,", "\ninf,"), "infinite in row 3"),
        (CLEAN.replace("region", "y"), "Two columns are called 'y'"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "empty"),
    ],
)
def test_broken_text_is_refused(read, saved, message):
    with pytest.raises(UserError, match=message):
        read(saved)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.dta", "t.csv.gz", "t.xls"])
def test_a_file_of_another_kind_is_refused(read, name):
    Path(name).write_bytes(gzip.compress(CLEAN.encode())[:-12] if name.endswith("gz") else CLEAN.encode())
    with pytest.raises(UserError, match=f"{name} (is damaged|as .csv)"):
        read(Path(name))


def test_a_missing_file_and_a_key_of_another_format(read):
    with pytest.raises(UserError, match="data.sheet does not apply"):
        read(CLEAN, sheet="data")
    with pytest.raises(UserError, match="data.path.*Did you mean 'table.csv'"):
        read(Path("tabel.csv"))


def test_the_sheet_and_the_table_in_it_are_found(read):
    rows = [["Our trial"], [], *([None, *row] for row in CELLS), [None, "Total", None, 2, 3.75]]
    rows[3][1] = "1.234,5"  # a number stored as text, among real ones
    assert_clean(read(write_workbook(notes=[["w", "the treatment"]], data=rows)))


def test_sheets_that_match_equally_need_the_key(read):
    path = write_workbook(May=CELLS[:3], June=CELLS)
    with pytest.raises(UserError, match="'May', 'June'.*data.sheet"):
        read(path)
    assert_clean(read(path, sheet="june"))


def test_stata_value_labels(read):
    table = pd.DataFrame({"race": [1, 2, 3, 1], "age": [30, 40, 50, 99], "w": [1, 2, 1, 2], "y": [0, 1, 1, 0]})
    labels = {"race": {1: "a", 2: "b", 3: "c"}, "age": {99: "refused"}, "w": {1: "placebo", 2: "drug"}}
    table.to_stata("t.dta", write_index=False, value_labels={**labels, "y": {0: "alive", 1: "dead"}})
    with pytest.raises(UserError, match="'age' holds 'refused' in row 4"):
        read(Path("t.dta"), control=1)
    for control in (1, "Placebo"):
        sample = read(Path("t.dta"), control=control, blanks="refused").sample
        assert_array_equal(sample.X, [[0, 30], [1, 40], [2, 50], [0, np.nan]])
        assert (sample.w.tolist(), sample.categorical, sample.binary) == ([0, 1, 0, 1], (0,), True)


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_any_float_comes_back_exactly_across_chunks(read, monkeypatch, style):
    monkeypatch.setattr("catebench.data.tables.readers._CHUNK_CELLS", 60)
    rng = np.random.RandomState(0)
    x = rng.normal(size=400) * 10.0 ** rng.randint(-30, 30, 400)
    table = pd.DataFrame({"x": x, "w": np.arange(400) % 2, "y": rng.normal(size=400)})
    assert_array_equal(read(table.to_csv(index=False, **style)).sample.X[:, 0], x)


def test_a_decimal_mark_after_the_first_chunk_is_used(read, monkeypatch):
    monkeypatch.setattr("catebench.data.tables.readers._CHUNK_CELLS", 6)
    saved = "x;w;y\n" + "5;0;1\n" * 4 + "1.234;1;1\n" * 4 + "0,5;1;1\n" * 2
    assert read(saved).sample.X[:, 0].tolist() == [5] * 4 + [1234] * 4 + [0.5] * 2


def test_text_after_a_numeric_chunk_keeps_its_spelling(read, monkeypatch):
    monkeypatch.setattr("catebench.data.tables.readers._CHUNK_CELLS", 6)
    with pytest.raises(UserError, match="'x' holds 'unknown' in row 8"):
        read("x,w,y\n" + "007,0,1\n" * 6 + "unknown,1,2\n")


@pytest.mark.parametrize("file_format", ["csv", "xlsx"])
@pytest.mark.parametrize("total_count", [1, 30, 150])
def test_rows_labeled_total_are_data_and_footers_are_counted(read, file_format, total_count):
    plans = ["Basic"] * 30 + ["Plus"] * 30 + ["Total"] * total_count
    rows = [["plan", "w", "y"], *([plan, index % 2, index] for index, plan in enumerate(plans))]
    rows += [[None] * 3, ["Total", 45, 4005], ["Source: our records", None, None]]
    csv_text = pd.DataFrame(rows).to_csv(index=False, header=False)
    draw = read(csv_text if file_format == "csv" else write_workbook(data=rows))
    assert draw.sample.y.tolist() == list(range(len(plans)))
    assert draw.provenance.excluded_rows == {"empty": 1, "footer": 2}


def test_an_arm_labeled_total_is_data(read):
    assert len(read("w,x,y\nBasic,1,1\nTotal,2,2\nTotal,3,3\n", control="basic").sample) == 3


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("cells", [["22,5"], ["122,5"], ["1,2", "1,3", "2,3"] * 10])
def test_a_comma_in_one_column_never_rescales_another(read, separator, cells):
    table = pd.DataFrame({"x": ["21"] * (60 - len(cells)) + cells, "w": [0, 1] * 30, "y": "3.250"})
    with pytest.raises(UserError, match=r"holds '(3.250|\d+,\d)' in row \d+.*data.decimal"):
        read(table.to_csv(index=False, sep=separator))


def test_row_names_of_r(read):
    for separator in "\t ":
        saved = '"x" "w" "y"\n"1" 5.5 0 1\n"2" 6.5 1 2\n'.replace(" ", separator)
        assert read(saved).sample.X.tolist() == [[5.5], [6.5]]
    with pytest.raises(UserError, match="Row 2 has 4 cells"):  # unquoted decimal commas look the same
        read("x,w,y\n5,0,1,5\n6,1,2,5\n")


@pytest.mark.parametrize("name", [None, "customer"])
def test_a_saved_index_is_not_a_covariate(read, frame, name):
    frame = frame.set_axis(pd.Index(np.arange(200) // 2 * 7, name=name))
    frame.to_parquet("t.parquet")
    assert read(Path("t.parquet")).sample.columns == ("age", "income", "region")
    if name:
        assert read(Path("t.parquet"), cluster=name).sample.clusters.max() == 99


@pytest.mark.parametrize("through", ["parquet", "arrow", "polars"])
@pytest.mark.parametrize("arrow_type", [pa.int64(), pa.decimal128(19, 0)])
def test_long_ids_and_integer_categories(read, frame, through, arrow_type):
    ids = [(Decimal if arrow_type != pa.int64() else int)(10**18 + row // 2) for row in range(199)]
    table = pa.table(frame.assign(age=pd.Categorical(frame["age"] % 3)))
    table = table.append_column("id", pa.array([*ids, None], arrow_type)).replace_schema_metadata()
    pq.write_table(table, "t.parquet")
    source = {"parquet": Path("t.parquet"), "arrow": table, "polars": pl.from_arrow(table.drop_columns("age"))}[through]
    sample = read(source, cluster="id", drop_blank=True).sample
    assert_array_equal(sample.clusters, np.arange(199) // 2)
    assert sample.categorical == ((1,) if through == "polars" else (0, 2))


def test_ids_that_were_rounded_to_floats_are_rejected(read, frame):
    for source in (table := frame.assign(id=1e18 + np.arange(200)), table.to_csv(index=False)):
        with pytest.raises(UserError, match="'id'.*lost its last digits"):
            read(source, cluster="id")


@pytest.mark.parametrize("min_deferred_rows", [0, 1000])
def test_parquet_directories_and_gzip(read, frame, monkeypatch, min_deferred_rows):
    monkeypatch.setattr("catebench.data.tables.readers._MIN_DEFERRED_ROWS", min_deferred_rows)
    frame["y"] += min_deferred_rows  # so that the other case is not served from the cache
    frame = frame.sort_values("w", kind="stable").assign(year=lambda table: 2020 + table["w"])
    frame.to_parquet("parts", partition_cols=["year"], index=False)
    Path("parts/_SUCCESS").touch()
    frame.to_parquet("inner.parquet.gzip", compression="gzip")
    Path("outer.parquet.gz").write_bytes(gzip.compress(frame.to_parquet()))
    for name in ("parts", "inner.parquet.gzip", "outer.parquet.gz"):
        draw = read(Path(name))
        assert_array_equal(draw.sample.X, read(frame).sample.X)
        assert draw.provenance.file_name == name
        assert_array_equal(draw.provenance.encoder.encode_new_rows(name), draw.sample.X)
    checksum = read(Path("parts")).provenance.checksum
    frame.to_parquet("parts", partition_cols=["year"], index=False)
    assert read(Path("parts")).provenance.checksum != checksum


def write_stata(value_labels, **columns):
    table = pd.DataFrame({"x": [1, 2, 3, 4], "w": [0, 1, 0, 1], "y": [5, 3, 4, 6], **columns})
    table.to_stata("t.dta", write_index=False, value_labels=value_labels)
    return Path("t.dta")


def test_stata_treatment_labels(read):
    draw = read(write_stata({"w": {0: "No treatment", 1: "Treatment"}}))
    assert draw.provenance.arms == {"control": ("No treatment", 2), "treated": ("Treatment", 2)}
    assert read(write_stata({"w": {1: "Yes", 2: "No"}}, w=[1, 2, 1, 2])).sample.w.tolist() == [1, 0, 1, 0]
    path = write_stata({"w": {0: "Treated", 1: "Control"}})
    with pytest.raises(UserError, match="labels 0 as 'treated'.*data.control"):
        read(path)
    for control in (1, "control"):
        assert read(path, control=control).sample.w.tolist() == [1, 0, 1, 0]


def test_stata_outcome_labels(read):
    assert read(write_stata({"y": {1: "Yes", 2: "No"}}, y=[1, 2, 2, 1])).sample.y.tolist() == [1, 0, 0, 1]
    assert read(write_stata({"y": {3: "Very bad", 6: "Very good"}})).sample.y.tolist() == [5, 3, 4, 6]
    with pytest.raises(UserError, match="reverse the sign"):
        read(write_stata({"y": {1: "Employed", 2: "Not employed"}}, y=[1, 2, 2, 1]))
    for label in ("Refused", "Keine Angabe"):
        path = write_stata({"y": {99: label}}, y=[5, 3, 4, 99])
        with pytest.raises(UserError, match=f"99 in row 4.*{label}.*data.blanks"):
            read(path)
        for missing in (99, label):
            assert read(path, blanks=missing, drop_blank=True).sample.y.tolist() == [5, 3, 4]


def test_stata_covariate_labels_and_years(read):
    assert read(write_stata({"x": {1: "a", 2: "b", 3: "other", 4: "other"}})).sample.X[:, 0].tolist() == [0, 1, 2, 3]
    sample = read(write_stata({"x": {99: "Refused"}}, x=[30, 40, 50, 99]), blanks=99).sample
    assert_array_equal(sample.X[:, 0], [30, 40, 50, np.nan])
    table = pd.DataFrame({"x": pd.to_datetime(["2019", "2021"]), "w": [0, 1], "y": 1})
    table.to_stata("t.dta", write_index=False, convert_dates={"x": "ty"})
    assert read(Path("t.dta")).sample.X.tolist() == [[2019], [2021]]
    table.to_stata("t.dta", write_index=False, convert_dates={"x": "td"})
    with pytest.raises(UserError, match="dates"):
        read(Path("t.dta"))


@pytest.mark.parametrize("saved_value", [None, 0, 14])
def test_excel_formulas_need_a_saved_value(read, saved_value):
    path = write_workbook(data=[["x", "w", "y", "z"], [5, 0, 1, "=A2"], ["=A2+9", 1, 2, 3], ["Total", "=SUM(B2:B3)"]])
    if saved_value is not None:  # XlsxWriter saves 0, and a spreadsheet program the result
        with ZipFile(path) as source, ZipFile(path := Path("saved.xlsx"), "w") as target:
            for name in source.namelist():
                content = source.read(name).replace(b"<v/>", b"<v />")
                target.writestr(name, content.replace(b"<v />", b"<v>%d</v>" % saved_value))
    if saved_value:
        assert read(path, covariates="x").sample.X.tolist() == [[5], [14]]
    else:
        with pytest.raises(UserError, match="Cell A3 .*'x'.*no saved value"):
            read(path, covariates="x")


def test_excel_errors_are_not_missing_values(read):
    with pytest.raises(UserError, match="'#DIV/0!' in row 3"):
        read(write_workbook(data=[["x", "w", "y"], [5, 0, 1], ["#DIV/0!", 1, 2], ["#N/A", 1, 2]]))
