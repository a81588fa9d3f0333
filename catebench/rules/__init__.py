"""Rules: functions from the `Evidence` about a pool to weights over it, of shape (candidates,), that sum to 1."""

from catebench.registry import rules
from catebench.rules.selection import Evidence

register = rules.register

__all__ = ["Evidence", "register"]
