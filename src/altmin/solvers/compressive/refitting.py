"""Error estimates for a fit with a nonzero residual, from holdout and bootstrap refits."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.holdout import beats_baseline, compute_holdout_size, select_random
from altmin.core.lowrank import LowRank
from altmin.solvers.compressive.annealed_lbfgs import (
    MIN_COLUMN_STRENGTH,
    add_components,
    build_warm_start,
    fit_with_annealing,
    get_last_state,
    refine_estimate,
    refine_fit,
)
from altmin.solvers.compressive.problem import SignalMeasurements
from altmin.solvers.compressive.scaling import SignalScaling
from altmin.solvers.compressive.shared_basis import estimate_noise_floor

# The iteration limit of a holdout refit that has no warm start.
_MAX_REFIT_ITERATIONS = 400
# The holdout test is not run on fewer measurements.
_MIN_HOLDOUT_SIZE = 5


class RefitStatistics(NamedTuple):
    """The results of the holdout and bootstrap refits. All errors are relative."""

    holdout_size: int
    holdout_error: float
    baseline_error: float
    """The held-out error of predicting zero, or each signal's mean for magnitudes."""
    beats_baseline: bool
    """Whether `holdout_error` is significantly below `baseline_error`."""
    noise_fraction: float
    """The noise energy divided by the energy of the measurements."""
    bootstrap_squared_error: float
    """The squared error that the noise causes in the estimate."""
    excess_squared_error: float
    """The part of the squared held-out error that noise does not explain, as at a local minimum."""
    is_heteroscedastic: bool
    """Whether the residual variance differs between signals, which indicates model error."""
    improved_estimate: LowRank | None
    """The holdout refit, if its much lower residual shows that the fit was at a local minimum."""


def compute_refit_statistics(
    scaling: SignalScaling, estimate: LowRank, rng: np.random.Generator
) -> RefitStatistics | None:
    """Refit the optimum `estimate`. Return None if too few measurements can be held out."""
    signals = scaling.signals
    rank = estimate.rank
    if (holdout_mask := _select_holdout(signals, rank, rng)) is None:
        return None
    z = signals.predict(estimate)
    inflation = signals.equation_counts.sum() / signals.count_residual_dof(rank)
    noise = (signals.apply_measurement_model(z) - signals.y) * inflation**0.5

    def compute_noise_fraction(weights: Array) -> float:
        return float(abs_squared(noise).sum(1) @ weights / (signals.counts @ weights))

    # Weight errors as in the user's units, capped so that a few strong signals do not dominate.
    capped_energy = np.minimum(
        signals.energy / np.quantile(signals.energy[signals.counts > 0], 0.9), 1
    )
    training_set = signals.scale_equations(~holdout_mask)
    # A fit that may overfit contains information on the held-out data, so it is no warm start.
    if compute_noise_fraction(signals.energy) * inflation**2 > 0.05:
        states = islice(fit_with_annealing(training_set, rank, rng), _MAX_REFIT_ITERATIONS)
        refit = get_last_state(states).estimate
    else:
        refit = refine_estimate(training_set, estimate, rng)
    predictions = signals.apply_measurement_model(signals.predict(refit))
    baseline = (
        training_set.y.sum(1, keepdims=True)
        / np.maximum(training_set.counts, 1)[:, None]
        * signals.phaseless
    )
    errors, baseline_errors, energies = (
        (capped_energy[:, None] * abs_squared(signals.y - predicted))[holdout_mask]
        for predicted in (predictions, baseline, 0)
    )
    total_energy = energies.sum() or 1.0
    is_significant = beats_baseline(errors, baseline_errors)
    # Wild bootstrap: refit to the predictions plus residuals with random signs.
    resampled_y = signals.apply_measurement_model(
        signals.apply_measurement_model(z) + noise * rng.choice([-1, 1], noise.shape)
    )
    bootstrap_estimate = refine_estimate(replace(signals, y=resampled_y), estimate, rng)
    is_local_minimum = (
        4 * abs_squared(predictions - signals.y).sum() * inflation < abs_squared(noise).sum()
    )
    return RefitStatistics(
        holdout_size=len(errors),
        holdout_error=float(errors.sum() / total_energy) ** 0.5,
        baseline_error=float(baseline_errors.sum() / total_energy) ** 0.5,
        beats_baseline=is_significant,
        noise_fraction=compute_noise_fraction(signals.energy),
        is_heteroscedastic=_is_heteroscedastic(signals, abs_squared(noise), rank),
        bootstrap_squared_error=compute_squared_distance(scaling, estimate, bootstrap_estimate),
        excess_squared_error=float(
            errors.sum() / total_energy - 2 * compute_noise_fraction(capped_energy) * inflation
        ),
        improved_estimate=refit if is_local_minimum else None,
    )


def _is_heteroscedastic(signals: SignalMeasurements, squares: Array, rank: int) -> bool:
    """Apply Levene's test, allowing for constant noise plus noise proportional to the signal."""
    is_testable = signals.equation_counts > rank + 1
    if is_testable.sum() < 2:
        return False
    squares = squares[is_testable]
    counts = signals.counts[is_testable]
    energy = signals.energy[is_testable]
    dof_fraction = 1 - rank / signals.equation_counts[is_testable]
    variance_profile = (
        1 + estimate_noise_floor(squares.sum(1), counts * dof_fraction, energy) / energy
    )
    squares = squares / (variance_profile * dof_fraction)[:, None]
    means = squares.sum(1) / counts
    within_variance = ((squares**2).sum() - counts @ means**2) / max((counts - 1).sum(), 1)
    between_variance = (
        (counts * dof_fraction)
        @ (means - np.average(means, weights=counts)) ** 2
        / (len(means) - 1)
    )
    return bool(between_variance > within_variance * (1.6 + 8 / (len(means) - 1) ** 0.5))


def _select_holdout(
    signals: SignalMeasurements, rank: int, rng: np.random.Generator
) -> Array | None:
    """Return a holdout mask that keeps every signal determined, or None if it is too small."""
    measurements_per_equation = signals.counts.sum() / signals.equation_counts.sum()
    max_counts = np.floor((signals.equation_counts - rank) * measurements_per_equation / 4 + 0.5)
    candidates = np.flatnonzero(signals.draw_measurement_order(rng) < max_counts[:, None])
    max_size = int(signals.count_residual_dof(rank) * measurements_per_equation / 5)
    count = compute_holdout_size(
        len(candidates), divisor=10, target_size=200, min_divisor=1, max_size=max_size
    )
    if count < _MIN_HOLDOUT_SIZE:
        return None
    holdout_mask = np.zeros(signals.y.shape, bool)
    holdout_mask.flat[select_random(candidates, count, rng)] = True
    return holdout_mask


def compute_squared_distance(scaling: SignalScaling, estimate: LowRank, other: LowRank) -> float:
    """Return ``‖other − estimate‖² / ‖estimate‖²`` in user units, given internal units."""
    if scaling.signals.phaseless:
        phases = np.sign(
            np.vecdot(other.left @ (other.right.T @ estimate.right.conj()), estimate.left)
        )
        other = LowRank(other.left * np.where(phases == 0, 1, phases)[:, None], other.right)
    scales = (scaling.scales / scaling.scales.max())[:, None]
    distance, norm = (
        LowRank(matrix.left * scales, matrix.right).norm()
        for matrix in (other - estimate, estimate)
    )
    # The cap keeps the square finite after a fit that diverged.
    return min(distance / norm, 1e100) ** 2 if norm else 1.0


def supports_higher_rank(
    signals: SignalMeasurements, estimate: LowRank, rng: np.random.Generator
) -> bool:
    """Return whether one more column reaches `MIN_COLUMN_STRENGTH` after refitting."""
    if signals.get_max_identifiable_rank(estimate.rank + 1) <= estimate.rank:
        return False
    fit, _ = next(build_warm_start(signals, estimate).iterate_lbfgs(0, rng))
    fit = fit.update_hyperparameters()
    fit = get_last_state(refine_fit(add_components(fit, 1, rng), rng))
    return fit.rank > estimate.rank and fit.strengths.min() > MIN_COLUMN_STRENGTH
