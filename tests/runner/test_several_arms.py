"""Studies of a table with several treated arms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression

from catebench.config.compose import compose_study
from catebench.data.arms import assign_shared_folds
from catebench.errors import NotApplicable, UserError
from catebench.runner.cache import PredictionCache
from catebench.runner.components import ComponentFactory
from catebench.runner.executors import InProcessExecutor
from catebench.runner.preflight import check_study, plan_trial
from catebench.runner.scheduler import Scheduler
from catebench.types import Sample

LABELS = np.array(["none", "A", "B", "C"])
OVERRIDES = [
    *("data.treatment=arm", "data.outcome=y", "data.covariates=[x*]", "data.control=none", "data.treated=[A,B]"),
    *("data.n=null", "replicates=1", "metric=dr", "model=linear", "nuisance=linear", "first_stage=linear"),
]


def draw_table(row_count=900, seed=0):
    """Draw arms whose odds against the control are 1, 2 and 1. The effects are 1 + x, -x and 0."""
    rng = np.random.RandomState(seed)
    x, other = rng.normal(size=(2, row_count))
    arms = rng.choice(4, row_count, p=[0.2, 0.2, 0.4, 0.2])
    y = other + np.choose(arms, [0, 1 + x, -x, 0]) + rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "x2": other, "arm": LABELS[arms], "y": y, "p": 0.2, "p_b": 0.4})


def plan_trials(table, *overrides):
    study = compose_study([*OVERRIDES, *overrides], table=table)
    return [plan_trial(study, scenario, 0, ComponentFactory()) for scenario in study.scenarios]


def fit_trials(table, *overrides):
    return list(Scheduler(InProcessExecutor(), PredictionCache(None)).run_trials(plan_trials(table, *overrides)))


def get_table_arrays(fitted):
    """Return every prediction and nuisance of a contrast, by name, in the order of the table's rows."""
    arrays = {candidate.label: values[0] for candidate, values in fitted.predictions.items()}
    order = np.argsort(fitted.trial.contrast.predicted_rows)
    return {name: values[order] for name, values in (arrays | fitted.arm_nuisances.values).items()}


def test_each_fold_predicts_all_arms_from_the_other_folds_of_two_arms():
    table = draw_table().query("arm != 'C'")
    overrides = "learner=t", "model=LinearRegression"
    folds, X = plan_trials(table, *overrides)[0].shared_folds, table[["x", "x2"]].to_numpy()
    for label, fitted in zip("AB", fit_trials(table, *overrides), strict=True):
        expected = np.zeros(len(table))
        for fold in range(5):
            for sign, arm in (1, label), (-1, "none"):
                mask = (folds != fold) & (table["arm"] == arm)
                expected[folds == fold] += sign * LinearRegression().fit(X[mask], table["y"][mask]).predict(
                    X[folds == fold]
                )
        assert_allclose(next(iter(get_table_arrays(fitted).values())), expected, atol=1e-8)
        assert_array_equal(fitted.fold_of_row, folds[table["arm"].isin(["none", label])])


def test_no_outcome_influences_a_prediction_in_its_own_fold():
    table = draw_table(500).query("arm != 'C'").assign(group=lambda rows: np.arange(len(rows)) // 3)
    overrides = "learner=s,t,x,dr,r", "data.cluster=group"
    in_fold = plan_trials(table, *overrides)[0].shared_folds == 2
    corrupted = table.assign(y=table["y"] + 100 * in_fold)
    for pair in zip(fit_trials(table, *overrides), fit_trials(corrupted, *overrides), strict=True):
        before, after = map(get_table_arrays, pair)
        assert len(before) == 8
        for name in before:
            assert_array_equal(before[name][in_fold], after[name][in_fold])
            assert name == "e" or (before[name] != after[name])[~in_fold].any()


def test_the_contrasts_share_the_fits_on_the_control_rows():
    first, second = ([row["fit"] for row in fitted.timings] for fitted in fit_trials(draw_table(), "learner=t,dr"))
    assert set(first) - set(second) == {"mu0", "mu0 (crossfit)", "mu0 (first stage)"}
    assert len(first) == len(set(first)) == len(second) + 3


def test_adding_or_reordering_arms_keeps_the_values_and_the_fits_that_predict_no_new_row():
    table = draw_table().assign(group=lambda rows: rows["arm"] + (rows.index // 8).astype(str))
    overrides = "learner=x,r,dr", "metric=dr,r", "data.cluster=group"
    lists = "data.treated=[A,B]", "data.treated=[B,A]", "data.treated=[A,B,C]"
    original, reordered, extended = (
        {
            task.key: task.name
            for plan in plan_trials(table, *overrides, arms)
            for root in plan.get_required_tasks()
            for task in root.iter_tasks()
            if task.fits
        }
        for arms in lists
    )
    assert original == reordered
    shared = sorted(name for key, name in original.items() if key in extended)
    assert shared == sorted(2 * ["m (crossfit)", "m (first stage)", "e (first stage)", "mu1 (first stage)"])
    before, after = (get_table_arrays(fit_trials(table, *overrides, arms)[0]) for arms in lists[::2])
    for name in before:
        assert_allclose(before[name], after[name][table["arm"] != "C"], rtol=1e-12)


def test_shared_folds_are_stratified_by_arm_and_keep_clusters_whole():
    arms = np.repeat([0.0, 1, 2], [100, 50, 10])
    table = Sample(np.zeros((160, 1)), arms, arms)
    assert_array_equal(pd.crosstab(arms, assign_shared_folds(table, 5, 0)), np.repeat([[20], [10], [2]], 5, axis=1))
    clusters = np.arange(160) % 40  # each spans two or three arms
    folds = assign_shared_folds(Sample(table.X, arms, arms, clusters=clusters), 5, 0)
    assert pd.Series(folds).groupby(clusters).nunique().max() == 1
    assert_array_equal(np.bincount(folds[arms == 2]), [2] * 5)
    with pytest.raises(NotApplicable, match="only 10 of 11 folds"):
        assign_shared_folds(table, 11, 0)


@pytest.mark.parametrize("propensity", ["[0.2,0.2,0.4]", "[0.25,0.25,0.5]", "[p,p,p_b]", "[P,0.2,p_b]"])
def test_a_list_of_probabilities_gives_each_contrast_its_propensity(propensity):
    plans = plan_trials(draw_table(), f"data.propensity={propensity}")
    for plan, expected in zip(plans, [1 / 2, 2 / 3], strict=True):
        assert_allclose(plan.trial.validation.sample.propensity, expected)
        assert_allclose(plan.table_nuisances["e"], np.full(len(plan.trial.contrast.table.rows), expected))


def test_one_propensity_means_the_same_as_for_two_arms():
    for overrides in ["data.treated=[A,C]"], ["data.treated=A"], ["data.treated=[A]", "data.propensity=[p,p]"]:
        for plan in plan_trials(draw_table(), "data.propensity=0.5", *overrides):
            assert_allclose(plan.trial.validation.sample.propensity, 0.5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.propensity=0.5"], r"treated=B\): The stated propensity averages 0.5, but 6"),
        (["data.propensity=[0.2,0.4,0.2]"], r"treated=A\): The stated propensity averages 0.667"),
        (["data.propensity=[0.5,0.667]"], "lists 2 values; expected 3"),
        (["data.propensity=[20,20,40]"], "not be in percent"),
        (["data.propensity=[p,p,p_b]", "data.covariates=[x,after]"], r"treated=B\): Covariate 'after' contradicts"),
        (["data.effect=p"], "data.effect holds the effects of one arm"),
        (["data.predictions=p"], "data.predictions holds the effects of one arm"),
        (["split=rct", "data.propensity=[p,p,p_b]"], "cannot use split=rct"),
        (["split=random"], "cannot use a random split"),
        (["data.treated=[A,D]"], "data.treated must be one of these, not 'D'"),
        (["data.treated=[A,a]"], "must be different arms"),
        (["data.treated=[A,A]"], "must be different arms"),
        (["data.treated=[A,none]"], "must be different arms"),
        (["data.treated=[]"], "data.treated is an empty list"),
        (["data.control=null"], "Name the control"),
    ],
)
def test_invalid_combinations_are_refused_before_any_fit(overrides, message):
    table = draw_table().assign(after=lambda rows: (rows["arm"] == "B") & (rows["x2"] > 0))
    with pytest.raises(UserError, match=message):
        check_study(compose_study([*OVERRIDES, *overrides], table=table), ComponentFactory())


def test_contrasts_are_labeled_by_their_arms():
    def list_labels(*overrides):
        return [(item.label, item.joint_label) for item in compose_study(overrides).scenarios]

    assert list_labels("data=hillstrom", "data.arm=[mens,womens]") == [
        ("hillstrom(arm=mens)", "hillstrom"),
        ("hillstrom(arm=womens)", "hillstrom"),
    ]
    assert list_labels("data=hillstrom", "data.arm=[mens,womens],mens")[1:] == [
        ("hillstrom(arm=[mens,womens],contrast=womens)", "hillstrom(arm=[mens,womens])"),
        ("hillstrom(arm=mens)", None),
    ]
