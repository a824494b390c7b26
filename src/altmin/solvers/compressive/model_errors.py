"""Errors that refits near an estimate cannot show: a wrong model, or a distant solution."""

from dataclasses import replace
from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.core.nonlinearity import estimate_gain_error, has_curved_trend
from altmin.core.residuals import measure_heavy_tails
from altmin.solvers.compressive.annealed_lbfgs import (
    fit_with_annealing,
    get_last_state,
    refine_estimate,
)
from altmin.solvers.compressive.problem import SignalMeasurements
from altmin.solvers.compressive.refitting import compute_squared_distance
from altmin.solvers.compressive.scaling import SignalScaling
from altmin.solvers.compressive.uniqueness import count_distinct_rows, select_sufficient_signals

# Intensities fitted as magnitudes leave a relative residual of about 0.4, and complex signals
# fitted as real about 0.25.
MIN_MISMATCH_RESIDUAL = 0.15
# The intensity model must leave at most this fraction of the squared residual.
MAX_INTENSITY_RESIDUAL_RATIO = 0.5
# Magnitudes of complex values have kurtosis 2, not 3: this many standard errors at 250 values.
MAX_KURTOSIS_Z_SCORE = -3.0
# A component is isolated in the signals above this leverage if the other signals contain it at
# under `MAX_SHARED_NOISE_RATIO` times the noise energy. Up to three signals can share it.
MIN_ISOLATED_LEVERAGE = 0.25
MAX_SHARED_NOISE_RATIO = 4.0
# With fewer distinct rows per entry, phase retrieval has spurious minima that fit well.
MIN_DISTINCT_ROWS_PER_ENTRY = 4
RESTART_COUNT = 4
# The gain ‖A x‖ / ‖x‖ of fits to random bases varies by less than this factor.
MAX_TYPICAL_GAIN_RATIO = 1.3
MAX_RESTART_ITERATIONS = 300


def estimate_nonlinearity_error(signals: SignalMeasurements, fitted: Array) -> float:
    """Return the relative error of scale that a curved response to `fitted` causes, or 0."""
    is_observed = signals.gains > 0
    values = fitted.real[is_observed]
    residuals = signals.y.real[is_observed] - values
    return estimate_gain_error(residuals, values) if has_curved_trend(residuals, values) else 0.0


def compute_intensity_residual(
    signals: SignalMeasurements,
    estimate: LowRank,
    relative_residual: float,
    rng: np.random.Generator,
) -> float | None:
    """Return the relative residual of ``y = |A x|²``, if it is far below that of `estimate`."""
    if not signals.phaseless or relative_residual < MIN_MISMATCH_RESIDUAL:
        return None
    roots = replace(signals, y=np.sqrt(signals.y.real.clip(0)).astype(signals.y.dtype))
    intensities = abs_squared(signals.predict(refine_estimate(roots, estimate, rng)))
    mean_square = float(abs_squared(intensities - signals.y).sum() / signals.counts.sum())
    is_better = mean_square < MAX_INTENSITY_RESIDUAL_RATIO * relative_residual**2
    return mean_square**0.5 if is_better else None


def has_complex_magnitudes(signals: SignalMeasurements, relative_residual: float) -> bool:
    """Return whether a real fit is poor, and `y` is distributed as magnitudes of complex values."""
    if not signals.phaseless or signals.dtype.kind == "c":
        return False
    return (
        relative_residual >= MIN_MISMATCH_RESIDUAL
        and measure_heavy_tails(signals.y.real[signals.gains > 0]).z_score < MAX_KURTOSIS_Z_SCORE
    )


def estimate_replanting_error(
    scaling: SignalScaling, estimate: LowRank, noise_std: float, rng: np.random.Generator
) -> float:
    """Return the squared error in recovering a random basis with the coefficients of `estimate`.

    Unlike `estimate`, that basis has a typical part in the directions that are barely measured.
    Return 0 if `estimate` is more concentrated in the well-measured directions than the recovered
    basis is, as for smooth signals behind a blur: the signals are then not typical.
    """
    signals = scaling.signals
    left, singular_values, basis = estimate.svd()
    random_basis = np.linalg.qr(draw_gaussian(rng, basis.shape, signals.dtype))[0]
    planted = LowRank(left * singular_values, random_basis)
    noise = noise_std * draw_gaussian(rng, signals.y.shape, signals.y.dtype) * (signals.gains > 0)
    replanted = replace(
        signals, y=signals.apply_measurement_model(signals.predict(planted) + noise)
    )
    states = islice(fit_with_annealing(replanted, estimate.rank, rng), MAX_RESTART_ITERATIONS)
    recovered = get_last_state(states).estimate
    gain, typical_gain = (
        np.linalg.norm(signals.predict(fit)) / (fit.norm() or 1) for fit in (estimate, recovered)
    )
    if gain > MAX_TYPICAL_GAIN_RATIO * typical_gain:
        return 0.0
    return compute_squared_distance(scaling, planted, recovered)


def estimate_isolated_errors(
    signals: SignalMeasurements, left: Array, singular_values: Array, noise_variance: float
) -> Array:
    """Return each signal's squared error from components that too few signals contain.

    Such a component can fit any measurements of those signals, in m of their n directions.
    `left` and `singular_values` are from the SVD of the estimate, whose rows have about unit norm.
    """
    coefficients = left * singular_values
    counts = np.maximum(signals.equation_counts, 1)
    min_energy = MAX_SHARED_NOISE_RATIO * noise_variance * (1 / counts).sum()
    others = coefficients[abs_squared(left).sum(1) <= MIN_ISOLATED_LEVERAGE]
    shared_energies, axes = np.linalg.eigh(others.conj().T @ others)
    is_isolated = shared_energies < min_energy
    energies = abs_squared(coefficients @ axes[:, is_isolated]).sum(1)
    energies[energies < min_energy] = 0
    rank = len(singular_values)
    if (counts - rank)[energies > 0].sum() > is_isolated.sum() * (signals.signal_size - rank):
        return np.zeros(len(left))
    return energies * np.maximum(signals.signal_size / counts - 1, 0)


def find_alternative_solutions(
    signals: SignalMeasurements, rank: int, rng: np.random.Generator
) -> list[LowRank]:
    """Return fits from random starts, if magnitudes come from few distinct rows; else none."""
    min_row_count = MIN_DISTINCT_ROWS_PER_ENTRY * signals.signal_size
    # A fixed probe leaves `rng`, and so every other estimate, unchanged.
    if not signals.phaseless or any(
        count_distinct_rows(subset, np.random.default_rng(0))
        >= min(min_row_count, subset.counts.sum() / 2)
        for subset in (select_sufficient_signals(signals, 1), signals)
    ):
        return []
    solutions = []
    for _ in range(RESTART_COUNT):
        start = LowRank(
            draw_gaussian(rng, (len(signals.y), rank), signals.dtype),
            draw_gaussian(rng, (signals.signal_size, rank), signals.dtype),
        ) * ((rank * signals.signal_size) ** -0.5)
        states = islice(fit_with_annealing(signals, rank, rng, start), MAX_RESTART_ITERATIONS)
        solutions.append(get_last_state(states).estimate)
    return solutions
