import numpy as np
import pytest

from altmin import InputError, UnreliableWarning, correct_errors, methods
from altmin.metrics import relative_error


@pytest.fixture
def make_corrupted_problem(make_problem):
    def draw_corrupted_problem(m, n, error_count, size=10, dtype=float, signal_count=None):
        A, x = make_problem(m, n, n, dtype=dtype, signal_count=signal_count)
        errors = size * make_problem(1, m, error_count, 1, dtype, signal_count)[1]
        return A, x @ A.T + errors, x, errors

    return draw_corrupted_problem


@pytest.mark.parametrize("dtype", [float, complex, np.float32])
@pytest.mark.parametrize(("m", "n", "error_count"), [(128, 64, 0), (128, 64, 30), (3000, 10, 1200)])
def test_errors_are_found_and_removed(make_corrupted_problem, dtype, m, n, error_count):
    A, y, x, errors = make_corrupted_problem(m, n, error_count, dtype=dtype)
    result = correct_errors(A, y)
    assert (result.verdict, result.estimate.dtype) == ("exact", dtype)
    assert relative_error(result.estimate, x) < (1e-4 if dtype is np.float32 else 1e-9)
    assert np.array_equal(result.outliers, errors != 0)
    assert np.allclose(result.errors, errors, atol=1e-3)


@pytest.mark.parametrize("size", [1e-5, 1e8])
def test_errors_of_any_size(make_corrupted_problem, size):
    A, y, x, errors = make_corrupted_problem(100, 30, 12, size)
    result = correct_errors(A, y)
    assert result.verdict == "exact"
    assert relative_error(result.estimate, x) < 1e-9
    assert np.array_equal(result.outliers, errors != 0)


@pytest.mark.parametrize("method", methods(correct_errors))
def test_named_methods_on_a_batch(make_corrupted_problem, method):
    A, y, x, _ = make_corrupted_problem(80, 20, 8, signal_count=3)
    assert relative_error(correct_errors(A, y, method=method).estimate, x) < 1e-9


@pytest.mark.parametrize(("error_count", "size"), [(0, 1), (30, 10), (30, 1e6)])
def test_small_noise_on_every_measurement(make_corrupted_problem, error_count, size):
    A, y, x, _ = make_corrupted_problem(300, 60, error_count, size)
    result = correct_errors(A, y + 0.1 * np.random.default_rng(5).standard_normal(300))
    error = relative_error(result.estimate, x)
    assert result.verdict == "approximate"
    assert error < 0.012
    assert 0.5 < result.error_estimate / error < 2
    assert result.noise_level == pytest.approx(0.1, rel=0.2)


def test_too_many_errors_and_dependent_columns_are_unreliable(make_corrupted_problem):
    with pytest.warns(UnreliableWarning, match="too many"):
        correct_errors(*make_corrupted_problem(60, 40, 40, size=100)[:2])
    A, y, *_ = make_corrupted_problem(60, 20, 3)
    with pytest.warns(UnreliableWarning, match="ambiguous"):
        correct_errors(np.hstack([A, A[:, :1]]), y)


def test_a_measurement_with_unit_leverage_is_reported(make_corrupted_problem):
    A, _, x, errors = make_corrupted_problem(60, 20, 3)
    A[1:, 0] = 0
    assert "undetectable in 1 " in correct_errors(A, A @ x + errors).reason


def test_a_wide_matrix_is_rejected():
    with pytest.raises(InputError, match="more measurements than unknowns"):
        correct_errors(np.ones((3, 5)), np.ones(3))
