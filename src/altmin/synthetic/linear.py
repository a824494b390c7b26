"""Planted regressions and label sets, whose coefficients have low rank."""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, Seed, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.synthetic.matrices import add_noise, low_rank


class PlantedRegression(NamedTuple):
    X: Array
    Y: Array
    truth: LowRank


def regression(
    samples: int,
    shape: tuple[int, int],
    rank: int,
    *,
    missing: float = 0.0,
    noise: float = 0.0,
    condition: float = 1.0,
    dtype: DTypeLike = float,
    rng: Seed = 0,
) -> PlantedRegression:
    """Generate Gaussian features `X`, and outputs ``Y = X @ truth`` of about unit variance.

    Parameters
    ----------
    samples, shape
        The number of rows of `X`, and the (features, outputs) of `truth`.
    rank, condition, dtype, rng
        As for `low_rank`.
    missing
        The fraction of `Y` that is NaN.
    noise
        The standard deviation of the noise, relative to the outputs' root mean square.

    Returns
    -------
    PlantedRegression
    """
    rng = np.random.default_rng(rng)
    truth = low_rank(shape, rank, condition=condition, dtype=dtype, rng=rng) * shape[0] ** -0.5
    X = draw_gaussian(rng, (samples, shape[0]), dtype)
    return PlantedRegression(
        X, _drop_entries(add_noise(X @ truth, noise, rng), missing, rng), truth
    )


def labels(
    samples: int,
    shape: tuple[int, int],
    rank: int,
    *,
    missing: float = 0.0,
    strength: float = 4.0,
    rng: Seed = 0,
) -> PlantedRegression:
    """Generate binary labels `Y` whose log-odds are ``X @ truth``.

    Parameters
    ----------
    samples, shape, rank, missing, rng
        As for `regression`.
    strength
        The approximate root mean square of the log-odds.

    Returns
    -------
    PlantedRegression
    """
    rng = np.random.default_rng(rng)
    X, scores, truth = regression(samples, shape, rank, rng=rng)
    Y = (strength * scores > rng.logistic(size=scores.shape)).astype(float)
    return PlantedRegression(X, _drop_entries(Y, missing, rng), truth * strength)


def _drop_entries(Y: Array, missing: float, rng: np.random.Generator) -> Array:
    if not 0 <= missing < 1:
        raise InputError(f"missing must be a fraction from 0 to below 1, not {missing}.")
    Y[rng.random(Y.shape) < missing] = np.nan
    return Y
