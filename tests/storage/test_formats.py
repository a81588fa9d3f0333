"""Study directories that releases wrote. They are never regenerated: releasing a new format adds a fixture."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

import catebench
from catebench.config.record import FORMAT, dump_yaml

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format_*")))
def directory(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "sent")


def test_every_stored_table_loads(directory):
    results = catebench.load(directory)
    files = {path.relative_to(directory).with_suffix("").as_posix(): path for path in directory.rglob("*.csv")}
    rows = {name: len(path.read_bytes().splitlines()) - 1 for name, path in files.items()}
    assert {name: len(table) for name, table in results.tables.items() if name in rows} == rows
    assert {"validity", "summary", "verdict", "claims", "weights", "views/effects", "views/targeting"} <= rows.keys()
    for text in ("nie_wager_b: 2 trials", "Recommended: s/linear", "260 control and 185 treated"):
        assert text in repr(results)


def test_report_rebuilds(directory, command):
    assert command("--report", directory)[0] == 0
    report = {path.stem.partition("-")[0] for path in directory.glob("figures/*.png")}
    assert {"leaderboard", "rules", "verdict", "truth", "data", "effects", "calibration", "targeting"} <= report
    recommended = pd.read_csv(directory / "claims.csv")["recommended"].iloc[0]
    assert f"Recommended: {recommended}" in (directory / "report.html").read_text("utf-8")


def test_study_file_reruns(directory, command):
    status, out, _ = command("--rerun", directory / "study.yaml", "--out", "again")
    assert (status, "not compared" in out, "No row" in out) == (0, False, False)
    before, after = catebench.load(directory), catebench.load("again")
    cells = ["data", "seed", "metric", "nuisance", "rule", "status"]
    assert after.validity[cells].equals(before.validity[cells])
    assert after.candidates["root_pehe"].tolist() == pytest.approx(before.candidates["root_pehe"].tolist(), nan_ok=True)


def test_migration_derives_the_tables_that_a_run_stores(run):
    overrides = ["learner=s,t", "model=linear", "data.n=200,300", "rule=best,average", "replicates=2"]
    expected = run(*overrides, out="study")
    assert expected.record["format"] == 2
    derived = {"baselines", "regrets", "candidate_summary", "selections", "learner_sweeps"}
    for name in derived:
        Path(f"study/{name}.csv").unlink()
    record = expected.record | {"format": 1, "tables": [name for name in expected.tables if name not in derived]}
    Path("study/study.yaml").write_text(dump_yaml(record))
    migrated = catebench.load("study")
    for name in derived:
        pd.testing.assert_frame_equal(migrated.tables[name], expected.tables[name])


@pytest.mark.parametrize("directory", ["format_1"], indirect=True)
def test_migration_leaves_the_directory_unchanged(directory):
    results = catebench.load(directory)
    assert results.baselines["top1"].iloc[0] == 0.5  # random choice between two candidates
    assert {"intervals/calibration", "intervals/targeting"} <= results.tables.keys()
    assert not (directory / "baselines.csv").exists()


@pytest.mark.parametrize("directory", ["format_1"], indirect=True)
def test_migration_names_a_missing_column(directory):
    pd.read_csv(directory / "validity.csv").drop(columns="median_gap").to_csv(directory / "validity.csv", index=False)
    with pytest.raises(catebench.UserError, match="lack .*median_gap"):
        catebench.load(directory)


def test_newer_format_error_says_to_upgrade(command):
    record = shutil.copytree(FIXTURES / "format_1", Path("sent")) / "study.yaml"
    record.write_bytes(record.read_bytes().replace(b"format: 1", b"format: %d" % (FORMAT + 1)))
    message = f"has format {FORMAT + 1}, and this catebench reads up to {FORMAT}. Upgrade"
    with pytest.raises(catebench.UserError, match=message):
        catebench.load("sent")
    for flag in ("--report", "--rerun"):
        status, _, err = command(flag, "sent")
        assert (status, message in err) == (2, True)


def test_format_1_study_of_a_cp1252_file_reruns_with_its_id(command):
    rows = (f"{index},{'Zürich' if index % 3 else 'Genève'},{index % 2},{index * 7 % 11}\n" for index in range(60))
    Path("trial.csv").write_bytes("".join(["x,city,w,y\n", *rows]).encode("cp1252"))
    record = FIXTURES / "cp1252_study.yaml"
    assert command("--rerun", record, "--out", "again")[0] == 0
    assert catebench.load("again").record["id"] == yaml.safe_load(record.read_bytes())["id"]
