"""The solvers for dense data, on two threads and on two one-thread workers."""

import time
from contextlib import suppress

import numpy as np

import altmin
from altmin import synthetic
from altmin.metrics import relative_error
from benchmarks.backends.clusters import open_local_cluster
from benchmarks.harness import case, import_peer, print_row

RANK, STEPS = 4, 8


class StopBenchmark(Exception):
    pass


def draw_dask_array(*shape):
    da = import_peer("dask.array")
    return da.random.default_rng(0).standard_normal(shape, chunks=(shape[0] // 16, *shape[1:]))


def compare_executors(solver, lazy, measure):
    """The median step. Bytes are those on the loopback interface, Dask's messages included."""
    data, samples = lazy.compute(), []
    others = measure(data)

    def record_step(state):
        sent = import_peer("psutil").net_io_counters(pernic=True)["lo"].bytes_sent
        samples.append((time.perf_counter(), sent, state.estimate))
        if state.iteration == STEPS:
            raise StopBenchmark

    def time_steps(array, workers):
        samples.clear()
        with suppress(StopBenchmark):
            solver(array, *others, RANK, workers=workers, callback=record_step)
        return *np.median(np.diff([row[:2] for row in samples], axis=0), 0), samples[-1][2]

    seconds, _, expected = time_steps(data, 2)
    print_row("two threads", f"{seconds:.3f} s a step, for {data.nbytes / 1e6:,.0f} MB")
    del data
    with open_local_cluster(2, memory_limit=None) as client:
        cluster_seconds, sent, actual = time_steps(lazy, client)
    difference = relative_error(actual, expected)
    print_row(
        "two workers",
        f"{cluster_seconds:.3f} s and {sent / 1e6:.1f} MB a step, differs by {difference:.0e}",
    )


@case
def compressive():
    """2,000 signals of 1,200 entries, with 40 measurements each."""
    X = synthetic.low_rank((2000, 1200), RANK).to_dense()
    compare_executors(
        altmin.compressive_pca, draw_dask_array(2000, 40, 1200), lambda A: [np.matvec(A, X)]
    )


@case
def sensing():
    """A 150 × 150 matrix from 4,000 dense measurements."""
    X = synthetic.low_rank((150, 150), RANK).to_dense()
    compare_executors(
        altmin.matrix_sensing, draw_dask_array(4000, 150, 150), lambda A: [np.tensordot(A, X)]
    )


@case
def robust():
    """A 24,000 × 4,000 matrix with 5% outliers."""
    errors, right = draw_dask_array(24_000, 4000), synthetic.low_rank((4000, 4000), RANK).right
    X = errors[:, :RANK] @ right.T + errors * (abs(errors) > 1.96)
    compare_executors(altmin.robust_pca, X, lambda _: [])
