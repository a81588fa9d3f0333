"""List the completions of a partly typed override, for the shell."""

from collections.abc import Sequence
from contextlib import suppress
from glob import escape, glob
from pathlib import Path
from typing import Literal, get_args, get_origin

from catebench.config.grid import MODEL_KEYS, get_schema
from catebench.config.options import GLOBAL_KEY, GROUPS, Options, load_plugins
from catebench.config.record import PATH_KEYS, RECORD_FILENAME, get_stored_config, read_record
from catebench.config.sweep import POLICY_KEYS, SEED_KEYS, Sweep, build_sweep
from catebench.errors import UserError
from catebench.study import ORACLE, Policy


def list_completions(
    prefix: str, overrides: Sequence[str], config_dirs: Sequence[Path], plugins: Sequence[str], rerun: Path | None
) -> list[str]:
    """List the overrides that start with ``prefix``, given the preceding ``overrides`` and flags.

    Components are imported only to complete their keys, and only for the group in ``prefix``.
    """
    key, equals, value = prefix.lstrip("+~").partition("=")
    group, dot, _ = key.partition(".")
    if not (equals or dot):
        suffixes = {name: "=." if name in GROUPS else "=" for name in (*GROUPS, *SEED_KEYS, "experiment")}
        suffixes["policy"] = "."
        return _complete_word(prefix, key, [name + suffix for name in suffixes for suffix in suffixes[name]])
    if group == "policy" and not equals:
        return _complete_word(prefix, key, [f"{name}=" for name in POLICY_KEYS])
    if key == "policy.direction":
        return _complete_word(prefix, value, get_args(Policy.__annotations__["direction"]))
    with suppress(UserError):  # the command reports it when it runs
        load_plugins(plugins)
        options = Options.discover([directory.expanduser() for directory in config_dirs])
        stored = None
        if rerun:
            path = rerun.expanduser()
            stored = get_stored_config(read_record(path / RECORD_FILENAME if path.is_dir() else path))
        sweep = build_sweep(overrides, options, stored)
        if not equals:
            return _complete_word(prefix, key, _list_keys(sweep, group) if group in GROUPS else [])
        *previous, word = value.rpartition("(")[2].lstrip("[").split(",")
        return _complete_word(prefix, word, [name for name in _list_values(sweep, key, word) if name not in previous])
    return []


def _complete_word(prefix: str, word: str, names: Sequence[str]) -> list[str]:
    """Replace ``word``, the end of ``prefix``, by each of ``names`` that starts with it."""
    return [prefix.removesuffix(word) + name for name in names if name.startswith(word)]


def _list_keys(sweep: Sweep, group: str) -> list[str]:
    """List the keys that all swept options have and, if several are swept, each option's own."""
    keys = {}
    for option in sweep.axes[group]:
        body = sweep.options.get_body(group, option)
        keys[option] = {*get_schema(group, body.get("name"))[0], *body} - {"name", "grid", GLOBAL_KEY}
    own_keys = [f"{option}.{key}" for option in keys for key in sorted(keys[option])] if len(keys) > 1 else []
    return [f"{group}.{key}=" for key in (*sorted(set.intersection(*keys.values())), *own_keys)]


def _list_values(sweep: Sweep, key: str, word: str) -> list[str]:
    """List a group's options, or the values of a key that takes a model, a path or one of a fixed set."""
    if key in sweep.options.files:
        return sweep.options.list_names(key)
    group, option, parameter = sweep.split_key(key)
    if group not in GROUPS:
        return []
    if group == "data" and parameter in PATH_KEYS:
        return [path + "/" * Path(path).is_dir() for path in sorted(glob(f"{escape(word)}*"))]  # noqa: PTH207
    if group in ("first_stage", "nuisance") and parameter in MODEL_KEYS:
        return [*sweep.options.list_names("model"), ORACLE]
    schema, _ = get_schema(group, sweep.options.get_body(group, option or sweep.axes[group][0]).get("name"))
    annotation = schema[parameter].annotation if parameter in schema else None
    if annotation is bool:
        return ["true", "false"]
    literals = [member for member in (annotation, *get_args(annotation)) if get_origin(member) is Literal]
    return [str(value) for literal in literals for value in get_args(literal)]
