"""Sums along straight rays, on the array API: the reference for `radon_kernels_numba`.

A ray is a row (cos θ, sin θ, s, h). It samples the bilinear interpolant of a square image at
``(x, y) = centre + s (cos θ, −sin θ) + t (sin θ, cos θ)``, for each integer t in [−h, h].
The image has a margin of zeros that contains every sample.
"""

from typing import Any

from array_api_compat import array_namespace


def compute_ray_taps(rays: Any, size: int) -> tuple[Any, Any]:
    """Return the flat indices and the weights of the pixels in each sum, both (rays, taps)."""
    xp = array_namespace(rays)
    cos, sin, offset, half_length = (rays[:, k : k + 1] for k in range(4))
    t = xp.arange(-(size // 2), size - size // 2, dtype=rays.dtype, device=rays.device)
    is_inside = xp.astype(xp.abs(t) <= half_length, rays.dtype)
    x, y = (
        size // 2 + is_inside * coordinate
        for coordinate in (offset * cos + t * sin, t * cos - offset * sin)
    )
    x_fraction, y_fraction = x - xp.floor(x), y - xp.floor(y)
    corner = xp.astype(xp.floor(y), xp.int32) * size + xp.astype(xp.floor(x), xp.int32)
    indices = xp.concat([corner + step for step in (0, 1, size, size + 1)], axis=1)
    weights = [
        is_inside * a * b
        for a in (1 - y_fraction, y_fraction)
        for b in (1 - x_fraction, x_fraction)
    ]
    return indices, xp.concat(weights, axis=1)
