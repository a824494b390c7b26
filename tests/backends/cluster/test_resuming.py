from functools import partial

import numpy as np
import pytest

from altmin import (
    InputError,
    compressive_pca,
    low_rank_phase_retrieval,
    matrix_sensing,
    robust_pca,
    synthetic,
)
from altmin.io.storage.checkpoint import Checkpoint
from altmin.metrics import relative_error

RNG = np.random.default_rng(0)


def add_noise(values, level=0.1):
    return values + level * values.std() * RNG.standard_normal(values.shape)


STACK = RNG.standard_normal((60, 20, 30))
SIGNALS = np.matvec(STACK, synthetic.low_rank((60, 30), 2).to_dense())
TABLE = synthetic.low_rank((80, 60), 2).to_dense() + 9 * (RNG.random((80, 60)) < 0.05)
FITS = {
    "table": partial(robust_pca, TABLE),
    "noisy table": partial(robust_pca, add_noise(TABLE, 0.02), 3),
    "pcp": partial(robust_pca, TABLE, method="pcp"),
    "signals": partial(compressive_pca, STACK, add_noise(SIGNALS)),
    "exact signals": partial(compressive_pca, STACK, SIGNALS),
    "robust signals": partial(compressive_pca, STACK, add_noise(SIGNALS), 2, robust=True),
    "magnitudes": partial(low_rank_phase_retrieval, STACK, abs(add_noise(SIGNALS, 0.02))),
    "convex": partial(compressive_pca, STACK, SIGNALS, 2, method="convex", max_iter=30),
    "sensing": partial(matrix_sensing, *synthetic.sensing((14, 12), 2, oversampling=3)[:2]),
    "cooled sensing": partial(
        matrix_sensing, *synthetic.sensing((14, 12), 2, oversampling=2, noise=0.3)[:2]
    ),
}


class Crash(BaseException):
    pass


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", lambda _: True)
    return tmp_path / "fit.npz"


@pytest.mark.parametrize("name", FITS)
def test_a_fit_that_crashes_again_and_again_is_the_unbroken_one(path, name):
    whole, steps = FITS[name](), []
    crashes = {int(share * whole.iterations) for share in (0.1, 0.3, 0.55, 0.8, 0.95, 1)} - {0}

    def crashing(state):
        steps.append(state.iteration)
        if state.iteration in crashes:
            crashes.remove(state.iteration)
            raise Crash

    while crashes:
        with pytest.raises(Crash):
            FITS[name](checkpoint=path, callback=crashing)
    for _ in range(2):
        resumed = FITS[name](checkpoint=path, callback=crashing)
        assert relative_error(resumed.estimate, whole.estimate) < 1e-10
        assert (resumed.iterations, resumed.reason) == (whole.iterations, whole.reason)
    assert len(steps) <= whole.iterations + 1


@pytest.mark.parametrize(("name", "method"), [("exact signals", "altgdmin"), ("sensing", "altmin")])
def test_a_named_method_goes_on_from_its_estimate(path, name, method):
    fit = partial(FITS[name], rank=2, method=method)
    fit(checkpoint=path, max_iter=9)
    whole, resumed = fit(), fit(checkpoint=path)
    assert abs(resumed.iterations - whole.iterations) <= 2
    assert relative_error(resumed.estimate, whole.estimate) < 1e-9


def perturb_array(array):
    other = array.copy()
    other.flat[-1] *= 1.001
    return other


@pytest.mark.parametrize("name", ["exact signals", "sensing", "table"])
def test_another_fit_s_checkpoint_is_refused_by_name(path, name):
    solver, data = FITS[name].func, FITS[name].args
    first = solver(*data, checkpoint=path)
    for k in range(len(data)):
        with pytest.raises(InputError, match=r"differs in its data\."):
            solver(*data[:k], perturb_array(data[k]), *data[k + 1 :], checkpoint=path)
    changes = {"rank": 3, "rng": 1, "tol": 1e-3, "start": first, "method": lambda *_: iter(())}
    for setting, value in changes.items():
        with pytest.raises(InputError, match=rf"differs in its {setting}\."):
            solver(*data, checkpoint=path, **{setting: value})
