"""Planted signals, dense or sparse, and the magnitudes of their Gaussian measurements."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, Seed, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.validation import check_count
from altmin.synthetic.matrices import add_noise


class PlantedMagnitudes(NamedTuple):
    A: Array
    y: Array
    truth: Array


def magnitudes(
    size: int,
    measurements: int,
    sparsity: int | None = None,
    *,
    noise: float = 0.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> PlantedMagnitudes:
    """Generate ``y = abs(A @ truth)`` for a Gaussian matrix and a Gaussian signal.

    Parameters
    ----------
    size, measurements
        The lengths of `truth` and of `y`.
    sparsity
        The number of non-zeros in `truth`. By default it is dense.
    noise
        The standard deviation of the noise, relative to the magnitudes' root mean square. Noisy
        magnitudes are clipped at zero.
    dtype, rng
        As for `low_rank`.

    Returns
    -------
    PlantedMagnitudes
    """
    for name, count in (("size", size), ("measurements", measurements), ("sparsity", sparsity)):
        check_count(name, count)
    if sparsity and sparsity > size:
        raise InputError(f"sparsity={sparsity} is too high: the signal has {size:,} entries.")
    rng = np.random.default_rng(rng)
    A = draw_gaussian(rng, (measurements, size), dtype)
    truth = draw_gaussian(rng, (size,), dtype)
    truth[rng.permutation(size)[sparsity or size :]] = 0
    return PlantedMagnitudes(A, np.maximum(add_noise(np.abs(A @ truth), noise, rng), 0), truth)
