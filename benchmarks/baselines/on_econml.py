"""The pool study scripted on EconML, which has no DR or plug-in scorer of its own."""

import numpy as np
from econml.dml import NonParamDML
from econml.dr import DRLearner
from econml.metalearners import SLearner, TLearner, XLearner
from pool import main, make_base_models, make_booster
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold


def fit_pool(X, w, y, X_new, seed):
    predictions = {}
    for name, model in make_base_models(seed).items():
        common_parameters = {"model_final": model, "cv": 5, "random_state": seed}
        learners = {
            "s": SLearner(overall_model=model),
            "t": TLearner(models=model),
            "x": XLearner(models=model, propensity_model=LogisticRegression()),
            "dr": DRLearner(
                model_regression=make_booster(seed), model_propensity=LogisticRegression(), **common_parameters
            ),
            "r": NonParamDML(
                model_y=make_booster(seed), model_t=LogisticRegression(), discrete_treatment=True, **common_parameters
            ),
        }
        for kind, learner in learners.items():
            learner.fit(y, w, X=X)
            predictions[f"{kind}/{name}"] = learner.effect(X_new)
    return predictions


def score_pool(predictions, X, w, y, seed):
    mu0, mu1, m, e = np.empty((4, len(y)))
    for train_indices, test_indices in StratifiedKFold(5, shuffle=True, random_state=seed).split(X, w):
        for target, row_indices in (
            (mu0, train_indices[w[train_indices] == 0]),
            (mu1, train_indices[w[train_indices] == 1]),
            (m, train_indices),
        ):
            target[test_indices] = make_booster(seed).fit(X[row_indices], y[row_indices]).predict(X[test_indices])
        e[test_indices] = (
            LogisticRegression()
            .fit(X[train_indices], w[train_indices])
            .predict_proba(X[test_indices])[:, 1]
            .clip(0.02, 0.98)
        )
    effects = np.array(list(predictions.values()))
    scores = mu1 - mu0 + w * (y - mu1) / e - (1 - w) * (y - mu0) / (1 - e)
    errors = effects - scores, y - m - (w - e) * effects, effects - (mu1 - mu0)
    return [(error**2).mean(axis=1) for error in errors]


if __name__ == "__main__":
    main(fit_pool, score_pool)
