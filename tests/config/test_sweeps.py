import itertools
import shutil

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from catebench.config.compose import compose_study
from catebench.config.options import BUILT_IN_DIRECTORY
from catebench.config.sweep import parse_override
from catebench.config.yaml_files import read_yaml
from catebench.errors import UserError


def write_configs(directory, files):
    for name, text in files.items():
        path = directory / f"{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return [directory]


def get_labels(study):
    first = study.scenarios[0]
    return [item.label for item in study.scenarios], [item.label for item in first.pool], first.selectors


def test_default_study():
    study = compose_study([])
    scenarios, pool, selectors = get_labels(study)
    assert scenarios == ["sleeping_pill"]
    assert pool == [f"{a}/{b}" for a in ("s", "t", "x", "dr", "r") for b in ("linear", "forest", "boosting")]
    assert {("dr", "auto", "best"), ("r", "auto", "best"), ("plugin_t", "auto", "best")} <= {
        selector.labels for selector in selectors
    }
    assert study.seeds == tuple(range(10))


def test_labels_list_swept_parameters_in_sorted_order():
    study = compose_study(["data=nie_wager_a", "data.noise=0.5,2", "data.n=500,2000", "data.d=7"])
    assert get_labels(study)[0] == [f"nie_wager_a(n={n},noise={noise})" for noise in (0.5, 2) for n in (500, 2000)]
    assert get_labels(compose_study(["split.validation=0.2,0.4"]))[0][0] == "sleeping_pill(split.validation=0.2)"


def test_label_includes_first_stage_only_if_swept_and_used():
    study = compose_study(["learner=t,dr", "model=linear", "first_stage=linear,boosting"])
    assert get_labels(study)[1] == ["t/linear", "dr/linear/linear", "dr/linear/boosting"]


def test_duplicate_values_count_once():
    study = compose_study(["learner=s,s", "model=linear", "metric=r,r", "data.noise=1,1.0", "seed=3,1", "replicates=3"])
    scenarios, pool, selectors = get_labels(study)
    assert (scenarios, pool, len(selectors), study.seeds) == (["sleeping_pill"], ["s/linear"], 1, (1, 2, 3, 4, 5))


def test_globs_ranges_and_deletions():
    study = compose_study(["data=glob(nie*,exclude=*_c)", "data.noise=range(0.1,0.35,0.1)", "seed=range(0,6,2)"])
    assert get_labels(study)[0][:3] == [f"nie_wager_a(noise={noise})" for noise in (0.1, 0.2, 0.3)]
    assert {item.data.name for item in study.scenarios} == {"nie_wager_a", "nie_wager_b", "nie_wager_d"}
    study = compose_study(["+experiment=sleeping_pills", "~model.max_depth", "++model.max_features=1"])
    assert study.scenarios[0].pool[0].model.params == {
        "n_estimators": 500, "min_samples_leaf": 20, "random_state": 123, "max_features": 1,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ("int(range(0.5,3,1.0))", [0, 1, 2]),
        ("sort(range(1,4),reverse=true)", [3, 2, 1]),
        ("'a,b',['c']", ["a,b", ["c"]]),
    ],
)
def test_sweep_functions_and_quotes_are_applied(sweep, expected):
    assert parse_override(f"data.noise={sweep}").values == expected


def test_file_may_exceed_the_default_node_limit_of_omegaconf(tmp_path):
    write_configs(tmp_path, {"large": f"seed: {list(range(10_001))}"})
    assert read_yaml(tmp_path / "large.yaml")[0]["seed"] == list(range(10_001))


def test_precedence_is_command_line_then_experiment_then_defaults(tmp_path):
    experiment = "replicates: 3\ndata: {n: 400}\nsweep:\n  learner: [t]\n  metric: glob(d*r)\n  data.noise: [1, 2]\n"
    directories = write_configs(tmp_path / "conf", {"experiment/mine": experiment})
    study = compose_study(["data.noise=3", "experiment=mine", "model=linear"], directories)
    (scenario,) = study.scenarios
    assert (scenario.data.params, len(study.seeds)) == ({"n": 400, "noise": 3.0}, 3)
    assert ([item.label for item in scenario.pool], scenario.selectors[0].labels[0]) == (["t/linear"], "dr")


def test_each_grid_point_is_a_candidate(tmp_path):
    grid = "name: DecisionTreeRegressor\nccp_alpha: 1e-3\ngrid:\n  max_depth: [2, null]\n  min_samples_leaf: [5, 9]\n"
    directories = write_configs(tmp_path / "conf", {"model/trees": grid})
    pool = compose_study(["learner=t", "model=trees"], directories).scenarios[0].pool
    assert [item.label for item in pool[1:3]] == [
        "t/trees(max_depth=2,min_samples_leaf=9)",
        "t/trees(max_depth=null,min_samples_leaf=5)",
    ]
    assert pool[2].model.params == {"ccp_alpha": 0.001, "max_depth": None, "min_samples_leaf": 5}
    assert len(compose_study(["learner=t", "model=trees", "model.max_depth=4"], directories).scenarios[0].pool) == 2


def test_model_overrides_do_not_affect_nuisance_models():
    study = compose_study(
        ["learner=dr", "model=boosting", "model.num_leaves=4", "first_stage=light", "nuisance=boosting"]
    )
    (candidate,), selector = study.scenarios[0].pool, study.scenarios[0].selectors[0]
    assert candidate.model.params["num_leaves"] == 4
    assert candidate.first_stage.models["outcome"].params["num_leaves"] is None
    assert selector.nuisance.models["outcome"].params["num_leaves"] == 31


def test_expansion_matches_hydra_composing_each_cell(tmp_path):
    files = {
        "data/big": "defaults: [nie_wager_b, _self_]\nd: 9\n",
        "data/own_split": "# @package _global_\ndata: {name: nie_wager_a, n: 100, d: 5}\nsplit: {validation: 0.45}\n",
        "model/leafy": "defaults: [forest]\nmin_child_samples: ${data.d}\nmax_bin: ${.n_estimators}\n",
    }
    axes = {"data": ["big", "own_split"], "data.n": [200, 400], "model": ["leafy", "boosting"]}
    axes |= {"model.n_estimators": [10, 20], "split.n_test": ["${data.n}"]}
    overrides = [f"{key}={','.join(map(str, values))}" for key, values in axes.items()]
    study = compose_study([*overrides, "learner=s"], write_configs(tmp_path / "mine", files))
    actual = [
        {"data": scenario.data, "split": scenario.split, "model": candidate.model}
        for scenario in study.scenarios
        for candidate in scenario.pool
    ]

    shutil.copytree(BUILT_IN_DIRECTORY, tmp_path / "all")
    write_configs(
        tmp_path / "all",
        files | {"cell": "defaults: [{split: auto}, {data: null}, {model: null}]\n"},
    )
    cells = list(itertools.product(*axes.values()))
    assert len(actual) == len(cells) == 16
    with hydra.initialize_config_dir(str(tmp_path / "all"), version_base=None):
        for configs, values in zip(actual, cells, strict=True):
            composed = hydra.compose("cell", [f"{key}={value}" for key, value in zip(axes, values, strict=True)])
            for group, keys in OmegaConf.to_container(composed, resolve=True).items():
                assert keys.items() <= {"name": configs[group].name, **configs[group].params}.items()


def test_global_hydra_state_is_unchanged(tmp_path):
    write_configs(tmp_path / "app", {"app": "rate: 3\n"})
    with hydra.initialize_config_dir(str(tmp_path / "app"), version_base=None):
        before = GlobalHydra.instance().hydra, dict(Singleton._instances), dict(BaseContainer._resolvers)
        compose_study(["split.n_test=${data.n}"])
        assert before == (GlobalHydra.instance().hydra, Singleton._instances, BaseContainer._resolvers)
        assert hydra.compose("app").rate == 3


def test_reference_to_another_cell_requires_a_single_value():
    study = compose_study(["+size=700", "data.n=${size}", "first_stage.folds=3", "nuisance.folds=${first_stage.folds}"])
    assert (study.scenarios[0].data.params["n"], study.scenarios[0].selectors[0].nuisance.params["folds"]) == (700, 3)
    with pytest.raises(UserError, match="one value in the whole study"):
        compose_study(["first_stage.folds=3,4", "nuisance.folds=${first_stage.folds}"])


def test_option_file_with_bom_and_crlf_is_read(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.YML").write_bytes("\ufeff# größe\r\nname: forest\r\n\r\nmax_bin: 15\r\n".encode())
    assert compose_study(["model=mine"], [tmp_path / "conf"]).scenarios[0].pool[0].model.params["max_bin"] == 15
