"""Worker processes that run one call at a time and can be killed individually.

A worker communicates over stdin and stdout, whose end-of-file signals the parent's exit on every platform. This module
has no slow imports, so that workers can start while the parent is still importing.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from queue import SimpleQueue
from typing import IO, Any

Message = list[Any]  # a pickle, followed by its out-of-band array buffers

_THREAD_LIMITS = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA")} | {
    "VECLIB_MAXIMUM_THREADS": "1"
}
# The values that glibc reaches by itself on large arrays. Below them, small fits fault the same pages in repeatedly.
_MALLOC_THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}
# The parent handles SIGINT. The arguments are its sys.path, from which plugins are imported.
_BOOTSTRAP = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[1:]
from catebench.runner.workers import serve_calls
serve_calls()"""
CRASH_PREFIX = "The fit's process died"
_HANDSHAKE = b"catebench worker\n"


class WorkerExitError(Exception):
    """The process crashed or timed out during a call. The message is the reason to report."""


class Worker:
    """The parent's handle on one worker process. It is unusable after a crash or a timeout."""

    def __init__(self) -> None:
        command, pipe = [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, sys.path)], subprocess.PIPE
        environment = _MALLOC_THRESHOLDS | os.environ | _THREAD_LIMITS
        self._process: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
        self._ready = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, message: Message, timeout: float | None = None) -> Any:
        """Run a serialized ``[function, *arguments]``. ``timeout`` excludes process start-up and imports."""
        timed_out = threading.Event()

        def kill_on_timeout() -> None:
            timed_out.set()
            self.kill()

        timer, replies = threading.Timer(timeout or 0, kill_on_timeout), self._process.stdout
        try:
            while not self._ready:  # skip any output from interpreter start-up
                self._ready = (replies.readline() or _HANDSHAKE).endswith(_HANDSHAKE)
            _write_message(self._process.stdin, message)
            _read_message(replies)  # acknowledges that the call is deserialized
            if timeout:
                timer.start()
            result, error = _deserialize_message(_read_message(replies))
        except EOFError, OSError:
            self.close()
            if timed_out.is_set():
                raise WorkerExitError(f"The fit took longer than --fit-timeout ({timeout:g} s).") from None
            raise WorkerExitError(f"{CRASH_PREFIX} ({_format_exit_status(self._process.returncode)}).") from None
        finally:
            timer.cancel()
        if timeout:
            timer.join()  # if it fired just now, the next call must find this process dead
            if timed_out.is_set():
                self.close()
        if error:
            raise error
        return result

    def kill(self) -> None:
        """Kill the process. This is safe while another thread is in `call`."""
        self._process.kill()

    def close(self) -> None:
        """Kill the process, wait for its exit, and close the pipes."""
        self.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):  # flushing a broken pipe
                pipe.close()


def serialize_message(content: Any) -> Message:
    """Pickle ``content`` without copying its arrays. Classes defined in a notebook are pickled by value."""
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    return [cloudpickle.dumps(content, 5, buffers.append), *(buffer.raw() for buffer in buffers)]


def _deserialize_message(message: Message) -> Any:
    return pickle.loads(message[0], buffers=message[1:])


def _write_message(pipe: IO[bytes], message: Message) -> None:
    pipe.write(" ".join(str(len(buffer)) for buffer in message).encode() + b"\n")
    pipe.writelines(message)
    pipe.flush()


def _read_message(pipe: Any) -> Message:
    header = pipe.readline()
    message = [bytearray(int(size)) for size in header.split()]
    if not header.endswith(b"\n") or any(pipe.readinto(buffer) < len(buffer) for buffer in message):
        raise EOFError
    return message


def serve_calls() -> None:
    """Run the worker's main loop."""
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # redirect a fit's stdout to stderr
    queue: SimpleQueue[Message] = SimpleQueue()

    def enqueue_calls() -> None:
        try:
            while True:
                queue.put(_read_message(calls))
        finally:  # the parent has exited, possibly during a fit
            os._exit(1)

    threading.Thread(target=enqueue_calls, daemon=True).start()
    preload_module("catebench.runner.tasks")
    with suppress(BrokenPipeError):
        replies.write(_HANDSHAKE)
        replies.flush()
        while True:
            _handle_call(queue.get(), replies)
    os._exit(1)


def _handle_call(message: Message, replies: IO[bytes]) -> None:
    try:
        try:
            function, *arguments = _deserialize_message(message)
        finally:
            _write_message(replies, [])
        reply = [function(*arguments), None]
    except Exception as error:
        reply = [None, error]
    sys.stdout.flush()
    _write_message(replies, serialize_message(reply))


class WorkerPool:
    """Gives each thread exclusive use of a worker, so that a crash is attributable to one task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._closed = False

    def start(self, count: int) -> None:
        """Start ``count`` idle workers."""
        with self._lock:
            self._idle += [Worker() for _ in range(count)]

    def move_idle_workers(self, destination: WorkerPool, max_count: int) -> int:
        """Move up to ``max_count`` idle workers to ``destination``, and return their count."""
        with self._lock, destination._lock:
            moved, self._idle = self._idle[:max_count], self._idle[max_count:]
            destination._idle += moved
        return len(moved)

    @contextmanager
    def acquire(self) -> Iterator[Worker]:
        """Yield an idle worker, starting one if there is none."""
        with self._lock:
            if self._closed:
                raise RuntimeError("The worker pool is closed.")
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else Worker()
            self._busy.add(worker)
        try:
            yield worker
        finally:
            with self._lock:
                self._busy.remove(worker)
                if self._closed:
                    worker.close()
                else:
                    self._idle.append(worker)

    def close(self) -> None:
        """Kill all workers, including busy ones."""
        with self._lock:
            self._closed = True
            for worker in (*self._busy, *self._idle):
                worker.kill()
            while self._idle:
                self._idle.pop().close()


class ParallelMapper:
    """Shares calls between the calling thread and workers that have finished their fits. It starts no process."""

    def __init__(self) -> None:
        self._pool = WorkerPool()
        self._threads: ThreadPoolExecutor | None = None

    def adopt_workers(self, source: WorkerPool, max_count: int, module: str) -> None:
        """Take up to ``max_count`` idle workers from ``source``, which import ``module`` in the background."""
        if count := source.move_idle_workers(self._pool, max_count):
            self._threads = ThreadPoolExecutor(count)
            for _ in range(count):
                self._threads.submit(self._call_worker, preload_module, module)

    def map_items(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Apply ``function`` to each item. Workers start from the first, and this thread from the last."""
        if self._threads is None:
            return list(map(function, items))
        calls = [(item, self._threads.submit(self._call_worker, function, item)) for item in items]
        results = []
        while calls:
            item, future = calls.pop()
            # A worker's failure is retried here: matplotlib cannot pickle a categorical axis, for example.
            results.append(function(item) if future.cancel() or future.exception() else future.result())
        return results[::-1]

    def close(self) -> None:
        """Kill the workers."""
        self._pool.close()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    def _call_worker(self, *call: Any) -> Any:
        message = serialize_message(call)
        with self._pool.acquire() as worker:
            return worker.call(message)


def preload_module(name: str) -> None:
    """Import the module ``name``, and exempt all existing objects from garbage collection."""
    gc.disable()  # imports create many objects and no garbage
    import_module(name)
    gc.freeze()
    gc.enable()


def _format_exit_status(status: int) -> str:
    with suppress(ValueError):  # not a signal
        name = signal.Signals(-status).name
        return f"{name}, possibly out of memory" if name == "SIGKILL" else name
    return f"exit status {status}"
