"""Outlier detection for compressive PCA with ``robust=True``.

Each round fits the basis to the inliers, refits each signal's coefficients to all of its
measurements by iteratively reweighted least squares (IRLS), and thresholds the residuals.
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, abs_squared
from altmin.core.lowrank import LowRank
from altmin.core.outliers import (
    MIN_OUTLIER_STDS,
    OutlierCutoff,
    compute_cauchy_weights,
    compute_scale_update,
)
from altmin.core.result import get_working_precision
from altmin.core.stall import StallCounter
from altmin.linalg.gram_systems import solve_gram_systems
from altmin.linalg.orthogonalization import orthonormalize
from altmin.operators.base import Shape
from altmin.solvers.compressive.annealed_lbfgs import fit_with_annealing
from altmin.solvers.compressive.scaling import SignalScaling, normalize_signals
from altmin.solvers.compressive.validation import validate_stack

# Limits on the rounds, and per round on the warm-started L-BFGS and the IRLS iterations.
MAX_ROUNDS = 40
ITERATIONS_PER_ROUND = 15
MAX_IRLS_ITERATIONS = 60
# Screening ends after this many rounds in which the noise stays above `STALL_RATIO` × its minimum.
MAX_STALLED_ROUNDS = 3
STALL_RATIO = 0.9
# A signal gets its own residual scale if that exceeds the median by the first ratio. The second
# ratio caps the scale, so that larger residuals are outliers.
MIN_INDIVIDUAL_SCALE_RATIO = 2.0
MAX_INDIVIDUAL_SCALE_RATIO = 10.0
# A direction is kept if it retains this singular value without the signals of highest leverage, of
# which at most `MAX_TRIMMED_SIGNALS` are trimmed.
MIN_TRIMMED_SINGULAR_VALUE = 0.65
MAX_TRIMMED_SIGNALS = 8


@dataclass(frozen=True, eq=False)
class OutlierScreening:
    """The outliers among the measurements `values`, and the problem without them."""

    scaling: SignalScaling
    """The problem without its outliers."""
    start: LowRank | None
    """The last robust fit, in the internal units of `scaling`."""
    values: Array
    outlier_mask: Array

    def compute_outliers(self, estimate: LowRank) -> sp.csr_array:
        """Return the residuals of `estimate`, which is in the user's units, at the outliers."""
        signals = replace(self.scaling.signals, gains=1.0 * self.outlier_mask)
        residual = self.values * self.outlier_mask - signals.predict(estimate.astype(signals.dtype))
        return sp.csr_array(residual.astype(signals.passes.dtype))


def screen_outliers(
    A: Any,
    y: Any,
    full_scaling: SignalScaling,
    rank: int | None,
    real: bool,
    shape: int | Shape | None,
    start: LowRank | None,
    rng: np.random.Generator,
) -> OutlierScreening:
    """Alternate between fitting the inliers and classifying every measurement by its residual.

    `full_scaling` holds the problem with all measurements, and `start` is in its internal units.
    """
    y = validate_stack(A, y, shape)[1]
    passes = full_scaling.signals.passes
    observed_mask = full_scaling.gains > 0
    precision = get_working_precision(passes.dtype)
    values = np.where(observed_mask, np.ma.getdata(y), 0).astype(full_scaling.signals.y.dtype)

    def normalize_inliers(outlier_mask: Array) -> SignalScaling:
        inliers = np.ma.array(y, mask=outlier_mask | ~observed_mask)
        return normalize_signals(passes, inliers, False, real, None, passes.executor, rng)

    nonzero_magnitudes = np.ma.array(np.abs(values), mask=values == 0)
    median_magnitudes = np.ma.median(nonzero_magnitudes, axis=1).filled(0)[:, None]
    outlier_mask = np.abs(values) > 1.5 * MIN_OUTLIER_STDS * median_magnitudes
    estimate = start and full_scaling.to_user_units(start)
    if not median_magnitudes.any():
        return OutlierScreening(full_scaling, start, values, outlier_mask)
    floor = 10 * precision * median_magnitudes
    stall = StallCounter(STALL_RATIO, tracks_minimum=True)
    for _ in range(MAX_ROUNDS):
        scaling = normalize_inliers(outlier_mask)
        warm_start = None if estimate is None else scaling.to_internal_units(estimate)
        states = fit_with_annealing(scaling.signals, rank, rng, warm_start)
        *_, fit = islice(states, None if warm_start is None else ITERATIONS_PER_ROUND)
        fitted = fit.estimate.truncated(tol=precision)
        # A few signals can dominate a true direction in internal or user units, but rarely both.
        basis = max(
            map(_compute_trimmed_basis, (fitted, scaling.to_user_units(fitted))),
            key=lambda V: V.shape[1],
        )
        W = passes.project(basis) * observed_mask[..., None]
        coefficients, residual, scales = _fit_robust_coefficients(
            W, values, observed_mask, real, 3 * median_magnitudes[:, 0], floor[:, 0]
        )
        estimate = LowRank(coefficients, basis)
        median_scale = float(np.median(scales[median_magnitudes[:, 0] > 0]))
        signal_scales = np.where(
            scales > MIN_INDIVIDUAL_SCALE_RATIO * median_scale,
            np.minimum(scales, MAX_INDIVIDUAL_SCALE_RATIO * median_scale),
            median_scale,
        )
        cutoff = OutlierCutoff.from_residuals(
            (residual / signal_scales[:, None])[observed_mask & (median_magnitudes > 0)]
        )
        dof_fraction = max(1 - basis.shape[1] * (len(W) + len(basis)) / observed_mask.sum(), 0.1)
        noise = cutoff.noise * median_scale
        stall.update(noise)
        is_finished = stall.count >= MAX_STALLED_ROUNDS or noise < np.median(floor) / 100
        # Until convergence the threshold is lower: a false alarm costs less than a missed outlier.
        if is_finished:
            threshold = cutoff.threshold / dof_fraction
        else:
            threshold = MIN_OUTLIER_STDS * cutoff.noise / dof_fraction**0.5
        outlier_mask = observed_mask & (
            np.abs(residual) > np.maximum(threshold * signal_scales[:, None], floor)
        )
        if is_finished:
            break
    # Reject a whole signal unless its residual degrees of freedom exceed its outlier count.
    residual_dof = (observed_mask & ~outlier_mask).sum(1) - basis.shape[1]
    outlier_mask |= (
        observed_mask & (outlier_mask.any(1) & (residual_dof <= outlier_mask.sum(1)))[:, None]
    )
    scaling = normalize_inliers(outlier_mask)
    return OutlierScreening(
        scaling, estimate and scaling.to_internal_units(estimate), values, outlier_mask
    )


def _compute_trimmed_basis(estimate: LowRank) -> Array:
    """Return the basis without directions that few signals use, which have fitted outliers."""
    U, s, V = estimate.svd()
    trimmed = U[np.argsort(-abs_squared(U).sum(1))[min(len(U) // 25, MAX_TRIMMED_SIGNALS) :]]
    _, singular_values, axes = np.linalg.svd(trimmed, full_matrices=False)
    is_shared = singular_values >= min(MIN_TRIMMED_SINGULAR_VALUE, singular_values[0])
    return orthonormalize((V * s) @ axes[is_shared].T)


def _fit_robust_coefficients(
    W: Array, y: Array, observed_mask: Array, real: bool, scales: Array, floor: Array
) -> tuple[Array, Array, Array]:
    """Regress each y[k] on W[k] by IRLS, and return the coefficients, residuals and scales.

    The iteration starts from zero with the wide initial `scales`, so that a misclassification in
    an earlier round cannot persist.
    """
    signal_count, _, rank = W.shape
    counts = observed_mask.sum(1)
    mean_square = float(np.mean(abs_squared(W))) or 1.0
    W = W.astype(y.dtype)
    coefficients = np.zeros((signal_count, rank), y.real.dtype if real else y.dtype)
    residual = y
    floor = np.where(floor > 0, floor, floor.max()) / 1e3
    scales = np.maximum(scales, floor)
    for _ in range(MAX_IRLS_ITERATIONS):
        squared_scores = np.minimum(np.abs(residual) / scales[:, None], 1e100) ** 2
        weights = compute_cauchy_weights(squared_scores) * observed_mask
        adjoint = (W.conj() * weights[..., None]).mT / mean_square
        grams = (adjoint @ W).reshape(signal_count, -1)
        rhs = (adjoint @ residual[..., None])[..., 0]
        if real:
            grams = grams.real
            rhs = rhs.real
        coefficients += solve_gram_systems(grams, rhs, 1e-9)
        residual = y - (W @ coefficients[..., None])[..., 0]
        energy = abs_squared(weights * residual / scales[:, None]).sum(1)
        previous_scales = scales
        scales = scales * compute_scale_update(energy, weights.sum(1), counts, rank).clip(0.3)
        # A scale from few measurements is unreliable, so the median is its lower bound.
        scales = np.maximum(scales, np.maximum(floor, np.median(scales)))
        if (scales > 0.97 * previous_scales).all():
            break
    return coefficients, residual, scales
