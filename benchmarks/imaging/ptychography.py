"""Fourier ptychography compared with PtyLab, and series compared with frame-by-frame recovery."""

import contextlib
import io
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from altmin.imaging import Optics, fourier_ptychography, led_grid
from altmin.imaging._ptychography.model import resize_centered
from altmin.metrics import summed_phase_distance
from altmin.synthetic.microscopy import cells, led_images
from benchmarks.harness import case, get_data_path, import_peer, time_runners

STACK_NAMES = "bloodsmear_green", "blood_aberration"


def load_stack(path):
    """Return the intensities and the optics of a real stack, with an ideal pupil."""
    stored = np.load(path)
    optics = Optics(
        wavelength_nm=1e9 * float(stored["wavelength_m"]),
        na=float(stored["na"]),
        pixel_um=1e6 * float(stored["pixel_m"]),
        leds_mm=stored["led_xy_mm"],
        height_mm=float(stored["height_mm"]),
        slide_mm=1,
    )
    return stored["amplitude"].astype(np.float32) ** 2, optics


def compute_relative_residuals(images, predicted):
    """Return the overall and the mean amplitude residual, with an optimal gain for each image."""
    model, observed = (np.sqrt(x, dtype=float).reshape(len(x), -1) for x in (predicted, images))
    energies = np.vecdot(observed, observed)
    losses = energies - np.vecdot(model, observed) ** 2 / np.vecdot(model, model)
    return (losses.sum() / energies.sum()) ** 0.5, np.sqrt(losses / energies).mean()


def fit_predictor(images, optics, training_leds):
    """Fit on `training_leds`, and return a function that predicts every LED's image."""
    result = fourier_ptychography(images[training_leds], optics, leds=training_leds)
    shifts = result.sines[:, ::-1] * optics.steps(images.shape[1:])
    return partial(led_images, result.estimate, result.pupil, shifts)


def _fit_ptylab_predictor(module, images, optics, training_leds):
    """Twelve passes of qNewton, with the settings of its own set-up for Fourier ptychography."""
    sines = optics.sines[:, ::-1]
    positions = -sines / np.sqrt(1 - (sines**2).sum(1, keepdims=True))
    fields = {
        "ptychogram": images[training_leds],
        "encoder": positions[training_leds],
        "zled": 1.0,
        "NA": optics.na,
    }
    fields |= {"wavelength": optics.wavelength_nm / 1e9, "dxd": optics.pixel_um / 1e6}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        with import_peer("h5py").File(path := Path(directory, "stack.hdf5"), "w") as file:
            file.update(fields | {"magnification": 1.0, "orientation": 0})
        _, reconstruction, _, _, engine, _ = module.easyInitialize(
            path, module.Engines.qNewton, "FPM", True
        )
        engine.numIterations = 12
        engine.reconstruct()
    # PtyLab propagates to the camera by a forward transform, and centres its images.
    sample = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(reconstruction.object.squeeze().conj())))
    shifts = sines * optics.steps(images.shape[1:])
    return partial(led_images, sample, reconstruction.probe.squeeze().conj(), shifts)


def _benchmark_stack(name, use_holdout):
    images, optics = load_stack(get_data_path(f"imaging/fpm_{name}.npz"))
    test_leds = np.arange(5, len(images), 10) if use_holdout else np.arange(len(images))
    training_leds = np.setdiff1d(np.arange(len(images)), test_leds if use_holdout else [])
    runners = {"altmin": partial(fit_predictor, images, optics, training_leds)}
    if module := import_peer("PtyLab"):
        runners["PtyLab qNewton"] = partial(
            _fit_ptylab_predictor, module, images, optics, training_leds
        )
    print(f"  {name}")
    template = "residual {:.3f} overall, {:.3f} by image"
    time_runners(
        runners,
        lambda predict: template.format(
            *compute_relative_residuals(images[test_leds], predict()[test_leds])
        ),
        repeats=1,
    )


@case
def stacks():
    """Two real stacks of 225 images, 128 × 128."""
    for name in STACK_NAMES:
        _benchmark_stack(name, use_holdout=False)


@case
def held_out_leds():
    """The two real stacks, with every tenth LED held out for scoring."""
    for name in STACK_NAMES:
        _benchmark_stack(name, use_holdout=True)


@dataclass
class Simulation:
    images: np.ndarray
    optics: Optics
    leds: np.ndarray
    truth: np.ndarray
    """The sample, without the frequencies that no LED covers."""
    shifts: np.ndarray

    def solve(self, **keywords):
        return fourier_ptychography(self.images, self.optics, leds=self.leds, **keywords)

    def compute_error(self, result):
        frames = (x.reshape(-1, *x.shape[-2:]) for x in (result.estimate, self.truth))
        return summed_phase_distance(*frames) / float(np.linalg.norm(self.truth))


def simulate_stack(
    shape=(32, 32), side=9, frames=None, photons=1e4, seed=0, gains=1.0, **overrides
):
    """Simulate cells under a square LED array. `overrides` sets fields of the true optics."""
    rng = np.random.default_rng(seed)
    count = side**2
    optics = Optics(
        wavelength_nm=530, na=0.1, pixel_um=1.6, leds_mm=led_grid(side, 4), height_mm=75
    )
    true_optics = replace(optics, **overrides)
    pupil = true_optics.pupil(shape)
    shifts = np.rint(true_optics.sines[:, ::-1] * true_optics.steps(shape)).astype(int)
    estimate_shape = tuple(optics.upsampling * length for length in shape)
    sample = cells(estimate_shape, frames, rng)
    leds = np.arange(count)
    if frames:
        leds = np.array([rng.permutation(count)[: count // 10] for _ in range(frames)])
    images = led_images(sample, pupil, shifts[leds]) * (gains * np.ones(count))[leds, None, None]
    aperture = resize_centered(pupil != 0, estimate_shape)
    is_covered = np.any([np.roll(aperture, shift, (0, 1)) for shift in shifts], 0)
    truth = np.fft.ifft2(np.fft.fft2(sample) * np.fft.ifftshift(is_covered))
    noisy = rng.poisson(images * photons) / photons if photons else images
    return Simulation(noisy, optics, leds, truth, shifts)


@case
def series():
    """40 frames of moving cells, each under 12 of 121 LEDs, with 10,000 photons a bright pixel."""
    simulation = simulate_stack((64, 64), 11, 40)
    runners = {
        "altmin": simulation.solve,
        "static model (rank 1)": partial(simulation.solve, rank=1),
        "frame by frame, EPRY": partial(simulation.solve, method="epry"),
        "frame by frame, true pupil": partial(simulation.solve, method="alternating_projections"),
    }
    time_runners(runners, lambda result: f"error {simulation.compute_error(result):.3f}", repeats=1)
