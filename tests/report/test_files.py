"""Rebuilding a report, and what happens to the files that are already there."""

import hashlib
import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import catebench
from catebench.errors import UserError
from catebench.report.files import remove_report, replace_report
from catebench.report.page import write_report
from catebench.runner.workers import Worker, serialize_message


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_report_rebuilds_identically_from_the_directory(special_names, command, tmp_path):
    original = special_names.results.folder
    shutil.copytree(original, "copy", ignore=shutil.ignore_patterns("report.html", "figures"))
    assert command("--report", "copy")[:2] == (0, f"Report: {Path('copy/report.html')}\n")
    assert read_files(tmp_path / "copy") == read_files(original)


def test_figures_rendered_in_a_worker_are_identical(special_names, tmp_path):
    with closing(Worker()) as worker:

        def map_in_worker(function, charts):
            return [worker.call(serialize_message((function, chart))) for chart in charts]

        write_report(special_names.results, tmp_path / "report", map_charts=map_in_worker)
    assert read_files(tmp_path / "report/figures") == read_files(special_names.results.folder / "figures")


def test_report_omits_figures_of_missing_view_tables(special_names, tmp_path):
    tables = {
        name: rows
        for name, rows in special_names.results.tables.items()
        if not name.startswith(("views/", "intervals/"))
    }
    catebench.Results(None, special_names.results.record, tables).report("paper")
    assert {path.name for path in tmp_path.glob("paper/figures/*.pdf")} == {"subgroups.pdf", "verdict.pdf"}


def test_stale_files_are_deleted_and_user_files_preserved(tmp_path):
    replace_report(tmp_path, dict.fromkeys(["report.html", "figures/stale.pdf", "figures/edited.tex"], b"old"))
    (tmp_path / "figures/edited.tex").write_bytes(b"mine")
    (tmp_path / "figures/own.png").write_bytes(b"mine")
    new = dict.fromkeys(["report.html", "figures/edited.tex", "figures/own.png", "figures/new.pdf"], b"new")
    for _ in range(2):
        assert replace_report(tmp_path, new) == ["figures/edited.tex", "figures/own.png"]
    assert read_files(tmp_path).keys() - new.keys() == {"figures/written-by-catebench.json"}
    assert [(tmp_path / name).read_bytes() for name in new] == [b"new", b"mine", b"mine", b"new"]
    remove_report(tmp_path)
    assert read_files(tmp_path) == {"figures/edited.tex": b"mine", "figures/own.png": b"mine"}


def test_manifest_and_links_cannot_modify_files_outside_the_directory(tmp_path):
    (outside := tmp_path / "thesis.tex").write_bytes(b"mine")
    (tmp_path / "study/figures").mkdir(parents=True)
    manifest = dict.fromkeys(
        ["../thesis.tex", "figures/../../thesis.tex", str(outside)], hashlib.sha256(b"mine").hexdigest()
    )
    (tmp_path / "study/figures/written-by-catebench.json").write_text(json.dumps(manifest))
    (tmp_path / "study/report.html").symlink_to(outside)
    assert replace_report(tmp_path / "study", {"report.html": b"new"}) == ["report.html"]
    assert outside.read_bytes() == b"mine"
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/figures").symlink_to(tmp_path)
    with pytest.raises(UserError, match="is a link"):
        replace_report(tmp_path / "linked", {"figures/new.pdf": b"new"})


def test_a_run_without_a_report_removes_the_last_one(run, tmp_path):
    run("learner=t", out="study")
    replace_report(tmp_path / "study", {"report.html": b"old", "figures/old.pdf": b"old"})
    run("learner=t", out="study", report=False)
    assert not [*tmp_path.glob("study/report.html"), *tmp_path.glob("study/figures")]


def test_in_memory_results_require_a_directory_and_warn_of_conflicts(tmp_path):
    x, w = np.arange(100.0), np.arange(100) % 2
    results = catebench.compare({"a": x}, x[:, None], w, x * w, nuisance="linear", replicates=1, jobs=0)
    with pytest.raises(UserError, match="no directory"):
        results.report()
    with pytest.raises(UserError, match="Unknown scenario"):
        results.report("paper", scenarios=["other"])
    (tmp_path / "report.html").write_text("mine")
    with pytest.warns(UserWarning, match="report.html"):
        results.report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.parametrize(("arguments", "message"), [(["learner=s"], "takes no overrides"), ([], "holds no study")])
def test_invalid_report_arguments_are_rejected(command, arguments, message):
    status, _, error = command("--report", ".", *arguments)
    assert (status, message in error) == (2, True)


def test_an_edited_table_is_named_as_the_cause(special_names, command):
    shutil.copytree(special_names.results.folder, "copy")
    special_names.results.verdict.drop(columns="note").to_csv("copy/verdict.csv", index=False)
    status, _, error = command("--report", "copy")
    assert (status, "verdict.csv is truncated or altered" in error) == (2, True)


def test_the_api_does_not_import_matplotlib():
    code = "import sys, catebench.api; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
