from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from catebench.data.real import load_file


@pytest.fixture
def frame():
    """A trial of 200 rows, in which every other row is treated."""
    rng = np.random.RandomState(0)
    table = pd.DataFrame(
        {
            "age": rng.randint(18, 80, 200),
            "income": rng.uniform(500, 90_000, 200).round(2),
            "region": rng.choice(["east coast", "north", "zürich"], 200),
            "w": np.arange(200) % 2,
        }
    )
    return table.assign(y=(table["w"] * table["age"] / 40 + rng.normal(size=200)).round(2))


@pytest.fixture
def read():
    """Load a DataFrame, a path, or the text or bytes of a CSV file."""

    def read(source, **keys):
        keys = {"treatment": "w", "outcome": "y", "covariates": "*", **keys}
        if not isinstance(source, str | bytes | Path):
            return load_file(0, table=source, **keys)
        if not isinstance(source, Path):
            Path("table.csv").write_bytes(source.encode() if isinstance(source, str) else source)
            source = "table.csv"
        return load_file(0, path=str(source), **keys)

    return read


@pytest.fixture
def on_file():
    """Save a DataFrame, and return the overrides that select it."""

    def on_file(table, covariates="[age,income,region]"):
        table.to_csv("trial.csv", index=False)
        roles = ["data.treatment=w", "data.outcome=y", f"data.covariates={covariates}"]
        return ["data=file", "data.path=trial.csv", "data.n=null", "replicates=1", *roles]

    return on_file
