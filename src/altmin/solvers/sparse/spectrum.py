"""The eigenvalues of ``A @ A.H``, and solves with the covariance of a residual.

That covariance is ``C = prior_variance * A @ A.H + noise_variance * I``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.linalg.conjugate_gradient import solve_cg

# The maximum number of quadrature nodes of `LanczosSpectrum`.
MAX_LANCZOS_ITERATIONS = 30
# The iteration limit of one matrix-free solve with C.
MAX_CG_ITERATIONS = 40


class Spectrum(ABC):
    """Positive `eigenvalues` with their `multiplicities`, and `nullity` zero eigenvalues."""

    eigenvalues: Array
    multiplicities: Array
    nullity = 0

    @abstractmethod
    def solve_covariance(
        self, residual: Array, prior_variance: Array, noise_variance: Array
    ) -> tuple[Array, Array]:
        """Return ``z = C⁻¹ @ residual`` and ``‖z‖²``.

        The vector may omit its component in the null space of ``A.H``; the norm includes it.
        """


class FlatSpectrum(Spectrum):
    """The spectrum of a tight frame: ``A @ A.H = eigenvalue * I``."""

    def __init__(self, row_count: int, eigenvalue: float) -> None:
        self.eigenvalues = np.array([eigenvalue])
        self.multiplicities = np.array([row_count])

    def solve_covariance(
        self, residual: Array, prior_variance: Array, noise_variance: Array
    ) -> tuple[Array, Array]:
        z = residual / (prior_variance * self.eigenvalues + noise_variance).astype(
            residual.real.dtype
        )
        return z, abs_squared(z).sum(1, keepdims=True, dtype=float)


class DenseSpectrum(Spectrum):
    """The eigendecomposition for a dense matrix, computed from its smaller Gram matrix."""

    def __init__(self, matrix: Array) -> None:
        m, n = matrix.shape
        adjoint = matrix.conj().T
        eigenvalues, eigenvectors = np.linalg.eigh(matrix @ adjoint if m <= n else adjoint @ matrix)
        is_positive = eigenvalues > 1e-14 * eigenvalues[-1]
        self.eigenvalues = eigenvalues[is_positive]
        self.multiplicities = np.ones(is_positive.sum())
        self.nullity = m - is_positive.sum()
        self.eigenvectors = eigenvectors[:, is_positive]
        if m > n:
            self.eigenvectors = matrix @ (self.eigenvectors / np.sqrt(self.eigenvalues))

    def split_residual(self, residual: Array) -> tuple[Array, Array]:
        """Return the coordinates of `residual` in range(A), and its squared norm outside it."""
        coordinates = (residual.conj() @ self.eigenvectors).conj()
        complement = (
            residual - coordinates @ self.eigenvectors.T if self.nullity else residual[:, :0]
        )
        return coordinates, abs_squared(complement).sum(1, keepdims=True)

    def solve_covariance(
        self, residual: Array, prior_variance: Array, noise_variance: Array
    ) -> tuple[Array, Array]:
        coordinates, complement_energy = self.split_residual(residual)
        z = coordinates / (prior_variance * self.eigenvalues + noise_variance)
        squared_norm = abs_squared(z).sum(1, keepdims=True) + complement_energy / noise_variance**2
        return (z @ self.eigenvectors.T).astype(residual.dtype), squared_norm


class LanczosSpectrum(Spectrum):
    """Lanczos quadrature and conjugate gradients, given only ``apply_gram(y) = A @ A.H @ y``."""

    def __init__(
        self, apply_gram: Callable[[Array], Array], row_count: int, dtype: DTypeLike
    ) -> None:
        self.apply_gram = apply_gram
        probe = draw_gaussian(np.random.default_rng(0), (1, row_count), dtype)
        basis = probe / np.linalg.norm(probe)
        images = probe[:0]
        for _ in range(MAX_LANCZOS_ITERATIONS):
            vector = apply_gram(basis[-1:])
            images = np.vstack([images, vector])
            for _ in range(2):
                vector = vector - (vector @ basis.conj().T) @ basis
            if (norm := np.linalg.norm(vector)) < 1e-4 * np.linalg.norm(images[-1]):
                break
            basis = np.vstack([basis, vector / norm])
        nodes, ritz_vectors = np.linalg.eigh(basis[: len(images)].conj() @ images.T)
        self.eigenvalues = np.maximum(nodes, 1e-6 * nodes[-1]).astype(float)
        self.multiplicities = row_count * abs_squared(ritz_vectors[0]).astype(float)

    def solve_covariance(
        self, residual: Array, prior_variance: Array, noise_variance: Array
    ) -> tuple[Array, Array]:
        total_variance = prior_variance + noise_variance
        real_dtype = residual.real.dtype
        prior_weight = (prior_variance / total_variance).astype(real_dtype)
        noise_weight = (noise_variance / total_variance).astype(real_dtype)
        z = solve_cg(
            lambda z: prior_weight * self.apply_gram(z) + noise_weight * z,
            residual,
            tol=0.02,
            max_iter=MAX_CG_ITERATIONS,
        )
        z = z / total_variance.astype(real_dtype)
        return z, abs_squared(z).sum(1, keepdims=True, dtype=float)
