"""Weights that precondition measurements with unequal energies or a common mean."""

from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.context import SolveContext
from altmin.solvers.sensing.gauss_newton import gauss_newton
from altmin.solvers.sensing.problem import MatrixSensingProblem
from altmin.solvers.sensing.weights import MeasurementWeighting

# Measurements are rescaled if their effective sample size, (Σ e)² / Σ e² for energies e, is at most
# this fraction of their count.
MIN_EFFECTIVE_FRACTION = 0.6
# The measurements' mean is damped if its energy is this multiple of that for zero-mean matrices.
MIN_COMMON_ENERGY_RATIO = 4.0
# Limits on the pilot fits that estimate the noise floor.
MAX_PILOT_FITS = 3
MAX_PILOT_ITERATIONS = 20


def balance_measurements(
    problem: MatrixSensingProblem, rank: int | None, context: SolveContext
) -> MatrixSensingProblem:
    """Return `problem` with weights on its measurements, if they need any.

    The error variance of a measurement is modelled as proportional to ``energy + floor``. Short
    pilot fits provide the residuals from which the floor is estimated.
    """
    energies = problem.compute_energies()
    is_used = problem.observed_mask & (energies > 0)
    if not (is_used.any() and problem.norm):
        return problem
    energies = energies / energies[is_used].max()
    if (
        energies[is_used].mean() ** 2
        > MIN_EFFECTIVE_FRACTION * abs_squared(energies[is_used]).mean()
    ):
        return _damp_common_direction(problem)
    floor = float(np.median(energies[is_used]))
    for _ in range(MAX_PILOT_FITS):
        pilot = _scale_measurements(problem, energies, floor)
        states = gauss_newton(pilot, rank)
        label = "Weighting the measurements"
        run = context.run_pilot(
            states, pilot, pilot.dtype, label=label, tol=1e-6, max_iter=MAX_PILOT_ITERATIONS
        )
        squared_residuals = abs_squared(
            problem.residual(run.state.estimate)[is_used].astype(complex)
        )
        floor, previous_floor = _estimate_noise_floor(squared_residuals, energies[is_used]), floor
        if run.state.residual <= 1e-6 or previous_floor / 4 < floor < 4 * previous_floor:
            break
    return _scale_measurements(problem, energies, floor)


def _estimate_noise_floor(squared_residuals: Array, energies: Array) -> float:
    """Return the maximum-likelihood floor for variances proportional to ``energies + floor``."""
    floors = np.geomspace(np.quantile(energies, 0.05), 1, 30)
    profiles = (energies + floor for floor in floors)
    costs = [
        np.log((squared_residuals / profile).mean() + 1e-300) + np.log(profile).mean()
        for profile in profiles
    ]
    return float(floors[np.argmin(costs)])


def _scale_measurements(
    problem: MatrixSensingProblem, energies: Array, floor: float
) -> MatrixSensingProblem:
    """Weight each squared residual by ``1 / (energy + floor)``, preserving the total energy."""
    weights = 1 / (energies + floor)
    observed_mask = problem.observed_mask
    weights *= energies[observed_mask].sum() / (weights * energies)[observed_mask].sum()
    weighting = replace(problem.weighting, scales=np.sqrt(weights).astype(problem.y.real.dtype))
    return _damp_common_direction(problem.with_weighting(weighting))


def _damp_common_direction(problem: MatrixSensingProblem) -> MatrixSensingProblem:
    """Damp the dominant direction that a common mean of the A[i] causes, as in 0/1 masks."""
    if problem.is_rank_one:
        # Whitening the vectors has already removed this direction.
        return problem
    mean = problem.adjoint_dense(np.full_like(problem.y, (problem.step / len(problem)) ** 0.5))
    mean_norm = float(np.linalg.norm(mean))
    if mean_norm**2 < MIN_COMMON_ENERGY_RATIO * (1 + mean.size / len(problem)):
        return problem
    direction = problem.forward_dense(mean / mean_norm) * problem.step**0.5
    gain = float(np.linalg.norm(direction))
    weighting = problem.weighting
    is_real = problem.dtype.kind != "c"
    return problem.with_weighting(
        MeasurementWeighting(weighting.mask, weighting.scales, direction / gain, 1 / gain, is_real)
    )
