"""The error of a completion under the joint Laplace approximation of both factors.

The posterior of a fit treats the factor rows as independent. On a band or on loosely linked blocks,
whole groups of rows and columns can change together at little cost in the observed entries, and
those changes dominate the error. They are sampled here by solving the Gauss-Newton equations for
random right-hand sides whose covariance is the Hessian.
"""

from contextlib import suppress

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.normal_equations import (
    MAX_DENSE_COST,
    ReducedSystem,
    compute_grams,
    estimate_dense_cost,
    multiply_blocks,
)
from altmin.solvers.completion.posterior import FactorPosterior, Posterior

# With one dominant direction, these sample sizes give the error to 15% and to 35%.
DENSE_SAMPLE_COUNT = 24
CG_SAMPLE_COUNT = 4
# Floors on the noise variance in internal units. The first with a regular Hessian applies.
NOISE_FLOORS = 1e-10, 1e-7, 1e-4


def estimate_joint_variance(entries: SampledMatrix, posterior: Posterior, scales: Array) -> float:
    """Return the mean variance of a cell, with each column multiplied by its entry of `scales`.

    Return infinity if the Hessian is numerically singular.
    """
    noise_variances = posterior.get_noise_variances(entries.rows.entry_rows, entries.rows.indices)
    for floor in NOISE_FLOORS:
        with suppress(np.linalg.LinAlgError):
            return _sample_variance(entries, posterior, 1 / noise_variances.clip(floor), scales)
    return np.inf


def _sample_variance(
    entries: SampledMatrix, posterior: Posterior, weights: Array, scales: Array
) -> float:
    dtype = np.result_type(entries.dtype, float)
    factors = posterior.factors
    axis_scales = np.ones((entries.shape[0], 1)), scales[:, None]
    tall = entries.to_tall()
    if tall is not entries:
        weights = weights[entries.transpose_indices[1]]
        factors, axis_scales = factors[::-1], axis_scales[::-1]
    U, V = (factor.mean.astype(dtype) for factor in factors)
    is_dense = estimate_dense_cost(tall, posterior.rank) <= MAX_DENSE_COST
    sample_count = DENSE_SAMPLE_COUNT if is_dense else CG_SAMPLE_COUNT
    left_grams = compute_grams(tall.rows, weights, V)
    right_grams = compute_grams(tall.cols, weights[tall.transpose_indices[1]], U)
    left_root = _relax_prior(factors[0], left_grams)
    right_root = _relax_prior(factors[1], right_grams)
    # With C = S Sᴴ for each row, its entries have the bases W B S.
    roots = np.linalg.inv(
        np.linalg.cholesky(left_grams + left_root @ left_root.conj().mT, upper=True)
    )
    left_covariance = roots @ roots.conj().mT
    rows = tall.rows
    bases = np.einsum("ek,ekl->el", weights[:, None] * V[rows.indices], roots[rows.entry_rows])
    system = ReducedSystem(tall, weights, U, V, bases)
    solve = system.factorize(right_root @ right_root.conj().mT)

    rng = np.random.default_rng(0)
    squared_norm = 0.0
    for _ in range(sample_count):
        noise = np.sqrt(weights) * draw_gaussian(rng, weights.shape, dtype)
        left_noise, right_noise = (
            multiply_blocks(root, draw_gaussian(rng, root.shape[::2], dtype))
            for root in (left_root, right_root)
        )
        left_step = multiply_blocks(left_covariance, rows.matmul(noise, V.conj()) + left_noise)
        remainder = noise - weights * rows.predict(left_step, V)
        right_step = solve(system.apply_right_adjoint(remainder) + right_noise)
        gradient = rows.matmul(weights * rows.predict(U, right_step), V.conj())
        left_step = left_step - multiply_blocks(left_covariance, gradient)
        change = LowRank(
            axis_scales[0] * np.hstack([left_step, U]), axis_scales[1] * np.hstack([V, right_step])
        )
        squared_norm += change.norm() ** 2
    return squared_norm / (sample_count * len(U) * len(V))


def _relax_prior(factor: FactorPosterior, grams: Array) -> Array:
    """Return a square root of the prior precision of each row, for joint changes of many rows.

    A rotation of a group of rows leaves their prior density unchanged, but its linearisation does
    not. So a row keeps its prior precision P only to the extent that P determines that row:
    ``P C P`` for the covariance C. The term ``P / rows`` limits a free group to one radian.
    """
    variances, axes = np.linalg.eigh(factor.prior.covariance)
    variances = np.maximum(variances, 1e-12 * (variances[-1] or 1))
    prior_root = axes * np.sqrt(variances)
    identity = np.eye(len(variances))
    shrinkage = np.linalg.inv(prior_root.conj().T @ grams @ prior_root + identity)
    return (axes / np.sqrt(variances)) @ np.linalg.cholesky(shrinkage + identity / len(grams))
