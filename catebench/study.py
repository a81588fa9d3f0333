"""A study as plain, validated data: what the config layer makes, and all that the runner reads."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal

from catebench.parameters import Clip, Folds, NonNegative, Positive
from catebench.registry import learners, metrics, nuisances

ORACLE = "oracle"
"""In place of a nuisance model's name: use the true function."""
NO_NUISANCE = "none"
"""The ``nuisance`` label of a metric that needs none."""


@dataclass(frozen=True)
class FirstStageKeys:
    """The ``first_stage`` keys. ``outcome`` and ``propensity`` name an option of ``model``, or ``oracle``."""

    outcome: str = "boosting"
    propensity: str = "linear"
    folds: Folds = 5
    clip: Clip | None = None


@dataclass(frozen=True)
class NuisanceKeys(FirstStageKeys):
    """The ``nuisance`` keys. Under the protocol ``auto``, each metric gets the one it declares."""

    protocol: Literal["auto", "crossfit", "pooled", "in_sample", "train"] = "crossfit"


@dataclass(frozen=True)
class Policy:
    """The ``policy`` keys, which describe a decision on one table and affect no fit.

    Attributes
    ----------
    direction : {"maximize", "minimize"}
        Whether a higher or a lower outcome is better.
    value : float
        The worth of one unit of the outcome, in the unit of ``cost``.
    cost : float, str or list
        The cost of treating a row, relative to control: a number, a column, or one of those for each treated arm.
    budget : float, optional
        The limit on the mean cost over all rows.
    """

    direction: Literal["maximize", "minimize"]
    value: Positive = 1.0
    cost: NonNegative | str | list[NonNegative | str] = 0.0
    budget: Positive | None = None

    @property
    def signed_value(self) -> float:
        """The worth of a rise in the outcome by one unit."""
        return self.value if self.direction == "maximize" else -self.value

    @property
    def cost_items(self) -> list[float | str]:
        """``cost`` as a list."""
        return self.cost if isinstance(self.cost, list) else [self.cost]

    @property
    def cost_columns(self) -> list[str]:
        """The names of the columns in ``cost``."""
        return list(dict.fromkeys(item for item in self.cost_items if isinstance(item, str)))


@dataclass(frozen=True, eq=False)
class ComponentConfig:
    """One option of a config group, with all its parameters resolved.

    Attributes
    ----------
    group, option, name
        The config group, the option in it, and the registered component that the option builds.
    params : mapping
    swept : mapping
        The parameters that vary in this study.
    models : mapping
        For a nuisance or first stage: the ``outcome`` and ``propensity`` models. An oracle has no entry.
    learner : ComponentConfig, optional
        For a plug-in metric: the learner option that its ``learner`` parameter names.
    """

    group: str
    option: str
    name: str
    params: Mapping[str, Any]
    swept: Mapping[str, Any] = field(default_factory=dict)
    models: Mapping[str, ComponentConfig] = field(default_factory=dict)
    learner: ComponentConfig | None = None

    @cached_property
    def label(self) -> str:
        """The option's name and its swept parameters, such as ``nie_wager_a(n=500,noise=2)``."""
        return format_label(self.option, self.swept)

    @property
    def uses_truth(self) -> bool:
        """Whether it is a nuisance option with a true function in it."""
        return ORACLE in (self.params.get("outcome"), self.params.get("propensity"))


PEHE = ComponentConfig("objective", "pehe", "pehe", {})
"""The default objective, and the only one of format 1. The candidates table has its column in every study."""

type Scoring = tuple[ComponentConfig, ComponentConfig | None]
"""A metric and its nuisance option."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """One CATE model. A baseline has no ``model``, and only a two-stage learner has a ``first_stage``."""

    label: str
    learner: ComponentConfig
    model: ComponentConfig | None
    first_stage: ComponentConfig | None

    @property
    def configs(self) -> list[ComponentConfig]:
        return [config for config in (self.learner, self.model, self.first_stage) if config]


@dataclass(frozen=True, eq=False)
class Selector:
    """A way to select from a pool. ``consulted`` holds the further metrics that its rule reads."""

    metric: ComponentConfig
    nuisance: ComponentConfig | None
    rule: ComponentConfig
    consulted: tuple[ComponentConfig, ...] = ()

    @cached_property
    def scorings(self) -> list[Scoring]:
        """Its own metric, then those that its rule consults. A metric without nuisances has no nuisance option."""
        configs = (self.metric, *self.consulted)
        return [(metric, self.nuisance if metrics[metric.name].traits.needs else None) for metric in configs]

    @property
    def labels(self) -> tuple[str, str, str]:
        """Its metric, nuisance and rule, as the tables show them."""
        return self.metric.label, self.nuisance.label if self.nuisance else NO_NUISANCE, self.rule.label

    @property
    def configs(self) -> list[ComponentConfig]:
        return [config for config in (self.metric, self.nuisance, self.rule) if config]


@dataclass(frozen=True, eq=False)
class Scenario:
    """A trial without its seed, and what runs on it.

    Data with a list of treated arms give one scenario for each, which is its contrast with the control. ``arm`` is then
    its index in that list, from 1, and ``joint_label`` is the label that the contrasts share.
    """

    label: str
    data: ComponentConfig
    split: ComponentConfig
    pool: tuple[Candidate, ...]
    selectors: tuple[Selector, ...]
    objectives: tuple[ComponentConfig, ...] = (PEHE,)
    arm: int | None = None
    joint_label: str | None = None


@dataclass(frozen=True, eq=False)
class Study:
    """Every scenario crossed with every seed.

    Attributes
    ----------
    scenarios, seeds
    named : frozenset of (group, option)
        The options that the user named. It is an error if one of them has nothing to do.
    definition : mapping
        The study as a config that is complete in itself.
    table : DataFrame or Draw, optional
        The user's rows, where they come from memory and not from a file.
    original : mapping, optional
        For a rerun, the record of the study that it repeats.
    policy : Policy, optional
    """

    scenarios: tuple[Scenario, ...]
    seeds: tuple[int, ...]
    named: frozenset[tuple[str, str]]
    definition: Mapping[str, Any]
    table: Any = None
    original: Mapping[str, Any] | None = None
    policy: Policy | None = None

    def iter_configs(self) -> Iterator[ComponentConfig]:
        """Yield the config of every component that the study uses, some more than once."""
        for scenario in self.scenarios:
            yield from (scenario.data, scenario.split, *scenario.objectives)
        for members in {members for scenario in self.scenarios for members in (scenario.pool, scenario.selectors)}:
            for config in {config for member in members for config in member.configs}:
                for component in (config, *config.models.values(), *([config.learner] if config.learner else [])):
                    yield component
                    plugins = nuisances.get_plugins()
                    yield from (target for target in iter_nuisance_configs(component) if target.name in plugins)


@cache
def make_nuisance_config(name: str) -> ComponentConfig:
    """Return the config of a registered nuisance, which has no parameters."""
    return ComponentConfig(nuisances.group, name, name, {})


def iter_nuisance_configs(config: ComponentConfig) -> Iterator[ComponentConfig]:
    """Yield the nuisances that a metric or learner declares, and recursively those that they need."""
    names: list[str] = []
    if config.group == "metric":
        names += metrics[config.name].traits.needs
    elif config.group == "learner":
        names += [name for key in ("needs", "builds_on") for name in getattr(learners[config.name].target, key, ())]
    for name in names:  # breadth-first: the list grows during iteration
        names += [need for need in nuisances[name].traits.needs if need not in names]
        yield make_nuisance_config(name)


def uses_first_stage(learner_class: Any) -> bool:
    """Return whether ``learner_class`` declares a nuisance that the first-stage models fit."""
    traits = [nuisances[name].traits for name in getattr(learner_class, "builds_on", ())]
    return bool(getattr(learner_class, "needs", ())) or any(trait.is_propensity or trait.needs for trait in traits)


def format_label(option: str, swept: Mapping[str, Any]) -> str:
    """Format an option's name, followed by the swept parameters in sorted order."""
    settings = ",".join(f"{key}={format_value(swept[key])}" for key in sorted(swept))
    return f"{option}({settings})" if swept else option


def format_value(value: Any) -> str:
    """Format a value as it would be typed in an override."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{format_value(item)}' for key, item in value.items())}}}"
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def get_swept_columns(configs: Iterable[ComponentConfig]) -> dict[str, Any]:
    """Return the swept parameters under their dotted keys, as table cells."""
    return {
        f"{config.group}.{key}": value if type(value) in (int, float) else format_value(value)
        for config in configs
        for key, value in config.swept.items()
    }


def is_swept_column(column: str) -> bool:
    """Return whether ``column`` is a dotted key such as ``data.n``, unlike ``true_policy_value(cost=0.5)``."""
    group, dot, _ = column.partition(".")
    return bool(dot) and group.isidentifier()
