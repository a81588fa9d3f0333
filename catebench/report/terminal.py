"""Print a study's results as compact tables in a terminal."""

import re

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from catebench.evaluation.leaderboard import get_primary_rows
from catebench.evaluation.oracle import Objective
from catebench.report import tables
from catebench.report.blocks import (
    CONTROL_CHARACTERS,
    Column,
    capitalize_first,
    format_count,
    make_number_column,
    make_text_column,
)
from catebench.report.input_text import describe_inputs, format_data_name
from catebench.report.policy_text import build_table_summaries
from catebench.report.rct_text import RCT_LEGEND, build_rct_leaderboards
from catebench.report.summary_text import describe_leader, list_caveats
from catebench.report.verdict_text import (
    describe_diagnostics,
    describe_verdict,
    get_scenarios_without_truth,
)
from catebench.storage.study_directory import StudyResults
from catebench.study import PEHE

_MAX_SELECTORS, _MAX_CANDIDATES, _MAX_SCENARIOS, _MAX_REASONS, _MAX_WARNING_MESSAGES = 40, 15, 4, 6, 3
_MAX_INPUT_NAMES = 20
_ASCII_NUMBERS = str.maketrans({"−": "-", "–": "-", " ": None})
_LEGEND = (
    "Scaled regret: 0 is always selecting the best candidate, 1 the median one.\n"
    "Kendall, Spearman: correlation with the oracle's ranking by {objective} (1 is perfect).\n"
    "Top-1: how often the best candidate was selected. Brackets are 95% intervals.\n"
)


def print_results(study: StudyResults, console: Console) -> None:
    """Print what was read, the leaderboard, the candidates' errors, verdicts, problems and the output directory."""
    summaries = format_inputs(study.table("inputs"), _MAX_INPUT_NAMES)
    for summary in summaries[:_MAX_SCENARIOS]:
        print_line(console, summary)
    if summaries[_MAX_SCENARIOS:]:
        print_line(console, f"See inputs.csv for {format_count(len(summaries[_MAX_SCENARIOS:]), 'more table')}.\n")
    for objective, view in study.split_by_objective().items():
        if list(study.table("objectives")["objective"]) != [PEHE.label]:
            print_line(console, f"objective={objective.label}. {objective.description}\n", "bold")
        _print_leaderboards(view, objective, console)
        _print_candidates(view, objective, console)
    _print_randomized_trials(study, console)
    for data in get_scenarios_without_truth(study):
        _print_verdict(study, console, data)
    for table in build_table_summaries(study):
        print_line(console, f"{table.title} ({table.scope})", "bold")
        for heading, sentences in table.build_paragraphs().items():
            lines = "".join(f"\n  {re.sub(CONTROL_CHARACTERS, '?', sentence)}" for sentence in sentences)
            print_line(console, heading + lines.replace("−", "-"), "bold" * (heading == "Decision"))
        console.print()
    for line in _list_problems(study):
        print_line(console, line, "yellow")
    for caveat in list_caveats(study):
        print_line(console, caveat)
    if study.folder is not None:
        is_cached = study.table("timings")["cached"].astype(bool)
        fit_count = format_count((~is_cached).sum(), "fit")
        print_line(console, f"Wrote {study.folder} ({fit_count}, {is_cached.sum():,} from the cache)")


def format_inputs(inputs: pd.DataFrame, max_names: int | None = None) -> list[str]:
    """Format one paragraph for each distinct table in ``inputs``, with at most ``max_names`` entries in each list."""
    summaries = describe_inputs(inputs, max_names)
    return ["\n  ".join(re.sub(CONTROL_CHARACTERS, "?", line) for line in lines) + "\n" for lines in summaries]


def print_line(console: Console, text: str, style: str = "") -> None:
    """Print ``text`` without interpreting markup or wrapping it."""
    console.print(_make_plain_text(text, style), soft_wrap=True)


def _make_plain_text(text: str, style: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text), style)


def _print_table(console: Console, title: str, columns: list[Column], max_rows: int) -> None:
    row_count = len(columns[0].cells)
    print_line(console, title + f" (the best {max_rows} of {row_count})" * (row_count > max_rows), "bold")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for index, column in enumerate(columns):
        table.add_column(_make_plain_text(column.heading), justify="right" if index else "left", overflow="fold")
    for name, *cells in zip(*(column.cells[:max_rows] for column in columns), strict=True):
        values = (" ".join(part.translate(_ASCII_NUMBERS) for part in (cell.text, cell.interval)) for cell in cells)
        table.add_row(_make_plain_text(name.text), *(_make_plain_text(value.strip()) for value in values))
    console.print(table)
    console.print()


def _list_problems(study: StudyResults) -> list[str]:
    """Return a line for each reason for a skip or failure, and for each warning message."""
    lines = []
    for status in ("skipped", "failed"):
        reasons = tables.group_by_reason(study, status)
        for names, trial_count, reason in reasons.head(_MAX_REASONS).itertuples(index=False):
            lines.append(f"{status.capitalize()} in {format_count(trial_count, 'trial')}: {names}. {reason}")
        if len(reasons) > _MAX_REASONS:
            lines.append(f"More were {status}: see the reason column of candidates.csv and validity.csv.")
    if not study.table("warnings").empty:
        totals = tables.summarize_warnings(study)
        for message, count, sources in totals.head(_MAX_WARNING_MESSAGES).itertuples(index=False):
            lines.append(f"{format_count(count, 'warning')} from {sources}. {message}")
        if (omitted_count := len(totals) - _MAX_WARNING_MESSAGES) > 0:
            lines.append(f"{format_count(omitted_count, 'more warning message')}: see warnings.csv.")
    return lines


def _print_leaderboards(study: StudyResults, objective: Objective, console: Console) -> None:
    summary, leaderboards = study.table("summary"), {}
    scenario_count = summary["data"].nunique()
    pool_sizes = study.table("candidates").query("status == 'ok'").groupby("data")["candidate"].nunique()
    if scenario_count == 1 or len(summary) <= _MAX_SELECTORS:
        for data, rows in summary.groupby("data", sort=False):
            trial_count = format_count(rows["trials"].max(), "trial")
            name = format_data_name(study, str(data))
            leaderboards[f"{name}: {trial_count}, {format_count(pool_sizes[data], 'candidate')}"] = rows
    if scenario_count > 1:
        leaderboards[f"Overall: {scenario_count} scenarios, weighted equally"] = study.table("overall")
    for title, rows in leaderboards.items():
        rows = tables.rank_selectors(rows, study)
        rows["name"] += (" (" + rows["aside"].astype(object) + ")").fillna("")
        _print_table(console, title, tables.build_selector_columns(rows), _MAX_SELECTORS)
    print_line(console, _LEGEND.format(objective=objective.title), "dim")
    print_line(console, describe_leader(study) + "\n", "bold")


def _print_candidates(study: StudyResults, objective: Objective, console: Console) -> None:
    rows = tables.get_overall_rows(study, "candidate_summary").sort_values("rank", kind="stable").set_index("candidate")
    by_scenario = study.table("candidate_summary").query("scope == 'scenario'")
    scenarios, title = list(by_scenario["data"].unique()), "Candidates, best first"
    if len(scenarios) == 1:
        headings = {objective.column: capitalize_first(objective.title), "ate": "ATE", "true_ate": "True ATE"}
        title += ": means over trials" if rows["trials"].max() > 1 else ""
    elif len(scenarios) <= _MAX_SCENARIOS:
        rows = by_scenario.pivot(index="candidate", columns="data", values=objective.column).loc[rows.index]
        headings, title = {data: data for data in scenarios}, f"{title}: mean {objective.title}"
    else:
        headings = {"rank": "Mean rank", objective.column: f"Mean {objective.title}"}
    # One column at a time, so that a scenario named NAME_low is not read as an interval bound.
    columns = [make_number_column(heading, rows[[key]], key, ".4f") for key, heading in headings.items()]
    _print_table(console, title, [make_text_column("Candidate", rows.index), *columns], _MAX_CANDIDATES)


def _print_randomized_trials(study: StudyResults, console: Console) -> None:
    leaderboards = build_rct_leaderboards(study)
    for leaderboard in leaderboards:
        tables_and_limits = [(leaderboard.build_selector_table(), _MAX_SELECTORS)]
        if len(leaderboards) == 1:
            tables_and_limits.insert(0, (leaderboard.build_candidate_table(), _MAX_CANDIDATES))
        for table, max_rows in tables_and_limits:
            _print_table(console, table.title, table.columns, max_rows)
        headline, *details = leaderboard.list_findings()
        print_line(console, headline, "bold")
        print_line(console, "".join(f"{sentence}\n" for sentence in details))
    if leaderboards:
        print_line(console, "\n".join(RCT_LEGEND) + "\n", "dim")


def _print_verdict(study: StudyResults, console: Console, data: str) -> None:
    rows = get_primary_rows(study.tables, data)
    name = format_data_name(study, data)
    title = f"{name}: {format_count(len(rows), 'candidate')} by the metric {rows['metric'].iloc[0]}, best first"
    print_line(console, f"Verdict on {name}", "bold")
    print_line(console, "\n".join(describe_verdict(study, data)) + "\n")
    _print_table(console, title, tables.build_verdict_columns(rows), _MAX_CANDIDATES)
    print_line(console, "\n".join(describe_diagnostics(study, data)) + "\n")
