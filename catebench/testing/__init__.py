"""Checks of what a study assumes about each kind of component. They need no test framework.

A contract check takes a registered name and parameters, as in ``check_metric("huber", delta=2)``. Every check returns
None, or raises `BrokenContract` for a violation, or `NotApplicable` if the component cannot run in this environment.

The invariance checks take a group, a name and a mapping of parameters, such as ``check_arm_swap("learner", "dr")``, and
run on a generated `Table`. `catebench.testing.strategies` draws such tables with Hypothesis.
"""

from catebench.testing.components import (
    check_generator,
    check_learner,
    check_metric,
    check_model,
    check_nuisance,
    check_objective,
    check_rule,
)
from catebench.testing.contract import BrokenContract
from catebench.testing.invariances import (
    check_arm_swap,
    check_covariate_coding,
    check_extreme_cell,
    check_outcome_units,
    check_single_level,
)
from catebench.testing.tables import Column, Table

__all__ = [
    "BrokenContract",
    "Column",
    "Table",
    "check_arm_swap",
    "check_covariate_coding",
    "check_extreme_cell",
    "check_generator",
    "check_learner",
    "check_metric",
    "check_model",
    "check_nuisance",
    "check_objective",
    "check_outcome_units",
    "check_rule",
    "check_single_level",
]
