"""Objectives: what the oracle measures on the test rows, and so what regret and rank agreement refer to.

An objective is called as ``objective(effects, target, sample, **parameters)``. ``effects`` has shape
(candidates, rows), ``target`` is the true effect, of shape (rows,), and ``sample`` holds the test rows. It returns row
values of shape (candidates, rows), whose weighted mean is taken, or values of shape (candidates,). A candidate's value
must not depend on the other candidates, because a blend is evaluated alone.
"""

from catebench.registry import objectives

register = objectives.register

__all__ = ["register"]
