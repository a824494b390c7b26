from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import hadamard

from altmin import InputError, diagnostics, operators, synthetic
from altmin.core.arrays import draw_gaussian
from altmin.diagnostics import isometry


def draw_matrix(m, n, seed=0, dtype=float):
    return draw_gaussian(np.random.default_rng(seed), (m, n), dtype) / m**0.5


def test_an_equiangular_frame_meets_the_welch_bound():
    A = np.fft.fft(np.eye(7))[[1, 2, 4]] * np.arange(1, 8)
    assert diagnostics.mutual_coherence(A) == pytest.approx(diagnostics.welch_bound(3, 7))
    assert diagnostics.mutual_coherence(operators.DCT(8)) < 1e-12


def test_spark_is_exact_when_small():
    A = draw_matrix(5, 10)
    assert diagnostics.spark(A).value == 6
    assert diagnostics.spark(A.T).value == np.inf
    A[:, 7] = A[:, 1] - 2 * A[:, 4]
    assert diagnostics.spark(A) == diagnostics.Bounds(3, 3, (1, 4, 7))
    A[:, 2] = 0
    assert diagnostics.spark(A).value == 1
    assert diagnostics.spark(np.hstack([np.eye(4), hadamard(4)])).value == 4


def test_spark_is_bounded_when_large():
    A = draw_matrix(100, 400)
    result = diagnostics.spark(A)
    assert (result.exact, result.value, result.upper) == (False, None, 101)
    assert "bounds" in str(result)
    A[:, 9] = A[:, 20:24].sum(1)
    assert diagnostics.spark(A).columns == (9, 20, 21, 22, 23)


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_constants_follow_their_definitions(dtype):
    A = draw_matrix(6, 8, dtype=dtype)
    gram, triples = A.conj().T @ A, list(combinations(range(8), 3))
    delta = max(np.linalg.norm(gram[np.ix_(T, T)] - np.eye(3), 2) for T in triples)
    pairs = [(S, T) for S in combinations(range(8), 2) for T in triples if not {*S} & {*T}]
    theta = max(np.linalg.norm(gram[np.ix_(S, T)], 2) for S, T in pairs)
    assert diagnostics.restricted_isometry(A, 3).value == pytest.approx(delta)
    assert diagnostics.restricted_orthogonality(A, 2, 3).value == pytest.approx(theta)
    pairwise = diagnostics.restricted_isometry(A, 2, normalise=True).value
    assert pairwise == pytest.approx(diagnostics.mutual_coherence(A))


@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 3), st.sampled_from([5, 30]))
def test_bounds_contain_the_exact_constants(seed, first, second, m):
    A = draw_matrix(m, 9, seed, complex if seed % 2 else float)

    def compute_constants():
        theta = diagnostics.restricted_orthogonality(A, first, second)
        return diagnostics.restricted_isometry(A, first), theta

    exact = compute_constants()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isometry, "MAX_SEARCH_COST", 0)
        for truth, bounds in zip(exact, compute_constants(), strict=True):
            assert bounds.lower - 1e-12 <= truth.value <= bounds.upper + 1e-12


def test_the_recovery_conditions_hold_fail_or_stay_undecided():
    incoherent = np.hstack([np.eye(256), hadamard(256) / 16])
    result = diagnostics.recovery_conditions(incoherent, 2)
    assert (result.noiseless.holds, result.noisy.holds) == (True, True)
    result = diagnostics.recovery_conditions(draw_matrix(50, 200), 10)
    assert (result.noiseless.holds, result.noisy.holds) == (False, False)
    assert isometry.Condition(diagnostics.Bounds(0.3, 2), 1).holds is None


def test_compressibility_finds_a_power_law():
    coefficients = 3 * np.random.default_rng(0).permutation(np.arange(1, 513) ** -1.5)
    result = diagnostics.compressibility(operators.DCT(512) @ coefficients, "dct")
    assert (result.decay, result.radius) == pytest.approx((1.5, 3))
    assert result.errors[result.terms(0.1)] <= 0.1 < result.errors[result.terms(0.1) - 1]
    assert diagnostics.compressibility(np.eye(40)[3]).terms(0) == 1


def test_incoherence_and_condition_number():
    X = synthetic.low_rank((60, 40), 3, condition=20, coherence=9)
    for matrix in X, X.to_dense():
        assert diagnostics.condition_number(matrix) == pytest.approx(20)
        assert diagnostics.incoherence(matrix) == pytest.approx((3, 3), rel=0.1)
    assert diagnostics.incoherence(np.outer(np.ones(9), np.eye(4)[0])) == pytest.approx((1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: diagnostics.restricted_isometry(np.eye(3), 4), "3 columns"),
        (lambda: diagnostics.restricted_isometry(np.eye(3), 0), "positive integer"),
        (lambda: diagnostics.spark(np.full((2, 2), np.nan)), "NaN"),
        (lambda: diagnostics.spark(operators.Hadamard(1 << 16, 1 << 14)), "at most"),
        (lambda: diagnostics.condition_number(np.ones((4, 4)), 2), "rank 1"),
        (lambda: diagnostics.compressibility(np.zeros(4)), "not all zero"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
