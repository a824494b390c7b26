"""Portable kernels for implicit feedback: the test oracles of `preference_kernels_numba`."""

from typing import Any

from array_api_compat import array_namespace

from altmin.sampling.kernels import solve_rows_cg


def solve_preference_rows(
    B: Any, w: Any, gram_diagonal: Any, ridge: Any, start: Any, steps: int
) -> tuple[Any, Any, Any]:
    """Run `steps` of CG towards a score of 1 at each row's entries, and of 0 at all other cells.

    An entry has weight ``1 + w``, and any other cell weight 1. `B` and `w` are padded as in
    `kernels`. `B` holds rows of a factor whose Gram matrix is ``diag(gram_diagonal)``. Return for
    each row the solution, the inverse Hessian diagonal, and the squared residual of `start`.
    """
    xp = array_namespace(B)
    mask = xp.astype(w > 0, w.dtype)
    targets = (1 + w) / (w + 1 - mask)
    zero_precision = xp.zeros_like(gram_diagonal[:, None] * gram_diagonal)
    mean, variance, _, _ = solve_rows_cg(
        B, gram_diagonal + ridge[:, None], targets, w, start, zero_precision, start, steps
    )
    scores = (B @ start[..., None])[..., 0]
    entry_terms = xp.vecdot(mask, (1 + w) * (1 - scores) ** 2 - scores**2)
    return mean, variance, entry_terms + start**2 @ gram_diagonal


def select_top_items(queries: Any, items: Any, is_excluded: Any, count: int) -> tuple[Any, Any]:
    """Return the indices and scores of each query's `count` top items. Excluded ones score -inf."""
    xp = array_namespace(queries)
    scores = xp.where(is_excluded, -xp.inf, queries @ items.mT)
    order = xp.argsort(-scores, axis=1, stable=False)[:, :count]
    return order, xp.take_along_axis(scores, order, axis=1)
