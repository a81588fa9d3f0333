"""Plan one trial: the distinct fits that its candidates and metrics need, or why they are skipped."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from catebench.data.arms import assign_shared_folds, take_arms
from catebench.data.splitting import DataPartition, Trial
from catebench.errors import NotApplicable, TaskFailure, UserError
from catebench.evaluation.selection import TABLE_NUISANCES
from catebench.learners.adapters.wrapper import has_own_fit
from catebench.learners.base import Learner
from catebench.nuisances.cross_fitting import (
    FoldedRows,
    NuisanceEstimator,
    assign_folds,
    get_true_nuisance,
    require_rows,
)
from catebench.registry import learners, metrics, nuisances, rules
from catebench.runner.components import ComponentFactory, TaskIndex
from catebench.runner.tasks import (
    Task,
    clip_nuisance,
    cross_fit_nuisance,
    cross_fit_without_each_fold,
    cross_validate_candidate,
    fit_candidate,
    predict_all_rows,
    predict_without_each_fold,
    take_rows,
)
from catebench.seeds import compute_digest, derive_seed
from catebench.study import (
    Candidate,
    ComponentConfig,
    Scenario,
    Scoring,
    Selector,
    iter_nuisance_configs,
    make_nuisance_config,
    uses_first_stage,
)
from catebench.types import Array, Sample, as_read_only

Source = Task | Array
"""A fit, or an array that is already known."""

_FOLD_TASKS = {"fold_crossfit": cross_fit_without_each_fold, "fold_train": predict_without_each_fold}
_MAX_POOLED_VALIDATION_ROWS = 100_000  # beyond this, the train rows are not worth the memory of a second copy


class TrialPlan:
    """The work of one trial.

    Attributes
    ----------
    candidates : dict
        For each candidate, the source of its predictions on the held-out rows: validation, then test or, for a
        contrast, the other arms.
    scorings : dict
        For each metric and nuisance option, the source of each nuisance on the validation rows. A source that is longer
        starts with the train rows.
    skip_reasons : dict
        The selectors that cannot work in this trial, as far as that is known before any fit.
    fold_of_row : ndarray of shape (validation rows,) or None
        The folds, under cross-validation.
    shared_folds : ndarray or None
        For a contrast, the folds of all arms' rows.
    table_nuisances : dict
        For a table without a truth, the sources of `TABLE_NUISANCES` on `observed_rows`, then on any rows of
        other arms.
    """

    def __init__(self, scenario: Scenario, trial: Trial, factory: ComponentFactory) -> None:
        self.scenario, self.trial, self._factory = scenario, trial, factory
        self._index = TaskIndex(factory, trial.seed)
        self._learner_configs: dict[Learner, list[ComponentConfig]] = {}
        self._folds_by_count: dict[int, Array] = {}
        self.shared_folds: Array | None = None
        self.candidates: dict[Candidate, Source | TaskFailure]
        self.fold_of_row = self._assign_folds()
        if trial.predictions is None:
            self.candidates = {candidate: _catch_skip(self._plan_candidate, candidate) for candidate in scenario.pool}
        else:
            self.candidates = {
                Candidate(name, ComponentConfig("predictions", name, "", {}), None, None): values[None]
                for name, values in trial.predictions.items()
            }
        scorings = dict.fromkeys(scoring for selector in scenario.selectors for scoring in selector.scorings)
        self.scorings: dict[Scoring, dict[str, Source] | TaskFailure] = {
            scoring: _catch_skip(self._plan_scoring, *scoring) for scoring in scorings
        }
        self.skip_reasons = {
            selector: reason for selector in scenario.selectors if (reason := self._get_skip_reason(selector))
        }
        self.table_nuisances = self._plan_table_nuisances()

    def get_required_scorings(self) -> dict[Scoring, dict[str, Source]]:
        """Return the scorings of the selectors that are not skipped."""
        selectors = (selector for selector in self.scenario.selectors if selector not in self.skip_reasons)
        scorings: dict[Scoring, Any] = self.scorings
        return {scoring: scorings[scoring] for selector in selectors for scoring in selector.scorings}

    def get_required_tasks(self) -> Iterator[Task]:
        """Yield the tasks whose results are scored. The long cross-fits come first, so that workers finish together."""
        sources = [source for by_name in self.get_required_scorings().values() for source in by_name.values()]
        sources += self.table_nuisances.values()
        yield from dict.fromkeys(source for source in (*sources, *self.candidates.values()) if isinstance(source, Task))

    def _assign_folds(self) -> Array | None:
        trial = self.trial
        if trial.draw.prediction_folds is not None:
            return trial.draw.prediction_folds[trial.validation.rows]
        if trial.fold_count is None:
            return None
        if trial.contrast:
            self.shared_folds = self._get_shared_folds(trial.fold_count)
            return self.shared_folds[trial.contrast.own_rows]
        return assign_folds(trial.validation.sample, trial.fold_count, derive_seed(trial.seed, "folds"))

    def _get_shared_folds(self, fold_count: int) -> Array:
        """Return the folds of all arms' rows, which are the same in every contrast."""
        assert self.trial.contrast
        if fold_count not in self._folds_by_count:
            seed = derive_seed(self.trial.seed, "folds")
            self._folds_by_count[fold_count] = assign_shared_folds(self.trial.contrast.table.sample, fold_count, seed)
        return self._folds_by_count[fold_count]

    def _plan_table_nuisances(self) -> dict[str, Source]:
        """Cross-fit over all rows with the primary metric's models. Under cross-validation they are the DR loss's."""
        scorings = [(metric, option) for metric, option in self.get_required_scorings() if option]
        if self.trial.draw.truth is not None or self.trial.rct or not scorings:
            return {}
        _, option = max(scorings, key=lambda scoring: metrics[scoring[0].name].traits.verdict_priority)
        estimators = map(self._factory.build_nuisance_settings(option).build_estimator, TABLE_NUISANCES)
        try:
            sources = [
                self._plan_nuisance(estimator, "crossfit", self.observed_rows, with_other_arms=True)
                for estimator in estimators
            ]
        except NotApplicable:
            return {}
        return dict(zip(TABLE_NUISANCES, sources, strict=True))

    def _get_skip_reason(self, selector: Selector) -> TaskFailure | None:
        metric, rule, option = metrics[selector.metric.name], rules[selector.rule.name], selector.rule.option
        if rule.traits.metric not in (None, metric.name):
            return TaskFailure("skipped", f"The rule {option} works only with metric={rule.traits.metric}.")
        if rule.traits.accepts == "quadratic" and not metric.traits.quadratic:
            return TaskFailure(
                "skipped",
                f"The rule {option} needs a squared-error metric, such as dr or r, not {selector.metric.option}.",
            )
        planned = (self.scorings[scoring] for scoring in selector.scorings)
        return next((failure for failure in planned if isinstance(failure, TaskFailure)), None)

    def _plan_candidate(self, candidate: Candidate) -> Task:
        first_stage, is_cross_validated = candidate.first_stage, self.fold_of_row is not None
        train = self.trial.validation if is_cross_validated else self.trial.train
        require_rows(train.sample, 2, "train", "a fit")
        learner = self._build_learner(candidate.learner, candidate.model, first_stage)
        settings = self._factory.build_nuisance_settings(first_stage)
        protocols = ("fold_crossfit", "fold_train") if is_cross_validated else ("crossfit", "train")
        inputs = {
            name: self._plan_nuisance(estimator, protocols[name not in learner.needs], train, name not in learner.needs)
            for name, estimator in learner.build_nuisance_estimators(settings).items()
        }
        configs, identity = [config for config in (candidate.learner, candidate.model) if config], []
        if first_stage and candidate.learner.name in learners.get_plugins():  # it may fit the first stage by itself
            configs += [*first_stage.models.values(), *iter_nuisance_configs(candidate.learner)]
            identity = [list(first_stage.models), settings.folds, settings.clip]
        return self._index.get_task(
            cross_validate_candidate if is_cross_validated else fit_candidate,
            (learner, train.sample, self._candidate_targets if is_cross_validated else self._held_out_X),
            [self._index.get_row_digest(train.sample), self._candidate_digest, identity],
            configs,
            name=candidate.learner.label,
            size=len(self._candidate_targets.X if is_cross_validated else self._held_out_X)
            * (3 if learner.predicts_arms else 1),
            inputs=inputs,
            fits=learner.fits_effect,
        )

    def _plan_scoring(self, metric: ComponentConfig, option: ComponentConfig | None) -> dict[str, Source]:
        component, validation = metrics[metric.name], self.trial.validation
        if component.has_parameter("truth") and not component.traits.oracle:
            raise UserError(f"The metric {metric.name} takes `truth`, so it must be registered with oracle=True.")
        if component.traits.oracle and validation.truth is None:
            raise NotApplicable("These data have no true effect.")
        if component.has_parameter("outcomes") and not any(map(_predicts_arms, self.candidates)):
            raise NotApplicable(f"The metric {metric.option} needs outcome predictions, which no candidate makes.")
        sources = {}
        if option:
            protocol = component.traits.protocol if option.params["protocol"] == "auto" else option.params["protocol"]
            # Under cross-validation, a row's train rows are the other folds.
            if (protocol == "pooled" and not len(self.trial.train.sample)) or (
                protocol == "train" and self.trial.fold_count
            ):
                protocol = "crossfit"
            settings = self._factory.build_nuisance_settings(option)
            learner = self._build_plug_in_learner(metric.learner, option) if metric.learner else None
            for name in component.traits.needs:
                sources[name] = self._plan_nuisance(settings.build_estimator(name, learner), protocol, validation)
        require_rows(validation.sample, 2, "validation", "a score")
        return sources

    def _plan_nuisance(
        self, estimator: NuisanceEstimator, protocol: Any, partition: DataPartition, with_other_arms: bool = False
    ) -> Source:
        """Plan a nuisance on the rows of ``partition``, or under the protocol ``train`` on all rows of the trial.

        The protocols ``fold_crossfit`` and ``fold_train`` do as ``crossfit`` and ``train``, without each fold in turn.
        For a contrast, ``with_other_arms`` appends the other arms' rows.
        """
        name, traits, fold_count = estimator.component.name, estimator.component.traits, self.trial.fold_count or 1
        if traits.transductive:
            return self._plan_transductive_nuisance(estimator, protocol)
        partitions = self.trial.parts if protocol == "train" else [partition]
        known: list[Any] = [estimator.get_known_values(part.sample) for part in partitions]
        if (contrast := self.trial.contrast) and with_other_arms and known[0] is not None:
            propensities: Any = contrast.table.sample.propensity
            known = [propensities[contrast.predicted_rows, contrast.arm - 1]]
        if known[0] is None and estimator.model is None:
            known = [get_true_nuisance(name, part.truth) for part in partitions]
        if known[0] is not None:
            values = np.concatenate(known, axis=-1)
            return (
                np.broadcast_to(values, (fold_count, *values.shape))
                if protocol in _FOLD_TASKS
                else as_read_only(values)
            )

        train, sample, seed = self.trial.train.sample, partition.sample, self.trial.seed
        is_first_stage = partition is self.trial.train
        if protocol in ("crossfit", "pooled"):
            require_rows(
                sample, estimator.folds, "train" if is_first_stage else "validation", f"{estimator.folds} folds"
            )
        elif protocol == "train":
            require_rows(train, 2, "train", "the protocol 'train'")
        configs, identity = self._describe_estimator(estimator, sample)
        samples = {"train": [train], "pooled": [sample, train]}.get(protocol, [sample])
        is_shared = contrast and protocol in ("crossfit", *_FOLD_TASKS)
        if is_shared and traits.control_only:
            samples = [self._control_sample]
        identity += [self._index.get_row_digest(rows, with_outcome=not traits.is_propensity) for rows in samples]
        if is_shared:
            task = self._plan_contrast_fit(estimator, protocol, identity, configs, with_other_arms)
        elif protocol == "train":
            task = self._index.get_task(
                predict_all_rows,
                (estimator, train, self._held_out_X, seed),
                [*identity, self._held_out_digest],
                configs,
                name=name,
                size=(len(train) + len(self._held_out_X)) * traits.output_count,
            )
        elif protocol in _FOLD_TASKS:
            task = self._index.get_task(
                _FOLD_TASKS[protocol],
                (estimator, sample, self.fold_of_row, self._candidate_targets, seed),
                [*identity, self._held_out_digest],
                configs,
                name=f"{name} (first stage)" if protocol == "fold_crossfit" else name,
                size=fold_count * len(sample) * traits.output_count,
            )
        else:
            task = self._index.get_task(
                estimator.estimate_values,
                (sample, protocol, seed, train if protocol == "pooled" else None),
                [*identity, protocol, None if protocol == "in_sample" else estimator.folds],
                configs,
                name=f"{name} ({'first stage' if is_first_stage else protocol})",
                size=len(sample) * traits.output_count,
            )
        if (clip := estimator.get_clip(train if protocol == "train" else sample)) is None:
            return task
        fields = {"name": name, "size": task.size, "inputs": {"unclipped": task}, "fits": False}
        return self._index.get_task(clip_nuisance, (clip,), clip, [], **fields)

    def _plan_contrast_fit(
        self,
        estimator: NuisanceEstimator,
        protocol: str,
        identity: list[Any],
        configs: list[ComponentConfig],
        with_other_arms: bool,
    ) -> Task:
        """Plan a nuisance on the shared folds. Its key covers the other arms only if it may have to predict them."""
        contrast, name, traits = self.trial.contrast, estimator.component.name, estimator.component.traits
        assert contrast
        is_crossfit, table = protocol == "crossfit", contrast.table.sample
        fold_count = self.trial.fold_count or 1
        folds = self._get_shared_folds(estimator.folds if is_crossfit else fold_count)
        sample, fold_of_row = self.trial.validation.sample, folds[contrast.own_rows]
        predicts_all = with_other_arms or traits.control_only or (is_crossfit and name in TABLE_NUISANCES)
        targets = FoldedRows(table.X, folds) if predicts_all else FoldedRows(sample.X, fold_of_row)
        if traits.control_only:
            sample, fold_of_row = self._control_sample, folds[table.w == 0]
        value_count = (1 if is_crossfit else fold_count) * traits.output_count
        task = self._index.get_task(
            _FOLD_TASKS.get(protocol, cross_fit_nuisance),
            (estimator, sample, fold_of_row, targets, self.trial.seed),
            [*identity, compute_digest(fold_of_row, targets.fold_of_row), predicts_all and self._all_arms_digest],
            configs,
            name={"crossfit": f"{name} (crossfit)", "fold_crossfit": f"{name} (first stage)"}.get(protocol, name),
            size=value_count * len(targets.X),
        )
        if not predicts_all:
            return task
        rows = contrast.predicted_rows if with_other_arms else contrast.own_rows
        fields = {"name": name, "size": value_count * len(rows), "inputs": {"all_arms": task}, "fits": False}
        return self._index.get_task(take_rows, (rows,), compute_digest(rows), [], **fields)

    def _plan_transductive_nuisance(self, estimator: NuisanceEstimator, protocol: Any) -> Task:
        """Plan one fit on all the rows that ``protocol`` allows, with its inputs cross-fitted over those rows."""
        name, partition = estimator.component.name, self.trial.validation
        scored_count = len(partition.sample)
        if protocol == "train":
            raise NotApplicable(f"The nuisance {name} learns from the validation rows, so it has no protocol 'train'.")
        if protocol == "pooled":
            protocol = "crossfit"
            partition = self.observed_rows if scored_count < _MAX_POOLED_VALIDATION_ROWS else partition
        configs, identity = self._describe_estimator(estimator, partition.sample)
        return self._index.get_task(
            estimator.call_target,
            (partition.sample, self.trial.seed, scored_count),
            [*identity, self._index.get_row_digest(partition.sample), scored_count],
            configs,
            name=name,
            size=scored_count * estimator.component.traits.output_count,
            inputs={need: self._plan_nuisance(value, protocol, partition) for need, value in estimator.inputs.items()},
        )

    def _describe_estimator(self, root: NuisanceEstimator, sample: Sample) -> tuple[list[ComponentConfig], list[Any]]:
        """Check that ``root`` can be fitted on ``sample``. Return the configs and settings that its fit depends on."""
        configs, identity = [], []
        for estimator in [root] if root.component.traits.transductive else root.iter_fitted_estimators(sample):
            component, model = estimator.component, estimator.model
            configs.append(make_nuisance_config(component.name))
            if estimator is not root or estimator.learner is not None:
                identity.append([estimator.folds, estimator.clip])
            if estimator.learner is not None:
                configs += self._learner_configs[estimator.learner]
            if component.has_parameter("model"):
                if model is None:
                    raise NotApplicable(
                        f"The nuisance {root.component.name} fits {component.name}, and cannot take the true one."
                    )
                model.get_estimator(probability=component.traits.is_propensity or sample.binary)
                if component.traits.weighted or sample.weights is not None:
                    model.require_weights()
                if model not in self._factory.model_configs:
                    raise UserError(f"A learner can build on {component.name!r} only with `uses_model = True`.")
                configs.append(self._factory.model_configs[model])
        return configs, identity

    def _build_plug_in_learner(self, config: ComponentConfig, option: ComponentConfig) -> Learner | object:
        """Build the learner of a plug-in metric on the models of the nuisance ``option``."""
        if "outcome" not in option.models:
            return object()  # never fitted: an oracle option supplies the true values
        learner_class: Any = learners[config.name].target
        model = option.models["outcome"] if getattr(learner_class, "uses_model", False) else None
        has_first_stage = not has_own_fit(learner_class) or uses_first_stage(learner_class)
        learner = self._build_learner(config, model, option if has_first_stage else None)
        targets = list(iter_nuisance_configs(config))
        fits_propensity = any(nuisances[target.name].traits.is_propensity for target in targets)
        if fits_propensity and option.uses_truth and self.trial.train.sample.propensity is None:
            raise NotApplicable("This metric fits a propensity within each fold, and cannot take the true one alone.")
        self._learner_configs[learner] = [*option.models.values(), config, *targets]
        return learner

    def _build_learner(
        self, config: ComponentConfig, model: ComponentConfig | None, first_stage: ComponentConfig | None
    ) -> Learner:
        if model and self.trial.train.sample.weights is not None:
            self._factory.build_model(model).require_weights()
        return self._factory.build_learner(config, model, first_stage, self.trial.seed)

    @cached_property
    def observed_rows(self) -> DataPartition:
        """The train rows, then the validation rows."""
        train, validation = self.trial.train, self.trial.validation
        return train.concatenate_rows(validation) if len(train.sample) else validation

    @cached_property
    def _held_out_X(self) -> Array:
        """The covariates of the validation and test rows. A candidate gets nothing else of them."""
        blocks = [part.sample.X for part in self.trial.parts[1:]]
        return np.concatenate(blocks) if blocks[1:] else blocks[0]

    @cached_property
    def _candidate_targets(self) -> FoldedRows:
        """Under cross-validation, the rows that a candidate predicts."""
        assert self.fold_of_row is not None
        if not (contrast := self.trial.contrast):
            return FoldedRows(self.trial.validation.sample.X, self.fold_of_row)
        assert self.shared_folds is not None
        rows = contrast.predicted_rows
        return FoldedRows(contrast.table.sample.X[rows], self.shared_folds[rows])

    @cached_property
    def _candidate_digest(self) -> str:
        return compute_digest(*self._candidate_targets) if self.trial.contrast else self._held_out_digest

    @cached_property
    def _control_sample(self) -> Sample:
        """The control rows, which are the same in every contrast."""
        assert self.trial.contrast
        table = replace(self.trial.contrast.table.sample, propensity=None)
        return take_arms(table, table.w == 0, self.trial.contrast.arm)

    @cached_property
    def _all_arms_digest(self) -> str:
        """For a contrast, a digest of the covariates of all arms' rows."""
        assert self.trial.contrast
        return compute_digest(self.trial.contrast.table.sample.X)

    @cached_property
    def _held_out_digest(self) -> str:
        return compute_digest(self._held_out_X if self.fold_of_row is None else self.fold_of_row)


def _catch_skip[Result](plan: Callable[..., Result], *arguments: Any) -> Result | TaskFailure:
    try:
        return plan(*arguments)
    except NotApplicable as error:
        return TaskFailure.from_error(error)


def _predicts_arms(candidate: Candidate) -> bool:
    if candidate.learner.group != "learner":
        return False
    learner_class: Any = learners[candidate.learner.name].target
    return not has_own_fit(learner_class) and learner_class.predicts_arms
