import itertools
from pathlib import Path

import pytest

import catebench
from catebench.cli import main
from catebench.registry import REGISTRIES

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
SMALL_OVERRIDES = [
    "data.n=300",
    "split.n_test=200",
    "replicates=2",
    "model=linear",
    "nuisance=linear",
    "first_stage=linear",
]

ALL_COMPONENTS_YAML = """
sweep: {metric: glob(*), learner: glob(*), nuisance.folds: 2, first_stage.folds: 2}
options:
  model:
    linear: {alpha: 1}
  learner:
    causal_forest: {params: {model_y: &ridge {name: linear, alpha: 1}, model_t: *ridge, cv: 2, n_estimators: 8}}
    econml: {params: {model_y: *ridge, model_t: *ridge}}
    causalml: {params: {learner: *ridge, propensity_learner: *ridge, n_fold: 2}}
"""


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Run each test in its own directory, and unregister its components afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    before = {group: set(registry.get_plugins()) for group, registry in REGISTRIES.items()}
    yield
    for group, registry in REGISTRIES.items():
        for name in registry.get_plugins().keys() - before[group]:
            del registry._components[name]


@pytest.fixture
def small():
    """Overrides that make a study fast. Later overrides win."""
    return list(SMALL_OVERRIDES)


@pytest.fixture
def run(tmp_path):
    """Run a small study in this process, without a cache unless one is given."""
    directories = (tmp_path / f"study{index}" for index in itertools.count())

    def run_study(*overrides, **options):
        defaults = {"out": next(directories), "cache": None, "jobs": 0, "report": False}
        return catebench.run([*SMALL_OVERRIDES, *overrides], **(defaults | options))

    return run_study


@pytest.fixture
def command(capsys):
    """Run the command in this process. Returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        report_flags = [] if "--report" in arguments else ["--no-report"]
        status = main(["--jobs", "0", *report_flags, *map(str, arguments)])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def shared_data():
    """Copies of the data sets that are downloaded on first use."""
    if not SHARED_DATA.is_dir():
        pytest.skip("needs copies of the downloaded data sets in ../shared/data")
    return SHARED_DATA


@pytest.fixture
def run_everything(run, tmp_path):
    """Run every metric and learner, with two folds and no tuning. The other libraries' learners get cheap models."""
    (tmp_path / "everything/experiment").mkdir(parents=True)
    (tmp_path / "everything/experiment/everything.yaml").write_text(ALL_COMPONENTS_YAML)
    return lambda *overrides: run("experiment=everything", *overrides, config_dir=tmp_path / "everything")
