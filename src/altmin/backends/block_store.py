"""A store of consecutive row blocks, in this process or on the workers of a cluster."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise
from typing import Any, Self

import numpy as np

from altmin.backends.cluster import ClusterExecutor, RemoteValue
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, is_dask_array
from altmin.core.errors import InputError

# The approximate limit on the entries in a block, so that it fits on any worker.
MAX_BLOCK_ENTRIES = 1 << 24
# The number of bytes compared to confirm that a worker has the same file.
_SIGNATURE_BYTES = 4096


@dataclass(frozen=True, eq=False)
class BlockStore:
    """Blocks, and the slice of rows that each one holds.

    The partition must depend on the data alone, so that every executor sums the same terms.
    """

    executor: ThreadExecutor
    blocks: Sequence[Any]
    """On a cluster, each is a list: the lane index, then the remote values, the block last."""
    row_slices: Sequence[slice]
    cluster: ClusterExecutor | None = None

    @classmethod
    def from_arrays(
        cls,
        executor: ThreadExecutor,
        make_block: Callable[..., Any],
        arrays: Sequence[Any],
        row_slices: Sequence[slice],
    ) -> Self:
        """Build ``make_block(*rows)`` from each slice's rows of `arrays`, which may also be lists.

        Workers compute their own rows of a Dask array and map those of a file. Others are sent.
        """
        if not is_distributed(executor, row_slices):
            arrays = [executor.compute_array(array) for array in arrays]
            return cls(
                executor,
                [make_block(*(array[row_slice] for array in arrays)) for row_slice in row_slices],
                row_slices,
            )
        assert isinstance(executor, ClusterExecutor)
        byte_count = sum(
            getattr(array, "nbytes", 0) for array in arrays if not _find_memory_maps(array)
        )
        executor.check_memory(byte_count // len(row_slices), byte_count)
        block_arrays = zip(
            *(_split_rows(executor, array, row_slices) for array in arrays), strict=True
        )
        remote_blocks = [
            executor.submit_task(_build_block, make_block, *rows, round_robin=True)
            for rows in block_arrays
        ]
        return cls(executor, _assign_lanes(executor, remote_blocks), row_slices, executor)

    @classmethod
    def from_shared_block(
        cls, executor: ThreadExecutor, block: Any, row_slices: Sequence[slice]
    ) -> Self:
        """Use one `block` for all `row_slices`. Each worker gets a copy."""
        if not is_distributed(executor, row_slices):
            return cls(executor, [block] * len(row_slices), row_slices)
        assert isinstance(executor, ClusterExecutor)
        copies = cycle(
            [executor.persist_block(_MemoryBlock(block)) for _ in executor.client.nthreads()]
        )
        return cls(
            executor,
            _assign_lanes(executor, [next(copies) for _ in row_slices]),
            row_slices,
            executor,
        )

    @classmethod
    def from_remotes(
        cls,
        cluster: ClusterExecutor,
        make_block: Callable[[Any], Any],
        remotes: Sequence[RemoteValue],
        row_slices: Sequence[slice],
    ) -> Self:
        """Build ``make_block(value)`` for each of `remotes`, on the worker that has the value."""
        remote_blocks = [cluster.submit_task(_wrap_block, remote, make_block) for remote in remotes]
        return cls(cluster, _assign_lanes(cluster, remote_blocks), row_slices, cluster)

    def __len__(self) -> int:
        return len(self.row_slices)

    def __getitem__(self, block_slice: slice) -> Self:
        return replace(
            self, blocks=self.blocks[block_slice], row_slices=self.row_slices[block_slice]
        )

    def select_rows(self, row_slices: Sequence[slice]) -> Self:
        """Return a store of `row_slices` alone, split again at the block boundaries."""
        intersections = [
            (
                block,
                slice(max(block_rows.start, row_slice.start), min(block_rows.stop, row_slice.stop)),
            )
            for row_slice in row_slices
            for block, block_rows in zip(self.blocks, self.row_slices, strict=True)
            if block_rows.start < row_slice.stop and row_slice.start < block_rows.stop
        ]
        return replace(
            self,
            blocks=[block for block, _ in intersections],
            row_slices=[rows for _, rows in intersections],
        )

    def map_blocks(
        self, function: Callable[..., Any], row_arrays: Sequence[Any] = (), *shared: Any
    ) -> Any:
        """Return ``function(block, *its rows of row_arrays, *shared)`` for each block.

        Workers cache their rows of a large array for the next call, so it must not change.
        """
        if self.cluster:
            return self._map_on_cluster(self.cluster, function, row_arrays, shared)

        def process_block(k: int) -> Any:
            return function(
                self.blocks[k], *[array[self.row_slices[k]] for array in row_arrays], *shared
            )

        return self.executor.map(process_block, range(len(self.row_slices)))

    def transform_blocks(self, function: Callable[..., Any], *shared: Any) -> Self:
        """Return a store of ``function(block, *shared)``, on the workers of the old blocks."""
        if not self.cluster:
            return replace(self, blocks=self.map_blocks(function, (), *shared))
        new_blocks = self._submit_tasks(
            _transform_block, function, (), _broadcast_copies(self.cluster, shared)
        )
        return replace(self, blocks=[[*a, b] for a, b in zip(self.blocks, new_blocks, strict=True)])

    def submit_blocks(
        self, function: Callable[..., Any], row_arrays: Sequence[Any] = (), *shared: Any
    ) -> list[RemoteValue]:
        """Cluster only: as `map_blocks`, with one task a block and the results left on workers.

        The arrays in `shared` are cached on the workers too, so they must not change.
        """
        return self._submit_tasks(_call_on_block, function, row_arrays, shared)

    def replace_blocks(
        self, function: Callable[..., Any], row_arrays: Sequence[Any] = (), *shared: Any
    ) -> Self:
        """Cluster only: return a store of the results of `submit_blocks` alone."""
        new_blocks = self._submit_tasks(_transform_block, function, row_arrays, shared)
        blocks = [[old[0], new] for old, new in zip(self.blocks, new_blocks, strict=True)]
        return replace(self, blocks=blocks)

    def with_row_counts(self, row_counts: Sequence[int]) -> Self:
        """Return the store with slices of these `row_counts`, and without the empty blocks."""
        row_slices = [slice(*bounds) for bounds in pairwise(np.cumsum([0, *row_counts]).tolist())]
        indices = [index for index, row_count in enumerate(row_counts) if row_count]
        return replace(
            self,
            blocks=[self.blocks[i] for i in indices],
            row_slices=[row_slices[i] for i in indices],
        )

    def _submit_tasks(
        self,
        task: Callable[..., Any],
        function: Any,
        row_arrays: Sequence[Any],
        shared: Sequence[Any],
    ) -> list[RemoteValue]:
        cluster = self.cluster
        assert cluster
        shared_remotes = [cluster.broadcast_array(value) for value in shared]
        return [
            cluster.submit_task(
                task,
                block[1:],
                function,
                *(cluster.broadcast_array(a, row_slice) for a in row_arrays),
                *shared_remotes,
            )
            for block, row_slice in zip(self.blocks, self.row_slices, strict=True)
        ]

    def _map_on_cluster(
        self,
        cluster: ClusterExecutor,
        function: Any,
        row_arrays: Sequence[Any],
        shared: Sequence[Any],
    ) -> list[Any]:
        """Submit one task for each lane, since Dask's overhead is milliseconds a task."""
        lanes = defaultdict[int, list[Any]](list)
        shared_remotes = _broadcast_copies(cluster, shared)
        for block, row_slice in zip(self.blocks, self.row_slices, strict=True):
            lanes[block[0]].append(
                [block, *(cluster.broadcast_array(array, row_slice) for array in row_arrays)]
            )
        tasks = [
            cluster.submit_task(_run_lane, function, jobs, *shared_remotes)
            for jobs in lanes.values()
        ]
        lane_results = dict(zip(lanes, map(iter, cluster.fetch_values(tasks)), strict=True))
        return [next(lane_results[block[0]]) for block in self.blocks]


def _broadcast_copies(cluster: ClusterExecutor, values: Sequence[Any]) -> list[Any]:
    # A solver may overwrite its factors, and `broadcast_array` caches by object identity.
    return [
        cluster.broadcast_array(x.copy("K")) if isinstance(x, np.ndarray) else x for x in values
    ]


def _assign_lanes(cluster: ClusterExecutor, remote_blocks: list[RemoteValue]) -> list[list[Any]]:
    """Group round-robin blocks into lanes, each on one worker, with two lanes a worker thread."""
    thread_counts = cluster.client.nthreads().values()
    lane_count = 2 * len(thread_counts) * max(thread_counts, default=1) or 1
    return [[k % lane_count, block] for k, block in enumerate(remote_blocks)]


def is_distributed(executor: ThreadExecutor, row_slices: Sequence[slice]) -> bool:
    """Return whether blocks go to workers. A single block is too small to benefit."""
    return isinstance(executor, ClusterExecutor) and len(row_slices) > 1


@dataclass(frozen=True, eq=False)
class _MemoryBlock:
    """A block in a worker's memory."""

    block: Any

    def __sizeof__(self) -> int:
        """Report the full size, so that Dask moves tasks to blocks and not blocks to tasks."""
        from dask.sizeof import sizeof

        if "__sizeof__" in vars(type(self.block)):
            return sizeof(self.block)
        return sum(map(sizeof, vars(self.block).values()))


@dataclass(frozen=True, eq=False)
class _MappedBlock:
    """A block of a file. Dask counts mapped pages as memory, so each task maps them again."""

    make: Callable[..., Any]
    rows: Sequence[Any]

    @property
    def block(self) -> Any:
        return self.make(*(x.open_array() if isinstance(x, _FileView) else x for x in self.rows))


class _FileView:
    """The location of a memory-mapped array in its file, and a signature of that file."""

    def __init__(self, array: Array, file: Any) -> None:
        self.path = file.filename
        self.layout = array.shape, array.dtype
        self.location = file.offset + array.ctypes.data - file.ctypes.data, array.strides
        self.signature = self._read_signature(np.memmap(self.path, mode="r"))

    def open_array(self) -> Array:
        content = np.memmap(self.path, mode="r")
        if self._read_signature(content) != self.signature:
            raise InputError(f"A worker has another file at {self.path}: give each the same one.")
        return np.ndarray(*self.layout, content, *self.location)

    def _read_signature(self, content: Array) -> tuple[int, bytes]:
        return len(content), content[self.location[0] :][:_SIGNATURE_BYTES].tobytes()


def _find_memory_maps(array: Any) -> list[Any]:
    """Return a list of the memory map that `array` views, or an empty list if no file backs it."""
    while isinstance(array, np.ndarray) and not isinstance(array.base, mmap.mmap):
        array = array.base
    is_file_backed = isinstance(array, np.memmap) and array.mode != "c"
    return [array] if is_file_backed and array.filename and os.path.exists(array.filename) else []


def _split_rows(cluster: ClusterExecutor, array: Any, row_slices: Sequence[slice]) -> Iterable[Any]:
    if is_dask_array(array):
        row_counts = tuple(row_slice.stop - row_slice.start for row_slice in row_slices)
        rechunked = array.rechunk((row_counts, *array.shape[1:]), method="tasks")
        return cluster.submit_collections(rechunked.to_delayed().ravel())
    if file := _find_memory_maps(array):
        file[0].flush()
        return (_FileView(array[row_slice], file[0]) for row_slice in row_slices)
    return (array[row_slice] for row_slice in row_slices)


def _build_block(make_block: Callable[..., Any], *rows: Any) -> _MemoryBlock | _MappedBlock:
    if any(isinstance(x, _FileView) for x in rows):
        return _MappedBlock(make_block, rows)
    return _MemoryBlock(
        make_block(*(np.ascontiguousarray(x) if hasattr(x, "ndim") else x for x in rows))
    )


def _run_lane(function: Callable[..., Any], jobs: list[Any], *shared: Any) -> list[Any]:
    return [function(remote_blocks[-1].block, *rows, *shared) for remote_blocks, *rows in jobs]


def _wrap_block(value: Any, make_block: Callable[[Any], Any]) -> _MemoryBlock:
    return _MemoryBlock(make_block(value))


def _call_on_block(remote_blocks: list[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    return function(remote_blocks[-1].block, *arguments)


def _transform_block(
    remote_blocks: list[Any], function: Callable[..., Any], *arguments: Any
) -> _MemoryBlock:
    return _MemoryBlock(_call_on_block(remote_blocks, function, *arguments))
