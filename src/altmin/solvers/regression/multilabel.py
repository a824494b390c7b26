"""Multi-label learning: log-odds from a shared low-rank part and label-specific weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.assessment import Assessment, BaselineCheck, build_result_fields
from altmin.core.context import SolveContext
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.holdout import compute_holdout_size, select_random
from altmin.core.lowrank import LowRank
from altmin.core.result import Result, Verdict
from altmin.core.validation import check_rank
from altmin.solvers.regression.design import DesignMatrix
from altmin.solvers.regression.empirical_bayes import maximize_evidence
from altmin.solvers.regression.holdout import DEFAULT_HOLDOUT_SIZE, MAX_HOLDOUT_SIZE, HoldoutLosses
from altmin.solvers.regression.hyperparameters import RegressionPosterior
from altmin.solvers.regression.problem import LinearModel, RegressionProblem
from altmin.solvers.regression.validation import validate_regression_data

type LabelState = State[LinearModel, RegressionPosterior | None]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LabelResult(Result[LowRank]):
    """The log-odds are ``X @ (estimate + label_weights) + intercept``."""

    label_weights: Array | None
    """The label-specific weights, features by labels, or None if the evidence removed them."""
    intercept: Array

    def compute_log_odds(self, X: Any) -> Array:
        scores = X @ self.estimate.left @ self.estimate.right.T + self.intercept
        return scores if self.label_weights is None else scores + X @ self.label_weights


def fit_labels(X: Any, Y: Any, rank: int | None, context: SolveContext) -> LabelResult:
    """Fit a logistic model of the labels `Y` (0, 1, or NaN for missing), up to rank `rank`.

    The first stages exclude a holdout, whose log-loss is assessed. The last use all samples.
    """
    X, Y = _validate_label_data(X, Y, rank)
    rng = context.rng
    design = DesignMatrix(X, np.float32, center=True, output_count=Y.shape[1])
    labelled_indices = np.flatnonzero(~np.isnan(Y).all(1))
    holdout_size = compute_holdout_size(
        len(labelled_indices),
        divisor=10,
        target_size=DEFAULT_HOLDOUT_SIZE,
        max_size=MAX_HOLDOUT_SIZE,
    )
    holdout_indices = select_random(labelled_indices, holdout_size, rng)
    holdout_results: list[HoldoutLosses] = []

    def iterate_stages() -> Iterator[LabelState]:
        training_labels = Y.copy()
        training_labels[holdout_indices] = np.nan
        training_problem = RegressionProblem(design, training_labels, pool, is_logistic=True)
        baseline_model = _build_baseline_model(training_problem)
        state: LabelState = State(baseline_model, 0)
        if design.energy.any():
            for state in maximize_evidence(training_problem, baseline_model, rank, rng):
                problem.call_count = training_problem.call_count
                yield state
        losses = (
            _compute_log_losses(design, model, Y, holdout_indices)
            for model in (state.estimate, baseline_model)
        )
        holdout_results.append(HoldoutLosses(*losses))
        if state.learned is None:
            yield State(_build_baseline_model(problem), problem.norm)
        else:
            yield from maximize_evidence(problem, state.estimate, rank, rng, state.learned)

    with context.open_executor() as pool:
        problem = RegressionProblem(design, Y, pool, is_logistic=True)
        run = context.run_fit(iterate_stages(), problem, np.float32, label="Learning labels")
    model: LinearModel = run.state.estimate
    if not holdout_results:
        holdout_results.append(
            HoldoutLosses(
                *(
                    _compute_log_losses(design, m, Y, holdout_indices)
                    for m in (model, _build_baseline_model(problem))
                )
            )
        )
    shared = LowRank(design.to_user_units(model.U.astype(float)), model.V.astype(float))
    specific = design.to_user_units(model.specific.astype(float)) if model.specific.size else None
    offset = design.shift @ shared + (0 if specific is None else design.shift @ specific)
    noise_level = run.state.residual * problem.norm / float(problem.observed_counts.sum()) ** 0.5
    assessment = _assess_holdout(holdout_results[0], run.converged, noise_level)
    return LabelResult(
        estimate=shared,
        label_weights=specific,
        intercept=model.bias - offset,
        **build_result_fields(assessment, run, context.method_name),
    ).warn_if_unreliable()


def _validate_label_data(X: Any, Y: Any, rank: int | None) -> tuple[Any, Array]:
    X, Y = validate_regression_data(X, Y)
    check_rank(rank, (X.shape[1], Y.shape[1]))
    if (is_invalid := (Y != 0) & (Y != 1) & ~np.isnan(Y)).any():
        row, col = np.argwhere(is_invalid)[0]
        raise InputError(
            f"Y has {Y[row, col]:g} at row {row}, column {col}, but a label is 1 if it applies, "
            "0 if it does not, and NaN if it is missing."
        )
    return X, Y.astype(np.float32)


def _build_baseline_model(problem: RegressionProblem) -> LinearModel:
    """Return the model whose bias is the log-odds of each label's smoothed base rate."""
    overall_rate = (problem.totals.sum() + 0.5) / (problem.observed_counts.sum() + 1)
    rates = (problem.totals + overall_rate) / (problem.observed_counts + 1)
    empty = LowRank.zeros(problem.shape, problem.dtype)
    bias = np.log(rates / (1 - rates))
    return LinearModel(
        empty.left, empty.right, bias.astype(problem.dtype), np.zeros(problem.shape, problem.dtype)
    )


def _compute_log_losses(design: DesignMatrix, model: LinearModel, Y: Array, rows: Array) -> Array:
    scores = design.forward(model.U)[rows] @ model.V.T + model.bias
    if model.specific.any():
        scores += design.forward(model.specific)[rows]
    return np.nansum(np.logaddexp(0, scores) - Y[rows] * scores, 1, dtype=float)


def _assess_holdout(
    holdout_losses: HoldoutLosses, converged: bool, noise_level: float
) -> Assessment[None]:
    holdout_size = len(holdout_losses.losses)
    gain = max(holdout_losses.relative_gain, 0) if holdout_size else 0
    description = (
        f"On {holdout_size:,} held-out samples, the log-loss is {gain:.1%} below that of the "
        "labels' base rates"
    )
    remedy = "more samples would help" if converged else "increase max_iter"
    baseline = BaselineCheck(
        holdout_losses.has_significant_gain(),
        f"{description}, which is no significant gain: {remedy}.",
    )
    reason = f"{description}; {remedy}."
    # Labels define predictions, but no true coefficients to measure an error against.
    return Assessment(
        Verdict.APPROXIMATE, reason, noise_level=noise_level, baseline=baseline, has_truth=False
    )
