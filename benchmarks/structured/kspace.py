"""The scanner simulation that the `mri` and `dynamic_mri` families share."""

import numpy as np
from scipy.ndimage import gaussian_filter

from altmin.metrics import relative_error
from altmin.synthetic.scans import phantom
from benchmarks.structured import generators as gen


def draw_anatomy(rng, frame_count=None):
    """Draw a textured head phantom with partial-volume edges and a smooth phase."""
    shape = (8 * gen.draw_size(rng, 4, 6),) * 2
    magnitude = gaussian_filter(phantom(shape, frame_count), 0.5, axes=(-2, -1))
    texture = 1 + 0.15 * gen.draw_smooth(rng, shape, 1.5)
    return magnitude * texture * np.exp(0.5j * gen.draw_smooth(rng, shape, 8))


def compute_kspace(images):
    """Return the centred orthonormal Fourier transform over the last two axes."""
    axes = -2, -1
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(images, axes), norm="ortho"), axes)


def compute_magnitude_error(estimate, truth):
    """Compare magnitudes: sensitivities that are estimated leave each pixel's phase free."""
    return relative_error(np.abs(estimate), np.abs(truth))
