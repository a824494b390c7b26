from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import least_squares
from scipy.sparse.linalg import aslinearoperator

import altmin
from altmin import phase_retrieval
from altmin.core.arrays import draw_gaussian
from altmin.metrics import phase_error, relative_error
from altmin.operators import CodedDiffraction, octanary_masks
from altmin.synthetic import magnitudes


def assert_exact(result, truth, error=1e-8):
    assert result.verdict == "exact"
    assert relative_error(result.aligned(truth), truth) < error


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32, np.complex64])
def test_preserves_dtype_and_inputs(dtype):
    A, y, x = magnitudes(40, 200, dtype=dtype)
    A.flags.writeable = y.flags.writeable = False
    result = phase_retrieval(A, y)
    assert result.estimate.dtype == dtype
    assert result.converged
    assert_exact(result, x, 1e-8 if y.dtype == float else 1e-5)


@pytest.mark.parametrize(("dtype", "ratio"), [(complex, 2.4), (float, 1.4)])
def test_recovers_near_the_threshold(dtype, ratio):
    A, y, x = magnitudes(128, int(128 * ratio), dtype=dtype)
    assert_exact(phase_retrieval(A, y), x)


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@given(st.integers(1, 12), st.floats(0.5, 5), st.sampled_from([float, complex]), st.integers(0, 99))
def test_exact_verdict_implies_recovery(n, ratio, dtype, seed):
    A, y, x = magnitudes(n, int(n * ratio) + 1, dtype=dtype, rng=seed)
    result = phase_retrieval(A, y)
    assert result.verdict != "exact" or phase_error(result.estimate, x) < 1e-8
    assert result.verdict == "exact" or len(y) < 4 * n


@pytest.mark.parametrize(("A_scale", "y_scale"), [(1e-6, 1), (1, 1e6), (1e60, 1e-60)])
def test_is_scale_equivariant(A_scale, y_scale):
    A, y, _ = magnitudes(30, 150, noise=0.02, dtype=complex)
    baseline, scaled = phase_retrieval(A, y), phase_retrieval(A * A_scale, y * y_scale)
    assert relative_error(scaled.estimate * A_scale / y_scale, baseline.estimate) < 1e-4
    assert scaled.noise_level == pytest.approx(baseline.noise_level * y_scale, rel=1e-3)


def make_ill_conditioned_matrix(rng):
    return draw_gaussian(rng, (260, 64), complex) * np.logspace(0, -4, 64) @ np.fft.fft(np.eye(64))


def make_windowed_fourier_matrix(rng):
    block = np.pad(np.fft.fft(np.eye(16))[:, :8] * np.hanning(10)[1:-1], [(0, 0), (0, 24)])
    return np.vstack([np.roll(block, shift, 1) for shift in range(0, 32, 2)])


MATRICES = {
    "ill-conditioned": make_ill_conditioned_matrix,
    "windowed": make_windowed_fourier_matrix,
    "binary": lambda rng: rng.integers(0, 2, (200, 64)),
    "positive": lambda rng: rng.random((200, 64)),
    "uneven rows": lambda rng: (
        draw_gaussian(rng, (260, 64), complex) * rng.lognormal(0, 1.5, (260, 1))
    ),
    "sparse": lambda rng: sp.csr_array(
        draw_gaussian(rng, (400, 64)) * (rng.random((400, 64)) < 0.1)
    ),
    "operator": lambda rng: aslinearoperator(draw_gaussian(rng, (260, 64), complex)),
}


@pytest.mark.parametrize("kind", MATRICES)
def test_recovers_with_non_gaussian_matrices(kind):
    rng = np.random.default_rng(1)
    A = MATRICES[kind](rng)
    x = draw_gaussian(rng, A.shape[1:], np.result_type(A.dtype, float))
    assert_exact(phase_retrieval(A, abs(A @ x)), x, 1e-7)


def test_real_keyword_overrides_matrix_dtype():
    A, _, x = magnitudes(40, 200, dtype=complex)
    real = phase_retrieval(A[:90], abs(A[:90] @ x.real), real=True)
    assert real.estimate.dtype == float
    assert_exact(real, x.real)
    conjugate_result = phase_retrieval(A.real, abs(A.real @ x), real=False)
    assert "conjugate" in conjugate_result.ambiguity
    assert_exact(conjugate_result, x)


def test_support_and_sign_constrain_any_matrix():
    A, _, x = magnitudes(80, 100, 30)
    assert_exact(phase_retrieval(A, abs(A @ x), support=x != 0), x)
    A, _, x = magnitudes(60, 120, 50)
    result = phase_retrieval(A, abs(A @ abs(x)), nonnegative=True)
    assert result.estimate.min() >= 0
    assert relative_error(result.estimate, abs(x)) < 1e-8


def test_coded_diffraction_with_missing_measurements():
    rng = np.random.default_rng(0)
    A, x = CodedDiffraction(octanary_masks((6, 24, 20))), draw_gaussian(rng, (24, 20), complex)
    y = abs(A @ x) ** 2
    y[y > np.quantile(y, 0.95)] = np.nan
    assert_exact(phase_retrieval(A, y, squared=True), x)


def test_a_batch_has_a_verdict_for_each_signal():
    rng = np.random.default_rng(0)
    A, X = draw_gaussian(rng, (120, 20), complex), draw_gaussian(rng, (6, 20), complex)
    X[1], X[2] = 0, X[2] * 1e-9
    y = abs(X @ A.T)
    y[3] = abs(y[3] + 0.05 * rng.standard_normal(120))
    y[4, 30:], y[5] = np.nan, np.nan
    with pytest.warns(altmin.UnreliableWarning, match="2 of 6 signals"):
        result = phase_retrieval(A, y.reshape(2, 3, 120))
    expected = [["exact"] * 3, ["approximate", "unreliable", "unreliable"]]
    assert result.verdicts.tolist() == expected
    assert max(map(phase_error, result.estimate[0], X)) < 1e-8


def test_batch_is_independent_of_worker_count():
    rng = np.random.default_rng(0)
    A, X = draw_gaussian(rng, (700, 16), complex), draw_gaussian(rng, (150, 16), complex)
    serial, parallel = (phase_retrieval(A, abs(X @ A.T), workers=count) for count in (1, 3))
    assert_exact(parallel, X)
    assert relative_error(parallel.estimate, serial.estimate) < 1e-10


def test_calibrates_a_measured_fibre(data_directory):
    matrix = np.load(data_directory / "imaging/fibre_tm.npz")["tm"][0].astype(complex)
    patterns = draw_gaussian(np.random.default_rng(0), (550, 110), complex)
    assert_exact(phase_retrieval(patterns, abs(matrix @ patterns.T)), matrix)


@pytest.mark.parametrize("dtype", [float, complex])
def test_noisy_error_matches_oracle_fit(dtype):
    A, y, x = magnitudes(40, 160, noise=0.01, dtype=dtype)
    oracle = least_squares(lambda v: abs(A @ v.view(dtype)) - y, x.view(float), max_nfev=15)
    result = phase_retrieval(A, y)
    error = phase_error(result.estimate, x)
    assert result.verdict == "approximate"
    assert error < 1.1 * phase_error(oracle.x.view(dtype), x)
    assert 0.5 < result.error_estimate / error < 2
    assert result.noise_level == pytest.approx(0.01 * np.mean(y**2) ** 0.5, rel=0.25)


@pytest.mark.parametrize("model", ["gaussian", "poisson"])
def test_estimates_intensity_noise_model(model):
    A, y, x = magnitudes(64, 900, dtype=complex)
    rng = np.random.default_rng(0)
    measured = rng.poisson(y**2) if model == "poisson" else y**2 + 8 * rng.standard_normal(900)
    result = phase_retrieval(A, measured, squared=True)
    error = phase_error(result.estimate, x)
    assert result.noise_model == model
    assert 0.5 < result.error_estimate / error < 2
    assert error < 1.02 * phase_error(phase_retrieval(A, measured.clip(0) ** 0.5).estimate, x)


def test_poisson_model_reduces_error_at_low_counts():
    A, y, x = magnitudes(32, 3000, dtype=complex)
    counts, x = np.random.default_rng(0).poisson(y**2 / 16), x / 4
    result = phase_retrieval(A, counts, noise="poisson")
    baseline = phase_retrieval(A, counts**0.5)
    assert phase_error(result.estimate, x) < 0.8 * phase_error(baseline.estimate, x)


DENSE_METHODS = [
    m for m in altmin.methods(phase_retrieval) if m not in ("copram", "sparse_altmin_phase")
]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("method", DENSE_METHODS)
def test_reference_methods(method, dtype):
    A, y, x = magnitudes(10, 150, dtype=dtype)
    y[3] = np.nan
    result = phase_retrieval(A, y, method=method)
    assert result.method == method
    assert_exact(result, x)


def test_error_estimate_refers_to_reference_method_estimate():
    A, _, _ = magnitudes(20, 200)
    X = draw_gaussian(np.random.default_rng(1), (3, 20))
    small_step_method = partial(
        altmin.methods(phase_retrieval)["reshaped_wirtinger_flow"], step=0.3
    )
    result = phase_retrieval(A, abs(X @ A.T), method=small_step_method, tol=1e-3, truth=X)
    assert result.verdict == "approximate"
    assert result.error_estimate == pytest.approx(result.history.error[-1], rel=0.1)


def test_common_keywords():
    A, y, x = magnitudes(50, 250, dtype=complex)
    states = []
    result = phase_retrieval(A, y, callback=states.append, truth=x)
    assert len(states) == result.iterations
    assert result.history.error[-1] < 1e-8 < phase_error(states[0].estimate, x)
    coarse_result = phase_retrieval(A, y, tol=1e-2)
    assert coarse_result.iterations < result.iterations
    assert 0.5 < coarse_result.error_estimate / phase_error(coarse_result.estimate, x) < 2
    warm_started = phase_retrieval(A, y, start=x)
    assert warm_started.iterations < 4
    assert relative_error(warm_started.estimate, x) < 1e-8
    with pytest.warns(altmin.UnreliableWarning, match="stopped"):
        assert phase_retrieval(A, y, max_iter=2).iterations == 2


def test_an_interrupted_run_returns_its_iterate():
    def raise_interrupt(state):
        if state.iteration == 8:
            raise KeyboardInterrupt

    A, y, x = magnitudes(50, 400, dtype=complex)
    with (
        pytest.warns(altmin.UnreliableWarning, match="stopped"),
        pytest.warns(altmin.InterruptedWarning),
    ):
        result = phase_retrieval(A, y, callback=raise_interrupt)
    assert result.interrupted
    assert phase_error(result.estimate, x) < 0.3


def test_corrects_sign_of_near_zero_measurement():
    A, y, x = magnitudes(200, 280, rng=109)
    assert_exact(phase_retrieval(A, y), x)
