"""Execution options: job count, cache directory, fit timeout, Dask address."""

import math
import re
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path

from catebench.errors import UserError
from catebench.runner.workers import WorkerPool

CACHE_LIMIT = "5GB"
_UNITS = ("B", "kB", "MB", "GB", "TB")


@dataclass(frozen=True)
class RunOptions:
    """The flags of one run, and the worker processes that it starts.

    ``jobs`` is the process count: None for one per core, 0 to fit in-process. ``cache_limit`` is in bytes.
    """

    out: Path | None = None
    cache: Path | None = None
    jobs: int | None = None
    debug: bool = False
    fit_timeout: float | None = None
    scheduler: str | None = None
    cache_limit: float = math.inf
    processes: WorkerPool = field(default_factory=WorkerPool, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (self.jobs is None or (isinstance(self.jobs, Integral) and self.jobs >= -1)):  # -1 is all cores
            raise UserError(f"--jobs must be a non-negative integer, not {self.jobs!r}.")
        if (timeout := self.fit_timeout) is not None:
            if not (isinstance(timeout, Real) and 0 < timeout <= 1e6):
                raise UserError(f"--fit-timeout must be above 0 and at most 1,000,000 seconds, not {timeout!r}.")
            if self.in_process:
                raise UserError("--fit-timeout needs a worker process to kill; remove --jobs 0 or --debug.")
        if self.scheduler is not None:
            if not (isinstance(self.scheduler, str) and self.scheduler.strip()):
                raise UserError(f"--scheduler takes an address, such as tcp://10.0.0.5:8786, not {self.scheduler!r}.")
            if self.debug or self.jobs not in (None, -1):
                raise UserError("--scheduler cannot be combined with --jobs or --debug, which fit locally; remove one.")

    @property
    def in_process(self) -> bool:
        return self.debug or self.jobs == 0

    @property
    def slots(self) -> int:
        """The number of concurrent local fits."""
        return self.jobs if self.jobs and self.jobs > 0 else _count_cores()

    def prestart_workers(self) -> None:
        """Start workers on the idle cores during imports, if the cache is empty and fits are therefore certain."""
        if not (self.in_process or self.scheduler) and (self.cache is None or not any(self.cache.glob("*/*"))):
            self.processes.start(min(self.slots, _count_cores() - 1))


def _count_cores() -> int:
    from joblib import cpu_count  # respects cgroup limits and CPU affinity

    return cpu_count()


def parse_size(size: str) -> float:
    """Convert a size such as ``500MB`` to bytes."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]?)b", str(size).lower())
    if not match:
        raise UserError(f"--cache-limit takes a size with its unit, such as 500MB or 20GB, not {size!r}.")
    return float(match[1]) * 1000 ** [unit[:-1].lower() for unit in _UNITS].index(match[2])


def format_size(size: float) -> str:
    """Format ``size`` bytes with three significant digits."""
    size = float(f"{size:.3g}")
    power = min(int(math.log10(max(size, 1))) // 3, len(_UNITS) - 1)
    return f"{size / 1000**power:g} {_UNITS[power]}"
