"""Planted low-rank matrices, and random linear measurements of them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, Seed, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.synthetic.matrices import add_noise, low_rank


class PlantedSensing(NamedTuple):
    A: Array
    y: Array
    truth: LowRank


class PlantedRankOne(NamedTuple):
    left: Array
    right: Array
    y: Array
    truth: LowRank


def sensing(
    shape: tuple[int, int],
    rank: int,
    *,
    oversampling: float = 3.0,
    condition: float = 1.0,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> PlantedSensing:
    """Generate Gaussian measurements ``y[i] = sum(A[i] * truth)`` of a `low_rank` matrix.

    Parameters
    ----------
    shape, rank, condition, dtype, rng
        As for `low_rank`.
    oversampling
        The number of measurements, divided by the r(n + q − r) degrees of freedom.
    noise
        The standard deviation of the noise, relative to the measurements' root mean square.

    Returns
    -------
    PlantedSensing
    """
    rng = np.random.default_rng(rng)
    truth = low_rank(shape, rank, condition=condition, dtype=dtype, rng=rng)
    A = draw_gaussian(rng, (_count_measurements(truth, oversampling), *shape), dtype)
    return PlantedSensing(A, add_noise(np.tensordot(A, truth.to_dense()), noise, rng), truth)


def rank_one_sensing(
    shape: tuple[int, int],
    rank: int,
    *,
    oversampling: float = 3.0,
    condition: float = 1.0,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> PlantedRankOne:
    """Generate measurements ``y[i] = left[i] @ truth @ right[i]`` with Gaussian vectors.

    The parameters are those of `sensing`.
    """
    rng = np.random.default_rng(rng)
    truth = low_rank(shape, rank, condition=condition, dtype=dtype, rng=rng)
    left, right = (
        draw_gaussian(rng, (_count_measurements(truth, oversampling), side), dtype)
        for side in shape
    )
    clean = np.einsum("mr,mr->m", left @ truth.left, right @ truth.right)
    return PlantedRankOne(left, right, add_noise(clean, noise, rng), truth)


def _count_measurements(truth: LowRank, oversampling: float) -> int:
    if not oversampling > 0:
        raise InputError(f"oversampling must be positive, not {oversampling}.")
    return max(round(oversampling * truth.rank * (sum(truth.shape) - truth.rank)), 1)
