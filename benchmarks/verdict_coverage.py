"""Measure the default verdict's coverage, false positive rate and power, on tables whose truth is known.

    python benchmarks/verdict_coverage.py outputs/verdict_coverage.csv --tables 300

Each table is one simulated draw, passed to `catebench.run` without its truth. The best candidate is the one whose
out-of-fold predictions have the lowest PEHE on the table's rows. Each result is appended to the CSV file, and tables
that it already holds are not run again. The ATE depends on no candidate, so
`--set learner=zero metric=dr,true_pehe` measures it quickly. Its width is relative to that under the true nuisances.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed
from verdict_designs import DESIGNS

import catebench
from catebench import metrics, pseudo
from catebench.scoring import compute_standard_error


def make_table(sample):
    """Return the sample as a DataFrame, and the overrides that give its columns their roles."""
    roles = {"treatment": sample.w, "outcome": sample.y, "propensity": sample.propensity}
    roles |= {"weight": sample.weights, "cluster": sample.clusters}
    columns = {role: values for role, values in roles.items() if values is not None}
    overrides = ["data.covariates=[x*]", *(f"data.{role}={role}" for role in columns)]
    return pd.DataFrame(sample.X).add_prefix("x").assign(**columns), overrides


def evaluate_table(design, seed, overrides):
    draw = DESIGNS[design].draw(seed)
    metrics.register("true_pehe")(lambda effects, sample, nuisances: (effects - draw.truth.effect) ** 2)
    table, roles = make_table(draw.sample)
    overrides = [*roles, "metric=dr,r,plugin_t,recommended,true_pehe", *overrides]
    with tempfile.TemporaryDirectory() as directory:
        try:
            results = catebench.run(overrides, data=table, out=directory, cache=None, jobs=0, report=False)
        except catebench.UserError:
            return {"design": design, "seed": seed, "refused": True}
    verdict, claims = results.verdict.set_index(["metric", "candidate"]), results.claims.iloc[0]
    diagnostics, truth = results.diagnostics.iloc[0], draw.truth
    efficient_error = compute_standard_error(
        pseudo.doubly_robust(draw.sample, truth.mu0, truth.mu1, truth.e), draw.sample
    )
    return {
        "design": design,
        "seed": seed,
        "refused": False,
        "ATE covered": diagnostics["ate_low"] <= DESIGNS[design].ate <= diagnostics["ate_high"],
        "ATE bias": diagnostics["ate"] - DESIGNS[design].ate,
        "ATE width": (diagnostics["ate_high"] - diagnostics["ate"]) / (1.96 * efficient_error),
        "set holds best": verdict.loc[("dr", verdict.loc["true_pehe", "score"].idxmin()), "could_be_best"],
        "ruled out": len(verdict.loc["dr"]) - claims["could_be_best"],
        "heterogeneity": claims["heterogeneity"],
        "beats constant": claims["beats_constant"],
        "targeting": pd.notna(claims["beats_treating_all_by"]),
    }


def run_designs(evaluate_table, default_designs, table_count, description):
    """Parse the flags, evaluate the tables that the output file lacks, and print each design's means."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tables", type=int, default=table_count)
    parser.add_argument("--designs", nargs="*", default=list(default_designs), choices=list(default_designs | DESIGNS))
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--set", nargs="*", default=[], metavar="key=value", help="further overrides")
    flags = parser.parse_args()
    rows = pd.read_csv(flags.output).to_dict("records") if flags.output.exists() else []
    finished = {(row["design"], row["seed"]) for row in rows}
    pending = [
        (design, seed) for seed in range(flags.tables) for design in flags.designs if (design, seed) not in finished
    ]
    for row in Parallel(flags.jobs, return_as="generator")(delayed(evaluate_table)(*key, flags.set) for key in pending):
        rows.append(row)
        pd.DataFrame(rows).to_csv(flags.output, index=False)
    by_design = pd.DataFrame(rows).drop(columns="seed").set_index("design").astype(float).groupby("design", sort=False)
    print(by_design.mean().round(3).assign(tables=by_design.size()).to_string())


if __name__ == "__main__":
    run_designs(evaluate_table, DESIGNS, 300, __doc__)
