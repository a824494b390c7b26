import array_api_strict as xp
import numpy as np
import pytest

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import draw_gaussian
from altmin.solvers.compressive.kernels import fit_signals
from altmin.solvers.compressive.scaling import normalize_signals

RNG = np.random.default_rng(0)


def build_ragged_problem(phaseless, matrix_dtype, basis_dtype, real=False):
    """Return ragged signals, a basis and starts, of sizes that no tile or SIMD width divides."""
    A = [draw_gaussian(RNG, (m, 21), matrix_dtype) for m in (13, 9, 0, 14, 2, 11)]
    y = [draw_gaussian(RNG, (len(matrix),), basis_dtype) for matrix in A]
    y = [np.abs(row) for row in y] if phaseless else y
    signals = normalize_signals(A, y, phaseless, real, None, ThreadExecutor(1), RNG).signals
    starts = signals.draw_initial_coefficients(draw_gaussian(RNG, (6, 5), signals.dtype), 2, RNG)
    return signals, draw_gaussian(RNG, (21, 5), signals.dtype) / 10, starts


@pytest.mark.parametrize(
    "case",
    [
        (False, float, float),
        (True, float, float),
        (False, float, complex),
        (False, complex, complex, True),
        (True, complex, complex),
    ],
)
def test_the_fused_kernel_matches_the_reference(case):
    signals, basis, starts = build_ragged_problem(*case)

    def compute_outputs():
        fits, gradient = signals.fit(basis, 0.05, starts)
        return *fits, gradient, signals.apply_spectral_matrix(basis, signals.y, signals.gains)

    reference = compute_outputs()
    assert not signals.passes.is_compiled
    signals.passes.estimated_work = np.inf
    for actual, expected in zip(compute_outputs(), reference, strict=True):
        assert np.allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("dtype", [float, complex])
def test_the_gradient_matches_finite_differences(dtype):
    signals, basis, starts = build_ragged_problem(False, dtype, dtype)
    step = 1e-6 * draw_gaussian(RNG, basis.shape, dtype)
    forward_loss, backward_loss = (
        signals.fit(basis + offset, 0.05, starts)[0].loss.sum() for offset in (step, -step)
    )
    gradient = np.vdot(signals.fit(basis, 0.05, starts)[1], step).real
    assert forward_loss - backward_loss == pytest.approx(4 * gradient, rel=1e-5)


@pytest.mark.parametrize("start_count", [0, 2])
def test_the_reference_needs_only_the_array_api(start_count):
    W, y, starts = (
        draw_gaussian(RNG, shape, complex) for shape in ((4, 9, 2), (4, 9), (4, start_count, 2))
    )
    fits, gradient = fit_signals(xp.asarray(W), xp.asarray(y), 0.1, xp.asarray(starts), False)
    expected = fit_signals(W, y, 0.1, starts, False)
    assert np.allclose(np.from_dlpack(fits.loss), expected[0].loss)
    assert np.allclose(np.from_dlpack(gradient), expected[1])
