"""Executors, which turn a call into a future of its `TaskResult`."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from catebench.errors import TaskFailure
from catebench.runner.tasks import TaskResult, run_task
from catebench.runner.workers import Message, Worker, WorkerExitError, WorkerPool, serialize_message
from catebench.types import Array


class Executor(Protocol):
    @property
    def slots(self) -> int:
        """The number of concurrent tasks."""

    def submit(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> Future[TaskResult]: ...

    def close(self) -> None:
        """Cancel the running tasks. Idempotent."""


class InProcessExecutor:
    """Runs each task synchronously in this process, where a debugger can attach."""

    slots = 1

    def __init__(self, debug: bool = False) -> None:
        self._debug = debug

    def submit(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> Future[TaskResult]:
        future: Future[TaskResult] = Future()
        future.set_result(run_task(function, arguments, self._debug))
        return future

    def close(self) -> None:
        pass


class ProcessExecutor:
    """Runs tasks in local worker processes, in submission order. One thread waits on each running task."""

    def __init__(self, slots: int, timeout: float | None, pool: WorkerPool) -> None:
        self.slots, self._timeout, self._pool = slots, timeout, pool
        self._threads = ThreadPoolExecutor(slots)

    def submit(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> Future[TaskResult]:
        return self._threads.submit(self._run_task, function, arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        self._threads.shutdown()

    def _run_task(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> TaskResult:
        message = serialize_task(function, arguments)
        if isinstance(message, TaskFailure):
            return TaskResult(message)
        with self._pool.acquire() as worker:
            return run_in_worker(worker, message, self._timeout)


def serialize_task(function: Callable[..., Array], arguments: tuple[Any, ...]) -> Message | TaskFailure:
    """Serialize a task for a worker, or return the pickling error as a failure."""
    try:
        return serialize_message((run_task, function, arguments))
    except Exception as error:
        return TaskFailure.from_error(error)


def run_in_worker(worker: Worker, message: Message, timeout: float | None) -> TaskResult:
    """Run a serialized task, and return a crash, a timeout or any other error as its failure."""
    started = time.perf_counter()
    try:
        return worker.call(message, timeout)
    except WorkerExitError as error:
        failure = TaskFailure("failed", str(error))
    except Exception as error:  # such as a component that the worker cannot import
        failure = TaskFailure.from_error(error)
    return TaskResult(failure, time.perf_counter() - started)
