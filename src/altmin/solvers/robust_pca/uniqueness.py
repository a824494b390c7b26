"""Uniqueness of the fit of a row that consists mostly of outliers."""

from math import comb

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.result import get_working_precision

# Enough subsets are drawn to miss an alternative fit with probability exp(-LOG_MISS_ODDS).
LOG_MISS_ODDS = 20
# A row that needs more subsets than this remains ambiguous.
MAX_DRAWS = 2000
# At most this many rows are searched.
MAX_CHECKED_ROWS = 2000


def find_ambiguous_rows(
    outliers: sp.csr_array,
    basis: Array,
    inlier_counts: Array,
    weak_mask: Array,
    rng: np.random.Generator,
) -> Array:
    """Return `weak_mask` without the rows that are shown to have a unique best fit in `basis`.

    Two distinct fits agree on fewer than `rank` entries, so an alternative with as many inliers
    must reproduce ``inlier_counts - rank + 1`` of the outliers. Any `rank` of those determine it,
    so random subsets of that size are fitted, and their matches counted.
    """
    rank = basis.shape[1]
    weak_mask = weak_mask.copy()
    tolerance = get_working_precision(basis.dtype) ** 0.5
    for row in np.flatnonzero(weak_mask & (inlier_counts >= 2 * rank))[:MAX_CHECKED_ROWS]:
        span = slice(*outliers.indptr[row : row + 2])
        values = outliers.data[span]
        design = basis[outliers.indices[span]]
        required_matches = inlier_counts[row] - rank + 1
        if required_matches > len(values):
            weak_mask[row] = False
        elif (
            draw_count := LOG_MISS_ODDS * comb(len(values), rank) // comb(required_matches, rank)
        ) <= MAX_DRAWS:
            subsets = rng.random((draw_count, len(values))).argsort()[:, :rank]
            fits = np.linalg.pinv(design[subsets]) @ values[subsets, None]
            matches = np.abs(fits[..., 0] @ design.T - values) <= tolerance * np.abs(values)
            weak_mask[row] = matches.sum(1).max() >= required_matches
    return weak_mask
