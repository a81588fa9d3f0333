"""A component's signature is its config schema: names, defaults, types and ranges."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin

import numpy as np

from catebench.errors import UserError
from catebench.limits import MAX_COLUMNS, MAX_ROWS

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Range:
    """Bounds of a numeric parameter, for use in ``Annotated``.

    Parameters
    ----------
    minimum, maximum : float
        Inclusive bounds.
    above, below : float
        Exclusive bounds.
    """

    minimum: float = -math.inf
    maximum: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.minimum <= value <= self.maximum and self.above < value < self.below

    def __str__(self) -> str:
        bounds = {"at least": self.minimum, "above": self.above, "at most": self.maximum, "below": self.below}
        return " and ".join(f"{relation} {bound:,}" for relation, bound in bounds.items() if math.isfinite(bound))


Rows = Annotated[int, Range(1, MAX_ROWS)]
Columns = Annotated[int, Range(1, MAX_COLUMNS)]
Count = Annotated[int, Range(1, 1_000_000)]
Seed = Annotated[int, Range(0, 2**31 - 1)]
NonNegative = Annotated[float, Range(0)]
Positive = Annotated[float, Range(above=0)]
Fraction = Annotated[float, Range(above=0, maximum=1)]
Clip = Annotated[float, Range(0, below=0.5)]
Folds = Annotated[int, Range(2, 100)]

_TYPE_DESCRIPTIONS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


@dataclass(frozen=True)
class Parameter:
    """One config key of a component."""

    default: Any = REQUIRED
    annotation: Any = Any


def get_parameters(target: Callable[..., Any], reserved: tuple[str, ...] = ()) -> dict[str, Parameter]:
    """Return the config keys of ``target``: its keyword-only and defaulted parameters, except ``reserved``."""
    return {
        name: Parameter(parameter.default, Any if parameter.annotation is REQUIRED else parameter.annotation)
        for name, parameter in inspect.signature(target, eval_str=True).parameters.items()
        if name not in reserved and (parameter.kind is parameter.KEYWORD_ONLY or parameter.default is not REQUIRED)
    }


def validate_parameter(key: str, value: Any, annotation: Any) -> Any:
    """Convert ``value`` to the type ``annotation`` (2 becomes 2.0 for a float), or raise `UserError` naming ``key``."""
    try:
        return _convert_value(value.item() if isinstance(value, np.generic) else value, annotation)
    except TypeError:
        raise UserError(f"{key} must be {_describe_type(annotation)}, not {_format_yaml_value(value)}.") from None


def _resolve_alias(annotation: Any) -> Any:
    """Resolve the aliases made by ``type`` statements."""
    return _resolve_alias(annotation.__value__) if isinstance(annotation, TypeAliasType) else annotation


def _convert_value(value: Any, annotation: Any) -> Any:
    annotation = _resolve_alias(annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        value = _convert_value(value, arguments[0])
        if all(value in bounds for bounds in arguments[1:] if isinstance(bounds, Range)):
            return value
    elif origin is Union:
        for alternative in arguments:
            try:
                return _convert_value(value, alternative)
            except TypeError:
                continue
    elif origin is Literal:
        if any(value == allowed and type(value) is type(allowed) for allowed in arguments):
            return value
    elif origin in (list, tuple):
        if isinstance(value, list | tuple):
            return [_convert_value(item, arguments[0]) for item in value]
    elif origin in (dict, Mapping):
        if isinstance(value, dict):
            return {name: _convert_value(item, arguments[1]) for name, item in value.items()}
    elif annotation in (int, float):
        if type(value) is annotation is int:
            return value
        if type(value) in (int, float) and abs(value) < 1e300 and annotation(value) == value:
            return annotation(value)
    elif annotation not in _TYPE_DESCRIPTIONS or isinstance(value, annotation):
        return value
    raise TypeError


def _describe_type(annotation: Any) -> str:
    annotation = _resolve_alias(annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return f"{_describe_type(arguments[0])} ({arguments[1]})"
    if origin is Union:
        return " or ".join(map(_describe_type, arguments))
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin in (list, tuple):
        return f"a list with each item {_describe_type(arguments[0])}"
    return "a mapping" if origin in (dict, Mapping) else _TYPE_DESCRIPTIONS.get(annotation, "any value")


def _format_yaml_value(value: Any) -> str:
    return {"None": "null", "True": "true", "False": "false"}.get(repr(value), repr(value)[:80])
