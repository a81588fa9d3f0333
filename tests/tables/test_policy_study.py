"""A decision on a user's table, from the overrides to the sentences."""

import numpy as np
import pandas as pd
import pytest

import catebench
from catebench.learners import TLearner

KEYS = "data.treatment=offer data.outcome=churn data.control=none data.treated=coupon data.covariates=[x,z] learner=t "
KEYS += "model=linear nuisance=linear metric=dr data.propensity=0.5"


@pytest.fixture(scope="module")
def table():
    """The coupon changes churn by x - 0.5, for a standard normal x."""
    rng = np.random.RandomState(0)
    x, z, w = *rng.normal(size=(2, 2000)), rng.binomial(1, 0.5, 2000)
    columns = {"x": x, "z": z, "offer": np.where(w, "coupon", "none"), "price": rng.uniform(0, 2, 2000)}
    return pd.DataFrame(columns).assign(churn=z + w * (x - 0.5) + rng.normal(0, 0.3, 2000), spent=w)


@pytest.fixture(scope="module")
def run_study(table, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def run(keys="", data=table):
        out = tmp_path_factory.mktemp("study")
        return catebench.run(f"{KEYS} {keys}".split(), data=data, out=out, cache=cache, jobs=0, report=False)

    return run


def get_text(results):
    return " ".join(repr(results).split())


def test_without_a_direction_there_is_no_advice(run_study, table):
    results = run_study()
    assert results.policy.empty
    assert "set policy.direction=maximize" in get_text(results)
    assert "Targeting" not in get_text(results)
    assert results.verdict["targeting_gain"].item() == pytest.approx((table["x"] - 0.5).clip(0).mean(), abs=0.02)
    assert results.claims["beats_treating_all_by"].item() == "t/linear"
    assert results.subgroups["by"].unique().tolist() == ["predicted effect", "x"]


@pytest.mark.parametrize("split", ["", "split.folds=3 replicates=2", "split.validation=0.5 replicates=4"])
def test_minimizing_treats_the_rows_whose_outcome_falls(run_study, table, split):
    results = run_study(f"policy.direction=minimize {split}")
    targeted = results.policy.iloc[0]
    assert results.policy["policy"].tolist() == ["targeted", "none", "coupon"]
    assert targeted["treated_fraction"] == pytest.approx((table["x"] < 0.5).mean(), abs=0.02)
    assert 0 < targeted["gain_low"] < (table["x"] - 0.5).clip(0).mean() < targeted["gain_high"]
    assert results.verdict["targeting_gain"].item() == pytest.approx(targeted["gain"])
    assert "giving every row 'coupon' scores best. Targeting beats that by" in get_text(results)


def test_a_cost_column_and_a_budget_refit_nothing(run_study, table):
    run_study()
    results = run_study("policy.direction=minimize policy.value=2 policy.cost=price")
    benefits = 2 * (0.5 - table["x"]) - table["price"]
    assert results.policy["gain"].iloc[0] == pytest.approx(benefits.clip(0).mean() - max(benefits.mean(), 0), abs=0.06)
    limited = run_study("policy.direction=minimize policy.value=2 policy.cost=price policy.budget=0.1")
    assert limited.policy["mean_cost"].iloc[0] == pytest.approx(0.1)
    assert "10% of rows at random (giving them 'coupon') scores best. Targeting beats that by" in get_text(limited)
    assert results.table("timings")["cached"].all()
    with pytest.raises(catebench.UserError, match=r"policy.budget is null against 0.1"):
        catebench.load([results.folder, limited.folder])
    pd.testing.assert_frame_equal(catebench.load([limited.folder] * 2).policy, limited.policy)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("policy.cost=prize", "policy.cost: the table has no column 'prize'"),
        ("policy.cost=z", "'z' is missing or negative"),
        ("policy.cost=spent", "is 0 in every control row"),
        ("policy.cost=[1,2]", "has 2 items; expected 1"),
        ("metric=plugin_t", "policy needs the metric dr or r"),
    ],
)
def test_a_policy_that_cannot_be_evaluated_is_rejected(run_study, keys, message):
    with pytest.raises(catebench.UserError, match=message):
        run_study(f"policy.direction=minimize {keys}")


def test_a_simulation_has_no_policy():
    with pytest.raises(catebench.UserError, match="policy needs one fixed table"):
        catebench.run(["policy.direction=maximize"], jobs=0)


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_cost_above_every_effect_treats_nobody(table, is_finished):
    results = catebench.compare(
        table["x"] - 0.5 if is_finished else TLearner("linear"),
        table[["x", "z"]],
        table["spent"],
        table["churn"],
        metrics=["r"],
        nuisance="linear",
        overrides=["policy.direction=maximize", "policy.cost=10"],
        jobs=0,
    )
    assert results.policy["gain"].tolist() == pytest.approx([0, 0, table["x"].mean() - 10.5], abs=0.05)
    assert results.claims["beats_treating_all_by"].isna().all()
    assert "does not differ from treating nobody" in get_text(results)


@pytest.mark.parametrize("keys", ["", "policy.direction=maximize"])
def test_targeting_gains_nothing_if_the_treatment_harms_every_row(run_study, table, keys):
    results = run_study(keys, table.assign(churn=table["churn"] - 10 * table["spent"]))
    assert results.claims["heterogeneity"].item()
    assert results.verdict["targeting_gain"].item() == 0
    assert results.claims["beats_treating_all_by"].isna().all()
