"""An executor for blocks on the workers of a Dask cluster.

Every value on a worker is the result of a task, so Dask recomputes it if the worker dies.
"""

import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin import __version__
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import allocate_aligned, iter_slices
from altmin.core.errors import InputError
from altmin.core.extras import import_optional

# Seconds to wait while no worker is able to run a task.
WORKER_TIMEOUT_SECONDS = 20
CONNECT_TIMEOUT_SECONDS = 5
# Arrays up to this many bytes are serialised with their tasks.
MAX_INLINE_BYTES = 100_000


@dataclass(frozen=True, eq=False)
class RemoteValue:
    """A value that a worker holds."""

    future: Any
    worker_address: str | None = None
    """The preferred worker for this value and for tasks on it. An idle one may steal them."""


class ClusterExecutor(ThreadExecutor):
    """An executor on a `distributed.Client`. Work that involves no `RemoteValue` runs locally.

    Leaving the `with` block releases every future that the executor created, even if a traceback
    or a reference cycle still refers to it.
    """

    def __init__(self, client: Any) -> None:
        super().__init__()
        self.client = client
        self._worker_counter = count()
        self._copies: dict[int, dict[Any, Callable[[], RemoteValue] | RemoteValue]] = {}
        self._live_futures: weakref.WeakSet[Any] = weakref.WeakSet()
        if client.status != "running":
            raise InputError(f"The Dask client is {client.status}: connect a new one.")
        self._await_workers()
        self._check_versions()

    def __exit__(self, *exception_info: object) -> None:
        try:
            self._copies.clear()
            for future in list(self._live_futures):
                # Unlike `cancel`, this keeps a key that the user's persisted collection shares.
                future.release()
        finally:
            super().__exit__(*exception_info)

    def submit_task(
        self, function: Callable[..., Any], *arguments: Any, round_robin: bool = False
    ) -> RemoteValue:
        """Call `function` on a worker, and leave the result there.

        The worker is the next in rotation if `round_robin`, and otherwise that of the first
        argument. A `RemoteValue` is replaced by its value, also inside a list or a tuple.
        """
        addresses = sorted(self.client.nthreads()) if round_robin else None
        address = (
            addresses[next(self._worker_counter) % len(addresses)]
            if addresses
            else _get_worker_address(arguments)
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            future = self.client.submit(
                _run_task,
                __version__,
                function,
                *map(_extract_futures, arguments),
                pure=False,
                workers=address and [address],
                allow_other_workers=bool(address),
            )
        self._live_futures.add(future)
        return RemoteValue(future, address)

    def submit_collections(self, collections: Iterable[Any]) -> list[RemoteValue]:
        """Compute each Dask collection or delayed value, and leave the results on the workers."""
        futures = self.client.compute(list(collections))
        self._live_futures.update(futures)
        return [RemoteValue(future) for future in futures]

    def persist_block(self, block: Any) -> RemoteValue:
        """Send a local `block` to the next worker in rotation."""
        return self.submit_task(_unwrap_value, _Opaque(block), round_robin=True)

    def compute_array(self, array: Any) -> Any:
        is_dask = hasattr(array, "__dask_graph__")
        return self.fetch_values(self.submit_collections([array]))[0] if is_dask else array

    def broadcast_array(self, array: Any, part: slice = slice(None)) -> Any:
        """Send the rows `part` of `array` once, for many tasks. They must not change later."""
        is_array = isinstance(array, np.ndarray) or sp.issparse(array)
        if not is_array or array.size * array.dtype.itemsize <= MAX_INLINE_BYTES:
            return super().broadcast_array(array, part)
        copies = self._get_copies(array)
        key = part.start, part.stop
        remote = copies.get(key) or self.submit_task(_unwrap_value, _Opaque(array[part]))
        copies[key] = remote = remote if isinstance(remote, RemoteValue) else remote()
        return remote

    def map[Output](self, function: Callable[[Any], Output], blocks: Sequence[Any]) -> list[Output]:
        if not any(map(_is_remote, blocks)):
            return super().map(function, blocks)
        return self.fetch_values([self.submit_task(function, block) for block in blocks])

    def concatenate_results(self, remotes: Sequence[RemoteValue]) -> Any:
        """Fetch and concatenate arrays, or named tuples of arrays.

        `broadcast_array` then builds a field of the result from the workers' copies.
        """
        parts = self.fetch_values(remotes)
        if not isinstance(parts[0], tuple):
            return np.concatenate(parts)
        stacked = type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))
        for field, array in enumerate(stacked):
            self._register_copies(array, remotes, field, [len(part[field]) for part in parts])
        return stacked

    def fetch_values(self, remotes: Sequence[RemoteValue]) -> list[Any]:
        """Return the values of `remotes` in this process."""
        from distributed import KilledWorker

        futures = [remote.future for remote in remotes]
        try:
            parts = []
            # In a few batches, so that transfers overlap with the remaining tasks.
            for batch in iter_slices(len(futures), max(len(futures) // 3, 2)):
                self._wait_for_futures(futures[batch])
                parts += self.client.gather(futures[batch], direct=True)
            return parts
        except FileNotFoundError as error:
            raise InputError(
                f"A worker cannot find {error.filename or error}: every worker needs the file at "
                "the same path."
            ) from None
        except (KilledWorker, MemoryError) as error:
            raise InputError(
                "A block is too large for a worker, or makes it crash: give the workers more "
                f"memory, or cut the input into smaller partitions. Dask says: {error}"
            ) from None

    def check_memory(self, block_bytes: int, total_bytes: int) -> None:
        """Raise InputError if the largest block, or all of them, cannot fit on the workers."""
        workers = self.client.scheduler_info(-1)["workers"].values()
        limits = [worker["memory_limit"] or np.inf for worker in workers]
        if limits and (block_bytes > max(limits) or total_bytes > sum(limits)):
            raise InputError(
                f"The data is too large for the workers: it needs {total_bytes / 1e6:,.0f} MB "
                f"in blocks of {block_bytes / 1e6:,.0f} MB, and {len(limits)} workers have "
                f"{sum(limits) / 1e6:,.0f} MB in all. Add workers or memory."
            )

    def _wait_for_futures(self, futures: list[Any]) -> None:
        from distributed import wait

        while True:
            try:
                with self.client.as_current():
                    wait(futures, 2)
                return
            except TimeoutError:
                for failed in (future for future in futures if future.status == "error"):
                    failed.result()
                self._await_workers()

    def _await_workers(self) -> None:
        """Wait for a running worker, with a timeout: Dask would wait for a paused one for ever."""
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        while True:
            workers = self.client.scheduler_info(-1)["workers"].values()
            if any(worker["status"] == "running" for worker in workers):
                return
            if time.monotonic() > deadline:
                cause = "are out of memory: the blocks are too large for them"
                raise InputError(
                    f"The workers of {self.client.scheduler.address} "
                    f"{cause if workers else 'are missing: start some with dask worker'}."
                )
            time.sleep(0.1)

    def _check_versions(self) -> None:
        # A lambda is serialised by value, so it runs under any installed version.
        versions = self.client.run(lambda: __import__("altmin").__version__, on_error="return")
        for worker, version in versions.items():
            _check_version(__version__, version if isinstance(version, str) else "missing", worker)

    def _get_copies(self, array: Any) -> dict[Any, Any]:
        if id(array) not in self._copies:
            weakref.finalize(array, self._copies.pop, id(array), None)
        return self._copies.setdefault(id(array), {})

    def _register_copies(
        self, array: Any, parts: Sequence[RemoteValue], field: int, sizes: list[int]
    ) -> None:
        """Record how the workers can build `array`, or its slices, from a field of `parts`."""
        copies = self._get_copies(array)
        first = 0
        copies[None, None] = lambda: self.submit_task(
            _concatenate_parts, [self.submit_task(_concatenate_parts, [p], field) for p in parts]
        )
        for part, size in zip(parts, sizes, strict=True):
            copies[first, first + size] = lambda part=part: self.submit_task(
                _concatenate_parts, [part], field
            )
            first += size


def connect_scheduler(address: str) -> Any:
    """Return a client of the scheduler at `address`."""
    distributed = import_optional("distributed", "distributed", "A cluster")
    try:
        return distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}.") from None


@dataclass(frozen=True, eq=False)
class _Opaque:
    """A wrapper that prevents Dask from traversing its value."""

    value: Any


def _unwrap_value(opaque: _Opaque) -> Any:
    return _align_array(opaque.value)


def _align_array(value: Any) -> Any:
    """Realign a deserialised array, since NumPy does not use BLAS on unaligned memory."""
    return np.require(value, requirements="A") if isinstance(value, np.ndarray) else value


def _concatenate_parts(parts: list[Any], field: int | None = None) -> Any:
    arrays = parts if field is None else [part[field] for part in parts]
    if len(arrays) == 1:
        return arrays[0]
    if arrays[0].ndim != 2:
        return np.concatenate(arrays)
    # A kernel would copy a factor that does not start on a cache line.
    out = allocate_aligned(sum(map(len, arrays)), arrays[0].shape[1], arrays[0].dtype)
    return np.concatenate(arrays, out=out)


def _is_remote(value: Any) -> bool:
    return isinstance(value, RemoteValue) or (
        type(value) in (list, tuple) and any(map(_is_remote, value))
    )


def _get_worker_address(value: Any) -> str | None:
    """Return the worker address of the first element of `value`, which is the block."""
    if type(value) in (list, tuple):
        return _get_worker_address(value[0]) if value else None
    return value.worker_address if isinstance(value, RemoteValue) else None


def _extract_futures(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_extract_futures, value))
    return value.future if isinstance(value, RemoteValue) else value


def _run_task(version: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` after a version check, since a worker can join at any time."""
    _check_version(version, __version__, "that joined")
    return function(*map(_align_array, arguments))


def _check_version(expected: str, actual: str, worker: str) -> None:
    if actual != expected:
        raise InputError(
            f"The version of altmin is {expected} here, but {actual} on the worker {worker}: "
            "install the same one everywhere."
        )
