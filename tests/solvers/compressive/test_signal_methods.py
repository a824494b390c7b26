from functools import partial

import numpy as np
import pytest

import altmin
from altmin.metrics import relative_error, subspace_distance
from altmin.synthetic import compressive

SOLVERS = {False: altmin.compressive_pca, True: altmin.low_rank_phase_retrieval}
ITERATIVE = [(False, "altmin"), (False, "altgdmin"), (True, "altmin_lowrap"), (True, "altgdmin")]


def solve_and_record(phaseless, method, m, dtype=float, max_iter=None):
    A, y, truth = compressive((40, 20), 2, m, phaseless=phaseless, dtype=dtype)
    distances = []

    def record_distance(state):
        distances.append(subspace_distance(state.estimate.right, truth.right, "frobenius"))

    result = SOLVERS[phaseless](A, y, method=method, callback=record_distance, max_iter=max_iter)
    return result, np.array(distances)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize(("phaseless", "method"), ITERATIVE)
def test_the_subspace_distance_falls_geometrically(phaseless, method, dtype):
    result, distances = solve_and_record(phaseless, method, 80 if phaseless else 30, dtype)
    # No rank was given, so it came from the spectral matrix.
    assert (result.method, result.verdict, result.rank) == (method, "exact", 2)
    assert distances[-1] < 1e-10
    assert (distances[1:] / distances[:-1]).max() < (0.9 if method == "altgdmin" else 0.8)


@pytest.mark.parametrize(("phaseless", "method"), ITERATIVE)
def test_fresh_samples_give_exact_recovery(phaseless, method):
    generator = partial(altmin.methods(SOLVERS[phaseless])[method], fresh_samples=5)
    result, distances = solve_and_record(phaseless, generator, 400 if phaseless else 100)
    assert (result.method, result.verdict) == (method, "exact")
    assert distances[-1] < 1e-10


def test_fresh_samples_above_the_measurement_count_is_rejected():
    A, y, _ = compressive((40, 20), 2, 8)
    method = partial(altmin.methods(altmin.compressive_pca)["altmin"], fresh_samples=9)
    with pytest.raises(altmin.InputError, match="fresh_samples=9"):
        altmin.compressive_pca(A, y, 2, method=method)


@pytest.mark.parametrize("dtype", [float, complex])
def test_sl_ecm_improves_with_more_signals_and_estimates_its_error(dtype):
    errors = []
    for count in (60, 600):
        A, y, truth = compressive((count, 20), 2, 12, dtype=dtype)
        result = altmin.compressive_pca(A, y, 2, method="sl_ecm")
        errors.append(relative_error(result.estimate, truth))
        assert result.error_estimate == pytest.approx(errors[-1], rel=0.3)
    assert errors[1] < 0.5 * errors[0]


def test_the_convex_relaxation_has_low_error():
    A, y, truth = compressive((40, 20), 2, 16)
    result = altmin.compressive_pca(A, y, 2, method="convex")
    assert relative_error(result.estimate, truth) < 0.1
