"""Simulated Fourier ptychography."""

from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter

from altmin.core.arrays import Array, Seed


def cells(shape: tuple[int, int], frames: int | None = None, rng: Seed = 0) -> Array:
    """Generate a complex sample of round cells, ([frames,] y, x). A third of them vary in time."""
    rng = np.random.default_rng(rng)
    time = np.linspace(-1, 1, frames or 1)[:, None, None]
    plane = np.arange(shape[0])[:, None] * 1j + np.arange(shape[1])
    depth = 0 * time
    for index in range(shape[0] * shape[1] // 300 + 3):
        radius = rng.uniform(3, 7)
        rate = rng.uniform(1, 4)
        phase = rng.uniform(0, 7)
        oscillation = np.sin(rate * time + phase) * (index % 3 == 0)
        centre = complex(*rng.uniform(0, shape[::-1])) + 2 * oscillation * np.exp(1j * phase)
        inside = 1 - np.abs(plane - centre) ** 2 / (radius * (1 + 0.15 * oscillation)) ** 2
        depth = depth + np.sqrt(np.maximum(inside, 0)) * (1 + 0.4 * oscillation)
    texture = gaussian_filter(rng.normal(size=shape), 1, mode="wrap")
    sample = np.exp((-0.4 + 0.9j) * depth * (1 + 0.5 * texture))
    return sample if frames else sample[0]


def led_images(sample: Array, pupil: Array, shifts: Array) -> Array:
    """Simulate the low-resolution intensity images of Fourier ptychography.

    Parameters
    ----------
    sample
        The complex sample, ([frames,] y, x).
    pupil
        The centred pupil function, with the shape of one image.
    shifts
        ([frames,] shots, 2): the (y, x) offset of each spectral window, rounded to grid steps.

    Returns
    -------
    Array
        Intensities of shape ([frames,] shots, y, x).
    """
    if sample.ndim == 3:
        frame_shifts = np.broadcast_to(shifts, (len(sample), *shifts.shape[-2:]))
        return np.array(
            [
                led_images(frame, pupil, offsets)
                for frame, offsets in zip(sample, frame_shifts, strict=True)
            ]
        )
    spectrum = np.fft.fft2(sample, norm="forward")
    integer_shifts = np.rint(shifts).astype(int)
    indices: Any = [
        (integer_shifts[:, axis, None] + np.arange(side) - side // 2) % sample.shape[axis]
        for axis, side in enumerate(pupil.shape)
    ]
    windows = spectrum[indices[0][:, :, None], indices[1][:, None]]
    return np.abs(np.fft.ifft2(windows * pupil, norm="forward")) ** 2
