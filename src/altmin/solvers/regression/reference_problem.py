"""Regression as linear measurements of its coefficients, for the methods of `lowrank_methods`."""

from collections.abc import Callable
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.linalg.conjugate_gradient import iterate_cg, solve_cg
from altmin.linalg.norm_estimate import estimate_norm
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.regression.design import DesignMatrix

# The iteration limit and the relative tolerance of each least-squares step.
CG_MAX_ITER = 50
CG_TOL = 1e-3


class RegressionMeasurements:
    """The observed entries of ``design @ W``. `values` has NaN at missing entries.

    With `center`, each output's mean is fitted and removed. The least-squares steps add the
    penalty ``ridge * ‖W‖²``.
    """

    def __init__(
        self, design: DesignMatrix, values: Array, center: bool, rng: np.random.Generator
    ) -> None:
        self.design = design
        self.center = center
        self.rng = rng
        self.mask = ~np.isnan(values)
        self.shape = design.width, values.shape[1]
        self.dtype = values.dtype
        self.values = np.where(self.mask, values, 0)
        self.ridge = 0.0
        self.call_count = 0
        self.norm = float(np.linalg.norm(self.project_onto_observed(self.values)))
        self.start: LowRank | None = None

    def compute_output_means(self, matrix: Array) -> Array:
        """Return each output's mean over its observed entries, or zero without `center`."""
        return self.center * (matrix * self.mask).sum(0) / np.maximum(self.mask.sum(0), 1)

    def project_onto_observed(self, matrix: Array) -> Array:
        return (matrix - self.compute_output_means(matrix) if self.center else matrix) * self.mask

    def compute_scores(self, estimate: LowRank) -> Array:
        self.call_count += 1
        return self.design.forward(estimate.left) @ estimate.right.T

    def residual(self, estimate: LowRank) -> Array:
        return self.project_onto_observed(self.compute_scores(estimate) - self.values)

    def adjoint(self, values: Array) -> Array:
        self.call_count += 1
        return self.design.adjoint(values)

    @cached_property
    def lipschitz(self) -> float:
        if self.design.is_orthogonal:
            return float(self.design.energy.max())
        x = draw_gaussian(self.rng, (self.shape[0], 1), self.dtype)
        design = self.design
        return 1.05 * estimate_norm(lambda x: design.adjoint(design.forward(x)), x, max_iter=30)

    @property
    def step(self) -> float:
        return 1 / float(self.design.energy.mean() * self.mask.mean())

    @property
    def _inverse_curvature(self) -> Array:
        curvature = self.design.energy * self.mask.mean() + self.ridge
        return 1 / np.where(curvature, curvature, np.inf)[:, None]

    def spectral_start(self, rank: int) -> LowRank:
        """Return Izenman's (1975) closed form, which is the solution if no entry is missing."""
        root = np.sqrt(self._inverse_curvature)
        whitened = root * self.adjoint(self.project_onto_observed(self.values))
        if self.design.is_orthogonal:
            U, s, Vt = np.linalg.svd(whitened, full_matrices=False)
            return LowRank(root * U[:, :rank] * s[:rank], Vt[:rank].T)
        U, s, V = compute_truncated_svd(whitened, rank, self.rng)
        return LowRank(root * U * s, V)

    def select_ridge(self) -> tuple[float, Array]:
        """Return the ridge with the lowest leave-one-out error, and its full-rank coefficients.

        The design must be orthogonal, and no entry may be missing.
        """
        energy = self.design.energy
        count = len(self.values)
        Z = self.design.forward(np.eye(len(energy)))
        rhs = self.adjoint(self.values)
        leverage = abs_squared(Z)
        ridges = energy.mean() * np.geomspace(1e-4, 100, 19)

        def compute_loo_error(ridge: float) -> float:
            inverse_curvature = 1 / (energy + ridge)
            squared_residuals = abs_squared(
                self.values - Z @ (inverse_curvature[:, None] * rhs)
            ).sum(1)
            return float(
                squared_residuals @ (1 - self.center / count - leverage @ inverse_curvature) ** -2.0
            )

        best_ridge = float(min(ridges, key=compute_loo_error))
        return best_ridge, rhs / (energy + best_ridge)[:, None]

    def best_left(self, estimate: LowRank) -> Array:
        U, V = estimate.left, estimate.right
        gram = V.T @ V.conj()
        inverse = np.linalg.pinv(gram, hermitian=True)
        inverse_curvature = self._inverse_curvature

        def compute_gradient(U: Array, values: Array | float) -> Array:
            residual = self.project_onto_observed(self.compute_scores(LowRank(U, V)) - values)
            return self.adjoint(residual @ V.conj()) + self.ridge * U @ gram

        return self._minimize_quadratic(
            compute_gradient, U, lambda G: inverse_curvature * G @ inverse
        )

    def best_right(self, estimate: LowRank) -> Array:
        U = estimate.left
        Z = self.design.forward(U)
        gram = self.ridge * U.T @ U.conj()
        inverse = np.linalg.pinv(self.mask.mean() * Z.T @ Z.conj() + gram, hermitian=True)

        def compute_gradient(V: Array, values: Array | float) -> Array:
            self.call_count += 1
            return self.project_onto_observed(Z @ V.T - values).T @ Z.conj() + V @ gram

        return self._minimize_quadratic(compute_gradient, estimate.right, lambda G: G @ inverse)

    def split(self, count: int) -> list[Self]:
        assignments = self.rng.integers(count, size=self.mask.shape)
        parts = []
        for index in range(count):
            parts.append(copy(self))
            parts[-1].mask = self.mask & (assignments == index)
        return parts

    def estimate_amplification(self, estimate: LowRank) -> float:
        """Estimate the ratio of coefficient error to residual, near `estimate`.

        A random perturbation in the tangent space is measured, and recovered by conjugate
        gradients. If that fails, the solution of this rank is not unique: return infinity.
        """
        inverse_curvature = self._inverse_curvature
        P, _, V = estimate.svd()
        root = np.sqrt(inverse_curvature)
        U = P @ np.linalg.inv(np.linalg.qr(self.design.forward(P), "r"))

        def build_perturbation(x: Array) -> LowRank:
            return LowRank(root * x[: len(U)], V) + LowRank(U, x[len(U) :])

        def apply_normal(x: Array) -> Array:
            G = self.adjoint(self.project_onto_observed(self.compute_scores(build_perturbation(x))))
            return np.vstack([root * (G @ V.conj()), G.T @ U.conj()])

        test_vector = draw_gaussian(self.rng, (sum(self.shape), estimate.rank), self.dtype)
        perturbation_norm = build_perturbation(test_vector).norm()
        amplification = 1.0
        for x, residual_norm in islice(iterate_cg(apply_normal, apply_normal(test_vector)), 2000):
            error = build_perturbation(x - test_vector).norm() / perturbation_norm
            amplification = max(amplification, (error / max(residual_norm, 1e-16)) ** 0.5)
            if error < 1e-5:
                return amplification
            if residual_norm < 1e-13:
                break
        return np.inf

    def _minimize_quadratic(
        self,
        compute_gradient: Callable[[Array, Array | float], Array],
        initial: Array,
        precondition: Callable[[Array], Array],
    ) -> Array:
        rhs = -compute_gradient(initial, self.values)
        return initial + solve_cg(
            lambda x: compute_gradient(x, 0.0),
            rhs,
            tol=CG_TOL,
            max_iter=CG_MAX_ITER,
            precondition=precondition,
        )

    def compute_loss(self, estimate: LowRank, residual: Array) -> float:
        return float(abs_squared(residual).sum()) + self.ridge * estimate.norm() ** 2
