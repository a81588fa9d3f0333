"""Collect the trials of ``split=rct`` scenarios into the ``rct_*`` tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import kendalltau

from catebench.errors import TaskFailure, UserError
from catebench.evaluation.leaderboard import RANDOM_CHOICE
from catebench.evaluation.oracle import Objective, blend_effects
from catebench.evaluation.rct import summary
from catebench.evaluation.rct.estimates import ObjectiveEstimator, compute_mean_difference, estimate_reference_losses
from catebench.evaluation.rct.summary import Panel
from catebench.evaluation.selection import ScoredTrial
from catebench.evaluation.summary import OVERALL, SELECTOR
from catebench.evaluation.tables import get_exclusion_reason
from catebench.registry import rules
from catebench.seeds import compute_digest
from catebench.study import PEHE, ComponentConfig, Scenario, Study, get_swept_columns, is_swept_column
from catebench.types import Array

CONSTANT_EFFECT = "constant effect"
BASELINE_SELECTOR = [f"baseline_{column}" for column in SELECTOR]
_BASELINES = ((RANDOM_CHOICE, "", ""), (CONSTANT_EFFECT, "", ""))
_MEDIAN = ("", "", "")  # the key of the median candidate among the selectors
_RELATIVE_MSE = "The mean of (prediction - true effect)^2, minus that of predicting zero. Lower is better."
_STATISTICS = ("value", "regret", "scaled_regret")

type _Labels = tuple[str, str, str]
type _Rows = Iterator[tuple[str, dict[str, Any] | pd.DataFrame]]


def describe_estimate(objective: Objective) -> Objective:
    """Return ``objective`` as a trial's test rows estimate it: they identify PEHE only up to a constant."""
    column, title = (
        objective.column.replace("root_pehe", "relative_mse"),
        objective.title.replace("root PEHE", "relative MSE"),
    )
    description = objective.description if title == objective.title else _RELATIVE_MSE
    return replace(objective, column=column, title=title, description=description)


class _ObjectiveResults:
    """One objective's estimates in one scenario. Each maps an item and a seed to an array of shape (groups,)."""

    def __init__(self, config: ComponentConfig, estimator: ObjectiveEstimator, empty_panel: Panel) -> None:
        self.config, self.objective = config, describe_estimate(Objective.from_config(config))
        self._estimator, self._empty_panel = estimator, empty_panel
        self._pool_losses: list[Array] = []
        self.candidates: dict[str, dict[int, Array]] = defaultdict(dict)
        self.values: dict[_Labels, dict[int, Array]] = defaultdict(dict)
        self.regrets: dict[_Labels, dict[int, Array]] = defaultdict(dict)
        self.kendalls: dict[_Labels, dict[int, float]] = defaultdict(dict)

    def add_trial(self, scored: ScoredTrial, weights: dict[Any, Array]) -> None:
        """Estimate the values of the pool, the baselines and the selections with these ``weights``."""
        estimator, effects, seed, sign = self._estimator, scored.test_effects, scored.trial.seed, self.objective.sign
        pool = estimator.estimate_objective(self.config, effects)
        for candidate, values in zip(scored.pool, pool, strict=True):
            self.candidates[candidate.label][seed] = values
        best, median = estimate_reference_losses(sign * pool, estimator.group_weights)
        constant = estimator.estimate_objective(self.config, np.full_like(effects[:1], estimator.source_ate))[0]
        selections = {_BASELINES[0]: pool.mean(axis=0), _BASELINES[1]: constant, _MEDIAN: sign * median}
        losses = sign * self.compute_mean(pool)
        self._pool_losses.append(losses)
        for selector, pool_weights in weights.items():
            if rules[selector.rule.name].traits.blend:
                blend = blend_effects(pool_weights, effects)[None]
                selections[selector.labels] = estimator.estimate_objective(self.config, blend)[0]
            else:
                selections[selector.labels] = blend_effects(pool_weights, pool)
            scores = scored.get_scores(selector)
            assert not isinstance(scores, TaskFailure)
            if (mask := ~np.isnan(scores.losses)).sum() > 1:
                self.kendalls[selector.labels][seed] = kendalltau(scores.losses[mask], losses[mask]).statistic
        for labels, values in selections.items():
            self.values[labels][seed], self.regrets[labels][seed] = values, sign * values - best

    def compute_mean(self, values: Array) -> Array:
        """Average ``values`` over their last axis, the groups."""
        return (values * self._estimator.group_weights).sum(axis=-1)

    def build_panel(self, *items: dict[int, Array]) -> Panel:
        """Build the panel of ``items`` on the seeds that all of them have."""
        seeds = sorted(set(items[0]).intersection(*items))
        values = np.array([[item[seed] for seed in seeds] for item in items])
        return replace(self._empty_panel, values=values, seeds=np.array(seeds), unseen_deviation=self._deviation)

    @cached_property
    def _deviation(self) -> float:
        return summary.compute_unseen_deviation(self._pool_losses)

    def build_scaled_panel(self, selectors: Sequence[_Labels]) -> Panel | None:
        """Build the panel of scaled regrets, or return None if the median candidate has no regret on their seeds."""
        panel = self.build_panel(*(self.regrets[labels] for labels in (*selectors, _MEDIAN)))
        return panel.scale_by_last_item() if len(panel.seeds) and panel.compute_means()[-1] > 0 else None

    def assess_ranking(self) -> dict[str, Any]:
        """Test whether the best candidate, named on other rows, beats the median one and a constant effect."""
        gap = summary.estimate_mean_given_seeds(self.build_panel(self.regrets[_MEDIAN]), "median_gap")
        gain = summary.estimate_mean_given_seeds(self.build_panel(self.regrets[_BASELINES[1]]), "gain")
        return gap | {"can_rank": bool(gap["median_gap_low"] > 0), "beats_constant": bool(gain["gain_low"] > 0)}


class _ScenarioResults:
    """The trials of one scenario."""

    def __init__(self, first: ScoredTrial, estimator: ObjectiveEstimator, test_digest: str) -> None:
        scenario, trial, self.test_digest = first.scenario, first.trial, test_digest
        assert trial.rct is not None
        self.scenario, self._estimator = scenario, estimator
        self._swept = get_swept_columns([scenario.data, scenario.split])
        panel = Panel(estimator.ate[None, None], np.zeros(1), estimator.group_weights, scenario.data.name, test_digest)
        configs = {config.label: config for config in (PEHE, *scenario.objectives)}
        self.objectives = {label: _ObjectiveResults(config, estimator, panel) for label, config in configs.items()}
        self.exclusion_reasons: dict[_Labels, str] = dict.fromkeys(_BASELINES, "baseline")
        self._naive_differences: list[float] = []
        self._row_counts: list[int] = []
        clusters = estimator.sample.clusters
        self._design = {
            "rows": len(trial.draw.sample),
            "test_rows": len(estimator.sample),
            "test_clusters": np.nan if clusters is None else len(np.unique(clusters)),
            "confounding": scenario.split.params["confounding"],
            "confounders": ", ".join(trial.rct.confounders),
            "hidden": ", ".join(trial.rct.hidden),
            **dict(zip(("min_propensity", "max_propensity"), trial.rct.propensity_range, strict=True)),
            **summary.estimate_mean_given_seeds(panel, "ate"),
        }

    def add_trial(self, scored: ScoredTrial) -> None:
        """Add one trial."""
        observed = scored.trial.train.sample.concatenate_rows(scored.sample)
        self._naive_differences.append(compute_mean_difference(observed))
        self._row_counts.append(len(observed))
        results = {selector: scored.compute_weights(selector) for selector in scored.selectors}
        weights = {selector: result for selector, result in results.items() if not isinstance(result, TaskFailure)}
        for selector in weights:
            reason = self.exclusion_reasons.get(selector.labels) or get_exclusion_reason(scored, selector)
            self.exclusion_reasons[selector.labels] = reason
        for objective in self.objectives.values():
            objective.add_trial(scored, weights)

    def iter_rows(self, label: str) -> _Rows:
        """Yield the scenario's rows of each table, for the objective with ``label``."""
        results = self.objectives[label]
        keys, assessment = {"data": self.scenario.label, "objective": label, **self._swept}, results.assess_ranking()
        biases = np.array(self._naive_differences) - self._estimator.source_ate
        sizes = {"trials": len(biases), "thinned_rows": round(np.mean(self._row_counts))}
        bias = summary.estimate_mean_over_seeds(biases, "naive_bias")
        yield "rct_design", keys | sizes | self._design | bias | assessment
        for name, by_seed in results.candidates.items():
            panel = replace(results.build_panel(by_seed), unseen_deviation=0.0)  # which allows for a poor selection
            value = summary.estimate_mean([panel], "value")
            yield "rct_candidates", keys | {"candidate": name, "trials": len(by_seed)} | value
        for labels, reason in self.exclusion_reasons.items():
            selector = dict(zip(SELECTOR, labels, strict=True))
            values, regrets, kendalls = results.values[labels], results.regrets[labels], results.kendalls[labels]
            for seed in values:
                means = {"value": results.compute_mean(values[seed]), "regret": results.compute_mean(regrets[seed])}
                yield "rct_regrets", keys | {"seed": seed} | selector | means | {"kendall": kendalls.get(seed, np.nan)}
            row = {"scope": "scenario"} | keys | selector | {"trials": len(values), "aside": reason}
            row |= summary.estimate_mean([results.build_panel(values)], "value")
            row |= summary.estimate_mean([results.build_panel(regrets)], "regret")
            if assessment["can_rank"] and (scaled := results.build_scaled_panel([labels])):
                row |= summary.estimate_mean([scaled], "scaled_regret")
            yield "rct_summary", row | {"kendall": pd.Series(kendalls, dtype=float).mean()}
        contenders = [labels for labels, reason in self.exclusion_reasons.items() if not reason]
        if contenders and len((panel := results.build_panel(*(results.regrets[key] for key in contenders))).seeds):
            yield "rct_comparisons", _compare_selectors([panel], contenders, {"scope": "scenario"} | keys)


class RctCollector:
    """Takes trials in seed order, and evaluates those of ``split=rct`` on their test rows."""

    def __init__(self, study: Study) -> None:
        self._scenarios = study.scenarios
        self._results: dict[Scenario, _ScenarioResults] = {}

    def add_trial(self, scored: ScoredTrial) -> None:
        """Add one trial."""
        trial, scenario = scored.trial, scored.scenario
        if not (trial.rct and trial.test and scored.pool):
            return
        test_digest = compute_digest(trial.test.rows, trial.test.sample.w, trial.test.sample.y)
        if scenario not in self._results:
            self._results[scenario] = _ScenarioResults(scored, ObjectiveEstimator(trial), test_digest)
        if self._results[scenario].test_digest != test_digest:
            raise UserError(
                f"data={scenario.label} returned other rows for seed {trial.seed}, and split=rct needs one fixed "
                "table. Make the generator ignore its seed, or use split=random."
            )
        self._results[scenario].add_trial(scored)

    def build_frames(self) -> dict[str, pd.DataFrame]:
        """Build each ``rct_*`` table that has rows, by file name."""
        by_objective: dict[str, list[_ScenarioResults]] = defaultdict(list)
        for scenario in filter(self._results.__contains__, self._scenarios):
            for config in scenario.objectives:
                by_objective[config.label].append(self._results[scenario])
        records: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for label, scenarios in by_objective.items():
            for rows in (*(scenario.iter_rows(label) for scenario in scenarios), _iter_overall_rows(scenarios, label)):
                for name, row in rows:
                    records[name] += row.to_dict("records") if isinstance(row, pd.DataFrame) else [row]
        frames = {name: pd.DataFrame(rows) for name, rows in records.items()}
        if "rct_summary" in frames:
            columns = ["scope", "data", "objective", *SELECTOR, "trials"]
            columns += [name + suffix for name in _STATISTICS for suffix in ("", "_low", "_high")]
            frames["rct_summary"] = frames["rct_summary"].reindex(
                columns=list(dict.fromkeys([*columns, *frames["rct_summary"]]))
            )
        return {name: frame[sorted(frame, key=is_swept_column)] for name, frame in frames.items()}

    def add_estimates(self, candidates: pd.DataFrame) -> pd.DataFrame:
        """Return the ``candidates`` table with each objective's estimate in its column, such as ``relative_mse``."""
        columns: dict[str, dict[tuple[str, int, str], float]] = defaultdict(dict)
        for scenario, results in self._results.items():
            for objective in results.objectives.values():
                for name, by_seed in objective.candidates.items():
                    for seed, values in by_seed.items():
                        key = scenario.label, seed, name
                        columns[objective.objective.column][key] = float(objective.compute_mean(values))
        for column, estimates in columns.items():
            keys = candidates[["data", "seed", "candidate"]].itertuples(index=False, name=None)
            cells = pd.Series([estimates.get(key, np.nan) for key in keys], candidates.index)
            candidates = candidates.assign(**{column: cells.fillna(candidates.get(column, np.nan))})
        has_no_root_pehe = columns and candidates["root_pehe"].isna().all()
        return candidates.drop(columns="root_pehe") if has_no_root_pehe else candidates


def _compare_selectors(panels: Sequence[Panel], selectors: Sequence[_Labels], keys: dict[str, Any]) -> pd.DataFrame:
    rows, labels = summary.compare_items(panels), np.array(selectors, dtype=object)
    pairs = np.hstack([labels[rows.pop("item")], labels[rows.pop("baseline")]])
    return pd.DataFrame(keys, rows.index).join([pd.DataFrame(pairs, columns=SELECTOR + BASELINE_SELECTOR), rows])


def _iter_overall_rows(scenarios: Sequence[_ScenarioResults], label: str) -> _Rows:
    """Yield the mean scaled regrets and their differences over the scenarios whose test rows can rank the pool."""
    scenarios = [scenario for scenario in scenarios if scenario.objectives[label].assess_ranking()["can_rank"]]
    if len(scenarios) < 2:
        return

    def build_panels(selectors: list[_Labels]) -> list[Panel]:
        panels = [scenario.objectives[label].build_scaled_panel(selectors) for scenario in scenarios]
        return [panel for panel in panels if panel]

    keys, contenders = {"scope": OVERALL, "data": "", "objective": label}, []
    for labels in dict.fromkeys(labels for scenario in scenarios for labels in scenario.exclusion_reasons):
        if panels := build_panels([labels]):
            reason = max(scenario.exclusion_reasons.get(labels, "") for scenario in scenarios)
            reason = reason or "some scenarios only" * (len(panels) < len(scenarios))
            contenders += [] if reason else [labels]
            row = keys | dict(zip(SELECTOR, labels, strict=True)) | summary.estimate_mean(panels, "scaled_regret")
            yield "rct_summary", row | {"trials": sum(len(panel.seeds) for panel in panels), "aside": reason}
    if contenders and (panels := build_panels(contenders)):
        yield "rct_comparisons", _compare_selectors(panels, contenders, keys)
