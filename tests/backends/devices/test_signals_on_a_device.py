import numpy as np
import pytest

import altmin
from altmin.core.arrays import draw_gaussian
from altmin.metrics import relative_error, summed_phase_distance


def make_problem(matrices=float, signals=float, shape=(40, 20, 30)):
    rng, (q, _, n) = np.random.default_rng(0), shape
    A, X = (
        draw_gaussian(rng, shape, matrices),
        draw_gaussian(rng, (q, 2), signals) @ draw_gaussian(rng, (2, n), signals),
    )
    return A, (A @ X[..., None])[..., 0], X


@pytest.mark.parametrize(
    ("matrices", "signals"),
    [
        (float, float),
        (np.float32, np.float32),
        (complex, complex),
        (float, complex),
        (complex, float),
    ],
)
def test_compressive_pca_keeps_the_matrices_on_the_device(remote, matrices, signals):
    A, y, X = make_problem(matrices, signals)
    result = altmin.compressive_pca(remote.put(A), remote.put(y), real=signals is float)
    assert max(remote.sizes) < A.size / 4
    actual = remote.read(result.estimate.to_dense())
    assert (result.verdict, result.rank, actual.dtype) == ("exact", 2, X.dtype)
    assert relative_error(actual, X) < 1e-5


@pytest.mark.parametrize("dtype", [np.float32, complex])
def test_low_rank_phase_retrieval(remote, dtype):
    A, y, X = make_problem(dtype, dtype, (40, 30, 30))
    result = altmin.low_rank_phase_retrieval(remote.put(A), remote.put(np.abs(y)))
    assert max(remote.sizes) < A.size / 4
    assert result.verdict == "exact"
    assert summed_phase_distance(remote.read(result.estimate.to_dense()), X) < 1e-3


def test_new_signals_are_encoded_on_the_device(remote):
    A, y, X = make_problem()
    result = altmin.compressive_pca(remote.put(A[5:]), y[5:], 2, method="altgdmin")
    some = result.encode(remote.put(A[:5]), remote.put(y[:5]))
    assert relative_error(remote.read(some.to_dense()), X[:5]) < 1e-8
    assert relative_error(remote.read(result.encode(A[0], y[0])), X[0]) < 1e-8
    assert result.plot().axes


def test_corrupted_measurements_and_lists_of_matrices(remote):
    A, y, X = make_problem()
    listed = altmin.compressive_pca([remote.put(own) for own in A], y)
    y[3, 4] += 100
    robust = altmin.compressive_pca(remote.put(A), remote.put(y), robust=True)
    assert robust.outliers[3, 4] == pytest.approx(100)
    for result in (listed, robust):
        assert relative_error(remote.read(result.estimate.to_dense()), X) < 1e-8


def test_mistakes_are_named(remote):
    A, y, _ = make_problem()
    with pytest.raises(altmin.InputError, match="Expected y of shape"):
        altmin.compressive_pca(remote.put(A), remote.put(y.T))
    A[7, 0, 0] = np.nan
    with pytest.raises(altmin.InputError, match=r"A\[7\] holds NaN"):
        altmin.compressive_pca(remote.put(A), remote.put(y))
