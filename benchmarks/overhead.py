"""Measure the fraction of a cold study's CPU time that is not its base models' own fit and predict calls.

    python benchmarks/overhead.py [key=value or flag ...]    # by default: experiment=pool_study replicates=40

The total is the user and system time of the command and all its workers, start-up included. The models' part is the
CPU time inside `fit_weighted` and `predict_mean`, which only call an estimator. Linux and macOS only.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Runs at interpreter startup in the main process and each worker, and wraps the two functions on import.
SITECUSTOMIZE = """
import os, sys, time
from importlib.machinery import PathFinder

log, depth = os.open("models.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 0

def add_timer(function):
    def call(*arguments):
        global depth
        depth, start_time = depth + 1, time.thread_time()
        try:
            return function(*arguments)
        finally:
            depth -= 1
            if not depth:  # nested calls, as in a stack, are included in the outer call
                os.write(log, b"%f\\n" % (time.thread_time() - start_time))
    return call

class Finder:
    def find_spec(self, name, path, target=None):
        if name == "catebench.models.fitting":
            spec = PathFinder.find_spec(name, path)
            run = spec.loader.exec_module
            def exec_module(module):
                run(module)
                module.fit_weighted = add_timer(module.fit_weighted)
                module.predict_mean = add_timer(module.predict_mean)
            spec.loader.exec_module = exec_module
            return spec

sys.meta_path.insert(0, Finder())
"""

if __name__ == "__main__":
    arguments = sys.argv[1:] or ["experiment=pool_study", "replicates=40"]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "sitecustomize.py").write_text(SITECUSTOMIZE)
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "catebench", "--no-report", *arguments]
        python_path = os.pathsep.join(filter(None, [directory, os.environ.get("PYTHONPATH")]))
        subprocess.run(
            command, cwd=directory, env=os.environ | {"PYTHONPATH": python_path}, check=True, capture_output=True
        )
        wall_seconds, cpu_seconds = (
            time.perf_counter() - start_time,
            os.times().children_user + os.times().children_system,
        )
        call_seconds = [float(seconds) for seconds in Path(directory, "models.log").read_text().split()]
    print(f"{wall_seconds:.1f} s, and {cpu_seconds:.1f} s of CPU: {cpu_seconds / wall_seconds:.2f} cores busy")
    print(f"base models: {sum(call_seconds):.1f} s in {len(call_seconds):,} calls")
    print(f"everything else: {cpu_seconds - sum(call_seconds):.1f} s, {1 - sum(call_seconds) / cpu_seconds:.1%}")
