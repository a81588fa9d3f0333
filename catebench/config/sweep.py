"""Parse Hydra overrides, and merge them with the default study and an experiment into one table of axes."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hydra.core.override_parser import types as grammar
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from catebench.config.options import BUILT_IN_DIRECTORY, GROUPS, Options, merge_configs
from catebench.config.yaml_files import read_yaml, require_mapping, require_plain_data
from catebench.errors import UserError, format_suggestion, make_unknown_name_error
from catebench.limits import MAX_AXIS_VALUES, MAX_YAML_DEPTH
from catebench.study import Policy

Glob = grammar.Glob

_HYDRA_KEY_REMEDIES = {
    "hydra.searchpath": "Use --config-dir DIR.",
    "hydra.launcher": "Use --jobs N or --scheduler ADDRESS.",
    "hydra.verbose": "Use --debug.",
    "hydra.mode": "Leave it out: every run is a sweep.",
}
_OUTPUT_KEYS = ("hydra.run.dir", "hydra.sweep.dir")
_EXTEND_LIST = re.compile(r"([^=]+)=\s*extend_list\s*\((.*)\)\s*")  # Hydra has this function from version 1.4
_NESTED_KEYS = ("grid", "params")  # never read as an option's name in group.option.key


@dataclass(frozen=True)
class Override:
    """One override. ``values`` is None for a deletion, ``~key``."""

    key: str
    values: list[Any] | Glob | None
    is_addition: bool = False  # +key
    is_sweep: bool = False  # a list or range of values, even of length 1
    is_extension: bool = False  # key=extend_list(...)


def parse_override(text: str) -> Override:
    """Parse one override in Hydra's grammar, and reject the forms that catebench does not support."""
    if text.count("[") + text.count("{") + text.count("(") > 50 * MAX_YAML_DEPTH:
        raise UserError(f"The override {text[:40]}... has too many brackets.")
    if match := _EXTEND_LIST.fullmatch(text):
        if not match[2].strip() or text.startswith("~"):
            raise UserError(f"{text}: extend_list() takes the values to append, as in metric=extend_list(r,ipw).")
        return replace(parse_override(f"{match[1]}={match[2]}"), is_extension=True)
    try:
        parsed = OverridesParser.create().parse_overrides([text])[0]
    except (HydraException, RecursionError) as error:
        raise _make_parse_error(text, error) from None
    key = parsed.key_or_group
    if parsed.is_hydra_override() and key not in _OUTPUT_KEYS:
        remedy = _HYDRA_KEY_REMEDIES.get(".".join(key.replace("/", ".").split(".")[:2]), "See --help for the flags.")
        raise UserError(f"{key} is not supported, because catebench has its own runner. {remedy}")
    if parsed.package is not None:
        raise UserError(
            f"{text}: packages (@) are not supported. Set keys directly, as in nuisance.outcome=forest, or for one "
            "option as in model.forest.max_depth=4."
        )
    if parsed.is_delete():
        if parsed.value() is not None and "." not in key:
            raise UserError(f"{text} cannot remove one option. List the others, or use {key}=glob(*,exclude=NAME).")
        return Override(key, None)
    values = _list_values(parsed, text)
    require_plain_data({key.rpartition(".")[2]: values})
    return Override(key, values, parsed.is_add() or parsed.is_force_add(), parsed.is_sweep_override())


def extract_output_directory(overrides: list[str]) -> tuple[list[str], str | None]:
    """Separate ``hydra.run.dir=`` and ``hydra.sweep.dir=``, which mean ``--out``, from the other overrides."""
    matches = [text for text in overrides if text.lstrip("+").partition("=")[0] in _OUTPUT_KEYS]
    directory = matches[-1].partition("=")[2].strip("'\"") if matches else None
    if directory and "${" in directory:
        raise UserError(f"{matches[-1]}: ${{}} is not supported in a directory name. Use --out with a plain path.")
    return [text for text in overrides if text not in matches], directory


def _list_values(parsed: grammar.Override, text: str) -> list[Any] | Glob:
    value: Any = parsed.value()
    if isinstance(value, Glob):
        return value
    if isinstance(value, grammar.IntervalSweep):
        raise UserError(f"{text}: interval() needs a sampler. List the values, or use range().")
    if isinstance(value, grammar.RangeSweep):
        start, stop, step = (float(str(bound or 0)) for bound in (value.start, value.stop, value.step))
        ratio = (stop - start) / step if step else math.inf
        count = math.ceil(ratio) if math.isfinite(ratio) else math.inf
        if not 0 < count <= MAX_AXIS_VALUES:
            raise UserError(f"{text} has {max(count, 0):,} values, and an axis takes 1 to {MAX_AXIS_VALUES:,}.")
        value.shuffle = False  # Hydra's shuffle is unseeded
        numbers: Any = parsed.sweep_iterator()
        # Rounded, so that range(0.1,0.5,0.1) gives 0.3 and not 0.30000000000000004.
        return [float(f"{number:.12g}") if isinstance(number, float) else number for number in numbers]
    return _unquote(value.list) if isinstance(value, grammar.ChoiceSweep) else [value]


def _unquote(value: Any) -> Any:
    if isinstance(value, list):
        return [_unquote(item) for item in value]
    if isinstance(value, dict):
        return {key: _unquote(item) for key, item in value.items()}
    return value.text if isinstance(value, grammar.QuotedString) else value


def _make_parse_error(text: str, error: Exception) -> UserError:
    key, equals, value = text.partition("=")
    if not equals:
        return UserError(f"Cannot read {text!r}: an override has the form key=value, with no spaces around commas.")
    is_list = value.startswith("[") and value.endswith("]")
    quoted = "[" + ",".join(f"'{item.strip()}'" for item in value[1:-1].split(",")) + "]" if is_list else f"'{value}'"
    remedy = f'If the value is text, quote it: "{key}={quoted}"'
    return UserError(f"Cannot read the override {text[:200]} ({str(error).splitlines()[0][:100]}).\n{remedy}")


SEED_KEYS = ("seed", "replicates")
POLICY_KEYS = tuple(f"policy.{key.name}" for key in fields(Policy))


@dataclass
class Sweep:
    """The values of each swept key."""

    options: Options
    axes: dict[str, list[Any]] = field(default_factory=dict)  # groups, SEED_KEYS, data.n, data.ihdp.n
    variables: dict[str, Any] = field(default_factory=dict)  # user-defined top-level keys, for ${} references
    deleted: set[str] = field(default_factory=set)  # parameters reset to their component's default
    named: dict[str, list[str]] = field(default_factory=dict)  # options requested by name, not by glob or default
    lists_seeds: bool = False  # whether ``seed`` is a list of seeds, and not the first of a range
    policy: dict[str, Any] = field(default_factory=dict)  # the policy section, which is never swept

    def get_body(self, group: str, option: str) -> dict[str, Any]:
        """Return the option's keys, without the deleted ones."""
        return {
            key: value
            for key, value in self.options.get_body(group, option).items()
            if self.deleted.isdisjoint((f"{group}.{key}", f"{group}.{option}.{key}"))
        }

    def get_fixed_seed_keys(self) -> dict[str, Any]:
        """Return those of `SEED_KEYS` that have a single value."""
        return {key: self.axes[key][0] for key in SEED_KEYS if len(self.axes[key]) == 1}

    def get_parameter_axes(self, group: str, option: str) -> dict[str, list[Any]]:
        """Return the axes over an option's parameters, by parameter. The option's own axes replace its group's."""
        keys = {self.split_key(key): values for key, values in self.axes.items() if key.startswith(f"{group}.")}
        return {
            parameter: values
            for scope in (None, option)
            for (_, key_option, parameter), values in keys.items()
            if key_option == scope
        }

    def split_key(self, key: str) -> tuple[str, str | None, str]:
        """Split ``group.option.parameter``. The option is None in ``group.parameter``."""
        group, _, parameter = key.partition(".")
        if group in GROUPS and "." in parameter and not parameter.startswith(tuple(f"{key}." for key in _NESTED_KEYS)):
            names = [*self.options.list_names(group), *self.axes.get(group, ())]
            if group == "model" and parameter[0].isupper():  # an estimator class, which no list contains
                names.append(parameter.partition(".")[0])
            if option := max((name for name in names if parameter.startswith(f"{name}.")), key=len, default=None):
                return group, option, parameter.removeprefix(f"{option}.")
        return group, None, parameter

    def apply_config(self, config: Mapping[str, Any]) -> None:
        """Apply an experiment or a stored study."""
        config = dict(config)
        for group, bodies in require_mapping("options", config.pop("options", {})).items():
            if group not in GROUPS:
                raise make_unknown_name_error("group under `options`", group, GROUPS)
            validated = {name: require_mapping(name, body) for name, body in require_mapping(group, bodies).items()}
            self.options.inline[group] = merge_configs(self.options.inline.get(group, {}), validated)
        table = require_mapping("sweep", config.pop("sweep", {}))
        overrides = []
        for key, value in config.items():
            if key in (*GROUPS, "policy") and isinstance(value, dict):
                overrides += [Override(f"{key}.{parameter}", [setting]) for parameter, setting in value.items()]
            else:
                overrides.append(Override(key, [value], is_addition=True))
        for key, values in table.items():
            if isinstance(values, str):
                overrides.append(parse_override(f"{key}={values}"))
            else:
                is_list = isinstance(values, list)
                overrides.append(Override(key, values if is_list else [values], is_sweep=is_list))
        self.apply_overrides(overrides)

    def apply_overrides(self, overrides: Sequence[Override]) -> None:
        """Apply the overrides of one source: a config, or the command line.

        Within a source, an option's own key takes precedence over its group's. A later source replaces both.
        """
        overrides = [replace(override, key=override.key.removeprefix("sweep.")) for override in overrides]
        for override in overrides:
            self._apply_override(override)
        by_key = {override.key: override for override in overrides}
        for key in dict.fromkeys([*self.axes, *by_key]):
            group, option, parameter = self.split_key(key)
            if option is None:
                continue
            shared_key = f"{group}.{parameter}"
            if key not in by_key:
                if option not in self.axes[group] or (shared_key in by_key and not by_key[shared_key].is_extension):
                    del self.axes[key]
            elif option not in self.axes[group]:
                raise UserError(
                    f"{key} sets a key of {group}={option}, but the study sweeps {group}={','.join(self.axes[group])}. "
                    f"Add it with '{group}=extend_list({option})'."
                )
            elif by_key[key].values is None and shared_key in self.axes:
                raise UserError(f"~{key} conflicts with {shared_key}, which sets every {group}. Give {key} a value.")
            else:
                self.named[group] = [*self.named.get(group, ()), option]

    def _apply_override(self, override: Override) -> None:
        key, values = override.key, override.values
        group, dot, _ = key.partition(".")
        if group == "policy":
            self._set_policy_key(override)
            return
        if override.is_extension and key not in GROUPS and isinstance(values, list):
            values = self._extend_values(key, values)
        if key == "seed":
            self.lists_seeds = override.is_sweep or override.is_extension
        if key in GROUPS:
            previous = (self.axes[key], self.named.get(key, [])) if override.is_extension else ([], [])
            self._set_options(key, values)
            self.axes[key] = list(dict.fromkeys(previous[0] + self.axes[key]))
            self.named[key] = previous[1] + self.named[key]
        elif isinstance(values, Glob):
            raise UserError(f"glob() picks options of a group ({', '.join(GROUPS)}), and {key} is not one.")
        elif values is not None and not 0 < len(values) <= MAX_AXIS_VALUES:
            raise UserError(f"{key} has {len(values):,} values, and an axis takes 1 to {MAX_AXIS_VALUES:,}.")
        elif dot and group in GROUPS and values is None:
            self.axes.pop(key, None)
            self.deleted.add(key)
        elif key in SEED_KEYS and values is None:
            raise UserError(f"{key} cannot be deleted. Give it a value, as in {key}=1.")
        elif values is not None and (key in SEED_KEYS or (dot and group in GROUPS)):
            self.axes[key] = values
        elif values is not None and not dot and (override.is_addition or key in self.variables):
            if len(values) > 1:
                raise UserError(f"{key} cannot be swept. Sweep a parameter such as data.n, and refer to ${{data.n}}.")
            self.variables[key] = values[0]
        else:
            raise make_unknown_key_error(group)

    def _set_policy_key(self, override: Override) -> None:
        key, values = override.key, override.values
        if key == "policy":
            if values not in (None, [None]):
                raise UserError("policy is a section. Set its keys, as in policy.direction=maximize policy.cost=0.5.")
            self.policy.clear()
        elif key not in POLICY_KEYS:
            raise make_unknown_name_error("key", key, POLICY_KEYS)
        elif values in (None, [None]):
            self.policy.pop(key.removeprefix("policy."), None)
        elif not isinstance(values, list) or len(values) != 1 or override.is_extension:
            remedy = " For one cost an arm, use a list: 'policy.cost=[1,2]'." if key == "policy.cost" else ""
            raise UserError(f"{key} cannot be swept. Run one study for each value; cached fits are reused.{remedy}")
        else:
            self.policy[key.removeprefix("policy.")] = values[0]

    def _extend_values(self, key: str, values: list[Any]) -> list[Any]:
        """Append ``values`` to the axis ``key``, or to each of its values if those are lists."""
        group, _, parameter = self.split_key(key)
        current = self.axes.get(key) or self.axes.get(f"{group}.{parameter}")
        if key == "replicates" or not current:
            if group not in (*GROUPS, *SEED_KEYS, *self.variables):
                raise make_unknown_key_error(group)
            raise UserError(f"extend_list() finds no list of {key} in the study's sweep. Give all its values instead.")
        if all(isinstance(value, list) for value in current) and not any(isinstance(value, list) for value in values):
            return [[*items, *values] for items in current]
        return current + values

    def _set_options(self, group: str, values: list[Any] | Glob | None) -> None:
        if isinstance(values, Glob):
            names = self.options.list_names(group)
            self.axes[group], self.named[group] = values.filter(names), []
            if not self.axes[group]:
                pattern = ",".join(values.include)
                raise UserError(f"{group}=glob({pattern}) matches nothing. {format_suggestion(pattern, names)}")
            return
        requested = [item for value in values or () for item in (value if isinstance(value, list) else [value])]
        if not requested:
            raise UserError(f"A study needs a {group}. Name one, as in {group}={self.options.list_names(group)[0]}.")
        self.axes[group] = self.named[group] = list(
            dict.fromkeys(self.options.require_name(group, item) for item in requested)
        )


def make_unknown_key_error(key: str) -> UserError:
    """Build the error for an unknown top-level key."""
    if key in ("out", "cache", "jobs", "scheduler", "plugin", "debug"):
        return UserError(f"{key!r} is not a config key; pass --{key}.")
    if key in ("n", "d", "noise", "path"):
        return UserError(f"Unknown key {key!r}. Did you mean 'data.{key}'?")
    return make_unknown_name_error("key", key, (*GROUPS, *SEED_KEYS, "experiment", "policy"))


def build_sweep(overrides: Sequence[str], options: Options, stored: Mapping[str, Any] | None = None) -> Sweep:
    """Apply the default study, then any stored study, then the experiment, then the other overrides."""
    parsed = [parse_override(text) for text in overrides]
    sweep = Sweep(options)
    sweep.apply_config(read_yaml(BUILT_IN_DIRECTORY / "config.yaml")[0])
    if stored is not None:
        sweep.apply_config(stored)
        # A record always has a value of replicates, which would multiply a new list of seeds.
        if any(item.key == "seed" and item.is_sweep and not item.is_extension for item in parsed):
            sweep.axes["replicates"] = [None]
    sweep.named.clear()
    if any(override.key == "experiment" and override.is_extension for override in parsed):
        raise UserError("experiment takes one name, so extend_list() does not apply. Use experiment=NAME.")
    experiments = {override.key: override.values for override in parsed}.get("experiment")  # the last one wins
    if experiments is not None:
        if isinstance(experiments, Glob) or len(experiments) > 1:
            raise UserError("experiment takes one name, because each experiment is a study. Run them one at a time.")
        name = options.require_name("experiment", experiments[0])
        if not (config := options.get_body("experiment", name)):
            raise UserError(f"The experiment {name} is empty. Add a `sweep:` section to it.")
        try:
            sweep.apply_config(config)
        except UserError as error:
            raise UserError(f"In the experiment {name}: {error}") from None
    sweep.apply_overrides([override for override in parsed if override.key != "experiment"])
    return sweep
