"""The workloads of `wide.py`. They use only the public API, so that another checkout can run them too.

``python benchmarks/workloads.py NAME [size=value ...]`` runs one in the current directory, and prints the CPU seconds
of each of its steps as JSON.
"""

import io
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import pandas as pd

import catebench
import catebench.cli

Steps = Iterator[tuple[str, Callable[[], object]]]


def simulate_table(rows: int, columns: int, categories: int = 0, arms: int = 2, seed: int = 0) -> pd.DataFrame:
    """Simulate a confounded table with the covariates x0, x1, ... With ``categories``, the last one is text."""
    rng = np.random.RandomState(seed)
    X = rng.normal(size=(rows, columns))
    table = pd.DataFrame(X).add_prefix("x")
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(size=rows)
    if categories:
        codes = rng.randint(categories, size=rows)
        table[f"x{columns - 1}"] = np.char.add("level_", codes.astype(str))
        y += rng.normal(scale=0.5, size=categories)[codes]
    is_treated = rng.uniform(size=rows) < 1 / (1 + np.exp(-X[:, 0] / 2) / (arms - 1))
    w = is_treated * rng.randint(1, arms, size=rows)
    return pd.concat([table, pd.DataFrame({"w": w, "y": y + is_treated * X[:, 3].clip(0)})], axis=1)


def iter_compare_steps(
    rows: int = 2000, columns: int = 10, categories: int = 0, candidates: int = 5, nuisance: str = "auto"
) -> Steps:
    table, rng = simulate_table(rows, columns, categories), np.random.RandomState(1)
    errors = rng.normal(size=(rows, 30)) @ rng.normal(size=(30, candidates)) / 6
    errors += rng.normal(size=(rows, candidates)) / 2
    predictions = table[["x3"]].clip(0).to_numpy() + np.linspace(0.2, 1, candidates) * errors
    arrays = predictions, table.filter(like="x"), table["w"], table["y"]
    yield "compare", lambda: repr(catebench.compare(*arrays, nuisance=nuisance, jobs=0))


def run_study(overrides: list[str], candidates: int, output_directory: str = "study") -> None:
    pool = ["learner=t", "model=linear", f"model.alpha=range(10,{10 * candidates + 1},10)", "nuisance=linear"]
    catebench.run([*pool, "metric=dr,r", *overrides], out=output_directory, cache="cache", jobs=0, report=False)


def write_table(table: pd.DataFrame) -> list[str]:
    """Write ``table`` to a file, and return the overrides that read it."""
    table.to_parquet("table.parquet")
    return ["data=file", "data.path=table.parquet", "data.treatment=w", "data.outcome=y", "data.covariates=[x*]"]


def iter_policy_steps(rows: int, columns: int, categories: int, arms: int, candidates: int) -> Steps:
    """Run a table's verdict, subgroups and budgeted policy. ``arms`` counts the treated ones."""
    overrides = write_table(simulate_table(rows, columns, categories, arms + 1, seed=1))
    overrides += ["data.control=0", f"data.treated={list(range(1, arms + 1))}", "policy.direction=maximize"]
    costs = np.linspace(0.1, 0.5, arms).round(3).tolist()
    yield "study", partial(run_study, [*overrides, f"policy.cost={costs}", "policy.budget=0.1"], candidates)
    yield "report", lambda: catebench.load("study").report()
    yield "--predict", lambda: run_command("--predict", "study", "--input", "table.parquet", "--output", "scored.csv")


def run_command(*arguments: str) -> None:
    if status := catebench.cli.main(list(arguments)):
        sys.exit(status)


def iter_rct_steps(rows: int, columns: int, categories: int, candidates: int, scenarios: int) -> Steps:
    table = simulate_table(rows, columns, categories, seed=2)
    table["w"] = np.random.RandomState(0).randint(2, size=rows)
    table["y"] += table["w"] * table["x3"]
    slopes = ",".join(map(str, np.linspace(0.5, 1.5, scenarios).round(3)))
    overrides = [*write_table(table), "data.propensity=0.5", "split=rct", f"split.confounding={slopes}", "replicates=3"]
    yield "study", partial(run_study, overrides, candidates)
    yield "report", lambda: catebench.load("study").report()


def iter_simulation_steps(rows: int, candidates: int, scenarios: int) -> Steps:
    """Run two studies with four objectives, on different seeds."""
    overrides = ["data=nie_wager_a", f"data.n=range({rows},{rows + scenarios})", "replicates=2"]
    overrides += ["objective=pehe,policy_value,autoc,qini"]
    yield "study", partial(run_study, overrides, candidates)
    run_study([*overrides, "seed=2"], candidates, "other_study")
    yield "load of both", partial(catebench.load, ["study", "other_study"])
    results = catebench.load("study")
    yield "compare_selectors", results.compare_selectors
    yield "get_trial", partial(results.get_trial, results.candidates["data"].iloc[0], 0, cache="cache")
    yield "report", results.report


WORKLOADS: dict[str, Callable[..., Steps]] = {
    "compare": iter_compare_steps,
    "policy": iter_policy_steps,
    "rct": iter_rct_steps,
    "simulation": iter_simulation_steps,
}


def time_steps(name: str, *sizes: str) -> dict[str, float]:
    """Return the CPU seconds of each step of a workload, at ``sizes`` such as ``"rows=300"``."""
    pairs, seconds = (size.split("=") for size in sizes), {}
    with redirect_stdout(io.StringIO()):
        for step, job in WORKLOADS[name](**{key: int(value) if value.isdigit() else value for key, value in pairs}):
            start = time.process_time()
            job()
            seconds[step] = time.process_time() - start
    return seconds


if __name__ == "__main__":
    print(json.dumps(time_steps(*sys.argv[1:])))
