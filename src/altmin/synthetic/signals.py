"""Planted signals that share a subspace, each measured through its own matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, Seed, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.validation import check_count
from altmin.synthetic.matrices import add_noise, low_rank


class PlantedSignals(NamedTuple):
    A: Array
    y: Array
    truth: LowRank


def compressive(
    shape: tuple[int, int],
    rank: int,
    measurements: int,
    *,
    phaseless: bool = False,
    condition: float = 1.0,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> PlantedSignals:
    """Generate Gaussian measurements of each row of a `low_rank` matrix.

    Parameters
    ----------
    shape, rank, condition, dtype, rng
        As for `low_rank`.
    measurements
        The number of measurements of each row.
    phaseless
        Keep only the magnitudes. Noisy magnitudes are clipped at zero.
    noise
        The standard deviation of the noise, relative to the measurements' root mean square.

    Returns
    -------
    PlantedSignals
    """
    check_count("measurements", measurements)
    rng = np.random.default_rng(rng)
    truth = low_rank(shape, rank, condition=condition, dtype=dtype, rng=rng)
    A = draw_gaussian(rng, (shape[0], measurements, shape[1]), dtype)
    z = (A @ truth.to_dense()[..., None])[..., 0]
    y = np.maximum(add_noise(np.abs(z), noise, rng), 0) if phaseless else add_noise(z, noise, rng)
    return PlantedSignals(A, y, truth)
