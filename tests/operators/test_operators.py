import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from altmin import InputError
from altmin import operators as ops
from altmin.core.arrays import draw_gaussian

RNG = np.random.default_rng(0)
REAL, COMPLEX = draw_gaussian(RNG, (5, 12)), draw_gaussian(RNG, (5, 12), complex)
MASKS = RNG.random((4, 3, 5)) < 0.5
CODES = ops.octanary_masks((4, 2, 3, 5))
RAGGED = [draw_gaussian(RNG, (m, 15), complex) for m in (3, 0, 7, 1)]

OPERATORS = {
    "array": ops.as_operator(REAL),
    "complex array": ops.as_operator(COMPLEX, (3, 4)),
    "array of matrices": ops.as_operator(REAL.reshape(5, 3, 4)),
    "sparse": ops.as_operator(sp.coo_matrix(COMPLEX)),
    "scipy": ops.as_operator(aslinearoperator(COMPLEX), (4, 3)),
    "pylops": ops.as_operator(pylops.FirstDerivative((3, 4))),
    "identity": ops.Identity((3, 4), 12),
    "diagonal": ops.Diagonal(COMPLEX, 12),
    "mask": ops.Mask(MASKS[0]),
    "fourier": ops.Fourier((3, 5)),
    "masked fourier": ops.MaskedFourier(MASKS[0]),
    "coded diffraction": ops.CodedDiffraction(CODES[0]),
    "composed": 2j * ops.as_operator(REAL) @ ops.Fourier((3, 4)).H,
    "reshaped": ops.as_operator(ops.Fourier(12), (3, 4)),
    "dense stack": ops.as_stack(draw_gaussian(RNG, (4, 6, 3, 5), complex)),
    "ragged stack": ops.as_stack(RAGGED),
    "seeded stack": ops.GaussianStack((4, 6, 15), seed=3),
    "sample stack": ops.SampleStack(MASKS),
    "fourier stack": ops.MaskedFourierStack(MASKS),
    "coded stack": ops.CodedDiffractionStack(CODES),
    "operator stack": ops.as_stack([aslinearoperator(REAL), sp.csr_array(COMPLEX[:2])]),
    "shared matrix": ops.as_stack(REAL, 3),
    "composed stack": 0.5 * (ops.MaskedFourierStack(MASKS) @ ops.Diagonal(CODES[0, 0])),
}
STACKS = [name for name, A in OPERATORS.items() if isinstance(A, ops.Stack)]


@pytest.mark.parametrize("name", OPERATORS)
def test_adjoint_and_batches_agree_with_the_matrix(name):
    A, rng = OPERATORS[name], np.random.default_rng(1)
    assert ops.adjoint_test(A) < 1e-5
    x, y = (draw_gaussian(rng, (2, 3, *shape), complex) for shape in (A.in_shape, A.out_shape))
    matrix = A.to_dense()
    assert (A @ x).shape == y.shape
    assert np.allclose((A @ x).reshape(6, -1), x.reshape(6, -1) @ matrix.T, rtol=0, atol=1e-12)
    assert np.allclose((A.H @ y).reshape(6, -1), y.reshape(6, -1) @ matrix.conj(), 0, 1e-12)


@pytest.mark.parametrize("name", STACKS)
def test_a_stack_projects_one_basis_for_all_its_signals(name):
    A, rng, part = OPERATORS[name], np.random.default_rng(2), slice(1, None)
    basis = draw_gaussian(rng, (A.signal_size, 2), complex)
    b = draw_gaussian(rng, (len(A), 2), complex)
    W = A.project(basis, part)
    y = A @ (b @ basis.T).reshape(A.in_shape)
    assert np.allclose((W @ b[part, :, None])[..., 0], y[part, : A.width(part)])
    E = draw_gaussian(rng, W.shape, complex)
    assert np.isclose(np.vdot(E, W), np.vdot(A.back_project(E, part), basis))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_fourier_operators_match_numpy(height, width, seed):
    rng = np.random.default_rng(seed)
    x, mask = draw_gaussian(rng, (height, width), complex), rng.random((height, width)) < 0.6
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(x), norm="ortho"))
    assert np.allclose(ops.MaskedFourier(mask) @ x, kspace[mask])
    codes = ops.octanary_masks((2, height, width), rng)
    assert np.allclose(ops.CodedDiffraction(codes) @ x, np.fft.fft2(codes * x, norm="ortho"))


def test_single_precision_is_preserved():
    A = 2.0 * ops.MaskedFourier(MASKS[0])
    assert (A @ np.ones((3, 5), np.float32)).dtype == np.complex64
    assert (A @ np.ones((3, 5))).dtype == np.complex128


def test_seeded_matrices_do_not_depend_on_the_blocks():
    A = ops.GaussianStack((6, 4, 5), seed=7)
    assert np.array_equal(A.matrices(slice(None))[2:5], A.matrices(slice(2, 5)))
    assert not np.allclose(A.matrices(slice(0, 1)), A.matrices(slice(1, 2)))


def test_arrays_are_not_copied(tmp_path):
    np.save(tmp_path / "A.npy", np.ones((3, 4, 5)))
    mapped = np.load(tmp_path / "A.npy", mmap_mode="r")
    assert np.shares_memory(ops.as_stack(mapped).matrices(slice(1, 2)), mapped)
    assert np.shares_memory(ops.as_operator(REAL).matrix, REAL)


@pytest.mark.parametrize(
    "adjoint", [lambda y: COMPLEX.T @ y, lambda y: 1.01 * COMPLEX.conj().T @ y]
)
def test_adjoint_test_rejects_a_wrong_adjoint(adjoint):
    with pytest.raises(InputError, match="adjoint is wrong"):
        ops.adjoint_test(LinearOperator((5, 12), COMPLEX.dot, adjoint, dtype=complex))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.as_operator(REAL, (5, 5)), "25 entries, but A acts on 12"),
        (lambda: ops.as_operator(REAL) @ np.ones(5), r"takes arrays of shape \(12,\)"),
        (lambda: ops.as_operator(REAL) @ ops.Fourier(7), "do not compose"),
        (lambda: ops.as_operator("A.npy"), "must hold numbers"),
        (lambda: ops.as_stack([REAL, REAL.T]), r"A\[1\] acts on signals of 5"),
        (lambda: ops.as_stack([]), "empty"),
        (lambda: ops.Mask([0, 3, 4]), "not of positions"),
        (lambda: ops.adjoint_test(LinearOperator((5, 12), REAL.dot)), "no adjoint"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
