"""A table is parsed once, is never stale, and its encoder reads new rows in the same way."""

import hashlib
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import catebench
from catebench.data.tables import loading
from catebench.errors import UserError
from catebench.learners import TLearner


def test_a_file_that_changes_while_it_is_read_is_rejected(read, monkeypatch):
    read_table = loading.read_table

    def append_and_read(path, *arguments):
        path.write_bytes(path.read_bytes() + b"31,1,4\n")
        return read_table(path, *arguments)

    monkeypatch.setattr(loading, "read_table", append_and_read)
    with pytest.raises(UserError, match="table.csv changed while it was read"):
        read("x,w,y\n19,0,1\n29,1,2\n")


def test_a_file_is_parsed_once_until_it_changes(read, monkeypatch):
    saved = b"x,w,y\n17,0,1\n23,1,2\n"
    first, timestamp = read(saved), Path("table.csv").stat().st_mtime_ns
    assert first.provenance.checksum == hashlib.sha256(saved).hexdigest()
    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_table", None)
        assert read(Path("table.csv")).sample is first.sample
    Path("table.csv").write_bytes(saved.replace(b"17", b"18"))
    os.utime("table.csv", ns=(timestamp, timestamp))
    assert read(Path("table.csv")).sample.X[0, 0] == 18


def test_a_frame_is_not_modified_and_its_edits_change_the_draw(read, frame):
    frame["notes"] = [[row] for row in range(200)]
    before = frame.copy(deep=True)
    first = read(frame, exclude="notes")
    pd.testing.assert_frame_equal(frame, before)
    frame.loc[0, ["y", "income"]] = 99.0
    second = read(frame, exclude="notes")
    assert (first.sample.y[0], first.sample.X[0, 1]) == (before["y"][0], before["income"][0])
    assert (second.sample.y[0], second.sample.X[0, 1]) == (99, 99)
    assert first.provenance.checksum != second.provenance.checksum


def test_new_rows_are_read_as_the_study_was(read):
    draw = read("Pay;region;smoker;w;y\n0,5;North;yes;0;1\n2,05;south;no;1;2\n")
    encoder = pickle.loads(pickle.dumps(draw.provenance.encoder))
    Path("june.csv").write_text("June\nsmoker;REGION ;pay\nNo; SOUTH;1.234\nYES;west;\n")
    named = pd.DataFrame({"smoker": [False, True], "Region": ["South ", "west"], "pay": ["1.234", None]})
    for rows in ("june.csv", named, np.array([[1234, "south", "no"], [np.nan, "west", 1]], dtype=object)):
        with pytest.warns(UserWarning, match="'west'|far outside"):
            assert_array_equal(encoder.encode_new_rows(rows), [[1234, 1, 0], [np.nan, np.nan, 1]])


def test_new_rows_that_do_not_fit(read, frame):
    encoder = read(frame).provenance.encoder
    for rows, message in [
        (frame.drop(columns="age"), "no column 'age'"),
        (frame.assign(age="old"), "'old' in row 0"),
        (frame.assign(region=1), "not among the training categories"),
        (np.zeros((3, 2)), "age, income, region"),
    ]:
        with pytest.raises(UserError, match=message):
            encoder.encode_new_rows(rows)


@pytest.fixture(params=["table", "learner"])
def fit_encoder(request, read):
    """Fit on a table through either entry point, and return its function for new rows."""

    def fit_encoder(table):
        if request.param == "learner":
            return TLearner("linear").fit(table.drop(columns=["w", "y"]), table["w"], table["y"]).predict
        return read(table).provenance.encoder.encode_new_rows

    return fit_encoder


def test_lost_leading_zeros_are_rejected(fit_encoder, frame):
    table = frame.assign(region=pd.Categorical(np.resize(["02139", "10001", "60601", "94110"], 200)))
    with pytest.raises(UserError, match="2139 where the training rows hold '02139'"):
        fit_encoder(table)(table.astype({"region": int}).head(1))


def test_unseen_categories_and_outliers_are_counted(fit_encoder, frame):
    encode = fit_encoder(frame)
    with pytest.warns(UserWarning, match="2 of 200 values of 'region', such as 'west'"):
        encode(frame.assign(region=frame["region"].mask(frame.index < 2, "west")))
    with pytest.warns(UserWarning, match="1 of 200 values of 'age', such as 999"):
        encode(frame.assign(age=frame["age"].mask(frame.index == 5, 999)))


@pytest.mark.parametrize(("name", "scale", "offset"), [("income", 100, 0), ("age", 1 / 100, 0), ("sex", 1, 1)])
def test_another_unit_or_coding_is_rejected(fit_encoder, frame, name, scale, offset):
    table = frame.assign(sex=np.arange(200) // 2 % 2)
    with pytest.raises(UserError, match=f"values of '{name}'.*far outside the training range"):
        fit_encoder(table)(table.assign(**{name: table[name] * scale + offset}).head(12))


@pytest.mark.filterwarnings("error")
def test_drift_is_accepted(fit_encoder, frame):
    table = frame.assign(year=2022 + np.arange(200) // 100)
    assert len(fit_encoder(table)(table.assign(year=2025, income=table["income"] * 1.3, age=17))) == 200


@pytest.mark.parametrize("names", [["age"], ["age", "region"]])
@pytest.mark.parametrize(("writer", "suffix"), [("to_csv", "csv"), ("to_excel", "xlsx"), ("to_parquet", "parquet")])
def test_an_empty_new_row_keeps_its_position(read, frame, names, writer, suffix):
    rows = frame[names].head(10).mask(frame["age"].head(10).index.to_series().isin([0, 4]), axis=0)
    getattr(rows, writer)(f"new.{suffix}", index=False)
    encoded = read(frame, covariates=names).provenance.encoder.encode_new_rows(f"new.{suffix}")
    assert_array_equal(encoded[:, 0], rows["age"])


def test_a_new_row_with_the_category_total_is_data(read, frame):
    encoder = read(frame.assign(plan=["Basic", "Total"] * 100), covariates=["plan", "age"]).provenance.encoder
    Path("new.csv").write_text("plan,age\nBasic,30\nTotal,40\nSource: our records\n")
    with pytest.warns(UserWarning, match="last 1 rows"):
        assert encoder.encode_new_rows("new.csv").tolist() == [[0, 30], [1, 40]]


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_polars_and_arrow_equal_pandas(frame, convert):
    def compute_outputs(table):
        X = table[["age", "region"]] if isinstance(table, pd.DataFrame) else table.select(["age", "region"])
        keys = ["data.treatment=w", "data.outcome=y", "data.covariates=[age,region]", "replicates=1", "model=linear"]
        keys += ["learner=s,t", "metric=r", "nuisance=linear"]
        results = catebench.run(keys, data=table, cache=None, jobs=0, report=False, out=type(table).__module__)
        predictions = convert(frame[["age", "income"]]) if table is not frame else frame[["age", "income"]]
        verdict = catebench.compare(predictions, X, table["w"], table["y"], nuisance="linear", jobs=0).verdict
        learner = TLearner("linear").fit(X, table["w"], table["y"])
        return results.scores, verdict, pd.DataFrame([results.refit(table).predict(X), learner.predict(X)])

    frame["region"] = frame["region"].astype("category")
    for actual, expected in zip(compute_outputs(convert(frame)), compute_outputs(frame), strict=True):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_checksums_match_those_of_format_1(read):
    table = pd.DataFrame({"x": [1.5, None], "g": ["a", "b"], "w": [0, 1], "y": [True, "no"]})
    assert read(table).provenance.checksum == "f855d75db29efcdf89cbac71480220157c749fb1962aed30b885999d18bbeb32"
