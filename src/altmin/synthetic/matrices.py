"""Planted low-rank matrices, and samples of their entries."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, Seed, abs_squared, compute_rms, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.validation import check_rank
from altmin.linalg.orthogonalization import orthonormalize


class PlantedCompletion(NamedTuple):
    observed: sp.coo_array
    truth: LowRank


def low_rank(
    shape: tuple[int, int],
    rank: int,
    *,
    condition: float = 1.0,
    coherence: float | None = None,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> LowRank:
    """Generate a matrix with entries of unit mean square and geometrically spaced singular values.

    Parameters
    ----------
    shape, rank
        Of the matrix.
    condition
        The ratio of the largest singular value to the smallest.
    coherence
        n / rank times the largest squared row norm of either singular basis, from 1 (flat) to
        n / rank (spiked). By default the subspaces are uniformly random.
    dtype
        A real or complex floating-point type.
    rng
        A seed or a generator.

    Returns
    -------
    LowRank
    """
    check_rank(rank, shape)
    if not condition >= 1:
        raise InputError(f"condition must be at least 1, not {condition}.")
    if coherence is not None and not 1 <= coherence <= min(shape) / rank:
        raise InputError(f"coherence must be from 1 to {min(shape) / rank:g}, not {coherence}.")
    rng = np.random.default_rng(rng)
    double_dtype = np.result_type(dtype, float)
    U, V = (
        _build_basis(draw_gaussian(rng, (size, rank), double_dtype), coherence, rng)
        for size in shape
    )
    values = np.geomspace(1, 1 / condition, rank)
    values *= np.sqrt(shape[0] * shape[1]) / np.linalg.norm(values)
    return LowRank(U * values, V).astype(dtype)


def completion(
    shape: tuple[int, int],
    rank: int,
    *,
    oversampling: float = 3.0,
    condition: float = 1.0,
    coherence: float | None = None,
    noise: float = 0.0,
    min_count: int | None = None,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> PlantedCompletion:
    """Sample random entries of a `low_rank` matrix.

    Parameters
    ----------
    shape, rank, condition, coherence, dtype, rng
        As for `low_rank`.
    oversampling
        The number of entries, divided by the r(n + q − r) degrees of freedom.
    noise
        The standard deviation of the noise, relative to the entries' root mean square.
    min_count
        The minimum number of entries in every row and column; by default `rank`. The sampling is
        otherwise uniform.

    Returns
    -------
    PlantedCompletion
    """
    rng = np.random.default_rng(rng)
    truth = low_rank(shape, rank, condition=condition, coherence=coherence, dtype=dtype, rng=rng)
    count = min(round(oversampling * rank * (sum(shape) - rank)), shape[0] * shape[1])
    required_count = rank if min_count is None else min_count
    if count < required_count * max(shape):
        raise InputError(f"{count} entries cannot put {required_count} in every row and column.")
    rows, cols = np.divmod(rng.choice(shape[0] * shape[1], count, replace=False), shape[1])
    _enforce_min_count(rows, cols, shape[0], required_count, rng)
    _enforce_min_count(cols, rows, shape[1], required_count, rng)
    values = add_noise(truth.at(rows, cols), noise, rng)
    return PlantedCompletion(sp.coo_array((values, (rows, cols)), shape=shape), truth)


def add_noise(clean: Array, level: float, rng: np.random.Generator) -> Array:
    """Add Gaussian noise whose standard deviation is `level` times the root mean square."""
    if not level:
        return clean
    return clean + level * compute_rms(clean) * draw_gaussian(rng, clean.shape, clean.dtype)


def _build_basis(gaussian: Array, coherence: float | None, rng: np.random.Generator) -> Array:
    """Orthonormalise `gaussian`, with power-law leverage scores that attain any `coherence`."""
    basis = orthonormalize(gaussian)
    size, rank = gaussian.shape
    if coherence is None:
        return basis
    order = rng.permutation(size) + 1.0
    low, high = 0.0, 1.0
    for _ in range(40):
        power = (low + high) / 2
        profile = order**-power
        low, high = (power, high) if 1 / profile.mean() < coherence else (low, power)
    # A power of at most 1 may not reach `coherence`, so set the largest leverage directly.
    peak = coherence * rank / size
    is_first = order == 1
    profile *= (rank - peak) / max(profile[~is_first].sum(), 1e-300)
    profile[is_first] = peak
    for _ in range(200):
        leverage = np.maximum(abs_squared(basis).sum(1), 1e-300)
        basis = orthonormalize(basis * np.sqrt(profile / leverage)[:, None])
    return basis


def _enforce_min_count(
    indices: Array, other_indices: Array, size: int, required_count: int, rng: np.random.Generator
) -> None:
    """Reassign random entries, in place, until each index occurs `required_count` times."""
    counts = np.bincount(indices, minlength=size)
    for index in np.flatnonzero(counts < required_count):
        occupied = set(other_indices[indices == index].tolist())
        while counts[index] < required_count:
            entry = rng.integers(len(indices))
            if counts[indices[entry]] > required_count and other_indices[entry] not in occupied:
                counts[indices[entry]] -= 1
                counts[index] += 1
                indices[entry] = index
                occupied.add(other_indices[entry])
