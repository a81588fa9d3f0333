"""Refit a study's selection on all the rows of its table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from catebench.config.compose import compose_study
from catebench.config.record import PATH_KEYS
from catebench.data.arms import list_contrasts
from catebench.data.covariates import Covariates, as_pandas
from catebench.data.tables.loading import TableEncoder
from catebench.data.tables.readers import Table, get_format
from catebench.data.tables.roles import LAYOUT_DEFAULTS
from catebench.errors import UserError, make_unknown_name_error
from catebench.evaluation.policy import allocate_arms, build_costs
from catebench.evaluation.verdict.assumptions import check_assumptions
from catebench.learners.base import Learner
from catebench.registry import generators
from catebench.runner.components import ComponentFactory
from catebench.runner.trials import draw_data, get_data_name
from catebench.storage.provenance import require_same_data
from catebench.storage.study_directory import StudyResults
from catebench.study import Policy, Scenario, Study
from catebench.types import Array, Draw, make_read_only

_BATCH_ROWS = 50_000  # bounds the memory of a model's expanded features


@dataclass(frozen=True, eq=False)
class FittedSelection:
    """A candidate, or a blend of them, fitted on all rows. It can be pickled.

    Attributes
    ----------
    weights : dict of str to float
        Each candidate's weight in the prediction. With several treated arms, a key names both, as in ``A: dr/stack``.
    learners : dict of str to Learner
    arm_of_learner : dict of str to int
        The index in ``arms`` of the arm whose effect it predicts.
    arms : tuple of str
        The labels of the control and of each treated arm.
    policy : Policy or None
        The study's ``policy`` keys.
    """

    weights: dict[str, float]
    learners: dict[str, Learner]
    arm_of_learner: dict[str, int]
    encoder: Any
    arms: tuple[str, ...]
    policy: Policy | None

    def predict(self, rows: Any) -> Array:
        """Predict the effect for a DataFrame with the covariates, an array, or a table's path.

        The shape is (rows,), or (rows, treated arms) if there are several.
        """
        return self.predict_encoded(self.encoder.encode_new_rows(rows))

    def predict_policy(self, rows: Any) -> Array:
        """Recommend an arm for each row, under the study's ``policy``. Its budget limits the mean cost over ``rows``.

        Parameters
        ----------
        rows : DataFrame, array or path
            As for `predict`, and with any column that ``policy.cost`` names.

        Returns
        -------
        ndarray of shape (rows,)
            The treatment column's labels: integers or booleans if all of them are, and otherwise strings.
        """
        if self.policy is None:
            raise UserError(
                "The study has no policy. Run it again with policy.direction=maximize if a higher outcome is better, "
                "or policy.direction=minimize. Its cached fits are reused."
            )
        names, table = self.policy.cost_columns, None
        if isinstance(self.encoder, TableEncoder):
            table = self.encoder.read_new_rows(rows, names)
            cost_columns, X = self.encoder.parse_costs(table, names), self.encoder.encode_table(table)
        elif names:
            raise UserError(f"policy.cost={names[0]} needs a study whose table has column names. Use a number.")
        else:
            cost_columns, X = {}, self.encoder.encode_new_rows(rows)
        effects = self.predict_encoded(X).reshape(len(X), len(self.arms) - 1).T
        return _parse_labels(self.arms)[recommend_arms(effects, cost_columns, self.policy, table)[0]]

    def predict_encoded(self, X: Array) -> Array:
        """As `predict`, from the encoder's floats of shape (rows, covariates)."""
        effects = np.zeros((len(X), len(self.arms) - 1))
        for start in range(0, len(X), _BATCH_ROWS):
            batch = slice(start, start + _BATCH_ROWS)
            for name, weight in self.weights.items():
                effects[batch, self.arm_of_learner[name] - 1] += weight * self.learners[name].predict_encoded(X[batch])
        return effects if len(self.arms) > 2 else effects[:, 0]

    def __repr__(self) -> str:
        return f"FittedSelection({self.weights})"


def recommend_arms(
    effects: Array, cost_columns: dict[str, Array], policy: Policy, table: Table | None
) -> tuple[Array, Array]:
    """Return each row's arm, and the cost of each row that counts toward the budget.

    Spreadsheets export unused rows as bare separators. Such rows of ``table`` get the control, and add no budget.
    """
    arms = np.zeros(effects.shape[1], dtype=int)
    row_mask = ~table.layout.rows.empty_mask if table and table.layout else np.ones(len(arms), dtype=bool)
    effects, cost_columns = effects[:, row_mask], {name: values[row_mask] for name, values in cost_columns.items()}
    costs = build_costs(policy, len(effects), effects.shape[1], cost_columns)
    arms[row_mask] = allocated = allocate_arms(effects, costs, policy)
    return arms, costs[allocated - 1, np.arange(len(allocated))] * (allocated > 0)


def _parse_labels(labels: tuple[str, ...]) -> Array:
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", label) for label in labels):
        return np.array(labels).astype(np.int64)
    return np.array(labels) == "True" if set(labels) == {"False", "True"} else np.array(labels, dtype=object)


def restore_study(results: StudyResults, scenario_label: str, data: Any, plugins: Sequence[str | Path] = ()) -> Study:
    """Rebuild one scenario of a finished study. ``data`` is its table, as a DataFrame or a path, or None."""
    study = compose_study([], plugins=plugins, record=results.record)
    scenario = next(scenario for scenario in study.scenarios if scenario.label == scenario_label)
    params, table = dict(scenario.data.params), None
    is_path, takes_table = isinstance(data, str | PathLike), generators[scenario.data.name].has_parameter("table")
    if is_path and (keys := [key for key in PATH_KEYS if key in params]):
        params[keys[0]] = str(data)
    elif data is not None and takes_table:
        params["path"], table = None, as_pandas(data)
    elif data is not None:
        raise UserError(f"data={scenario_label} reads no table of yours. Omit the table.")
    elif takes_table:
        directories = [results.folder or Path(), Path()] if params.get("path") else []
        paths = [path for directory in directories if (path := directory / params["path"]).exists()]
        if not paths:
            raise UserError(
                f"A study stores none of its rows. Pass the table of data={scenario_label} "
                f"({params.get('path') or 'a DataFrame'}): as data.path=FILE, or in Python as an argument."
            )
        params["path"] = str(paths[0])
    scenario = replace(scenario, data=replace(scenario.data, params=params))
    return replace(study, scenarios=(scenario,), table=table)


def require_recorded_data(results: StudyResults, scenario: Scenario, draw: Draw) -> None:
    """Raise `UserError` if ``draw`` comes from other data than the study recorded."""
    if draw.provenance.checksum:
        require_same_data(results.record, {get_data_name(scenario, draw): draw.provenance.checksum})


def _draw_recorded_table(results: StudyResults, scenario_label: str, data: Any) -> tuple[Study, Draw]:
    study = restore_study(results, scenario_label, data)
    draw = draw_data(study, study.scenarios[0], study.seeds[0])
    try:
        require_recorded_data(results, study.scenarios[0], draw)
    except UserError as error:
        raise UserError(f"{error} To refit on newer rows, pass them as --newer-table or newer_table=.") from None
    return study, draw


def _draw_newer_table(results: StudyResults, scenario_label: str, data: Any, newer_table: Any) -> tuple[Study, Draw]:
    """Read ``newer_table`` with the study's roles, and check the verdict's assumptions on it."""
    study = restore_study(results, scenario_label, newer_table)
    (scenario,) = study.scenarios
    if not generators[scenario.data.name].has_parameter("table"):
        raise UserError(f"data={scenario_label} reads no table of yours. Omit the newer table.")
    params = dict(scenario.data.params)
    (original,) = (item for item in compose_study([], record=results.record).scenarios if item.label == scenario_label)
    if not (
        params["path"] and get_format(Path(params["path"])) == get_format(Path(original.data.params["path"] or "."))
    ):
        params |= LAYOUT_DEFAULTS
    # A wildcard could match a column that the study never saw, such as one measured after treatment.
    if set("*?") & set(str(params["covariates"])):
        names = _draw_recorded_table(results, scenario_label, data)[1].provenance.encoder.covariates.names
        params |= {"covariates": list(names), "exclude": None}
    scenario = replace(scenario, data=replace(scenario.data, params=params))
    try:
        draw = draw_data(study, scenario, study.seeds[0])
        for contrast in list_contrasts(draw):
            check_assumptions(contrast.sample)
    except UserError as error:
        raise UserError(f"In the newer table: {error}") from error
    return study, draw


def refit_selection(
    results: StudyResults, data: Any, weights: dict[str, dict[str, float]], newer_table: Any = None
) -> FittedSelection:
    """Fit the weighted candidates on ``newer_table``, or else on the whole table that the study read.

    ``weights`` holds them by scenario label: one, or those of a table's contrasts in the order of their arms.
    """
    scenario_label = next(iter(weights))
    source = results.get_sources(scenario_label)[0]
    if newer_table is None:
        study, draw = _draw_recorded_table(source, scenario_label, data)
    else:
        study, draw = _draw_newer_table(source, scenario_label, data, newer_table)
    (scenario,), seed = study.scenarios, study.seeds[0]
    arms = tuple(label for label, _ in draw.provenance.arms.values()) or ("0", "1")
    if len(weights) < len(arms) - 1:
        raise UserError(
            f"A refit needs a verdict for every arm, but has only {', '.join(weights)}. See candidates.csv."
        )
    pool = {candidate.label: candidate for candidate in scenario.pool}
    factory, learner_weights, learners, arm_of_learner = ComponentFactory(), {}, {}, {}
    for arm, (contrast, arm_weights) in enumerate(zip(list_contrasts(draw), weights.values(), strict=True), 1):
        for name, weight in arm_weights.items():
            if name not in pool:
                raise make_unknown_name_error("candidate", name, pool)
            candidate, key = pool[name], f"{arms[arm]}: {name}" if scenario.arm else name
            if candidate.first_stage and candidate.first_stage.uses_truth:
                raise UserError(f"{name} uses true nuisances, which new rows do not have.")
            learner = factory.build_learner(candidate.learner, candidate.model, candidate.first_stage, seed)
            with threadpool_limits(1):
                learners[key] = learner.fit_sample(make_read_only(contrast.sample))
            learner_weights[key], arm_of_learner[key] = weight, arm
    encoder = draw.provenance.encoder or Covariates.from_table(draw.sample.X).fit_bounds(draw.sample.X)
    return FittedSelection(learner_weights, learners, arm_of_learner, encoder, arms, study.policy)
