import dask.array as da
import numpy as np
import pytest

from altmin import InputError, matrix_sensing, synthetic
from altmin.operators import RankOne
from altmin.solvers.sensing import measurement_blocks as linear
from altmin.solvers.sensing import problem as measurements
from tests.backends.cluster.checks import assert_same_result, make_worker_only_array

RNG = np.random.default_rng(0)
X = synthetic.low_rank((12, 10), 1).to_dense()
A = RNG.standard_normal((400, 12, 10))
CLEAN = np.tensordot(A, X)
Y = CLEAN + 0.05 * CLEAN.std() * RNG.standard_normal(400)
Y[5] = np.nan


@pytest.fixture(autouse=True)
def two_blocks(monkeypatch):
    monkeypatch.setattr(linear, "MAX_BLOCKS", 2)
    monkeypatch.setattr(linear, "BLOCK_ENTRIES", 1000)


def test_a_mapped_file_with_a_rough_copy(client, tmp_path, monkeypatch):
    monkeypatch.setattr(measurements, "MIN_COPIED_BYTES", 0)
    np.save(tmp_path / "A.npy", A)
    actual = matrix_sensing(np.load(tmp_path / "A.npy", mmap_mode="r"), Y, workers=client)
    assert_same_result(actual, matrix_sensing(A, Y))


def test_uneven_vectors_are_whitened_on_the_workers(client):
    left = RNG.standard_normal((600, 12)) * np.geomspace(1, 30, 12)
    truth = np.outer(X[:, 0], X[:, 0])
    y, lazy = np.einsum("mi,ij,mj->m", left, truth, left), make_worker_only_array(left)
    actual = matrix_sensing(RankOne(lazy, lazy), y, 1, psd=True, workers=client)
    assert_same_result(actual, matrix_sensing(RankOne(left), y, 1, psd=True))
    assert actual.verdict == "exact"


def test_a_named_method(client):
    options = {"shape": X.shape, "method": "svp", "max_iter": 5}
    flat = A.reshape(len(A), -1)
    actual = matrix_sensing(make_worker_only_array(flat), CLEAN, 1, workers=client, **options)
    assert_same_result(actual, matrix_sensing(flat, CLEAN, 1, **options))


def test_dask_arrays_need_no_cluster():
    left, right = (RNG.standard_normal((300, side)) for side in X.shape)
    y = np.einsum("mi,ij,mj->m", left, X, right)
    actual = matrix_sensing(RankOne(da.from_array(left), right), da.from_array(y))
    assert_same_result(actual, matrix_sensing(RankOne(left, right), y))


def test_nan_on_a_worker_is_named(client):
    with pytest.raises(InputError, match="A holds NaN"):
        matrix_sensing(make_worker_only_array(np.where(A > 3, np.nan, A)), Y, workers=client)
