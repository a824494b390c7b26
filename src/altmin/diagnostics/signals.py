"""Compressibility of a signal, and incoherence and conditioning of a low-rank matrix."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, abs_squared, get_float_info, get_working_dtype
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.validation import check_rank, convert_array
from altmin.operators import as_basis


@dataclass(frozen=True, eq=False)
class Compressibility:
    """The k-th largest coefficient is at most ``radius * k ** -decay`` in magnitude."""

    decay: float
    """Fitted to the largest quarter. Above 1/2 is compressible; infinite if the rest are zero."""
    radius: float
    errors: Array
    """``errors[k]`` is the relative error of keeping only the k largest."""

    def terms(self, error: float) -> int:
        """Return the smallest number of coefficients whose relative error is at most `error`."""
        return int((self.errors > error).sum())


class Incoherence(NamedTuple):
    """The μ with ``max ‖row‖² = μ² rank / rows``, for each singular basis. The minimum is 1."""

    left: float
    right: float


def compressibility(x: Any, basis: Any = None) -> Compressibility:
    """Fit a power law to the sorted coefficient magnitudes of a signal.

    Parameters
    ----------
    x
        The signal.
    basis
        An orthonormal basis, as for `operators.as_basis`. By default the coefficients are `x`
        itself.

    Returns
    -------
    Compressibility
        The `decay` and `radius` of the power law, and the best k-term `errors`.
    """
    signal = _validate_nonzero_array(x, "x")
    magnitudes = np.sort(np.abs(as_basis(basis, signal.shape).adjoint(signal)), axis=None)[::-1]
    relative_magnitudes = magnitudes.astype(float) / magnitudes[0]
    tail_energy = np.append(np.cumsum(relative_magnitudes[::-1] ** 2)[::-1], 0)
    errors = np.sqrt(tail_energy / tail_energy[0])
    fit_count = max(len(magnitudes) // 4, min(len(magnitudes), 2))
    if (
        fit_count < 2
        or relative_magnitudes[fit_count - 1] <= 30 * get_float_info(magnitudes.dtype).eps
    ):
        return Compressibility(np.inf, float(magnitudes[0]), errors)
    ranks = np.arange(1.0, len(magnitudes) + 1)
    # These weights give each decade of ranks the same influence.
    weights = ranks[:fit_count] ** -0.5
    decay = -np.polyfit(
        np.log(ranks[:fit_count]), np.log(relative_magnitudes[:fit_count]), 1, w=weights
    )[0]
    return Compressibility(float(decay), float((magnitudes * ranks**decay).max()), errors)


def incoherence(X: Any, rank: int | None = None) -> Incoherence:
    """Measure how unevenly the singular vectors of a matrix are spread over its rows and columns.

    Parameters
    ----------
    X
        An array, a `LowRank` or a result.
    rank
        The number of singular values to use, by default the numerical rank.

    Returns
    -------
    Incoherence
        For the `left` and `right` singular vectors, the μ with ``max ‖row‖² = μ² rank / rows``.
    """
    U, s, V = _compute_leading_svd(X, rank)
    return Incoherence(
        *(float(abs_squared(W).sum(1).max() * len(W) / len(s)) ** 0.5 for W in (U, V))
    )


def condition_number(X: Any, rank: int | None = None) -> float:
    """Compute the ratio of the largest singular value to the one at `rank`.

    Parameters
    ----------
    X
        An array, a `LowRank` or a result.
    rank
        The number of singular values to use, by default the numerical rank.

    Returns
    -------
    float
        ``σ₁ / σ_rank``.
    """
    s = _compute_leading_svd(X, rank)[1]
    return float(s[0] / s[-1])


def _validate_nonzero_array(value: Any, name: str) -> Array:
    array = convert_array(value, name)
    if not array.ndim or not np.isfinite(array).all() or not array.any():
        raise InputError(f"{name} must be an array of finite numbers that are not all zero.")
    return array.astype(get_working_dtype(array.dtype), copy=False)


def _compute_leading_svd(X: Any, rank: int | None) -> tuple[Array, Array, Array]:
    X = getattr(X, "estimate", X)
    if isinstance(X, LowRank):
        U, s, V = LowRank(
            _validate_nonzero_array(X.left, "X"), _validate_nonzero_array(X.right, "X")
        ).svd()
    elif (X := _validate_nonzero_array(X, "X")).ndim != 2:
        raise InputError(f"X must be a matrix, not of shape {X.shape}.")
    else:
        U, s, V = np.linalg.svd(X, full_matrices=False)
        V = V.T
    check_rank(rank, X.shape)
    numerical_rank = int((s > s[0] * get_float_info(s.dtype).eps * max(X.shape) ** 0.5 * 4).sum())
    if (rank := rank or max(numerical_rank, 1)) > numerical_rank:
        raise InputError(f"X has rank {numerical_rank}, which is less than {rank}.")
    return U[:, :rank], s[:rank], V[:, :rank]
