"""The two updates of the default algorithm: a Gauss-Newton step, and new components."""

from typing import Annotated, NamedTuple, Self

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.records import Key, register_record
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.linalg.lanczos import compute_top_eigenpairs
from altmin.linalg.orthogonalization import orthonormalize, project_out
from altmin.linalg.truncated_svd import step_subspace
from altmin.solvers.sensing.problem import MatrixSensingProblem, TangentOperator

# The limit on conjugate gradient iterations in one Gauss-Newton step.
MAX_CG_ITERATIONS = 200


@register_record("truncated_svd")
class SingularTriplets(NamedTuple):
    """The matrix ``(U * s) @ V.T``, with orthonormal U and V."""

    U: Annotated[Array, Key("left_vectors")]
    s: Annotated[Array, Key("singular_values")]
    V: Annotated[Array, Key("right_vectors")]

    @classmethod
    def from_matrix(cls, X: LowRank, psd: bool) -> Self:
        """Compute the SVD of `X`. If `psd`, ``X.right`` must be the conjugate of ``X.left``."""
        if not psd:
            return cls(*X.svd())
        U, roots, _ = np.linalg.svd(X.left, full_matrices=False)
        return cls(U, roots**2, U.conj())

    @property
    def matrix(self) -> LowRank:
        return LowRank(self.U * self.s**0.5, self.V * self.s**0.5)

    def select_components(self, indices: Array | slice) -> "SingularTriplets":
        return SingularTriplets(self.U[:, indices], self.s[indices], self.V[:, indices])

    def append_components(self, other: "SingularTriplets") -> "SingularTriplets":
        return SingularTriplets(*(np.hstack(pair) for pair in zip(self, other, strict=True)))


class GaussNewtonModel:
    """The quadratic model at `svd` of ``step ‖A(X) − y‖²`` plus a ridge with `weights`."""

    def __init__(
        self,
        problem: MatrixSensingProblem,
        svd: SingularTriplets,
        weights: Array,
        single_precision: bool = False,
    ) -> None:
        self.problem = problem
        self.svd = svd
        self.tangent = TangentOperator(problem, svd.U, svd.V, single_precision)
        self.product_count = 0
        self.scaled_factors = (svd.U if problem.psd else np.vstack([svd.U, svd.V])) * svd.s
        # The single factor of a positive semi-definite matrix is penalised as both U and V.
        self.factor_multiplicity = 2 if problem.psd else 1
        self.weights = self.factor_multiplicity * weights

    def solve(self, rhs: Array, tol: float) -> Array:
        """Solve ``(step J'J + diag(weights)) D = rhs`` by preconditioned conjugate gradients."""
        return solve_cg(
            self.apply_hessian,
            rhs,
            tol=tol,
            max_iter=MAX_CG_ITERATIONS,
            precondition=lambda residual: residual / (self.factor_multiplicity + self.weights),
        )

    def take_step(self, residual: Array | None, tol: float) -> tuple[LowRank, Array]:
        """Return the next estimate and its residual. `residual` is that of `svd`, if known."""
        problem = self.problem
        tangent = self.tangent
        if residual is None:
            residual = problem.residual(self.svd.matrix)
        D = self.solve(
            -problem.step * tangent.adjoint(residual) - self.weights * self.scaled_factors, tol
        )
        full_step = self._apply_update(D)
        full_residual = problem.residual(full_step)
        if np.linalg.norm(full_residual) < 0.25 * np.linalg.norm(residual):
            return full_step, full_residual
        # Exact line search: the residual is quadratic in t, so the optimal t is a root of a cubic.
        linear_term = tangent.forward(D)
        residual_terms = (
            np.array([full_residual - residual - linear_term, linear_term, residual])
            * problem.step**0.5
        )
        penalty_terms = np.array([D, self.scaled_factors]) * self.weights**0.5
        loss = np.polyadd(
            _compute_norm_polynomial(residual_terms),
            _compute_norm_polynomial(penalty_terms.reshape(2, -1)),
        )
        step_sizes = np.append(np.roots(np.polyder(loss)).real, 0)
        t = float(step_sizes[np.polyval(loss, step_sizes).argmin()])
        return self._apply_update(t * D), t * t * full_residual + (t - t * t) * linear_term + (
            1 - t * t
        ) * residual

    def apply_hessian(self, D: Array) -> Array:
        self.product_count += 1
        return self.tangent.apply_gram(D) + self.weights * D

    def _apply_update(self, D: Array) -> LowRank:
        return LowRank(*self.tangent.split_factors((self.scaled_factors + D) / self.svd.s**0.5))


def _compute_norm_polynomial(terms: Array) -> Array:
    """Return the coefficients of ``‖p(t)‖²``, where the rows of `terms` are those of p."""
    gram = (terms.conj() @ terms.T).real[::-1].astype(float)
    degree = len(terms) - 1
    return np.array([gram.trace(k) for k in range(-degree, degree + 1)])


def find_candidates(
    problem: MatrixSensingProblem,
    svd: SingularTriplets,
    residual: Array,
    initial_vectors: Array,
    count: int,
) -> SingularTriplets:
    """Return the top `count` singular triplets of the negative gradient, orthogonal to `svd`.

    They are approximated by a block power method from the right vectors `initial_vectors`.
    """
    G = problem.adjoint_lazy(-problem.step * residual, single_precision=True)
    iteration_count = 6
    if not isinstance(G, np.ndarray):
        # Each product takes a pass over the measurements, so use fewer.
        iteration_count = 1 if initial_vectors.size else 3
    V = draw_gaussian(problem.rng, (problem.shape[1], count), problem.dtype)
    V[:, : initial_vectors.shape[1]] = initial_vectors[:, :count]

    if problem.psd:
        s, U = compute_top_eigenpairs(
            lambda block: project_out(svd.U, G @ project_out(svd.U, block)),
            project_out(svd.U, V.conj()),
            max_iter=iteration_count + 1,
        )
        U = orthonormalize(np.hstack([svd.U, U[:, :count]]))[:, len(svd.s) :]
        return SingularTriplets(U, np.maximum(s[:count], 0), U.conj())

    def apply(block: Array) -> Array:
        return project_out(svd.U, G @ project_out(svd.V, block.conj()).conj())

    def apply_transpose(block: Array) -> Array:
        return project_out(svd.V, G.T @ block)

    for _ in range(iteration_count):
        iterate = step_subspace(apply, apply_transpose, V)
        V = iterate.right_vectors
    return SingularTriplets(*iterate.compute_svd())
