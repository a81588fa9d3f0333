"""Read untrusted YAML as plain data of bounded size."""

import re
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf import __version__ as omegaconf_version
from omegaconf.errors import OmegaConfBaseException

from catebench.errors import UserError
from catebench.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_NODES

_REFERENCE = re.compile(r"\$\{[\w.]+\}")
_GLOBAL_HEADER = re.compile(r"\A(?:\s*#.*\n)*?\s*#\s*@package\s+_global_\s*$", re.MULTILINE)
_NO_BREAK_SPACE = re.compile(r"^ *(-|[\w.]+:)?\xa0", re.MULTILINE)  # YAML would parse it as text
# OmegaConf 2.4 adds its own node limit, which is lower than MAX_YAML_NODES and reads the environment.
_LOADER_OPTIONS: dict[str, Any] = {} if omegaconf_version.startswith("2.3") else {"max_yaml_expanded_nodes": None}
_FORBIDDEN_KEYS = {
    "_target_": "Name a registered component or a scikit-learn class with `name:`.",
    "hydra": "Sweeps go under `sweep:`, and directories are flags such as --out and --config-dir.",
}


def read_yaml(path: Path) -> tuple[dict[str, Any], bool]:
    """Return the file's mapping, and whether its header says ``# @package _global_``."""
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise UserError(f"It is larger than the limit of {MAX_YAML_BYTES:,} bytes.")
        text = path.read_text("utf-8-sig")
        content = deepcopy(_parse_yaml(text))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Invalid YAML in {path}{line}: {error.problem}.") from None
    except (ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"Cannot use {path}. {str(error).splitlines()[0]}") from None
    return {str(key): value for key, value in content.items()}, bool(_GLOBAL_HEADER.match(text))


@lru_cache(maxsize=256)  # a sweep reads each option several times
def _parse_yaml(text: str) -> dict[Any, Any]:
    if match := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, match.end()) + 1
        raise UserError(f"Line {line} has a no-break space (U+00A0). Replace it with a plain space.")
    _check_structure(text)
    content = OmegaConf.to_container(OmegaConf.create(text, **_LOADER_OPTIONS))
    if not isinstance(content, dict):
        raise UserError("It must hold keys and values, not a list.")
    require_plain_data(content)
    return content


def require_mapping(key: str, value: Any) -> dict[str, Any]:
    """Return the mapping ``value`` with string keys. None counts as empty."""
    if not isinstance(value, dict | None):
        raise UserError(f"`{key}` must hold keys and values; got {str(value)[:60]}.")
    return {str(name): item for name, item in (value or {}).items()}


def require_plain_data(value: Any) -> None:
    """Reject keys and resolvers that would make Hydra import code or read the environment."""
    if isinstance(value, dict):
        for key in value:
            if remedy := _FORBIDDEN_KEYS.get(str(key).partition(".")[0]):
                raise UserError(f"The key {key!r} is not allowed, because it can run code. {remedy}")
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            require_plain_data(item)
    elif isinstance(value, str) and "${" in _REFERENCE.sub("", value):
        raise UserError(f"{value[:80]!r} is not allowed: ${{}} can only refer to another key, and has no resolvers.")


def _check_structure(text: str) -> None:
    """Check tags, depth and node count from the parser events, before aliases are expanded."""
    node_count = 0
    stack: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if getattr(event, "tag", None):
            raise UserError("YAML tags (!!) are not allowed: a config is plain data.")
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in stack):
                raise UserError(f"The alias *{event.anchor} contains itself.")
            node_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, node_count))
            node_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = stack.pop()
            anchor_sizes[anchor] = node_count - start_count
        elif isinstance(event, yaml.ScalarEvent):
            if not stack and event.value:
                raise UserError("It must hold lines of the form `key: value`.")
            node_count += 1
        if len(stack) > MAX_YAML_DEPTH or node_count > MAX_YAML_NODES:
            raise UserError(f"It exceeds the limits of {MAX_YAML_DEPTH} levels and {MAX_YAML_NODES:,} values.")
