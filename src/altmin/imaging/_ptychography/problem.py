"""The measured images, and the passes over them that compute the loss and its derivatives.

An image's loss is the squared norm of its predicted minus its measured amplitude.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy.fft

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, iter_slices
from altmin.core.holdout import select_evenly_spaced, select_stratified
from altmin.imaging._ptychography.kernels import compute_amplitude_loss
from altmin.imaging._ptychography.model import PtychographyModel

# The number of pixels that the reference kernel transforms at once.
BATCH_PIXELS = 1 << 16
# The total number of pixels from which the Numba kernel repays its compilation.
MIN_COMPILED_PIXELS = 400_000
# The number of pixels on which the residuals are tested.
SAMPLE_PIXELS = 1 << 17
# At least one in this many of the eligible images is held out.
MAX_HOLDOUT_STRIDE = 10
# This fraction of the median non-zero energy is added to the denominator of each relative loss.
ENERGY_FLOOR_FRACTION = 0.01
# Each task accumulates its own copy of the spectrum, so the tasks per frame are limited.
MAX_TASKS = 4
PIXELS_PER_TASK = 2_000_000


class Derivatives(NamedTuple):
    """Half the gradient of the loss, or half the diagonal of its Gauss-Newton Hessian."""

    spectra: Array
    pupil: Array
    gains: Array


@dataclass(eq=False)
class PtychographyProblem:
    """The images in internal units, with their held-out subset."""

    amplitudes: Array
    """(images, y, x), with unit mean square."""
    frames: Array
    """The frame index of each image."""
    leds: Array
    """The LED index of each image."""
    support: Array
    """The mask where the pupil may be non-zero."""
    start: PtychographyModel
    executor: ThreadExecutor
    rng: np.random.Generator
    is_cold_start: bool = True
    """Whether `start` is only the bright-field image."""
    call_count: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        energies = np.einsum("ijk,ijk->i", self.amplitudes, self.amplitudes).astype(float)
        self.energies = energies
        self.energy_floor = ENERGY_FLOOR_FRACTION * float(
            np.median(energies[energies > 0] if energies.any() else 0)
        )
        self.energy_floor += 1e-12 * float(energies.max())
        self.norm = float(energies.sum()) ** 0.5
        self.all_images = np.arange(len(self.amplitudes))
        positions = self.start.shifts[self.leds] / (np.array(self.support.shape) // 2 - 0.5)
        self.illumination_radii = np.hypot(*positions.T)
        """The length of each image's shift, divided by the radius of the pupil."""
        self.is_held_out = self._select_holdout(positions)
        self._compiled_inputs = None
        shape = self.amplitudes.shape[1:]
        is_radix_two = all(length >= 16 and length.bit_count() == 1 for length in shape)
        if self.amplitudes.size >= MIN_COMPILED_PIXELS and is_radix_two:
            from altmin.imaging._ptychography import kernels_numba

            self._compiled_inputs = (
                kernels_numba.permute_pixels(self.amplitudes),
                shape[0],
                kernels_numba.compute_twiddles(max(shape), self.start.pupil.dtype),
            )

    def _select_holdout(self, positions: Array) -> Array:
        """Stratify by angle, excluding the outer LEDs, whose windows no other LED covers."""
        directions = np.exp(0.25j * np.pi * np.arange(8)).view(float).reshape(8, 2)
        projections = positions @ directions.T
        eligible = np.flatnonzero((projections < projections.max(0) - 0.15).all(1))
        stride = int(np.clip(len(eligible) // 4, 3, MAX_HOLDOUT_STRIDE))
        selected = eligible[select_stratified(self.illumination_radii[eligible], stride, self.rng)]
        return np.isin(self.all_images, selected)

    def select_images(self, mask: Array) -> "PtychographyProblem":
        return replace(
            self, amplitudes=self.amplitudes[mask], frames=self.frames[mask], leds=self.leds[mask]
        )

    def sort_by_angle(self, images: Array) -> Array:
        """Sort the indices `images` by increasing angle of illumination."""
        return images[self.illumination_radii[images].argsort(kind="stable")]

    def compute_losses(self, model: PtychographyModel, images: Array) -> Array:
        """Return the loss of each of `images`, minimised over that image's gain."""

        def process_group(group: Array) -> Array:
            spectrum = model.spectra[self.frames[group[0]]]
            return self._run_kernel(model, group, np.zeros(len(group)), model.pupil, spectrum)[0]

        self.call_count += 1
        groups = self._split_images(images)
        losses = np.zeros(len(self.frames))
        for group, sums in zip(groups, self.executor.map(process_group, groups), strict=True):
            losses[group] = sums[:, 0] - sums[:, 1] ** 2 / np.where(sums[:, 2], sums[:, 2], 1)
        return np.maximum(losses[images], 0)

    def predict_amplitudes(self, model: PtychographyModel, images: Array) -> Array:
        """Return the amplitudes of `images`, each at its optimal gain."""
        pairs = zip(self.frames[images].tolist(), self.leds[images].tolist(), strict=True)
        patches = np.array([model.spectra[frame][model.windows[led]] for frame, led in pairs])
        fields = scipy.fft.ifft2(patches * model.pupil, self.amplitudes.shape[1:], norm="ortho")
        moduli = np.abs(fields)
        products = np.einsum("ijk,ijk->i", moduli, self.amplitudes[images])
        gains = products / (np.einsum("ijk,ijk->i", moduli, moduli) + 1e-30)
        return moduli * gains[:, None, None]

    def sample_images(self, images: Array) -> Array:
        """Select among `images`, evenly by angle, about `SAMPLE_PIXELS` pixels or 8 images."""
        count = min(max(SAMPLE_PIXELS // self.amplitudes[0].size, 8), len(images))
        return self.sort_by_angle(images)[select_evenly_spaced(len(images), count, offset=0)]

    def compute_gradient(
        self, model: PtychographyModel, image_weights: Array
    ) -> tuple[Array, Derivatives]:
        """Return the losses of the images with non-zero weight, and the weighted gradient."""
        sums = np.zeros((len(image_weights), 3))
        conjugate_pupil = model.pupil.conj()

        def process_group(group: Array) -> tuple[Array, Array]:
            spectrum_term = np.zeros(model.basis.shape[1:], model.pupil.dtype)
            sums[group], pupil_term = self._run_kernel(
                model, group, image_weights[group], conjugate_pupil, spectrum_term
            )
            return spectrum_term, pupil_term

        self.call_count += 2
        groups = self._split_images(np.flatnonzero(image_weights))
        spectra = np.zeros(model.spectra.shape, model.pupil.dtype)
        pupil = np.zeros_like(conjugate_pupil)
        terms = self.executor.map(process_group, groups)
        for group, (spectrum_term, pupil_term) in zip(groups, terms, strict=True):
            spectra[self.frames[group[0]]] += spectrum_term
            pupil += pupil_term
        gains = np.bincount(self.leds, sums[:, 1] * image_weights, len(model.gains))
        return sums[:, 0], Derivatives(spectra, pupil * self.support, gains)

    def compute_hessian_diagonal(
        self, model: PtychographyModel, image_weights: Array
    ) -> tuple[Derivatives, Array]:
        """Return the diagonal of the Hessian, and that for the phase of each pupil value."""
        spectral_power = abs_squared(model.spectra)
        transmittance = abs_squared(model.pupil)
        spectra = np.zeros_like(spectral_power)
        pupil, phase = np.zeros((2, *transmittance.shape), spectral_power.dtype)
        gains = np.zeros(len(model.gains))
        for image in np.flatnonzero(image_weights).tolist():
            frame = self.frames[image]
            led = self.leds[image]
            # A magnitude responds to one of the two real components of a change: the factor 1/2.
            weight = float(image_weights[image] * model.gains[led] ** 2) / 2
            spectra[frame][model.windows[led]] += weight * transmittance
            power = spectral_power[frame][model.windows[led]]
            pupil += weight * power
            power = power * transmittance
            total = float(power.sum())
            gains[led] += image_weights[image] * total
            # Rotating the unscattered light equals rotating the weak remainder the opposite way.
            phase += weight * power * (1 - power / (total or 1))
        return Derivatives(spectra, pupil, gains), phase

    def update_sequentially(self, model: PtychographyModel, images: Array) -> PtychographyModel:
        """Take one preconditioned step for each of `images` in order, on one shared spectrum."""
        basis = model.basis.copy()
        image_weights = model.gains[self.leds[images]] ** -2
        transmittance = abs_squared(model.pupil)
        curvature = 0.8 * transmittance + 0.2 * np.median(transmittance[self.support])
        multiplier = -model.pupil.conj() / curvature
        self.call_count += 2
        self._run_kernel(model, images, image_weights, multiplier, basis[0], basis[0])
        return replace(model, basis=basis)

    def _split_images(self, images: Array) -> list[Array]:
        """Split `images` into groups for the executor, each within one frame."""
        frames = self.frames[images]
        by_frame = [images[frames == frame] for frame in np.unique(frames)]
        pixel_count = len(images) * self.amplitudes[0].size
        task_count = 1
        if pixel_count > BATCH_PIXELS:
            task_count = min(MAX_TASKS, 2 + pixel_count // (2 * PIXELS_PER_TASK) * 2)
        tasks_per_frame = max(task_count // max(len(by_frame), 1), 1)
        return [
            group
            for indices in by_frame
            for group in np.array_split(indices, min(tasks_per_frame, len(indices)))
        ]

    def _run_kernel(
        self,
        model: PtychographyModel,
        images: Array,
        image_weights: Array,
        multiplier: Array,
        out: Array,
        spectrum: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the sums of `compute_amplitude_loss`, and the gradient in the pupil.

        The gradient in each wave, times `multiplier`, is added to its window of `out`. With an
        explicit `spectrum`, which may be `out`, the images are processed one at a time.
        """
        batch_size = 1
        if spectrum is None:
            spectrum = model.spectra[self.frames[images[0]]]
            batch_size = max(BATCH_PIXELS // self.amplitudes[0].size, 1)
        leds = self.leds[images]
        gains = model.gains[leds].astype(self.amplitudes.dtype)
        weights = image_weights.astype(self.amplitudes.dtype)
        pupil_gradient = np.zeros_like(model.pupil)
        if self._compiled_inputs is not None:
            from altmin.imaging._ptychography.kernels_numba import accumulate_gradients

            inputs = spectrum, model.pupil, model.corners[leds], images, gains, weights
            sums = accumulate_gradients(
                *inputs, *self._compiled_inputs, multiplier, out, pupil_gradient
            )
            return sums, pupil_gradient
        sums = np.empty((len(images), 3))
        for batch in iter_slices(len(images), batch_size):
            windows = [model.windows[led] for led in leds[batch].tolist()]
            patches = np.array([spectrum[window] for window in windows])
            sums[batch], gradients = compute_amplitude_loss(
                patches * model.pupil, self.amplitudes[images[batch]], gains[batch], weights[batch]
            )
            if weights.any():
                pupil_gradient += (patches.conj() * gradients).sum(0)
                for window, update in zip(windows, gradients * multiplier, strict=True):
                    out[window] += update
        return sums, pupil_gradient
