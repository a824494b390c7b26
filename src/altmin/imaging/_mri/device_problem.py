"""A Cartesian `MRIProblem` whose samples, coil maps and transforms are on a device."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from altmin.backends.devices import Device, take_indices, to_host
from altmin.core.arrays import Array, iter_slices
from altmin.imaging._mri.problem import MRIProblem
from altmin.operators.kspace import GridSamples

# The number of pixels, over all coils, that are transformed at a time.
BLOCK_PIXELS = 1 << 25


class _DeviceBlock(NamedTuple):
    frames: slice
    samples: slice
    positions: Any
    phases: Any
    gather_indices: Any
    """(layers, pixels): the sample indices at each grid point, padded with the sample count."""


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceMRIProblem(MRIProblem):
    """`step_towards_data` returns device images; `forward` and `adjoint` return NumPy arrays."""

    device: Device

    def move_to_device(self, images: Array) -> Any:
        return self.device.put(images, np.float32 if self.real else np.complex64)

    def forward(self, images: Array) -> Array:
        self.call_counter.add()
        images = self.move_to_device(images)
        return np.concatenate(
            [to_host(self._forward_block(block, images)) for block in self._blocks], 1
        )

    def adjoint(self, values: Array) -> Array:
        self.call_counter.add()
        device_values = self.device.put(values, np.complex64)
        return np.concatenate(
            [
                to_host(self._adjoint_block(block, device_values[:, block.samples]))
                for block in self._blocks
            ]
        )

    def step_towards_data(self, images: Array, weights: Array) -> tuple[Array, Array]:
        self.call_counter.add(2)
        xp = self.device.xp
        images = self.move_to_device(images)
        corrections = []
        squared_residuals = []
        for block in self._blocks:
            residual = self._values[:, block.samples] - self._forward_block(block, images)
            squared_residuals.append(to_host(xp.sum(xp.abs(residual) ** 2, axis=0)))
            corrections.append(
                self._adjoint_block(block, residual * self.device.put(weights[block.samples]))
            )
        return images + xp.concat(corrections), np.concatenate(squared_residuals)

    def extrapolate(self, images: Array, previous: Array, momentum: float) -> Array:
        return images + momentum * (images - previous)

    def _forward_block(self, block: _DeviceBlock, images: Any) -> Any:
        xp = self.device.xp
        grids = xp.fft.fftn(images[block.frames, ...] * self._maps, axes=(2, 3), norm="ortho")
        return (
            take_indices(xp.reshape(grids, (len(self.values), -1)), block.positions, 1)
            * block.phases
        )

    def _adjoint_block(self, block: _DeviceBlock, values: Any) -> Any:
        """Apply the adjoint of `_forward_block`, as a gather: the array API has no scatter."""
        xp = self.device.xp
        coil_count = len(self.values)
        zero = self.device.put(np.zeros((coil_count, 1), np.complex64))
        values = xp.concat([values * xp.conj(block.phases), zero], axis=1)
        grids = xp.sum(take_indices(values, block.gather_indices, 1), axis=1)
        grids = xp.reshape(grids, (coil_count, -1, *self.shape[1:]))
        images = xp.fft.ifftn(grids, axes=(2, 3), norm="ortho") * xp.conj(self._maps)
        return xp.sum(xp.real(images) if self.real else images, axis=0)

    @cached_property
    def _values(self) -> Any:
        return self.device.put(self.values)

    @cached_property
    def _maps(self) -> Any:
        maps = np.ones((1, 1, 1)) if self.maps is None else self.maps
        return self.device.put(maps[:, None], np.complex64)

    @cached_property
    def _blocks(self) -> list[_DeviceBlock]:
        samples = self.samples
        frame_count, *image_shape = self.shape
        blocks = []
        for frames in iter_slices(
            frame_count, max(BLOCK_PIXELS // math.prod([len(self.values), *image_shape]), 1)
        ):
            frames = slice(*frames.indices(frame_count))
            sample_range = slice(
                *np.searchsorted(samples.frames, [frames.start, frames.stop]).tolist()
            )
            shape = frames.stop - frames.start, *image_shape
            grid = GridSamples(
                shape, samples.frames[sample_range] - frames.start, samples.points[sample_range]
            )
            tables = grid.positions, grid.phases.astype(np.complex64), _build_gather_indices(grid)
            blocks.append(_DeviceBlock(frames, sample_range, *self.device.put(tables)))
        return blocks


def _build_gather_indices(grid: GridSamples) -> Array:
    """Build `_DeviceBlock.gather_indices`. Repeated samples of a point go in separate layers."""
    order = np.argsort(grid.positions, kind="stable")
    positions = grid.positions[order]
    layers = np.arange(len(order)) - np.searchsorted(positions, positions)
    gather_indices = np.full((layers.max(initial=0) + 1, grid.shape[1]), len(order))
    gather_indices[layers, positions] = order
    return gather_indices
