"""Assessment of principal components, under white noise or under a learned noise model."""

from dataclasses import replace
from typing import Any

import numpy as np

from altmin.core.arrays import Array, compute_rms, draw_gaussian
from altmin.core.assessment import Assessment
from altmin.core.lowrank import LowRank
from altmin.core.result import Verdict, get_working_precision
from altmin.operators.base import Operator
from altmin.solvers.pca.equalization import EqualizedFit
from altmin.solvers.pca.principal_axes import SingularSpectrum

# Random vectors on which an exact estimate must agree with the matrix.
EXACTNESS_PROBE_COUNT = 4
# The probes may exceed the working precision by this factor, for their own variance and rounding.
EXACTNESS_MARGIN = 4
NO_SIGNAL_REASON = "No component exceeds the noise level: more rows would reveal any weak ones."


def estimate_subspace_error(
    values: Array, rank: int, noise: float, shape: tuple[int, int]
) -> float:
    """Estimate the sine of the angle error of component `rank`, from the singular `values`.

    Uses the spiked model (Benaych-Georges and Nadakuditi, 2012). Any value after `rank` counts as
    signal, with which the last component may also mix.
    """
    if not rank or rank == shape[1] or not noise:
        return 0.0 if rank else 1.0
    n, q = shape
    observed_power = (float(values[rank - 1]) / noise) ** 2
    if observed_power <= (n**0.5 + q**0.5) ** 2:
        return 1.0
    signal_power = (
        (observed_power - n - q) / 2 * (1 + (1 - 4 * n * q / (observed_power - n - q) ** 2) ** 0.5)
    )
    squared_sine = (q - rank) * (signal_power + n) / (signal_power * (signal_power + q))
    if len(values) > rank:
        next_power = (float(values[rank]) / noise) ** 2
        squared_sine += (observed_power + next_power) / max(observed_power - next_power, 1e-9) ** 2
    return min(squared_sine, 1.0) ** 0.5


def assess_spectrum(
    spectrum: SingularSpectrum, rank: int, mean_energy: float, is_converged: bool, unit: float
) -> Assessment[float]:
    """Assess the leading `rank` components, and return the subspace error as the `details`.

    `mean_energy` is the squared norm of the mean term. `unit` converts noise to the user's units.
    """
    n, q = spectrum.shape
    tail_energies = spectrum.compute_tail_energies()
    signal_rank = spectrum.estimate_signal_rank()
    exact_rank = spectrum.find_exact_rank()
    noise = float(spectrum.estimate_noise(signal_rank))
    fitted_noise_energy = noise**2 * (rank * (n + q - rank) + q * (mean_energy > 0))
    missed_energy = tail_energies[rank] - tail_energies[max(rank, signal_rank)]
    signal_energy = (
        max(tail_energies[0] + mean_energy - noise**2 * n * q, fitted_noise_energy) or 1.0
    )
    explained = 1 - tail_energies[rank] / (tail_energies[0] or np.inf)
    error = float((fitted_noise_energy + missed_energy) / signal_energy) ** 0.5
    sine = estimate_subspace_error(spectrum.values[: max(signal_rank, rank)], rank, noise, (n, q))
    # Full rank reproduces any matrix, including its noise.
    if exact_rank is not None and exact_rank <= rank and exact_rank < min(n, q):
        reason = f"Rank {rank} reproduces every entry."
        return Assessment(Verdict.EXACT, reason, error, noise * unit, details=sine)
    verdict, reason, remedy = _compare_ranks(rank, signal_rank, explained, is_converged)
    return Assessment(verdict, reason, error, noise * unit, remedy=remedy, details=sine)


def assess_against_equalized_fit(
    fields: dict[str, Any], fit: EqualizedFit, is_converged: bool
) -> Assessment[float]:
    """Assess the array `fields` of a result by their distance from `fit`, and by its own error."""
    reference = fit.build_estimate()
    reference_norm = reference.norm()
    is_same_fit = fields.get("noise_model") is fit.noise_model
    distance = 0.0 if is_same_fit else (fields["estimate"] - reference).norm()
    error_norm = np.hypot(distance, fit.error_norm)
    error = float(error_norm / (reference_norm or error_norm or 1))
    components = fields["components"]
    rank, signal_rank = len(components), fit.centred.rank
    explained = float(fields["explained_variance_ratio"].sum())
    cause = fit.noise_model.describe()
    verdict, reason, remedy = _compare_ranks(rank, signal_rank, explained, is_converged, cause)
    sine = 1.0
    if 0 < rank <= signal_rank:
        spectrum = fit.spectrum
        noise = float(spectrum.estimate_noise(signal_rank))
        sine = estimate_subspace_error(spectrum.values[:signal_rank], rank, noise, spectrum.shape)
        overlaps = components.conj() @ fit.centred.right[:, :rank]
        sine = min(sine**2 + max(1 - np.linalg.norm(overlaps, -2) ** 2, 0), 1) ** 0.5
    noise_level = compute_rms(fit.noise_model.column_scales)
    return Assessment(verdict, reason, error, noise_level, remedy=remedy, details=float(sine))


def confirm_exactness[Details](
    assessment: Assessment[Details], X: Any, estimate: LowRank, rng: np.random.Generator
) -> Assessment[Details]:
    """Withdraw an exact verdict unless `estimate` and the complete `X` agree on random vectors."""
    if assessment.best_verdict is not Verdict.EXACT:
        return assessment
    probes = draw_gaussian(rng, (X.shape[1], EXACTNESS_PROBE_COUNT), estimate.dtype)
    if isinstance(X, Operator):
        expected = X.forward(probes.T.reshape(-1, *X.in_shape)).reshape(len(probes.T), -1).T
    else:
        expected = X @ probes
    residual = compute_rms(expected - estimate @ probes) / (compute_rms(expected) or 1)
    if residual <= EXACTNESS_MARGIN * get_working_precision(estimate.dtype):
        return assessment
    return replace(
        assessment,
        best_verdict=Verdict.APPROXIMATE,
        reason=f"The returned factors leave a relative residual of {residual:.2g}.",
        error_estimate=residual,
    )


def _compare_ranks(
    rank: int, signal_rank: int, explained: float, is_converged: bool, cause: str = ""
) -> tuple[Verdict, str, str]:
    """Return the verdict, reason and remedy. `cause` describes noise that is not white."""
    description = f"Rank {rank} explains {explained:.1%} of the variance"
    if not is_converged:
        return Verdict.UNRELIABLE, f"{description}, but the fit stopped before converging.", ""
    if not signal_rank:
        return Verdict.UNRELIABLE, NO_SIGNAL_REASON, ""
    if signal_rank > rank:
        remedy = "more components exceed the noise level, so increase the rank"
        finding = "and more components exceed the noise level: increase the rank"
    elif signal_rank < rank:
        remedy = f"only {signal_rank} components exceed the noise level, so decrease the rank"
        finding = f"but only {signal_rank} components exceed the noise level"
    else:
        remedy = "the components are weak relative to the noise, so use more rows or columns"
        finding = "and the residual is consistent with noise"
    suffix = f"; {cause}" if cause else ""
    return Verdict.APPROXIMATE, f"{description}, {finding}{suffix}.", remedy + suffix
