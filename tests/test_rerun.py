import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

import catebench
from catebench import metrics
from catebench.registry import REGISTRIES
from catebench.storage.study_directory import write_results

TABLES = ("candidates", "scores", "validity")
ROLES = ["data=file", "data.treatment=w", "data.outcome=y", "data.covariates=[x]", "learner=s,t", "metric=r"]


def run_rerun(command, *arguments):
    return command("--no-report", "--no-cache", "--out", "again", "--rerun", *arguments)


def write_table(path, seed=0):
    rng = np.random.RandomState(seed)
    path.parent.mkdir(exist_ok=True)
    pd.DataFrame({"x": rng.normal(size=400), "w": rng.binomial(1, 0.5, 400), "y": rng.normal(size=400)}).to_csv(path)


def edit_record(path, **changes):
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | changes, sort_keys=False))


def test_study_file_alone_reproduces_the_tables(run, command, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text("defaults: [forest]\nn_estimators: 9\ngrid: {max_bin: [7, 15]}\n")
    (tmp_path / "conf/model/fixed.yaml").write_text("name: Ridge\nalpha: 1e-3\n")
    study = ["data=nie_wager_b", "data.noise=0.5,2", "model=mine", "learner=t,dr", "nuisance.outcome=fixed"]
    original = run(*study, "split.n_test=${data.n}", config_dir="conf").folder
    shutil.rmtree("conf")
    shutil.copy(original / "study.yaml", "sent.yaml")
    status, out, _ = run_rerun(command, "sent.yaml")
    assert (status, "not compared" in out) == (0, True)
    for name in (*TABLES, "summary", "overall"):
        assert (original / f"{name}.csv").read_bytes() == Path(f"again/{name}.csv").read_bytes()
    assert catebench.load("again").record["id"] == catebench.load(original).record["id"]


def test_overrides_extend_a_rerun(run, command):
    original = run("learner=t", "metric=r").folder
    status, out, _ = run_rerun(command, original / "study.yaml", "learner=t,s", "replicates=3")
    assert (status, "have the same results" in out) == (0, True)
    assert len(catebench.load("again").candidates) == 6


def test_rerun_reports_version_and_result_differences(run, command):
    original = run("learner=s,t", "metric=r")
    candidates = original.candidates.assign(root_pehe=lambda table: table["root_pehe"] + [0, 0, 0.25, 0])
    write_results(original.folder, original.record, original.tables | {"candidates": candidates})
    edit_record(original.folder / "study.yaml", versions={"numpy": "0.1"})
    out = run_rerun(command, original.folder / "study.yaml")[1]
    assert f"numpy is {np.__version__}, and was 0.1" in out
    assert "largest change in root_pehe is 0.25 (data sleeping_pill, seed 1, candidate s/linear)" in out


def test_data_file_is_recorded_by_name_and_checksum(run, command, tmp_path):
    write_table(tmp_path / "private/trial.csv")
    original = run(*ROLES, f"data.path='{tmp_path / 'private/trial.csv'}'").folder
    assert not any(b"private" in path.read_bytes() for path in original.rglob("*") if path.is_file())
    status, _, error_output = run_rerun(command, original)
    assert (status, "trial.csv" in error_output, "data.path" in error_output) == (2, True, True)

    write_table(tmp_path / "other/trial.csv", seed=1)
    status, _, error_output = run_rerun(command, original, "data.path=other/trial.csv")
    assert (status, "checksum" in error_output) == (2, True)

    Path("private/trial.csv").rename("renamed.csv")
    assert run_rerun(command, original, "data.path=renamed.csv")[0] == 0
    for name in (*TABLES, "verdict"):
        assert (original / f"{name}.csv").read_bytes() == Path(f"again/{name}.csv").read_bytes()


def test_missing_plugin_is_reported_and_not_imported(run, command, tmp_path):
    metrics.register("mine")(lambda effects, sample, nuisances: effects**2)
    results = run("learner=s,t", "metric=mine")
    original = results.folder
    del REGISTRIES["metric"]._components["mine"]
    (tmp_path / "untrusted.py").write_text("open('imported', 'w')")
    write_results(original, results.record | {"plugins": {"metric/mine": {"module": "untrusted"}}}, results.tables)
    status, _, error_output = run_rerun(command, original)
    assert (status, "'untrusted'" in error_output, "--plugin" in error_output) == (2, True, True)
    assert len(catebench.load(original).scores) == 4
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"format": 99}, "Upgrade"),
        ({"format": None}, "no format number"),
        ({"hydra": {"searchpath": ["pkg://untrusted"]}}, "can run code"),
        ({"seed": "${oc.env:HOME}"}, "no resolvers"),
        ({"options": {"model": {"linear": {"_target_": "untrusted.run"}}}}, "can run code"),
        ({"options": {"model": {"linear": {"name": "subprocess.Popen"}}}}, "Unknown model"),
        ({"options": {"model": {"linear": {"name": "boosting", "output_model": "x"}}}}, "has no key"),
        ({"options": {"model": {"linear": {"name": "LGBMRegressor", "machines": "x"}}}}, "machines"),
        ({"options": []}, ""),
        ({"sweep": 3}, "keys and values"),
    ],
)
def test_invalid_or_unsafe_study_file_is_rejected(run, command, changes, expected):
    original = run("learner=t", "metric=r", "replicates=1").folder
    edit_record(original / "study.yaml", **changes)
    status, _, error_output = run_rerun(command, original)
    assert (status, expected in error_output, Path("again").exists()) == (2, True, False)


def test_crlf_does_not_change_a_plugin_fingerprint(run, command):
    source = b"from catebench import metrics\n@metrics.register('mine')\ndef mine(effects, sample, nuisances):\n"
    Path("line_ends.py").write_bytes(source := source + b"    return effects**2\n")
    original = run("learner=s,t", "metric=mine", plugins="line_ends.py").folder
    del REGISTRIES["metric"]._components["mine"], sys.modules["line_ends"]
    Path("line_ends.py").write_bytes(source.replace(b"\n", b"\r\n"))
    assert "plugins are those of the original" in run_rerun(command, original, "--plugin", "line_ends.py")[1]
