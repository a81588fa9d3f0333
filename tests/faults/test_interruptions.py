"""A killed or stopped study leaves no worker, loses only the running fits, and never looks finished."""

import os
import signal
from pathlib import Path

import pytest

import catebench
from catebench import UserError

KILL_BEFORE_RENAME = """
import os, psutil
sys.addaudithook(lambda event, paths: event == "os.rename" and paths[1].endswith({!r}) and psutil.Process().kill())
"""


def start_hung_study(faults):
    """Start the command, and wait until its worker hangs in the third of four fits."""
    faults.enable_fault("hang after", 2)
    command = faults.start_command("--jobs", "1", "--out", "study")
    return command, faults.wait_for_hung_workers(1)


def assert_resumes(faults, fit_count):
    with pytest.raises(UserError, match="did not finish"):
        catebench.load("study")
    faults.clear_faults()
    faults.pop_fit_count()
    faults.run_study(out="study", cache="outputs/cache")
    assert faults.pop_fit_count() == fit_count
    assert faults.read_tables("study") == faults.expected
    assert {path.name for path in Path("study").rglob(".*")} <= {".catebench.lock"}


def test_sigkill_during_fit(faults):
    command, workers = start_hung_study(faults)
    command.kill()
    faults.wait_until_terminated(workers)
    assert faults.wait_for_exit(command)[1] == ""
    assert_resumes(faults, fit_count=2)


@pytest.mark.skipif(os.name != "posix", reason="signals a process group, as a terminal does")
def test_sigint_during_fit(faults):
    command, workers = start_hung_study(faults)
    os.killpg(command.pid, signal.SIGINT)
    resume = "catebench: Stopped. Run the same command to resume from the fits in the cache."
    assert faults.wait_for_exit(command) == (130, resume)
    assert not any(worker.is_running() for worker in workers)
    assert_resumes(faults, fit_count=2)


@pytest.mark.skipif(os.name != "posix", reason="signals a process group, as a terminal does")
def test_sigint_during_worker_startup(faults):
    interrupt = """
import os, signal, threading, time
def on_start(event, arguments):
    if event == "subprocess.Popen" and "-P" in arguments[1]:
        threading.Timer(0.3, os.killpg, (0, signal.SIGINT)).start()
sys.addaudithook(on_start)"""
    faults.enable_fault("hang after", 0)
    status, stderr = faults.wait_for_exit(faults.start_command("--jobs", "1", "--no-cache", setup_code=interrupt))
    assert (status, "restarts the study" in stderr) == (130, True), stderr


@pytest.mark.parametrize(("file", "finished_before"), [("scores.csv", True), ("study.yaml", False)])
def test_sigkill_while_writing_results(faults, file, finished_before):
    if finished_before:
        faults.run_study(out="study")
    command = faults.start_command("--jobs", "0", "--out", "study", setup_code=KILL_BEFORE_RENAME.format(file))
    assert faults.wait_for_exit(command)[0] != 0
    assert Path("study/candidates.csv").is_file()
    assert_resumes(faults, fit_count=0)
