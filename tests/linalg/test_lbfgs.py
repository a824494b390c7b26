from itertools import islice, pairwise

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der
from scipy.special import expit

from altmin.core.arrays import draw_gaussian
from altmin.linalg.lbfgs import Point, iterate_lbfgs


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.complex64])
def test_a_preconditioner_undoes_bad_scaling(dtype):
    rng = np.random.default_rng(0)
    scales = np.geomspace(1, 1e3, 20).astype(np.finfo(dtype).dtype)[:, None]
    A, truth = (
        draw_gaussian(rng, (80, 20), dtype) * scales.T,
        draw_gaussian(rng, (20, 3), dtype) / scales,
    )

    def objective(x):
        residual = A @ (x - truth)
        return Point(x, float(np.linalg.norm(residual)) ** 2, A.conj().T @ residual, None)

    *_, last = islice(iterate_lbfgs(objective, objective(0 * truth), lambda g: g / scales**2), 50)
    assert last.x.dtype == dtype
    assert np.abs((last.x - truth) * scales).max() < 1e4 * np.finfo(dtype).eps


def test_it_descends_a_curved_valley_and_ends():
    def objective(x):
        return Point(x, rosen(x), rosen_der(x) / 2, None)

    points = list(islice(iterate_lbfgs(objective, objective(np.array([-1.2, 1.0]))), 300))
    assert len(points) < 300
    assert all(after.value <= before.value for before, after in pairwise(points))
    assert np.allclose(points[-1].x, 1)


def test_logistic_regression_matches_scipy():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((80, 10))

    def evaluate(x):
        margins = A @ x
        return Point(x, np.logaddexp(0, margins).sum(), A.T @ expit(margins) / 2, None)

    expected = minimize(lambda x: evaluate(x).value, np.zeros(10), method="BFGS").x
    *_, actual = islice(iterate_lbfgs(evaluate, evaluate(np.zeros(10))), 100)
    np.testing.assert_allclose(actual.x, expected, atol=1e-5)
