"""Gather each scenario's first trial into the ``views`` tables."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from catebench.data.splitting import Trial
from catebench.errors import TaskFailure
from catebench.evaluation import curves
from catebench.evaluation.curves import MIN_ROWS, Block
from catebench.evaluation.oracle import Oracle, build_oracles
from catebench.evaluation.selection import ScoredTrial
from catebench.evaluation.verdict.diagnostics import derive_dr_nuisances
from catebench.metrics.losses import compute_dr_scores
from catebench.metrics.targeting import is_constant
from catebench.registry import metrics
from catebench.study import Scenario, Study
from catebench.types import Array, Draw, Nuisances

_SMALL_POOL = 4


class PlotDataCollector:
    """Takes trials in seed order, and keeps the bins of each scenario's first."""

    def __init__(self, study: Study) -> None:
        self._scenarios = study.scenarios
        self._tables: dict[Scenario, dict[str, pd.DataFrame]] = {}

    def add_trial(self, scored: ScoredTrial) -> None:
        """Add one trial."""
        if scored.scenario in self._tables or scored.trial.rct:
            return
        blocks: dict[str, list[Block]] = defaultdict(list)
        with np.errstate(all="ignore"):  # an extreme prediction may overflow, and its bins are then not drawn
            for name, block in _iter_blocks(scored):
                blocks[name].append({"data": scored.scenario.label, "seed": scored.trial.seed, **block})
        self._tables[scored.scenario] = {name: _concatenate_blocks(parts) for name, parts in blocks.items()}

    def build_frames(self) -> dict[str, pd.DataFrame]:
        """Build each table that has rows, by file name."""
        parts: dict[str, list[pd.DataFrame]] = defaultdict(list)
        for scenario in self._scenarios:
            for name, frame in self._tables.get(scenario, {}).items():
                if len(frame):
                    parts[f"views/{name}"].append(frame)
        return {name: pd.concat(frames, ignore_index=True) for name, frames in parts.items()}


def _concatenate_blocks(blocks: list[Block]) -> pd.DataFrame:
    """Join blocks of labels and equally long arrays. A DataFrame for each would cost more than its numbers."""
    columns: dict[str, list[Any]] = defaultdict(list)
    total_count = 0
    for block in blocks:
        arrays = {name: values.tolist() for name, values in block.items() if isinstance(values, np.ndarray)}
        row_count = len(next(iter(arrays.values())))
        for name in block if row_count else ():
            columns[name] += arrays.get(name) or [block[name]] * row_count
        total_count += row_count
        for values in columns.values():
            values += [np.nan] * (total_count - len(values))
    return pd.DataFrame(columns)


def _iter_blocks(scored: ScoredTrial) -> Iterator[tuple[str, Block]]:
    draw, test = _select_used_rows(scored.trial), scored.trial.test or scored.trial.validation
    column = _select_covariate(scored)
    yield "names", _get_axis_names(draw, column)
    yield from (("curves", block) for block in curves.compute_data_curves(draw.sample, draw.truth, column))
    yield from (("histograms", block) for block in curves.compute_data_histograms(draw.sample, column))
    nuisances = _get_dr_nuisances(scored)
    if draw.truth and draw.truth.e is not None:
        overlap = curves.compute_overlap_histograms("true", draw.sample, draw.truth.e)
    elif draw.sample.propensity is not None:
        overlap = curves.compute_overlap_histograms("stated", draw.sample, draw.sample.propensity)
    else:
        overlap = curves.compute_overlap_histograms("estimated", scored.sample, nuisances[1]) if nuisances else iter(())
    yield from (("histograms", block) for block in overlap)
    if not scored.pool:
        return

    x, along = test.sample.X[:, column], curves.bin_covariate(test.sample, column)
    if test.truth:
        truth = test.truth.effect
        by_truth = curves.bin_true_effect(test.sample, truth)
        for index in _select_plotted_candidates(scored):
            labels, effect = {"candidate": scored.pool[index].label}, scored.test_effects[index]
            yield (
                "effects",
                labels | {"along": "covariate", **curves.compute_curve(along, x, effect), "true": along.mean(truth)},
            )
            yield "effects", labels | {"along": "truth", **curves.compute_curve(by_truth, truth, effect)}
        return
    # The verdict's leader is known only after the last split, so every candidate is kept.
    scores = compute_dr_scores(scored.sample, nuisances[0]) if nuisances else None
    for candidate, effect, test_effect in zip(scored.pool, scored.effects, scored.test_effects, strict=True):
        labels = {"candidate": candidate.label}
        yield "effects", labels | {"along": "covariate", **curves.compute_curve(along, x, test_effect)}
        if scores is not None and len(scores) >= MIN_ROWS:
            yield "calibration", labels | curves.compute_calibration_curve(scored.sample, effect, scores)
            yield "targeting", labels | curves.compute_targeting_curve(scored.sample, effect, scores)


def _select_used_rows(trial: Trial) -> Draw:
    """Return the trial's draw without the rows that ``data.n`` leaves out."""
    draw, rows = trial.draw, np.sort(np.concatenate([partition.rows for partition in trial.parts]))
    if draw.fresh or len(rows) == len(draw.sample):
        return draw
    return replace(draw, sample=draw.sample.take(rows), truth=draw.truth and draw.truth.take(rows))


def _select_covariate(scored: ScoredTrial) -> int:
    """Select the column that best explains the true effect, or else of the pool's median estimate or of the outcome."""
    draw, test = scored.trial.draw, scored.trial.test or scored.trial.validation
    if draw.truth and not is_constant(draw.truth.effect):
        return curves.select_plot_covariate(draw.sample, draw.truth.effect)
    if not draw.truth and scored.pool and not is_constant(estimate := np.median(scored.test_effects, axis=0)):
        return curves.select_plot_covariate(test.sample, estimate)
    return curves.select_plot_covariate(draw.sample, draw.sample.y)


def _get_axis_names(draw: Draw, column: int) -> Block:
    """Return the names of the covariate, the outcome, the treatment and the covariate's common categories."""
    sample = draw.sample
    covariate = sample.columns[column] if sample.columns else f"x{column + 1}"
    rows = [("covariate", None, covariate)]
    rows += [("outcome", None, draw.provenance.outcome), ("treatment", None, draw.provenance.treatment)]
    if column in sample.categorical:
        levels = sample.schema[column].levels if sample.schema else {}
        for code in curves.bin_covariate(sample, column).mean(sample.X[:, column]).round().astype(int):
            rows.append(("category", code, " ".join(str(levels.get(code, f"category {code}")).split())))
    roles, codes, names = zip(*rows, strict=True)
    return {"role": np.array(roles), "code": np.array(codes, dtype=float), "name": np.array(names, dtype=object)}


def _get_dr_nuisances(scored: ScoredTrial) -> tuple[Nuisances, Array] | None:
    """Return held-out nuisances that give DR scores, and their propensity before clipping."""
    for selector in sorted(
        scored.selectors, key=lambda selector: -metrics[selector.metric.name].traits.verdict_priority
    ):
        estimates = scored.fitted.nuisances[selector.scorings[0]]
        if isinstance(estimates, TaskFailure) or not selector.nuisance:
            continue
        values = derive_dr_nuisances(scored.sample, estimates.values)
        if values and selector.nuisance.params["protocol"] != "in_sample":
            return values, estimates.unclipped.get("e", values.e)
    return None


def _select_plotted_candidates(scored: ScoredTrial) -> list[int]:
    """Select the best, median and worst candidates by each objective, and those that a metric ranks first."""
    indices: set[np.intp] = set()
    for oracle in build_oracles(scored, scored.scenario.objectives).values():
        if isinstance(oracle, Oracle):
            order = np.argsort(oracle.losses, kind="stable")
            indices.update(order if len(order) <= _SMALL_POOL else order[[0, len(order) // 2, -1]])
    for selector in scored.scenario.selectors:
        if not isinstance(scores := scored.get_scores(selector), TaskFailure):
            indices.add(np.nanargmin(scores.losses))
    return sorted(map(int, indices))
