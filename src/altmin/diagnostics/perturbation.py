"""Perturbation bounds for principal subspaces, and the effective rank."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, get_working_dtype
from altmin.core.errors import InputError
from altmin.core.validation import check_count, convert_array


def davis_kahan_bound(matrix: Any, perturbed: Any, rank: int) -> float:
    """Bound the rotation of the top `rank` eigenvectors of a Hermitian matrix.

    For D perturbed to D̂, the sine of the largest principal angle, `metrics.subspace_distance`, is
    at most ``‖(D̂ − D) U‖ / (λ_r(D) − λ_{r+1}(D̂))`` (Davis and Kahan, 1970).

    Parameters
    ----------
    matrix, perturbed
        The matrix before and after the perturbation.
    rank
        The dimension r of the subspace.

    Returns
    -------
    float
        The bound, or 1 if the denominator is too small to give a lower one.
    """
    D, perturbed_matrix = _validate_pair(matrix, perturbed, rank)
    for name, array in (("matrix", D), ("perturbed", perturbed_matrix)):
        tol = 1e3 * np.finfo(array.dtype).eps * np.abs(array).max()
        if array.shape[0] != array.shape[1] or np.abs(array - array.conj().T).max() > tol:
            raise InputError(f"{name} is not Hermitian. For singular vectors, use wedin_bound.")
    values, vectors = np.linalg.eigh(D)
    next_value = np.linalg.eigvalsh(perturbed_matrix)[:-rank].max(initial=-np.inf)
    return _bound_sine([(perturbed_matrix - D) @ vectors[:, -rank:]], values[-rank] - next_value)


def wedin_bound(matrix: Any, perturbed: Any, rank: int) -> float:
    """Bound the rotation of the top `rank` left and right singular vectors of a matrix.

    For M perturbed by E, the sine of the largest principal angle of either subspace is at most
    ``max(‖E V‖, ‖E' U‖) / (σ_r(M) − σ_{r+1}(M + E))`` (Wedin, 1972).

    Parameters
    ----------
    matrix, perturbed
        The matrix before and after the perturbation.
    rank
        The dimension r of the subspace.

    Returns
    -------
    float
        The bound, or 1 if the denominator is too small to give a lower one.
    """
    M, perturbed_matrix = _validate_pair(matrix, perturbed, rank)
    U, values, Vt = np.linalg.svd(M, full_matrices=False)
    next_value = np.linalg.svd(perturbed_matrix, compute_uv=False)[rank:].max(initial=0)
    E = perturbed_matrix - M
    return _bound_sine(
        [E @ Vt[:rank].conj().T, U[:, :rank].conj().T @ E], values[rank - 1] - next_value
    )


def effective_rank(covariance: Any) -> float:
    """Compute ``trace(Σ) / ‖Σ‖``, which replaces the dimension in the sample complexity of PCA.

    Parameters
    ----------
    covariance
        Σ, or any matrix.

    Returns
    -------
    float
        The sum of the singular values divided by the largest.
    """
    values = np.linalg.svd(_validate_dense(covariance, "covariance"), compute_uv=False)
    return float(values.sum() / values[0]) if values[0] else 0.0


def _bound_sine(residuals: list[Array], spectral_gap: float) -> float:
    residual_norm = max(np.linalg.norm(residual, 2) for residual in residuals)
    return float(residual_norm / spectral_gap) if residual_norm < spectral_gap else 1.0


def _validate_pair(matrix: Any, perturbed: Any, rank: int) -> tuple[Array, Array]:
    first, second = _validate_dense(matrix, "matrix"), _validate_dense(perturbed, "perturbed")
    check_count("rank", rank)
    if first.shape != second.shape:
        raise InputError(f"matrix has shape {first.shape}, but perturbed has {second.shape}.")
    if not rank or rank > min(first.shape):
        raise InputError(f"rank must be from 1 to {min(first.shape)}, not {rank}.")
    return first, second


def _validate_dense(value: Any, name: str) -> Array:
    array = convert_array(value.toarray() if sp.issparse(value) else value, name)
    if array.ndim != 2 or not array.size or not np.isfinite(array).all():
        raise InputError(f"{name} must be a matrix of finite numbers; its shape is {array.shape}.")
    return array.astype(get_working_dtype(array.dtype), copy=False)
