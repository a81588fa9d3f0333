"""Time every built-in component at a small size and at ten times the usual: ``python benchmarks/wide.py [GROUP ...]``.

Times are CPU seconds on one thread, from one pass after a warm-up on a few rows. "Growth" is the exponent of time
in the row count between the two sizes: 1 is linear, 2 quadratic, and less than 1 a fixed cost. The design is
`kunzel_3`, with 20 correlated covariates. Learners have linear models, to isolate their own cost. Metrics and rules
get a pool of 400 and the true nuisances. The group "peer" holds other libraries' estimators that take minutes at ten
times the usual size, and stops at the usual one.

Further groups run the workloads of `workloads.py`, each in a new process. "compare" gives the whole process's CPU time
on wide tables and a large pool, and with ``--against CHECKOUT`` that checkout's too. "policy", "rct" and "simulation"
give each step's CPU time at a usual size, and at ten times that in each dimension.
"""

import argparse
import json
import math
import os
import resource
import signal
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from catebench.config.compose import compose_study
from catebench.data.real import load_file
from catebench.errors import NotApplicable
from catebench.models.fitting import fit_model
from catebench.nuisances.cross_fitting import get_true_nuisance
from catebench.registry import generators, metrics, rules
from catebench.rules import Evidence
from catebench.runner.components import ComponentFactory
from catebench.scoring import summarize_losses
from catebench.study import ComponentConfig
from catebench.types import Draw, Nuisances

Job = Callable[[], object]
Jobs = Iterator[tuple[str, Job]]

POOL_SIZE, WARM_UP_ROWS = 400, 200
SLOW_LEARNERS, SLOW_MODELS = "causal_forest,causalml,econml", "random_forest"


@cache
def get_draw(row_count: int) -> Draw:
    return generators["kunzel_3"].target(0, n=row_count)


@cache
def make_predictions(row_count: int) -> np.ndarray:
    """Simulate candidates of increasing error, with correlated errors like those of fitted models."""
    rng = np.random.RandomState(0)
    errors = rng.normal(size=(POOL_SIZE, 30)) @ rng.normal(size=(30, row_count)) / 5 + rng.normal(
        size=(POOL_SIZE, row_count)
    )
    return get_draw(row_count).truth.effect + np.linspace(0.2, 1, POOL_SIZE)[:, None] * errors


@cache
def compose_scenario(*overrides: str) -> Any:
    return compose_study(["model=linear", "first_stage=linear", *overrides]).scenarios[0]


def make_learner_jobs(row_count: int, option_pattern: str = f"glob(*,exclude=[{SLOW_LEARNERS}])") -> Jobs:
    def fit_candidate(candidate: Any) -> None:
        learner = ComponentFactory().build_learner(candidate.learner, candidate.model, candidate.first_stage, seed=0)
        learner.fit_sample(get_draw(row_count).sample).predict_encoded(get_draw(row_count).sample.X)

    for candidate in compose_scenario(f"learner={option_pattern}").pool:
        yield candidate.learner.option, partial(fit_candidate, candidate)


def make_model_jobs(row_count: int, option_pattern: str = f"glob(*,exclude=[*_grid,{SLOW_MODELS}])") -> Jobs:
    sample = get_draw(row_count).sample

    def fit_candidate(config: ComponentConfig, target: np.ndarray, probability: bool) -> None:
        fit_model(ComponentFactory().build_model(config), sample, target, 0, probability=probability).predict(sample.X)

    for candidate in compose_scenario("learner=t", f"model={option_pattern}").pool:
        yield candidate.model.option, partial(fit_candidate, candidate.model, sample.y, False)
        yield f"{candidate.model.option} (0 or 1)", partial(fit_candidate, candidate.model, 1.0 * (sample.y > 0), True)


def make_peer_jobs(row_count: int) -> Jobs:
    yield from make_learner_jobs(row_count, SLOW_LEARNERS)
    yield from make_model_jobs(row_count, SLOW_MODELS)


def compute_losses(config: ComponentConfig, row_count: int, effects: np.ndarray) -> np.ndarray:
    metric, sample, truth = metrics[config.name], get_draw(row_count).sample, get_draw(row_count).truth
    arguments: dict[str, Any] = {
        key: value for key, value in (("seed", 0), ("truth", truth)) if metric.has_parameter(key)
    }
    if metric.has_parameter("outcomes"):
        arguments["outcomes"] = np.stack([truth.mu1 - effects, truth.mu0 + effects], axis=1)
    nuisances = Nuisances({need: get_true_nuisance(need, truth) for need in metric.traits.needs})
    return metric.target(effects, sample, nuisances, **arguments, **config.params)


def make_metric_jobs(row_count: int) -> Jobs:
    def compute_scores(config: ComponentConfig, effects: np.ndarray) -> None:
        summarize_losses(compute_losses(config, row_count, effects), get_draw(row_count).sample, POOL_SIZE)

    for selector in compose_scenario("metric=glob(*)").selectors:
        yield selector.metric.option, partial(compute_scores, selector.metric, make_predictions(row_count))


def make_rule_jobs(row_count: int) -> Jobs:
    sample, effects = get_draw(row_count).sample, make_predictions(row_count)
    learners = tuple(np.resize(["s", "t", "x", "dr", "r"], POOL_SIZE).tolist())
    for selector in compose_scenario("metric=dr", "rule=glob(*)").selectors:
        evaluate = partial(compute_losses, selector.metric, row_count)
        scored = summarize_losses(evaluate(effects), sample, POOL_SIZE)
        consulted = {config.name: scored.score for config in selector.consulted}
        evidence = Evidence(scored.score, scored.row_losses, effects, sample, learners, evaluate, consulted)
        yield selector.rule.option, partial(rules[selector.rule.name].target, evidence, **selector.rule.params)


def make_generator_jobs(row_count: int) -> Jobs:
    for name in generators:
        keys = generators[name].parameters
        if name == "acic2016" or not {"folder", "path"} & keys.keys():  # the others need a download or a file
            size = {"n": row_count} if "n" in keys else {}
            yield name if size else f"{name} (a fixed table)", partial(generators[name].target, 0, **size)


def make_reader_jobs(row_count: int) -> Jobs:
    sample = get_draw(row_count).sample
    table = pd.DataFrame(sample.X.round(4)).add_prefix("x")
    table = table.assign(x0=np.where(table["x0"] > 0, "north", "south"), x1=table["x1"].mask(table["x1"] > 2))
    table = table.assign(w=sample.w, y=sample.y)
    writers = {
        "plain.csv": partial(table.to_csv, index=False),
        "decimal_comma.csv": partial(table.to_csv, index=False, sep=";", decimal=","),
        "table.csv.gz": partial(table.to_csv, index=False),
        "table.parquet": table.to_parquet,
        "table.dta": partial(table.to_stata, write_index=False),
        "table.xlsx": partial(table.to_excel, index=False),
    }
    read = partial(load_file, 0, treatment="w", outcome="y", covariates="x*")
    yield "DataFrame", partial(read, table=table)
    with TemporaryDirectory() as directory:
        for name, write in writers.items():
            write(path := Path(directory, name))
            yield name, partial(read, path=str(path))


GROUPS = {  # the usual study has 3,000 rows, and scores about 1,000 of them
    "learner": (make_learner_jobs, 1_000, 30_000),
    "model": (make_model_jobs, 1_000, 30_000),
    "peer": (make_peer_jobs, 500, 3_000),
    "metric": (make_metric_jobs, 1_000, 10_000),
    "rule": (make_rule_jobs, 1_000, 10_000),
    "data": (make_generator_jobs, 1_000, 30_000),
    "reader": (make_reader_jobs, 1_000, 30_000),
}


COMPARE_SIZES = (
    "rows=300 columns=200",
    "rows=300 columns=2000 nuisance=linear",
    "rows=5000 columns=5 categories=500",
    "candidates=2000 nuisance=linear",
)
USUAL_SIZES = {
    "policy": {"rows": 6000, "columns": 10, "categories": 10, "arms": 2, "candidates": 10},
    "rct": {"rows": 4000, "columns": 10, "categories": 10, "candidates": 10, "scenarios": 2},
    "simulation": {"rows": 1000, "candidates": 10, "scenarios": 3},
}
CHECKOUT = Path(__file__).resolve().parents[1]
CPU_TIMEOUT_SECONDS = 90


def run_workload(checkout: Path, *arguments: str) -> dict[str, float]:
    """Return the CPU seconds of each step and of the process, or nothing if it exceeds `CPU_TIMEOUT_SECONDS`."""
    start = os.times()
    with TemporaryDirectory() as directory:
        process = subprocess.run(
            [sys.executable, CHECKOUT / "benchmarks" / "workloads.py", *arguments],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_CPU, (CPU_TIMEOUT_SECONDS,) * 2),
            check=False,
        )
    if process.returncode in (-signal.SIGKILL, -signal.SIGXCPU):
        return {}
    process.check_returncode()
    end = os.times()
    seconds = end.children_user + end.children_system - start.children_user - start.children_system
    return json.loads(process.stdout) | {"whole process": seconds}


def format_seconds(seconds: dict[str, float], step: str = "whole process") -> str:
    return f"{seconds[step]:.2f}" if seconds else f"over {CPU_TIMEOUT_SECONDS} in all"


def print_compare_times(checkouts: list[Path]) -> None:
    print(f"\n| compare | {' | '.join(map(str, checkouts))} |\n|---|{'---|' * len(checkouts)}")
    for sizes in COMPARE_SIZES:
        cells = (format_seconds(run_workload(checkout, "compare", *sizes.split())) for checkout in checkouts)
        print(f"| {sizes} | {' | '.join(cells)} |", flush=True)


def print_scaling_times(workload: str) -> None:
    def run_sizes(**sizes: int) -> dict[str, float]:
        return run_workload(CHECKOUT, workload, *(f"{key}={size}" for key, size in (usual_sizes | sizes).items()))

    usual_sizes = USUAL_SIZES[workload]
    usual = run_sizes()
    print(f"\n| {workload} | {' | '.join(usual)} |\n|---|{'---|' * len(usual)}")
    for key in (None, *usual_sizes):
        sizes = {key: 10 * usual_sizes[key]} if key else usual_sizes
        seconds, label = run_sizes(**sizes) if key else usual, " ".join(f"{k}={v}" for k, v in sizes.items())
        print(f"| {label} | {' | '.join(format_seconds(seconds, step) for step in usual)} |", flush=True)


def time_jobs(jobs: Jobs) -> dict[str, float]:
    """Return the CPU seconds of each job, skipping those that raise `NotApplicable`."""
    seconds = {}
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for name, job in jobs:
            start = time.process_time()
            try:
                job()
            except NotApplicable:
                continue
            seconds[name] = time.process_time() - start
    return seconds


def main() -> None:
    groups = [*GROUPS, "compare", *USUAL_SIZES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", choices=groups, help="default: all")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout, for the group compare")
    flags = parser.parse_args()
    for group in flags.groups or groups:
        if group == "compare":
            print_compare_times([flags.against.resolve(), CHECKOUT] if flags.against else [CHECKOUT])
        elif group in USUAL_SIZES:
            print_scaling_times(group)
        else:
            print_component_times(group)


def print_component_times(group: str) -> None:
    jobs, small_row_count, large_row_count = GROUPS[group]
    _, small, large = (time_jobs(jobs(row_count)) for row_count in (WARM_UP_ROWS, small_row_count, large_row_count))
    for seconds in (small, large):
        seconds["**all**"] = sum(seconds.values())
    print(f"\n| {group} | {small_row_count:,} rows (s) | {large_row_count:,} rows (s) | Growth |\n|---|---|---|---|")
    for name in small:
        growth = math.log(max(large[name], 1e-4) / max(small[name], 1e-4), large_row_count / small_row_count)
        print(f"| {name} | {small[name]:.3f} | {large[name]:.3f} | {growth:.1f} |", flush=True)


if __name__ == "__main__":
    main()
