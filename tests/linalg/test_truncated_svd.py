import numpy as np
import pytest
import scipy.sparse as sp

from altmin import LowRank, synthetic
from altmin.core.arrays import draw_gaussian
from altmin.linalg.projections import compute_top_components, project_onto_psd
from altmin.linalg.truncated_svd import compute_truncated_svd

pytestmark = pytest.mark.parametrize("dtype", [float, complex])


def project_dense_onto_psd(matrix, rank):
    values, vectors = np.linalg.eigh((matrix + matrix.conj().T) / 2)
    return (vectors * values.clip(0))[:, -rank:] @ vectors[:, -rank:].conj().T


def test_sparse_plus_low_rank_matches_lapack(dtype):
    rng = np.random.default_rng(0)
    sparse = sp.random_array((50, 40), density=0.1, dtype=dtype, rng=rng).tocsr()
    low_rank = synthetic.low_rank((50, 40), 3, condition=2, dtype=dtype)
    U, s, V = compute_truncated_svd(sparse, 3, rng, plus=low_rank, tol=1e-12)
    left, values, right = np.linalg.svd(sparse.toarray() + low_rank.to_dense())
    np.testing.assert_allclose(s, values[:3])
    np.testing.assert_allclose((U * s) @ V.T, (left[:, :3] * values[:3]) @ right[:3], atol=1e-6)


def test_iterative_psd_projection_matches_lapack(dtype):
    rng = np.random.default_rng(0)
    vectors = np.linalg.qr(draw_gaussian(rng, (30, 30), dtype))[0]
    matrix = (vectors * np.r_[3, 2, np.linspace(-9, -1, 28)]) @ vectors.conj().T
    U, s, V = compute_top_components(matrix, 3, rng, psd=True, tol=1e-14)
    np.testing.assert_allclose(s, [3, 2, 0])
    np.testing.assert_allclose((U * s) @ V.T, project_dense_onto_psd(matrix, 3), atol=1e-9)


def test_direct_psd_projection_matches_lapack(dtype):
    matrix = LowRank(*draw_gaussian(np.random.default_rng(0), (2, 20, 4), dtype))
    expected = project_dense_onto_psd(matrix.to_dense(), 2)
    np.testing.assert_allclose(project_onto_psd(matrix, 2).to_dense(), expected, atol=1e-12)
