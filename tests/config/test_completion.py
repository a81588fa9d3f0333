import os
import subprocess
import sys
from pathlib import Path

import pytest

from catebench.config.completion import list_completions

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("met", ["metric=", "metric."]),
        ("+learner=s,doma", ["+learner=s,domain_adaptation"]),
        ("metric=dr,dr", ["metric=dr,dr_cab", "metric=dr,dr_switch", "metric=dr,drm"]),
        ("metric=extend_list(qi", ["metric=extend_list(qini"]),
        ("experiment=sleep", ["experiment=sleeping_pills"]),
        ("metric=dr metric.", ["metric.clip="]),
        ("metric=r,dr metric.", ["metric.dr.clip="]),
        ("nuisance.protocol=p", ["nuisance.protocol=pooled"]),
        ("nuisance.auto.outcome=or", ["nuisance.auto.outcome=oracle"]),
        ("metric=misspelled metric.", []),
        ("unknown.key=", []),
    ],
)
def test_overrides_are_completed(line, expected):
    *overrides, prefix = line.split()
    assert list_completions(prefix, overrides, [], [], None) == expected


def test_user_options_and_paths_are_completed(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text("name: Ridge\nalpha: 2\n")
    assert list_completions("model=mi", [], [Path("conf")], [], None) == ["model=mine"]
    assert list_completions("data.path=co", ["data=file"], [], [], None) == ["data.path=conf/"]
    (tmp_path / "study.yaml").write_text("format: 2\nsweep: {metric: [recommended]}\ntables: []\n")
    assert list_completions("metric.", [], [], [], tmp_path) == ["metric.handicap="]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--dry", "--dry-run "),
        ("learner=s --cfg j", "job "),
        ("data=nsw --jobs 2 metric=dr --debug metric.", "metric.clip="),
    ],
)
def test_shell_request_is_answered_without_importing_scikit_learn(line, expected, tmp_path):
    line = f"catebench {line}"
    environment = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line)), "PYTHONPATH": str(ROOT)}
    environment["_ARGCOMPLETE_STDOUT_FILENAME"] = str(tmp_path / "completions")
    script = "import sys; sys.modules['sklearn'] = None; from catebench.cli import main; main()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)
    assert (tmp_path / "completions").read_text() == expected
