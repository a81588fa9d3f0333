"""The section that compares each selector with a baseline that the user named."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from catebench.evaluation.summary import OVERALL, SELECTOR
from catebench.report import drawing
from catebench.report.blocks import (
    MISSING,
    Block,
    Cell,
    Chart,
    Column,
    Table,
    choose_number_format,
    drop_empty_columns,
    format_name_list,
    make_number_column,
    make_text_column,
)
from catebench.report.tables import BaselineComparison, keep_pinned_rows

_KEYS = ["data", *SELECTOR]
_DEFINITIONS = (
    "Regret below 0, or Kendall above 0, is better than the baseline. Brackets are 95% intervals for one comparison. "
    "Each p is two-sided, with Holm's correction over its column. Wins, ties and losses are trials, by regret. "
    "Replicates: the independent seeds that would detect a true difference of 0.1 in scaled regret with 80% power."
)
_RCT_NOTE = " More seeds do not reduce the error of the test rows, so there may be no such number (“none”)."


def build_baseline_section(comparison: BaselineComparison) -> Iterator[Block]:
    """Yield the findings, the figure and the tables of one objective's comparison."""
    for oracle, oracle_rows in comparison.rows.groupby("oracle", sort=False):
        stem, is_overall = "rct-baseline" if oracle == "rct" else "baseline", oracle_rows["scope"] == OVERALL
        scenarios, overall = oracle_rows[~is_overall], oracle_rows[is_overall]
        has_several = scenarios["data"].nunique() > 1
        headline = overall if len(overall) else scenarios
        if len(regrets := _select_regrets(headline)):
            yield _describe_differences(comparison, regrets)
            if regrets["difference_low"].notna().any():
                yield _plot_differences(comparison, regrets, stem)
        yield _build_table(comparison, headline, stem)
        if has_several and len(overall):
            yield _build_table(comparison, scenarios, f"{stem}-scenarios")


def _select_regrets(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of scaled regret, or of regret where ``split=rct`` has only that, lowest difference first."""
    rows = rows[rows["statistic"] == "scaled_regret"] if "scaled_regret" in set(rows["statistic"]) else rows
    rows = rows[rows["statistic"] != "kendall"].sort_values("difference", kind="stable")
    return rows.assign(label=rows["name"] + " on " + rows["data"] if rows["data"].nunique() > 1 else rows["name"])


def _get_unit(regrets: pd.DataFrame) -> str:
    return "regret" if "regret" in set(regrets["statistic"]) else "scaled regret"


def _describe_differences(comparison: BaselineComparison, regrets: pd.DataFrame) -> str:
    subject = f"Against {comparison.baseline}, by {comparison.get_objective_title(regrets)}"
    if regrets["p_value"].isna().all():
        return f"{subject}: nothing is tested, because that needs two independent seeds."
    masks = {
        "significantly better": regrets["told_apart"] & (regrets["difference"] < 0),
        "significantly worse": regrets["told_apart"] & (regrets["difference"] > 0),
        "not significantly different": ~regrets["told_apart"],
    }
    clauses = [
        f"{format_name_list(list(regrets['label'][mask]))} {'is' if mask.sum() == 1 else 'are'} {outcome}"
        for outcome, mask in masks.items()
        if mask.any()
    ]
    return f"{subject}: {'; '.join(clauses)}."


def _plot_differences(comparison: BaselineComparison, regrets: pd.DataFrame, name: str) -> Chart:
    rows, unit = keep_pinned_rows(regrets, drawing.count_fitting_rows(regrets["label"])), _get_unit(regrets)
    figure, (axes,) = drawing.create_row_figure(rows["label"])
    drawing.plot_intervals(axes, rows, "difference", ~rows["told_apart"])
    drawing.add_reference_line(axes, 0)
    axes.set_xlabel(drawing.wrap_label(f"{unit} minus that of {comparison.baseline} (left is better)", 60))
    caption = (
        f"Each row is compared with {comparison.baseline} on the same trials. Lines are 95% intervals for one "
        "comparison. A hollow dot differs significantly after Holm's correction, and a filled one does not."
    )
    if len(rows) < len(regrets):
        caption += f" {len(rows)} of {len(regrets):,} are shown."
    return Chart(name, comparison.format_title("Differences", rows), caption, figure)


def _build_table(comparison: BaselineComparison, rows: pd.DataFrame, name: str) -> Table:
    by_scenario, keys = rows["data"].nunique() > 1, rows.drop_duplicates(_KEYS)[[*_KEYS, "name"]]
    regrets = keys.merge(_select_regrets(rows), how="left")
    kendalls = keys.merge(rows[rows["statistic"] == "kendall"], how="left")
    unit = _get_unit(regrets)
    spec = ".3f" if unit == "scaled regret" else choose_number_format(regrets["difference_high"])
    columns = drop_empty_columns(
        *[make_text_column("Scenario", keys["data"])] * by_scenario,
        make_text_column("Metric", keys["name"]),
        make_number_column(f"{unit.capitalize()} difference", regrets, "difference", spec),
        _make_p_value_column("p", regrets["p_value"]),
        *(
            make_number_column(heading, regrets, key, ".0%")
            for key, heading in {"win_rate": "Wins", "tie_rate": "Ties", "loss_rate": "Losses"}.items()
        ),
        _make_replicate_column(regrets),
        *[make_number_column("Trials", regrets, "trials", ",.0f")] * (regrets["trials"].nunique() > 1),
        make_number_column("Kendall difference", kendalls, "difference", ".3f"),
        _make_p_value_column("p, Kendall", kendalls["p_value"]),
    )
    caption = f"Each metric minus {comparison.baseline}, on the same trials. {_DEFINITIONS}"
    if "rct" in set(rows["oracle"]):
        caption = caption.replace(", or Kendall above 0,", "") + _RCT_NOTE
    title = comparison.format_title("Tests in each scenario" if by_scenario else "Paired tests", rows)
    return Table(title, caption, columns, name, collapsed=name.endswith("scenarios"))


def _make_p_value_column(heading: str, p_values: pd.Series) -> Column:
    cells = [Cell(MISSING) if np.isnan(p) else Cell("<0.001" if p < 0.001 else f"{p:.3f}", p) for p in p_values]
    return Column(heading, cells, numeric=True)


def _make_replicate_column(rows: pd.DataFrame) -> Column:
    cells = make_number_column("", rows, "replicates_needed", ",.0f").cells
    return Column("Replicates", [Cell("none", 1e99) if cell.value == np.inf else cell for cell in cells], numeric=True)
