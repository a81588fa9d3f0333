"""The meta-learners, and the baselines that predict no heterogeneity.

In the formulas, tau is the estimated effect, e = P(w = 1 | x), m = E[y | x], and mu0 and mu1 are E[y | x] in each arm.
"""

import numpy as np

from catebench import pseudo
from catebench.learners.base import Learner, PseudoOutcomeLearner, TwoStageLearner
from catebench.models.model import as_model
from catebench.nuisances.targets import fit_balanced_arms
from catebench.registry import learners
from catebench.types import Array, Nuisances, Sample


@learners.register("zero")
class ZeroLearner(Learner):
    """No effect: 0 for every row.

    tau(x) = 0. It is a baseline, and ignores ``model``.

    Parameters
    ----------
    model, random_state
        As for `Learner`.
    """

    uses_model = False

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return np.zeros(len(X))


@learners.register("constant")
class ConstantLearner(TwoStageLearner):
    """Constant effect (Robins et al. 1994): the mean of the cross-fitted doubly robust score, for every row.

    tau(x) = mean(mu1 - mu0 + w (y - mu1) / e - (1 - w) (y - mu0) / (1 - e)), weighted by any row weights and stored as
    ``ate_``. It is a baseline, and ignores ``model``.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Robins, Rotnitzky and Zhao (1994). Estimation of regression coefficients when some regressors are not always
    observed.
    """

    needs = ("mu0", "mu1", "e")
    uses_model = False

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        self.ate_ = float(sample.mean(pseudo.doubly_robust(sample, nuisances.mu0, nuisances.mu1, nuisances.e)))

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return np.full(len(X), self.ate_)


@learners.register("s")
class SLearner(Learner):
    """S-learner (Künzel et al. 2019): one outcome model on (x, w), and mu(x, 1) - mu(x, 0).

    ``model`` estimates mu(x, w) = E[y | x, w] on all rows. With a linear ``model``, the effect is constant.

    Parameters
    ----------
    model, random_state
        As for `Learner`.

    References
    ----------
    Künzel, Sekhon, Bickel and Yu (2019). Metalearners for estimating heterogeneous treatment effects using machine
    learning.
    """

    builds_on = ("mu_s",)

    def predict_arms(self, X: Array, nuisances: Nuisances) -> Array:
        return nuisances.mu_s

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        control, treated = self.predict_arms(X, nuisances)
        return treated - control


@learners.register("s_interactions")
class SInteractionsLearner(SLearner):
    """S-learner with interactions (Curth and van der Schaar 2023): one outcome model on (x, w, w x).

    tau(x) = mu(x, 1) - mu(x, 0), where ``model`` estimates mu(x, w) = E[y | x, w]. The products w x let a linear or
    additive ``model`` fit a heterogeneous effect.

    Parameters
    ----------
    model, random_state
        As for `Learner`.

    References
    ----------
    Curth and van der Schaar (2023). In search of insights, not magic bullets.
    """

    builds_on = ("mu_interactions",)

    def predict_arms(self, X: Array, nuisances: Nuisances) -> Array:
        return nuisances.mu_interactions


@learners.register("projected_s")
class ProjectedSLearner(Learner):
    """Projected S-learner (Mahajan et al. 2024): regress the S-learner's effects, mu(x, 1) - mu(x, 0), on x.

    One copy of ``model`` estimates mu(x, w) = E[y | x, w], and a second one fits the effects on the same rows.

    Parameters
    ----------
    model, random_state
        As for `Learner`.

    References
    ----------
    Mahajan, Mitliagkas, Neal and Syrgkanis (2024). Empirical analysis of model selection for heterogeneous causal
    effect estimation.
    """

    builds_on = ("mu_s",)

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        control, treated = nuisances.mu_s
        self.effect_ = self.fit_base("effect", sample, treated - control)

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return self.effect_.predict(X)


@learners.register("t")
class TLearner(Learner):
    """T-learner (Künzel et al. 2019): one outcome model for each arm, and mu1(x) - mu0(x).

    Copies of ``model`` estimate mu0(x) = E[y | x, w = 0] and mu1(x) = E[y | x, w = 1].

    Parameters
    ----------
    model, random_state
        As for `Learner`.

    References
    ----------
    Künzel, Sekhon, Bickel and Yu (2019). Metalearners for estimating heterogeneous treatment effects using machine
    learning.
    """

    builds_on = ("mu0", "mu1")

    def predict_arms(self, X: Array, nuisances: Nuisances) -> Array:
        return np.stack([nuisances.mu0, nuisances.mu1])

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return nuisances.mu1 - nuisances.mu0


@learners.register("x")
class XLearner(TwoStageLearner):
    """X-learner (Künzel et al. 2019): regress imputed effects in each arm, and blend as e tau0 + (1 - e) tau1.

    tau0 regresses mu1 - y on x in the control rows, and tau1 regresses y - mu0 on x in the treated rows. mu0 and mu1
    are the T-learner's copies of ``model``. Each predicts only the other arm's rows, so nothing is cross-fitted, and
    ``outcome_model`` and ``folds`` are unused.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Künzel, Sekhon, Bickel and Yu (2019). Metalearners for estimating heterogeneous treatment effects using machine
    learning.
    """

    builds_on = ("mu0", "mu1", "e")

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        imputed = pseudo.compute_ra_transform(sample, nuisances.mu0, nuisances.mu1)
        control, treated = sample.w == 0, sample.w == 1
        self.control_effect_ = self.fit_base("control effect", sample.take(control), imputed[control])
        self.treated_effect_ = self.fit_base("treated effect", sample.take(treated), imputed[treated])

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return nuisances.e * self.control_effect_.predict(X) + (1 - nuisances.e) * self.treated_effect_.predict(X)


@learners.register("domain_adaptation")
class DomainAdaptationLearner(TwoStageLearner):
    """Domain adaptation learner (EconML): regress effects imputed by arm models weighted toward the other arm on x.

    mu0 is fitted on the control rows with weights e / (1 - e), and mu1 on the treated rows with weights (1 - e) / e,
    each at most 100. The final target is w (y - mu0) + (1 - w) (mu1 - y). All three are copies of ``model``, which must
    take row weights. Nothing is cross-fitted, so ``outcome_model`` and ``folds`` are unused.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    ``econml.metalearners.DomainAdaptationLearner``.
    """

    builds_on = ("e",)
    weighted = True

    def fit_effect(self, sample: Sample, nuisances: Nuisances) -> None:
        mu0, mu1 = fit_balanced_arms(sample, self.random_state, as_model(self.model), nuisances).predict(sample.X)
        self.effect_ = self.fit_base("effect", sample, pseudo.compute_ra_transform(sample, mu0, mu1))

    def predict_effect(self, X: Array, nuisances: Nuisances) -> Array:
        return self.effect_.predict(X)


@learners.register("dr")
class DRLearner(PseudoOutcomeLearner):
    """DR-learner (Kennedy 2023): regress the cross-fitted doubly robust score on x.

    The score is mu1 - mu0 + w (y - mu1) / e - (1 - w) (y - mu0) / (1 - e). Its mean given x is the effect if either e
    or both of mu0 and mu1 are correct.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Kennedy (2023). Towards optimal doubly robust estimation of heterogeneous causal effects.
    """

    needs = ("mu0", "mu1", "e")

    def pseudo_outcome(self, sample: Sample, nuisances: Nuisances) -> Array:
        return pseudo.doubly_robust(sample, nuisances.mu0, nuisances.mu1, nuisances.e)


@learners.register("r")
class RLearner(PseudoOutcomeLearner):
    """R-learner (Nie and Wager 2021): minimize the R-loss, as (y - m) / (w - e) regressed with weights (w - e)^2.

    The R-loss is the mean of ((y - m) - (w - e) tau(x))^2, with m and e cross-fitted. ``model`` must take row weights.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Nie and Wager (2021). Quasi-oracle estimation of heterogeneous treatment effects.
    """

    needs = ("m", "e")
    weighted = True

    def pseudo_outcome(self, sample: Sample, nuisances: Nuisances) -> Array:
        return pseudo.compute_residual_ratio(sample, nuisances.m, nuisances.e)

    def compute_row_weights(self, sample: Sample, nuisances: Nuisances) -> Array:
        return (sample.w - nuisances.e) ** 2


@learners.register("u")
class ULearner(PseudoOutcomeLearner):
    """U-learner (Künzel et al. 2019): regress (y - m) / (w - e) on x, without the R-learner's weights.

    m and e are cross-fitted. The target has a high variance where e is near 0 or 1.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Künzel, Sekhon, Bickel and Yu (2019). Metalearners for estimating heterogeneous treatment effects using machine
    learning.
    """

    needs = ("m", "e")

    def pseudo_outcome(self, sample: Sample, nuisances: Nuisances) -> Array:
        return pseudo.compute_residual_ratio(sample, nuisances.m, nuisances.e)


@learners.register("ipw")
class IPWLearner(PseudoOutcomeLearner):
    """IPW-learner (Horvitz and Thompson 1952): regress w y / e - (1 - w) y / (1 - e) on x.

    e is cross-fitted, and ``outcome_model`` is unused. The estimate is not invariant to a shift of y.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Horvitz and Thompson (1952). A generalization of sampling without replacement from a finite universe.
    """

    needs = ("e",)

    def pseudo_outcome(self, sample: Sample, nuisances: Nuisances) -> Array:
        return pseudo.compute_ipw_transform(sample, nuisances.e)


@learners.register("ra")
class RALearner(PseudoOutcomeLearner):
    """RA-learner (Curth and van der Schaar 2021): regress w (y - mu0) + (1 - w) (mu1 - y) on x.

    mu0 and mu1 are cross-fitted, and ``propensity_model`` and ``clip`` are unused.

    Parameters
    ----------
    model, random_state, outcome_model, propensity_model, folds, clip
        As for `TwoStageLearner`.

    References
    ----------
    Curth and van der Schaar (2021). Nonparametric estimation of heterogeneous treatment effects: from theory to
    learning algorithms.
    """

    needs = ("mu0", "mu1")

    def pseudo_outcome(self, sample: Sample, nuisances: Nuisances) -> Array:
        return pseudo.compute_ra_transform(sample, nuisances.mu0, nuisances.mu1)
