"""Recover the parameters behind each label of a stored study, without importing its components."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

from catebench.config.grid import MODEL_KEYS, ConfigGrid, GridPoint
from catebench.config.options import GROUPS, SCENARIO_GROUPS, Options
from catebench.config.record import get_stored_config
from catebench.config.sweep import Sweep, build_sweep
from catebench.registry import generators
from catebench.study import format_label

SCENARIO = "scenario"
_REFERENCED_GROUPS = dict.fromkeys(MODEL_KEYS, "model") | {"learner": "learner"}


def format_scenario_label(sweep: Sweep, data: str, split: str, swept: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the label of the options ``data`` and ``split``, whose swept parameters are in ``swept`` by group."""
    split_keys = {f"split.{key}": value for key, value in swept["split"].items()}
    return format_label(data, {**swept["data"], **split_keys} | ({"split": split} if sweep.axes["split"][1:] else {}))


def list_contrast_labels(
    sweep: Sweep, data: str, split: str, swept: Mapping[str, Mapping[str, Any]], keys: Mapping[str, Any]
) -> list[str]:
    """Format a label for each treated arm, such as ``file(treated=A)``, if the data ``keys`` list several."""
    name = keys.get("name", data)
    key = generators[name].traits.arm_key if name in generators else None
    if key is None or not isinstance(arms := keys.get(key), list) or len(arms) < 2:
        return []
    key = "contrast" if key in swept["data"] else key
    return [format_scenario_label(sweep, data, split, {**swept, "data": {**swept["data"], key: arm}}) for arm in arms]


def get_parameters_by_label(record: Mapping[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the keys of each scenario and component of ``record``, by its kind and its label in the tables."""
    sweep = build_sweep([], Options.discover(), get_stored_config({**record, "plugins": {}}))
    grid = ConfigGrid(sweep)
    parameters = {("key", name): {"value": value} for name, value in sweep.variables.items()}
    for cell in grid.iterate_cells(SCENARIO_GROUPS):
        swept = {group: _get_swept_values(point) for group, point in cell.items()}
        label = format_scenario_label(sweep, cell["data"].option, cell["split"].option, swept)
        keys = {f"{group}.{key}": value for group, point in cell.items() for key, value in point.keys.items()}
        keys |= cell["data"].global_keys | cell["split"].global_keys
        parameters[SCENARIO, label] = keys
        contrasts = list_contrast_labels(sweep, cell["data"].option, cell["split"].option, swept, cell["data"].keys)
        parameters |= {(SCENARIO, name): keys | {"contrast": arm} for arm, name in enumerate(contrasts, 1)}
    for point in (point for group in GROUPS if group not in SCENARIO_GROUPS for point in grid.points[group]):
        parameters[point.group, format_label(point.option, _get_swept_values(point))] = point.keys | point.global_keys
        for key, group in _REFERENCED_GROUPS.items():  # overrides of that group do not apply to these options
            if isinstance(option := point.keys.get(key), str) and option in sweep.options.inline.get(group, ()):
                parameters[f"nuisance {group}", option] = sweep.get_body(group, option)
    return parameters


def _get_swept_values(point: GridPoint) -> dict[str, Any]:
    return {key: reduce(getitem, key.split("."), point.keys) for key in point.swept}
