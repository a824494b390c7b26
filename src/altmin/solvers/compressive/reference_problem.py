"""The adapter from `SignalMeasurements` to `lowrank_methods.protocol.SensingProblem`."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.spectral_weights import truncate_measurements
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.linalg.norm_estimate import estimate_norm
from altmin.solvers.compressive.problem import SignalMeasurements

# The maximum number of passes for the spectral matrix's eigenvectors.
_LANCZOS_STEPS = 20
# The highest rank that `estimate_rank` can return.
_MAX_SPECTRAL_RANK = 19


@dataclass(eq=False)
class ColumnwiseProblem:
    """The problem ``y[k] = A[k] @ x[k]``, where A and y have entries of unit mean square.

    For magnitudes, each operation is the linear one with the phases of its `estimate` argument.
    """

    signals: SignalMeasurements
    rng: np.random.Generator
    start: LowRank | None = None
    _cached_projection: tuple[Array, Array] | None = field(default=None, init=False)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.signals.y), self.signals.signal_size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.signals.dtype

    @property
    def norm(self) -> float:
        return float(np.linalg.norm(self.signals.y))

    @property
    def call_count(self) -> int:
        return self.signals.passes.call_count

    @property
    def step(self) -> float:
        return 1 / float(self.signals.counts.mean())

    @cached_property
    def lipschitz(self) -> float:
        """An upper estimate of the largest eigenvalue of A*A, by the power method."""
        gains = self.signals.gains
        stack = self.signals.passes.stack
        X = draw_gaussian(self.rng, stack.in_shape, self.signals.y.dtype)
        norm = estimate_norm(lambda X: stack.adjoint(gains**2 * stack.forward(X)), X, max_iter=20)
        return 1.1 * norm

    def project(self, basis: Array) -> Array:
        """Return ``A[k] @ basis`` for every signal. The last result is cached."""
        if self._cached_projection is None or self._cached_projection[0] is not basis:
            self._cached_projection = basis, self.signals.project(basis)
        return self._cached_projection[1]

    def forward(self, estimate: LowRank) -> Array:
        return (self.project(estimate.right) @ estimate.left[..., None])[..., 0]

    def residual(self, estimate: LowRank) -> Array:
        z = self.forward(estimate)
        return z - self.signals.impute_phases(z)

    def adjoint(self, values: Array) -> Any:
        from scipy.sparse.linalg import LinearOperator

        def apply_matrix(basis: Array) -> Array:
            products = (values[:, None] @ self.signals.project(basis.conj()).conj())[:, 0]
            return products.real if self.signals.passes.real else products

        def apply_adjoint(columns: Array) -> Array:
            return self._back_project(values, columns).conj()

        def adapt_to_vector(product: Any) -> Any:
            return lambda vector: product(vector.reshape(-1, 1))

        return LinearOperator(
            self.shape,
            adapt_to_vector(apply_matrix),
            adapt_to_vector(apply_adjoint),
            apply_matrix,
            self.dtype,
            apply_adjoint,
        )

    def _back_project(self, values: Array, coefficients: Array) -> Array:
        weights = (values * self.signals.gains)[..., None] * coefficients.conj()[:, None]
        return self.signals.passes.back_project(weights).astype(self.dtype)

    def _compute_spectrum(self, count: int) -> tuple[Array, Array]:
        """Return the top eigenpairs of the truncated X_init' X_init, or of Y_U for magnitudes."""
        signals = self.signals
        truncated_y = truncate_measurements(signals.y, self.norm**2 / signals.counts.sum())
        terms = (
            (0 * truncated_y, abs_squared(truncated_y))
            if signals.phaseless
            else (truncated_y, 0 * truncated_y.real)
        )
        return signals.compute_top_eigenpairs(terms, count, _LANCZOS_STEPS, self.rng)

    def estimate_rank(self) -> int:
        """Return the rank at the largest gap between the spectral matrix's eigenvalues."""
        values = self._compute_spectrum(
            self.signals.get_max_identifiable_rank(_MAX_SPECTRAL_RANK) + 1
        )[0]
        return int(np.diff(values).argmin()) + 1 if len(values) > 1 else 1

    def spectral_start(self, rank: int) -> LowRank:
        basis = self._compute_spectrum(rank)[1]
        return LowRank(self.best_left(LowRank(np.zeros((self.shape[0], rank)), basis)), basis)

    def best_left(self, estimate: LowRank) -> Array:
        """Fit the coefficients. Magnitudes use AltMinPhase from `estimate` and a spectral start."""
        W = self.project(estimate.right)
        signals = self.signals
        starts = signals.draw_initial_coefficients(estimate.left, 1, self.rng)
        if signals.phaseless:
            truncated_y = truncate_measurements(
                signals.y, abs_squared(signals.y).sum(1, keepdims=True) * self.step
            )
            matrices = (W.conj() * abs_squared(truncated_y)[..., None]).mT @ W
            vectors = np.linalg.eigh(matrices.real if signals.passes.real else matrices)[1]
            starts[:, 1] = vectors[..., -1]
        identity = np.eye(estimate.rank, dtype=self.dtype)
        return signals.restrict_to_basis(W).fit(identity, 1e-30, starts)[0].coefficients

    def best_right(self, estimate: LowRank) -> Array:
        """Fit the basis by conjugate gradients from `estimate`, to a relative tolerance of 1e-2."""
        B = estimate.left
        inverse = np.linalg.pinv(B.T @ B.conj(), hermitian=True)

        def apply_normal(basis: Array) -> Array:
            return self._back_project(self.signals.predict(LowRank(B, basis)), B)

        rhs = self._back_project(-self.residual(estimate), B)
        update = solve_cg(
            apply_normal,
            rhs,
            tol=1e-2,
            max_iter=51,
            precondition=lambda residual: residual @ inverse,
        )
        return estimate.right + update

    def split(self, count: int) -> list[Self]:
        counts = self.signals.counts
        if counts.max() < count:
            raise InputError(
                f"fresh_samples={count} exceeds the largest number of measurements per signal, "
                f"{counts.max()}."
            )
        part_indices = self.signals.draw_measurement_order(self.rng) % count
        return [
            replace(self, signals=self.signals.scale_equations(part_indices == part))
            for part in range(count)
        ]
