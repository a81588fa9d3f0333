"""The examples in docs/extending.md, run as a reader would: save each file, then type each command."""

import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest

import catebench
from catebench.config.options import ENTRY_POINT_GROUP

GUIDE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text("utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)
FILES = {
    Path(text.partition("\n")[0].removeprefix("# ")): text
    for language, text in BLOCKS
    if language in ("python", "yaml")
}
COMMANDS = [line for language, text in BLOCKS if language == "sh" for line in text.splitlines()]
FAST_OVERRIDES = ["data.n=300", "split.n_test=200", "nuisance=linear", "first_stage=linear", "--no-report"]


@pytest.fixture(autouse=True)
def _saved_files():
    for path, text in FILES.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    yield
    for path in FILES:
        sys.modules.pop(path.stem, None)


@pytest.mark.parametrize("line", [line for line in COMMANDS if line.startswith("catebench ")])
def test_guide_command_runs_its_plugin(command, line):
    arguments = shlex.split(line)[1:]
    status, _, errors = command(*FAST_OVERRIDES, *arguments, "--out", "study")
    assert status == 0, errors
    results = catebench.load("study")
    component_count = FILES[Path(f"{arguments[1]}.py")].count(".register(")
    assert [plugin["module"] for plugin in results.record["plugins"].values()] == [arguments[1]] * component_count
    assert {*results.candidates["status"], *results.validity["status"]} == {"ok"}
    assert results.validity["regret"].notna().all()


def test_guide_examples_pass_their_contract_checks():
    (line,) = (line for line in COMMANDS if not line.startswith("catebench "))
    imported = runpy.run_path(line.removeprefix("python "))
    assert {path.stem for path in FILES if path.name.startswith("my_")} <= imported.keys()


def test_guide_uses_the_entry_point_group():
    (text,) = (text for language, text in BLOCKS if language == "toml")
    assert list(tomllib.loads(text)["project"]["entry-points"]) == [ENTRY_POINT_GROUP]
