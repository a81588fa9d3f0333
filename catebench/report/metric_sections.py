"""The sections that rank the metrics: overall, by objective, by scenario, by swept number and by trial."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from catebench.evaluation.leaderboard import BEST_FIXED, get_swept_numeric_keys
from catebench.evaluation.summary import SELECTOR
from catebench.report import drawing
from catebench.report.blocks import (
    Block,
    Chart,
    Table,
    build_matrix_table,
    drop_empty_columns,
    make_number_column,
    make_text_column,
)
from catebench.report.drawing import BLACK, GRAY, MARKERS, MAX_ROWS, wrap_label
from catebench.report.tables import (
    PALETTE,
    STATISTICS,
    Leaderboard,
    build_selector_columns,
    format_dagger_note,
    keep_pinned_rows,
)

_DEFINITIONS = (
    "Scaled regret is 0 for always selecting the best candidate, and 1 for the median one. Kendall and Spearman "
    "compare the metric's ranking of the candidates with the true one (1 is perfect, 0 is chance). Top-1 is how often "
    "it selected the best."
)
_SIMULTANEOUS_NOTE = "The 95% intervals are widened to hold for all pairs at once."
_MAX_COLUMNS, _MAX_SCENARIO_COLUMNS, _MAX_DOTS = 30, 8, 20
_MAX_LINES, _MAX_PANELS, _MAX_SWEPT_KEYS = 6, 6, 4
_LINE_STYLES = ("-", "--", ":", "-.")  # for selectors that share a metric, and so a color
_REGRET_COLUMNS = ["scaled_regret", "scaled_regret_low", "scaled_regret_high"]


def build_leaderboard_section(leaderboard: Leaderboard) -> Iterator[Block]:
    """Yield the leaderboard, and the paired differences from its leader."""
    baselines = leaderboard.baselines
    if leaderboard.selectors["trials"].max() < 2:  # in one trial, hindsight is the oracle itself
        baselines = baselines[baselines["name"] != BEST_FIXED]
    if leaderboard.selectors[["scaled_regret", "kendall"]].notna().any(axis=None):
        yield _plot_leaderboard(leaderboard, baselines)
    yield _build_leaderboard_table(leaderboard, baselines)
    differences = leaderboard.differences.iloc[1:]
    if differences["difference_low"].notna().any():
        leader = leaderboard.differences["name"].iloc[0]
        yield from (_plot_differences(differences, leader), _build_differences_table(differences, leader))


def _plot_leaderboard(leaderboard: Leaderboard, baselines: pd.DataFrame) -> Chart:
    selectors = leaderboard.selectors
    excluded = selectors[selectors["is_excluded"]].sort_values(
        "aside", key=lambda reason: reason != "baseline", kind="stable"
    )
    row_limit = drawing.count_fitting_rows(selectors["label"])
    contenders = keep_pinned_rows(
        selectors[~selectors["is_excluded"]], row_limit - min(len(excluded), 4, row_limit // 4)
    )
    plotted = pd.concat([contenders, keep_pinned_rows(excluded, row_limit - len(contenders)).sort_index()])
    rows = pd.concat([plotted, baselines], ignore_index=True)
    keys = [key for key in STATISTICS if rows[key].notna().any()]
    figure, all_axes = drawing.create_row_figure(rows["label"], [2 if key == "scaled_regret" else 1 for key in keys])
    scale_note = ""
    for axes, key in zip(all_axes, keys, strict=True):
        drawing.plot_intervals(axes, rows, key, ~rows["is_excluded"])
        axes.set(title=STATISTICS[key])
        direction = "0: best candidate, 1: median" if key == "scaled_regret" else "higher is better"
        axes.set_xlabel(direction, size=drawing.scale_font_size(7.5), color="#555555")
        axes.axhline(len(plotted) - 0.5, color=GRAY, linewidth=0.5)
        bounds = rows[[key, f"{key}_low", f"{key}_high"]].to_numpy(float)
        if key == "scaled_regret":
            drawing.add_reference_line(axes, 0)
            drawing.add_reference_line(axes, 1, dashed=True)
            scale_note = drawing.set_regret_scale(axes, "x", bounds)
        elif key == "top1":
            axes.set(xlim=(-0.15, 1.15))
            axes.set_xticks([0, 1], ["0%", "100%"])
        else:
            minimum = min(np.nanmin(bounds), 0) - 0.12
            axes.set(xticks=[-1, 0, 1] if minimum < -0.4 else [0, 0.5, 1], xlim=(minimum, 1.1))
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}".replace("-", "−"))
            drawing.add_reference_line(axes, 0)
    caption = f"{_DEFINITIONS}{' Lines are 95% intervals.' * _has_intervals(rows)}{scale_note} "
    caption += _describe_baselines(baselines) + format_dagger_note(plotted["label"])
    if plotted["metric"].nunique() > len(PALETTE):
        caption += f" Metrics after the first {len(PALETTE)} colors are gray."
    if len(plotted) < len(selectors):
        caption += f" {len(plotted)} of {len(selectors):,} selectors are shown."
    return Chart("leaderboard", "How well each metric selects", caption + _describe_weighting(leaderboard), figure)


def _plot_differences(differences: pd.DataFrame, leader: str) -> Chart:
    rows = keep_pinned_rows(differences, drawing.count_fitting_rows(differences["name"]))
    figure, (axes,) = drawing.create_row_figure(rows["name"])
    drawing.plot_intervals(axes, rows, "difference", ~rows["told_apart"].astype(bool))
    drawing.add_reference_line(axes, 0)
    axes.set_xlabel(wrap_label(f"scaled regret minus that of {leader}", 60))
    scale_note = drawing.set_regret_scale(
        axes, "x", rows[["difference", "difference_low", "difference_high"]].to_numpy(float)
    )
    caption = (
        f"Each row is compared with {leader} on the same trials. {_SIMULTANEOUS_NOTE} More replicates narrow them. "
        f"A hollow dot is significantly worse than the leader, and a filled one is not.{scale_note}"
    )
    if len(rows) < len(differences):
        caption += f" {len(rows)} of {len(differences):,} are shown."
    return Chart("differences", "Is the lead significant?", caption, figure)


def _build_leaderboard_table(leaderboard: Leaderboard, baselines: pd.DataFrame) -> Table:
    rows = pd.concat([leaderboard.selectors, baselines.assign(aside=None)], ignore_index=True)
    has_ranks = len(leaderboard.scenarios) > 1 and rows["mean_rank"].notna().any()
    columns = build_selector_columns(rows) + [make_number_column("Mean rank", rows, "mean_rank")] * int(has_ranks)
    columns = drop_empty_columns(*columns, make_text_column("Cannot lead", rows["aside"]))
    caption = f"{_DEFINITIONS}{' Brackets are 95% intervals.' * _has_intervals(rows)} {_describe_baselines(baselines)}"
    if has_ranks:
        caption += " Mean rank is over the scenarios, by scaled regret among the contenders (1 is best)."
    return Table("The leaderboard", caption + _describe_weighting(leaderboard), columns, "leaderboard")


def _build_differences_table(rows: pd.DataFrame, leader: str) -> Table:
    columns = [
        make_text_column("Metric", rows["name"]),
        make_number_column("Behind the leader", rows, "difference", ".3f"),
        make_text_column("Significantly worse", np.where(rows["told_apart"], "yes", "no")),
    ]
    caption = f"Scaled regret minus that of {leader}, on the same trials. {_SIMULTANEOUS_NOTE}"
    return Table("Differences from the leader", caption, columns, "differences", collapsed=True)


def _describe_baselines(baselines: pd.DataFrame) -> str:
    sentence = "Random choice is the mean over all candidates."
    if BEST_FIXED in set(baselines["name"]):
        sentence += f" The best fixed candidate, {baselines['candidate'].iloc[-1]}, is chosen in hindsight."
    return sentence


def _has_intervals(rows: pd.DataFrame) -> bool:
    return bool(rows[[f"{key}_low" for key in STATISTICS]].notna().any(axis=None))


def _describe_weighting(leaderboard: Leaderboard) -> str:
    count = len(leaderboard.scenarios)
    return f" The {count} scenarios are weighted equally." if count > 1 else ""


def build_objectives_section(leaderboards: list[Leaderboard]) -> Iterator[Block]:
    """Yield each selector's scaled regret under each objective, as a heatmap and a table."""
    names = list(dict.fromkeys(label for leaderboard in leaderboards for label in leaderboard.selectors["label"]))
    rows = {item.objective.label: item.selectors.set_index("label").reindex(names) for item in leaderboards}
    cells = pd.DataFrame({label: frame["scaled_regret"] for label, frame in rows.items()})
    if len(leaderboards) < 2 or cells.isna().all(axis=None):
        return
    title = "Scaled regret under each objective"
    caption = "The selections are the same under every objective, and only the measure of their quality differs."
    caption += _describe_weighting(leaderboards[0]) + format_dagger_note(names)
    shown = keep_pinned_rows(pd.concat(item.selectors for item in leaderboards).drop_duplicates("label"), MAX_ROWS)
    plotted = cells.loc[shown["label"]].iloc[:, :_MAX_COLUMNS].rename_axis(index="metric", columns="objective")
    notes = " Paler is better." + " Gray cells are undefined." * bool(plotted.isna().any(axis=None))
    notes += " The table has the rows and columns that are not shown." * (plotted.shape != cells.shape)
    plotted = plotted.T if len(plotted) <= _MAX_SCENARIO_COLUMNS else plotted  # long names go in rows
    yield Chart("objectives", title, caption + notes, drawing.plot_heatmap(plotted, "scaled regret", (0, 1)))
    columns = [make_number_column(label, frame, "scaled_regret") for label, frame in rows.items()]
    caption += " Brackets are 95% intervals." * any(map(_has_intervals, rows.values()))
    yield Table(title, caption, [make_text_column("Metric", names), *columns], "objectives")


def build_robustness_section(leaderboard: Leaderboard) -> Iterator[Block]:
    """Yield scaled regret by scenario, against swept numbers, and by trial."""
    yield from _build_scenario_blocks(leaderboard)
    yield from _plot_sweeps(leaderboard)
    yield from _plot_trial_regrets(leaderboard)


def _build_scenario_blocks(leaderboard: Leaderboard) -> Iterator[Block]:
    """Yield each selector's scaled regret in each scenario, as a heatmap and a table."""
    summary = leaderboard.summary
    if len(leaderboard.scenarios) < 2 or summary["scaled_regret"].isna().all():
        return
    names = keep_pinned_rows(leaderboard.selectors, _MAX_COLUMNS)["label"]
    cells = summary.pivot(index="data", columns="label", values="scaled_regret").reindex(leaderboard.scenarios)[names]
    caption = (
        "Pale cells have low regret, and the darkest are no better than the median candidate. A scenario that is dark "
        "throughout is hard for every metric, and a lone dark cell is a weakness of one metric."
    ) + format_dagger_note(names)
    if cells.isna().any(axis=None):
        caption += " Gray cells are undefined."
    if len(names) < len(leaderboard.selectors):
        caption += f" {len(names)} of {len(leaderboard.selectors):,} selectors are shown."
    if len(cells) > MAX_ROWS:
        caption += f" The hardest {MAX_ROWS} of {len(cells):,} scenarios are shown."
        cells = cells[cells.index.isin(cells.mean(axis=1).nlargest(MAX_ROWS).index)]
    if len(cells) <= _MAX_SCENARIO_COLUMNS < len(names):  # long lists go in rows
        cells = cells.T
    figure = drawing.plot_heatmap(cells.rename_axis(index=None, columns=None), "scaled regret", (0, 1))
    yield Chart("scenarios", "Scaled regret in each scenario", caption, figure)
    yield _build_matrix(leaderboard)
    rows = summary.sort_values("data", key=lambda data: data.map(leaderboard.scenarios.index), kind="stable")
    columns = [make_text_column("Scenario", rows["data"]), *build_selector_columns(rows)]
    columns = drop_empty_columns(*columns, make_number_column("Trials", rows, "trials", ",.0f"))
    yield Table("Each metric in each scenario", "Brackets are 95% intervals.", columns, "scenarios", collapsed=True)


def _build_matrix(leaderboard: Leaderboard) -> Table:
    """Tabulate scaled regret with a row for each selector and baseline, and a column for each scenario."""
    baselines = leaderboard.study.table("baselines")
    rows = pd.concat([leaderboard.selectors, leaderboard.summary, baselines.assign(label=baselines["baseline"])])
    caption = "0 is always selecting the best candidate, and 1 the median one. Overall weights the scenarios equally. "
    caption += _describe_baselines(leaderboard.baselines) + format_dagger_note(leaderboard.selectors["label"])
    return build_matrix_table(rows, leaderboard.scenarios, caption, "matrix")


def _plot_trial_regrets(leaderboard: Leaderboard) -> Iterator[Block]:
    """Plot the distribution of each selector's scaled regret over trials."""
    trials = leaderboard.trials.dropna(subset="scaled_regret")
    shown = keep_pinned_rows(trials.drop_duplicates("label"), drawing.count_fitting_rows(trials["label"].unique()))
    groups = list(trials[trials["label"].isin(shown["label"])].groupby("label", sort=False))
    max_trial_count = max((len(rows) for _, rows in groups), default=0)
    if max_trial_count < 2:
        return
    regrets = [rows["scaled_regret"].to_numpy() for _, rows in groups]
    colors = [rows["color"].iloc[0] for _, rows in groups]
    positions = np.arange(len(groups))
    figure, (axes,) = drawing.create_row_figure(name for name, _ in groups)
    if max_trial_count <= _MAX_DOTS:
        heights = [position + np.linspace(-0.28, 0.28, len(values)) for position, values in enumerate(regrets)]
        dot_colors = [color for color, values in zip(colors, regrets, strict=True) for _ in values]
        axes.scatter(
            np.concatenate(regrets), np.concatenate(heights), 14, dot_colors, alpha=0.75, linewidths=0, zorder=3
        )
        caption = "Each dot is one trial, and the black tick is their mean."
    else:
        minimum, low, high, percentile_95, worst = np.array(
            [np.quantile(values, [0, 0.25, 0.75, 0.95, 1]) for values in regrets]
        ).T
        axes.hlines(positions, minimum, percentile_95, colors=colors, linewidth=1)
        axes.hlines(positions, low, high, colors=colors, linewidth=6)
        axes.scatter(worst, positions, 16, colors, marker="x", linewidths=1, zorder=3)
        caption = (
            "The bar holds the middle half of the trials, the line runs from the best to the 95th percentile, the "
            "cross is the worst, and the black tick is the mean."
        )
    axes.scatter([values.mean() for values in regrets], positions, 110, BLACK, marker="|", linewidths=1.2, zorder=4)
    drawing.add_reference_line(axes, 0)
    drawing.add_reference_line(axes, 1, dashed=True)
    axes.set_xlabel("scaled regret in one trial (0: the best candidate, 1: a typical median one)")
    caption += " A long tail to the right is a metric that is usually right but sometimes has high regret."
    caption += drawing.set_regret_scale(axes, "x", np.concatenate(regrets))
    caption += format_dagger_note(label for label, _ in groups)
    if len(groups) < trials["name"].nunique():
        caption += f" {len(groups)} of {trials['name'].nunique():,} selectors are shown."
    yield Chart("spread", "Regret from trial to trial", caption, figure)


def _plot_sweeps(leaderboard: Leaderboard) -> Iterator[Block]:
    """Plot scaled regret against each number that the scenarios or the selectors sweep."""
    for key in get_swept_numeric_keys(leaderboard.summary, ("data", "split"))[:_MAX_SWEPT_KEYS]:
        rows = leaderboard.summary.dropna(subset=[key, "scaled_regret"])
        rows = rows.assign(
            line=rows["label"], panel=rows["data"].map(lambda label, key=key: _remove_parameter(label, key))
        )
        yield from _plot_sweep(rows, key)
    for key in get_swept_numeric_keys(leaderboard.selectors, SELECTOR)[:_MAX_SWEPT_KEYS]:
        rows = leaderboard.selectors.dropna(subset=[key, "scaled_regret"])
        yield from _plot_sweep(
            rows.assign(line=[_remove_parameter(name, key) for name in rows["label"]], panel=""), key
        )


def _remove_parameter(label: str, key: str) -> str:
    """Remove the swept parameter ``key`` from ``label``."""
    parameter = re.escape(key if key.startswith("split.") else key.partition(".")[2])
    return re.sub(rf"(?<=[(,]){parameter}=[^,()]*,?", "", label).replace(",)", ")").replace("()", "")


def _plot_sweep(rows: pd.DataFrame, key: str) -> Iterator[Chart]:
    rows = rows[rows.groupby(["panel", "line"])[key].transform("nunique") > 1]
    if rows.empty:
        return
    names = list(rows["line"].unique())
    caption = "Each line is a metric, and lower is better. 0 is the best candidate, and 1 the median one."
    if len(names) > _MAX_LINES:
        lines = rows.drop_duplicates("line")
        lines = lines.sort_values("is_pinned", ascending=False, kind="stable").drop_duplicates("metric").sort_index()
        count, names = len(names), list(keep_pinned_rows(lines, _MAX_LINES)["line"])
        caption += f" Of {count:,} lines, those of {len(names)} metrics are shown." * (len(names) < count)
        rows = rows[rows["line"].isin(names)]
    caption += format_dagger_note(names)
    colors = list(rows.drop_duplicates("line").set_index("line")["color"][names])
    if rows["panel"].nunique() > _MAX_PANELS:
        # Only settings that have every value, or a line would mix the number's effect with a change of scenarios.
        values = rows.groupby(["panel", "line"])[key].transform("nunique")
        rows = rows[values == values.max()]
        title = f"mean over {rows['panel'].nunique()} settings"
        rows = rows.groupby(["line", key], sort=False)["scaled_regret"].mean().reset_index()
        rows = rows.assign(panel=title, scaled_regret_low=np.nan, scaled_regret_high=np.nan)
    if rows["scaled_regret_low"].notna().any():
        caption += " Bars are 95% intervals."

    groups = list(rows.groupby("panel"))
    columns = 2 if len(groups) == 4 else min(len(groups), 3)
    titles = [wrap_label(str(title), 72 // columns) for title, _ in groups]
    figure = drawing.create_figure(
        -(-len(groups) // columns) * (1.9 + 0.14 * drawing.measure_labels(titles)[1]), 4.6 if columns == 1 else 6.5
    )
    all_axes, handles = drawing.add_panels(figure, len(groups), columns, sharey=True), {}
    for index, (axes, title, (_, panel)) in enumerate(zip(all_axes, titles, groups, strict=True)):
        axes.set(title=title, ylabel="" if index % columns else "scaled regret")
        drawing.set_sweep_axis(axes, key, panel[key])
        for name, points in panel.sort_values(key).groupby("line", sort=False):
            color = colors[line_index := names.index(name)]
            line_style: dict = {
                "marker": MARKERS[line_index % len(MARKERS)],
                "linestyle": _LINE_STYLES[colors[:line_index].count(color) % len(_LINE_STYLES)],
            }
            x = _dodge_points(axes, points[key], panel[key], line_index - (len(names) - 1) / 2)
            (handles[name],) = axes.plot(x, points["scaled_regret"], color=color, **line_style)
            axes.vlines(x, points["scaled_regret_low"], points["scaled_regret_high"], color=color, lw=0.8, alpha=0.6)
        axes.axhline(0, color=GRAY, linewidth=0.7, zorder=1)
    caption += drawing.set_regret_scale(all_axes[0], "y", rows[_REGRET_COLUMNS].to_numpy(float))
    drawing.add_legend(figure, {name: handles[name] for name in names if name in handles})
    yield Chart(f"sweep-{re.sub(r'[^A-Za-z0-9_]', '-', key)[:60]}", f"Scaled regret against {key}", caption, figure)


def _dodge_points(axes: Axes, x: pd.Series, swept: pd.Series, steps: float) -> pd.Series:
    """Offset ``x`` by ``steps``, so that intervals do not overlap."""
    if axes.get_xscale() == "log":
        return x * (swept.max() / swept.min()) ** (0.015 * steps)
    return x + (swept.max() - swept.min()) * 0.015 * steps
