import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import subspace_angles

from altmin import InputError, LowRank, metrics, synthetic
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import draw_gaussian

sizes, seeds = st.integers(3, 12), st.integers(0, 10**6)
dtypes = st.sampled_from([float, complex])


@given(sizes, sizes, seeds, dtypes)
def test_low_rank_agrees_with_its_dense_matrix(n, q, seed, dtype):
    rng = np.random.default_rng(seed)
    matrix = LowRank(draw_gaussian(rng, (n, 3), dtype), draw_gaussian(rng, (q, 3), dtype))
    dense = matrix.left @ matrix.right.T
    U, s, Vh = np.linalg.svd(dense)
    assert_allclose(matrix.at(np.arange(n)[:, None], np.arange(q)), dense)
    assert_allclose(matrix.singular_values(), s[:3])
    assert_allclose(matrix.truncated(2).to_dense(), (U[:, :2] * s[:2]) @ Vh[:2], atol=1e-9)
    assert_allclose((matrix - 2 * matrix).to_dense(), -dense)
    assert_allclose(np.ones(n) @ matrix, dense.sum(0))


def test_distance_between_huge_matrices_stays_thin():
    truth = synthetic.low_rank((200_000, 200_000), 2)
    assert metrics.relative_error(truth * (1 + 1e-11), truth) == pytest.approx(1e-11, rel=0.01)


@given(seeds, dtypes)
def test_subspace_distances_are_the_sines_of_the_principal_angles(seed, dtype):
    U, V = draw_gaussian(np.random.default_rng(seed), (2, 9, 3), dtype)
    sines = np.sin(subspace_angles(U, V))
    assert metrics.subspace_distance(U, V) == pytest.approx(sines.max())
    assert metrics.subspace_distance(U, V, "frobenius") == pytest.approx(np.linalg.norm(sines))


@given(seeds)
def test_phase_distance_is_the_least_over_all_phases(seed):
    x, y = draw_gaussian(np.random.default_rng(seed), (2, 4, 6), complex)
    turns = np.exp(2j * np.pi * np.linspace(0, 1, 4000))[:, None, None]
    least = np.linalg.norm(turns * x - y, axis=2).min(0)
    assert metrics.phase_distance(x[0], y[0]) == pytest.approx(least[0], rel=1e-4)
    assert metrics.summed_phase_distance(x, y) == pytest.approx(np.linalg.norm(least), rel=1e-4)


@pytest.mark.parametrize("coherence", [1.5, 4, 12])
def test_planted_matrix_has_its_condition_and_coherence(coherence):
    U, s, _ = synthetic.low_rank((120, 90), 3, condition=50, coherence=coherence).svd()
    assert s[0] / s[-1] == pytest.approx(50)
    assert 120 / 3 * (U**2).sum(1).max() == pytest.approx(coherence, rel=0.05)


def test_planted_sample_has_its_count_floor_and_noise():
    observed, truth = synthetic.completion((300, 200), 4, oversampling=1.5, noise=0.1)
    assert observed.tocsr().nnz == 1.5 * 4 * 496
    assert min(np.bincount(side).min() for side in observed.coords) >= 4
    assert np.std(observed.data - truth.at(*observed.coords)) == pytest.approx(0.1, rel=0.1)


def test_factors_of_unequal_width_are_refused():
    with pytest.raises(InputError, match="same number of columns"):
        LowRank(np.ones((3, 2)), np.ones((3, 1)))


def test_threads_keep_the_order_and_pass_on_errors():
    with ThreadExecutor(3) as pool:
        assert pool.map(lambda block: block**2, range(50)) == [n**2 for n in range(50)]
        with pytest.raises(ZeroDivisionError):
            pool.map(lambda block: 1 / block, range(-5, 5))
