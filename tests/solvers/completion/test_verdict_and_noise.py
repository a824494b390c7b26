"""Uneven noise, excess rank, and small or degenerate inputs."""

import re
import tracemalloc

import numpy as np
import pytest
from scipy.signal import lfilter

from altmin import matrix_completion, synthetic
from altmin.metrics import relative_error


def add_uneven_noise(kind):
    rng = np.random.default_rng(0)
    truth = synthetic.low_rank((70, 60), 3).to_dense()
    noise = {
        "rows": rng.normal(size=truth.shape) * np.geomspace(0.01, 1, 70)[:, None],
        "columns": rng.normal(size=truth.shape) * np.geomspace(0.01, 1, 60),
        "tails": 0.05 * rng.standard_t(1.5, truth.shape),
    }[kind]
    return np.where(rng.random(truth.shape) < 0.5, truth + noise, np.nan), truth


@pytest.mark.parametrize("kind", ["rows", "columns", "tails"])
def test_uneven_noise_is_learned_from_the_residuals(kind):
    observed, truth = add_uneven_noise(kind)
    result = matrix_completion(observed)
    error = relative_error(result.estimate, truth)
    shared_error = relative_error(matrix_completion(observed, noise="shared").estimate, truth)
    assert (result.rank, result.per_column_noise) == (3, kind == "columns")
    assert "downweighted" in result.reason
    assert error < 0.8 * shared_error
    assert error / 2 < result.error_estimate < 2 * error


def test_a_finished_checkpoint_keeps_the_noise_model(tmp_path):
    observed, _ = add_uneven_noise("rows")
    first, second = (matrix_completion(observed, checkpoint=tmp_path / "fit.npz") for _ in range(2))
    assert (second.reason, second.error_estimate) == (first.reason, first.error_estimate)


def test_one_noisy_column_sets_no_noise_floor_for_the_others():
    rng = np.random.default_rng(0)
    levels = np.r_[np.full(19, 1e-5), 0.5]
    table = synthetic.low_rank((100, 20), 2).to_dense() + levels * rng.normal(size=(100, 20))
    table[:10, -1] = np.nan
    result = matrix_completion(table, noise="per_column")
    np.testing.assert_allclose(result.column_noise, levels, rtol=0.7)


def test_a_rank_above_the_counting_limit_is_exact_if_a_lower_one_fits():
    observed, truth = synthetic.completion((60, 50), 2, oversampling=4)
    result = matrix_completion(observed, 14)
    assert (result.verdict, result.rank) == ("exact", 14)
    assert relative_error(result.estimate, truth) < 1e-8


def test_memory_follows_the_useful_rank_and_not_the_given_one():
    observed, _ = synthetic.completion((300, 300), 2, oversampling=4, noise=0.3)
    tracemalloc.start()
    result = matrix_completion(observed, 80, workers=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.rank == 80
    assert peak_bytes < 40 * 2**20


def test_the_reason_quotes_the_errors_that_the_baseline_test_compared():
    rng = np.random.default_rng(0)
    table = rng.normal(synthetic.low_rank((120, 10), 1).to_dense(), 0.1)
    table[:, 0] = 1e6 * rng.normal(5, 1, 120)
    result = matrix_completion(table, noise="per_column")
    error, baseline = re.search(r"error (\S+) standard .* against (\S+) ", result.reason).groups()
    assert result.verdict == "approximate"
    assert float(error) < 0.6 * float(baseline)


def test_a_dense_start_of_full_rank_does_not_interpolate():
    observed, truth = synthetic.completion((50, 40), 2, oversampling=5, noise=0.1)
    result = matrix_completion(observed, start=observed.toarray())
    assert (result.verdict, result.rank) == ("approximate", 2)
    assert relative_error(result.estimate, truth) < 0.1


def test_a_tiny_table_is_cross_validated():
    table = np.outer([1, 2, 3, 4, 5], [1.0, 1.7, 2.4]) + np.random.default_rng(0).normal(
        0, 0.05, (5, 3)
    )
    table[0, 0] = np.nan
    result = matrix_completion(table)
    assert (result.verdict, len(result.holdout.values)) == ("approximate", 14)
    assert result.estimate.at(0, 0) == pytest.approx(1, abs=0.2)


def test_noisy_replicates_of_one_row_are_approximate():
    rng = np.random.default_rng(0)
    truth = np.tile(rng.uniform(1, 3, 30), (40, 1))
    result = matrix_completion(
        np.where(rng.random(truth.shape) < 0.6, rng.normal(truth, 0.1), np.nan)
    )
    assert result.verdict == "approximate"
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.5)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("seed", range(40))
def test_degenerate_inputs_give_finite_answers_and_no_false_exact(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 10, 2))
    truth = [
        np.zeros(shape),
        np.full(shape, 7.0),
        np.tile(rng.integers(1, 5, shape[1]), (shape[0], 1)),
        np.outer(rng.normal(size=shape[0]), rng.normal(size=shape[1])),
        rng.normal(size=shape),
    ][seed % 5]
    rows, cols = np.indices(shape)
    is_observed = abs(rows - cols) <= 2 if seed % 2 else rng.random(shape) < 0.7
    is_observed[0, 0] = True
    result = matrix_completion(np.where(is_observed, truth, np.nan))
    estimate = result.estimate.to_dense()
    assert np.isfinite(estimate).all()
    assert np.isfinite(result.error_estimate)
    assert result.verdict != "exact" or np.allclose(estimate, truth, atol=1e-6)


def test_clipped_values_count_in_the_error_estimate():
    rng = np.random.default_rng(0)
    truth = synthetic.low_rank((50, 40), 2).to_dense()
    values = rng.normal(truth, 0.03).clip(max=1.2)
    result = matrix_completion(np.where(rng.random(truth.shape) < 0.6, values, np.nan))
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.3)
    assert "clipped" in result.reason


def test_components_that_fit_drifting_noise_count_as_error():
    rng = np.random.default_rng(0)
    truth = synthetic.low_rank((60, 50), 2).to_dense()
    noise = lfilter([0.1], [1, -0.85], rng.normal(size=truth.shape))
    result = matrix_completion(np.where(rng.random(truth.shape) < 0.7, truth + noise, np.nan))
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.3)
    assert "correlated" in result.reason


def test_a_symmetric_matrix_has_half_as_many_independent_entries():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(50, 2))
    truth = factor @ factor.T
    values = np.where(rng.random(truth.shape) < 0.5, rng.normal(truth, 0.1), np.nan)
    result = matrix_completion(np.triu(values) + np.triu(values, 1).T)
    assert result.error_estimate == pytest.approx(relative_error(result.estimate, truth), rel=0.5)
    assert "symmetry" in result.reason
