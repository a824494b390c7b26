"""Samples of centred, orthonormal k-space, on a Cartesian grid or on an arbitrary trajectory.

Sample j comes from image ``frames[j]`` at ``points[j]``: (ky, kx) in grid steps from the centre.
"""

import math

import numpy as np

from altmin.core.arrays import Array
from altmin.core.extras import import_optional
from altmin.linalg.norm_estimate import estimate_norm
from altmin.operators.base import Operator, Shape

# The NUFFT tolerance: far below reconstruction errors, and attainable with 1.25 × oversampling.
NUFFT_ACCURACY = 1e-4


def compute_grid_indices(shape: Shape, frames: Array, points: Array) -> Array:
    """Return the flat index of each point's nearest neighbour in an unshifted FFT of `shape`."""
    rows, columns = np.rint(points).astype(np.intp).T
    return np.ravel_multi_index((frames, rows, columns), shape, mode="wrap")


class GridSamples(Operator):
    """Samples at integer points, which may repeat. `shape` is (frames, y, x)."""

    def __init__(self, shape: Shape, frames: Array, points: Array) -> None:
        super().__init__(shape, len(points), np.complex64)
        self.positions = compute_grid_indices(shape, frames, points)
        # A phase ramp on the samples replaces the fftshift of whole images.
        cycles = points @ [length // 2 / length for length in shape[1:]]
        self.phases = np.exp(2j * np.pi * cycles)

    def _forward(self, x: Array) -> Array:
        from scipy.fft import fft2

        y = fft2(x, norm="ortho").reshape(len(x), -1).take(self.positions, 1)
        return y * self.phases.astype(y.dtype)

    def _adjoint(self, y: Array) -> Array:
        from scipy.fft import ifft2

        y = y * self.phases.astype(np.result_type(y, np.complex64)).conj()
        grids = np.zeros((len(y), *self.in_shape), y.dtype)
        for grid, values in zip(grids, y, strict=True):
            np.add.at(grid.reshape(-1), self.positions, values)
        return ifft2(grids, norm="ortho", overwrite_x=True)


class TrajectorySamples(Operator):
    """Non-Cartesian samples of one image, by finufft in single precision. `shape` is (1, y, x)."""

    def __init__(self, shape: Shape, points: Array) -> None:
        super().__init__(shape, len(points), np.complex64)
        self.points = points
        self.scale = math.prod(shape) ** -0.5
        self._plan = import_optional("finufft", "imaging", "A trajectory").Plan(
            2, shape[1:], eps=NUFFT_ACCURACY, dtype="complex64", nthreads=1, upsampfac=1.25
        )
        self._plan.setpts(*np.ascontiguousarray((2 * np.pi * points / shape[1:]).T, np.float32))

    def _forward(self, x: Array) -> Array:
        images = np.ascontiguousarray(x[:, 0], np.complex64)
        return np.array([self._plan.execute(image) for image in images]) * self.scale

    def _adjoint(self, y: Array) -> Array:
        scaled = np.ascontiguousarray(y * self.scale, np.complex64)
        return np.array([self._plan.execute_adjoint(values) for values in scaled])[:, None]

    def compute_density_compensation(self) -> Array:
        """Return weights W that equalize the sampling density, with ``‖A.H W A‖ ≈ 1``.

        Each is the inverse of the point's summed squared overlap with all the others (Ong, Uecker
        and Lustig, 2020), which an image of twice the size gives exactly.
        """
        _, height, width = self.in_shape
        oversampled = TrajectorySamples((1, 2 * height, 2 * width), 2 * self.points)
        row_window, column_window = (
            1 - np.abs(np.arange(-length, length)) / length for length in (height, width)
        )
        point_spread = oversampled.adjoint(np.ones(len(self.points), np.complex64))
        weights = 1 / np.abs(
            oversampled.forward(point_spread * np.outer(row_window, column_window))
        )
        image = np.random.default_rng(0).standard_normal(self.in_shape, np.float32)
        norm = estimate_norm(lambda x: self.adjoint(weights * self.forward(x)), image, max_iter=8)
        return weights / norm
