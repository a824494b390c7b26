"""Empirical Bayes for a low-rank linear model: its rank, priors and noise maximise the evidence.

With scores ``S = X @ (U @ V.T + specific) + bias``, each stage minimises

    loss(S) + Σ penalty * |parameter|²

by preconditioned L-BFGS. The loss is ``Σ precision * |S - Y|²`` or twice the logistic loss.
Between stages, the penalties and the noise precisions are re-estimated from the effective degrees
of freedom (MacKay, 1992; see `hyperparameters`), components whose signal-to-noise ratio is below
`PRUNE_THRESHOLD` are pruned, and significant singular vectors of the gradient are appended.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared, get_float_info
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.stall import StallCounter
from altmin.linalg.lbfgs import Point, iterate_lbfgs
from altmin.linalg.truncated_svd import compute_truncated_svd
from altmin.solvers.regression import hyperparameters
from altmin.solvers.regression.hyperparameters import TINY, Curvature, RegressionPosterior
from altmin.solvers.regression.problem import (
    LinearModel,
    LossEvaluation,
    ProjectedProblem,
    RegressionProblem,
)

# The maximum number of L-BFGS steps in a stage, and of stages.
STAGE_STEPS = 6
MAX_STAGES = 400
# The fit has converged when a stage gains less than this per degree of freedom.
CONVERGENCE_TOL = 3e-3
# It also stops after this many stages with no lower noise and no higher rank. The second limit
# applies to problems that are not projected, where missing values cause long plateaus.
MAX_STALLED_STAGES = 6
MAX_STALLED_STAGES_UNPROJECTED = 25
# A component is added above this fraction of the largest singular value expected of noise.
ADD_THRESHOLD = 0.9
# A component is pruned when its `component_snr` is at most this.
PRUNE_THRESHOLD = 0.05
# A stage may add this many components, or as many as the model has if that is more.
INITIAL_COMPONENT_COUNT = 4
# The prior variance that the output-specific weights initially add to a score.
INITIAL_SPECIFIC_VARIANCE = 10.0


def maximize_evidence(
    problem: RegressionProblem,
    model: LinearModel,
    max_rank: int | None,
    rng: np.random.Generator,
    initial_posterior: RegressionPosterior | None = None,
) -> Iterator[State[LinearModel, RegressionPosterior]]:
    """Yield the model after each stage, starting from `model`, up to rank `max_rank`.

    The noise variance starts at the total variance of the outputs, and decreases as the fit
    improves. With an `initial_posterior`, the fit continues from it and adds no components.
    """
    max_rank = min(max_rank or min(problem.shape), *problem.shape)
    if initial_posterior is None:
        precision, specific_precision = _initialize_precisions(problem, model)
    else:
        precision = initial_posterior.precision
        specific_precision = initial_posterior.penalty.specific
    evaluation = problem.evaluate_loss(model, precision)
    posterior = None
    add_threshold = np.inf if initial_posterior else ADD_THRESHOLD
    noise_at_pruning = 0.0
    stall = StallCounter(0.99)
    highest_rank = 0
    is_projected = isinstance(problem, ProjectedProblem)
    max_stalled_stages = MAX_STALLED_STAGES if is_projected else MAX_STALLED_STAGES_UNPROJECTED
    for stage in range(MAX_STAGES):
        previous_precision = precision
        # Re-estimate the priors and the noise.
        if problem.is_logistic:
            curvature = hyperparameters.compute_logistic_curvature(
                problem, evaluation, specific_precision
            )
        else:
            curvature = hyperparameters.compute_squared_curvature(
                problem, precision, specific_precision
            )
        if posterior and specific_precision.size:
            specific_precision = hyperparameters.update_specific_precision(
                model,
                curvature,
                specific_precision,
                problem.is_logistic and problem.design.is_sparse,
            )
            model = (
                model if specific_precision.size else model._replace(specific=model.specific[:, :0])
            )
        if posterior and not problem.is_logistic:
            precision = hyperparameters.estimate_noise_precision(problem, evaluation, posterior.dof)
            curvature = hyperparameters.compute_squared_curvature(
                problem, precision, specific_precision
            )
        model = hyperparameters.rotate_to_principal_axes(model, problem, curvature)
        noise_inflation = np.ones(model.rank)
        if posterior and not problem.is_logistic and not specific_precision.size:
            noise_inflation = hyperparameters.estimate_noise_inflation(
                problem, model, evaluation, posterior
            )
        posterior = hyperparameters.compute_posterior(
            problem, model, curvature, precision, specific_precision, noise_inflation
        )
        # Prune and add components. Each pruning raises the threshold, until the noise has halved.
        noise = float(np.mean(1 / precision))
        is_kept = posterior.component_snr > PRUNE_THRESHOLD
        if not is_kept.all():
            add_threshold *= 1.25
            noise_at_pruning = noise
        elif noise < noise_at_pruning / 2:
            add_threshold = ADD_THRESHOLD
            noise_at_pruning = 0.0
        # A rising noise estimate shows that the last components were fitting noise.
        is_noise_rising = (
            is_projected and noise > 1.02 * float(np.mean(1 / previous_precision)) and stage > 0
        )
        add_threshold = (
            np.inf if is_noise_rising and noise > 1.2 * stall.reference else add_threshold
        )
        max_new_count = min(max(INITIAL_COMPONENT_COUNT, model.rank), max_rank - int(is_kept.sum()))
        new_components = LowRank.zeros(problem.shape, problem.dtype)
        if max_new_count > 0 and add_threshold < np.inf:
            dof_fraction = max(1 - posterior.dof.sum() / problem.observed_counts.sum(), 0.02)
            gradient = problem.compute_full_gradient(evaluation) * (-precision / previous_precision)
            new_components = _propose_components(
                problem, gradient, curvature, max_new_count, add_threshold * dof_fraction**0.5, rng
            )
        if is_rank_changed := bool(new_components.rank) or not is_kept.all():
            updated_factors = LowRank(model.U[:, is_kept], model.V[:, is_kept]) + new_components
            model = model._replace(U=updated_factors.left, V=updated_factors.right)
            noise_inflation = np.concatenate(
                [noise_inflation[is_kept], np.ones(new_components.rank)]
            )
            posterior = hyperparameters.compute_posterior(
                problem, model, curvature, precision, specific_precision, noise_inflation
            )
        # Minimise the penalised loss.
        min_gain = CONVERGENCE_TOL * (posterior.dof.sum() + 1)
        previous_evaluation = evaluation
        model, evaluation, gain = _minimize_objective(problem, model, posterior, min_gain / 10)
        if not problem.is_logistic:
            # Rebalancing the factors lowers the objective at every stage but changes no prediction.
            gain = 10 * _compute_prediction_change(previous_evaluation, evaluation, problem)
        residual_norm = (
            float((problem.compute_gradient_energies(evaluation) / precision**2).sum()) ** 0.5
        )
        yield State(model, residual_norm, stoppable=False, is_best=True, learned=posterior)
        stall.update(min(noise, stall.reference), force_reset=model.rank > highest_rank)
        highest_rank = max(model.rank, highest_rank)
        if (gain < min_gain and not is_rank_changed) or (
            stall.count >= max_stalled_stages and not is_noise_rising
        ):
            return


def _compute_prediction_change(
    previous: LossEvaluation, current: LossEvaluation, problem: RegressionProblem
) -> float:
    """Return the squared change in the fitted values, in units of the noise variance."""
    ratio = current.precision / previous.precision
    total = 0.0
    for previous_gradients, current_gradients, columns in zip(
        previous.score_gradients, current.score_gradients, problem.column_slices, strict=True
    ):
        total += float(
            abs_squared(current_gradients - previous_gradients * ratio[columns]).sum(0)
            @ (1 / current.precision[columns])
        )
    return total


def _initialize_precisions(problem: RegressionProblem, model: LinearModel) -> tuple[Array, Array]:
    """Return the initial noise precision, and the prior precision of the specific weights."""
    design = problem.design
    precision = np.ones(problem.shape[1], get_float_info(problem.dtype).dtype)
    if model.rank and not problem.is_logistic:
        precision = hyperparameters.estimate_noise_precision(
            problem, problem.evaluate_loss(model, precision), 0.0
        )
    specific_precision = design.energy.sum() / design.sample_count / INITIAL_SPECIFIC_VARIANCE
    return precision, np.full(model.specific.shape, specific_precision, precision.dtype)


def _propose_components(
    problem: RegressionProblem,
    gradient: Array,
    curvature: Curvature,
    max_new_count: int,
    add_threshold: float,
    rng: np.random.Generator,
) -> LowRank:
    """Return the components of the Newton step above `add_threshold` times the noise edge.

    The search first weights the features by their energy, and then weights all of them equally.
    """
    width, output_count = problem.shape
    energy = problem.design.energy
    row_curvature = curvature.shared @ np.ones((output_count, 1)) + TINY
    column_scales = curvature.shared.T @ np.ones((width, 1)) + TINY
    column_scales = np.sqrt(column_scales / column_scales.sum())
    for weights in (energy / (energy + energy.mean() + TINY), 1.0 * (energy > 0)):
        row_scales = np.sqrt(weights[:, None] / row_curvature)
        whitened = (row_scales * gradient / column_scales.T).astype(problem.dtype)
        U, s, V = compute_truncated_svd(whitened, max_new_count, rng, tol=0.02)
        total = weights.sum() + TINY
        is_kept = s > add_threshold * (
            total**0.5 + ((output_count - 1) * (weights**2).sum() / total) ** 0.5
        )
        if is_kept.any():
            break
    root = np.sqrt(s[is_kept])
    new_components = LowRank(
        row_scales * U[:, is_kept] * root, V[:, is_kept] * root / column_scales
    ).astype(problem.dtype)
    if not problem.is_logistic or not new_components.rank:
        return new_components
    # Limit each score change to 4: Newton's step overshoots on rare labels, whose curvature grows.
    max_abs = np.abs(problem.design.forward(new_components.left)).max(0) * np.abs(
        new_components.right
    ).max(0)
    return LowRank(new_components.left * np.minimum(4 / max_abs, 1), new_components.right)


def _minimize_objective(
    problem: RegressionProblem, model: LinearModel, posterior: RegressionPosterior, min_gain: float
) -> tuple[LinearModel, LossEvaluation, float]:
    """Run up to `STAGE_STEPS` of L-BFGS; return the model, its loss and the total gain."""
    real_dtype = get_float_info(problem.dtype).dtype
    offsets = np.cumsum([parameters.size for parameters in model])[:-1]

    def flatten_model(parts: LinearModel) -> Array:
        pairs = zip(parts, model, strict=True)
        return np.concatenate([np.broadcast_to(a, b.shape).ravel() for a, b in pairs])

    def unflatten_model(x: Array) -> LinearModel:
        return LinearModel(
            *(a.reshape(b.shape) for a, b in zip(np.split(x, offsets), model, strict=True))
        )

    penalty = flatten_model(posterior.penalty).astype(real_dtype)
    inverse_curvature = 1 / flatten_model(posterior.hessian_diagonal).astype(real_dtype)

    def evaluate_objective(x: Array) -> Point[LossEvaluation]:
        evaluation = problem.evaluate_loss(unflatten_model(x), posterior.precision)
        penalty_gradient = penalty * x
        value = evaluation.loss + float(np.vdot(x, penalty_gradient).real)
        return Point(x, value, flatten_model(evaluation.gradient) + penalty_gradient, evaluation)

    initial_point = point = evaluate_objective(flatten_model(model))
    for next_point in islice(
        iterate_lbfgs(evaluate_objective, point, lambda g: inverse_curvature * g), STAGE_STEPS
    ):
        gain = point.value - next_point.value
        point = next_point
        if gain < min_gain:
            break
    return unflatten_model(point.x), point.extra, initial_point.value - point.value
