"""Conversion between the user's images and the normalised, centred spectra of the methods."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy.fft

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared
from altmin.imaging._ptychography.model import PtychographyModel, resize_centered
from altmin.imaging._ptychography.problem import PtychographyProblem
from altmin.imaging._ptychography.validation import PtychographyInputs

# The distance in frequency bins by which the pupil may extend beyond the nominal aperture.
PUPIL_MARGIN = 1.5
# The initial amplitude of the pupil in that margin, relative to its maximum.
MARGIN_AMPLITUDE = 0.01
# The pupil has a median amplitude of one within this fraction of its support's radius.
CENTRAL_RADIUS = 0.6


@dataclass(frozen=True, eq=False)
class PtychographyScaling:
    """The map between a `PtychographyModel` and complex images in the user's units."""

    nominal: PtychographyModel
    """The nominal optics, with a zero sample."""
    support: Array
    upsampling: int
    shape: tuple[int, ...]
    """The shape of the estimate."""
    scale: float
    """The RMS of the measured amplitudes."""
    dtype: np.dtype

    def to_user_units(self, model: PtychographyModel) -> Array:
        """Return the complex images, each with a real and positive mean."""
        model = self.fix_gauge(model)
        spectra = scipy.fft.ifftshift(resize_centered(model.basis, self.shape[-2:]), (-2, -1))
        phasors = np.exp(-1j * np.angle(model.weights @ spectra[:, 0, 0]))[:, None]
        weights = (model.weights * phasors * (self.upsampling * self.scale)).astype(self.dtype)
        components = scipy.fft.ifft2(spectra, norm="ortho", overwrite_x=True)
        return np.tensordot(weights, components, 1).reshape(self.shape)

    def to_internal_units(self, images: Array) -> PtychographyModel:
        images = images.reshape(-1, *self.shape[-2:]) / (self.upsampling * self.scale)
        spectra = resize_centered(_compute_spectrum(images), self.nominal.basis.shape[1:])
        spectra = spectra.astype(np.complex64)
        if len(spectra) == 1:
            return replace(self.nominal, basis=spectra)
        U, s, Vh = np.linalg.svd(spectra.reshape(len(spectra), -1), full_matrices=False)
        is_significant = s >= 1e-4 * s[0]
        basis = Vh[is_significant].reshape(-1, *spectra.shape[1:])
        return replace(self.nominal, basis=basis, weights=(U * s)[:, is_significant])

    def fix_gauge(self, model: PtychographyModel) -> PtychographyModel:
        """Return the equivalent model with no added pupil tilt, and a mean central gain of one.

        A tilt of the pupil's phase is indistinguishable from a shift of the sample.
        """
        change = model.pupil * self.nominal.pupil.conj()
        tilt = np.angle([np.vdot(change[:-1], change[1:]), np.vdot(change[:, :-1], change[:, 1:])])

        def apply_phase_ramp(array: Array, sign: int) -> Array:
            y_ramp, x_ramp = (
                np.exp(sign * 1j * angle * (np.arange(length) - length // 2)).astype(np.complex64)
                for angle, length in zip(tilt, array.shape[-2:], strict=True)
            )
            return array * (y_ramp[:, None] * x_ramp)

        # The rim is excluded, since the true aperture may be smaller than the nominal one.
        y, x = (np.linspace(-1, 1, length) for length in self.support.shape)
        is_central = np.hypot(y[:, None], x) <= CENTRAL_RADIUS
        pupil_amplitude = float(np.median(np.abs(model.pupil[is_central])))
        gain = float(model.central_gains.mean())
        return replace(
            model,
            basis=apply_phase_ramp(model.basis, 1) * (pupil_amplitude * gain),
            pupil=apply_phase_ramp(model.pupil, -1) / pupil_amplitude,
            gains=model.gains / gain,
        )


def build_scaling(inputs: PtychographyInputs) -> PtychographyScaling:
    """Crop the pupil to its support, and size the spectrum to contain every LED's window."""
    optics = inputs.optics
    pupil = inputs.pupil
    bins_per_sine = optics.steps(pupil.shape)
    shifts = np.rint(optics.sines[:, ::-1] * bins_per_sine).astype(int)
    radii = optics.na * bins_per_sine + PUPIL_MARGIN
    half_shape = np.minimum(radii, (np.array(pupil.shape) - 1) // 2).astype(int)
    y, x = (np.arange(-n, n + 1) / radius for n, radius in zip(half_shape, radii, strict=True))
    support = np.hypot(y[:, None], x) <= 1
    max_frequency = np.abs(shifts).max(0) + half_shape
    cropped = resize_centered(pupil, support.shape) / np.sqrt(abs_squared(pupil).max())
    nominal = PtychographyModel(
        basis=np.zeros((1, *(2 * max_frequency + 1)), np.complex64),
        weights=np.ones((math.prod(inputs.shape[:-2]), 1), np.complex64),
        pupil=(np.where(cropped, cropped, MARGIN_AMPLITUDE) * support).astype(np.complex64),
        gains=np.ones(len(shifts), np.float32),
        shifts=shifts,
    )
    upsampling = inputs.shape[-1] // pupil.shape[-1]
    return PtychographyScaling(
        nominal, support, upsampling, inputs.shape, inputs.scale, inputs.dtype
    )


def build_problem(
    inputs: PtychographyInputs,
    scaling: PtychographyScaling,
    executor: ThreadExecutor,
    rng: np.random.Generator,
) -> tuple[PtychographyProblem, PtychographyModel]:
    """Return the problem, and the bright-field image, which is its default start."""
    nominal = scaling.nominal
    problem = PtychographyProblem(
        inputs.amplitudes, inputs.frames, inputs.leds, scaling.support, nominal, executor, rng
    )
    is_bright_field = problem.illumination_radii <= max(0.8, problem.illumination_radii.min())
    spectrum = _compute_spectrum(np.sqrt(np.mean(problem.amplitudes[is_bright_field] ** 2, 0)))
    spectrum = resize_centered(spectrum, scaling.support.shape) * scaling.support
    bright_field = replace(nominal, basis=resize_centered(spectrum[None], nominal.basis.shape[1:]))
    problem.is_cold_start = inputs.start is None
    if inputs.start is None:
        problem.start = bright_field
    else:
        problem.start = scaling.to_internal_units(inputs.start)
    return problem, bright_field


def _compute_spectrum(images: Array) -> Array:
    return scipy.fft.fftshift(scipy.fft.fft2(images, norm="ortho"), (-2, -1))
