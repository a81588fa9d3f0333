"""Time `dr_score` against causalml's: ``python benchmarks/scoring.py [--quick]``.

Each timing is a fresh process that may use every core. The table gives medians, for the call alone, for its CPU
time, and for the whole process, which adds the imports and data generation.
"""

import argparse
import statistics
import subprocess
import sys
import time
from importlib import import_module

LIBRARIES = ("causalml.metrics", "catebench")
WORKLOADS = [("precomputed", 200_000), ("fitted", 5_000), ("fitted", 100_000)]  # kind, row count
MODEL_COUNT, FEATURE_COUNT = 50, 10


def time_call(library: str, kind: str, row_count: int) -> tuple[float, float]:
    """Return the wall and CPU seconds of one call, on confounded data with a nonlinear outcome."""
    import numpy as np
    import pandas as pd

    dr_score = import_module(library).dr_score
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, FEATURE_COUNT))
    effect = X[:, 0] + np.log1p(np.exp(X[:, 1]))
    df = pd.DataFrame(
        {f"model{k}": effect + rng.normal(0, (k + 1) / MODEL_COUNT, row_count) for k in range(MODEL_COUNT)}
    )
    if kind == "precomputed":
        df["phi"] = effect + rng.normal(0, 2, row_count)
        options = {"pseudo_outcome_col": "phi", "return_ci": True}
    else:
        df["w"] = rng.binomial(1, 1 / (1 + np.exp(-0.5 * (X[:, 0] + X[:, 2]))))
        df["y"] = np.maximum(X[:, 0] + X[:, 1], X[:, 2]) + df["w"] * effect + rng.normal(size=row_count)
        options = {"X": X}
    start, cpu_start = time.perf_counter(), time.process_time()
    dr_score(df, random_state=0, **options)
    return time.perf_counter() - start, time.process_time() - cpu_start


def time_process(library: str, kind: str, row_count: int) -> tuple[float, ...]:
    """Run `time_call` in a new process, and return its two timings and the process's wall seconds."""
    command = [sys.executable, "-W", "ignore", __file__, "--one", library, kind, str(row_count)]
    start = time.perf_counter()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return *map(float, output.split()[-2:]), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="smoke test: 10%% of each size, once")
    parser.add_argument("--repeats", type=int, default=3, help="timings of each side (default: 3)")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        library, kind, row_count = arguments.one
        print(*time_call(library, kind, int(row_count)))
        return
    print("| dr_score | Rows | Timed | causalml (s) | catebench (s) | Ratio |\n|" + "---|" * 6)
    for kind, row_count in WORKLOADS:
        row_count, repeats = (row_count // 10, 1) if arguments.quick else (row_count, arguments.repeats)
        # Interleave the libraries, so that a change in system load affects both.
        timings = [[time_process(library, kind, row_count) for library in LIBRARIES] for _ in range(repeats)]
        for index, label in enumerate(["call", "call, CPU", "process"]):
            peer_seconds, own_seconds = (
                statistics.median(timing[library_index][index] for timing in timings) for library_index in (0, 1)
            )
            cells = (
                kind,
                f"{row_count:,}",
                label,
                f"{peer_seconds:.3g}",
                f"{own_seconds:.3g}",
                f"{peer_seconds / own_seconds:.1f}",
            )
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
