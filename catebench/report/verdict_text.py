"""The verdict on one table, as sentences."""

from typing import Any

import pandas as pd

from catebench.evaluation.leaderboard import get_primary_rows, get_selected_candidate
from catebench.evaluation.verdict.claims import LOOKS_IN_SAMPLE, NOT_ALWAYS_SCORED
from catebench.report.blocks import format_count, format_name_list
from catebench.report.input_text import get_input_rows
from catebench.storage.study_directory import StudyResults

_METRIC_DESCRIPTIONS = {"dr": "the DR loss", "r": "the R-loss (which weights rows by their overlap)"}
_ROW_NAMES = {
    "file": "Row {} of the file",
    "index": "The row with index {}",
    "position": "The row at position {} (from 0)",
}


def get_scenarios_without_truth(study: StudyResults) -> list[str]:
    """Return the scenarios that have a verdict and no oracle."""
    with_oracle = set(study.table("summary").get("data", ()))
    return [data for data in study.table("diagnostics").get("data", ()) if data not in with_oracle]


def describe_verdict(study: StudyResults, data: str) -> list[str]:
    """State the ATE, the one model to use, and the tests of the pool."""
    rows, claims = get_primary_rows(study.tables, data), _get_scenario_rows(study, "claims", data)
    diagnostics = _get_scenario_rows(study, "diagnostics", data).iloc[0]
    sentences = (
        [_describe_ate(diagnostics, _describe_contrast(study, diagnostics))] if pd.notna(diagnostics.get("ate")) else []
    )
    if claims.empty:
        sentences.append(
            f"{rows['candidate'].iloc[0]} ranks first by {rows['metric'].iloc[0]}, but how sure that is cannot be "
            "said. Only the metrics dr and r, on cross-fitted nuisances, have valid intervals."
        )
    elif pd.isna(claims["leader"].iloc[0]):
        sentences.append("No winner is named.")
    else:
        claim, name = claims.iloc[0], get_selected_candidate(study.tables, data)
        selected = rows[rows["candidate"] == name].iloc[0]
        sentences += [_describe_selection(claim, name), _describe_alternatives(claim, rows)]
        sentences += [_describe_heterogeneity(claim, rows), _describe_constant_test(claim, selected)]
        sentences += _describe_validation(selected)
        sentences += _describe_disagreement(claims)
    return sentences + _describe_exclusions(rows)


def describe_diagnostics(study: StudyResults, data: str) -> list[str]:
    """State the arm sizes, overlap, clipping, nuisance fit and the verdict's assumptions."""
    diagnostics = _get_scenario_rows(study, "diagnostics", data).iloc[0]
    size = f"{diagnostics['rows']:,} rows: {diagnostics['control']:,} control and {diagnostics['treated']:,} treated"
    size += f", in {diagnostics['clusters']:,.0f} clusters." if pd.notna(diagnostics["clusters"]) else "."
    for count in get_input_rows(study, data, "subsampled_rows").get("count", ()):
        source = (
            "rows of all arms. This arm and the control have" if pd.notna(diagnostics.get("arm")) else "of the table's"
        )
        size = f"Each trial uses a random {count:,} (data.n) {source} {size}"
    sentences = [
        size
        + (
            f" {format_count(diagnostics['dropped'], 'row')} with missing values excluded."
            if diagnostics["dropped"]
            else ""
        )
    ]
    if pd.notna(diagnostics.get("ate")):
        sentences += [
            _describe_overlap(diagnostics),
            "Out of fold, the outcome models explain "
            f"{_format_percent(diagnostics['outcome_r2'])} of the outcome's variance"
            + (
                "."
                if diagnostics["stated_propensity"]
                else f", and the propensity {_format_percent(diagnostics['propensity_r2'])} of the treatment's."
            ),
        ]
    if diagnostics["stated_propensity"]:
        sentences.append("This assumes that treatment was assigned with the stated propensity.")
    else:
        sentences.append(
            "This assumes no hidden confounding, overlap between the arms, and good nuisance models. "
            "The data cannot confirm the first."
        )
    if diagnostics["finished_predictions"]:
        sentences.append("Predictions and fitted models that you passed must be held out: not fitted on these rows.")
    return sentences


def _get_scenario_rows(study: StudyResults, table: str, data: str) -> pd.DataFrame:
    rows = study.table(table)
    return rows[rows["data"] == data]


def _describe_selection(claim: Any, name: str) -> str:
    loss = _METRIC_DESCRIPTIONS.get(claim["metric"], claim["metric"])
    if name == claim["leader"]:
        reason = f"It predicts the effects best on held-out rows, by {loss}."
    else:
        reason = f"Of the candidates that could be the best by {loss}, it scores best on the metric recommended."
    if claim["heterogeneity"]:
        return f"Recommended: {name}. {reason}"
    return f"Recommended: {name}, if you need a model: these data support only the average effect. {reason}"


def _describe_alternatives(claim: Any, rows: pd.DataFrame) -> str:
    other_count, tied_count = rows["could_be_best"].count() - 1, int(claim["could_be_best"]) - 1
    if not other_count:
        return "There is no other candidate to compare it with."
    if not tied_count:
        return "Every other candidate is significantly worse."
    return f"{tied_count} of {format_count(other_count, 'other candidate')} could also be the best."


def _describe_heterogeneity(claim: Any, rows: pd.DataFrame) -> str:
    if not claim["heterogeneity"]:
        return "There is no evidence that the effect varies between rows, which does not show that it is constant."
    source = claim.get("heterogeneity_by")  # absent in format 1
    source = f"the predictions of {source}" if source in set(rows["candidate"]) else source
    return "There is evidence that the effect varies between rows" + (f", along {source}." if pd.notna(source) else ".")


def _describe_constant_test(claim: Any, selected: Any) -> str:
    scores = f"loss {selected['score']:.5g} against {claim['constant_score']:.5g} for one chosen in hindsight"
    if pd.notna(selected["beats_constant"]) and selected["beats_constant"]:
        return f"{selected['candidate']} beats the best constant effect ({scores})."
    if claim["beats_constant"]:
        return f"{selected['candidate']} is not shown to beat the best constant effect ({scores}), but another is."
    return f"No candidate is shown to beat the best constant effect ({selected['candidate']} has {scores})."


def _describe_validation(selected: Any) -> list[str]:
    if pd.isna(selected["slope"]):  # a constant prediction has no slope and no ranking
        return []
    labels = {"slope": "calibration slope", "autoc": "AUTOC", "qini": "Qini"}
    estimates = [
        f"{label} {selected[key]:.3g} [{selected[f'{key}_low']:.3g}, {selected[f'{key}_high']:.3g}]"
        for key, label in labels.items()
        if pd.notna(selected.get(f"{key}_low"))
    ]
    if not estimates:
        return []
    legend = "A slope of 1 is ideal" + (", and a random ranking has AUTOC and Qini 0." if estimates[1:] else ".")
    return [f"{selected['candidate']}, with 95% intervals: {', '.join(estimates)}. {legend}"]


def describe_limiting_rows(diagnostics: Any, arm: str) -> list[str]:
    """State the rows without overlap, and any influential row. ``arm`` is empty unless the table has several."""
    sentences, subject = [], "The average effect and all claims"
    if pd.notna(row_count := diagnostics.get("joint_no_overlap_rows")):
        subject = f"The claims about the candidates for {arm}"
        if row_count:
            sentences.append(
                f"The average effect and any policy exclude {format_count(int(row_count), 'row')} without overlap: "
                "some arm has no comparable rows."
            )
    if pd.notna(row_count := diagnostics.get("no_overlap_rows")) and row_count:
        sentences.append(
            f"{subject} exclude {format_count(int(row_count), 'row')} without overlap: "
            "the other arm has no comparable rows."
        )
    if pd.notna(row_number := diagnostics.get("influential_row")):
        sentences.append(
            f"{_ROW_NAMES[diagnostics['row_numbering']].format(int(row_number))} accounts for "
            f"{diagnostics['influential_fraction']:.0%} of the average effect's variance{arm and f' for {arm}'}. "
            "Check its values."
        )
    return sentences


def _describe_disagreement(claims: pd.DataFrame) -> list[str]:
    sentences = []
    for claim, phrase in (("beats_constant", "a candidate beats the constant"), ("heterogeneity", "the effect varies")):
        differing = claims.loc[claims[claim].notna() & (claims[claim] != claims[claim].iloc[0]), "metric"]
        if len(differing):
            finds = "does not find" if claims[claim].iloc[0] else "does find"
            sentences.append(f"The metric {differing.iloc[0]} {finds} that {phrase}.")
    return sentences


def _describe_exclusions(rows: pd.DataFrame) -> list[str]:
    suspect, missing = (rows[rows["note"] == note] for note in (LOOKS_IN_SAMPLE, NOT_ALWAYS_SCORED))
    sentences = []
    if len(suspect):
        sentences.append(
            f"Left out of the claims: {format_name_list(suspect['candidate'].tolist())}. A calibration slope far "
            f"above 1 (up to {suspect['slope'].max():.2f}) is the sign of predictions made on their own training rows, "
            "though heavy shrinkage shows it too."
        )
    if len(missing):
        sentences.append(f"Left out, as {NOT_ALWAYS_SCORED}: {format_name_list(missing['candidate'].tolist())}.")
    return sentences


def _count_rows_with_nuisances(diagnostics: Any) -> float:
    return diagnostics["scored_rows"] + diagnostics.get("no_overlap_rows", 0)


def _describe_ate(diagnostics: Any, contrast: str) -> str:
    sentence = (
        f"Average effect (doubly robust): {diagnostics['ate']:.4g}, 95% interval {diagnostics['ate_low']:.4g} to "
        f"{diagnostics['ate_high']:.4g}.{contrast}"
    )
    if _count_rows_with_nuisances(diagnostics) < diagnostics["rows"] and pd.isna(diagnostics.get("arm")):
        sentence += f" It rests on the {diagnostics['scored_rows']:,.0f} rows that the trials scored."
    return sentence


def _describe_contrast(study: StudyResults, diagnostics: Any) -> str:
    if (arms := get_input_rows(study, data := diagnostics["data"], "arm")).empty:
        return ""
    outcome = get_input_rows(study, data, "column").query("role == 'outcome'")["name"].item()
    control, treated = (arms.loc[arms["role"] == role, "label"].iloc[0] for role in ("control", "treated"))
    population = ""
    if pd.notna(diagnostics.get("arm")):
        treated, population = (
            diagnostics["arm"],
            f", over {diagnostics['joint_rows']:,.0f} rows of all {len(arms)} arms",
        )
    return (
        f" It is the change in {outcome} when {arms['name'].iloc[0]} is {treated!r} instead of {control!r}{population}."
    )


def _describe_overlap(diagnostics: Any) -> str:
    low, high = f"{diagnostics['propensity_min']:.3f}", f"{diagnostics['propensity_max']:.3f}"
    span = low if low == high else f"{low} to {high}"
    if diagnostics["stated_propensity"]:
        return f"Stated propensity: {span}."
    return (
        f"Estimated propensity: {span}, with {diagnostics['poor_overlap']:.0%} of rows outside 0.05 to 0.95; "
        f"{diagnostics['clipped']:,.0f} of {_count_rows_with_nuisances(diagnostics):,.0f} clipped."
    )


def _format_percent(fraction: float) -> str:
    return "none" if not fraction > 0.005 else f"{fraction:.0%}"
