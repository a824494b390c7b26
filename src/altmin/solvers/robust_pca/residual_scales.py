"""The scale of the residual of a robust fit, as a product of row and column factors."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np

from altmin.core.arrays import Array, abs_squared, get_float_info
from altmin.core.lowrank import LowRank
from altmin.core.outliers import compute_scale_update
from altmin.core.records import Key, register_record
from altmin.solvers.robust_pca.kernels import ColumnSums, RowUpdate
from altmin.solvers.robust_pca.problem import ResidualScales, RobustPCAProblem

# A column whose median absolute deviation is within this factor of the median column's has unit 1.
MAX_COMMON_UNIT_RATIO = 3.0
# A row's or column's factor may decrease to MIN_SCALE_FACTOR if it has MIN_RESIDUAL_DOF residual
# degrees of freedom, and otherwise to 1. Without a bound, the fit would overfit that row, which
# would decrease its factor further.
MIN_SCALE_FACTOR = 0.3
MIN_RESIDUAL_DOF = 50
# The number of entries per column from which its unit is estimated.
UNIT_SAMPLE_SIZE = 60
# The global scale is held at least this many times above the largest step of any row or column.
MIN_SCALE_TO_STEP_RATIO = 3.0
# The scale is frozen if that holds it more than this many times above its estimate.
FROZEN_SCALE_RATIO = 2.0
# A row or column whose RMS step is below this, in units of its scale, has converged.
STEP_TOL = 0.003


@register_record("residual_scale")
@dataclass(frozen=True, eq=False)
class ScaleModel:
    """The scale at (i, j): `global_scale` times the `units` and `factors` of row i and column j."""

    global_scale: Annotated[float, Key("global_scale")]
    units: Annotated[tuple[Array, Array], Key("axis_units")]
    factors: Annotated[tuple[Array, Array], Key("axis_factors")]
    log_factor_errors: Annotated[tuple[Array, Array], Key("log_factor_standard_errors")]
    """The standard error of the logarithm of each factor."""
    is_frozen: Annotated[bool, Key("is_scale_frozen")] = False
    """Whether `global_scale` is held far above the residual until a row or column converges."""

    @classmethod
    def from_estimate(cls, problem: RobustPCAProblem, estimate: LowRank) -> Self:
        """Initialise `global_scale` from the residual, and `units` from the user's columns."""
        real_dtype = get_float_info(problem.dtype).dtype
        ones = np.ones(problem.shape[0], real_dtype), np.ones(problem.shape[1], real_dtype)
        column_units = _estimate_units(problem, 0 if problem.transposed else 1).astype(real_dtype)
        scale_model = cls(
            1.0,
            (column_units, ones[1]) if problem.transposed else (ones[0], column_units),
            ones,
            ones,
        )
        magnitudes = np.abs(problem.compute_sampled_residual(estimate, scale_model.scales))
        median_scale = (
            float(np.median(magnitudes[magnitudes > 0]))
            if magnitudes.any()
            else problem.typical_magnitude
        )
        return replace(scale_model, global_scale=max(3 * median_scale, _compute_min_scale(problem)))

    def make_uniform(self, global_scale: float) -> Self:
        """Return a model whose scale is `global_scale` at every entry."""
        ones = np.ones_like(self.units[0]), np.ones_like(self.units[1])
        return type(self)(global_scale, ones, ones, self.log_factor_errors)

    @property
    def scales(self) -> ResidualScales:
        rows, cols = (unit * factor for unit, factor in zip(self.units, self.factors, strict=True))
        return ResidualScales(rows, cols * self.global_scale)

    def update_from_pass(
        self,
        problem: RobustPCAProblem,
        row_update: RowUpdate,
        column_sums: ColumnSums,
        bases: tuple[Array, Array],
        squared_steps: tuple[Array, Array],
    ) -> Self:
        """Return the model re-estimated from a pass with Cauchy weights.

        `bases` holds the orthonormal factors, and `squared_steps` the squared norm of the step of
        each row and of each column.
        """
        rank = bases[0].shape[1]
        weights = row_update.weight_sum, column_sums.weight_sum
        energies = row_update.energy[:, 0], column_sums.energy
        parameter_count = rank * (sum(problem.shape) - rank)
        overall_ratio = compute_scale_update(
            energies[0].sum(), weights[0].sum(), problem.entry_count, parameter_count
        )
        factors = []
        residual_dofs = []
        scale_ratio = 1 / float(overall_ratio)
        max_step = 0.0
        for axis, counts in enumerate(problem.observed_counts):
            length = problem.shape[1 - axis]
            fitted_dof = rank + np.minimum(abs_squared(bases[axis]).sum(1), 1) * (length - rank)
            factor = self.factors[axis] * compute_scale_update(
                energies[axis], weights[axis], counts, fitted_dof
            )
            median_scale = float(np.median(factor[counts >= min(rank + 2, counts.max())]))
            factors.append(factor / median_scale)
            residual_dofs.append(np.maximum(counts - fitted_dof, 1))
            scale_ratio *= median_scale
            # With a step below STEP_TOL, a large residual is noise and not lack of convergence.
            steps = np.sqrt(squared_steps[axis] / length)
            max_step = max(
                max_step, float((steps * self.factors[axis])[steps > STEP_TOL].max(initial=0))
            )
        # If the scale fell below a row's error, its weights would vanish and it could not converge.
        hold_factor = max(min(MIN_SCALE_TO_STEP_RATIO * max_step, 1.0) / scale_ratio, 1.0)
        rows, cols = (
            np.maximum(
                factor / hold_factor,
                np.where(
                    (residual_dof < MIN_RESIDUAL_DOF) | (hold_factor > 1), 1, MIN_SCALE_FACTOR
                ),
            )
            for factor, residual_dof in zip(factors, residual_dofs, strict=True)
        )
        real_dtype = self.units[0].dtype
        global_scale = max(
            self.global_scale * scale_ratio * hold_factor, _compute_min_scale(problem)
        )
        log_factor_errors = residual_dofs[0] ** -0.5, residual_dofs[1] ** -0.5
        return type(self)(
            global_scale,
            self.units,
            (rows.astype(real_dtype), cols.astype(real_dtype)),
            log_factor_errors,
            hold_factor > FROZEN_SCALE_RATIO,
        )

    def limit_factors(self, max_factor: float) -> Self:
        rows, cols = (np.minimum(factor, max_factor) for factor in self.factors)
        return replace(self, factors=(rows, cols))

    def drop_insignificant_factors(self, max_factor: float = np.inf) -> Self:
        """Reset factors within three standard errors of 1, and cap the others at `max_factor`."""
        rows, cols = (
            np.where(abs(np.log(factor)) > 3 * log_error, np.minimum(factor, max_factor), 1)
            for factor, log_error in zip(self.factors, self.log_factor_errors, strict=True)
        )
        return replace(self, factors=(rows, cols))


def _compute_min_scale(problem: RobustPCAProblem) -> float:
    return float(get_float_info(problem.dtype).eps) * problem.typical_magnitude or 1.0


def _estimate_units(problem: RobustPCAProblem, axis: int) -> Array:
    """Return the factor by which each deviation along `axis` is outside the common range.

    The deviation is the median absolute deviation. The range is set by `MAX_COMMON_UNIT_RATIO`.
    """
    length = problem.shape[1 - axis]
    step = max(problem.entry_count // problem.shape[axis] // UNIT_SAMPLE_SIZE, 1)
    if problem.entry_count < 15 * problem.shape[axis] or length < 2:
        return np.ones(problem.shape[axis])
    rows = problem.subsample_entries(axis, step).real
    deviations = compute_row_medians(np.abs(rows - compute_row_medians(rows)[:, None]))
    is_varying = deviations > 1e-6 * np.abs(
        rows[:, 0], where=~np.isnan(rows[:, 0]), out=0 * deviations
    )
    if not is_varying.any():
        return np.ones(len(rows))
    ratios = np.where(is_varying, deviations / np.median(deviations[is_varying]), 1)
    return ratios / ratios.clip(1 / MAX_COMMON_UNIT_RATIO, MAX_COMMON_UNIT_RATIO)


def compute_row_medians(rows: Array) -> Array:
    """Return the upper median of each row, ignoring NaN. `np.nanmedian` is ten times slower."""
    middle_indices = np.count_nonzero(~np.isnan(rows), 1) // 2
    return np.sort(rows)[np.arange(len(rows)), middle_indices]
