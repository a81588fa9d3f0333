"""Assemble the report's sections, and write ``report.html`` and ``figures/``."""

from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from catebench.config.options import Options
from catebench.errors import UserError, make_unknown_name_error
from catebench.evaluation.leaderboard import get_option_name
from catebench.evaluation.oracle import Objective, get_objectives
from catebench.evaluation.rct.collector import describe_estimate
from catebench.report import candidate_sections, data_sections, files, metric_sections, summary_text, verdict_sections
from catebench.report.baseline_sections import build_baseline_section
from catebench.report.blocks import (
    Block,
    Chart,
    Table,
    format_count,
    format_name_list,
    format_slug,
    make_number_column,
    make_text_column,
)
from catebench.report.drawing import adapt_to_current_style, render_chart, use_report_style
from catebench.report.input_text import build_input_section
from catebench.report.policy_sections import build_policy_section, build_subgroup_section
from catebench.report.policy_text import build_table_summaries
from catebench.report.rct_sections import build_rct_section
from catebench.report.rct_text import RctLeaderboard, build_rct_leaderboards, summarize_rct_findings
from catebench.report.tables import (
    BaselineComparison,
    DisplayOptions,
    Leaderboard,
    compare_selectors,
    get_plugin_summaries,
    group_by_reason,
    require_selectors,
    summarize_warnings,
)
from catebench.report.verdict_text import get_scenarios_without_truth
from catebench.storage.study_directory import StudyResults

_MAX_PLOTTED_SCENARIOS, _MAX_PLOTTED_OBJECTIVES, _MAX_TABLE_ROWS = 3, 4, 1000
_GLOSSARY_GROUPS = {"validity": ("metric", "nuisance", "rule", "data"), "candidates": ("learner", "model")}
_STATUS_CAPTIONS = {
    "failed": ("What failed", "A failed candidate is removed from that trial's pool for every metric."),
    "skipped": ("What was skipped", "These combinations are not applicable, and were not run."),
}


def write_report(
    study: StudyResults,
    directory: Path,
    scenarios: Sequence[str] = (),
    baseline: str | None = None,
    map_charts: Callable[..., Iterable[Block]] = map,
) -> str:
    """Write the report, with figures for ``scenarios``. Return a warning that names any files not overwritten.

    ``map_charts`` replaces ``map``, to render the figures in parallel.
    """
    display = DisplayOptions(baseline)
    leaderboards = [Leaderboard(view, display) for view in study.split_by_objective().values()]
    _require_scenarios(study, scenarios)
    plotted = dict.fromkeys(scenarios or _select_scenarios(study, next(iter(leaderboards), None)))
    with use_report_style():
        trials = [data_sections.FirstTrial(study, name) for name in plotted]
        outline = _build_sections(
            study, leaderboards, _build_comparisons(study, display), build_rct_leaderboards(study, display), trials
        )
        sections = _render_sections(outline, map_charts)
    contents = {files.PAGE: _render_page(study, leaderboards, sections).encode()}
    contents |= files.export_blocks(block for blocks in sections.values() for block in blocks)
    if not (conflicts := files.replace_report(directory, contents)):
        return ""
    names = format_name_list(conflicts)
    return f"Did not overwrite edited or unrecognized files in {directory}: {names}. Move them, then run --report."


def build_figure(
    study: StudyResults, name: str, display: DisplayOptions, objective: str | None, scenario: str | None
) -> Figure:
    """Build the report's figure ``name`` under the current rcParams. The defaults are those of `plot`."""
    require_selectors(study, display.metrics)
    if name.endswith("baseline") and display.baseline is None:
        raise UserError(f"The figure {name!r} needs a baseline. Pass one, as in baseline='dr'.")
    _require_scenarios(study, [] if scenario is None else [scenario])
    labels = list(study.table("objectives")["objective"])
    if (objective := labels[0] if objective is None else objective) not in labels:
        raise make_unknown_name_error("objective of this study", objective, labels)
    views = study.split_by_objective().items()
    leaderboards = [Leaderboard(view, display) for key, view in views if key.label == objective or name == "objectives"]
    comparisons = _build_comparisons(study, display) if name.endswith("baseline") else []
    comparisons = [item for item in comparisons if item.objective.label == objective]
    rct = [item for item in build_rct_leaderboards(study, display) if item.objective.label == objective]
    rct = [item for item in rct if scenario in (None, item.data)][:1]
    trial = data_sections.FirstTrial(study, scenario or _select_scenarios(study, None)[0])
    available = ["objectives"] * (len(views) > 1)
    for block in chain(*_build_sections(study, leaderboards, comparisons, rct, [trial]).values()):
        if not isinstance(block, Chart):
            continue
        if block.name == name and scenario and trial.format_filename(name) != name and not name.startswith("rct-diff"):
            raise UserError(f"The figure {name!r} covers all scenarios, so it takes no scenario={scenario!r}.")
        if block.name in (name, trial.format_filename(name)):
            return adapt_to_current_style(block.figure)
        available.append(block.name.removesuffix(trial.format_filename("")))
    raise UserError(f"This study has no figure {name!r}. Pass one of: {', '.join(dict.fromkeys(available))}.")


def _render_sections(
    outline: dict[str, Iterable[Block]], map_charts: Callable[..., Iterable[Block]]
) -> dict[str, list[Block]]:
    """Build the sections that have content, and render each chart as soon as it is built."""
    entries: list[tuple[str, Block | None]] = []

    def iter_charts() -> Iterator[Chart]:
        for question, blocks in outline.items():
            for block in blocks:
                entries.append((question, None if isinstance(block, Chart) else block))
                if isinstance(block, Chart):
                    yield block

    rendered = deque(map_charts(render_chart, iter_charts()))
    sections: dict[str, list[Block]] = {}
    for question, entry in entries:
        sections.setdefault(question, []).append(rendered.popleft() if entry is None else entry)
    return sections


def _require_scenarios(study: StudyResults, scenarios: Sequence[str]) -> None:
    labels = list(study.table("candidates")["data"].unique())
    for name in scenarios:
        if name not in labels:
            raise make_unknown_name_error("scenario", name, labels)


def _build_comparisons(study: StudyResults, display: DisplayOptions) -> list[BaselineComparison]:
    """Compare the shown selectors with the baseline of ``display``, if it has one, for each objective."""
    if display.baseline is None:
        return []
    metrics = [*display.metrics, *get_plugin_summaries(study, "metric")] if display.metrics else ()
    rows = compare_selectors(study, display.baseline, metrics)
    return [BaselineComparison(study, objective, rows, display) for objective in get_objectives(study.tables)]


def _select_scenarios(study: StudyResults, leaderboard: Leaderboard | None) -> list[str]:
    """Return all scenarios if there are few, or else the first, the leader's worst, and those without a truth."""
    scenarios = list(study.table("candidates").query("status != 'skipped'")["data"].unique())
    if len(scenarios) <= _MAX_PLOTTED_SCENARIOS:
        return scenarios
    worst = [leaderboard.worst_scenario["data"]] if leaderboard and leaderboard.worst_scenario is not None else []
    return list(dict.fromkeys([scenarios[0], *worst, *get_scenarios_without_truth(study)]))[:_MAX_PLOTTED_SCENARIOS]


def _build_sections(
    study: StudyResults,
    leaderboards: list[Leaderboard],
    comparisons: list[BaselineComparison],
    rct_leaderboards: list[RctLeaderboard],
    trials: list[data_sections.FirstTrial],
) -> dict[str, Iterable[Block]]:
    def repeat_section(build: Callable[..., Iterable[Block]], *arguments: object) -> Iterator[Block]:
        """Build a section for each objective. With several, each title and file name gets its objective's."""
        for number, leaderboard in enumerate(leaderboards[:_MAX_PLOTTED_OBJECTIVES], start=1):
            objective = leaderboard.objective
            for block in build(leaderboard, *arguments):
                if len(leaderboards) > 1 and isinstance(block, Chart | Table):
                    name = block.name and _format_objective_filename(block.name, number, objective)
                    block = replace(block, name=name, title=f"{block.title} (by {objective.title})")
                yield block

    def iter_comparison_blocks() -> Iterator[Block]:
        for number, comparison in enumerate(comparisons, start=1):
            for block in build_baseline_section(comparison):
                if len(comparisons) > 1 and isinstance(block, Chart | Table):
                    block = replace(block, name=_format_objective_filename(block.name, number, comparison.objective))
                yield block

    return {
        "Does any metric beat the baseline?": iter_comparison_blocks(),
        "Does the objective matter?": metric_sections.build_objectives_section(leaderboards),
        "Which metric should I use?": repeat_section(metric_sections.build_leaderboard_section),
        "Where does it fail?": repeat_section(metric_sections.build_robustness_section),
        "Why?": chain(
            repeat_section(candidate_sections.build_explanation_section, trials),
            candidate_sections.build_nuisance_quality_table(study),
        ),
        "Which learner is good?": repeat_section(candidate_sections.build_learner_section),
        "Which metric wins on real outcomes?": build_rct_section(rct_leaderboards),
        "What does targeting gain?": build_policy_section(study, trials),
        "Who responds?": build_subgroup_section(study, trials),
        "Which model should I use?": verdict_sections.build_verdict_section(study, trials),
        "What was read?": build_input_section(study),
        "What do the data look like?": data_sections.build_data_section(study, trials),
        "What did the models learn?": data_sections.build_effects_section(next(iter(leaderboards), None), trials),
        "How did the run go?": _build_run_section(study),
    }


def _format_objective_filename(stem: str, number: int, objective: Objective) -> str:
    return f"{stem}-{number}-{format_slug(objective.label)}".rstrip("-")


def _build_run_section(study: StudyResults) -> Iterator[Block]:
    """Yield the failures, skips, warnings and timings."""
    for status, (title, caption) in _STATUS_CAPTIONS.items():
        if len(rows := group_by_reason(study, status)):
            columns = [make_text_column("Name", rows["names"]), make_number_column("Trials", rows, "trials", ",.0f")]
            yield Table(title, caption, [*columns, make_text_column("Reason", rows["reason"])])
    if not study.table("warnings").empty:
        rows = summarize_warnings(study)
        columns = [make_text_column("Source", rows["sources"]), make_number_column("Count", rows, "count", ",.0f")]
        caption = "Summed over trials, cached fits included. warnings.csv has the counts for each trial and source."
        yield Table("Warnings", caption, [*columns, make_text_column("Message", rows["message"])])
    if (timings := study.table("timings")).empty:
        return
    is_cached = timings["cached"].astype(bool)
    fitted = timings[~is_cached]
    sentence = f"{format_count(len(fitted), 'fit')} took {fitted['seconds'].sum():,.1f} s, summed over workers"
    sentence += f", and {is_cached.sum():,} came from the cache." if is_cached.any() else "."
    if fitted.empty:
        sentence = f"All {format_count(len(timings), 'fit')} came from the cache."
    yield sentence + (" Nothing failed." if study.failures.empty else "")
    if len(fitted):
        rows = fitted.groupby(["fit", "model"], dropna=False)["seconds"].agg(Fits="size", Seconds="sum").reset_index()
        rows["Share"] = rows["Seconds"] / rows["Seconds"].sum()
        rows = rows.sort_values("Seconds", ascending=False, kind="stable")
        specs = {"Fits": ",.0f", "Seconds": ",.2f", "Share": ".0%"}
        columns = [make_text_column("Fit", rows["fit"]), make_text_column("Model", rows["model"])]
        columns += [make_number_column(key, rows, key, spec) for key, spec in specs.items()]
        caption = "A fit that several candidates or metrics share counts once. Cached fits are excluded."
        yield Table("Time spent", caption, columns, collapsed=True)


def _render_page(study: StudyResults, leaderboards: list[Leaderboard], sections: dict[str, list[Block]]) -> str:
    notes = summary_text.list_caveats(study)
    if failure_count := len(study.failures):
        notes.append(f"{format_count(failure_count, 'fit or selection')} failed. See “How did the run go?”")
    if warning_count := int(sum(study.table("warnings").get("count", ()))):
        notes.append(f"The study raised {format_count(warning_count, 'warning')}. See “How did the run go?”")
    if len(leaderboards) > _MAX_PLOTTED_OBJECTIVES:
        notes.append(
            f"The first {_MAX_PLOTTED_OBJECTIVES} of {len(leaderboards):,} objectives have figures of their own. "
            "The CSV files have them all."
        )
    loader = PackageLoader(__package__)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    environment.filters["type_name"] = lambda block: type(block).__name__
    return environment.get_template("report.html").render(
        findings={item.objective: summary_text.list_findings(item) for item in leaderboards[:_MAX_PLOTTED_OBJECTIVES]},
        rct_findings=summarize_rct_findings(study),
        summaries=build_table_summaries(study),
        notes=notes,
        sections=sections,
        scope=summary_text.describe_scope(study),
        glossary=_build_glossary(study),
        record=study.record,
        max_rows=_MAX_TABLE_ROWS,
    )


def _build_glossary(study: StudyResults) -> dict[str, dict[str, str]]:
    """Return the description of each objective, built-in option and plugin in the study, by group."""
    options = Options.discover()
    glossary = {}
    for table_name, groups in _GLOSSARY_GROUPS.items():
        for group in groups:
            names = dict.fromkeys(map(get_option_name, study.table(table_name)[group].dropna().unique()))
            summaries = {name: options.get_summary(group, name) for name in names if name in options.files[group]}
            summaries |= get_plugin_summaries(study, group)
            glossary[group] = {name: summaries[name] for name in names if name in summaries}
    glossary["objective"] = {objective.label: objective.description for objective in study.split_by_objective()}
    for objective in map(describe_estimate, get_objectives(study.tables)) if len(study.table("rct_design")) else ():
        glossary["objective"][objective.title] = objective.description
    return {group: descriptions for group, descriptions in glossary.items() if descriptions}
