"""Shared code of the two baseline scripts: the data generator, the base models, and the loop over trials.

It imports nothing from catebench, but draws the same rows as experiment=pool_study.
"""

import json
import sys

import numpy as np
from joblib import Parallel, delayed
from lightgbm import LGBMRegressor
from scipy.stats import kendalltau
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import RidgeCV


def make_booster(seed):
    return LGBMRegressor(n_jobs=1, verbose=-1, random_state=seed)


def make_base_models(seed):
    forest = RandomForestRegressor(100, min_samples_leaf=10, random_state=seed)
    return {"linear": RidgeCV(), "forest": forest, "boosting": make_booster(seed)}


def draw_sample(design, rng, row_count):
    X = rng.normal(size=(row_count, 6))
    x1, x2, x3, x4, x5, _ = X.T
    if design == "b":
        effect, e = x1 + np.logaddexp(0, x2), np.full(row_count, 0.5)
        control = np.maximum(x1 + x2, x3).clip(0) + (x4 + x5).clip(0) - effect / 2
    else:
        control = (x4 + x5).clip(0)
        effect, e = (x1 + x2 + x3).clip(0) - control, 1 / (1 + np.exp(-x1) + np.exp(-x2))
    noise = rng.normal(size=row_count)
    w = rng.binomial(1, e)
    return X, w, control + w * effect + noise, effect


def run_trial(design, seed, fit_pool, score_pool):
    rng = np.random.RandomState(seed)
    X, w, y, _ = draw_sample(design, rng, 3000)
    X_test, _, _, effect = draw_sample(design, rng, 2000)
    validation, train = np.split(np.random.RandomState(seed).permutation(3000), [1000])
    predictions = fit_pool(X[train], w[train], y[train], np.vstack([X[validation], X_test]), seed)
    errors = [np.sqrt(np.mean((prediction[1000:] - effect) ** 2)) for prediction in predictions.values()]
    held_out = {name: prediction[:1000] for name, prediction in predictions.items()}
    losses = score_pool(held_out, X[validation], w[validation], y[validation], seed)
    return np.mean(errors), min(errors), np.mean([kendalltau(loss, errors).statistic for loss in losses])


def main(fit_pool, score_pool):
    replicates = int(sys.argv[1]) if sys.argv[1:] else 4
    trials = [delayed(run_trial)(design, seed, fit_pool, score_pool) for design in "bd" for seed in range(replicates)]
    mean, best, kendall = np.mean(Parallel(n_jobs=-1)(trials), axis=0)
    print(json.dumps({"mean": mean, "best": best, "kendall": kendall}))
