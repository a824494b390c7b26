"""Synthetic video, and synthetic streams whose subspace rotates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, Seed
from altmin.linalg.orthogonalization import orthonormalize


class PlantedClip(NamedTuple):
    frames: Array
    background: Array
    foreground: Array


class PlantedStream(NamedTuple):
    frames: Array
    truth: Array
    bases: list[Array]
    """The orthonormal basis of each segment between changes."""


def clip(
    count: int = 120,
    shape: tuple[int, int] = (60, 80),
    *,
    colour: bool = False,
    light: float = 0.0,
    sway: float = 0.0,
    speed: float = 1.5,
    noise: float = 2.0,
    rng: Seed = 0,
) -> PlantedClip:
    """Generate 8-bit frames of a textured scene that three discs cross.

    Parameters
    ----------
    count, shape
        The number of frames, and their (y, x).
    colour
        Generate RGB frames instead of grey ones.
    light
        The relative amplitude of a spatially uneven drift in illumination, and of one sudden drop.
    sway
        The amplitude, in pixels, of a horizontal oscillation of the left third of the scene.
    speed
        The approximate speed of the discs, in pixels per frame.
    noise
        The standard deviation of the noise, in grey levels.
    rng
        A seed or a generator.

    Returns
    -------
    PlantedClip
        The frames, their noise-free background, and the mask of the discs.
    """
    from scipy.ndimage import gaussian_filter, map_coordinates

    rng = np.random.default_rng(rng)
    height, width = shape
    texture = gaussian_filter(
        rng.standard_normal((height, width, 3 if colour else 1)), (1.5, 1.5, 0)
    )
    scene = 110 + 25 * texture / texture.std()
    t = np.arange(count)[:, None, None]
    y, x = np.indices(shape)
    if sway:
        displacement = (
            sway * np.sin(0.7 * t + y / 6 + rng.normal(0, 0.4, t.shape)) * (x < width / 3)
        )
        coordinates = np.broadcast_arrays(y, x + displacement)
        layers = [map_coordinates(c, coordinates, order=1, mode="nearest") for c in scene.T.mT]
        scene = np.stack(layers, -1)
    drift = np.sin(5 * t / count) + np.sin(9 * t / count) * (x / width - 0.5) - (t > 0.6 * count)
    background = scene * (1 + light * drift / 2)[..., None]
    frames = background.copy()
    foreground = np.zeros((count, *shape), bool)
    for disc in range(3):
        radius = min(shape) * rng.uniform(0.07, 0.12)
        centre_x = (
            rng.uniform(0, width) + speed * rng.uniform(0.8, 1.2) * t * (-1) ** disc
        ) % width
        inside = np.hypot(y - height * (disc + 0.5) / 3, x - centre_x) < radius
        frames[inside] = (205, 25, 190)[disc] + rng.uniform(-15, 15, frames.shape[-1])
        foreground |= inside
    frames = (frames + noise * rng.standard_normal(frames.shape)).round().clip(0, 255)
    channels = slice(None) if colour else 0
    return PlantedClip(
        frames[..., channels].astype(np.uint8), background[..., channels], foreground
    )


def stream(
    count: int,
    size: int,
    rank: int,
    *,
    changes: Sequence[int] = (),
    angle: float = 0.3,
    outliers: float = 0.05,
    noise: float = 0.0,
    rng: Seed = 0,
) -> PlantedStream:
    """Generate vectors of unit mean square from a piecewise-constant subspace, with outliers.

    Parameters
    ----------
    count, size, rank
        The number of frames, their length, and the dimension of the subspace.
    changes
        The indices of the frames at which the subspace rotates.
    angle
        The approximate principal angles of each rotation, in radians.
    outliers
        The fraction of entries that get an error, uniform from −5 to 5.
    noise
        The standard deviation of the noise.
    rng
        A seed or a generator.

    Returns
    -------
    PlantedStream
        The corrupted frames, the clean frames, and the basis of each segment.
    """
    rng = np.random.default_rng(rng)
    bases = [orthonormalize(rng.standard_normal((size, rank)))]
    for _ in changes:
        bases.append(
            orthonormalize(bases[-1] + np.tan(angle) * rng.normal(0, size**-0.5, (size, rank)))
        )
    scores = np.split(rng.normal(0, (size / rank) ** 0.5, (count, rank)), changes)
    truth = np.vstack([part @ basis.T for part, basis in zip(scores, bases, strict=True)])
    errors = (rng.random(truth.shape) < outliers) * rng.uniform(-5, 5, truth.shape)
    return PlantedStream(truth + errors + noise * rng.standard_normal(truth.shape), truth, bases)
