import json
from dataclasses import replace

import array_api_strict
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from typer.testing import CliRunner

from altmin import InputError, UnreliableWarning
from altmin.backends.threads import ThreadExecutor
from altmin.cli import app
from altmin.core.arrays import draw_gaussian
from altmin.imaging import Optics, fourier_ptychography, led_grid
from altmin.imaging._ptychography import problem as problem_module
from altmin.imaging._ptychography.kernels import compute_amplitude_loss
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.metrics import phase_error
from benchmarks.imaging.ptychography import (
    compute_relative_residuals,
    fit_predictor,
    load_stack,
    simulate_stack,
)

TOML = """wavelength_nm = 530
NA = 0.1
pixel_um = 6.4
magnification = 4
height_mm = 75
[leds_mm]
side = 9
pitch_mm = 4
"""


@pytest.fixture(scope="module")
def simulation():
    return simulate_stack()


@pytest.fixture(scope="module")
def default_result(simulation):
    return simulation.solve()


def test_noisy_stack_is_recovered_and_assessed(simulation, default_result):
    assert (error := simulation.compute_error(default_result)) < 0.025
    assert phase_error(default_result.naive, simulation.truth) > 0.15
    assert default_result.verdict == "approximate"
    assert 0.5 < default_result.error_estimate / error < 2
    assert default_result.noise_level == pytest.approx(0.005, rel=0.3)


def test_noiseless_rectangular_images_are_recovered():
    simulation = simulate_stack((30, 41), 7, photons=None, seed=1)
    assert simulation.compute_error(simulation.solve()) < 2e-3


def test_the_pupil_and_the_brightness_are_fitted():
    gains = np.random.default_rng(0).uniform(0.7, 1.3, 81)
    simulation = simulate_stack(gains=gains, defocus_um=70, photons=1e5, seed=2)
    result = simulation.solve()
    pupil = replace(simulation.optics, defocus_um=70).pupil((32, 32))
    assert simulation.compute_error(result) < 0.03
    assert phase_error(result.pupil, pupil) < 0.1
    assert np.corrcoef(result.brightness, gains)[0, 1] > 0.9


@pytest.mark.parametrize(("factor", "offset"), [(1.05, 0), (np.exp(0.05j), 0.5 - 0.4j)])
def test_misaligned_led_array_is_calibrated(factor, offset):
    positions = led_grid(7, 4) @ [1, 1j] * factor + offset
    simulation = simulate_stack((64, 64), 7, leds_mm=np.c_[positions.real, positions.imag], seed=3)
    result = simulation.solve()
    fitted_shifts = np.rint(result.sines[:, ::-1] * simulation.optics.steps((64, 64)))
    assert (fitted_shifts == simulation.shifts).all(1).mean() > 0.8
    assert simulation.compute_error(result) < 0.04


def test_a_series_beats_recovery_frame_by_frame():
    simulation = simulate_stack(frames=30, seed=4)
    result = simulation.solve(truth=simulation.truth)
    assert (error := simulation.compute_error(result)) < 0.3 * simulation.compute_error(
        simulation.solve(method="epry", max_iter=6)
    )
    assert error < 0.5 * simulation.compute_error(simulation.solve(rank=1))
    assert 0.4 < result.error_estimate / error < 2
    assert result.history.error[-1] == pytest.approx(error)


@pytest.mark.parametrize("method", ["epry", "alternating_projections"])
def test_reference_methods(simulation, method):
    assert simulation.compute_error(simulation.solve(method=method)) < 0.06


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_scale_and_precision(simulation, default_result, scale):
    amplitudes = (scale * np.sqrt(simulation.images)).astype(np.float32)
    original = amplitudes.copy()
    result = fourier_ptychography(amplitudes, simulation.optics, squared=False)
    assert result.estimate.dtype == np.complex64
    assert phase_error(result.estimate / scale, default_result.estimate) < 3e-3
    np.testing.assert_array_equal(amplitudes, original)


def test_warm_start_and_zero_intensity_led(simulation):
    images = simulation.images * (np.arange(81) != 30)[:, None, None]
    assert simulation.compute_error(fourier_ptychography(images, simulation.optics)) < 0.03
    assert simulation.compute_error(simulation.solve(start=simulation.truth, max_iter=3)) < 0.015


def test_images_of_different_samples_are_unreliable(simulation):
    rng = np.random.default_rng(0)
    images = [np.roll(image, rng.integers(32, size=2), (0, 1)) for image in simulation.images]
    with pytest.warns(UnreliableWarning):
        fourier_ptychography(images, simulation.optics)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_um": 6.4}, "undersampled"),
        ({"pixel_um": 1.6e-6}, "pixel_um"),
        ({"height_mm": 20}, "overlap"),
        ({"height_mm": 150}, "bright-field LEDs should be"),
        ({"leds_mm": led_grid(9, 4, "spiral")}, "bright-field LEDs should be"),
        ({"leds_mm": led_grid(9, 4, offset_mm=(30, 0))}, "No LED"),
        ({"leds_mm": led_grid(8, 4)}, "64 LEDs"),
        ({"leds_mm": [1, 2, 3]}, "a row"),
        ({"wavelength_nm": 530e-9}, "nanometres"),
        ({"na": "0.1"}, "positive number"),
    ],
)
def test_invalid_optics_raise(simulation, change, message):
    with pytest.raises(InputError, match=message):
        fourier_ptychography(simulation.images, replace(simulation.optics, **change))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"leds": np.arange(1, 82)}, "from 0"), ({"rank": 2}, "rank"), ({"pupil": [[1]]}, "shape")],
)
def test_invalid_keywords_raise(simulation, keywords, message):
    with pytest.raises(InputError, match=message):
        fourier_ptychography(simulation.images, simulation.optics, **keywords)


@pytest.mark.parametrize("order", ["rows", "columns", "snake", "spiral"])
def test_led_grid_positions_are_unique(order):
    positions = led_grid(5, 2, order)
    assert len(np.unique(positions, axis=0)) == 25
    distances = np.abs(np.diff(positions, axis=0)).sum(1)
    assert (distances == 2).all() == (order in ("snake", "spiral"))


@settings(max_examples=6)
@given(st.sampled_from([16, 32, 64]), st.sampled_from([16, 32]), st.integers(0, 99))
def test_numba_kernel_matches_reference(height, width, seed):
    rng = np.random.default_rng(seed)
    pupil_shape = 2 * rng.integers(2, [height // 2, width // 2]) + 1
    model = PtychographyModel(
        draw_gaussian(rng, (1, *(pupil_shape + 8)), np.complex64),
        np.ones((1, 1), np.complex64),
        draw_gaussian(rng, tuple(pupil_shape), np.complex64),
        rng.uniform(0.5, 2, 6).astype(np.float32),
        rng.integers(-4, 5, (6, 2)),
    )
    images = rng.random((6, height, width), np.float32)
    image_weights = rng.random(6)
    outputs = []
    for threshold in (0, np.inf):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(problem_module, "MIN_COMPILED_PIXELS", threshold)
            problem = problem_module.PtychographyProblem(
                images,
                np.zeros(6, int),
                np.arange(6),
                np.ones(pupil_shape, bool),
                model,
                ThreadExecutor(1),
                rng,
            )
        losses, gradient = problem.compute_gradient(model, image_weights)
        updated = problem.update_sequentially(model, problem.all_images)
        outputs.append([losses, *gradient, updated.basis])
    for compiled, reference in zip(*outputs, strict=True):
        np.testing.assert_allclose(compiled, reference, atol=1e-3 * np.abs(reference).max())


def test_the_reference_gives_the_gradient_on_the_array_api():
    rng = np.random.default_rng(0)
    waves, direction = draw_gaussian(rng, (2, 2, 3, 5), complex)
    arguments = rng.random((2, 6, 8)), np.array([1.0, 2.0]), np.array([0.5, 3.0])
    strict = compute_amplitude_loss(*map(array_api_strict.asarray, (waves, *arguments)))
    sums, gradient = map(np.asarray, strict)
    loss_change = (compute_amplitude_loss(waves + 1e-7 * direction, *arguments)[0] - sums)[
        :, 0
    ] @ arguments[2]
    assert loss_change == pytest.approx(2e-7 * np.vdot(gradient, direction).real, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "max_residual"), [("bloodsmear_green", 0.27), ("blood_aberration", 0.3)]
)
def test_real_stacks_predict_held_out_leds(data_directory, name, max_residual):
    images, optics = load_stack(data_directory / f"imaging/fpm_{name}.npz")
    is_held_out = np.arange(225) % 10 == 5
    predicted = fit_predictor(images, optics, np.flatnonzero(~is_held_out))()
    assert compute_relative_residuals(images[is_held_out], predicted[is_held_out])[1] < max_residual
    assert compute_relative_residuals(images[~is_held_out], predicted[~is_held_out])[0] < 0.07


def test_swapped_axes_are_detected_in_real_stack(data_directory):
    images, optics = load_stack(data_directory / "imaging/fpm_bloodsmear_green.npz")
    stored = np.load(data_directory / "imaging/fpm_bloodsmear_green.npz")
    np.testing.assert_allclose(optics.sines, -stored["k_xy"], atol=1e-9)
    np.testing.assert_allclose(led_grid(15, 4, "spiral", (0, 0.35)), optics.leds_mm, atol=1e-9)
    with pytest.raises(InputError, match="swapped"):
        fourier_ptychography(images, replace(optics, leds_mm=optics.leds_mm[:, ::-1]))


def test_cli_reads_and_writes_stacks(tmp_path, monkeypatch, simulation, default_result):
    def run_command(*arguments, code=0):
        outcome = CliRunner().invoke(
            app, ["ptychography", *arguments, "--json"], catch_exceptions=False
        )
        assert outcome.exit_code == code, outcome.output
        return json.loads(outcome.stdout)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "optics.toml").write_text(TOML)
    np.testing.assert_allclose(Optics.from_toml("optics.toml").sines, simulation.optics.sines)
    tifffile.imwrite("stack.tif", np.rint(1e4 * simulation.images).astype(np.uint16))
    savemat("stack.mat", {"stack": np.moveaxis(simulation.images, 0, -1)})
    run_command("stack.tif", "optics.toml", "-o", "a.npy", "--phase", "p.tif", "--report", "r.html")
    assert phase_error(np.load("a.npy") / 100, default_result.estimate) < 3e-3
    np.testing.assert_allclose(tifffile.imread("p.tif"), np.angle(np.load("a.npy")), atol=1e-6)
    assert "fitted pupil" in (tmp_path / "r.html").read_text("utf-8")
    assert run_command("stack.mat", "optics.toml")["misfit"] == pytest.approx(
        default_result.misfit, rel=0.01
    )
    (tmp_path / "optics.toml").write_text(TOML.replace("height_mm", "height"))
    assert "key 'height'" in run_command("stack.tif", "optics.toml", code=1)["error"]


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("max_iter", [2, 6])
def test_stopping_during_calibration_returns_the_iterate(max_iter):
    simulation = simulate_stack((48, 48), 11)
    states = []
    result = simulation.solve(max_iter=max_iter, callback=states.append)
    assert result.iterations == max_iter
    np.testing.assert_array_equal(result.estimate, states[-1].estimate)
    assert simulation.compute_error(result) < phase_error(result.naive, simulation.truth)
