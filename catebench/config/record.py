"""Read and serialize ``study.yaml``, and convert it back into a config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from catebench.config.yaml_files import read_yaml, require_mapping
from catebench.errors import UserError
from catebench.registry import REGISTRIES

FORMAT = 2
RECORD_FILENAME = "study.yaml"
PATH_KEYS = ("path", "folder")  # data keys whose values are local paths
_PROVENANCE_KEYS = ("format", "id", "checksums", "versions", "plugins", "tables", "noisy_effect")


def read_record(path: Path) -> dict[str, Any]:
    """Read a ``study.yaml`` as plain data."""
    record, _ = read_yaml(path)
    if type(record.get("format")) is not int:
        raise UserError(f"{path} is not a catebench study: it has no format number. Pass a study.yaml.")
    if record["format"] > FORMAT:
        raise UserError(f"{path} has format {record['format']}, and this catebench reads up to {FORMAT}. Upgrade it.")
    if not isinstance(record.get("tables"), list):  # the last key, and a flow sequence, so any truncation breaks it
        raise UserError(
            f"{path} is truncated: it lacks its last key, `tables`. Restore the file, or, if you removed that key "
            "deliberately, add the line `tables: []`."
        )
    return record


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # OmegaConf reads a bare 1e3 as a number, though PyYAML does not.
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if data[:1] in tuple("+-.0123456789") else None)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(config: Mapping[str, Any]) -> str:
    """Serialize ``config`` as YAML, preserving its key order."""
    return yaml.dump(dict(config), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


def strip_directories(key: str, value: Any) -> Any:
    """Reduce ``value`` to its file name if the data key ``key``, with or without an option, holds a path."""
    return Path(value).name if key.rpartition(".")[2] in PATH_KEYS and isinstance(value, str) else value


def get_stored_config(record: Mapping[str, Any], directory: Path | None = None) -> dict[str, Any]:
    """Extract the config from ``record``. A data file in ``directory`` takes precedence over the recorded path."""
    for key, plugin in get_section(record, "plugins").items():
        group, _, name = str(key).partition("/")
        if group in REGISTRIES and name not in REGISTRIES[group].get_plugins():
            module = plugin.get("module") if isinstance(plugin, dict) else None
            raise UserError(
                f"This study uses the {group} {name!r} from the plugin {module!r}, which is not loaded. A study file "
                "never imports code by itself: if you trust that module, pass it with --plugin."
            )
    config = {key: value for key, value in record.items() if key not in _PROVENANCE_KEYS}
    for key, paths in get_section(record, "sweep").items():
        if directory and key.startswith("data.") and key.endswith(".path") and isinstance(paths, list):
            siblings = [directory / Path(str(path)).name for path in paths]
            paths = [str(sibling) if sibling.exists() else path for path, sibling in zip(paths, siblings, strict=True)]
            config["sweep"] = {**config["sweep"], key: paths}
    return config


def get_section(record: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Return the mapping ``record[key]``, which is empty if the key is absent."""
    return require_mapping(key, record.get(key) or None)
