"""Hypothesis strategies for the invariance checks. This is the only module that needs ``pip install hypothesis``."""

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from catebench.testing.tables import COLUMN_KINDS, Column, ColumnKind, Table

SETTINGS = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    phases=(Phase.explicit, Phase.generate),  # shrinking would repeat every fit hundreds of times
    suppress_health_check=(HealthCheck.too_slow,),
)
"""Seeded settings with no example database, deadline or shrinking. Use them as a decorator."""

_COMMON_CODES = ((1, 2), (0, 1), (2, 1), (-1, 1), (1, 5), (0, 100), (-2, -1), (0.5, 1.5), (2019, 2020))


def columns(kinds: tuple[ColumnKind, ...] = COLUMN_KINDS) -> st.SearchStrategy[Column]:
    """Build a strategy for one covariate, with or without missing values.

    Parameters
    ----------
    kinds : tuple of str
        The values of `Column.kind` to draw from.

    Returns
    -------
    SearchStrategy of Column
    """
    any_codes = st.lists(st.integers(-9999, 9999), min_size=2, max_size=2, unique=True).map(tuple)
    return st.builds(
        Column,
        kind=st.sampled_from(kinds),
        codes=st.sampled_from(_COMMON_CODES) | any_codes,
        level_count=st.integers(3, 7),
        missing_fraction=st.sampled_from((0.0, 0.0, 0.02, 0.2)),
    )


def tables(kinds: tuple[ColumnKind, ...] = COLUMN_KINDS) -> st.SearchStrategy[Table]:
    """Build a strategy for tables of 2 to 5 covariates, with balanced or rare arms and either type of outcome.

    Parameters
    ----------
    kinds : tuple of str
        The values of `Column.kind` to draw from.

    Returns
    -------
    SearchStrategy of Table
    """
    return st.builds(
        Table,
        columns=st.lists(columns(kinds), min_size=2, max_size=5).map(tuple),
        treated_fraction=st.sampled_from((0.5, 0.3, 0.05, 0.9)),
        binary_outcome=st.booleans(),
        seed=st.integers(0, 2**16),
    )
