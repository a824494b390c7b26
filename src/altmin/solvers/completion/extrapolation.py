"""Tests of the error in what the entries do not show: missing regions, and clipped values.

Random held-out entries lie among observed ones, so they test interpolation. The variances here
are means over all cells, with each column multiplied by its entry of `scales`.
"""

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.core.lowrank import LowRank
from altmin.sampling.entries import SampledMatrix, SparsityPattern
from altmin.solvers.completion.fitting import Refit
from altmin.solvers.completion.posterior import Posterior, compute_entry_variances

# One row in this many loses entries, and at most this fraction of them.
ROW_STRIDE = 3
MAX_HIDDEN_FRACTION = 0.6
# The attempts to find a suitable other row, and the minimum number of rows for a test.
DONOR_ATTEMPTS = 8
MIN_TEST_ROWS = 5
# The excess error must exceed this many standard errors, computed over rows.
MIN_STANDARD_ERRORS = 1.5


def measure_extrapolation_excess(
    entries: SampledMatrix, posterior: Posterior, refit: Refit
) -> float:
    """Return the squared error beyond the noise, over its predicted value, or 1 if that agrees.

    Some rows lose the entries that another row lacks, which reproduces runs, blocks and dropout.
    """
    rows, cols, values = entries.get_entries(_select_hidden_entries(entries))
    test_rows, groups = np.unique(rows, return_inverse=True)
    if len(test_rows) < MIN_TEST_ROWS:
        return 1.0
    refitted = refit(entries.drop_entries(rows, cols))
    variances = compute_entry_variances(refitted.estimate, refitted.covariances, rows, cols)
    noise_variances = posterior.get_noise_variances(rows, cols)
    # Inverse-variance weights stop noisy entries and undetermined rows from dominating the sums.
    weights = 1 / (variances + noise_variances + 1e-300)
    ratios = weights * abs_squared(values - refitted.estimate.at(rows, cols))
    excesses = np.bincount(groups, ratios - 1)
    if excesses.sum() <= MIN_STANDARD_ERRORS * excesses.std(ddof=1) * len(excesses) ** 0.5:
        return 1.0
    return 1 + float(excesses.sum() / (weights @ variances + 1e-300))


def estimate_bootstrap_variance(
    entries: SampledMatrix, posterior: Posterior, solve: Refit, scales: Array
) -> float:
    """Return the error of `solve` on the estimate plus new noise, which exposes local minima."""
    rows, cols = entries.by_axis
    truth = posterior.estimate
    noise = draw_gaussian(np.random.default_rng(0), (len(entries),), entries.dtype)
    stds = np.sqrt(posterior.get_noise_variances(rows.entry_rows, rows.indices))
    values = (rows.predict(truth.left, truth.right) + stds * noise).astype(entries.dtype)
    simulated = entries.with_axes(
        [rows.with_values(values), cols.with_values(values[entries.transpose_indices[1]])]
    )
    return _compute_mean_square(solve(simulated).estimate - truth, scales)


def estimate_clipping_variance(
    entries: SampledMatrix, posterior: Posterior, solve: Refit, scales: Array, is_clipped: Array
) -> float:
    """Return the change of the estimate if `solve` omits the entries that `is_clipped` marks."""
    rows, cols = entries.rows.entry_rows, entries.rows.indices
    is_dropped = is_clipped.copy()
    for indices in rows, cols:
        is_dropped &= np.bincount(indices, ~is_clipped)[indices] > 0
    unclipped = solve(entries.drop_entries(rows[is_dropped], cols[is_dropped]))
    return _compute_mean_square(unclipped.estimate - posterior.estimate, scales)


def _compute_mean_square(matrix: LowRank, scales: Array) -> float:
    return LowRank(matrix.left, matrix.right * scales[:, None]).norm() ** 2 / np.prod(matrix.shape)


def _select_hidden_entries(entries: SampledMatrix) -> Array:
    """Return the sorted indices of the entries that a row has and a random donor row lacks."""
    rows = entries.rows
    pattern = SparsityPattern(rows.indptr, rows.indices)
    # A fixed seed leaves the random hold-out set unchanged.
    rng = np.random.default_rng(0)
    is_pending = rng.permutation(len(rows)) % ROW_STRIDE == 0
    is_hidden = np.zeros(len(entries), bool)
    for _ in range(DONOR_ATTEMPTS):
        donors = rng.permutation(len(rows))
        is_lacking = ~pattern.contains(donors[rows.entry_rows], rows.indices)
        counts = rows.sum_rows(is_lacking.astype(np.int32))
        is_accepted = is_pending & (counts > 0) & (counts <= MAX_HIDDEN_FRACTION * rows.counts)
        is_hidden |= is_lacking & is_accepted[rows.entry_rows]
        is_pending &= ~is_accepted
    return np.flatnonzero(is_hidden).astype(np.int32)
