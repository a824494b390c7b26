"""Corrupted samples, which the image absorbs: spikes, and phase errors of whole lines."""

from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.imaging._mri.problem import Samples
from altmin.imaging.artefacts import Artefact
from altmin.linalg.conjugate_gradient import iterate_cg
from altmin.operators.kspace import compute_grid_indices

# A spike has this multiple of the geometric mean energy of its ring. For Gaussian values, the
# probability of that is e⁻⁵⁶.
MIN_SPIKE_RING_RATIO = 100
# It also has this multiple of the energy at every point within `SPIKE_RADIUS` grid steps of k and
# of −k. A peak of the object's spectrum is wide, or has a mirror image.
MIN_SPIKE_NEIGHBOR_RATIO = 8
SPIKE_RADIUS = 2
# The background is tried as each of these fractions of the pixels, the darkest. A smaller one
# misses the ghosts, and a larger one includes the object.
BACKGROUND_FRACTIONS = 0.3, 0.45
# Lines have phase errors if correcting them removes this fraction of the background's energy.
MIN_GHOST_FRACTION = 0.4
# Pixels with more than this fraction of the energy are no background, however dark relatively.
MAX_BACKGROUND_ENERGY = 0.05
# Few iterations leave out the corrections that the background barely determines.
GHOST_CG_ITERATIONS = 6


def find_spikes(samples: Samples, energies: Array, rings: Array) -> Array:
    """Return the indices of isolated peaks among the samples, of given `energies` and `rings`."""
    log_energies = np.log(energies, dtype=float, out=np.zeros(len(rings)), where=energies > 0)
    log_means = np.bincount(rings, log_energies) / np.maximum(np.bincount(rings), 1)
    indices = np.flatnonzero(energies > MIN_SPIKE_RING_RATIO * np.exp(log_means)[rings])
    indices = indices[np.abs(samples.points[indices]).max(1) > SPIKE_RADIUS + 1]
    if not len(indices):
        return indices
    power = (samples.accumulate_on_grid(energies) / np.maximum(samples.counts, 1)).reshape(-1)
    frames = samples.frames[indices]
    largest = np.zeros(len(indices))
    for offset in np.ndindex(2 * SPIKE_RADIUS + 1, 2 * SPIKE_RADIUS + 1):
        for sign in 1, -1:
            points = sign * np.rint(samples.points[indices]) + offset - SPIKE_RADIUS
            positions = compute_grid_indices(samples.shape, frames, points)
            is_other = positions != samples.positions[indices]
            largest = np.maximum(largest, power[positions] * is_other)
    return indices[(largest > 0) & (energies[indices] > MIN_SPIKE_NEIGHBOR_RATIO * largest)]


def find_ghosts(image: Array) -> Artefact:
    """Measure the ghosts that phase errors of the rows or of the columns of k-space cause."""
    from scipy.ndimage import uniform_filter

    local_power = uniform_filter(abs_squared(image), 3)
    masks = [local_power <= limit for limit in np.quantile(local_power, BACKGROUND_FRACTIONS)]
    return Artefact(
        max(
            max(_fit_line_phases(image, mask), _fit_line_phases(image.T, mask.T)) for mask in masks
        ),
        "ghosts of lines with inconsistent phases; check for motion, or correct the echoes' phases",
    )


def _fit_line_phases(image: Array, is_background: Array) -> float:
    """Return the energy of the phase correction that empties the background, or 0 if none does.

    To first order, a phase θ adds ``ifft(i θ fft(image))``. On each row of k-space, θ has an offset
    and a slope, which is a shift along the row. With two parameters a row, the least-squares fit
    explains little of any other background.
    """
    from scipy.fft import fft, ifft

    background_energy = abs_squared(image[is_background]).sum()
    if not 0 < background_energy < MAX_BACKGROUND_ENERGY * abs_squared(image).sum():
        return 0.0
    rows = fft(image, axis=0, norm="ortho")
    derivatives = np.stack([1j * rows, np.gradient(rows, axis=1)])
    row_energies = abs_squared(derivatives).sum(2)
    row_energies += 1e-6 * row_energies.max()

    def forward(phases: Array) -> Array:
        return ifft((derivatives * phases[..., None]).sum(0), axis=0, norm="ortho")

    def adjoint(pixels: Array) -> Array:
        return (derivatives.conj() * fft(pixels * is_background, axis=0, norm="ortho")).real.sum(2)

    rhs = adjoint(image)
    iterates = iterate_cg(lambda x: adjoint(forward(x)), rhs, lambda x: x / row_energies)
    phases = np.zeros_like(rhs)
    for step, (phases, _) in enumerate(islice(iterates, GHOST_CG_ITERATIONS), 1):
        # A conjugate-gradient iterate lowers the squared residual by rhs · phases. Each step gains
        # less than the last, as a rule, so one that is behind a constant rate ends the search.
        if (
            np.vdot(rhs, phases)
            < MIN_GHOST_FRACTION * background_energy * step / GHOST_CG_ITERATIONS
        ):
            return 0.0
    return float(abs_squared(forward(phases)).sum())
