"""The ridge penalty that the default algorithm derives from its residual.

The back-projected residual is modelled as a noise matrix whose largest singular value is
`noise_edge`. The optimal denoiser maps a singular value z to ``sqrt(z² − noise_edge²)`` (Gavish
and Donoho, 2017). The minimisers of this penalty are the fixed points of message passing with
that denoiser. So it needs no schedule: it decreases with the residual, down to the noise level.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from altmin.core.arrays import Array
from altmin.core.records import Key, register_record
from altmin.solvers.sensing.problem import MatrixSensingProblem

# The grid on which `Ridge.from_residual` solves for `dof_fraction`.
_DOF_FRACTION_GRID = np.geomspace(1e-4, 1, 100)


@register_record("sensing_ridge")
@dataclass(frozen=True)
class Ridge:
    noise_edge: Annotated[float, Key("noise_edge")]
    dof_fraction: Annotated[float, Key("residual_dof_fraction")]
    """The residual degrees of freedom, as a fraction of the equations."""

    @classmethod
    def from_residual(
        cls,
        problem: MatrixSensingProblem,
        singular_values: Array,
        residual_norm: float,
        penalty_scale: float = 1.0,
    ) -> Self:
        """Build the ridge for a fit, with its threshold multiplied by `penalty_scale`."""
        n, q = problem.shape
        s = singular_values.astype(float)
        density = problem.count_parameters(min(n, q)) / problem.equation_count
        threshold = (
            penalty_scale * residual_norm * (problem.step * density) ** 0.5 * (n**-0.5 + q**-0.5)
            or 1e-30
        )
        parameter_fractions = (
            np.diff([problem.count_parameters(k) for k in range(len(s) + 1)])
            / problem.equation_count
        )

        # A component's effective parameter count grows with s / noise_edge, and the edge is
        # threshold / dof_fraction. Solve dof_fraction + used_fraction = 1.
        used_fractions = (
            2 * s / (s + np.hypot(s, threshold / _DOF_FRACTION_GRID[:, None]))
        ) @ parameter_fractions
        dof_fraction = float(np.interp(1, _DOF_FRACTION_GRID + used_fractions, _DOF_FRACTION_GRID))
        return cls(threshold / dof_fraction, dof_fraction)

    @property
    def activation_threshold(self) -> float:
        """The penalty's slope at zero: a component with a smaller gradient stays at zero."""
        return self.noise_edge * self.dof_fraction

    def compute_weights(self, s: Array) -> Array:
        """Return the penalty on each column of ``U * s`` and ``V * s``, for the loss step ‖r‖²."""
        relative = s / self.noise_edge
        return self.dof_fraction / (relative * (relative + np.hypot(relative, 1)))
