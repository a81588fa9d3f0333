"""Corrupt cache entries, a shared cache, and full or unwritable disks."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import catebench

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits and permissions")


def make_file_size_limit(size):
    """Return code that makes writes beyond ``size`` bytes fail as on a full disk, even for root."""
    return f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


def test_corrupt_entries_are_recomputed(faults):
    faults.run_study(cache="outputs/cache")
    entries = sorted(Path("outputs/cache").glob("*/*"))
    intact = [entry.read_bytes() for entry in entries]
    flipped = intact[2][:500] + bytes([intact[2][500] ^ 1]) + intact[2][501:]
    for entry, content in zip(entries, [b"", intact[1][:-1], flipped, intact[4]], strict=False):
        entry.write_bytes(content)
    assert faults.wait_for_exit(faults.start_command("--jobs", "1", "--out", "study")) == (0, "")
    assert faults.read_tables("study") == faults.expected
    assert (~catebench.load("study").table("timings")["cached"]).sum() == 4
    assert [entry.read_bytes() for entry in entries] == intact


def test_concurrent_studies_share_cache_while_one_empties_it(faults):
    faults.enable_fault("hang after", 1)
    first = faults.start_command("--jobs", "0", "--out", "first", "--cache-limit", "0B")
    second = faults.start_command("--jobs", "0", "--out", "second")
    faults.wait_for_hung_workers(2)
    faults.clear_faults()
    assert faults.wait_for_exit(first) == faults.wait_for_exit(second) == (0, "")
    assert faults.read_tables("first") == faults.read_tables("second") == faults.expected


@posix_only
def test_full_cache_disk_is_reported_and_resumable(faults):
    large_test_split = "split.n_test=5000"  # so that the candidates' entries are too large, and the nuisances' are not
    status, stderr = faults.wait_for_exit(
        faults.start_command(large_test_split, "--jobs", "1", "--out", "study", setup_code=make_file_size_limit(20_000))
    )
    assert (status, stderr.count("\n")) == (2, 0)
    assert "Cannot write to the cache outputs/cache: File too large. Free some space" in stderr
    assert {path.suffix for path in Path("outputs/cache").glob("*/*")} == {".fit"}
    resumed = faults.run_study(large_test_split, out="study", cache="outputs/cache")
    assert resumed.table("timings")["cached"].any()
    assert faults.read_tables("study") == faults.read_tables(faults.run_study(large_test_split).folder)


@posix_only
def test_full_disk_leaves_previous_output_intact(faults):
    faults.run_study(out="study", cache="outputs/cache")
    before = {path: path.read_bytes() for path in Path("study").rglob("*.*")}
    largest = max(len(content) for content in faults.expected.values())
    assert largest > len(before[Path("study/study.yaml")])
    status, stderr = faults.wait_for_exit(
        faults.start_command("--jobs", "0", "--out", "study", setup_code=make_file_size_limit(largest - 1))
    )
    assert status == 2
    assert stderr.startswith("catebench: Cannot write to study: File too large. Free some space")
    assert {path: path.read_bytes() for path in Path("study").rglob("*.*")} == before


@posix_only
@pytest.mark.parametrize("flag", ["--out", "--cache"])
def test_unwritable_directory_is_reported_before_any_fit(faults, flag):
    # Root may write anywhere, so the command drops that capability.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    if prefix and (not shutil.which("setpriv") or faults.wait_for_exit(faults.spawn_process([*prefix, "true"]))[0]):
        pytest.skip("needs an ordinary user, or setpriv")
    Path("read_only").mkdir(0o555)
    status, stderr = faults.wait_for_exit(faults.start_command("--jobs", "0", flag, "read_only", prefix=prefix))
    assert (status, faults.pop_fit_count()) == (2, 0)
    assert "read_only: Permission denied" in stderr
    assert flag in stderr


@pytest.mark.parametrize("flag", ["--out", "--cache"])
def test_file_given_as_directory_is_rejected(command, small, flag):
    Path("existing").write_text("user data")
    status, _, stderr = command(*small, flag, "existing")
    assert (status, "Cannot write to" in stderr, Path("existing").read_text()) == (2, True, "user data")


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_stdout_leaves_a_complete_directory(faults, small, unbuffered):
    arguments = [sys.executable, "-m", "catebench", *small, "learner=s", "metric=r", "--jobs", "0", "--out", "study"]
    process = faults.spawn_process(arguments, env=os.environ | {"PYTHONUNBUFFERED": unbuffered})
    process.stdout.close()
    assert faults.wait_for_exit(process) == (0, "")
    assert Path("study/report.html").is_file()
    assert len(catebench.load("study").candidates) == 2


def test_concurrent_identical_studies_share_an_output_directory(faults):
    faults.enable_fault("hang after", 0)
    processes = [faults.start_command("--jobs", "0", "--no-cache", "--out", "study") for _ in range(2)]
    faults.wait_for_hung_workers(2)
    faults.clear_faults()
    assert [faults.wait_for_exit(process) for process in processes] == [(0, "")] * 2
    assert faults.read_tables(catebench.load("study").folder) == faults.expected


@posix_only
@pytest.mark.parametrize(("cache", "expected_mode"), [("new", 0o700), ("existing", 0o777)])
def test_cache_is_owner_only(run, cache, expected_mode):
    previous_umask = os.umask(0)
    try:
        Path("existing").mkdir()
        run("learner=s", "metric=r", cache=cache)
        for path in Path(cache).glob("*/*"):  # the modes of release 0.1
            path.chmod(0o644)
            path.parent.chmod(0o755)
        run("learner=s,t", "metric=r", cache=cache)
    finally:
        os.umask(previous_umask)
    assert Path(cache).stat().st_mode & 0o777 == expected_mode
    assert {path.stat().st_mode & 0o777 for path in Path(cache).rglob("*")} == {0o700, 0o600}
