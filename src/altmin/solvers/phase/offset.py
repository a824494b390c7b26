"""The estimation of a constant offset in the measurements, such as a camera's dark level."""

from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.solvers.phase.fit import PhaseFit
from altmin.solvers.phase.local_optimization import Jacobian
from altmin.solvers.phase.magnitudes import TINY, compute_squared_row_norms
from altmin.solvers.phase.noise import apply_noise_model
from altmin.solvers.phase.search import BlockSearch

# The CG solve that projects the offset's direction. Gauss-Newton corrects its inaccuracy.
PROJECTION_TOL = 1e-3
PROJECTION_MAX_ITER = 100


class OffsetStep(NamedTuple):
    """A Gauss-Newton step on the offset, with the signal eliminated. One value per signal."""

    change: Array
    """In the units of y."""
    explained_fraction: Array
    """The predicted decrease of the squared residual norm, as a fraction of it."""
    signal_error: Array
    """The relative error of the signal that the offset's standard error causes."""


def compute_offset_step(fit: PhaseFit) -> OffsetStep:
    """Return the step from the offset that `fit` assumes."""
    change, fraction, error = map(
        np.concatenate, zip(*map(_compute_block_step, fit.search.blocks), strict=True)
    )
    return OffsetStep(change * fit.units[:, 0], fraction, error)


def _compute_block_step(block: BlockSearch) -> OffsetStep:
    A = block.problem.operator
    z = A.forward(block.x)
    data = apply_noise_model(block.problem, z)
    support = np.asarray(block.x.any(0) | ~block.x.any())
    B = (A if support.all() else A.restrict_support(support)).preconditioned
    residual, u = data.linearize(z)
    J = Jacobian(B, u)
    derivative = data.compute_offset_derivative(z)
    c = J.solve_least_squares(derivative, PROJECTION_TOL, PROJECTION_MAX_ITER)
    # Only the component that no change of the signal reproduces identifies the offset.
    derivative = derivative - J.forward(c)
    curvature = compute_squared_row_norms(derivative) + TINY
    change = -np.vecdot(derivative, residual) / curvature
    fraction = change**2 * curvature / (compute_squared_row_norms(residual) + TINY**2)
    residual_dof = np.maximum(data.valid_counts - A.count_parameters(support.sum()), 1)
    variance = compute_squared_row_norms(residual) / residual_dof / curvature
    squared_error = variance * compute_squared_row_norms(B.to_signal_coordinates(c))
    error = np.sqrt(squared_error / (compute_squared_row_norms(block.x) + TINY))
    return OffsetStep(change, fraction, error)
