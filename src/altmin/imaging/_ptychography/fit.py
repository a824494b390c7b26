"""One reconstruction under one model of the images."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from altmin.core.arrays import Array
from altmin.core.driver import RunOutcome
from altmin.core.residuals import Effect, measure_neighbor_correlation
from altmin.imaging._ptychography.joint_recovery import HoldoutEvaluation
from altmin.imaging._ptychography.model import PtychographyModel
from altmin.imaging._ptychography.problem import PtychographyProblem
from altmin.imaging._ptychography.scaling import PtychographyScaling
from altmin.imaging._ptychography.validation import PtychographyInputs

# The smallest correlation of adjacent residuals that counts as a model error. White noise leaves
# −0.06 to 0.06, and a pure model error 0.4 to 0.6.
MIN_CORRELATION = 0.15

type PtychographyOutcome = RunOutcome[PtychographyModel, HoldoutEvaluation | None]


@dataclass(frozen=True, eq=False)
class PtychographyFit:
    """A run, with the problem that it solved."""

    inputs: PtychographyInputs
    scaling: PtychographyScaling
    problem: PtychographyProblem
    bright_field: PtychographyModel
    run: PtychographyOutcome

    @cached_property
    def model(self) -> PtychographyModel:
        # A run that stops during calibration has a spectrum that covers only the inner LEDs.
        return self.run.state.estimate.pad_spectrum(self.problem.leds)

    @cached_property
    def losses(self) -> Array:
        return self.problem.compute_losses(self.model, self.problem.all_images)

    @cached_property
    def correlation(self) -> Effect:
        """The correlation of the residuals of adjacent pixels, on a sample of the images."""
        problem = self.problem
        images = problem.sample_images(np.flatnonzero(problem.energies))
        residuals = problem.predict_amplitudes(self.model, images) - problem.amplitudes[images]
        return measure_neighbor_correlation(residuals)

    @property
    def has_model_error(self) -> bool:
        return self.correlation.exceeds(MIN_CORRELATION)
