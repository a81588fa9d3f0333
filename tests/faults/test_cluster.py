"""Studies on a real Dask scheduler and workers, which these tests start on loopback."""

import json
import os
import socket
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import catebench
from catebench import UserError
from catebench.runner import cluster

distributed = pytest.importorskip("distributed")

PLUGIN_DIRECTORY = Path(__file__).parent
DASK_COMMAND = [sys.executable, "-m", "dask"]


class DaskCluster:
    """A scheduler and its workers, each in a separate working directory."""

    def __init__(self, faults):
        self._faults = faults
        self.scheduler = self._start_node("scheduler", "--port=0", "--scheduler-file=address.json")
        file = Path("node0/address.json")
        faults.wait_until(lambda: file.exists() and file.read_text().strip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def add_workers(self, count=1, path=(PLUGIN_DIRECTORY,)):
        with distributed.Client(self.address, set_as_default=False) as client:
            before = set(client.nthreads())
            options = [self.address, "--nthreads=1", "--no-nanny", "--local-directory=."]
            workers = [self._start_node("worker", *options, path=path) for _ in range(count)]
            self._faults.wait_until(lambda: len(client.nthreads().keys() - before) == count)
        return workers

    def wait_until_collected(self):
        """Wait until no worker holds a finished result, which would be lost with it and refitted."""
        with distributed.Client(self.address, set_as_default=False) as client:
            self._faults.wait_until(lambda: not any(client.run(lambda dask_worker: len(dask_worker.data)).values()))

    def _start_node(self, *arguments, path=()):
        directory = Path(f"node{len(list(Path().glob('node*')))}")
        directory.mkdir()
        command = [*DASK_COMMAND, *arguments, "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [*path, Path(catebench.__file__).parents[1]]))
        }
        with (directory / "log").open("w") as log:
            return self._faults.spawn_process(command, cwd=directory, env=environment, stdout=log, stderr=log)

    def run_study(self, *overrides, **options):
        return self._faults.run_study(*overrides, scheduler=self.address, jobs=None, **options)


@pytest.fixture
def dask(faults):
    return DaskCluster(faults)


def test_tables_match_local_run_after_worker_is_killed(faults, dask):
    workers = dask.add_workers(2)
    faults.enable_fault("hang after", 1)
    command = faults.start_command("--scheduler", dask.address, "--out", "study")
    child = faults.wait_for_hung_workers(1)[0]
    dask.wait_until_collected()
    next(worker for worker in workers if child in worker.children(recursive=True)).kill()
    faults.wait_until_terminated([child])
    faults.clear_faults()
    assert faults.wait_for_exit(command) == (0, "")
    assert faults.read_tables("study") == faults.expected
    assert faults.pop_fit_count() == 4 + 1
    assert not list(Path().glob("node*/**/*.fit"))
    survivor = next(worker for worker in workers if worker.poll() is None)
    faults.wait_until_terminated(survivor.children())

    # The next study finds the fits in the local cache.
    assert dask.run_study(cache="outputs/cache").table("timings")["cached"].all()


def test_crash_timeout_and_lost_scheduler(faults, dask):
    (worker,) = dask.add_workers()
    for marker, expected in [("crash", "process died"), ("hang after", "--fit-timeout")]:
        faults.enable_fault(marker, 0)
        results = dask.run_study("replicates=1", fit_timeout=3)
        assert results.candidates["status"].tolist() == ["ok", "failed"]
        assert expected in results.failures["reason"].item()
        assert worker.poll() is None
        faults.clear_faults()

    next(faults.directory.glob("hanging *")).unlink()
    faults.enable_fault("hang after", 0)
    setup_code = "import catebench.runner.cluster\ncatebench.runner.cluster._CONNECT_TIMEOUT_SECONDS = 2"
    command = faults.start_command("--scheduler", dask.address, "--out", "study", setup_code=setup_code)
    faults.wait_for_hung_workers(1)
    dask.scheduler.kill()
    status, stderr = faults.wait_for_exit(command)
    assert status == 2
    assert stderr.splitlines()[-1].startswith(f"catebench: Lost the Dask scheduler at {dask.address}. Run the same")
    assert "Traceback" not in stderr, stderr


def test_mismatched_worker_is_rejected_before_any_fit(faults, dask, tmp_path):
    worker_path = tmp_path / "worker_path"
    worker_path.mkdir()
    dask.add_workers(path=[worker_path])

    def get_error_message():
        with pytest.raises(UserError, match=r"The Dask worker at tcp://127\.0\.0\.1:\d+ ") as error_info:
            dask.run_study(out="study")
        return str(error_info.value)

    assert "cannot import the plugin faulty_plugin" in get_error_message()
    (worker_path / "faulty_plugin.py").write_text(
        (PLUGIN_DIRECTORY / "faulty_plugin.py").read_text().replace("FaultyRidge()", "FaultyRidge(alpha=9)")
    )
    assert "another version of the plugin faulty_plugin" in get_error_message()
    (worker_path / "lightgbm-3.0.dist-info").mkdir()
    (worker_path / "lightgbm-3.0.dist-info/METADATA").write_text("Name: lightgbm\nVersion: 3.0\n")
    assert f"(lightgbm 3.0, not {version('lightgbm')})" in get_error_message()
    assert (faults.pop_fit_count(), Path("study").exists()) == (0, False)


def test_study_waits_for_first_worker_and_checks_it(faults, dask, tmp_path):
    command = faults.start_command("--scheduler", dask.address)
    assert "Waiting for workers" in command.stderr.readline()
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/catebench.py").write_text("raise ModuleNotFoundError(\"No module named 'catebench'\")")
    dask.add_workers(path=[tmp_path / "bare"])
    status, stderr = faults.wait_for_exit(command)
    assert status == 2
    assert "A Dask worker cannot run catebench (ModuleNotFoundError" in stderr


def test_unreachable_scheduler_raises(small, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
    for invalid_address in (address, address.replace("tcp", "tpc")):
        with pytest.raises(UserError, match=f"Cannot reach a Dask scheduler at {invalid_address}"):
            catebench.run(small, scheduler=invalid_address)
    assert not Path("outputs").exists()
    with pytest.raises(UserError, match="cannot be combined with --jobs"):
        catebench.run(small, scheduler=address, jobs=2)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UserError, match=r"pip install \"\.\[dask\]\""):
        catebench.run(small, scheduler=address)
