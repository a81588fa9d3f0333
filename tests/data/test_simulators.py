"""Every simulator's draws agree with its truth, and the truth is the published formula."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn.kernel_approximation import Nystroem
from sklearn.preprocessing import PolynomialFeatures

from catebench.data.semi_synthetic import CONTINUOUS_COLUMNS
from catebench.data.simulation import compute_logistic_propensity, sum_column_products
from catebench.registry import generators

SIMULATORS = [
    *(f"kunzel_{number}" for number in range(1, 7)),
    *(f"wager_athey_{number}" for number in range(1, 4)),
    *(f"nie_wager_{letter}" for letter in "abcd"),
    *("sleeping_pill", "kennedy", "hahn", "caussim", "binary_outcome", "hidden_confounder"),
]
ON_ACIC = ["curth_a", "curth_b", "curth_c", "curth_d", "huang"]
LARGE_ROW_COUNT = 60_000


def generate_data(name, seed=0, **params):
    return generators[name].target(seed, **params)


def assert_mean_zero(residuals, *variables):
    """Assert a zero mean overall and in each quartile of `variables`, to within 4.5 standard errors."""
    groups = [np.ones(len(residuals), dtype=bool)]
    for values in variables:
        quartile = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
        groups += [quartile == index for index in np.unique(quartile)]
    for group in groups:
        if group.sum() >= 30:
            assert abs(residuals[group].mean()) <= 4.5 * stats.sem(residuals[group])


def assert_propensity_agrees(dataset):
    e, w = dataset.truth.e, dataset.sample.w
    assert e.min() > 0
    assert e.max() < 1
    for rows in np.array_split(np.argsort(e), 4):
        assert abs((w - e)[rows].sum()) <= 4.5 * np.sqrt((e * (1 - e))[rows].sum()) + 1


def compute_residuals(dataset):
    return dataset.sample.y - np.where(dataset.sample.w == 1, dataset.truth.mu1, dataset.truth.mu0)


def compute_max_residual(values, features):
    design = np.column_stack([np.ones(len(values)), features])
    return np.abs(values - design @ np.linalg.lstsq(design, values, rcond=None)[0]).max()


def fit_slopes(values, features):
    return np.linalg.lstsq(np.column_stack([np.ones(len(values)), features]), values, rcond=None)[0][1:]


@pytest.mark.parametrize("name", [*SIMULATORS, *ON_ACIC])
def test_the_declared_truth_agrees_with_a_large_draw(name):
    params = {"n": LARGE_ROW_COUNT} if name in SIMULATORS else {}
    dataset = generate_data(name, **params, **({"strength": 0.0} if name == "hidden_confounder" else {}))
    truth = dataset.truth
    assert_propensity_agrees(dataset)
    np.testing.assert_allclose(truth.effect, truth.mu1 - truth.mu0, atol=1e-9)
    for arm in (0, 1):
        rows = dataset.sample.w == arm
        assert_mean_zero(compute_residuals(dataset)[rows], truth.mu0[rows], truth.effect[rows], truth.e[rows])


@pytest.mark.parametrize(
    "name", [name for name in [*SIMULATORS, *ON_ACIC, "ihdp", "ihdp_a"] if name != "binary_outcome"]
)
def test_noise_is_an_sd_and_changes_nothing_else(name):
    params = {"strength": 0.0} if name == "hidden_confounder" else {}
    noiseless, noisy = generate_data(name, noise=0.0, **params), generate_data(name, noise=3.0, **params)
    np.testing.assert_allclose(compute_residuals(noiseless), 0, atol=1e-9)
    assert np.abs(compute_residuals(noisy)).mean() == pytest.approx(3 * np.sqrt(2 / np.pi), rel=0.1)
    np.testing.assert_array_equal(noiseless.sample.X, noisy.sample.X)
    np.testing.assert_array_equal(noiseless.sample.w, noisy.sample.w)


@pytest.mark.parametrize("name", SIMULATORS)
def test_the_population_depends_on_neither_n_nor_earlier_draws(name):
    small_draw, large_draw = generate_data(name, 3, n=5), generate_data(name, 3, n=LARGE_ROW_COUNT // 10)
    fresh = small_draw.fresh(LARGE_ROW_COUNT // 10)
    assert not np.isin(fresh.sample.X[:, 0], small_draw.sample.X[:, 0]).any()
    # The two draws share their first rows' normals or uniforms, so a truth that is scaled by the sample would differ.
    if np.array_equal(small_draw.sample.X, large_draw.sample.X[:5]):
        for field in ("mu0", "effect", "e"):
            np.testing.assert_allclose(getattr(small_draw.truth, field), getattr(large_draw.truth, field)[:5])
    for field in ("mu0", "effect", "e"):
        assert (
            stats.ks_2samp(getattr(fresh.truth, field), getattr(large_draw.truth, field), method="asymp").pvalue > 1e-4
        )


@pytest.mark.parametrize("name", [*SIMULATORS, *ON_ACIC])
def test_default_sizes_leave_usable_arms(name):
    assert min(min(generate_data(name, seed).sample.get_arm_sizes()) for seed in range(10)) >= 60


@pytest.mark.parametrize("name", [name for name in SIMULATORS if "d" in generators[name].parameters])
def test_d_is_the_number_of_columns(name):
    dataset = generate_data(name, n=10, d=23)
    assert dataset.sample.X.shape == dataset.fresh(10).sample.X.shape == (10, 23)


def test_sleeping_pill_random_stream_is_stable():
    sample = generate_data("sleeping_pill", 123).sample
    assert (sample.X[0, 0], sample.w[0], sample.y[0]) == pytest.approx((68.145781, 0, 2.774833), abs=1e-6)


@pytest.mark.parametrize(("letter", "mode"), list(zip("abcd", range(1, 5), strict=True)))
def test_nie_wager_agrees_with_causalml(letter, mode):
    library = pytest.importorskip("causalml.dataset", reason="needs the causalml extra")
    np.random.seed(7)  # noqa: NPY002 (causalml draws from the global stream)
    _, X, _, effect, baseline, e = library.synthetic_data(mode=mode, n=200, p=6)
    dataset = generate_data(f"nie_wager_{letter}", 7, n=200)
    np.testing.assert_array_equal(dataset.sample.X, X)
    np.testing.assert_allclose(dataset.truth.effect, effect, atol=1e-12)
    np.testing.assert_allclose((dataset.truth.mu0 + dataset.truth.mu1) / 2, baseline, atol=1e-12)
    np.testing.assert_allclose(dataset.truth.e, e)


@pytest.mark.parametrize("name", ["wager_athey_1", "kunzel_6"])
def test_the_confounded_design_has_a_beta_density_for_its_propensity(name):
    dataset = generate_data(name)
    x1 = dataset.sample.X[:, 0]
    np.testing.assert_allclose(dataset.truth.e, (1 + stats.beta(2, 4).pdf(x1)) / 4)
    np.testing.assert_allclose(dataset.truth.mu1, 2 * x1 - 1)
    assert not dataset.truth.effect.any()


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("wager_athey_2", lambda t: 1.5 + np.tanh(10 * (t - 1 / 3)) / 2),
        ("wager_athey_3", lambda t: 1 + np.tanh(6 * t - 3)),
        ("kunzel_3", lambda t: 1 + np.tanh(6 * t - 3)),
    ],
)
def test_product_effects_are_split_evenly_between_the_arms(name, factor):
    dataset = generate_data(name)
    effect = factor(dataset.sample.X[:, 0]) * factor(dataset.sample.X[:, 1])
    np.testing.assert_allclose([dataset.truth.mu0, dataset.truth.mu1], [-effect / 2, effect / 2], atol=1e-12)


def test_kunzel_1_is_linear_but_for_two_steps():
    dataset = generate_data("kunzel_1")
    X = dataset.sample.X
    np.testing.assert_array_equal(dataset.truth.effect, np.where(X[:, 1] > 0.1, 8, 0))
    *beta, step = fit_slopes(dataset.truth.mu0, np.column_stack([X, X[:, 0] > 0.5]))
    assert step == pytest.approx(5)
    assert 3 < np.abs(beta).max() < 5


def test_kunzel_2_and_4_are_linear_with_slopes_from_1_to_30():
    unrelated, same = generate_data("kunzel_2"), generate_data("kunzel_4")
    for dataset in (unrelated, same):
        for mean in (dataset.truth.mu0, dataset.truth.mu1):
            assert compute_max_residual(mean, dataset.sample.X) < 1e-9
            assert all(1 < slope < 30 for slope in fit_slopes(mean, dataset.sample.X))
    assert unrelated.truth.effect.std() > 10
    assert not same.truth.effect.any()


def test_kunzel_5_uses_five_columns_in_each_piece():
    dataset = generate_data("kunzel_5")
    X = dataset.sample.X
    for first, rows in [(0, X[:, 19] < -0.4), (5, np.abs(X[:, 19]) <= 0.4), (10, X[:, 19] > 0.4)]:
        used = np.abs(fit_slopes(dataset.truth.mu0[rows], X[rows])) > 1e-8
        assert np.flatnonzero(used).tolist() == list(range(first, first + 5))


def test_the_vine_gives_unit_variances_and_beta_correlations():
    wide = np.cov(generate_data("kunzel_3", n=LARGE_ROW_COUNT, d=6).sample.X.T)
    np.testing.assert_allclose(np.diag(wide), 1, atol=0.03)
    assert np.abs(wide - np.eye(6)).max() > 0.1
    np.testing.assert_allclose(
        np.cov(generate_data("kunzel_3", n=LARGE_ROW_COUNT, d=6, correlation=0.0).sample.X.T), np.eye(6), atol=0.03
    )
    # With two columns the correlation is the one partial correlation.
    pairs = [np.corrcoef(generate_data("kunzel_3", seed, n=2000, d=2).sample.X.T)[0, 1] for seed in range(200)]
    assert stats.kstest(pairs, stats.beta(10, 10, loc=-1, scale=2).cdf).pvalue > 1e-3


def test_kennedy_matches_reference_values():
    dataset = generate_data("kennedy", n=LARGE_ROW_COUNT)
    x = dataset.sample.X[:, 0]
    for point, mean, e in [
        (-0.8, 0.72, 0.1),
        (-0.25, 0.75, 0.1),
        (0.2, 1.075, 0.9),
        (0.4, 0.875, 0.9),
        (0.8, 0.925, 0.9),
    ]:
        row = np.abs(x - point).argmin()
        assert (dataset.truth.mu0[row], dataset.truth.e[row]) == pytest.approx((mean, e), abs=1e-3)
    for point, sd in [(0, 0.1), (0.25, 0.2), (-0.5, 0.3)]:
        assert compute_residuals(dataset)[np.abs(x - point) < 0.02].std() == pytest.approx(sd, rel=0.1)


@pytest.mark.parametrize(
    ("baseline", "mean", "sd"),
    [
        ("linear", 0, np.sqrt(5.4 + 1)),
        ("nonlinear", 6 * stats.foldnorm(1).mean() - 7, np.sqrt(5.4 + 36 * stats.foldnorm(1).var())),
    ],
)
def test_hahn_matches_closed_forms(baseline, mean, sd):
    dataset = generate_data("hahn", 1, n=LARGE_ROW_COUNT, baseline=baseline)
    truth, X = dataset.truth, dataset.sample.X
    assert (truth.mu0.mean(), truth.mu0.std()) == pytest.approx((mean, sd), abs=0.02 * sd)
    np.testing.assert_allclose(truth.effect, 1 + 2 * X[:, 1] * X[:, 3])
    # The published propensity, averaged over its unobserved uniform term.
    np.testing.assert_allclose(truth.e, 0.8 * stats.norm.cdf(3 * truth.mu0 / sd - X[:, 0] / 2) + 0.05 + 0.05, atol=5e-3)
    assert compute_residuals(dataset).std() == pytest.approx(
        (dataset.sample.y - compute_residuals(dataset)).std() / 2, rel=0.02
    )
    assert dataset.sample.categorical == dataset.fresh(5).sample.categorical == (4,)
    assert set(generate_data("hahn", effect="constant").truth.effect) == {3}


@pytest.mark.parametrize("overlap", [0.0, 1.0, 2.5])
def test_caussim_has_two_gaussian_arms_and_their_density_ratio(overlap):
    dataset = generate_data("caussim", 2, n=LARGE_ROW_COUNT, overlap=overlap, treated_share=0.3)
    X, w = dataset.sample.X, dataset.sample.w
    assert w.mean() == pytest.approx(0.3, abs=0.01)
    arms = [stats.multivariate_normal(X[w == arm].mean(axis=0), np.cov(X[w == arm].T)) for arm in (0, 1)]
    for arm in arms:
        assert np.linalg.eigvalsh(arm.cov) == pytest.approx([2, 5], rel=0.05)
        assert np.linalg.norm(arm.mean) == pytest.approx(overlap, abs=0.06)
    assert np.abs(expit(logit(0.3) + arms[1].logpdf(X) - arms[0].logpdf(X)) - dataset.truth.e).mean() < 0.01


def test_caussim_outcomes_are_affine_in_a_nystroem_basis():
    rng = np.random.RandomState(4)
    rng.uniform()  # the angle; with no separation, the basis is the next two normal rows
    basis = rng.normal(size=(2, 2)) * np.sqrt([2, 5])
    angle = np.random.RandomState(4).uniform(0, 2 * np.pi)
    rotated = (basis @ [1, 1j]) * np.exp(1j * angle)
    dataset = generate_data("caussim", 4, overlap=0.0)
    features = Nystroem(gamma=0.1, n_components=2).fit(np.c_[rotated.real, rotated.imag]).transform(dataset.sample.X)
    assert (
        max(compute_max_residual(dataset.truth.mu0, features), compute_max_residual(dataset.truth.effect, features))
        < 1e-9
    )
    stronger = generate_data("caussim", 4, overlap=0.0, effect_size=0.6).truth
    np.testing.assert_allclose([stronger.effect, stronger.mu0], [3 * dataset.truth.effect, dataset.truth.mu0 / 2])


def get_continuous_columns(dataset):
    return dataset.sample.X[:, [dataset.sample.columns.index(name) for name in CONTINUOUS_COLUMNS]]


def test_curth_setups_share_outcomes_and_differ_in_view_and_assignment():
    a, b, c, d = (generate_data(f"curth_{letter}", 1, heterogeneity=0.3) for letter in "abcd")
    for other in (b, c, d):
        np.testing.assert_array_equal([other.truth.mu0, other.truth.mu1], [a.truth.mu0, a.truth.mu1])
    assert a.sample.X.shape == (4802, 55)
    assert set(np.unique(get_continuous_columns(b))) == {0, 1}
    for raw, step in zip(get_continuous_columns(a).T, get_continuous_columns(b).T, strict=True):
        assert raw[step == 0].max() < raw[step == 1].min(initial=np.inf)
    assert set(a.truth.e) == set(b.truth.e) == {0.5}
    for dataset in (c, d):
        assert compute_max_residual(logit(dataset.truth.e), get_continuous_columns(dataset)) < 1e-3
        assert (logit(dataset.truth.e).mean(), logit(dataset.truth.e).std()) == pytest.approx((0, 3), abs=1e-3)
    assert set(fit_slopes(b.truth.effect, get_continuous_columns(b)).round(6)) == {0, 1}
    assert b.truth.effect.mean() == pytest.approx(0, abs=1e-12)
    assert compute_max_residual(b.truth.mu0, get_continuous_columns(b)) > 0.1
    assert not generate_data("curth_a", heterogeneity=0.0).truth.effect.any()


def test_huang_selects_a_fifth_of_the_monomials():
    dataset = generate_data("huang", heterogeneity=0.3, confounding=0.5)
    X = dataset.sample.X
    monomials = PolynomialFeatures(3, include_bias=False).fit_transform(X)
    beta = np.linalg.solve(monomials.T @ monomials, monomials.T @ dataset.truth.mu0)
    assert set(beta.round(3)) == {0, 1}
    assert beta.mean() == pytest.approx(0.2, abs=0.03)
    assert set(fit_slopes(dataset.truth.effect, X).round(6)) == {0, 1}
    assert set(fit_slopes(logit(dataset.truth.e), X).round(6)) == {0, 0.5}
    assert logit(dataset.truth.e).mean() == pytest.approx(1.5)


@pytest.mark.parametrize("seed", range(8))
def test_huang_omits_truth_that_depends_on_hidden_columns(seed):
    full, reduced = generate_data("huang", seed), generate_data("huang", seed, hidden=0.5)
    assert reduced.sample.X.shape == (4802, 21 - 10)
    np.testing.assert_array_equal(
        reduced.sample.X, full.sample.X[:, np.isin(CONTINUOUS_COLUMNS, reduced.sample.columns)]
    )
    np.testing.assert_array_equal([reduced.sample.y, reduced.truth.effect], [full.sample.y, full.truth.effect])
    assert (reduced.truth.mu0, reduced.truth.mu1, reduced.truth.e) == (None, None, None)
    assert reduced.noisy_effect == (compute_max_residual(reduced.truth.effect, reduced.sample.X) > 1e-6)
    assert not full.noisy_effect


def test_a_hidden_confounder_biases_the_adjusted_effect_by_a_known_amount():
    dataset = generate_data("hidden_confounder", n=10).fresh(LARGE_ROW_COUNT)
    truth, (X, w, y) = dataset.truth, (dataset.sample.X, dataset.sample.w, dataset.sample.y)
    assert_propensity_agrees(dataset)
    assert_mean_zero(w - truth.e, *X.T)
    assert_mean_zero(y - (truth.mu0 + truth.e * truth.effect), *X.T)
    # Bayes' rule: E[u | x, w = 1] - E[u | x, w = 0] for u uniform on {-1, 1}.
    high, low = expit((X[:, 0] + X[:, 2]) / 2 + 1), expit((X[:, 0] + X[:, 2]) / 2 - 1)
    bias = (high - low) / (high + low) + (high - low) / (2 - high - low)
    assert bias.min() > 0.5
    assert_mean_zero(compute_residuals(dataset) * (w / truth.e - (1 - w) / (1 - truth.e)) - bias, *X.T)


@pytest.mark.parametrize("noise", [0.0, 0.5, 1.0])
def test_a_binary_outcome_is_a_thresholded_latent_score(noise):
    dataset = generate_data("binary_outcome", n=LARGE_ROW_COUNT, noise=noise)
    assert dataset.sample.binary
    assert dataset.fresh(5).sample.binary
    assert set(dataset.sample.y) == {0, 1}
    x1, _, x3, x4, x5, _ = dataset.sample.X.T
    latent = (x1 + x3 + x4 * x5 - 1) / 2 + np.random.RandomState(1).normal(0, noise, LARGE_ROW_COUNT)
    assert_mean_zero((latent > 0) - dataset.truth.mu0, x1, x3)


def test_a_propensity_never_rounds_to_0_or_1():
    low, high = compute_logistic_propensity(np.array([-1e4, 1e4]))
    assert 0 < low < high < 1


def test_sum_of_products_matches_reference_values():
    X = np.array([[2.0, 3.0], [1.0, -1.0]])
    assert sum_column_products(X, [(0,), (0, 1, 1)]).tolist() == [20, 2]
    assert sum_column_products(X, []).tolist() == [0, 0]


@pytest.mark.parametrize("name", ["hahn", "binary_outcome", "curth_d", "huang", "hidden_confounder"])
def test_a_study_runs_on_the_generator(run, name):
    candidates = run(f"data={name}", "learner=s,t", "metric=r", "replicates=1").candidates
    assert candidates["status"].tolist() == ["ok", "ok"]
    assert (candidates["root_pehe"] > 0).all()
