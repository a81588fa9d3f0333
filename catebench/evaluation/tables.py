"""Turn scored trials into the study's long tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from catebench.data.splitting import Trial
from catebench.errors import TaskFailure, UserError
from catebench.evaluation.oracle import (
    Objective,
    Oracle,
    build_oracles,
    get_objectives,
    rank_losses,
    tabulate_objectives,
)
from catebench.evaluation.selection import ScoredTrial, pad_with_nan
from catebench.evaluation.summary import SELECTOR, summarize_validity
from catebench.nuisances.cross_fitting import get_true_nuisance
from catebench.registry import metrics, rules
from catebench.study import (
    NO_NUISANCE,
    PEHE,
    Candidate,
    ComponentConfig,
    Scenario,
    Selector,
    Study,
    get_swept_columns,
    is_swept_column,
)
from catebench.types import Array, Sample, Truth

COLUMNS = {
    "candidates": "data seed candidate learner model status reason root_pehe ate true_ate first_stage",
    "scores": "data seed candidate metric nuisance score se rank status reason",
    "validity": "data seed metric nuisance rule selected kendall spearman top1 regret relative_regret median_gap "
    "outcome_sd root_pehe status reason aside unit objective",
    "weights": "data seed metric nuisance rule candidate weight",
    "nuisance_errors": "data seed metric nuisance target rmse true_sd clipped",
    "timings": "data seed fit model seconds cached",
    "warnings": "data seed source model message count",
}
_RESERVED_COLUMNS = "scope trials rank score color ate_error best_value"  # of the tables that are joined with those
_OK = {"status": "ok", "reason": ""}
_UNSCORED = "The metric cannot score this candidate."

Block = dict[str, Any]
"""Some rows of a table: each column is one value for all of them, or a list or array with one for candidate."""


class InputCollector:
    """Collects what was read from each scenario's table, from the first trial that it is given."""

    def __init__(self, study: Study) -> None:
        self._scenarios = study.scenarios
        self._rows: dict[Scenario, list[dict[str, Any]]] = {}

    def add_split(self, scenario: Scenario, trial: Trial) -> None:
        """Record a trial's table. No fit is needed."""
        if scenario not in self._rows:
            draw, rows = (
                (trial.contrast.draw, trial.contrast.table.rows)
                if trial.contrast
                else (trial.draw, trial.validation.rows)
            )
            count = scenario.data.params.get("n") and len(trial.train.rows) + len(rows)
            self._rows[scenario] = draw.provenance.to_rows(count if count != len(draw.sample) else None)

    def build_frames(self) -> dict[str, pd.DataFrame]:
        """Build the ``inputs`` table, unless all the data are generated."""
        rows = [{"data": scenario.label, **row} for scenario in self._scenarios for row in self._rows.get(scenario, ())]
        return {"inputs": pd.DataFrame(rows)} if rows else {}


class TableCollector:
    """Collects the trials in any order, and gives tables in the study's order."""

    def __init__(self, study: Study) -> None:
        self._scenario_indices = {scenario: index for index, scenario in enumerate(study.scenarios)}
        self._objectives = _tabulate_study_objectives(study)
        self._blocks: dict[str, list[tuple[tuple[int, int], Block]]] = defaultdict(list)
        # Trials with the same pool share one copy of its labels.
        self._get_candidate_columns, self._get_pool_columns = cache(_get_candidate_columns), cache(get_pool_columns)

    def add_skipped_trial(self, scenario: Scenario, seed: int, failure: TaskFailure) -> None:
        """Record a trial that has no data."""
        self._add_block("candidates", scenario, seed, self._get_candidate_columns(scenario.pool) | vars(failure))
        for selector in scenario.selectors:
            for objective in scenario.objectives:
                row = _get_selector_columns(selector) | _get_objective_columns(objective) | vars(failure)
                self._add_block("validity", scenario, seed, row)

    def add_trial(self, scored: ScoredTrial) -> None:
        """Record a trial, and evaluate its candidates and selectors against the oracle if there is one."""
        scenario, trial = scored.scenario, scored.trial
        has_pehe = any(config.label == PEHE.label for config in scenario.objectives)
        oracles = build_oracles(scored, scenario.objectives if has_pehe else (PEHE, *scenario.objectives))
        candidates = tuple(scored.fitted.predictions)
        self._add_block(
            "candidates",
            scenario,
            trial.seed,
            self._get_candidate_columns(candidates) | _evaluate_candidates(scored, oracles.values()),
        )
        if timings := scored.fitted.timings:
            self._add_block("timings", scenario, trial.seed, {key: _get_column(timings, key) for key in timings[0]})
        pool = self._get_pool_columns(tuple(scored.pool))
        labels = pool["candidate"]
        outcome_sd = float(np.concatenate([trial.train.sample.y, trial.validation.sample.y]).std(ddof=1))
        agreements: dict[tuple[str, str], dict[ComponentConfig, Block]] = {}
        for selector in sorted(scenario.selectors, key=lambda selector: selector in scored.fitted.skip_reasons):
            scoring = get_scoring_columns(selector)
            if (key := (scoring["metric"], scoring["nuisance"])) not in agreements:
                block = _tabulate_scores(scored, selector)
                self._add_block("scores", scenario, trial.seed, pool | scoring | block)
                for errors in _iter_nuisance_errors(scored, selector):
                    self._add_block("nuisance_errors", scenario, trial.seed, scoring | errors)
                agreements[key] = {
                    config: oracle.compute_rank_correlations(block["rank"])
                    for config, oracle in oracles.items()
                    if isinstance(oracle, Oracle) and "rank" in block
                }
        for selector in scenario.selectors:
            row = _get_selector_columns(selector) | {"outcome_sd": outcome_sd, "unit": trial.draw.unit or ""}
            weights, evaluations = scored.compute_weights(selector), {}
            if isinstance(weights, TaskFailure):
                row |= vars(weights)
            else:
                blend, selected = rules[selector.rule.name].traits.blend, labels[weights > 0]
                if blend:
                    blend_columns = {"candidate": selected, "weight": weights[weights > 0]}
                    self._add_block("weights", scenario, trial.seed, _get_selector_columns(selector) | blend_columns)
                row |= _OK | {"selected": "|".join(selected), "aside": get_exclusion_reason(scored, selector)}
                scoring = get_scoring_columns(selector)
                for config in scenario.objectives if oracles else ():
                    evaluation = _evaluate_selection(scored, oracles[config], weights, blend)
                    if "regret" in evaluation:
                        evaluation |= agreements[scoring["metric"], scoring["nuisance"]][config]
                    evaluations[config] = evaluation
            for config in scenario.objectives:
                block = row | _get_objective_columns(config) | evaluations.get(config, {})
                self._add_block("validity", scenario, trial.seed, block)
        for (source, model, message), count in sorted(scored.collect_warnings().items()):
            row = {"source": source, "model": model, "message": message, "count": count}
            self._add_block("warnings", scenario, trial.seed, row)

    def build_frames(self) -> dict[str, pd.DataFrame]:
        """Build every table, by file name. This releases the trials, so it can be called only once."""
        frames = {name: self._build_frame(name) for name in COLUMNS} | {"objectives": self._objectives}
        frames |= summarize_validity(frames["validity"], get_objectives(frames))
        for name in ("weights", "nuisance_errors", "warnings"):
            if frames[name].empty:
                del frames[name]
        return frames

    def _add_block(self, table: str, scenario: Scenario, seed: int, block: Block) -> None:
        trial = {"data": scenario.label, "seed": seed, **get_swept_columns([scenario.data, scenario.split])}
        self._blocks[table].append(((self._scenario_indices[scenario], seed), trial | block))

    def _build_frame(self, table: str) -> pd.DataFrame:
        blocks = [block for _, block in sorted(self._blocks.pop(table, ()), key=lambda entry: entry[0])]
        sizes = [
            next((len(value) for value in block.values() if isinstance(value, list | np.ndarray)), 1)
            for block in blocks
        ]
        swept = sorted(filter(is_swept_column, {column for block in blocks for column in block}))
        value_columns = list(self._objectives["column"]) if table in ("candidates", "validity") else []
        columns = {}
        for column in dict.fromkeys([*COLUMNS[table].split(), *value_columns, *swept]):
            cells: list[Any] = []
            for block, size in zip(blocks, sizes, strict=True):
                value = block.pop(column, np.nan)
                value = value.tolist() if isinstance(value, np.ndarray) else value
                cells.extend(value if isinstance(value, list) else [value] * size)
            columns[column] = pd.Series(cells, dtype=object if column in swept else None)  # 500 stays 500, not 500.0
        return pd.DataFrame(columns, copy=False)


def _get_column(rows: list[Block], key: str) -> Array:
    cells = [row[key] for row in rows]
    return np.array(cells, dtype=object if isinstance(cells[0], str) else None)


def _evaluate_candidates(scored: ScoredTrial, oracles: Iterable[Oracle | TaskFailure]) -> Block:
    states = [
        vars(scored.failures[candidate]) if candidate in scored.failures else _OK
        for candidate in scored.fitted.predictions
    ]
    block: Block = {key: [state[key] for state in states] for key in _OK} if scored.failures else dict(_OK)
    test = scored.trial.test or scored.trial.validation
    if scored.pool:
        block["ate"] = pad_with_nan(test.sample.mean(scored.test_effects), scored.fitted_mask)
    for oracle in oracles:
        if isinstance(oracle, Oracle):
            block[oracle.objective.column] = pad_with_nan(oracle.values, scored.fitted_mask)
            block["true_ate"] = float(test.sample.mean(oracle.target))
    return block


def _evaluate_selection(scored: ScoredTrial, oracle: Oracle | TaskFailure, weights: Array, blend: bool) -> Block:
    """Return the columns of a validity row that depend on the objective, or the status of its failure."""
    if isinstance(oracle, TaskFailure):
        return vars(oracle)
    result = scored.catch_errors(oracle.config, oracle.evaluate_selection, weights, blend)
    return vars(result) if isinstance(result, TaskFailure) else result | {"median_gap": oracle.median_gap}


def _tabulate_study_objectives(study: Study) -> pd.DataFrame:
    return tabulate_objectives(dict.fromkeys(config for item in study.scenarios for config in item.objectives))


def require_distinct_columns(study: Study) -> None:
    """Raise `UserError` if the values of one of the study's objectives would overwrite another column."""
    owners = dict.fromkeys(f"{COLUMNS['candidates']} {COLUMNS['validity']} {_RESERVED_COLUMNS}".split(), "")
    owners[Objective.from_config(PEHE).column] = PEHE.label
    for label, column in _tabulate_study_objectives(study)[["objective", "column"]].itertuples(index=False):
        if owners.setdefault(column, label) != label:
            raise UserError(
                f"objective={label} would overwrite the column {column!r}. Rename it, or register it with another "
                "`column`."
            )


def _get_objective_columns(objective: ComponentConfig) -> Block:
    return {"objective": objective.label, **get_swept_columns([objective])}


def _tabulate_scores(scored: ScoredTrial, selector: Selector) -> Block:
    scores = scored.get_scores(selector)
    if isinstance(scores, TaskFailure):
        return dict(vars(scores))
    block: Block = {"score": scores.scored.score, "se": scores.scored.se, "rank": rank_losses(scores.losses), **_OK}
    if (unscored := np.isnan(scores.losses)).any():
        block["status"] = ["skipped" if flag else "ok" for flag in unscored]
        block["reason"] = [_UNSCORED if flag else "" for flag in unscored]
    return block


def _iter_nuisance_errors(scored: ScoredTrial, selector: Selector) -> Iterator[Block]:
    """Yield the error on the validation rows of each nuisance that the selector's metric read, if there is a truth."""
    if (truth := scored.trial.validation.truth) is None or selector in scored.fitted.skip_reasons:
        return
    if isinstance(estimates := scored.fitted.nuisances[selector.scorings[0]], TaskFailure):
        return
    for name, values in estimates.values.items():
        errors = scored.catch_errors(selector.metric, _compute_nuisance_error, name, values, truth, scored.sample)
        block = {"target": name} | ({} if isinstance(errors, TaskFailure) else errors)
        if name in estimates.unclipped:
            block["clipped"] = float(np.mean(estimates.unclipped[name] != values))
        yield block


def _compute_nuisance_error(name: str, values: Array, truth: Truth, sample: Sample) -> Block:
    """Return the RMSE of ``values``, and that of the best constant. Several outputs, such as two arms, are pooled."""
    expected = np.broadcast_to(get_true_nuisance(name, truth), values.shape)
    deviations = {"rmse": values - expected, "true_sd": expected - sample.mean(expected)[..., None]}
    return {key: float(np.sqrt(sample.mean(deviation**2).mean())) for key, deviation in deviations.items()}


def get_exclusion_reason(scored: ScoredTrial, selector: Selector) -> str:
    """Return why a selector cannot be the leader, or an empty string."""
    traits, scores = metrics[selector.metric.name].traits, scored.get_scores(selector)
    if traits.yardstick or traits.oracle:
        return "yardstick"
    if selector.nuisance and selector.nuisance.uses_truth:
        return "true nuisances"
    return "part of the pool" if not isinstance(scores, TaskFailure) and np.isnan(scores.losses).any() else ""


def _get_candidate_columns(candidates: Sequence[Candidate]) -> Block:
    return {
        "candidate": [candidate.label for candidate in candidates],
        "learner": [candidate.learner.label for candidate in candidates],
        "model": [candidate.model.label if candidate.model else "" for candidate in candidates],
        "first_stage": [candidate.first_stage.label if candidate.first_stage else "" for candidate in candidates],
        **_tabulate_swept_parameters([candidate.configs for candidate in candidates]),
    }


def _tabulate_swept_parameters(rows: list[list[ComponentConfig]]) -> Block:
    cells = [get_swept_columns(configs) for configs in rows]
    return {key: [row.get(key, np.nan) for row in cells] for key in {key for row in cells for key in row}}


def _get_selector_columns(selector: Selector) -> Block:
    return dict(zip(SELECTOR, selector.labels, strict=True)) | get_swept_columns(selector.configs)


def get_pool_columns(pool: Sequence[Candidate]) -> Block:
    """Return the candidates' labels and swept parameters."""
    labels = np.array([candidate.label for candidate in pool], dtype=object)
    return {"candidate": labels, **_tabulate_swept_parameters([candidate.configs for candidate in pool])}


def get_scoring_columns(selector: Selector) -> Block:
    """Return the labels and swept parameters of a selector's metric and nuisance option."""
    nuisance = selector.scorings[0][1]
    swept = get_swept_columns([selector.metric, *([nuisance] if nuisance else [])])
    return {"metric": selector.metric.label, "nuisance": nuisance.label if nuisance else NO_NUISANCE, **swept}
