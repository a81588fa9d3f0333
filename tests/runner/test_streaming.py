"""A trial's arrays are released once it is scored, without waiting for the garbage collector."""

import gc
import weakref

import pytest

from catebench.runner import preflight, scheduler


@pytest.mark.parametrize(("jobs", "bytes_per_slot", "max_live_trials"), [(0, 10**8, 2), (1, 10**8, 9), (1, 1000, 1)])
def test_the_number_of_trials_in_memory_is_bounded(run, monkeypatch, jobs, bytes_per_slot, max_live_trials):
    references, live_counts, make_trial = [], [], preflight.make_trial

    def track_trial(*arguments):
        live_counts.append(sum(reference() is not None for reference in references))
        trial = make_trial(*arguments)
        references.append(weakref.ref(trial.train.sample.X.base))
        return trial

    monkeypatch.setattr(preflight, "make_trial", track_trial)
    monkeypatch.setattr(scheduler, "_MAX_BYTES_PER_SLOT", bytes_per_slot)
    gc.disable()
    try:
        run("replicates=20", "learner=t,x", "metric=r", "nuisance.folds=2", jobs=jobs, report=False)
    finally:
        gc.enable()
    assert len(live_counts) > 20
    assert max(live_counts) <= max_live_trials
