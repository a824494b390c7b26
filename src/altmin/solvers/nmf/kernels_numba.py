"""Numba forms of `kernels`. The last array arguments are the outputs."""

import numpy as np

from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array


@compile_kernel
def accumulate_ratios(
    indptr: Array, indices: Array, values: Array, left: Array, right: Array,
    ratios: Array, numerators: Array,
) -> None:  # fmt: skip
    rank = left.shape[1]
    zero = values.dtype.type(0)
    for i in range(len(left)):
        numerators[i] = zero
        for e in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            j = np.uint64(indices[e])
            fitted = zero
            for k in range(rank):
                fitted += left[i, k] * right[j, k]
            ratio = values[e] / fitted
            ratios[e] = ratio
            for k in range(rank):
                numerators[i, k] += ratio * right[j, k]
