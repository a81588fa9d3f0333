import io
import os
import subprocess
import sys

import pandas as pd
import pytest
import sklearn
import yaml

import catebench
from catebench.cli import main

EXPECTED_COLUMNS = {
    "candidates": "data seed candidate learner model status reason root_pehe ate true_ate",
    "scores": "data seed candidate metric nuisance score se rank",
    "validity": "data seed metric nuisance rule selected kendall spearman top1 regret relative_regret median_gap "
    "outcome_sd",
    "summary": "data metric nuisance rule trials kendall kendall_low kendall_high spearman top1 top1_low regret "
    "relative_regret scaled_regret scaled_regret_low scaled_regret_high",
    "overall": "metric nuisance rule kendall scaled_regret scaled_regret_high worst_scaled_regret",
}


def test_main_job_prints_summary_and_writes_tables(tmp_path):
    arguments = ["-m", "learner=s,t", "metric=dr,r", "replicates=3", "data.n=600"]
    process = subprocess.run([sys.executable, "-m", "catebench", *arguments], capture_output=True, encoding="utf-8")
    assert (process.returncode, process.stderr) == (0, "")
    for expected in ("Kendall", "Spearman", "Top-1", "Scaled regret", "Root PEHE", "s/forest", "Wrote outputs"):
        assert expected in process.stdout
    assert "did best" in process.stdout or "do not differ significantly" in process.stdout
    assert "\x1b" not in process.stdout
    (directory,) = (path.parent for path in tmp_path.glob("outputs/*/*/study.yaml"))
    tables = {name: pd.read_csv(directory / f"{name}.csv") for name in EXPECTED_COLUMNS}
    for name, columns in EXPECTED_COLUMNS.items():
        assert set(columns.split()) <= set(tables[name].columns)
    assert [len(table) for table in tables.values()] == [3 * 6, 3 * 6 * 2, 3 * 2, 2, 2]
    assert (tables["scores"]["se"] > 0).all()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_progress_bar_is_shown_on_terminal(small):
    import pty

    chunks = []
    leader, follower = pty.openpty()
    arguments = [sys.executable, "-m", "catebench", "--jobs", "0", "--no-report", *small]
    with subprocess.Popen(arguments, stdout=follower, stderr=follower, env=os.environ | {"TERM": "xterm"}):
        os.close(follower)
        try:
            while chunk := os.read(leader, 4096):
                chunks.append(chunk)
        except OSError:  # Linux's end of file on a terminal
            pass
    os.close(leader)
    assert b"Trials" in b"".join(chunks)


def test_sleeping_pill_matches_published_result():
    results = catebench.run(["experiment=sleeping_pills", "nuisance=linear"], jobs=0, cache=None)
    candidates = results.candidates.set_index("learner")
    tolerance = 5e-5 if sklearn.__version__ == "1.9.1" else 5e-3  # other releases grow slightly different forests
    assert candidates.loc[["s", "t"], "root_pehe"].tolist() == pytest.approx([0.0731, 0.1145], abs=tolerance)
    assert candidates.loc[["s", "t"], "ate"].tolist() == pytest.approx([0.5468, 0.5567], abs=tolerance)
    assert candidates["true_ate"].tolist() == pytest.approx([0.5793] * 2, abs=5e-5)


def test_swept_parameters_get_columns(run):
    results = run("data.n=200,300", "learner=t", "model.alpha=1,10", "nuisance.folds=2,3", "metric=r")
    assert results.candidates[["data.n", "model.alpha"]].drop_duplicates().values.tolist() == [
        [200, 1], [200, 10], [300, 1], [300, 10],
    ]  # fmt: skip
    assert results.summary[["data", "nuisance", "data.n", "nuisance.folds"]].values.tolist()[1] == [
        "sleeping_pill(n=200)", "linear(folds=3)", 200, 3,
    ]  # fmt: skip


def test_dry_run_counts_fits_and_writes_nothing(command, small, tmp_path):
    def get_counts():
        status, out, _ = command("--dry-run", *small, "learner=s,t", "metric=dr,r")
        assert status == 0
        return yaml.safe_load(out)

    # A trial fits S once and T twice, and cross-fits mu0, mu1, m and e.
    assert get_counts().items() >= {"trials": 2, "candidates": 2, "selectors": 2, "fits": 14, "cached": 0}.items()
    assert not (tmp_path / "outputs").exists()
    command(*small, "learner=t", "metric=dr", "--no-report")
    assert get_counts()["cached"] == 10


def test_cfg_prints_the_study(command):
    status, out, _ = command("--cfg", "job", "learner=s,t", "data.n=500")
    config = yaml.safe_load(out)
    assert (status, config["sweep"]["learner"]) == (0, ["s", "t"])
    assert config["options"]["data"]["sleeping_pill"] == {"name": "sleeping_pill", "n": 500, "noise": 0.25}


def test_output_directory_with_other_content_is_rejected(command, small, tmp_path):
    study = [*small, "learner=s,t", "--no-report"]
    assert command(*study, "hydra.run.dir=existing")[0] == 0
    (tmp_path / "existing/notes.txt").write_text("keep")
    before = (tmp_path / "existing/scores.csv").read_bytes()
    assert command(*study, "--out", "existing")[0] == 0
    status, _, err = command(*study, "data.noise=2", "--out", "existing")
    assert (status, "different study" in err) == (2, True)
    assert ((tmp_path / "existing/scores.csv").read_bytes(), (tmp_path / "existing/notes.txt").read_text()) == (
        before,
        "keep",
    )

    (tmp_path / "other").mkdir()
    (tmp_path / "other/scores.csv").write_text("existing")
    status, _, err = command(*study, "--out", "other")
    assert (status, "not empty" in err, (tmp_path / "other/scores.csv").read_text()) == (2, True, "existing")


def test_characters_outside_console_encoding_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True))
    assert main(["data=file", "data.treatment=w", "data.outcome='τ'", "data.covariates='é'", "--cfg", "job"]) == 0
    assert rb"\u03c4" in printed.getvalue()
    assert "é".encode("cp1252") in printed.getvalue()
