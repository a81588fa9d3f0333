"""Build the tables of docs/findings.md from finished studies.

    python benchmarks/findings.py STUDIES

STUDIES has one subdirectory per experiment, named after it. A table whose study is missing is not changed.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtr, stdtrit

import catebench
from catebench.evaluation.intervals import convert_to_student_quantile
from catebench.evaluation.summary import SELECTOR

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "findings"
DRAW_COUNT = 2000
RECOMMENDED_BEST, RECOMMENDED_BLEND, DR_BEST = (
    f"{metric}/stack_pooled/{rule}"
    for metric, rule in (("recommended", "best"), ("recommended", "recommended"), ("dr", "best"))
)


def select_statistics(table, names, keys):
    return table[[*keys, *(f"{name}{suffix}" for name in names for suffix in ("", "_low", "_high"))]]


def tabulate_curth_2023(study):
    validity = study.validity.query("status == 'ok'")
    errors = study.candidates.dropna(subset="root_pehe")
    oracle = errors.loc[errors.groupby(["data", "seed"])["root_pehe"].idxmin(), "learner"].value_counts(normalize=True)
    picked = pd.crosstab(validity["metric"], validity["selected"].str.split("/").str[0], normalize="index")
    picked.loc["oracle"] = oracle
    table = select_statistics(study.overall, ["top1", "scaled_regret"], ["metric"])
    return table.merge(picked.add_prefix("picks_"), left_on="metric", right_index=True, how="outer")


def tabulate_doutreligne_2023(study):
    return select_statistics(study.summary, ["kendall", "scaled_regret"], ["data.overlap", "metric", "nuisance"])


def tabulate_mahajan_2024(study):
    return select_statistics(study.overall, ["relative_regret", "scaled_regret", "kendall"], SELECTOR)


def tabulate_huang_2024(study):
    """Tabulate each metric with and without `zero` in the pool. None of these metrics depends on the pool."""
    scores = study.scores.merge(study.candidates[["data", "seed", "candidate", "root_pehe"]])
    columns = {}
    for name, pool in (("with_zero", scores), ("without_zero", scores.query("candidate != 'zero'"))):
        trials = pool.groupby(["data.hidden", "metric", "seed"])
        picks = pool.loc[trials["rank"].idxmin()].set_index(["data.hidden", "metric", "seed"])
        columns[f"regret_{name}"] = picks["root_pehe"] - trials["root_pehe"].min()
        if name == "with_zero":
            best = pool.loc[trials["root_pehe"].idxmin(), "candidate"].to_numpy()
            columns["picks_zero"] = picks["candidate"] == "zero"
            columns["zero_is_best"] = pd.Series(best == "zero", picks.index)
            columns["picks_zero_or_s"] = picks["candidate"].str.match(r"zero|(projected_)?s/")
    return pd.DataFrame(columns).groupby(["data.hidden", "metric"]).mean().reset_index()


def tabulate_protocols(study):
    keys = ["data", "data.noise", "metric", "nuisance.protocol"]
    return select_statistics(study.summary, ["scaled_regret", "kendall"], keys)


def tabulate_validation_share(study):
    """Tabulate the selected model's root PEHE relative to `split.validation=0.3`, as a geometric mean."""
    validity = study.validity.assign(scenario=study.validity["data"].str.partition("(")[0])
    errors = (validity["root_pehe"] / validity["outcome_sd"]).groupby(
        [validity[key] for key in ("metric", "scenario", "split.validation")]
    )
    logs = np.log(errors.mean().unstack())
    return np.exp(logs.sub(logs[0.3], axis=0).groupby("metric").mean()).reset_index()


def draw_bootstrap_counts(unit_count):
    """Draw resampling counts of shape (1 + DRAW_COUNT, unit_count). Row 0 is the original sample."""
    counts = np.random.RandomState(0).multinomial(unit_count, np.full(unit_count, 1 / unit_count), DRAW_COUNT)
    return np.vstack([np.ones(unit_count), counts])


def compute_bootstrap_interval(estimate: float, draws, unit_count: int) -> tuple[float, float]:
    """Compute a 95% bootstrap interval for few, skewed units. It is NaN with one unit or no variation.

    The percentile interval under-covers on ten trials. Each bound is the wider of two corrections:
    Student's t on the bootstrap standard error, and the expanded percentile (Hesterberg 2015).
    """
    draws = draws[np.isfinite(draws)]
    if unit_count < 2 or not np.isfinite(estimate) or np.ptp(draws) <= 1e-12 * abs(estimate):
        return np.nan, np.nan
    critical_value = stdtrit(unit_count - 1, 0.975) * np.sqrt(unit_count / (unit_count - 1))
    low, high = np.quantile(draws, [ndtr(-critical_value), ndtr(critical_value)])
    half_width = critical_value * draws.std()
    return min(low, estimate - half_width), max(high, estimate + half_width)


class BootstrapRegrets:
    """Scaled regret by selector and scenario, in each bootstrap resample of the seeds."""

    def __init__(self, study, validity):
        best = study.candidates.groupby(["data", "seed"])["root_pehe"].min().rename("best")
        scale = study.validity.groupby(["data", "seed"])[["outcome_sd", "median_gap"]].first().join(best)
        errors = validity.pivot_table("root_pehe", ["data", "seed"], "selector").dropna(axis=1)
        regrets = errors.sub(scale["best"], axis=0).div(scale["outcome_sd"], axis=0)
        self.scenarios, self.seeds = (regrets.index.unique(level) for level in ("data", "seed"))
        counts = draw_bootstrap_counts(len(self.seeds))
        gaps = counts @ (scale["median_gap"] / scale["outcome_sd"]).unstack("data")[self.scenarios].to_numpy()
        self.draws = {name: counts @ regrets[name].unstack("data").to_numpy() / gaps for name in regrets}

    def compute_mean(self, selector):
        return self.draws[selector].mean(axis=1)

    def compute_interval(self, draws):
        return draws[0], *compute_bootstrap_interval(draws[0], draws[1:], len(self.seeds))

    def select_best(self, selectors):
        return min(selectors, key=lambda selector: self.compute_mean(selector)[0])


def concatenate_validity(*studies):
    validity = pd.concat([study.validity for study in studies]).query("status == 'ok'")
    return validity.assign(selector=validity[SELECTOR].agg("/".join, axis=1))


def tabulate_set_aside(study, plug_ins):
    validity = concatenate_validity(study, plug_ins)
    fixed = study.candidates.assign(selector="always " + study.candidates["candidate"])
    regrets = BootstrapRegrets(study, pd.concat([validity, fixed]))
    kendall = validity.groupby("selector")["kendall"].mean()
    eligible = validity[validity["aside"].isna() & (validity["metric"] != "recommended")]

    def select_best_matching(query):
        return regrets.select_best(set(eligible.query(query)["selector"]) & regrets.draws.keys())

    baselines = {
        "dr, r or plugin_t on boosting": select_best_matching(
            "nuisance == 'boosting' and rule == 'best' and metric in ('dr', 'r', 'plugin_t')"
        ),
        "published metric": select_best_matching("nuisance != 'boosting' and rule == 'best'"),
        "fixed candidate": regrets.select_best(set(fixed["selector"]) & regrets.draws.keys()),
        "Q-aggregation": select_best_matching("rule == 'q_aggregation'"),
        "equal weights": "dr/stack_pooled/average",
    }
    ratios = []
    selectors = [RECOMMENDED_BEST] * 3 + [RECOMMENDED_BLEND] * 2
    for (kind, baseline), selector in zip(baselines.items(), selectors, strict=True):
        ratio = regrets.compute_mean(selector) / regrets.compute_mean(baseline)
        ratios.append((selector, kind, baseline, *regrets.compute_interval(ratio)))
    yield "ratios", pd.DataFrame(ratios, columns=["selector", "against_best", "rival", "ratio", "low", "high"])

    published = validity.query("rule == 'best' and nuisance != 'boosting' and metric != 'recommended'")
    reported = [RECOMMENDED_BEST, RECOMMENDED_BLEND, "recommended/stack_crossfit/best", DR_BEST, *baselines.values()]
    for _, group in published.groupby("metric"):
        if names := set(group["selector"]) & regrets.draws.keys():
            reported.append(regrets.select_best(names))
    table = []
    for name in dict.fromkeys(reported):
        by_family = pd.Series(regrets.draws[name][0]).groupby(regrets.scenarios.str.split("_").str[1]).mean()
        interval = regrets.compute_interval(regrets.compute_mean(name))
        overall = dict(zip(["scaled_regret", "low", "high"], interval, strict=True))
        table.append({"selector": name, **overall, "kendall": kendall.get(name), **by_family})
    yield "set_aside", pd.DataFrame(table).sort_values("scaled_regret")


def tabulate_excess_over_dr(study, stuffed):
    """Tabulate regret in excess of `dr`, with upper bounds simultaneous over all scenarios and both pools."""
    stuffed_validity = concatenate_validity(stuffed)
    stuffed_validity["selector"] = "stuffed " + stuffed_validity["selector"]
    regrets = BootstrapRegrets(study, pd.concat([concatenate_validity(study), stuffed_validity]))
    excess = np.hstack(
        [regrets.draws[pool + RECOMMENDED_BEST] - regrets.draws[pool + DR_BEST] for pool in ("", "stuffed ")]
    )
    errors = excess[1:].std(axis=0)
    z_scores = (excess[0] - excess[1:])[:, errors > 0] / errors[errors > 0]
    critical_value = convert_to_student_quantile(np.quantile(z_scores.max(axis=1), 0.95), len(regrets.seeds) - 1)
    index = pd.MultiIndex.from_product([["plain", "stuffed"], regrets.scenarios], names=["pool", "data"])
    return pd.DataFrame({"excess": excess[0], "upper": excess[0] + critical_value * errors}, index).reset_index()


def build_tables(studies):
    results = {path.parent.name: catebench.load(path) for path in studies.glob("*/study.yaml")}
    for tabulate in (
        tabulate_curth_2023,
        tabulate_doutreligne_2023,
        tabulate_mahajan_2024,
        tabulate_huang_2024,
        tabulate_protocols,
        tabulate_validation_share,
    ):
        if (name := tabulate.__name__.removeprefix("tabulate_")) in results:
            yield name, tabulate(results[name])
    if {"benchmark_set_aside", "benchmark_plug_ins"} <= results.keys():
        yield from tabulate_set_aside(results["benchmark_set_aside"], results["benchmark_plug_ins"])
    if {"benchmark_set_aside", "benchmark_stuffed"} <= results.keys():
        yield "excess", tabulate_excess_over_dr(results["benchmark_set_aside"], results["benchmark_stuffed"])


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name, table in build_tables(Path(sys.argv[1])):
        table.round(3).to_csv(OUTPUT_DIRECTORY / f"{name}.csv", index=False)
        print(f"\n{name}\n{table.round(3).to_string(index=False)}")
