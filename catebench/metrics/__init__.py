"""Metrics: functions from every candidate's predicted effects to row losses, or to one score a candidate.

A metric is called as ``metric(effects, sample, nuisances, **parameters)``. ``effects`` has shape (candidates, rows),
and the result has shape (candidates, rows) or (candidates,). If its signature names them, it also gets:

- ``outcomes``, the candidates' predictions of both arms, of shape (candidates, 2, rows). It then scores only the
  candidates that make such predictions.
- ``seed``, which follows from the trial and the metric.
- ``truth``, only if it is registered with ``oracle=True``.
"""

from catebench.registry import metrics

register = metrics.register

__all__ = ["register"]
