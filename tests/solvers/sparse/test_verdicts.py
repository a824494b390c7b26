import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import block_diag

from altmin import InputError, UnreliableWarning, operators, sparse_recovery
from altmin.metrics import relative_error

ignore_unreliable_warning = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


@pytest.mark.parametrize("method", ["auto", "basis_pursuit", "omp", "minimum_energy"])
def test_a_dense_signal_is_unreliable(make_problem, method):
    A, x = make_problem(30, 100, 100)
    with pytest.warns(UnreliableWarning, match="not sparse enough"):
        assert sparse_recovery(A, A @ x, method=method, max_iter=200).verdict == "unreliable"


@ignore_unreliable_warning
@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 16), st.booleans(), st.booleans())
def test_exact_is_never_wrong(make_problem, seed, m, k, signs, single):
    A, x = make_problem(m, 16, k, seed, np.float32 if single else float)
    A = np.sign(A) if signs else A
    result = sparse_recovery(A, A @ x)
    assert result.verdict != "exact" or relative_error(result.estimate, x) < 1e-4


@ignore_unreliable_warning
@pytest.mark.parametrize("structure", ["repeated rows", "low rank", "one full block"])
def test_redundant_measurements_do_not_make_a_fit_exact(make_problem, structure):
    A, x = make_problem(12, 40, 30)
    if structure == "one full block":
        other, z = make_problem(60, 80, 3, seed=1)
        A, x = block_diag(A, other), np.append(x, z)
    else:
        A = (
            np.tile(A, (3, 1))
            if structure == "repeated rows"
            else make_problem(36, 12, 1, seed=1)[0] @ A
        )
    assert sparse_recovery(A, A @ x).verdict != "exact"


@ignore_unreliable_warning
@pytest.mark.parametrize("method", ["auto", "omp", "basis_pursuit"])
@pytest.mark.parametrize("dtype", [float, np.float32])
def test_duplicates_are_reported(make_problem, method, dtype):
    A, x = make_problem(50, 120, 6, dtype=dtype)
    active_column, inactive_column = np.flatnonzero(x)[0], np.flatnonzero(x == 0)[-1]
    A[:, inactive_column] = -A[:, active_column]
    result = sparse_recovery(A, A @ x, method=method)
    assert result.verdict != "exact"
    assert "ambiguous" in result.reason
    assert np.flatnonzero(result.ambiguous).tolist() == [active_column, inactive_column]
    assert relative_error(A @ result.estimate, A @ x) < 1e-5


def test_zero_columns_and_inactive_duplicates_stay_exact(make_problem):
    A, x = make_problem(50, 120, 6)
    a, b, c = np.flatnonzero(x == 0)[:3]
    A[:, a], A[:, b] = 0, A[:, c]
    result = sparse_recovery(A, A @ x)
    assert result.verdict == "exact"
    assert result.unseen.tolist() == [a]
    assert np.allclose(result.estimate, x)


@ignore_unreliable_warning
def test_samples_of_a_spiky_signal_are_not_exact(make_problem):
    A, x = operators.RandomSamples(200, 100), make_problem(1, 200, 10)[1]
    result = sparse_recovery(A, A @ x)
    assert result.verdict != "exact"
    assert "no measurement depends" in result.reason.lower()


def test_zero_y_is_exact_and_zero_matrix_is_unreliable(make_problem):
    result = sparse_recovery(make_problem(20, 50, 1)[0], np.zeros(20))
    assert (result.verdict, result.sparsity, result.estimate.any()) == ("exact", 0, False)
    with pytest.warns(UnreliableWarning):
        assert not sparse_recovery(np.zeros((20, 50)), np.ones(20)).estimate.any()


@pytest.mark.parametrize("k", [5, 40])
def test_a_tall_matrix_works(make_problem, add_noise, k):
    A, x = make_problem(120, 40, k)
    assert sparse_recovery(A, A @ x).verdict == "exact"
    result = sparse_recovery(A, add_noise(A @ x, 0.1)[0])
    assert 0.5 < result.error_estimate / relative_error(result.estimate, x) < 2


def test_missing_measurements_are_excluded(make_problem):
    A, x = make_problem(50, 120, 6)
    y = np.where(np.arange(50) % 9, A @ x, np.nan)
    assert np.allclose(sparse_recovery(A, y).estimate, x)
    assert sparse_recovery(A, y, robust=True).outliers.shape == (50,)


def test_a_run_that_reaches_max_iter_is_unreliable(make_problem):
    A, x = make_problem(100, 300, 52)
    with pytest.warns(UnreliableWarning, match="stopped"):
        assert not sparse_recovery(A, A @ x, max_iter=2).converged


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": np.ones(19)}, "20 measurements, but y has shape"),
        ({"y": np.ones((20, 3))}, "pass y.T"),
        ({"y": np.full(20, np.inf)}, "infinite"),
        ({"A": np.full((20, 50), np.nan)}, "NaN"),
        ({"known_support": [3, 50]}, "index 50, which is out of range"),
        ({"known_support": [-1]}, "out of range"),
        ({"known_support": [0.5]}, "integer indices"),
        ({"known_support": np.ones(9, bool)}, "each of the 50"),
        ({"weights": np.ones(9)}, "each of the 50"),
        ({"weights": -np.ones(50)}, "non-negative"),
        ({"basis": "cosines"}, "Unknown basis"),
        ({"basis": np.eye(49)}, "49 entries"),
        ({"sparsity": 21}, "more than the 20"),
        ({"noise": -1}, "standard deviation"),
        ({"start": np.ones(3)}, "start has shape"),
        ({"method": "modified_cs"}, "requires known_support"),
        ({"method": "omp", "nonnegative": True}, "does not support nonnegative"),
    ],
)
def test_invalid_input_raises_input_error(make_problem, overrides, message):
    with pytest.raises(InputError, match=message):
        sparse_recovery(**{"A": make_problem(20, 50, 1)[0], "y": np.ones(20)} | overrides)
