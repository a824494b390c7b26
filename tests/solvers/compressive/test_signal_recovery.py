import tracemalloc

import numpy as np
import pylops
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares

import altmin
from altmin import operators as ops
from altmin.core.arrays import draw_gaussian
from altmin.synthetic import compressive, low_rank


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64"])
def test_exact_data_gives_the_signals_and_their_rank(variant, dtype):
    A, y, truth = variant.generate_problem(dtype=dtype)
    A.flags.writeable = y.flags.writeable = False
    result = variant.solve(A, y)
    assert (result.verdict, result.rank, result.estimate.dtype) == ("exact", 3, dtype)
    assert variant.compute_error(result.estimate, truth) < 1e-8 + 100 * np.finfo(dtype).eps
    assert np.allclose(result.basis.conj().T @ result.basis, np.eye(3), atol=1e-5)


@pytest.mark.parametrize(("phaseless", "m"), [(False, 8), (True, 14)])
def test_recovery_close_to_the_counting_limit(phaseless, m):
    A, y, _ = compressive((100, 100 - 50 * phaseless), 3, m, phaseless=phaseless)
    solve = altmin.low_rank_phase_retrieval if phaseless else altmin.compressive_pca
    assert solve(A, y, 3).verdict == "exact"


def test_weak_components_are_found(variant):
    A, y, truth = variant.generate_problem(condition=1000)
    result = variant.solve(A, y)
    assert result.rank == 3
    assert variant.compute_error(result.estimate, truth) < 1e-8


def test_an_overestimated_rank_gives_exact_recovery(variant):
    A, y, truth = variant.generate_problem()
    result = variant.solve(A, y, 5)
    assert (result.verdict, result.rank) == ("exact", 5)
    assert variant.compute_error(result.estimate, truth) < 1e-8


def test_real_signals_from_complex_measurements(variant):
    A, truth = variant.generate_problem(dtype=complex).A, low_rank((80, 40), 3)
    result = variant.solve(A, variant.compute_measurements(A, truth), real=True)
    assert result.estimate.dtype == float
    assert variant.compute_error(result.estimate, truth) < 1e-8


@settings(max_examples=8)
@given(st.integers(-9, 9), st.integers(-9, 9), st.integers(0, 99))
def test_the_estimate_is_scale_equivariant(power_A, power_y, seed):
    A, y, _ = compressive((40, 20), 2, 12, noise=0.02, rng=seed)
    unscaled = altmin.compressive_pca(A, y)
    scaled = altmin.compressive_pca(A * 10.0**power_A, y * 10.0**power_y)
    rescaled = scaled.estimate * 10.0 ** (power_A - power_y)
    assert altmin.metrics.relative_error(rescaled, unscaled.estimate) < 1e-6
    assert scaled.noise_level == pytest.approx(unscaled.noise_level * 10.0**power_y)


def test_a_noisy_fit_is_as_good_as_scipy_started_at_the_truth(variant):
    A, y, truth = compressive((30, 12), 2, 16, phaseless=variant.phaseless, noise=0.01)

    def build_signals(x):
        return x[:60].reshape(30, 2) @ x[60:].reshape(12, 2).T

    def compute_residual(x):
        z = np.einsum("kmn,kn->km", A, build_signals(x))
        return ((np.abs(z) if variant.phaseless else z) - y).ravel()

    optimum = build_signals(
        least_squares(compute_residual, np.append(truth.left, truth.right), method="lm").x
    )
    assert variant.compute_error(variant.solve(A, y).estimate, truth) < 1.2 * variant.compute_error(
        optimum, truth
    )


def test_signals_of_unequal_or_zero_energy_are_recovered(variant):
    A, _, truth = variant.generate_problem()
    scales = np.geomspace(1e-6, 1e6, 80)[:, None] * (np.arange(80) % 7 > 0)[:, None]
    result = variant.solve(A, variant.compute_measurements(A, truth.to_dense() * scales))
    estimate, is_nonzero = result.estimate.to_dense(), scales[:, 0] > 0
    assert result.verdict == "exact"
    assert not estimate[~is_nonzero].any()
    assert (
        variant.compute_error(
            estimate[is_nonzero] / scales[is_nonzero], truth.to_dense()[is_nonzero]
        )
        < 1e-8
    )


STACKS = {
    "ragged": lambda A, rng: [matrix[: len(matrix) - k % 4] for k, matrix in enumerate(A)],
    "sparse": lambda A, rng: [sp.csr_array(matrix * (abs(matrix) > 1)) for matrix in A],
    "pylops": lambda A, rng: [pylops.MatrixMult(matrix) for matrix in A],
    "seeded": lambda A, rng: ops.GaussianStack(A.shape, seed=1),
    "coded": lambda A, rng: ops.CodedDiffractionStack(ops.octanary_masks((30, 2, 4, 5))),
    "composed": lambda A, rng: ops.as_stack(A) @ ops.DCT((4, 5)),
    "one tall matrix": lambda A, rng: rng.standard_normal((120, 20)),
}


@pytest.mark.parametrize("name", STACKS)
def test_every_operator_type(variant, name):
    rng, truth = np.random.default_rng(0), low_rank((30, 20), 2)
    A = STACKS[name](rng.standard_normal((30, variant.m, 20)), rng)
    y = variant.compute_measurements(A, truth)
    if name == "ragged":
        y = [row[: len(matrix)] for row, matrix in zip(y, A, strict=True)]
    result = variant.solve(A, y, 2)
    assert result.verdict == "exact"
    assert variant.compute_error(result.estimate, truth) < 1e-8


def test_masked_fourier_frames(linear):
    truth = low_rank((50, 48), 2, dtype=complex)
    A = ops.MaskedFourierStack(np.random.default_rng(0).random((50, 6, 8)) < 0.3)
    assert (
        linear.compute_error(linear.solve(A, linear.compute_measurements(A, truth)).estimate, truth)
        < 1e-8
    )


def test_a_mapped_file_is_streamed(tmp_path):
    A, y, truth = compressive((100, 400), 1, 20)
    np.save(tmp_path / "A.npy", A)
    mapped = np.load(tmp_path / "A.npy", mmap_mode="r")
    tracemalloc.start()
    result = altmin.compressive_pca(mapped, y, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert altmin.metrics.relative_error(result.estimate, truth) < 1e-8
    assert peak < A.nbytes / 3


def test_masked_measurements_are_ignored(variant):
    A, y, truth = variant.generate_problem()
    y[::3, 2] = np.nan
    assert variant.compute_error(variant.solve(A, np.ma.masked_invalid(y)).estimate, truth) < 1e-8


def test_encode_recovers_new_signals_from_a_few_measurements(variant):
    A, y, truth = variant.generate_problem(dtype=complex)
    result, rng = variant.solve(A, y), np.random.default_rng(1)
    new_signals = draw_gaussian(rng, (20, 3), complex) @ truth.right.T
    A = draw_gaussian(rng, (20, 14 if variant.phaseless else 3, 40), complex)
    y = variant.compute_measurements(A, new_signals)
    assert variant.compute_error(result.encode(A, y), new_signals) < 1e-6
    assert variant.compute_error(result.encode(A[0], y[0])[None], new_signals[:1]) < 1e-6
    with pytest.warns(altmin.UnreliableWarning, match="too few"):
        result.encode(A[:, :2], y[:, :2])
    with pytest.raises(altmin.InputError, match="the signals have 40"):
        result.encode(A[..., :9], y)


def test_the_common_keywords(variant):
    A, y, truth = variant.generate_problem()
    states = []
    result = variant.solve(A, y, truth=truth, callback=states.append)
    assert len(states) == result.iterations
    assert result.history.error[-1] < 1e-8 < result.history.error[0]
    assert variant.compute_error(states[-1].estimate, truth) < 1e-8
    assert variant.solve(A, y, start=result).iterations <= 3
    assert variant.solve(A, y, tol=1e-4).iterations < result.iterations


def test_workers_do_not_change_the_estimate():
    A, y, _ = compressive((60, 600), 1, 40)
    serial, parallel = (altmin.compressive_pca(A, y, 1, workers=count) for count in (1, 2))
    assert np.array_equal(serial.estimate, parallel.estimate)


def test_real_video_from_five_percent_of_the_measurements(data_directory, linear):
    frames = np.load(data_directory / "video/highway.npz")["frames"][::4, ::6, ::8].astype(float)
    A = np.random.default_rng(0).standard_normal((100, 20, 20, 20))
    result = linear.solve(A, linear.compute_measurements(A, frames))
    assert result.verdict == "approximate"
    assert linear.compute_error(result.estimate, frames.reshape(100, -1)) < 0.3
