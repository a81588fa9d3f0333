"""Count the warnings of a fit, metric or rule by message, independently of the process that runs it."""

import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

type WarningCounts = Counter[str]
"""The number of warnings for each ``Category: message`` line."""

_MAX_MESSAGE_LENGTH = 200
_MAX_DISTINCT_MESSAGES = 20
_OVERFLOW_MESSAGE = f"Warning: other messages, after the first {_MAX_DISTINCT_MESSAGES} distinct ones"
# Python's default filters ignore these too. They concern code, and some depend on garbage collection.
_IGNORED_CATEGORIES = (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning)
_REDACTIONS = {
    r"""(['"])(?:[A-Za-z]:[\\/]|~?/|\\\\).*?\1""": "<path>",
    r"""(?<![\w/])(?:[A-Za-z]:[\\/]|(?:file://|~)?/(?=[\w.])|\\\\)[^\s'",;)]+""": "<path>",
    r"\[.*\]|\[.*": "[...]",
    r"\b0x[0-9a-fA-F]+|(?<![\w.])-?\d+(?:(?:\.\d+)+(?:e[-+]?\d+)?|e[-+]?\d+)": "<number>",
}


@contextmanager
def count_warnings(counts: WarningCounts, debug: bool = False) -> Iterator[None]:
    """Add each warning raised in the block to ``counts``, whatever the caller's warning filters are.

    With ``debug``, the first occurrence of each message is also printed in full. Warnings raised by an import within
    the block are not counted: they occur once per process, so their count would depend on ``--jobs``.
    """
    show_warning, outer_import_depth = warnings.showwarning, _get_import_depth()

    def count_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if issubclass(category, _IGNORED_CATEGORIES) or _get_import_depth() > outer_import_depth:
            return
        line = format_warning(message, category)
        if line not in counts and len(counts) >= _MAX_DISTINCT_MESSAGES:
            line = _OVERFLOW_MESSAGE
        if debug and line not in counts:
            show_warning(message, category, *location)
        counts[line] += 1

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = count_warning  # type: ignore[assignment]
        try:
            yield
        finally:  # under -X context_aware_warnings, catch_warnings does not restore it
            warnings.showwarning = show_warning


def format_warning(message: Warning | str, category: type[Warning]) -> str:
    """Return ``Category: first line``, truncated, with absolute paths, arrays and non-integer numbers redacted.

    Redaction keeps data values out of the output directory, and merges messages that differ only in such values.
    """
    text = " ".join(str(message).strip().partition("\n")[0].split())[: 5 * _MAX_MESSAGE_LENGTH]
    for pattern, replacement in _REDACTIONS.items():
        text = re.sub(pattern, replacement, text)
    line = f"{category.__name__}: {text}".encode(errors="replace").decode().strip()
    return line if len(line) <= _MAX_MESSAGE_LENGTH else f"{line[: _MAX_MESSAGE_LENGTH - 3]}..."


def _get_import_depth() -> int:
    frame: FrameType | None = sys._getframe()
    depth = 0
    while frame is not None:
        depth += frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return depth
