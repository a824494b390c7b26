import json

import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from typer.testing import CliRunner

from altmin import InputError, compressive_pca, low_rank_phase_retrieval, operators, synthetic
from altmin.cli import app
from altmin.metrics import relative_error
from altmin.solvers.compressive import operator_passes as stacked
from tests.backends.cluster.checks import assert_same_result, make_worker_only_array

Q, M, N = 60, 24, 30
RNG = np.random.default_rng(0)
TRUTH = synthetic.low_rank((Q, N), 2)
X = TRUTH.to_dense()
SEEDED = operators.GaussianStack((Q, M, N), seed=3)
A = SEEDED.matrices(slice(None))
Y = SEEDED @ X


@pytest.fixture(autouse=True)
def two_blocks(monkeypatch):
    monkeypatch.setattr(stacked, "_MAX_BLOCKS", 2)
    monkeypatch.setattr(stacked, "_BLOCK_ENTRIES", 10_000)


def make_memory_map(directory):
    np.save(directory / "A.npy", np.concatenate([A[:3], A]))
    return np.load(directory / "A.npy", mmap_mode="r")[3:]


@pytest.mark.parametrize("source", ["seed", "file", "memory"])
def test_each_source_gives_the_local_answer(client, source, tmp_path):
    given = {"seed": SEEDED, "file": make_memory_map(tmp_path), "memory": A}
    assert_same_result(
        compressive_pca(given[source], Y, 2, workers=client), compressive_pca(A, Y, 2)
    )


def test_magnitudes_through_the_compiled_kernel(client, monkeypatch):
    monkeypatch.setattr(stacked, "MIN_COMPILED_WORK", 0)
    actual = low_rank_phase_retrieval(
        make_worker_only_array(A), da.from_array(abs(Y)), workers=client
    )
    assert_same_result(actual, low_rank_phase_retrieval(A, abs(Y)))
    assert actual.verdict == "exact"


@pytest.mark.parametrize("kind", ["ragged", "sparse", "fourier"])
def test_other_stacks_are_cut_into_blocks(client, kind):
    counts = np.where(np.arange(Q) < Q / 2, M, M - 5)
    given = [own[:count] for own, count in zip(A, counts, strict=True)]
    if kind != "ragged":
        fourier = operators.MaskedFourierStack(RNG.random((Q, N)) < 0.8)
        given = fourier if kind == "fourier" else list(map(sp.csr_array, given))
    y = operators.as_stack(given) @ X
    actual = compressive_pca(given, y, 2, workers=client, tol=1e-10)
    assert relative_error(actual.estimate, X) < 1e-8


def test_a_named_method_and_new_signals(client):
    actual = compressive_pca(make_worker_only_array(A), Y, 2, method="altgdmin", workers=client)
    assert_same_result(actual, compressive_pca(A, Y, 2, method="altgdmin"))
    assert relative_error(actual.encode(make_worker_only_array(A), Y, workers=client), X) < 1e-8


def test_outliers_are_found_on_a_cluster(client):
    y = Y.copy()
    y[::7, 3] += 50
    actual = compressive_pca(
        make_worker_only_array(A), y, 2, robust=True, start=TRUTH, workers=client
    )
    assert relative_error(actual.estimate, X) < 1e-8
    assert actual.outliers.nnz == len(y[::7])


def test_a_dask_array_needs_no_cluster():
    assert_same_result(compressive_pca(da.from_array(A, 20), Y), compressive_pca(A, Y))


@pytest.mark.parametrize("fault", ["cannot find", "has another file at"])
def test_a_worker_without_the_file_is_named(client, tmp_path, fault):
    def upset(_):
        (tmp_path / "A.npy").unlink()
        if "another" in fault:
            np.save(tmp_path / "A.npy", -np.concatenate([A[:3], A]))

    with pytest.raises(InputError, match=rf"worker {fault} .*A\.npy"):
        compressive_pca(make_memory_map(tmp_path), Y, workers=client, callback=upset)


def test_bad_dask_arrays_are_named(client):
    lazy, broken = da.from_array(A, 20), A.copy()
    broken[41, 2, 3] = np.nan
    with pytest.raises(InputError, match=r"A\[41\] holds NaN"):
        compressive_pca(da.from_array(broken, 20), Y, workers=client)
    with pytest.raises(InputError, match="compute_chunk_sizes"):
        compressive_pca(lazy[lazy[:, 0, 0] < 9], Y, workers=client)
    with pytest.raises(InputError, match="too large for the workers"):
        compressive_pca(da.zeros((Q, M, 10**9), chunks=(1, M, -1)), Y, workers=client)


def test_the_command_takes_a_scheduler_and_a_checkpoint(client, tmp_path):
    np.save(tmp_path / "A.npy", A)
    np.savez(tmp_path / "y.npz", y=Y)
    words = ["solve", "compressive_pca", tmp_path / "y.npz", "--use", f"A={tmp_path / 'A.npy'}"]
    words += ["--scheduler", client.scheduler.address, "--checkpoint", tmp_path / "fit.npz"]
    done = CliRunner().invoke(app, [*map(str, words), "--json"])
    assert json.loads(done.stdout)["verdict"] == "exact"
    again = compressive_pca(A, Y, checkpoint=tmp_path / "fit.npz", callback=pytest.fail)
    assert relative_error(again.estimate, X) < 1e-8
