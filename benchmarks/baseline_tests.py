"""Measure the false positive rate and the power of `compare_selectors` on skewed regrets.

    python benchmarks/baseline_tests.py [--studies 1000] [--population DIRECTORY]

In each design a selector and the baseline have the same mean regret. With ``--population``, a study with many seeds,
seeds are also resampled from each pair of its selectors, after shifting one so that their means are equal.
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd
from scipy.stats import ttest_rel

import catebench
from catebench.evaluation.baseline_comparison import add_test_results
from catebench.evaluation.summary import UnitMeans, estimate_paired_difference

SEED_COUNTS = (10, 30, 100)
DESIGNS = {
    "0.2 against 2 in 10% of trials": lambda rng, n: (np.full(n, 0.2), 2.0 * (rng.random(n) < 0.1)),
    "0.2 against 10 in 2% of trials": lambda rng, n: (np.full(n, 0.2), 10.0 * (rng.random(n) < 0.02)),
    "0.5 against lognormal": lambda rng, n: (np.full(n, 0.5), 0.5 * rng.lognormal(-0.5, 1, n)),
    "exponential, both": lambda rng, n: rng.exponential(0.5, (2, n)),
}


def run_tests(studies):
    """Test ``studies`` of shape (studies, 2, seeds), in scaled regret, and return each one's row."""
    ones, blocks = np.ones(studies.shape[2]), np.arange(studies.shape[2])
    rows = pd.DataFrame(
        estimate_paired_difference("scaled_regret", *([UnitMeans(values, ones, blocks)] for values in study))
        for study in studies
    )
    keys = {"objective": rows.index, "oracle": "truth", "scope": "overall", "statistic": "scaled_regret"}
    return add_test_results(rows.assign(**keys, row_error=0.0, groups=np.inf, scale=1.0, tie_rate=0.0), 0.1)


def measure_rates(studies):
    with warnings.catch_warnings(action="ignore"):  # SciPy warns of a constant difference
        student_p_values = ttest_rel(studies[:, 0], studies[:, 1], axis=1).pvalue
    return {
        "catebench": (run_tests(studies)["uncorrected_p_value"] < 0.05).mean(),
        "t": (student_p_values < 0.05).mean(),
    }


def iter_null_pairs(directory):
    """Yield the scaled regrets of each pair of selectors in each scenario, with equal means, of shape (2, seeds)."""
    for _, rows in catebench.load(directory).table("regrets").groupby("data"):
        regrets = rows.pivot(index="seed", columns="metric", values="scaled_regret").dropna().to_numpy().T
        for pair in map(np.array, itertools.combinations(regrets, 2)):
            yield pair + (pair.mean(axis=1).max() - pair.mean(axis=1))[:, None]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--population")
    arguments, rng, rates = parser.parse_args(), np.random.default_rng(0), {}
    for count in SEED_COUNTS:
        for name, draw in DESIGNS.items():
            rates[name, count] = measure_rates(np.array([draw(rng, count) for _ in range(arguments.studies)]))
        if arguments.population:
            pairs = itertools.islice(itertools.cycle(iter_null_pairs(arguments.population)), arguments.studies)
            rates["population", count] = measure_rates(np.array([rng.choice(pair, count, axis=1) for pair in pairs]))
    print(pd.DataFrame(rates).T.unstack().to_string(float_format="{:.1%}".format))

    def draw_alternative(count):
        return rng.exponential([[0.4], [0.5]], (arguments.studies, 2, count))

    count = int(run_tests(draw_alternative(30))["replicates_needed"].median())
    power = measure_rates(draw_alternative(count))["catebench"]
    print(f"Exponential with means 0.4 and 0.5: 30 seeds suggest {count} replicates, which have {power:.0%} power")


if __name__ == "__main__":
    main()
