"""Data files that ship with the package (see ``shipped/NOTICE.md``) or are downloaded on first use."""

import csv
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from catebench.errors import NotApplicable, UserError

SHIPPED = Path(__file__).parent / "shipped"


@cache
def read_shipped(name: str) -> Any:
    """Read a shipped table as a cached DataFrame, which callers must not modify."""
    import pandas as pd

    return pd.read_csv(SHIPPED / f"{name}.csv.gz")


def compute_checksum(path: Path) -> str:
    """Compute the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def compute_shipped_checksum(name: str) -> str:
    """Compute the SHA-256 of a shipped table."""
    return compute_checksum(SHIPPED / f"{name}.csv.gz")


DIRECTORY_VARIABLE = "CATEBENCH_DATA"
OFFLINE_VARIABLE = "CATEBENCH_OFFLINE"
_TIMEOUT_SECONDS = (3, 30)  # seconds to connect, and between bytes
_RETRY_DELAY_SECONDS = 60  # seconds, so that an unreachable host costs one timeout and not one for each seed
_unreachable_until: dict[str, float] = {}
_deferred_urls: ContextVar[list[str] | None] = ContextVar("deferred_urls", default=None)


@contextmanager
def defer_downloads() -> Iterator[list[str]]:
    """Make each file that would be downloaded unavailable, and append its URL to the yielded list."""
    urls: list[str] = []
    with _deferred_urls.set(urls):
        yield urls


def fetch_file(name: str, folder: str | None = None) -> tuple[Path, str]:
    """Return the verified path and the SHA-256 of a published file, or raise `NotApplicable` if it is unavailable.

    With ``folder``, the file is read from that directory or an immediate subdirectory, and never downloaded.
    """
    sha256, url = read_file_registry()[name]
    path = (
        _retrieve_file(name, sha256, url) if folder is None else _find_file(name, get_download_directory(folder), url)
    )
    if compute_checksum(path) != sha256:
        raise UserError(f"{path} is not the published file: its checksum differs. Replace it with {url}")
    return path, sha256


def get_download_directory(folder: str) -> Path:
    """Return the directory that ``data.folder`` names."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise UserError(f"data.folder={folder} is not a directory. Set it to the directory of the data files.")
    return path


@cache
def read_file_registry() -> dict[str, tuple[str, str]]:
    """Read the SHA-256 and URL of each published file, keyed by file name."""
    with Path(__file__).with_name("published_files.csv").open(encoding="utf-8", newline="") as file:
        return {row["file"]: (row["sha256"], row["url"]) for row in csv.DictReader(file)}


def _find_file(name: str, directory: Path, url: str) -> Path:
    for path in [directory / name, *sorted(directory.glob(f"*/{name}"))]:
        if path.is_file():
            return path
    raise NotApplicable(f"data.folder has no {name}. Download {url} and put it in {directory}")


def _retrieve_file(name: str, sha256: str, url: str) -> Path:
    import pooch
    from requests import HTTPError, RequestException

    directory = Path(os.environ.get(DIRECTORY_VARIABLE) or pooch.os_cache("catebench")).expanduser().absolute()
    if (directory / name).is_file():
        return directory / name
    host = urlsplit(url).netloc
    reason = f"{host} cannot be reached"
    if os.environ.get(OFFLINE_VARIABLE) == "1":
        reason = f"{OFFLINE_VARIABLE} is 1"
    elif (deferred_urls := _deferred_urls.get()) is not None:
        deferred_urls.append(url)
        reason = "this is a dry run"
    elif time.monotonic() >= _unreachable_until.get(host, 0):
        try:
            pooch.retrieve(url, sha256, name, directory, downloader=pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS))
            return directory / name
        except HTTPError as error:
            reason = str(error).partition(" for url")[0]
        except RequestException:
            _unreachable_until[host] = time.monotonic() + _RETRY_DELAY_SECONDS
        except OSError as error:
            raise UserError(f"Cannot write to {directory}. Set {DIRECTORY_VARIABLE} to a writable path.") from error
        except ValueError as error:
            raise UserError(f"{url} has the wrong checksum. Retry, or set data.folder to a local copy.") from error
    raise NotApplicable(
        f"{name} could not be downloaded: {reason}. Put a copy of {url} in {directory} or in data.folder."
    )
