"""The sections on a scenario's first trial: its data, true functions and estimated effects."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from catebench.evaluation.curves import MIN_ROWS
from catebench.evaluation.leaderboard import get_primary_rows, get_selected_candidate, group_contrasts
from catebench.evaluation.oracle import Objective, get_objectives
from catebench.report import drawing
from catebench.report.blocks import Block, Chart, choose_number_format, format_name_list, format_number, format_slug
from catebench.report.drawing import BLACK, CONTROL, GRAY, MARKERS, SERIES, TREATED, wrap_label
from catebench.report.input_text import format_data_name, get_input_rows
from catebench.report.tables import Leaderboard
from catebench.report.verdict_text import get_scenarios_without_truth
from catebench.storage.study_directory import StudyResults

_MAX_MARKED_POINTS, _MAX_CATEGORY_LENGTH = 12, 20
_ARM_COLORS = {"control": CONTROL, "treated": TREATED}
_TRUTH_TITLES = {"mu0": "Baseline", "effect": "True effect", "e": "Propensity"}
_DEFINITIONS = {
    "mu0": "the baseline is the mean outcome without treatment",
    "effect": "the effect is what treatment adds to the outcome",
    "e": "the propensity is the probability of treatment",
}
_DASHES = (0, (4, 2))
_MAX_LEADING_CANDIDATES = 3


class FirstTrial:
    """The stored rows of one scenario's first trial, and the names of its figures. A contrast has an ``arm``."""

    def __init__(self, study: StudyResults, data: str) -> None:
        self.study, self.data = study, data
        scenarios = list(study.table("candidates")["data"].unique())
        self._filename_suffix = f"-{scenarios.index(data) + 1}-{format_slug(data)}".rstrip("-") if scenarios[1:] else ""
        diagnostics = self.get_view("diagnostics")
        self.arm: str | None = next(iter(diagnostics.get("arm", pd.Series()).dropna()), None)
        is_only_table = scenarios in group_contrasts(study.table("diagnostics")).values()
        name = self.arm if is_only_table else format_data_name(study, data)
        self._title_suffix = f": {name}" if scenarios[1:] else ""
        names = self.get_view("views/names")
        self.names = dict(zip(names["role"], names["name"].fillna(""), strict=True)) if len(names) else {}
        self.categories = names[names["role"] == "category"] if len(names) else names
        executed = study.table("candidates").query("data == @data and status != 'skipped'")
        self.seed = names["seed"].iloc[0] if len(names) else executed["seed"].min()

    def get_view(self, name: str, **filters: object) -> pd.DataFrame:
        """Return the scenario's rows of the binned table ``name`` that match the column values in ``filters``."""
        rows = self.study.table(name)
        for column, value in {"data": self.data, **filters}.items() if len(rows) else ():
            rows = rows[rows[column] == value]
        return rows

    def get_rows(self, name: str) -> pd.DataFrame:
        """Return the trial's rows of the per-trial table ``name``."""
        rows = self.study.table(name)
        return rows[(rows["data"] == self.data) & (rows["seed"] == self.seed)]

    def describe_held_out_rows(self) -> str:
        """Name the rows on which the trial's candidates were scored."""
        if self.get_view("claims").get("folds", pd.Series()).notna().any():
            return f"the rows of all folds (seed {self.seed}), each predicted by models that were not fitted on it"
        return f"the held-out rows of the first split (seed {self.seed})"

    def make_chart(self, stem: str, title: str, caption: str, figure: Figure) -> Chart:
        """Give ``figure`` the scenario's file name and title."""
        return Chart(self.format_filename(stem), self.format_title(title), caption, figure)

    def format_filename(self, stem: str) -> str:
        """Append the scenario to ``stem`` if the study has several."""
        return stem + self._filename_suffix

    def format_title(self, title: str) -> str:
        """Append the scenario to ``title`` if the study has several."""
        return title + self._title_suffix

    def plot_curve(self, axes: Axes, rows: pd.DataFrame, column: str = "mean", **style: object) -> object:
        """Plot binned values along the covariate. Categories are unordered, so no line joins them."""
        line_style: dict = {"marker": "o" if len(rows) <= _MAX_MARKED_POINTS else "", **style}
        if len(self.categories):
            line_style |= {"marker": line_style["marker"] or "o", "linestyle": "none"}
        return axes.plot(self.get_positions(rows["x"]), rows[column], **line_style)[0]

    def get_positions(self, x: pd.Series) -> np.ndarray:
        """Map the covariate values ``x`` to axis positions."""
        if not len(self.categories):
            return x.to_numpy(float)
        position_by_code = {code: position for position, code in enumerate(self.categories["code"])}
        return (x.round().map(position_by_code) + x - x.round()).to_numpy(float)

    def label_covariate_axis(self, axes: Axes) -> None:
        """Label the x axis with the covariate's name and categories."""
        axes.set_xlabel(wrap_label(self.names["covariate"], 26))
        if count := len(self.categories):
            labels = [wrap_label(name, _MAX_CATEGORY_LENGTH, 1) for name in self.categories["name"].fillna("")]
            is_vertical = count * max(map(len, labels)) > 18
            axes.set_xticks(range(count), labels, rotation=90 if is_vertical else 0)
            axes.set_xlim(-0.6, count - 0.4)

    @property
    def label_margin(self) -> float:
        """The extra height in inches that a row of panels needs for its axis labels."""
        longest = max((len(name) for name in self.categories.get("name", pd.Series()).fillna("")), default=0)
        has_long_name = any(len(name) > 26 for name in self.names.values())
        return drawing.CHARACTER_WIDTH * min(longest, _MAX_CATEGORY_LENGTH) + 0.3 * has_long_name


def build_data_section(study: StudyResults, trials: list[FirstTrial]) -> list[Block]:
    """Plot the true functions and the observed data of each of ``trials``."""
    blocks: list[Block] = []
    for trial in trials:
        if len(trial.get_view("views/curves", curve="effect")) > 1:
            blocks.append(_plot_truth(trial))
        if len(trial.get_view("views/histograms")):
            blocks.append(_plot_observed(trial))
    if not blocks or len(trials) == (scenario_count := study.table("candidates")["data"].nunique()):
        return blocks
    names = format_name_list([trial.data for trial in trials])
    sentence = f"Of the {scenario_count} scenarios, this report shows {names}."
    return [f"{sentence} For others, call catebench.load(folder).report(scenarios=[...]).", *blocks]


def _plot_sd_band(trial: FirstTrial, axes: Axes, rows: pd.DataFrame, color: str) -> None:
    """Shade one standard deviation on each side of the binned means."""
    x, low, high = trial.get_positions(rows["x"]), rows["mean"] - rows["sd"], rows["mean"] + rows["sd"]
    if len(trial.categories) or len(rows) < 3:
        axes.vlines(x, low, high, color=color, alpha=0.25, linewidth=4)
    else:
        axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def _plot_truth(trial: FirstTrial) -> Chart:
    curves = {name: rows for name in _TRUTH_TITLES if len(rows := trial.get_view("views/curves", curve=name))}
    figure = drawing.create_figure(2.0 + trial.label_margin, min(6.5, 1 + 2.4 * len(curves)))
    outcome = trial.names["outcome"]
    labels = {"mu0": f"{outcome}, untreated", "effect": f"effect on {outcome}", "e": "probability of treatment"}
    for axes, (name, rows) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        _plot_sd_band(trial, axes, rows, BLACK)
        trial.plot_curve(axes, rows, color=BLACK)
        trial.label_covariate_axis(axes)
        axes.set(title=_TRUTH_TITLES[name], ylabel=wrap_label(labels[name], 24))
        if name == "e":
            axes.set_ylim(0, 1)
        else:
            _pad_constant_axis(axes, rows["mean"])
    definitions = "; ".join(_DEFINITIONS[name] for name in curves)
    caption = (
        f"The true functions, hidden from learners and metrics, along {trial.names['covariate']}: {definitions}. "
        "Lines join the means of bins, and shading is one standard deviation within a bin."
    )
    return trial.make_chart("truth", "The true functions", caption, figure)


def _pad_constant_axis(axes: Axes, values: pd.Series) -> None:
    """Widen the y axis if ``values`` are constant up to rounding error."""
    low, high = axes.get_ylim()
    if high - low < 1e-6 * (size := max(values.abs().max(), 1e-6)):
        axes.set_ylim(low - size, high + size)


def _plot_observed(trial: FirstTrial) -> Chart:
    histograms = trial.get_view("views/histograms")
    propensity = next((name for name in histograms["variable"] if name.endswith("propensity")), None)
    top_row = ["arms"] * 3 + ["overlap" if propensity else "arms"] * 3
    figure = drawing.create_figure(3.9 + 2 * trial.label_margin)
    mosaic: Any = [top_row, ["covariate", "covariate", "outcome", "outcome", "treatment", "treatment"]]
    grid = figure.subplot_mosaic(mosaic)
    covariate, outcome = trial.names["covariate"], trial.names["outcome"]

    arms = {arm: trial.get_view("views/curves", curve=arm) for arm in _ARM_COLORS}
    # The spread of a 0/1 outcome only repeats its mean, and a band of it would reach below 0.
    is_binary = all(
        np.allclose(rows["sd"] ** 2, rows["mean"] * (1 - rows["mean"])) for rows in arms.values() if len(rows)
    )
    for arm, color in _ARM_COLORS.items():
        if len(rows := arms[arm]):
            if len(trial.categories):  # side by side
                rows = rows.assign(x=rows["x"] + (0.12 if arm == "treated" else -0.12))
            if not is_binary:
                _plot_sd_band(trial, grid["arms"], rows, color)
            trial.plot_curve(grid["arms"], rows, color=color, marker="o" if arm == "control" else "s", markersize=3)
    grid["arms"].set(title="Outcomes by arm", ylabel=wrap_label(outcome, 24))
    for role in ("covariate", "outcome"):
        _plot_histogram(trial, grid[role], trial.get_view("views/histograms", variable=role), role == "covariate")
        grid[role].set_title(role.capitalize())
    grid["outcome"].set_xlabel(wrap_label(outcome, 26))
    for name in ("arms", "covariate"):
        trial.label_covariate_axis(grid[name])
    sizes = trial.get_view("views/histograms", variable="treatment").groupby("arm")["rows"].sum()
    sizes = sizes.rename(int).reindex([0, 1])  # the column `arm` is read as text
    arm_names, arm_colors = zip(*_ARM_COLORS.items(), strict=True)
    bars = grid["treatment"].bar([0, 1], sizes.fillna(0), 0.6, color=arm_colors, tick_label=arm_names)
    grid["treatment"].bar_label(bars, [f"under {MIN_ROWS}" if pd.isna(size) else f"{size:,.0f}" for size in sizes])
    grid["treatment"].set(
        title="Treatment", xlabel=wrap_label(trial.names["treatment"], 26), ylabel="rows", ymargin=0.18
    )
    shading = "" if is_binary else " shaded to one standard deviation,"
    caption = (
        f"The mean {outcome} in bins of {covariate},{shading} and each arm's histograms. The "
        "gap between the arms is the effect only if nothing else differs between them."
    )
    if propensity:
        _plot_histogram(trial, grid["overlap"], trial.get_view("views/histograms", variable=propensity))
        grid["overlap"].set(title="Overlap", xlabel=f"{propensity} (probability of treatment)", xlim=(0, 1))
        caption += " Overlap is good where both arms have rows, and poor where they concentrate near 0 or 1."
    for axes in grid.values():
        if not axes.has_data():
            axes.set_axis_off()
            axes.text(0.5, 0.5, f"No bin has {MIN_ROWS} rows.", ha="center", transform=axes.transAxes)
    labels = {
        row["role"]: f"{row['role']}: {wrap_label(row['label'], 30, 1)}"
        for row in get_input_rows(trial.study, trial.data, "arm").to_dict("records")
        if row["role"] == "control" or trial.arm in (None, row["label"])
    }
    drawing.add_legend(figure, {labels.get(arm, arm): Patch(color=color) for arm, color in _ARM_COLORS.items()})
    caption += f" From the first trial (seed {trial.seed}). Every bin holds at least {MIN_ROWS} rows."
    return trial.make_chart("data", "The observed data", caption, figure)


def _plot_histogram(trial: FirstTrial, axes: Axes, rows: pd.DataFrame, is_covariate: bool = False) -> None:
    """Plot each arm's density, or side-by-side bars for a categorical or binary variable."""
    centers = (rows["low"] + rows["high"]) / 2
    categories = is_covariate and len(trial.categories) > 0
    bars = categories or ((rows["high"] - rows["low"] == 1).all() and centers.isin([0, 1]).all())
    for arm, bins in rows.astype({"arm": int}).groupby("arm"):
        color = TREATED if arm else CONTROL
        if bars:
            x = trial.get_positions(centers[bins.index]) if categories else centers[bins.index]
            axes.bar(x + 0.36 * (arm - 0.5), bins["share"], 0.36, color=color)
            axes.set_xticks([0, 1])
            continue
        edges = np.unique(bins[["low", "high"]])
        density = np.zeros(len(edges) - 1)
        density[np.searchsorted(edges, bins["low"])] = bins["share"] / (bins["high"] - bins["low"])
        axes.stairs(density, edges, color=color, fill=True, alpha=0.25)
        axes.stairs(density, edges, color=color, linewidth=0.9)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.set(ylabel="share of the arm") if bars else axes.set(ylabel="density", yticks=[])


def build_effects_section(leaderboard: Leaderboard | None, trials: list[FirstTrial]) -> Iterator[Block]:
    """Plot a few candidates' estimated effects, beside the true effect if it is known."""
    for trial in trials:
        objective = leaderboard.objective if leaderboard else get_objectives(trial.study.tables)[0]
        if len(trial.get_view("views/effects", along="truth")):
            if labels := _select_labeled_candidates(trial, objective, leaderboard):
                yield _plot_against_truth(trial, labels, objective)
        elif candidates := get_leading_candidates(trial):
            yield _plot_estimates(trial, candidates)


def get_leading_candidates(trial: FirstTrial) -> list[str]:
    """Return the verdict's best candidates among those with a non-constant prediction."""
    effects = trial.get_view("views/effects")
    if trial.data not in get_scenarios_without_truth(trial.study) or effects.empty:
        return []
    by_candidate = effects.groupby("candidate")
    spread = by_candidate["sd"].max() + by_candidate["mean"].max() - by_candidate["mean"].min()
    varying = spread.index[spread > 1e-9 * by_candidate["mean"].mean().abs()]
    rows = get_primary_rows(trial.study.tables, trial.data)
    names = rows.loc[rows["note"].isna() & rows["candidate"].isin(varying), "candidate"]
    return sorted(names, key=get_selected_candidate(trial.study.tables, trial.data).__ne__)[:_MAX_LEADING_CANDIDATES]


def _select_labeled_candidates(
    trial: FirstTrial, objective: Objective, leaderboard: Leaderboard | None
) -> dict[str, str]:
    """Return legend entries for the best, median and worst candidates, and the leading metric's selection."""
    values = trial.get_rows("candidates").set_index("candidate")[objective.column].dropna()
    if values.empty:  # the objective failed in this trial
        return {}
    values = values.sort_values(ascending=objective.sign > 0, kind="stable")
    roles = [(values.index[0], "best")]
    if leaderboard and leaderboard.leader is not None:
        leader, scores = leaderboard.leader, trial.get_rows("scores").dropna(subset="rank")
        scores = scores[(scores["metric"] == leader["metric"]) & (scores["nuisance"] == leader["nuisance"])]
        roles += [(name, f"ranked first by {leader['metric']}") for name in scores.nsmallest(1, "rank")["candidate"]]
    roles += [(values.index[len(values) // 2], "median")] * (len(values) > 2)
    roles += [(values.index[-1], "worst")] * (len(values) > 1)
    stored, spec = set(trial.get_view("views/effects")["candidate"]), choose_number_format(values)
    labels = {name: ", ".join(role for other, role in roles if other == name) for name, _ in roles if name in stored}
    return {name: f"{name}: {label} ({format_number(values[name], spec)})" for name, label in labels.items()}


def _plot_against_truth(trial: FirstTrial, candidates: dict[str, str], objective: Objective) -> Chart:
    figure = drawing.create_figure(2.6 + trial.label_margin)
    covariate_axes, truth_axes = figure.subplots(1, 2, width_ratios=(1.35, 1))
    handles = {}
    for index, (name, label) in enumerate(candidates.items()):
        color, zorder = SERIES[index], 3 - index / 10
        curve = trial.get_view("views/effects", candidate=name, along="covariate")
        handles[label] = trial.plot_curve(covariate_axes, curve, color=color, zorder=zorder)
        rows = trial.get_view("views/effects", candidate=name, along="truth")
        truth_axes.vlines(
            rows["x"], rows["mean"] - rows["sd"], rows["mean"] + rows["sd"], color=color, lw=0.8, alpha=0.6
        )
        truth_axes.plot(rows["x"], rows["mean"], MARKERS[index], color=color, markersize=3.2, zorder=zorder)
    truth = trial.plot_curve(
        covariate_axes, curve, "true", color=BLACK, linestyle=_DASHES, linewidth=1.1, zorder=4, mfc="none"
    )
    center = rows["x"].mean()
    truth_axes.axline((center, center), slope=1, color=BLACK, linestyle=_DASHES, linewidth=1.1, zorder=4)
    if rows["x"].max() - rows["x"].min() <= 1e-9 * abs(center):  # a constant effect
        truth_axes.set_xlim(truth_axes.get_ylim())
    covariate = trial.names["covariate"]
    trial.label_covariate_axis(covariate_axes)
    covariate_axes.set(title="Along a covariate", ylabel=wrap_label(f"effect on {trial.names['outcome']}", 30))
    truth_axes.set(title="Against the truth", xlabel="true effect", ylabel="estimated effect")
    drawing.add_legend(figure, {"true effect": truth, **handles})
    caption = (
        f"Left: the mean effect in bins of {covariate}, on rows that no candidate was fitted on. Right: the mean "
        "estimate in bins of the true effect, with bars of one standard deviation. A perfect model follows the dashed "
        f"line in both. From the first trial (seed {trial.seed}), with each candidate's {objective.title} in "
        "brackets."
    )
    return trial.make_chart("effects", "Estimated and true effects", caption, figure)


def _plot_estimates(trial: FirstTrial, candidates: list[str]) -> Chart:
    figure = drawing.create_figure(2.4 + trial.label_margin, 5.2)
    axes = figure.subplots()
    handles = {}
    for index, name in enumerate(candidates):
        rows = trial.get_view("views/effects", candidate=name)
        if not index:
            _plot_sd_band(trial, axes, rows, SERIES[0])
        style = {"color": SERIES[index], "marker": MARKERS[index], "markersize": 3.5, "zorder": 3 - index / 10}
        handles[name] = trial.plot_curve(axes, rows, "mean", **style)
    leader = get_selected_candidate(trial.study.tables, trial.data)
    if leader not in candidates and len(rows := trial.get_view("views/effects", candidate=leader)):
        handles[f"{leader} (selected, a constant)"] = axes.axhline(
            rows["mean"].iloc[0], color=BLACK, linestyle=_DASHES, lw=1
        )
    axes.axhline(0, color=GRAY, linewidth=0.7, zorder=1)
    trial.label_covariate_axis(axes)
    axes.set_ylabel(wrap_label(f"estimated effect on {trial.names['outcome']}", 30))
    drawing.add_legend(figure, handles)
    caption = (
        f"The leading candidates' mean estimate in bins of {trial.names['covariate']}, the covariate along which the "
        f"estimates vary most, on {trial.describe_held_out_rows()}. Shading is one standard "
        f"deviation of the estimates of {candidates[0]}, and not an interval. A slope here may be noise: the verdict "
        "says whether the effect is shown to vary."
    )
    return trial.make_chart("effects", "Estimated effects", caption, figure)
