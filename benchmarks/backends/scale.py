"""Completion on a cluster of local processes, and at the size of the Netflix prize."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from altmin import matrix_completion
from altmin.core.arrays import iter_slices
from altmin.metrics import relative_error
from benchmarks import datasets
from benchmarks.backends.clusters import open_local_cluster
from benchmarks.harness import case, measure_peak_bytes, print_row


def write_parquet(matrix, directory):
    stored = matrix.tocoo()
    for number, part in enumerate(iter_slices(stored.nnz, 5_000_000)):
        columns = {"user": stored.row[part], "item": stored.col[part], "stars": stored.data[part]}
        pd.DataFrame(columns).to_parquet(Path(directory, f"{number:03}.parquet"))
    return directory


def time_completion(observed, workers):
    start_time = time.perf_counter()
    result = matrix_completion(observed, workers=workers)
    return result, time.perf_counter() - start_time


@case
def cluster():
    """50 million ratings from Parquet files, on two threads and on one-thread workers."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_parquet(datasets.simulate_ratings()[:10_000], small)
        write_parquet(datasets.simulate_ratings(10), large)
        time_completion(small, 2)
        local, seconds = time_completion(large, 2)
        print_row(
            "two threads",
            f"{seconds:7.1f} s, {np.median(np.diff(local.history.seconds)):.2f} s a step",
        )
        for count in (2, 1):
            with open_local_cluster(count, memory_limit=None) as client:
                time_completion(small, client)
                actual, cluster_seconds = time_completion(large, client)
            step, difference = (
                np.median(np.diff(actual.history.seconds)),
                relative_error(actual.estimate, local.estimate),
            )
            print_row(
                f"workers: {count}",
                f"{cluster_seconds:7.1f} s, {step:.2f} s a step, "
                f"{cluster_seconds / seconds:.2f}×, off by {difference:.0e}",
            )


@case
def client_memory():
    """The client's peak, scheduler included, as the entries of one 20,000 × 4,000 matrix grow."""
    rng = np.random.default_rng(0)
    for density in (0.01, 0.09):
        stars = sp.random_array((20_000, 4_000), density=density, rng=rng, dtype=np.float32)
        stars.data = (stars.data + stars.row % 3 + stars.col % 2).round()
        with tempfile.TemporaryDirectory() as directory, open_local_cluster(2) as client:
            time_completion(write_parquet(stars, directory), client)
            peak = measure_peak_bytes(lambda: time_completion(directory, client))
        print_row(f"{stars.nnz:,} entries", f"{peak / 1e6:.0f} MB")


@case
def netflix_size():
    """100 million ratings in a new process: seconds to fit, and its peak with the input."""
    script = (
        "import sys, time, altmin, scipy.sparse as sp; m = sp.load_npz(sys.argv[1]); "
        "t = time.perf_counter(); r = altmin.matrix_completion(m); "
        "print(f'{time.perf_counter() - t:.0f} s, RMSE {r.holdout.rmse:.4f},', "
        "next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1], 'kB')"
    )
    with tempfile.TemporaryDirectory() as directory:
        sp.save_npz(
            path := Path(directory, "r.npz"), datasets.simulate_ratings(20), compressed=False
        )
        print_row(
            "altmin",
            subprocess.check_output([sys.executable, "-c", script, path], text=True).strip(),
        )
