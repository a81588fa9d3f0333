"""The catalogue lists every option, and all options run together."""

import re
from pathlib import Path

import pytest

from catebench import metrics
from catebench.config.catalogue import COMMAND, render_page
from catebench.config.options import Options
from catebench.registry import REGISTRIES

OPTIONS = Options.discover()
FAST_OVERRIDES = ["replicates=1", "model.alpha=1", "nuisance.folds=2", "first_stage.folds=2"]


def is_offline(option):
    """Return whether ``option`` needs no download or user file. Every downloaded data set has a ``folder`` key."""
    name = OPTIONS.get_body("data", option)["name"]
    return name == "acic2016" or not {"folder", "path"} & REGISTRIES["data"][name].parameters.keys()


def test_catalogue_page_is_current():
    stored = (Path(__file__).parents[1] / "docs" / "catalogue.md").read_text("utf-8")
    if stored != render_page():
        pytest.fail(f"docs/catalogue.md is stale. Run: {COMMAND}")


def test_metric_row_has_formula_paper_direction_and_needs():
    row = next(line for line in render_page().partition("## metric")[2].splitlines() if line.startswith("| `r` |"))
    _, definition, paper, better, needs, *_ = row.strip("| ").split(" | ")
    assert definition.startswith("R-loss: ((y - m) - (w - e) effect)^2")
    assert (paper, better, needs) == ("Nie and Wager 2021", "lower", "`m`, `e`")


def test_table_rows_have_equal_column_counts():
    tables = [block for block in render_page().split("\n\n") if block.startswith("|")]
    assert len(tables) > len(REGISTRIES)
    for table in tables:
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1


def test_listing_and_page_describe_every_option(command):
    status, output, _ = command("--list")
    listed_options = dict(line.split(maxsplit=1) for line in output.splitlines())
    sections = [section.partition("\n") for section in render_page().split("\n## ")[1:]]
    page_options = [f"{group}={name}" for group, _, rows in sections for name in re.findall(r"^\| `(\S+)`", rows, re.M)]
    files = (Path(__file__).parents[1] / "conf").glob("*/*.yaml")
    assert status == 0
    assert list(listed_options) == page_options
    assert set(listed_options) == {f"{path.parent.name}={path.stem}" for path in files}


@pytest.mark.parametrize("group", [group for group in REGISTRIES if group in OPTIONS.files])
def test_every_built_in_component_is_an_option(group):
    reachable = {OPTIONS.get_body(group, option)["name"] for option in OPTIONS.files[group]}
    assert set(REGISTRIES[group]) <= reachable


@pytest.mark.parametrize("data", list(filter(is_offline, OPTIONS.list_names("data"))))
def test_every_metric_and_learner_runs_on_each_data_set(run_everything, data):
    row_count = 2000 if data == "kunzel_1" else 200  # it treats one row in a hundred
    results = run_everything(f"data={data}", f"data.n={row_count}", "replicates=1")
    candidates, scores, validity = results.candidates, results.scores, results.validity
    for table, column in (candidates, "ate"), (scores, "score"), (validity, "selected"):
        assert table.loc[table["status"] == "failed", "reason"].tolist() == []
        skipped = table[table["status"] == "skipped"]
        assert (skipped["reason"].str.len() > 0).all()
        assert (skipped[column].isna() | (skipped[column] == "")).all()
        assert table.loc[table["status"] == "ok", column].notna().all()
    assert {"s", "t", "x", "dr", "r"} <= set(candidates.loc[candidates["status"] == "ok", "learner"])
    assert set(validity["metric"]) == set(OPTIONS.list_names("metric"))
    assert set(validity.loc[validity["status"] == "skipped", "metric"]) <= {"oracle"}
    factual = scores[scores["metric"] == "factual"].set_index("candidate")["status"]
    assert (factual["t/linear"], factual["dr/linear"]) == ("ok", "skipped")


def test_trial_with_too_few_treated_rows_is_skipped(run):
    results = run("data=kunzel_1", "data.n=100,4000", "learner=s,t", "metric=dr", *FAST_OVERRIDES)
    small_trial, large_trial = (results.validity.set_index("data").loc[f"kunzel_1(n={n})"] for n in (100, 4000))
    assert (small_trial["status"], large_trial["status"]) == ("skipped", "ok")
    assert "Too few" in small_trial["reason"]
    assert small_trial[["regret", "kendall"]].isna().all()


@pytest.mark.parametrize(
    ("overrides", "unused_option"),
    [
        (["learner=dr,r", "metric=dr,factual"], "metric=factual"),
        (["data=ihdp", "metric=dr", "nuisance=linear,oracle"], "nuisance=oracle"),
        (["data=nsw", "metric=dr,oracle"], "metric=oracle"),
    ],
)
def test_explicit_option_that_is_always_skipped_is_an_error(command, small, overrides, unused_option):
    status, _, errors = command(*small, *overrides, "--dry-run")
    assert status == 2
    assert f"{unused_option} has nothing to do" in errors


def test_metric_that_scores_part_of_the_pool_is_excluded_from_comparisons(run):
    @metrics.register("contrary")
    def compute_negative_square(effects, sample, nuisances):
        return -(effects**2)

    @metrics.register("contrary_too")
    def compute_negative_magnitude(effects, sample, nuisances):
        return -abs(effects)

    results = run("data=nie_wager_b", "learner=t,ipw,u", "metric=factual,contrary,contrary_too", "replicates=3")
    assert results.overall.set_index("metric")["scaled_regret"].idxmin() == "factual"
    assert set(results.comparisons["metric"]) == {"contrary", "contrary_too"}
