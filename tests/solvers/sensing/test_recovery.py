import tracemalloc

import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import aslinearoperator

from altmin import LowRank, matrix_sensing, synthetic
from altmin.core.arrays import abs_squared, draw_gaussian
from altmin.metrics import relative_error
from altmin.operators import RankOne
from altmin.solvers.sensing import measurement_blocks


def assert_exact(result, truth, max_error=1e-8):
    assert result.verdict == "exact", result.reason
    assert result.estimate.rank == truth.rank
    assert relative_error(result.estimate, truth) < max_error


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_the_rank_is_selected_and_the_dtype_is_preserved(generate_problem, dtype):
    A, y, truth = generate_problem(condition=10, dtype=dtype)
    result = matrix_sensing(A, y)
    assert_exact(result, truth, 1e-8 if np.finfo(dtype).bits == 64 else 1e-5)
    assert result.estimate.dtype == dtype


@pytest.mark.parametrize("condition", [1, 1000])
def test_near_the_counting_limit(generate_problem, condition):
    A, y, truth = generate_problem((40, 40), 3, oversampling=1.15, condition=condition)
    assert_exact(matrix_sensing(A, y, 3), truth)


@given(st.integers(6, 24), st.integers(6, 24), st.integers(1, 5), st.floats(0, 6), st.integers(0))
def test_any_shape_rank_and_condition(generate_problem, rows, columns, rank, decades, seed):
    A, y, truth = generate_problem((rows, columns), rank, condition=10**decades, rng=seed)
    assert_exact(matrix_sensing(A, y), truth)


def test_a_flat_spectrum_of_full_rank(generate_problem):
    A, y, truth = generate_problem((8, 8), 8, oversampling=1.5, rng=1)
    assert_exact(matrix_sensing(A, y), truth)


def test_a_given_rank_is_an_upper_bound(generate_problem):
    A, y, truth = generate_problem()
    assert_exact(matrix_sensing(A, y, 5), truth)


FORMS = {
    "flat": lambda flat: flat,
    "fortran": np.asfortranarray,
    "sparse": sp.csr_array,
    "sparse matrices": lambda flat: [sp.csr_array(row.reshape(20, 16)) for row in flat],
    "scipy": aslinearoperator,
    "pylops": pylops.MatrixMult,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_operator(form):
    A, y, truth = synthetic.sensing((20, 16), 2)
    assert_exact(matrix_sensing(FORMS[form](A.reshape(len(A), -1)), y, shape=(20, 16)), truth)


MATRIX_TRANSFORMS = {
    "masks": lambda A: A > 0,
    "offset": lambda A: A + 30,
    "rows": lambda A: A * np.geomspace(1, 1e5, len(A))[:, None, None],
    "positive rows": lambda A: abs(A) * np.geomspace(1, 100, len(A))[:, None, None],
    "columns": lambda A: A * np.geomspace(1, 30, 16),
    "mostly zero": lambda A: A * (abs(A) > 2.4),
}


@pytest.mark.parametrize("name", MATRIX_TRANSFORMS)
@pytest.mark.parametrize("form", ["flat", "scipy"])
def test_matrices_that_are_not_white(name, form):
    A, _, truth = synthetic.sensing((20, 16), 2, condition=5)
    flat = MATRIX_TRANSFORMS[name](A).reshape(len(A), -1)
    y = flat @ truth.to_dense().reshape(-1)
    assert_exact(matrix_sensing(FORMS[form](flat), y, shape=(20, 16)), truth)


VECTOR_TRANSFORMS = {
    "positive": abs,
    "scaled features": lambda left: left * np.geomspace(0.03, 30, 20),
    "scaled rows": lambda left: left * np.geomspace(1, 1e3, len(left))[:, None],
    "heavy tails": lambda left: left**3,
    "one-hot": lambda left: np.eye(20)[np.arange(len(left)) % 20],
}


@pytest.mark.parametrize("name", VECTOR_TRANSFORMS)
def test_vectors_that_are_not_white(name):
    left, right, _, truth = synthetic.rank_one_sensing((20, 16), 2, condition=5)
    A = RankOne(VECTOR_TRANSFORMS[name](left), right)
    assert_exact(matrix_sensing(A, A.forward(truth.to_dense())), truth)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("rank", [1, 3])
def test_covariance_sketching(dtype, rank):
    rng = np.random.default_rng(0)
    F = draw_gaussian(rng, (20, rank), dtype)
    vectors = draw_gaussian(rng, (100 * rank, 20), dtype)
    result = matrix_sensing(RankOne(vectors), abs_squared(vectors @ F).sum(1), psd=True)
    assert_exact(result, LowRank(F, F.conj()))
    np.testing.assert_allclose(result.estimate.left, result.estimate.right.conj())


def test_a_real_matrix_needs_half_as_many_complex_measurements():
    truth = synthetic.low_rank((20, 16), 2)
    A = draw_gaussian(np.random.default_rng(1), (65, 20, 16), complex)
    result = matrix_sensing(A, np.tensordot(A, truth.to_dense()), real=True)
    assert_exact(result, truth)
    assert result.estimate.dtype == float


def test_missing_measurements_are_ignored(generate_problem):
    A, y, truth = generate_problem(oversampling=4)
    y[::5] = np.nan
    assert_exact(matrix_sensing(A, y), truth)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_result_is_scale_equivariant(generate_problem, scale):
    A, y, _ = generate_problem(noise=0.1)
    unscaled, scaled = matrix_sensing(A, y), matrix_sensing(A, y * scale)
    assert relative_error(scaled.estimate * (1 / scale), unscaled.estimate) < 1e-8
    assert scaled.noise_level == pytest.approx(scale * unscaled.noise_level)
    assert scaled.error_estimate == pytest.approx(unscaled.error_estimate)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("method", ["auto", "altmin"])
def test_single_precision_operators_of_extreme_scale(scale, method):
    A, y, truth = synthetic.sensing((12, 10), 2, oversampling=4, dtype=np.float32)
    assert_exact(matrix_sensing(A * scale, y * scale, method=method), truth, 1e-5)


def test_blocks_and_workers_do_not_change_the_estimate(generate_problem, monkeypatch):
    A, y, _ = generate_problem(noise=0.1)
    single_block = matrix_sensing(A, y, workers=1)
    monkeypatch.setattr(measurement_blocks, "BLOCK_ENTRIES", 2000)
    assert relative_error(matrix_sensing(A, y, workers=3).estimate, single_block.estimate) < 1e-8


def test_inputs_are_not_modified():
    A, y, truth = synthetic.sensing((20, 16), 2)
    A.flags.writeable = y.flags.writeable = False
    assert_exact(matrix_sensing(A, y), truth)


def test_the_common_keywords(generate_problem):
    A, y, truth = generate_problem()
    states = []
    early = matrix_sensing(A, y, tol=1e-3, callback=states.append, truth=truth)
    assert len(states) == early.iterations
    assert early.history.error[-1] == pytest.approx(relative_error(states[-1].estimate, truth))
    assert early.verdict == "approximate"
    resumed = matrix_sensing(A, y, start=early)
    assert_exact(resumed, truth)
    assert resumed.iterations < matrix_sensing(A, y).iterations


def test_rank_one_measurements_allocate_no_dense_matrix():
    left, right, y, truth = synthetic.rank_one_sensing((600, 600), 1, dtype=np.float32)
    tracemalloc.start()
    result = matrix_sensing(RankOne(left, right), y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_exact(result, truth, 1e-5)
    assert peak < truth.to_dense().nbytes
