import numpy as np
import pytest

import altmin
from altmin.core.arrays import draw_gaussian
from altmin.metrics import phase_error, relative_error
from altmin.operators import CodedDiffraction, octanary_masks


@pytest.mark.parametrize(
    ("matrix", "signal", "ratio"),
    [
        (np.float64, np.float64, 2.6),
        (np.float32, np.float32, 6),
        (np.complex128, np.complex128, 4),
        (np.complex64, np.float32, 2),
    ],
)
def test_a_matrix_stays_on_the_device(remote, matrix, signal, ratio):
    rng, n = np.random.default_rng(0), 160
    A, x = draw_gaussian(rng, (int(ratio * n), n), matrix), draw_gaussian(rng, (n,), signal)
    real = not np.iscomplexobj(x)
    result = altmin.phase_retrieval(remote.put(A), remote.put(np.abs(A @ x)), real=real)
    assert max(remote.sizes) < A.size / 1.5
    actual = remote.read(result.estimate)
    assert (result.verdict, actual.dtype) == ("exact", signal)
    assert relative_error(remote.read(result.aligned(remote.put(x))), x) < 1e-5


@pytest.mark.parametrize("basis", [None, "dct"])
def test_sparse_signals_through_rows_of_uneven_strength(remote, basis):
    rng, x = np.random.default_rng(1), np.zeros(200)
    x[[3, 50, 120]] = 1, -2, 1.5
    x = altmin.operators.DCT(200).forward(x) if basis else x
    A = rng.standard_normal((150, 200)) * rng.lognormal(0, 0.7, (150, 1))
    result = altmin.phase_retrieval(remote.put(A), np.abs(A @ x), 3, basis=basis)
    assert max(remote.sizes) <= A.size
    assert phase_error(remote.read(result.estimate), x) < 1e-8


def test_coded_diffraction_is_transformed_where_the_measurements_are(remote):
    x = draw_gaussian(np.random.default_rng(0), (24, 20), complex)
    masks = octanary_masks((6, *x.shape))
    y = np.abs(CodedDiffraction(masks) @ x)
    result = altmin.phase_retrieval(CodedDiffraction(remote.put(masks)), remote.put(y))
    assert len(remote.sizes) > result.iterations
    assert phase_error(remote.read(result.estimate), x) < 1e-8


def test_an_image_is_found_from_its_fourier_magnitudes(remote):
    x, support = np.zeros((24, 24)), np.zeros((24, 24), bool)
    x[:8, :9], support[:8, :9] = np.random.default_rng(0).random((8, 9)), True
    A = altmin.operators.Fourier(x.shape)
    y = remote.put(np.abs(A @ x))
    result = altmin.phase_retrieval(A, y, support=remote.put(support), nonnegative=True)
    assert len(remote.sizes) > result.iterations
    assert phase_error(remote.read(result.estimate), x, fourier=True) < 1e-8


def test_nan_in_the_matrix_is_refused(remote):
    A = np.ones((20, 4))
    A[2, 1] = np.nan
    with pytest.raises(altmin.InputError, match="NaN"):
        altmin.phase_retrieval(remote.put(A), np.ones(20))
