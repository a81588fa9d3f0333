"""A fit that crashes or hangs fails only what depends on it, and is retried on the next run."""

import threading

import psutil
import pytest

from catebench import UserError
from catebench.runner.workers import Worker, serialize_message


def get_statuses(results):
    return results.candidates.groupby("candidate")["status"].agg(set).to_dict()


def test_crash_fails_only_dependent_candidates(faults):
    study = ["replicates=1", "learner=s,x"]
    faults.enable_fault("crash")
    children = set(psutil.Process().children())
    results = faults.run_study(*study, jobs=2, cache="cache")
    assert set(psutil.Process().children()) <= children
    assert get_statuses(results) == {
        "s/linear": {"ok"},
        "x/linear": {"ok"},
        "s/faulty": {"failed"},
        "x/faulty": {"failed"},
    }
    assert results.failures["reason"].str.contains("process died (exit status 7)", regex=False).all()
    assert results.scores.equals(faults.run_study(*study, "model=linear").scores)
    faults.clear_faults()
    rerun = faults.run_study(*study, cache="cache")
    assert rerun.table("timings").query("not cached")["model"].unique().tolist() == ["faulty"]
    assert faults.read_tables(rerun.folder) == faults.read_tables(faults.run_study(*study).folder)


def test_timeout_kills_worker_and_fails_one_fit(faults):
    faults.enable_fault("hang after", 3)
    command = faults.start_command("--jobs", "1", "--fit-timeout", "3", "--out", "study")
    workers = faults.wait_for_hung_workers(1)
    assert faults.wait_for_exit(command) == (1, "")
    assert not any(worker.is_running() for worker in workers)
    failed = [line for line in faults.read_tables("study").values() if b"--fit-timeout (3 s)" in line]
    assert [table.count(b"failed") for table in failed] == [1]
    faults.clear_faults()
    faults.pop_fit_count()
    faults.run_study(out="study", cache="outputs/cache")
    assert (faults.pop_fit_count(), faults.read_tables("study")) == (1, faults.expected)


def test_timeout_excludes_startup_and_imports(tmp_path):
    (tmp_path / "slow_import.py").write_text("import time\ntime.sleep(1.5)")

    class SlowImport:
        def __reduce__(self):
            return __import__, ("slow_import",)

    worker = Worker()
    assert worker.call(serialize_message([bool, SlowImport()]), timeout=1) is True
    worker.close()


def test_unpicklable_model_fails_only_its_candidate(run):
    from sklearn.dummy import DummyRegressor

    from catebench import models

    models.register("unpicklable")(lambda: DummyRegressor(constant=threading.Lock()))
    results = run("learner=s", "model=linear,unpicklable", "metric=r", "replicates=1", jobs=1, report=False)
    assert get_statuses(results) == {"s/linear": {"ok"}, "s/unpicklable": {"failed"}}
    assert "pickle" in results.failures["reason"].item()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fit_timeout": 5}, "needs a worker process"),
        ({"fit_timeout": 0, "jobs": 1}, "above 0"),
        ({"fit_timeout": float("nan"), "jobs": 1}, "above 0"),
        ({"fit_timeout": "5", "jobs": 1}, "above 0"),
        ({"jobs": 1.5}, "non-negative integer"),
        ({"scheduler": "", "jobs": None}, "takes an address"),
        ({"cache_limit": 500}, "with its unit"),
    ],
)
def test_invalid_run_options_are_rejected(run, options, expected):
    with pytest.raises(UserError, match=expected):
        run(**options)
