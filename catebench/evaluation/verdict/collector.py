"""Collect the trials of each fixed table into its verdict, claims, diagnostics, policy and subgroups."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from catebench.data.splitting import Trial
from catebench.errors import TaskFailure, UserError
from catebench.evaluation.arms import ContrastClaims, JointTable
from catebench.evaluation.policy import (
    HeldOutTable,
    SplitPredictions,
    build_costs,
    evaluate_candidates,
    evaluate_policy,
)
from catebench.evaluation.selection import PoolScores, ScoredTrial, pad_with_nan
from catebench.evaluation.subgroups import evaluate_subgroups
from catebench.evaluation.tables import get_pool_columns, get_scoring_columns
from catebench.evaluation.verdict.assumptions import count_effective_units
from catebench.evaluation.verdict.claims import compute_verdict, rank_candidates
from catebench.evaluation.verdict.diagnostics import NuisanceAverages, build_r_loss, derive_dr_nuisances
from catebench.evaluation.verdict.moments import (
    MomentAccumulator,
    QuadraticLoss,
    center_effects,
    compute_variance_factor,
    iter_statistics,
)
from catebench.metrics.targeting import compute_autoc, compute_qini
from catebench.registry import metrics
from catebench.study import Policy, Scenario, Scoring, Selector, Study, get_swept_columns
from catebench.types import Array, Nuisances, RowLosses, Sample

_VERDICT_COLUMNS = (
    "data metric nuisance candidate score gap gap_low gap_high could_be_best rank gain beats_constant slope "
    "targeting_gain note slope_low slope_high autoc autoc_low autoc_high qini qini_low qini_high"
)
_CLAIMS_COLUMNS = (
    "data metric nuisance splits recommended leader runner_up told_apart could_be_best score constant_score "
    "beats_constant beats_constant_by heterogeneity beats_treating_all_by heterogeneity_by folds"
)
_FREE_TREATMENT = Policy("maximize")
"""Defines ``targeting_gain`` and ``beats_treating_all_by`` in a study without a policy."""


class _ScoringAverage:
    """One metric's scores, and the statistics behind its claims, over the trials that it scored."""

    def __init__(self, selector: Selector, table: Sample) -> None:
        self.selector, self.traits = selector, metrics[selector.metric.name].traits
        self.trial_count = 0
        self.score_sum: Any = 0.0
        unit_count = len(table) if table.clusters is None else table.clusters.max() + 1
        self.statistics: dict[str, MomentAccumulator] = defaultdict(partial(MomentAccumulator, unit_count))
        self.scored_mask = np.zeros(len(table), dtype=bool)


class _TableVerdict:
    """The trials of one fixed table."""

    def __init__(self, first: ScoredTrial, policy: Policy | None) -> None:
        draw, trial, fold_of_row = first.trial.draw, first.trial, first.fitted.fold_of_row
        self.unit, self._is_external = draw.unit, draw.predictions is not None
        self._table, self._provenance = draw.sample, draw.provenance
        if draw.sample.clusters is not None:
            self._table = replace(draw.sample, clusters=np.unique(draw.sample.clusters, return_inverse=True)[1])
        self._candidates = get_pool_columns(list(first.fitted.predictions))
        self._external_mask = np.array(
            [self._is_external and name not in draw.cross_fitted_names for name in self._candidates["candidate"]]
        )
        self._fold_count = np.nan if fold_of_row is None else fold_of_row.max() + 1
        self._validation_fraction = len(first.sample) / (len(first.sample) + len(trial.train.sample))
        self._averages: dict[Scoring, _ScoringAverage] = {}
        self._nuisances = NuisanceAverages(self._table, trims=draw.truth is None)
        self._is_contrast = trial.contrast is not None
        self.contrast_claims: ContrastClaims | None = None
        self._policy, self._splits = policy, list[SplitPredictions]()
        self._costs = build_costs(policy or _FREE_TREATMENT, 1, len(draw.sample), draw.cost_columns)
        self._arms = tuple(draw.provenance.arms.get(role, (role,))[0] for role in ("control", "treated"))
        control_count, treated_count = draw.sample.get_arm_sizes()
        self._description = {
            "rows": len(draw.sample),
            "control": control_count,
            "treated": treated_count,
            "clusters": np.nan if self._table.clusters is None else self._table.clusters.max() + 1,
            "dropped": draw.provenance.excluded_rows.get("missing", 0),
            "stated_propensity": draw.sample.propensity is not None,
            "finished_predictions": self._is_external,
        }

    def add_trial(self, scored: ScoredTrial, is_last: bool) -> None:
        """Add one trial. After the last, the contributions of single rows are released."""
        selectors = {selector.scorings[0]: selector for selector in scored.selectors}
        results = {scoring: scored.get_scores(selector) for scoring, selector in selectors.items()}
        scores = {scoring: result for scoring, result in results.items() if isinstance(result, PoolScores)}
        by_priority = sorted(scores, key=lambda scoring: -metrics[scoring[0].name].traits.verdict_priority)
        primary = next(filter(_has_intervals, by_priority), None)
        partition, estimates = scored.fitted.table_nuisances or (scored.trial.validation, None)
        estimates = estimates or (primary and scored.fitted.nuisances[primary])
        if estimates and not isinstance(estimates, TaskFailure):
            self._nuisances.add_estimates(partition.rows, partition.sample, estimates)
        overlap_mask = self._nuisances.find_overlap_mask()[scored.trial.validation.rows]
        if primary and not self._is_contrast:
            effects = scored.effects if scored.fitted_mask.all() else pad_with_nan(scored.effects, scored.fitted_mask)
            split = SplitPredictions(scored.trial.validation.rows, [effects], scored.fitted.fold_of_row)
            # Finished predictions are the same in every trial, unless data.n subsamples them.
            if not (self._is_external and self._splits and len(split.rows) == len(self._table)):
                self._splits.append(split)

        for scoring in by_priority:
            if scoring not in self._averages:
                self._averages[scoring] = _ScoringAverage(selectors[scoring], self._table)
            average, score = self._averages[scoring], scores[scoring].scored.score
            if _has_intervals(scoring):
                row_mask = slice(None) if overlap_mask.all() else overlap_mask
                row_indices = scored.trial.validation.rows[row_mask]
                sample = replace(self._table, X=self._table.X[:, :0]).take(row_indices)
                score = sample.mean(np.asarray(scores[scoring].scored.row_losses)[:, row_mask])
                average.scored_mask[row_indices] = True
                for name, values in _iter_trial_statistics(
                    scored, selectors[scoring], sample, row_mask, scoring == primary
                ):
                    values = values if scored.fitted_mask.all() else pad_with_nan(values, scored.fitted_mask)
                    average.statistics[name].add_values(values, sample, row_indices)
                    if is_last:
                        average.statistics[name].release_units()
            average.trial_count += 1
            average.score_sum += pad_with_nan(score, scored.fitted_mask)

    def build_rows(self, labels: dict[str, Any]) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield this table's rows of each result table, each starting with ``labels``."""
        if not self._averages:
            return
        diagnostics, effect_modifier = self._nuisances.compute_diagnostics(self._provenance)
        averages = sorted(self._averages.values(), key=lambda average: -average.traits.verdict_priority)
        losses = {average: average.traits.sign * average.score_sum / average.trial_count for average in averages}
        recommended_losses = next((losses[average] for average in averages if average.traits.recommends), None)
        targeting: tuple[dict[str, Any], dict[str, Any]] | None = None
        for average in averages:
            scoring_labels, columns = labels | get_scoring_columns(average.selector), rank_candidates(losses[average])
            if average.statistics:
                is_cross_validated = not np.isnan(self._fold_count)
                factor = compute_variance_factor(average.trial_count, self._validation_fraction, is_cross_validated)
                scored_rows = replace(self._table, X=self._table.X[:, :0]).take(average.scored_mask)
                columns, claims = compute_verdict(
                    self._candidates["candidate"],
                    losses[average],
                    {name: accumulator.get_moments(factor) for name, accumulator in average.statistics.items()},
                    max(min(count_effective_units(scored_rows)) - 1, 1),
                    is_external=self._external_mask,
                    recommended_losses=recommended_losses,
                    effect_modifier=effect_modifier,
                )
                if claims and self._is_contrast:  # its policy and subgroups need the rows of all arms
                    self.contrast_claims = self.contrast_claims or ContrastClaims(
                        self._find_selected(claims), claims["heterogeneity"], factor
                    )
                elif claims and targeting is None and (table := self._build_held_out_table(columns, claims, factor)):
                    targeting = self._compare_policies(table)
                    yield from _iter_decision_rows(table, self._policy, labels)
                if claims and targeting:
                    columns, claims = columns | targeting[0], claims | targeting[1]
                counts = {"splits": average.trial_count, "folds": self._fold_count}
                yield "claims", pd.DataFrame([scoring_labels | counts | claims])
            score = {"score": average.traits.sign * losses[average]}
            yield "verdict", pd.DataFrame(scoring_labels | self._candidates | score | columns)
        yield "diagnostics", pd.DataFrame([labels | self._description | diagnostics])

    def _build_held_out_table(
        self, columns: dict[str, Any], claims: dict[str, Any], factor: float
    ) -> HeldOutTable | None:
        """Combine the trials with the primary metric's verdict, or return None if there are no DR scores."""
        outcomes, propensities, row_mask = self._nuisances.get_arm_nuisances()
        if not row_mask.any():
            return None
        splits = self._splits
        if (excluded_mask := columns["note"] != "").any():
            splits = [
                replace(split, effects=[np.where(excluded_mask[:, None], np.nan, split.effects[0])]) for split in splits
            ]
        return HeldOutTable(
            sample=self._table,
            arms=self._arms,
            outcomes=outcomes,
            propensities=propensities,
            is_estimated=self._nuisances.is_estimated,
            splits=splits,
            selected=(self._find_selected(claims),),
            costs=self._costs,
            variance_factor=factor,
            has_heterogeneity=claims["heterogeneity"],
        ).take(row_mask)

    def _find_selected(self, claims: dict[str, Any]) -> int:
        return list(self._candidates["candidate"]).index(claims["recommended"] or claims["leader"])

    def _compare_policies(self, table: HeldOutTable) -> tuple[dict[str, Any], dict[str, Any]]:
        """Compute the verdict's column and the claim on each candidate's policy."""
        names = self._candidates["candidate"]
        gains = evaluate_candidates(table, self._policy or _FREE_TREATMENT).reindex(range(len(names)))
        significant = gains.loc[gains["gain_low"] > 0, "gain"]
        winner = names[significant.idxmax()] if len(significant) else ""
        return {"targeting_gain": gains["gain"].to_numpy()}, {"beats_treating_all_by": winner}


class VerdictCollector:
    """Takes trials in seed order, and accumulates those of the scenarios whose seeds split one table."""

    def __init__(self, study: Study) -> None:
        self._scenarios, self._last_seed, self._policy = study.scenarios, study.seeds[-1], study.policy
        self._tables: dict[Scenario, _TableVerdict | None] = {}
        self._joint_tables: dict[str | None, JointTable] = {}

    def add_trial(self, scored: ScoredTrial) -> None:
        """Add one trial."""
        draw = scored.trial.draw
        if contrast := scored.trial.contrast:
            if (label := scored.scenario.joint_label) not in self._joint_tables:
                self._joint_tables[label] = JointTable(contrast)
            self._joint_tables[label].add_trial(scored)
        if scored.scenario not in self._tables:
            self._tables[scored.scenario] = (
                _TableVerdict(scored, None if contrast else self._policy) if _has_verdict(scored.trial) else None
            )
        table = self._tables[scored.scenario]
        if table and table.unit != draw.unit:
            self._tables[scored.scenario] = None
        elif table and scored.pool:
            table.add_trial(scored, is_last=scored.trial.seed == self._last_seed)

    def build_frames(self) -> dict[str, pd.DataFrame]:
        """Build the verdict's tables, or none if no scenario is one fixed table."""
        parts: dict[str, list[pd.DataFrame]] = {"verdict": [], "claims": [], "diagnostics": []}
        for scenario in self._scenarios:
            for name, frame in self._iter_scenario_rows(scenario):
                parts.setdefault(name, []).append(frame[["data", *frame.columns.drop("data")]])
        if not parts["verdict"]:
            return {}
        frames = {name: pd.concat(rows or [pd.DataFrame()], ignore_index=True) for name, rows in parts.items()}
        for name, columns in (("verdict", _VERDICT_COLUMNS), ("claims", _CLAIMS_COLUMNS)):
            swept_columns = sorted(column for column in frames[name].columns if "." in column)
            frames[name] = frames[name].reindex(columns=[*columns.split(), *swept_columns])
        return frames

    def _iter_scenario_rows(self, scenario: Scenario) -> Iterator[tuple[str, pd.DataFrame]]:
        """Yield a scenario's rows of each table. A table's last contrast adds those of all its arms."""
        if not (verdict := self._tables.get(scenario)):
            return
        labels = {"data": scenario.label, **get_swept_columns([scenario.data, scenario.split])}
        if not scenario.arm:
            yield from verdict.build_rows(labels)
            return
        joint = self._joint_tables[label := scenario.joint_label]
        for name, frame in verdict.build_rows(labels):
            yield (
                name,
                frame.assign(joint_data=label, **joint.diagnostics[scenario.arm - 1])
                if name == "diagnostics"
                else frame,
            )
        if scenario.arm == len(joint.arms) - 1:
            verdicts = [self._tables.get(item) for item in self._scenarios if item.joint_label == label]
            claims = [item.contrast_claims if item else None for item in verdicts]
            if table := joint.build_table(self._policy or _FREE_TREATMENT, claims):
                yield from _iter_decision_rows(table, self._policy, labels | {"data": label})


def _iter_decision_rows(
    table: HeldOutTable, policy: Policy | None, labels: dict[str, Any]
) -> Iterator[tuple[str, pd.DataFrame]]:
    frames = evaluate_subgroups(table) | (evaluate_policy(table, policy) if policy else {})
    yield from ((name, frame.assign(**labels)) for name, frame in frames.items())


def check_policy(policy: Policy, scenario: Scenario, trial: Trial) -> None:
    """Raise `UserError` if ``policy`` cannot be evaluated on ``trial``. It needs no fit."""
    if not _has_verdict(trial):
        raise UserError("policy needs one fixed table, without split=rct. For a benchmark, use objective=policy_value.")
    if not any(_has_intervals(selector.scorings[0]) for selector in scenario.selectors):
        raise UserError("policy needs the metric dr or r, on cross-fitted nuisances. Add 'metric=extend_list(dr)'.")
    draw = trial.contrast.draw if trial.contrast else trial.draw
    build_costs(policy, int(draw.sample.w.max()), len(draw.sample), draw.cost_columns)
    for name, costs in draw.cost_columns.items():
        if costs.any() and not costs[draw.sample.w == 0].any():
            raise UserError(
                f"policy.cost: the column {name!r} is 0 in every control row, so it records what was spent. Give every "
                "row the cost that treating it would have."
            )


def _has_verdict(trial: Trial) -> bool:
    """Return whether the trial splits a fixed table, and was not confounded on purpose by ``split=rct``."""
    return not trial.rct and bool(trial.draw.unit or trial.draw.truth is None)


def _has_intervals(scoring: Scoring) -> bool:
    """Return whether the metric has valid intervals, and nuisances that were fitted without the scored row."""
    metric, nuisance = scoring
    traits = metrics[metric.name].traits
    is_in_sample = nuisance is not None and nuisance.params["protocol"] == "in_sample"
    return traits.paired_intervals and traits.quadratic and not is_in_sample


def _iter_trial_statistics(
    scored: ScoredTrial, selector: Selector, sample: Sample, row_mask: Array | slice, with_ranking: bool
) -> Iterator[tuple[str, RowLosses]]:
    """Yield the statistics of one metric on ``sample``, which holds the validation rows in ``row_mask``."""
    scores, estimates = scored.get_scores(selector), scored.fitted.nuisances[selector.scorings[0]]
    assert not isinstance(scores, TaskFailure)
    assert not isinstance(estimates, TaskFailure)
    effects, fold_of_row = scored.effects[:, row_mask], scored.fitted.fold_of_row
    fold_of_row = None if fold_of_row is None else fold_of_row[row_mask]
    values = Nuisances({name: array[..., row_mask] for name, array in estimates.values.items()})
    nuisances = derive_dr_nuisances(sample, values)
    loss = QuadraticLoss.from_row_loss(scores.evaluate, scored.sample, row_mask)
    yield from iter_statistics(
        effects, sample, loss, build_r_loss(sample, nuisances) if nuisances else loss, fold_of_row
    )
    if with_ranking and nuisances:
        centered = center_effects(effects, sample, np.ones(len(sample)), fold_of_row)
        yield "autoc", compute_autoc(centered, sample, nuisances)
        yield "qini", compute_qini(centered, sample, nuisances)
