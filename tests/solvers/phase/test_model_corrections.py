"""Measurements that contradict the declared model, and operators with local minima."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from altmin import phase_retrieval
from altmin.core.errors import InterruptedWarning
from altmin.metrics import phase_error
from altmin.operators import CodedDiffraction, octanary_masks
from altmin.solvers.phase import solver
from benchmarks.structured import generators as gen
from benchmarks.structured import phase as families

pytestmark = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


@pytest.fixture
def medium():
    rng = np.random.default_rng(0)
    A, x = gen.draw_complex(rng, (300, 24)), gen.draw_complex(rng, 24)
    return A, x, np.abs(A @ x)


@pytest.mark.parametrize(
    ("distort", "squared", "description"),
    [
        (lambda y: y**2, False, "squared=True"),
        (lambda y: y, True, "squared=False"),
        (lambda y: y + 1.5, False, "offset of 1.5 "),
        (lambda y: y**2 + 7, True, "offset of 7 "),
        (lambda y: y**2 - 3, True, "offset of -3 "),
        (lambda y: y**2 + 7, False, "(squared=True), and an offset of 7 "),
        (lambda y: np.minimum(y, np.sort(y)[-40]), False, "40 saturated"),
        (lambda y: y * (np.arange(300) % 15 > 0), False, "20 zero"),
    ],
)
def test_model_is_corrected_and_reported(medium, distort, squared, description):
    A, x, y = medium
    result = phase_retrieval(A, distort(y), squared=squared, truth=x)
    assert phase_error(result.estimate, x) < 1e-7
    assert result.verdict == "exact"
    assert description in result.reason
    assert result.history.error[-1] < 1e-7


def test_each_signal_of_a_batch_has_its_own_offset(medium):
    A, x, y = medium
    result = phase_retrieval(A, np.array([y**2 + 5, 4 * y**2 + 40]), squared=True)
    truth = np.array([x, 2 * x])
    np.testing.assert_allclose(result.aligned(truth), truth, atol=1e-6)


def test_complex_signal_is_recovered_unless_declared_real(medium):
    A, x, _ = medium
    patterns = (A.real > 0).astype(float)
    result = phase_retrieval(patterns, np.abs(patterns @ x))
    assert phase_error(result.estimate, x, conjugate=True) < 1e-7
    assert "real=False" in result.reason
    assert phase_retrieval(patterns, np.abs(patterns @ x), real=True).estimate.dtype == float


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
@pytest.mark.parametrize("is_real", [False, True])
def test_correct_model_is_kept(medium, noise, is_real):
    A, x = (values.real if is_real else values for values in medium[:2])
    y = np.abs(gen.add_noise(np.random.default_rng(1), A @ x, noise, noise))
    result = phase_retrieval(A, y)
    assert "contradicted" not in result.reason
    assert 0.5 < result.error_estimate / phase_error(result.estimate, x) < 2


def test_gradual_saturation_is_named_and_estimated(medium):
    A, x, y = medium
    result = phase_retrieval(A, 80 * np.tanh(y**2 / 80), squared=True)
    assert "saturation" in result.reason
    assert 0.5 < result.error_estimate / phase_error(result.estimate, x) < 2


def test_blur_is_not_subtracted_as_an_offset():
    rng = np.random.default_rng(0)
    A, x = CodedDiffraction(octanary_masks((8, 12, 12), rng)), gen.draw_complex(rng, (12, 12))
    y = gaussian_filter(np.abs(A @ x) ** 2, (0, 0.4, 0.4), mode="wrap")
    result = phase_retrieval(A, y, squared=True)
    assert "contradicted" not in result.reason
    assert 0.5 < result.error_estimate / phase_error(result.estimate, x) < 2


def test_phase_object_is_recovered_from_fresnel_distances():
    x = np.exp(0.55j * gen.draw_smooth(np.random.default_rng(6), (32, 32), (2, 0)))
    A = families.make_fresnel_operator(32, np.array([0, 3, 8, 19]))
    result = phase_retrieval(A, np.abs(A @ x))
    assert phase_error(result.estimate, x) < 1e-6
    assert result.verdict == "exact"


def test_zero_start_is_the_default_start(medium):
    A, x, y = medium
    expected = phase_retrieval(A, y).estimate
    np.testing.assert_array_equal(phase_retrieval(A, y, start=0 * x).estimate, expected)


def test_interrupted_model_test_returns_the_first_fit(medium, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(solver, "correct_model", raise_interrupt)
    with pytest.warns(InterruptedWarning):
        result = phase_retrieval(medium[0], medium[2] ** 2)
    assert result.interrupted
    assert result.verdict == "unreliable"
    assert result.estimate.any()


@pytest.mark.parametrize("seed", range(24))
def test_degenerate_inputs_give_finite_answers_and_no_false_exact(seed):
    rng = np.random.default_rng(seed)
    A = rng.integers(seed % 2 - 1, 2, (rng.integers(8, 60), rng.integers(1, 4))).astype(float)
    A[0] = 1
    y = [np.ones(len(A)), rng.integers(0, 3, len(A)), np.eye(len(A))[0]][seed % 3]
    squared = seed % 4 > 1
    result = phase_retrieval(A, [y, 0 * y] if seed % 5 == 0 else y, squared=squared)
    assert np.isfinite(result.estimate).all()
    if result.verdict == "exact":
        predicted = np.abs(A @ np.atleast_2d(result.estimate)[0]) ** (1 + squared)
        np.testing.assert_allclose(predicted, y, atol=1e-6)
