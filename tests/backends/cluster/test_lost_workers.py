import os
import signal

import numpy as np
import pytest

from altmin import compressive_pca, matrix_sensing, robust_pca, synthetic
from altmin.solvers.compressive import operator_passes as stacked
from altmin.solvers.sensing import measurement_blocks as linear
from benchmarks.backends.clusters import open_local_cluster
from tests.backends.cluster.checks import assert_same_result, make_worker_only_array

RNG = np.random.default_rng(0)
X = synthetic.low_rank((30, 12), 1).to_dense()
STACK, MATRICES = RNG.standard_normal((30, 10, 12)), RNG.standard_normal((400, 30, 12))


def add_noise(values):
    return values + 0.05 * values.std() * RNG.standard_normal(values.shape)


FITS = {
    compressive_pca: (STACK, add_noise(np.matvec(STACK, X)), 1),
    matrix_sensing: (MATRICES, add_noise(np.tensordot(MATRICES, X)), 1),
    robust_pca: (add_noise(synthetic.low_rank((1000, 120), 1).to_dense()), 1),
}


@pytest.fixture(scope="module")
def client():
    """With a worker for each test to kill, since Dask does not always start another."""
    with open_local_cluster(len(FITS) + 1) as client:
        yield client


@pytest.mark.parametrize("solver", FITS)
def test_the_answer_survives_a_killed_worker(client, solver, monkeypatch):
    def upset(state):
        if state.iteration == 2:
            holder = max(
                stored_keys := client.has_what(), key=lambda worker: len(stored_keys[worker])
            )
            os.kill(client.run(os.getpid, workers=[holder])[holder], signal.SIGKILL)

    monkeypatch.setattr(stacked, "_BLOCK_ENTRIES", STACK.size // 2)
    monkeypatch.setattr(linear, "BLOCK_ENTRIES", MATRICES.size // 2)
    data, *others = FITS[solver]
    actual = solver(make_worker_only_array(data), *others, workers=client, callback=upset)
    assert_same_result(actual, solver(data, *others))
