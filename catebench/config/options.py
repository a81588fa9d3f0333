"""The options of each config group: built-in files, the user's files, and plugins."""

import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from catebench.config.yaml_files import read_yaml
from catebench.errors import UserError, format_error, make_unknown_name_error
from catebench.registry import REGISTRIES
from catebench.source_fingerprint import PACKAGE, find_outdated_modules

SCENARIO_GROUPS = ("data", "split")
CANDIDATE_GROUPS = ("learner", "model", "first_stage")
SELECTOR_GROUPS = ("metric", "nuisance", "rule")
ORACLE_GROUPS = ("objective",)
GROUPS = SCENARIO_GROUPS + CANDIDATE_GROUPS + SELECTOR_GROUPS + ORACLE_GROUPS

GLOBAL_KEY = "_global_"
"""The key of an option's body that holds its ``@package _global_`` values for other groups."""

# A wheel holds conf/ inside the package, and a checkout beside it.
BUILT_IN_DIRECTORY = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"


def merge_configs(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """Merge as OmegaConf does: mappings key by key, and anything else replaced."""
    return dict(base) | {
        key: merge_configs(base[key], value) if isinstance(value, dict) and isinstance(base.get(key), dict) else value
        for key, value in override.items()
    }


@dataclass
class Options:
    """Index of options by group and name. ``inline`` holds those defined in an experiment or a stored study."""

    files: dict[str, dict[str, Path]]
    inline: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    @classmethod
    def discover(cls, config_dirs: Sequence[Path] = ()) -> Options:
        """Index the built-in directory and ``config_dirs``. A duplicate option name is an error."""
        files: dict[str, dict[str, Path]] = {group: {} for group in (*GROUPS, "experiment")}
        for directory in dict.fromkeys(path.resolve() for path in (BUILT_IN_DIRECTORY, *config_dirs)):
            if not any((directory / group).is_dir() for group in files):
                raise UserError(
                    f"--config-dir {directory} must be a directory that contains any of: {', '.join(files)}."
                )
            if directory != BUILT_IN_DIRECTORY.resolve() and (directory / "config.yaml").is_file():
                raise UserError(
                    f"{directory / 'config.yaml'} would not be read. Move it to experiment/NAME.yaml there, and "
                    "pass experiment=NAME."
                )
            for group, paths in files.items():
                for path in sorted((directory / group).glob("*")):
                    if path.suffix.lower() not in (".yaml", ".yml") or path.name.startswith("."):
                        continue
                    if path.stem in paths:
                        other = (
                            "a built-in option"
                            if paths[path.stem].is_relative_to(BUILT_IN_DIRECTORY)
                            else paths[path.stem]
                        )
                        raise UserError(f"{path} has the same name as {other}. Rename it.")
                    paths[path.stem] = path
        return cls(files)

    def list_names(self, group: str) -> list[str]:
        """List the options of ``group``, sorted."""
        plugins = REGISTRIES[group].get_plugins() if group in REGISTRIES else ()
        return sorted({*self.files[group], *self.inline.get(group, ()), *plugins})

    def require_name(self, group: str, option: Any) -> str:
        """Return ``option`` if it is an option of ``group`` or, for a model, an estimator class name."""
        known = self.list_names(group)
        if option in known:
            return option
        if group == "model" and isinstance(option, str) and option[:1].isupper() and option.lower() not in known:
            return REGISTRIES[group][option].name
        raise make_unknown_name_error(group, option, known)

    def get_body(self, group: str, option: str) -> dict[str, Any]:
        """Return the option's keys, with its ``defaults`` list merged in and its component's ``name``."""
        inline = self.inline.get(group, {}).get(option, {})
        # An inline option that names its component replaces the file of the same name.
        from_file = option in self.files[group] and "name" not in inline
        body = merge_configs(self._compose_file(group, option, ()) if from_file else {}, inline)
        return {"name": option, **body} if group in REGISTRIES else body

    def get_summary(self, group: str, option: str) -> str:
        """Return the first comment line of the option's file, or else its component's summary."""
        if path := self.files[group].get(option):
            for line in path.read_text("utf-8-sig").splitlines():
                if not line.startswith("#"):
                    break
                if "@package" not in line:
                    return line.lstrip("# ")
        return REGISTRIES[group][self.get_body(group, option)["name"]].summary if group in REGISTRIES else ""

    def _compose_file(self, group: str, option: str, children: tuple[str, ...]) -> dict[str, Any]:
        path = self.files[group][option]
        if option in children:
            raise UserError(f"The defaults list of {path} is circular. Remove {option!r} from its parents.")
        own_keys, is_global = read_yaml(path)
        defaults = own_keys.pop("defaults", [])
        if not isinstance(defaults, list):
            raise UserError(f"`defaults` in {path} must be a list, such as `defaults: [forest]`.")
        if is_global and group != "experiment":
            if not all(isinstance(keys, dict) and other in GROUPS for other, keys in own_keys.items()):
                raise UserError(f"{path} says @package _global_, so its keys must be groups, such as `{group}:`.")
            own_keys = {**own_keys.pop(group, {}), **({GLOBAL_KEY: own_keys} if own_keys else {})}
        body: dict[str, Any] = {}
        for entry in defaults if "_self_" in defaults else [*defaults, "_self_"]:
            body = merge_configs(
                body, own_keys if entry == "_self_" else self._compose_default(group, entry, (*children, option))
            )
        return body

    def _compose_default(self, group: str, entry: Any, children: tuple[str, ...]) -> dict[str, Any]:
        if isinstance(entry, dict) and len(entry) == 1:
            ((key, value),) = entry.items()
            target = re.sub(r"^(override\s+)?/?|@_here_$", "", str(key))
            if target == group:
                entry = value
            elif group == "experiment" and target in GROUPS:
                return {"sweep": {target: value}}
        if not isinstance(entry, str):
            raise UserError(f"`defaults` in {group}/{children[-1]} can only name {group} options; got {entry}.")
        parent = self.require_name(group, re.sub(rf"^/?{group}/|(\.ya?ml)?(@_here_)?$", "", entry))
        body = self._compose_file(group, parent, children) if parent in self.files[group] else {}
        return {"name": parent, **body} if group in REGISTRIES else body


ENTRY_POINT_GROUP = "catebench.plugins"


def load_plugins(plugins: Sequence[str | Path] = ()) -> None:
    """Import the installed entry points and ``plugins`` (module names or paths), which registers their components."""
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        _import_plugin(entry.module, f"{entry.module} (an entry point of the package {entry.dist and entry.dist.name})")
    for plugin in map(str, plugins):
        _load_plugin(plugin)
    for group, registry in REGISTRIES.items():
        for name, component in registry.get_plugins().items():
            if (BUILT_IN_DIRECTORY / group / f"{name}.yaml").is_file():
                raise UserError(f"The {group} name {name!r} is taken by a built-in option. Rename it.")
            # Workers import the module again, so after an edit they would run different code from this process.
            if (module := component.target.__module__) != "__main__" and (outdated := find_outdated_modules(module)):
                raise UserError(f"The module {outdated[0]} has changed since it was imported. Reload it, or restart.")


def _load_plugin(plugin: str) -> None:
    path = Path(plugin).absolute()
    if plugin.endswith(".py") or Path(plugin).name != plugin:
        source = path / "__init__.py" if path.is_dir() else path
        if not (source.is_file() and source.suffix == ".py"):
            raise UserError(f"--plugin {plugin}: there is no such Python file or package.")
        if "." in path.stem:
            raise UserError(f"--plugin {plugin}: Python cannot import a name with a dot in it. Rename the file.")
        module = path.stem
    else:
        module, source = plugin, path.with_name(f"{plugin}.py")
    # Workers inherit sys.path, and import the plugin from it by name. Only `python -m` adds the working directory.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    invalidate_caches()
    is_new, previous_targets = module not in sys.modules, _list_plugin_targets()
    imported_file = _import_plugin(module, plugin)
    if source.is_file() and Path(imported_file or "").resolve() != source.resolve():
        raise UserError(f"--plugin {plugin}: another module is already called {module}. Rename the file.")
    if is_new and _list_plugin_targets() == previous_targets:
        raise UserError(f'--plugin {plugin} registers nothing. Decorate a component, as in @metrics.register("mine").')


def _import_plugin(module: str, label: str) -> str | None:
    try:
        find_outdated_modules(module)  # discards stale bytecode
        return getattr(import_module(module), "__file__", None)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise UserError(f"Cannot find the plugin {label}. Install it, or give the path of its file.") from error
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        raise UserError(f"Cannot import the plugin {label}{location}. {format_error(error)}") from error


def _list_plugin_targets() -> list[object]:
    return [component.target for registry in REGISTRIES.values() for component in registry.get_plugins().values()]
