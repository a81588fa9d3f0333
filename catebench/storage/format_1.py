"""Validate the tables of format 1, which has no checksums, by their structure."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from catebench.storage.files import TEXT_COLUMNS
from catebench.storage.integrity import make_corruption_error

_COLUMNS = {
    "candidates": "data seed candidate learner model status reason root_pehe ate true_ate first_stage",
    "claims": "data metric nuisance splits recommended leader runner_up told_apart could_be_best score "
    "constant_score beats_constant beats_constant_by heterogeneity beats_treating_all_by",
    "comparisons": "scope data metric nuisance rule leads trials difference difference_low difference_high told_apart",
    "diagnostics": "data rows control treated clusters dropped stated_propensity finished_predictions "
    "scored_rows propensity_min propensity_max poor_overlap clipped outcome_r2 propensity_r2 ate "
    "ate_low ate_high",
    "overall": "metric nuisance rule trials kendall kendall_low kendall_high spearman spearman_low "
    "spearman_high top1 top1_low top1_high regret regret_low regret_high relative_regret "
    "relative_regret_low relative_regret_high scaled_regret scaled_regret_low scaled_regret_high "
    "undefined_correlations interval_over aside worst_scaled_regret scenarios",
    "scores": "data seed candidate metric nuisance score se rank status reason",
    "summary": "data metric nuisance rule trials kendall kendall_low kendall_high spearman spearman_low "
    "spearman_high top1 top1_low top1_high regret regret_low regret_high relative_regret "
    "relative_regret_low relative_regret_high scaled_regret scaled_regret_low scaled_regret_high "
    "undefined_correlations interval_over aside",
    "timings": "data seed fit model seconds cached",
    "validity": "data seed metric nuisance rule selected kendall spearman top1 regret relative_regret "
    "median_gap outcome_sd root_pehe status reason aside unit",
    "verdict": "data metric nuisance candidate score gap gap_low gap_high could_be_best rank gain "
    "beats_constant slope targeting_gain note",
    "views/calibration": "data seed candidate predicted observed se rows",
    "views/curves": "data seed curve x mean sd rows",
    "views/effects": "data seed candidate along x mean sd rows true",
    "views/histograms": "data seed variable arm low high rows share",
    "views/names": "data seed role code name",
    "views/targeting": "data seed candidate share toc se rows",
    "weights": "data seed metric nuisance rule candidate weight",
}
# The remaining columns of these tables depend on the study, for example on whether its data have a true effect.
_REQUIRED_COLUMN_COUNTS = {"diagnostics": 4, "verdict": 4, "claims": 3, "views/effects": 8}
_BOOLEAN_COLUMNS = {"leads", "told_apart", "could_be_best", "beats_constant", "heterogeneity", "cached"}
_BOOLEAN_COLUMNS |= {"stated_propensity", "finished_predictions"}
_TEXT_COLUMNS = {*TEXT_COLUMNS, "role", "curve", "along", "variable", "arm", "code"}


def validate_table(name: str, path: Path, content: bytes, table: pd.DataFrame) -> None:
    """Raise `UserError` if ``table``, parsed from ``content``, has a truncated row or a missing or mistyped column."""
    if not content.endswith(b"\n"):
        raise make_corruption_error(path, "its last row is incomplete")
    columns = _COLUMNS.get(name, "").split()
    required = columns[: _REQUIRED_COLUMN_COUNTS.get(name)]
    if missing := [column for column in required if column not in table]:
        raise make_corruption_error(path, f"its comma-separated columns lack {missing[0]!r}")
    if any(len(row) != table.shape[1] for row in csv.reader(io.StringIO(content.decode(), newline=""))):
        raise make_corruption_error(path, f"a row does not have {table.shape[1]} fields")
    for column in (column for column in columns if column in table and column not in _TEXT_COLUMNS):
        values = table[column].dropna()
        if column in _BOOLEAN_COLUMNS and (name, column) != ("claims", "could_be_best"):  # a count in claims
            expected, invalid = "True or False", values[~values.astype(str).isin(["True", "False"])]
        else:
            expected, invalid = "a number", values[pd.to_numeric(values, errors="coerce").isna()]
        if len(invalid):
            raise make_corruption_error(path, f"{column} holds {str(invalid.iloc[0])[:40]!r}; expected {expected}")


def validate_row_counts(directory: Path, replicate_count: int, tables: Mapping[str, pd.DataFrame]) -> None:
    """Raise `UserError` if a table lacks rows that ``replicate_count`` or another table implies."""
    scenarios = {*tables["candidates"]["data"], *tables["validity"]["data"]}
    for name in ("candidates", "validity"):
        row_counts = tables[name].groupby(["data", "seed"]).size()
        trial_count = len(scenarios) * replicate_count
        if row_counts.empty or len(row_counts) != trial_count:
            problem = f"it has {len(row_counts)} trials, and study.yaml implies {trial_count}"
            raise make_corruption_error(directory / f"{name}.csv", problem)
        if row_counts.groupby("data").nunique().max() > 1:
            raise make_corruption_error(directory / f"{name}.csv", "the row counts of a scenario's trials differ")
    validity, selector = tables["validity"], ["metric", "nuisance", "rule"]
    evaluated = validity[validity["regret"].notna()]
    references = {
        "scores": (validity[validity["status"] == "ok"], ["data", "seed"]),
        "summary": (evaluated, ["data", *selector]),
        "overall": (evaluated, selector),
        "verdict": (tables.get("claims"), ["data", "metric", "nuisance"]),
    }
    for name, (reference, keys) in references.items():
        if name in tables and reference is not None:
            expected, actual = (set(table[keys].itertuples(index=False)) for table in (reference, tables[name]))
            if missing := expected - actual:
                raise make_corruption_error(directory / f"{name}.csv", f"it lacks {len(missing)} or more rows")
