import pickle

import numpy as np
import pytest

import altmin
from altmin.backends.device_results import move_to_device
from altmin.backends.devices import get_device, wrap_device_array
from altmin.metrics import relative_error


@pytest.fixture
def make_factors():
    rng = np.random.default_rng(0)
    return altmin.LowRank(rng.standard_normal((30, 2)), rng.standard_normal((20, 2)))


def test_a_low_rank_matrix_answers_on_its_device(remote, make_factors):
    there, dense = (
        move_to_device(make_factors, get_device(remote.put([0.0]))),
        make_factors.to_dense(),
    )
    rows, cols = np.array([[0], [-1]]), [3, 4, 5]
    pairs = [
        (there.at(remote.put(rows), cols), dense[rows, cols]),
        (there.at(2, 3), dense[2, 3]),
        (there.T.to_dense(), dense.T),
        (there @ remote.put(np.ones(20)), dense.sum(1)),
        (np.ones(30) @ there, dense.sum(0)),
        ((make_factors - there * 2).truncated(2).to_dense(), -dense),
        (there.singular_values(), make_factors.singular_values()),
    ]
    for actual, expected in pairs:
        np.testing.assert_allclose(remote.read(actual), expected, atol=1e-12)
    assert (there.shape, there.rank, there.dtype) == ((30, 20), 2, np.float64)
    assert relative_error(there, dense) < 1e-15
    with pytest.raises(IndexError):
        there.at(30, 0)


def test_a_resident_array_agrees_with_numpy(remote, monkeypatch):
    monkeypatch.setattr("altmin.backends.devices.CHUNK_ENTRIES", 20)
    rng = np.random.default_rng(0)
    A, x = rng.standard_normal((9, 7), np.float32), rng.standard_normal((7, 2)) * 1j
    on_device, some = wrap_device_array(remote.put(A)), np.array([4, 0, 4])
    pairs = [
        (on_device @ x, A @ x),
        (x.T @ on_device.T, x.T @ A.T),
        (on_device[2:50:3, some], A[2:50:3, some]),
        (on_device[some, some], A[some, some]),
        (on_device.compute_squared_norms(0, np.arange(9.0)), np.arange(9.0) @ A**2),
        (on_device.find_entries(lambda values: values > 1)[:2], np.nonzero(A > 1)),
    ]
    for actual, expected in pairs:
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-5)


def test_other_solvers_copy_their_input_to_the_host(remote):
    A, x = np.random.default_rng(0).standard_normal((20, 40)), np.eye(40)[3]
    result = altmin.sparse_recovery(remote.put(A), remote.put(A @ x))
    np.testing.assert_allclose(result.estimate, x, atol=1e-9)


def test_tensors_on_the_cpu_take_the_compiled_path(make_factors, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr("altmin.backends.devices.DeviceArray.__init__", None)
    dense = make_factors.to_dense()
    observed = np.where(np.random.default_rng(1).random(dense.shape) < 0.6, dense, np.nan)
    sparse = torch.tensor(np.nan_to_num(observed)).to_sparse()
    for given in (torch.tensor(observed, requires_grad=True), sparse):
        result = pickle.loads(pickle.dumps(altmin.matrix_completion(given)))
        assert torch.allclose(result.estimate.to_dense(), torch.tensor(dense))
    half = altmin.matrix_completion(torch.tensor(observed).bfloat16(), 2)
    assert half.estimate.left.dtype == torch.float32
