"""Assessment of a non-negative factorisation."""

from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array
from altmin.core.assessment import Assessment
from altmin.core.lowrank import LowRank
from altmin.core.result import Verdict, get_working_precision
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.matrix_validation import find_undetermined_rows_and_columns
from altmin.solvers.nmf.problem import NMFProblem
from altmin.solvers.pca.noise_estimation import Residuals
from altmin.solvers.pca.noise_model import MIN_DIMENSION, NoiseModel, scale_matrix
from altmin.solvers.pca.principal_axes import SingularSpectrum
from altmin.solvers.pca.result import PCAResult

# A completion that leaves this many times more noise has failed, and is no evidence.
MAX_REFERENCE_NOISE_RATIO = 3.0
# The number of singular values of the residual that are compared with the noise edge.
MISSED_COMPONENT_COUNT = 5
# The margin on that edge, for the tails of count noise.
RESIDUAL_EDGE_MARGIN = 1.1
# The lowest residual variance of a row or column, relative to the mean.
MIN_VARIANCE_RATIO = 0.02


def assess_factorization(
    problem: NMFProblem,
    estimate: LowRank,
    residual: float,
    is_converged: bool,
    reference: PCAResult | None,
) -> Assessment[None]:
    """Assess the product of the factors. The factors themselves need not be unique.

    Parameters
    ----------
    problem
        The unweighted matrix.
    estimate
        The returned factors, divided by `problem.unit`.
    residual
        Their relative residual.
    is_converged
        Whether the fit converged.
    reference
        An independent fit without the sign constraint, in the user's units.
    """
    n, q = problem.shape
    rank = estimate.rank
    parameter_count = rank * (n + q - rank)
    residual_energy = (residual * problem.norm) ** 2
    noise = (residual_energy / max(problem.entry_count - parameter_count, 1)) ** 0.5
    estimate_norm = estimate.norm() or 1
    error = _estimate_error_norm(problem, estimate, noise) / estimate_norm
    assessment: Assessment[None] = Assessment(Verdict.UNRELIABLE, "", error, noise * problem.unit)
    if problem.observed_mask is not None and problem.entry_count <= parameter_count:
        reason = (
            f"The problem is underdetermined: rank {rank} could fit any {problem.entry_count:,} "
            "entries. Decrease the rank, or observe more entries."
        )
        return replace(assessment, reason=reason)
    noise_model = None if reference is None else reference.noise_model
    has_repeated_noise = noise_model is not None and any(noise_model.repeat_counts)
    if residual <= get_working_precision(problem.dtype) and not has_repeated_noise:
        return _assess_exact_fit(problem, estimate, assessment, reference)
    description = f"Rank {rank} leaves a relative residual of {residual:.3g}"
    remedy = "a higher rank would reduce it" if is_converged else "increase max_iter"
    cause = "the components are weak relative to the noise, or too few entries determine them"
    if (
        reference is not None
        and problem.observed_mask is not None
        and reference.noise_level > MAX_REFERENCE_NOISE_RATIO * assessment.noise_level
    ):
        reference = None
    if reference is not None and reference.rank:
        error = _combine_with_reference(problem, estimate, error, reference)
        if reference.rank > rank:
            cause = remedy = f"{reference.rank} components exceed the noise, so increase the rank"
        elif reference.rank < rank:
            cause = remedy = f"only {reference.rank} components exceed the noise level"
        if reference.noise_model is not None:
            remedy += f"; {reference.noise_model.describe()}"
            cause += f"; {reference.noise_model.describe()}"
    elif not _has_structure(problem, estimate, residual_energy):
        reason = f"{description}, which is consistent with noise: X has no low-rank structure."
        return replace(assessment, reason=reason)
    is_cross_checked = reference is not None and reference.rank and problem.observed_mask is None
    if not is_cross_checked and min(n, q) >= MIN_DIMENSION:
        fitted_norm, missed_norm = _analyze_residuals(problem, estimate)
        if problem.observed_mask is None:
            error = fitted_norm / estimate_norm
        if missed_norm > error * estimate_norm:
            cause = remedy = "the residual has components above the noise, so increase the rank"
        error = float(np.hypot(error, missed_norm / estimate_norm))
    if not is_converged:
        error = max(error, residual) if reference is None else error
        cause = "the fit stopped before converging, so increase max_iter"
    return replace(
        assessment,
        best_verdict=Verdict.APPROXIMATE,
        reason=f"{description}; {remedy}.",
        error_estimate=error,
        remedy=cause,
    )


def _combine_with_reference(
    problem: NMFProblem, estimate: LowRank, error: float, reference: PCAResult
) -> float:
    """Return the relative error, given the first-order `error` under white noise."""
    reference_estimate = reference.estimate * (1 / problem.unit)
    reference_norm = reference_estimate.norm() or 1
    distance = (estimate - reference_estimate).norm() / reference_norm
    reference_error = reference.error_estimate or 0.0
    if problem.observed_mask is not None:
        # Both fits extrapolate, so either may account for the distance.
        return max(error, distance / 2**0.5, reference_error)
    if estimate.rank < reference.rank:
        return float(np.hypot(distance, reference_error))
    # Up to the reference's own error, the distance may be noise that the constraint removed.
    return max(distance, reference_error)


def _estimate_error_norm(problem: NMFProblem, estimate: LowRank, noise: float) -> float:
    """Return the first-order error for white noise, over observed and missing entries."""
    n, q = problem.shape
    rank = estimate.rank
    parameter_count = rank * (n + q - rank)
    mask = problem.observed_mask
    if mask is None:
        return noise * parameter_count**0.5
    # Missing entries inflate the error by the ratio of full to observed residual dof.
    inflation = max(n * q - parameter_count, 1) / max(problem.entry_count - parameter_count, 1)
    U, s, V = estimate.astype(float).svd()
    posterior_energy = _sum_posterior_variances(mask, V, s, noise) + _sum_posterior_variances(
        mask.T, U, s, noise
    )
    return max(noise**2 * parameter_count * inflation, posterior_energy) ** 0.5


def _analyze_residuals(problem: NMFProblem, estimate: LowRank) -> tuple[float, float]:
    """Return the norms of the noise in `estimate`, and of the components that it misses.

    Both allow for noise that differs by row and by column.
    """
    X = problem.values
    n, q = problem.shape
    if problem.observed_mask is not None:
        X = np.where(problem.observed_mask > 0, X, estimate.to_dense())
    residuals = Residuals(X, estimate, has_robust_scales=False)
    scales = [np.ones(n), np.ones(q)]
    for axis in 1, 0:
        variances = (
            residuals.sum_squares(NoiseModel(scales[0], scales[1]), axis) / problem.shape[1 - axis]
        )
        scales[axis] = np.sqrt(np.maximum(variances, MIN_VARIANCE_RATIO * variances.mean() + 1e-30))
    U, _, V = estimate.svd()
    fitted_energy = 0.0
    for basis, own_scales, other_scales in (U, *scales), (V, *scales[::-1]):
        fitted_energy += (own_scales**2 @ basis**2).sum() * (other_scales**2).sum()
    rank = estimate.rank
    fitted_energy *= n * q / (max(n - rank, 1) * max(q - rank, 1)) * (1 - rank / (n + q))
    negated = LowRank(-estimate.left / scales[0][:, None], estimate.right / scales[1][:, None])
    U, s, V = compute_truncated_svd(
        scale_matrix(X, 1 / scales[0], 1 / scales[1]),
        min(MISSED_COMPONENT_COUNT, n, q),
        problem.rng,
        plus=negated,
        tol=0.1,
    )
    signal_values = np.sqrt(np.maximum(s**2 - (RESIDUAL_EDGE_MARGIN * (n**0.5 + q**0.5)) ** 2, 0))
    missed = LowRank(scales[0][:, None] * U * signal_values, scales[1][:, None] * V)
    return float(fitted_energy) ** 0.5, missed.norm() * n * q / problem.entry_count


def _sum_posterior_variances(mask: Array, basis: Array, values: Array, noise: float) -> float:
    """Sum the variances of all rows' coefficients in the orthonormal `basis`, given `mask`.

    The prior variances are the mean squares of the fitted coefficients. Where a row's observed
    entries do not determine a coefficient, as when large values are missing, its prior remains.
    """
    prior_stds = values / len(mask) ** 0.5
    scaled = basis * prior_stds
    rank = len(values)
    grams = mask @ (scaled[:, :, None] * scaled[:, None]).reshape(len(basis), -1)
    eigenvalues, vectors = np.linalg.eigh(grams.reshape(-1, rank, rank))
    noise_variance = max(noise**2, 1e-30)
    fractions = noise_variance / (np.maximum(eigenvalues, 0) + noise_variance)
    return float(((prior_stds**2 @ vectors**2) * fractions).sum())


def _has_structure(problem: NMFProblem, estimate: LowRank, residual_energy: float) -> bool:
    """Return whether any component exceeds noise with the energy `residual_energy`."""
    n, q = problem.shape
    observed_fraction = problem.entry_count / np.prod(problem.shape, dtype=float)
    values = estimate.singular_values()[: max(min(n, q) - 1, 1)]
    spectrum = SingularSpectrum(values, residual_energy / observed_fraction**2, (n, q))
    return min(n, q) < 3 or spectrum.estimate_signal_rank() > 0


def _assess_exact_fit(
    problem: NMFProblem,
    estimate: LowRank,
    assessment: Assessment[None],
    reference: PCAResult | None,
) -> Assessment[None]:
    """Complete the `assessment` of a fit that has no residual."""
    description = f"Rank {estimate.rank} reproduces every entry"
    truncated_estimate = estimate.truncated(tol=get_working_precision(problem.dtype))
    if truncated_estimate.rank == min(problem.shape):
        error = None
        if reference is not None and reference.rank:
            error = _combine_with_reference(problem, estimate, 0.0, reference)
        return replace(
            assessment,
            best_verdict=Verdict.APPROXIMATE,
            reason=f"{description}, as full rank does for any matrix, including its noise.",
            error_estimate=error,
            remedy="full rank reproduces any matrix, including its noise, so decrease the rank",
        )
    if problem.observed_mask is None:
        reason = f"{description}; other factors may have the same product."
        return replace(assessment, best_verdict=Verdict.EXACT, reason=reason)
    rows, cols = find_undetermined_rows_and_columns(
        problem.observed_mask > 0, truncated_estimate, problem.pool, problem.rng
    )
    if not (rows.any() or cols.any()):
        reason = f"{description}, and no other product of that rank does."
        return replace(assessment, best_verdict=Verdict.EXACT, reason=reason, error_estimate=0.0)
    finding = f"the observed entries do not determine {rows.sum()} rows and {cols.sum()} columns"
    undetermined_fraction = 1 - float((1 - rows.mean()) * (1 - cols.mean()))
    return replace(
        assessment,
        best_verdict=Verdict.APPROXIMATE,
        reason=f"{description}, but {finding}.",
        error_estimate=undetermined_fraction**0.5,
        remedy=finding,
    )
