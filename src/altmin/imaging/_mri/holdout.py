"""Held-out k-space samples, and the extrapolation of their error to the missing samples.

The error depends mainly on the distance from the centre, so it is averaged in concentric rings.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.holdout import beats_baseline, select_stratified
from altmin.imaging._mri.artefacts import find_spikes
from altmin.imaging._mri.problem import Samples

# The number of rings that partition k-space.
RING_COUNT = 20
# One cell in this many is held out from each ring.
HOLDOUT_STRIDE = 16
# The largest side of a held-out cell, in grid steps. Cells are smaller near the centre.
MAX_CELL_SIDE = 4
# Beyond the outermost samples, the power spectrum is modelled as radius ** -SPECTRAL_DECAY.
SPECTRAL_DECAY = 3
# The floor on the noise variance, as a fraction of the held-out mean squared residual.
MIN_NOISE_FRACTION = 0.2
# The floor on an error that is computed by subtracting the noise, as a fraction of that noise.
MIN_ERROR_FRACTION = 0.01
# A grid point is remote if it is more than this many steps from every sample, which is further
# than any point of a held-out cell. The held-out error says nothing about remote points.
REMOTE_DISTANCE = MAX_CELL_SIDE // 2
# The spectra of coil maps couple points about two steps apart, which extends that distance.
MULTI_COIL_REMOTE_DISTANCE = REMOTE_DISTANCE + 2
# Coils interpolate the missing points if the estimate has this fraction of their expected energy.
MIN_INTERPOLATED_FRACTION = 0.25
# The fraction of the samples, the nearest to remote points, that a test of extrapolation omits.
BOUNDARY_FRACTION = 0.15


@dataclass(frozen=True)
class ErrorBreakdown:
    """Error estimates from a fit without the held-out samples. Energies sum over all coils."""

    missing_energy: float
    """The squared error at the grid points that were not sampled."""
    measured_energy: float
    """The squared error at the sampled grid points."""
    noise_variance: float
    """Of one coil's value at one sample."""
    holdout_error: float
    """The relative error on the held-out samples."""
    beats_zero_filling: bool
    """Whether the held-out samples are predicted better than by zeros."""
    spike_energy: float
    """The energy of the spikes, which the other fields exclude."""
    remote_energy: float
    """The energy that the truth is expected to have at the remote points."""
    recovered_remote_energy: float
    """The energy that the estimate has at the remote points."""
    deficit_energy: float
    """The part of `missing_energy` that is inferred from the spectrum, not from held-out error."""
    extrapolation_energy: float = 0.0
    """The squared error at the remote points, if it can be significant."""


class Holdout:
    """A random split of the samples that holds out small cells of k-space, stratified by ring."""

    def __init__(self, samples: Samples, real: bool, rng: np.random.Generator) -> None:
        image_shape = samples.shape[1:]
        self.coil_count = len(samples.values)
        row_frequencies, column_frequencies = (np.fft.fftfreq(side) for side in image_shape)
        rings = _compute_ring_indices(row_frequencies[:, None], column_frequencies).reshape(-1)
        measured = np.count_nonzero(samples.counts, axis=0).reshape(-1)
        self.grid_counts = samples.shape[0] * np.bincount(rings, minlength=RING_COUNT)
        self.missing_counts = self.grid_counts - np.bincount(rings, measured, RING_COUNT)
        self.rings = rings[samples.positions % len(rings)]
        self._grid_rings = rings
        self._is_never_sampled = measured == 0
        self._energies = abs_squared(samples.values).sum(0)
        self.is_held_out = self._select_cells(samples, real, rng)
        self._bins = self.rings + RING_COUNT * self.is_held_out
        self.counts = np.bincount(self._bins, minlength=2 * RING_COUNT).reshape(2, RING_COUNT)
        self.held_out_rings = np.flatnonzero(self.counts[1])
        self._samples = samples

    def _select_cells(self, samples: Samples, real: bool, rng: np.random.Generator) -> Array:
        """Return the held-out mask. It holds whole cells, as adjacent samples are correlated."""
        points = np.rint(samples.points).astype(int)
        if real:
            # The samples of a real image at k and −k are conjugates, so they share a cell.
            points *= np.where(points @ [samples.shape[2] + 1, 1] < 0, -1, 1)[:, None]
        side = np.clip(np.abs(points).max(1) // 4, 1, MAX_CELL_SIDE)
        side = 1 << np.log2(side).astype(int)
        corners = (points // side[:, None] * side[:, None]).T
        # If most missing points are missing from every frame, hold a cell out of every frame too.
        has_static_mask = (
            samples.shape[0] * self._is_never_sampled.sum() > 0.8 * self.missing_counts.sum()
        )
        frames = samples.frames * (not has_static_mask)
        cells = np.ravel_multi_index((frames, *corners), samples.shape, mode="wrap")
        _, first, cell_indices = np.unique(cells, return_index=True, return_inverse=True)
        rings = self.rings[first]
        is_selected = np.zeros(len(rings), bool)
        is_selected[select_stratified(rings, HOLDOUT_STRIDE, rng)] = True
        # A fully sampled centre calibrates the coils, and is unlike the missing samples.
        centre = int((self.missing_counts > 0.02 * self.grid_counts).argmax())
        return (is_selected & (rings >= np.clip(centre, 1, RING_COUNT // 3)))[cell_indices]

    def _average_by_ring(self, squared_residuals: Array) -> Array:
        """Return the mean in each ring: row 0 for the training samples, row 1 for the held-out."""
        sums = np.bincount(self._bins, squared_residuals, 2 * RING_COUNT).reshape(2, RING_COUNT)
        return sums / np.maximum(self.counts, 1)

    def compute_score(self, squared_residuals: Array) -> float:
        """Return the held-out squared error, extrapolated to the whole grid."""
        return float(self._average_by_ring(squared_residuals)[1] @ self.grid_counts)

    def estimate_noise_variance(self, squared_residuals: Array) -> float:
        """Estimate the variance of one value, including detail that the fit cannot predict.

        A smoother decreases the training residual and increases the held-out residual by the same
        factor, so the variance is their geometric mean. The outer rings contain the least signal.
        """
        if not len(self.held_out_rings):
            return 0.0
        training, held_out = self._average_by_ring(squared_residuals)[
            :, self.held_out_rings[len(self.held_out_rings) // 2 :]
        ]
        geometric_means = np.maximum(np.sqrt(training * held_out), MIN_NOISE_FRACTION * held_out)
        return float(np.median(geometric_means)) / self.coil_count

    def estimate_errors(
        self, squared_residuals: Array, images: Array, noise_variance: float | None = None
    ) -> ErrorBreakdown | None:
        """Estimate the error of `images`, or return None if no sample is held out.

        By default, `noise_variance` is estimated from `squared_residuals`.
        """
        from scipy.fft import fft2

        if not len(self.held_out_rings):
            return None
        spikes = find_spikes(self._samples, self._energies, self.rings)
        is_clean = np.ones(len(self.rings), bool)
        is_clean[spikes] = False
        energies = self._energies * is_clean
        squared_residuals = squared_residuals * is_clean
        training, held_out = self._average_by_ring(squared_residuals)
        if noise_variance is None:
            noise_variance = self.estimate_noise_variance(squared_residuals)
        noise = self.coil_count * noise_variance
        excess = np.maximum(held_out - noise, MIN_ERROR_FRACTION * np.minimum(held_out, noise))
        errors = _extrapolate_rings(excess, self.held_out_rings) * self.missing_counts
        expected = len(images) * self._estimate_signal_power(energies, noise)
        power = abs_squared(fft2(images, norm="ortho")).sum(0).reshape(-1)
        deficits = np.maximum(self._compute_energy_deficit(expected, power) - errors, 0)
        losses = squared_residuals[self.is_held_out]
        baseline_losses = energies[self.is_held_out]
        at_samples = np.maximum(np.abs(noise - training), MIN_ERROR_FRACTION * noise)
        return ErrorBreakdown(
            missing_energy=float(errors.sum() + deficits.sum()),
            measured_energy=float(at_samples @ (self.grid_counts - self.missing_counts)),
            noise_variance=noise_variance,
            holdout_error=float(losses.sum() / (baseline_losses.sum() or 1)) ** 0.5,
            beats_zero_filling=beats_baseline(losses, baseline_losses),
            spike_energy=float(
                (
                    self._energies[spikes]
                    / self._samples.counts.take(self._samples.positions[spikes])
                ).sum()
            ),
            deficit_energy=float(deficits.sum()),
            remote_energy=float(max(expected @ self._is_remote, power @ self._is_remote)),
            recovered_remote_energy=float(power @ self._is_remote),
        )

    def _compute_energy_deficit(self, expected: Array, power: Array) -> Array:
        """Bound each ring's error below by how far the estimate's `power` is under `expected`.

        The bound applies to the points that are much harder to recover than a held-out cell: all
        that were never sampled or, if coils interpolate those, only the remote ones.
        """
        is_hard = self._is_never_sampled
        is_outer = is_hard & ~self._is_remote & (self._grid_rings > RING_COUNT // 3)
        is_interpolated = power @ is_outer >= MIN_INTERPOLATED_FRACTION * (expected @ is_outer)
        if self.coil_count > 1 and is_interpolated:
            is_hard = self._is_remote
        expected_norms, norms = (
            np.bincount(self._grid_rings, values * is_hard, RING_COUNT) ** 0.5
            for values in (expected, power)
        )
        return np.maximum(expected_norms - norms, 0) ** 2

    def _estimate_signal_power(self, energies: Array, noise: float) -> Array:
        """Return the expected power at each grid point: its ring's sampled mean, less noise."""
        counts = self.counts.sum(0)
        sampled = np.bincount(self.rings, energies, RING_COUNT) / np.maximum(counts, 1)
        known_rings = np.flatnonzero(counts > self.grid_counts / 50)
        return _extrapolate_rings(np.maximum(sampled - noise, 0), known_rings)[self._grid_rings]

    @cached_property
    def _is_remote(self) -> Array:
        distance = REMOTE_DISTANCE if self.coil_count == 1 else MULTI_COIL_REMOTE_DISTANCE
        return self._compute_distances(~self._is_never_sampled) > distance

    def _compute_distances(self, is_target: Array) -> Array:
        """Return the distance from each point of the flattened grid to the nearest target."""
        from scipy.ndimage import distance_transform_edt

        centred = np.fft.fftshift(is_target.reshape(self._samples.shape[1:]))
        return np.fft.ifftshift(distance_transform_edt(~centred)).reshape(-1)

    def select_boundary(self) -> Array:
        """Return a mask of the samples nearest to the remote points, apart from the centre."""
        positions = self._samples.positions % len(self._grid_rings)
        distances = self._compute_distances(self._is_remote)[positions]
        is_outer = self.rings > RING_COUNT // 3
        if not is_outer.any():
            return is_outer
        return is_outer & (distances <= np.quantile(distances[is_outer], BOUNDARY_FRACTION))


def _extrapolate_rings(values: Array, known_rings: Array) -> Array:
    """Interpolate `values` from `known_rings` to all rings. The radius is ∝ ring²."""
    rings = np.arange(RING_COUNT)
    last = known_rings.max(initial=0)
    powers = (
        np.interp(rings, known_rings, values[known_rings])
        if len(known_rings)
        else np.zeros(RING_COUNT)
    )
    powers[last:] *= ((rings[last:] + 0.5) / (last + 0.5)) ** (-2 * SPECTRAL_DECAY)
    return powers


def _compute_ring_indices(row_frequencies: Array, column_frequencies: Array) -> Array:
    """Return the ring of each frequency, in cycles per pixel. Rings narrow towards the centre."""
    return np.minimum(
        RING_COUNT * (2 * (row_frequencies**2 + column_frequencies**2)) ** 0.25, RING_COUNT - 1
    ).astype(np.intp)
