"""Measure the bias and interval coverage of split=rct on simulated trials, and its sampler.

    python benchmarks/rct_coverage.py [--studies 200]

The candidates are linear in Gaussian covariates, so each objective has a closed form. For each of several source
samples, the target is the mean over many seeds. A study draws new test rows, and 10 of those seeds.
"""

import argparse
from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy.special import expit
from scipy.stats import norm
from threadpoolctl import threadpool_limits

from catebench.data.rct import RctSplit, compute_acceptance_probabilities, split_randomized_draw
from catebench.evaluation.rct import summary
from catebench.evaluation.rct.estimates import ObjectiveEstimator, estimate_reference_losses
from catebench.study import ComponentConfig
from catebench.types import Draw, Sample

ROWS, THINNED_ROWS, COLUMNS = 4000, 600, 5
SOURCE_COUNT, POPULATION_SEEDS, STUDY_SEEDS = 4, 150, 10
PENALTIES = (0.0, 0.3, 3.0, 1e6)
OBJECTIVES = {"pehe": 1, "policy_value": -1, "autoc": -1, "qini": -1}  # the sign that makes each a loss
EFFECT = np.array([0.3, 0.6, 0, -0.4, 0, 0])  # intercept, then slopes
DESIGNS = {
    "heterogeneous effect": {},
    "constant effect": {"effect": np.array([0.3, 0, 0, 0, 0, 0])},
    "clusters, weights, propensity by row": {"cluster_size": 4},
    "lognormal noise, 25% treated": {"is_skewed": True},
}


def simulate_trial(rng, effect=EFFECT, cluster_size=1, is_skewed=False):
    clusters = np.arange(ROWS) // cluster_size
    X = rng.normal(size=(ROWS, COLUMNS))
    X[:, 0] = X[clusters * cluster_size, 0]
    is_clustered = cluster_size > 1
    e = np.where(X[:, 0] > 0, 0.6, 0.35) if is_clustered else np.full(ROWS, 0.25 if is_skewed else 0.5)
    w = (rng.random(ROWS)[clusters] < e).astype(float)
    noise = rng.lognormal(size=ROWS) if is_skewed else rng.normal(size=ROWS) + rng.normal(size=ROWS)[clusters]
    y = X[:, 0] + X[:, 1] + np.abs(X[:, 2]) + w * (add_intercept(X) @ effect) + noise
    design = {"clusters": clusters, "weights": rng.lognormal(0, 0.5, ROWS)} if is_clustered else {}
    return Sample(X, w, y, propensity=e, **design)


def add_intercept(X):
    return np.column_stack([np.ones(len(X)), X])


def fit_ridge(X, y, penalty=0.0):
    features = add_intercept(X)
    return np.linalg.solve(features.T @ features + np.diag([1e-9] + [penalty * len(y)] * COLUMNS), features.T @ y)


def fit_arms(sample, penalty=0.0):
    return [fit_ridge(sample.X[sample.w == arm], sample.y[sample.w == arm], penalty) for arm in (0, 1)]


def fit_and_select(trial):
    """Return the coefficients of T- and DR-learners, and the indices that DR, plug-in and IPW losses select."""

    def compute_targets(sample):
        features = add_intercept(sample.X)
        mu0, mu1 = (features @ coefficients for coefficients in fit_arms(sample))
        e = (features @ fit_ridge(sample.X, sample.w)).clip(0.05, 0.95)
        inverse = (sample.w - e) / (e * (1 - e))
        return mu1 - mu0 + inverse * (sample.y - np.where(sample.w == 1, mu1, mu0)), mu1 - mu0, inverse * sample.y

    train, validation = trial.train.sample, trial.validation.sample
    pool = [np.diff(fit_arms(train, penalty), axis=0)[0] for penalty in PENALTIES]
    pool = np.array(pool + [fit_ridge(train.X, compute_targets(train)[0], penalty) for penalty in PENALTIES])
    effects = pool @ add_intercept(validation.X).T
    return pool, [((effects - target) ** 2).mean(axis=1).argmin() for target in compute_targets(validation)]


def compute_true_losses(pools, effect):
    """Return each objective's population loss, for coefficients of shape (seeds, candidates, 1 + COLUMNS)."""
    spread = np.linalg.norm(pools[..., 1:], axis=-1)
    alignment, z_score = pools[..., 1:] @ effect[1:] / spread, pools[..., 0] / spread
    return {
        "pehe": ((pools - effect) ** 2).sum(axis=-1) - effect @ effect,
        "policy_value": -effect[0] * norm.cdf(z_score) - alignment * norm.pdf(z_score),
        "autoc": -0.9032 * alignment,
        "qini": -alignment / (2 * np.sqrt(np.pi)),
    }


def replace_rows(sample, other, rows):
    mask = np.isin(np.arange(ROWS), rows)
    arrays = other.get_row_arrays().items()
    return replace(sample, **{name: np.where(mask, values.T, getattr(sample, name).T).T for name, values in arrays})


def simulate_studies(rng, options, study_count):
    """Yield, for each study on one source sample and each objective, its estimates and the true values."""
    table, split = simulate_trial(rng, **options), RctSplit(confounders=["x1", "x2"])
    trials = (split_randomized_draw(Draw(table), split, seed, THINNED_ROWS) for seed in range(POPULATION_SEEDS))
    pools, selections = map(np.array, zip(*map(fit_and_select, trials), strict=True))
    true_losses = compute_true_losses(pools, options.get("effect", EFFECT))
    test_rows = split_randomized_draw(Draw(table), split, 0).test.rows
    for _ in range(study_count):
        trial = split_randomized_draw(Draw(replace_rows(table, simulate_trial(rng, **options), test_rows)), split, 0)
        estimator, seeds = ObjectiveEstimator(trial), rng.integers(POPULATION_SEEDS, size=STUDY_SEEDS)
        effects = np.vstack(pools[seeds]) @ add_intercept(trial.test.sample.X).T
        for name, sign in OBJECTIVES.items():
            config = ComponentConfig("objective", name, name, {})
            losses = sign * np.array(
                [estimator.estimate_objective(config, pool) for pool in np.split(effects, len(seeds))]
            )
            deviation = summary.compute_unseen_deviation(losses @ estimator.group_weights)
            selected = losses[np.arange(STUDY_SEEDS), selections[seeds].T]
            panel = summary.Panel(selected, np.arange(STUDY_SEEDS), estimator.group_weights, unseen_deviation=deviation)
            best, median = np.stack([estimate_reference_losses(pool, panel.group_weights) for pool in losses], axis=1)
            named = np.abs(losses - best[:, None]).argmin(axis=1)
            true_regrets = np.take_along_axis(true_losses[name], selections, 1).mean(axis=0)
            true_regrets -= np.take_along_axis(true_losses[name][seeds], named, 1).mean()
            yield name, replace(panel, values=np.vstack([selected, median[None]]) - best), true_regrets


def report_studies(studies):
    results = defaultdict(list)
    for name, panel, true_regrets in studies:
        pairs = summary.compare_items([replace(panel, values=panel.values[:-1])]).query("item > baseline")
        expected = true_regrets[pairs["item"]] - true_regrets[pairs["baseline"]]
        is_missed = (pairs["difference_low"] > expected) | (pairs["difference_high"] < expected)
        results[f"all differences covered, {name}"].append(not is_missed.any())
        if name == "pehe":
            results["differences"].append((pairs["difference"].iloc[0], expected[0]))
            for values, true_regret in zip(panel.values[:-1], true_regrets, strict=True):
                estimate = summary.estimate_mean([replace(panel, values=values[None])], "regret")
                results["regret covered"].append(estimate["regret_low"] <= true_regret <= estimate["regret_high"])
            gap = summary.estimate_mean_given_seeds(replace(panel, values=panel.values[-1:]), "gap")
            results["can rank"].append(gap["gap_low"] > 0)
    estimates, expected = np.transpose(results.pop("differences"))
    error = (estimates - expected).std(ddof=1) / np.sqrt(len(expected))
    print(f"  PEHE, plug-in minus DR: true {expected.mean():.4f}, estimated {estimates.mean():.4f} (SE {error:.4f})")
    for key, values in results.items():
        print(f"  {key}: {np.mean(values):.1%}", flush=True)


def measure_coverage(study_count):
    for index, (name, options) in enumerate(DESIGNS.items()):
        rng, count = np.random.default_rng(index), study_count // SOURCE_COUNT
        print(f"{name}: {count * SOURCE_COUNT} studies")
        report_studies([study for _ in range(SOURCE_COUNT) for study in simulate_studies(rng, options, count)])


def measure_sampler(row_count=2_000_000):
    rng = np.random.default_rng(0)
    confounder, w = (rng.random(row_count) < 0.5).astype(int), (rng.random(row_count) < 0.3).astype(int)
    y = 0.5 * confounder + 1.5 * w + 2 * w * confounder + rng.normal(size=row_count)
    acceptance = compute_acceptance_probabilities(w, np.full(row_count, 0.3), expit(-1 + 2.5 * confounder))
    mask = rng.random(row_count) < acceptance
    confounder, w, y = confounder[mask], w[mask], y[mask]
    counts = np.bincount(2 * confounder + w).reshape(2, 2)
    means = np.bincount(2 * confounder + w, y).reshape(2, 2) / counts
    adjusted_ate = np.average(means[:, 1] - means[:, 0], weights=counts.sum(axis=1))
    print(f"Keith et al.'s first setting, {row_count:,} rows: kept {mask.mean():.3f}, P(C = 1) {confounder.mean():.3f}")
    print(f"  propensities {(counts[:, 1] / counts.sum(axis=1)).round(3)}, adjusted ATE {adjusted_ate:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--studies", type=int, default=200)
    flags = parser.parse_args()
    with threadpool_limits(1):
        measure_sampler()
        measure_coverage(flags.studies)
