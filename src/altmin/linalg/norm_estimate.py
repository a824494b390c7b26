"""The spectral norm of a Hermitian matrix A, by the power method.

Each iteration is ``x ← A x / ‖x‖``. The sequence ‖x‖ increases towards ``‖A‖ = max |λ|``, so a
caller that needs an upper bound, such as a Lipschitz constant, multiplies by a safety factor.
"""

import math

import numpy as np

from altmin.core.arrays import Array
from altmin.linalg.protocols import LinearMap


def estimate_norm(
    apply: LinearMap,
    start: Array,
    *,
    max_iter: int,
    tol: float = 0.0,
    initial_estimate: float = math.inf,
) -> float:
    """Estimate ‖A‖ from below.

    Parameters
    ----------
    apply
        Multiplies by A. For ``‖B‖²`` of a general B, pass the product with ``Bᴴ B``.
    start
        A non-zero array, usually random.
    max_iter
        The maximum number of products with A.
    tol
        The relative change between two consecutive estimates at which to stop.
    initial_estimate
        The value with which the first estimate is compared.

    Returns
    -------
    norm
        The last estimate.
    """
    x = start
    length = np.linalg.norm(x)
    estimate = initial_estimate
    for _ in range(max_iter):
        x = apply(x / length)
        length = np.linalg.norm(x)
        change = abs(float(length) - estimate)
        estimate = float(length)
        if change < tol * estimate:
            break
    return estimate
