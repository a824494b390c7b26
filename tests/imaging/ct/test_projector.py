import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import radon

from altmin.backends.threads import ThreadExecutor
from altmin.operators import Radon, adjoint_test
from altmin.operators import radon as module
from altmin.operators.radon_kernels import compute_ray_taps


def test_projector_matches_scikit_image(textured_phantom):
    angles = np.arange(0, 360, 15.0)
    np.testing.assert_allclose(
        Radon(48, angles) @ textured_phantom, radon(textured_phantom, angles), atol=1e-10
    )


@given(st.integers(8, 70), st.integers(0, 1000))
def test_compiled_projector_matches_reference_and_has_exact_adjoint(size, seed):
    rng = np.random.default_rng(seed)
    rays = [*rng.uniform(-400, 400, 5), 0, 90, 180, 270], np.arange(-size, size) / 2
    tilts, image = rng.uniform(-20, 20, 2 * size) * (seed % 2), rng.random((size, size), np.float32)
    reference = Radon(size, *rays, tilts)
    with pytest.MonkeyPatch.context() as patch, ThreadExecutor(2) as pool:
        patch.setattr(module, "MIN_COMPILED_SAMPLES", 0)
        patch.setattr(module, "MAX_BAND_ROWS", 9)
        compiled = Radon(size, *rays, tilts, pool)
        np.testing.assert_allclose(compiled @ image, reference @ image, atol=1e-3)
        assert adjoint_test(compiled) < 1e-5
    assert adjoint_test(reference) < 1e-5


def test_reference_kernel_uses_only_array_api():
    rays = np.array([[0.6, 0.8, 1.5, 3.0], [1, 0, -2, 2]])
    for strict, reference in zip(
        compute_ray_taps(array_api_strict.asarray(rays), 16),
        compute_ray_taps(rays, 16),
        strict=True,
    ):
        np.testing.assert_allclose(np.asarray(strict), reference)
