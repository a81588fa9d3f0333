"""Validation outcomes and the truth do not leak into fits or scores."""

import io
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

from catebench import data, metrics
from catebench.config.compose import compose_study
from catebench.data.splitting import Split, split_draw
from catebench.data.synthetic import generate_nie_wager_d
from catebench.errors import UserError
from catebench.models.model import build_model
from catebench.nuisances.cross_fitting import NuisanceSettings
from catebench.runner.components import ComponentFactory
from catebench.runner.preflight import plan_trial
from catebench.types import Draw, Truth

STUDY = ["learner=s,t,x,dr,r", "metric=dr,r,plugin_t", "replicates=1"]


def register_modified_data(name, modify_draw):
    @data.register(name)
    def generate_data(seed, *, n=300):
        return modify_draw(generate_nie_wager_d(seed, n=n), seed)

    return f"data={name}"


def test_learners_do_not_depend_on_validation_outcomes_or_treatments(run):
    def corrupt_validation_rows(draw, seed):
        validation = np.random.RandomState(seed).permutation(300)[:90]
        w, y = draw.sample.w.copy(), draw.sample.y.copy()
        w[validation], y[validation] = 1 - w[validation], 1000.0
        return replace(draw, sample=replace(draw.sample, w=w, y=y))

    original, corrupted = (
        run(*STUDY, "data=nie_wager_d"),
        run(*STUDY, register_modified_data("corrupted_rows", corrupt_validation_rows)),
    )
    assert original.candidates["root_pehe"].equals(corrupted.candidates["root_pehe"])
    assert (original.scores["score"] != corrupted.scores["score"]).all()


def test_scores_do_not_depend_on_the_truth(run):
    def corrupt_truth(draw, seed):
        return replace(draw, truth=Truth.from_arms(draw.truth.mu1, -draw.truth.mu0, 1 - draw.truth.e))

    original = run(*STUDY, "data=nie_wager_d", "split.n_test=0")
    corrupted = run(*STUDY, register_modified_data("corrupted_truth", corrupt_truth), "split.n_test=0")
    assert original.scores["score"].equals(corrupted.scores["score"])
    assert (original.candidates["root_pehe"] != corrupted.candidates["root_pehe"]).all()


def test_no_task_references_the_truth(small):
    class TruthRejectingPickler(cloudpickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, Truth | Draw)

    study = compose_study([*small, *STUDY])
    tasks = list(plan_trial(study, study.scenarios[0], 0, ComponentFactory()).get_required_tasks())
    assert len(tasks) == 4 + 5
    TruthRejectingPickler(io.BytesIO()).dump(tasks)


def test_only_an_oracle_metric_may_take_a_truth_argument(run):
    metrics.register("uses_truth")(lambda effects, sample, nuisances, truth: (effects - truth.effect) ** 2)
    with pytest.raises(UserError, match="oracle=True"):
        run("metric=uses_truth")


@pytest.mark.parametrize("protocol", ["crossfit", "pooled", "train"])
@pytest.mark.parametrize(("model", "target"), [("linear", "m"), ("boosting", "mu1"), ("stack", "m")])
def test_a_rows_outcome_does_not_affect_its_own_nuisance(protocol, model, target):
    trial = split_draw(generate_nie_wager_d(0, n=400), Split(n_test=0), 0)
    sample = trial.validation.sample
    row_index = int(sample.w.argmax())
    perturbed = replace(sample, y=sample.y + 1000 * (np.arange(len(sample)) == row_index))
    estimator = NuisanceSettings(build_model(model), None, folds=3).build_estimator(target)
    before, after = (estimator.estimate_values(rows, protocol, 0, trial.train.sample) for rows in (sample, perturbed))
    assert before[row_index] == after[row_index]
    assert (protocol == "train") == np.array_equal(before, after)


def test_with_true_nuisances_differences_in_dr_loss_converge_to_differences_in_pehe(run):
    def compute_max_error(n):
        study = ["data=nie_wager_d", "learner=s,t", "metric=dr", "nuisance=oracle", "replicates=4", f"data.n={n}"]
        results = run(*study, "split.n_test=50000", "split.validation=0.9")
        pehe = results.candidates.pivot(index="seed", columns="learner", values="root_pehe") ** 2
        loss = results.scores.pivot(index="seed", columns="candidate", values="score")
        assert (pehe["s"] - pehe["t"]).min() > 0.3
        return ((loss["s/linear"] - loss["t/linear"]) - (pehe["s"] - pehe["t"])).abs().max()

    assert compute_max_error(200_000) < 0.06 < compute_max_error(1_000)
