"""Compiled Cholesky solves with many principal submatrices of one Gram matrix.

The reference is the padded, batched solve in `DenseDictionary.solve_normal_equations`.
"""

import numpy as np

from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array


@compile_kernel
def solve_supports(gram: Array, support: Array, rhs: Array, ridge: float, out: Array) -> None:
    """For each row of the mask `support`, solve ``(gram + ridge * I) @ out = rhs`` on it."""
    indices = np.empty(support.shape[1] + 1, np.uint32)
    for signal in range(len(support)):
        k = 0
        for j in range(support.shape[1]):
            indices[k] = j
            k += support[signal, j]
        # Factorize gram = U.H @ U. The last column holds rhs, and receives its forward solve.
        U = np.empty((k, k + 1), gram.dtype)
        for i in range(k):
            gram_row = gram[indices[i]]
            row = U[i]
            for j in range(i, k):
                row[j] = gram_row[indices[j]]
            row[i] += ridge
            row[k] = rhs[signal, indices[i]]
        for i in range(k):
            row = U[i, i:]
            for j in range(0, i - 3, 4):
                a, b, c, d = U[j, i:], U[j + 1, i:], U[j + 2, i:], U[j + 3, i:]
                p, q, r, s = np.conj(a[0]), np.conj(b[0]), np.conj(c[0]), np.conj(d[0])
                for t in range(len(row)):
                    row[t] -= p * a[t] + q * b[t] + r * c[t] + s * d[t]
            for j in range(i - i % 4, i):
                a = U[j, i:]
                p = np.conj(a[0])
                for t in range(len(row)):
                    row[t] -= p * a[t]
            # The coefficient of a column that depends on earlier columns is set to zero.
            scale = 1 / np.sqrt(row[0].real) if row[0].real > ridge / 2 else 0.0
            for t in range(len(row)):
                row[t] *= scale
        x = np.empty(k, gram.dtype)
        for i in range(k - 1, -1, -1):
            total = U[i, k]
            row = U[i, i + 1 : k]
            x_tail = x[i + 1 :]
            for t in range(len(row)):
                total -= row[t] * x_tail[t]
            x[i] = total / U[i, i].real if U[i, i].real > 0 else 0
            out[signal, indices[i]] = x[i]
