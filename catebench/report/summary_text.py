"""Sentences on a study's findings, caveats and reruns."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from catebench.evaluation.leaderboard import BEST_FIXED, RANDOM_CHOICE, get_option_name
from catebench.evaluation.oracle import get_objectives
from catebench.report.blocks import choose_number_format, format_count, format_name_list, format_number
from catebench.report.input_text import format_data_name
from catebench.report.tables import Leaderboard, format_selector_names, get_overall_rows
from catebench.storage.provenance import list_version_differences
from catebench.storage.study_directory import StudyResults
from catebench.study import PEHE

_TIE_REMEDIES = {"policy_value": " Unless the effect is constant, objective.cost=ate can separate them."}


def describe_scope(study: StudyResults) -> str:
    """Summarize the study's size in one line."""
    candidates, validity = study.table("candidates"), study.table("validity")
    sizes = {
        "metric": validity["metric"].nunique(),
        "candidate model": candidates["candidate"].nunique(),
        "scenario": candidates["data"].nunique(),
        "trial": len(candidates[["data", "seed"]].drop_duplicates()),
    }
    counts = " · ".join(format_count(count, noun) for noun, count in sizes.items())
    names = (
        format_data_name(study, data).removesuffix(data.removeprefix(get_option_name(data)))
        for data in candidates["data"].unique()
    )
    return f"{counts} · {format_name_list(list(dict.fromkeys(names)))}"


def list_findings(leaderboard: Leaderboard) -> list[str]:
    """State the leader, its margin, its comparison with the baselines, and its worst case."""
    sentences = [describe_leader(leaderboard.study)]
    if (leader := leaderboard.leader) is not None:
        sentences += [
            _describe_margin(leaderboard, leader),
            _describe_baselines(leaderboard, leader),
            _describe_worst_case(leaderboard, leader) + _describe_mean_rank(leaderboard, leader),
        ]
    return sentences


def _describe_mean_rank(leaderboard: Leaderboard, leader: pd.Series) -> str:
    """Name the selector with the best mean rank over several scenarios, if it is not the leader."""
    rows = leaderboard.selectors[leaderboard.selectors["mean_rank"] < leader["mean_rank"]]
    if rows.empty or len(leaderboard.scenarios) < 2:
        return ""
    best = rows.loc[rows["mean_rank"].idxmin()]
    return (
        f" By mean rank over the scenarios, {best['name']} comes first: {best['mean_rank']:.2f}, against "
        f"{leader['mean_rank']:.2f} for {leader['name']}."
    )


def _describe_margin(leaderboard: Leaderboard, leader: pd.Series) -> str:
    sentence = f"On a scale where the best candidate is 0 and the median one is 1, {leader['name']} scored "
    sentence += _format_with_interval(leader, "scaled_regret")
    if pd.notna(leader["top1"]) and leader["trials"] > 1:
        sentence += f", and it selected the best candidate in {leader['top1']:.0%} of trials"
    if len(leaderboard.differences) < 2:
        return f"{sentence}."
    others = leaderboard.differences.iloc[1:]
    if tied := list(others.loc[others["difference"] == 0, "name"]):
        return f"{sentence}. It tied with {format_name_list(tied)}."
    runner_up = others.iloc[0]
    margin = _format_with_interval(runner_up, "difference")
    return f"{sentence}. The runner-up, {runner_up['name']}, was behind by {margin}."


def _describe_baselines(leaderboard: Leaderboard, leader: pd.Series) -> str:
    baselines = leaderboard.baselines.set_index("name")
    sentence = f"By comparison, random choice scores {format_number(baselines.loc[RANDOM_CHOICE, 'scaled_regret'])}"
    if BEST_FIXED not in baselines.index or leader["trials"] < 2:
        return f"{sentence}."
    fixed = baselines.loc[BEST_FIXED]
    return (
        f"{sentence}, and always using {fixed['candidate']}, the best single candidate in hindsight, scores "
        f"{format_number(fixed['scaled_regret'])}."
    )


def _describe_worst_case(leaderboard: Leaderboard, leader: pd.Series) -> str:
    worst_scenario = leaderboard.worst_scenario
    if worst_scenario is not None and len(leaderboard.scenarios) > 1 and worst_scenario["scaled_regret"] > 0:
        data, summary = worst_scenario["data"], leaderboard.summary
        sentence = f"{leader['name']} did worst on {data}, with "
        sentence += _format_with_interval(worst_scenario, "scaled_regret")
        scenario_rows = summary[(summary["data"] == data) & summary["aside"].isna()]
        best = scenario_rows.loc[scenario_rows["scaled_regret"].idxmin()]
        if best["scaled_regret"] < worst_scenario["scaled_regret"]:
            return f"{sentence}. The lowest there was {format_number(best['scaled_regret'])}, by {best['name']}."
        return f"{sentence}, though no other did better there."
    trials = leaderboard.trials[leaderboard.trials["name"] == leader["name"]]
    trials = trials.merge(leaderboard.study.table("validity"))
    worst = trials.loc[trials["scaled_regret"].idxmax()]
    if worst["regret"] <= 0:
        runs = "this one trial" if len(trials) == 1 else f"each of its {len(trials):,} trials"
        return f"{leader['name']} did as well as the best candidate in {runs}, with zero regret."
    objective = leaderboard.objective
    selected, best = worst[objective.column], worst[objective.column] - objective.sign * worst["regret"]
    spec = choose_number_format([worst["regret"], selected])
    location = "In this trial" if len(trials) == 1 else f"In its worst trial (seed {worst['seed']})"
    return (
        f"{location}, the {objective.title} of the selection of {leader['name']} was {format_number(selected, spec)}, "
        f"where the best candidate had {format_number(best, spec)}."
    )


def _format_with_interval(row: pd.Series, statistic: str) -> str:
    low, high = row[f"{statistic}_low"], row[f"{statistic}_high"]
    spec = ".3f" if 0 < abs(row[statistic]) < 0.005 else ".2f"
    interval = "" if pd.isna(low) else f" (95% interval {format_number(low, spec)} to {format_number(high, spec)})"
    return format_number(row[statistic], spec) + interval


def describe_leader(study: StudyResults) -> str:
    """State which selector had the lowest scaled regret, and which others differ significantly from it."""
    rows = get_overall_rows(study, "comparisons").sort_values("difference", kind="stable")
    if rows.empty:
        if study.table("overall")["scaled_regret"].isna().all():
            return "No metric can be named best: the pool's median candidate is as good as its best one."
        return "No metric is named best: each one is a baseline, uses the truth or was scored on a subset only."
    names = format_selector_names(rows, study)
    leader = names[rows["leads"]].iloc[0]
    worse = names[rows["told_apart"]].tolist()
    comparable = names[~rows["told_apart"] & ~rows["leads"]].tolist()
    if not worse and not comparable:
        return f"{leader} is the only contender, so there is nothing to compare it with."
    sample = _format_sample_size(rows, study)
    if not comparable:
        return f"{leader} did best ({sample}), with significantly lower scaled regret than {format_name_list(worse)}."
    sentence = f"{format_name_list([leader, *comparable])} do not differ significantly ({sample})"
    if worse:
        return f"{sentence}, but {leader} is significantly better than {format_name_list(worse)}."
    is_tied = (rows["difference"] == 0).sum() > 1
    return f"{sentence}." if is_tied else f"{sentence}, though {leader} had the lowest scaled regret."


def _format_sample_size(comparisons: pd.DataFrame, study: StudyResults) -> str:
    trial_count = format_count(int(comparisons["trials"].iloc[0]), "trial")
    if "independent_seeds" not in comparisons:  # format 1
        return trial_count
    # Seeds that re-split a fixed table are not independent draws of its outcomes.
    noun = "random split" if (study.table("summary")["interval_over"] == "splits").all() else "independent seed"
    return f"{trial_count}, {format_count(int(comparisons['independent_seeds'].iloc[0]), noun)}"


def list_caveats(study: StudyResults) -> list[str]:
    """List the limitations that apply to the study's statistics."""
    notes = []
    summary = study.table("summary")
    if not summary.empty:
        resplit = summary.loc[(summary["interval_over"] == "splits") & (summary["trials"] > 1), "data"].unique()
        if len(resplit):
            notes.append(
                f"Intervals for {format_name_list(list(resplit))} show only split-to-split variation on one table."
            )
        if undefined_count := int(summary["undefined_correlations"].sum()):
            notes.append(
                f"{format_count(undefined_count, 'ranking')} had an undefined correlation (all ties, or one candidate)."
            )
    notes += _describe_undefined_regrets(study)
    if noisy := study.record.get("noisy_effect"):
        notes.append(f"The truth of {format_name_list(noisy)} is each individual's noisy effect, not the CATE.")
        if PEHE.label in set(study.table("objectives")["objective"]):
            notes[-1] += " Rankings hold there, but root PEHE is too high and ratios of it are distorted."
    return notes


def _describe_undefined_regrets(study: StudyResults) -> Iterator[str]:
    """Name, for each objective, the scenarios whose scaled regret has a denominator of zero."""
    for objective, view in study.split_by_objective().items():
        is_undefined = view.table("summary").groupby("data", sort=False)["scaled_regret"].count() == 0
        if is_undefined.any() and study.table("candidates")["candidate"].nunique() > 1:
            yield (
                f"Scaled regret by {objective.title} is undefined for "
                f"{format_name_list(list(is_undefined.index[is_undefined]))}: in every trial, most candidates tie "
                f"with the best.{' Overall scaled regret covers the other scenarios.' * (not is_undefined.all())}"
                f"{_TIE_REMEDIES.get(get_option_name(objective.label), '')}"
            )


_RERUN_COLUMNS = {
    "candidates": (["data", "seed", "candidate"], ["ate"]),
    "scores": (["data", "seed", "candidate", "metric", "nuisance"], ["score"]),
    "validity": (["data", "seed", "metric", "nuisance", "rule", "objective"], ["regret", "kendall"]),
}


def describe_rerun(record: Mapping[str, Any], original: StudyResults | None, rerun: StudyResults) -> list[str]:
    """List the differences in software versions, and in results if the ``original`` tables are available."""
    sentences = list_version_differences(record, rerun.record) or [
        "Library versions and plugins are those of the original."
    ]
    if original is None:
        return [*sentences, "The original tables are not beside the study file, so the results were not compared."]
    changes, shared_count, missing_count = [], 0, 0
    same_pool = set(original.table("candidates")["candidate"]) == set(rerun.table("candidates")["candidate"])
    for name, (keys, statistics) in _RERUN_COLUMNS.items():
        if name == "validity" and not same_pool:  # regret is relative to the pool
            continue
        if name == "candidates":
            columns = [*(objective.column for objective in get_objectives(rerun.tables)), "relative_mse"]
            shared_columns = original.table(name).columns.intersection(rerun.table(name).columns)
            statistics = [*(column for column in columns if column in shared_columns), *statistics]
        joined = original.table(name)[keys + statistics].merge(rerun.table(name), on=keys, suffixes=(" before", ""))
        shared_count += len(joined)
        for statistic in statistics:
            before, after = joined[f"{statistic} before"].astype(float), joined[statistic].astype(float)
            missing_count += int((before.isna() != after.isna()).sum())
            if (change := (after - before).abs()).max() > 0:
                row = joined.loc[change.idxmax()]
                location = ", ".join(f"{key} {row[key]}" for key in keys)
                changes.append(f"The largest change in {statistic} is {change.max():.3g} ({location}).")
    if missing_count:
        changes.append(f"{missing_count:,} values are missing in one of the two runs only.")
    if not shared_count:
        return [*sentences, "No row of the original tables has a match in the new ones."]
    return sentences + (
        changes or [f"All {shared_count:,} rows shared with the original tables have the same results."]
    )
