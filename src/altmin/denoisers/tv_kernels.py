"""Finite differences and Haar shrinkage over the last two axes, on the array API."""

from typing import Any

from array_api_compat import array_namespace

from altmin.denoisers.patch_kernels import compute_garrote_gain


def compute_gradient(image: Any) -> Any:
    """Return D `image`: periodic forward differences in y and x, on a new first axis. ‖D‖ = √8."""
    xp = array_namespace(image)
    return xp.stack([xp.roll(image, -1, axis=axis) - image for axis in (-2, -1)])


def compute_gradient_adjoint(field: Any) -> Any:
    """Return Dᴴ `field`, the negative divergence."""
    xp = array_namespace(field)
    vertical, horizontal = field[0, ...], field[1, ...]
    return xp.roll(vertical, 1, axis=-2) - vertical + xp.roll(horizontal, 1, axis=-1) - horizontal


def compute_pixel_norms(field: Any) -> Any:
    """Return the norm of each pixel's vector. For a gradient, their sum is the total variation."""
    xp = array_namespace(field)
    return xp.sqrt(xp.abs(field[0, ...]) ** 2 + xp.abs(field[1, ...]) ** 2)


def project_onto_ball(field: Any, radius: Any) -> Any:
    """Project each pixel's vector onto the ball of `radius`."""
    return field * (radius / array_namespace(field).maximum(compute_pixel_norms(field), radius))


def shrink_haar(image: Any, level: float) -> Any:
    """Shrink the three Haar details of every 2 × 2 block jointly, and average the four shifts."""
    xp = array_namespace(image)
    below = xp.roll(image, -1, axis=-2)
    sums, differences = image + below, image - below
    horizontal = sums - xp.roll(sums, -1, axis=-1)
    shifted_differences = xp.roll(differences, -1, axis=-1)
    vertical = differences + shifted_differences
    diagonal = differences - shifted_differences
    energy = xp.abs(horizontal) ** 2 + xp.abs(vertical) ** 2 + xp.abs(diagonal) ** 2
    removed_fraction = (1 - compute_garrote_gain(energy, (4 * level) ** 2)) / 16
    horizontal, vertical, diagonal = (
        horizontal * removed_fraction,
        vertical * removed_fraction,
        diagonal * removed_fraction,
    )
    sums = horizontal - xp.roll(horizontal, 1, axis=-1)
    differences = vertical + diagonal + xp.roll(vertical - diagonal, 1, axis=-1)
    return image - (sums + differences + xp.roll(sums - differences, 1, axis=-2))
