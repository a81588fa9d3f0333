import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

PLUGIN = Path(__file__).with_name("faulty_plugin.py")
TIMEOUT_SECONDS = 180  # only so that a broken test terminates
# A shell's background job starts with SIGINT ignored, and its children would inherit that.
RESTORE_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"


class FaultInjector:
    """Controls the model in `faulty_plugin.py`, and runs a study of it. With the S-learner, a task is one fit."""

    def __init__(self, directory, small, run):
        self.directory, self._run, self.processes = directory, run, []
        self.overrides = [*small, "replicates=4", "learner=s", "model=linear,faulty", "metric=r"]

    def run_study(self, *overrides, **options):
        return self._run(*self.overrides, *overrides, plugins=PLUGIN, report=False, **options)

    def start_command(self, *flags, setup_code="", prefix=()):
        """Start the command in a subprocess, after running ``setup_code`` there."""
        program = f"import sys\n{RESTORE_SIGINT}\n{setup_code}\nfrom catebench.cli import main\nsys.exit(main())"
        return self.spawn_process(
            [*prefix, sys.executable, "-c", program, "--plugin", PLUGIN, "--no-report", *self.overrides, *flags]
        )

    def spawn_process(self, command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(psutil.Popen(list(map(str, command)), start_new_session=True, **pipes | options))
        return self.processes[-1]

    def wait_for_exit(self, process):
        """Return the exit status and stderr. The pipes close only after the workers have exited too."""
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        return process.returncode, stderr.replace("a fit may print", "").strip()

    def enable_fault(self, name, content=""):
        (self.directory / name).write_text(str(content))

    def clear_faults(self):
        for name in ("crash", "hang after"):
            (self.directory / name).unlink(missing_ok=True)

    def pop_fit_count(self):
        """Return the number of fits started since the last call."""
        log = self.directory / "fits"
        count = len(log.read_text().split()) if log.exists() else 0
        log.unlink(missing_ok=True)
        return count

    def wait_for_hung_workers(self, count):
        """Wait until ``count`` workers hang, and return their processes."""
        self.wait_until(lambda: len(list(self.directory.glob("hanging *"))) >= count)
        return [psutil.Process(int(path.name.split()[1])) for path in self.directory.glob("hanging *")]

    def wait_until_terminated(self, processes):
        def is_alive(process):
            with suppress(psutil.NoSuchProcess):
                return process.status() != psutil.STATUS_ZOMBIE

        self.wait_until(lambda: not any(map(is_alive, processes)))

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    @staticmethod
    def read_tables(directory):
        paths = [path for path in Path(directory).rglob("*.csv") if path.name != "timings.csv"]
        assert paths
        return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.fixture
def faults(tmp_path, monkeypatch, small, run):
    """A `FaultInjector` whose ``expected`` holds the tables of a fault-free run."""
    (tmp_path / "control").mkdir()
    monkeypatch.setenv("FAULT_DIRECTORY", str(tmp_path / "control"))
    faults = FaultInjector(tmp_path / "control", small, run)
    faults.expected = faults.read_tables(faults.run_study().folder)
    assert faults.pop_fit_count() == 4
    yield faults
    faults.clear_faults()
    for process in faults.processes:
        if process.poll() is None:
            process.kill()
        process.communicate()
    del sys.modules["faulty_plugin"]
