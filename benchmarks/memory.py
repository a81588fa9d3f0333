"""Measure the peak memory of a study, over the command and all its workers. Linux only; needs psutil.

    python benchmarks/memory.py table [--rows 1000000] [key=value or flag ...]
    python benchmarks/memory.py stream [--trials 100,1000]

`table` gives the default pool's verdict on a Parquet file of 50 covariates, with one replicate. Fewer rows
are read and scheduled as a million would be, so that their peak can be extrapolated. `stream` runs 400
candidates that need no fit, with real nuisances, for each count in --trials. Memory is sampled every 0.1 s. RSS
counts the shared libraries once for each process, and PSS once in all.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

PLUGIN_SOURCE = """
from dataclasses import dataclass

from catebench import learners


@learners.register("slope")
@dataclass(eq=False, repr=False)
class Slope(learners.Learner):
    uses_model = False
    slope: float = 1.0

    def predict_effect(self, X, nuisances):
        return self.slope / 100 * X[:, 0]
"""
SCALED_THRESHOLDS_SOURCE = """
from catebench.data.tables import readers
from catebench.runner import scheduler

readers._MIN_DEFERRED_ROWS *= {fraction}
scheduler._MAX_BYTES_PER_SLOT *= {fraction}
"""


def sample_memory(arguments, directory):
    """Run catebench with `arguments` in `directory`, and return its memory use in MB over time."""
    command = psutil.Popen(
        [sys.executable, "-m", "catebench", "--no-report", "--out", "study", *arguments],
        cwd=directory,
        stdout=subprocess.DEVNULL,
    )
    start_time, samples = time.perf_counter(), []
    while command.poll() is None:
        with suppress(psutil.Error):
            parent, *workers = usages = [
                process.memory_full_info() for process in (command, *command.children(recursive=True))
            ]
            samples.append(
                {
                    "seconds": time.perf_counter() - start_time,
                    "PSS": sum(usage.pss for usage in usages) / 1e6,
                    "RSS": sum(usage.rss for usage in usages) / 1e6,
                    "command": parent.rss / 1e6,
                    "one worker": max((usage.rss for usage in workers), default=0) / 1e6,
                }
            )
        time.sleep(0.1)
    if command.returncode:
        sys.exit(f"The study exited with status {command.returncode}.")
    return pd.DataFrame(samples)


def measure_table(directory, flags, arguments):
    rng = np.random.RandomState(0)
    frame = pd.DataFrame({f"x{column}": rng.normal(size=flags.rows) for column in range(50)})
    frame["w"] = rng.uniform(size=flags.rows) < 1 / (1 + np.exp(-frame["x0"] / 2))
    frame["y"] = (
        np.sin(frame["x0"]) + frame["x1"] * frame["x2"] + frame["w"] * frame["x3"].clip(0) + rng.normal(size=flags.rows)
    )
    frame.to_parquet(directory / "table.parquet")
    del frame
    roles = ["data=file", "data.path=table.parquet", "data.treatment=w", "data.outcome=y", "data.covariates=[x*]"]
    thresholds = SCALED_THRESHOLDS_SOURCE.format(fraction=min(flags.rows / 1e6, 1))
    (directory / "scaled.py").write_text(PLUGIN_SOURCE + thresholds)  # a plugin must register a component
    samples = sample_memory(["--plugin", str(directory / "scaled.py"), *roles, "replicates=1", *arguments], directory)
    print("peak MB:", samples.max().round().to_dict())
    print("at the peak of PSS:", samples.loc[samples["PSS"].idxmax()].round().to_dict())
    print(pd.read_csv(directory / "study" / "timings.csv")[["fit", "model", "seconds"]].round(1).to_string(index=False))
    print(pd.read_csv(directory / "study" / "claims.csv")[["metric", "leader"]].to_string(index=False))


def measure_stream(directory, flags, arguments):
    study_arguments = [
        "--plugin",
        str(directory / "cheap.py"),
        "--no-cache",
        "learner=slope",
        "learner.slope=range(0,400)",
    ]
    study_arguments += [
        "data=nie_wager_b",
        "data.n=300",
        "split.n_test=1000",
        "metric=dr,r,plugin_t",
        "nuisance=linear",
    ]
    study_arguments += ["nuisance.folds=2"]
    (directory / "cheap.py").write_text(PLUGIN_SOURCE)
    for trial_count in flags.trials.split(","):
        (directory / trial_count).mkdir()
        samples = sample_memory([*study_arguments, f"replicates={trial_count}", *arguments], directory / trial_count)
        fitting = samples[samples["one worker"] > 0]
        table_megabytes = sum(path.stat().st_size for path in (directory / trial_count / "study").glob("*.csv")) / 1e6
        print(f"{trial_count} trials: {samples['seconds'].max():.0f} s, {table_megabytes:.0f} MB of tables")
        print(f"  main process peak while fitting: {fitting['command'].max():.0f} MB")
        print(f"  main process peak while writing: {samples['command'].max():.0f} MB")
        print(f"  worker peak: {fitting['one worker'].max():.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["table", "stream"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trials", default="100,1000")
    flags, arguments = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"table": measure_table, "stream": measure_stream}[flags.part](Path(temporary_directory), flags, arguments)
