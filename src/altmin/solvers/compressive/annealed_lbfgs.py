"""The default algorithm: L-BFGS on the shared basis while the noise variance is annealed.

Each stage minimises the objective of `shared_basis` at a fixed noise variance v. Between stages,
v is set to the residual variance, so it decreases only as the fit improves. This avoids the
local minima near the counting limit.

The same loop selects the rank. It prunes the columns of U whose strength (signal-to-noise ratio)
is too low, and appends columns from the residual when the loss stops decreasing.
"""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from altmin.core.arrays import abs_squared, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.result import get_working_precision
from altmin.core.resume import NO_RESUME, ResumeTracker
from altmin.core.stall import StallCounter
from altmin.solvers.compressive.problem import SignalMeasurements
from altmin.solvers.compressive.shared_basis import MIN_VARIANCE, SharedBasis

# The initial and maximum noise variance, as a fraction of a signal's mean square.
INITIAL_VARIANCE = 0.3
# Above this residual variance, a stalled fit may be on a plateau and not at a minimum.
PLATEAU_VARIANCE = 0.05
# The number of stalled stages that ends the search, on a plateau and elsewhere.
MAX_PLATEAU_STAGES = 20
MAX_STALLED_STAGES = 2
# The ratio of the assumed noise variance to the residual variance. A fit to magnitudes
# underestimates the noise, because it also fits the phases.
LINEAR_VARIANCE_SCALE = 1.0
PHASELESS_VARIANCE_SCALE = 1.1
# Thresholds on `SharedBasis.strengths`. A column below the first is pruned after any stage, and one
# below the second after a stalled stage. The rank grows early only if all exceed the third. A
# column above the fourth shows that the fit has left the initial plateau.
PRUNE_STRENGTH = 0.3
MIN_COLUMN_STRENGTH = 1.0
SIGNIFICANT_STRENGTH = 2.0
POST_PLATEAU_STRENGTH = 50.0
# Random initial coefficients for a fit to magnitudes: per signal and stage, and for each signal
# whose residual is an outlier.
RESTART_COUNT = 6
OUTLIER_RESTART_COUNT = 200


def fit_with_annealing(
    signals: SignalMeasurements,
    rank: int | None,
    rng: np.random.Generator,
    start: LowRank | None = None,
    resume_tracker: ResumeTracker = NO_RESUME,
) -> Iterator[SharedBasis]:
    """Yield states with at most `rank` columns until convergence. The last is the estimate."""
    rank_limit = rank or signals.get_max_identifiable_rank(signals.signal_size)
    max_rank = min(rank_limit, signals.signal_size, len(signals.y))
    min_variance = np.inf
    growth_variance = np.inf  # The residual variance when columns were last appended.
    stall_count = 0
    is_finished = False
    if resume_tracker.saved_state:
        fit, min_variance, growth_variance, stall_count, is_finished = resume_tracker.saved_state
        fit = fit.with_signals(signals)
    elif start is None:
        fit = _build_spectral_start(signals, max_rank if rank else min(4, max_rank), rng)
    else:
        fit = build_warm_start(signals, start.truncated(max_rank))
    stall = StallCounter(0.98, min_variance, stall_count)
    rounding_variance = get_working_precision(signals.passes.dtype) ** 2
    max_scale = PHASELESS_VARIANCE_SCALE if signals.phaseless else LINEAR_VARIANCE_SCALE
    while True:
        resume_tracker.record(
            (fit.with_signals(None), stall.reference, growth_variance, stall.count, is_finished)
        )
        if is_finished:
            break

        # Minimise at the current noise variance, and prune weak columns.
        fit, gain = yield from _run_stage(fit, rng)
        variance = fit.residual_variance
        stall.update(variance)
        on_plateau = variance > PLATEAU_VARIANCE and fit.strengths.max() < POST_PLATEAU_STRENGTH
        min_strength = MIN_COLUMN_STRENGTH if stall.count and not on_plateau else PRUNE_STRENGTH
        fit = fit.select_components(fit.strengths > min_strength)
        new_column_count = min(max_rank, fit.rank + 1 + fit.rank // 4) - fit.rank
        grows_early = (
            gain < 0.03
            and variance < 0.3 * growth_variance
            and (rank or fit.strengths.min() > SIGNIFICANT_STRENGTH)
        )
        if signals.phaseless and gain < 0.03 and not on_plateau:
            fit = _restart_worst_signals(fit, rng)

        # Update the noise variance and the priors.
        variance_scale = min(max_scale, INITIAL_VARIANCE / (variance + 1e-300))
        if variance < 0.2 * fit.variance and fit.strengths.min() > POST_PLATEAU_STRENGTH:
            # The residual decreases faster than the assumed variance, so annealing is unnecessary.
            variance_scale *= 1e-12
        fit = fit.update_hyperparameters(
            variance_scale, equalize_signals=True, converged=gain < 0.1
        )

        # Increase the rank, stop, or perturb the basis to leave a plateau.
        should_grow = grows_early or (stall.count and variance < 0.9 * growth_variance)
        if new_column_count > 0 and variance > rounding_variance and should_grow:
            fit = add_components(fit, new_column_count, rng)
            growth_variance = variance
            stall.count = 0
        elif stall.count >= (MAX_PLATEAU_STAGES if on_plateau else MAX_STALLED_STAGES):
            is_finished = True
        elif stall.count and on_plateau:
            fit = fit.perturb_basis(2.0, rng)
    yield from refine_fit(fit, rng, prune=rank is None)


def build_warm_start(signals: SignalMeasurements, estimate: LowRank) -> SharedBasis:
    """Build a state from `estimate`, with the noise variance estimated from its residual."""
    squared_norms = abs_squared(signals.compute_residual(estimate)).sum(1)
    residual_dof = max(signals.count_residual_dof(estimate.rank), 1)
    variance = float(squared_norms.sum()) / residual_dof + MIN_VARIANCE
    fit = SharedBasis.from_estimate(signals, estimate, min(variance, INITIAL_VARIANCE))
    fit = replace(fit, fits=fit.fits._replace(squared_residual_norm=squared_norms))
    fit = fit.update_hyperparameters()
    return replace(fit, variance=min(fit.variance, INITIAL_VARIANCE))


def refine_fit(
    fit: SharedBasis, rng: np.random.Generator, *, prune: bool = False
) -> Iterator[SharedBasis]:
    """Yield states that converge to the nearest optimum, without annealing.

    With `prune`, drop columns whose strength is at most `MIN_COLUMN_STRENGTH`.
    """
    min_strength = MIN_COLUMN_STRENGTH if prune else 0.0
    for _ in range(2):
        fit, _ = yield from _run_stage(fit, rng, min_gain=1e-3, max_iter=30)
        fit = fit.select_components(fit.strengths > min_strength).update_hyperparameters()
    fit, _ = yield from _run_stage(fit, rng, min_gain=1e-5, max_iter=30)
    yield fit


def refine_estimate(
    signals: SignalMeasurements, estimate: LowRank, rng: np.random.Generator, *, prune: bool = False
) -> LowRank:
    """Return the final estimate of `refine_fit`, started from `estimate`."""
    states = refine_fit(build_warm_start(signals, estimate), rng, prune=prune)
    return get_last_state(states).estimate


def get_last_state(states: Iterator[SharedBasis]) -> SharedBasis:
    return deque(states, maxlen=1)[0]


def add_components(fit: SharedBasis, count: int, rng: np.random.Generator) -> SharedBasis:
    """Append the top `count` eigenvectors of the residual's spectral matrix to the basis.

    Each new column has twice the energy that a fit to pure noise would give it.
    """
    signals = fit.signals
    terms = signals.compute_spectral_terms(fit.fits.residual)
    _, directions = signals.compute_top_eigenpairs(terms, count, 5, rng)
    # The top squared singular value of a q × n noise matrix is about (√n + √q)².
    noise_edge = (
        signals.signal_size**0.5 + len(signals.y) ** 0.5
    ) ** 2 / signals.equation_counts.sum()
    energy = 2 * fit.variance * noise_edge
    embedding = np.eye(fit.rank + count, fit.rank)
    return replace(
        fit.transform_basis(embedding.T, embedding),
        basis=np.hstack([fit.basis, directions * energy**0.5]),
        prior_precision=np.append(fit.prior_precision, np.full(count, len(directions) / energy)),
    )


def _build_spectral_start(
    signals: SignalMeasurements, rank: int, rng: np.random.Generator
) -> SharedBasis:
    """Build a state from the top eigenvectors of the spectral matrix and random coefficients."""
    lanczos_steps = 6 if signals.phaseless else 3
    _, vectors = signals.compute_top_eigenpairs(
        signals.compute_spectral_terms(), rank, lanczos_steps, rng
    )
    basis = vectors / np.sqrt(2 * rank)
    b = draw_gaussian(rng, (len(signals.y), rank), signals.dtype)
    fit = SharedBasis.from_factors(signals, basis, b, INITIAL_VARIANCE)
    return replace(fit, prior_precision=np.full(rank, 1.0 * signals.signal_size * rank))


def _run_stage(
    fit: SharedBasis, rng: np.random.Generator, min_gain: float = 3e-3, max_iter: int = 8
) -> Generator[SharedBasis, None, tuple[SharedBasis, float]]:
    """Run L-BFGS at a fixed noise variance, and return the final state and its gain.

    The gain is one iteration's decrease in the loss, divided by the squared residual norm. The
    stage ends when it is below `min_gain`, or below 2 after `max_iter` iterations.
    """
    previous_loss = np.inf
    residual_dof = max(fit.signals.count_residual_dof(fit.rank), 1)
    signal_variances = fit.fits.squared_residual_norm / np.maximum(fit.signal_residual_dof, 1e-3)
    # Incorrect phases cannot give residuals this small, so random restarts are unnecessary.
    restart_count = 0 if 0 < signal_variances.max() < 1e-4 else RESTART_COUNT
    for iteration, (fit, loss) in enumerate(fit.iterate_lbfgs(restart_count, rng)):  # noqa: B020
        yield fit
        gain = (previous_loss - loss) / (fit.squared_residual_norm + 1e-300)
        previous_loss = loss
        if fit.squared_residual_norm < 0.1 * fit.variance * residual_dof:
            # The residual is far below the assumed noise: stop once the prior limits progress.
            has_converged = gain < 1
        else:
            has_converged = gain < min_gain or (iteration >= max_iter and gain < 2)
        if iteration >= 2 and has_converged:
            return fit.rotate_to_principal_axes(), gain
    return fit.rotate_to_principal_axes(), 0.0


def _restart_worst_signals(fit: SharedBasis, rng: np.random.Generator) -> SharedBasis:
    """Refit up to 5% of the signals, whose residual variance exceeds 8 times the median."""
    variances = fit.fits.squared_residual_norm / np.maximum(fit.signal_residual_dof, 1)
    indices = np.argsort(-variances)[: 1 + len(variances) // 20]
    indices = indices[variances[indices] > 8 * np.median(variances[fit.signals.counts > 0])]
    if not len(indices):
        return fit
    signals = fit.signals.scale_equations(fit.weights[:, None])
    b = fit.fits.coefficients.copy()
    subproblem = signals.restrict_to_basis(signals.project(fit.basis)[indices], indices)
    starts = signals.draw_initial_coefficients(b[indices], OUTLIER_RESTART_COUNT, rng)
    b[indices] = subproblem.fit_coefficients(fit.variance, starts).coefficients
    return replace(fit, fits=fit.fits._replace(coefficients=b))
