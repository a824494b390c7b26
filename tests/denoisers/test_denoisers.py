import numpy as np
import pytest
from scipy.fft import dctn, idctn
from scipy.ndimage import convolve
from skimage.restoration import denoise_tv_chambolle

from altmin.backends.threads import ThreadExecutor
from altmin.denoisers import patch_kernels, patches
from altmin.denoisers.total_variation import TotalVariationDenoiser
from altmin.metrics import relative_error
from altmin.synthetic.scans import phantom


def add_noise(images):
    return (images + np.random.default_rng(0).normal(0, 0.05, images.shape)).astype(np.float32)


def test_total_variation_converges_to_scikit_image():
    # With mirror symmetry, a periodic boundary is equivalent to scikit-image's Neumann boundary.
    profile = np.random.default_rng(0).random(8)
    image = np.tile(np.r_[profile, profile[::-1]], (4, 1))
    denoise = TotalVariationDenoiser(np.zeros((2, *image.shape)), weight=0.5)
    for _ in range(300):
        actual = denoise(image, 0.2)
    expected = denoise_tv_chambolle(image, weight=0.1, eps=0, max_num_iter=3000)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_patch_shrinkage_matches_scipy_dct():
    patch = add_noise(phantom((8, 8)))
    coefficients = dctn(patch, norm="ortho")
    stencil = np.array([[0, 0.175, 0], [0.175, 0.3, 0.175], [0, 0.175, 0]])
    local_energy = convolve(coefficients**2, stencil, mode="nearest")
    gain = np.maximum(1 - (1.5 * 0.1) ** 2 / local_energy, 0)
    actual = patch_kernels.shrink_patches(patch[None], 0.1, 0, 0)[0]
    np.testing.assert_allclose(actual, idctn(gain * coefficients, norm="ortho"), atol=1e-5)


@pytest.mark.parametrize("shape", [(64, 64), (1, 64, 64)])
def test_image_denoiser_reduces_error(shape):
    clean = phantom((64, 64)).reshape(shape)
    noisy = add_noise(clean)
    denoised = patches.denoise_image(noisy, 0.1, np.random.default_rng(0))
    assert denoised.shape == shape
    assert relative_error(denoised, clean) < 0.7 * relative_error(noisy, clean)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_compiled_series_denoiser_matches_reference_across_windows(dtype, monkeypatch):
    series = add_noise(phantom((16, 16), frames=70)).astype(dtype)
    expected = patches.denoise_series(series, 0.04, np.random.default_rng(0), ThreadExecutor(1))
    monkeypatch.setattr(patches, "MIN_COMPILED_SIZE", 0)
    actual = patches.denoise_series(series, 0.04, np.random.default_rng(0), ThreadExecutor(1))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, atol=2e-3)
