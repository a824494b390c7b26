"""The matrix sensing problem, and its linearisation at a pair of factors."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import chain
from math import prod
from typing import Any, Self

import numpy as np

from altmin.backends.block_store import BlockStore
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, compute_rms, draw_gaussian, get_float_info, iter_slices
from altmin.core.driver import CallCounter
from altmin.core.lowrank import LowRank
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.linalg.norm_estimate import estimate_norm
from altmin.linalg.projections import compute_top_components
from altmin.solvers.sensing.measurement_blocks import (
    DenseBlock,
    Jacobian,
    MeasurementBlock,
    RankOneBlock,
    cast_to_single,
)
from altmin.solvers.sensing.weights import MeasurementWeighting

# The back-projection of rank-one measurements is computed as a dense matrix if min(shape) is at
# most this size: for a few products with it, and for many.
MAX_DENSE_SIZE_FEW_PRODUCTS = 64
MAX_DENSE_SIZE_MANY_PRODUCTS = 300
# The size range of a single-precision copy of the blocks. A smaller copy saves too little time, and
# a larger one takes too much memory.
MIN_COPIED_BYTES = 1 << 19
MAX_COPIED_BYTES = 1 << 27
# The maximum total number of entries in the per-block results that are in memory at once.
MAX_BUFFERED_ENTRIES = 1 << 23
# The relative tolerance of conjugate gradients in `best_left` and `best_right`.
HALF_STEP_TOL = 1e-3
_SERIAL_EXECUTOR = ThreadExecutor(1)


@dataclass(eq=False)
class MatrixSensingProblem:
    """Weighted measurements ``y = A(X)``. Implements `lowrank_methods.protocol.SensingProblem`."""

    blocks: BlockStore
    block_type: type[MeasurementBlock]
    dense_entry_count: int
    """The total size of the blocks' dense arrays."""
    y: Array
    shape: tuple[int, int]
    dtype: np.dtype[Any]
    """The dtype of X, which may be real while the measurements are complex."""
    psd: bool
    rng: np.random.Generator
    start: LowRank | None = None
    weighting: MeasurementWeighting = field(default_factory=MeasurementWeighting)
    """Applied after A in every operation, so a missing measurement has a residual of zero."""
    call_counter: CallCounter = field(default_factory=CallCounter)

    def __len__(self) -> int:
        return int(np.count_nonzero(self.observed_mask))

    @cached_property
    def observed_mask(self) -> Array:
        return np.ones(len(self.y), bool) if self.weighting.mask is None else self.weighting.mask

    @cached_property
    def weighted_y(self) -> Array:
        """The measurements after `weighting`."""
        return self.weighting.forward(self.y)

    @cached_property
    def norm(self) -> float:
        return float(np.linalg.norm(self.weighted_y))

    @property
    def call_count(self) -> int:
        return self.call_counter.count

    @property
    def is_rank_one(self) -> bool:
        return self.block_type is RankOneBlock

    @cached_property
    def single_precision_blocks(self) -> BlockStore | None:
        """A single-precision copy of the blocks, or None if its size or range rules it out."""
        byte_count = self.dense_entry_count * self.y.itemsize // 2
        is_worthwhile = (
            get_float_info(self.dtype).bits == 64
            and MIN_COPIED_BYTES <= byte_count <= MAX_COPIED_BYTES
        )
        if not (is_worthwhile and 1e-15 < self.step < 1e15):
            return None
        return self.blocks.transform_blocks(self.block_type.to_single_precision)

    def draw_random_matrix(self, rng: np.random.Generator | None = None) -> LowRank:
        """Draw a low-rank matrix of unit norm, which is Hermitian if `psd`."""
        X = LowRank(*(draw_gaussian(rng or self.rng, (size, 4), self.dtype) for size in self.shape))
        if self.psd:
            X = X + LowRank(X.right.conj(), X.left.conj())
        return X * (1 / X.norm())

    @cached_property
    def probe_measurements(self) -> Array:
        """The measurements of a fixed random matrix of unit norm."""
        return self.forward(self.draw_random_matrix(np.random.default_rng(0)))

    @cached_property
    def step(self) -> float:
        # Subtract the mean: it is large for non-negative A[i], but affects only one direction.
        probe = self.probe_measurements[self.observed_mask]
        std = max(compute_rms(probe - probe.mean()), 1e-4 * compute_rms(probe))
        return 1 / (len(self) * std**2 or 1.0)

    @cached_property
    def equation_count(self) -> int:
        """The number of real equations: two per complex measurement."""
        is_complex = compute_rms(self.probe_measurements.imag) > 1e-4 * compute_rms(
            self.probe_measurements.real
        )
        return len(self) * (2 if is_complex else 1)

    def count_parameters(self, rank: int) -> int:
        """Return the number of real parameters of a matrix of `rank`."""
        n, q = self.shape
        is_complex = self.dtype.kind == "c"
        if self.psd:
            return rank * (2 * n - rank) if is_complex else rank * (2 * n - rank + 1) // 2
        return rank * (n + q - rank) * (2 if is_complex else 1)

    def get_max_identifiable_rank(self) -> int:
        """Return the highest rank with fewer parameters than `equation_count`, or 1."""
        ranks = range(1, min(self.shape) + 1)
        return max(bisect_left(ranks, self.equation_count, key=self.count_parameters), 1)

    @cached_property
    def lipschitz(self) -> float:
        norm = estimate_norm(
            lambda values: self.forward_dense(self.adjoint_dense(values)),
            self.probe_measurements,
            max_iter=100,
            tol=2e-3,
            initial_estimate=1.0,
        )
        # The power method approaches from below.
        return 1.1 * norm

    def compute_energies(self) -> Array:
        """Return the squared Frobenius norm of each A[i], before weighting."""
        self.call_counter.add()
        return np.hstack(self.blocks.map_blocks(self.block_type.compute_energies))

    def project_onto_field(self, values: Array) -> Array:
        return values if self.dtype.kind == "c" else values.real

    def forward(self, X: LowRank) -> Array:
        self.call_counter.add()
        results = self.blocks.map_blocks(self.block_type.forward, (), X)
        return self.weighting.forward(np.hstack(results))

    def forward_dense(self, X: Array) -> Array:
        """Return ``A(X)`` for a dense matrix `X`."""
        identity = np.eye(min(self.shape), dtype=X.dtype)
        return self.forward(
            LowRank(X, identity) if len(identity) == X.shape[1] else LowRank(identity, X.T)
        )

    def residual(self, estimate: LowRank) -> Array:
        return (self.forward(estimate) if estimate.rank else 0) - self.weighted_y

    def adjoint_dense(self, values: Array) -> Array:
        """Return ``A*(values)`` as an array, summing groups of blocks to bound the memory."""
        self.call_counter.add()
        # Workers cache arrays by identity, so copy in case the caller overwrites `values` in place.
        values = self.weighting.adjoint(values.copy())
        groups = iter_slices(len(self.blocks), max(MAX_BUFFERED_ENTRIES // prod(self.shape), 1))
        terms = (
            self.blocks[group].map_blocks(self.block_type.adjoint, [values]) for group in groups
        )
        G = self.project_onto_field(reduce(np.add, chain.from_iterable(terms)))
        return (G + G.conj().T) / 2 if self.psd else G

    def adjoint(self, values: Array) -> Any:
        is_small = min(self.shape) <= MAX_DENSE_SIZE_MANY_PRODUCTS
        return self.adjoint_dense(values) if is_small else self.adjoint_lazy(values)

    def adjoint_lazy(self, values: Array, single_precision: bool = False) -> Any:
        """Return ``A*(values)`` for use in a few products.

        For large rank-one problems it is a `LinearOperator` that takes one pass per product.
        """
        if not self.is_rank_one or min(self.shape) <= MAX_DENSE_SIZE_FEW_PRODUCTS:
            return self.adjoint_dense(values)

        def apply_matrix(V: Array) -> Array:
            V = V.reshape(self.shape[1], -1).conj()
            if self.psd:
                return TangentOperator(self, V.conj(), V, single_precision).adjoint(values) / 2
            return TangentOperator(self, V[:0], V, single_precision).adjoint(values)

        def apply_adjoint(U: Array) -> Array:
            U = U.reshape(self.shape[0], -1)
            return (
                apply_matrix(U)
                if self.psd
                else TangentOperator(self, U, U[:0], single_precision).adjoint(values).conj()
            )

        from scipy.sparse.linalg import LinearOperator

        return LinearOperator(
            self.shape, apply_matrix, apply_adjoint, apply_matrix, self.dtype, apply_adjoint
        )

    def spectral_start(self, rank: int) -> LowRank:
        U, s, V = compute_top_components(
            self.adjoint(self.weighted_y * self.step), rank, self.rng, psd=self.psd
        )
        return LowRank(U * s, V)

    def best_left(self, estimate: LowRank) -> Array:
        return self._solve_half_step(
            TangentOperator(self, estimate.left[:0], estimate.right), estimate.left
        )

    def best_right(self, estimate: LowRank) -> Array:
        return self._solve_half_step(
            TangentOperator(self, estimate.left, estimate.right[:0]), estimate.right
        )

    def _solve_half_step(self, tangent: "TangentOperator", initial_factor: Array) -> Array:
        """Solve the least-squares problem of one factor, starting from `initial_factor`."""
        rhs = tangent.adjoint(self.weighted_y - tangent.forward(initial_factor))
        return initial_factor + solve_cg(
            tangent.apply_gram,
            self.step * rhs,
            tol=HALF_STEP_TOL,
            max_iter=10 * initial_factor.size,
        )

    def with_measurements(self, y: Array) -> Self:
        """Return the problem with new measurements `y`, reusing the cached probe."""
        problem = replace(self, y=y)
        vars(problem)["probe_measurements"] = self.probe_measurements
        return problem

    def with_weighting(self, weighting: MeasurementWeighting) -> Self:
        return replace(self, weighting=weighting)

    def select_measurements(self, mask: Array) -> Self:
        """Return the problem restricted to the measurements in `mask`, without copying A."""
        return self.with_weighting(self.weighting.select_measurements(mask))

    def split(self, count: int) -> list[Self]:
        part_indices = self.rng.permutation(len(self.y)) % count
        return [self.select_measurements(part_indices == part) for part in range(count)]


class TangentOperator:
    """The measurements of ``dU @ V.T + U @ dV.T``, as a linear function of ``D = [dU; dV]``.

    A factor with no rows removes its term. If X is positive semi-definite and both factors are
    present, they are tied: dV is the conjugate of dU, and D is dU. `single_precision` allows the
    use of the problem's single-precision blocks.
    """

    def __init__(
        self, problem: MatrixSensingProblem, U: Array, V: Array, single_precision: bool = False
    ) -> None:
        self.problem = problem
        self.U = U
        self.V = V
        self.is_tied = problem.psd and len(U) == len(V)
        single_blocks = problem.single_precision_blocks if single_precision else None
        self._cast: Callable[[Array], Array] = cast_to_single if single_blocks else np.asarray
        U = self._cast(U)
        V = self._cast(V)
        self.eps = float(get_float_info(U.dtype).eps)
        problem.call_counter.add()
        self.blocks = (single_blocks or problem.blocks).transform_blocks(
            problem.block_type.linearize, U, V
        )
        self.is_dense = problem.block_type is DenseBlock
        if self.is_dense:
            # Products with a dense Jacobian do not count as passes, and are too small for threads.
            self.blocks = replace(self.blocks, executor=_SERIAL_EXECUTOR)

    def split_factors(self, D: Array) -> tuple[Array, Array]:
        return (D, D.conj()) if self.is_tied else (D[: len(self.U)], D[len(self.U) :])

    def to_matrix(self, D: Array) -> LowRank:
        dU, dV = self.split_factors(D)
        return LowRank(dU, self.V) + LowRank(self.U, dV)

    def forward(self, D: Array) -> Array:
        results = self._map_blocks(_apply_block_forward, [], self._stack_factors(D))
        return self.problem.weighting.forward(np.hstack(results, dtype=self.problem.y.dtype))

    def adjoint(self, values: Array) -> Array:
        values = self._cast(self.problem.weighting.adjoint(values.copy()))
        return self._sum_blocks(_apply_block_adjoint, [values])

    def apply_gram(self, D: Array) -> Array:
        """Return ``step * adjoint(forward(D))``, whose norm is about that of `D`."""
        return self.problem.step * self._apply_normal(D)

    def _apply_normal(self, D: Array) -> Array:
        if self.problem.weighting.common_direction is not None:
            return self.adjoint(self.forward(D))
        return self._sum_blocks(_apply_block_normal, self._weights, self._stack_factors(D))

    @cached_property
    def _weights(self) -> list[Array]:
        diagonal = self.problem.weighting.diagonal
        return [] if diagonal is None else [self._cast(diagonal * diagonal)]

    def _stack_factors(self, D: Array) -> Array:
        return self._cast(np.vstack(self.split_factors(D)) if self.is_tied else D)

    def _map_blocks(
        self, function: Callable[..., Array], row_arrays: list[Array], *shared: Array
    ) -> Any:
        if not self.is_dense:
            self.problem.call_counter.add()
        return self.blocks.map_blocks(function, row_arrays, *shared)

    def _sum_blocks(
        self, function: Callable[..., Array], row_arrays: list[Array], *shared: Array
    ) -> Array:
        D = self.problem.project_onto_field(
            reduce(np.add, self._map_blocks(function, row_arrays, *shared))
        )
        n = len(self.U)
        return (D[:n] + D[n:].conj() if self.is_tied else D).astype(self.problem.dtype, copy=False)


def _apply_block_forward(block: Jacobian, D: Array) -> Array:
    return block.forward(D)


def _apply_block_adjoint(block: Jacobian, values: Array) -> Array:
    return block.adjoint(values)


def _apply_block_normal(block: Jacobian, *arguments: Array) -> Array:
    """Apply the block's normal operator. `arguments` is ``(weights, D)`` or ``(D,)``."""
    return block.apply_normal(*arguments[::-1])
