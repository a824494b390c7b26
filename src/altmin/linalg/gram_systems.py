"""Batches of small ridge-regularised normal equations, on the array API."""

from typing import Any

from array_api_compat import array_namespace


def solve_gram_systems(grams: Any, rhs: Any, damping: float) -> Any:
    """Solve ``(grams[i] + damping * I) x[i] = rhs[i]`` for each flattened Gram matrix."""
    xp = array_namespace(grams)
    system_count, rank = rhs.shape
    if rank == 1:
        return rhs / (grams + damping)
    ridge = damping * xp.eye(rank, dtype=grams.dtype, device=grams.device)
    matrices = xp.reshape(grams, (system_count, rank, rank)) + ridge
    return xp.linalg.solve(matrices, rhs[..., None])[..., 0]
