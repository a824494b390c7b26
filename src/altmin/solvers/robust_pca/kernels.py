"""The reference kernel: one IRLS step on a tile of rows, written for the array API.

The residual and the factors are in units of ``row_scale[i] * col_scale[j]``, in which ``U @ V.T``
fits `X`. `observed_mask` is False at missing entries, where `X` holds zeros.
"""

from typing import Any, NamedTuple

from array_api_compat import array_namespace

from altmin.core.outliers import compute_cauchy_weights
from altmin.linalg.gram_systems import solve_gram_systems

# Added to each Gram matrix, so that the step is zero in directions that no inlier constrains.
DAMPING = 1e-4
# Scaled residuals are clipped here: a larger one has zero weight too, and its square may overflow.
MAX_SCALED_RESIDUAL = 1e15


class RowUpdate(NamedTuple):
    """The outputs of `sweep_rows` that have one row for each row of the tile."""

    left_and_probe: Any
    """The updated `U`, followed by the columns of ``(W * Z) @ conj(probe)``."""
    step: Any
    weight_sum: Any
    energy: Any
    """The sum of squared weighted residuals, under each column of `energy_weights`."""


class ColumnSums(NamedTuple):
    """Sums over the rows, with the columns on the last axis."""

    rhs: Any
    """``left_and_probe^H @ (W * Z)``."""
    weight_sum: Any
    energy: Any
    gram: Any


class SweepInputs(NamedTuple):
    """The inputs that all rows share, in single precision, which suffices for a correction."""

    basis: Any
    """The orthonormal `V`."""
    probe: Any
    energy_weights: Any
    """A column of ones, and a column of weights."""
    outer_products: Any
    """``compute_outer_products(basis)``, for an exact weighted least-squares step in each row.
    None selects a scaled gradient step, which is nearly as effective for long rows."""
    cutoff: float
    """The scaled residual at which hard weights become zero, or 0 for Cauchy weights."""


def compute_scaled_residual(X: Any, row_scale: Any, col_scale: Any, U: Any, V: Any) -> Any:
    Z = X * (1 / col_scale)
    Z *= (1 / row_scale)[:, None]
    Z -= U @ V.mT
    return Z


def sweep_rows(
    xp: Any, Z: Any, observed_mask: Any, U: Any, inputs: SweepInputs
) -> tuple[RowUpdate, ColumnSums]:
    """Weight the scaled residual `Z`, update `U`, and accumulate the sums for the update of `V`.

    For row i, the step solves ``(V^H diag(W[i]) V + DAMPING I) step = V^H (W[i] * Z[i])``.
    """
    V, probe, energy_weights, outer_products, cutoff = inputs
    rhs = xp.astype(Z, V.dtype, copy=False)
    squares = _abs_squared(rhs, xp)
    W = xp.astype(squares < cutoff**2, squares.dtype) if cutoff else compute_cauchy_weights(squares)
    if observed_mask is not None:
        W *= xp.astype(observed_mask, W.dtype)
    rhs *= W
    weight_sum = W @ energy_weights[:, 0]
    step = rhs @ xp.conj(V)
    if outer_products is None:
        step /= compute_damped_curvature(weight_sum, *V.shape)[:, None]
    else:
        step = solve_gram_systems(
            xp.astype(W, outer_products.dtype, copy=False) @ outer_products, step, DAMPING
        )
    correction = step @ V.mT
    correction *= W
    rhs -= correction
    squares = _abs_squared(rhs, xp)
    left_and_probe = xp.concat([U + step, rhs @ xp.conj(probe)], axis=1)
    single_left = xp.astype(left_and_probe, V.dtype, copy=False)
    ones = xp.ones_like(weight_sum)
    gram = 0
    if outer_products is not None:
        gram = compute_outer_products(single_left[:, : V.shape[1]]).mT @ xp.astype(
            W, V.dtype, copy=False
        )
    return (
        RowUpdate(left_and_probe, step, weight_sum, squares @ energy_weights),
        ColumnSums(xp.conj(single_left).mT @ rhs, ones @ W, ones @ squares, gram),
    )


def compute_outer_products(factor: Any) -> Any:
    """Return the flattened outer product of each row, so ``W @ result`` holds Gram matrices."""
    xp = array_namespace(factor)
    outer = xp.conj(factor)[:, :, None] * factor[:, None, :]
    return xp.reshape(outer, (factor.shape[0], factor.shape[1] ** 2))


def compute_damped_curvature(weight_sum: Any, length: int, rank: int) -> Any:
    """Return the scalar curvature of each row's fit: its mean weight, increased for short rows."""
    mean_weight = weight_sum / length
    return mean_weight + (1 - mean_weight) * (rank / length) + DAMPING


def _abs_squared(Z: Any, xp: Any) -> Any:
    return xp.real(Z * xp.conj(Z)) if xp.isdtype(Z.dtype, "complex floating") else Z * Z
