"""Fingerprints of source code, so that editing a component invalidates what it computed."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from typing import Any

from catebench.seeds import compute_digest

PACKAGE = Path(__file__).parent

_imported_from: dict[str, tuple[ModuleSpec, bytes | None]] = {}
"""The source behind each import of a user's module, or None if it came from stale bytecode. A reload has a new spec."""


def compute_fingerprint(target: Any) -> str | None:
    """Fingerprint the module that defines a plugin's function or class, with what that module imports.

    The user's own modules count by their source, and installed libraries by their version. The result is None for
    code in a script, a notebook or a function body, where values that no file records can change what it does, and
    for code whose files changed after import.
    """
    module = target.__module__
    if (
        module == "__main__"
        or "<locals>" in getattr(target, "__qualname__", "<locals>")
        or not _find_source_file(module)
    ):
        return None
    if find_outdated_modules(module):
        return None
    files, libraries = _find_dependencies(module)
    # A checkout on Windows may change the line endings, which Python ignores.
    sources = {name: compute_digest(path.read_bytes().replace(b"\r\n", b"\n").hex()) for name, path in files.items()}
    return compute_digest(sources, {library: _get_version(library) for library in libraries})


def find_outdated_modules(module: str) -> list[str]:
    """List the modules among ``module`` and its dependencies whose files changed after this process imported them.

    This also deletes their stale bytecode, so that the next import, here or in a worker, runs the current source.
    """
    outdated = []
    for name, path in _find_dependencies(module)[0].items():
        source = path.read_bytes()
        is_stale = not _is_installed(name) and _discard_stale_bytecode(name, path)
        if spec := getattr(sys.modules.get(name), "__spec__", None):
            if name not in _imported_from or _imported_from[name][0] is not spec:
                _imported_from[name] = spec, None if is_stale else source
            if _imported_from[name][1] != source:
                outdated.append(name)
    return outdated


def _discard_stale_bytecode(module: str, path: Path) -> bool:
    """Delete bytecode that differs from its source. Python compares only size and mtime, in whole seconds."""
    bytecode, loader = Path(cache_from_source(str(path))), SourceFileLoader(module, str(path))
    if not bytecode.is_file() or loader.get_code(module) == loader.source_to_code(path.read_bytes(), str(path)):
        return False
    bytecode.unlink(missing_ok=True)
    return True


def _find_dependencies(module: str) -> tuple[dict[str, Path], set[str]]:
    """Find the user's source files that ``module`` imports transitively, and the installed libraries that they use."""
    files: dict[str, Path] = {}
    libraries = set()
    pending, seen = [module], {""}
    while pending:
        name = pending.pop()
        package, parent = name.partition(".")[0], name.rpartition(".")[0]
        if name in seen or package == "catebench":
            continue
        seen.add(name)
        if package != module.partition(".")[0] and _is_installed(package):
            libraries.add(package)
        elif path := _find_source_file(name):
            files[name] = path
            pending += _list_imports(path.read_bytes(), path, name if path.name == "__init__.py" else parent)
        pending.append(parent)
    return files, libraries


@cache
def _list_imports(source: bytes, path: Path, parent: str) -> list[str]:
    def iterate_names(node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (parent or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), parent)
            yield from (f"{module}.{alias.name}" for alias in node.names)

    return [name for node in ast.walk(ast.parse(source, path)) for name in iterate_names(node)]


def _find_module_spec(module: str) -> ModuleSpec | None:
    """Find a module without running anything: `find_spec` would import a dotted name's parent."""
    parent, _, name = module.rpartition(".")
    if not parent or module in sys.modules:
        with suppress(ValueError):  # a module that was created in memory
            return find_spec(module)
    elif (package := _find_module_spec(parent)) and package.submodule_search_locations:
        return PathFinder.find_spec(name, list(package.submodule_search_locations))
    return None


def _find_source_file(module: str) -> Path | None:
    spec = _find_module_spec(module)
    path = Path(spec.origin if spec and spec.origin else "")
    return path if path.suffix == ".py" and path.is_file() else None


def _is_installed(module: str) -> bool:
    """Return whether ``module`` is part of Python or of an installed library. Editable installs count as user code."""
    spec = _find_module_spec(module)
    if spec is None or not spec.has_location:
        return False
    path = Path(str(spec.origin))
    directories = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return "site-packages" in path.parts or any(map(path.is_relative_to, directories))


@cache
def _get_version(package: str) -> str:
    from importlib.metadata import version

    return ",".join(sorted(map(version, _get_distributions().get(package, ()))))


@cache
def _get_distributions() -> dict[str, list[str]]:
    from importlib.metadata import packages_distributions

    return dict(packages_distributions())


def compute_package_fingerprint(*patterns: str) -> str:
    """Fingerprint the files of catebench that match the glob patterns."""
    for pattern in patterns:
        if not any(PACKAGE.glob(pattern)):
            raise FileNotFoundError(f"The pattern {pattern!r} matches no file of catebench.")
    files = sorted(path for pattern in patterns for path in PACKAGE.glob(pattern))
    return compute_digest({path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8") for path in files})
