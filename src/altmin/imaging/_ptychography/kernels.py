"""The amplitude loss of waves in the pupil plane and its gradient, on the array API.

`kernels_numba` has the compiled form. Transforms are orthonormal. A wave is zero-padded at one
end, which gives its field a phase ramp and leaves the amplitude unchanged.
"""

from typing import Any

from array_api_compat import array_namespace

# Guards the division by the modulus of a field.
TINY = 1e-15


def compute_amplitude_loss(
    waves: Any, amplitudes: Any, gains: Any, weights: Any
) -> tuple[Any, Any]:
    """Evaluate the residuals ``r = gains |field| − amplitudes``, with ``field = F⁻¹ waves``.

    Returns the sums of r², r |field| and |field|², as (images, 3), and half the gradient of
    ``weights r²`` in `waves`.
    """
    xp = array_namespace(waves)
    height, width = amplitudes.shape[1:]
    rows = xp.fft.ifft(waves, n=width, axis=2, norm="ortho")
    fields = xp.fft.ifft(rows, n=height, axis=1, norm="ortho")
    moduli = xp.abs(fields)
    residuals = gains[:, None, None] * moduli - amplitudes
    products = residuals * residuals, residuals * moduli, moduli * moduli
    sums = [xp.sum(product, axis=(1, 2)) for product in products]
    fields = fields * (residuals * (gains * weights)[:, None, None] / (moduli + TINY))
    rows = xp.fft.fft(fields, axis=1, norm="ortho")[:, : waves.shape[1], :]
    return xp.stack(sums, axis=1), xp.fft.fft(rows, axis=2, norm="ortho")[:, :, : waves.shape[2]]
