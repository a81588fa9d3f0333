"""What was read is printed, stored and reported, and the verdict uses the user's names."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import catebench

ROLES = ["data.treatment=w", "data.outcome=y", "data.covariates=[age,income,region]"]
SUMMARY = """\
Read trial.csv as utf-8: 198 rows, of which each trial uses a random 150 (data.n)
  Other rows, excluded: 1 in other arms, 1 with missing values
  Arms of w: control '007' (99 rows), treated '<b>Mail' (99 rows)
  Outcome (numeric): y (1 missing)
  Covariates (numeric): age, income (2 missing)
  Covariate (categorical): region
  Merged labels: 'North' -> 'north' in region (1 row)
"""


def test_summary_is_printed_stored_and_reported(command, small, on_file, frame):
    frame["w"] = np.where(frame["w"], "<b>Mail", "007")
    frame.loc[0, "w"], frame.loc[1, "y"], frame.loc[2:3, "income"] = "Phone", np.nan, np.nan
    frame.loc[4, "region"] = "North"
    arms = ["data.control='007'", "data.treated='<b>Mail'", "data.drop_blank=true", "data.propensity=0.5"]
    overrides = [*small, *on_file(frame), *arms, "data.n=150", "learner=t", "--out", "study"]
    output = command(*overrides, "--dry-run")[1]
    assert output.replace("\n# ", "\n").endswith(SUMMARY)
    assert yaml.safe_load(output)["trials"] == 1
    assert not Path("study").exists()
    output = command(*overrides)[1]
    assert output.startswith(SUMMARY)
    assert "Verdict on trial.csv" in output
    assert "when w is '<b>Mail' instead of '007'" in output

    results = catebench.load("study")
    assert results.inputs.query("item == 'arm'")["label"].tolist() == ["007", "<b>Mail"]
    assert results.table("views/histograms").query("variable == 'treatment'")["rows"].sum() == 150
    pd.testing.assert_frame_equal(catebench.load(["study", "study"]).inputs, results.inputs)
    page = results.report().read_text(encoding="utf-8")
    assert "1 trial · trial.csv" in page
    assert "a random 150 (data.n) of the table&#39;s 198 rows" in page
    assert "&lt;b&gt;Mail" in page
    assert "<b>Mail" not in page


def test_influential_row_has_its_file_row_number(run, on_file, frame):
    frame.loc[:9, "y"], frame.loc[41, "y"] = np.nan, 1000
    overrides = on_file(frame)
    Path("trial.csv").write_bytes(b"Title\n\n" + Path("trial.csv").read_bytes())
    assert "Row 45 of the file accounts" in repr(run(*overrides, "data.drop_blank=true", "learner=t"))


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (range(1000, 1200), "with index 1041"),
        (range(200, 0, -1), "with index 159"),
        ([f"patient {number}" for number in range(200)], "at position 41 (from 0)"),
        (range(2**60, 2**60 + 200), "at position 41 (from 0)"),
    ],
)
def test_influential_row_has_its_dataframe_index(run, frame, index, expected):
    frame.loc[:9, "y"], frame.loc[41, "y"] = np.nan, 1000
    overrides = [*ROLES, "data.drop_blank=true", "data.n=null", "replicates=1", "learner=t"]
    assert f"The row {expected} accounts" in repr(run(*overrides, data=frame.set_axis(index)))
