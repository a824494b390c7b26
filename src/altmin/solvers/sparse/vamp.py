"""Vector approximate message passing (VAMP) and expectation propagation, with a learned prior.

Both approximate the posterior mean of x given ``y = A @ x + N(0, σ² I)``. From a Gaussian message
with mean p and variance v, and with ``C = A @ diag(v) @ A.H + σ² I``, one iteration computes::

    r = p + A.H @ C⁻¹ @ (y − A @ p) / diag(A.H @ C⁻¹ @ A)    # pseudo_data ≈ x + N(0, τ)
    x̂ = E[x | r],  α = mean(Var[x | r] / τ)                  # denoising, and its divergence
    v = τ α / (1 − α),  p = x̂ + (x̂ − r) v / τ                # Onsager correction, then damping

With a scalar v this is VAMP (Rangan, Schniter and Fletcher, 2019). With one variance for each
entry it is expectation propagation, which handles any matrix at one factorization per iteration.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.solvers.sparse.dictionary import DenseDictionary, Dictionary, compute_squared_norms
from altmin.solvers.sparse.prior import MixturePrior
from altmin.solvers.sparse.problem import SparseProblem

# The upper bound on α, which keeps v finite.
MAX_DIVERGENCE = 0.98
# A perturbed run adds AR(1) noise to r, with this standard deviation in units of √τ
# and this correlation between iterations.
PERTURBATION_SCALE = 0.2
PERTURBATION_CORRELATION = 0.95
# It also multiplies the denoiser's τ and the divergence by these factors, to sharpen the posterior.
PERTURBED_VARIANCE_SCALE = 0.92
PERTURBED_DIVERGENCE_SCALE = 0.955


class VampIterate(NamedTuple):
    """The posterior marginals after one iteration, with one row for each signal."""

    mean: Array
    variance: Array
    support_probability: Array
    pseudo_data: Array
    noise_variance: Array
    risk: Array
    """The expected squared residual norm on m new measurements."""


class LinearEstimate(NamedTuple):
    """The output of the linear minimum-mean-square-error step, for each column a."""

    correlation: Array
    """``a.H @ C⁻¹ @ residual``"""
    precision: Array
    """``a.H @ C⁻¹ @ a``"""
    cavity_variance: Array
    """τ, the variance of the pseudo-data about x."""
    noise_ratio: Array
    """The multiplicative update of σ² (MacKay's update)."""


class ScalarVarianceEstimator:
    """The linear step of VAMP, with one variance for all entries of a signal.

    The step is n / m times too long along a fully measured direction, such as the mean of an image.
    For stability, the steps of active entries are divided by ``1 + overshoot``.
    """

    def __init__(self, A: Dictionary, full_precision_A: Dictionary, overshoot: float) -> None:
        self.A = A
        self.spectrum = full_precision_A.get_spectrum()
        self.overshoot = overshoot

    def compute_prior_variance(
        self, variance: Array, cavity_variance: Array, divergence: Array
    ) -> Array:
        return cavity_variance * divergence / (1 - divergence)

    def estimate(
        self, residual: Array, prior_variance: Array, noise_variance: Array
    ) -> LinearEstimate:
        spectrum = self.spectrum
        n = self.A.shape[1]
        z, squared_norm = spectrum.solve_covariance(residual, prior_variance, noise_variance)
        weights = spectrum.multiplicities / (prior_variance * spectrum.eigenvalues + noise_variance)
        precision = weights @ spectrum.eigenvalues[:, None] / n
        trace = weights.sum(1, keepdims=True)
        # 1 − v * precision, without cancellation.
        variance_ratio = np.maximum(
            (n - spectrum.multiplicities.sum() + noise_variance * trace) / n, 1e-12
        )
        noise_ratio = squared_norm / (trace + spectrum.nullity / noise_variance)
        return LinearEstimate(self.A.adjoint(z), precision, variance_ratio / precision, noise_ratio)


class DiagonalVarianceEstimator:
    """The linear step of expectation propagation, for one signal, with a variance per entry."""

    overshoot = 0.0

    def __init__(self, A: DenseDictionary) -> None:
        self.spectrum = A.get_spectrum()
        # Orthonormal rows keep the Cholesky factorization accurate for an ill-conditioned A.
        U = self.spectrum.eigenvectors
        self.singular_values = np.sqrt(self.spectrum.eigenvalues)
        self.row_basis = (U / self.singular_values).conj().T @ A.to_dense(U.dtype)

    def compute_prior_variance(
        self, variance: Array, cavity_variance: Array, divergence: Array
    ) -> Array:
        # The divergence of one entry can exceed 1, and clipping it would bias the estimate.
        return (variance + variance.mean() + 1e-9 * cavity_variance.min()) / (2 * (1 - divergence))

    def estimate(
        self, residual: Array, prior_variance: Array, noise_variance: Array
    ) -> LinearEstimate:
        spectrum = self.spectrum
        potrf, trtri = get_lapack_funcs(("potrf", "trtri"), [self.row_basis])
        trmm = get_blas_funcs("trmm", [self.row_basis])
        coordinates, complement_energy = spectrum.split_residual(residual)
        scaled_rows = self.row_basis * np.sqrt(prior_variance)
        covariance = scaled_rows @ scaled_rows.conj().T
        diagonal = np.einsum("ii->i", covariance)
        diagonal += noise_variance[0] / spectrum.eigenvalues + 1e-14 * diagonal
        # L⁻¹, where covariance = L @ L.H.
        whitening = trtri(potrf(covariance, lower=True)[0], lower=True)[0]
        white_columns = trmm(1, whitening, self.row_basis.T, side=1, lower=1, trans_a=1)
        white_residual = (coordinates / self.singular_values) @ whitening.T
        correlation = (white_columns @ white_residual[0].conj()).conj()[None]
        precision = np.maximum(compute_squared_norms(white_columns), 1e-30)[None]
        z = white_residual @ whitening.conj() / self.singular_values
        squared_norm = compute_squared_norms(z) + complement_energy / noise_variance**2
        trace = (
            abs_squared(whitening).sum(0) @ (1 / spectrum.eigenvalues)
            + spectrum.nullity / noise_variance
        )
        cavity_variance = np.maximum(1 / precision - prior_variance, 1e-12 * prior_variance)
        return LinearEstimate(correlation, precision, cavity_variance, squared_norm / trace)


def iterate_vamp(
    problem: SparseProblem,
    estimator: ScalarVarianceEstimator | DiagonalVarianceEstimator,
    prior: MixturePrior,
    damping: float,
    perturb: bool = False,
) -> Iterator[VampIterate]:
    """Yield iterates indefinitely. With `perturb`, add noise to r and do not learn σ²."""
    m, n = problem.A.shape
    real_dtype = problem.y.real.dtype
    prior_mean = problem.zeros()
    prior_variance = np.full((len(problem.y), 1), 1 / n)
    min_variance = (10 * np.finfo(real_dtype).eps) ** 2 / m
    learn_noise = problem.noise_std is None and not perturb
    if problem.noise_std is None:
        noise_variance = np.full_like(prior_variance, min_variance if perturb else 0.01 / m)
    else:
        noise_variance = np.maximum(
            (problem.noise_std / problem.y_norms[:, None]) ** 2, min_variance
        )
    variance_scale = PERTURBED_VARIANCE_SCALE if perturb else 1
    rng = np.random.default_rng(problem.seed)
    perturbation = prior_mean
    while True:
        # Linear step. For m < n, τ is recalibrated from the residual; otherwise σ² determines it.
        residual = problem.residual(prior_mean)
        linear = estimator.estimate(residual, prior_variance, noise_variance)
        precision = linear.precision.astype(real_dtype)
        calibration = (abs_squared(linear.correlation) / precision).mean(1, keepdims=True)
        pseudo_data = prior_mean + linear.correlation / precision
        cavity_variance = np.maximum(
            linear.cavity_variance * (calibration if m < n else 1), min_variance
        )

        # Denoising step.
        denoiser_input = pseudo_data
        if perturb:
            innovation = draw_gaussian(rng, pseudo_data.shape, pseudo_data.dtype)
            innovation_scale = (1 - PERTURBATION_CORRELATION**2) ** 0.5
            perturbation = PERTURBATION_CORRELATION * perturbation + innovation_scale * innovation
            cavity_std = np.sqrt(cavity_variance).astype(real_dtype)
            denoiser_input = pseudo_data + PERTURBATION_SCALE * cavity_std * perturbation
        mean, variance, support_probability = prior.denoise(
            denoiser_input, cavity_variance * variance_scale
        )
        if learn_noise:
            noise_variance = np.maximum(
                noise_variance * np.clip(linear.noise_ratio, 0.3, 10), min_variance
            )
        if m < n:
            # p is an extrinsic estimate, so its residual acts as a held-out residual.
            risk = compute_squared_norms(residual)
        else:
            risk = compute_squared_norms(problem.residual(mean)) + 2 * variance.sum(1)
        yield VampIterate(
            mean,
            variance,
            support_probability,
            pseudo_data,
            noise_variance[:, 0],
            risk.astype(float),
        )

        # Onsager correction and damping.
        derivatives = variance / cavity_variance.astype(real_dtype)
        divergence = np.clip(
            derivatives.mean(1, keepdims=True), 1e-9, MAX_DIVERGENCE * variance_scale
        )
        if perturb:
            divergence *= PERTURBED_DIVERGENCE_SCALE / PERTURBED_VARIANCE_SCALE
        new_variance = estimator.compute_prior_variance(variance, cavity_variance, divergence)
        gain = (new_variance / cavity_variance).astype(real_dtype)
        update = mean + (mean - pseudo_data) * gain - prior_mean
        step_size = damping / (1 + estimator.overshoot * np.minimum(derivatives, 1))
        prior_mean = prior_mean + update * step_size
        prior_variance = (
            (1 - damping) * np.sqrt(prior_variance) + damping * np.sqrt(new_variance)
        ) ** 2
