import array_api_strict as xp
import numpy as np
import pytest

from altmin.core.arrays import draw_gaussian
from altmin.core.magnitude_model import apply_phases, apply_smoothed_phases, compute_smoothed_loss
from altmin.core.spectral_weights import compute_spectral_weights, truncate_measurements
from altmin.linalg.lanczos import compute_top_eigenpairs
from altmin.metrics import subspace_distance


@pytest.mark.parametrize("dtype", [float, complex])
def test_weighted_matrix_points_to_the_signal(dtype):
    rng = np.random.default_rng(0)
    A, x = draw_gaussian(rng, (800, 40), dtype), draw_gaussian(rng, (40, 1), dtype)
    matrix = A.conj().T @ (compute_spectral_weights(np.abs(A @ x).T).T * A)
    values, vectors = compute_top_eigenpairs(
        lambda V: matrix @ V, draw_gaussian(rng, (40, 2), dtype), max_iter=12
    )
    assert values[0] == pytest.approx(np.linalg.eigvalsh(matrix)[-1])
    assert subspace_distance(vectors[:, :1], x) < 0.4


def test_truncation_drops_only_large_entries():
    assert truncate_measurements(np.array([1.0, -3.0, 3.1]), 1.0).tolist() == [1.0, -3.0, 0.0]


@pytest.mark.parametrize("dtype", [float, complex])
def test_soft_phases_give_the_gradient_and_harden(dtype):
    rng = np.random.default_rng(1)
    z, step, y = (
        draw_gaussian(rng, (9,), dtype),
        1e-6 * draw_gaussian(rng, (9,), dtype),
        rng.random(9),
    )
    rise = compute_smoothed_loss(z + step, y, 0.3) - compute_smoothed_loss(z - step, y, 0.3)
    slope = 4 * ((z - apply_smoothed_phases(z, y, 0.3)).conj() * step).real
    assert rise == pytest.approx(slope, rel=1e-6)
    hard = apply_phases(xp.asarray(z), xp.asarray(y))
    assert apply_smoothed_phases(z, y, 1e-12) == pytest.approx(np.from_dlpack(hard))
