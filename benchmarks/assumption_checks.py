"""Measure how often the verdict's assumption checks refuse valid and faulty tables.

    python benchmarks/assumption_checks.py --tables 200 --parts refusals intervals trimming cost

`refusals` runs `check_assumptions` on 1,500 rows. `intervals` simulates the t interval near the limit on effective
units. `trimming` runs `find_overlap_rows` on the cross-fitted `stack` propensity. `cost` uses a million rows.
"""

import argparse
import time
import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import stats
from scipy.special import expit
from sklearn.model_selection import KFold, cross_val_predict
from threadpoolctl import threadpool_limits
from verdict_designs import DESIGNS, ROW_COUNT

from catebench.errors import UserError
from catebench.evaluation.verdict.assumptions import check_assumptions, find_overlap_rows
from catebench.models.stack import ProbabilityStack
from catebench.types import Sample


def simulate_table(
    seed, e=0.5, known=True, covariates="normal", outcome=None, clusters=0, site_count=0, weight_sd=0, rows=ROW_COUNT
):
    """Simulate a table. `e` is a number or a function of X, and `outcome` a function of (rng, X, w)."""
    rng = np.random.default_rng(seed)
    units = rng.integers(clusters, size=rows) if clusters else np.arange(rows)
    X, categorical = rng.normal(size=(rows, 6)), ()
    if clusters:
        X[:, :3] = X[units, :3]
    if covariates == "binary":
        X = (X > 0) * 1.0
    elif covariates == "discrete":
        X = X.round()
    elif covariates == "mixed":
        X[:, 3], X[:, 4], categorical = rng.zipf(1.5, rows), rng.integers(100, size=rows), (3, 4)
        X[rng.random(X.shape) < [0, 0.2, 0.005, 0.05, 0, 0]] = np.nan
    propensity = np.broadcast_to(e(X) if callable(e) else e, rows) * 1.0
    w = (rng.random(rows)[units] < propensity) * 1.0
    return Sample(
        X,
        w,
        (outcome(rng, X, w) if outcome else X[:, 0] + w + rng.normal(size=rows)) * 1.0,
        categorical=categorical,
        weights=rng.lognormal(0, weight_sd, rows) if weight_sd else None,
        clusters=units % site_count if site_count else units if clusters else None,
        propensity=propensity if known else None,
    )


def make_binary_outcome(rate):
    return lambda rng, X, w: rng.random(len(w)) < rate


def draw_rounded_outcome(rng, X, w):
    return (5 * X[:, 0] + rng.normal(size=len(w))).round(2)


def draw_coverage_design(name, seed, known):
    draw = DESIGNS[name].draw(seed)
    return replace(draw.sample, propensity=draw.truth.e if known else None)


def misstate_propensity(e, **options):
    return lambda seed: replace(simulate_table(seed, e, **options), propensity=np.full(ROW_COUNT, 0.5))


def resample_controls(seed, **options):
    sample = simulate_table(seed, 0.9, known=False, **options)
    treated, controls = np.flatnonzero(sample.w), np.flatnonzero(1 - sample.w)
    return sample.take(np.r_[treated, np.random.default_rng(seed).choice(controls, len(treated))])


def append_rows(seed, count=ROW_COUNT, **options):
    return simulate_table(seed, **options).take(np.r_[:ROW_COUNT, :count])


def make_observational(e, **options):
    return partial(simulate_table, e=e, known=False, **options)


COIN = make_binary_outcome(0.5)
VALID_OPTIONS = {
    "2% events": {"outcome": make_binary_outcome(0.02)},
    "1% events": {"outcome": make_binary_outcome(0.01)},
    "1% treated": {"e": 0.01},
    "30 clusters": {"clusters": 30},
    "150 clusters, 20% treated": {"clusters": 150, "e": 0.2},
    "8 sites of randomized households": {"clusters": 400, "site_count": 8},
    "skewed weights": {"weight_sd": 1.5},
    "skewed weights, 10% treated": {"weight_sd": 1, "e": 0.1},
    "rare levels, missing values, 5% treated": {"covariates": "mixed", "e": 0.05},
    "binary columns and outcome": {"covariates": "binary", "outcome": COIN},
    "binary columns, rounded outcome": {"covariates": "binary", "outcome": draw_rounded_outcome},
    "discrete, confounded": {"covariates": "discrete", "outcome": COIN, "e": lambda X: expit(2.5 * X[:, 0])},
}
VALID = {
    f"{name}, e {'known' if known else 'estimated'}": partial(generate, known=known)
    for name, generate in (
        {name: partial(draw_coverage_design, name) for name in DESIGNS}
        | {name: partial(simulate_table, **options) for name, options in VALID_OPTIONS.items()}
    ).items()
    for known in (True, False)
}
FAULTY = {
    "strata at 10% and 90%": misstate_propensity(lambda X: 0.1 + 0.8 * (X[:, 0] > 0)),
    "strata at 40% and 60%": misstate_propensity(lambda X: 0.4 + 0.2 * (X[:, 0] > 0)),
    "strata at 30% and 70%, weights": misstate_propensity(lambda X: 0.3 + 0.4 * (X[:, 0] > 0), weight_sd=1),
    "strata at 20% and 80%, 150 clusters": misstate_propensity(lambda X: 0.2 + 0.6 * (X[:, 0] > 0), clusters=150),
    "strata at 20% and 80%, 10 sites": misstate_propensity(lambda X: 0.2 + 0.6 * (X[:, 0] > 0), site_count=10),
    "U-shaped imbalance": misstate_propensity(lambda X: 0.35 + 0.3 * (abs(X[:, 0]) > 0.67)),
    "imbalanced missingness": misstate_propensity(lambda X: 0.45 + 0.25 * np.isnan(X[:, 1]), covariates="mixed"),
    "100 imbalanced levels": misstate_propensity(lambda X: 0.25 + 0.5 * (X[:, 4] % 2), covariates="mixed"),
    "threshold": make_observational(lambda X: X[:, 0] > 0),
    "threshold, 1% exceptions": make_observational(lambda X: 0.01 + 0.98 * (X[:, 0] > 0)),
    "interval": make_observational(lambda X: abs(X[:, 0]) < 0.7),
    "linear rule": make_observational(lambda X: X[:, :3].sum(axis=1) > 0),
    "conjunction": make_observational(lambda X: (X[:, 0] > -0.5) & (X[:, 1] > -0.5)),
    "exclusive or": make_observational(lambda X: X[:, 0] * X[:, 1] > 0),
    "rule on 100 levels": make_observational(lambda X: X[:, 4] % 2, covariates="mixed"),
    "controls resampled": resample_controls,
    "controls resampled, binary columns": partial(resample_controls, covariates="binary"),
    "controls resampled, binary columns and outcome": partial(resample_controls, covariates="binary", outcome=COIN),
    "controls resampled, discrete, binary outcome": partial(resample_controls, covariates="discrete", outcome=COIN),
    "controls resampled, binary columns, rounded outcome": partial(
        resample_controls, covariates="binary", outcome=draw_rounded_outcome
    ),
    "file appended": append_rows,
    "file appended, binary columns and outcome": partial(append_rows, covariates="binary", outcome=COIN),
    "10% appended": partial(append_rows, count=150),
    "one weight of 1,000": lambda seed: replace(simulate_table(seed), weights=np.r_[1000, np.ones(ROW_COUNT - 1)]),
    "one cluster of 900": lambda seed: replace(simulate_table(seed), clusters=np.arange(ROW_COUNT).clip(min=899)),
    "one event": partial(simulate_table, outcome=lambda rng, X, w: np.arange(ROW_COUNT) == 0),
    "three nonzero outcomes": partial(simulate_table, outcome=lambda rng, X, w: X[:, 0] * (np.arange(ROW_COUNT) < 3)),
}


def measure_refusals(table_count):
    for title, designs, count in (("Valid", VALID, table_count), ("Faulty", FAULTY, table_count // 2)):
        print(f"{title}: refusal rate over {count} tables, CPU time a table, first message")
        for name, generate in designs.items():
            samples, messages = [generate(seed) for seed in range(count)], []
            start = time.process_time()
            for sample in samples:
                try:
                    check_assumptions(sample)
                except UserError as error:
                    messages.append(str(error))
            milliseconds = 1000 * (time.process_time() - start) / count
            print(f"  {name:55}{len(messages) / count:7.1%}{milliseconds:4.0f} ms  {''.join(messages[:1])[:70]}")


def measure_intervals(table_count):
    print("Coverage of a 95% t interval for a weighted mean of 200 rows, with Kish's count - 1 degrees of freedom")
    print("  Variance times count / (count - 1), and with each residual divided by 1 - its weight fraction (HC3)")
    y = np.random.default_rng(0).normal(size=(100 * table_count, 200))
    for heavy_count in (1, 2, 3, 5):
        for target in (count for count in (2, 3, 4, 5, 7, 10, 20) if count >= heavy_count):
            grid = np.where(np.arange(200) < heavy_count, np.geomspace(1, 1e4, 2000)[:, None], 1)
            grid /= grid.sum(axis=1, keepdims=True)
            weights = grid[abs(1 / (grid**2).sum(axis=1) - target).argmin()]
            count, mean = 1 / (weights @ weights), y @ weights
            factors = np.column_stack([weights**2 * count / (count - 1), (weights / (1 - weights)) ** 2])
            half_widths = stats.t.ppf(0.975, count - 1) * np.sqrt((y - mean[:, None]) ** 2 @ factors)
            scaled, hc3 = (abs(mean[:, None]) <= half_widths).mean(axis=0)
            print(f"  {heavy_count} large weights, {count:4.1f} effective units: {scaled:.1%}, {hc3:.1%}")


def measure_trimming(table_count):
    print("Tables trimmed, tables refused, and the fraction kept of the rows with and without overlap")
    designs = {
        name: partial(draw_coverage_design, name, known=True) for name in list(DESIGNS)[1:3] + list(DESIGNS)[4:6]
    }
    designs |= {
        "1% treated": partial(simulate_table, e=lambda X: expit(-4.6 + 0.5 * X[:, 0])),
        "0.5% controls, 20,000 rows": partial(simulate_table, e=0.995, rows=20_000),
        "20% never treated": partial(simulate_table, e=lambda X: 0.5 * (X[:, 0] > -0.84)),
        "40% overlap": partial(simulate_table, e=lambda X: 0.5 * (X[:, 0] > -0.52) + 0.5 * (X[:, 0] > 0.52)),
        "exclusive or": partial(simulate_table, e=lambda X: X[:, 0] * X[:, 1] > 0),
    }
    for name, generate in designs.items():
        masks, overlaps, count = [], [], max(table_count // 25, 1)
        for seed in range(count):
            sample, folds = generate(seed), KFold(5, shuffle=True, random_state=0)
            e = cross_val_predict(ProbabilityStack(seed), sample.X, sample.w, cv=folds)
            try:
                masks.append(find_overlap_rows(sample, e))
                overlaps.append((sample.propensity > 0) & (sample.propensity < 1))
            except UserError:
                continue
        kept, overlap = np.array(masks, dtype=bool), np.array(overlaps, dtype=bool)
        rates = [f"{kept[rows].mean():.1%}" if rows.any() else "-" for rows in (overlap, ~overlap)]
        trimmed_count = sum(not mask.all() for mask in masks)
        print(f"  {name:35}{trimmed_count}/{count}  {count - len(masks)}/{count}", *rates, flush=True)


def measure_cost(table_count):
    rng, rows = np.random.default_rng(0), 1_000_000
    sample = Sample(rng.normal(size=(rows, 50)), rng.integers(2, size=rows) * 1.0, rng.normal(size=rows))
    trial = replace(sample, propensity=np.full(rows, 0.5))
    clustered = replace(trial, clusters=np.arange(rows) // 10)
    for name, table in {"e estimated": sample, "e known": trial, "e known, clusters": clustered}.items():
        tracemalloc.start()
        start = time.process_time()
        check_assumptions(table)
        print(f"{name}: {time.process_time() - start:.1f} s CPU, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()


if __name__ == "__main__":
    parts = {
        "refusals": measure_refusals,
        "intervals": measure_intervals,
        "trimming": measure_trimming,
        "cost": measure_cost,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tables", type=int, default=200)
    parser.add_argument("--parts", nargs="*", default=list(parts), choices=list(parts))
    flags = parser.parse_args()
    with threadpool_limits(1):
        for part in flags.parts:
            parts[part](flags.tables)
