"""Noise levels by row and by column, and heavy tails, learned from leave-one-out errors.

The noise of entry (i, j) has the variance ``row_level[i] * column_level[j] * τ``. The factor τ
makes it Student's t with ν degrees of freedom: ``τ = (ν + z²) / (ν + 1)`` for a standardised error
z. Rounds alternate between these variances and belief propagation, which selects the rank again.
"""

import math
from collections.abc import Generator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.core.residuals import measure_variance_heterogeneity
from altmin.solvers.completion.belief_propagation import (
    PropagationState,
    iterate_belief_propagation,
    run_stage,
)
from altmin.solvers.completion.posterior import PosteriorState
from altmin.solvers.completion.priors import ModelStructure

# Rounds end when the median error falls by less than this ratio, after the minimum number.
MIN_ROUNDS = 3
MAX_ROUNDS = 10
STALLED_ERROR_RATIO = 0.9
LEVEL_UPDATE_COUNT = 8
# The candidates for ν. The last is Gaussian in effect.
DEGREES_OF_FREEDOM = 1.0, 2.0, 4.0, 8.0, 1000.0
# A row's or column's level is shrunk towards the common level with the weight of this many entries.
PRIOR_ENTRY_COUNT = 1


class NoiseModel(NamedTuple):
    variances: Array
    """For each entry, in column-major order."""
    varies_by_column: bool


def iterate_reweighting(
    state: PropagationState,
) -> Generator[PosteriorState, None, PropagationState]:
    """Refit with learned noise levels. Return `state` unless that lowers the squared error.

    Large residuals can also be signal that the rank omits, and downweighting those does harm.
    """
    current = state
    for round_index in range(MAX_ROUNDS):
        previous_error = np.median(current.last_sweep.squared_errors)
        current = yield from run_stage(_apply_noise_model(current, state.structure))
        error = np.median(current.last_sweep.squared_errors)
        if round_index + 1 >= MIN_ROUNDS and error > STALLED_ERROR_RATIO * previous_error:
            break
    current = yield from iterate_belief_propagation(
        _apply_noise_model(current, state.structure), None
    )
    is_better = current.last_sweep.squared_errors.sum() < state.last_sweep.squared_errors.sum()
    return current if is_better else state


def _apply_noise_model(state: PropagationState, structure: ModelStructure) -> PropagationState:
    """Return `state` with the noise model of its last sweep, as an extension of `structure`."""
    cols = state.entries.cols
    model = _estimate_noise_model(state, structure.has_column_noise)
    noise_variance = np.full(len(cols), model.variances.mean())
    if model.varies_by_column:
        noise_variance = cols.sum_rows(model.variances) / cols.counts
    return replace(
        state,
        structure=replace(structure, has_column_noise=model.varies_by_column),
        posterior=replace(state.posterior, noise_variance=noise_variance),
        noise_scales=model.variances / noise_variance[cols.entry_rows],
        sweep_result=None,
    )


def _estimate_noise_model(state: PropagationState, has_column_noise: bool) -> NoiseModel:
    sweep = state.last_sweep
    cols = state.entries.cols
    squares = sweep.squared_errors
    # The root makes the test insensitive to single outliers.
    roots = squares**0.125
    varies_by_row, varies_by_column = (
        measure_variance_heterogeneity(roots, indices).exceeds(0)
        for indices in (cols.indices, cols.entry_rows)
    )
    groupings = [cols.indices] if varies_by_row else []
    varies_by_column |= has_column_noise
    if varies_by_column:
        groupings.append(cols.entry_rows)

    group_levels = [np.ones(indices.max() + 1) for indices in groupings]
    levels = np.full(len(squares), np.median(squares) + 1e-30)
    dof = DEGREES_OF_FREEDOM[2]
    for _ in range(LEVEL_UPDATE_COUNT):
        weights, ratios = _compute_variance_ratios(squares, levels, sweep.variances, dof)
        levels *= max(np.average(ratios, weights=weights), 0.1)
        for indices, group_level in zip(groupings, group_levels, strict=True):
            weights, ratios = _compute_variance_ratios(squares, levels, sweep.variances, dof)
            sums = np.bincount(indices, weights * ratios) + PRIOR_ENTRY_COUNT / group_level
            factors = sums / (np.bincount(indices, weights) + PRIOR_ENTRY_COUNT)
            levels *= factors[indices]
            group_level *= factors
            group_level /= np.exp(np.log(group_level).mean())
        dof = _select_degrees_of_freedom(squares / (levels + sweep.variances))
    tails = (dof + squares / (levels + sweep.variances)) / (dof + 1)
    return NoiseModel(levels * tails + np.maximum(tails - 1, 0) * sweep.variances, varies_by_column)


def _compute_variance_ratios(
    squares: Array, levels: Array, model_variances: Array, dof: float
) -> tuple[Array, Array]:
    """Return each error's fraction of noise, and its ``z² / τ``, which has an expectation of 1."""
    totals = levels + model_variances
    return levels / totals, (dof + 1) * squares / (dof * totals + squares)


def _select_degrees_of_freedom(squares: Array) -> float:
    """Return the ν of the highest likelihood for the squared standardised errors `squares`."""

    def compute_log_likelihood(dof: float) -> float:
        scale = 1.0
        for _ in range(4):
            scale *= float(np.mean((dof + 1) * squares / (dof * scale + squares))) or 1
        constant = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2) - math.log(dof * scale) / 2
        return constant - (dof + 1) / 2 * float(np.log1p(squares / (dof * scale)).mean())

    return max(DEGREES_OF_FREEDOM, key=compute_log_likelihood)
