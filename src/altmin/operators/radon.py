"""The projector of computed tomography."""

from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.operators.base import Operator
from altmin.operators.radon_kernels import compute_ray_taps

# The zero padding around the image, in pixels, which keeps every sample inside the array.
MARGIN = 4
# The maximum number of image rows in one band, the unit of work of a thread.
MAX_BAND_ROWS = 160
# With fewer samples over all rays, a sparse matrix takes less time than compilation.
MIN_COMPILED_SAMPLES = 300_000


class Radon(Operator):
    """Line integrals through the disc inscribed in a square image, with an exact adjoint.

    The output is (detectors, views), and by default that of scikit-image's `radon`.

    Parameters
    ----------
    size
        The width and height of the image. The axis of rotation is at pixel ``size // 2``.
    angles
        The view angles, in degrees.
    offsets
        The signed distance of each detector's ray from the axis, in pixels.
    tilts
        The angle from the view to each detector's ray, in degrees, for a fan beam.
    pool
        The executor of the compiled kernels. By default they use one thread.
    """

    def __init__(
        self,
        size: int,
        angles: ArrayLike,
        offsets: ArrayLike | None = None,
        tilts: ArrayLike = 0.0,
        pool: ThreadExecutor | None = None,
    ) -> None:
        coordinates = np.arange(size) - size // 2
        view_angles = np.radians(np.asarray(angles, float))
        distances = np.asarray(coordinates if offsets is None else offsets, float)
        super().__init__((size, size), (len(distances), len(view_angles)), np.float32)
        self.disc = coordinates**2 + coordinates[:, None] ** 2 <= (size // 2) ** 2
        self._pool = pool or ThreadExecutor(1)
        self._padded_size = size + 2 * MARGIN
        ray_angles = view_angles[:, None] + np.radians(tilts)
        half_chord = np.sqrt(np.maximum((size // 2 + 1.5) ** 2 - distances**2, 0))
        half_lengths = np.where(half_chord > 0, half_chord, -1)
        columns = np.broadcast_arrays(
            np.cos(ray_angles), np.sin(ray_angles), distances, half_lengths
        )
        self._rays = np.stack(columns, -1).reshape(-1, 4)
        band_count = 2 * -(-size // (2 * MAX_BAND_ROWS))
        self._bands = list(
            pairwise(np.linspace(0, self._padded_size - 1, band_count + 1, dtype=int).tolist())
        )
        self._use_compiled = len(self._rays) * size >= MIN_COMPILED_SAMPLES

    @cached_property
    def _matrix(self) -> Any:
        indices, weights = compute_ray_taps(self._rays, self._padded_size)
        indptr = np.arange(len(indices) + 1) * indices.shape[1]
        shape = len(indices), self._padded_size**2
        matrix = sp.csr_array((weights.reshape(-1), indices.reshape(-1), indptr), shape)
        matrix.eliminate_zeros()
        return matrix

    def _forward(self, x: Array) -> Array:
        if np.iscomplexobj(x):
            return self._forward(x.real) + 1j * self._forward(x.imag)
        padded = np.zeros((len(x), self._padded_size, self._padded_size), x.dtype)
        np.multiply(x, self.disc, out=padded[:, MARGIN:-MARGIN, MARGIN:-MARGIN])
        sums = np.array([self._project(image) for image in padded], x.dtype)
        return sums.reshape(len(x), *self.out_shape[::-1]).mT

    def _adjoint(self, y: Array) -> Array:
        if np.iscomplexobj(y):
            return self._adjoint(y.real) + 1j * self._adjoint(y.imag)
        padded = np.array([self._back_project(sums.T.ravel()) for sums in y], y.dtype)
        return padded[:, MARGIN:-MARGIN, MARGIN:-MARGIN] * self.disc

    def _project(self, image: Array) -> Any:
        if not self._use_compiled:
            return self._matrix @ image.reshape(-1)
        from altmin.operators.radon_kernels_numba import project_band

        def project_rows(band: tuple[int, int]) -> Any:
            return project_band(image[band[0] : band[1] + 1], band[0], self._rays)

        return sum(self._pool.map(project_rows, self._bands))

    def _back_project(self, sums: Array) -> Array:
        if not self._use_compiled:
            return (sums @ self._matrix).reshape(self._padded_size, self._padded_size)
        from altmin.operators.radon_kernels_numba import back_project_band

        def back_project_rows(band: tuple[int, int]) -> Any:
            return back_project_band(
                sums, band[0], band[1] - band[0], self._padded_size, self._rays
            )

        image = np.zeros((self._padded_size, self._padded_size), sums.dtype)
        for (first_row, last_row), rows in zip(
            self._bands, self._pool.map(back_project_rows, self._bands), strict=True
        ):
            image[first_row : last_row + 1] += rows
        return image
