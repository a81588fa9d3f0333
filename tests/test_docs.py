"""Run the documentation's examples, and check its links."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from catebench.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)


def parse_commands(block):
    return [shlex.split(line, comments=True)[1:] for line in block.replace("\\\n", " ").splitlines()]


def write_hillstrom_stand_in():
    """The men's e-mail raises visits by 0.3, and the women's by 0.3 where womens is 1."""
    rng, row_count = np.random.default_rng(0), 3000
    levels = {"zip_code": ["Rural", "Urban"], "channel": ["Web", "Phone"], "recency": range(1, 13)}
    levels |= {"history": range(30, 900), "mens": [0, 1], "womens": [0, 1], "newbie": [0, 1]}
    levels |= {"segment": ["No E-Mail", "Mens E-Mail", "Womens E-Mail"]}
    table = pd.DataFrame({name: rng.choice(values, row_count) for name, values in levels.items()})
    responds = (table["segment"] == "Mens E-Mail") | (table["segment"] == "Womens E-Mail") & (table["womens"] == 1)
    table.assign(visit=rng.binomial(1, 0.1 + 0.3 * responds)).to_csv("hillstrom.csv", index=False)


def test_tutorial_examples_run(capsys):
    write_hillstrom_stand_in()
    namespace, outputs = {}, []
    for language, block in read_code_blocks("tutorial.md"):
        if block.startswith("curl"):
            assert block.split()[-1] in (ROOT / "catebench/data/published_files.csv").read_text("utf-8")
        elif language == "python":
            exec(block, namespace)
        elif language == "sh":
            (arguments,) = parse_commands(block)
            if arguments[0].startswith("data="):
                arguments[:0] = ["learner=t", "model=linear", "nuisance=linear", "metric=dr"]
            assert main(arguments if "--predict" in arguments else [*arguments, "--jobs", "0", "--no-report"]) == 0
            outputs.append(capsys.readouterr().out)
    study, flat_cost, decision, _, smoking = outputs
    assert "set policy.direction=maximize" in study
    assert "The effect of 'Womens E-Mail' on visit varies with womens." in study
    assert "Give every row 'Mens E-Mail'." in flat_cost
    assert "(0 fits, " in decision
    assert "qsmk = 1 raises wt82_71 by 3." in smoking
    scored = pd.read_csv("scored.csv")
    assert scored["recommended_arm"].tolist() == list(namespace["arms"])
    assert scored[["effect_Mens E-Mail", "effect_Womens E-Mail"]].to_numpy() == pytest.approx(namespace["effects"])
    assert (scored.loc[scored["womens"] == 0, "recommended_arm"] == "Mens E-Mail").mean() > 0.9


def test_python_examples_run():
    namespace = {}
    for _, block in read_code_blocks("python.md"):
        exec(block, namespace)
    assert namespace["model"].predict([[30], [70]]) == pytest.approx([1.5, 3.5], abs=0.3)
    assert namespace["verdict"].claims["leader"].iloc[0] in ("T-learner", "by age")


def test_configuration_examples_run(command):
    for language, block in read_code_blocks("configuration.md"):
        if language == "yaml":
            path = Path(re.match(r"# (\S+\.yaml)", block)[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        else:
            assert all(command(*arguments, "--cfg", "job")[0] == 0 for arguments in parse_commands(block))
    status, out, _ = command("--config-dir", "DIR", "experiment=mine", "replicates=1", "--dry-run")
    assert (status, "trials: 8" in out, "candidates: 20" in out) == (0, True, True)
    assert command("--config-dir", "DIR", "model=coarse_forest", "--cfg", "job")[0] == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
