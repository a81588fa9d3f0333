"""The report's section on ``split=rct`` scenarios."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import pandas as pd

from catebench.report import drawing
from catebench.report.blocks import Block, Bullets, Chart, Table, build_matrix_table
from catebench.report.rct_text import RctLeaderboard
from catebench.report.tables import keep_pinned_rows

_MAX_CHARTS = 6


def build_rct_section(leaderboards: list[RctLeaderboard]) -> Iterator[Block]:
    """Yield the findings, the paired differences and the tables of each of ``leaderboards``."""
    by_objective = groupby(leaderboards, attrgetter("objective"))
    for number, (_, group) in enumerate(by_objective, start=1):
        if (overall := next(group)).data is None:
            yield _build_matrix(overall, list(group), "rct-matrix" + f"-{number}" * (number > 1))
    for index, leaderboard in enumerate(leaderboards):
        suffix = f"-{index + 1}" * (len(leaderboards) > 1)
        if len(leaderboards) > 1:  # a single one is stated in full at the top of the page
            yield Bullets(leaderboard.title, leaderboard.list_findings())
        if index < _MAX_CHARTS and len(leaderboard.contenders) > 1 and not leaderboard.is_set_apart:
            yield _plot_differences(leaderboard, f"rct-differences{suffix}")
        yield replace(leaderboard.build_selector_table(), name=f"rct-metrics{suffix}")
        if leaderboard.data is not None:
            yield replace(leaderboard.build_candidate_table(), name=f"rct-candidates{suffix}")


def _build_matrix(overall: RctLeaderboard, scenarios: list[RctLeaderboard], name: str) -> Table:
    rows = pd.concat([item.selectors for item in (overall, *scenarios)])
    caption = (
        "Estimated on the test rows. 0 is the best candidate, and 1 the median one. A scenario "
        "whose test rows cannot rank the pool is empty, and Overall omits it."
    )
    table = build_matrix_table(rows.assign(label=rows["name"]), list(overall.design["data"]), caption, name)
    return replace(table, title=f"{table.title} (by {overall.objective.title})", collapsed=False)


def _plot_differences(leaderboard: RctLeaderboard, name: str) -> Chart:
    contenders = leaderboard.contenders
    rows = leaderboard.display.filter_rows(contenders.assign(is_pinned=[True, *contenders["is_pinned"].iloc[1:]]))
    rows = keep_pinned_rows(rows, drawing.count_fitting_rows(rows["name"])).assign(color=drawing.BLACK)
    leader = rows["name"].iloc[0]
    figure, (axes,) = drawing.create_row_figure(rows["name"])
    drawing.plot_intervals(axes, rows, "difference", ~rows["told_apart"])
    drawing.add_reference_line(axes, 0)
    axes.set_xlabel(drawing.wrap_label(f"shortfall against {leader}, in {leaderboard.unit}", 60))
    caption = (
        f"Each row is compared with {leader} on the same trials and test rows. The 95% intervals hold for all pairs at "
        "once. More replicates do not remove the test rows' own error. A hollow dot is significantly worse than the "
        "leader, and a filled one is not."
    )
    if len(rows) < len(contenders):
        caption += f" {len(rows)} of {len(contenders):,} are shown."
    return Chart(name, f"{leaderboard.title}: paired differences", caption, figure)
