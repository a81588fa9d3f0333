"""Record and compare what a study was run on: data checksums, library versions and plugin sources."""

from collections.abc import Mapping
from typing import Any

from catebench.config.record import FORMAT, PATH_KEYS, get_section, strip_directories
from catebench.errors import UserError
from catebench.registry import REGISTRIES
from catebench.seeds import compute_digest
from catebench.study import PEHE, ComponentConfig, Study
from catebench.version import __version__

# A key that format 1 lacks leaves a study's id unchanged while it is at its default.
_NEW_DEFAULTS: dict[str, dict[str, Any]] = {"split": {"folds": None}, "data": {"case_sensitive": None}}


def make_record(study: Study, checksums: Mapping[str, str], versions: Mapping[str, str]) -> dict[str, Any]:
    """Build the content of ``study.yaml``: the definition without local directories, and its provenance."""
    configs = set(study.iter_configs())
    plugins = {
        f"{config.group}/{config.name}": {
            "module": component.target.__module__,
            "source": component.source,
            "summary": component.summary,
        }
        for config in configs
        if config.group in REGISTRIES and (component := REGISTRIES[config.group].get_plugins().get(config.name))
    }
    digests = set(map(_compute_config_digest, configs))
    if {config.label for config in configs if config.group == PEHE.group} == {PEHE.label}:
        digests.discard(_compute_config_digest(PEHE))  # the same study in format 1 has the same id
    if study.policy:
        digests.add(compute_digest(study.definition["policy"]))
    return {
        "format": FORMAT,
        "id": compute_digest(study.seeds, sorted(digests), checksums)[:16],
        **_make_portable(study.definition),
        "checksums": dict(sorted(checksums.items())),
        "versions": {"catebench": __version__, **versions},
        "plugins": dict(sorted(plugins.items())),
    }


def _compute_config_digest(config: ComponentConfig) -> str:
    params = {key: value for key, value in config.params.items() if config.group != "data" or key not in PATH_KEYS}
    defaults = _NEW_DEFAULTS.get(config.group, {})
    params = {key: value for key, value in params.items() if defaults.get(key, ...) != value}
    return compute_digest(config.group, config.label, config.name, params)


def _make_portable(definition: Mapping[str, Any]) -> dict[str, Any]:
    sweep = {
        key: [strip_directories(key, value) for value in values] if key.startswith("data.") else values
        for key, values in definition["sweep"].items()
    }
    data = {
        option: {key: strip_directories(key, value) for key, value in body.items()}
        for option, body in definition["options"]["data"].items()
    }
    return {**definition, "sweep": sweep, "options": {**definition["options"], "data": data}}


def require_same_data(original: Mapping[str, Any], checksums: Mapping[str, str]) -> None:
    """Raise `UserError` if one of ``checksums`` differs from its value in the record ``original``."""
    recorded = get_section(original, "checksums")
    for name, checksum in checksums.items():
        if recorded.get(name, checksum) != checksum:
            raise UserError(
                f"The data of {name} are not those of the original study: their checksum is {checksum[:12]}; expected "
                f"{str(recorded[name])[:12]}. Set data.path to the original file, or run a new study."
            )


def list_version_differences(original: Mapping[str, Any], rerun: Mapping[str, Any]) -> list[str]:
    """Describe each library version and plugin source that differs between two records."""
    old, new = get_section(original, "versions"), get_section(rerun, "versions")
    notes = [f"{name} is {new[name]}, and was {old[name]}." for name in new if old.get(name, new[name]) != new[name]]
    for key, plugin in get_section(rerun, "plugins").items():
        stored = get_section(original, "plugins").get(key)
        if isinstance(stored, dict) and plugin["source"] is None:
            notes.append(f"The source of {key} cannot be compared, because it has no module file.")
        elif isinstance(stored, dict) and stored.get("source") != plugin["source"]:
            notes.append(f"The source of {key} (plugin {plugin['module']}) has changed.")
    return notes
