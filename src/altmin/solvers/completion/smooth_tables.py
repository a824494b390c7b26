"""Factor analysis for tables whose singular values decay without a gap, such as spectra.

No rank fits such a table. Belief propagation keeps adding components, at a cost per sweep that
grows as rank², until it diverges. Factor analysis holds all of them in one column covariance.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from altmin.sampling.entries import SampledMatrix
from altmin.solvers.completion.belief_propagation import RankSearchState
from altmin.solvers.completion.factor_analysis import (
    EM_TOLERANCE,
    is_noiseless,
    iterate_factor_analysis,
)
from altmin.solvers.completion.posterior import Posterior, PosteriorState

# The minimum noise variance of a column of unit variance. On near-infrared spectra, 1e-10 triples
# the number of EM steps and fits the imputed values.
MIN_SMOOTH_NOISE_VARIANCE = 1e-8
# Below this rank, belief propagation is cheap enough to continue.
MIN_SMOOTH_RANK = 8
# Ratios of the weakest component's mean square to the noise variance. Near-infrared spectra have
# 10 to 40 after each rank stage. Above the second, factor analysis ended at a gap in the spectrum.
MAX_STAGE_RATIO = 100
MIN_GAP_RATIO = 1


def fit_smooth_table(
    entries: SampledMatrix, start: Posterior | None = None, tol: float = EM_TOLERANCE
) -> PosteriorState:
    """Run factor analysis to `tol`, however small the noise is."""
    states = iterate_factor_analysis(entries, start, tol, MIN_SMOOTH_NOISE_VARIANCE)
    state = deque(states, maxlen=1)[0]
    return replace(state, learned=replace(state.learned, is_smooth_table=True), is_best=True)


def switch_to_smooth_fit(
    states: Iterator[PosteriorState], entries: SampledMatrix
) -> Iterator[PosteriorState]:
    """Yield `states`, but end with `fit_smooth_table` if one of them shows a smooth table.

    If that fit finds a gap in the spectrum, the table may have an exact rank, and `states` go on.
    """
    for state in states:
        yield state
        if _is_smooth(state):
            smooth_state = fit_smooth_table(entries)
            if _has_spectral_gap(smooth_state.learned):
                yield from states
            else:
                yield smooth_state
            return


def _is_smooth(state: PosteriorState) -> bool:
    """Return whether the residual is small, but not negligible beside the weakest component.

    The test applies at the end of a rank stage, and to any fit with a learned noise model.
    """
    posterior = state.learned
    if posterior.rank < MIN_SMOOTH_RANK or not is_noiseless(posterior):
        return False
    if not isinstance(state.resume, RankSearchState):
        return posterior.noise_scales is not None and posterior.has_column_noise
    noise_variance = posterior.median_noise_variance
    max_mean_square = MAX_STAGE_RATIO * noise_variance
    return (
        posterior.has_column_noise
        and noise_variance > MIN_SMOOTH_NOISE_VARIANCE
        and state.resume.best.weakest.mean_square < max_mean_square
    )


def _has_spectral_gap(posterior: Posterior) -> bool:
    mean_squares = posterior.compute_principal_axes()[2]
    return bool(np.min(mean_squares) > MIN_GAP_RATIO * posterior.median_noise_variance)
