"""Simulated MRI: phantoms, sampling patterns and receive coils."""

import numpy as np

from altmin.core.arrays import Array, Seed

GOLDEN_ANGLE = np.pi * (5**0.5 - 1) / 2
# Shepp and Logan's ellipses with Toft's contrast: value, half-axes, centre and degrees of tilt.
_ELLIPSES = (
    (1.0, 0.69, 0.92, 0, 0, 0),
    (-0.8, 0.6624, 0.874, 0, -0.0184, 0),
    (-0.2, 0.11, 0.31, 0.22, 0, -18),
    (-0.2, 0.16, 0.41, -0.22, 0, 18),
    (0.1, 0.21, 0.25, 0, 0.35, 0),
    (0.1, 0.046, 0.046, 0, 0.1, 0),
    (0.1, 0.046, 0.046, 0, -0.1, 0),
    (0.1, 0.046, 0.023, -0.08, -0.605, 0),
    (0.1, 0.023, 0.023, 0, -0.606, 0),
    (0.1, 0.023, 0.046, 0.06, -0.605, 0),
)


def _build_complex_grid(shape: tuple[int, int]) -> Array:
    """Return each pixel's position as x + iy, from −1 to 1, with y upwards."""
    return np.linspace(-1, 1, shape[1]) + 1j * np.linspace(1, -1, shape[0])[:, None]


def phantom(shape: tuple[int, int], frames: int | None = None) -> Array:
    """Generate the Shepp-Logan phantom. Over `frames`, inner ellipses brighten and one pulses."""
    time = np.linspace(0, 1, frames or 1)[:, None, None]
    image = np.zeros((len(time), *shape))
    plane = _build_complex_grid(shape)
    for index, (value, semi_axis_x, semi_axis_y, x, y, tilt) in enumerate(_ELLIPSES):
        rotated = (plane - complex(x, y)) * np.exp(-1j * np.radians(tilt))
        size = 1 + 0.2 * np.sin(2 * np.pi * time) * (index == 4)
        uptake = 0.4 * np.sin(time * index / 3) * (index > 1)
        image += (value + uptake) * (
            np.hypot(rotated.real / semi_axis_x, rotated.imag / semi_axis_y) <= size
        )
    return image if frames else image[0]


def radial_trajectory(shape: tuple[int, int], spokes: int, frames: int | None = None) -> Array:
    """Golden-angle spokes, twice oversampled: ([frames,] spokes, samples, 2), in grid steps."""
    angles = GOLDEN_ANGLE * np.arange((frames or 1) * spokes).reshape(-1, spokes, 1, 1)
    radii = np.linspace(-0.5, 0.5, 2 * max(shape), endpoint=False)[:, None]
    points = radii * np.concatenate([np.sin(angles), np.cos(angles)], -1) * shape
    return points if frames else points[0]


def radial_mask(shape: tuple[int, int], spokes: int, frames: int | None = None) -> Array:
    """The centred grid points nearest to golden-angle spokes: ([frames,] y, x)."""
    points = np.rint(radial_trajectory(shape, spokes, frames or 1)).astype(int)
    rows, cols = np.moveaxis((points + np.array(shape) // 2) % shape, -1, 0)
    mask = np.zeros((len(points), *shape), bool)
    mask[np.arange(len(points))[:, None, None], rows, cols] = True
    return mask if frames else mask[0]


def line_mask(
    shape: tuple[int, int], lines: int, frames: int | None = None, rng: Seed = 0
) -> Array:
    """Select `lines` rows of centred k-space: a third central, the rest at variable density."""
    distance = np.abs(np.arange(shape[0]) - shape[0] // 2 + 0.25)
    weights = np.where(distance < lines / 6, 1e12, (1 + 16 * distance / shape[0]) ** -1.5)
    sort_keys = np.random.default_rng(rng).exponential(size=(frames or 1, shape[0])) / weights
    mask = np.repeat((sort_keys.argsort().argsort() < lines)[..., None], shape[1], -1)
    return mask if frames else mask[0]


def coil_sensitivities(shape: tuple[int, int], coils: int = 8) -> Array:
    """Smooth complex maps of a ring of coils, (coils, y, x), whose squares sum to one."""
    coil_positions = 1.5 * np.exp(2j * np.pi * np.arange(coils) / coils)[:, None, None]
    maps = 1 / (_build_complex_grid(shape) - coil_positions)
    return maps / np.linalg.norm(maps, axis=0)
