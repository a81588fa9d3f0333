import os

import pytest
import sklearn  # noqa: F401  (loads the BLAS and OpenMP libraries that _single_thread limits)
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def _offline(tmp_path_factory):
    """No test reaches the network or the user's own downloads."""
    os.environ |= {"CATEBENCH_OFFLINE": "1", "CATEBENCH_DATA": str(tmp_path_factory.mktemp("downloads"))}


@pytest.fixture(autouse=True, scope="session")
def _single_thread():
    """The test processes already use every core. Commands that tests start keep their own defaults."""
    with threadpool_limits(1):
        yield
