import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import catebench
from catebench import UserError
from catebench.learners import TLearner

ROLES = ["data.treatment=w", "data.outcome=y", "data.covariates=[x,region]", "data.n=null"]
FAST_OPTIONS = {"nuisance": "linear", "replicates": 1, "jobs": 0}


def make_trial(seed=0, row_count=1200, heterogeneity=1.0):
    rng = np.random.RandomState(seed)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "region": rng.choice(["north", "south"], row_count)})
    table["w"] = rng.binomial(1, 0.5, row_count)
    effect = 0.5 + heterogeneity * table["x"]
    return table.assign(y=table["x"] + table["w"] * effect + rng.normal(size=row_count)), effect


def test_compare_selects_true_effect_and_writes_nothing(tmp_path):
    table, effect = make_trial()
    predictions = pd.DataFrame({"=truth": effect, "flat": 0.5, "[red]backwards": -effect})
    before, state = table.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    results = catebench.compare(
        predictions, table[["x", "region"]], table["w"], table["y"], propensity=0.5, **FAST_OPTIONS
    )
    assert results.verdict.query("metric == 'dr'")["could_be_best"].tolist() == [True, False, False]
    assert results.claims[["beats_constant", "heterogeneity", "told_apart"]].all(axis=None)
    for expected in (
        "Recommended: =truth.",
        "[red]backwards",
        "beats the best constant",
        "held out",
        "stated propensity",
    ):
        assert expected in repr(results)
    assert table.equals(before)
    assert np.array_equal(state, np.random.get_state()[1])  # noqa: NPY002
    assert list(tmp_path.iterdir()) == []


def test_randomized_ate_matches_difference_in_means():
    rng = np.random.RandomState(1)
    w = rng.binomial(1, 0.5, 3000)
    y = 2 * w + rng.normal(size=3000)
    diagnostics = catebench.compare(
        np.ones(3000), rng.normal(size=(3000, 1)), w, y, propensity=0.5, **FAST_OPTIONS
    ).diagnostics
    expected = stats.ttest_ind(y[w == 1], y[w == 0]).confidence_interval()
    assert diagnostics.loc[0, ["ate_low", "ate_high"]].tolist() == pytest.approx(expected, abs=0.005)
    assert diagnostics.loc[0, ["control", "treated"]].tolist() == [3000 - w.sum(), w.sum()]


def test_clipped_propensities_are_counted():
    x = np.repeat([-1.0, 0, 0, 1], 200)
    w = np.where(x == 0, np.arange(800) % 2, x > 0)
    results = catebench.compare(x, x[:, None], w, np.random.RandomState(0).normal(size=800), **FAST_OPTIONS)
    assert "400 of 800 clipped" in repr(results)
    assert "no hidden confounding" in repr(results)


def test_shared_extrapolation_error_gives_no_false_positive():
    """The true effect is zero, but linear fits to a quadratic outcome differ between the arms."""
    false_positive_count = 0
    for seed in range(15):
        rng = np.random.RandomState(seed)
        X = rng.normal(size=(800, 1))
        e = special.expit(4 * X[:, 0])
        w, y = rng.binomial(1, e), X[:, 0] ** 2 + rng.normal(size=800)
        effects = TLearner("linear").fit(X[:400], w[:400], y[:400]).predict(X[400:])
        claim = catebench.compare(
            effects, X[400:], w[400:], y[400:], propensity=e[400:], metrics=["dr"], **FAST_OPTIONS
        ).claims
        false_positive_count += claim["heterogeneity"].iloc[0] or claim["beats_treating_all_by"].notna().iloc[0]
    assert false_positive_count <= 3


@pytest.mark.parametrize("seed", range(3))
def test_predictions_on_their_own_training_rows_do_not_beat_a_constant(seed):
    table, _ = make_trial(seed, heterogeneity=0)
    X = np.column_stack([table["x"], np.random.RandomState(seed + 9).normal(size=(len(table), 4))])
    in_sample = TLearner().fit(X, table["w"], table["y"]).predict(X)
    results = catebench.compare(
        {"in_sample": in_sample, "flat": np.full(len(X), 0.5)}, X, table["w"], table["y"], **FAST_OPTIONS
    )
    assert results.verdict.query("metric == 'dr' and candidate == 'in_sample'")["gain"].item() > 0
    assert (results.claims["leader"].iloc[0], results.claims["beats_constant"].any()) == ("flat", False)
    assert "own training rows" in repr(results)


def test_compare_rejects_misaligned_missing_and_miscoded_input():
    table, effect = make_trial(row_count=200)
    X, w, y = table[["x"]], table["w"], table["y"]
    with pytest.raises(UserError, match="different indexes"):
        catebench.compare(effect[::-1], X, w, y, **FAST_OPTIONS)
    with pytest.raises(UserError, match="'incomplete'.* 20 missing"):
        catebench.compare({"incomplete": effect.mask(effect.index < 20)}, X, w, y, **FAST_OPTIONS)
    with pytest.raises(UserError, match="control"):
        catebench.compare(effect, X, w + 1, y, **FAST_OPTIONS)
    plain, coded = (catebench.compare(effect, X, w + shift, y, control=shift, **FAST_OPTIONS) for shift in (0, 1))
    assert plain.verdict.equals(coded.verdict)


def test_only_valid_losses_get_intervals(run):
    results = run(
        *ROLES, "learner=s,t", "metric=dr,plugin_t", "nuisance.protocol=crossfit,in_sample", data=make_trial()[0]
    )
    with_intervals = results.verdict.dropna(subset="gap_low")[["metric", "nuisance"]].drop_duplicates()
    assert with_intervals.values.tolist() == [["dr", "linear(protocol=crossfit)"]]
    assert results.verdict["rank"].notna().all()
    assert results.summary.empty
    assert "cannot be said" in repr(run(*ROLES, "learner=s,t", "metric=plugin_t", data=make_trial()[0]))


def test_verdict_requires_single_table(run):
    study = ["data=acic2016", "learner=s,t", "metric=r"]
    assert run(*study).verdict.empty
    assert run(*study, "data.instance=4").verdict["candidate"].tolist() == ["s/linear", "t/linear"]


def test_refit_uses_all_rows_and_predicts_new_ones(run):
    (table, _), (new, effect) = make_trial(), make_trial(seed=1)
    results = catebench.load(run(*ROLES, "learner=s,t", data=table).folder)
    fitted = pickle.loads(pickle.dumps(results.refit(table)))
    assert fitted.weights == {"t/linear": 1.0}
    expected = TLearner("linear").fit(table[["x", "region"]], table["w"], table["y"]).predict(new)
    assert fitted.predict(new[["region", "x"]]) == pytest.approx(expected)
    assert np.abs(expected - effect).mean() < 0.15
    assert np.ptp(results.refit(table, candidate="s/linear").predict(new)) < 1e-9
    with pytest.raises(UserError, match="not those of the original"):
        results.refit(new)


def test_refit_ensemble_from_file(run):
    table, _ = make_trial()
    table.to_csv("trial.csv", index=False)
    results = run("data=file", "data.path=trial.csv", *ROLES, "learner=s,t", "rule=best,average")
    predictions = [results.refit("trial.csv", candidate=name).predict(table) for name in ("s/linear", "t/linear")]
    assert results.refit("trial.csv", rule="average").predict("trial.csv") == pytest.approx(
        np.mean(predictions, axis=0)
    )


def test_ate_uses_all_rows_under_random_splits(run):
    table, effect = make_trial()
    assert "rests on" not in repr(run(*ROLES, "learner=t", "metric=dr", "split=random", "replicates=1", data=table))
    assert "rests on" not in repr(catebench.compare(effect, table[["x"]], table["w"], table["y"], **FAST_OPTIONS))


def test_compare_cannot_refit():
    table, effect = make_trial(row_count=200)
    arrays = table[["x"]], table["w"], table["y"]
    with pytest.raises(UserError, match="no model here to refit"):
        catebench.compare(effect, *arrays, **FAST_OPTIONS).refit(table)


def test_numeric_candidate_name_remains_string():
    table, effect = make_trial(row_count=300)
    arrays = table[["x"]], table["w"], table["y"]
    results = catebench.compare({"007": effect}, *arrays, metrics=["dr", "recommended"], **FAST_OPTIONS)
    assert "Recommended: 007." in repr(results)
