"""``metric.learner`` takes any learner option."""

import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from catebench import UserError
from catebench.registry import learners

STUDY = ["learner=zero,t", "metric=plugin_r", "replicates=1", "nuisance.folds=2"]
PLUGIN = """
import numpy as np

from catebench import learners


@learners.register("fixed")
class FixedLearner:
    def __init__(self, effect: float = 2.0):
        self.effect = effect

    def fit(self, X, w, y):
        pass

    def predict(self, X):
        return np.full(len(X), self.effect)
"""


@pytest.fixture
def plugin():
    Path("fixed_plugin.py").write_text(PLUGIN)
    Path("conf/learner").mkdir(parents=True)
    yield "fixed_plugin"
    sys.modules.pop("fixed_plugin", None)


def get_zero_scores(results):
    """Return the scores of the candidate ``zero``: the mean squared effect of each plugged-in learner."""
    assert results.failures.empty
    return results.scores.query("candidate == 'zero'")["score"].tolist()


def test_option_parameters_reach_the_fit_the_cache_key_and_the_rerun(run, command, plugin):
    options = {"plugins": plugin, "config_dir": "conf", "cache": "cache"}
    for effect in (3, 4):
        Path("conf/learner/mine.yaml").write_text(f"name: fixed\neffect: {effect}\n")
        results = run(*STUDY, "metric.learner=fixed,mine", **options)
        assert get_zero_scores(results) == pytest.approx([4, effect**2])
    assert "learner/fixed" in results.record["plugins"]
    assert command("--rerun", results.folder, "--plugin", plugin, "--no-cache", "--out", "rerun")[0] == 0
    assert Path("rerun/scores.csv").read_bytes() == (results.folder / "scores.csv").read_bytes()


def test_the_cache_key_covers_the_source(run, plugin):
    assert get_zero_scores(run(*STUDY, "metric.learner=fixed", plugins=plugin, cache="cache")) == pytest.approx([4])
    Path("fixed_plugin.py").write_text(PLUGIN.replace("self.effect)", "self.effect + 1)"))
    del sys.modules[plugin], learners._components["fixed"]
    assert get_zero_scores(run(*STUDY, "metric.learner=fixed", plugins=plugin, cache="cache")) == pytest.approx([9])


def test_a_plain_learner_gets_the_outcome_model_of_the_nuisance_option(run):
    @learners.register("plain_t")
    class PlainTLearner:
        uses_model = True

        def __init__(self, model):
            self.model = model

        def fit(self, X, w, y):
            self.arms = [clone(self.model).fit(X[w == arm], y[w == arm]) for arm in (0, 1)]

        def predict(self, X):
            return self.arms[1].predict(X) - self.arms[0].predict(X)

    plain_score, built_in_score = get_zero_scores(run(*STUDY, "metric.learner=plain_t,t", "model=tree"))
    assert plain_score == pytest.approx(built_in_score, rel=0.01)


def test_an_adapter_option_is_plugged_in(run):
    pytest.importorskip("econml")
    assert np.isfinite(get_zero_scores(run(*STUDY, "data.n=600", "metric.learner=causal_forest"))).all()


@pytest.mark.parametrize(
    ("option", "message"),
    [("causal_forrest", "metric.learner: Unknown learner.*causal_forest"), ("several", "metric.learner: .* is a grid")],
)
def test_an_invalid_option_is_refused(run, plugin, option, message):
    Path("conf/learner/several.yaml").write_text("name: fixed\ngrid: {effect: [1, 2]}\n")
    with pytest.raises(UserError, match=message):
        run(*STUDY, f"metric.learner={option}", plugins=plugin, config_dir="conf")
