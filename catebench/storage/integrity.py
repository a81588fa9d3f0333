"""The checksum manifest of a study directory, in the format of ``sha256sum``."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from catebench.errors import UserError

MANIFEST_FILENAME = "checksums.sha256"  # not in study.yaml, which must not vary with timings.csv


def compute_checksum(content: bytes) -> str:
    """Return the SHA-256 of ``content`` with LF line endings, because a git checkout may convert them."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def encode_manifest(checksums: Mapping[str, str]) -> bytes:
    """Encode ``checksums``, which are keyed by relative path."""
    return "".join(f"{checksum}  {filename}\n" for filename, checksum in checksums.items()).encode()


def read_manifest(directory: Path) -> dict[str, str]:
    """Return the checksums recorded in ``directory``, by relative path."""
    text = read_stored_file(directory / MANIFEST_FILENAME).decode(errors="replace")
    return {name: checksum for checksum, name in re.findall(r"^([0-9a-f]{64})  (\S+)\r?$", text, re.MULTILINE)}


def read_stored_file(path: Path) -> bytes:
    """Return the content of ``path``, or raise `UserError`."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None


def verify_checksum(directory: Path, filename: str, content: bytes, manifest: Mapping[str, str]) -> None:
    """Raise `UserError` unless ``content`` has the checksum that ``manifest`` records for ``filename``."""
    if filename not in manifest:
        raise make_corruption_error(directory / MANIFEST_FILENAME, f"it has no checksum for {filename}")
    if compute_checksum(content) != manifest[filename]:
        raise make_corruption_error(directory / filename, f"its checksum differs from that in {MANIFEST_FILENAME}")


def make_corruption_error(path: Path, problem: str) -> UserError:
    """Return the error for a truncated or altered file at ``path``."""
    return UserError(
        f"{path} is truncated or altered: {problem}. Restore the file, or copy study.yaml alone to another directory "
        "and pass it to --rerun."
    )
