"""Warnings of fits, metrics and rules are counted by message, whatever the cache holds and wherever fits run."""

import sys
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import ConvergenceWarning

import catebench
from catebench import learners, metrics, models, rules
from catebench.warning_counts import count_warnings, format_warning

MESSAGE = "ConvergenceWarning: No convergence, gap <number>"
PLUGIN = """
import warnings

from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from catebench import models


class WarningRidge(Ridge):
    def fit(self, X, y, sample_weight=None):
        warnings.warn(f"No convergence, gap {y.mean():.5f}\\nSecond line", ConvergenceWarning)
        return super().fit(X, y, sample_weight)


@models.register("warns")
def build_model():
    return WarningRidge()
"""


@pytest.fixture
def plugin():
    Path("warning_plugin.py").write_text(PLUGIN)
    yield "warning_plugin"
    sys.modules.pop("warning_plugin", None)


def test_counts_do_not_depend_on_the_cache_or_the_job_count(run, plugin):
    study = ["learner=t,dr,ra", "model=warns", "first_stage.outcome=warns", "first_stage.folds=3", "metric=r"]
    run(*study, "learner=dr", "replicates=1", plugins=plugin, cache="partial")
    run_options = [{"jobs": 2, "cache": "cache"}, {"cache": "cache"}, {"cache": "partial"}, {"jobs": 0}]
    results = [run(*study, plugins=plugin, **options) for options in run_options]
    assert results[1].table("timings")["cached"].all()
    assert len({(result.folder / "warnings.csv").read_bytes() for result in results}) == 1
    table = results[0].warnings
    assert set(table["message"]) == {MESSAGE}
    # dr and ra share the cross-fitted outcome models, which therefore count once.
    expected = {"dr": 1, "ra": 1, "mu0": 1, "mu1": 1, "mu0 (first stage)": 3, "mu1 (first stage)": 3}
    for _, rows in table.groupby("seed"):
        assert dict(zip(rows["source"], rows["count"], strict=True)) == expected


def test_the_terminal_and_the_report_show_the_counts(command, small, plugin):
    status, output, errors = command(*small, "learner=s", "model=warns", "metric=r", "--plugin", plugin, "--out", "out")
    assert (status, errors) == (0, "")
    assert f"2 warnings from mu_s/warns. {MESSAGE}" in output
    page = catebench.load("out").report().read_text()
    assert "The study raised 2 warnings" in page
    assert "No convergence, gap" in page


def test_a_run_without_warnings_leaves_no_table(run):
    messages = ["first run only"]

    @metrics.register("warns")
    def compute_loss(effects, sample, nuisances):
        for message in messages:
            warnings.warn(message, stacklevel=1)
        return effects**2

    assert len(run("learner=s,t", "metric=warns", out="out").warnings) == 2
    messages.clear()
    assert run("learner=s,t", "metric=warns", out="out").warnings.empty
    assert not Path("out/warnings.csv").exists()


def test_wrapped_learners_failed_fits_metrics_and_rules_are_counted(run):
    @learners.register("warns")
    class WarningLearner:
        def fit(self, X, w, y):
            warnings.warn("learner", stacklevel=1)

        def predict(self, X):
            return X[:, 0]

    class FailingModel(DummyRegressor):
        def fit(self, X, y, sample_weight=None):
            warnings.warn("model", ConvergenceWarning, stacklevel=1)
            raise RuntimeError("diverged")

    models.register("fails")(lambda: FailingModel())

    @metrics.register("warns")
    def compute_loss(effects, sample, nuisances):
        warnings.warn("metric", stacklevel=1)
        return effects**2

    @rules.register("warns")
    def select_all(evidence):
        warnings.warn("rule", stacklevel=1)
        return np.full(len(evidence.losses), 1 / len(evidence.losses))

    with warnings.catch_warnings(action="ignore"):
        results = run("learner=warns,s", "model=fails", "metric=warns", "rule=warns", "replicates=1")
    assert results.warnings[["source", "message", "count"]].to_numpy().tolist() == [
        ["metric=warns", "UserWarning: metric", 1],
        ["mu_s", "ConvergenceWarning: model", 1],
        ["rule=warns", "UserWarning: rule", 1],
        ["warns", "UserWarning: learner", 1],
    ]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("\n  Stopped after 100 iterations:\nrow 1", "Stopped after 100 iterations:"),
        ("gap 1.2e-03, tolerance 1e-4, mean -0.5.", "gap <number>, tolerance <number>, mean <number>."),
        ("Cannot read /home/user/data.csv, or C:\\Users\\user\\data.csv", "Cannot read <path>, or <path>"),
        ("Cannot read '/home/first last/data.csv' and/or 1/2", "Cannot read <path> and/or 1/2"),
        ("Unknown categories ['Smith', 'Jones'] found", "Unknown categories [...] found"),
        ("Bad rows [[1 2]\n [3 4]]", "Bad rows [...]"),
        ("x" * 10_000, "x" * 184 + "..."),
    ],
    ids=["first line", "numbers", "paths", "quoted path", "list", "matrix", "length"],
)
def test_messages_are_redacted_and_bounded(message, expected):
    assert format_warning(message, UserWarning) == f"UserWarning: {expected}"


def test_imports_are_not_counted_and_distinct_messages_are_bounded():
    Path("warns_on_import.py").write_text("import warnings\nwarnings.warn('once per process')")
    counts = Counter()
    with count_warnings(counts):
        import_module("warns_on_import")
        for index in range(100):
            warnings.warn(f"row {index}", stacklevel=1)
    del sys.modules["warns_on_import"]
    assert (len(counts), counts.total()) == (21, 100)
