"""Each distinct fit happens once, and a cached one is never stale."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import catebench
from catebench.config.options import BUILT_IN_DIRECTORY
from catebench.models import fitting
from catebench.runner.cache import PredictionCache


@pytest.fixture
def pop_fit_count(monkeypatch):
    """A function that returns the number of base-model fits since its last call."""
    calls, fit = [], fitting.fit_weighted
    monkeypatch.setattr(fitting, "fit_weighted", lambda *arguments: calls.append(1) or fit(*arguments))

    def pop_count():
        count = len(calls)
        calls.clear()
        return count

    return pop_count


def test_fits_are_shared_within_a_study(run, pop_fit_count):
    run("replicates=1", "learner=s,t,x,dr,r", "metric=dr,r,plugin_t", "model.alpha=1,10")
    fits_per_model = 1 + 2 + 2 + 1 + 1  # S; T; X on top of T; DR's and R's final regressions
    cross_fits = 5 * 4  # mu0, mu1, m and e
    assert (
        pop_fit_count() == 2 * fits_per_model + 1 + cross_fits + cross_fits
    )  # with X's propensity, the first stage, the metrics


def test_fits_are_reused_across_studies(run, pop_fit_count):
    study = ["replicates=1", "learner=t", "metric=dr"]
    run(*study, cache="cache")
    assert pop_fit_count() == 2 + 15
    run(*study, "metric=dr,plugin_t", "nuisance.clip=0.02,0.2", cache="cache")
    assert pop_fit_count() == 0
    run(*study, "learner=x", "metric=r", cache="cache")
    assert pop_fit_count() == 2 + 1 + 5  # X's own two and its propensity, and m


@pytest.mark.parametrize(
    "override",
    [
        "model.alpha=1000",
        "data.noise=0.3",
        "data.n=301",
        "seed=1",
        "split.validation=0.4",
        "split.n_test=201",
        "first_stage.folds=3",
        "first_stage.clip=0.3",
        "first_stage.propensity=oracle",
        "nuisance.folds=3",
        "nuisance.protocol=pooled",
        "nuisance.protocol=train",
        "nuisance.protocol=in_sample",
        "nuisance.outcome=forest",
    ],
)
def test_a_changed_parameter_invalidates_the_cache(run, override):
    study = ["replicates=1", "learner=t,x,dr", "metric=r"]
    before, warm, cold = run(*study, cache="cache"), run(*study, override, cache="cache"), run(*study, override)
    assert warm.candidates.equals(cold.candidates)
    assert warm.scores.equals(cold.scores)
    assert not (
        warm.candidates["root_pehe"].equals(before.candidates["root_pehe"]) and warm.scores.equals(before.scores)
    )


def test_edited_source_invalidates_the_cache(tmp_path, small):
    package_copy = tmp_path / "catebench"  # `python -m` finds this copy first
    shutil.copytree(Path(catebench.__file__).parent, package_copy, ignore=shutil.ignore_patterns("conf", "*.gz"))
    shutil.copytree(BUILT_IN_DIRECTORY, package_copy / "conf")

    def estimate_ate_after_edit(name, old, new):
        source = (package_copy / name).read_text("utf-8")
        assert old in source
        (package_copy / name).write_text(source.replace(old, new), "utf-8")
        output_directory = f"after-{Path(name).stem}"
        arguments = [*small, "replicates=1", "learner=dr", "--jobs", "0", "--no-report", "--out", output_directory]
        subprocess.run([sys.executable, "-B", "-m", "catebench", *arguments], check=True, capture_output=True)
        return catebench.load(output_directory).candidates["ate"].item()

    original = estimate_ate_after_edit("seeds.py", "", "")
    component = estimate_ate_after_edit("learners/metalearners.py", "return pseudo.doubly", "return 10 + pseudo.doubly")
    routine = estimate_ate_after_edit(
        "models/fitting.py", "if self.probability else predictions", "if self.probability else 0 * predictions"
    )
    assert (component, routine) == (pytest.approx(original + 10), 0)


def test_a_corrupt_cache_entry_is_a_miss(tmp_path):
    cache = PredictionCache(tmp_path)
    cache.put("abc", np.arange(50.0))
    cache.put("abd", np.ones(50))
    entry, other = sorted(tmp_path.glob("*/*"))
    intact = entry.read_bytes()
    assert cache.get("abc").tolist() == list(range(50))
    for corrupt in (b"", intact[:200], intact[:200] + b"\x07" + intact[201:], other.read_bytes()):
        entry.write_bytes(corrupt)
        assert cache.get("abc") is None
