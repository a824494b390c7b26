"""Bands, linked blocks and missing regions: the answer, and the verdict on it."""

import numpy as np
import pytest

from altmin import UnreliableWarning, matrix_completion, synthetic
from altmin.metrics import relative_error
from altmin.solvers.completion import fitting, normal_equations


def make_band(shape=(60, 60), half_width=6, noise=0.0, dtype=float, seed=0):
    rng = np.random.default_rng(seed)
    truth = synthetic.low_rank(shape, 3, dtype=dtype, rng=rng).to_dense()
    rows, cols = np.indices(shape)
    is_observed = abs(rows * shape[1] / shape[0] - cols) <= half_width
    return np.where(is_observed, truth + noise * rng.normal(size=shape), np.nan), truth


@pytest.mark.parametrize(
    ("rank", "dtype"), [(3, float), (None, float), (None, complex), (5, float)]
)
def test_a_band_is_recovered_exactly(rank, dtype):
    observed, truth = make_band(dtype=dtype)
    result = matrix_completion(observed, rank)
    assert result.verdict == "exact"
    assert relative_error(result.estimate, truth) < 1e-8


@pytest.mark.parametrize("shape", [(60, 45), (45, 60)])
def test_the_error_estimate_of_a_noisy_band_covers_the_corners(shape):
    observed, truth = make_band(shape, noise=0.01)
    result = matrix_completion(observed)
    error = relative_error(result.estimate, truth)
    assert (result.verdict, result.rank) == ("approximate", 3)
    assert error < 0.1
    assert error / 2 < result.error_estimate < 2 * error
    assert "only weakly" in result.reason


def test_cg_steps_recover_a_wide_band(monkeypatch):
    monkeypatch.setattr(normal_equations, "MAX_DENSE_COST", 0)
    observed, truth = make_band((30, 40), half_width=10)
    result = matrix_completion(observed, 3, method="variable_projection")
    assert result.verdict == "exact"
    assert relative_error(result.estimate, truth) < 1e-8


def test_a_local_minimum_beyond_the_search_limit_is_not_reported_as_accurate(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_DENSE_COST", 0)
    monkeypatch.setattr(fitting, "search_minima", lambda *arguments, **keywords: None)
    observed, truth = make_band(noise=0.01)
    with pytest.warns(UnreliableWarning, match="estimated relative error"):
        result = matrix_completion(observed, 3)
    assert relative_error(result.estimate, truth) > 0.4


def test_two_blocks_with_fewer_shared_columns_than_the_rank_are_unreliable():
    rng = np.random.default_rng(0)
    truth = synthetic.low_rank((50, 31), 3).to_dense()
    rows, cols = np.indices(truth.shape)
    is_observed = np.where(rows < 25, cols <= 15, cols >= 15)
    with pytest.warns(UnreliableWarning, match="only weakly"):
        matrix_completion(np.where(is_observed, rng.normal(truth, 0.02), np.nan))


def test_a_hidden_block_of_random_walks_continues_from_the_last_values():
    rng = np.random.default_rng(0)
    truth = (rng.normal(size=(45, 30)) + rng.normal(0.3, 1, 30)).cumsum(axis=1)
    observed = truth.copy()
    observed[:15, 15:] = np.nan
    result = matrix_completion(observed)
    error = relative_error(result.estimate, truth)
    # For independent increments, the last value plus the other rows' trend is nearly optimal.
    observed[:15, 15:] = truth[:15, 14:15] + (truth[15:, 15:] - truth[15:, 14:15]).mean(0)
    assert "random walks" in result.reason
    assert error < 1.15 * relative_error(observed, truth)
    assert error / 2 < result.error_estimate < 2 * error
