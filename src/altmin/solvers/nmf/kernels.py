"""Portable kernels for the Kullback-Leibler loss: the test oracles of `kernels_numba`."""

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.lowrank import LowRank


def accumulate_ratios(
    indptr: Array, indices: Array, values: Array, left: Array, right: Array,
    ratios: Array, numerators: Array,
) -> None:  # fmt: skip
    """Divide a CSR matrix by ``left @ right.T`` at its entries, and multiply that by `right`.

    The outputs are `ratios`, with one value for each entry, and `numerators`, shaped as `left`.
    """
    rows = np.repeat(np.arange(len(left)), np.diff(indptr))
    np.divide(values, LowRank(left, right).at(rows, indices), out=ratios)
    numerators[:] = sp.csr_array((ratios, indices, indptr), (len(left), len(right))) @ right
