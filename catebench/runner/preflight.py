"""Check a study and count its work before anything is fitted."""

from collections.abc import Callable

from catebench.errors import NotApplicable, TaskFailure, UserError
from catebench.evaluation.tables import InputCollector, require_distinct_columns
from catebench.evaluation.verdict.assumptions import check_assumptions
from catebench.evaluation.verdict.collector import check_policy
from catebench.runner.cache import PredictionCache, get_entry_size
from catebench.runner.components import ComponentFactory
from catebench.runner.planner import TrialPlan
from catebench.runner.trials import add_error_context, get_data_name, make_trial
from catebench.study import Scenario, Study

type _Option = tuple[str, str]


def plan_trial(study: Study, scenario: Scenario, seed: int, factory: ComponentFactory) -> TrialPlan | TaskFailure:
    """Draw a trial and plan its fits, or return why its data are unavailable."""
    try:
        return TrialPlan(scenario, make_trial(study, scenario, seed), factory)
    except NotApplicable as error:
        return TaskFailure.from_error(error)


def check_study(
    study: Study, factory: ComponentFactory, on_plan: Callable[[TrialPlan], None] = lambda plan: None
) -> dict[str, str]:
    """Plan each scenario until a seed has work to do. Return the checksums of the data that were read.

    It is an error if the study, or an option that the user named, has nothing to do.
    """
    require_distinct_columns(study)
    used_options: set[_Option] = set()
    skip_reasons: dict[_Option, str] = {}
    data_skip_reasons: dict[_Option, str] = {}
    checksums = {}
    for scenario in study.scenarios:
        failure: TaskFailure | None = None
        for seed in study.seeds:
            plan, prefix = plan_trial(study, scenario, seed, factory), ""
            if isinstance(plan, TaskFailure):
                failure = plan
                break
            if (plan.trial.draw.truth is None or plan.trial.rct) and seed == study.seeds[0]:
                with add_error_context(scenario, seed):
                    check_assumptions(plan.trial.draw.sample if plan.trial.rct else plan.observed_rows.sample)
            if study.policy:
                with add_error_context(scenario, seed):
                    check_policy(study.policy, scenario, plan.trial)
            on_plan(plan)
            if plan.trial.draw.provenance.checksum:
                checksums[get_data_name(scenario, plan.trial.draw)] = plan.trial.draw.provenance.checksum
            failure, prefix = _record_option_use(plan, used_options, skip_reasons), f"data={scenario.label}: "
            if failure is None:
                break
        if failure is None:
            used_options.add(("data", scenario.data.option))
        else:
            data_skip_reasons.setdefault(("data", scenario.data.option), prefix + failure.reason)
    for option in sorted(study.named & data_skip_reasons.keys() - used_options):
        raise UserError(data_skip_reasons[option])
    if not used_options and failure:
        raise UserError(f"The study has nothing to do. {failure.reason}")
    for group, name in sorted(study.named & skip_reasons.keys() - used_options):
        raise UserError(f"{group}={name} has nothing to do in this study. {skip_reasons[group, name]}")
    return checksums


def _record_option_use(plan: TrialPlan, used: set[_Option], skip_reasons: dict[_Option, str]) -> TaskFailure | None:
    """Record which options a trial uses or skips. If it has no work at all, return the reason."""
    pool = [
        (candidate.configs, source if isinstance(source, TaskFailure) else None)
        for candidate, source in plan.candidates.items()
    ]
    selectors = [(selector.configs, plan.skip_reasons.get(selector)) for selector in plan.scenario.selectors]
    for members in (pool, selectors):
        if all(failure for _, failure in members):
            return members[0][1]
    no_truth = TaskFailure("skipped", "An objective needs data with known true effects. Remove it, or add such data.")
    objectives = [(list(plan.scenario.objectives), None if plan.trial.draw.truth or plan.trial.rct else no_truth)]
    for configs, failure in pool + selectors + objectives:
        options = [(config.group, config.option) for config in configs]
        if failure:
            skip_reasons |= dict.fromkeys(options, failure.reason)
        else:
            used.update(options)
    return None


# The bytes of a table's row, beside its labels. A float at full precision takes about 19.
_CANDIDATE_ROW, _SCORE_ROW, _VALIDITY_ROW, _TIMING_ROW = 75, 55, 150, 50


class Workload:
    """Counts the work in the trials' plans.

    Attributes
    ----------
    cache_bytes, table_bytes : int
        What the study would add to the cache, and about what its tables would take.
    download_urls : list of str
        The data files that are not downloaded yet. The fits of their trials are not counted.
    inputs : InputCollector
        What was read from each table.
    """

    def __init__(self, study: Study, cache: PredictionCache) -> None:
        self._study, self._cache = study, cache
        self._cached: dict[str, bool] = {}
        self._candidates: set[str] = set()
        self.counted: set[tuple[Scenario, int]] = set()
        self.cache_bytes = self.table_bytes = 0
        self.download_urls: list[str] = []
        self.inputs = InputCollector(study)

    def add_plan(self, plan: TrialPlan) -> None:
        """Count one trial."""
        self.counted.add((plan.scenario, plan.trial.seed))
        self.inputs.add_split(plan.scenario, plan.trial)
        self._candidates |= {candidate.label for candidate in plan.candidates}
        previous_count = len(self._cached)
        for root in plan.get_required_tasks():
            for task in root.iter_tasks():
                if task.fits and task.key not in self._cached:
                    self._cached[task.key] = cached = task.cacheable and task.key in self._cache
                    if task.cacheable and not cached and self._cache.directory is not None:
                        self.cache_bytes += get_entry_size(task.size)
        self.table_bytes += _estimate_table_bytes(plan, len(self._cached) - previous_count)

    def get_counts(self) -> dict[str, int]:
        """Return the numbers of trials, candidates, selectors, fits, and fits already cached."""
        scenarios = self._study.scenarios
        return {
            "trials": len(scenarios) * len(self._study.seeds),
            "candidates": len(self._candidates),
            "selectors": len({selector.labels for scenario in scenarios for selector in scenario.selectors}),
            "fits": len(self._cached),
            "cached": sum(self._cached.values()),
        }


def _estimate_table_bytes(plan: TrialPlan, fits: int) -> int:
    selectors, pool, data = plan.scenario.selectors, len(plan.candidates), len(plan.scenario.label)
    labels = sum(len(candidate.label) for candidate in plan.candidates)
    scorings = {selector.scorings[0]: len("".join(selector.labels[:2])) for selector in selectors}
    return (
        pool * (data + _CANDIDATE_ROW)
        + 2 * labels
        + sum(pool * (data + scoring + _SCORE_ROW) + labels for scoring in scorings.values())
        + len(selectors) * len(plan.scenario.objectives) * (data + _VALIDITY_ROW)
        + fits * (data + _TIMING_ROW)
    )
