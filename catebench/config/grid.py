"""Cross options and parameters into grid cells, and validate each against its component's signature."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from catebench.config.options import GLOBAL_KEY, GROUPS, SCENARIO_GROUPS, merge_configs
from catebench.config.record import strip_directories
from catebench.config.sweep import Sweep
from catebench.data.rct import get_split_class
from catebench.errors import NotApplicable, UserError, format_suggestion
from catebench.limits import MAX_OPTIONS, MAX_REFERENCES
from catebench.parameters import REQUIRED, Parameter, Rows, get_parameters, validate_parameter
from catebench.registry import REGISTRIES, metrics, nuisances
from catebench.study import ORACLE, ComponentConfig, FirstStageKeys, NuisanceKeys, format_value


@dataclass(frozen=True, eq=False)
class GridPoint:
    """An option at one point of its grid and of the swept parameters, not yet validated."""

    group: str
    option: str
    body: dict[str, Any]  # from the option's file
    overridden: dict[str, Any]  # from its grid, the experiment and the command line
    swept: tuple[str, ...]
    global_keys: dict[str, Any]  # what its file sets in other groups

    @cached_property
    def keys(self) -> dict[str, Any]:
        return merge_configs(self.body, self.overridden)

    @cached_property
    def reference_count(self) -> int:
        return repr(self.keys).count("${")


Cell = dict[str, GridPoint]


def list_grid_points(sweep: Sweep, group: str, option: str, axes: Mapping[str, list[Any]]) -> list[GridPoint]:
    """List an option's points. An axis over a key replaces that key's values in the option's grid."""
    body = sweep.get_body(group, option)
    grid, global_keys = body.pop("grid", None) or {}, body.pop(GLOBAL_KEY, {})
    for key, values in axes.items():
        if key.partition(".")[0] == "grid" and isinstance(grid, dict):
            grid = merge_configs(grid, unflatten_keys({key: values[0]})["grid"] or {})
    if not (isinstance(grid, dict) and all(isinstance(values, list) and values for values in grid.values())):
        raise UserError(f"The grid of {group}={option} must map each parameter to a list of values.")
    axes = {str(key): values for key, values in {**grid, **axes}.items() if str(key).partition(".")[0] != "grid"}
    # 1 and 1.0 are one value.
    axes = {key: list({format_value(value): value for value in values}.values()) for key, values in axes.items()}
    require_within_limit(math.prod(map(len, axes.values())), f"{group}={option}")
    swept = tuple(key for key, values in axes.items() if len(values) > 1)
    return [
        GridPoint(group, option, body, unflatten_keys(dict(zip(axes, values, strict=True))), swept, global_keys)
        for values in itertools.product(*axes.values())
    ]


def require_within_limit(count: int, description: str) -> None:
    """Raise `UserError` if ``count`` exceeds `MAX_OPTIONS`. Call it before expanding the combinations."""
    if count > MAX_OPTIONS:
        raise UserError(f"{description} has {count:,} combinations; the limit is {MAX_OPTIONS:,}. Sweep fewer values.")


def unflatten_keys(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested mappings."""
    result: dict[str, Any] = {}
    for key, value in dotted.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        result = merge_configs(result, value)
    return result


class ConfigGrid:
    """The grid points of every group. A cell combines one point from each of several groups."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self.points: dict[str, list[GridPoint]] = {group: [] for group in GROUPS}
        for group, points in self.points.items():
            for option in sweep.axes[group]:
                points += list_grid_points(sweep, group, option, sweep.get_parameter_axes(group, option))
                require_within_limit(len(points), f"The {group} axis")

    def depends_on_scenario(self, groups: tuple[str, ...]) -> bool:
        """Return whether the cells of ``groups`` can differ between scenarios."""
        has_references = any(point.reference_count for group in groups for point in self.points[group])
        return has_references or any(
            other.global_keys for group in groups + SCENARIO_GROUPS for other in self.points[group]
        )

    def iterate_cells(self, groups: tuple[str, ...], scenario: Cell | None = None) -> Iterator[Cell]:
        """Yield every combination of the points of ``groups``, resolved within ``scenario`` if one is given."""
        require_within_limit(math.prod(len(self.points[group]) for group in groups), " x ".join(groups))
        for points in itertools.product(*(self.points[group] for group in groups)):
            cell = dict(zip(groups, points, strict=True))
            for point in points:
                if point.group not in SCENARIO_GROUPS and (others := point.global_keys.keys() - groups):
                    raise UserError(
                        f"{point.group}={point.option} sets {min(others)}, but it can only set {', '.join(groups)}: "
                        "all candidates and selectors share the same trials. Set it in an experiment."
                    )
            for source in [*(scenario or {}).values(), *points]:
                for group in source.global_keys.keys() & groups:
                    cell[group] = replace(cell[group], body=merge_configs(cell[group].body, source.global_keys[group]))
            yield self.resolve_references(cell, scenario or {})

    def resolve_references(self, cell: Cell, scenario: Cell) -> Cell:
        """Replace the ``${}`` references in ``cell`` by their values."""
        if not any(point.reference_count for point in cell.values()):
            return cell
        root = self._constants | {group: point.keys for group, point in (scenario | cell).items()}
        if repr(root).count("${") > MAX_REFERENCES:
            raise UserError(f"One cell of a sweep can hold at most {MAX_REFERENCES} ${{}} references.")
        try:
            config = OmegaConf.create(root)
            keys: dict[str, Any] = {group: OmegaConf.to_container(config[group], resolve=True) for group in cell}
        except InterpolationKeyError as error:
            raise UserError(
                f"{error.full_key}: {str(error).splitlines()[0]}. ${{}} can refer to a key that is written in the "
                "same trial, candidate or selector, or that has one value in the whole study. For a default that "
                "no file lists, set that key too."
            ) from None
        except (OmegaConfBaseException, RecursionError) as error:
            raise UserError(f"Cannot resolve a ${{}} reference: {str(error).splitlines()[0]}") from None
        return {group: replace(point, body=keys[group], overridden={}) for group, point in cell.items()}

    @cached_property
    def _constants(self) -> dict[str, Any]:
        """The keys that have one value in the whole study."""
        constants = self._sweep.variables | self._sweep.get_fixed_seed_keys()
        for group, (first, *others) in self.points.items():
            shared = first.keys.items()
            constants[group] = {
                key: value for key, value in shared if all(other.keys.get(key) == value for other in others)
            }
        return constants


_FIXED_SCHEMAS = {
    "first_stage": get_parameters(FirstStageKeys),
    "nuisance": get_parameters(NuisanceKeys),
}
MODEL_KEYS = ("outcome", "propensity")


def get_schema(group: str, name: Any) -> tuple[dict[str, Parameter], bool]:
    """Return a component's parameters, and whether it accepts other keys too."""
    if group == "split":
        return get_parameters(get_split_class(name)), False
    if group not in REGISTRIES:
        return _FIXED_SCHEMAS[group], False
    component = REGISTRIES[group][validate_parameter(f"{group}.name", name, str)]
    # A generator without n still accepts data.n, which the splitter applies by subsampling.
    subsample = {"n": Parameter(None, Rows | None)} if group == "data" else {}
    return subsample | component.parameters, component.takes_any_parameter


def resolve_parameters(point: GridPoint, axis: Sequence[GridPoint] = ()) -> tuple[str, dict[str, Any]]:
    """Return the component name of ``point``, one of ``axis``, and its validated parameters with their defaults."""
    group, keys = point.group, dict(point.keys)
    name = keys.pop("name", point.option)
    parameters, accepts_extra_keys = get_schema(group, name)
    for key in keys:
        if key not in parameters and not accepts_extra_keys:
            remedy = _suggest_option_key(point, key, axis) or format_suggestion(key, parameters)
            raise UserError(f"{group}={point.option} has no key {key!r}. {remedy}")
    for key, parameter in parameters.items():
        value = keys.get(key, parameter.default)
        if value is REQUIRED or (isinstance(value, str) and value == "???"):
            raise NotApplicable(f"{group}={point.option} needs a value for {group}.{key}.")
        if group in ("first_stage", "nuisance") and key in MODEL_KEYS and isinstance(value, dict):
            raise UserError(
                f"{group}.{key} takes the name of a model option, and none of its parameters. Set them in "
                f"DIR/model/NAME.yaml, and pass --config-dir DIR {group}.{key}=NAME."
            )
        try:
            keys[key] = validate_parameter(f"{group}.{key}", value, parameter.annotation)
        except UserError as error:
            raise UserError(f"{error} ({group}={point.option})") from None
    return name, keys


def _suggest_option_key(point: GridPoint, key: str, axis: Sequence[GridPoint]) -> str | None:
    """Explain ``group.option.key``, if the overridden ``key`` seems to be meant for other options of ``axis``."""
    if key not in point.overridden:
        return None
    group, names = point.group, {other.option: other.keys.get("name", other.option) for other in axis}
    schemas = {option: get_schema(group, name) for option, name in names.items()}
    if owners := [option for option, (parameters, _) in schemas.items() if key in parameters]:
        return f"To set it only for {group}={owners[0]}, write {group}.{owners[0]}.{key}=VALUE."
    suggestion = format_suggestion(key, schemas[point.option][0])
    if isinstance(point.overridden[key], dict):
        return f"{suggestion} For {group}.OPTION.KEY, it is not a swept option either. {format_suggestion(key, names)}"
    return (
        f"{suggestion} To set a key of one option only, write {group}.OPTION.{key}=VALUE."
        if schemas.keys() - {point.option}
        else None
    )


class ComponentResolver:
    """Build each `ComponentConfig` once, and record in ``referenced`` the options that other options name."""

    def __init__(self, sweep: Sweep, grid: ConfigGrid) -> None:
        self._sweep = sweep
        self._grid = grid
        self._configs: dict[GridPoint, ComponentConfig] = {}
        self.referenced: dict[tuple[str, str], ComponentConfig] = {}

    def resolve(self, point: GridPoint) -> ComponentConfig:
        """Validate ``point``, and resolve the model and learner options that it names."""
        if point not in self._configs:
            name, params = resolve_parameters(point, self._grid.points[point.group])
            swept = {key: reduce(getitem, key.split("."), {"name": name, **params}) for key in point.swept}
            if point.group == "data":
                swept = {key: strip_directories(key, value) for key, value in swept.items()}
            roles: tuple[str, ...] = MODEL_KEYS if point.group in ("first_stage", "nuisance") else ()
            roles = tuple(role for role in roles if params[role] != ORACLE)
            models = {role: self._resolve_key(f"{point.group}.{role}", "model", params[role]) for role in roles}
            learner = None
            if point.group == "metric" and "learner" in params and _fits_learner(name):
                learner = self._resolve_key("metric.learner", "learner", params["learner"])
            self._configs[point] = ComponentConfig(point.group, point.option, name, params, swept, models, learner)
        return self._configs[point]

    def resolve_option(self, group: str, option: str) -> ComponentConfig:
        """Resolve an option as its file defines it, ignoring the sweep over its group's parameters."""
        if (group, option) not in self.referenced:
            point, *others = list_grid_points(self._sweep, group, self._sweep.options.require_name(group, option), {})
            if others:
                raise UserError(f"{group}={option} is a grid. Name an option with a single {group}.")
            self.referenced[group, option] = self.resolve(self._grid.resolve_references({group: point}, {})[group])
        return self.referenced[group, option]

    def _resolve_key(self, key: str, group: str, option: str) -> ComponentConfig:
        try:
            return self.resolve_option(group, option)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None


def _fits_learner(metric_name: str) -> bool:
    return any(nuisances[name].has_parameter("learner") for name in metrics[metric_name].traits.needs)
