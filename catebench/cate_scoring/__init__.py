"""The four CATE scoring functions of causalml 0.19, with the same names and parameters."""

from catebench.cate_scoring.scores import compute_dr_pseudo_outcomes, dr_score, plug_in_t_score, rlearner_score

__all__ = ["compute_dr_pseudo_outcomes", "dr_score", "plug_in_t_score", "rlearner_score"]
