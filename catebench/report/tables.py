"""The stored tables arranged for display, shared by the terminal and the HTML page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from catebench.config.record import get_section
from catebench.errors import UserError, make_unknown_name_error
from catebench.evaluation.baseline_comparison import DEFAULT_DIFFERENCE, compare_with_baseline
from catebench.evaluation.leaderboard import BEST_FIXED, TRIAL, get_option_name
from catebench.evaluation.oracle import Objective, get_objectives
from catebench.evaluation.rct.collector import describe_estimate
from catebench.evaluation.summary import OVERALL, SELECTOR
from catebench.report.blocks import Column, choose_number_format, format_name_list, make_number_column, make_text_column
from catebench.storage.study_directory import StudyResults
from catebench.study import NO_NUISANCE

STATISTICS = {"scaled_regret": "Scaled regret", "kendall": "Kendall", "spearman": "Spearman", "top1": "Top-1"}
# Okabe and Ito's color-blind-safe palette, without its yellow.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9")
_RESERVED_COLORS = dict(zip(("dr", "r", "plugin_t", "recommended"), PALETTE, strict=False))
_FALLBACK_COLOR, _BASELINE_COLOR = "#6e6e6e", "#a0a0a0"


@dataclass(frozen=True)
class DisplayOptions:
    """The user's choice of a ``baseline`` selector and of ``metrics`` to show. By default all are shown."""

    baseline: str | None = None
    metrics: Sequence[str] = ()

    def mark_rows(self, rows: pd.DataFrame, study: StudyResults) -> pd.DataFrame:
        """Add ``is_pinned`` to the selectors in ``rows``: whether a figure must draw them however many there are."""
        names = [*self.metrics, *get_plugin_summaries(study, "metric")]
        is_pinned = match_selectors(rows, study, names)
        if self.baseline is not None:
            is_pinned |= (rows[SELECTOR] == list(find_baseline(study, self.baseline))).all(axis=1)
        return rows.assign(is_pinned=is_pinned)

    def filter_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the marked ``rows`` that are shown."""
        return rows[rows["is_pinned"]] if self.metrics else rows


class Leaderboard:
    """The tables of one ``objective``, in rank order, with each selector's ``name``, ``label`` and ``color``.

    ``selectors`` is from ``overall``, ``differences`` from ``comparisons`` (leader first) and ``trials`` from
    ``regrets``. ``leader`` and ``worst_scenario`` are the leader's rows of ``selectors`` and ``summary``, or None.
    ``display`` filters the rows, but does not change the leader.
    """

    def __init__(self, study: StudyResults, display: DisplayOptions | None = None) -> None:
        self.study, display = study, display or DisplayOptions()
        (self.objective,) = get_objectives(study.tables)
        rows = display.mark_rows(rank_selectors(study.table("overall"), study), study)
        rows["label"] = rows["name"].where(~rows["is_excluded"], rows["name"] + " †")
        self.selectors = rows.assign(color=rows["metric"].map(_assign_colors(rows))).reset_index(drop=True)
        self.scenarios = list(study.table("summary")["data"].unique())
        self.summary = self.add_labels(study.table("summary").query("trials > 0"))
        self.trials = self.add_labels(study.table("regrets"))
        comparisons = self.add_labels(get_overall_rows(study, "comparisons"))
        self.differences = comparisons.sort_values(["leads", "difference"], ascending=[False, True])
        rows = get_overall_rows(study, "baselines")
        labels = rows["baseline"].replace({BEST_FIXED: "best fixed, in hindsight"})
        self.baselines = rows.assign(name=rows["baseline"], label=labels, color=_BASELINE_COLOR, is_excluded=True)
        self.leader: pd.Series | None = None
        self.worst_scenario: pd.Series | None = None
        if len(self.differences):
            name = self.differences["name"].iloc[0]
            self.leader = self.selectors[self.selectors["name"] == name].iloc[0]
            self.worst_scenario = self.summary.loc[self.summary["scaled_regret"][self.summary["name"] == name].idxmax()]
        self.selectors, self.summary, self.trials = map(
            display.filter_rows, (self.selectors, self.summary, self.trials)
        )
        self.differences = pd.concat([self.differences.iloc[:1], display.filter_rows(self.differences.iloc[1:])])

    def add_labels(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Add each selector's ``name``, ``label`` and ``color`` to ``rows``, and sort them in rank order."""
        return self.selectors[[*SELECTOR, "name", "label", "color", "is_pinned"]].merge(rows, on=SELECTOR)


class BaselineComparison:
    """One objective's ``rows`` of `compare_selectors`, with each selector's ``name`` and ``color``."""

    def __init__(self, study: StudyResults, objective: Objective, rows: pd.DataFrame, display: DisplayOptions) -> None:
        self.objective, self.baseline = objective, display.baseline
        self._has_several_objectives = len(study.table("objectives")) > 1
        rows = display.mark_rows(rows[rows["objective"] == objective.label], study)
        view = study.split_by_objective().get(objective)
        colors = Leaderboard(view, display).selectors.groupby("metric")["color"].first() if view else {}
        rows = rows.assign(name=format_selector_names(rows, study), data=rows["data"].astype(object))
        self.rows = rows.assign(color=[colors.get(metric, _FALLBACK_COLOR) for metric in rows["metric"]])

    def get_objective_title(self, rows: pd.DataFrame) -> str:
        """Return the objective's title, as the oracle of ``rows`` measures it."""
        return (describe_estimate(self.objective) if "rct" in set(rows["oracle"]) else self.objective).title

    def format_title(self, subject: str, rows: pd.DataFrame) -> str:
        """Append the baseline to ``subject``, and the objective if the study has several."""
        objective = f" (by {self.get_objective_title(rows)})" * self._has_several_objectives
        return f"{subject} against {self.baseline}{objective}"


def compare_selectors(
    study: StudyResults, baseline: str, metrics: Sequence[str] = (), difference: float = DEFAULT_DIFFERENCE
) -> pd.DataFrame:
    """Resolve the names in ``baseline`` and ``metrics``, and test those selectors, or else every contender."""
    require_selectors(study, metrics)
    labels, validity = find_baseline(study, baseline), study.table("validity")
    is_chosen = match_selectors(validity, study, metrics) if metrics else validity["aside"].isna()
    is_chosen = is_chosen.groupby([validity[key] for key in SELECTOR], sort=False).all()
    selectors = [selector for selector in is_chosen.index[is_chosen] if selector != labels]
    if not study.split_by_objective() and study.table("rct_design").empty:
        raise UserError(
            f"baseline={baseline!r} needs regrets, and this study has none. Use data with a true effect or split=rct; "
            "on other tables, the verdict compares the candidates."
        )
    if len(estimates := study.table("rct_summary")):
        for selector in (labels, *selectors):
            reasons = estimates.loc[(estimates[SELECTOR] == list(selector)).all(axis=1), "aside"].dropna()
            if (metrics or selector == labels) and len(reasons := reasons[reasons != "some scenarios only"]):
                raise UserError(
                    f"split=rct stores differences between contenders only, and {selector[0]!r} is not one "
                    f"({reasons.iloc[0]}). Name another metric, or see its own regret in rct_summary.csv."
                )
    if (rows := compare_with_baseline(study.tables, labels, selectors, difference)).empty:
        raise UserError(f"No other contender scored the same trials as baseline={baseline!r}. Add one to `metric`.")
    return rows


def match_selectors(rows: pd.DataFrame, study: StudyResults, names: Sequence[str]) -> pd.Series:
    """Mark the ``rows`` whose selector name, metric label or metric option is in ``names``."""
    options = rows["metric"].map(get_option_name)
    return format_selector_names(rows, study).isin(names) | rows["metric"].isin(names) | options.isin(names)


def require_selectors(study: StudyResults, names: Sequence[str]) -> None:
    """Raise `UserError` unless each of ``names`` matches a selector of ``study``."""
    rows = study.table("validity").drop_duplicates(SELECTOR)
    for name in names:
        if not match_selectors(rows, study, [name]).any():
            raise make_unknown_name_error("metric of this study", name, list(format_selector_names(rows, study)))


def find_baseline(study: StudyResults, name: str) -> tuple[str, str, str]:
    """Return the labels of the one selector that ``name`` matches."""
    require_selectors(study, [name])
    rows = study.table("validity").drop_duplicates(SELECTOR)
    rows = rows[match_selectors(rows, study, [name])]
    if len(rows) > 1:
        names = ", ".join(format_selector_names(rows, study))
        raise UserError(f"baseline={name!r} matches {len(rows)} selectors. Pass one of: {names}.")
    return tuple(rows[SELECTOR].iloc[0])


def get_plugin_summaries(study: StudyResults, group: str) -> dict[str, str]:
    """Return, from the stored records, the description of each option of ``group`` that a plugin implements."""
    summaries = {}
    for source in study.sources or (study,):
        plugins, options = get_section(source.record, "plugins"), get_section(source.record, "options")
        for option in (bodies := get_section(options, group)):
            if plugin := get_section(plugins, f"{group}/{get_section(bodies, option).get('name', option)}"):
                summaries[option] = f"{plugin.get('summary', '')} From the plugin {plugin.get('module')}.".strip()
    return summaries


def keep_pinned_rows(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return the pinned ``rows`` and the first of the others, in order: ``count`` in all, unless more are pinned."""
    is_pinned = rows["is_pinned"]
    return rows[is_pinned | ((~is_pinned).cumsum() <= count - is_pinned.sum())]


def get_overall_rows(study: StudyResults, table_name: str) -> pd.DataFrame:
    table = study.table(table_name)
    return table[table["scope"] == OVERALL]


def format_selector_names(rows: pd.DataFrame, study: StudyResults) -> pd.Series:
    """Name each selector by its metric, plus its nuisance and rule where the study has several."""
    validity = study.table("validity")
    names = rows["metric"].astype(object)
    if validity.loc[validity["nuisance"] != NO_NUISANCE, "nuisance"].nunique() > 1:
        names = names + ("/" + rows["nuisance"].astype(object)).where(rows["nuisance"] != NO_NUISANCE, "")
    if validity["rule"].nunique() > 1:
        names = names + "/" + rows["rule"].astype(object)
    return names


def rank_selectors(rows: pd.DataFrame, study: StudyResults) -> pd.DataFrame:
    """Name and sort the scored ``rows`` of ``summary`` or ``overall``: best first, and those that cannot lead last."""
    rows = rows[rows["trials"] > 0].replace({"aside": {"yardstick": "baseline"}})
    rows = rows.assign(name=format_selector_names(rows, study), is_excluded=rows["aside"].notna())
    return rows.sort_values(["is_excluded", "scaled_regret", "kendall"], ascending=[True, True, False])


def build_selector_columns(rows: pd.DataFrame) -> list[Column]:
    """Format each selector's ``name`` and `STATISTICS`, with their intervals."""
    return [make_text_column("Metric", rows["name"])] + [
        make_number_column(title, rows, key, ".0%" if key == "top1" else ".2f") for key, title in STATISTICS.items()
    ]


def build_verdict_columns(rows: pd.DataFrame) -> list[Column]:
    """Format each candidate's score and gap to the leader from ``rows`` of the verdict."""
    return [
        make_text_column("Candidate", rows["candidate"]),
        make_number_column("Score", rows, "score", ".5g"),
        make_number_column("Gap to the best", rows, "gap", choose_number_format(rows["gap"])),
        make_text_column("Could be best", rows["could_be_best"].map({True: "yes", False: "no"})),
    ]


def group_by_reason(study: StudyResults, status: str) -> pd.DataFrame:
    """Group the candidates and selectors with ``status`` into rows of ``names``, ``trials`` and ``reason``."""
    candidates, validity = (table[table["status"] == status] for table in map(study.table, ("candidates", "validity")))
    validity = validity.assign(name=format_selector_names(validity, study))
    rows = pd.concat([candidates.assign(name=candidates["candidate"]), validity])
    # Reasons that differ only in their numbers are merged.
    patterns = rows["reason"].astype(str).str.replace(r"\d+", "", regex=True).to_numpy()
    records = [
        (format_name_list(list(group["name"].unique())), len(group.drop_duplicates(TRIAL)), group["reason"].iloc[0])
        for _, group in rows.groupby(patterns, sort=False)
    ]
    return pd.DataFrame(records, columns=["names", "trials", "reason"])


def summarize_warnings(study: StudyResults) -> pd.DataFrame:
    """Return each warning ``message`` with its ``count`` and ``sources``, most frequent first."""
    rows = study.table("warnings")
    rows = rows.assign(source=rows["source"].astype(object) + ("/" + rows["model"].astype(object)).fillna(""))
    totals = rows.groupby("message").agg(
        count=("count", "sum"), sources=("source", lambda sources: format_name_list(list(sources.unique())))
    )
    return totals.reset_index().sort_values("count", ascending=False, kind="stable")


def format_dagger_note(labels: Iterable[str]) -> str:
    """Return the caption sentence that explains †, if any of ``labels`` has one."""
    has_dagger = any(label.endswith("†") for label in labels)
    return " † cannot lead: it is a baseline, uses the truth, or was scored on a subset only." * has_dagger


def _assign_colors(ranked: pd.DataFrame) -> dict[str, str]:
    """Map the pinned and the best metrics to the palette, and the rest to gray. Common ones have fixed colors."""
    contenders = ranked[ranked["aside"] != "baseline"].sort_values("is_pinned", ascending=False, kind="stable")
    metrics = list(contenders["metric"].unique())
    colors = {metric: _RESERVED_COLORS[metric] for metric in metrics[: len(PALETTE)] if metric in _RESERVED_COLORS}
    unused = iter(color for color in reversed(PALETTE) if color not in colors.values())
    colors |= {metric: next(unused, _FALLBACK_COLOR) for metric in metrics if metric not in colors}
    return dict.fromkeys(ranked["metric"], _BASELINE_COLOR) | colors
