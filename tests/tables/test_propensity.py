"""A stated propensity is checked against the treatments, then used as given."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from catebench.data.validation import as_sample
from catebench.errors import UserError
from catebench.nuisances.cross_fitting import NuisanceEstimator


def validate_propensity(w, e, **options):
    return as_sample(np.zeros((len(w), 1)), w, np.zeros(len(w)), propensity=e, **options)[0]


@pytest.mark.parametrize("e", [0.0, 1.0, -0.2, 50.0])
def test_impossible_values(read, frame, e):
    for attempt in (
        lambda: read(frame, propensity=e),
        lambda: read(frame.assign(e=e), propensity="e"),
        lambda: validate_propensity(frame["w"], e),
    ):
        with pytest.raises(UserError, match="strictly between 0 and 1"):
            attempt()


def test_wrong_length(frame):
    with pytest.raises(UserError, match="each of the 200 rows"):
        validate_propensity(frame["w"], [0.5] * 199)


def test_it_refers_to_the_chosen_pair(read, frame):
    table, pair = frame.assign(w=np.arange(200) % 3), {"control": 0, "treated": 2}
    with pytest.raises(UserError, match="averages 0.333, but 49.6%.*two chosen arms"):
        read(table, propensity=1 / 3, **pair)
    assert read(table, propensity=0.5, **pair).sample.propensity.tolist() == [0.5] * 133


def test_the_chance_of_control_is_refused():
    e = np.tile([0.2, 0.8], 200)
    with pytest.raises(UserError, match="not of control"):
        validate_propensity(np.random.RandomState(0).binomial(1, e), 1 - e)


@pytest.mark.parametrize(("intercept", "slope"), [(0, 0.5), (-0.3, 0.5), (-1, 1), (-3, 1)])
def test_flipped_and_percent_propensities_are_refused(intercept, slope):
    rng = np.random.RandomState(0)
    for _ in range(20):
        e = 1 / (1 + np.exp(-intercept - slope * rng.normal(size=1000)))
        w = rng.binomial(1, e)
        validate_propensity(w, e)
        for invalid in (1 - e, 100 * e, (100 * e).clip(max=0.99), e / 100):
            with pytest.raises(UserError, match="propensity"):
                validate_propensity(w, invalid)


@pytest.mark.parametrize("assigned_by_cluster", [False, True])
def test_a_flipped_propensity_is_refused_with_clusters(assigned_by_cluster):
    clusters = np.arange(2000) % 200
    e = np.where(clusters % 2, 0.2, 0.8)
    w = np.random.RandomState(0).binomial(1, e)
    with pytest.raises(UserError, match="not of control"):
        validate_propensity(w[clusters] if assigned_by_cluster else w, 1 - e, clusters=clusters)


@pytest.mark.parametrize("treated_fraction", [0.5, 0.1])
@pytest.mark.parametrize(
    ("model", "draw_count"), [(KNeighborsClassifier(10), 40), (RandomForestClassifier(10, random_state=0), 5)]
)
def test_cross_fitted_estimates_are_accepted(model, draw_count, treated_fraction):
    rng = np.random.RandomState(0)
    for _ in range(draw_count):
        X, w = rng.normal(size=(1000, 4)), rng.binomial(1, treated_fraction, 1000)
        validate_propensity(
            w, cross_val_predict(model, X, w, cv=KFold(3), method="predict_proba")[:, 1].clip(0.001, 0.999)
        )


def test_a_leave_one_out_mean_is_accepted():
    w = np.arange(1000) % 2
    validate_propensity(w, (w.sum() - w) / 999)


def test_noise_on_the_logit_scale_is_accepted():
    rng = np.random.RandomState(0)
    e = 1 / (1 + np.exp(4 - 2 * rng.normal(size=5000)))  # averages 0.07, as an overfitted classifier's does
    validate_propensity(rng.binomial(1, 0.1, 5000), e)


@pytest.mark.parametrize("design", ["few rows", "rare", "whole clusters", "sites"])
def test_chance_alone_is_let_through(design):
    rng = np.random.RandomState(0)
    for _ in range(40):
        clusters = np.repeat(np.arange(12), rng.randint(5, 200, 12))
        w, e, clusters = {
            "few rows": (rng.binomial(1, 0.5, 20), 0.5, None),
            "rare": (rng.binomial(1, 0.02, 150), 0.02, None),
            "whole clusters": (rng.binomial(1, 0.5, 12)[clusters], 0.5, clusters),
            "sites": (rng.binomial(1, rng.uniform(0.1, 0.9, 12)[clusters]), 0.5, clusters),
        }[design]
        if 0 < w.mean() < 1:
            assert validate_propensity(w, e, clusters=clusters).propensity[0] == e


def test_clusters_and_weights_set_the_evidence():
    site = np.arange(1000) // 100
    assert validate_propensity(site < 7, 0.5, clusters=site).get_arm_sizes() == (300, 700)  # 7 heads in 10 tosses
    assert validate_propensity(site < 7, 0.5, weights=np.where(site < 7, 3, 7)).get_arm_sizes() == (300, 700)
    for w, clusters in ((site < 7, None), (np.arange(1000) % 10 < 7, site)):
        with pytest.raises(UserError, match="70.0% of the rows"):
            validate_propensity(w, 0.5, clusters=clusters)


def test_no_propensity_is_fitted_and_scores_use_it(run, frame, on_file, monkeypatch):
    call_target = NuisanceEstimator.call_target

    def reject_propensity_fit(estimator, *arguments, **options):
        assert not estimator.component.traits.is_propensity
        return call_target(estimator, *arguments, **options)

    monkeypatch.setattr(NuisanceEstimator, "call_target", reject_propensity_fit)
    study = [*on_file(frame.assign(model=1.0)), "data.propensity=0.48"]
    results = run(*study, "learner=x,dr,r", "metric=dr,r")
    assert set(results.candidates["status"]) == {"ok"}
    assert results.scores["score"].notna().all()
    w, y = frame["w"], frame["y"]
    score = run(*study, "data.predictions=[model]", "metric=ipw").scores.set_index("candidate")["score"]["model"]
    assert score == pytest.approx(np.mean((w * y / 0.48 - (1 - w) * y / 0.52 - 1) ** 2))
