"""Estimating, reporting, trimming and clearing the cache."""

import os
from pathlib import Path

import numpy as np
import pytest

from catebench.config.compose import compose_study
from catebench.runner.cache import PredictionCache
from catebench.runner.run import estimate_workload
from catebench.runner.run_options import RunOptions, format_size, parse_size


def get_total_size(paths):
    return sum(path.stat().st_size for path in paths)


def test_dry_run_estimates_disk_usage(run, small):
    study = ["learner=s,s_interactions,t,x,dr,constant", "metric=r,plugin_s,cfcv,plugin_dr", "nuisance.folds=2"]
    estimate = estimate_workload(compose_study([*small, *study]), RunOptions(cache=Path("cache")))
    directory = run(*study, cache="cache", report=False).folder
    assert estimate.cache_bytes == get_total_size(Path("cache").glob("*/*"))
    long_tables = [directory / f"{name}.csv" for name in ("candidates", "scores", "validity", "timings")]
    assert estimate.table_bytes == pytest.approx(get_total_size(long_tables), rel=0.25)
    assert estimate_workload(compose_study([*small, *study]), RunOptions(cache=Path("cache"))).cache_bytes == 0


def test_command_reports_trims_and_clears_cache(command, small):
    study = [*small, "learner=s,t", "metric=r", "--no-report", "--cache", "fits"]
    assert "exceeds --cache-limit" in command(*study, "--dry-run", "--cache-limit", "20kB")[1]
    out = command(*study)[1]
    assert f"Cache: {get_total_size(Path('fits').glob('*/*')) / 1000:.3g} kB in fits" in out
    assert "after deleting" in command(*study, "--cache-limit", "20kB")[1]
    assert 0 < get_total_size(Path("fits").glob("*/*")) <= 20_000
    assert command(*study, "--clear-cache")[0] == 2
    assert command("--cache", "fits", "--clear-cache")[0] == 0
    assert not list(Path("fits").glob("*/*"))


def test_trim_evicts_least_recently_used(tmp_path):
    cache, keys = PredictionCache(tmp_path), [letter * 64 for letter in "abc"]
    for mtime, key in enumerate(keys):
        cache.put(key, np.zeros(1000))
        os.utime(next(tmp_path.glob(f"*/{key}*")), (mtime, mtime))
    cache.get(keys[0])
    assert cache.trim(17_000).entry_count == 2
    assert [key in cache for key in keys] == [True, False, True]


def test_trim_deletes_only_cache_files(tmp_path):
    cache, key = PredictionCache(tmp_path / "cache"), "ab" * 32
    cache.put(key, np.zeros(9))
    names = ["notes.txt", "ab/ride.fit", f"ab/{key}.fit.bak", f"{key}.fit", f"cd/{key}.fit", f"user/ab/{key}.fit"]
    names += ["ab/.draft.partial", f"ab/.{'1' * 32}.partial", f"../other/{'ef' * 32}.fit"]
    user_files, stale_partial = [cache.directory / name for name in names], cache.directory / f"ab/.{'0' * 32}.partial"
    for path in (*user_files, stale_partial):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
        if "1111" not in path.name:  # that file is another study's write in progress
            os.utime(path, (0, 0))
    if os.name == "posix":
        (cache.directory / "ef").symlink_to(tmp_path / "other")
    assert cache.trim(0).entry_count == 0
    assert (key in cache, stale_partial.exists()) == (False, False)
    assert all(path.exists() for path in user_files)


def test_parse_and_format_size():
    assert [parse_size(size) for size in ("0B", "1.5 kb", "500MB", "2TB")] == [0, 1500, 5e8, 2e12]
    assert [format_size(size) for size in (0, 999, 999_600, 12_345_678)] == ["0 B", "999 B", "1 MB", "12.3 MB"]
