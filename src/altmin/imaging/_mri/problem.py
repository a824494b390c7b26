"""The MRI forward model: k-space samples, coil maps, and transforms over blocks of frames."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, iter_slices
from altmin.core.driver import CallCounter
from altmin.operators.base import Operator
from altmin.operators.kspace import GridSamples, TrajectorySamples, compute_grid_indices

# The number of pixels that one task transforms at a time, so that they stay in the cache.
BLOCK_PIXELS = 1 << 16


@dataclass(frozen=True, eq=False)
class Samples:
    """K-space samples, sorted by frame, for images of `shape` (frames, y, x)."""

    shape: tuple[int, int, int]
    frames: Array
    """The frame index of each sample."""
    points: Array
    """(ky, kx) of each, in grid steps from the centre: integers if the scan is Cartesian."""
    values: Array
    """(coils, samples)."""

    @property
    def is_cartesian(self) -> bool:
        return self.points.dtype.kind == "i"

    @cached_property
    def positions(self) -> Array:
        return compute_grid_indices(self.shape, self.frames, self.points)

    def select(self, mask: Array) -> "Samples":
        return Samples(self.shape, self.frames[mask], self.points[mask], self.values[:, mask])

    def merge_frames(self) -> "Samples":
        """Return the same samples, all assigned to one frame."""
        return replace(self, shape=(1, *self.shape[1:]), frames=np.zeros_like(self.frames))

    def accumulate_on_grid(self, values: Array) -> Array:
        """Sum `values` at the nearest points of the unshifted (FFT-order) grid."""
        grid = np.zeros(self.shape, values.dtype)
        np.add.at(grid.reshape(-1), self.positions, values)
        return grid

    @cached_property
    def counts(self) -> Array:
        return self.accumulate_on_grid(np.ones(len(self.frames), np.float32))


@dataclass(frozen=True, eq=False)
class FrameBlock:
    """A range of frames, the range of their samples, and the operator from one to the other."""

    frames: slice
    samples: slice
    operator: Operator


@dataclass(frozen=True, eq=False)
class MRIProblem:
    """The model ``values[c] = sample(fft(maps[c] * image))``, where ``Σ |maps[c]|² ≤ 1``."""

    samples: Samples
    maps: Array | None
    real: bool
    pool: ThreadExecutor
    rng: np.random.Generator
    start: Array | None = None
    call_counter: CallCounter = field(default_factory=CallCounter)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.samples.shape

    @property
    def call_count(self) -> int:
        return self.call_counter.count

    @cached_property
    def values(self) -> Array:
        """The samples in single precision, which exceeds scanner precision and is twice as fast."""
        return self.samples.values.astype(np.complex64, copy=False)

    @cached_property
    def norm(self) -> float:
        return float(np.linalg.norm(self.samples.values))

    @cached_property
    def blocks(self) -> list[FrameBlock]:
        samples = self.samples
        frame_count, *image_shape = self.shape
        blocks = []
        frames_per_block = BLOCK_PIXELS // math.prod([len(samples.values), *image_shape])
        for frames in iter_slices(
            frame_count, max(frames_per_block, 1) if samples.is_cartesian else 1
        ):
            sample_range = slice(*np.searchsorted(samples.frames, [frames.start, frames.stop]))
            shape = (min(frames.stop, frame_count) - frames.start, *image_shape)
            points = samples.points[sample_range]
            operator: Operator
            if samples.is_cartesian or not len(points):
                operator = GridSamples(shape, samples.frames[sample_range] - frames.start, points)
            else:
                operator = TrajectorySamples(shape, points)
            blocks.append(FrameBlock(frames, sample_range, operator))
        return blocks

    @cached_property
    def weights(self) -> Array:
        """The diagonal W for which ``x + Aᴴ W (y − A x)`` nearly fits all samples."""
        samples = self.samples
        weights = np.ones(len(self.samples.frames), np.float32)

        def compensate_density(block: FrameBlock) -> None:
            if isinstance(block.operator, TrajectorySamples):
                weights[block.samples] *= block.operator.compute_density_compensation()

        if not samples.is_cartesian:
            self.pool.map(compensate_density, self.blocks)
        elif self.real and self.maps is None:
            # Taking the real part halves a correction at k if −k was not sampled.
            mirrors = compute_grid_indices(self.shape, samples.frames, -samples.points)
            weights *= 2 / (1 + samples.counts.take(mirrors))
        return weights

    def forward(self, images: Array) -> Array:
        self.call_counter.add()
        parts = self.pool.map(lambda block: self._forward(block, images), self.blocks)
        return np.concatenate(parts, 1)

    def adjoint(self, values: Array) -> Array:
        self.call_counter.add()
        parts = self.pool.map(
            lambda block: self._adjoint(block, values[:, block.samples]), self.blocks
        )
        return np.concatenate(parts)

    def step_towards_data(self, images: Array, weights: Array) -> tuple[Array, Array]:
        """Return ``x + Aᴴ W (y − A x)`` for x = `images`, and the squared residuals at x."""
        self.call_counter.add(2)
        updated = np.empty_like(images)
        squared_residuals = np.empty_like(weights)

        def update_block(block: FrameBlock) -> None:
            residual = self.values[:, block.samples] - self._forward(block, images)
            squared_residuals[block.samples] = abs_squared(residual).sum(0)
            correction = self._adjoint(block, residual * weights[block.samples])
            np.add(images[block.frames], correction, out=updated[block.frames])

        self.pool.map(update_block, self.blocks)
        return updated, squared_residuals

    def move_to_device(self, images: Array) -> Array:
        """Return `images` on the device that `step_towards_data` uses, which here is the host."""
        return images

    def extrapolate(self, images: Array, previous: Array, momentum: float) -> Array:
        """Return ``images + momentum * (images − previous)``."""
        extrapolated = np.empty_like(images)

        def extrapolate_block(block: FrameBlock) -> None:
            output = np.subtract(
                images[block.frames], previous[block.frames], extrapolated[block.frames]
            )
            output *= momentum
            output += images[block.frames]

        self.pool.map(extrapolate_block, self.blocks)
        return extrapolated

    def compute_squared_residuals(self, images: Array) -> Array:
        return abs_squared(self.values - self.forward(images)).sum(0)

    def compute_zero_filled(self) -> Array:
        """Return ``Aᴴ W y``: zero filling, or density-compensated gridding for a trajectory."""
        return self.adjoint(self.samples.values * self.weights)

    def compute_view_shared(self, is_used: Array) -> Array:
        """Return images whose k-space is filled from the `is_used` samples nearest in time."""
        from scipy.fft import fftshift, ifft2

        samples = self.samples
        times = np.arange(self.shape[0], dtype=np.float32)
        time_weights = (np.abs(times - times[:, None]) + 1e-3) ** -2
        counts = np.tensordot(
            time_weights, samples.accumulate_on_grid(is_used.astype(np.float32)), 1
        )
        inverse_counts = 1 / np.maximum(counts, 1e-20)
        total = np.zeros(self.shape, np.complex64)
        for coil, values in enumerate(self.values):
            sums = np.tensordot(
                time_weights, samples.accumulate_on_grid(values * is_used).view(np.float32), 1
            )
            images = ifft2(sums.view(np.complex64) * inverse_counts, norm="ortho", overwrite_x=True)
            images = fftshift(images, (1, 2))
            total += images if self.maps is None else images * self.maps[coil].conj()
        return self.apply_constraint(total)

    def apply_constraint(self, images: Array) -> Array:
        """Return the real part of `images` if the problem is real, as a contiguous array."""
        return np.ascontiguousarray(images.real if self.real else images)

    @cached_property
    def _coil_groups(self) -> list[tuple[slice, Array, Array]]:
        """Coils to transform together, with their maps and the conjugates of those."""
        maps = np.empty(0) if self.maps is None else self.maps[:, None].astype(np.complex64)
        groups = iter_slices(len(maps), max(2 * BLOCK_PIXELS // math.prod(self.shape[1:]), 1))
        return [(group, maps[group], maps[group].conj()) for group in groups]

    @cached_property
    def _coil_pool(self) -> ThreadExecutor:
        """The executor over coils, which is threaded only if there is a single Cartesian block."""
        return (
            self.pool if len(self.blocks) == 1 and self.samples.is_cartesian else ThreadExecutor(1)
        )

    def _forward(self, block: FrameBlock, images: Array) -> Array:
        block_images = images[block.frames]
        sample = block.operator.forward
        if self.maps is None:
            return sample(block_images[None])
        parts = self._coil_pool.map(
            lambda group: sample(block_images * group[1]), self._coil_groups
        )
        return np.concatenate(parts)

    def _adjoint(self, block: FrameBlock, values: Array) -> Array:
        def combine_coils(group: tuple[slice, Array, Array]) -> Array:
            images = block.operator.adjoint(values[group[0]])
            images *= group[2]
            return images.sum(0)

        if self.maps is None:
            return self.apply_constraint(block.operator.adjoint(values[0]))
        first, *rest = self._coil_pool.map(combine_coils, self._coil_groups)
        return self.apply_constraint(sum(rest, first))
