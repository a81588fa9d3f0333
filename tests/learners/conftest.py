from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


@pytest.fixture
def design():
    """A factory of confounded data: the effect is 1 + slope * x1, and x0 raises both the outcome and the propensity."""

    def draw_data(n=400, slope=1.0, binary=False):
        rng = np.random.RandomState(0)
        X = rng.uniform(-1, 1, (n, 3))
        e = expit(1.2 * X[:, 0])
        w = (rng.uniform(size=n) < e).astype(int)
        effect = 1 + slope * X[:, 1]
        y = 2 * X[:, 0] + (w - 0.5) * effect + 0.2 * rng.normal(size=n)
        if binary:
            effect = effect / 10
            y = (rng.uniform(size=n) < 0.2 + 0.15 * X[:, 0] + w * effect).astype(int)
        return SimpleNamespace(X=X, w=w, y=y, e=e, effect=effect, rows=(X, w, y))

    return draw_data


@pytest.fixture
def mixed_type_data():
    """A DataFrame with text and missing values, where the effect is 2 in the north and 0 elsewhere."""
    rng = np.random.RandomState(0)
    X = pd.DataFrame({"age": rng.normal(size=600), "site": rng.choice(["north", "south", None], 600)})
    X.loc[::7, "age"] = np.nan
    w, effect = rng.randint(2, size=600), 2.0 * (X.site == "north").to_numpy(bool)
    return SimpleNamespace(X=X, effect=effect, rows=(X, w, (w - 0.5) * effect + 0.1 * rng.normal(size=600)))
