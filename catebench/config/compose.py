"""Compose overrides into a `Study`: its seeds, scenarios, pools and selectors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from catebench.config.grid import Cell, ComponentResolver, ConfigGrid, get_schema, resolve_parameters
from catebench.config.labels import format_scenario_label, list_contrast_labels
from catebench.config.options import (
    CANDIDATE_GROUPS,
    GROUPS,
    ORACLE_GROUPS,
    SCENARIO_GROUPS,
    SELECTOR_GROUPS,
    Options,
    load_plugins,
    merge_configs,
)
from catebench.config.record import RECORD_FILENAME, get_stored_config, read_record
from catebench.config.sweep import Sweep, build_sweep, make_unknown_key_error
from catebench.data.rct import get_split_class
from catebench.data.splitting import Split
from catebench.errors import NotApplicable, UserError
from catebench.limits import MAX_AXIS_VALUES, MAX_CELLS
from catebench.parameters import REQUIRED, Range, Seed, validate_parameter
from catebench.registry import generators, learners, metrics, rules
from catebench.study import Candidate, Policy, Scenario, Selector, Study, uses_first_stage

_DEFAULT_REPLICATES = 10
_Pool = tuple[Candidate, ...]
_ReplicateCount = Annotated[int, Range(1, MAX_AXIS_VALUES)]


def _expand_sweep(sweep: Sweep, before_slow_imports: Callable[[], None]) -> Study:
    """Validate a sweep and expand its cells. A repeated trial, candidate or selector counts once."""
    has_default_replicates = sweep.axes["replicates"] == [None]
    if has_default_replicates:
        sweep.axes["replicates"] = [1 if sweep.lists_seeds else _DEFAULT_REPLICATES]
    seeds, policy = _list_seeds(sweep), build_policy(sweep.policy)
    grid = ConfigGrid(sweep)
    _validate_points(sweep, grid, before_slow_imports)
    resolver = ComponentResolver(sweep, grid)
    scenarios: dict[str, Scenario] = {}
    varies_by_scenario = grid.depends_on_scenario(CANDIDATE_GROUPS + SELECTOR_GROUPS + ORACLE_GROUPS)
    cell_count = 0
    for cell in grid.iterate_cells(SCENARIO_GROUPS):
        data, split = resolver.resolve(cell["data"]), resolver.resolve(cell["split"])
        if varies_by_scenario or not scenarios:
            pool = _build_pool(grid, cell, resolver)
            selectors = _build_selectors(grid.iterate_cells(SELECTOR_GROUPS, cell), resolver, pool)
            objectives = tuple(resolver.resolve(item["objective"]) for item in grid.iterate_cells(ORACLE_GROUPS, cell))
        naming = sweep, data.option, split.option, {"data": data.swept, "split": split.swept}
        joint = Scenario(format_scenario_label(*naming), data, split, pool, selectors, objectives)
        labels = list_contrast_labels(*naming, {**data.params, "name": data.name})
        contrasts = [
            replace(joint, label=label, arm=arm, joint_label=joint.label) for arm, label in enumerate(labels, 1)
        ]
        for scenario in contrasts or [joint]:
            if scenarios.setdefault(scenario.label, scenario).data.params != data.params:
                raise UserError(
                    f"Two scenarios would both be called {scenario.label}. Give their files different names."
                )
            cell_count += len(seeds) * max(len(pool), len(objectives)) * len(selectors)
        if cell_count > MAX_CELLS:
            raise UserError(f"The sweep exceeds the limit of {MAX_CELLS:,} cells (trials x candidates x selectors).")
    if has_default_replicates and all(map(_is_cross_validated, scenarios.values())):
        sweep.axes["replicates"] = [1]  # one cross-validation already scores every row
        seeds = _list_seeds(sweep)
    named = frozenset((group, option) for group, options in sweep.named.items() for option in options)
    definition = _build_definition(sweep, resolver) | ({"policy": asdict(policy)} if policy else {})
    return Study(tuple(scenarios.values()), seeds, named, definition, policy=policy)


def build_policy(keys: Mapping[str, Any]) -> Policy | None:
    """Validate the ``policy`` section of a config or a record. Return None if it is empty."""
    if not keys:
        return None
    if "direction" not in keys:
        raise UserError(
            f"policy.{next(iter(keys))} needs policy.direction, which has no default. Add policy.direction=maximize if "
            "a higher outcome is better, or policy.direction=minimize."
        )
    if "${" in repr(keys):
        raise UserError("policy does not support ${} references. Give each of its keys a value.")
    types = get_type_hints(Policy, include_extras=True)
    policy = Policy(**{key: validate_parameter(f"policy.{key}", keys[key], types[key]) for key in types if key in keys})
    if policy.budget is not None and all(item == 0 for item in policy.cost_items):
        raise UserError(f"policy.budget={policy.budget:g} limits the mean cost, but policy.cost is 0. Set policy.cost.")
    return policy


def _is_cross_validated(scenario: Scenario) -> bool:
    has_truth = generators[scenario.data.name].traits.has_truth or scenario.data.params.get("effect") is not None
    split = get_split_class(scenario.split.name)(**scenario.split.params)
    return not has_truth and isinstance(split, Split) and split.fold_count is not None


def _list_seeds(sweep: Sweep) -> tuple[int, ...]:
    if len(sweep.axes["replicates"]) > 1:
        raise UserError("replicates takes one number. To choose the seeds themselves: seed=3,5,8.")
    replicates = validate_parameter("replicates", sweep.axes["replicates"][0], _ReplicateCount)
    seeds: list[int] = []
    for first_seed in sorted(validate_parameter("seed", seed, Seed) for seed in sweep.axes["seed"]):
        seeds += range(max(first_seed, seeds[-1] + 1 if seeds else 0), first_seed + replicates)
        if len(seeds) > MAX_AXIS_VALUES:
            raise UserError(f"seed and replicates exceed the limit of {MAX_AXIS_VALUES:,} seeds.")
    return tuple(seeds)


def _validate_points(sweep: Sweep, grid: ConfigGrid, before_slow_imports: Callable[[], None]) -> None:
    """Validate every point. Groups that import scikit-learn come last, so that most errors are raised quickly."""
    config_text = repr([sweep.variables, *(point.keys for points in grid.points.values() for point in points)])
    for variable in sweep.variables:
        if f"${{{variable}}}" not in config_text and f"${{{variable}." not in config_text:
            raise make_unknown_key_error(variable)
    for group in sorted(GROUPS, key=lambda group: group in ("learner", "model")):
        if group == "learner":
            before_slow_imports()
        usable, reason = [], None
        for point in grid.points[group]:
            try:
                if not point.reference_count:
                    resolve_parameters(point, grid.points[group])
                usable.append(point)
            except NotApplicable as error:  # a glob skips options with missing required keys
                if point.option in sweep.named.get(group, ()):
                    raise
                reason = error
        if reason and not usable:
            raise reason
        grid.points[group] = usable
        sweep.axes[group] = list(dict.fromkeys(point.option for point in usable))


def _build_pool(grid: ConfigGrid, scenario: Cell, resolver: ComponentResolver) -> _Pool:
    pool: dict[str, Candidate] = {}
    is_swept = len(grid.points["first_stage"]) > 1
    for cell in grid.iterate_cells(CANDIDATE_GROUPS, scenario):
        learner, model, first_stage = (resolver.resolve(cell[group]) for group in CANDIDATE_GROUPS)
        learner_class = learners[learner.name].target
        has_model, has_first_stage = getattr(learner_class, "uses_model", False), uses_first_stage(learner_class)
        label_parts = [(learner, True), (model, has_model), (first_stage, has_first_stage and is_swept)]
        label = "/".join(config.label for config, used in label_parts if used)
        candidate = Candidate(label, learner, model if has_model else None, first_stage if has_first_stage else None)
        pool.setdefault(label, candidate)
    return tuple(pool.values())


def _build_selectors(grid_cells: Iterable[Cell], resolver: ComponentResolver, pool: _Pool) -> tuple[Selector, ...]:
    pool_learners = {candidate.learner.name for candidate in pool}
    selectors: dict[tuple[str, str, str], Selector] = {}
    for cell in grid_cells:
        metric, nuisance, rule = (resolver.resolve(cell[group]) for group in SELECTOR_GROUPS)
        names = sorted({name for learner, name in rules[rule.name].traits.consults.items() if learner in pool_learners})
        consulted = tuple(resolver.resolve_option("metric", name) for name in names)
        has_nuisance = any(metrics[config.name].traits.needs for config in (metric, *consulted))
        selector = Selector(metric, nuisance if has_nuisance else None, rule, consulted)
        selectors.setdefault(selector.labels, selector)
    return tuple(selectors.values())


def _build_definition(sweep: Sweep, resolver: ComponentResolver) -> dict[str, Any]:
    """Express ``sweep`` as a self-contained config, with every default explicit."""
    options: dict[str, dict[str, Any]] = {group: {} for group in GROUPS}
    swept = [(group, option) for group in GROUPS for option in sweep.axes[group]]
    for group, option in [*swept, *resolver.referenced]:
        body = sweep.get_body(group, option)
        parameters, _ = get_schema(group, body.get("name"))
        defaults = {key: schema.default for key, schema in parameters.items() if schema.default is not REQUIRED}
        defaults = {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}
        options[group][option] = merge_configs({"name": option, **defaults}, body)
        # Include single-valued overrides, unless another option references this one as its file defines it.
        if (group, option) not in resolver.referenced:
            axes = sweep.get_parameter_axes(group, option)
            options[group][option] |= {key: axes[key][0] for key in parameters if len(axes.get(key, ())) == 1}
    fixed = sweep.get_fixed_seed_keys()
    axes = {key: values for key, values in sweep.axes.items() if key not in fixed}
    return {**fixed, **sweep.variables, "sweep": axes, "options": options}


def compose_study(
    overrides: Sequence[str],
    config_dirs: Sequence[Path] = (),
    plugins: Sequence[str | Path] = (),
    *,
    table: Any = None,
    record: Path | Mapping[str, Any] | None = None,
    before_slow_imports: Callable[[], None] = lambda: None,
) -> Study:
    """Turn overrides into a validated study. Hydra's and OmegaConf's global state is neither read nor changed.

    Parameters
    ----------
    overrides, config_dirs, plugins : sequence
        The command line's overrides, and the values of ``--config-dir`` and ``--plugin``.
    table : DataFrame or Draw, optional
        Rows in memory for ``data=file``.
    record : path or mapping, optional
        A stored study that the overrides extend.
    before_slow_imports : callable
        Called once the keys that need no scikit-learn have passed their checks.

    Returns
    -------
    Study
    """
    load_plugins(plugins)
    directory = None
    if isinstance(record, Path):
        path = record / RECORD_FILENAME if record.is_dir() else record
        directory, record = path.parent, read_record(path)
    stored = {"sweep": {"data": ["file"]}} if table is not None else None
    options = Options.discover(config_dirs)
    sweep = build_sweep(overrides, options, stored if record is None else get_stored_config(record, directory))
    study = _expand_sweep(sweep, before_slow_imports)
    if table is not None and not all(generators[item.data.name].has_parameter("table") for item in study.scenarios):
        raise UserError("A table in memory requires data=file, but this study names other data. Remove one of them.")
    return replace(study, table=table, original=record)
