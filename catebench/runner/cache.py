"""On-disk cache of one array per key. A corrupt entry is a miss."""

import hashlib
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from catebench.errors import UserError
from catebench.storage.files import PARTIAL, stage_file, write_atomically
from catebench.types import Array

_HEADER_BYTES, _CHECKSUM_BYTES = 64, 32  # the header is padded, so that the values are aligned
_SHARD_NAME, _ENTRY_NAME = re.compile("[0-9a-f]{2}"), re.compile(r"[0-9a-f]{64}\.fit")
_DIRECTORY_MODE, _FILE_MODE = 0o700, 0o600  # entries hold predictions for the user's rows
_PARTIAL_MAX_AGE_SECONDS = 3600  # a newer partial file may be another study's write in progress


class CacheUsage(NamedTuple):
    entry_count: int
    total_bytes: int
    freed_bytes: int


class PredictionCache:
    """Float arrays in ``directory``, which concurrent studies can share. None disables the cache.

    An entry is a header line with the shape, the values, optional JSON metadata, and a checksum of those and the key.
    """

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory
        self._writable = False

    def __contains__(self, key: str) -> bool:
        return self.directory is not None and os.access(self._get_path(key), os.R_OK)

    def get(self, key: str) -> Array | None:
        """Return the read-only array stored under ``key``, or None if missing or corrupt."""
        entry = self.read_entry(key)
        return None if entry is None else entry[0]

    def read_entry(self, key: str) -> tuple[Array, dict[str, Any]] | None:
        """Return the read-only array and the metadata stored under ``key``, or None if missing or corrupt."""
        if self.directory is None:
            return None
        path = self._get_path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        payload = memoryview(content)[:-_CHECKSUM_BYTES]
        if content[-_CHECKSUM_BYTES:] != _compute_checksum(key, payload):
            return None
        with suppress(OSError):  # the cache may be read-only
            os.utime(path)
        shape = [int(size) for size in content[:_HEADER_BYTES].split()]
        end = _HEADER_BYTES + 8 * math.prod(shape)
        values = np.frombuffer(payload[_HEADER_BYTES:end], "<f8").reshape(shape)
        return values, json.loads(bytes(payload[end:]) or b"{}")

    def put(self, key: str, values: Array, metadata: dict[str, Any] | None = None) -> None:
        """Store ``values`` and ``metadata`` under ``key`` atomically."""
        if self.directory is None:
            return
        shape = " ".join(map(str, values.shape)).encode().ljust(_HEADER_BYTES - 1)
        trailer = json.dumps(metadata).encode() if metadata else b""
        payload = b"".join([shape, b"\n", values.astype("<f8", copy=False).tobytes(), trailer])
        with self._translate_write_errors():
            path = self._get_path(key)
            for directory in (self.directory, path.parent):
                directory.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
            try:
                write_atomically(path, payload + _compute_checksum(key, payload), _FILE_MODE)
            except PermissionError:
                if self.get(key) is None:  # Windows refuses to replace an entry that another study is reading
                    raise

    def require_writable(self) -> None:
        """Raise `UserError` if the directory is not writable. Call it before the first fit."""
        if self.directory is not None and not self._writable:
            with self._translate_write_errors():
                self.directory.mkdir(_DIRECTORY_MODE, parents=True, exist_ok=True)
                with stage_file(self.directory / "probe", b"probe", _FILE_MODE):
                    self._writable = True
            self._restrict_permissions()

    def _restrict_permissions(self) -> None:
        """Make the entries of release 0.1 owner-only, and each of their shards that holds no user file."""
        if os.name != "posix":
            return
        paths = [path for path, stat in self._iterate_files(_ENTRY_NAME) if stat.st_mode & 0o077]
        for path in paths:
            with suppress(OSError):  # owned by another user, or deleted by a concurrent study
                path.chmod(_FILE_MODE)
        for shard in {path.parent for path in paths}:
            with suppress(OSError):
                if all(_ENTRY_NAME.fullmatch(path.name) or PARTIAL.fullmatch(path.name) for path in shard.iterdir()):
                    shard.chmod(_DIRECTORY_MODE)

    def get_total_bytes(self) -> int:
        return sum(stat.st_size for _, stat in self._iterate_files(_ENTRY_NAME))

    def trim(self, limit: float) -> CacheUsage:
        """Evict the least recently used entries until at most ``limit`` bytes remain."""
        entries = sorted(self._iterate_files(_ENTRY_NAME), key=lambda entry: entry[1].st_mtime_ns)
        entry_count, total_bytes, freed_bytes = len(entries), sum(stat.st_size for _, stat in entries), 0
        for path, stat in entries:
            if total_bytes - freed_bytes > limit:
                with suppress(OSError):  # in use on Windows, or owned by another user
                    path.unlink(missing_ok=True)
                    entry_count, freed_bytes = entry_count - 1, freed_bytes + stat.st_size
        for path, stat in self._iterate_files(PARTIAL):
            if time.time() - stat.st_mtime > _PARTIAL_MAX_AGE_SECONDS:
                with suppress(OSError):
                    path.unlink()
        return CacheUsage(entry_count, total_bytes - freed_bytes, freed_bytes)

    def _iterate_files(self, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
        """Yield the regular files that match ``pattern`` and their shard. The directory may contain user files."""
        for shard in self.directory.glob("??") if self.directory else ():
            if _SHARD_NAME.fullmatch(shard.name) and shard.info.is_dir(follow_symlinks=False):
                for path in shard.glob("*"):
                    matches = pattern.fullmatch(path.name) and path.name.startswith((shard.name, "."))
                    if matches and path.info.is_file(follow_symlinks=False):
                        with suppress(OSError):  # deleted by a concurrent study
                            yield path, path.stat()

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Free some space, or use --cache DIR or --no-cache. Existing entries are intact."
            raise UserError(f"Cannot write to the cache {self.directory}: {error.strerror}. {remedy}") from error

    def _get_path(self, key: str) -> Path:
        assert self.directory is not None
        return self.directory.joinpath(key[:2], f"{key}.fit")


def get_entry_size(value_count: int) -> int:
    """Return the size in bytes of an entry with ``value_count`` values and no metadata."""
    return _HEADER_BYTES + 8 * value_count + _CHECKSUM_BYTES


def _compute_checksum(key: str, payload: bytes | memoryview) -> bytes:
    checksum = hashlib.sha256(b"catebench fit " + key.encode())
    checksum.update(payload)
    return checksum.digest()
