"""The convex methods: minimize ``Σ w[i] |x[i]|`` subject to ``K @ x − target`` in a convex set.

All use the primal-dual hybrid gradient method with reflected Halpern iteration, adaptive restarts
and an adaptive primal weight (Lu and Yang, 2024). With step sizes τ and σ, one iteration is::

    x⁺ = soft_threshold(x − τ K.H @ z, τ w)
    z⁺ = dual_prox(z + σ (K @ (2 x⁺ − x) − target), σ)
    (x, z) = (1 − β) (2 x⁺ − x, 2 z⁺ − z) + β anchor,    β = 1 / (epoch_length + 1)
"""

from collections.abc import Iterator
from itertools import count

import numpy as np

from altmin.core.arrays import Array, get_float_info
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.thresholding import soft_threshold
from altmin.solvers.sparse.dictionary import compute_norms, compute_squared_norms
from altmin.solvers.sparse.problem import SparseProblem, SparseState
from altmin.solvers.sparse.reference_methods import get_noise_std
from altmin.solvers.sparse.spectrum import DenseSpectrum

# The number of iterations between two tests for convergence and for a restart.
INNER_ITERATIONS = 25


class EqualityConstraint:
    """``A @ x = y``. The rows of a dense A are orthonormalized, which preserves the solutions."""

    def __init__(self, problem: SparseProblem) -> None:
        self.A = problem.A
        self.target = problem.y
        self.whitening: Array | None = None
        spectrum = problem.A.get_spectrum()
        max_eigenvalue = spectrum.eigenvalues.max()
        self.norm = 1.05 * float(max_eigenvalue) ** 0.5
        if isinstance(spectrum, DenseSpectrum):
            is_resolved = spectrum.eigenvalues > (100 * self.A.eps) ** 2 * max_eigenvalue
            whitening = spectrum.eigenvectors.conj() / np.sqrt(spectrum.eigenvalues)
            self.whitening = whitening[:, is_resolved].astype(self.A.dtype)
            self.norm = 1.0
            self.target = problem.y @ self.whitening

    def forward(self, x: Array) -> Array:
        y = self.A.forward(x)
        return y if self.whitening is None else y @ self.whitening

    def adjoint(self, z: Array) -> Array:
        if self.whitening is not None:
            z = (self.whitening @ z.conj().T).conj().T
        return self.A.adjoint(z)

    def apply_dual_prox(self, z: Array, step_size: Array) -> Array:
        """Apply the proximal map of `step_size` times the support function of the set."""
        return z


class BallConstraint(EqualityConstraint):
    """``‖A @ x − y‖ ≤ radius``."""

    def __init__(self, problem: SparseProblem, radius: Array) -> None:
        self.A = problem.A
        self.target = problem.y
        self.whitening = None
        self.norm = 1.05 * float(problem.A.get_spectrum().eigenvalues.max()) ** 0.5
        self.radius = radius[:, None]

    def apply_dual_prox(self, z: Array, step_size: Array) -> Array:
        norms = compute_norms(z)[:, None]
        shrinkage = np.maximum(norms - step_size * self.radius, 0) / (norms + 1e-30)
        return z * shrinkage.astype(norms.dtype)


class BoxConstraint(EqualityConstraint):
    """``|A.H @ (A @ x − y)| ≤ bounds``, elementwise."""

    def __init__(self, problem: SparseProblem, bounds: Array) -> None:
        self.A = problem.A
        self.target = problem.A.adjoint(problem.y)
        self.norm = 1.05 * float(problem.A.get_spectrum().eigenvalues.max())
        self.bounds = bounds.astype(problem.y.real.dtype)

    def forward(self, x: Array) -> Array:
        return self.A.adjoint(self.A.forward(x))

    def adjoint(self, z: Array) -> Array:
        return self.forward(z)

    def apply_dual_prox(self, z: Array, step_size: Array) -> Array:
        return soft_threshold(z, step_size * self.bounds)


def minimize_l1(
    problem: SparseProblem, weights: Array, K: EqualityConstraint, tol: float | None = None
) -> Iterator[SparseState]:
    """Yield a state every `INNER_ITERATIONS`, until the relative step of (x, z) is below `tol`."""
    real_dtype = problem.y.real.dtype
    tol = tol or max(problem.tol, 4 * float(get_float_info(real_dtype).eps))
    weights = (weights / (weights.mean() or 1)).astype(real_dtype)
    x = anchor_x = problem.create_initial_estimate()
    z = anchor_z = np.zeros_like(K.target)
    primal_weight = np.full((len(x), 1), np.sqrt(len(weights)) / K.norm, real_dtype)
    epoch_length = np.zeros_like(primal_weight)
    restart_step_norm = np.full_like(primal_weight, np.inf)
    previous_step_norm = np.zeros_like(primal_weight)
    for iteration in count(1):
        tau = 0.99 / (K.norm * primal_weight)
        sigma = 0.99 * primal_weight / K.norm
        thresholds = tau * weights
        for _ in range(INNER_ITERATIONS):
            new_x = problem.clip_negatives(soft_threshold(x - tau * K.adjoint(z), thresholds))
            reflected_x = 2 * new_x - x
            new_z = K.apply_dual_prox(z + sigma * (K.forward(reflected_x) - K.target), sigma)
            step_x, step_z = new_x - x, new_z - z
            epoch_length = epoch_length + 1
            beta = 1 / (epoch_length + 1)
            x = reflected_x + beta * (anchor_x - reflected_x)
            z = new_z + step_z
            z += beta * (anchor_z - z)
        yield State(new_x, problem.compute_residual_norms(new_x), stoppable=False, loss=0.0)
        step_norm = _compute_weighted_norm(step_x, step_z, primal_weight)
        max_step_norm = tol * _compute_weighted_norm(new_x, new_z, primal_weight)
        if (step_norm <= max_step_norm).all():
            return

        # Restart after a large decrease, after a small one that has ended, or after a long epoch.
        restart = step_norm < 0.2 * restart_step_norm
        restart |= (step_norm < 0.8 * restart_step_norm) & (step_norm > previous_step_norm)
        restart |= epoch_length >= 0.36 * INNER_ITERATIONS * iteration
        if restart.any():
            primal_distance = compute_norms(new_x - anchor_x)[:, None]
            dual_distance = compute_norms(new_z - anchor_z)[:, None]
            distance_ratio = dual_distance / np.maximum(primal_distance, 1e-30)
            target_weight = np.clip(distance_ratio, primal_weight / 10, primal_weight * 10)
            reweight = (
                restart & (primal_distance > 0) & (dual_distance > 0) & (step_norm > max_step_norm)
            )
            primal_weight = np.where(
                reweight, np.sqrt(primal_weight * target_weight), primal_weight
            )
            x, z = np.where(restart, new_x, x), np.where(restart, new_z, z)
            anchor_x, anchor_z = np.where(restart, x, anchor_x), np.where(restart, z, anchor_z)
            epoch_length = np.where(restart, 0, epoch_length)
            restart_step_norm = np.where(restart, step_norm, restart_step_norm)
        previous_step_norm = step_norm


def _compute_weighted_norm(x: Array, z: Array, primal_weight: Array) -> Array:
    primal_term = primal_weight * compute_squared_norms(x)[:, None]
    return np.sqrt(primal_term + compute_squared_norms(z)[:, None] / primal_weight)


def _minimize_l1_in_user_units(
    problem: SparseProblem, weights: Array | float, epsilon: Array | float | None = None
) -> Iterator[SparseState]:
    """Constrain ``‖A @ x − y‖ ≤ epsilon``. The default `epsilon` follows the user's `noise`."""
    if epsilon is None:
        epsilon = (problem.noise_std or 0) * _compute_noise_radius(problem)
    radius = epsilon / problem.y_norms
    constraint = BallConstraint(problem, radius) if radius.any() else EqualityConstraint(problem)
    return minimize_l1(problem, weights / problem.A.scales, constraint)


def _compute_noise_radius(problem: SparseProblem) -> float:
    """Return a likely bound on the norm of unit-variance noise (Candès, Romberg and Tao, 2006)."""
    m = problem.A.shape[0]
    return (m + 2 * (2 * m) ** 0.5) ** 0.5


def basis_pursuit(problem: SparseProblem) -> Iterator[SparseState]:
    """Minimize ``‖x‖₁`` subject to ``A @ x = y`` (Chen, Donoho and Saunders, 1998)."""
    return _minimize_l1_in_user_units(problem, 1.0, 0.0)


def basis_pursuit_denoising(
    problem: SparseProblem, epsilon: float | None = None
) -> Iterator[SparseState]:
    """Minimize ``‖x‖₁`` subject to ``‖A @ x − y‖ ≤ epsilon``, by default the norm of the noise."""
    radius = get_noise_std(problem) * _compute_noise_radius(problem) if epsilon is None else epsilon
    return _minimize_l1_in_user_units(problem, 1.0, radius)


def dantzig_selector(problem: SparseProblem, bound: float | None = None) -> Iterator[SparseState]:
    """Minimize ``‖x‖₁`` subject to ``|A.H @ (A @ x − y)| ≤ bound`` (Candès and Tao, 2007).

    The default bound for a column a is ``‖a‖ * noise * √(2 log n)``.
    """
    scales = problem.A.scales
    y_norms = problem.y_norms[:, None]
    if bound is None:
        bounds = get_noise_std(problem)[:, None] * np.sqrt(2 * np.log(len(scales))) / y_norms
    else:
        bounds = bound / (scales * y_norms)
    constraint = BoxConstraint(problem, bounds) if bounds.any() else EqualityConstraint(problem)
    return minimize_l1(problem, 1 / scales, constraint)


def modified_cs(problem: SparseProblem) -> Iterator[SparseState]:
    """Minimize the ℓ1 norm outside `known_support` (Vaswani and Lu, 2010)."""
    if problem.known_support is None:
        raise InputError(
            "method='modified_cs' requires known_support. Without it, use method='basis_pursuit'."
        )
    return _minimize_l1_in_user_units(problem, 1.0 * ~problem.known_support)


def weighted_l1(problem: SparseProblem, known_weight: float = 0.3) -> Iterator[SparseState]:
    """Minimize the weighted ℓ1 norm (Khajehnejad, Xu, Avestimehr and Hassibi, 2009).

    The weights are the user's `weights`, multiplied by `known_weight` on `known_support`.
    """
    if problem.known_support is None and problem.weights is None:
        raise InputError("method='weighted_l1' requires weights or known_support.")
    weights = 1.0 if problem.weights is None else problem.weights
    if problem.known_support is not None:
        weights = weights * np.where(problem.known_support, known_weight, 1)
    return _minimize_l1_in_user_units(problem, weights)
