import numpy as np
import pytest

from altmin.core.arrays import draw_gaussian
from altmin.linalg.lanczos import compute_top_eigenpairs, iterate_lanczos
from altmin.linalg.norm_estimate import estimate_norm
from altmin.linalg.orthogonalization import orthonormalize_against

pytestmark = pytest.mark.parametrize("dtype", [float, complex])


def make_hermitian(eigenvalues, dtype):
    size = len(eigenvalues)
    vectors = np.linalg.qr(draw_gaussian(np.random.default_rng(0), (size, size), dtype))[0]
    return (vectors * eigenvalues) @ vectors.conj().T


def draw_start(shape, dtype):
    return draw_gaussian(np.random.default_rng(1), shape, dtype)


def test_lanczos_matches_lapack_on_indefinite_matrix(dtype):
    matrix = make_hermitian(np.r_[5, 4, 3, np.linspace(-8, 1, 97)], dtype)
    values, vectors = compute_top_eigenpairs(
        matrix.__matmul__, draw_start((100, 3), dtype), max_iter=30, tol=1e-14
    )
    np.testing.assert_allclose(values[:3], np.linalg.eigvalsh(matrix)[:-4:-1])
    np.testing.assert_allclose(matrix @ vectors[:, :3], vectors[:, :3] * values[:3], atol=1e-6)


def test_lanczos_ends_with_complete_basis(dtype):
    matrix = make_hermitian(np.arange(10.0), dtype)
    spaces = list(iterate_lanczos(matrix.__matmul__, draw_start((10, 4), dtype), 50))
    assert [space.basis.shape[1] for space in spaces] == [4, 8, 10]
    np.testing.assert_allclose(spaces[-1].compute_ritz_pairs()[0], range(9, -1, -1), atol=1e-12)


def test_dependent_block_gives_orthonormal_extension(dtype):
    basis = np.linalg.qr(draw_start((30, 5), dtype))[0]
    extended = np.hstack([basis, orthonormalize_against(basis, basis[:, :3] + basis[:, 2:])])
    np.testing.assert_allclose(extended.conj().T @ extended, np.eye(8), atol=1e-12)


def test_norm_estimate_approaches_lapack_from_below(dtype):
    matrix = make_hermitian(np.r_[-5, np.linspace(0, 4, 29)], dtype)
    start = draw_start((30,), dtype)
    expected = np.linalg.norm(matrix, 2)
    converged = estimate_norm(matrix.__matmul__, start, max_iter=100)
    stopped_by_tol = estimate_norm(matrix.__matmul__, start, max_iter=100, tol=1e-3)
    assert converged == pytest.approx(expected, rel=1e-12)
    assert estimate_norm(matrix.__matmul__, start, max_iter=1) < stopped_by_tol < 0.99999 * expected


@pytest.mark.parametrize("support_size", [2, 4, 7])
def test_lanczos_continues_past_invariant_coordinate_subspace(support_size, dtype):
    matrix = np.zeros((40, 40), dtype)
    matrix[:support_size, :support_size] = make_hermitian(np.arange(support_size) + 1.0, dtype)
    start = draw_start((40, 1), dtype) * (np.arange(40) < support_size)[:, None]
    values, vectors = compute_top_eigenpairs(matrix.__matmul__, start, max_iter=20, tol=1e-12)
    assert values[0] == pytest.approx(support_size)
    np.testing.assert_allclose(vectors.conj().T @ vectors, np.eye(len(values)), atol=1e-12)
