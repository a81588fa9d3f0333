"""The sections on a table's decision and subgroups: gain against spend, and effects by group."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from catebench.evaluation.subgroups import PREDICTED_EFFECT
from catebench.report import drawing
from catebench.report.blocks import (
    Block,
    Chart,
    Table,
    capitalize_first,
    choose_number_format,
    make_number_column,
    make_text_column,
)
from catebench.report.data_sections import FirstTrial
from catebench.report.drawing import BLACK, GRAY, SERIES, wrap_label
from catebench.report.policy_text import TableSummary, build_table_summaries
from catebench.storage.study_directory import StudyResults

_MAX_PLOTTED_COVARIATES = 3
_EFFECT_COLUMNS = ["effect", "effect_low", "effect_high"]


def build_policy_section(study: StudyResults, trials: list[FirstTrial]) -> Iterator[Block]:
    """Yield each table's policies, with the curve of gain against spend for the tables in ``trials``."""
    for summary in (summaries := build_table_summaries(study)):
        trial = next((trial for trial in trials if trial.data in summary.contrasts), None)
        suffix = f": {summary.name}" if summaries[1:] else ""
        if trial and len(curve := summary.get_rows("policy_curve")):
            name = trial.format_filename("policy") if summaries[1:] else "policy"
            yield _plot_policy_curve(summary, curve, name, f"Gain against spend{suffix}")
        if len(rows := summary.get_rows("policy")):
            yield _build_policy_table(summary, rows, f"The options{suffix}")


def _plot_policy_curve(summary: TableSummary, curve: pd.DataFrame, name: str, title: str) -> Chart:
    figure = drawing.create_figure(2.4)
    total_axes, gain_axes = figure.subplots(1, 2, sharex=True)
    control_value = summary.get_rows("policy")["value"].iloc[-len(summary.arm_names)]
    budgets, totals = np.r_[0, curve["budget"]], np.r_[0, curve["value"] - control_value]
    handles = {
        "targeted": total_axes.plot(budgets, totals, color=SERIES[0], marker="o", markersize=3)[0],
        "best without targeting": total_axes.plot(budgets, totals - np.r_[0, curve["gain"]], color=GRAY)[0],
    }
    gain_axes.vlines(curve["budget"], curve["gain_low"], curve["gain_high"], color=SERIES[0], linewidth=1)
    gain_axes.plot(curve["budget"], curve["gain"], "o", color=SERIES[0], markersize=3)
    budget = summary.policy_keys.get("budget")
    for axes, heading in ((total_axes, "Over treating nobody"), (gain_axes, "Over the best without targeting")):
        axes.axhline(0, color=BLACK, linewidth=0.6, zorder=1)
        axes.set(title=heading, xlabel="budget per row", ylabel="gain per row, net of cost")
        axes.locator_params(axis="x", nbins=4)
        if budget is not None and budget <= budgets[-1]:
            handles["your budget"] = axes.axvline(budget, color=BLACK, linestyle=(0, (4, 2)), linewidth=0.9)
    drawing.add_legend(figure, handles)
    caption = (
        "Left: the estimated gain from each budget, spent by predicted effect or without targeting. Right: the "
        "difference, with 95% intervals. Each holds for one budget that was fixed in advance, so do not pick the "
        "highest point. The curve ends where no further treatment is predicted to be worth its cost."
    )
    return Chart(name, title, caption, figure)


def _build_policy_table(summary: TableSummary, rows: pd.DataFrame, title: str) -> Table:
    has_budget, spec = summary.policy_keys.get("budget") is not None, choose_number_format(rows["gain"])
    labels = ["targeted", *["best without targeting"] * has_budget, *(f"all get {arm}" for arm in summary.arm_names)]
    columns = [
        make_text_column("Option", labels),
        make_number_column("Gain per row", rows, "gain", spec),
        make_number_column("Rows treated", rows, "treated_fraction", ".0%"),
        make_number_column("Cost per row", rows, "mean_cost", ".3g"),
    ]
    rival = "untargeted spending within the budget" if has_budget else "single arm for all rows"
    caption = f"Gains are net of cost, and relative to the best {rival}. Brackets are 95% intervals."
    return Table(title, caption + " An option can exceed the budget." * has_budget, columns)


def build_subgroup_section(study: StudyResults, trials: list[FirstTrial]) -> Iterator[Block]:
    """Yield each treated arm's effects by group, with figures for the tables in ``trials``."""
    plotted = {trial.data for trial in trials}
    for summary in build_table_summaries(study):
        for arm_index, data in enumerate(summary.contrasts):
            if (rows := summary.get_arm_rows("subgroups", arm_index)).empty:
                continue
            trial = FirstTrial(study, data)
            average = summary.diagnostics[arm_index][["ate", "ate_low", "ate_high"]].to_numpy(float)
            overall = pd.DataFrame([average], columns=_EFFECT_COLUMNS).assign(by="", label="all rows")
            rows = pd.concat([overall, rows.assign(label=rows["by"] + ": " + rows["group"])], ignore_index=True)
            rows[_EFFECT_COLUMNS] *= summary.effect_scale
            if not plotted.isdisjoint(summary.contrasts):
                yield _plot_subgroups(summary, arm_index, trial, rows)
            yield _build_subgroup_table(summary, trial, rows)
            if summary.has_heterogeneity(arm_index):
                yield from _build_profile_table(trial, summary.get_arm_rows("subgroup_profiles", arm_index))


def _format_effect_heading(summary: TableSummary) -> str:
    return f"effect on {summary.outcome}" + ", percentage points" * (summary.effect_scale > 1)


def _plot_subgroups(summary: TableSummary, arm_index: int, trial: FirstTrial, groups: pd.DataFrame) -> Chart:
    is_covariate = ~groups["by"].isin(["", PREDICTED_EFFECT])
    rows = groups[~groups["by"].isin(groups.loc[is_covariate, "by"].unique()[_MAX_PLOTTED_COVARIATES:])]
    rows = rows.head(drawing.count_fitting_rows(rows["label"]))
    figure, (axes,) = drawing.create_row_figure(rows["label"])
    # Narrow enough for a phone, unless the labels are long.
    figure.set_figwidth(min(2.4 + drawing.CHARACTER_WIDTH * rows["label"].str.len().max(), drawing.WIDTH))
    colors = [BLACK if code == 0 else SERIES[(code + 1) % 2] for code in pd.factorize(rows["by"])[0]]
    drawing.plot_intervals(axes, rows.assign(color=colors), "effect", [True] * len(rows))
    drawing.add_reference_line(axes, 0)
    drawing.add_reference_line(axes, rows["effect"].iloc[0], dashed=True)
    direction = {"maximize": " (higher is better)", "minimize": " (lower is better)"}
    suffix = direction.get(summary.policy_keys.get("direction", ""), "")
    axes.set_xlabel(wrap_label(_format_effect_heading(summary) + suffix, 40))
    caption = (
        f"The effect of {summary.arm_names[arm_index + 1]} compared with {summary.arm_names[0]}, with 95% intervals. "
        "The dashed line is the average effect."
    )
    if (rows["by"] == PREDICTED_EFFECT).any():
        caption += " The fifths rank rows by the recommended model, which was fitted on other rows."
    if is_covariate.any():
        caption += (
            " A covariate is shown if the effect is shown to vary with it, and its intervals allow for that search."
        )
    elif not summary.has_heterogeneity(arm_index):
        caption += " The effect is not shown to vary, so the differences may be noise."
    if len(rows) < len(groups):
        caption += " The table has the remaining groups."
    return trial.make_chart("subgroups", "Effects by group", caption, figure)


def _build_subgroup_table(summary: TableSummary, trial: FirstTrial, rows: pd.DataFrame) -> Table:
    columns = [
        make_text_column("Group", rows["label"]),
        make_number_column(
            capitalize_first(_format_effect_heading(summary)), rows, "effect", choose_number_format(rows["effect"])
        ),
        make_number_column("Rows", rows, "row_count", ",.0f"),
    ]
    return Table(trial.format_title("Effects by group"), "Brackets are 95% intervals.", columns, collapsed=True)


def _build_profile_table(trial: FirstTrial, rows: pd.DataFrame) -> Iterator[Table]:
    if rows.empty:
        return
    levels = rows["level"].astype(object).fillna("")
    labels = [f"{name}: {level}" if level else name for name, level in zip(rows["covariate"], levels, strict=True)]
    columns = [
        make_text_column("Covariate", labels),
        make_number_column("Highest group", rows, "top_mean", ",.4g"),
        make_number_column("Lowest group", rows, "bottom_mean", ",.4g"),
    ]
    caption = (
        "Each covariate's mean, or each level's share, with the largest standardized difference first. This "
        "describes the model, and does not show that a covariate changes the effect."
    )
    yield Table(trial.format_title("The rows with extreme predicted effects"), caption, columns, collapsed=True)
