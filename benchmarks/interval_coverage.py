"""Measure the coverage and width of the validity intervals on the tuning scenarios.

    python benchmarks/interval_coverage.py outputs/population --population-seeds 200 --seed 20000

The population is a study of the default pool and selectors with many seeds. It is run if the directory holds no
finished study, and loaded otherwise. Its statistics are the truth for small studies, whose seeds are drawn from it with
replacement. An empty interval counts as a miss. A scenario with stored outcome files draws a file with each seed.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import catebench
from catebench.evaluation.summary import (
    OVERALL,
    SELECTOR,
    STATISTICS,
    UnitMeans,
    compare_scaled_regrets,
    compute_unit_means,
    estimate_statistic,
)

DEFAULT_CONFIG = Path(__file__).parents[1] / "conf" / "config.yaml"
TOLERANCE = 1e-12


def run_population(directory, seed, seed_count, job_count):
    sweep = yaml.safe_load(DEFAULT_CONFIG.read_text("utf-8"))["sweep"]
    overrides = [f"{group}={','.join(names)}" for group, names in sweep.items() if group not in ("data", "split")]
    overrides += [f"seed={seed}", f"replicates={seed_count}"]
    flags = ["--out", str(directory), "--no-report", *(["--jobs", str(job_count)] if job_count is not None else [])]
    command = [sys.executable, "-m", "catebench", "experiment=benchmark_tuning", *overrides, *flags]
    if (status := subprocess.run(command, check=False).returncode) > 1:  # 1: finished, with some failed fits
        sys.exit(status)


def tabulate_population(validity):
    """Return ``{(selector, scenario): {statistic: UnitMeans}}``, with one unit and one block per seed."""
    seeds = np.sort(validity["seed"].unique())
    seed_blocks = pd.Series(np.arange(len(seeds)), index=seeds)
    rows = validity.assign(unit=validity["seed"], selector=validity[SELECTOR].agg("/".join, axis=1))
    rows["best_value"] = rows["root_pehe"] - rows["regret"]
    return {
        key: {statistic: scenarios[0] for statistic, scenarios in compute_unit_means(group, seed_blocks).items()}
        for key, group in rows.query("status == 'ok'").groupby(["selector", "data"])
    }


def select_seeds(units, seed_indices):
    blocks, unit_indices = np.nonzero(seed_indices[:, None] == units.blocks)
    return UnitMeans(units.values[unit_indices], units.median_regrets[unit_indices], blocks)


def list_scopes(population):
    """Return ``{scope: {selector: keys of population}}`` for each scenario and for all of them together."""
    scopes = {}
    for selector, scenario in population:
        for scope in (scenario, OVERALL):
            scopes.setdefault(scope, {}).setdefault(selector, []).append((selector, scenario))
    return scopes


def measure_intervals(population, studies):
    results = []
    for statistic in STATISTICS:
        samples = [
            {key: select_seeds(units[statistic], seeds) for key, units in population.items()} for seeds in studies
        ]
        for scope, selectors in list_scopes(population).items():
            for selector, keys in selectors.items():
                is_blend = not len(population[keys[0]]["top1"].values)
                truth = estimate_statistic(statistic, [population[key][statistic] for key in keys], is_blend)[0]
                if np.isnan(truth):
                    continue
                estimates = [
                    estimate_statistic(statistic, [sample[key] for key in keys], is_blend) for sample in samples
                ]
                _, low, high = np.transpose(estimates)
                coverage = np.mean((low - TOLERANCE <= truth) & (truth <= high + TOLERANCE))
                results.append((statistic, scope, selector, coverage, np.isnan(low).mean(), np.nanmean(high - low)))
    return pd.DataFrame(results, columns=["statistic", "scope", "selector", "coverage", "empty", "width"])


def measure_comparisons(population, studies):
    """For each scope, how often a study has a false ``told_apart``, and how often one exceeds the true difference.

    The second rate is the error rate that ``told_apart`` would have if the true differences were zero.
    """
    results = []
    for scope, selectors in list_scopes(population).items():
        contenders = [[population[key]["scaled_regret"] for key in keys] for keys in selectors.values()]
        if len({tuple(tuple(units.blocks) for units in scenarios) for scenarios in contenders}) > 1:
            print(f"No comparisons for {scope}: its selectors did not all score the same trials.")
            continue
        truth = np.array([estimate_statistic("scaled_regret", scenarios, False)[0] for scenarios in contenders])
        for seeds in studies:
            sample = [[select_seeds(units, seeds) for units in scenarios] for scenarios in contenders]
            if (comparison := compare_scaled_regrets(sample)) is None:
                continue
            differences, half_widths = comparison
            lower_bounds, true_differences = differences - half_widths, truth - truth[differences.argmin()]
            is_false = (lower_bounds > 0) & (true_differences <= 0)
            is_overstated = lower_bounds > np.maximum(true_differences, 0)
            results.append((scope, (lower_bounds > 0).any(), is_false.any(), is_overstated.any()))
    return pd.DataFrame(results, columns=["scope", "told_apart", "false", "overstated"]).groupby("scope").mean()


def print_results(coverage, comparisons):
    for title, rows in coverage.groupby(np.where(coverage["scope"] == OVERALL, "Overall", "Per scenario")):
        statistics = rows.groupby("statistic", sort=False)
        table = statistics.agg(coverage=("coverage", "mean"), empty=("empty", "mean"), width=("width", "mean"))
        worst = rows.loc[statistics["coverage"].idxmin()].set_index("statistic")
        table = table.assign(worst=worst["coverage"], worst_case=worst["scope"] + " " + worst["selector"])
        print(f"\n{title}\n{table.round(3).to_string()}")
    print(f"\nFraction of studies with a paired difference of each kind\n{comparisons.round(3).to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path, help="population studies, with disjoint seeds")
    parser.add_argument("--population-seeds", type=int, default=200, help="replicates of a new population")
    parser.add_argument("--seed", type=int, default=20000, help="first seed of a new population")
    parser.add_argument("--jobs", type=int, help="worker processes for a new population")
    parser.add_argument("--replicates", type=int, default=10, help="seeds in each small study")
    parser.add_argument("--studies", type=int, default=600, help="number of small studies")
    arguments = parser.parse_args()
    if len(arguments.directories) == 1 and not (arguments.directories[0] / "study.yaml").is_file():
        run_population(arguments.directories[0], arguments.seed, arguments.population_seeds, arguments.jobs)
    validity = pd.concat([catebench.load(directory).validity for directory in arguments.directories])
    if validity.duplicated(["data", "seed", *SELECTOR]).any():
        parser.error("directories must not repeat a scenario's seed")
    seed_count = validity["seed"].nunique()
    print(f"{arguments.studies} studies of {arguments.replicates} seeds, from a population of {seed_count} seeds")
    population = tabulate_population(validity)
    studies = np.random.RandomState(0).randint(seed_count, size=(arguments.studies, arguments.replicates))
    print_results(measure_intervals(population, studies), measure_comparisons(population, studies))


if __name__ == "__main__":
    main()
