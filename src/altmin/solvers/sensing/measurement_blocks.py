"""Blocks of linear measurements of one matrix X: dense, rank-one, or any operator.

A block can be linearised at factors U and V. Its `Jacobian` maps a perturbation of the factors,
stacked as ``D = [dU; dV]``, to the measurements of ``dU @ V.T + U @ dV.T``. A factor with no
rows removes its term, and the rows of D that it would multiply.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.block_store import MAX_BLOCK_ENTRIES, BlockStore
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, draw_gaussian, iter_slices
from altmin.core.lowrank import LowRank
from altmin.operators.base import Operator
from altmin.operators.matrices import Matrix
from altmin.operators.rank_one import RankOne

# The target number of entries per block. The block count exceeds `MAX_BLOCKS` only if the block
# store's size limit requires it.
BLOCK_ENTRIES = 1 << 20
MAX_BLOCKS = 32
# A chunk of this size stays in a core's cache between two products.
CHUNK_BYTES = 1 << 19
# The number of random matrices that estimate the measurement energies of a general operator.
ENERGY_PROBES = 16


class Jacobian(ABC):
    """The linear map from a perturbation D of the factors to one block's measurements."""

    @abstractmethod
    def forward(self, D: Array) -> Array: ...

    @abstractmethod
    def adjoint(self, values: Array) -> Array: ...

    def apply_normal(self, D: Array, weights: Array | None = None) -> Array:
        """Return ``J' diag(weights) J D``."""
        return self.adjoint(self.forward(D) if weights is None else self.forward(D) * weights)


class MeasurementBlock(ABC):
    """Consecutive measurements, which one thread or worker processes."""

    @abstractmethod
    def forward(self, X: LowRank) -> Array: ...

    @abstractmethod
    def adjoint(self, values: Array) -> Array: ...

    @abstractmethod
    def linearize(self, U: Array, V: Array) -> Jacobian: ...

    @abstractmethod
    def compute_energies(self) -> Array:
        """Return the squared Frobenius norm of each measurement's matrix, or an estimate."""

    def to_single_precision(self) -> "MeasurementBlock":
        """Return a copy with its dense arrays in single precision."""
        return self


def cast_to_single(array: Array) -> Array:
    return array.astype(np.complex64 if array.dtype.kind == "c" else np.float32, copy=False)


def _compute_row_energies(rows: Array) -> Array:
    return np.vecdot(rows, rows).real.astype(float)


def build_blocks(
    A: Operator, executor: ThreadExecutor
) -> tuple[BlockStore, type[MeasurementBlock], int]:
    """Split `A`, and return the block store, the block type and the number of dense entries.

    The split depends only on the size of `A`, so results do not depend on the worker count.
    """
    m = A.shape[0]
    if isinstance(A, RankOne):
        blocks = BlockStore.from_arrays(
            executor, RankOneBlock, A.vectors, _compute_block_slices(m, sum(A.in_shape))
        )
        return blocks, RankOneBlock, sum(vectors.size for vectors in A.vectors)
    if isinstance(A, Matrix) and not sp.issparse(A.matrix):
        constructor = partial(_build_dense_block, A.in_shape)
        slices = _compute_block_slices(m, A.shape[1])
        return (
            BlockStore.from_arrays(executor, constructor, [A.matrix], slices),
            DenseBlock,
            A.matrix.size,
        )
    return BlockStore(executor, [OperatorBlock(A)], [slice(0, m)]), OperatorBlock, 0


def _build_dense_block(shape: tuple[int, ...], rows: Array) -> "DenseBlock":
    return DenseBlock(rows.reshape(-1, *shape))


def _compute_block_slices(count: int, width: int) -> list[slice]:
    doublings = round(math.log2(max(count * width / BLOCK_ENTRIES, 1)))
    max_block_count = max(MAX_BLOCKS, count * width // MAX_BLOCK_ENTRIES)
    edges = np.linspace(0, count, min(2**doublings, max_block_count, count) + 1).astype(int)
    return [slice(*pair) for pair in pairwise(edges.tolist())]


class OperatorBlock(MeasurementBlock):
    """Any linear operator, applied to the dense form of X."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def forward(self, X: LowRank) -> Array:
        return self.operator.forward(X.to_dense()).reshape(-1)

    def adjoint(self, values: Array) -> Array:
        return self.operator.adjoint(values.reshape(self.operator.out_shape))

    def linearize(self, U: Array, V: Array) -> Jacobian:
        return _OperatorJacobian(self, U, V)

    def compute_energies(self) -> Array:
        A = self.operator
        rng = np.random.default_rng(0)
        probes = (A.forward(draw_gaussian(rng, A.in_shape, A.dtype)) for _ in range(ENERGY_PROBES))
        return np.reshape(sum(map(abs_squared, probes)), -1) / ENERGY_PROBES


@dataclass(frozen=True)
class _OperatorJacobian(Jacobian):
    block: OperatorBlock
    U: Array
    V: Array

    def forward(self, D: Array) -> Array:
        if not (len(self.U) and len(self.V)):
            return self.block.forward(LowRank(D, self.V) if len(self.V) else LowRank(self.U, D))
        n = len(self.U)
        return self.block.forward(LowRank(D[:n], self.V) + LowRank(self.U, D[n:]))

    def adjoint(self, values: Array) -> Array:
        G = self.block.adjoint(values)
        return np.vstack([M @ F.conj() for M, F in ((G, self.V), (G.T, self.U)) if len(F)])


class DenseBlock(OperatorBlock):
    """An array of shape (m, n, q). Its Jacobian is much smaller, and is stored explicitly."""

    def __init__(self, stack: Array) -> None:
        super().__init__(Matrix(stack.reshape(len(stack), -1), stack.shape[1:]))
        self.stack = stack

    def to_single_precision(self) -> MeasurementBlock:
        return DenseBlock(cast_to_single(self.stack))

    def compute_energies(self) -> Array:
        return _compute_row_energies(self.stack.reshape(len(self.stack), -1))

    def linearize(self, U: Array, V: Array) -> Jacobian:
        m, n, q = self.stack.shape
        split_index = n if len(V) else 0
        rank = U.shape[1]
        J = np.empty(
            (m, rank, split_index + (q if len(U) else 0)), np.result_type(self.stack, U, V)
        )
        left = U.T.copy()
        right = V.T.copy()
        for chunk in iter_slices(m, CHUNK_BYTES // self.stack[0].nbytes):
            if len(V):
                np.matmul(right, self.stack[chunk].mT, out=J[chunk, :, :split_index])
            if len(U):
                np.matmul(left, self.stack[chunk], out=J[chunk, :, split_index:])
        return _DenseJacobian(J.reshape(m, -1), rank)


@dataclass(frozen=True)
class _DenseJacobian(Jacobian):
    J: Array
    rank: int

    def forward(self, D: Array) -> Array:
        return self.J @ D.T.reshape(-1)

    def adjoint(self, values: Array) -> Array:
        return (values.conj() @ self.J).conj().reshape(self.rank, -1).T


class RankOneBlock(MeasurementBlock):
    """The measurements ``left[i] @ X @ right[i]``. If `right` is None, it is ``left.conj()``."""

    def __init__(self, left: Array, right: Array | None = None) -> None:
        self.left = left
        self.right = right
        self.shape = left.shape[1], (left if right is None else right).shape[1]
        self.chunks = list(
            iter_slices(len(left), max(CHUNK_BYTES // (max(self.shape) * left.itemsize), 32))
        )

    def to_single_precision(self) -> MeasurementBlock:
        return RankOneBlock(
            cast_to_single(self.left), None if self.right is None else cast_to_single(self.right)
        )

    def compute_energies(self) -> Array:
        left_energies = _compute_row_energies(self.left)
        return left_energies * (
            left_energies if self.right is None else _compute_row_energies(self.right)
        )

    def project_chunk(self, axis: int, chunk: slice, factor: Array) -> Array:
        """Return ``(vectors @ factor).T``, for the left (`axis` 0) or right (1) vectors."""
        if axis and self.right is None:
            return (self.left[chunk] @ factor.conj()).T.conj()
        return ((self.right if axis else self.left)[chunk] @ factor).T  # type: ignore[index]

    def back_project_chunk(self, axis: int, chunk: slice, weights: Array) -> Array:
        """Return ``weights @ vectors``: the transpose of `project_chunk`."""
        if axis and self.right is None:
            return (weights.conj() @ self.left[chunk]).conj()
        return weights @ (self.right if axis else self.left)[chunk]  # type: ignore[index]

    def project_factor(self, axis: int, factor: Array) -> Array:
        factor = np.ascontiguousarray(factor)
        chunk_results = [self.project_chunk(axis, chunk, factor) for chunk in self.chunks]
        return np.ascontiguousarray(np.hstack(chunk_results))

    def forward(self, X: LowRank) -> Array:
        return np.einsum(
            "rm,rm->m", self.project_factor(0, X.left), self.project_factor(1, X.right)
        )

    def adjoint(self, values: Array) -> Array:
        return RankOne(self.left, self.right).adjoint(values)

    def linearize(self, U: Array, V: Array) -> Jacobian:
        fixed_projections = {
            axis: self.project_factor(1 - axis, F) for axis, F in enumerate((V, U)) if len(F)
        }
        return _RankOneJacobian(self, fixed_projections)


@dataclass(frozen=True)
class _RankOneJacobian(Jacobian):
    block: RankOneBlock
    fixed_projections: dict[int, Array]
    """For each axis whose factor is perturbed, the projections of the other factor."""

    def forward(self, D: Array) -> Array:
        perturbations = self._split_factors(D)
        return np.hstack([self._forward_chunk(chunk, perturbations) for chunk in self.block.chunks])

    def adjoint(self, values: Array) -> Array:
        return self._accumulate_adjoint(lambda chunk: values[chunk])

    def apply_normal(self, D: Array, weights: Array | None = None) -> Array:
        perturbations = self._split_factors(D)
        if weights is None:
            return self._accumulate_adjoint(lambda chunk: self._forward_chunk(chunk, perturbations))
        return self._accumulate_adjoint(
            lambda chunk: self._forward_chunk(chunk, perturbations) * weights[chunk]
        )

    def _split_factors(self, D: Array) -> list[Array]:
        D = np.ascontiguousarray(D)
        split_index = self.block.shape[0] if 0 in self.fixed_projections else 0
        return [D[:split_index], D[split_index:]]

    def _forward_chunk(self, chunk: slice, perturbations: list[Array]) -> Any:
        return sum(
            np.einsum(
                "rm,rm->m",
                self.block.project_chunk(axis, chunk, perturbations[axis]),
                projections[:, chunk],
            )
            for axis, projections in self.fixed_projections.items()
        )

    def _accumulate_adjoint(self, get_chunk_values: Callable[[slice], Array]) -> Array:
        totals: dict[int, Any] = dict.fromkeys(self.fixed_projections, 0)
        for chunk in self.block.chunks:
            values = get_chunk_values(chunk).conj()
            for axis, projections in self.fixed_projections.items():
                totals[axis] += self.block.back_project_chunk(
                    axis, chunk, values * projections[:, chunk]
                )
        return np.hstack(list(totals.values())).conj().T
