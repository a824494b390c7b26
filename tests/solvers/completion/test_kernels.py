"""The Numba kernels against the portable kernels, and those against dense linear algebra."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import draw_gaussian
from altmin.core.driver import CallCounter
from altmin.sampling.compressed_rows import SparseRows

ROW_COUNT, COL_COUNT = 40, 30


def make_row_pair(dtype, seed=0):
    """Return one matrix, with an empty row, for the portable and for the Numba kernels."""
    rng = np.random.default_rng(seed)
    mask = rng.random((ROW_COUNT, COL_COUNT)) < np.linspace(0, 1, ROW_COUNT)[:, None]
    matrix = sp.csr_array(draw_gaussian(rng, (ROW_COUNT, COL_COUNT), dtype) * mask)
    portable = SparseRows(matrix, ThreadExecutor(1), CallCounter())
    compiled = SparseRows(matrix, ThreadExecutor(1), CallCounter(), compiled=True)
    return portable, compiled, rng


@pytest.mark.parametrize(("dtype", "rank"), [(float, 3), (float, 11), (complex, 5)])
def test_regression_is_the_gaussian_posterior_with_and_without_each_entry(dtype, rank):
    portable, compiled, rng = make_row_pair(dtype)
    B, root = draw_gaussian(rng, (COL_COUNT, rank), dtype), draw_gaussian(rng, (rank, rank), dtype)
    prior, start = draw_gaussian(rng, (2, ROW_COUNT, rank), dtype)
    weights = rng.uniform(0.5, 2, len(portable.indices))
    precision = root @ root.conj().T + np.eye(rank)
    inputs = B, weights, prior, precision, start, portable.indices
    expected, actual = portable.solve_regression(*inputs), compiled.solve_regression(*inputs)
    for a, b in zip(expected, actual._replace(messages=actual.messages[:, :rank]), strict=True):
        assert_allclose(b, a, atol=1e-9)

    def compute_posterior_mean(entries):
        rows = B[portable.indices[entries]]
        adjoint = rows.conj().T * weights[entries]
        rhs = adjoint @ portable.values[entries] + precision @ prior[20]
        return np.linalg.solve(adjoint @ rows + precision, rhs)

    entries = np.arange(*portable.indptr[20:22])
    assert_allclose(expected.mean[20], compute_posterior_mean(entries), atol=1e-9)
    assert_allclose(expected.messages[entries[0]], compute_posterior_mean(entries[1:]), atol=1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("rank", [5, 16])
def test_compiled_cg_matches_the_portable_kernel(rank, weighted):
    portable, compiled, rng = make_row_pair(np.float32)
    B, start, coefficients = (
        draw_gaussian(rng, (size, rank), np.float32) for size in (COL_COUNT, ROW_COUNT, 2)
    )
    design, bin_counts, bin_variances = (
        rng.random((ROW_COUNT, 2)),
        rng.random((ROW_COUNT, 2)),
        rng.random((2, rank)),
    )
    weights = rng.uniform(0.5, 2, ROW_COUNT), rng.uniform(0.5, 2, COL_COUNT * weighted)
    inputs = (
        start,
        design,
        bin_counts,
        weights[0],
        B,
        weights[1],
        coefficients,
        bin_variances,
        np.eye(rank) + 0.1,
        3,
    )
    for a, b in zip(portable.solve_cg(*inputs), compiled.solve_cg(*inputs), strict=True):
        assert_allclose(b, a, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("dtype", [float, complex])
def test_products_match_dense_ones(dtype):
    portable, compiled, rng = make_row_pair(dtype)
    left, right = (
        draw_gaussian(rng, (ROW_COUNT, 5), dtype),
        draw_gaussian(rng, (COL_COUNT, 5), dtype),
    )
    for rows in (portable, compiled):
        assert_allclose(
            rows.predict(left, right), (left @ right.T)[portable.entry_rows, portable.indices]
        )
        assert_allclose(rows.matmul(portable.values, right), portable.matrix.toarray() @ right)
