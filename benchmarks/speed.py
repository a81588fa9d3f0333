"""Time catebench against equivalent scripts, and measure its scaling and startup. Run it on an idle machine.

    python benchmarks/speed.py [pool] [scaling] [startup] [--repeats 3] [--replicates 4]
    python benchmarks/speed.py workloads --against DIRECTORY [--only main default pool hillstrom] [--data-folder DIR]
    python benchmarks/speed.py share

Every time is that of a whole process, and the median of the repeats. `pool` needs the causalml and econml extras.
`workloads` alternates between this checkout and the one in DIRECTORY. `share` measures the main process's fraction of
the CPU time on a study with all metrics, and projects the speedup on more workers from it.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
COMMAND = [sys.executable, "-m", "catebench", "--no-report"]
POOL = "experiment=pool_study"
TEN_THOUSAND_CELLS = [
    *("data=nie_wager_a,nie_wager_b,nie_wager_c,nie_wager_d", "data.n=200,300,400,500,600", "replicates=1"),
    *("learner=s,t,x,dr,r", "model=linear", "model.alpha=range(1,11)", "metric=dr,r", "nuisance=linear"),
    "nuisance.folds=2,3,4,5,6",
]
WORKLOADS = {
    "main": ["-m", "learner=s,t", "metric=dr,r"],
    "default": [],
    "pool": [POOL, "--no-report"],
    "hillstrom": ["data=hillstrom", "data.arm=womens"],
}
# Prints the CPU seconds of the main process and of its workers.
TIMED_STUDY = """
import os, sys
from catebench.cli import main
status = main(sys.argv[1:])
print(sum(os.times()[:2]), sum(os.times()[2:4]))
sys.exit(status)
"""
EMPTY_HYDRA_JOB = """
import argparse, hydra
argparse.ArgumentParser._check_help = lambda self, action: None  # Python 3.14 rejects a help text of Hydra 1.3
hydra.main(None, version_base=None)(lambda config: None)()
"""


def time_command(command, directory, **options):
    start_time = time.perf_counter()
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, **{"check": True, **options})
    return time.perf_counter() - start_time, process.stdout


def time_study(directory, *arguments, warm=False, **options):
    """Run a study, and return its wall seconds and output directory."""
    for name in ("study", *(() if warm else ("outputs",))):
        shutil.rmtree(directory / name, ignore_errors=True)
    return time_command([*COMMAND, "--out", "study", *arguments], directory, **options)[0], directory / "study"


def time_checkout(checkout, arguments):
    """Run a cold study with the package in ``checkout``, and return its wall seconds and its CPU seconds by process."""
    command, environment = [sys.executable, "-c", TIMED_STUDY, *arguments], os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryDirectory() as directory:  # holds the study and its cache
        seconds, output = time_command(command, directory, env=environment)
    main_seconds, worker_seconds = map(float, output.splitlines()[-1].split())
    return {"wall": seconds, "CPU": main_seconds + worker_seconds, "main CPU": main_seconds}


def measure_workloads(repeats, other_checkout, names, data_folder):
    checkouts = {"other": other_checkout, "this": BENCHMARK_DIRECTORY.parent}
    for checkout in checkouts.values():
        time_checkout(checkout, ["--dry-run"])  # compiles the bytecode
    for name in names:
        arguments = WORKLOADS[name] + ([f"data.folder='{data_folder}'"] if name == "hillstrom" and data_folder else [])
        runs = pd.DataFrame(
            {name: side, **time_checkout(checkout, arguments)}
            for _ in range(repeats)
            for side, checkout in checkouts.items()
        )
        table = runs.groupby(name, sort=False).median()
        table.loc["other / this"] = table.loc["other"] / table.loc["this"]
        print(table.round(2).to_string(), end="\n\n", flush=True)


def measure_share(replicate_counts=(2, 12)):
    """Compare a short and a long study, so that imports and other fixed costs cancel."""
    short, long = (
        pd.Series(
            time_checkout(BENCHMARK_DIRECTORY.parent, ["-m", "metric=glob(*)", f"replicates={count}", "--no-report"])
        )
        for count in replicate_counts
    )
    trial = (long - short) / (replicate_counts[1] - replicate_counts[0])
    share = trial["main CPU"] / trial["CPU"]
    print(f"One trial: {trial['CPU']:.2f} s of CPU, {trial['main CPU']:.3f} s ({share:.1%}) in the main process")
    print(f"Fixed cost in the main process: {short['main CPU'] - replicate_counts[0] * trial['main CPU']:.1f} s")
    print(f"Projection: the main process keeps at most {(1 - share) / share:.0f} workers busy")


def measure_pool(directory, repeats, replicates):
    def run_catebench(*arguments):
        seconds, output = time_study(directory, POOL, f"replicates={replicates}", *arguments)
        errors = pd.read_csv(output / "candidates.csv").groupby(["data", "seed"])["root_pehe"]
        kendall = pd.read_csv(output / "validity.csv")["kendall"].mean()
        return {"seconds": seconds, "mean": errors.mean().mean(), "best": errors.min().mean(), "kendall": kendall}

    def run_script(name):
        seconds, output = time_command(
            [sys.executable, BENCHMARK_DIRECTORY / "baselines" / f"on_{name}.py", str(replicates)], directory
        )
        return {"seconds": seconds, **json.loads(output.splitlines()[-1])}

    implementations = {
        "causalml script": lambda: run_script("causalml"),
        "EconML script": lambda: run_script("econml"),
        "catebench": run_catebench,
        "catebench, their models": lambda: run_catebench(
            "--config-dir", BENCHMARK_DIRECTORY / "conf", "model=ridge_cv,random_forest,lightgbm"
        ),
    }
    runs = pd.DataFrame({"side": name, **run()} for _ in range(repeats) for name, run in implementations.items())
    table = runs.groupby("side", sort=False).median()
    table["times faster"] = table["seconds"].iloc[:2].min() / table["seconds"]
    print(table.round(3).to_string())


def measure_scaling(directory, repeats, replicates=40):
    long_study = [POOL, f"replicates={replicates}"]
    large_trial = [POOL, "data=nie_wager_b", "replicates=1", "data.n=200000"]
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, {0})} if hasattr(os, "sched_setaffinity") else {}
    runs = []
    for _ in range(repeats):
        row = {"long, one core": time_study(directory, *long_study, "--jobs", "1", **one_core)[0]}
        row["long, cold"] = time_study(directory, *long_study)[0]
        row["long, warm"] = time_study(directory, *long_study, warm=True)[0]
        row["long, one more metric"] = time_study(directory, *long_study, "metric=dr,r,plugin_t,ra", warm=True)[0]
        row["large trial, one core"] = time_study(directory, *large_trial, "--jobs", "1", **one_core)[0]
        row["large trial"] = time_study(directory, *large_trial)[0]
        runs.append(row)
    seconds = pd.DataFrame(runs).median()
    print(seconds.round(2).to_string())
    for slow, fast in [(0, 1), (1, 2), (1, 3), (4, 5)]:
        print(f"{seconds.index[slow]} / {seconds.index[fast]}: {seconds.iloc[slow] / seconds.iloc[fast]:.2f}")


def measure_startup(directory, repeats):
    def measure_median(command, **options):
        return statistics.median(time_command(command, directory, **options)[0] for _ in range(2 * repeats + 1))

    import_seconds = measure_median([sys.executable, "-c", "import hydra"])
    print(f"import hydra: {import_seconds:.2f} s")
    for argument in ("--help", "learner=q", "data.n=-5"):
        seconds = measure_median([*COMMAND, argument], check=False)
        print(f"{argument}: {seconds:.2f} s, {seconds / import_seconds:.1f} times that")
    (directory / "empty.py").write_text(EMPTY_HYDRA_JOB)
    one_job_seconds, many_job_seconds = (
        time_command([sys.executable, "empty.py", "-m", f"+x=range(0,{n})"], directory)[0] for n in (1, 101)
    )
    cell_seconds = (many_job_seconds - one_job_seconds) / 100
    dry_run_seconds = measure_median([*COMMAND, "--dry-run", *TEN_THOUSAND_CELLS])
    print(f"--dry-run on 10,000 cells: {dry_run_seconds:.2f} s")
    print(f"Hydra's multirun: {1000 * cell_seconds:.0f} ms per cell, ", end="")
    print(f"so {10_000 * cell_seconds / dry_run_seconds:.0f} times as long")


if __name__ == "__main__":
    benchmarks = {"pool": measure_pool, "scaling": measure_scaling, "startup": measure_startup}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(benchmarks))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--replicates", type=int, default=4, help="of each design, in `pool`")
    parser.add_argument("--against", type=Path, help="the other checkout, in `workloads`")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="in `workloads`")
    parser.add_argument("--data-folder", type=lambda path: Path(path).resolve(), help="of downloaded data sets")
    flags = parser.parse_args()
    if "workloads" in flags.parts and not (flags.against and (flags.against / "catebench/__init__.py").is_file()):
        parser.error(f"`workloads` needs --against with a checkout of catebench, not {flags.against}.")
    benchmarks["workloads"] = lambda _, repeats: measure_workloads(
        repeats, flags.against.resolve(), flags.only, flags.data_folder
    )
    benchmarks["share"] = lambda *_: measure_share()
    benchmarks["pool"] = partial(measure_pool, replicates=flags.replicates)
    for part in flags.parts:
        with tempfile.TemporaryDirectory() as directory:
            benchmarks[part](Path(directory), flags.repeats)
