import os

import dask.array as da

from altmin.metrics import relative_error


def make_worker_only_array(array):
    """A Dask array in uneven chunks, which fails if this process computes any of it."""
    here = os.getpid()

    def load_chunk(chunk):
        assert os.getpid() != here
        return chunk

    chunks = [side // 2 + 1 for side in array.shape]
    return da.from_array(array, chunks, asarray=False).map_blocks(load_chunk, meta=array[:0])


def assert_same_result(actual, expected):
    assert relative_error(actual.estimate, expected.estimate) < 1e-6
    assert (actual.verdict, actual.reason) == (expected.verdict, expected.reason)
