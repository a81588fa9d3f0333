"""Which metric picks the best CATE model? Find out by experiment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from catebench.version import __version__ as __version__

if TYPE_CHECKING:
    from catebench.api import compare, load, run
    from catebench.cate_scoring import compute_dr_pseudo_outcomes, dr_score, plug_in_t_score, rlearner_score
    from catebench.errors import UserError
    from catebench.results import Results

__all__ = [
    "Results",
    "UserError",
    "compare",
    "compute_dr_pseudo_outcomes",
    "dr_score",
    "load",
    "plug_in_t_score",
    "rlearner_score",
    "run",
]

# Imported on first access, so that `--help` does not import pandas and scikit-learn. The default is cate_scoring.
_MODULES = {"Results": "results", "UserError": "errors", "compare": "api", "load": "api", "run": "api"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'catebench' has no attribute {name!r}")
    return getattr(import_module(f"catebench.{_MODULES.get(name, 'cate_scoring')}"), name)


def __dir__() -> list[str]:
    return __all__
