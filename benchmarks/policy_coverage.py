"""Measure the coverage, false claims and power of the policy's gain and of the subgroups, at the default settings.

    python benchmarks/policy_coverage.py outputs/policy_coverage.csv --tables 200

Each table is one simulated draw, passed to `catebench.run` without its truth. The true gains and subgroup effects are
those of the same out-of-fold allocations and groups, under the true mean outcomes of the table's rows. Three policies
share each table's fits: free treatment, a cost equal to each arm's average effect, and a budget. Each result is
appended to the CSV file, and tables that it already holds are not run again. `--designs` also takes those of
verdict_designs.py.
"""

import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
from arm_designs import ARM_DESIGNS, MEAN_COLUMNS
from verdict_coverage import make_table, run_designs
from verdict_designs import DESIGNS

import catebench
from catebench.evaluation import policy, subgroups
from catebench.study import Policy

DEFAULT_DESIGNS = {f"{count} arms, {name}": (count, ARM_DESIGNS[name]) for count in (2, 3) for name in ARM_DESIGNS}
ROW_COUNT = 3000  # over three arms, of which a two-arm design uses the first two
TOLERANCE = 1e-9


def draw_table(name, seed):
    """Return a table, its overrides, its true means of shape (arms + 1, rows), and each arm's average effect."""
    if name in DESIGNS:
        draw = DESIGNS[name].draw(seed)
        return *make_table(draw.sample), np.array([draw.truth.mu0, draw.truth.mu1]), [DESIGNS[name].ate]
    arm_count, design = DEFAULT_DESIGNS[name]
    frame = design.draw(seed, ROW_COUNT)
    overrides = ["data.covariates=[x*]", "data.treatment=arm", "data.outcome=y", "data.control=0"]
    overrides.append("data.treated=1" if arm_count == 2 else "data.treated=[1,2]")
    if design.is_trial:
        overrides.append("data.propensity=0.5" if arm_count == 2 else "data.propensity=[e_0,e_1,e_2]")
    return frame, overrides, frame[MEAN_COLUMNS[:arm_count]].to_numpy().T, design.average_effects[: arm_count - 1]


def contains_truth(rows, column, truth):
    return (rows[f"{column}_low"] - TOLERANCE <= truth) & (truth <= rows[f"{column}_high"] + TOLERANCE)


def measure_policies(table, noiseless, average_effects):
    """Yield each policy's coverage, and whether it claims a gain."""
    costs = [max(float(effect), 0.0) for effect in average_effects]
    policies = {
        "free": Policy("maximize"),
        "cost": Policy("maximize", cost=costs),
        "budget": Policy("maximize", cost=0.01, budget=0.003),
    }
    for name, keys in policies.items():
        row_costs = policy.build_costs(keys, len(costs), len(table.sample), {})
        estimate, truth = (
            policy.evaluate_policy(replace(source, costs=row_costs), keys)["policy"].iloc[0]
            for source in (table, noiseless)
        )
        yield f"{name}: covered", contains_truth(estimate, "gain", truth["gain"])
        yield f"{name}: claimed", estimate["gain_low"] > 0


def measure_subgroups(table, noiseless, results):
    """Yield the fraction of quantile intervals that cover, whether all covariate intervals do, and any claim."""
    rows = results.subgroups.reindex(columns=["arm", "by", "group", "effect_low", "effect_high"])
    is_quantile, true_effects = rows["by"] == subgroups.PREDICTED_EFFECT, []
    for row in rows.itertuples():
        arm = table.arms.index(row.arm)
        if row.by == subgroups.PREDICTED_EFFECT:
            source = noiseless.scored
            quantiles = subgroups.assign_quantiles(table.scored, arm, table.selected[arm - 1])
            membership = quantiles[subgroups.QUANTILE_LABELS.index(row.group)]
        else:
            source, (labels, codes) = noiseless, subgroups.group_rows(table, table.sample.columns.index(row.by))
            membership = codes == next(code for code, label in labels.items() if label == row.group)
        true_effects.append(np.average(source.scores[arm] - source.scores[0], weights=membership * source.weights))
    covered = contains_truth(rows, "effect", np.array(true_effects))
    yield "quantiles: covered", covered[is_quantile].mean()
    yield "covariates: all covered", covered[~is_quantile].all()
    are_separated = any(
        group["effect_low"].max() > group["effect_high"].min() for _, group in rows[is_quantile].groupby("arm")
    )
    yield "subgroup claimed", (are_separated and table.has_heterogeneity) or not is_quantile.all()


def evaluate_table(design, seed, overrides):
    frame, roles, means, average_effects = draw_table(design, seed)
    overrides = [*roles, "policy.direction=maximize", *overrides]
    # A study stores no rows, so the held-out arrays are taken from the call that evaluates the policy.
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(policy, "_PolicyEvaluator", wraps=policy._PolicyEvaluator) as evaluator,
    ):
        try:
            results = catebench.run(overrides, data=frame, out=directory, cache=None, jobs=0, report=False)
        except catebench.UserError as error:
            print(f"{design}, seed {seed}: {error}")
            return {"design": design, "seed": seed, "refused": True}
    table = max((call.args[0] for call in evaluator.call_args_list), key=lambda table: len(table.arms))
    means = means[:, pd.Index(frame[table.sample.columns[0]]).get_indexer(table.sample.X[:, 0])]
    sample = replace(table.sample, y=np.choose(table.sample.w.astype(int), means))
    noiseless = replace(table, sample=sample, outcomes=means, is_estimated=False)
    measures = [*measure_policies(table, noiseless, average_effects), *measure_subgroups(table, noiseless, results)]
    return {"design": design, "seed": seed, "refused": False, **dict(measures)}


if __name__ == "__main__":
    run_designs(evaluate_table, DEFAULT_DESIGNS, 200, __doc__)
