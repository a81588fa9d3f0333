"""Meta-learners: scikit-learn-style estimators with ``fit(X, w, y)`` and ``predict(X)``."""

from catebench.learners.adapters.causalml import CausalMLLearner
from catebench.learners.adapters.econml import EconMLLearner
from catebench.learners.base import Learner, PseudoOutcomeLearner, TwoStageLearner
from catebench.learners.metalearners import (
    ConstantLearner,
    DomainAdaptationLearner,
    DRLearner,
    IPWLearner,
    ProjectedSLearner,
    RALearner,
    RLearner,
    SInteractionsLearner,
    SLearner,
    TLearner,
    ULearner,
    XLearner,
    ZeroLearner,
)
from catebench.registry import learners

register = learners.register

__all__ = [
    "CausalMLLearner",
    "ConstantLearner",
    "DRLearner",
    "DomainAdaptationLearner",
    "EconMLLearner",
    "IPWLearner",
    "Learner",
    "ProjectedSLearner",
    "PseudoOutcomeLearner",
    "RALearner",
    "RLearner",
    "SInteractionsLearner",
    "SLearner",
    "TLearner",
    "TwoStageLearner",
    "ULearner",
    "XLearner",
    "ZeroLearner",
    "register",
]
