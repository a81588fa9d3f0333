"""Users' names stay text in the figures, the tables and the CSV files."""

import csv
import html
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib.text import Text

import catebench
from catebench.report.blocks import Table, make_text_column
from catebench.report.files import format_latex, format_markdown

NAMES = ["<script>", "$x_1$", "a&b_%", "=1+1", "[1]--,,!`'\"", "*x* _y_ `z`", r"\bye{~^#|", "&amp;", "größe"]
TABLE = Table("$x_1$", "100% a&b", [make_text_column("<b>", NAMES)], "names")


def test_figures_show_names_as_typed(special_names):
    assert {"<script>", "$x_1$", "=1+1", "a&b_%", "_x|*y*", r"[1]--\bye{~^#"} <= special_names.texts


def test_plot_keeps_dollar_signs_as_text_under_the_default_style(special_names):
    figure = special_names.results.plot("data")
    assert {text.get_parse_math() for text in figure.findobj(Text) if text.get_text() == "$x_1$"} == {False}


def test_csv_formulas_are_escaped(special_names):
    with (special_names.results.folder / "views/names.csv").open(encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["$x_1$", "<script>", "'=1+1"]
    names = catebench.load(special_names.results.folder).table("views/names")["name"]
    assert names.tolist() == ["$x_1$", "<script>", "=1+1"]


def test_markdown_renders_names_as_typed():
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(format_markdown(TABLE))
    assert [html.unescape(cell) for cell in re.findall("<td[^>]*>([^<]*)</td>", rendered)] == NAMES


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_compiles_and_prints_names_as_typed(special_names, swept_report, tmp_path):
    tables = [path for report in (special_names, swept_report) for path in report.results.folder.glob("figures/*.tex")]
    body = "".join([format_latex(TABLE), *(path.read_text("utf-8") for path in tables)])
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\\end{{document}}\n", "utf-8")
    compiled = subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], capture_output=True)
    assert compiled.returncode == 0, compiled.stdout[-600:]
    assert b"Overfull" not in compiled.stdout
    assert b"too large" not in compiled.stdout
    printed = subprocess.run(["pdftotext", "paper.pdf", "-"], capture_output=True, text=True, check=True).stdout
    printed = printed.replace(" ", "")  # LaTeX's default font draws an underscore as a rule, which is not text
    assert all(name in printed for name in ("<script>", "$x1$", "a&b%", "=1+1", "[1]--,,!", "&amp;"))


def test_categories_are_shown_as_most_often_typed_and_a_rare_outcome_has_no_band(helpers, tmp_path):
    rng = np.random.RandomState(0)
    rows = pd.DataFrame({"Channel": ["vip app", "WEB ", *["VIP App", "Web"] * 199], "w": rng.randint(0, 2, 400)})
    rows["y"] = rng.rand(400) < 0.1
    roles = ["data.treatment=w", "data.outcome=y", "data.covariates=[Channel]", "learner=t", "metric=r"]
    report = helpers.render_report(helpers.run_study(tmp_path / "study", *roles, data=rows))
    assert {"VIP App", "Web"} <= report.texts
    assert "The mean y in bins of Channel, and each arm" in report.page.read_text("utf-8")


def test_latex_continues_a_long_and_wide_table_without_losing_a_cell():
    cells = {f"scenario{column}" * 3: [f"cell{column}x{row}" for row in range(45)] for column in range(7)}
    columns = [make_text_column(heading, values) for heading, values in cells.items()]
    latex = format_latex(
        Table("Title", "Caption", [make_text_column("Metric", range(45)), *columns], "m", splits_columns=True)
    )
    assert sorted(re.findall(r"cell\d+x\d+", latex)) == sorted(cell for values in cells.values() for cell in values)
    assert latex.count("Metric &") == len(set(re.findall(r"\\label\{.*?\}", latex))) == 6
