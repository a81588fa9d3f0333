"""The cache key covers the source of every module that a fit can run."""

import grimp
import pytest

from catebench.runner.components import _FITTING_FILES
from catebench.source_fingerprint import PACKAGE, compute_package_fingerprint

ENTRY_PACKAGES = ("catebench.learners", "catebench.models", "catebench.nuisances", "catebench.runner.tasks")
# These validate, look up or report, and compute no value of a fit.
EXEMPT_MODULES = {"errors", "limits", "parameters", "registry", "source_fingerprint"}


def test_the_key_covers_every_module_that_fits_import():
    graph = grimp.build_graph("catebench", cache_dir=None)
    entry_modules = {module for module in graph.modules if module.startswith(ENTRY_PACKAGES)}
    imported = entry_modules.union(*map(graph.find_upstream_modules, entry_modules))
    covered = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")
        for pattern in _FITTING_FILES
        for path in PACKAGE.glob(pattern)
    }
    assert {module.removeprefix("catebench.") for module in imported} - covered == EXEMPT_MODULES


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(FileNotFoundError, match="'moved.py'"):
        compute_package_fingerprint("seeds.py", "moved.py")
