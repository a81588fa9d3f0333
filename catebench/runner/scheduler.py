"""Run the tasks of a stream of trials: each key once, after its inputs, and with only a few trials in memory."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from weakref import WeakValueDictionary

from catebench.errors import TaskFailure
from catebench.evaluation.selection import FittedTrial, NuisanceEstimates
from catebench.runner.cache import PredictionCache
from catebench.runner.executors import Executor
from catebench.runner.planner import Source, TrialPlan
from catebench.runner.tasks import Task, TaskResult, clip_nuisance, run_task, take_rows
from catebench.types import Array, Nuisances, as_read_only
from catebench.warning_counts import WarningCounts

_MAX_BYTES_PER_SLOT = 100_000_000  # of covariates in the open trials, beyond which no further trial is opened


@dataclass(eq=False)
class TaskState:
    """Scheduler state of one `Task`: inputs, result and callbacks."""

    task: Task
    inputs: dict[str, TaskState] = field(default_factory=dict)
    result: Array | TaskFailure | None = None
    started: bool = False
    callbacks: list[Callable[[], None]] = field(default_factory=list)
    warnings_by_key: dict[str, WarningCounts] = field(default_factory=dict)
    """The warnings of this task and of all its upstream tasks, which a cache hit does not load."""

    def add_warnings(self, task_result: TaskResult) -> None:
        """Record the warnings of this task's own run."""
        if task_result.warning_counts:
            self.warnings_by_key[self.task.key] = task_result.warning_counts

    def set_result(self, result: Array | TaskFailure) -> None:
        """Store the result, and run the callbacks."""
        self.result = result if isinstance(result, TaskFailure) else as_read_only(result)
        callbacks, self.callbacks = self.callbacks, []
        for callback in callbacks:
            callback()


@dataclass(eq=False)
class TrialState:
    """Scheduler state of one trial: its required tasks, and a timing for each fit that it requested."""

    plan: TrialPlan
    tasks: dict[Task, TaskState] = field(default_factory=dict)
    timings: list[dict[str, object]] = field(default_factory=list)
    pending_count: int = 0

    def add_timing(self, task: Task, seconds: float, cached: bool) -> None:
        """Record the duration of a fit."""
        self.timings.append({"fit": task.name, "model": task.model, "seconds": seconds, "cached": cached})

    def collect_results(self) -> FittedTrial:
        """Collect the arrays of a trial that has no pending task."""
        plan, validation, table_nuisances = self.plan, self.plan.trial.validation, None
        arm_nuisances = None
        if sources := plan.table_nuisances:
            table_nuisances = plan.observed_rows, self._collect_nuisances(sources, len(plan.observed_rows.sample))
            if plan.trial.contrast:
                arm_nuisances = self._collect_nuisances(sources, len(plan.trial.contrast.table.sample))
        return FittedTrial(
            plan.scenario,
            plan.trial,
            {candidate: self._get_values(source) for candidate, source in plan.candidates.items()},
            {
                scoring: self._collect_nuisances(sources, len(validation.sample))
                for scoring, sources in plan.get_required_scorings().items()
            },
            plan.skip_reasons,
            self.timings,
            self._collect_warnings(),
            plan.fold_of_row,
            table_nuisances,
            arm_nuisances,
            plan.shared_folds,
        )

    def _get_values(self, source: Source | TaskFailure) -> Array | TaskFailure:
        result = self.tasks[source].result if isinstance(source, Task) else source
        assert result is not None
        return result

    def _collect_nuisances(self, sources: dict[str, Source], row_count: int) -> NuisanceEstimates | TaskFailure:
        train_count = len(self.plan.trial.train.sample)

        def slice_rows(values: Array) -> Array:
            return values[..., train_count:][..., :row_count] if values.shape[-1] > row_count else values

        estimates = NuisanceEstimates(Nuisances())
        for name, source in sources.items():
            values = self._get_values(source)
            if isinstance(values, TaskFailure):
                return replace(values, reason=f"Fitting {name}: {values.reason}")
            if values.shape[-1:] < (row_count,):
                message = (
                    f"The nuisance {name!r} has the shape {values.shape}; expected {row_count} rows on its last axis."
                )
                return TaskFailure("failed", message)
            estimates.values[name] = slice_rows(values)
            if isinstance(source, Task) and source.function is clip_nuisance:
                unclipped = self.tasks[source].inputs["unclipped"].result
                assert not isinstance(unclipped, TaskFailure | None)
                estimates.unclipped[name] = slice_rows(unclipped)
        return estimates

    def _collect_warnings(self) -> Counter[tuple[str, str, str]]:
        """Count the warnings of each distinct task that this trial depends on, cached or not."""
        by_key = {key: counts for state in self.tasks.values() for key, counts in state.warnings_by_key.items()}
        totals: Counter[tuple[str, str, str]] = Counter()
        for task in {task for root in self.tasks for task in root.iter_tasks()} if by_key else ():
            totals.update({(task.name, task.model, text): count for text, count in by_key.get(task.key, {}).items()})
        return totals


class Scheduler:
    """Takes results from the cache if it has them, and otherwise from the executor."""

    def __init__(self, executor: Executor, cache: PredictionCache) -> None:
        self._executor, self._cache = executor, cache
        self._states: WeakValueDictionary[str, TaskState] = WeakValueDictionary()  # alive while a trial needs them
        self._completed: SimpleQueue[tuple[TaskState, TrialState, TaskResult | BaseException]] = SimpleQueue()
        self._running_count = 0
        self._last_contrast: TrialState | None = None  # keeps its tasks alive for the next, which shares the control's

    def run_trials(self, plans: Iterable[TrialPlan]) -> Iterator[FittedTrial]:
        """Yield each trial with its results, in the order given, so that running sums do not depend on timing."""
        remaining_plans = iter(plans)
        active: deque[TrialState] = deque()
        while True:
            # Open another trial only when the workers are about to be idle, and never far ahead of a slow trial.
            slots, byte_count = self._executor.slots, sum(trial.plan.trial.draw.sample.X.nbytes for trial in active)
            has_capacity = (
                self._running_count <= slots
                and len(active) < 4 * slots + 4
                and byte_count < _MAX_BYTES_PER_SLOT * slots
            )
            opened = has_capacity and self._open_next_trial(remaining_plans, active)
            if not active:
                return
            self._process_completed(wait=not opened and self._running_count > 0)
            while active and not active[0].pending_count:
                yield active.popleft().collect_results()

    def _open_next_trial(self, plans: Iterator[TrialPlan], active: deque[TrialState]) -> bool:
        if (plan := next(plans, None)) is None:
            return False
        trial = TrialState(plan)

        def mark_completed() -> None:
            trial.pending_count -= 1

        for task in plan.get_required_tasks():
            trial.tasks[task] = state = self._request_task(task, trial)
            if state.result is None:
                trial.pending_count += 1
                state.callbacks.append(mark_completed)
        active.append(trial)
        self._last_contrast = trial if plan.trial.contrast else None
        return True

    def _request_task(self, task: Task, trial: TrialState) -> TaskState:
        if state := self._states.get(task.key):
            return state
        state = self._states[task.key] = TaskState(task)
        if task.cacheable and task.fits and (entry := self._cache.read_entry(task.key)) is not None:
            state.result, state.warnings_by_key = as_read_only(entry[0]), entry[1]
            trial.add_timing(task, 0.0, cached=True)
            return state
        upstream_tasks = {name: source for name, source in task.inputs.items() if isinstance(source, Task)}
        state.inputs = {name: self._request_task(source, trial) for name, source in upstream_tasks.items()}

        def start_if_ready() -> None:
            # One result can complete several inputs, each of which calls this.
            if not state.started and all(upstream.result is not None for upstream in state.inputs.values()):
                self._start_task(state, trial)

        def handle_input() -> None:
            start_if_ready()
            # No trial opens beside one this large, so only tasks that have yet to start can still need these inputs.
            is_alone = trial.plan.trial.draw.sample.X.nbytes >= _MAX_BYTES_PER_SLOT * self._executor.slots
            if state.started and is_alone and not trial.plan.trial.contrast and task.function is not clip_nuisance:
                state.inputs = {}

        for upstream in {upstream for upstream in state.inputs.values() if upstream.result is None}:
            upstream.callbacks.append(handle_input)
        start_if_ready()
        return state

    def _start_task(self, state: TaskState, trial: TrialState) -> None:
        task, state.started = state.task, True
        for upstream in state.inputs.values():
            state.warnings_by_key |= upstream.warnings_by_key
        for upstream in state.inputs.values():
            if isinstance(failure := upstream.result, TaskFailure):
                prefix = "" if task.function in (clip_nuisance, take_rows) else f"Fitting {upstream.task.name}: "
                return state.set_result(replace(failure, reason=prefix + failure.reason))
        inputs = task.inputs | {name: upstream.result for name, upstream in state.inputs.items()}
        arguments = (*task.arguments, inputs) if inputs else task.arguments
        if not task.fits:
            task_result = run_task(task.function, arguments)
            state.add_warnings(task_result)
            return state.set_result(task_result.result)
        if task.cacheable:
            self._cache.require_writable()
        self._running_count += 1
        self._executor.submit(task.function, arguments).add_done_callback(partial(self._store_result, state, trial))

    def _store_result(self, state: TaskState, trial: TrialState, future: Future[TaskResult]) -> None:
        """Cache a result from the thread that received it, so that a kill during a long scoring does not lose it."""
        try:
            task_result = future.result()
            state.add_warnings(task_result)
            if state.task.cacheable and not isinstance(task_result.result, TaskFailure):
                self._cache.put(state.task.key, task_result.result, state.warnings_by_key)
        except BaseException as error:  # a future would only log it
            self._completed.put((state, trial, error))
        else:
            self._completed.put((state, trial, task_result))

    def _process_completed(self, wait: bool) -> None:
        while True:
            try:
                state, trial, task_result = self._completed.get(wait, timeout=0.2)  # Ctrl-C needs a timeout on Windows
            except Empty:
                return
            wait = False
            self._running_count -= 1
            if isinstance(task_result, BaseException):
                raise task_result
            trial.add_timing(state.task, task_result.seconds, cached=False)
            state.set_result(task_result.result)
