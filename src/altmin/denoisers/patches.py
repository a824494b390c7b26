"""Denoising by shrinkage of 8 × 8 patches, on a grid with a random offset.

Each patch is projected onto its leading temporal components and transformed by the DCT. A
coefficient c with local energy e becomes ``c max(1 − τ² / e, 0)``, the non-negative garrote
(Breiman, 1995), where τ is proportional to `level`. The offset changes at each call, so block
artefacts average out over an iteration. `patch_kernels` has the details.
"""

from functools import partial
from itertools import pairwise

import numpy as np
from array_api_compat import array_namespace

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, iter_slices
from altmin.denoisers import patch_kernels
from altmin.denoisers.patch_kernels import COMPONENT_COUNT, PATCH_SIDE
from altmin.denoisers.tv_kernels import shrink_haar

# The maximum number of frames that share their temporal components.
MAX_WINDOW_FRAMES = 32
# For a smaller series, the reference kernel finishes before Numba has compiled.
MIN_COMPILED_SIZE = 100_000
# The fraction of `level` that each of the two stages of `denoise_image` uses.
STAGE_LEVEL_FRACTION = 0.45


def denoise_image(image: Array, level: float, rng: np.random.Generator) -> Array:
    """Shrink the local DCT coefficients, for texture, and then the Haar wavelets, for edges.

    Parameters
    ----------
    image
        A real or complex array of shape (y, x) or (1, y, x).
    level
        The amplitude, per pixel, of the noise to remove.
    rng
        Draws the offset of the grid.

    Returns
    -------
    Array
        The denoised image, with the shape of `image`.
    """
    xp = array_namespace(image)
    stage_level = STAGE_LEVEL_FRACTION * level
    series = xp.reshape(image, (1, *image.shape[-2:]))
    series = patch_kernels.shrink_patches(series, stage_level, *_draw_grid_offset(rng))
    return shrink_haar(xp.reshape(series, image.shape), stage_level)


def denoise_series(
    series: Array, level: float, rng: np.random.Generator, pool: ThreadExecutor
) -> Array:
    """Shrink each patch towards a few temporal components and a few DCT coefficients.

    Parameters
    ----------
    series
        A float32 or complex64 array of shape (frames, y, x).
    level
        The amplitude, per pixel, of the noise to remove.
    rng
        Draws the offset of the grid, and the boundaries between temporal windows.
    pool
        Runs the compiled kernel.

    Returns
    -------
    Array
        The denoised series, with the shape and type of `series`.
    """
    frame_count = series.shape[0]
    top, left = _draw_grid_offset(rng)
    windows = _draw_windows(frame_count, rng)
    if isinstance(series, np.ndarray) and series.size >= MIN_COMPILED_SIZE and frame_count > 1:
        return shrink_compiled(series, windows, level, top, left, pool)
    parts = [
        patch_kernels.shrink_patches(series[window, ...], level, top, left) for window in windows
    ]
    return array_namespace(series).concat(parts)


def shrink_compiled(
    series: Array, windows: list[slice], level: float, top: int, left: int, pool: ThreadExecutor
) -> Array:
    """Apply `patch_kernels.shrink_patches` to each temporal window, with the Numba kernel."""
    from altmin.denoisers.patch_kernels_numba import UNROLL_COUNT, shrink_patches

    complex_series = series.astype(np.complex64, copy=False)
    output = np.empty_like(complex_series)
    rows = patch_kernels.build_padded_indices(series.shape[1], top)
    columns = patch_kernels.build_padded_indices(series.shape[2], left)
    patch_row_count = len(rows) // PATCH_SIDE
    spatial_basis = patch_kernels.build_dct_matrix(PATCH_SIDE)
    tasks = []
    for window in windows:
        frame_count = window.stop - window.start
        padded_count = frame_count + -frame_count % UNROLL_COUNT
        temporal_basis = np.zeros((padded_count, COMPONENT_COUNT), np.complex64)
        temporal_dct = patch_kernels.build_dct_matrix(frame_count)
        temporal_basis[:frame_count, :frame_count] = temporal_dct[:COMPONENT_COUNT].T
        cutoffs = np.array(patch_kernels.compute_cutoffs(level, frame_count), np.float32)
        arguments: tuple[object, ...] = (complex_series[window], rows, columns, top, left)
        arguments += (temporal_basis, spatial_basis, *cutoffs, output[window])
        for chunk in iter_slices(patch_row_count, 2):
            tasks.append(
                partial(shrink_patches, chunk.start, min(chunk.stop, patch_row_count), *arguments)
            )
    pool.map(lambda task: task(), tasks)
    return output if np.iscomplexobj(series) else np.ascontiguousarray(output.real)


def _draw_grid_offset(rng: np.random.Generator) -> tuple[int, int]:
    top, left = rng.integers(0, PATCH_SIDE, 2).tolist()
    return top, left


def _draw_windows(frame_count: int, rng: np.random.Generator) -> list[slice]:
    """Split the frames into windows of at most `MAX_WINDOW_FRAMES`, at random boundaries."""
    if frame_count <= MAX_WINDOW_FRAMES:
        return [slice(0, frame_count)]
    min_length = MAX_WINDOW_FRAMES // 4
    stride = MAX_WINDOW_FRAMES - min_length
    boundaries = range(rng.integers(min_length, stride), frame_count - min_length + 1, stride)
    return [slice(*ends) for ends in pairwise([0, *boundaries, frame_count])]
