"""Objectives as the tables describe them, and a pool's values, rank correlation and regret within one trial."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.stats import kendalltau, rankdata

from catebench.errors import TaskFailure, UserError
from catebench.evaluation.selection import ScoredTrial
from catebench.registry import objectives
from catebench.seeds import compute_digest
from catebench.study import ComponentConfig, format_label, format_value
from catebench.types import Array, Effects, Sample, Scores, as_read_only

_OBJECTIVE_COLUMNS = ["objective", "column", "direction", "title", "in_outcome_units", "description"]


@dataclass(frozen=True)
class Objective:
    """A row of the ``objectives`` table: all that is needed to read an objective's results without its code.

    ``label`` is its value in the column ``objective``, and ``column`` names the column that holds its values.
    """

    label: str
    column: str
    direction: str
    title: str
    in_outcome_units: bool
    description: str

    @classmethod
    def from_config(cls, config: ComponentConfig, shared_params: Mapping[str, object] | None = None) -> Self:
        """Describe a registered objective. The description ends with ``shared_params``."""
        component = objectives[config.name]
        traits, is_renamed = component.traits, config.option != config.name
        column = f"true_{config.option}" if is_renamed or not traits.column else traits.column
        title = config.option if is_renamed or not traits.title else traits.title
        settings = ", ".join(f"{key}={format_value(value)}" for key, value in (shared_params or {}).items())
        return cls(
            config.label,
            format_label(column, config.swept),
            traits.direction,
            format_label(f"{title} ", config.swept).strip(),
            traits.in_outcome_units,
            f"{component.summary} Here {settings}.".strip() if settings else component.summary,
        )

    @property
    def sign(self) -> int:
        """The factor that turns its values into losses."""
        return 1 if self.direction == "lower" else -1

    @property
    def noun(self) -> str:
        """The generic term for its values."""
        return "error" if self.direction == "lower" else "value"


def tabulate_objectives(configs: Iterable[ComponentConfig]) -> pd.DataFrame:
    """Build the ``objectives`` table, with one row for each distinct label of ``configs``."""
    by_label = defaultdict(list)
    for config in configs:
        by_label[config.label].append(config)
    rows = []
    for first, *others in by_label.values():  # a ${} reference can make a parameter differ between scenarios
        shared = {key: value for key, value in first.params.items() if all(c.params[key] == value for c in others)}
        rows.append(astuple(Objective.from_config(first, shared)))
    return pd.DataFrame(rows, columns=_OBJECTIVE_COLUMNS)


def get_objectives(tables: Mapping[str, pd.DataFrame]) -> list[Objective]:
    """Return the objectives of a study's ``tables``, in the study's order."""
    rows = tables["objectives"][_OBJECTIVE_COLUMNS].fillna({"description": ""})
    return [Objective(*row) for row in rows.itertuples(index=False)]


def select_objective(tables: Mapping[str, pd.DataFrame], objective: Objective) -> dict[str, pd.DataFrame]:
    """Return ``tables`` without the rows of other objectives."""
    return {
        name: table[table["objective"] == objective.label] if "objective" in table else table
        for name, table in tables.items()
    }


def concatenate_objectives(parts: Mapping[Objective, pd.DataFrame]) -> pd.DataFrame:
    """Concatenate one table's ``parts``, adding the column ``objective``."""
    return pd.concat([part.assign(objective=objective.label) for objective, part in parts.items()], ignore_index=True)


def rank_losses(losses: Scores) -> Array:
    """Rank ``losses`` in ascending order from 1, averaging ties. A NaN loss gets a NaN rank."""
    return rankdata(losses, nan_policy="omit")


def blend_effects(weights: Array, effects: Effects) -> Array:
    """Compute the weighted sum of ``effects`` of shape (n_candidates, n_rows), of shape (n_rows,)."""
    return (weights[weights != 0, None] * effects[weights != 0]).sum(axis=0)


class Oracle:
    """One objective's evaluation of a pool on the test rows.

    Parameters
    ----------
    config : ComponentConfig
        The objective.
    effects : ndarray of shape (n_candidates, n_rows)
    target : ndarray of shape (n_rows,)
        The true effect.
    sample : Sample

    Attributes
    ----------
    objective : Objective
    values, losses : ndarray of shape (n_candidates,)
        Each candidate's value, and that value with the sign that makes lower better.
    """

    def __init__(self, config: ComponentConfig, effects: Effects, target: Array, sample: Sample) -> None:
        self.config, self.effects, self.target, self.sample = config, effects, as_read_only(target), sample
        self.objective = Objective.from_config(config)
        self.values = self.compute_values(effects)
        self.losses = self.objective.sign * self.values

    @cached_property
    def median_gap(self) -> float:
        """The regret of the pool's median candidate. Identical predictions count once."""
        # Adding 0 makes -0.0 and 0.0 the same bytes.
        distinct = {compute_digest(row + 0.0): loss for row, loss in zip(self.effects, self.losses, strict=True)}
        return float(np.median(list(distinct.values())) - self.losses.min())

    def compute_values(self, effects: Effects) -> Scores:
        """Compute the objective of ``effects`` of shape (n_candidates, n_rows), of shape (n_candidates,)."""
        component, label = objectives[self.config.name], self.config.label
        returned = np.asarray(component.target(effects, self.target, self.sample, **self.config.params), dtype=float)
        if returned.shape not in (effects.shape, effects.shape[:1]):
            raise UserError(
                f"Objective {label!r} returned shape {returned.shape}; expected {effects.shape} or {effects.shape[:1]}."
            )
        values = self.sample.mean(returned) if returned.ndim == 2 else returned
        if tolerance := component.traits.tie_tolerance:
            magnitudes = self.sample.mean(np.abs(returned)) if returned.ndim == 2 else np.abs(returned)
            values = _merge_ties(values, tolerance * magnitudes)
        if component.traits.transform:
            values = component.traits.transform(values)
        # An infinite loss is a valid result: the squared error of an extreme prediction overflows.
        if invalid_count := int((~(self.objective.sign * values > -np.inf)).sum()):
            raise FloatingPointError(
                f"Objective {label!r} returned NaN or infinity for {invalid_count} of {len(effects)} candidates."
            )
        return values + 0.0  # no -0.0 in the tables

    def compute_rank_correlations(self, rank: Array) -> dict[str, float]:
        """Compute Kendall's tau-b and Spearman's rho between ``rank`` and the oracle's ranks, ignoring NaN ranks."""
        ranked_mask = ~np.isnan(rank)
        rank, losses = rank[ranked_mask], self.losses[ranked_mask]
        if len(rank) < 2 or np.ptp(rank) == 0 or losses.min() == losses.max():
            return {"kendall": np.nan, "spearman": np.nan}
        # Rounded, because both divide by square roots and a perfect ranking must give exactly 1.
        return {
            "kendall": round(float(kendalltau(rank, losses).statistic), 14),
            # spearmanr would also compute a p-value.
            "spearman": round(float(np.corrcoef(rank, rankdata(losses))[0, 1]), 14),
        }

    def evaluate_selection(self, weights: Array, blend: bool) -> dict[str, float]:
        """Compute top-1, regret and the value of ``weights``: the blend's own, or the mean over tied candidates."""
        sign, best_loss, selected_mask = self.objective.sign, float(self.losses.min()), weights != 0
        if blend:
            (value,) = self.compute_values(blend_effects(weights, self.effects)[None])
            regret, top1 = float(sign * value - best_loss) + 0.0, np.nan
        else:
            regret = float(np.average(self.losses[selected_mask] - best_loss, weights=weights[selected_mask]))
            top1 = float(np.average(self.losses[selected_mask] == best_loss, weights=weights[selected_mask]))
        best_value = sign * best_loss
        return {
            "top1": top1,
            "regret": regret,
            "relative_regret": regret / best_value if best_value > 0 else np.nan,
            self.objective.column: best_value + sign * regret,
        }


def _merge_ties(values: Scores, tolerances: Array) -> Scores:
    """Give the same value to neighbors in sorted order that differ by no more than both their ``tolerances``."""
    order = np.argsort(values)
    is_tied = np.diff(values[order]) <= np.minimum(tolerances[order][1:], tolerances[order][:-1])
    is_first = np.concatenate([[True], ~is_tied])
    return values[order][is_first][is_first.cumsum() - 1][np.argsort(order)]


def build_oracles(
    scored: ScoredTrial, configs: Sequence[ComponentConfig]
) -> dict[ComponentConfig, Oracle | TaskFailure]:
    """Evaluate a trial's pool by each objective of ``configs``. The result is empty without a truth or a pool."""
    test = scored.trial.test or scored.trial.validation
    if not (test.truth and scored.pool):
        return {}
    return {
        config: scored.catch_errors(config, Oracle, config, scored.test_effects, test.truth.effect, test.sample)
        for config in configs
    }
