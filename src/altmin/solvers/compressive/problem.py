"""The measurements of signals that share a basis U, each through its own operator A[k]."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.magnitude_model import apply_phases
from altmin.core.spectral_weights import compute_spectral_weights
from altmin.linalg.lanczos import compute_top_eigenpairs
from altmin.operators import DenseStack
from altmin.solvers.compressive import kernels
from altmin.solvers.compressive.kernels import SignalFits
from altmin.solvers.compressive.operator_passes import (
    KernelChunks,
    OperatorPasses,
    pad_measurements,
)


@dataclass(frozen=True, eq=False)
class SignalMeasurements:
    """Measurements ``y[k] = gains[k] * (A[k] @ U @ b[k])``, in double precision, zero-padded.

    A measurement with zero gain is missing. Each signal is normalised separately, and `energy`
    holds its original mean square divided by the largest.
    """

    passes: OperatorPasses
    y: Array
    gains: Array
    energy: Array

    phaseless = False

    @cached_property
    def counts(self) -> Array:
        return np.count_nonzero(self.gains, axis=1)

    @property
    def equation_counts(self) -> Array:
        """The number of equations per signal, in scalars of the type of U and b."""
        return self.counts * (2.0 if self.passes.real else 1.0)

    @property
    def signal_size(self) -> int:
        return self.passes.stack.signal_size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of U and b."""
        return self.y.real.dtype if self.passes.real else self.y.dtype

    def count_residual_dof(self, rank: int) -> float:
        """Return the number of equations minus the number of parameters of a fit of `rank`."""
        return float(np.maximum(self.equation_counts - rank, 0).sum()) - rank * (
            self.signal_size - rank
        )

    def get_max_identifiable_rank(self, rank: int) -> int:
        """Return the highest rank up to `rank` with positive residual degrees of freedom, or 1."""
        rank = min(rank, self.signal_size, int(np.count_nonzero(self.counts)))
        for candidate in range(2, rank + 1):
            if self.count_residual_dof(candidate) <= 0:
                return candidate - 1
        return rank or 1

    def scale_equations(self, weights: Array) -> Self:
        """Return the problem with each equation multiplied by its entry of `weights`."""
        return replace(self, y=self.y * weights, gains=self.gains * weights)

    def take_first_signals(self, count: int) -> Self:
        """Return the problem of the first `count` signals."""
        y = self.y[:count]
        gains = self.gains[:count]
        energy = self.energy[:count]
        return replace(
            self, passes=self.passes.take_first_signals(count), y=y, gains=gains, energy=energy
        )

    def draw_measurement_order(self, rng: np.random.Generator) -> Array:
        """Return each measurement's index in a random order per signal, with missing ones last."""
        return (rng.random(self.y.shape) + (self.gains == 0)).argsort(1).argsort(1)

    def apply_measurement_model(self, z: Array) -> Array:
        """Map linear measurements `z` to observations: the identity, or ``abs`` for magnitudes."""
        return z

    def impute_phases(self, z: Array) -> Array:
        """Return the linear measurements that are consistent with `y` and nearest to `z`."""
        return self.y

    def project(self, basis: Array) -> Array:
        return self.passes.project(basis) * self.gains[..., None]

    def predict(self, estimate: LowRank) -> Array:
        """Return the linear measurements of `estimate`."""
        return (self.project(estimate.right) @ estimate.left[..., None])[..., 0]

    def compute_residual(self, estimate: LowRank) -> Array:
        """Return the observations that `estimate` predicts, minus `y`."""
        return self.apply_measurement_model(self.predict(estimate)) - self.y

    def draw_initial_coefficients(
        self, b: Array, restart_count: int, rng: np.random.Generator
    ) -> Array:
        """Return initial coefficients of shape (q, start_count, r). A linear fit needs none."""
        return np.empty((len(b), 0, b.shape[1]), self.y.dtype)

    def fit(self, basis: Array, variance: float, starts: Array) -> tuple[SignalFits, Array]:
        """Return each signal's optimal coefficients, and half the loss's gradient in `basis`."""
        signal_arrays = (self.gains, self.y, starts)
        real = self.passes.real
        portable_kernel = partial(_fit_portable, float(variance), real)
        compiled_kernel = partial(_fit_compiled, float(variance), real)
        gradient, outputs = self.passes.run_fused_pass(
            basis, portable_kernel, compiled_kernel, signal_arrays, starts.shape[1]
        )
        fits = SignalFits(*outputs)
        if real:
            fits = fits._replace(
                coefficients=fits.coefficients.real, covariance=fits.covariance.real
            )
        return fits, gradient.astype(self.dtype)

    def restrict_to_basis(self, W: Array, indices: Array | slice = slice(None)) -> Self:
        """Return the r-dimensional subproblems of the signals `indices`, with operators `W`."""
        passes = self.passes.with_stack(DenseStack(W))
        y = self.y[indices]
        gains = self.gains[indices]
        energy = self.energy[indices]
        return replace(self, passes=passes, y=y, gains=1.0 * (gains != 0), energy=energy)

    def fit_coefficients(self, variance: float, starts: Array) -> SignalFits:
        """Fit a problem from `restrict_to_basis`, until no squared residual falls by 10%."""
        identity = np.eye(self.signal_size, dtype=self.dtype)
        fits = self.fit(identity, variance, starts)[0]
        for _ in range(20 * self.phaseless):
            previous_norms = fits.squared_residual_norm
            fits = self.fit(identity, variance, fits.coefficients[:, None].astype(self.y.dtype))[0]
            if (fits.squared_residual_norm >= 0.9 * previous_norms - 1e-28 * self.counts).all():
                break
        return fits

    def apply_spectral_matrix(self, basis: Array, vectors: Array, diagonals: Array) -> Array:
        """Return ``Σ A[k]' (v v' + diag(d)) A[k] @ basis``, for each signal's v and d."""
        compiled_kernel = partial(_apply_spectral_compiled, basis.shape[1])
        signal_arrays = (self.gains, vectors, diagonals)
        return self.passes.run_fused_pass(
            basis, _apply_spectral_portable, compiled_kernel, signal_arrays
        )[0].astype(self.dtype)

    def compute_top_eigenpairs(
        self, terms: tuple[Array, Array], count: int, max_iter: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return the top `count` eigenpairs of the spectral matrix, in up to `max_iter` passes."""
        # The kernels work on four columns at a time.
        initial_vectors = draw_gaussian(
            rng, (self.signal_size, min(-(-count // 4) * 4, self.signal_size)), self.dtype
        )
        values, vectors = compute_top_eigenpairs(
            lambda block: self.apply_spectral_matrix(block, *terms),
            initial_vectors,
            max_iter=max_iter,
            tol=1e-3,
        )
        return values[:count], vectors[:, :count]

    def compute_spectral_terms(self, residual: Array | None = None) -> tuple[Array, Array]:
        """Return the spectral matrix's v and d, for the signals or else for `residual`."""
        vectors = self.y if residual is None else residual
        energy = abs_squared(vectors).sum(1, keepdims=True) / np.maximum(self.counts, 1)[:, None]
        return vectors, np.repeat(-energy, vectors.shape[1], axis=1)


class MagnitudeMeasurements(SignalMeasurements):
    """Measurements of which `y` holds only the magnitudes, in the linear measurements' dtype."""

    phaseless = True

    @property
    def equation_counts(self) -> Array:
        if self.dtype.kind != "c":
            return 1.0 * self.counts
        # A magnitude is half a complex equation. Each signal's unidentifiable global phase removes
        # half a complex parameter, which is counted here.
        return (self.counts + (self.counts > 0)) / 2

    def apply_measurement_model(self, z: Array) -> Array:
        return np.abs(z).astype(z.dtype)

    def impute_phases(self, z: Array) -> Array:
        return apply_phases(z, self.y)

    def draw_initial_coefficients(
        self, b: Array, restart_count: int, rng: np.random.Generator
    ) -> Array:
        """Return the current coefficients `b`, followed by `restart_count` draws from the prior."""
        starts = np.empty((len(b), 1 + restart_count, b.shape[1]), self.y.dtype)
        starts[:, 0], starts[:, 1:] = b, draw_gaussian(rng, starts[:, 1:].shape, self.dtype)
        return starts

    def compute_spectral_terms(self, residual: Array | None = None) -> tuple[Array, Array]:
        if residual is not None:
            return super().compute_spectral_terms(residual)
        return np.zeros_like(self.y), compute_spectral_weights(self.y.real, self.counts)


def _fit_portable(
    variance: float, real: bool, W: Array, gains: Array, y: Array, starts: Array
) -> tuple[Array, SignalFits]:
    gains = gains[:, : W.shape[1], None]
    fits, gradient = kernels.fit_signals(W * gains, y[:, : W.shape[1]], variance, starts, real)
    return gradient * gains, fits._replace(residual=pad_measurements(fits.residual, y.shape[1]))


def _fit_compiled(
    variance: float, real: bool, chunks: KernelChunks, gains: Array, y: Array, starts: Array
) -> SignalFits:
    from altmin.solvers.compressive.kernels_numba import fit_signals

    q, _, r = starts.shape
    b = np.empty((q, r), y.dtype)
    covariance = np.empty((q, r, r), y.dtype)
    fits = SignalFits(b, covariance, np.zeros_like(y), np.empty(q), np.empty(q))
    gains, y, starts = map(_ensure_writable, (gains, y, starts))
    for kernel_arguments, rows in chunks:
        out = tuple(array[rows] for array in fits)
        fit_signals(*kernel_arguments, gains[rows], y[rows], variance, starts[rows], real, out)
    return fits


def _apply_spectral_portable(W: Array, *signal_arrays: Array) -> tuple[Array, tuple[()]]:
    gains, vectors, diagonals = (array[:, : W.shape[1]] for array in signal_arrays)
    return kernels.apply_spectral_terms(W * gains[..., None], vectors, diagonals) * gains[
        ..., None
    ], ()


def _apply_spectral_compiled(rank: int, chunks: KernelChunks, *signal_arrays: Array) -> tuple[()]:
    from altmin.solvers.compressive.kernels_numba import apply_spectral_matrix

    gains, vectors, diagonals = map(_ensure_writable, signal_arrays)
    for kernel_arguments, rows in chunks:
        apply_spectral_matrix(*kernel_arguments, gains[rows], vectors[rows], diagonals[rows], rank)
    return ()


def _ensure_writable(array: Array) -> Array:
    """Copy a read-only `array`, as workers may receive, for which Numba would recompile."""
    return array if array.flags.writeable else array.copy()
