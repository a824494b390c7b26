import numpy as np
import pytest
from scipy.signal import convolve

import altmin
from altmin import phase_retrieval
from altmin.core.arrays import draw_gaussian
from altmin.metrics import aligned, phase_error
from altmin.operators import Fourier, FromFunctions, adjoint_test
from altmin.operators.supported import SupportedFourier
from altmin.solvers.phase.convolution_ambiguity import may_be_convolution

A = Fourier((40, 36))


def make_image_and_support(dtype=None, margin=0):
    rng, x, support = np.random.default_rng(0), np.zeros((40, 36), dtype), np.zeros((40, 36), bool)
    x[10:22, 8:19] = draw_gaussian(rng, (12, 11), dtype) if dtype else rng.random((12, 11))
    support[10 - margin : 22 + margin, 8 - margin : 19 + margin] = True
    return x, support


@pytest.mark.parametrize(
    ("dtype", "margin", "keywords"),
    [(None, 0, {"nonnegative": True}), (float, 2, {"real": True}), (complex, 2, {})],
)
def test_recovers_an_image_up_to_its_shift_and_twin(dtype, margin, keywords):
    x, support = make_image_and_support(dtype, margin)
    result = phase_retrieval(A, abs(A @ x), support=support, **keywords)
    assert result.verdict == "exact"
    assert not result.estimate[~support].any()
    assert phase_error(result.estimate, x, fourier=True) < 1e-8


def test_beamstop_pixels_are_treated_as_missing():
    x, support = make_image_and_support(margin=2)
    y = abs(A @ x) ** 2
    y[19:22, 17:20] = np.nan
    result = phase_retrieval(A, y, squared=True, support=support, nonnegative=True)
    assert result.verdict == "exact"
    assert np.allclose(result.aligned(x), x)


def test_photon_counts():
    x, support = make_image_and_support()
    counts = np.random.default_rng(0).poisson(abs(A @ x * 100) ** 2)
    result = phase_retrieval(A, counts, noise="poisson", support=support, nonnegative=True)
    assert result.verdict == "approximate"
    assert result.estimate.min() >= 0
    assert 0.5 < result.error_estimate / phase_error(result.estimate, x * 100, fourier=True) < 2


def test_detects_custom_padded_transform():
    padded = FromFunctions(
        lambda x: np.fft.fft2(x, (24, 24)),
        lambda z: np.fft.ifft2(z, norm="forward")[:10, :9],
        (10, 9),
        (24, 24),
        complex,
    )
    x = np.random.default_rng(0).random((10, 9))
    result = phase_retrieval(padded, abs(padded @ x), nonnegative=True)
    assert result.verdict == "exact"
    assert phase_error(result.estimate, x, fourier=True) < 1e-8


def test_hybrid_input_output():
    x, support = make_image_and_support()
    result = phase_retrieval(
        A, abs(A @ x), support=support, nonnegative=True, method="hybrid_input_output", tol=1e-4
    )
    assert result.verdict == "approximate"
    assert phase_error(result.estimate, x, fourier=True) < 2 * result.error_estimate < 0.02


@pytest.mark.parametrize("keywords", [{}, {"real": True}, {"nonnegative": True}])
def test_no_support_is_never_exact(keywords):
    x, _ = make_image_and_support()
    with pytest.warns(altmin.UnreliableWarning, match="support"):
        phase_retrieval(A, abs(A @ x), start=x, **keywords)


def test_sparse_image_without_support_is_approximate():
    rng, x = np.random.default_rng(0), np.zeros((40, 36))
    x.flat[rng.choice(x.size, 12, replace=False)] = rng.uniform(0.5, 1, 12)
    result = phase_retrieval(A, abs(A @ x), 12, nonnegative=True)
    assert result.verdict == "approximate"
    assert phase_error(result.estimate, x, fourier=True) < 1e-8


def test_one_dimensional_and_separable_signals_are_unreliable():
    rng = np.random.default_rng(0)
    vector, x = np.pad(rng.random(8), (0, 16)), np.pad(np.outer(*rng.random((2, 8))), (0, 16))
    for signal in (vector, x):
        F = Fourier(signal.shape)
        with pytest.warns(altmin.UnreliableWarning):
            phase_retrieval(F, abs(F @ signal), support=signal > 0, real=True)


def test_supported_fourier_matches_numpy():
    x, support = make_image_and_support(complex)
    assert np.allclose(SupportedFourier(support) @ x[support], np.fft.fft2(x, norm="ortho"))
    assert adjoint_test(SupportedFourier(support)) < 1e-4


def test_metrics_remove_only_requested_ambiguities():
    x, _ = make_image_and_support(complex)
    twin = 1j * np.roll(x[::-1, ::-1].conj(), (3, -5), (0, 1))
    assert np.allclose(aligned(twin, x, fourier=True), x)
    assert phase_error(twin, x) > 1
    assert phase_error(-x.conj(), x, conjugate=True) < 1e-15 < phase_error(x.conj(), x)


@pytest.mark.parametrize("shape", [(9, 8), (5, 4, 5)])
def test_detects_convolutions(shape):
    rng = np.random.default_rng(0)
    image, kernel = rng.random(shape), rng.random((1,) * (len(shape) - 1) + (3,))
    assert not may_be_convolution(np.pad(image, 2))
    assert may_be_convolution(np.pad(convolve(image, kernel), 2))


@pytest.mark.parametrize("seed", range(4))
def test_a_convolution_is_unreliable_even_if_two_starts_agree(seed):
    rng = np.random.default_rng(seed)
    x = np.pad(convolve(draw_gaussian(rng, (6, 6)), draw_gaussian(rng, (3, 3)), method="direct"), 6)
    F = Fourier(x.shape)
    with pytest.warns(altmin.UnreliableWarning):
        phase_retrieval(F, abs(F @ x), support=x != 0, real=True)
