"""Truncated and altered study directories (F14)."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import catebench
from catebench.config.record import read_record

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"
STUDY = ("learner=s,t", "metric=r")


def assert_rejected(command, directory, filename, flags=("--report", "--rerun")):
    with pytest.raises(catebench.UserError, match=filename):
        catebench.load(directory)
    for flag in flags:
        status, _, stderr = command(flag, directory)
        assert (status, filename in stderr) == (2, True), stderr


def test_each_truncated_file_is_rejected(run, command):
    directory = run(*STUDY).folder
    for path in [*directory.rglob("*.csv"), directory / "study.yaml", directory / "checksums.sha256"]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        assert_rejected(command, directory, path.name)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("filename", "corrupt"),
    [
        ("claims.csv", lambda content: content[:-30]),
        ("claims.csv", lambda content: content[:-30] + b"\n"),
        ("claims.csv", lambda content: content.replace(b"False", b"FALSCH")),
        ("validity.csv", lambda content: b"".join(content.splitlines(keepends=True)[:9])),
        ("validity.csv", lambda content: b"".join(content.splitlines(keepends=True)[:-1])),
        ("summary.csv", lambda content: content.replace(b",", b";")),
        ("summary.csv", lambda content: b"".join(content.splitlines(keepends=True)[:-1])),
        ("scores.csv", lambda content: b""),
    ],
)
def test_corrupt_format_1_table_is_rejected(command, filename, corrupt):
    path = shutil.copytree(FORMAT_1, Path("sent")) / filename
    path.write_bytes(corrupt(path.read_bytes()))
    assert_rejected(command, "sent", filename)


def test_truncated_record_is_rejected_without_its_tables():
    content, path = (FORMAT_1 / "study.yaml").read_bytes().rstrip(), Path("study.yaml")
    for length in [*range(0, len(content), 41), content.index(b"tables:") + 7, len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(catebench.UserError, match="study.yaml"):
            read_record(path)


def test_edited_record_reruns_but_does_not_load(run, command):
    path = run(*STUDY).folder / "study.yaml"
    path.write_text(path.read_text().replace("replicates: 2", "replicates: 1"))
    assert_rejected(command, path.parent, "study.yaml", flags=["--report"])
    for index, source in enumerate([path, shutil.copy(path, "study.yaml")]):
        assert command("--rerun", source, "--out", f"again{index}")[0] == 0
        assert len(catebench.load(f"again{index}").candidates) == 2


def test_crlf_line_endings_are_accepted(run):
    for directory in (run(*STUDY).folder, shutil.copytree(FORMAT_1, Path("sent"))):
        expected = catebench.load(directory)
        for path in directory.rglob("*.*"):
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
        assert catebench.load(directory).validity.equals(expected.validity)


@pytest.mark.parametrize(("name", "column"), [("diagnostics", "scored_rows"), ("views/effects", "true")])
def test_format_1_accepts_a_table_without_an_optional_column(name, column):
    path = shutil.copytree(FORMAT_1, Path("sent")) / f"{name}.csv"
    pd.read_csv(path).drop(columns=column).to_csv(path, index=False)
    assert column not in catebench.load("sent").table(name)
