"""The pool study scripted on causalml, with one propensity fit per trial and one thread per worker."""

import pandas as pd
from causalml.inference.meta import BaseDRRegressor, BaseRLearner, BaseSRegressor, BaseTRegressor, BaseXRegressor
from causalml.metrics import dr_score, plug_in_t_score, rlearner_score
from pool import main, make_base_models, make_booster
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict


def fit_pool(X, w, y, X_new, seed):
    propensity = LogisticRegression().fit(X, w)
    p, p_new = (propensity.predict_proba(features)[:, 1] for features in (X, X_new))
    predictions = {}
    for name, model in make_base_models(seed).items():
        s, t, x = BaseSRegressor(model), BaseTRegressor(model), BaseXRegressor(model)
        dr = BaseDRRegressor(make_booster(seed), treatment_effect_learner=model)
        r = BaseRLearner(outcome_learner=make_booster(seed), effect_learner=model, random_state=seed, cv_n_jobs=1)
        s.fit(X, w, y)
        t.fit(X, w, y)
        x.fit(X, w, y, p=p)
        dr.fit(X, w, y, p=p, seed=seed)
        r.fit(X, w, y, p=p, verbose=False)
        effects = [s.predict(X_new), t.predict(X_new), x.predict(X_new, p=p_new), dr.predict(X_new), r.predict(X_new)]
        predictions |= {f"{index}/{name}": effect.ravel() for index, effect in enumerate(effects)}
    return predictions


def score_pool(predictions, X, w, y, seed):
    table = pd.DataFrame(predictions).assign(w=w, y=y)
    p = cross_val_predict(LogisticRegression(), X, w, method="predict_proba")[:, 1]
    residuals = pd.DataFrame(predictions).assign(
        y_residual=y - cross_val_predict(make_booster(seed), X, y), w_residual=w - p
    )
    return [
        dr_score(table, X, p=p, learner=make_booster(seed), random_state=seed),
        rlearner_score(residuals, y_residual_col="y_residual", w_residual_col="w_residual"),
        plug_in_t_score(table, X, learner=make_booster(seed), random_state=seed),
    ]


if __name__ == "__main__":
    main(fit_pool, score_pool)
