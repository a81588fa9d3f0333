import pytest

TABLES = ("candidates", "scores", "validity", "summary", "overall", "comparisons")


def test_tables_are_byte_identical_for_any_job_count_and_cache_state(run):
    study = ["data=nie_wager_a,ihdp", "learner=s,x,r", "model=linear,forest", "first_stage=boosting", "metric=r"]
    study += ["nuisance=auto", "nuisance.folds=2", "first_stage.folds=2"]
    run_options = [{"jobs": 2, "cache": "cache"}, {"jobs": 2, "cache": "cache"}, {"jobs": 1}, {"jobs": 0}]
    results = [run(*study, **options) for options in run_options]
    assert [result.table("timings")["cached"].all() for result in results] == [False, True, False, False]
    for name in [*(f"{table}.csv" for table in TABLES), "study.yaml"]:
        assert len({(result.folder / name).read_bytes() for result in results}) == 1


@pytest.mark.parametrize(
    "overrides",
    [
        ["learner=r,s,x,t,dr"],
        ["model=boosting,forest,linear"],
        ["data=nie_wager_b,nie_wager_a", "replicates=3"],
        ["metric=plugin_t,r,dr", "nuisance=oracle,linear"],
    ],
)
def test_values_depend_on_identity_and_not_on_position(run, overrides):
    study = ["data=nie_wager_a", "replicates=1", "learner=t,r", "model=forest", "metric=dr,r"]
    before, after = run(*study), run(*study, *overrides)
    key_columns = ["data", "seed", "candidate"]
    for table, columns in [("candidates", ["root_pehe", "ate"]), ("scores", ["metric", "nuisance", "score", "se"])]:
        expected = before.table(table)[key_columns + columns]
        assert len(expected.merge(after.table(table))) == len(expected)


def test_an_option_label_does_not_affect_the_seed(run, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/renamed.yaml").write_text("defaults: [forest]\n")
    errors = run("learner=t", "model=forest,renamed", "replicates=1", config_dir="conf").candidates["root_pehe"]
    assert errors.nunique() == 1
