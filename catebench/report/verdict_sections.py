"""The section for data without a truth: the verdict's gaps, calibration, targeting and diagnostics."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from catebench.evaluation.leaderboard import get_primary_rows
from catebench.report import drawing
from catebench.report.blocks import (
    Block,
    Bullets,
    Chart,
    Table,
    drop_empty_columns,
    make_number_column,
    make_text_column,
)
from catebench.report.data_sections import FirstTrial, get_leading_candidates
from catebench.report.drawing import BLACK, GRAY, MARKERS, SERIES, wrap_label
from catebench.report.tables import build_verdict_columns
from catebench.report.verdict_text import describe_diagnostics, describe_verdict, get_scenarios_without_truth
from catebench.storage.study_directory import StudyResults

_PRIMER = (
    "A CATE model estimates how much a treatment changes each row's outcome. Nobody knows the true effects, so each "
    "candidate model is scored on rows that it was not fitted on, by a metric that is a proxy for its error. A "
    "constant effect, the same for every row, is the baseline to beat."
)
_SELECTION_NOTE = (
    "These are the best candidates that predict more than a constant. The intervals ignore that choice and the noise "
    "of fitting, so rely on the verdict."
)


def build_verdict_section(study: StudyResults, trials: list[FirstTrial]) -> Iterator[Block]:
    """Yield the verdict and diagnostics of each scenario without a truth, with figures for those in ``trials``."""
    plotted = {trial.data: trial for trial in trials}
    if scenarios := get_scenarios_without_truth(study):
        yield _PRIMER
    for data in scenarios:
        trial, rows = plotted.get(data) or FirstTrial(study, data), get_primary_rows(study.tables, data)
        yield Bullets(trial.format_title("The verdict"), describe_verdict(study, data))
        if data in plotted and rows["gap"].count() > 1:
            yield _plot_gaps(trial, rows)
        yield _build_verdict_table(trial, rows)
        if data in plotted:
            yield from _plot_calibration(trial)
            yield from _plot_targeting(trial)
        yield Bullets(trial.format_title("Diagnostics and assumptions"), describe_diagnostics(study, data))


def _plot_gaps(trial: FirstTrial, ranked: pd.DataFrame) -> Chart:
    ranked = ranked.dropna(subset="gap")
    ranked = ranked[ranked["note"].isna()] if ranked["note"].isna().any() else ranked
    rows, metric = ranked.head(drawing.count_fitting_rows(ranked["candidate"])), ranked["metric"].iloc[0]
    could_be_best = ~rows["could_be_best"].eq(False)
    figure, (axes,) = drawing.create_row_figure(rows["candidate"])
    drawing.plot_intervals(axes, rows.assign(color=np.where(could_be_best, SERIES[0], GRAY)), "gap", could_be_best)
    drawing.add_reference_line(axes, 0)
    axes.set_xlabel(wrap_label(f"gap to the best by {metric} (lower is better)", 60))
    if rows["gap_low"].notna().any():
        caption = (
            "Each dot is how much worse a candidate scores than the leader. Each end of its line is a 95% bound on its "
            "gap to the truly best candidate, which may not be the leader. A filled dot's line reaches 0, so it could "
            "be the best. A hollow one is significantly worse."
        )
    else:
        caption = "How much worse each candidate scores than the best score. This metric has no valid intervals."
    if len(rows) < len(ranked):
        caption += f" The best {len(rows)} of {len(ranked):,} candidates are shown."
    return trial.make_chart("verdict", "Which candidates could be the best", caption, figure)


def _build_verdict_table(trial: FirstTrial, rows: pd.DataFrame) -> Table:
    columns = drop_empty_columns(
        *build_verdict_columns(rows),
        make_text_column("Beats a constant", rows["beats_constant"].map({True: "yes", False: "no"})),
        make_number_column("Calibration slope", rows, "slope"),
        make_text_column("Note", rows["note"]),
    )
    caption = f"Scores by the metric {rows['metric'].iloc[0]}, on held-out rows."
    if rows["gap_low"].notna().any():
        caption += (
            " Each end of the gap's bracket is a 95% bound. A calibration slope of 1 is ideal: near 0, "
            "the differences that a candidate predicts do not show in the data."
        )
    return Table(
        trial.format_title("The candidates"),
        caption,
        columns,
        trial.format_filename("verdict"),
        collapsed=len(rows) > 6,
    )


def _plot_calibration(trial: FirstTrial) -> Iterator[Chart]:
    if not (candidates := get_leading_candidates(trial)) or trial.get_view("intervals/calibration").empty:
        return
    titles = [wrap_label(name, 22) for name in candidates]
    figure = drawing.create_figure(
        2.1 + 0.14 * drawing.measure_labels(titles)[1], min(6.5, 0.9 + 2.3 * len(candidates))
    )
    all_axes = figure.subplots(1, len(candidates), sharex=True, sharey=True, squeeze=False)[0]
    for index, (axes, name) in enumerate(zip(all_axes, candidates, strict=True)):
        rows = trial.get_view("intervals/calibration", candidate=name)
        half_width = rows["half_width"]
        axes.vlines(
            rows["predicted"], rows["observed"] - half_width, rows["observed"] + half_width, color=SERIES[index], lw=1
        )
        axes.plot(rows["predicted"], rows["observed"], MARKERS[index], color=SERIES[index])
        center = rows["predicted"].mean()
        axes.axline((center, center), slope=1, color=BLACK, linestyle=(0, (4, 2)), linewidth=0.9)
        axes.set(title=titles[index], xlabel="predicted effect", xmargin=0.12)
        axes.locator_params(axis="x", nbins=4)
    all_axes[0].set_ylabel(wrap_label(f"observed effect on {trial.names['outcome']}", 26))
    caption = (
        f"Groups by predicted effect of {trial.describe_held_out_rows()}. Each group's "
        "observed effect is a doubly robust estimate, with a 95% interval. A calibrated model follows the dashed "
        f"line, and flat dots are a model whose differences do not show. {_SELECTION_NOTE}"
    )
    yield trial.make_chart("calibration", "Calibration of the predicted effects", caption, figure)


def _plot_targeting(trial: FirstTrial) -> Iterator[Chart]:
    curves = {name: trial.get_view("intervals/targeting", candidate=name) for name in get_leading_candidates(trial)}
    if not any(len(rows) > 1 for rows in curves.values()):
        return
    figure = drawing.create_figure(2.4)
    toc, qini = figure.subplots(1, 2)
    handles: dict[str, object] = {}
    for index, (name, rows) in enumerate(curves.items()):
        share, half_width = rows["share"], rows["half_width"]
        for axes, scale in ((toc, 1), (qini, share)):
            origin = [0.0] * (axes is qini)
            x, y, margin = (np.array([*origin, *values]) for values in (share, scale * rows["toc"], scale * half_width))
            if not handles:
                axes.fill_between(x, y - margin, y + margin, color=SERIES[index], alpha=0.15, linewidth=0)
            (line,) = axes.plot(x, y, color=SERIES[index], marker=MARKERS[index], markersize=2.5, zorder=3 - index / 9)
        handles[name] = line
    for axes, title, label in ((toc, "TOC", "effect above the average"), (qini, "Qini", "effect above random ranking")):
        axes.axhline(0, color=BLACK, linestyle=(0, (4, 2)), linewidth=0.9)
        axes.set(title=title, xlabel="share treated, highest predictions first", ylabel=label, xlim=(0, 1.02))
        axes.xaxis.set_major_formatter("{x:.0%}")
    drawing.add_legend(figure, handles)
    caption = (
        "TOC is the effect in the rows with the highest predictions, less the average effect, and Qini is that times "
        f"their share. Both are in units of {trial.names['outcome']}. A curve above the dashed line finds the "
        f"rows with the highest effects, whether or not a higher outcome is better. Shading is a 95% interval at "
        f"each point for {next(iter(handles))}, on {trial.describe_held_out_rows()}. {_SELECTION_NOTE}"
    )
    yield trial.make_chart("targeting", "Ranking by the predicted effect", caption, figure)
