"""The sentences and tables on ``split=rct`` scenarios, shared by the terminal and the HTML page."""

from collections.abc import Iterator

import pandas as pd

from catebench.evaluation.oracle import Objective, get_objectives
from catebench.evaluation.rct.collector import BASELINE_SELECTOR, describe_estimate
from catebench.evaluation.summary import OVERALL, SELECTOR
from catebench.report.blocks import (
    Table,
    capitalize_first,
    choose_number_format,
    drop_empty_columns,
    format_count,
    format_name_list,
    format_number,
    make_number_column,
    make_text_column,
)
from catebench.report.tables import DisplayOptions, format_selector_names
from catebench.storage.study_directory import StudyResults

_MAX_HEADLINES = 8
RCT_LEGEND = (
    "Difference: regret minus the leader's, on the same trials and test rows; its intervals cover all pairs at once.",
    "Regret: the shortfall against the best candidate as named on the other half of the test rows; it can be negative.",
    "Scaled regret: that candidate is 0, and the median one 1. Brackets are 95% intervals over test rows and seeds.",
)


class RctLeaderboard:
    """One objective's results in one ``split=rct`` scenario, or over all of them if ``data`` is None.

    Attributes
    ----------
    design : DataFrame
        The rows of ``rct_design``.
    selectors : DataFrame
        The rows of ``rct_summary``, best first, with each one's ``name`` and its difference from the leader.
    contenders : DataFrame
        Those of them that were compared, the leader first.
    """

    def __init__(self, study: StudyResults, objective: Objective, data: str | None, display: DisplayOptions) -> None:
        self.study, self.objective, self.data = study, describe_estimate(objective), data
        design = study.table("rct_design")
        self.design = design[(design["objective"] == objective.label) & ((design["data"] == data) | (data is None))]
        self.is_set_apart = not self.design["can_rank"].any()
        self.unit = "scaled regret" if data is None else self.objective.title
        self.title = data or f"Overall, on the {self.design['can_rank'].sum()} scenarios that can rank the pool"
        if len(study.table("objectives")) > 1:
            self.title += f", by {self.objective.title}"
        rows, differences = self._get_rows("rct_summary"), self._get_rows("rct_comparisons")
        if len(differences):
            differences = differences[differences["baseline_leads"]]
            is_leader = (differences[SELECTOR].to_numpy() == differences[BASELINE_SELECTOR].to_numpy()).all(axis=1)
            differences = differences.assign(is_leader=is_leader, paired_trials=differences["trials"])
        columns = ["is_leader", "paired_trials", "difference", "difference_low", "difference_high", "told_apart"]
        names = format_selector_names(rows, study).where(rows["aside"] != "baseline", rows["metric"])
        rows = rows.assign(name=names).join(
            differences.reindex(columns=SELECTOR + columns).set_index(SELECTOR), on=SELECTOR
        )
        order = ["is_leader", "difference", "regret", "scaled_regret"]
        self.display = display
        self.selectors = display.mark_rows(rows, study).sort_values(
            order, ascending=[False, True, True, True], kind="stable"
        )
        self.contenders = self.selectors.dropna(subset="difference").astype({"told_apart": bool})

    def _get_rows(self, name: str) -> pd.DataFrame:
        rows = self.study.table(name)
        if rows.empty:
            return rows
        is_in_scope = rows["data"].isna() if self.data is None else rows["data"] == self.data
        return rows[is_in_scope & (rows["objective"] == self.objective.label)]

    def list_findings(self) -> list[str]:
        """State the comparison of the selectors, and then the scenario's design and limits."""
        if self.data is None:
            set_apart = list(self.design.loc[~self.design["can_rank"], "data"])
            exclusions = [f"This mean omits {format_name_list(set_apart)}."] if set_apart else []
            return [*self._describe_leader(), *exclusions]
        design = self.design.iloc[0]
        if self.is_set_apart:
            sentences = [
                f"Set apart: its {design['test_rows']:,} test rows cannot rank the pool, so no metric is named best.",
                f"The median candidate's regret, {_format_estimate(design, 'median_gap')}, may be 0.",
            ]
        else:
            sentences = list(self._describe_leader())
            if not design["beats_constant"]:
                sentences.append(
                    "The best candidate is not shown to beat a constant effect, so this scenario may only reward the "
                    "metric that selects the simplest model."
                )
        return [*sentences, *_describe_design(design)]

    def _describe_leader(self) -> Iterator[str]:
        rows = self.contenders
        if len(rows) < 2:
            yield "No metric is named best: a comparison needs two contenders that scored the same trials."
            return
        leader, runner_up = rows["name"].iloc[0], rows.iloc[1]
        trials = format_count(int(runner_up["paired_trials"]), "trial")
        worse, comparable = (list(rows["name"][mask]) for mask in (rows["told_apart"], ~rows["told_apart"]))
        if self.design["trials"].max() < 2:
            yield "No metric is named best: one seed gives no interval. Raise replicates."
        elif len(comparable) == 1:
            yield f"{leader} did best ({trials}), significantly better than {format_name_list(worse)}."
        else:
            suffix = f", but {leader} is significantly better than {format_name_list(worse)}" if worse else ""
            yield f"{format_name_list(comparable)} do not differ significantly ({trials}){suffix}."
        if (rows["difference"] == 0).all():
            yield "Their selections were equally good, so this study does not distinguish them."
        elif runner_up["difference"]:
            margin = _format_estimate(runner_up, "difference")
            yield f"In {self.unit}, the runner-up, {runner_up['name']}, was behind {leader} by {margin}."

    def build_selector_table(self) -> Table:
        """Tabulate each selector's difference from the leader and its regret."""
        rows = self.selectors
        spec = ".2f" if self.data is None else choose_number_format(rows["regret"])
        is_marked = rows["aside"].notna()
        columns = drop_empty_columns(
            make_text_column("Metric", rows["name"].mask(is_marked, rows["name"] + " (" + rows["aside"] + ")")),
            make_number_column("Difference", rows, "difference", spec),
            make_number_column("Regret", rows, "regret", spec),
            make_number_column("Scaled regret", rows, "scaled_regret"),
        )
        unit = "" if self.title.endswith(f", by {self.unit}") else f", in {self.unit}"
        return Table(f"{self.title}: metrics{unit}", " ".join(RCT_LEGEND), columns)

    def build_candidate_table(self) -> Table:
        """Tabulate each candidate's estimated objective in the scenario."""
        rows = self._get_rows("rct_candidates").sort_values("value", ascending=self.objective.sign > 0, kind="stable")
        title = self.objective.title
        caption = "Estimated on the test rows, as a mean over trials. Brackets are 95% intervals."
        if self.objective.column == "relative_mse":
            caption += " Relative MSE is PEHE minus that of predicting zero, so a positive value is worse than zero."
        columns = [
            make_text_column("Candidate", rows["candidate"]),
            make_number_column(capitalize_first(title), rows, "value", choose_number_format(rows["value"])),
        ]
        return Table(f"{self.title}: candidates, best first", caption, columns, collapsed=True)


def build_rct_leaderboards(study: StudyResults, display: DisplayOptions | None = None) -> list[RctLeaderboard]:
    """Build, for each objective, any overall leaderboard and then each scenario's. Those set apart come last."""
    design, summary = study.table("rct_design"), study.table("rct_summary")
    leaderboards = []
    for objective in get_objectives(study.tables) if len(design) else ():
        has_overall = ((summary["scope"] == OVERALL) & (summary["objective"] == objective.label)).any()
        rows = design[design["objective"] == objective.label].sort_values("can_rank", ascending=False, kind="stable")
        leaderboards += [
            RctLeaderboard(study, objective, data, display or DisplayOptions())
            for data in [None] * int(has_overall) + [*rows["data"]]
        ]
    return leaderboards


def summarize_rct_findings(study: StudyResults) -> list[str]:
    """Return the findings of the only leaderboard, or else the first sentence of each."""
    leaderboards = build_rct_leaderboards(study)
    if len(leaderboards) == 1:
        return leaderboards[0].list_findings()
    leaderboards.sort(key=lambda item: item.data is not None)  # every objective's overall result comes first
    return [f"{item.title}: {item.list_findings()[0]}" for item in leaderboards[:_MAX_HEADLINES]]


def _describe_design(design: pd.Series) -> Iterator[str]:
    clusters = "" if pd.isna(design["test_clusters"]) else f" in {design['test_clusters']:,.0f} clusters"
    yield (
        f"Candidates were fitted and selected on {design['thinned_rows']:,} rows, and scored on "
        f"{design['test_rows']:,} untouched rows{clusters}, where the ATE is {_format_estimate(design, 'ate')}."
    )
    cause = "Without confounding (split.confounding=0), the difference in means was off"
    if design["confounding"]:
        hidden = "" if pd.isna(design["hidden"]) else f" (hidden from learners and metrics: {design['hidden']})"
        cause = (
            f"Thinning on {design['confounders']}{hidden} gave propensities from {design['min_propensity']:.2f} to "
            f"{design['max_propensity']:.2f}, and biased the difference in means"
        )
    yield f"{cause} by {_format_estimate(design, 'naive_bias')}."


def _format_estimate(row: pd.Series, key: str) -> str:
    value, low, high = row[key], row[f"{key}_low"], row[f"{key}_high"]
    spec = choose_number_format([value, low, high])
    interval = "" if pd.isna(low) else f" (95% interval {format_number(low, spec)} to {format_number(high, spec)})"
    return format_number(value, spec) + interval
