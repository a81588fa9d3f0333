import numpy as np
import pytest
from scipy import stats

from catebench.evaluation.oracle import Oracle, rank_losses
from catebench.scoring import compute_covariance, compute_standard_error, summarize_losses
from catebench.study import PEHE
from catebench.types import Sample


def make_sample(row_count, **fields):
    return Sample(np.zeros((row_count, 1)), np.zeros(row_count), np.zeros(row_count), **fields)


def make_oracle(*constants):
    """Build an oracle with a true effect of zero, so each root PEHE is the absolute value of its constant."""
    return Oracle(PEHE, np.repeat(np.array(constants, dtype=float)[:, None], 2, axis=1), np.zeros(2), make_sample(2))


def test_root_pehe_matches_hand_calculation():
    assert Oracle(PEHE, np.array([[4.0, 0.0]]), np.array([1.0, 4.0]), make_sample(2)).values == pytest.approx(
        [12.5**0.5]
    )


def test_tied_selection_averages_over_tied_candidates():
    result = make_oracle(1, 2, 4).evaluate_selection(np.array([0.5, 0, 0.5]), blend=False)
    assert result == {"top1": 0.5, "regret": 1.5, "relative_regret": 1.5, "root_pehe": 2.5}


def test_a_blend_can_beat_the_best_and_has_no_top1():
    result = make_oracle(1, -2).evaluate_selection(np.array([0.5, 0.5]), blend=True)
    assert (result["regret"], np.isnan(result["top1"])) == (-0.5, True)


def test_identical_predictions_count_once_in_the_median():
    assert make_oracle(1, 2, 9, 9, 9, 9).median_gap == 1


def test_undefined_statistics_are_nan():
    assert np.isnan(list(make_oracle(1, 2, 3).compute_rank_correlations(rank_losses(np.zeros(3))).values())).all()
    assert np.isnan(make_oracle(0, 1).evaluate_selection(np.array([0.0, 1.0]), blend=False)["relative_regret"])
    assert rank_losses(np.array([3, np.nan, 1, 3])).tolist()[::2] == [2.5, 1]


def test_rank_correlations_match_hand_calculation():
    oracle = make_oracle(1, 2, 3, 4)
    correlations = oracle.compute_rank_correlations(np.array([1.0, 3, 2, 4]))
    assert correlations == pytest.approx({"kendall": 2 / 3, "spearman": 0.8})
    correlations = oracle.compute_rank_correlations(np.array([1.5, 1.5, np.nan, 3]))
    assert correlations == pytest.approx({"kendall": 2 / 6**0.5, "spearman": 3**0.5 / 2})


def test_perfect_ranking_has_correlations_of_exactly_one():
    for candidate_count in range(2, 30):
        ranks = np.arange(1.0, candidate_count + 1)
        assert make_oracle(*ranks).compute_rank_correlations(ranks) == {"kendall": 1, "spearman": 1}


def test_scores_and_standard_errors_match_scipy():
    losses = np.random.RandomState(0).exponential(size=(3, 40))
    assert compute_standard_error(losses, make_sample(40)) == pytest.approx(stats.sem(losses, axis=1))
    assert compute_covariance(losses, make_sample(40)) == pytest.approx(np.cov(losses) / 40)
    assert summarize_losses(np.array([[0.0, 0, 9]]), make_sample(3, weights=np.array([1.0, 1, 2])), 1).score == [4.5]


def test_copies_of_a_row_in_one_cluster_add_no_precision():
    losses = np.random.RandomState(0).exponential(size=(2, 30))
    copied = compute_standard_error(np.tile(losses, 4), make_sample(120, clusters=np.tile(np.arange(30), 4)))
    assert copied == pytest.approx(stats.sem(losses, axis=1))
