"""The conversion of implicit-feedback counts to confidence values, for a fit and for new rows."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array
from altmin.core.driver import CallCounter
from altmin.sampling.compressed_rows import SparseRows
from altmin.sampling.weighted_als import (
    RIDGE_COUNT_OFFSET,
    ROW_RIDGE_EXPONENT,
    PreferenceSolution,
    decompose_gram,
    solve_weighted_rows,
)

# The CG steps for a new row, which starts from zero.
FOLD_IN_STEPS = 8


class ConfidenceWeighting(NamedTuple):
    unit: float
    """The typical count, which is mapped to the value 1."""
    cap: float
    """The upper limit of ``count / unit``."""
    confidence: float
    ridge: float
    """A row's ridge parameter, before the factor that depends on its entry count."""

    def fold_in_rows(
        self, counts: sp.csr_array, item_factors: Array, fitted_count: int
    ) -> PreferenceSolution:
        """Solve for new rows of `counts`. The first `fitted_count` items were in the fit."""
        dtype = item_factors.dtype
        gram_diagonal, rotation = decompose_gram(item_factors[:fitted_count])
        with ThreadExecutor() as pool:
            rows = compress_counts(
                SparseRows(counts, pool, CallCounter()), self.unit, self.cap, dtype
            )
            start = np.zeros((len(rows), len(gram_diagonal)), dtype)
            ridges = self.ridge * (rows.counts + RIDGE_COUNT_OFFSET) ** ROW_RIDGE_EXPONENT
            shared = (
                item_factors @ rotation,
                gram_diagonal,
                rotation,
                self.confidence,
                FOLD_IN_STEPS,
            )
            solution = solve_weighted_rows(rows, start, ridges, *shared)
        return solution._replace(
            mean=solution.mean @ rotation.T, variance=solution.variance @ rotation.T**2
        )


def compress_counts(block: SparseRows, unit: float, cap: float, dtype: np.dtype) -> SparseRows:
    """Replace each count by ``log2(1 + min(count / unit, cap))``."""
    ratios = (block.values / unit).clip(1e-6, cap)
    return block.with_values((np.log1p(ratios) / math.log(2)).astype(dtype, copy=False))


def sum_logarithms(block: SparseRows) -> Array:
    """Return the sum of the logarithms of the values, with shape (1,)."""
    return np.log(block.values).sum(dtype=float, keepdims=True)
