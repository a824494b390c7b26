"""A solver releases its keys on exit, with the garbage collector off and its frames still alive."""

import gc
import sys
import time
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import altmin
from altmin import InputError, synthetic
from altmin.solvers.completion import problem as door
from altmin.solvers.compressive import operator_passes as stacked
from altmin.solvers.robust_pca import problem as corrupted
from altmin.solvers.robust_pca import row_block as slabs
from altmin.solvers.sensing import measurement_blocks as linear

pytestmark = [
    pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning"),
    pytest.mark.filterwarnings("ignore:.*[Ii]nterrupted"),
]

RNG = np.random.default_rng(0)
MATRIX = synthetic.low_rank((30, 12), 1).to_dense()
STACK = RNG.standard_normal((30, 10, 12))
SENSING_OPERATOR = RNG.standard_normal((400, 30, 12))
TABLE = synthetic.low_rank((90, 60), 2).to_dense()
ENTRIES = synthetic.completion((4000, 2000), 2, oversampling=30, noise=0.3).observed
RATINGS = pd.DataFrame({"user": ENTRIES.row, "item": ENTRIES.col, "value": ENTRIES.data})


def fit_implicit(**keywords):
    events = dd.from_pandas(RATINGS[["user", "item"]][::100], 2)
    return altmin.Recommender("implicit", rank=2, **keywords).fit(events)


FITS = {
    "completion": partial(altmin.matrix_completion, ENTRIES, 2),
    "completion of partitions": partial(altmin.matrix_completion, dd.from_pandas(RATINGS, 2), 2),
    "implicit": fit_implicit,
    "compressive": partial(altmin.compressive_pca, STACK, np.matvec(STACK, MATRIX), 1),
    "phaseless": partial(
        altmin.low_rank_phase_retrieval, da.from_array(STACK), abs(np.matvec(STACK, MATRIX)), 1
    ),
    "sensing": partial(
        altmin.matrix_sensing, SENSING_OPERATOR, np.tensordot(SENSING_OPERATOR, MATRIX), 1
    ),
    "robust": partial(altmin.robust_pca, da.from_array(TABLE), 2),
}


@pytest.fixture(autouse=True)
def distribute_small_problems(monkeypatch):
    monkeypatch.setattr(door, "MAX_SMALL_ENTRIES", 0)
    monkeypatch.setattr(stacked, "_BLOCK_ENTRIES", STACK.size // 2)
    monkeypatch.setattr(linear, "BLOCK_ENTRIES", SENSING_OPERATOR.size // 2)
    monkeypatch.setattr(corrupted, "MAX_BLOCKS", 2)
    monkeypatch.setattr(slabs, "TILE_ENTRIES", TABLE.size // 2)


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    gc.disable()
    yield
    gc.enable()


def get_keys(client):
    """Return the keys that the scheduler or any worker knows."""
    scheduler_keys = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
    worker_keys = client.run(lambda dask_worker: list(dask_worker.data))
    return set(scheduler_keys).union(*worker_keys.values())


def wait_until_keys_equal(client, expected, timeout=30):
    deadline = time.monotonic() + timeout
    while get_keys(client) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert get_keys(client) == expected


@pytest.mark.parametrize(
    ("name", "exception_type"),
    [
        *((name, ZeroDivisionError) for name in FITS),
        # The verdicts of the compressive solvers take hundreds of passes.
        *((name, None) for name in ("completion", "implicit", "sensing", "robust")),
        *((name, KeyboardInterrupt) for name in ("completion", "robust")),
    ],
)
def test_a_solver_leaves_no_keys(client, name, exception_type):
    solver_frames = []
    key_counts = []

    def inspect_fit(_):
        solver_frames.append(sys._getframe(1))
        key_counts.append(len(get_keys(client)))
        if exception_type:
            raise exception_type

    try:
        FITS[name](workers=client, max_iter=2, callback=inspect_fit)
    except (ZeroDivisionError, KeyboardInterrupt) as error:
        solver_frames.append(error)
    assert key_counts[0] > 0
    wait_until_keys_equal(client, set())


def test_an_error_on_a_worker_leaves_no_keys(client):
    duplicated = dd.from_pandas(pd.concat([RATINGS[:50]] * 2, ignore_index=True), 2)
    with pytest.raises(InputError, match="Duplicate pair") as raised:
        altmin.matrix_completion(duplicated, workers=client)
    wait_until_keys_equal(client, set())
    assert raised.tb is not None  # The traceback held the solver's frames during the check.


def test_a_persisted_input_stays_on_the_workers(client):
    persisted = client.persist(da.from_array(TABLE, (45, 60)))
    np.testing.assert_array_equal(client.compute(persisted).result(), TABLE)
    altmin.robust_pca(persisted, 2, workers=client, max_iter=2)
    wait_until_keys_equal(client, {future.key for future in client.futures_of(persisted)})
    np.testing.assert_array_equal(client.compute(persisted).result(), TABLE)
