"""One run of the search under one measurement model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import RunOutcome
from altmin.solvers.phase.multistart import MultiStartSearch
from altmin.solvers.phase.noise import apply_noise_model
from altmin.solvers.phase.residual_effects import ResidualEffects, measure_residual_effects
from altmin.solvers.phase.scaling import PhaseScaling
from altmin.solvers.phase.validation import PhaseInputs

type BatchOutcome = RunOutcome[list[Array], None]


@dataclass(frozen=True, eq=False)
class PhaseFit:
    """The estimates `x`, one per row in internal units, and the run that computed them."""

    inputs: PhaseInputs
    scaling: PhaseScaling
    search: MultiStartSearch
    run: BatchOutcome
    x: Array

    @cached_property
    def z(self) -> Array:
        return self.search.problem.operator.forward(self.x)

    @property
    def is_noisy(self) -> bool:
        """Whether at least half of the default method's estimates have a non-zero residual."""
        residual_rms = np.concatenate([block.residual_rms for block in self.search.blocks])
        return bool(np.mean(residual_rms > self.search.problem.precision) >= 0.5)

    @property
    def unknowns(self) -> Array:
        """`x` in the user's units, before any synthesis."""
        return self.x * self.scaling.signal_scales[:, None]

    @property
    def units(self) -> Array:
        """A column: one internal unit of each signal's measurements, in the units of y."""
        return self.scaling.magnitude_scales[:, None] ** (1 + self.inputs.squared)

    @cached_property
    def effects(self) -> ResidualEffects:
        if not self.is_noisy:
            return ResidualEffects()
        data = apply_noise_model(self.search.problem, self.z)
        return measure_residual_effects(data, self.z, data.linearize(self.z)[0])

    def predict_measurements(self) -> Array:
        """Return the noise-free values of `inputs.y`."""
        return np.abs(self.z).astype(float) ** (1 + self.inputs.squared) * self.units
