"""The contract checks of learners, base models, nuisances, generators, metrics, rules and objectives."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from cloudpickle import dumps
from scipy.stats import zscore

from catebench.evaluation.oracle import Oracle
from catebench.learners.base import Learner
from catebench.nuisances.cross_fitting import get_true_nuisance
from catebench.registry import nuisances
from catebench.rules.selection import Evidence
from catebench.scoring import MetricScores
from catebench.testing.contract import Contract, is_close, is_identical
from catebench.testing.tables import Column, Table
from catebench.types import Array, Draw, Effects, Sample, Truth

_ROW_COUNT = 240
_FRESH_ROW_COUNT = 50
_FLOAT32_TOLERANCE = 1e-5  # some libraries predict in float32
_SOLVER_TOLERANCE = 1e-3
_MAX_Z_SCORE = 5  # a true propensity fails less than once in a million


def draw_example(replicate: int = 0) -> tuple[Sample, Truth]:
    """Draw confounded rows with three continuous, standard normal covariates."""
    sample, truth = Table((Column("amount"),) * 3, _ROW_COUNT).draw_sample(replicate)
    return replace(sample, X=zscore(np.log(sample.X))), truth


def _make_permutation(count: int) -> Array:
    return np.random.RandomState(1).permutation(count)


def check_learner(name: str, /, **params: Any) -> None:
    """Check a registered learner, with linear base models.

    It must predict one finite effect for each row, deterministically and independently of the other rows. It must not
    mutate its inputs, must use or reject row weights, must use its base model if it declares one, and must pickle.

    Parameters
    ----------
    name : str
        The registered name.
    **params
        The learner's parameters.
    """
    contract = Contract("learner", name, params)
    learner_class = contract.component.target
    for need in (*getattr(learner_class, "needs", ()), *getattr(learner_class, "builds_on", ())):
        contract.require(need in list(nuisances), f"needs {need!r}; expected one of {', '.join(nuisances)}.")
    contract.call(lambda: dumps(contract.build_learner()))
    train, X = draw_example()[0], draw_example(1)[0].X
    effect = _check_predictions(contract, train, X, "`random_state`")
    if effect.any():  # the zero baseline uses no rows
        contract.require_weights_used(lambda sample: contract.fit_predictor(sample)(X), train)
    if getattr(learner_class, "uses_model", False):
        shrunk = contract.fit_predictor(train, alpha=1000.0)(X)
        contract.require(not is_close(effect, shrunk), "ignores its base model. Use it, or set `uses_model = False`.")
    if contract.build_learner().predicts_arms:
        arms = contract.call(lambda: _predict_arms(contract.build_learner().fit_sample(train), X))
        contract.require(arms.shape == (2, len(X)), f"predicts arms of shape {arms.shape}; expected {(2, len(X))}.")


def check_model(name: str, /, **params: Any) -> None:
    """Check a registered model, or a scikit-learn estimator by its class name.

    For a continuous and a binary target, it must predict one finite value for each row, deterministically and
    independently of the other rows. It must not mutate its inputs, must use or reject row weights, and must pickle.

    Parameters
    ----------
    name : str
        The registered name.
    **params
        The model's parameters.
    """
    contract = Contract("model", name, params)
    model = contract.call(lambda: contract.factory.build_model(contract.config))
    contract.call(lambda: dumps(model))
    train, X = draw_example()[0], draw_example(1)[0].X
    binary = replace(train, y=(train.y > np.median(train.y)).astype(float), binary=True)
    for sample in [binary] if model.regressor is None else [train, binary]:
        _check_predictions(contract, sample, X, "a `random_state` parameter that defaults to None")
        contract.require_weights_used(lambda weighted: contract.fit_predictor(weighted)(X), sample)


def check_nuisance(name: str, /) -> None:
    """Check a registered nuisance, with linear models.

    It must give finite values with the rows on the last axis, deterministically, and must use or reject row weights.
    Unless it is transductive, a row's outcome must not influence its own cross-fitted value. It must pickle.

    Parameters
    ----------
    name : str
        The registered name.
    """
    contract = Contract(nuisances.group, name, {})
    estimator = contract.call(lambda: contract.build_nuisance_estimator(name))
    contract.call(lambda: dumps(estimator))

    def estimate_values(sample: Sample) -> Array:
        return contract.call(contract.estimate_nuisance, name=name, sample=sample, protocol="crossfit")

    sample = draw_example()[0]
    values = estimate_values(sample)
    contract.require(values.shape[-1:] == (len(sample),), f"gives shape {values.shape} for {len(sample)} rows.")
    contract.require(np.isfinite(values).all(), "gives NaN or infinite values.")
    contract.require_deterministic(values, estimate_values(sample), "its `seed` argument")
    contract.require_weights_used(estimate_values, sample)
    if not estimator.component.traits.transductive:
        perturbed = estimate_values(replace(sample, y=sample.y + 100 * (np.arange(len(sample)) == 0)))
        contract.require(is_close(values[..., 0], perturbed[..., 0]), "uses a row's outcome in that row's own value.")


def _check_predictions(contract: Contract, train: Sample, X: Array, seed_source: str) -> Array:
    predict = contract.fit_predictor(train)
    predictions = predict(X)
    contract.require_deterministic(predictions, contract.fit_predictor(train)(X), seed_source)
    for indices, cause in (_make_permutation(len(X)), "the order of the rows"), (np.arange(1), "the other rows of X"):
        is_unchanged = is_close(predictions[indices], predict(X[indices]), _FLOAT32_TOLERANCE)
        contract.require(is_unchanged, f"makes predictions that depend on {cause}.")
    return predictions


def _predict_arms(learner: Learner, X: Array) -> Array:
    return np.asarray(learner.predict_arms(X, learner.predict_nuisances(X)))


def check_generator(name: str, /, **params: Any) -> None:
    """Check a registered generator.

    It must return a `Draw` of well-formed arrays that depends only on the seed and has ``n`` rows. Draws for
    different seeds must differ unless they share a ``unit``. The truth must be consistent with itself and with the
    treatments, and ``fresh`` must return new rows.

    Parameters
    ----------
    name : str
        The registered name.
    **params
        The generator's parameters.
    """
    contract = Contract("data", name, params)
    generator, settings = contract.component, dict(contract.config.params)
    if not generator.has_parameter("n"):
        del settings["n"]

    def draw_checked(seed: int) -> Draw:
        draw = contract.call(lambda: generator.target(seed, **settings))
        _check_draw(contract, draw)
        return draw

    draw, repeated, other = draw_checked(0), draw_checked(0), draw_checked(1)
    contract.require_deterministic(draw, repeated, "its first argument, as in np.random.RandomState(seed)")
    if draw.truth and (draw.unit is None or draw.unit != other.unit):
        contract.require(
            not is_identical(draw.sample, other.sample),
            "returns the same rows for every seed, which intervals would count as independent. Set `Draw.unit`.",
        )
    if settings.get("n") is not None:
        contract.require(len(draw.sample) == settings["n"], f"has {len(draw.sample)} rows; expected {settings['n']}.")
    if draw.fresh:
        fresh, fresh_repeated = (
            contract.call(lambda source: source.fresh(_FRESH_ROW_COUNT), source=source) for source in (draw, repeated)
        )
        _check_draw(contract, fresh)
        contract.require(
            fresh.sample.X.shape == (_FRESH_ROW_COUNT, draw.sample.X.shape[1]) and fresh.truth,
            "must return the requested number of `fresh` rows, with the same columns and with a truth.",
        )
        contract.require_deterministic(fresh, fresh_repeated, "its first argument, in `fresh` too")
        contract.require(
            not is_close(fresh.sample.X, draw.sample.X[:_FRESH_ROW_COUNT]),
            "repeats its rows in `fresh`, so candidates would be tested on rows that they were fitted on.",
        )


def _check_draw(contract: Contract, draw: Draw) -> None:
    contract.require(isinstance(draw, Draw), f"must return a Draw, not {type(draw).__name__}.")
    sample, truth = draw.sample, draw.truth
    known = {name: values for name, values in (vars(truth) if truth else {}).items() if values is not None}
    for name, values in (sample.get_row_arrays() | known).items():
        is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "fiu"
        contract.require(is_numeric, f"must return {name} as a NumPy array of numbers.")
        contract.require(
            values.shape[:1] == (len(sample),) and values.ndim == (2 if name == "X" else 1),
            f"returns {name} with shape {values.shape}; expected (rows, columns) for X, and (rows,) otherwise.",
        )
        contract.require(name == "X" or np.isfinite(values).all(), f"returns NaN or infinite values in {name}.")
    contract.require(np.isin(sample.w, (0, 1)).all(), "must return w as 0 or 1.")
    contract.require(len(sample.columns) in (0, sample.X.shape[1]), "must name every column of X, or none.")
    is_binary = np.isin(sample.y, (0, 1)).all()
    contract.require(sample.binary == is_binary, "must set `binary=True` in its Sample if and only if y is 0 or 1.")
    if {"mu0", "mu1"} <= known.keys() and not draw.noisy_effect:
        contract.require(is_close(known["mu1"] - known["mu0"], known["effect"]), "has an effect that is not mu1 - mu0.")
    for e in (known.get("e"), sample.propensity):
        if e is not None:
            _check_propensity(contract, e, sample.w)


def _check_propensity(contract: Contract, e: Array, w: Array) -> None:
    contract.require(e.min() >= 0 and e.max() <= 1, "returns a propensity outside [0, 1].")
    for contrast in (np.ones(len(e)), e - e.mean()):  # tests the mean, then the slope
        # The last term allows one outlying row, for propensities so extreme that the normal approximation fails.
        tolerance = _MAX_Z_SCORE * np.sqrt(contrast**2 @ (e * (1 - e))) + np.abs(contrast).max()
        contract.require(
            abs(contrast @ (w - e)) <= tolerance, "returns a propensity that its treatments do not follow."
        )


def check_metric(name: str, /, **params: Any) -> None:
    """Check a registered metric.

    It must return finite row losses or scores deterministically, and not mutate its inputs. Given its nuisances, its
    scores must not depend on the row order, nor on the other candidates unless it is ``pool_dependent``. It must use or
    reject row weights, and satisfy ``quadratic`` and ``paired_intervals`` if it declares them.

    Parameters
    ----------
    name : str
        The registered name.
    **params
        The metric's parameters.
    """
    contract = Contract("metric", name, params)
    traits = contract.component.traits
    known = [
        name
        for name in nuisances
        if "learner" in contract.config.params or not nuisances[name].has_parameter("learner")
    ]
    for need in traits.needs:
        contract.require(need in known, f"needs {need!r}; expected one of {', '.join(known)}.")
    (sample, truth), rng = draw_example(), np.random.RandomState(2)
    mu0, mu1, e = (get_true_nuisance(need, truth) * rng.uniform(0.9, 1.1, len(sample)) for need in ("mu0", "mu1", "e"))
    estimate = Truth.from_arms(mu0, mu1, e)
    # The rounded and the constant candidate have ties, as trees and baselines do.
    effects = np.array([estimate.effect, truth.effect.round(), np.ones(len(sample)), *sample.X.T])

    def score_effects(effects: Effects, sample: Sample = sample, indices: Any = slice(None)) -> MetricScores:
        pool = [Truth.from_effect(mu0, effect, e).take(indices) for effect in effects]
        return contract.score_pool(pool, sample.take(indices), estimate.take(indices), truth.take(indices))

    scores = score_effects(effects)
    contract.require_deterministic(scores, score_effects(effects), "a `seed` argument")
    contract.require(
        is_close(scores.score, score_effects(effects, indices=_make_permutation(len(sample))).score),
        "depends on the order of the rows. Check how it treats tied predictions.",
    )
    if not traits.pool_dependent:
        separate = np.concatenate([score_effects(effect[None]).score for effect in effects])
        contract.require(
            is_close(scores.score, separate), "depends on the other candidates. Declare pool_dependent=True."
        )
    if traits.oracle or not traits.yardstick:  # a baseline such as `random` may ignore the rows
        contract.require_weights_used(lambda weighted: score_effects(effects, weighted).score, sample)
    for trait in ("quadratic", "paired_intervals"):
        if getattr(traits, trait):
            contract.require(scores.row_losses is not None, f"declares {trait}=True, so it must return row losses.")
    if traits.quadratic:
        sign = 1 if traits.direction == "lower" else -1
        _check_quadratic(contract, lambda effects: sign * np.asarray(score_effects(effects).row_losses), effects)


def _check_quadratic(contract: Contract, compute_losses: Callable[[Effects], Array], effects: Effects) -> None:
    curvature = np.diff([compute_losses(effects + step) for step in range(-6, 7, 3)], n=2, axis=0)
    contract.require(
        is_close(curvature[1:], curvature[:-1], 1e-6) and curvature.min() > -1e-6 and curvature.max() > 1e-6,
        "declares quadratic=True, but a row's loss is not a convex quadratic in its prediction.",
    )
    shifted_mask = np.arange(effects.shape[1]) % 2 == 0
    contract.require(
        is_close(compute_losses(effects)[:, ~shifted_mask], compute_losses(effects + shifted_mask)[:, ~shifted_mask]),
        "declares quadratic=True, but a row's loss depends on the predictions for other rows.",
    )


def check_rule(name: str, /, **params: Any) -> None:
    """Check a registered rule, on the minimal `Evidence` that its ``accepts`` allows.

    It must deterministically return weights that sum to 1 for a pool of any size and order, and not mutate its input.
    It must use or reject row weights, and weight the selected candidates equally unless it is a ``blend``.

    Parameters
    ----------
    name : str
        The registered name.
    **params
        The rule's parameters.
    """
    contract = Contract("rule", name, params)
    traits = contract.component.traits
    sample, _ = draw_example()
    # The first two candidates are each accurate on half of the rows, so the row weights decide between them.
    left_mask = sample.X[:, 0] <= 0
    errors = np.random.RandomState(3).normal(size=(6, len(sample)))
    errors *= np.array([np.where(left_mask, 0.1, 1), np.where(left_mask, 1, 0.1), *np.ones((4, len(sample)))])
    learners = np.resize([*traits.consults, "first", "second"], len(errors))

    def compute_weights(pool: Array, sample: Sample = sample, row_indices: Array | slice = slice(None)) -> Array:
        weights = contract.call(
            lambda evidence: np.asarray(contract.component.target(evidence, **contract.config.params), dtype=float),
            evidence=_build_evidence(
                traits, errors[pool][:, row_indices], sample.take(row_indices), tuple(learners[pool].tolist())
            ),
        )
        contract.require(
            weights.shape == pool.shape and np.isclose(weights.sum(), 1) and weights.min() >= 0,
            f"returned {weights}; expected {len(pool)} non-negative weights that sum to 1.",
        )
        return weights

    pool, order = np.arange(len(errors)), _make_permutation(len(errors))
    weights = compute_weights(pool)
    compute_weights(pool[:1])
    contract.require_deterministic(weights, compute_weights(pool), "`evidence.seed`")
    contract.require(
        is_close(weights[order], compute_weights(order), _SOLVER_TOLERANCE), "depends on the order of the pool."
    )
    if not traits.blend:
        contract.require(np.ptp(weights[weights > 0]) < 1e-9, "returns unequal weights. Declare blend=True.")
    if not is_close(
        compute_weights(pool, row_indices=left_mask), compute_weights(pool, row_indices=~left_mask)
    ):  # a plain average uses no rows
        contract.require_weights_used(lambda weighted: compute_weights(pool, weighted), sample)


def _build_evidence(traits: Any, errors: Effects, sample: Sample, learners: tuple[str, ...]) -> Evidence:
    """Build evidence from squared errors, with the outcome as the metric's target."""

    def compute_losses(effects: Effects) -> Array:
        row_losses = (effects - sample.y) ** 2
        return sample.mean(row_losses) if traits.accepts == "any" else row_losses

    losses = sample.mean(errors**2)
    consulted = {metric: losses for learner, metric in traits.consults.items() if learner in learners}
    row_losses = None if traits.accepts == "any" else errors**2
    return Evidence(losses, row_losses, sample.y + errors, sample, learners, compute_losses, consulted)


def check_objective(name: str, /, **params: Any) -> None:
    """Check a registered objective.

    It must give each candidate a finite value, deterministically and independently of the other candidates and of the
    order of the rows. It must not mutate its inputs, must use or reject row weights, must not prefer a noisy or
    reversed prediction to the true effect, and must scale with the outcome if it declares ``in_outcome_units``.

    Parameters
    ----------
    name : str
        The registered name.
    **params
        The objective's parameters.
    """
    contract = Contract("objective", name, params)
    sample, _ = draw_example()
    target = sample.X[:, 0] + sample.X[:, 1]
    noise = np.random.RandomState(3).normal(size=len(sample))
    pool = np.array([target, target + 3 * noise, -target, target.round(), np.ones(len(sample)), np.zeros(len(sample))])

    def compute_losses(effects: Effects = pool, target: Array = target, sample: Sample = sample) -> Array:
        return contract.call(partial(Oracle, contract.config), effects=effects, target=target, sample=sample).losses

    losses, order = compute_losses(), _make_permutation(len(sample))
    contract.require(np.isfinite(losses).all(), "returns infinite values for finite predictions.")
    contract.require_deterministic(losses, compute_losses(), "a constant")
    separate = np.concatenate([compute_losses(effect[None]) for effect in pool])
    contract.require(is_close(losses, separate), "gives a candidate a value that depends on the other candidates.")
    shuffled = compute_losses(pool[:, order], target[order], sample.take(order))
    contract.require(is_close(losses, shuffled), "depends on the order of the rows. Average over tied predictions.")
    traits = contract.component.traits
    contract.require(
        losses[0] <= losses[1:3].min(),
        f"prefers a noisy or reversed prediction to the true effect. Check direction={traits.direction!r}.",
    )
    if np.ptp(losses) > 0:  # a cost above every effect gives 0 under any weights
        contract.require_weights_used(lambda weighted: compute_losses(sample=weighted), sample)
    # A numeric parameter, such as a cost, may itself be in the outcome's units.
    if traits.in_outcome_units and not any(
        type(value) in (int, float) and value for value in contract.config.params.values()
    ):
        scaled = compute_losses(4 * pool, 4 * target, replace(sample, y=4 * sample.y))
        contract.require(is_close(4 * losses, scaled), "does not scale with the outcome. Remove in_outcome_units=True.")
