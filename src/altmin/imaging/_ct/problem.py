"""The CT forward model: geometry, sinogram, projector, and filters along the detector."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy.fft

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared
from altmin.core.holdout import select_evenly_spaced
from altmin.operators.radon import Radon

# Above this frequency, in cycles per detector cell, a projection is mostly noise.
NOISE_FREQUENCY = 0.4
# An angular gap above this multiple of the mean gap is a missing wedge.
MAX_GAP_RATIO = 4
# Views whose angular gap is below this multiple of the mean gap repeat one direction.
REPEAT_GAP_RATIO = 0.1
# One direction in this many is held out.
HOLDOUT_STRIDE = 10


class ResidualStatistics(NamedTuple):
    """The noise in a residual, and the squared image norms that the residual corresponds to."""

    noise_variance: float
    energy: float
    """For the whole residual."""
    noise_energy: float
    """For its noise alone."""


@dataclass(frozen=True, eq=False)
class Geometry:
    """The rays of a scan. Lengths are in pixels: the width of a cell, projected to the axis."""

    size: int
    angles: Array
    cells: Array
    """The position of each detector cell, relative to the ray through the axis."""
    source_distance: float | None = None
    """The distance from the axis to the source of a fan."""
    is_arc: bool = False

    @property
    def tilts(self) -> Array:
        """The angle from the central ray to each cell's ray, in radians."""
        if self.source_distance is None:
            return np.zeros(len(self.cells))
        return (
            self.cells / self.source_distance
            if self.is_arc
            else np.arctan(self.cells / self.source_distance)
        )

    @property
    def offsets(self) -> Array:
        """The signed distance from the axis to each cell's ray."""
        return (
            self.cells
            if self.source_distance is None
            else self.source_distance * np.sin(self.tilts)
        )

    def build_projector(self, pool: ThreadExecutor) -> Radon:
        return Radon(self.size, self.angles, self.offsets, np.degrees(self.tilts), pool)

    def compute_angular_gaps(self, period: float = 180) -> tuple[Array, Array]:
        """Return the order of the angles modulo `period`, and the degrees from each to the next."""
        order = np.argsort(self.angles % period, kind="stable")
        ordered = self.angles[order] % period
        return order, np.diff(ordered, append=ordered[0] + period)

    def compute_view_weights(self) -> Array:
        """Return the quadrature weight of each view, in radians, excluding any missing wedge."""
        order, gaps = self.compute_angular_gaps()
        gaps = np.minimum(gaps, MAX_GAP_RATIO * 180 / len(gaps))
        weights = np.empty(len(gaps))
        weights[order] = np.radians(gaps + np.roll(gaps, 1)) / 2
        return weights

    def compute_missing_wedge(self) -> float:
        """Return the degrees by which one angular gap, or several, exceed the usual spacing."""
        gaps = np.sort(self.compute_angular_gaps()[1])
        if len(gaps) < 2:
            return 180.0
        mean_gap = 180 / np.count_nonzero(gaps > REPEAT_GAP_RATIO * 180 / len(gaps))
        excess = np.maximum(gaps - MAX_GAP_RATIO * mean_gap, 0).sum()
        return float(max(gaps[-1] - 2 * gaps[-2], excess))

    def select_holdout(self) -> Array:
        """Return a mask of evenly spaced directions, including all repeats of each."""
        order, gaps = self.compute_angular_gaps()
        directions = np.empty(len(order), int)
        directions[order] = np.cumsum(np.roll(gaps, 1) > REPEAT_GAP_RATIO * 180 / len(gaps))
        direction_count = int(directions.max())
        holdout_count = (
            max(round(direction_count / HOLDOUT_STRIDE), 2) if direction_count > 3 else 0
        )
        selected = select_evenly_spaced(direction_count, holdout_count, offset=0.4)
        return np.isin((directions - 1) % direction_count, selected)


@dataclass(eq=False)
class CTProblem:
    """A sinogram (detectors, views) of unit RMS in single precision, with its projector."""

    values: Array
    geometry: Geometry
    nonnegative: bool
    pool: ThreadExecutor
    rng: np.random.Generator
    start: Array | None = None
    call_count: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        self.projector = self.geometry.build_projector(self.pool)
        self.is_held_out = self.geometry.select_holdout()
        self.norm = float(np.linalg.norm(self.values))
        self.fft_length = scipy.fft.next_fast_len(2 * len(self.values), real=True)
        self.frequencies = scipy.fft.rfftfreq(self.fft_length)[:, None]
        # By the Fourier slice theorem, an image's squared norm is this weighted sum over the mean
        # power spectrum of its projections.
        self.ramp_weights = 2 * np.pi * self.frequencies[:, 0] / self.fft_length

    def select_views(self, mask: Array) -> "CTProblem":
        geometry = replace(self.geometry, angles=self.geometry.angles[mask])
        return replace(self, values=self.values[:, mask], geometry=geometry, start=None)

    def forward(self, image: Array) -> Array:
        self.call_count += 1
        return self.projector.forward(image)

    def adjoint(self, values: Array) -> Array:
        self.call_count += 1
        return self.projector.adjoint(values)

    def apply_constraints(self, image: Array) -> Array:
        """Zero `image` outside the inscribed disc and, if `nonnegative`, clip it at zero."""
        return (np.maximum(image, 0) if self.nonnegative else image) * self.projector.disc

    def apply_filter(self, values: Array, gains: Array) -> Array:
        """Filter each view along the detector, with one of `gains` for each of `frequencies`."""
        spectra = scipy.fft.rfft(values, self.fft_length, axis=0) * gains.astype(values.dtype)
        return scipy.fft.irfft(spectra, self.fft_length, axis=0)[: len(values)]

    def compute_spectra(self, values: Array) -> Array:
        """Return the power spectrum of each view, (frequencies, views)."""
        return abs_squared(scipy.fft.rfft(values, self.fft_length, axis=0))

    def compute_view_energies(self, values: Array) -> Array:
        """Return, for each view, the squared norm of an image whose views all have its spectrum."""
        return self.ramp_weights @ self.compute_spectra(values)

    def compute_image_energy(self, values: Array) -> float:
        """Return the squared norm of an image with the projections `values`."""
        return float(self.compute_view_energies(values).mean())

    def measure_residual(self, residual: Array) -> ResidualStatistics:
        """Estimate the noise variance and the image energies for the `residual` of some views.

        The noise is estimated from the band above `NOISE_FREQUENCY`, and the energies below it.
        """
        power = self.compute_spectra(residual).mean(1, keepdims=True)
        noise = float(power[self.frequencies >= NOISE_FREQUENCY].mean())
        weights = self.ramp_weights[:, None] * (self.frequencies < NOISE_FREQUENCY)
        return ResidualStatistics(
            noise / len(residual), float((weights * power).sum()), float(weights.sum()) * noise
        )
