import numpy as np
import pytest
from scipy.linalg import hadamard

import altmin
from altmin import phase_retrieval
from altmin.core.arrays import draw_gaussian
from altmin.metrics import phase_error
from altmin.operators import CodedDiffraction, as_basis, octanary_masks
from altmin.synthetic import magnitudes


@pytest.mark.parametrize("sparsity", ["auto", 8, 12])
@pytest.mark.parametrize("dtype", [float, complex, np.float32])
def test_finds_the_non_zeros(sparsity, dtype):
    A, y, x = magnitudes(500, 200, 8, dtype=dtype)
    result = phase_retrieval(A, y, sparsity)
    assert (result.verdict, result.sparsity) == ("exact", 8)
    assert phase_error(result.estimate, x) < (1e-8 if y.dtype == float else 1e-5)


def test_recovers_20_of_3000_from_350_measurements():
    A, y, x = magnitudes(3000, 350, 20)
    assert phase_error(phase_retrieval(A, y, "auto").estimate, x) < 1e-8


@pytest.mark.parametrize(("size", "count"), [(200, 1), (30, 25)])
def test_extremes_of_sparsity(size, count):
    A, y, _ = magnitudes(size, 120, count)
    result = phase_retrieval(A, y, "auto")
    assert (result.verdict, result.sparsity) == ("exact", count)


def test_error_estimate_is_calibrated_under_noise():
    A, y, x = magnitudes(500, 250, 10, noise=0.03)
    result = phase_retrieval(A, y, "auto")
    error = phase_error(result.estimate, x)
    assert result.verdict == "approximate"
    assert error < 0.02
    assert 0.5 < result.error_estimate / error < 2


@pytest.mark.parametrize("basis", ["dct", "haar", "matrix"])
def test_basis_returns_signal_not_coefficients(basis):
    A, _, coefficients = magnitudes(256, 120, 6)
    basis = np.linalg.qr(magnitudes(256, 256, rng=1).A)[0] if basis == "matrix" else basis
    x = as_basis(basis, 256) @ coefficients
    result = phase_retrieval(A, abs(A @ x), basis=basis)
    assert (result.verdict, result.sparsity) == ("exact", 6)
    assert phase_error(result.estimate, x) < 1e-8


def test_fourier_basis_keeps_real_signal_real():
    A, angles = magnitudes(200, 120).A, np.arange(200) * np.pi / 100
    x = np.cos(7 * angles + 1) + 0.5 * np.sin(31 * angles + 2)
    result = phase_retrieval(A, abs(A @ x), basis="fourier")
    assert result.estimate.dtype == float
    assert phase_error(result.estimate, x) < 1e-8


def test_a_batch_through_two_masks():
    rng = np.random.default_rng(0)
    A, X = CodedDiffraction(octanary_masks((2, 256))), draw_gaussian(rng, (2, 256), complex)
    X *= rng.random(X.shape) < 0.03
    result = phase_retrieval(A, abs(A @ X), "auto")
    assert result.verdict == "exact"
    assert max(map(phase_error, result.estimate, X)) < 1e-8


@pytest.mark.parametrize("method", ["copram", "sparse_altmin_phase"])
@pytest.mark.parametrize("sparsity", [3, None])
def test_reference_methods(method, sparsity):
    A, x = magnitudes(100, 900).A, np.zeros(100)
    x[[5, 50, 70]] = 1, -1, 1.2
    result = phase_retrieval(A, abs(A @ x), sparsity, method=method)
    assert result.verdict == "exact"
    assert phase_error(result.estimate, x) < 1e-8


def test_too_few_measurements_are_unreliable():
    A, y, _ = magnitudes(300, 60, 25)
    with pytest.warns(altmin.UnreliableWarning):
        phase_retrieval(A, y, "auto")


def test_a_repeated_column_is_not_exact():
    A, _, x = magnitudes(200, 150, 4)
    A[:, np.flatnonzero(x == 0)[0]] = -A[:, np.flatnonzero(x)[0]]
    with pytest.warns(altmin.UnreliableWarning):
        phase_retrieval(A, abs(A @ x), "auto")


@pytest.mark.parametrize(
    "A", [hadamard(128)[::-1][:100], CodedDiffraction(octanary_masks((1, 256)))]
)
def test_shift_ambiguity_is_unreliable(A):
    x = magnitudes(A.shape[1], 1, 6).truth
    with pytest.warns(altmin.UnreliableWarning):
        phase_retrieval(A, abs(A @ x), "auto", start=x)


def test_recovers_with_unequal_row_norms():
    A, _, x = magnitudes(500, 200, 6)
    A *= np.logspace(0, -2, 200)[:, None]
    assert phase_error(phase_retrieval(A, abs(A @ x), "auto").estimate, x) < 1e-8


def test_zero_measurements_give_zero_signal():
    result = phase_retrieval(magnitudes(50, 30).A, np.zeros(30), "auto")
    assert (result.verdict, result.sparsity) == ("exact", 0)
