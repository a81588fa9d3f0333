"""Nuisance functions, which metrics and learners declare in ``needs``, and the one routine that cross-fits them.

A registered function returns a fitted object whose ``predict(X)`` has the rows on its last axis. It gets those of these
arguments that its signature names:

- ``sample``, the rows to fit on, and ``seed``.
- ``model``, the outcome model of the nuisance option, to pass to `fit_model`.
- ``nuisances``, the values of its own ``needs`` on the rows of ``sample``.
- ``learner``, the unfitted learner that the metric's ``learner`` key names.
- ``scored_count``, only if it is ``transductive``: the number of validation rows, which end ``sample``.
"""

from catebench.models.fitting import fit_model
from catebench.registry import nuisances as _registry

register = _registry.register

__all__ = ["fit_model", "register"]
