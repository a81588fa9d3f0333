"""Every learner and metric copes with a messy table or says why not, and none ignores weights or clusters."""

import numpy as np
import pandas as pd
import pytest

from catebench.config.options import Options


@pytest.fixture
def trial():
    rng = np.random.RandomState(0)
    age, w = rng.normal(size=400), rng.binomial(1, 0.5, 400)
    columns = {"age": age, "income": rng.normal(size=400), "region": rng.choice(["north", "south"], 400), "w": w}
    return pd.DataFrame(columns).assign(y=age + w * (1 + age) + rng.normal(size=400), tau=1 + age)


def test_text_blanks_binary_outcomes_weights_and_clusters(run_everything, on_file, trial):
    table = trial.assign(y=np.where(trial["y"] > 0.5, "yes", "no"), weight=1 + trial.index % 3, site=trial.index // 4)
    table.loc[::7, "income"], table.loc[::9, "region"] = np.nan, None
    study = [*on_file(table), "data.weight=weight", "data.cluster=site", "data.effect=tau"]
    results = run_everything(*study)
    assert set(results.candidates["learner"]) == set(Options.discover().list_names("learner"))
    assert set(results.validity["metric"]) == set(Options.discover().list_names("metric"))
    for outcome in (results.candidates, results.validity):
        refused = outcome[outcome["status"] != "ok"]
        assert set(refused["status"]) <= {"skipped"}
        assert refused["reason"].str.contains("weight|cluster|binary|text|blank|pip install").all()


def test_rows_of_no_weight_count_for_nothing(run_everything, on_file, trial):
    slight = (trial.index % 4 == 0) & (trial["w"] == 1) & (trial["age"] > 0)
    trial["weight"] = np.where(slight, 1e-9, 1)
    moved = {}
    for weight in ("weight", "null"):
        before, after = (
            run_everything(*on_file(table), f"data.weight={weight}", "data.effect=tau")
            for table in (trial, trial.assign(y=trial["y"] + 20 * slight))
        )
        errors = [results.candidates.set_index("learner")["root_pehe"].drop("zero") for results in (before, after)]
        scores = [
            results.scores.query("candidate == 't/linear'").set_index("metric")["score"] for results in (before, after)
        ]
        moved[weight] = pd.concat([errors[1] - errors[0], (scores[1] - scores[0]).add_prefix("metric ")]).abs().dropna()
    heeded = moved["weight"] <= 0.01 * moved["null"].reindex(moved["weight"].index)
    # The random yardstick ignores outcomes, and matching weighs results row's loss but lets any row be a neighbour.
    heeded = heeded.drop(["metric random", "metric matching"])
    assert len(heeded) > 20
    assert not list(heeded.index[~heeded])


def test_copies_within_a_cluster_add_no_precision(run_everything, on_file, trial):
    table = trial.assign(model=trial["tau"] + trial["income"], site=trial.index)
    copied = table.loc[table.index.repeat(4)]
    once, clustered = (
        run_everything(*on_file(rows), "data.cluster=site", "data.predictions=[model,tau]")
        .scores.query("candidate == 'model'")
        .set_index("metric")["se"]
        .dropna()
        for rows in (table, copied)
    )
    ratio = clustered / once  # 0.5 if the copies counted as independent rows
    assert len(ratio) > 10
    assert not list(ratio.index[~ratio.between(0.75, 1.5)])
