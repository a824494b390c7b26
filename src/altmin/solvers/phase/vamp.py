"""Vector approximate message passing for magnitudes (Schniter, Rangan and Fletcher, 2016).

It approximates the posterior mean of x. Gaussian messages about ``z = A x`` alternate between
the likelihood of the magnitudes and the prior on x. A stage with input N(r, v), posterior mean
m(r) and mean divergence α = ⟨m′(r)⟩ sends the extrinsic message::

    r ← (m(r) − α r) / (1 − α),    v ← v α / (1 − α)

The noise variance and the sparsity are estimated by expectation-maximisation.
"""

import numpy as np
from array_api_compat import array_namespace

from altmin.core.arrays import Array
from altmin.core.thresholding import denoise_bernoulli_gaussian
from altmin.solvers.phase.local_optimization import (
    LINEAR_REGIME_RMS,
    Candidate,
    Optimization,
    StopCondition,
)
from altmin.solvers.phase.magnitudes import (
    TINY,
    MagnitudeData,
    compute_squared_row_norms,
    to_single_precision,
)
from altmin.solvers.phase.preconditioning import PreconditionedOperator

# The lower bound on the variance of a message, and on that of the noise.
MIN_VARIANCE = 1e-12
# The number of iterations between convergence checks.
CHECK_INTERVAL = 10


def _compute_row_means(values: Array) -> Array:
    return array_namespace(values).sum(values, axis=1, keepdims=True) / values.shape[1]


def _compute_circular_variance(t: Array, is_complex: bool) -> Array:
    """Return ``1 − E[cos θ]`` for a phase error θ, or a sign, with concentration `t`."""
    xp = array_namespace(t)
    if not is_complex:
        return 1 - xp.tanh(t)
    # Approximates E[cos θ] = I₁(2t) / I₀(2t) to within 0.3%, at a tenth of the cost.
    t = 2 * xp.minimum(t, 1e15)
    correction = 0.75 + 7.5 / (5 + t * t)
    root = xp.sqrt(t * t + correction)
    return (0.5 + correction / (root + t)) / (0.5 + root)


def _compute_likelihood_message(
    data: MagnitudeData, mean: Array, variance: Array, noise_variance: Array
) -> tuple[Array, Array, Array]:
    """Return the extrinsic mean and variance for z ~ N(mean, variance), and the noise variance."""
    xp = data.xp
    y = data.y
    total_variance = variance + noise_variance
    modulus = xp.abs(mean) + TINY
    is_complex = mean.dtype != modulus.dtype
    circular_variance = _compute_circular_variance(y * modulus / total_variance, is_complex)
    # The posterior of the noisy measurement y exp(iθ): its radial offset and its variance.
    offset = data.apply_mask(y - modulus - y * circular_variance)
    posterior_variance = y * y * circular_variance * (2 - circular_variance)
    if data.valid_mask is not None:
        posterior_variance = xp.where(data.valid_mask, posterior_variance, total_variance)
    posterior_variance = _compute_row_means(posterior_variance)
    gain = variance / total_variance
    reduction = xp.maximum(gain * (1 - posterior_variance / total_variance), 1e-3)  # 1 − α
    mean_square = _compute_row_means(offset * offset) + posterior_variance
    noise_variance = (1 - gain) ** 2 * mean_square + gain * noise_variance
    return (
        mean * (1 + gain / reduction * offset / modulus),
        xp.maximum(variance * (1 - reduction) / reduction, MIN_VARIANCE),
        xp.maximum(noise_variance, MIN_VARIANCE),
    )


class GaussianPrior:
    """An i.i.d. Gaussian prior on x, or on the search coordinates c if `is_isotropic`."""

    damping = 0.7

    def __init__(self, B: PreconditionedOperator, c: Array, is_isotropic: bool) -> None:
        self.B = B
        variances = np.ones_like(B.scales) if is_isotropic else B.scales**2
        self.variances = variances * (B.shape[0] / variances.sum())
        self.least_squares_solution = c

    def update_posterior(self, z: Array, z_variance: Array) -> tuple[Array, Array]:
        """Return the mean of c given ``z = B c + N(0, z_variance)``, and its degrees of freedom."""
        self.least_squares_solution = self.B.solve_least_squares(z, self.least_squares_solution)
        gain = self.variances / (self.variances + z_variance / self.B.real_dimension_ratio)
        self.c = gain * self.least_squares_solution
        return self.c, gain.sum(1, keepdims=True)

    @property
    def x(self) -> Array:
        return self.B.to_signal_coordinates(self.c)


class SparsePrior:
    """A Bernoulli-Gaussian prior on x, whose first message is N(x, variance)."""

    # Larger steps lose the few correct entries of the initial support.
    damping = 0.3

    def __init__(
        self,
        B: PreconditionedOperator,
        x: Array,
        variance: Array,
        sparsity: float,
        max_sparsity: float,
    ) -> None:
        self.B = B
        self.x = x
        self.mean = x
        self.variance = variance
        self.mean_coordinates = B.to_search_coordinates(x)
        self.sparsity = np.full_like(variance, sparsity)
        self.max_sparsity = max_sparsity
        self.energy = variance * x.shape[1] + compute_squared_row_norms(x)[:, None]
        # Without an SVD, the non-zero singular values are assumed to be equal.
        self.rank_fraction = min(B.real_dimension_ratio * B.shape[0] / B.shape[1], 1.0)
        self.eigenvalues = B.scales**2 / self.rank_fraction

    def update_posterior(self, z: Array, z_variance: Array) -> tuple[Array, Array]:
        """Return the mean of c given ``z = B c + N(0, z_variance)``, and its degrees of freedom."""
        B = self.B
        n = self.x.shape[1]
        z_variance = z_variance / B.real_dimension_ratio
        solution = B.solve_least_squares(z, self.mean_coordinates)

        # The LMMSE stage sends the message N(r, r_variance) about x.
        gain = self.eigenvalues / (self.eigenvalues + z_variance / self.variance)
        reduction = np.clip(gain.sum(1, keepdims=True) * (self.rank_fraction / n), 1e-9, 0.999)
        step = gain / reduction * (solution - self.mean_coordinates)
        r = self.mean + B.to_signal_coordinates(step)
        r_variance = np.maximum(self.variance * (1 - reduction) / reduction, MIN_VARIANCE / n)

        # The denoiser sends its damped extrinsic message back.
        self.x, x_variance, self.support_probability = denoise_bernoulli_gaussian(
            r, r_variance, self.sparsity / n, self.energy / self.sparsity
        )
        expected_sparsity = self.support_probability.sum(1, keepdims=True)
        self.sparsity = np.clip(expected_sparsity, min(2, self.max_sparsity), self.max_sparsity)
        alpha = np.clip(_compute_row_means(x_variance) / r_variance, 1e-6, 0.9)
        self.mean = self.mean + self.damping * ((self.x - alpha * r) / (1 - alpha) - self.mean)
        extrinsic_variance = r_variance * alpha / (1 - alpha)
        self.variance = self.variance + self.damping * (extrinsic_variance - self.variance)

        self.mean_coordinates = B.to_search_coordinates(self.mean)
        gain = self.eigenvalues / (self.eigenvalues + z_variance / self.variance)
        c = self.mean_coordinates + gain * (solution - self.mean_coordinates)
        return c, self.rank_fraction * gain.sum(1, keepdims=True)


def run_vamp(
    B: PreconditionedOperator,
    data: MagnitudeData,
    prior: GaussianPrior | SparsePrior,
    mean: Array,
    variance: Array,
    max_iter: int,
    should_stop: StopCondition,
) -> Optimization:
    """Pass messages from z ~ N(mean, variance), until `should_stop` or `max_iter`."""
    data = data.to_single_precision()
    noise_variance = np.full_like(variance, 0.01)
    previous_modulus = np.zeros_like(data.y)
    is_converged = np.zeros(len(mean), bool)
    for iteration in range(1, max_iter + 1):
        r, r_variance, noise_variance = _compute_likelihood_message(
            data, mean, variance, noise_variance
        )
        c, dof = prior.update_posterior(r, r_variance)
        z = B.forward(c)
        alpha = np.minimum(dof / (B.real_dimension_ratio * B.shape[0]), 0.99)
        mean = mean + prior.damping * ((z - alpha * r) * (1 / (1 - alpha)) - mean)
        variance = variance + prior.damping * (r_variance * alpha / (1 - alpha) - variance)
        if iteration % CHECK_INTERVAL == 0 or iteration == max_iter:
            modulus = np.abs(z)
            residual_rms = to_single_precision(data.compute_residual_rms(modulus))
            candidate = Candidate(prior.x, residual_rms)
            change = np.sqrt(compute_squared_row_norms(modulus - previous_modulus) / z.shape[1])
            previous_modulus = modulus
            is_converged |= (residual_rms < LINEAR_REGIME_RMS / 5) | (change < 0.01 * residual_rms)
            yield candidate
            if should_stop(candidate, is_converged):
                break
    return candidate
