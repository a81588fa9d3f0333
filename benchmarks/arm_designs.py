"""Simulated tables with three arms, and their true means and propensities. Arm 0 is the control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

MEAN_COLUMNS = ["mu_0", "mu_1", "mu_2"]
PROPENSITY_COLUMNS = ["e_0", "e_1", "e_2"]

# Zhou, Athey and Wager (2023), by region and arm.
_REGION_FRACTIONS = np.array([0.39, 0.61 - 0.35 * np.pi / 4, 0.35 * np.pi / 4])
_REGION_MEANS = np.array([[3, 2, 1], [1.5, 2, 1.5], [-1.5, 0, 1.5]])
_REGION_PROPENSITIES = np.array([[0.2, 0.6, 0.2], [0.2, 0.6, 0.2], [0.4, 0.2, 0.4]])
_ZHOU_EFFECTS = tuple(_REGION_FRACTIONS @ (_REGION_MEANS[:, 1:] - _REGION_MEANS[:, :1]))
_GRF_EFFECTS = (0.5, 0.75)


@dataclass(frozen=True)
class ArmDesign:
    """A generator of tables, and its population facts.

    ``draw(seed, row_count)`` returns the covariates ``x1``, ``x2``, ..., the treatment ``arm`` (0, 1 or 2), the outcome
    ``y``, and the truth in `MEAN_COLUMNS` and `PROPENSITY_COLUMNS`. Use ``data.covariates=x*``.
    """

    draw: Callable[[int, int], pd.DataFrame]
    average_effects: Sequence[float]  # of arms 1 and 2
    has_heterogeneity: bool
    is_trial: bool


def simulate_zhou(seed: int, row_count: int, constant_effects: Sequence[float] | None = None) -> pd.DataFrame:
    """Draw Zhou, Athey and Wager's confounded design. ``constant_effects`` replaces the effects of arms 1 and 2."""
    rng = np.random.RandomState(seed)
    X = rng.uniform(size=(row_count, 10))
    return _build_table(rng, X, *compute_zhou_truth(X), 2.0, constant_effects)


def compute_zhou_truth(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the means and the propensities, each of shape (rows, 3)."""
    x5, x7 = X[:, 4], X[:, 6]
    in_ellipses = (np.hypot(x5 / 0.6, x7 / 0.35) < 1) | (np.hypot((x5 - 1) / 0.4, (x7 - 1) / 0.35) < 1)
    regions = np.select([(x5 < 0.6) & (x7 > 0.35), in_ellipses], [0, 2], 1)
    return _REGION_MEANS[regions], _REGION_PROPENSITIES[regions]


def simulate_grf(seed: int, row_count: int, constant_effects: Sequence[float] | None = None) -> pd.DataFrame:
    """Draw grf's randomized design: y = x1 + x2 in arm 1, x1 + 1.5 x3 in arm 2, and x1 in the control, plus noise."""
    rng = np.random.RandomState(seed)
    X = rng.uniform(size=(row_count, 5))
    means = X[:, :1] + X[:, :3] * [0, 1, 1.5]
    return _build_table(rng, X, means, np.full((row_count, 3), 1 / 3), 1.0, constant_effects)


def _build_table(rng, X, means, propensities, noise_sd, constant_effects) -> pd.DataFrame:
    if constant_effects is not None:
        means = means[:, :1] + [0, *constant_effects]
    arms = (rng.uniform(size=(len(X), 1)) > propensities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    y = means[np.arange(len(X)), arms] + rng.normal(0, noise_sd, len(X))
    columns = [*(f"x{index + 1}" for index in range(X.shape[1])), *MEAN_COLUMNS, *PROPENSITY_COLUMNS]
    return pd.DataFrame(np.hstack([X, means, propensities]), columns=columns).assign(arm=arms, y=y)


ARM_DESIGNS: dict[str, ArmDesign] = {
    "confounded, varying": ArmDesign(simulate_zhou, _ZHOU_EFFECTS, True, False),
    "confounded, constant": ArmDesign(
        partial(simulate_zhou, constant_effects=_ZHOU_EFFECTS), _ZHOU_EFFECTS, False, False
    ),
    "trial, varying": ArmDesign(simulate_grf, _GRF_EFFECTS, True, True),
    "trial, constant": ArmDesign(partial(simulate_grf, constant_effects=_GRF_EFFECTS), _GRF_EFFECTS, False, True),
}
