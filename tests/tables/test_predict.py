"""``--predict`` writes the user's rows intact, with the refitted selection's predictions."""

import csv
import gzip
import pickle
import shutil
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import catebench
from catebench.data.tables import cells
from catebench.errors import UserError
from catebench.storage import scored_table

OVERRIDES = ["data=file", "data.treatment=w", "data.outcome=y", "learner=t", "metric=dr", "nuisance=linear"]
OVERRIDES += ["model=linear", "model.alpha=1e-6", "first_stage=linear", "data.propensity=0.5", "data.control=none"]


def make_trial(slope=0.1, row_count=200):
    """A trial with almost no noise, whose effect is ``slope * age - 4``."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.uniform(20, 80, row_count), "region": rng.choice(["north", "south"], row_count)})
    treated = np.arange(row_count) % 2
    outcome = treated * (slope * table["age"] - 4) + rng.normal(0, 1e-3, row_count)
    return table.assign(w=np.where(treated, "Mail", "None"), y=outcome)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study directory, with its table beside ``study.yaml``."""
    root = tmp_path_factory.mktemp("predict")
    make_trial().to_csv(root / "trial.csv", index=False)
    overrides = [*OVERRIDES, f"data.path='{root / 'trial.csv'}'", "data.covariates=[age,reg*]"]
    catebench.run(overrides, out=root / "study", cache=None, jobs=0, report=False)
    shutil.move(root / "trial.csv", root / "study")
    return root / "study"


@pytest.fixture
def predict(study, command):
    """Score a path or the content of ``new.csv``, and return stdout, or stderr if ``status`` is not 0."""

    def predict(source, *arguments, output="scored.csv", status=0, directory=study):
        if not isinstance(source, Path):
            Path("new.csv").write_bytes(source.encode() if isinstance(source, str) else source)
            source = "new.csv"
        actual, out, err = command("--predict", directory, "--input", source, "--output", output, *arguments)
        assert actual == status, err
        return err if status else out

    return predict


def read_output(separator=",", encoding="utf-8"):
    """Return the rows of ``scored.csv`` without their last column, and that column's cells below the header."""
    with Path("scored.csv").open(encoding=encoding, newline="") as file:
        rows = list(csv.reader(file, delimiter=separator))
    return [row[:-1] for row in rows], [row[-1] for row in rows[1:]]


def assert_effects(actual, ages, slope=0.1):
    assert list(map(float, actual)) == pytest.approx([slope * age - 4 for age in ages], abs=0.02)


def test_rows_without_overlap_are_reported(predict):
    table = make_trial(row_count=1000)
    table.loc[table["age"] > 55, "w"] = "Mail"
    table.to_csv("partial.csv", index=False)
    overrides = [*OVERRIDES, "data.path=partial.csv", "data.covariates=[age]", "data.propensity=null"]
    results = catebench.run(overrides, out="partial", cache=None, jobs=0, report=False)
    row_count = results.diagnostics["no_overlap_rows"].item()
    assert row_count == pytest.approx((table["age"] > 55).sum(), rel=0.15)
    assert f"excluded {row_count} rows without overlap" in predict(Path("partial.csv"), directory="partial")
    assert "overlap" not in predict(Path("partial.csv"))


def test_text_is_intact_across_batches(predict, monkeypatch):
    monkeypatch.setattr(cells, "_BATCH_CELLS", 8)
    monkeypatch.setattr("catebench.runner.refit._BATCH_ROWS", 2)
    lines = [
        "id, Age ,region,note,note",
        "0012,30.00,north,NA,-1.50",
        '9223372036854775809,7e1, SOUTH ,"a,""b""\r\nc",',
        "  7,+50,south,null,'quoted",
    ]
    out = predict("\n".join(["Export of June", *lines[:2], "", *lines[2:], "Total,150,,,"]))
    effects = read_output()[1]
    assert_effects(effects, [30, 70, 50])
    expected = "".join(f"{line},{effect}\n" for line, effect in zip(lines, ["effect", *effects], strict=True))
    assert Path("scored.csv").read_bytes() == expected.encode()
    for text in ("Scored 3 rows", "not in the output: 2.", "last 1 rows are totals"):
        assert text in out


@pytest.mark.parametrize(
    ("row", "encoding", "arguments", "mark"),
    [
        ("Zoë;30,05;north", "utf-8-sig", [], ","),
        ("Zoë;30;north", "cp1252", ["data.encoding=cp1252"], ","),
        ("Zoë;30.5;north", "utf-16", [], "."),
    ],
)
def test_the_dialect_is_preserved(predict, row, encoding, arguments, mark):
    predict(f"name;age;region\r\n{row}\r\n{row}\r\n".encode(encoding), *arguments)
    effect = read_output(";", encoding)[1][0]
    assert effect.startswith(f"-0{mark}9") or effect.startswith(f"-1{mark}0")
    expected = f"name;age;region;effect\r\n{row};{effect}\r\n{row};{effect}\r\n"
    assert Path("scored.csv").read_bytes() == expected.encode(encoding)


def test_formulas_are_escaped_and_numbers_are_not(predict):
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|' /C calc'!A0", " =A1", "\t=A1", "-A1", "\uff1d1"]
    literals = ["-5", "-1,234.50", "-1e-3", "+4", "-.5", "-12%", "-$3", "-", "a=b"]
    rows = pd.DataFrame({"=name": formulas + literals, "age": 30, "region": "north"})
    assert "no spreadsheet runs them: 9." in predict(rows.to_csv(index=False))
    output, effects = read_output()
    assert [row[0] for row in output] == ["'=name", *(f"'{cell}" for cell in formulas), *literals]
    assert_effects(effects, rows["age"])
    predict(Path("new.csv"), output="scored.parquet")
    assert pq.read_table("scored.parquet")["=name"].to_pylist() == formulas + literals


def test_row_names_and_gzip(predict):
    Path("new.tsv.gz").write_bytes(gzip.compress(b'age\tregion\n"007"\t30\tnorth\n"008"\t60\tsouth\n'))
    predict(Path("new.tsv.gz"))
    rows, effects = read_output("\t")
    assert rows == [["", "age", "region"], ["007", "30", "north"], ["008", "60", "south"]]
    assert_effects(effects, [30, 60])


def test_parquet_keeps_its_types(predict):
    columns = {
        "id": [2**63 - 1, None],
        "age": pa.array([30.1, 60], pa.float32()),
        "region": pa.array(["north", "south"]).dictionary_encode(),
        "account": [123456789012.0, None],
        "price": [Decimal("-1.50"), None],
        "seen": [datetime(2026, 1, 2, 3, 4), None],
        "tags": [[1, 2], None],
    }
    pq.write_table(table := pa.table(columns), "new.parquet", row_group_size=1)
    predict(Path("new.parquet"), output="scored.parquet")
    assert pq.read_table("scored.parquet").drop_columns("effect").to_pylist() == table.to_pylist()
    assert pq.read_schema("scored.parquet").types[:-2] == table.schema.types[:-1]
    predict(Path("new.parquet"))
    rows, effects = read_output()
    assert rows[1] == ["9223372036854775807", "30.1", "north", "123456789012", "-1.50", "2026-01-02 03:04:00", "[1, 2]"]
    assert rows[2] == ["", "60", "south", "", "", "", ""]
    assert_effects(effects, [30.1, 60])


def test_partition_keys_keep_their_leading_zeros(predict):
    table = pa.table({"age": [60, 30], "region": ["north", "south"], "zip": ["10001", "02139"]})
    pq.write_to_dataset(table, "parts", partition_cols=["zip"])
    predict(Path("parts"))
    rows, effects = read_output()
    assert rows == [["age", "region", "zip"], ["30", "south", "02139"], ["60", "north", "10001"]]
    assert_effects(effects, [30, 60])
    assert "is inside --input" in predict(Path("parts"), output="parts/scored.parquet", status=2)


def test_excel(predict):
    book = openpyxl.Workbook()
    for row in [
        ["June"],
        ["id", "age", "region", "joined", "count"],
        ["007", 30.5, "north", date(2026, 1, 2), 3, "unnamed"],
        [8, 60, "south", None, None],
    ]:
        book.active.append(row)
    book.save("new.xlsx")
    predict(Path("new.xlsx"))
    rows, effects = read_output(encoding="utf-8-sig")
    assert rows[0] == ["id", "age", "region", "joined", "count", ""]
    assert rows[1:] == [["007", "30.5", "north", "2026-01-02", "3", "unnamed"], ["8", "60", "south", "", "", ""]]
    assert_effects(effects, [30.5, 60])
    book.active["E4"] = "=1+1"
    book.save("new.xlsx")
    assert "Cell E4 is a formula with no saved value" in predict(Path("new.xlsx"), status=2)


def test_stata(predict):
    table = pd.DataFrame({"id": ["007", "008", "009"], "age": np.float32([30.1, 60, 40]), "region": np.int8([1, 2, 1])})
    table = table.assign(visits=np.int16([12345, 5, 12346]), joined=pd.to_datetime(["2026-01-02", None, "2026-01-03"]))
    labels = {"region": {1: "north", 2: "south"}}
    table.to_stata(path := Path("new.dta"), write_index=False, value_labels=labels, convert_dates={"joined": "td"})
    codes = np.int16([12345, 32742, 12346, 32741])  # Stata stores .a as 32742, and . as 32741
    path.write_bytes(
        path.read_bytes()
        .replace(codes[0].tobytes(), codes[1].tobytes())
        .replace(codes[2].tobytes(), codes[3].tobytes())
    )
    predict(path)
    rows, effects = read_output()
    assert rows[1] == ["007", "30.1", "north", ".a", "2026-01-02"]
    assert rows[2:] == [["008", "60", "south", "5", ""], ["009", "40", "north", "", "2026-01-03"]]
    assert_effects(effects, [30.1, 60, 40])


def test_unseen_categories_and_empty_rows_are_counted(predict):
    out = predict("id,age,region\n1,30,west\n2,,\n3,50,north\n")
    assert "1 of 2 values of 'region', such as 'west'" in out
    assert "scored all the same: 1." in out
    assert len(read_output()[1]) == 3


@pytest.mark.parametrize(
    ("content", "arguments", "output", "message"),
    [
        ("age,region,Effect\n30,north,1\n", [], "scored.csv", "already has a column 'Effect'"),
        ("age,region,a,a\n30,north,1,2\n", [], "scored.parquet", "two columns called 'a'"),
        ("age,county\n30,north\n", [], "scored.csv", "--input new.csv: data.covariates: the table has no column"),
        ("age,region\n", [], "scored.csv", "no rows"),
        ("age,region\n30,north\n", [], "new.csv", "would overwrite --input"),
        ("age,region\n30,north\n", [], "renamed.csv", "would overwrite the study's table"),
        ("age,region\n30,north\n", [], "scored.xlsx", "must name a .csv, .tsv or .parquet file"),
        ("age,region\n30,north\n", ["learner=s"], "scored.csv", "cannot change 'learner'"),
        ("age,region\n30,north\n", ["data.decimal=dot"], "scored.csv", "data.decimal"),
        ("age,region\n30,north\n", ["candidate=s/linear"], "scored.csv", "s/linear"),
        ("age,region\n30,north\n", ["--out", "x"], "scored.csv", "--out does not apply to --predict"),
    ],
)
def test_an_error_changes_no_file(predict, study, content, arguments, output, message):
    shutil.copy(study / "trial.csv", "renamed.csv")
    Path("scored.csv").write_text("previous")
    Path("new.csv").write_text(content)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in predict(Path("new.csv"), *arguments, output=output, status=2)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_flags_and_the_study_directory_are_checked(predict, study, command):
    assert "inside the study directory" in predict("age,region\n30,north\n", output=study / "scores.csv", status=2)
    assert "need --predict" in command("--output", "scored.csv")[2]
    assert "--predict needs --input" in command("--predict", study)[2]


def test_a_failed_write_leaves_the_previous_output(predict, monkeypatch):
    def raise_disk_full(column):
        raise OSError(28, "No space left on device")

    Path("scored.csv").write_text("previous")
    monkeypatch.setattr(scored_table, "format_cells", raise_disk_full)
    assert "No space left" in predict("age,region\n30,north\n", status=2)
    assert (Path("scored.csv").read_text(), len(list(Path().iterdir()))) == ("previous", 2)


def test_a_table_elsewhere_is_named_by_data_path(predict, study):
    directory = shutil.copytree(study, "moved")
    shutil.move("moved/trial.csv", "archive.csv")
    assert "data.path=FILE" in predict("age,region\n30,north\n", directory=directory, status=2)
    predict(Path("new.csv"), "data.path=archive.csv", directory=directory)
    assert_effects(read_output()[1], [30])


def test_a_newer_table_is_used_only_on_request(predict, study):
    newer = make_trial(slope=0.2, row_count=300)
    newer.assign(regret=newer["y"]).to_parquet("newer.parquet")  # the study's wildcard would match this column
    assert "--newer-table" in predict("age,region\n30,north\n", "data.path=newer.parquet", status=2)
    assert "on newer.parquet" in predict(Path("new.csv"), "--newer-table", "newer.parquet")
    assert_effects(read_output()[1], [30], slope=0.2)
    error = predict(Path("new.csv"), "--newer-table", "newer.parquet", output="newer.parquet", status=2)
    assert "would overwrite --newer-table" in error
    Path("trial.csv").write_text("the study's table, since edited")
    assert "the study's table" in predict(
        Path("new.csv"), "--newer-table", "newer.parquet", output="trial.csv", status=2
    )
    results = catebench.load(study)
    assert_effects(results.refit(newer_table=newer).predict([[70, "south"]]), [70], slope=0.2)
    for table, message in [
        (newer.drop(columns="region"), "no column 'region'"),
        (newer.assign(w=np.where(newer["age"] > 50, "Mail", "None")), "'age'"),
    ]:
        with pytest.raises(UserError, match=f"In the newer table: .*{message}"):
            results.refit(newer_table=table)


PRICED_ROWS = (
    "id;age;region;Price\n1;30;north;0,10\n2;50;south;0,25\n3;60;north;3,00\n4;70;south;1,00\n5;80;north;2,00\n"
)


@pytest.mark.parametrize(
    ("keys", "expected_ids", "cost"),
    [  # the effects are -1, 1, 2, 3 and 4
        (["direction=maximize"], "2345", ""),
        (["direction=minimize"], "1", ""),
        (["direction=maximize", "value=2", "cost=5"], "45", "10 in total, or 2 a row"),
        (["direction=maximize", "cost=price"], "245", "3.25 in total"),
        (["direction=maximize", "cost=price", "budget=0.3"], "24", "1.25 in total, or 0.25 a row (policy.budget=0.3)"),
        (["direction=maximize", "value=22", "cost=age"], "5", "80 in total"),
    ],
)
def test_the_policy_respects_cost_and_budget(predict, keys, expected_ids, cost):
    out = predict(PRICED_ROWS, *(f"policy.{key}" for key in keys))
    rows, arms = read_output(";")
    assert rows[0] == ["id", "age", "region", "Price", "effect"]
    assert arms == ["Mail" if row_id in expected_ids else "None" for row_id in "12345"]
    assert f"Mail for {len(expected_ids)} rows" in out
    assert f"Cost: {cost}" in out if cost else "Cost" not in out


def test_rows_of_bare_separators_need_no_cost_and_add_no_budget(predict):
    out = predict(PRICED_ROWS + ";;;\n" * 20, "policy.direction=maximize", "policy.cost=price", "policy.budget=0.3")
    assert read_output(";")[1] == ["None", "Mail", "None", "Mail", *["None"] * 21]
    assert "add no budget: 20." in out


def test_invalid_costs(predict):
    keys = ["policy.direction=maximize", "policy.cost=price"]
    assert "policy.cost: the table has no column 'price'" in predict("age,region\n30,north\n", *keys, status=2)
    assert "missing or negative in 1 of 5 rows" in predict(PRICED_ROWS.replace("3,00", ""), *keys, status=2)
    assert "needs policy.direction" in predict(PRICED_ROWS, keys[1], status=2)


def test_the_policy_of_the_study_applies_in_python_and_to_the_command(predict, study):
    table = make_trial().assign(w=np.arange(200) % 2, price=1.0)
    table.to_csv("priced.csv", index=False)
    keys = ["policy.direction=maximize", "policy.cost=price", "policy.budget=0.3", "data.covariates=[age,region]"]
    results = catebench.run(
        [*OVERRIDES, *keys, "data.control=0", "data.path=priced.csv"], out="priced", cache=None, jobs=0, report=False
    )
    model = pickle.loads(pickle.dumps(results.refit()))
    assert "In the study: Target by the predicted effect" in predict(PRICED_ROWS, directory="priced")
    assert read_output(";")[1] == ["0", "1", "0", "1", "0"]
    for rows in ("new.csv", pd.read_csv("new.csv", sep=";", decimal=",")):
        assert model.predict_policy(rows).tolist() == [0, 1, 0, 1, 0]
    assert "In the study" not in predict(PRICED_ROWS, "policy.budget=null", directory="priced")
    assert read_output(";")[1] == ["0", "1", "0", "1", "1"]
    with pytest.raises(UserError, match="no policy"):
        catebench.load(study).refit().predict_policy(table)


def test_several_arms(predict):
    calls = make_trial(slope=0.2).query("w == 'Mail'")
    calls = calls.assign(w="=Call", age=calls["age"] + 0.5, y=calls["y"] - 5.9)  # the effect is 0.2 * age - 10
    pd.concat([make_trial(), calls]).to_csv("arms.csv", index=False)
    keys = ["data.path=arms.csv", "data.covariates=[age,region]", "data.treated=[Mail,'=Call']"]
    keys += ["policy.direction=maximize", "policy.cost=[0.5,1]"]
    model = catebench.run([*OVERRIDES, *keys], out="arms", cache=None, jobs=0, report=False).refit()
    assert "In the study" in predict("age,region\n30,north\n55,south\n80,north\n", directory="arms")
    scored = pd.read_csv("scored.csv", keep_default_na=False)
    assert list(scored) == ["age", "region", "effect_Mail", "effect_=Call", "recommended_arm"]
    assert scored.iloc[:, 2:4].to_numpy() == pytest.approx(np.array([[-1, -4], [1.5, 1], [4, 6]]), abs=0.02)
    assert scored["recommended_arm"].tolist() == ["None", "Mail", "'=Call"]
    assert model.predict_policy("new.csv").tolist() == ["None", "Mail", "=Call"]
    # The last row's mail yields 7 for each unit of cost, its upgrade to a call 3, and the second row's mail 2.
    for budget, expected in [(0.2, ["None", "None", "Mail"]), (0.4, ["None", "None", "=Call"])]:
        arguments = [f"policy.budget={budget}", "--newer-table", "arms.csv"]
        predict(Path("new.csv"), *arguments, output="scored.parquet", directory="arms")
        assert pq.read_table("scored.parquet")["recommended_arm"].to_pylist() == expected


def test_a_format_1_study(predict):
    directory, path = Path(__file__).parents[1] / "fixtures/format_1", Path(catebench.__file__).parent / "data/shipped"
    predict(path / "nsw.csv.gz", directory=directory)
    scored, table = pd.read_csv("scored.csv"), pd.read_csv(path / "nsw.csv.gz")
    pd.testing.assert_frame_equal(scored.drop(columns="effect"), table)
    assert scored["effect"].tolist() == pytest.approx(catebench.load(directory).refit().predict(table))
