"""Cross-validation of a regression fit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.holdout import beats_baseline, compute_holdout_size, split_folds
from altmin.solvers.regression.fitting import RegressionFit

# A fold has a tenth of the samples, within the sizes below.
FOLD_COUNT = 10
# Cross-validation may stop early after MIN_HOLDOUT_SIZE held-out samples, or DEFAULT_HOLDOUT_SIZE
# if it selects a blend, and always stops after MAX_HOLDOUT_SIZE.
MIN_HOLDOUT_SIZE = 20
DEFAULT_HOLDOUT_SIZE = 100
MAX_HOLDOUT_SIZE = 1000
# A blend with ridge regression must reduce the held-out loss by more than this fraction.
MIN_BLEND_GAIN = 0.01


class HoldoutLosses(NamedTuple):
    """The loss of the model, and of the baseline, on each held-out sample."""

    losses: Array
    baseline_losses: Array

    @property
    def relative_gain(self) -> float:
        """The fraction of the baseline's loss that the model removes."""
        return 1 - float(self.losses.sum()) / (float(self.baseline_losses.sum()) or np.inf)

    def has_significant_gain(self, standard_errors: float = 2.0) -> bool:
        """Return whether the model beats the baseline by `standard_errors` standard errors."""
        return beats_baseline(self.losses, self.baseline_losses, standard_errors=standard_errors)


def cross_validate(
    X: Any, Y: Array, regression_fit: RegressionFit, refit: Callable[[Any, Array], RegressionFit]
) -> HoldoutLosses | None:
    """Hold out folds until the gain is significant. Return None for fewer than four samples.

    With few samples, noise that is correlated across outputs can be fitted as a component. Ridge
    regression is unaffected, so `regression_fit` is blended with it, in place, if that reduces
    the held-out loss.
    """
    if len(Y) < 4:
        return None
    fold_size = compute_holdout_size(
        len(Y), divisor=FOLD_COUNT, target_size=MIN_HOLDOUT_SIZE, max_size=MAX_HOLDOUT_SIZE
    )
    fold_residuals = []
    for holdout_indices in split_folds(len(Y), max(fold_size, 1), regression_fit.measurements.rng):
        training_indices = np.setdiff1d(np.arange(len(Y)), holdout_indices)
        predictions = _predict_holdout(
            refit(X[training_indices], Y[training_indices]),
            X[holdout_indices],
            regression_fit.may_blend,
        )
        fold_residuals.append(
            [
                np.nan_to_num((Y[holdout_indices] - prediction) / regression_fit.output_scale)
                for prediction in predictions
            ]
        )
        model_residual, ridge_residual, *baseline_residuals = np.concatenate(fold_residuals, 1)
        baseline_residual = min(baseline_residuals, key=np.linalg.norm)
        blend_weight = _select_blend_weight(model_residual, ridge_residual)
        holdout_losses = HoldoutLosses(
            abs_squared(model_residual + blend_weight * (ridge_residual - model_residual)).sum(1),
            abs_squared(baseline_residual).sum(1),
        )
        min_holdout_size = DEFAULT_HOLDOUT_SIZE if blend_weight else MIN_HOLDOUT_SIZE
        if len(model_residual) >= MAX_HOLDOUT_SIZE or (
            len(model_residual) >= min_holdout_size and holdout_losses.has_significant_gain(3.0)
        ):
            break
    if blend_weight and (regression_fit.estimate.rank or holdout_losses.has_significant_gain()):
        regression_fit.blend_with_ridge(blend_weight)
    return holdout_losses


def _predict_holdout(fold: RegressionFit, X: Any, blend: bool) -> tuple[Array, ...]:
    """Return the predictions of `fold`, of ridge regression, and of two constant baselines."""

    def predict_outputs() -> Array:
        estimate, intercept = fold.compute_coefficients()
        return X @ estimate.left @ estimate.right.T + intercept

    model_prediction = predict_outputs()
    if blend and fold.may_blend:
        fold.blend_with_ridge(1.0)
    means = fold.measurements.values.sum(0) / np.maximum(fold.problem.observed_counts, 1)
    return (
        model_prediction,
        predict_outputs() if blend else model_prediction,
        fold.output_mean + fold.output_scale * means,
        fold.output_mean,
    )


def _select_blend_weight(model_residual: Array, ridge_residual: Array) -> float:
    """Return the least-squares weight of ridge regression in a blend, or 0 if insignificant."""
    difference = ridge_residual - model_residual
    blend_weight = float(
        np.clip(
            -np.vdot(difference, model_residual).real / (abs_squared(difference).sum() or np.inf),
            0,
            1,
        )
    )
    holdout_losses = HoldoutLosses(
        abs_squared(model_residual + blend_weight * difference).sum(1),
        abs_squared(model_residual).sum(1),
    )
    return (
        blend_weight
        if holdout_losses.relative_gain > MIN_BLEND_GAIN
        and holdout_losses.has_significant_gain(1.0)
        else 0.0
    )
