"""The sections on what each metric selects, and on the errors of the candidates."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from catebench.evaluation.leaderboard import get_option_name
from catebench.evaluation.oracle import Objective
from catebench.report import drawing
from catebench.report.blocks import (
    Block,
    Chart,
    Table,
    capitalize_first,
    choose_number_format,
    drop_empty_columns,
    make_number_column,
    make_text_column,
)
from catebench.report.data_sections import FirstTrial
from catebench.report.drawing import BLACK, MARKERS, MAX_ROWS, SERIES, wrap_label
from catebench.report.tables import Leaderboard, format_dagger_note, get_overall_rows, keep_pinned_rows
from catebench.storage.study_directory import StudyResults
from catebench.study import NO_NUISANCE

_MAX_PANELS, _MAX_COLUMNS, _MAX_COLUMN_NAME_LENGTH, _MAX_SWEPT_KEYS = 32, 16, 16, 6
_GROUP_CAPTIONS = {
    "nuisance": (
        "The effect of the nuisance models",
        "Metrics depend on nuisances: auxiliary models of the outcome and the treatment. Each nuisance option is one "
        "way to fit them, with its protocol where that is swept. A metric of one shade does not depend on the choice.",
    ),
    "rule": (
        "The effect of the rule",
        "A rule turns a metric's scores into a selection or a blend. Below 0, a blend beat the best candidate.",
    ),
}
_STANDARD_DEVIATIONS = "standard deviations of each trial's outcome"
_STANDARDIZED_UNIT = "in SDs of the outcome"


def build_explanation_section(leaderboard: Leaderboard, trials: list[FirstTrial]) -> Iterator[Block]:
    """Yield scores against errors, the effect of nuisances and rules, and the selection shares."""
    with_oracle = [trial for trial in trials if trial.data in leaderboard.scenarios]
    worst_scenario = None if leaderboard.worst_scenario is None else leaderboard.worst_scenario["data"]
    # With many metrics this is the slowest figure, so only the leader's worst scenario gets it.
    has_many_metrics = leaderboard.selectors["metric"].nunique() > 8
    for trial in (
        sorted(with_oracle, key=lambda trial: trial.data != worst_scenario)[:1] if has_many_metrics else with_oracle
    ):
        yield from _plot_scores(leaderboard, trial)
    for group in _GROUP_CAPTIONS:
        yield from _plot_selector_group(leaderboard, group)
    yield from _plot_selection_shares(leaderboard)


def build_nuisance_quality_table(study: StudyResults) -> Iterator[Table]:
    """Yield each nuisance's error by scenario. Metrics that read the same estimates share a row."""
    if (quality := study.table("nuisance_quality")).empty:
        return
    keys = ["data", "nuisance", "target", "rmse", "true_sd", "clipped"]
    rows = quality.groupby(keys, sort=False, dropna=False)["metric"].agg(", ".join).reset_index()
    columns = drop_empty_columns(
        make_text_column("Scenario", rows["data"]),
        make_text_column("Option", rows["nuisance"]),
        make_text_column("Nuisance", rows["target"]),
        make_number_column("RMSE", rows, "rmse", ".3g"),
        make_number_column("True SD", rows.round({"true_sd": 12}), "true_sd", ".3g"),
        make_number_column("Clipped", rows, "clipped", ".1%"),
        make_text_column("Read by", rows["metric"]),
    )
    caption = (
        "The error of each nuisance on the validation rows, as a mean over trials: e is the propensity, m the mean "
        "outcome, and mu0 and mu1 that of each arm. An RMSE above the true SD is worse than the best constant. Clipped "
        "is the share of estimated propensities that were moved to the bound. RMSE is empty where the truth is unknown."
    )
    yield Table("How good the nuisances are", caption, columns, "nuisance-quality", collapsed=len(rows) > 20)


def _plot_scores(leaderboard: Leaderboard, trial: FirstTrial) -> Iterator[Chart]:
    objective = leaderboard.objective
    values = trial.get_rows("candidates").set_index("candidate")[objective.column].dropna().reset_index(name="value")
    losses = objective.sign * values["value"]
    metrics = leaderboard.selectors.drop_duplicates("metric")[["metric", "nuisance", "color", "is_pinned"]]
    rows = (
        keep_pinned_rows(metrics, _MAX_PANELS)
        .merge(trial.get_rows("scores").dropna(subset="rank"))
        .merge(values, on="candidate")
    )
    if len(values) < 2 or rows.empty:
        return
    rows["is_selected"] = rows["rank"] == rows.groupby("metric")["rank"].transform("min")
    low, high = losses.quantile([0.25, 0.75])
    is_outlier = (objective.sign * rows["value"] > high + 5 * max(high - low, abs(low), abs(high))) & ~rows[
        "is_selected"
    ]
    groups = list(rows[~is_outlier].groupby("metric", sort=False))
    has_several = len(set(leaderboard.selectors["nuisance"]) - {NO_NUISANCE}) > 1
    columns = min(len(groups), 3 if len(groups) in (5, 6, 9) else 4)
    titles = [
        wrap_label(
            f"{name}/{nuisance}" if has_several and nuisance != NO_NUISANCE else name, 18 if columns == 4 else 24
        )
        for name, nuisance in ((name, panel["nuisance"].iloc[0]) for name, panel in groups)
    ]
    row_count = -(-len(groups) // columns)
    height = (1.75 if row_count == 1 else 1.35 if row_count < 5 else 0.95) + 0.14 * (
        drawing.measure_labels(titles)[1] - 1
    )
    figure = drawing.create_figure(0.25 + row_count * height, min(6.5, 0.8 + 2.4 * columns))
    minimum, maximum = rows.loc[~is_outlier, "value"].agg(["min", "max"])
    all_axes = drawing.add_panels(figure, len(groups), columns)
    for axes in all_axes[:-columns]:  # every panel has the same x axis
        axes.tick_params(labelbottom=False)
    for axes, title, (_, panel) in zip(all_axes, titles, groups, strict=True):
        selected, best = panel[panel["is_selected"]], panel[objective.sign * panel["value"] == losses.min()]
        size, color = 20 if len(values) < 40 else 6, panel["color"].iloc[0]
        axes.scatter(panel["value"], panel["score"], size, color, alpha=0.75, linewidths=0)
        handles = {
            "selected": axes.scatter(selected["value"], selected["score"], 75, "none", edgecolors=BLACK, lw=0.9),
            "the best candidate": axes.scatter(best["value"], best["score"], 30, BLACK, marker="+", lw=0.8),
        }
        handles["selected"].set_clip_on(False)
        axes.set(title=title)
        axes.update_datalim([(minimum, 0), (maximum, 0)], updatey=False)
        axes.margins(0.1)
        axes.tick_params(labelsize=drawing.scale_font_size(7.5))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:.6g}".replace("-", "−"))
        if 0 < 10 * minimum < maximum:
            axes.set_xscale("log")
            drawing.set_log_ticks(axes.xaxis, minimum, maximum)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=2))
        if selected["score"].iloc[0] > panel["score"].min():
            axes.invert_yaxis()
        axes.xaxis.set_inverted(objective.sign < 0)
    figure.supxlabel(wrap_label(f"{objective.title}, the true {objective.noun} (left is better)", 24 * columns + 20))
    figure.supylabel("score (down is better)")
    drawing.add_legend(figure, handles)
    caption = (
        f"Each dot is a candidate in the first trial (seed {trial.seed}). A good metric puts them on a rising line, "
        "so that its selection (ring) is the best candidate (cross)."
    )
    if outlier_count := rows.loc[is_outlier, "candidate"].nunique():
        caption += f" Off the scale to the right, and not shown: {outlier_count} of {len(values)} candidates."
    if len(groups) < len(metrics):
        caption += f" {len(groups)} of {len(metrics)} metrics are shown."
    yield trial.make_chart("scores", f"Each metric's score against the true {objective.noun}", caption, figure)


def _plot_selector_group(leaderboard: Leaderboard, group: str) -> Iterator[Chart]:
    """Plot each metric under each option of ``group`` (nuisance or rule), with the other fixed at its best."""
    other_group = "rule" if group == "nuisance" else "nuisance"
    rows = leaderboard.selectors.dropna(subset="scaled_regret")
    rows = rows.drop_duplicates("metric")[["metric", other_group]].merge(rows)
    rows = rows[rows.groupby("metric")[group].transform("size") > 1]
    if rows.empty:
        return
    title, caption = _GROUP_CAPTIONS[group]
    if rows[other_group].nunique() > 1:
        caption += f" Each metric has its best {other_group}."
    cells = rows.pivot(index="metric", columns=group, values="scaled_regret").loc[rows["metric"].unique()]
    cells = cells[cells.mean().sort_values(kind="stable").index]
    plotted = cells.loc[keep_pinned_rows(rows.drop_duplicates("metric"), MAX_ROWS)["metric"]]
    plotted = plotted.iloc[:, :_MAX_COLUMNS].rename_axis(index=None)
    if plotted.shape != cells.shape:
        caption += " Only the best are shown."
    if (
        max(map(len, plotted.columns)) > _MAX_COLUMN_NAME_LENGTH and len(plotted) <= _MAX_COLUMNS
    ):  # long names go in rows
        plotted = plotted.T.rename_axis(index=None, columns="metric")
    yield Chart(
        f"{group}s", title, f"{caption} Paler is better.", drawing.plot_heatmap(plotted, "scaled regret", (0, 1))
    )


def _plot_selection_shares(leaderboard: Leaderboard) -> Iterator[Chart]:
    """Plot each selector's share of selections by learner, or by model if there is one learner."""
    pool = get_overall_rows(leaderboard.study, "candidate_summary").set_index("candidate")
    shares, names = (
        leaderboard.study.table("selections"),
        keep_pinned_rows(leaderboard.selectors, MAX_ROWS - 2)["label"],
    )
    source_labels = {"oracle": "the oracle's selection", "pool": "share of the pool"}
    sources = shares.assign(label=shares["source"].map(source_labels)).dropna(subset="label")
    shares = pd.concat([sources, leaderboard.add_labels(shares)], ignore_index=True)
    for group in ("learner", "model"):
        family = pool[group].fillna("none")
        family = family.map(get_option_name) if family.nunique() > _MAX_COLUMNS else family
        if not 1 < family.nunique() <= 2 * _MAX_COLUMNS:
            continue
        cells = shares.groupby(["label", shares["candidate"].map(family)])["share"].sum().unstack(fill_value=0)
        cells = cells.reindex([source_labels["oracle"], *names, source_labels["pool"]])[family.unique()]
        caption = (
            f"Each row splits one metric's selections among the {group}s. The top row is the oracle's split, so a cell "
            f"much darker than the top of its column is a {group} that the metric selects too often."
        )
        caption += " A blend counts by its weights." * (
            not leaderboard.study.table("weights").empty
        ) + format_dagger_note(names)
        limits = (0, np.ceil(np.round(cells.max(axis=None) * 5, 9)) / 5)
        figure = drawing.plot_heatmap(
            cells.rename_axis(index=None, columns=group), "share of selections", limits, ".0%", "Blues"
        )
        for row in (1, len(cells) - 1):
            figure.axes[0].axhline(row, color=BLACK, linewidth=0.6)
        yield Chart(f"favourite-{group}s", f"Which {group}s each metric favors", caption, figure)
        return


def build_learner_section(leaderboard: Leaderboard) -> Iterator[Block]:
    """Yield each candidate's objective and ATE error."""
    objective, is_pooled = leaderboard.objective, len(leaderboard.scenarios) > 1
    titles = _get_column_titles(objective)
    means = get_overall_rows(leaderboard.study, "candidate_summary").fillna({"model": ""})
    definition = (
        f"{objective.description} {objective.direction.capitalize()} is better. ATE error is a candidate's absolute "
        "error in the average effect. Both are means over trials."
    ).strip()
    if is_pooled:
        means = means.assign(**{key: means[f"standardized_{key}"] for key in titles})
        subject = "They are" if objective.in_outcome_units else "ATE error is"
        definition += f" {subject} in {_STANDARD_DEVIATIONS}, and scenarios are weighted equally."
    means = means.sort_values(objective.column, ascending=objective.sign > 0, kind="stable")
    yield _plot_errors(means, objective, definition, is_pooled)
    if len(sweeps := leaderboard.study.table("learner_sweeps")):
        yield _plot_learner_sweeps(sweeps, objective, is_pooled)
    # An objective that is not in the outcome's units can have any magnitude.
    specs = {
        key: choose_number_format(means[objective.column if objective.in_outcome_units else key]) for key in titles
    }
    columns = drop_empty_columns(
        make_text_column("Candidate", means["candidate"]),
        *(make_number_column(title, means, key, specs[key]) for key, title in titles.items()),
        make_number_column("Was the best", means, "top1", ".0%"),
        make_number_column("Trials fitted", means, "trials", ",.0f"),
    )
    yield Table("Every candidate", definition, columns, "candidates", collapsed=len(means) > 6)


def _get_column_titles(objective: Objective) -> dict[str, str]:
    return {objective.column: capitalize_first(objective.title), "ate_error": "ATE error"}


def _plot_errors(means: pd.DataFrame, objective: Objective, definition: str, is_pooled: bool) -> Chart:
    """Plot a row for each learner, and a marker for each candidate in the color of its base model."""
    models = means["model"] if means["model"].nunique() <= len(SERIES) else means["model"].map(get_option_name)
    legend_models = [model for model in models.unique() if model][: len(SERIES)]
    learners = list(means["learner"].unique())[:MAX_ROWS]
    plotted = means.assign(model=models.where(models.isin(legend_models), ""))[means["learner"].isin(learners)]
    figure, all_axes = drawing.create_row_figure(learners, (1, 1))
    figure.set_figheight(figure.get_figheight() + 0.07 * min(len(learners), 16) + 0.2)
    handles = {}
    for axes, (key, title) in zip(all_axes, _get_column_titles(objective).items(), strict=True):
        for model, rows in plotted.groupby("model", sort=False):
            index = legend_models.index(model) if model else None
            offset = (
                0 if index is None else (index - (len(legend_models) - 1) / 2) * min(0.14, 0.6 / len(legend_models))
            )
            color, marker = ("#555555", "d") if index is None else (SERIES[index], MARKERS[index])
            is_crowded = len(rows) > 3 * len(learners)
            positions = rows["learner"].map(learners.index) + offset
            handles[model or "other or none"] = axes.scatter(
                rows[key],
                positions,
                10 if is_crowded else 22,
                color,
                marker=marker,
                lw=0,
                alpha=0.6 if is_crowded else 1,
            )
        minimum, maximum = plotted[key].min(), plotted[key].max()
        if minimum > 0 and maximum > 8 * plotted[key].median():
            axes.set_xscale("log")
            drawing.set_log_ticks(axes.xaxis, minimum, maximum)
            title += " (logarithmic axis)"
        else:
            drawing.add_reference_line(axes, 0)
        is_standardized = is_pooled and (objective.in_outcome_units or key != objective.column)
        axes.set(title=wrap_label(title, 32), xlabel=_STANDARDIZED_UNIT * is_standardized)
    all_axes[0].set_ylabel("learner")
    caption = f"Each mark is a candidate: a learner (row) on a base model (color). {definition}"
    if legend_models:
        drawing.add_legend(figure, handles)
    else:
        caption = definition
    if len(learners) < means["learner"].nunique():
        caption += f" The best {len(learners)} of {means['learner'].nunique()} learners are shown."
    return Chart("learners", f"The {objective.noun} of each learner and base model", caption, figure)


def _plot_learner_sweeps(rows: pd.DataFrame, objective: Objective, is_pooled: bool) -> Chart:
    is_standardized = is_pooled and objective.in_outcome_units
    axis_label = wrap_label(f"median {objective.title}", 28) + f"\n{_STANDARDIZED_UNIT}" * is_standardized
    keys = list(rows["key"].unique())[:_MAX_SWEPT_KEYS]
    ranked = list(rows.sort_values("rank", kind="stable")["learner"].unique())
    learners = ranked[: len(SERIES)]
    columns = 2 if len(keys) == 4 else min(len(keys), 3)
    figure = drawing.create_figure(2.0 * -(-len(keys) // columns), 4.6 if columns == 1 else 6.5)
    handles = {}
    for panel_index, (axes, key) in enumerate(zip(drawing.add_panels(figure, len(keys), columns), keys, strict=True)):
        medians = rows[rows["key"] == key].pivot(index="value", columns="learner", values=f"median_{objective.noun}")
        for index, learner in enumerate(learners):
            if learner in medians:
                line = medians[learner].dropna()
                (handles[learner],) = axes.plot(line.index, line, marker=MARKERS[index], color=SERIES[index])
        drawing.set_sweep_axis(axes, key, medians.index.to_series())
        axes.set_ylabel("" if panel_index % columns else axis_label)
        plotted = medians.reindex(columns=learners).to_numpy()
        axes.set_ylim(1.08 * np.nanmin(plotted, initial=0), 1.08 * np.nanmax(plotted, initial=1e-12))
    drawing.add_legend(figure, {learner: handles[learner] for learner in learners if learner in handles})
    caption = "Each line is a learner: the median over the trials and candidates that have that value."
    caption += f" {objective.direction.capitalize()} is better."
    caption += f" {objective.noun.capitalize()}s are in {_STANDARD_DEVIATIONS}." * is_standardized
    if len(learners) < len(ranked):
        caption += f" The best {len(learners)} of {len(ranked)} learners are shown."
    return Chart("learners-swept", f"{objective.noun.capitalize()} against each swept number", caption, figure)
