"""The error estimate of a fit with a nonzero residual."""

from itertools import islice

import numpy as np

from altmin.core.arrays import draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.nonlinearity import estimate_gain_error, has_curved_trend
from altmin.linalg.conjugate_gradient import iterate_cg
from altmin.solvers.sensing.gauss_newton import SensingFit, denoise_candidates
from altmin.solvers.sensing.problem import MatrixSensingProblem
from altmin.solvers.sensing.scaling import SensingScaling
from altmin.solvers.sensing.steps import GaussNewtonModel, SingularTriplets, find_candidates
from altmin.solvers.sensing.uniqueness import draw_perturbation

# The maximum number of omitted components that the error estimate includes.
MAX_RESIDUAL_COMPONENTS = 6
# The probe for unmeasured directions stops at these limits on its iterations and its relative
# residual, or once its error is negligible.
MAX_PROBE_ITERATIONS = 200
MIN_PROBE_RESIDUAL = 1e-6
NEGLIGIBLE_PROBE_ERROR = 0.01


def find_residual_components(problem: MatrixSensingProblem, fit: SensingFit) -> LowRank:
    """Return the significant components of the residual, which exist if the rank is too low."""
    svd = fit.svd
    if not (count := min(min(problem.shape) - len(svd.s), MAX_RESIDUAL_COMPONENTS)):
        return svd.select_components(slice(0)).matrix
    candidates = find_candidates(problem, svd, fit.residual, svd.V[:, :0], count)
    return denoise_candidates(candidates, fit.ridge, accept_all=False).matrix


def linearize_fit(problem: MatrixSensingProblem, fit: SensingFit) -> GaussNewtonModel:
    """Return the single-precision model at `fit` that the error estimates share."""
    # Fix the phases of the singular vectors, so that a draw is independent of the SVD routine.
    U, s, V = fit.svd
    phases = np.sign(U.sum(0)) + (U.sum(0) == 0)
    svd = SingularTriplets(U / phases, s, V * phases)
    return GaussNewtonModel(problem, svd, fit.ridge.compute_weights(s), single_precision=True)


def estimate_relative_error(
    model: GaussNewtonModel, noise_std: float, scaling: SensingScaling, omitted: LowRank
) -> float:
    """Return the relative norm of `omitted` plus a draw from the linearised posterior."""
    problem = model.problem
    svd = model.svd
    scale = noise_std * (len(problem) / problem.equation_count) ** 0.5
    # Each real equation and each real parameter gets a normal deviate of unit variance.
    measurement_noise = draw_gaussian(problem.rng, problem.y.shape, problem.y.dtype)
    measurement_noise, prior_noise = (
        x * (2**0.5 if np.iscomplexobj(x) else 1)
        for x in (measurement_noise, draw_perturbation(problem, svd))
    )
    rhs = (
        problem.step * model.tangent.adjoint(measurement_noise)
        + (problem.step * model.weights) ** 0.5 * prior_noise
    )
    perturbation = model.tangent.to_matrix(scale * model.solve(rhs, 1e-3))
    return (
        scaling.to_user_units(perturbation + omitted).norm()
        / scaling.to_user_units(svd.matrix).norm()
    )


def estimate_unmeasured_error(
    model: GaussNewtonModel, fit: SensingFit, scaling: SensingScaling, noise_error: float
) -> float:
    """Return the relative error in directions that A barely measures, or 0 if it is negligible.

    Each factor is perturbed by a matrix of its own size in the user's units, and the perturbation
    is recovered from its measurements. The part that is not recovered is the error. It is
    negligible below `noise_error`.
    """
    problem = model.problem
    svd = model.svd
    X = scaling.to_user_units(fit.svd.matrix)
    U, s, V = X.svd()
    norm = X.norm()
    rng = np.random.default_rng(0)
    # Entries of equal magnitude give each row and column exactly its expected error.
    dU, dV = (
        np.sign(draw_gaussian(rng, factor.shape, problem.dtype)) * s / len(factor) ** 0.5
        for factor in (U, V)
    )
    probe = scaling.to_internal_units(LowRank(dU, V)) @ svd.V.conj()
    if not problem.psd:
        right_probe = scaling.to_internal_units(LowRank(U, dV)).T @ svd.U.conj()
        probe = np.vstack([probe, right_probe])
    probe = probe.astype(problem.dtype)
    iterates = iterate_cg(model.apply_hessian, model.tangent.apply_gram(probe))
    error = 0.0
    for recovered, residual_norm in islice(iterates, MAX_PROBE_ITERATIONS):
        error = scaling.to_user_units(model.tangent.to_matrix(probe - recovered)).norm() / norm
        if error < max(noise_error, NEGLIGIBLE_PROBE_ERROR):
            return 0.0
        if residual_norm < MIN_PROBE_RESIDUAL:
            break
    return error


def estimate_nonlinearity_error(problem: MatrixSensingProblem, fit: SensingFit) -> float:
    """Return the relative error of scale that a curved response causes, or 0 if there is none."""
    # `SensingFit.residual` is the fitted values minus the measurements.
    residuals = -fit.residual.real[problem.observed_mask]
    fitted = problem.weighted_y.real[problem.observed_mask] - residuals
    return estimate_gain_error(residuals, fitted) if has_curved_trend(residuals, fitted) else 0.0
