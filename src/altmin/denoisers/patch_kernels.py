"""Shrinkage of square patches, on the array API. `patch_kernels_numba` has the compiled form.

Within a patch, a series is approximately low-rank in time, and each temporal component is
approximately sparse in the DCT. `level` is the amplitude, per pixel, of the noise to remove.
"""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from altmin.core.arrays import Array

# The side of a patch, in pixels.
PATCH_SIDE = 8
# The number of temporal components of a patch, and of power iterations that compute them.
COMPONENT_COUNT = 8
POWER_STEPS = 2
# The thresholds on a coefficient and on a whole component, as multiples of their size under noise.
COEFFICIENT_THRESHOLD = 1.5
COMPONENT_THRESHOLD = 0.4
# The weight of a coefficient's four neighbours in its local energy.
NEIGHBOUR_WEIGHT = 0.7
# The ridge that keeps the power iterations at full rank, relative to the patch's energy.
RIDGE = 1e-7
# Prevents division by zero in an all-zero patch.
TINY = 1e-25


def build_dct_matrix(length: int) -> Array:
    """Return the orthonormal DCT-II matrix, with one frequency in each row."""
    basis = np.cos(np.pi / length * np.outer(np.arange(length), np.arange(length) + 0.5))
    return (basis / np.linalg.norm(basis, axis=1, keepdims=True)).astype(np.float32)


def build_padded_indices(length: int, offset: int) -> Array:
    """Return ``range(length)``, wrapped to start `offset` early and to fill whole patches."""
    return np.pad(np.arange(length), (offset, -(length + offset) % PATCH_SIDE), "wrap")


def compute_cutoffs(level: float, frame_count: int) -> tuple[float, float]:
    """Return the energies below which a coefficient, and a component, are set to zero."""
    return (COEFFICIENT_THRESHOLD * level) ** 2, (
        COMPONENT_THRESHOLD * level * (PATCH_SIDE + frame_count**0.5)
    ) ** 2


def compute_garrote_gain(energy: Any, cutoff: float) -> Any:
    """Return ``max(1 − cutoff / energy, 0)``, the non-negative garrote (Breiman, 1995)."""
    return 1 - cutoff / array_namespace(energy).maximum(energy, cutoff + TINY)


def shrink_patches(series: Any, level: float, top: int, left: int) -> Any:
    """Shrink each patch of `series`, (frames, y, x), on a grid offset by `top` and `left`."""
    xp = array_namespace(series)
    frame_count, height, width = series.shape

    def to_device(array: Array, dtype: Any = series.dtype) -> Any:
        return xp.asarray(array, dtype=dtype, device=series.device)

    rows = to_device(build_padded_indices(height, top), None)
    cols = to_device(build_padded_indices(width, left), None)
    patch_rows = rows.shape[0] // PATCH_SIDE
    patch_columns = cols.shape[0] // PATCH_SIDE
    grid = xp.take(xp.take(series, rows, axis=1), cols, axis=2)
    grid = xp.permute_dims(
        xp.reshape(grid, (frame_count, patch_rows, PATCH_SIDE, patch_columns, PATCH_SIDE)),
        (1, 3, 0, 2, 4),
    )
    patches = xp.reshape(grid, (-1, frame_count, PATCH_SIDE**2))
    if frame_count > 1:
        basis = _compute_temporal_basis(
            patches, to_device(build_dct_matrix(frame_count)[:COMPONENT_COUNT].T)
        )
        patches = xp.conj(basis.mT) @ patches
    transform = to_device(np.kron(build_dct_matrix(PATCH_SIDE), build_dct_matrix(PATCH_SIDE)))
    spectra = xp.reshape(patches, (-1, PATCH_SIDE**2)) @ transform.T
    energy = xp.abs(spectra) ** 2
    coefficient_cutoff, component_cutoff = compute_cutoffs(level, frame_count)
    gain = compute_garrote_gain(
        energy @ to_device(_build_smoothing_matrix(), energy.dtype), coefficient_cutoff
    )
    if frame_count > 1:
        gain = gain * compute_garrote_gain(xp.sum(energy, axis=1, keepdims=True), component_cutoff)
    patches = xp.reshape((spectra * gain) @ transform, patches.shape)
    if frame_count > 1:
        patches = basis @ patches
    grid = xp.permute_dims(
        xp.reshape(patches, (patch_rows, patch_columns, frame_count, PATCH_SIDE, PATCH_SIDE)),
        (2, 0, 3, 1, 4),
    )
    grid = xp.reshape(grid, (frame_count, patch_rows * PATCH_SIDE, patch_columns * PATCH_SIDE))
    return grid[:, top : top + height, left : left + width]


def _compute_temporal_basis(patches: Any, basis: Any) -> Any:
    """Refine `basis` by subspace iteration, which is far cheaper than an eigendecomposition."""
    xp = array_namespace(patches)
    gram = patches @ xp.conj(patches.mT)
    ridge = RIDGE * xp.linalg.trace(gram)[:, None, None] + TINY**0.5
    for _ in range(POWER_STEPS):
        basis = xp.linalg.qr(gram @ basis + ridge * basis)[0]
    return basis


def _build_smoothing_matrix() -> Array:
    """Return the matrix that averages each coefficient's energy with its neighbours'."""
    identity = np.eye(PATCH_SIDE)
    adjacency = np.eye(PATCH_SIDE, k=1) + np.eye(PATCH_SIDE, k=-1)
    adjacency[0, 0] = adjacency[-1, -1] = 1
    neighbour_mean = (np.kron(identity, adjacency) + np.kron(adjacency, identity)) / 4
    return (1 - NEIGHBOUR_WEIGHT) * np.eye(PATCH_SIDE**2) + NEIGHBOUR_WEIGHT * neighbour_mean
