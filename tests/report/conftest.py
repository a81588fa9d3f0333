import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox

import catebench
from catebench.evaluation.leaderboard import add_derived_tables
from catebench.evaluation.oracle import get_objectives
from catebench.evaluation.summary import summarize_validity

FAST_OVERRIDES = ["data.n=300", "split.n_test=200", "nuisance=linear", "first_stage=linear"]


@dataclass
class RenderedReport:
    """A report, with the texts of its figures and their layout errors."""

    results: catebench.Results
    texts: set[str] = field(default_factory=set)
    layout_errors: list[str] = field(default_factory=list)

    @property
    def page(self):
        return self.results.folder / "report.html"

    @property
    def figures(self):
        return {path.stem for path in (self.results.folder / "figures").glob("*.pdf")}

    def inspect_layout(self, figure):
        renderer, texts = figure.canvas.get_renderer(), []
        with pytest.MonkeyPatch.context() as patch:  # the texts that are rendered, excluding ticks out of range
            patch.setattr(Text, "draw", lambda text, _: texts.append(text) if text.get_visible() else None)
            figure.draw(renderer)
        boxes = [(text.get_text(), text.get_window_extent(renderer).padded(-2)) for text in texts if text.get_text()]
        self.texts |= {text for text, _ in boxes}
        self.layout_errors += [
            f"{a!r} overlaps {b!r}"
            for (a, first_box), (b, second_box) in itertools.combinations(boxes, 2)
            if first_box.overlaps(second_box)
        ]
        self.layout_errors += [
            f"{text!r} is cut off" for text, box in boxes if Bbox.union([box, figure.bbox]).bounds != figure.bbox.bounds
        ]
        for legend, axes in itertools.product(figure.legends, figure.axes):
            if legend.get_window_extent(renderer).overlaps(axes.bbox):
                self.layout_errors.append(f"The legend covers {axes.get_title()!r}")


def render_report(results, **options):
    report, savefig = RenderedReport(results), Figure.savefig

    def inspect_and_save(figure, *arguments, **keywords):
        report.inspect_layout(figure)
        savefig(figure, *arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", inspect_and_save)
        results.report(**options)
    return report


def run_study(directory, *overrides, **run_options):
    return catebench.run([*FAST_OVERRIDES, *overrides], out=directory, cache=None, jobs=0, report=False, **run_options)


def make_largest_study(directory, seeds=2):
    """400 candidates, 30 metrics and 30 scenarios: the tables of a small study, extended with random numbers."""
    small_study = run_study(directory, "learner=s,t", "model=linear", "metric=dr", "replicates=1")
    rng = np.random.RandomState(0)
    scenarios = pd.DataFrame(
        itertools.product(
            ["nie_wager_a", "lalonde_realcause", "hidden_confounder"], [500, 1000, 2000, 4000, 8000], [0.5, 2]
        ),
        columns=["option", "data.n", "data.noise"],
    )
    scenarios["data"] = [f"{option}(n={n},noise={noise:g})" for option, n, noise in scenarios.itertuples(index=False)]
    trials = scenarios.drop(columns="option").merge(pd.DataFrame({"seed": range(seeds)}), how="cross")
    learners = ["s", "t", "x", "dr", "r", "projected_s", "domain_adaptation", "s_interactions"]
    pool = pd.DataFrame(
        itertools.product(learners, [0.01, 0.03, 0.1, 0.3, 1], [4, 8, 16, 32, 64], [30, 300]),
        columns=["learner", "model.learning_rate", "model.num_leaves", "model.n_estimators"],
    )
    pool["model"] = [
        f"boosting_grid(learning_rate={a:g},n_estimators={c},num_leaves={b})" for _, a, b, c in pool.to_numpy()
    ]
    pool["candidate"] = pool["learner"] + "/" + pool["model"]
    metrics = np.array(["dr", "r", "plugin_t", "policy_value_dr", *(f"metric_number_{item}" for item in range(26))])
    errors = np.exp(rng.normal(0, 0.7, len(pool)) + rng.normal(0, 0.3, (len(trials), len(pool))))
    noise = rng.permutation(np.geomspace(0.1, 5, len(metrics)))[:, None, None]
    scores = np.log(errors) + noise * rng.standard_normal((len(metrics), *errors.shape))
    choices = scores.argmin(axis=2)
    regret = errors[np.arange(len(trials)), choices] - errors.min(axis=1)
    selectors = pd.DataFrame({"metric": metrics, "nuisance": "auto"})
    ok = {"status": "ok", "reason": np.nan}
    agreement = np.clip(1 / (1 + noise[..., 0]) + rng.normal(0, 0.05, regret.shape), -1, 1).ravel()
    validity = selectors.merge(trials, how="cross").assign(
        **ok, rule="best", selected=pool["candidate"].to_numpy()[choices.ravel()],
        kendall=agreement, spearman=agreement,
        top1=(regret == 0).ravel() * 1.0, regret=regret.ravel(), relative_regret=np.nan, outcome_sd=1.0, unit="",
        median_gap=np.tile(np.median(errors, axis=1) - errors.min(axis=1), len(metrics)), aside="",
        root_pehe=(regret + errors.min(axis=1)).ravel(), objective="pehe",
    )  # fmt: skip
    ranks = scores.argsort(axis=2).argsort(axis=2) + 1
    tables = {
        "candidates": trials.merge(pool, how="cross").assign(
            **ok, root_pehe=errors.ravel(), true_ate=1.0, ate=1 + rng.normal(0, 0.2, errors.size) * errors.ravel()
        ),
        "scores": selectors.merge(trials[["data", "seed"]], how="cross")
        .merge(pool[["candidate"]], how="cross")
        .assign(score=scores.ravel(), rank=ranks.ravel()),
        "validity": validity,
        **summarize_validity(validity, get_objectives(small_study.tables)),
    }
    tables = {name: table.replace({"aside": {"": np.nan}}) for name, table in tables.items()}
    for name in (name for name in small_study.tables if name.startswith("views/")):
        rows = small_study.tables[name].drop(columns="data").merge(scenarios[["data"]], how="cross")
        if "candidate" in rows:
            rows = (
                rows[rows["candidate"] == "t/linear"].drop(columns="candidate").merge(pool[["candidate"]], how="cross")
            )
        tables[name] = rows
    return catebench.Results(directory, small_study.record, add_derived_tables(small_study.tables | tables))


@pytest.fixture(scope="session")
def helpers():
    """The helpers above, for tests that make studies of their own."""
    return type(
        "Helpers", (), {item.__name__: staticmethod(item) for item in (render_report, run_study, make_largest_study)}
    )


@pytest.fixture(scope="session")
def swept_report(tmp_path_factory):
    """A study with a truth that has every kind of view: scenarios, a swept number, nuisances, a blend, baselines."""
    overrides = ["data.n=300,600", "replicates=3", "learner=s,t,dr", "model=linear,tree", "metric=dr,r,oracle"]
    results = run_study(tmp_path_factory.mktemp("swept"), *overrides, "nuisance=linear,oracle", "rule=best,stack")
    return render_report(results, scenarios="sleeping_pill(n=300)")


@pytest.fixture(scope="session")
def special_names(tmp_path_factory):
    """A table without a truth, whose names are markup, mathematics and formulas."""
    rng = np.random.RandomState(0)
    x, w = rng.rand(300), rng.randint(0, 2, 300)
    rows = pd.DataFrame({"$x_1$": x, "=1+1": w, "<script>": 2 * x * w + rng.normal(0, 0.3, 300)})
    models = ["a&b_%", "_x|*y*", "</td><img src=x>", "[1]--\\bye{~^#"]
    for order, name in enumerate(models):
        rows[name] = 2 * x + rng.normal(0, 0.2 * (order + 1), 300)
    roles = ["data.treatment='=1+1'", "data.outcome='<script>'", "data.covariates=['$x_1$']"]
    predictions = ",".join(f"'{name}'" for name in models)
    directory = tmp_path_factory.mktemp("hostile")
    return render_report(run_study(directory, *roles, f"data.predictions=[{predictions}]", "replicates=2", data=rows))
