"""Keys of one option, extend_list(), and lists of seeds."""

from pathlib import Path

import pandas as pd
import pytest

import catebench
from catebench.config.compose import compose_study
from catebench.config.record import dump_yaml
from catebench.storage.provenance import make_record


def save_study(*overrides):
    path = Path("saved.yaml")
    path.write_text(dump_yaml(make_record(compose_study(overrides), {}, {}) | {"tables": []}))
    return path


def get_configs(study, group):
    members = [member for scenario in study.scenarios for member in (*scenario.pool, *scenario.selectors)]
    configs = [config for member in members for config in member.configs]
    configs += [config for scenario in study.scenarios for config in (scenario.data, scenario.split)]
    return {config.label: config.params for config in configs if config.group == group}


def get_values(study, group, key):
    return {label: params.get(key) for label, params in get_configs(study, group).items()}


@pytest.mark.parametrize(
    ("overrides", "group", "key", "expected"),
    [
        ("metric=r,dr metric.dr.clip=0.1,0.2", "metric", "clip", {"r": None, "dr(clip=0.1)": 0.1, "dr(clip=0.2)": 0.2}),
        ("data=nie_wager_a,ihdp data.ihdp.n=400 data.n=900", "data", "n", {"nie_wager_a": 900, "ihdp": 400}),
        ("data=nie_wager_a,ihdp data.n=900 data.ihdp.n=400", "data", "n", {"nie_wager_a": 900, "ihdp": 400}),
        ("model.Ridge.alpha=3 model=Ridge,forest", "model", "alpha", {"Ridge": 3, "forest": None}),
        ("nuisance=linear,light nuisance.light.folds=3", "nuisance", "folds", {"linear": 5, "light": 3}),
        (
            "model=tree_grid model.tree_grid.grid.max_depth=[3] model.min_samples_leaf=5",
            "model",
            "max_depth",
            {"tree_grid": 3},
        ),
    ],
)
def test_option_key_applies_to_that_option_and_round_trips(overrides, group, key, expected):
    assert get_values(compose_study(overrides.split()), group, key) == expected
    assert get_values(compose_study([], record=save_study(*overrides.split())), group, key) == expected


def test_option_key_does_not_change_nuisance_models():
    overrides = ["model=linear,boosting", "model.boosting.num_leaves=4", "nuisance=light"]
    for study in (compose_study(overrides), compose_study([], record=save_study(*overrides))):
        assert get_values(study, "model", "num_leaves")["boosting"] == 4
        assert study.scenarios[0].selectors[0].nuisance.models["outcome"].params["num_leaves"] is None


def test_command_line_replaces_the_option_keys_of_a_rerun():
    record = save_study("data=nie_wager_a,nie_wager_b", "data.nie_wager_a.d=7,8")
    for override, expected in {
        "data.d=9": {"nie_wager_a": 9, "nie_wager_b": 9},
        "data=nie_wager_b": {"nie_wager_b": 6},
        "~data.nie_wager_a.d": {"nie_wager_a": 6, "nie_wager_b": 6},
    }.items():
        assert get_values(compose_study([override], record=record), "data", "d") == expected


def test_option_sweep_is_stored_reported_and_rerun(run):
    overrides = ["data=nie_wager_b,sleeping_pill", "data.nie_wager_b.d=6,7", "metric=r,dr", "metric.dr.clip=0.1,0.3"]
    original = run(*overrides, "learner=s,t", "replicates=1", report=True)
    clips = original.scores.groupby("metric")["metric.clip"].max().fillna(-1)
    assert clips.to_dict() == {"r": -1, "dr(clip=0.1)": 0.1, "dr(clip=0.3)": 0.3}
    rerun = catebench.run(rerun=original.folder, out="again", cache=None, jobs=0, report=False)
    assert rerun.record == original.record
    pd.testing.assert_frame_equal(rerun.scores, original.scores, check_exact=True)


def test_option_path_is_stored_without_its_directory(tmp_path):
    roles = ["data.file.treatment=w", "data.file.outcome=y", "data.file.covariates=[x]"]
    record = save_study("data=file,nsw", "data.file.path=/private/trial.csv", *roles)
    assert "private" not in record.read_text()
    (tmp_path / "trial.csv").touch()
    study = compose_study([], record=tmp_path / record)
    assert get_values(study, "data", "path") == {"file": str(tmp_path / "trial.csv"), "nsw": None}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("metric=extend_list(ipw,r)", ["r", "dr", "ipw"]),
        ("metric=extend_list(ipw) metric=extend_list(u)", ["r", "dr", "ipw", "u"]),
        ("metric=extend_list(glob(fact*))", ["r", "dr", "factual", "factual_ipw"]),
        ("+metric=ipw", ["ipw"]),
    ],
)
def test_extend_list_appends_options_and_plus_replaces_them(overrides, expected):
    assert list(get_configs(compose_study(overrides.split(), record=save_study("metric=r,dr")), "metric")) == expected


def test_extend_list_appends_values_or_list_items():
    study = compose_study(["data.n=extend_list(900)"], record=save_study("data.n=500"))
    assert get_values(study, "data", "n") == {"sleeping_pill(n=500)": 500, "sleeping_pill(n=900)": 900}
    record = save_study("data=file", "data.treatment=w", "data.outcome=y", "data.covariates=[a]")
    study = compose_study(["data.covariates=extend_list(b,c)"], record=record)
    assert get_values(study, "data", "covariates") == {"file": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("seed=range(0,5)", (0, 1, 2, 3, 4)),
        ("seed=range(3,4)", (3,)),
        ("seed=8,3", (3, 8)),
        ("seed=3", tuple(range(3, 13))),
        ("seed=0,10 replicates=2", (0, 1, 10, 11)),
    ],
)
def test_listed_seeds_are_the_trials_unless_replicates_is_given(overrides, expected):
    assert compose_study(overrides.split()).seeds == expected
    assert compose_study([], record=save_study(*overrides.split())).seeds == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [("seed=range(5,7)", (5, 6)), ("seed=5", (5, 6, 7)), ("seed=extend_list(7)", (0, 1, 2, 7, 8, 9))],
)
def test_seeds_of_a_rerun(overrides, expected):
    assert compose_study([overrides], record=save_study("replicates=3")).seeds == expected
