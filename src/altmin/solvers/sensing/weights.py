"""The weighting of the measurements in the least-squares objective."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from altmin.core.arrays import Array


@dataclass(frozen=True, eq=False)
class MeasurementWeighting:
    """A linear map of the measurements: scale them, mask them, and damp a common direction."""

    mask: Array | None = None
    scales: Array | None = None
    common_direction: Array | None = None
    """A direction among the scaled measurements, which is multiplied by `damping`."""
    damping: float = 1.0
    real: bool = True
    """Whether only real multiples of that direction are damped."""

    @cached_property
    def diagonal(self) -> Array | None:
        if self.scales is None:
            return self.mask
        return self.scales if self.mask is None else self.scales * self.mask

    def forward(self, values: Array) -> Array:
        return self._apply_damping(self._apply_diagonal(values))

    def adjoint(self, values: Array) -> Array:
        return self._apply_diagonal(self._apply_damping(values))

    def select_measurements(self, mask: Array) -> Self:
        """Return the weighting that also zeroes the measurements outside `mask`."""
        if self.mask is not None:
            mask = mask & self.mask
        direction = None if self.common_direction is None else self.common_direction * mask
        return replace(self, mask=mask, common_direction=direction)

    def _apply_diagonal(self, values: Array) -> Array:
        return values if self.diagonal is None else values * self.diagonal

    def _apply_damping(self, values: Array) -> Array:
        direction = self.common_direction
        if direction is None:
            return values
        coefficient = np.vdot(direction, values) / np.vdot(direction, direction).real
        if self.real:
            coefficient = coefficient.real
        return values - (1 - self.damping) * coefficient * direction
