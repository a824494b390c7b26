"""Evidence updates of the noise and the Gaussian priors, and the penalty that they imply.

Every coefficient has a diagonal posterior: with curvature h from the data and prior precision α,
it uses h / (h + α) degrees of freedom. A prior's variance is then its coefficients' squared norm
over their degrees of freedom (MacKay, 1992).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.solvers.regression.problem import LinearModel, LossEvaluation, RegressionProblem

# Added to denominators to avoid division by zero.
TINY = 1e-30
# An output's noise variance is shrunk to the pooled variance with this many pseudo-observations.
POOLED_COUNT = 5.0
# The lower bound on an output's noise variance, as a fraction of the pooled variance.
MIN_NOISE_RATIO = 0.02
# The prior precision of a label's bias.
BIAS_PRECISION = 0.02
# The score test for full-rank signal is significant above this many standard errors.
SCORE_TEST_THRESHOLD = 4.0
# The output-specific weights are dropped below this many degrees of freedom per output.
MIN_SPECIFIC_DOF = 0.5
# A feature's prior is shrunk to the common prior, and a weight's prior to its feature's, as if
# by this many degrees of freedom. The weights then have heavy tails.
TAIL_DOF = 3.0


@dataclass(frozen=True, eq=False)
class Curvature:
    """The diagonal of half the Hessian of the loss, in each coefficient and in each bias."""

    total: Any
    """Features by outputs: an array, or a `LowRank` of rank one."""
    bias: Array
    shared: Any
    """The part of `total` that acts on ``U @ V.T`` once the specific weights are marginalised."""


@dataclass(frozen=True, eq=False)
class RegressionPosterior:
    """The hyperparameters, and the diagonal posterior of a `LinearModel` under them."""

    precision: Array
    """The inverse of each output's noise variance."""
    penalty: LinearModel
    hessian_diagonal: LinearModel
    """The diagonal of half the Hessian of the loss and the penalty."""
    ridge: Array
    """For each component, in units of the design's energy."""
    variance: Array
    """The posterior variance of each output's coefficients, summed over the features."""
    component_snr: Array
    """Each component's fitted energy over its degrees of freedom."""
    dof: Array
    """The degrees of freedom that each output uses."""
    leverage: Array
    """The degrees of freedom that the low-rank part uses in each column of the design."""


def estimate_noise_precision(
    problem: RegressionProblem, evaluation: LossEvaluation, dof: Array | float
) -> Array:
    """Return each output's residual degrees of freedom over its sum of squares, with pooling."""
    squared_residuals = problem.compute_gradient_energies(evaluation) / evaluation.precision**2
    residual_dof = np.maximum(problem.observed_counts - dof, 0.02 * problem.observed_counts)
    pooled = squared_residuals.sum() / residual_dof.sum()
    noise = (squared_residuals + POOLED_COUNT * pooled) / (residual_dof + POOLED_COUNT)
    return 1 / np.clip(noise, max(MIN_NOISE_RATIO * pooled, TINY), 2.0)


def compute_squared_curvature(
    problem: RegressionProblem, precision: Array, specific_precision: Array
) -> Curvature:
    """Return the curvature of the squared loss. `specific_precision` is empty if unused."""
    design = problem.design
    bias_curvature = precision * problem.observed_counts
    total = LowRank(design.energy[:, None], bias_curvature[:, None] / design.sample_count)
    if not specific_precision.size:
        return Curvature(total, bias_curvature, total)
    dense = total.to_dense()
    typical_curvature = precision - design.is_orthogonal * bias_curvature / design.sample_count
    return Curvature(
        dense,
        bias_curvature,
        _compute_shared_curvature(problem, dense + TINY, specific_precision, typical_curvature),
    )


def compute_logistic_curvature(
    problem: RegressionProblem, evaluation: LossEvaluation, specific_precision: Array
) -> Curvature:
    """Return the curvature of the logistic loss, which is ``p (1 - p)`` in each score."""

    def compute_block_curvature(index: int) -> tuple[Array, Array, Array]:
        columns = problem.column_slices[index]
        error_probability = np.abs(evaluation.score_gradients[index])
        score_curvature = error_probability - error_probability * error_probability
        total = problem.design.estimate_weighted_energy(score_curvature) + 1e-12
        bias_curvature = (
            np.ones(len(score_curvature), score_curvature.dtype) @ score_curvature + 1e-12
        )
        if not specific_precision.size:
            return total, bias_curvature, total
        typical_curvature = np.einsum("il,il->l", score_curvature, score_curvature) / bias_curvature
        return (
            total,
            bias_curvature,
            _compute_shared_curvature(
                problem, total, specific_precision[:, columns], typical_curvature
            ),
        )

    total, bias_curvature, shared = zip(
        *problem.pool.map(compute_block_curvature, range(len(problem.column_slices))), strict=True
    )
    return Curvature(np.hstack(total), np.concatenate(bias_curvature), np.hstack(shared))


def _compute_shared_curvature(
    problem: RegressionProblem, total: Array, specific_precision: Array, typical_curvature: Array
) -> Array:
    """Return `total` with the specific weights marginalised, by three fixed-point iterations.

    Their posterior variance in a score reduces a sample's curvature by the factor
    ``1 / (1 + typical_curvature * score_variance)``.
    """
    retained_fraction = np.ones_like(typical_curvature)
    for _ in range(3):
        score_variance = (
            problem.design.energy
            / problem.design.sample_count
            @ (1 / (total * retained_fraction + specific_precision))
        )
        retained_fraction = 1 / (1 + typical_curvature * score_variance)
    return 1 / (1 / (total * retained_fraction) + 1 / specific_precision)


def estimate_remainder_precision(
    problem: RegressionProblem, gradient: Array, posterior: RegressionPosterior
) -> float:
    """Estimate the prior precision of the full-rank signal that remains in `gradient`.

    Return infinity unless a score test exceeds `SCORE_TEST_THRESHOLD` standard errors.
    """
    H = compute_squared_curvature(problem, posterior.precision, gradient[:, :0]).total.to_dense()
    expected = H * np.maximum(1 - posterior.leverage[:, None] / len(H.T), 0)
    excess = (abs_squared(gradient) - expected).sum()
    null_std = (2 * (expected * H).sum()) ** 0.5
    return float((H * H).sum() / excess) if excess > SCORE_TEST_THRESHOLD * null_std else np.inf


def update_specific_precision(
    model: LinearModel, curvature: Curvature, specific_precision: Array, by_feature: bool
) -> Array:
    """Return the next prior precision of the specific weights, or an empty array to drop them."""
    dof = curvature.shared / specific_precision
    squared_norms = abs_squared(model.specific) + TINY
    if dof.sum() < MIN_SPECIFIC_DOF * len(model.V):
        return specific_precision[:, :0]
    common_precision = float(dof.sum() / squared_norms.sum())
    if not by_feature:
        return np.full_like(specific_precision, common_precision)
    feature_precision = (dof.sum(1) + TAIL_DOF) / (
        squared_norms.sum(1) + TAIL_DOF / common_precision
    )
    return (dof + TAIL_DOF) / (squared_norms + TAIL_DOF / feature_precision[:, None])


def rotate_to_principal_axes(
    model: LinearModel, problem: RegressionProblem, curvature: Curvature
) -> LinearModel:
    """Return `model` with balanced components that are orthogonal in the curvature's metric."""
    row_scales = np.sqrt(problem.design.energy + TINY)[:, None]
    bias_curvature = curvature.bias + 1e-3 * curvature.bias.mean()
    column_scales = np.sqrt(bias_curvature / bias_curvature.mean())[:, None]
    axes = LowRank(model.U * row_scales, model.V * column_scales).truncated(tol=1e-14)
    U, V = np.where(row_scales > 1e-10, axes.left / row_scales, 0), axes.right / column_scales
    return model._replace(U=U.astype(problem.dtype), V=V.astype(problem.dtype))


def compute_posterior(
    problem: RegressionProblem,
    model: LinearModel,
    curvature: Curvature,
    precision: Array,
    specific_precision: Array,
    noise_inflation: Array,
) -> RegressionPosterior:
    """Update the priors of `U` and `V`, and return the diagonal posterior under them.

    `noise_inflation` is the result of `estimate_noise_inflation`. `h_u` and `h_v` are the
    curvatures of the factors, and `alpha` and `beta` the prior precisions of their columns.
    """
    design = problem.design
    width, output_count = problem.shape
    u2, v2 = abs_squared(model.U).astype(float), abs_squared(model.V).astype(float)
    h_u, h_v = curvature.shared @ v2, curvature.shared.T @ u2
    max_dof = np.inf if design.is_orthogonal or specific_precision.size else design.sample_count
    alpha, dof_u = _solve_prior_precision(h_u / noise_inflation, u2.sum(0), max_dof)
    beta, dof_v = _solve_prior_precision(h_v, v2.sum(0), np.inf)
    # The rank² parameters of U R, V R^-T change no prediction, so they are counted only once.
    overlap = model.rank / (width + output_count)
    component_dof_u = dof_u.sum(0) * max(1 - overlap * output_count / max(width, 1), 0)
    dof_v = dof_v * max(1 - overlap * width / output_count, 0)
    energy = (h_u * u2).sum(0) + TINY
    # Each factor's posterior variance penalises the other, which shrinks noise components to zero.
    penalty_u = alpha * noise_inflation + h_u * dof_v.sum(0) / energy
    penalty_v = beta + h_v * component_dof_u * noise_inflation / energy
    output_fractions = h_v * v2 / energy
    dof = dof_v.sum(1) + output_fractions @ component_dof_u
    if specific_precision.size:
        shared_fraction = curvature.shared.sum(0) / (curvature.total.sum(0) + TINY)
        dof = dof * shared_fraction + (curvature.shared / specific_precision).sum(0)
    penalty_bias = np.full(model.bias.shape, BIAS_PRECISION * problem.is_logistic)
    penalty = LinearModel(penalty_u, penalty_v, penalty_bias, specific_precision)
    hessian_diagonal = LinearModel(
        penalty_u + curvature.total @ v2,
        penalty_v + curvature.total.T @ u2,
        penalty_bias + curvature.bias[: len(penalty_bias)] + TINY,
        specific_precision + curvature.total if specific_precision.size else specific_precision,
    )
    variance_u, variance_v = (1 - dof_u) / alpha, 1 / (h_v + beta) * (dof_v > 0)
    variance = variance_u.sum(0) @ v2.T + variance_v @ u2.sum(0)
    prior_variance = v2 @ (1 / alpha)
    if specific_precision.size:
        variance = variance * shared_fraction + (
            (1 - curvature.shared / specific_precision) / specific_precision
        ).sum(0)
        prior_variance = prior_variance + 1 / specific_precision.mean(0)
    return RegressionPosterior(
        precision,
        penalty,
        hessian_diagonal,
        ridge=alpha * noise_inflation * design.energy.sum() / (h_u.sum(0) + TINY),
        variance=variance + (design.feature_count - width) * prior_variance,
        component_snr=energy / (component_dof_u * noise_inflation + dof_v.sum(0) + 1),
        dof=dof + bool(model.bias.size),
        leverage=dof_u.sum(1) + (h_u * u2 / energy) @ dof_v.sum(0),
    )


def estimate_noise_inflation(
    problem: RegressionProblem,
    model: LinearModel,
    evaluation: LossEvaluation,
    posterior: RegressionPosterior,
) -> Array:
    """Return the noise variance along each column of `V`, relative to independent outputs.

    Without it, noise that is correlated across outputs is fitted as signal if features are many.
    """
    expected = (posterior.precision * problem.observed_counts) @ abs_squared(model.V) + TINY
    h = problem.design.energy[:, None] * expected / problem.design.sample_count
    max_dof = np.inf if problem.design.is_orthogonal else problem.design.sample_count
    ratio = problem.compute_directional_energies(evaluation, model.V) / expected
    noise_inflation = np.ones(model.rank)
    for _ in range(3):
        used_dof = (
            _solve_prior_precision(h / noise_inflation, abs_squared(model.U).sum(0), max_dof)[
                1
            ].sum(0)
            / problem.design.sample_count
        )
        noise_inflation = np.maximum(
            np.sqrt(noise_inflation * ratio / np.maximum(1 - used_dof, 0.02)), 1
        )
    return noise_inflation


def _solve_prior_precision(h: Array, squared_norms: Array, max_dof: float) -> tuple[Array, Array]:
    """Return each column's prior precision, and each coefficient's degrees of freedom under it.

    Solves MacKay's fixed point by Newton's method in log t. With a non-orthogonal design, a
    column's degrees of freedom are bounded by `max_dof`, which is then the number of samples.
    """
    squared_norms = squared_norms + TINY
    # For the effective precision t, Σ h / (h + t) = 1 / (1 / (t squared_norms) + 1 / max_dof).
    t = len(h) / squared_norms + h.sum(0) * max(1 / max_dof - 1 / (len(h) or 1), 0)
    for _ in range(6):
        dof = h / (h + t)
        used_dof = dof.sum(0) + TINY
        target_dof = 1 / (1 / (t * squared_norms) + 1 / max_dof)
        derivative = 2 - np.einsum("jk,jk->k", dof, dof) / used_dof - target_dof / max_dof
        t = t * np.exp(np.clip(np.log(used_dof / target_dof) / (derivative + 1e-9), -4, 4))
    dof = h / (h + t)
    return (dof.sum(0) + TINY) / squared_norms, dof
