"""Every built-in component satisfies its contract, and each kind of violation is detected."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.linear_model import LinearRegression

from catebench import testing
from catebench.config.options import Options
from catebench.errors import NotApplicable
from catebench.registry import REGISTRIES
from catebench.types import Draw, Sample, Truth

CHECKS = {
    "data": testing.check_generator,
    "learner": testing.check_learner,
    "model": testing.check_model,
    "metric": testing.check_metric,
    "rule": testing.check_rule,
    "objective": testing.check_objective,
}
UNSEEDED_RNG = np.random.default_rng()
# The only options that may raise NotApplicable, each with the optional library whose absence is the reason.
EXPECTED_SKIPS = {
    "learner=causal_forest": "econml",
    "learner=causalml": "causalml",
    "learner=econml": "econml",
    "model=xgboost": "xgboost",
}


def list_built_in_cases():
    """Yield each built-in option, with a grid at its first point, and each component that has no option."""
    options = Options.discover()
    for group in CHECKS:
        registry = REGISTRIES[group]
        bodies = {option: options.get_body(group, option) for option in options.files[group]}
        unused = set(registry) - {body["name"] for body in bodies.values()} - registry.get_plugins().keys()
        for option, body in (bodies | {name: {"name": name} for name in sorted(unused)}).items():
            first_point = {key: values[0] for key, values in body.pop("grid", {}).items()}
            yield pytest.param(group, body | first_point, id=f"{group}={option}")


@pytest.mark.parametrize(("group", "body"), list(list_built_in_cases()))
def test_built_in_option_satisfies_its_contract(group, body, request):
    name, params = body["name"], {key: value for key, value in body.items() if key != "name"}
    if "folder" in REGISTRIES[group][name].parameters and name != "acic2016":  # it would be downloaded
        params["folder"] = str(request.getfixturevalue("shared_data"))
    if name == "file":
        Path("table.csv").write_text("x,w,y\n1,0,2\n3,1,4\n")
        params |= {"path": "table.csv", "treatment": "w", "outcome": "y", "covariates": "x"}
    run_contract_check(request.node.callspec.id, group, name, params)


def run_contract_check(option, group, name, params):
    """Run the check of `group`. NotApplicable propagates unless EXPECTED_SKIPS names a library that is missing."""
    library = EXPECTED_SKIPS.get(option)
    if library and find_spec(library) is None:
        with pytest.raises(NotApplicable, match=f"needs {library}"):
            CHECKS[group](name, **params)
        pytest.skip(f"{library} is not installed")
    CHECKS[group](name, **params)


@pytest.mark.parametrize("option", ["metric=refusing", "model=xgboost"])
def test_unexpected_skip_fails(option, monkeypatch):
    monkeypatch.setitem(globals(), "find_spec", lambda library: object())

    @REGISTRIES["metric"].register("refusing")
    def refuse_sample(effects, sample, nuisances):
        raise NotApplicable("The sample is not supported.")

    with pytest.raises(NotApplicable, match="not supported"):
        run_contract_check(option, "metric", "refusing", {})


def test_expected_skips_name_built_in_options():
    assert EXPECTED_SKIPS.keys() <= {case.id for case in list_built_in_cases()}


def assert_broken(group, target, message, **traits):
    REGISTRIES[group].register("broken", **traits)(target)
    with pytest.raises(testing.BrokenContract, match=f"^{group}=broken .*{message}"):
        CHECKS[group]("broken")


def compute_squared_error(effects, sample, nuisances):
    return (effects - sample.y) ** 2


@pytest.mark.parametrize(
    ("message", "metric", "traits"),
    [
        ("must return the shape", lambda *arguments: compute_squared_error(*arguments).T, {}),
        ("NaN or infinite", lambda *arguments: compute_squared_error(*arguments) * np.nan, {}),
        ("not deterministic", lambda *arguments: compute_squared_error(*arguments) + UNSEEDED_RNG.normal(), {}),
        ("has the parameter `truth`", lambda effects, sample, nuisances, truth: effects - truth.effect, {}),
        ("mutates its input `effects`", lambda effects, sample, _: np.square(effects, out=effects), {}),
        (
            "mutates its input `nuisances`",
            lambda effects, _, nuisances: effects * nuisances.pop("e"),
            {"needs": ("e",)},
        ),
        ("'e' was not declared", lambda effects, sample, nuisances: effects * nuisances.e, {}),
        ("needs 'mu2'", compute_squared_error, {"needs": ("mu2",)}),
        ("order of the rows", lambda effects, sample, _: sample.y[effects.argsort()[:, :50]].mean(axis=1), {}),
        ("other candidates", lambda effects, sample, _: (effects - effects.mean(axis=0)) ** 2, {}),
        ("ignores row weights", lambda *arguments: compute_squared_error(*arguments).mean(axis=1), {}),
        ("not a convex quadratic", lambda *arguments: compute_squared_error(*arguments) ** 0.5, {"quadratic": True}),
        ("not a convex quadratic", compute_squared_error, {"quadratic": True, "direction": "higher"}),
        ("other rows", lambda effects, *_: effects**2 + effects.mean(axis=1)[:, None], {"quadratic": True}),
        ("must return row losses", lambda effects, sample, _: sample.mean(effects), {"paired_intervals": True}),
    ],
)
def test_broken_metric_fails(message, metric, traits):
    assert_broken("metric", metric, message, **traits)


def test_pool_dependent_metric_may_reject_weights():
    @REGISTRIES["metric"].register("consensus", pool_dependent=True)
    def compute_consensus(effects, sample, nuisances):
        if sample.weights is not None:
            raise NotApplicable("It takes no weights.")
        return ((effects - effects.mean(axis=0)) ** 2).mean(axis=1)

    assert testing.check_metric("consensus") is None


class ValidRegressor(BaseEstimator):
    """A regressor, with the hooks that its broken variants replace."""

    def fit(self, X, y, sample_weight=None):
        self.line_ = LinearRegression().fit(X, y, self.get_weights(sample_weight))
        return self

    def predict(self, X):
        return self.postprocess(self.line_.predict(X))

    def get_weights(self, arguments):
        return arguments

    def postprocess(self, predictions):
        return predictions


class ValidLearner(ValidRegressor):
    def fit(self, X, w, y, sample_weight=None):
        return super().fit(X, y * (4 * w - 2), sample_weight)


@pytest.mark.parametrize(("group", "valid_class"), [("model", ValidRegressor), ("learner", ValidLearner)])
@pytest.mark.parametrize(
    ("message", "hooks"),
    [
        ("shape", {"postprocess": lambda self, values: np.stack([values, values])}),
        ("NaN or infinite", {"postprocess": lambda self, values: values * np.nan}),
        ("not deterministic", {"postprocess": lambda self, values: values + UNSEEDED_RNG.normal()}),
        ("order of the rows", {"postprocess": lambda self, values: np.sort(values)}),
        ("other rows", {"postprocess": lambda self, values: values - values.mean()}),
        ("ignores row weights", {"get_weights": lambda self, arguments: None}),
    ],
)
def test_broken_estimator_fails(group, valid_class, message, hooks):
    REGISTRIES[group].register("valid")(valid_class)
    CHECKS[group]("valid")
    assert_broken(group, type("Broken", (valid_class,), {"__module__": "__main__", **hooks}), message)


def test_learner_that_mutates_the_outcome_fails():
    class CenteringLearner(REGISTRIES["learner"]["t"].target):
        def fit_effect(self, sample, nuisances):
            sample.y[:] -= sample.y.mean()

    assert_broken("learner", CenteringLearner, "mutates its input `sample`")


def test_learner_that_ignores_its_base_model_fails():
    class ModelIgnoringLearner(ValidLearner):
        uses_model = True

        def __init__(self, model):
            self.model = model

    assert_broken("learner", ModelIgnoringLearner, "ignores its base model")


def generate_draw(seed, row_count=400):
    rng = np.random.RandomState(seed)
    X = rng.uniform(size=(row_count, 2))
    truth = Truth.from_effect(X[:, 0], X[:, 1], e=0.1 + 0.8 * X[:, 0])
    w = rng.binomial(1, truth.e)
    return Draw(Sample(X, w, truth.mu0 + w * truth.effect), truth)


def make_altered_generator(part, **changes):
    def generator(seed):
        draw = generate_draw(seed)
        original = getattr(draw, part)
        return replace(
            draw,
            **{part: replace(original, **{key: change(getattr(original, key)) for key, change in changes.items()})},
        )

    return generator


@pytest.mark.parametrize(
    ("message", "generator"),
    [
        ("must return a Draw", lambda seed: generate_draw(seed).sample),
        ("not deterministic", lambda seed: generate_draw(None)),
        ("same rows for every seed", lambda seed: generate_draw(0)),
        ("400 rows; expected 50", lambda seed, n=50: generate_draw(seed)),
        ("repeats its rows", lambda seed: replace(generate_draw(seed), fresh=lambda rows: generate_draw(seed, rows))),
        ("X as a NumPy array", make_altered_generator("sample", X=np.ndarray.tolist)),
        ("y with shape", make_altered_generator("sample", y=lambda y: y[:, None])),
        ("w as 0 or 1", make_altered_generator("sample", w=lambda w: 2 * w - 1)),
        ("binary=True", make_altered_generator("sample", y=lambda y: 1.0 * (y > 1))),
        ("not mu1 - mu0", make_altered_generator("truth", effect=np.negative)),
        ("do not follow", make_altered_generator("truth", e=lambda e: 1 - e)),
    ],
)
def test_broken_generator_fails(message, generator):
    assert_broken("data", generator, message)


def select_minimum(losses):
    return 1.0 * (losses == losses.min())


@pytest.mark.parametrize(
    ("message", "rule", "traits"),
    [
        ("expected 6 non-negative weights", lambda evidence: evidence.losses.argmin(), {}),
        ("fails on valid input", lambda evidence: select_minimum(evidence.row_losses.mean(axis=1)), {}),
        ("mutates its input", lambda evidence: select_minimum(np.sqrt(evidence.losses, out=evidence.losses)), {}),
        ("not deterministic", lambda evidence: UNSEEDED_RNG.dirichlet(1 + evidence.losses), {"blend": True}),
        ("order of the pool", lambda evidence: select_minimum(np.arange(len(evidence.losses))), {}),
        ("blend=True", lambda evidence: evidence.losses / evidence.losses.sum(), {}),
        (
            "ignores row weights",
            lambda evidence: select_minimum(evidence.row_losses.mean(axis=1)),
            {"accepts": "row_losses"},
        ),
    ],
)
def test_broken_rule_fails(message, rule, traits):
    assert_broken("rule", rule, message, **traits)
