import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from scipy.sparse.linalg import aslinearoperator

from altmin import operators, sparse_recovery
from altmin.metrics import relative_error
from altmin.solvers.sparse.dictionary import DenseDictionary
from altmin.solvers.sparse.kernels_numba import solve_supports


def assert_exact(result, x, max_error=1e-8):
    assert result.verdict == "exact", result.reason
    assert relative_error(result.estimate, x) < max_error


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128, np.complex64])
@pytest.mark.parametrize("k", [8, 36])
def test_every_dtype_is_recovered_and_preserved(make_problem, dtype, k):
    A, x = make_problem(100, 300, k, dtype=dtype)
    y = A @ x
    original_A = A.copy()
    A.flags.writeable = y.flags.writeable = False
    result = sparse_recovery(A, y)
    assert_exact(result, x, 1e-8 if np.finfo(dtype).bits == 64 else 1e-5)
    assert result.estimate.dtype == dtype
    assert np.array_equal(result.support, x != 0)
    assert np.array_equal(A, original_A)


@pytest.mark.parametrize("seed", range(3))
def test_recovery_exceeds_the_l1_phase_transition(make_problem, seed):
    A, x = make_problem(250, 1000, 110, seed)
    assert_exact(sparse_recovery(A, A @ x), x)


@pytest.mark.parametrize(
    "transform",
    [
        lambda A: lfilter([1], [1, -0.95], A),
        lambda A: A * np.geomspace(1e-2, 1e2, A.shape[1]),
        lambda A: A * np.geomspace(1e-2, 1e2, len(A))[:, None],
        lambda A: A > 0,
        lambda A: sp.csr_array(A * (np.abs(A) > 1.5)),
        aslinearoperator,
        pylops.MatrixMult,
    ],
)
def test_structured_matrices_and_linear_operators(make_problem, transform):
    A, x = make_problem(120, 400, 32)
    A = transform(A)
    assert_exact(sparse_recovery(A, A @ x), x)


@given(st.integers(0, 999), st.integers(-25, 25), st.integers(-12, 12))
def test_recovery_is_scale_equivariant(make_problem, seed, y_exponent, A_exponent):
    A, x = make_problem(40, 100, 5, seed)
    assert_exact(
        sparse_recovery(A * 10.0**A_exponent, A @ x * 10.0**y_exponent),
        x * 10.0 ** (y_exponent - A_exponent),
    )


@pytest.mark.parametrize("dtype", [float, complex, np.float32])
def test_noisy_error_is_close_to_the_oracle_error(make_problem, add_noise, dtype):
    A, x = make_problem(250, 1000, 40, dtype=dtype)
    y, sigma = add_noise(A @ x, 0.03)
    y = y.astype(dtype)
    result = sparse_recovery(A, y)
    oracle = np.zeros_like(x)
    oracle[x != 0] = np.linalg.lstsq(A[:, x != 0], y)[0]
    error = relative_error(result.estimate, x)
    assert result.verdict == "approximate"
    assert error < 1.5 * relative_error(oracle, x)
    assert 0.5 < result.error_estimate / error < 2
    assert result.noise_level == pytest.approx(sigma, rel=0.25)


def test_the_error_of_a_compressible_signal_is_estimated(make_problem):
    A, _ = make_problem(150, 500, 1)
    x = np.random.default_rng(1).permutation(np.arange(1, 501) ** -1.3)
    result = sparse_recovery(A, A @ x)
    assert result.verdict == "approximate"
    assert 0.5 < result.error_estimate / relative_error(result.estimate, x) < 2


def test_a_batch_has_a_verdict_for_each_signal(make_problem, add_noise):
    A, x = make_problem(60, 150, 6, signal_count=40)
    y = x @ A.T
    y[3], y[5], x[5] = add_noise(y[3], 0.02)[0], 0, 0
    result = sparse_recovery(A, y, workers=1)
    assert result.verdict == "approximate"
    assert np.flatnonzero(result.verdicts != "exact").tolist() == [3]
    assert np.allclose(np.delete(result.estimate, 3, 0), np.delete(x, 3, 0), atol=1e-9)


def test_result_is_independent_of_worker_count(make_problem):
    A, x = make_problem(64, 1000, 4, signal_count=1100)
    serial, parallel = (sparse_recovery(A, x @ A.T, workers=workers) for workers in (1, 2))
    assert_exact(serial, x)
    assert np.allclose(serial.estimate, parallel.estimate, atol=1e-12)


def test_the_compiled_solve_matches_its_reference(make_problem):
    A, x = make_problem(30, 50, 11, dtype=complex, signal_count=5)
    dictionary = DenseDictionary(A, np.linalg.norm(A, axis=0), 5)
    out = np.zeros_like(x)
    x[0] = 0
    solve_supports(dictionary.get_gram(), x != 0, x, 1e-15, out)
    assert np.allclose(out, dictionary.solve_normal_equations(x != 0, x))


@pytest.mark.parametrize("basis", ["dct", "haar", "wavelet", "matrix"])
def test_the_estimate_is_the_signal_and_not_its_coefficients(make_problem, basis):
    A, coefficients = make_problem(60, 128, 7)
    basis = make_problem(128, 128, 1, seed=5)[0] if basis == "matrix" else basis
    x = operators.as_basis(basis, 128) @ coefficients
    result = sparse_recovery(A, A @ x, basis=basis)
    assert_exact(result, x)
    assert np.allclose(result.coefficients, coefficients)


def test_a_real_signal_stays_real_in_the_fourier_basis():
    x = np.cos(2 * np.pi * np.outer(np.arange(256), [9, 40]) / 256 + 1).sum(1)
    A = operators.RandomSamples(256, 40)
    result = sparse_recovery(A, A @ x, basis="fourier")
    assert_exact(result, x)
    assert result.estimate.dtype == float


def test_a_real_signal_needs_half_as_many_complex_measurements(make_problem):
    A, x = make_problem(40, 200, 1, dtype=complex)[0], make_problem(40, 200, 26)[1]
    result = sparse_recovery(A, A @ x, real=True)
    assert_exact(result, x)
    assert result.estimate.dtype == float


@pytest.mark.parametrize("option", ["known_support", "weights"])
def test_partly_wrong_knowledge_of_the_support_helps(make_problem, option):
    A, x = make_problem(100, 500, 65)
    known = np.append(np.flatnonzero(x)[:56], np.flatnonzero(x == 0)[:8])
    hint = known if option == "known_support" else np.where(np.isin(range(500), known), 0.1, 1)
    assert_exact(sparse_recovery(A, A @ x, **{option: hint}), x)


def test_nonnegativity_helps(make_problem):
    A, x = make_problem(100, 400, 52)
    assert_exact(sparse_recovery(A, A @ np.abs(x), nonnegative=True), np.abs(x))


@pytest.mark.parametrize("size", [1, 1e2, 1e6])
@pytest.mark.parametrize("level", [0, 0.01])
def test_gross_errors_are_found(make_problem, add_noise, size, level):
    A, x = make_problem(150, 300, 15)
    errors = make_problem(1, 150, 20, seed=3)[1]
    errors = size * (errors + 2 * np.sign(errors))
    result = sparse_recovery(A, add_noise(A @ x, level)[0] + errors, robust=True)
    assert result.verdict == ("approximate" if level else "exact")
    assert relative_error(result.estimate, x) < 2 * level + 1e-8
    assert (result.outliers != (errors != 0)).sum() <= (2 if level else 0)
    assert relative_error(result.errors, errors) < 2 * level + 1e-8


def test_sparsity_and_noise_can_be_given(make_problem, add_noise):
    A, x = make_problem(80, 200, 10)
    y, sigma = add_noise(A @ x, 0.05)
    result = sparse_recovery(A, y, sparsity=7, noise=sigma)
    assert np.count_nonzero(result.estimate) == result.sparsity == 7
    assert result.noise_level == pytest.approx(sigma)


def test_the_common_keywords(make_problem):
    A, x = make_problem(100, 300, 52)
    states = []
    result = sparse_recovery(A, A @ x, callback=states.append, truth=x)
    assert len(states) == result.iterations > 3
    assert np.allclose(states[-1].estimate, x)
    assert result.history.error[-1] < 1e-8 < result.history.error[0]
    assert sparse_recovery(A, A @ x, start=result).iterations == 1


@pytest.mark.parametrize("tight", [True, False])
def test_a_large_operator_stays_matrix_free(make_problem, monkeypatch, tight):
    x = make_problem(1, 1 << 14, 900)[1]
    A = operators.RandomConvolution(len(x), 4000)
    A = A if tight else operators.Diagonal(np.linspace(0.5, 2, 4000)) @ A
    monkeypatch.delattr(operators.Operator, "to_dense")
    assert_exact(sparse_recovery(A, A @ x), x)


@pytest.mark.parametrize("device", [operators.Hadamard, operators.RandomSamples])
def test_the_error_of_a_real_image_is_estimated(data_directory, device):
    x = np.load(data_directory / "imaging/mri_brain.npz")["frames"][3]
    A = device(x.shape, x.size // 3)
    result = sparse_recovery(A, A @ x, basis="wavelet")
    error = relative_error(result.estimate, x)
    assert error < 0.5 * relative_error(A.adjoint(A @ x), x)
    assert 0.5 < result.error_estimate / error < 2
