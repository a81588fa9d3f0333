"""Plugins: loading, execution in workers, and caching."""

import importlib
import os
import py_compile
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.tree import ExtraTreeRegressor

import catebench
from catebench import data, learners
from catebench.config.options import load_plugins
from catebench.errors import UserError
from catebench.registry import REGISTRIES
from catebench.types import Draw, Sample, Truth

CONSTANT_PLUGIN = """
import os
from pathlib import Path

import numpy as np

from catebench import learners


@learners.register("level")
class Level:
    def fit(self, X, w, y):
        Path("fitted_in").write_text(str(os.getpid()))

    def predict(self, X):
        from my_helper import LEVEL

        return np.full(len(X), LEVEL * 1.0)
"""
DOUBLED_PLUGIN = """
from catebench import learners


@learners.register("doubled")
class Doubled(learners.DRLearner):
    def predict(self, X):
        return 2 * super().predict(X)
"""
METRIC_PLUGIN = '''
from catebench import metrics


@metrics.register("{name}")
def size(effects, sample, nuisances, *, scale: float = 1.0):
    """The size of the effect."""
    return scale * effects**2
'''


@pytest.fixture
def unload_plugins(tmp_path):
    """Unload plugin modules and components, to simulate a new process."""

    def unload_plugins():
        for name, module in list(sys.modules.items()):
            if name.startswith("my_") or str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]
        for registry in REGISTRIES.values():
            for name, component in registry.get_plugins().items():
                if component.target.__module__.startswith("my_"):
                    del registry._components[name]

    yield unload_plugins
    unload_plugins()


pytestmark = pytest.mark.usefixtures("unload_plugins")


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def edit_preserving_stat(name, old, new):
    """Edit a file but keep its size and mtime, so that Python treats the stale bytecode as valid."""
    path, before = Path(name), Path(name).stat()
    py_compile.compile(name, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def get_refitted_names(results):
    timings = results.table("timings")
    return set(timings.loc[~timings["cached"], "fit"])


def get_plugin_ate(results):
    return results.candidates.set_index("candidate").loc["level", "ate"]


@pytest.mark.parametrize(
    ("edited", "old", "new", "expected"), [("my_plugin.py", "* 1.0", "* 5.0", 10), ("my_helper.py", "2", "3", 3)]
)
def test_edit_refits_only_the_plugin(run, unload_plugins, edited, old, new, expected):
    write_file("my_plugin.py", CONSTANT_PLUGIN)
    write_file("my_helper.py", "LEVEL = 2")

    def run_study():
        unload_plugins()
        return run("learner=t,level", "metric=r", "replicates=1", plugins="my_plugin", cache="cache")

    assert get_plugin_ate(run_study()) == 2
    write_file("my_unrelated.py", "LEVEL = 7")
    assert get_refitted_names(run_study()) == set()
    edit_preserving_stat(edited, old, new)
    after = run_study()
    assert (get_plugin_ate(after), get_refitted_names(after)) == (expected, {"level"})


def test_workers_ignore_stale_plugin_bytecode(small):
    write_file("elsewhere/my_plugin.py", CONSTANT_PLUGIN)
    write_file("elsewhere/my_helper.py", "LEVEL = 2")
    edit_preserving_stat("elsewhere/my_helper.py", "2", "3")
    flags = ["--plugin", "elsewhere/my_plugin.py", "--jobs", "1", "--out", "study", "--no-report"]
    arguments = [sys.executable, "-m", "catebench", *flags, *small, "learner=level", "replicates=1"]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        assert process.wait() == 0
    assert get_plugin_ate(catebench.load("study")) == 3
    assert int(Path("fitted_in").read_text()) != process.pid


def test_script_component_runs_in_workers_and_is_not_cached(small):
    write_file("my_helper.py", "LEVEL = 2")
    study = [*small, "learner=t,level", "metric=r", "replicates=1"]
    calls = f"catebench.run({study}, jobs=0, out='first', report=False)\n"
    calls += f"catebench.run({study}, jobs=1, out='second', report=False)"
    write_file("script.py", f"{CONSTANT_PLUGIN}\nimport catebench\n{calls}")
    with subprocess.Popen([sys.executable, "script.py"]) as process:
        assert process.wait() == 0
    second = catebench.load("second")
    assert (get_plugin_ate(second), get_refitted_names(second)) == (2, {"level"})
    assert int(Path("fitted_in").read_text()) != process.pid


@pytest.mark.parametrize("edited", ["my_package/__init__.py", "my_package/deep/helper.py"])
def test_fingerprint_follows_imports_within_a_package(unload_plugins, edited):
    write_file("my_package/__init__.py", "")
    write_file("my_package/deep/helper.py", "VALUE = 1")
    write_file("my_package/never_run.py", "raise RuntimeError")
    lazy_imports = "def unused():\n    from .deep.helper import VALUE\n    from .never_run import anything\n"
    write_file("my_package/scores.py", METRIC_PLUGIN.format(name="size") + lazy_imports)

    def load_fingerprint():
        unload_plugins()
        load_plugins(["my_package.scores"])
        return REGISTRIES["metric"]["size"].source

    before = load_fingerprint()
    assert load_fingerprint() == before
    write_file(edited, "VALUE = 20")
    assert load_fingerprint() not in (before, None)


def test_edited_module_is_rejected_until_reloaded(run):
    write_file("my_plugin.py", f"import my_helper\n{CONSTANT_PLUGIN}")
    write_file("my_helper.py", "LEVEL = 2")

    def run_study():
        return run("learner=level", "replicates=1", plugins="my_plugin", cache="cache")

    assert get_plugin_ate(run_study()) == 2
    write_file("my_helper.py", "LEVEL = 30")
    importlib.reload(sys.modules["my_plugin"])
    with pytest.raises(UserError, match="my_helper has changed since it was imported"):
        run_study()
    importlib.reload(sys.modules["my_helper"])
    assert get_plugin_ate(run_study()) == 30


def test_entry_point_loads_without_a_flag(command, monkeypatch):
    write_file("site/my_installed.py", METRIC_PLUGIN.format(name="size"))
    write_file("site/mine-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    write_file("site/mine-1.0.dist-info/entry_points.txt", "[catebench.plugins]\nmine = my_installed\n")
    monkeypatch.syspath_prepend(Path("site").resolve())
    status, output, _ = command("--list")
    assert status == 0
    assert "metric=size The size of the effect." in [" ".join(line.split()) for line in output.splitlines()]


def test_option_file_sets_plugin_parameters(run):
    write_file("my_plugin.py", METRIC_PLUGIN.format(name="size"))
    write_file("conf/metric/tripled.yaml", "name: size\nscale: 3")
    scores = run("metric=size,tripled", "learner=s,t", plugins="my_plugin", config_dir="conf").scores
    plain, tripled = (scores.loc[scores["metric"] == name, "score"] for name in ("size", "tripled"))
    assert len(plain) == 4
    np.testing.assert_allclose(tripled, 3 * plain)


@pytest.mark.parametrize(
    ("files", "plugins", "message"),
    [
        ({}, ["my_absent"], "Cannot find the plugin my_absent"),
        ({}, ["directory/my_absent.py"], "no such Python file"),
        ({"my_a.py": "\nimport my_absent"}, ["my_a"], "(my_a.py, line 2). ModuleNotFoundError"),
        ({"my_a.py": "import my_b", "my_b.py": "1 / 0"}, ["my_a"], "(my_b.py, line 1). ZeroDivisionError"),
        ({"my_a.py": "\ndef broken(:"}, ["my_a.py"], "(my_a.py, line 2)"),
        ({"my_a.py": "raise SystemExit(0)"}, ["my_a"], "SystemExit"),
        ({"my_a.py": "def undecorated(): ..."}, ["my_a"], "registers nothing"),
        ({"my_a.v2.py": ""}, ["my_a.v2.py"], "Rename the file"),
        ({"json.py": METRIC_PLUGIN.format(name="size")}, ["json"], "another module is already called json"),
        ({"my_a.py": METRIC_PLUGIN.format(name="dr")}, ["my_a"], "'dr' is taken by catebench"),
        ({"my_a.py": METRIC_PLUGIN.format(name="plugin_x")}, ["my_a"], "taken by a built-in option"),
        (dict.fromkeys(["my_a.py", "my_b.py"], METRIC_PLUGIN.format(name="size")), ["my_a", "my_b"], "taken by my_a"),
    ],
)
def test_plugin_load_failure_is_a_one_line_error(command, files, plugins, message):
    for name, text in files.items():
        write_file(name, text)
    status, _, errors = command("--dry-run", *(f"--plugin={plugin}" for plugin in plugins))
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


class PlainTLearner:
    uses_model = True

    def __init__(self, model):
        self.model = model

    def fit(self, X, w, y):
        self.arms = [clone(self.model).fit(X[w == arm], y[w == arm]) for arm in (0, 1)]

    def predict(self, X):
        return self.arms[1].predict(X) - self.arms[0].predict(X)


class FitAndPredictOnly(learners.Learner):
    fit, predict = PlainTLearner.fit, PlainTLearner.predict


@pytest.mark.parametrize("learner", [PlainTLearner, FitAndPredictOnly])
def test_plain_t_learner_matches_the_built_in_one(run, learner):
    learners.register("mine")(learner)
    errors = run("learner=t,mine", "model.alpha=1,100").candidates.groupby("learner")["root_pehe"].apply(list)
    assert len(set(errors["mine"])) == 4
    np.testing.assert_allclose(errors["mine"], errors["t"])


def test_unseeded_plain_learner_is_deterministic(run):
    @learners.register("unseeded")
    class Unseeded(PlainTLearner):
        uses_model = False

        def __init__(self):
            self.model = ExtraTreeRegressor()

    first, second = (run("learner=unseeded", "metric=r").candidates["root_pehe"].tolist() for _ in range(2))
    assert first == second


def test_overridden_predict_is_called(run):
    @learners.register("doubled")
    class Doubled(learners.DRLearner):
        def predict(self, X):
            return 2 * super().predict(X)

    candidates = run("learner=dr,doubled", "first_stage=linear,oracle", "replicates=1").candidates
    ate, status = (candidates.set_index("candidate")[column] for column in ("ate", "status"))
    assert ate["doubled/linear/linear"] == pytest.approx(2 * ate["dr/linear/linear"])
    assert status["doubled/linear/oracle"] == "skipped"


def test_learner_with_own_fit_receives_each_first_stage(run, tmp_path, unload_plugins):
    Path("my_doubled.py").write_text(DOUBLED_PLUGIN)
    first_stages = "first_stage.outcome=linear,tree", "first_stage.folds=2,3"
    results = run("learner=dr,doubled", *first_stages, "replicates=1", plugins="my_doubled", cache=tmp_path / "cache")
    ates = results.candidates.groupby("learner")["ate"].apply(np.array)
    assert len(set(ates["dr"])) == 4
    np.testing.assert_allclose(ates["doubled"], 2 * ates["dr"])


@pytest.mark.parametrize(
    ("learner", "remedy"),
    [
        (lambda X, w, y: y, "Register a class"),
        (
            type("Undeclared", (), {key: vars(PlainTLearner)[key] for key in ("__init__", "fit", "predict")}),
            "uses_model = True",
        ),
        (type("NoModel", (FitAndPredictOnly,), {"__init__": lambda self: None}), "uses_model = False"),
    ],
)
def test_invalid_learner_error_names_the_remedy(run, learner, remedy):
    learners.register("mine")(learner)
    with pytest.raises(UserError, match=remedy):
        run("learner=mine")


def test_custom_draw_weights_are_used_or_the_learner_is_skipped(run):
    @data.register("weighted")
    def generate_weighted(seed, n=300):
        rng = np.random.RandomState(seed)
        X, w = rng.normal(size=(n, 2)), rng.binomial(1, 0.5, n)
        return Draw(Sample(X, w, X[:, 1] + w * X[:, 0], weights=rng.uniform(1, 2, n)), Truth(X[:, 0]))

    learners.register("mine")(PlainTLearner)
    candidates = run("data=weighted", "learner=t,mine", "replicates=1").candidates.set_index("learner")
    assert candidates.loc["t", "root_pehe"] < 0.01
    assert candidates.loc["mine", "status"] == "skipped"
    assert "sample_weight" in candidates.loc["mine", "reason"]
