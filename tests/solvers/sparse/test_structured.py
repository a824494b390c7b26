"""Verdicts for coherent columns, structured rows and noise that is not white."""

import numpy as np
import pytest
from scipy.fft import dct
from scipy.linalg import dft, toeplitz
from scipy.signal import lfilter

from altmin import correct_errors, sparse_recovery
from altmin.core.arrays import draw_gaussian
from altmin.metrics import relative_error
from altmin.solvers.sparse.noise_model import NoiseModel
from altmin.solvers.sparse.support_search import SupportPrior, SupportSearch

pytestmark = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")

SPIKES_AND_STEPS = np.hstack([np.eye(32), np.tri(32)])


def make_spikes(size, indices, values):
    x = np.zeros(size)
    x[indices] = values
    return x


def make_blur(size, width):
    return toeplitz(np.exp(-0.5 * (np.arange(size) / width) ** 2))


def compute_estimate_ratio(result, truth):
    return result.error_estimate / relative_error(result.estimate, truth)


@pytest.mark.parametrize("method", ["auto", "omp"])
def test_a_comb_of_spikes_equals_a_comb_of_sinusoids(method):
    A = np.hstack([np.eye(64), dft(64, "sqrtn")])
    result = sparse_recovery(A, A @ make_spikes(128, np.arange(0, 64, 8), 1), method=method)
    assert result.verdict == "unreliable"
    assert np.flatnonzero(result.ambiguous).tolist() == list(range(0, 128, 8))


def test_two_steps_equal_two_spikes():
    y = SPIKES_AND_STEPS @ make_spikes(64, [5, 42, 44], [0.7, 1, -1])
    result = sparse_recovery(SPIKES_AND_STEPS, y)
    assert result.verdict != "exact"
    assert np.flatnonzero(result.ambiguous).tolist() == [10, 11, 42, 44]


def test_equivalent_atoms_of_a_basis_leave_the_signal_exact():
    signal = make_spikes(32, [10, 11], 1)
    result = sparse_recovery(np.eye(32), signal, basis=SPIKES_AND_STEPS)
    assert result.verdict == "exact"
    assert np.allclose(result.estimate, signal)


def test_two_steps_replace_a_longer_run_of_spikes():
    x = make_spikes(64, [42, 45], [1, -1])
    result = sparse_recovery(SPIKES_AND_STEPS, SPIKES_AND_STEPS @ x)
    assert result.verdict == "exact"
    assert np.allclose(result.estimate, x)


@pytest.mark.parametrize("dtype", [float, complex])
def test_move_scores_equal_the_scores_of_refits(dtype):
    rng = np.random.default_rng(0)
    columns = draw_gaussian(rng, (6, 9), dtype)
    prior = SupportPrior(np.array([0, 0, 0, 1, 1, 1]), False, 4, None)
    search = SupportSearch(columns, draw_gaussian(rng, (9,), dtype), prior)
    model = search.fit_model((1, 4), 0.1)
    gains = search.score_moves(model)
    for position, column in np.argwhere(np.isfinite(gains)):
        expected = search.apply_move(model, position, column).score - model.score
        assert gains[position, column] == pytest.approx(expected, abs=1e-9)


def test_noise_gain_matches_the_covariance():
    rng = np.random.default_rng(0)
    model = NoiseModel(rng.uniform(1, 2, 7), 0.6)
    covariance = np.outer(model.stds, model.stds) * toeplitz(0.6 ** np.arange(7))
    sensitivity = rng.normal(size=(3, 7))
    expected = np.trace(sensitivity @ covariance @ sensitivity.T)
    assert model.compute_noise_gain(sensitivity) == pytest.approx(expected)
    assert np.allclose(model.whiten(model.whiten(covariance).T), np.eye(7))


@pytest.mark.parametrize("seed", range(3))
def test_deconvolution_finds_the_spikes(add_noise, seed):
    lags = np.arange(120) / 3
    A = toeplitz((1 - lags**2) * np.exp(-(lags**2) / 2))
    x = make_spikes(120, np.arange(10, 120, 17), [1, -0.6, 1.4, 0.8, -1.2, -0.7, 1.1])
    result = sparse_recovery(A, add_noise(A @ x, 0.01, seed)[0])
    assert relative_error(result.estimate, x) < 0.01
    assert 0.4 < compute_estimate_ratio(result, x) < 2.5


def test_nearly_equal_columns_count_towards_the_error(make_problem, add_noise):
    A, x = make_problem(60, 100, 5)
    A[:, np.flatnonzero(x == 0)[0]] = add_noise(A[:, np.abs(x).argmax()], 1e-4)[0]
    result = sparse_recovery(A, add_noise(A @ x, 0.02, seed=1)[0])
    assert 0.5 < compute_estimate_ratio(result, x) < 2


def test_a_kernel_of_the_wrong_width_raises_the_error_estimate(add_noise):
    x = make_spikes(100, np.arange(10, 100, 18), [1, -0.6, 1.4, 0.8, -1.2])
    result = sparse_recovery(make_blur(100, 2), add_noise(make_blur(100, 2.15) @ x, 0.005)[0])
    assert 1 / 3 < compute_estimate_ratio(result, x) < 3


def test_a_gap_in_a_compressible_signal_counts_towards_the_error(add_noise):
    times = np.linspace(0, 1, 120)
    signal = np.exp(-times) * np.cos(47 * times) + np.cos(110 * times + 1)
    A = np.delete(np.eye(120), np.arange(40, 65), axis=0)
    result = sparse_recovery(A, add_noise(A @ signal, 0.005)[0], basis="dct")
    assert 1 / 3 < compute_estimate_ratio(result, signal) < 3


def test_the_reason_names_saturation(make_problem):
    A, x = make_problem(300, 400, 5)
    y = A @ x
    assert "saturation" in sparse_recovery(A, np.clip(y, -1.2 * y.std(), 1.2 * y.std())).reason


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_burst_in_a_smooth_basis_is_removed(add_noise, noise):
    A = dct(np.eye(120), axis=1)[:, :12]
    x = np.random.default_rng(0).normal(size=12)
    is_outlier = (np.arange(120) >= 40) & (np.arange(120) < 62)
    result = correct_errors(A, add_noise(A @ x, noise)[0] + 10 * is_outlier)
    assert result.verdict == ("approximate" if noise else "exact")
    assert np.array_equal(result.outliers, is_outlier)
    assert relative_error(result.estimate, x) < 1e-9 + 3 * noise


def test_leverage_points_are_removed(add_noise):
    rng = np.random.default_rng(0)
    A = rng.normal(1, 1, (100, 6))
    x = rng.uniform(1, 2, 6)
    y = add_noise(A @ x, 0.02)[0]
    A[:18] *= 10
    assert relative_error(correct_errors(A, y).estimate, x) < 0.05


@pytest.mark.parametrize("stuck_count", [40, 55])
def test_sensors_stuck_at_zero_are_the_outliers(make_problem, add_noise, stuck_count):
    A, x = make_problem(100, 8, 8)
    is_stuck = np.arange(100) < stuck_count
    result = correct_errors(A, add_noise(A @ x, 0.02)[0] * ~is_stuck)
    assert result.verdict == "approximate"
    assert relative_error(result.estimate, x) < 0.03


def test_random_errors_on_a_zero_signal_are_the_outliers(make_problem):
    A, _ = make_problem(100, 8, 8)
    result = correct_errors(A, make_problem(1, 100, 40, seed=1)[1])
    assert np.allclose(result.estimate, 0)


def test_correlated_noise_raises_the_error_estimate():
    rng = np.random.default_rng(0)
    A = np.polynomial.legendre.legvander(np.linspace(-1, 1, 300), 7)
    x = rng.normal(size=8)
    y = A @ x + 0.03 * lfilter([1], [1, -0.9], rng.normal(size=300))
    y[::15] += 5
    result = correct_errors(A, y)
    assert 0.5 < compute_estimate_ratio(result, x) < 2
    assert "adjacent residuals" in result.reason


@pytest.mark.parametrize("seed", range(60))
def test_degenerate_inputs_give_finite_answers_and_no_false_exact(seed):
    rng = np.random.default_rng(seed)
    m, n = rng.integers(1, 13, 2)
    A = [
        np.ones((m, n)),
        np.tri(m, n),
        np.eye(m, n),
        np.resize(rng.normal(size=(2, n)), (m, n)),
        rng.integers(-1, 2, (m, n)).astype(float),
    ][seed % 5]
    x = make_spikes(n, rng.integers(n), rng.choice([0, 1, 1e-100, 1e100]))
    y = A @ x * (1 + rng.choice([0, 0.1]) * rng.normal(size=m))
    solvers = [sparse_recovery, correct_errors] if m > n and A.any() else [sparse_recovery]
    for solve in solvers:
        result = solve(A, y)
        assert np.isfinite(result.estimate).all()
        if result.verdict == "exact" and y.any() and np.array_equal(y, A @ x):
            assert relative_error(result.estimate, x) < 1e-6
