import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator

from altmin import InputError, UnreliableWarning, matrix_sensing, synthetic
from altmin.metrics import relative_error
from altmin.operators import RankOne


def assert_calibrated(result, truth):
    assert result.verdict == "approximate"
    assert 0.5 < result.error_estimate / relative_error(result.estimate, truth) < 2


@pytest.mark.parametrize("noise", [1e-4, 0.05, 0.3])
@pytest.mark.parametrize("dtype", [float, complex])
def test_noise_and_error_are_estimated(generate_problem, noise, dtype):
    A, y, truth = generate_problem((30, 24), oversampling=4, noise=noise, dtype=dtype)
    result = matrix_sensing(A, y)
    assert_calibrated(result, truth)
    assert result.estimate.rank == 2
    assert result.noise_level == pytest.approx(noise * y.std(), rel=0.2)


@pytest.mark.parametrize("scale_ratio", [1, 100])
def test_noise_on_masks_of_uneven_size(scale_ratio):
    A, _, truth = synthetic.sensing((30, 24), 2, oversampling=4)
    A = (A > 0) * np.geomspace(1, scale_ratio, len(A))[:, None, None]
    y = np.tensordot(A, truth.to_dense()) + np.random.default_rng(1).standard_normal(len(A))
    result = matrix_sensing(A, y)
    assert_calibrated(result, truth)
    assert result.noise_level == pytest.approx(1, rel=0.3)


def test_an_underestimated_rank_is_reported(generate_problem):
    A, y, truth = generate_problem((30, 24), 3, oversampling=5, condition=10)
    result = matrix_sensing(A, y, 2)
    assert_calibrated(result, truth)
    assert "a higher rank" in result.reason


@pytest.mark.parametrize("rank", [2, None])
def test_too_few_measurements_give_the_count(generate_problem, rank):
    A, y, _ = generate_problem(oversampling=0.7)
    with pytest.warns(UnreliableWarning, match="too few.*needs over 68"):
        assert matrix_sensing(A, y, rank).verdict == "unreliable"


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@given(st.integers(1, 3), st.floats(0.5, 1.3), st.booleans(), st.integers(0))
def test_exact_is_never_claimed_falsely(generate_problem, rank, oversampling, has_rank, seed):
    A, y, truth = generate_problem((8, 7), rank, oversampling=oversampling, rng=seed)
    result = matrix_sensing(A, y, rank if has_rank else None)
    assert result.verdict != "exact" or relative_error(result.estimate, truth) < 1e-6


def test_pure_noise_is_unreliable(generate_problem):
    A, y, _ = generate_problem()
    with pytest.warns(UnreliableWarning):
        matrix_sensing(A, np.random.default_rng(1).standard_normal(len(y)))


def test_duplicate_measurements_are_not_redundancy():
    A, y, _ = synthetic.sensing((12, 10), 1, oversampling=0.9)
    with pytest.warns(UnreliableWarning):
        matrix_sensing(np.tile(A, (4, 1, 1)), np.tile(y, 4), 1)


def test_an_unmeasured_row_is_reported():
    A, _, truth = synthetic.sensing((20, 16), 2)
    A[:, 3] = 0
    with pytest.warns(UnreliableWarning, match="undetermined"):
        matrix_sensing(A, np.tensordot(A, truth.to_dense()))


def test_sampled_entries_give_the_lowest_rank_fit():
    truth, rng = synthetic.low_rank((30, 24), 3, condition=10), np.random.default_rng(0)
    A = sp.eye_array(720, format="csr")[rng.choice(720, 400, replace=False)]
    result = matrix_sensing(A, A @ truth.to_dense().reshape(-1), shape=(30, 24))
    assert result.verdict == "exact"
    assert relative_error(result.estimate, truth) < 1e-8


def test_quadratic_measurements_suggest_psd():
    rng = np.random.default_rng(0)
    vectors, x = rng.standard_normal((200, 8)), rng.standard_normal((8, 2))
    with pytest.warns(UnreliableWarning, match="psd=True"):
        matrix_sensing(RankOne(vectors), ((vectors @ x) ** 2).sum(1))


def test_zero_measurements_give_zero(generate_problem):
    A, y, _ = generate_problem()
    result = matrix_sensing(A, 0 * y)
    assert (result.verdict, result.error_estimate) == ("exact", 0)
    assert not result.estimate.to_dense().any()


A, y, _ = synthetic.sensing((6, 5), 1)
FLAT = A.reshape(len(A), -1)
WRONG_ADJOINT = LinearOperator(FLAT.shape, lambda x: FLAT @ x, lambda v: 2 * v @ FLAT)
INVALID_INPUTS = {
    "makes 30 measurements": ((A, y[1:]), {}),
    r"shape=\(rows, columns\)": ((FLAT, y), {}),
    "has 36 entries": ((FLAT, y), {"shape": (6, 6)}),
    "adjoint is wrong": ((WRONG_ADJOINT, y), {"shape": (6, 5)}),
    "no adjoint": ((LinearOperator(FLAT.shape, FLAT.dot), y), {"shape": (6, 5)}),
    "differ in shape": (([sp.eye_array(2), sp.eye_array(3)], y[:2]), {}),
    "A holds NaN": ((np.where(A > 2, np.nan, A), y), {}),
    r"y\[0\] is infinite": ((A, np.r_[np.inf, y[1:]]), {}),
    "every value is missing": ((A, y * np.nan), {}),
    "rescale": (((1e20 * A).astype(np.float32), y), {}),
    "square": ((A, y), {"psd": True}),
    "too high": ((A, y, 6), {}),
    "start has shape": ((A, y), {"start": np.ones((5, 6))}),
    "method must be one of": ((A, y), {"method": "newton"}),
}


@pytest.mark.parametrize("message", INVALID_INPUTS)
def test_invalid_input_raises_a_specific_error(message):
    arguments, keywords = INVALID_INPUTS[message]
    with pytest.raises(InputError, match=message):
        matrix_sensing(*arguments, **keywords)


def test_rank_one_vector_counts_must_match():
    with pytest.raises(InputError, match="left has 3 rows and right has 4"):
        RankOne(np.ones((3, 2)), np.ones((4, 2)))
