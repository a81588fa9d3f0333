"""Exceptions that a user can fix, and the formatting of their messages."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

_MAX_LISTED_NAMES = 12


class UserError(ValueError):
    """An invalid command, config or table. The message names the cause and the remedy."""


class NotApplicable(UserError):
    """A combination that cannot work, such as an oracle on data without a truth. A sweep skips it with this reason."""


@dataclass(frozen=True)
class TaskFailure:
    """The reason for a missing result. ``status`` is ``failed``, or ``skipped`` after `NotApplicable`."""

    status: str
    reason: str

    @classmethod
    def from_error(cls, error: BaseException) -> TaskFailure:
        """Convert an exception."""
        return cls("skipped" if isinstance(error, NotApplicable) else "failed", format_error(error))


def make_unknown_name_error(kind: str, name: object, known: Iterable[object]) -> UserError:
    """Build the error for a ``name`` that is not among ``known``."""
    return UserError(f"Unknown {kind} {name!r}. {format_suggestion(name, known)}")


def format_suggestion(name: object, known: Iterable[object]) -> str:
    """Suggest the nearest known name. List the names too if they are few or none is near."""
    names = sorted(map(str, known))
    by_casefold = {candidate.casefold(): candidate for candidate in names}
    nearest = get_close_matches(str(name).casefold(), by_casefold, n=1, cutoff=0.55)
    suggestion = f"Did you mean {by_casefold[nearest[0]]!r}? " if nearest else ""
    if suggestion and len(names) > _MAX_LISTED_NAMES:
        return suggestion.strip()
    listed_names = names[: 4 * _MAX_LISTED_NAMES]
    suffix = ", ..." if len(listed_names) < len(names) else "."
    return f"{suggestion}Choose from: {', '.join(listed_names)}{suffix}" if names else "There are none."


def format_error(error: BaseException) -> str:
    """Format an exception on one line, for a table cell or a message."""
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"
