"""Outliers with structure, uneven noise and degenerate matrices."""

import numpy as np
import pytest

from altmin import LowRank, State, UnreliableWarning, robust_pca
from altmin.metrics import relative_error
from benchmarks.solvers.pca import make_photometric_images, make_shifted_runs
from benchmarks.structured import robust_pca as families

ignore_unreliable = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


def assert_calibrated(result, truth, max_error):
    error = relative_error(result.estimate, truth)
    assert result.verdict == "approximate"
    assert error < max_error
    assert error / 3 < result.error_estimate < 4 * error


def test_shadows_and_highlights_are_outliers():
    images, truth = make_photometric_images()
    result = robust_pca(images)
    assert result.rank == 3
    assert_calibrated(result, truth, 0.03)


@pytest.mark.parametrize("shape", [(60, 49), (49, 60), (420, 140)])
def test_a_shifted_run_in_each_row_is_outliers(shape):
    X, truth = make_shifted_runs(shape, noise=0.05)
    result = robust_pca(X)
    assert result.rank == 3
    assert_calibrated(result, truth, 0.025)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
def test_noise_free_runs_are_removed_exactly(dtype):
    X, truth = make_shifted_runs((60, 49), noise=0, dtype=dtype)
    result = robust_pca(X)
    assert (result.verdict, result.rank, result.estimate.dtype) == ("exact", 3, dtype)
    assert relative_error(result.estimate, truth) < 1e-5
    assert np.array_equal(result.outliers.toarray() != 0, truth != X)


@pytest.mark.parametrize(
    ("family", "seed", "max_error"),
    [
        (families.make_occluded_block, 2, 0.01),
        (families.make_offset_block, 2, 0.02),
        (families.make_saturated_entries, 4, 0.04),
        (families.make_zero_dropouts, 1, 0.07),
        (families.make_cast_shadows, 100, 0.01),
        (families.make_stuck_sensors, 0, 0.05),
        (families.make_staggered_records, 0, 0.03),
        (families.make_clustered_rows, 200, 0.04),
        (families.make_coherent_factors, 2, 0.03),
    ],
)
def test_the_rank_is_that_of_the_signal(family, seed, max_error):
    problem = family(seed)
    result = problem.solve()
    assert result.rank == np.linalg.matrix_rank(problem.truth)
    assert_calibrated(result, problem.truth, max_error)


def test_components_left_at_the_noise_level_are_dropped():
    X, truth = make_shifted_runs(seed=2)
    assert_calibrated(robust_pca(X), truth, 0.015)


def test_a_specified_rank_escapes_a_component_of_outliers():
    problem = families.make_occluded_block(2)
    assert_calibrated(problem.solve(rank=3), problem.truth, 0.01)


@ignore_unreliable
def test_a_named_method_reports_the_outliers_that_it_absorbed():
    problem = families.make_cast_shadows(0)
    result = problem.solve(method="altproj", max_iter=100)
    error = problem.compute_error(result.estimate)
    assert error > 0.1
    assert result.error_estimate == pytest.approx(error, rel=0.2)


def test_a_restart_continues_the_history_and_the_callback(tmp_path):
    X, truth = make_shifted_runs((60, 49), noise=0.05)
    states = []
    path = tmp_path / "fit.npz"
    result = robust_pca(X, truth=truth, callback=states.append, checkpoint=path)
    assert [state.iteration for state in states] == list(range(1, result.iterations + 1))
    assert result.history.error[-1] == pytest.approx(relative_error(result.estimate, truth))
    assert (np.diff(result.history.calls) > 0).all()
    assert relative_error(robust_pca(X, checkpoint=path).estimate, result.estimate) < 1e-12


@pytest.mark.parametrize("std", [1, 3])
def test_a_column_of_noise_is_weak_and_counts_as_error(make_corrupted_matrix, std):
    X, truth, _ = make_corrupted_matrix((80, 30), 2, 0, noise=0.1)
    X[:, 4] = np.random.default_rng(1).normal(0, std, 80)
    result = robust_pca(X)
    assert list(result.weak_cols) == [4]
    assert_calibrated(result, truth, 0.4)


@pytest.mark.parametrize("axis", [0, 1])
def test_noise_is_learned_by_row_and_by_column(make_corrupted_matrix, axis):
    X, truth, outlier_mask = make_corrupted_matrix((150, 80), 3, 0.05)
    stds = np.geomspace(0.01, 0.3, X.shape[axis])
    noise = np.expand_dims(stds, 1 - axis) * np.random.default_rng(1).normal(size=X.shape)
    result = robust_pca(X + noise)
    assert result.rank == 3
    assert outlier_mask[result.outliers.toarray() != 0].mean() > 0.97
    assert_calibrated(result, truth, 0.03)
    if axis:
        assert np.abs(np.log(result.column_noise / stds)).max() < np.log(2)


def test_a_fit_that_grows_where_nothing_is_observed_is_unreliable():
    problem = families.make_staggered_records(201)
    with pytest.warns(UnreliableWarning, match="no inliers"):
        assert problem.compute_error(problem.solve().estimate) > 1


def test_correlated_noise_is_named_and_increases_the_error_estimate():
    problem = families.make_correlated_noise(0)
    result = problem.solve()
    assert "correlation" in result.reason
    assert_calibrated(result, problem.truth, 0.15)


@pytest.mark.parametrize("shape", [(8, 8), (5, 10), (10, 10), (30, 4)])
@pytest.mark.parametrize("value", [2, -3, 100])
def test_a_constant_matrix_with_one_outlier_is_exact(shape, value):
    X = np.ones(shape)
    X[2, 3] = value
    result = robust_pca(X)
    assert (result.verdict, result.outliers.nnz) == ("exact", 1)
    assert np.abs(result.estimate.to_dense() - 1).max() < 1e-8


def make_degenerate_matrix(seed):
    """Return a tiny matrix of zero, constant or repeated rows, with a few changed entries."""
    rng = np.random.default_rng(seed)
    row_count, column_count = rng.integers(1, 13, 2)
    prototypes = rng.integers(-2, 4, (rng.integers(1, 4), rng.choice([1, column_count])))
    X = prototypes[rng.integers(len(prototypes), size=row_count)] * np.ones(column_count)
    X.flat[rng.integers(X.size, size=rng.integers(4))] = rng.choice([0, 7, -50])
    X.flat[1:] = np.where(rng.random(X.size - 1) < rng.choice([0, 0, 0.2]), np.nan, X.flat[1:])
    return X * 10.0 ** rng.integers(-6, 7)


@ignore_unreliable
@pytest.mark.parametrize("seed", range(24))
def test_degenerate_matrices_give_bounded_estimates_and_no_false_exact(seed):
    X = make_degenerate_matrix(seed)
    result = robust_pca(X, workers=1)
    estimate = result.estimate.to_dense()
    largest_value = np.nanmax(np.abs(X))
    assert np.abs(estimate).max() <= 100 * largest_value
    residual = X - estimate - result.outliers.toarray()
    assert result.verdict != "exact" or np.nanmax(np.abs(residual)) <= 1e-7 * largest_value


@ignore_unreliable
def test_a_diverged_method_is_not_exact():
    factor = np.ones((8, 1))
    factor[2] = 1e12

    def diverge(problem, rank=None):
        yield State(LowRank(factor, factor), 0.0)

    with np.errstate(all="ignore"):
        assert robust_pca(np.ones((8, 8)), method=diverge, workers=1).verdict == "unreliable"
