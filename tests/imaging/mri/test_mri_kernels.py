import array_api_strict
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import draw_gaussian
from altmin.denoisers import patch_kernels, tv_kernels
from altmin.denoisers.patches import shrink_compiled
from altmin.imaging._mri.coils import estimate_maps
from altmin.imaging._mri.validation import validate_samples
from altmin.operators.kspace import GridSamples, TrajectorySamples
from altmin.synthetic import scans
from benchmarks.imaging.scans import simulate

sides, offsets = st.integers(8, 27), st.integers(0, 7)


def make_noisy_series(frames, height, width):
    noise = draw_gaussian(np.random.default_rng(frames), (frames, height, width), complex)
    return (scans.phantom((height, width), frames) * (1 + 1j) + 0.05 * noise).astype(np.complex64)


@given(st.integers(2, 33), sides, sides, offsets, offsets)
def test_the_compiled_shrinkage_matches_its_reference(frames, height, width, top, left):
    series = make_noisy_series(frames, height, width)
    compiled = shrink_compiled(series, [slice(0, frames)], 0.04, top, left, ThreadExecutor(1))
    np.testing.assert_allclose(
        compiled, patch_kernels.shrink_patches(series, 0.04, top, left), atol=2e-3
    )


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: patch_kernels.shrink_patches(x, 0.05, 3, 5),
        lambda x: patch_kernels.shrink_patches(x[:1, ...], 0.05, 0, 7),
        lambda x: tv_kernels.shrink_haar(x, 0.05),
        lambda x: tv_kernels.compute_gradient_adjoint(
            tv_kernels.project_onto_ball(tv_kernels.compute_gradient(x), 0.1)
        ),
    ],
)
def test_the_references_need_only_the_array_api(kernel):
    series = make_noisy_series(10, 13, 18)
    strict = np.from_dlpack(kernel(array_api_strict.asarray(series)))
    assert strict.dtype == series.dtype
    np.testing.assert_allclose(strict, kernel(series), atol=1e-4)


def test_gradient_adjoint_is_exact():
    image, field = make_noisy_series(1, 9, 12)[0], make_noisy_series(2, 9, 12)
    forward = np.vdot(field, tv_kernels.compute_gradient(image))
    assert forward == pytest.approx(
        np.vdot(tv_kernels.compute_gradient_adjoint(field), image), rel=1e-4
    )


@given(sides, sides, st.booleans())
def test_samples_are_the_centred_fourier_sums(height, width, on_grid):
    rng, shape = np.random.default_rng(0), np.array([height, width])
    points = rng.integers(-4, 4, (50, 2)) if on_grid else (rng.random((50, 2)) - 0.5) * shape
    pixels = np.argwhere(np.ones(shape)) - shape // 2
    matrix = np.exp(-2j * np.pi * (points / shape) @ pixels.T) / len(pixels) ** 0.5
    operator = TrajectorySamples((1, height, width), points)
    if on_grid:
        operator = GridSamples((1, height, width), np.zeros(50, int), points)
    x, y = draw_gaussian(rng, (1, height, width), complex), draw_gaussian(rng, (50,), complex)
    np.testing.assert_allclose(operator @ x, matrix @ x.ravel(), atol=2e-3)
    np.testing.assert_allclose((operator.H @ y).ravel(), y @ matrix.conj(), atol=2e-3)


def test_estimated_maps_are_the_planted_ones_up_to_a_phase():
    shape = (61, 72)
    truth, maps = scans.phantom(shape), scans.coil_sensitivities(shape, 6)
    case = simulate(truth, scans.line_mask(shape, 45), maps, noise=0.02)
    estimated = estimate_maps(validate_samples(case.kspace, None, None, None, False), real=False)
    assert np.abs((estimated.conj() * maps).sum(0))[truth > 0.05].min() > 0.999
