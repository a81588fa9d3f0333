"""Draw and split a scenario's data for one seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from catebench.data.arms import split_contrast
from catebench.data.covariates import normalize_label
from catebench.data.rct import RctSplit, get_split_class, split_randomized_draw
from catebench.data.splitting import Trial, split_draw
from catebench.errors import UserError, format_error, format_suggestion
from catebench.registry import generators
from catebench.study import Scenario, Study, format_label
from catebench.types import Array, Draw


def make_trial(study: Study, scenario: Scenario, seed: int) -> Trial:
    """Build the trial of a scenario and a seed. It depends on nothing else in the study."""
    draw = draw_data(study, scenario, seed)
    if study.policy and (names := study.policy.cost_columns):
        draw = replace(
            draw, cost_columns={name: _read_cost_column(study, scenario, seed, draw, name) for name in names}
        )
    subsample = None if generators[scenario.data.name].has_parameter("n") else scenario.data.params["n"]
    split = get_split_class(scenario.split.name)(**scenario.split.params)
    with add_error_context(scenario, seed):
        if scenario.arm:
            return split_contrast(draw, scenario.arm, split, seed, subsample)
        if isinstance(split, RctSplit):
            return split_randomized_draw(draw, split, seed, subsample)
        return split_draw(draw, split, seed, subsample)


def draw_data(study: Study, scenario: Scenario, seed: int) -> Draw:
    """Draw all of a scenario's rows for one seed, before they are split. A contrast gets those of all arms."""
    if isinstance(study.table, Draw):
        return study.table
    generator = generators[scenario.data.name]
    params = {key: value for key, value in scenario.data.params.items() if key != "n" or generator.has_parameter("n")}
    if generator.has_parameter("table"):
        params["table"] = study.table
    with add_error_context(scenario, seed):
        draw = generator.target(seed, **params)
        _validate_draw(draw, has_several_arms=scenario.arm is not None)
    return draw


def _read_cost_column(study: Study, scenario: Scenario, seed: int, draw: Draw, name: str) -> Array:
    """Read a column for the rows of ``draw``. It has no role in ``draw``, so it changes no row, fit or cache key."""
    sample = draw.sample
    if name not in sample.columns:
        if isinstance(study.table, Draw) or not generators[scenario.data.name].has_parameter("table"):
            raise UserError(f"policy.cost: no covariate is called {name!r}. {format_suggestion(name, sample.columns)}")
        params = {**scenario.data.params, "covariates": [*sample.columns, name], "exclude": None}
        try:
            sample = draw_data(study, replace(scenario, data=replace(scenario.data, params=params)), seed).sample
        except UserError as error:
            raise UserError(str(error).replace("data.covariates", "policy.cost")) from error
    columns = {normalize_label(column): index for index, column in enumerate(sample.columns)}
    index = sample.columns.index(name) if name in sample.columns else columns.get(normalize_label(name))
    if index is None:
        raise UserError(f"policy.cost={name} is a wildcard; expected the name of one column.")
    if index in sample.categorical:
        raise UserError(f"policy.cost: the column {name!r} holds categories; expected numbers.")
    return sample.X[:, index]


def get_data_name(scenario: Scenario, draw: Draw) -> str:
    """Return the name under which a study records a draw's checksum, independently of the file's directory."""
    if generators[scenario.data.name].has_parameter("table"):
        return format_label(
            scenario.data.option, {key: value for key, value in scenario.data.swept.items() if key == "path"}
        )
    return draw.unit or scenario.data.option


@contextmanager
def add_error_context(scenario: Scenario, seed: int) -> Iterator[None]:
    """Prefix an error with the scenario whose data caused it."""
    try:
        yield
    except UserError as error:
        raise type(error)(f"data={scenario.label}: {error}") from error
    except Exception as error:
        raise UserError(f"data={scenario.label} failed on seed {seed}. {format_error(error)}") from error


def _validate_draw(draw: Draw, has_several_arms: bool) -> None:
    if not isinstance(draw, Draw):
        raise UserError(f"A generator must return a Draw, not {type(draw).__name__}.")
    sample = draw.sample
    vectors = [sample.w, sample.y, *([draw.truth.effect] if draw.truth else [])]
    if sample.X.ndim != 2 or any(vector.shape != (len(sample.X),) for vector in vectors):
        raise UserError("X must have the shape (rows, columns), and w, y and the true effect the shape (rows,).")
    if not (np.isfinite(np.stack(vectors)).all() and (has_several_arms or np.isin(sample.w, (0, 1)).all())):
        raise UserError("w must be 0 or 1, and y and the true effect must be finite.")
