import json
import os
import signal
import socket

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from altmin import InputError, matrix_completion, synthetic
from altmin.backends import cluster
from altmin.cli import app
from altmin.metrics import relative_error
from altmin.sampling.distributed_rows import DistributedRows
from benchmarks.backends.clusters import open_local_cluster

OBSERVED, _ = synthetic.completion((4000, 2000), 4, oversampling=15, noise=0.3)
FRAME = pd.DataFrame({"user": 3 * OBSERVED.row, "item": OBSERVED.col, "value": OBSERVED.data})


@pytest.fixture(scope="module")
def local():
    return matrix_completion(FRAME)


@pytest.fixture
def never_gathered(monkeypatch):
    monkeypatch.setattr(
        DistributedRows, "gather", lambda _: pytest.fail("the client fetched the data")
    )


def assert_same_result(actual, expected):
    assert relative_error(actual.estimate, expected.estimate) < 1e-6
    assert (actual.verdict, actual.reason) == (expected.verdict, expected.reason)


@pytest.mark.usefixtures("never_gathered")
def test_data_in_memory(client, local):
    assert_same_result(matrix_completion(FRAME, workers=client), local)


@pytest.mark.usefixtures("never_gathered")
def test_partitioned_parquet(client, local, tmp_path):
    dd.from_pandas(FRAME, 5).to_parquet(tmp_path)
    actual = matrix_completion(tmp_path, workers=client)
    assert_same_result(actual, local)
    np.testing.assert_array_equal(actual.row_ids, local.row_ids)
    assert_same_result(matrix_completion(tmp_path), local)


@pytest.mark.usefixtures("never_gathered")
def test_dask_array_with_an_empty_row_is_recovered_exactly(client):
    truth = synthetic.low_rank((1200, 900), 3).to_dense()
    table = np.where(np.random.default_rng(0).random(truth.shape) < 0.3, truth, np.nan)
    table[5] = np.nan
    actual = matrix_completion(da.from_array(table, (500, 500)), workers=client, noise="shared")
    assert actual.weak_rows.tolist() == [5]
    assert relative_error(actual.estimate.to_dense()[6:], truth[6:]) < 1e-9


def test_small_frame_with_text_ids_and_a_named_method(client):
    observed, truth = synthetic.completion((60, 50), 2, oversampling=8)
    frame = pd.DataFrame(
        {"v": observed.data, "u": [f"{i:03}" for i in observed.row], "i": observed.col}
    )
    options = {"columns": ["u", "i", "v"], "method": "altmin", "workers": client}
    actual = matrix_completion(dd.from_pandas(frame, 4), 2, **options)
    assert actual.row_ids[7] == "007"
    assert relative_error(actual.estimate, truth) < 1e-9


def test_a_worker_is_killed_and_another_is_added(local):
    def upset(state):
        if state.iteration == 3:
            os.kill(next(iter(client.run(os.getpid).values())), signal.SIGKILL)
        if state.iteration == 6:
            client.cluster.scale(3)
            client.wait_for_workers(2, 120)

    with open_local_cluster(2) as client:
        first = set(client.nthreads())
        assert_same_result(
            matrix_completion(dd.from_pandas(FRAME, 3), workers=client, callback=upset), local
        )
        assert set(client.nthreads()) - first


def test_a_duplicate_across_partitions_is_named(client):
    frame = dd.from_pandas(pd.concat([FRAME[:50], FRAME[:1]], ignore_index=True), 3)
    with pytest.raises(
        InputError, match=f"Duplicate pair: row {FRAME.user[0]}, column {FRAME.item[0]}"
    ):
        matrix_completion(frame, workers=client)


def test_a_worker_without_the_file_is_named(client, tmp_path):
    dd.from_pandas(FRAME[:90], 3).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path, aggregate_files=False)
    frame = dd.from_delayed(frame.to_delayed(), frame._meta)
    (tmp_path / "part.1.parquet").unlink()
    with pytest.raises(InputError, match=r"worker cannot find .*part\.1\.parquet"):
        matrix_completion(frame, workers=client)


def test_a_worker_with_another_version_is_named(client):
    def swap(version):
        import altmin

        before, altmin.__version__ = altmin.__version__, version
        return before

    worker = next(iter(client.nthreads()))
    before = client.run(swap, "0.0.1", workers=[worker])[worker]
    try:
        with pytest.raises(InputError, match=f"0.0.1 on the worker {worker}"):
            matrix_completion(FRAME, workers=client)
    finally:
        client.run(swap, before)


def test_workers_without_room_are_named(client, monkeypatch):
    info = client.scheduler_info(-1)
    for worker in info["workers"].values():
        worker["memory_limit"] = 10**6
    monkeypatch.setattr(client, "scheduler_info", lambda *_: info)
    with pytest.raises(InputError, match="too large for the workers"):
        matrix_completion(FRAME, workers=client)


def test_the_command_runs_on_a_scheduler(client, local, tmp_path):
    coded = pd.DataFrame({"user": [FRAME.user[0]], "item": [FRAME.item[0]], "value": [-999.0]})
    frame = pd.concat([FRAME, coded], ignore_index=True).assign(timestamp=10**9)
    frame = frame[["item", "user", "timestamp", "value"]]
    dd.from_pandas(frame, 3).to_parquet(directory := tmp_path / "ratings")
    arguments = ["complete", str(directory), "--scheduler", client.scheduler.address, "--json"]
    arguments += ["--missing", "-999"]
    assert json.loads(CliRunner().invoke(app, arguments).stdout)["reason"] == local.reason


def test_an_unreachable_scheduler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.5)
    pd.DataFrame({"user": [1, 2], "item": [1, 2], "rating": [3, 4]}).to_parquet(tmp_path / "0.pq")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        done = CliRunner().invoke(app, ["complete", str(tmp_path), "--scheduler", address])
    assert done.exit_code == 1
    assert f"Cannot reach a Dask scheduler at {address}" in done.stderr
