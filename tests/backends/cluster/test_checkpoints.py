import errno
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

from altmin import CompletionModel, InputError, matrix_completion, synthetic
from altmin.io.storage import archive, checkpoint
from altmin.metrics import relative_error

LARGE = synthetic.completion((4000, 2000), 4, oversampling=15, noise=0.3).observed
SMALL = synthetic.completion((90, 70), 4, oversampling=5, noise=0.1).observed
EXACT = synthetic.completion((700, 600), 3, oversampling=30).observed


class Crash(BaseException):
    pass


def make_crash_callback(step):
    def callback(state):
        if state.iteration == step:
            raise Crash

    return callback


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", lambda _: True)
    return tmp_path / "fit.npz"


@pytest.mark.parametrize("share", [0.6, 0.75, 0.9, 1.0])
@pytest.mark.parametrize("observed", [LARGE, SMALL, EXACT], ids=["large", "small", "exact"])
def test_a_resumed_fit_is_the_unbroken_one(path, observed, share):
    whole, steps = matrix_completion(observed), []
    with pytest.raises(Crash):
        matrix_completion(
            observed, checkpoint=path, callback=make_crash_callback(int(share * whole.iterations))
        )
    resumed = matrix_completion(observed, checkpoint=path, callback=steps.append)
    assert len(steps) < whole.iterations
    assert relative_error(resumed.estimate, whole.estimate) < 1e-12
    assert (resumed.iterations, resumed.reason) == (whole.iterations, whole.reason)


def test_a_finished_fit_is_not_run_again(path):
    whole = matrix_completion(SMALL, checkpoint=path)
    again = matrix_completion(SMALL, checkpoint=path, callback=lambda _: pytest.fail("a step"))
    assert relative_error(again.estimate, whole.estimate) < 1e-12
    assert again.reason == whole.reason


def test_a_named_method_goes_on_after_the_step_limit(path):
    whole = matrix_completion(SMALL, 4, method="svp")
    matrix_completion(SMALL, 4, method="svp", checkpoint=path, max_iter=9)
    resumed = matrix_completion(SMALL, 4, method="svp", checkpoint=path)
    assert abs(resumed.iterations - whole.iterations) <= 2
    assert relative_error(resumed.estimate, whole.estimate) < 1e-3


def test_the_command_resumes_after_kill_9(tmp_path):
    sp.save_npz(data := tmp_path / "data.npz", LARGE)
    path, out = tmp_path / "fit.npz", tmp_path / "model.npz"
    command = [sys.executable, "-m", "altmin", "complete", data, "--checkpoint", path, "--out", out]
    with subprocess.Popen(command) as process:
        while not path.exists() and process.poll() is None:
            pass
        process.kill()
    subprocess.run(command, check=True, capture_output=True)
    expected = matrix_completion(LARGE).estimate
    assert relative_error(CompletionModel.load(out).estimate, expected) < 1e-12


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"observed": SMALL * 2}, "data"),
        ({"observed": SMALL.tocsr()[:, ::-1]}, "data"),
        ({"rank": 3}, "rank"),
        ({"rng": 1}, "rng"),
        ({"method": "svp"}, "method"),
        ({"row_features": np.arange(90.0)}, "features"),
    ],
)
def test_another_fit_s_checkpoint_is_refused_by_name(path, change, name):
    matrix_completion(SMALL, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=f"differs in its {name}\\."):
        matrix_completion(**{"observed": SMALL, "checkpoint": path} | change)
    assert path.read_bytes() == before


def test_a_truncated_checkpoint_is_named(path):
    matrix_completion(SMALL, checkpoint=path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"fit\.npz is truncated"):
        matrix_completion(SMALL, checkpoint=path)


def test_a_file_cannot_name_code_to_run(path):
    matrix_completion(SMALL, checkpoint=path)
    arrays = dict(np.load(path))
    forged = str(arrays["manifest"]).replace('"tag": "run_state"', '"tag": "os:system"')
    np.savez(path, **arrays | {"manifest": forged})
    with pytest.raises(InputError, match="unknown record tag"):
        matrix_completion(SMALL, checkpoint=path)


def test_a_full_disk_leaves_the_last_checkpoint(path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    matrix_completion(LARGE, checkpoint=path, max_iter=6)
    before = path.read_bytes()
    monkeypatch.setattr(archive, "add_arrays", full)
    with pytest.raises(OSError, match=r"No space left.*fit\.npz"):
        matrix_completion(LARGE, checkpoint=path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
