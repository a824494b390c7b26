"""An executor that maps a function over blocks, on threads that one solve owns."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Self

from threadpoolctl import ThreadpoolController

from altmin.core.arrays import is_dask_array
from altmin.core.validation import check_count


class ThreadExecutor:
    """An executor for work that releases the GIL; `workers` of None or -1 uses every core.

    Nothing outlives the `with` block, so solves are safe beside each other and before a fork.
    """

    def __init__(self, workers: int | None = None) -> None:
        workers = None if workers == -1 else workers
        check_count("workers", workers)
        self.workers = workers or _count_cores()
        self._pool: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        _SerialBlas.shared.acquire()
        if self.workers > 1:
            self._pool = ThreadPoolExecutor(self.workers - 1, "altmin")
        return self

    def __exit__(self, *_: object) -> None:
        pool, self._pool = self._pool, None
        _SerialBlas.shared.release()
        if pool:
            pool.shutdown()

    def persist_block(self, block: Any) -> Any:
        """Return the handle under which `map` takes `block` repeatedly: locally, the block."""
        return block

    def compute_array(self, array: Any) -> Any:
        """Return the value of a Dask array in this process, and any other `array` unchanged."""
        return array.compute() if is_dask_array(array) else array

    def broadcast_array(self, array: Any, part: slice = slice(None)) -> Any:
        """Return the handle under which `map` takes the rows `part` of `array` repeatedly."""
        return array if part == slice(None) else array[part]

    def map[Block, Output](
        self, function: Callable[[Block], Output], blocks: Sequence[Block]
    ) -> list[Output]:
        """Return ``function(block)`` for each of `blocks`, in order."""
        if self._pool is None or len(blocks) < 2:
            return [function(block) for block in blocks]
        results: list[Any] = [None] * len(blocks)
        pending = deque(enumerate(blocks))

        def process_pending() -> None:
            while True:
                try:
                    index, block = pending.popleft()
                except IndexError:
                    return
                results[index] = function(block)

        futures = [
            self._pool.submit(process_pending) for _ in range(min(self.workers, len(blocks)) - 1)
        ]
        try:
            process_pending()
        finally:
            pending.clear()
            for future in futures:
                if not future.cancel():
                    future.result()
        return results


def create_executor(workers: Any) -> ThreadExecutor:
    """Return a cluster executor for a `distributed.Client`, and otherwise a thread executor."""
    if not hasattr(workers, "scheduler_info"):
        return ThreadExecutor(workers)
    from altmin.backends.cluster import ClusterExecutor

    return ClusterExecutor(workers)


def _count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _SerialBlas:
    """Limits BLAS to one thread while any solve runs, since its idle threads busy-wait.

    The setting is global to the process, so overlapping solves are counted.
    """

    shared: "_SerialBlas"

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.solve_count = 0

    def acquire(self) -> None:
        with self.lock:
            if not self.solve_count:
                self.limit = _get_threadpool_controller().limit(limits=1, user_api="blas")
            self.solve_count += 1

    def release(self) -> None:
        with self.lock:
            self.solve_count -= 1
            if not self.solve_count:
                self.limit.restore_original_limits()

    def renew_lock(self) -> None:
        self.lock = threading.Lock()


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


_SerialBlas.shared = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SerialBlas.shared.renew_lock)
