"""Whitening of noise that is correlated across outputs, so that a fit can assume independence."""

from typing import Self

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.linalg.truncated_svd import compute_truncated_svd

# The maximum number of common noise factors.
MAX_NOISE_FACTORS = 24
# With fewer residual degrees of freedom, the noise covariance is not estimated.
MIN_RESIDUAL_DOF = 10


class Whitening:
    """An invertible linear transform of the outputs, after which each has unit variance.

    It divides by `noise`, then scales by `factors` along the orthonormal columns of `axes`.
    """

    def __init__(self, values: Array, noise: Array, axes: Array, factors: Array) -> None:
        self._noise = noise
        self._shrink = LowRank(axes.conj() * (factors - 1), axes)
        self._stretch = LowRank(axes.conj() * (1 / factors - 1), axes)
        self._unit = np.ones(1)
        std = np.sqrt(abs_squared(self.whiten_rows(values)).mean(0))
        self._unit = np.where(std > 1e-8 * std.max(), std, 1)

    @classmethod
    def from_residual(
        cls, values: Array, residual: Array, residual_dof: int, rng: np.random.Generator
    ) -> Self | None:
        """Estimate the transform from the pure noise `residual`; None if it is uncorrelated.

        A common factor is an eigenvalue above the bulk edge (Marchenko and Pastur, 1967).
        """
        energies = abs_squared(residual).sum(0)
        is_noisy = energies > 1e-10 * len(values)
        if (output_count := int(is_noisy.sum())) < 2 or residual_dof < MIN_RESIDUAL_DOF:
            return None
        noise = np.sqrt(np.where(is_noisy, energies, energies.max()))
        count = min(MAX_NOISE_FACTORS, output_count // 2, residual_dof // 4)
        _, s, axes = compute_truncated_svd(residual / noise, count, rng, tol=0.1)
        bulk_variance = np.maximum(
            (output_count - np.cumsum(s**2)) / (output_count - 1 - np.arange(count)), 0.02
        )
        is_significant = (
            s**2 > 1.1 * bulk_variance * (1 + (output_count / residual_dof) ** 0.5) ** 2
        )
        if not (count := int(np.append(is_significant, False).argmin())):
            return None
        return cls(values, noise, axes[:, :count], bulk_variance[count - 1] ** 0.5 / s[:count])

    def whiten_rows(self, rows: Array) -> Array:
        rows = rows / self._noise
        return (rows + rows @ self._shrink) / self._unit

    def unwhiten_rows(self, rows: Array) -> Array:
        rows = rows * self._unit
        return (rows + rows @ self._stretch) * self._noise

    def unwhiten_variances(self, whitened: Array) -> Array:
        """Return the output variances that correspond to independent `whitened` variances."""
        variances = whitened * self._unit**2
        left, right = self._stretch.left, self._stretch.right
        cross_term = ((right @ ((left.T * variances) @ left.conj())) * right.conj()).sum(1)
        return (variances * (1 + 2 * (left * right).sum(1)) + cross_term).real * self._noise**2
