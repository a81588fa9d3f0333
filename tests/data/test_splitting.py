import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from catebench.data.splitting import Split, split_draw
from catebench.data.synthetic import generate_sleeping_pill
from catebench.nuisances.cross_fitting import assign_folds
from catebench.types import Draw, Sample, Truth


def build_draw(row_count, clusters=None, has_truth=True):
    row_indices = np.arange(float(row_count))
    sample = Sample(row_indices[:, None], row_indices % 2, row_indices, clusters=clusters)
    return Draw(sample, Truth(row_indices) if has_truth else None)


@pytest.mark.parametrize(("row_count", "fraction"), [(3000, 0.3), (101, 0.25), (47, 0.1)])
def test_the_split_equals_train_test_split(row_count, fraction):
    trial = split_draw(build_draw(row_count, has_truth=False), Split(validation=fraction), seed=5)
    train, validation = train_test_split(np.arange(row_count), test_size=fraction, random_state=5)
    assert (trial.train.sample.y.tolist(), trial.validation.sample.y.tolist()) == (train.tolist(), validation.tolist())
    assert trial.test is None


def test_a_fixed_table_reserves_a_test_fraction_and_subsamples_the_rest():
    full, subsampled = (split_draw(build_draw(1000), Split(), 0, n) for n in (None, 200))
    assert [[len(partition.sample) for partition in trial.parts] for trial in (full, subsampled)] == [
        [525, 225, 250],
        [140, 60, 250],
    ]
    assert sorted(np.concatenate([partition.sample.y for partition in full.parts])) == list(range(1000))
    assert all(np.array_equal(partition.sample.y, partition.truth.effect) for partition in subsampled.parts)


def test_a_simulator_draws_fresh_test_rows():
    trial = split_draw(generate_sleeping_pill(0, n=100), Split(), 0)
    assert [len(partition.sample) for partition in trial.parts] == [70, 30, 5000]
    assert not np.isin(trial.test.sample.X, trial.draw.sample.X).any()


@pytest.mark.parametrize("seed", range(5))
def test_no_cluster_spans_two_partitions_or_folds(seed):
    clusters = np.random.RandomState(seed).randint(60, size=500)
    trial = split_draw(build_draw(500, clusters), Split(), seed)
    assert sum(len(set(partition.sample.clusters)) for partition in trial.parts) == len(set(clusters))
    assert sum(len(partition.sample) for partition in trial.parts) == 500
    train = trial.train.sample
    folds = assign_folds(train, 5, seed)
    assert len(set(zip(train.clusters, folds, strict=True))) == len(set(train.clusters))
    assert set(folds) == set(range(5))
