"""A finished study, for Python users."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from io import StringIO
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from rich.console import Console

from catebench.errors import UserError, make_unknown_name_error
from catebench.evaluation.baseline_comparison import DEFAULT_DIFFERENCE
from catebench.evaluation.leaderboard import get_primary_rows, get_selected_candidate, group_contrasts
from catebench.report.files import PAGE
from catebench.report.tables import DisplayOptions, compare_selectors
from catebench.report.terminal import print_results
from catebench.runner.inspection import TrialData, rebuild_trial
from catebench.runner.refit import FittedSelection, refit_selection
from catebench.storage.study_directory import StudyResults

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Results(StudyResults):
    """A finished study. Each table is a DataFrame with the columns of its file, and is empty if there is no file.

    Attributes
    ----------
    folder : Path
    record : dict
        The contents of ``study.yaml``.
    tables : dict of str to DataFrame
    sources : tuple
        The studies that `catebench.load` merged into this one, if any.
    cache : Path or None
        The cache directory that `get_trial` uses by default.
    """

    cache: Path | None = Path("outputs/cache")

    @property
    def candidates(self) -> pd.DataFrame:
        """One row for each trial and candidate, with its status, root PEHE and the value of each objective."""
        return self.table("candidates")

    @property
    def scores(self) -> pd.DataFrame:
        """One row for each trial, candidate, metric and nuisance."""
        return self.table("scores")

    @property
    def validity(self) -> pd.DataFrame:
        """One row for each trial, selector and objective: its selection, and its regret against the oracle."""
        return self.table("validity")

    @property
    def summary(self) -> pd.DataFrame:
        """One row for each objective, scenario and selector, with 95% intervals."""
        return self.table("summary")

    @property
    def overall(self) -> pd.DataFrame:
        """One row for each objective and selector, with each scenario weighted equally."""
        return self.table("overall")

    @property
    def comparisons(self) -> pd.DataFrame:
        """Each contender's scaled regret minus the leader's, paired on the same trials."""
        return self.table("comparisons")

    @property
    def baselines(self) -> pd.DataFrame:
        """Random choice and the best fixed candidate, by scenario and overall, with 95% intervals."""
        return self.table("baselines")

    @property
    def nuisance_quality(self) -> pd.DataFrame:
        """Where the truth is known: each nuisance's error and share clipped, by scenario and metric."""
        return self.table("nuisance_quality")

    @property
    def weights(self) -> pd.DataFrame:
        """The weights of each blend."""
        return self.table("weights")

    @property
    def warnings(self) -> pd.DataFrame:
        """One row for each trial, source and warning message, with its count."""
        return self.table("warnings")

    @property
    def verdict(self) -> pd.DataFrame:
        """For a fixed table: each candidate's score, its gap to the leader, and whether it could be the best."""
        return self.table("verdict")

    @property
    def claims(self) -> pd.DataFrame:
        """For a fixed table: the leader, the test against a constant effect, and the test of heterogeneity."""
        return self.table("claims")

    @property
    def diagnostics(self) -> pd.DataFrame:
        """For a fixed table: arm sizes, overlap, clipping, the fit of the nuisances, and the ATE."""
        return self.table("diagnostics")

    @property
    def policy(self) -> pd.DataFrame:
        """With ``policy.direction``: the value of targeting and of each arm for everyone, and their gains."""
        return self.table("policy")

    @property
    def subgroups(self) -> pd.DataFrame:
        """For a fixed table: the effect by quantile of the prediction, and by each covariate along which it varies."""
        return self.table("subgroups")

    @property
    def inputs(self) -> pd.DataFrame:
        """What was read from each table: rows used and excluded, arms, column types, missing values, merged labels."""
        return self.table("inputs")

    def compare_selectors(
        self, baseline: str = "dr", *, metrics: str | Sequence[str] = (), difference: float = DEFAULT_DIFFERENCE
    ) -> pd.DataFrame:
        """Test each selector against ``baseline`` on the same trials, overall and by scenario.

        Parameters
        ----------
        baseline : str
            A metric, or a selector as the report names it, such as ``dr/linear``. Choose it before seeing the results.
        metrics : list of str, optional
            The metrics or selectors to test, by default every contender. The p-values are corrected for just these.
        difference : float
            The true difference, in scaled regret or Kendall's tau, that ``replicates_needed`` is computed for.

        Returns
        -------
        DataFrame
            One row for each objective, scenario or overall, selector and ``statistic``. ``difference`` is the
            selector's value minus the baseline's, and ``p_value`` has Holm's correction.
        """
        if not isinstance(difference, Real) or not 0 < difference < float("inf"):
            raise UserError(f"difference must be a positive number, such as 0.1; got {difference!r}.")
        return compare_selectors(self, baseline, _as_list(metrics), difference)

    def plot(
        self,
        name: str,
        metrics: str | Sequence[str] = (),
        *,
        baseline: str | None = None,
        objective: str | None = None,
        scenario: str | None = None,
    ) -> Figure:
        """Build one of the report's figures under the current matplotlib rcParams. Nothing is written.

        Parameters
        ----------
        name : str
            The figure's file stem without an objective or scenario, such as ``leaderboard`` or ``sweep-data-n``.
        metrics : list of str, optional
            The metrics or selectors to draw, by default the report's. ``baseline`` and plugin metrics are always drawn.
        baseline : str, optional
            As for `compare_selectors`. The figure ``baseline`` needs it.
        objective, scenario : str, optional
            The labels to draw, by default the first. Only the figures of one trial and ``rct-differences`` take a
            scenario.

        Returns
        -------
        matplotlib.figure.Figure
            It is not registered with pyplot.
        """
        from catebench.report.page import build_figure  # matplotlib is slow to import

        return build_figure(self, name, DisplayOptions(baseline, _as_list(metrics)), objective, scenario)

    def report(
        self, folder: str | Path | None = None, *, scenarios: str | Sequence[str] = (), baseline: str | None = None
    ) -> Path:
        """Write ``report.html`` and ``figures/`` from the tables, without fitting.

        Parameters
        ----------
        folder : path, optional
            The output directory, by default the study's. Files that the last report did not write are preserved.
        scenarios : list of str, optional
            The ``data`` labels that get figures of their own, instead of up to three chosen by the report.
        baseline : str, optional
            Adds a section with the results of `compare_selectors`.

        Returns
        -------
        Path
            The path of ``report.html``.
        """
        from catebench.report.page import write_report  # matplotlib is slow to import

        if (folder := folder or self.folder) is None:
            raise UserError("In-memory results have no directory. Pass `folder`, as in .report('verdict').")
        if warning := write_report(self, Path(folder), _as_list(scenarios), baseline):
            warnings.warn(warning, stacklevel=2)
        return Path(folder) / PAGE

    def get_trial(
        self,
        data: str | None = None,
        seed: int | None = None,
        *,
        table: Any = None,
        cache: str | Path | None = None,
        plugins: str | Path | Sequence[str | Path] = (),
    ) -> TrialData:
        """Return one trial's samples, truth, nuisances and labeled predictions, from the cache or refitted.

        It warns if the trial no longer reproduces the stored tables, and lists how in ``differences``.

        Parameters
        ----------
        data : str, optional
            The scenario's label, if the study has several.
        seed : int, optional
            By default the scenario's first.
        table : DataFrame or path, optional
            The table that the study ran on, as for `refit`.
        cache : path, optional
            The cache directory. By default that of `run`, or ``outputs/cache`` for a loaded study. Missing fits run
            in this process, and are added to it.
        plugins : path or list of paths
            Modules or files that register the study's components, unless they are already imported.

        Returns
        -------
        TrialData
        """
        if self.table("diagnostics").get("finished_predictions", pd.Series()).any() and not (
            self.folder or self.sources
        ):
            raise UserError("compare() keeps no rows or fits, so it has no trial to return. Use run() with data=.")
        plugins = [plugins] if isinstance(plugins, str | Path) else plugins
        trial = rebuild_trial(self, data, seed, table, self.cache if cache is None else Path(cache), plugins)
        if trial.differences:
            summary = f"The trial data={trial.data}, seed={trial.seed} no longer matches the stored results."
            warnings.warn("\n".join([summary, *trial.differences]), stacklevel=2)
        return trial

    def refit(
        self,
        data: Any = None,
        *,
        candidate: str | None = None,
        rule: str | None = None,
        scenario: str | None = None,
        newer_table: Any = None,
    ) -> FittedSelection:
        """Refit the selection on all rows of the study's table, ready to predict new ones.

        Parameters
        ----------
        data : DataFrame or path, optional
            The table that the study ran on. A study directory stores none of its rows. Not needed for shipped data,
            or for a file in the working directory.
        candidate : str, optional
            A candidate to refit instead of the verdict's selection.
        rule : str, optional
            A rule of the study, to refit its selection instead: a blend's weights averaged over the splits, or the
            candidate that it selected most often.
        scenario : str, optional
            The ``data`` label, if the study has several fixed tables.
        newer_table : DataFrame or path, optional
            A table with the same columns, to fit on instead. It must pass the verdict's assumption checks. ``data`` is
            then needed only to expand a wildcard in ``data.covariates``.

        Returns
        -------
        FittedSelection
            If the table has several treated arms, it holds the selection of each.
        """
        contrasts = group_contrasts(self.diagnostics)
        scenarios = list(contrasts)
        if not scenarios:
            raise UserError("This study has no verdict, so there is no selection to refit. Run it on one fixed table.")
        if scenario is None and len(scenarios) > 1:
            raise UserError(f"The study has several fixed tables. Pass scenario= one of: {', '.join(scenarios)}.")
        if (scenario := scenario or scenarios[0]) not in scenarios:
            raise make_unknown_name_error("scenario", scenario, scenarios)
        if self.diagnostics.loc[self.diagnostics["data"] == scenario, "finished_predictions"].any():
            raise UserError("These candidates are finished predictions, so there is no model here to refit.")
        if candidate and rule:
            raise UserError(f"Got candidate={candidate!r} and rule={rule!r}. Pass one of them, not both.")
        weights = {
            label: self._compute_rule_weights(rule, label)
            if rule
            else {candidate or get_selected_candidate(self.tables, label): 1.0}
            for label in contrasts[scenario]
        }
        return refit_selection(self, data, weights, newer_table)

    def _compute_rule_weights(self, rule: str, scenario: str) -> dict[str, float]:
        rows = self.validity[(self.validity["data"] == scenario) & (self.validity["status"] == "ok")]
        rows = rows.drop_duplicates(["seed", "metric", "nuisance", "rule"])  # each objective repeats a selection
        if rule not in set(rows["rule"]):
            raise make_unknown_name_error("rule of this study", rule, rows["rule"].unique())
        rows = rows[rows["rule"] == rule]
        precedence = {"recommended": 0, get_primary_rows(self.tables, scenario)["metric"].iloc[0]: 1}
        primary = rows.sort_values("metric", key=lambda metric: metric.map(precedence), kind="stable").iloc[[0]]
        selector = primary[["data", "metric", "nuisance", "rule"]]
        if not self.weights.empty and len(blend := self.weights.merge(selector)):
            totals = blend.groupby("candidate", sort=False)["weight"].sum()
            return {name: float(weight) for name, weight in (totals / totals.sum()).items()}
        return {rows.merge(selector)["selected"].str.split("|").explode().value_counts().index[0]: 1.0}

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def __repr__(self) -> str:
        text = StringIO()
        print_results(self, Console(file=text, width=160, force_jupyter=False, color_system=None))
        return text.getvalue()


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
