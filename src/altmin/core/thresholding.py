"""Elementwise thresholding and denoising of sparse signals, real or complex."""

from typing import Any

import numpy as np
from scipy.special import erfcx, expit, log_ndtr

from altmin.core.arrays import Array, abs_squared


def find_largest_indices(magnitudes: Array, count: int) -> Array:
    """Return the indices of the `count` largest `magnitudes` along the last axis, unordered."""
    skip_count = max(magnitudes.shape[-1] - count, 0)
    return np.argpartition(magnitudes, min(skip_count, magnitudes.shape[-1] - 1), axis=-1)[
        ..., skip_count:
    ]


def hard_threshold(x: Array, count: int) -> Array:
    """Zero all but the `count` largest magnitudes of `x` along the last axis."""
    support = find_largest_indices(np.abs(x), count)
    sparse = np.zeros_like(x)
    np.put_along_axis(sparse, support, np.take_along_axis(x, support, -1), -1)
    return sparse


def soft_threshold(x: Array, level: Any) -> Array:
    """Reduce the magnitude of each entry of `x` by `level`, to a minimum of zero."""
    if x.dtype.kind != "c":
        return x - np.minimum(np.maximum(x, -level), level)
    magnitude = np.abs(x)
    return x * (np.maximum(magnitude - level, 0) / np.where(magnitude > 0, magnitude, 1))


def compute_slab_posterior(
    observed: Array, noise_variance: Any, slab_variance: Any, nonnegative: bool = False
) -> tuple[Any, Any, Any]:
    """Compute the posterior of ``x ~ N(0, slab_variance)``, given ``x + N(0, noise_variance)``.

    With `nonnegative`, the prior is the positive half of that Gaussian. Returns the log-likelihood
    ratio against x = 0, and the posterior mean and variance of x.
    """
    gain = slab_variance / (slab_variance + noise_variance)
    half_dof = 1.0 if observed.dtype.kind == "c" else 0.5
    log_likelihood_ratio = (half_dof * gain / noise_variance) * abs_squared(
        observed
    ) + half_dof * np.log(noise_variance / (slab_variance + noise_variance))
    mean, variance = gain * observed, gain * noise_variance
    if not nonnegative:
        return log_likelihood_ratio, mean, variance
    z = np.maximum(mean / np.sqrt(variance), -1e3)
    hazard = (2 / np.pi) ** 0.5 / erfcx(-np.minimum(z, 30) / 2**0.5)
    log_likelihood_ratio = 0.5 * (
        z * z + np.log(4 * noise_variance / (slab_variance + noise_variance))
    ) + log_ndtr(z)
    variance_ratio = np.maximum(1 - hazard * (z + hazard), 1e-6)
    return log_likelihood_ratio, np.sqrt(variance) * (z + hazard), variance * variance_ratio


def denoise_bernoulli_gaussian(
    observed: Array, noise_variance: Any, density: Any, slab_variance: Any
) -> tuple[Array, Array, Array]:
    """Return the posterior mean, variance and P(x ≠ 0), given ``x + N(0, noise_variance)``.

    The prior is N(0, `slab_variance`) with probability `density`, and zero otherwise. The
    parameters broadcast. The EM update of `density` is the mean of P(x ≠ 0), and that of
    `slab_variance` is the sum of ``variance + |mean|²`` over the sum of P(x ≠ 0).
    """
    log_likelihood_ratio, mean, variance = compute_slab_posterior(
        observed, noise_variance, slab_variance
    )
    nonzero_probability = expit(log_likelihood_ratio + np.log(density / (1 - density)))
    return (
        nonzero_probability * mean,
        nonzero_probability * (variance + (1 - nonzero_probability) * abs_squared(mean)),
        nonzero_probability,
    )
