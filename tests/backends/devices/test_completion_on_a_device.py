import numpy as np
import pytest

import altmin
from altmin.core.arrays import draw_gaussian
from altmin.metrics import relative_error


def make_problem(shape, rank, fraction, dtype=float, noise=0.0):
    rng = np.random.default_rng(0)
    left, right = (draw_gaussian(rng, (side, rank), dtype) for side in shape)
    truth = left @ right.T
    noisy = truth + noise * draw_gaussian(rng, shape, dtype)
    return truth, np.where(rng.random(shape) < fraction, noisy, np.nan).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.complex128])
def test_only_the_observed_entries_leave_the_device(remote, dtype):
    truth, observed = make_problem((60, 50), 2, 0.3, dtype)
    result = altmin.matrix_completion(remote.put(observed))
    actual = remote.read(result.estimate.to_dense())
    assert (result.verdict, result.rank, actual.dtype) == ("exact", 2, dtype)
    assert relative_error(actual, truth) < 1e-5
    assert remote.sizes[2] == np.count_nonzero(~np.isnan(observed))


def test_large_noisy_data_gives_the_answer_of_the_compiled_kernels(remote, monkeypatch):
    truth, observed = make_problem((500, 400), 3, 0.2, noise=0.3)
    expected = altmin.matrix_completion(observed)
    monkeypatch.setattr("altmin.sampling.compressed_rows.load_kernel", None)
    monkeypatch.setattr("altmin.sampling.compressed_rows.MAX_BATCH_ENTRIES", 20_000)
    monkeypatch.setattr("altmin.backends.devices.CHUNK_ENTRIES", 50_000)
    result = altmin.matrix_completion(remote.put(observed))
    assert relative_error(result.estimate, expected.estimate) < 1e-3
    assert 0.5 < result.error_estimate / relative_error(result.estimate, truth) < 2
    assert max(remote.sizes) < observed.size / 2


def test_start_truth_callback_and_error_bars_are_on_the_device(remote):
    truth, observed = make_problem((50, 40), 2, 0.5, noise=0.1)
    first, seen = altmin.matrix_completion(remote.put(observed), 2, method="altmin"), []
    result = altmin.matrix_completion(
        remote.put(observed), 2, start=first, truth=remote.put(truth), callback=seen.append
    )
    assert relative_error(remote.read(seen[-1].estimate.to_dense()), truth) < 0.1
    assert result.history.error[-1] < 0.1
    assert (remote.read(result.std(remote.put([0, 1]), [2, 3])) < 0.2).all()
    assert result.summary()["rank"] == 2
    assert result.plot().axes


def test_a_bad_entry_is_named(remote):
    observed = make_problem((20, 10), 1, 0.9)[1]
    observed[3, 4] = np.inf
    with pytest.raises(altmin.InputError, match="row 3, column 4"):
        altmin.matrix_completion(remote.put(observed))
    with pytest.raises(altmin.InputError, match="two axes"):
        altmin.matrix_completion(remote.put(observed[0]))
