"""Passes over a stack of operators, in blocks of signals."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from altmin.backends.block_store import MAX_BLOCK_ENTRIES, BlockStore, is_distributed
from altmin.backends.devices import cast_array, to_host
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, draw_gaussian, is_dask_array
from altmin.operators import DenseStack, Fourier, MatrixStack, RaggedStack, SampleStack, Stack
from altmin.operators.dense import DeviceStack
from altmin.operators.stacks import CodedDiffractionStack, ComposedStack, OperatorStack

# The portable kernels run until the estimated work, in matrix entries read, reaches this value (a
# few seconds), so that a small problem never waits for the compiler.
MIN_COMPILED_WORK = 1.5e9
# The number of passes that the initial work estimate assumes.
_MIN_PASS_COUNT = 500
# A stack is split into blocks of at least `_BLOCK_ENTRIES` entries. Their count exceeds
# `_MAX_BLOCKS` only if the block store's size limit requires it.
_MAX_BLOCKS = 16
_BLOCK_ENTRIES = 1 << 19
# The SIMD width of the compiled kernels.
_CACHE_LINE_BYTES = 64
# For each stack type that can be split by signal: the attribute with one row per signal, and the
# constructor of a block. Workers receive any other stack whole.
_SPLITTABLE_STACKS: dict[type, tuple[str, Callable[..., Stack]]] = {
    DenseStack: ("array", DenseStack),
    RaggedStack: ("arrays", RaggedStack),
    SampleStack: ("masks", SampleStack),
    OperatorStack: ("operators", OperatorStack),
    CodedDiffractionStack: ("operators", OperatorStack),
}

type PortableKernel = Callable[..., tuple[Array, Sequence[Array]]]
type CompiledKernel = Callable[..., Sequence[Array]]
type KernelArguments = tuple[Array, Array, Array, tuple[int, ...]]
"""The leading arguments of a compiled kernel: matrices, packed basis, accumulator and lanes."""
type KernelChunks = Iterator[tuple[KernelArguments, slice]]
"""The arguments for each chunk of signals, with the chunk's rows within its block."""


class OperatorPasses:
    """Maps functions over blocks of signals, and sums back-projections in a fixed order.

    An operator that all signals share is applied once per pass, to the basis. `dtype` is the
    type of the linear measurements, and `real` constrains the basis to be real when `dtype` is
    complex. The workers of a cluster hold the blocks, unless `is_local` is true.
    """

    def __init__(
        self,
        stack: Stack,
        dtype: np.dtype[Any],
        real: bool,
        executor: ThreadExecutor,
        *,
        is_local: bool = False,
    ) -> None:
        self.stack = stack
        self.dtype = dtype
        self.executor = executor
        self.real = real and dtype.kind == "c"
        self.call_count = 0
        self.composed_stack = stack if isinstance(stack, ComposedStack) else None
        self.inner_stack = self.composed_stack.stack if self.composed_stack else stack
        # Sampling reads one row of the basis per measurement, independent of the signal length.
        entries_per_row = (
            16 if isinstance(self.inner_stack, SampleStack) else self.inner_stack.signal_size
        )
        entry_count = int(stack.counts.sum()) * entries_per_row
        self.entry_count = entry_count
        self.estimated_work = float(_MIN_PASS_COUNT * entry_count)
        self.density: Array = np.ones(1)
        """The relative squared norm of each inner column, set by `compute_operator_norms`."""
        self._is_on_device = isinstance(self.inner_stack, DeviceStack)
        self._block_store, self._block_indices = _build_block_store(
            self.inner_stack, self._partition_signals(len(stack), entry_count), executor, is_local
        )

    def copy_with_zero_count(self) -> "OperatorPasses":
        """Return passes over the same blocks, with `call_count` reset to 0."""
        passes = copy(self)
        passes.call_count = 0
        return passes

    def take_first_signals(self, count: int) -> "OperatorPasses":
        """Return passes over the first `count` signals."""
        passes = copy(self)
        passes.entry_count = self.entry_count * count // self._block_store.row_slices[-1].stop
        passes._block_store = self._block_store.select_rows(
            self._partition_signals(count, passes.entry_count)
        )
        return passes

    def _partition_signals(self, signal_count: int, entry_count: int) -> list[slice]:
        """Return the blocks' slices. A device is fastest with a single block."""
        if self._is_on_device:
            return [slice(0, signal_count)]
        return _compute_block_slices(signal_count, entry_count)

    def with_stack(self, stack: Stack) -> "OperatorPasses":
        """Return passes with the same settings over `stack`, which stays in this process."""
        passes = OperatorPasses(stack, self.dtype, self.real, self.executor, is_local=True)
        if self.is_compiled:
            passes.estimated_work = np.inf
        return passes

    @property
    def is_compiled(self) -> bool:
        on_host = isinstance(self.inner_stack, MatrixStack) and not self._is_on_device
        return on_host and self.estimated_work >= MIN_COMPILED_WORK

    def project(self, basis: Array) -> Array:
        """Return ``A[k] @ basis`` for every signal, with shape (q, m, r)."""
        return _concatenate_blocks(
            self._map_blocks(_project_block, (), self._apply_shared(basis), self.stack.out_shape[1])
        )

    def back_project(self, weights: Array) -> Array:
        """Apply the adjoint of `project` to `weights`."""
        self.call_count += 1
        return self._apply_shared_adjoint(
            sum(self._map_blocks(_back_project_block, [weights.astype(self.dtype, copy=False)]))
        )

    def is_real(self, vector: Array) -> bool:
        """Return whether every operator of the inner stack maps `vector` to a real vector."""
        return not any(self._map_blocks(_has_imaginary_part, (), vector))

    def run_fused_pass(
        self,
        basis: Array,
        portable_kernel: PortableKernel,
        compiled_kernel: CompiledKernel,
        signal_arrays: Sequence[Array],
        start_count: int = 0,
    ) -> tuple[Array, list[Array]]:
        """Compute ``Σ A[k]' E[k]`` in one pass, where E[k] depends on ``W = A[k] @ basis``.

        ``portable_kernel(W, *rows)`` takes a block's rows of `signal_arrays`, and returns E and
        per-signal outputs, which are concatenated and returned with the sum.
        ``compiled_kernel(chunks, *rows)`` also projects and back-projects. `start_count` is the
        number of iterative fits per signal, which dominate the portable kernel's work.
        """
        measurement_count = int(self.stack.counts.sum())
        self.estimated_work += self.entry_count + 50 * (1 + 2 * start_count) * measurement_count
        columns = self._apply_shared(basis)
        if self.is_compiled:
            from altmin.solvers.compressive.kernels_numba import pack_basis, unpack_back_projection

            dtype = self._get_matrix_dtype()
            is_complex = self.dtype.kind == "c"
            packed_basis = pack_basis(columns, dtype, is_complex)
            results = self._map_blocks(
                _run_compiled_kernel, signal_arrays, packed_basis, dtype, compiled_kernel
            )
            packed_total = np.asarray(sum(term for term, _ in results))
            total = unpack_back_projection(packed_total, dtype, is_complex, columns.shape[1])
        else:
            results = self._map_blocks(
                _run_portable_kernel, signal_arrays, columns, portable_kernel
            )
            total = np.asarray(sum(term for term, _ in results))
        outputs = zip(*(rows for _, rows in results), strict=True)
        return self._apply_shared_adjoint(total), list(map(_concatenate_blocks, outputs))

    def _map_blocks(
        self, function: Callable[..., Any], signal_arrays: Sequence[Array], *shared: Any
    ) -> Any:
        """Call ``function(stack, block, *shared, *rows)`` on each block."""
        return self._block_store.map_blocks(
            partial(_apply_to_block, function, len(signal_arrays)),
            [self._block_indices, *signal_arrays],
            *shared,
        )

    def _get_matrix_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.inner_stack.dtype.kind == "c" else np.finfo(self.dtype).dtype

    def _apply_shared(self, basis: Array) -> Array:
        self.call_count += 1
        basis = basis.astype(self.dtype, copy=False)
        if self.composed_stack:
            return np.ascontiguousarray(self.composed_stack.apply_shared(basis))
        return basis

    def _apply_shared_adjoint(self, total: Any) -> Array:
        total = self.composed_stack.apply_shared_adjoint(total) if self.composed_stack else total
        return total.real if self.real else total

    def compute_operator_norms(self, rng: np.random.Generator) -> Array:
        """Return the squared Frobenius norm of each A[k], estimated by probing if necessary.

        Sets `density` if the columns' norms can be computed exactly.
        """
        signal_norms = np.zeros(len(self.stack))
        column_norms = None
        if self.composed_stack is None or isinstance(self.composed_stack.shared, Fourier):
            if isinstance(self.inner_stack, SampleStack):
                signal_norms = 1.0 * self.stack.counts
                masks = self.inner_stack.masks
                column_norms = masks.reshape(len(masks), -1).sum(0)
            elif isinstance(self.inner_stack, MatrixStack):
                self.call_count += 1
                signal_terms, column_terms = zip(
                    *self._map_blocks(_compute_block_norms, (), self._get_matrix_dtype()),
                    strict=True,
                )
                signal_norms = _concatenate_blocks(signal_terms)
                column_norms = sum(column_terms[1:], start=column_terms[0])
        with np.errstate(all="ignore"):
            if column_norms is None:
                W = self.project(draw_gaussian(rng, (self.stack.signal_size, 8), self.dtype))
                return abs_squared(W.astype(np.result_type(W, float))).sum((1, 2)) / 8
            self.density = np.where(column_norms > 0, column_norms / np.mean(column_norms), 1.0)
        return signal_norms

    def scale_basis(self, basis: Array, weights: Array) -> Array:
        """Multiply `basis` by `weights`, which has one row per entry of `density`."""
        if self.composed_stack and len(weights) > 1:
            return self._apply_shared_adjoint(self.composed_stack.apply_shared(basis) * weights)
        return basis * weights


def _compute_block_slices(signal_count: int, entry_count: int) -> list[slice]:
    """Split the signals into one block or an even number, which balances two cores."""
    max_count = max(_MAX_BLOCKS, entry_count // MAX_BLOCK_ENTRIES)
    count = min(max_count, signal_count, max(entry_count // _BLOCK_ENTRIES, 1))
    edges = np.linspace(0, signal_count, count + count % 2 * (1 < count < signal_count) + 1)
    return [slice(*bounds) for bounds in pairwise(edges.astype(int).tolist())]


def _build_block_store(
    stack: Stack, blocks: list[slice], executor: ThreadExecutor, is_local: bool
) -> tuple[BlockStore, Any]:
    """Return the block store, and each signal's index within the stack of its block."""
    if is_local:
        return BlockStore(executor, [stack] * len(blocks), blocks), range(len(stack))
    attribute, constructor = _SPLITTABLE_STACKS.get(type(stack), ("", None))
    rows = getattr(stack, attribute, None)
    is_split = is_dask_array(rows) or (
        is_distributed(executor, blocks) and all(map(stack.width, blocks))
    )
    if not (constructor and is_split):
        return BlockStore.from_shared_block(executor, stack, blocks), range(len(stack))
    indices = np.concatenate([np.arange(block.stop - block.start) for block in blocks])
    return BlockStore.from_arrays(executor, constructor, [rows], blocks), indices


def _apply_to_block(
    function: Callable[..., Any], array_count: int, stack: Stack, indices: Any, *arguments: Any
) -> Any:
    block = slice(int(indices[0]), int(indices[-1]) + 1)
    return function(stack, block, *arguments[array_count:], *arguments[:array_count])


def _concatenate_blocks(blocks: Sequence[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def pad_measurements(rows: Array, width: int) -> Array:
    """Pad axis 1 of `rows` with zeros to `width` measurements."""
    if rows.shape[1] == width:
        return rows
    return np.pad(rows, [(0, 0), (0, width - rows.shape[1])] + [(0, 0)] * (rows.ndim - 2))


def _project_block(stack: Stack, block: slice, columns: Array, width: int) -> Array:
    W = np.ascontiguousarray(stack.project(columns, block), columns.dtype)
    return pad_measurements(W, width)


def _back_project_block(stack: Stack, block: slice, weights: Array) -> Array:
    return stack.back_project(weights[:, : stack.width(block)], block)


def _has_imaginary_part(stack: Stack, block: slice, vector: Array) -> bool:
    return bool(stack.project(vector, block).imag.any())


def _run_portable_kernel(
    stack: Stack, block: slice, columns: Array, portable_kernel: PortableKernel, *rows: Array
) -> Any:
    if isinstance(stack, DeviceStack):
        weights, outputs = portable_kernel(
            stack.project_on_device(columns, block), *stack.device.put(rows)
        )
        return to_host(
            (stack.back_project_on_device(cast_array(weights, columns.dtype), block), outputs)
        )
    weights, outputs = portable_kernel(stack.project(columns, block), *rows)
    return stack.back_project(weights.astype(columns.dtype, copy=False), block), outputs


def _run_compiled_kernel(
    stack: Stack,
    block: slice,
    packed_basis: Array,
    dtype: np.dtype[Any],
    compiled_kernel: CompiledKernel,
    *rows: Array,
) -> tuple[Array, Sequence[Array]]:
    total = np.zeros_like(packed_basis)
    lanes = (0,) * (_CACHE_LINE_BYTES // packed_basis.itemsize)
    chunks = (
        ((A, packed_basis, total, lanes), chunk_rows)
        for chunk_rows, A in _iter_matrix_chunks(stack, block, dtype)
    )
    return total, compiled_kernel(chunks, *rows)


def _compute_block_norms(stack: Stack, block: slice, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """Return the squared norm of each A[k], and of each column after normalising each A[k]."""
    if isinstance(stack, DeviceStack):
        matrix = stack.get_rows(block)
        m = stack.out_shape[1]
        sums = matrix.compute_squared_norms(1).reshape(-1, m).sum(1)
        return sums, matrix.compute_squared_norms(0, np.repeat(m / np.where(sums > 0, sums, 1), m))
    signal_norms = np.zeros(block.stop - block.start)
    column_norms = np.zeros(stack.signal_size)
    for chunk_rows, A in _iter_matrix_chunks(stack, block, dtype):
        with np.errstate(all="ignore"):
            squares = np.einsum("kmn,kmn->kn", A, A, dtype=float)
            signal_norms[chunk_rows] = norms = squares.sum(1)
            weights = stack.counts[block][chunk_rows] / np.where(norms > 0, norms, 1)
            column_norms += (weights @ squares).reshape(len(column_norms), -1).sum(1)
    return signal_norms, column_norms


def _iter_matrix_chunks(
    stack: Stack, block: slice, dtype: np.dtype[Any]
) -> Iterator[tuple[slice, Array]]:
    """Yield real, contiguous, read-only chunks, so that one kernel signature fits every source."""
    assert isinstance(stack, MatrixStack)
    is_zero_copy = (
        isinstance(stack, DenseStack)
        and stack.array.dtype == dtype
        and stack.array.flags.c_contiguous
    )
    for chunk in [block] if is_zero_copy else stack.pieces(block):
        A = np.ascontiguousarray(stack.matrices(chunk), dtype).view(np.finfo(dtype).dtype)
        A.flags.writeable = False
        yield slice(chunk.start - block.start, chunk.stop - block.start), A
