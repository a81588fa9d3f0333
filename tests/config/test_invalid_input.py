"""Invalid commands and config files exit with status 2 and a short message, before any fit."""

import subprocess
import sys

import pytest

from catebench.runner import executors


@pytest.fixture
def run_rejected(command, monkeypatch, tmp_path):
    """Run a command that must exit with 2 before any fit, and return its error output."""

    def run_rejected(*arguments):
        monkeypatch.setattr(executors, "run_task", lambda *_: pytest.fail("something was fitted"))
        status, output, error_output = command(*arguments)
        assert (status, output) == (2, "")
        assert len(error_output.splitlines()) <= 2
        assert not (tmp_path / "outputs").exists()
        return error_output

    return run_rejected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("learner=q", ["learner 'q'", "dr", "x"]),
        ("metrc=dr", ["'metrc'", "Did you mean 'metric'"]),
        ("+metrc=dr", ["Did you mean 'metric'"]),
        ("metric=DR", ["Did you mean 'dr'"]),
        ("data=nie_wagner_a", ["Did you mean 'nie_wager_a'"]),
        ("experiment=sleeping_pill", ["Did you mean 'sleeping_pills'"]),
        ("data.nois=1", ["'nois'", "Did you mean 'noise'"]),
        ("data=sleeping_pill,nie_wager_a data.d=8", ["data=sleeping_pill has no key 'd'", "data.nie_wager_a.d="]),
        ("metric=dr,r metric.r.clip=0.1", ["metric=r has no key 'clip'"]),
        ("metric=r,recommended metric.recomended.handicap=1", ["OPTION.KEY", "Did you mean 'recommended'"]),
        ("metric=r metric.dr.clip=0.1", ["sweeps metric=r", "metric=extend_list(dr)"]),
        ("model=linear model.Ridge.alpha=1", ["model=extend_list(Ridge)"]),
        ("model=forest model.max_depth=3 ~model.forest.max_depth", ["conflicts with model.max_depth"]),
        ("metric=extend_list()", ["values to append"]),
        ("metric=extend_list(rr)", ["Unknown metric 'rr'"]),
        ("metrc=extend_list(r)", ["Did you mean 'metric'"]),
        ("data.noise=extend_list(2)", ["no list of data.noise"]),
        ("experiment=extend_list(sleeping_pills)", ["one name"]),
        ("data.n=-5", ["data.n", "at least 1", "-5"]),
        ("data.n=20", ["Too few validation rows", "5 folds", "data.n"]),
        ("data.n=many", ["data.n", "whole number", "'many'"]),
        ("data.n=2.5", ["whole number"]),
        ("data.n=true", ["whole number"]),
        ("data.noise=nan", ["data.noise"]),
        ("data=ihdp data.n=600", ["747 rows", "maximum is 560"]),
        ("data=ihdp nuisance=oracle metric=dr", ["true propensity", "unknown"]),
        ("data=acic2016 data.instance=0", ["data.instance"]),
        ("split.validation=1", ["below 1"]),
        ("nuisance.folds=1", ["nuisance.folds", "at least 2"]),
        ("nuisance.clip=0.5", ["below 0.5"]),
        ("nuisance.protocol=cross", ["crossfit"]),
        ("nuisance.propensity=forrest", ["nuisance.propensity", "Did you mean 'forest'"]),
        ("model=RandomForestRegresor", ["Did you mean 'RandomForestRegressor'"]),
        ("model=random_forest model.max_dept=3", ["Did you mean 'max_depth'"]),
        ("model=random_forest model.max_depth=-3", ["max_depth"]),
        ("model=KNeighborsRegressor learner=r", ["takes no row weights"]),
        ("metric=glob(zz*)", ["matches nothing"]),
        ("data.n=glob(*)", ["glob()"]),
        ("data.noise=interval(0,1)", ["interval()"]),
        ("data=file data.covariates=extend_list(x)", ["extend_list"]),
        ("replicates=0", ["replicates"]),
        ("seed=-1", ["seed"]),
        ("seed=range(0,1000000000)", ["1,000,000,000 values"]),
        ("seed=range(0,1e999)", ["inf values"]),
        ("data.n=range(100,9000) data.noise=range(0,9000)", ["limit"]),
        ("data.n=range(100,9000) replicates=90000", ["limit"]),
        ("~learner", ["needs a learner"]),
        ("~learner=s", ["List the others", "exclude="]),
        ("nuisance.outcome.max_depth=3", ["DIR/model/NAME.yaml", "nuisance.outcome=NAME"]),
        ("--config-name mine", ["experiment=NAME"]),
        ("-cp conf", ["experiment=NAME"]),
        ("--cfg job --resolve", ["--cfg job alone"]),
        ("--run learner=s", ["Leave it out"]),
        ("--info", ["--list"]),
        ("learner", ["key=value"]),
        ("data.outcome=größe", ["\"data.outcome='größe'\""]),
        ("hydra/launcher=joblib", ["--jobs"]),
        ("hydra.searchpath=[pkg://x]", ["--config-dir"]),
        ("data.n=${oc.env:HOME}", ["no resolvers"]),
        ("data.n=${data.n}", ["reference"]),
        ("first_stage.folds=${nuisance.folds}", ["'nuisance.folds'", "set that key too"]),
        ("jobs=2", ["--jobs"]),
        ("--job 2", ["Did you mean '--jobs'"]),
        ("--jobs many", ["--jobs"]),
        ("--config-dir nowhere", ["nowhere"]),
    ],
)
def test_invalid_arguments_are_rejected(run_rejected, arguments, expected):
    message = run_rejected(*arguments.split())
    assert [fragment for fragment in expected if fragment not in message] == []


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("name: forest\nmax_bin: [3\n", "Invalid YAML in"),
        ("name: forest\n\tmax_bin: 3\n", "line 2"),
        ("name: forest\nmax_bin: 3\nmax_bin: 4\n", "duplicate key"),
        ("name:forest\n", "key: value"),
        ("name: forest\nmax_bin:\xa03\n", "Line 2 has a no-break space"),
        ("name: forest\ngrid:\n\xa0\xa0max_bin: [3]\n", "Line 3 has a no-break space"),
        ("- forest\n", "not a list"),
        ("name: forest\ngrid: {max_bin: 3}\n", "list of values"),
        ("name: forest\nmax_bin: ???\n", "needs a value for model.max_bin"),
        ("name: [forest]\n", "model.name"),
        ("defaults: [mine]\n", "is circular"),
        ("_target_: os.system\n", "can run code"),
        ("hydra: {searchpath: [pkg://evil]}\n", "can run code"),
        ("name: forest\nmax_bin: ${oc.env:HOME}\n", "no resolvers"),
        ("name: forest\nmax_bin: \\\\${oc.env:HOME}\n", "no resolvers"),
        ("defaults: ['${oc.env:HOME}']\n", "no resolvers"),
        ("name: !!python/object/apply:os.getcwd []\n", "tags"),
        ("name: os.system\n", "Unknown model"),
        ("name: Popen\n", "Unknown scikit-learn"),
        ("name: boosting\nmachines: x\n", "has no key 'machines'"),
        ("name: LGBMRegressor\nmachines: x\n", "has no key 'machines'"),
        ("name: XGBRegressor\ndevice: cuda\n", "has no key 'device'"),
        ("name: forest\nforcedsplits_filename: x\n", "has no key"),
        ("a: &a [*a]\n", "contains itself"),
        pytest.param(ALIAS_BOMB, "limits", id="aliases"),
        pytest.param("a: " + "[" * 5000 + "]" * 5000, "limits", id="deep"),
        pytest.param("#" * 2_000_000, "larger than the limit", id="large"),
    ],
)
def test_invalid_option_file_is_rejected(run_rejected, tmp_path, text, expected):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text(text, "utf-8")
    assert expected in run_rejected("--config-dir", "conf", "model=mine")


def test_empty_experiment_is_rejected(run_rejected, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").touch()
    assert "experiment mine is empty" in run_rejected("--config-dir", "conf", "experiment=mine")


def test_option_file_with_a_built_in_name_is_rejected(run_rejected, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/forest.yaml").write_text("name: forest\n")
    assert "same name as a built-in" in run_rejected("--config-dir", "conf")


def test_error_names_a_missing_openmp_library(run_rejected, monkeypatch, tmp_path):
    (tmp_path / "lightgbm.py").write_text("raise OSError('libgomp.so.1: cannot open shared object file')")
    monkeypatch.delitem(sys.modules, "lightgbm", raising=False)
    message = run_rejected("learner=t")
    assert "OpenMP" in message
    assert "libgomp1" in message or "libomp" in message


def test_help_and_key_errors_import_no_slow_library():
    script = (
        "import sys, contextlib; from catebench.cli import main\n"
        "for arguments in (['--help'], ['learner=q'], ['metrc=dr'], ['data.n=-5'], ['metric.x=1']):\n"
        "    with contextlib.suppress(SystemExit): main(arguments)\n"
        "sys.exit(str({'sklearn', 'pandas', 'scipy', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.endswith("set()\n")


def test_primary_config_in_a_config_directory_is_rejected(run_rejected, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/config.yaml").write_text("replicates: 2\n")
    assert "experiment=NAME" in run_rejected("--config-dir", "conf")
