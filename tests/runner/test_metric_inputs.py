"""The inputs that the runner passes to a metric and its use of the scores, against scikit-learn and closed forms."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import train_test_split

from catebench import data, metrics
from catebench.data.synthetic import generate_nie_wager_d
from catebench.nuisances.cross_fitting import assign_folds
from catebench.seeds import derive_seed

TRIAL = ["data=nie_wager_d", "learner=t", "metric=spy", "replicates=1"]


@pytest.fixture
def metric_inputs():
    """The nuisances that the metric `spy` receives."""
    inputs = {}

    @metrics.register("spy", needs=("m", "e"))
    def record_inputs(effects, sample, nuisances):
        inputs.update(nuisances, sample=sample)
        return effects**2

    return inputs


@pytest.mark.parametrize("protocol", ["in_sample", "train", "crossfit", "pooled"])
def test_each_protocol_fits_on_the_expected_rows(run, metric_inputs, protocol):
    run(*TRIAL, "nuisance.outcome=LinearRegression", f"nuisance.protocol={protocol}")
    table = generate_nie_wager_d(0, n=300).sample
    train, validation = train_test_split(np.arange(300), test_size=0.3, random_state=0)
    folds = assign_folds(metric_inputs["sample"], 5, derive_seed(0, "folds"))
    for fold in range(5):
        other_fold_indices = validation[folds != fold]
        rows = {
            "in_sample": validation,
            "train": train,
            "crossfit": other_fold_indices,
            "pooled": np.r_[other_fold_indices, train],
        }[protocol]
        expected = LinearRegression().fit(table.X[rows], table.y[rows]).predict(table.X[validation[folds == fold]])
        assert_allclose(metric_inputs["m"][folds == fold], expected)


def test_only_an_estimated_propensity_is_clipped(run, metric_inputs):
    @data.register("known_propensity")
    def generate_with_known_propensity(seed, *, n=300):
        draw = generate_nie_wager_d(seed, n=n)
        return replace(draw, sample=replace(draw.sample, propensity=draw.truth.e))

    run(*TRIAL, "nuisance.clip=0.3")
    assert metric_inputs["e"].min() == 0.3
    for override in ("data=known_propensity", "nuisance.propensity=oracle"):
        run(*TRIAL, "nuisance.clip=0.3", override)
        X = metric_inputs["sample"].X
        assert_allclose(metric_inputs["e"], 1 / (1 + np.exp(-X[:, 0]) + np.exp(-X[:, 1])))


def test_ranks_do_not_depend_on_the_metric_direction(run):
    metrics.register("loss")(lambda effects, sample, nuisances: effects**2)
    metrics.register("gain", direction="higher")(lambda effects, sample, nuisances: -(effects**2))
    results = run("learner=s,t,zero", "metric=loss,gain", "replicates=1")
    scores = results.scores.pivot(index="candidate", columns="metric")
    assert scores["rank", "gain"].equals(scores["rank", "loss"])
    assert (scores["score", "gain"] == -scores["score", "loss"]).all()
    assert results.validity["selected"].tolist() == ["zero", "zero"]
