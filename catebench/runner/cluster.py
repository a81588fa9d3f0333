"""Run tasks on a Dask cluster.

Each task runs in a child process of its Dask worker. It therefore has one thread, a timeout can kill it, its crash
does not affect the Dask worker, and every study imports its plugins anew.
"""

import logging
import sys
import threading
import time
import uuid
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakSet

from catebench.errors import TaskFailure, UserError, format_error
from catebench.registry import REGISTRIES
from catebench.runner.components import FITTING_CODE, get_library_versions
from catebench.runner.executors import run_in_worker, serialize_task
from catebench.runner.tasks import TaskResult
from catebench.runner.workers import CRASH_PREFIX, Worker, WorkerPool, serialize_message
from catebench.types import Array
from catebench.version import __version__

_IDLE_TIMEOUT_SECONDS = 600  # after which a study's client is presumed killed, and its processes are terminated
_CONNECT_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 3
_POLL_INTERVAL_SECONDS = 2
_CLIENT_LOGGERS = logging.getLogger("distributed.client"), logging.getLogger("distributed.batched")


class DaskExecutor:
    """Executor on the workers of a Dask scheduler, which reruns a lost worker's tasks on the others."""

    def __init__(self, address: str, timeout: float | None, plugins: Mapping[str, Mapping[str, Any]]) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise UserError('--scheduler needs Dask. In catebench\'s checkout, run: pip install ".[dask]"') from None
        self._address, self._timeout = address, timeout
        self._study_id, self._environment = uuid.uuid4().hex, _get_environment(plugins)
        self._pending: set[Any] = set()  # Dask cancels a future that has no references
        self._thread_count, self._polled_at = 0, -float("inf")
        self._warned_no_workers = self._closed = False
        try:
            self._client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False, name="catebench")
        except (OSError, ValueError, RuntimeError) as error:
            remedy = "Check the address, and that `dask scheduler` runs there."
            raise UserError(f"Cannot reach a Dask scheduler at {address} ({format_error(error)}). {remedy}") from error
        for logger in _CLIENT_LOGGERS:
            logger.addFilter(self._filter_log_record)
        try:  # a worker that joins later is checked with its first task
            with self._translate_connection_errors():
                names = list(self._client.nthreads())
            for check in [self._submit_message((), workers=[name], allow_other_workers=True) for name in names]:
                self._get_result(check)
        except BaseException:
            self.close()
            raise

    @property
    def slots(self) -> int:
        """Twice the cluster's current thread count, so that each thread has a task queued."""
        if time.monotonic() - self._polled_at > _POLL_INTERVAL_SECONDS:
            with self._translate_connection_errors():
                self._thread_count, self._polled_at = sum(self._client.nthreads().values()), time.monotonic()
        if self._pending and not self._thread_count and not self._warned_no_workers:
            self._warned_no_workers = True
            logging.getLogger("catebench").warning("Waiting for workers to join the scheduler at %s.", self._address)
        return 2 * max(self._thread_count, 1)

    def submit(self, function: Callable[..., Array], arguments: tuple[Any, ...]) -> Future[TaskResult]:
        future: Future[TaskResult] = Future()
        message = serialize_task(function, arguments)
        if isinstance(message, TaskFailure):
            future.set_result(TaskResult(message))
        else:
            self._submit_message(tuple(map(bytes, message))).add_done_callback(partial(self._forward_result, future))
        return future

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            thread = threading.Thread(target=self._close_client, daemon=True)  # a hung cluster must not block Ctrl-C
            thread.start()
            thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _close_client(self) -> None:
        with suppress(Exception):  # the scheduler may be unreachable
            self._client.cancel(list(self._pending))
            self._client.run(_make_remote_function("release_study"), self._study_id, on_error="ignore")
        self._client.close()
        for logger in _CLIENT_LOGGERS:
            logger.removeFilter(self._filter_log_record)

    def _filter_log_record(self, record: logging.LogRecord) -> bool:
        """Drop Dask's logs of a lost connection, which raises `UserError`, and of a lost result, which is rerun."""
        return not record.exc_info and not str(record.msg).startswith("Couldn't gather")

    def _submit_message(self, message: tuple[bytes, ...], **options: Any) -> Any:
        arguments, key = (self._study_id, self._environment, message, self._timeout), f"catebench-{uuid.uuid4().hex}"
        # Dask advises scattering large arguments, but scattered data is lost with the worker that holds it.
        with self._translate_connection_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self._client.submit(_make_remote_function("run_message"), *arguments, key=key, **options)
        self._pending.add(future)
        return future

    def _forward_result(self, future: Future[TaskResult], dask_future: Any) -> None:
        try:
            future.set_result(self._get_result(dask_future))
        except Exception as error:
            future.set_exception(error)

    def _get_result(self, dask_future: Any) -> Any:
        from distributed import KilledWorker

        try:
            with self._translate_connection_errors():
                return dask_future.result()
        except KilledWorker:
            return TaskResult(TaskFailure("failed", "Every Dask worker that ran the fit died, possibly out of memory."))
        except UserError:
            raise
        except Exception as error:
            remedy = "Install this machine's environment on every worker."
            raise UserError(f"A Dask worker cannot run catebench ({format_error(error)}). {remedy}") from error
        finally:
            self._pending.discard(dask_future)

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, CancelledError | OSError) or self._client.status != "running":
                remedy = "Run the same command to resume from the fits in the cache."
                raise UserError(f"Lost the Dask scheduler at {self._address}. {remedy}") from error
            raise


def _make_remote_function(name: str) -> Callable[..., Any]:
    """Wrap this module's function ``name`` in a lazy import, so that the scheduler does not need catebench."""
    return lambda *arguments: getattr(import_module("catebench.runner.cluster"), name)(*arguments)


def _get_environment(plugins: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the versions and source fingerprints that a worker must share with this process."""
    versions = {name.removesuffix("-cpu"): version for name, version in get_library_versions().items()}
    versions |= {"python": f"{sys.version_info.major}.{sys.version_info.minor}", "catebench": __version__}
    # Generators, metrics and rules run on the client, and a plugin without a source file is pickled by value.
    plugins = {key: plugin for key, plugin in plugins.items() if plugin["source"]}
    plugins = {key: plugin for key, plugin in plugins.items() if not key.startswith(("data/", "metric/", "rule/"))}
    imported = [name for name in versions if name in sys.modules]
    return {"versions": versions, "imported": imported, "code": FITTING_CODE, "plugins": plugins}


# The rest runs on a Dask worker.


def _find_mismatch(expected: dict[str, Any]) -> str | None:
    """Describe how this process differs from ``expected``. An extra that the client did not import may be missing."""
    versions = _get_environment({})["versions"]
    differences = "; ".join(
        f"{name} {versions.get(name, 'missing')}, not {version}"
        for name, version in expected["versions"].items()
        if versions.get(name) != version and (name in versions or name in expected["imported"])
    )
    if differences:
        return f"has different versions than this machine ({differences}). Install the same versions there."
    if expected["code"] != FITTING_CODE:
        return "has different catebench source code than this machine. Install the same revision there."
    for key, plugin in expected["plugins"].items():
        (group, name), module = key.split("/"), plugin["module"]
        try:
            import_module(module)
        except Exception as error:
            remedy = "Install it there, or add its directory to the worker's PYTHONPATH."
            return f"cannot import the plugin {module} ({format_error(error)}). {remedy}"
        if getattr(REGISTRIES[group].find_component(name), "source", None) != plugin["source"]:
            return f"has another version of the plugin {module}, or of its imports. Install the same version there."
    return None


@dataclass
class _StudyState:
    pool: WorkerPool = field(default_factory=WorkerPool)
    checked_workers: WeakSet[Worker] = field(default_factory=WeakSet)
    running_count: int = 0
    last_used_at: float = field(default_factory=time.monotonic)


_studies: defaultdict[str, _StudyState] = defaultdict(_StudyState)
_lock = threading.Lock()


def run_message(study_id: str, environment: dict[str, Any], message: tuple[bytes, ...], timeout: float | None) -> Any:
    """Check this Dask worker against ``environment``, then run the serialized task unless ``message`` is empty."""
    from distributed import get_worker

    with _lock:
        study = _studies[study_id]
        study.running_count += 1
        for other_id, other in list(_studies.items()):
            if not other.running_count and time.monotonic() - other.last_used_at > _IDLE_TIMEOUT_SECONDS:
                _studies.pop(other_id).pool.close()
    try:
        for _ in range(2):  # retry a crash once: an expiring batch job kills the child before the Dask worker
            with study.pool.acquire() as worker:
                if worker not in study.checked_workers:
                    if mismatch := worker.call(serialize_message([_find_mismatch, environment])):
                        raise UserError(f"The Dask worker at {get_worker().address} {mismatch}")
                    study.checked_workers.add(worker)
                if not message:
                    return None
                result = run_in_worker(worker, list(message), timeout)
            if not (isinstance(result.result, TaskFailure) and result.result.reason.startswith(CRASH_PREFIX)):
                break
        return result
    finally:
        with _lock:
            study.running_count, study.last_used_at = study.running_count - 1, time.monotonic()


def release_study(study_id: str) -> None:
    """Terminate a study's processes. The closed pool remains, so that a late task starts no new process."""
    with _lock:
        _studies[study_id].pool.close()
