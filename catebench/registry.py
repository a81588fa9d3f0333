"""Registries of components by name. A config can refer to code only through them."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

from catebench.errors import UserError, make_unknown_name_error
from catebench.parameters import Parameter, get_parameters
from catebench.source_fingerprint import compute_fingerprint


@dataclass(frozen=True)
class NoTraits:
    """For components that declare nothing when they register."""


@dataclass(frozen=True)
class GeneratorTraits:
    """What a data generator declares.

    Without ``has_truth``, it has a truth only if its key ``effect`` is set. A list in the key ``arm_key`` names several
    treated arms.
    """

    has_truth: bool = True
    arm_key: str | None = None


@dataclass(frozen=True)
class MetricTraits:
    """What a metric declares.

    Attributes
    ----------
    needs : tuple of str
        The names of its registered nuisances.
    direction : {"lower", "higher"}
        Which scores are better.
    protocol : {"pooled", "crossfit"}
        Its protocol under ``nuisance.protocol=auto``. The train rows help a metric that nuisance error enters at
        second order. Any other would pick the candidate that resembles its own nuisance models.
    pool_dependent : bool
        Whether a candidate's score depends on the other candidates.
    quadratic : bool
        Whether each row's loss is a convex quadratic in that row's prediction, as stacking needs.
    paired_intervals : bool
        Whether differences in its score have valid standard errors, so that a verdict can rest on it.
    yardstick : bool
        Whether it is only a baseline, and is never named the leader.
    oracle : bool
        Whether it gets the truth. An oracle is a baseline too.
    verdict_priority : int
        Of the metrics with ``paired_intervals``, the one with the highest makes the verdict's claims.
    recommends : bool
        Whether it selects the verdict's model among the candidates that could be best.
    """

    needs: tuple[str, ...] = ()
    direction: Literal["lower", "higher"] = "lower"
    protocol: Literal["pooled", "crossfit"] = "crossfit"
    pool_dependent: bool = False
    quadratic: bool = False
    paired_intervals: bool = False
    yardstick: bool = False
    oracle: bool = False
    verdict_priority: int = 0
    recommends: bool = False

    def __post_init__(self) -> None:
        if self.direction not in ("lower", "higher"):
            raise make_unknown_name_error("direction", self.direction, ("lower", "higher"))

    @property
    def sign(self) -> int:
        """The factor that turns its scores into losses."""
        return 1 if self.direction == "lower" else -1


@dataclass(frozen=True)
class NuisanceTraits:
    """What a nuisance declares.

    Attributes
    ----------
    needs : tuple of str
        The nuisances that it is computed from. Within each fold they are estimated from the fitted rows alone.
    input_protocol : {"crossfit", "in_sample"}
        How ``needs`` are estimated on those rows.
    transductive : bool
        Whether it is fitted once on all the rows that the protocol allows, the validation rows last, and returns its
        values on the validation rows. Its ``needs`` are then cross-fitted over all those rows.
    is_propensity : bool
        Whether it is the propensity: fitted with the propensity model, clipped, and replaced by a known one.
    control_only : bool
        Whether it reads only the control rows, so that the contrasts of several arms share its fits.
    weighted : bool
        Whether it needs a model that takes row weights.
    output_count : int
        The number of values for each row, for the estimate of the cache's size.
    truth : callable, optional
        Computes its true values from a `Truth`, for the oracle options.
    """

    needs: tuple[str, ...] = ()
    input_protocol: Literal["crossfit", "in_sample"] = "crossfit"
    transductive: bool = False
    is_propensity: bool = False
    control_only: bool = False
    weighted: bool = False
    output_count: int = 1
    truth: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class RuleTraits:
    """What a rule declares.

    Attributes
    ----------
    blend : bool
        Whether its weights mix the predictions. Otherwise they mark the pick, and several mark a tie.
    accepts : {"any", "row_losses", "quadratic"}
        The metrics that it works with.
    metric : str, optional
        The one metric that it is made for, if so.
    consults : mapping of str to str
        For a learner's name, another metric whose scores the rule reads when that learner is in the pool.
    """

    blend: bool = False
    accepts: Literal["any", "row_losses", "quadratic"] = "any"
    metric: str | None = None
    consults: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ObjectiveTraits:
    """What an objective declares.

    Attributes
    ----------
    direction : {"lower", "higher"}
        Which values are better.
    column : str, optional
        Its column in the tables. The default is ``true_`` and its name.
    title : str, optional
        Its name within a sentence of the report. The default is its name.
    transform : callable, optional
        An increasing function that is applied to the mean of its row values.
    in_outcome_units : bool
        Whether its values scale with the outcome. Means over scenarios are then in SDs of the outcome.
    tie_tolerance : float
        Values that differ by at most this fraction of their magnitude are tied.
    """

    direction: Literal["lower", "higher"] = "lower"
    column: str | None = None
    title: str | None = None
    transform: Callable[[Any], Any] | None = None
    in_outcome_units: bool = False
    tie_tolerance: float = 1e-12

    def __post_init__(self) -> None:
        if self.direction not in ("lower", "higher"):
            raise make_unknown_name_error("direction", self.direction, ("lower", "higher"))
        if self.column is not None and not str(self.column).isidentifier():
            raise UserError(f"An objective's column must be letters, digits and underscores, not {self.column!r}.")


@dataclass(frozen=True)
class Component[Traits]:
    """A registered function or class."""

    name: str
    target: Callable[..., Any]
    traits: Traits
    reserved: tuple[str, ...] = ()
    source: str | None = ""
    """A plugin's fingerprint when it was imported: empty for a built-in, None if it has no source file."""

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """Its config keys."""
        return get_parameters(self.target, self.reserved)

    @cached_property
    def takes_any_parameter(self) -> bool:
        """Whether it has ``**params``, which it checks for itself."""
        return any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(self.target).parameters.values()
        )

    def has_parameter(self, argument: str) -> bool:
        """Return whether its signature names ``argument``."""
        return argument in self._arguments

    @cached_property
    def _arguments(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.target).parameters)

    @property
    def summary(self) -> str:
        """The first line of its docstring."""
        return inspect.cleandoc(self.target.__doc__ or "").partition("\n")[0]


class Registry[Traits]:
    """The components of one config group. The built-in ones are imported on first use.

    ``reserved`` names the arguments that the runner supplies, which are therefore not config keys.
    """

    def __init__(self, group: str, package: str, traits: type[Traits], reserved: tuple[str, ...] = ()) -> None:
        self.group = group
        self.find_unregistered: Callable[[str], Component[Traits] | None] = lambda name: None
        self._package = package
        self._traits = traits
        self._reserved = reserved
        self._components: dict[str, Component[Traits]] = {}
        self._loaded = False

    def register[Target: Callable[..., Any]](self, name: str, **traits: Any) -> Callable[[Target], Target]:
        """Return a decorator that registers a function or class under ``name``, with its declared traits."""
        if not (isinstance(name, str) and name.isidentifier()):
            raise UserError(f"Register a {self.group} under a name of letters, digits and underscores, not {name!r}.")

        def add_component(target: Target) -> Target:
            built_in = target.__module__.startswith("catebench.")
            if not built_in:
                self._import_built_ins()
            existing = self._components.get(name)
            # The same module may register a name again: a notebook cell gets run twice.
            if existing and existing.target.__module__ != target.__module__:
                raise UserError(
                    f"The {self.group} name {name!r} is taken by {existing.target.__module__}: pick another."
                )
            source = "" if built_in else compute_fingerprint(target)
            self._components[name] = Component(name, target, self._traits(**traits), self._reserved, source)
            return target

        return add_component

    def find_component(self, name: str) -> Component[Traits] | None:
        """Return the component of that name, or None."""
        self._import_built_ins()
        return self._components.get(name) or self.find_unregistered(name)

    def __getitem__(self, name: str) -> Component[Traits]:
        if component := self.find_component(name):
            return component
        raise make_unknown_name_error(self.group, name, self)

    def __iter__(self) -> Iterator[str]:
        self._import_built_ins()
        return iter(sorted(self._components))

    def get_plugins(self) -> dict[str, Component[Traits]]:
        """Return the components that are not built in, without importing any module."""
        return {name: component for name, component in self._components.items() if component.source != ""}

    def _import_built_ins(self) -> None:
        if not self._loaded:
            for module in pkgutil.iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}")
            self._loaded = True


generators = Registry("data", "catebench.data", GeneratorTraits, reserved=("table",))
models = Registry("model", "catebench.models", NoTraits, reserved=("classifier",))
learners = Registry(
    "learner",
    "catebench.learners",
    NoTraits,
    reserved=("model", "outcome_model", "propensity_model", "folds", "clip", "random_state"),
)
metrics = Registry("metric", "catebench.metrics", MetricTraits, reserved=("outcomes", "seed", "truth"))
rules = Registry("rule", "catebench.rules", RuleTraits)
objectives = Registry("objective", "catebench.objectives", ObjectiveTraits)
nuisances = Registry("nuisance_function", "catebench.nuisances", NuisanceTraits)

REGISTRIES: dict[str, Registry[Any]] = {
    registry.group: registry for registry in (generators, learners, models, metrics, rules, objectives, nuisances)
}
