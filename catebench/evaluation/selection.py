"""Score a trial's pool on the validation rows, and apply each rule. The test rows are not used."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from catebench.data.splitting import DataPartition, Trial
from catebench.errors import NotApplicable, TaskFailure, UserError
from catebench.registry import metrics, rules
from catebench.rules import Evidence
from catebench.scoring import MetricScores, summarize_losses
from catebench.seeds import derive_seed
from catebench.study import Candidate, ComponentConfig, Scenario, Scoring, Selector
from catebench.types import Array, Effects, Nuisances, Scores, as_read_only
from catebench.warning_counts import WarningCounts, count_warnings

TABLE_NUISANCES = ("mu0", "mu1", "e")
"""What the average effect of a table is estimated from."""
_MAX_LISTED_CANDIDATES = 3


@dataclass(frozen=True, eq=False)
class NuisanceEstimates:
    """A metric's nuisances on the validation rows. ``unclipped`` holds an estimated propensity before its clip."""

    values: Nuisances
    unclipped: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class FittedTrial:
    """The arrays that the runner computed for one trial.

    Attributes
    ----------
    predictions : dict
        For each candidate, shape (1 or 3, validation + test rows): the effect, then any arms' outcomes.
    nuisances : dict
        For each scoring of a selector that is not in ``skip_reasons``.
    timings : list of dict
    warning_counts : Counter
        By fit, model and message.
    fold_of_row : ndarray of shape (validation rows,), optional
        Under cross-validation, the fold whose model predicted each row.
    table_nuisances : tuple, optional
        For a table without a truth: all its rows in this trial, and `TABLE_NUISANCES` cross-fitted over them.
    arm_nuisances : NuisanceEstimates, optional
        For a contrast: those nuisances on its ``predicted_rows``, which ``predictions`` also cover.
    shared_folds : ndarray, optional
        For a contrast: the fold of each row of its ``table``.
    """

    scenario: Scenario
    trial: Trial
    predictions: dict[Candidate, Array | TaskFailure]
    nuisances: dict[Scoring, NuisanceEstimates | TaskFailure]
    skip_reasons: dict[Selector, TaskFailure]
    timings: list[dict[str, Any]]
    warning_counts: Counter[tuple[str, str, str]]
    fold_of_row: Array | None = None
    table_nuisances: tuple[DataPartition, NuisanceEstimates | TaskFailure] | None = None
    arm_nuisances: NuisanceEstimates | TaskFailure | None = None
    shared_folds: Array | None = None


@dataclass(frozen=True, eq=False)
class PoolScores:
    """One metric's scores. In ``losses`` lower is better, and a candidate that the metric cannot score has NaN."""

    scored: MetricScores
    losses: Scores
    evaluate: Callable[[Effects], Array]


class ScoredTrial:
    """Computes a trial's scores and selections on demand, each once.

    Attributes
    ----------
    pool : list of Candidate
        The candidates that were fitted. ``failures`` holds the rest.
    fitted_mask : ndarray of shape (candidates,)
        Which of the trial's candidates are in the pool.
    effects, test_effects : ndarray of shape (pool, rows)
        Their predictions on the validation rows, and on the rows that the oracle uses.
    selectors : list of Selector
        Those that are not skipped.
    """

    def __init__(self, fitted: FittedTrial, debug: bool = False) -> None:
        self.fitted, self.trial, self.scenario, self._debug = fitted, fitted.trial, fitted.scenario, debug
        self.sample = self.trial.validation.sample
        self.selectors = [selector for selector in self.scenario.selectors if selector not in fitted.skip_reasons]
        results = fitted.predictions.items()
        self.failures = {candidate: result for candidate, result in results if isinstance(result, TaskFailure)}
        self._predictions = {candidate: result for candidate, result in results if not isinstance(result, TaskFailure)}
        self.pool = list(self._predictions)
        self.fitted_mask = np.array([candidate in self._predictions for candidate in fitted.predictions])
        self.effects = self.stack_effects(slice(len(self.sample)))
        self.test_effects = self.stack_effects(slice(len(self.sample), None)) if self.trial.test else self.effects
        self._scores: dict[Scoring, PoolScores | TaskFailure] = {}
        self._warning_counts: dict[ComponentConfig, WarningCounts] = defaultdict(Counter)

    def collect_warnings(self) -> Counter[tuple[str, str, str]]:
        """Count the warnings of the fits, and of the metrics and rules run so far, by source, model and message."""
        totals = self.fitted.warning_counts.copy()
        for config, counts in self._warning_counts.items():
            totals.update({(f"{config.group}={config.label}", "", text): count for text, count in counts.items()})
        return totals

    def get_scores(self, selector: Selector) -> PoolScores | TaskFailure:
        """Return the scores of a selector's metric."""
        return self.fitted.skip_reasons.get(selector) or self._get_scores(selector.scorings[0])

    def compute_weights(self, selector: Selector) -> Array | TaskFailure:
        """Compute the selector's weights, of shape (pool,)."""
        if selector in self.fitted.skip_reasons:
            return self.fitted.skip_reasons[selector]
        scores = [self._get_scores(scoring) for scoring in selector.scorings]
        failure = next((result for result in scores if isinstance(result, TaskFailure)), None)
        return failure or self.catch_errors(selector.rule, self._apply_rule, selector, *scores)

    def get_metric_arguments(self, config: ComponentConfig) -> dict[str, Any]:
        """Return the keyword arguments of a metric: its parameters, and those that the runner supplies."""
        metric, arguments = metrics[config.name], dict(config.params)
        if metric.has_parameter("seed"):
            arguments["seed"] = derive_seed(self.trial.seed, config.name, config.params)
        if metric.has_parameter("truth") and metric.traits.oracle:
            arguments["truth"] = self.trial.validation.truth
        if metric.has_parameter("outcomes"):
            arguments["outcomes"] = self._outcomes[1]
        return arguments

    def _get_scores(self, scoring: Scoring) -> PoolScores | TaskFailure:
        if scoring not in self._scores:
            metric, nuisances = scoring[0], self.fitted.nuisances[scoring]
            if isinstance(nuisances, TaskFailure):
                return nuisances
            self._scores[scoring] = self.catch_errors(metric, self._compute_scores, metric, nuisances.values)
        return self._scores[scoring]

    def _compute_scores(self, config: ComponentConfig, nuisances: Nuisances) -> PoolScores:
        metric, sample = metrics[config.name], self.sample  # a closure over self would keep the trial in memory
        arguments = self.get_metric_arguments(config)
        scored_mask = self._outcomes[0] if "outcomes" in arguments else np.ones(len(self.pool), dtype=bool)
        if not scored_mask.any():
            raise NotApplicable("No candidate that this metric can score was fitted.")

        @np.errstate(all="ignore")  # non-finite scores raise FloatingPointError below
        def call_metric(effects: Effects) -> Array:
            return metric.target(effects, sample, nuisances, **arguments)

        effects = self.effects if scored_mask.all() else self.effects[scored_mask]
        with np.errstate(all="ignore"):
            scored = summarize_losses(call_metric(effects), sample, len(effects))
        # Selecting among the remaining candidates would report the regret of a different pool.
        if labels := [self.pool[index].label for index in np.flatnonzero(scored_mask)[~np.isfinite(scored.score)]]:
            names = ", ".join(labels[:_MAX_LISTED_CANDIDATES]) + (", ..." if labels[_MAX_LISTED_CANDIDATES:] else "")
            raise FloatingPointError(
                f"Metric {config.label!r} returned NaN or infinity for {len(labels)} of {len(effects)} candidates: "
                f"{names}."
            )
        if not scored_mask.all():
            fields: list[Any] = [None if x is None else pad_with_nan(x, scored_mask) for x in vars(scored).values()]
            scored = MetricScores(*fields)
        sign = metric.traits.sign
        return PoolScores(scored, sign * scored.score, lambda effects: sign * call_metric(effects))

    def _apply_rule(self, selector: Selector, scores: PoolScores, *consulted: PoolScores) -> Array:
        rule, label, row_losses = rules[selector.rule.name], selector.rule.label, scores.scored.row_losses
        if rule.traits.accepts != "any" and row_losses is None:
            raise NotApplicable(f"The rule {selector.rule.option} needs row losses, which this metric does not have.")
        scored_mask = ~np.isnan(scores.losses)
        indices = slice(None) if scored_mask.all() else scored_mask
        if row_losses is not None and metrics[selector.metric.name].traits.sign < 0:
            row_losses = -row_losses

        def evaluate_finite(effects: Effects) -> Array:
            losses = scores.evaluate(effects)
            if not np.isfinite(losses).all():
                raise FloatingPointError(
                    f"Metric {selector.metric.label!r} returned NaN or infinity for effects that rule {label!r} "
                    "evaluated."
                )
            return losses

        evidence = Evidence(
            losses=as_read_only(scores.losses[indices]),
            row_losses=None if row_losses is None else as_read_only(row_losses[indices]),
            effects=self.effects[indices],
            sample=self.sample,
            learners=tuple(self.pool[index].learner.name for index in np.flatnonzero(scored_mask)),
            evaluate=evaluate_finite,
            consulted={
                config.name: other.losses[indices] for config, other in zip(selector.consulted, consulted, strict=True)
            },
            seed=derive_seed(self.trial.seed, rule.name, selector.rule.params),
        )
        returned = np.asarray(rule.target(evidence, **selector.rule.params), dtype=float)
        if not np.isfinite(returned).all():
            raise FloatingPointError(f"Rule {label!r} returned NaN or infinite weights.")
        if returned.shape != evidence.losses.shape or not np.isclose(returned.sum(), 1) or returned.min() < 0:
            raise UserError(
                f"Rule {label!r} returned shape {returned.shape} with sum {returned.sum():g}; expected "
                f"{len(evidence.losses)} non-negative weights that sum to 1."
            )
        weights = np.zeros(len(self.pool))
        weights[scored_mask] = returned
        return weights

    def catch_errors[Result](
        self, config: ComponentConfig, function: Callable[..., Result], *arguments: Any
    ) -> Result | TaskFailure:
        """Call ``function``, counting its warnings under ``config``, and return its result or its failure."""
        try:
            with count_warnings(self._warning_counts[config], self._debug):
                return function(*arguments)
        except Exception as error:
            if self._debug and not isinstance(error, NotApplicable):
                raise
            return TaskFailure.from_error(error)

    def stack_effects(self, rows: slice) -> Effects:
        """Return the pool's predicted effects on these of the held-out rows."""
        return as_read_only(np.array([values[0, rows] for values in self._predictions.values()]))

    @cached_property
    def _outcomes(self) -> tuple[Array, Array]:
        """A mask of the candidates that predict both arms, and those predictions on the validation rows."""
        outcomes = [values[1:, : len(self.sample)] for values in self._predictions.values()]
        mask = np.array([len(arms) == 2 for arms in outcomes])
        return mask, as_read_only(np.array([arms for arms in outcomes if len(arms)]))


def pad_with_nan(values: Array, present_mask: Array) -> Array:
    """Expand the first axis of ``values`` to the length of ``present_mask``, with NaN where that is False."""
    padded = np.full((len(present_mask), *values.shape[1:]), np.nan)
    padded[present_mask] = values
    return padded
