"""Tables derived from a study's other tables: baselines, per-trial scaled regret and candidate statistics."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from catebench.evaluation.intervals import compute_critical_value
from catebench.evaluation.oracle import Objective, concatenate_objectives, get_objectives, select_objective
from catebench.evaluation.summary import OVERALL, SELECTOR, summarize_selectors

RANDOM_CHOICE, BEST_FIXED = "random choice", "best fixed candidate"
TRIAL = ["data", "seed"]
_CANDIDATE = ["candidate", "learner", "model"]
_BASELINE_STATISTICS = ("kendall", "spearman", "top1", "regret", "scaled_regret")
_SWEPT_GROUPS = ("data", "split", "learner", "model", "first_stage")


def add_derived_tables(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Return ``tables`` with the tables that are functions of them.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        A study's tables by name, as collected in a run or as read from its directory.

    Returns
    -------
    dict of str to DataFrame
        Also ``baselines``, ``regrets``, ``candidate_summary``, ``selections`` and ``learner_sweeps`` if a scenario has
        an oracle, ``nuisance_quality``, and ``intervals/*`` for the calibration and targeting curves. Empty derived
        tables are omitted.
    """
    parts: dict[str, dict[Objective, pd.DataFrame]] = {}
    for objective in get_objectives(tables) if "summary" in tables else ():
        if len((selected := select_objective(tables, objective))["summary"]):
            for name, table in _derive_objective_tables(selected, objective).items():
                parts.setdefault(name, {})[objective] = table
    derived = {name: concatenate_objectives(by_objective) for name, by_objective in parts.items()}
    if (errors := tables.get("nuisance_errors")) is not None:
        groups = _decode_categories(errors).groupby(["data", "metric", "nuisance", "target"], sort=False)
        means = groups[["rmse", "true_sd", "clipped"]].mean()
        derived["nuisance_quality"] = means.assign(trials=groups.size()).reset_index()
    for name, x, y in (("calibration", "predicted", "observed"), ("targeting", "share", "toc")):
        if (bins := tables.get(f"views/{name}")) is not None:
            half_width = bins["se"] * [compute_critical_value(row_count - 1) for row_count in bins["rows"]]
            derived[f"intervals/{name}"] = bins[["data", "candidate", x, y]].assign(half_width=half_width)
    return {**tables, **{name: table for name, table in derived.items() if len(table)}}


def _derive_objective_tables(tables: Mapping[str, pd.DataFrame], objective: Objective) -> dict[str, pd.DataFrame]:
    """Derive the tables of one ``objective`` from ``tables``, which hold only its rows."""
    validity = _decode_categories(tables["validity"])
    trials = validity.dropna(subset="median_gap").drop_duplicates(TRIAL)
    trials = trials[[*TRIAL, "median_gap", "outcome_sd", "unit"]]
    pool = _decode_categories(tables["candidates"]).dropna(subset=objective.column).merge(trials)
    losses = objective.sign * pool[objective.column]
    regret = losses - losses.groupby([pool[key] for key in TRIAL]).transform("min")
    pool = pool.assign(regret=regret, top1=(regret == 0).astype(float), model=pool["model"].fillna(""))
    scales = _compute_regret_scales(trials)
    scored = validity.dropna(subset="regret")
    return {
        "baselines": _summarize_baselines(pool, scales),
        "regrets": scored[[*TRIAL, *SELECTOR]].assign(scaled_regret=_scale_regret(scored, scales)),
        "candidate_summary": _summarize_candidates(pool, objective),
        "selections": _compute_selection_shares(scored, pool, tables.get("weights")),
        "learner_sweeps": _summarize_learner_sweeps(pool, objective),
    }


def get_option_name(label: str) -> str:
    """Return ``label`` without its swept parameters."""
    return label.partition("(")[0]


def get_swept_numeric_keys(table: pd.DataFrame, groups: tuple[str, ...] | list[str]) -> list[str]:
    """Return the dotted columns of ``table`` that belong to the config ``groups`` and take several numeric values."""
    keys = [key for key in table.columns if "." in key and key.partition(".")[0] in groups]
    return [key for key in keys if table[key].dtype.kind in "if" and table[key].nunique() > 1]


def group_contrasts(diagnostics: pd.DataFrame) -> dict[str, list[str]]:
    """Return each table's scenarios by its label: its contrasts if it has several treated arms, or else itself."""
    if diagnostics.empty:
        return {}
    labels = diagnostics.get("joint_data", diagnostics["data"]).astype(object).fillna(diagnostics["data"])
    return {str(label): list(group) for label, group in diagnostics["data"].groupby(labels, sort=False)}


def get_primary_rows(tables: Mapping[str, pd.DataFrame], data: str) -> pd.DataFrame:
    """Return the verdict's rows for the primary metric of scenario ``data``, best candidate first."""
    rows, claims = (tables[name][tables[name]["data"] == data] for name in ("verdict", "claims"))
    primary = (claims if len(claims) else rows).iloc[0]
    rows = rows[(rows["metric"] == primary["metric"]) & (rows["nuisance"] == primary["nuisance"])]
    return rows.assign(is_excluded=rows["note"].notna()).sort_values(["is_excluded", "gap"], kind="stable")


def get_selected_candidate(tables: Mapping[str, pd.DataFrame], data: str) -> str:
    """Return the recommended candidate of scenario ``data``, or the leader if the study lacks that metric."""
    recommended = tables["claims"].loc[tables["claims"]["data"] == data, "recommended"].head(1).dropna()
    return (recommended if len(recommended) else get_primary_rows(tables, data)["candidate"]).iloc[0]


def _decode_categories(table: pd.DataFrame) -> pd.DataFrame:
    """Give a collected table the dtypes of a stored one, so that both yield the same derived tables."""
    columns = {name: column.astype(object) for name, column in table.select_dtypes("category").items()}
    return table.assign(**columns).infer_objects()


def _summarize_pseudo_selectors(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the summary and overall tables of per-trial ``rows``, treating each ``metric`` as a selector."""
    columns = [*TRIAL, "metric", "median_gap", "outcome_sd", "unit", "relative_regret", *_BASELINE_STATISTICS[:-1]]
    validity = rows.reindex(columns=columns).assign(nuisance="", rule="", status="ok", aside="baseline")
    return summarize_selectors(validity.reset_index(drop=True))[:2]


def _compute_regret_scales(trials: pd.DataFrame) -> pd.Series:
    """Return, by scenario, the scaled regret of a regret of one outcome SD. Scaled regret is linear in regret."""
    summary, _ = _summarize_pseudo_selectors(trials.assign(metric="unit regret", regret=trials["outcome_sd"]))
    return summary.set_index("data")["scaled_regret"]


def _scale_regret(rows: pd.DataFrame, scales: pd.Series) -> pd.Series:
    return _standardize(rows, rows["regret"]) * rows["data"].map(scales)


def _standardize(rows: pd.DataFrame, values: pd.Series) -> pd.Series:
    return values / rows["outcome_sd"].where(rows["outcome_sd"] > 0)


def _standardize_objective(pool: pd.DataFrame, objective: Objective) -> pd.Series:
    """Return the objective's values in outcome SDs, or unchanged if they are not in the outcome's units."""
    return _standardize(pool, pool[objective.column]) if objective.in_outcome_units else pool[objective.column]


def _summarize_baselines(pool: pd.DataFrame, scales: pd.Series) -> pd.DataFrame:
    """Summarize a uniformly random choice, and the candidate with the lowest scaled regret over the whole study."""
    by_trial = pool.groupby(TRIAL, sort=False)
    random = by_trial[["regret", "top1"]].mean().join(by_trial[["median_gap", "outcome_sd", "unit"]].first())
    choices = [random.reset_index().assign(metric=RANDOM_CHOICE, kendall=0.0, spearman=0.0)]

    complete = pool[pool.groupby("candidate")["seed"].transform("size") == len(random)]
    by_scenario = _scale_regret(complete, scales).groupby([complete["candidate"], complete["data"]], sort=False).mean()
    regrets = by_scenario.groupby("candidate", sort=False).mean().dropna()
    best_candidate = regrets.idxmin() if len(regrets) else None
    if best_candidate is not None:
        choices.append(complete[complete["candidate"] == best_candidate].assign(metric=BEST_FIXED))

    summary, overall = _summarize_pseudo_selectors(pd.concat(choices))
    rows = pd.concat([summary.assign(scope="scenario"), overall.assign(scope=OVERALL, data="")], ignore_index=True)
    is_random = rows["metric"] == RANDOM_CHOICE
    # For a random choice, the correlations and top-1 are expectations and have no sampling error.
    rows.loc[is_random, [f"{name}_{end}" for name in _BASELINE_STATISTICS[:3] for end in ("low", "high")]] = np.nan
    rows = rows.assign(baseline=rows["metric"], candidate=np.where(is_random, "", best_candidate or ""))
    statistics = [name + suffix for name in _BASELINE_STATISTICS for suffix in ("", "_low", "_high")]
    return rows[["scope", "data", "baseline", "candidate", "trials", "independent_seeds", *statistics]]


def _summarize_candidates(pool: pd.DataFrame, objective: Objective) -> pd.DataFrame:
    """Average each candidate's objective and ATE error over trials within a scenario, then over scenarios."""
    columns = {objective.column: pool[objective.column], "ate_error": (pool["ate"] - pool["true_ate"]).abs()}
    columns[f"standardized_{objective.column}"] = _standardize_objective(pool, objective)
    columns["standardized_ate_error"] = _standardize(pool, columns["ate_error"])
    statistics = [*columns, "ate", "true_ate", "top1"]
    groups = pool.assign(**columns).groupby(["data", *_CANDIDATE], sort=False)
    scenarios = groups[statistics].mean().assign(trials=groups.size()).reset_index()
    scenarios["rank"] = scenarios.groupby("data")[objective.column].rank(ascending=objective.sign > 0)
    aggregations = dict.fromkeys([*statistics, "rank"], "mean") | {"trials": "sum"}
    overall = scenarios.groupby(_CANDIDATE, sort=False).agg(aggregations).reset_index()
    rows = pd.concat([scenarios.assign(scope="scenario"), overall.assign(scope=OVERALL, data="")], ignore_index=True)
    return rows[["scope", "data", *_CANDIDATE, "trials", *statistics, "rank"]]


def _compute_selection_shares(scored: pd.DataFrame, pool: pd.DataFrame, weights: pd.DataFrame | None) -> pd.DataFrame:
    """Return each candidate's share of the selections of each selector, of the oracle and of a random choice."""
    candidates = list(pool["candidate"].unique())
    records = []
    for (*selector, selected), count in scored.dropna(subset="top1").groupby([*SELECTOR, "selected"]).size().items():
        # A candidate's name may itself contain the | that joins ties.
        tied = [selected] if selected in candidates else [name for name in candidates if f"|{name}|" in f"|{selected}|"]
        records += [(*selector, candidate, count / len(tied)) for candidate in tied]
    parts = [pd.DataFrame(records, columns=[*SELECTOR, "candidate", "weight"]).astype({"weight": float})]
    if weights is not None:
        parts.append(scored[[*TRIAL, *SELECTOR]].merge(_decode_categories(weights))[parts[0].columns])
    parts = [part.assign(source="selector") for part in parts]
    for source, rows in (("oracle", pool[pool["top1"] == 1]), ("pool", pool)):
        weight = 1 / rows.groupby(TRIAL)["seed"].transform("size")
        parts.append(rows[["candidate"]].assign(source=source, weight=weight, **dict.fromkeys(SELECTOR, "")))
    totals = pd.concat(parts).groupby(["source", *SELECTOR, "candidate"])["weight"].sum()
    return (totals / totals.groupby(["source", *SELECTOR]).transform("sum")).reset_index(name="share")


def _summarize_learner_sweeps(pool: pd.DataFrame, objective: Objective) -> pd.DataFrame:
    """Return each learner's median objective at each value of each swept number, and its overall rank."""
    values = _standardize_objective(pool, objective) if pool["data"].nunique() > 1 else pool[objective.column]
    learners = pool["learner"].map(get_option_name)
    ranks = (objective.sign * values).groupby(learners, sort=False).median().rank(method="first")
    records = [
        (key, value, learner, ranks[learner], median)
        for key in get_swept_numeric_keys(pool, _SWEPT_GROUPS)
        for (value, learner), median in values.groupby([pool[key], learners]).median().items()
    ]
    return pd.DataFrame(records, columns=["key", "value", "learner", "rank", f"median_{objective.noun}"])
