"""Distances between an estimate and the truth."""

import numpy as np
from numpy.typing import ArrayLike

from altmin.backends.device_results import move_to_host
from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.validation import check_choice

__all__ = [
    "aligned",
    "phase_distance",
    "phase_error",
    "relative_error",
    "subspace_distance",
    "summed_phase_distance",
]


def relative_error(estimate: LowRank | ArrayLike, truth: LowRank | ArrayLike) -> float:
    """Return ``‖estimate − truth‖ / ‖truth‖`` in the Frobenius norm.

    Parameters
    ----------
    estimate, truth
        Arrays or `LowRank` matrices of one shape. Two `LowRank`s are compared in factored form.

    Returns
    -------
    float
        If `truth` is zero, 0 for a zero `estimate` and infinity otherwise.
    """
    if isinstance(estimate, LowRank) and isinstance(truth, LowRank):
        _check_same_shape(estimate.shape, truth.shape)
        distance = (move_to_host(estimate) - move_to_host(truth)).norm()
        truth_norm = truth.norm()
    else:
        estimate, truth = _convert_pair(estimate, truth)
        distance = compute_rms(estimate - truth)
        truth_norm = compute_rms(truth)
    if truth_norm:
        return distance / truth_norm
    return np.inf if distance else 0.0


def subspace_distance(U: ArrayLike, V: ArrayLike, norm: str = "spectral") -> float:
    """Return ``‖(I − U U') V‖`` for orthonormal bases of span(U) and span(V).

    Parameters
    ----------
    U, V
        Matrices with equally many rows. Their columns need not be orthonormal.
    norm
        "spectral" gives the sine of the largest principal angle, and "frobenius" the root of the
        sum of the squared sines.

    Returns
    -------
    float
    """
    check_choice("norm", norm, ("spectral", "frobenius"))
    first, second = _compute_basis(U), _compute_basis(V)
    _check_same_shape(first.shape[:1], second.shape[:1])
    sines = np.linalg.svd(second - first @ (first.conj().T @ second), compute_uv=False)
    return float(sines.max(initial=0) if norm == "spectral" else np.linalg.norm(sines))


def phase_distance(estimate: ArrayLike, truth: ArrayLike) -> float:
    """Return the minimum of ``‖c estimate − truth‖`` over global signs or phases c."""
    estimate, truth = _convert_pair(estimate, truth)
    return summed_phase_distance(estimate[None], truth[None])


def summed_phase_distance(estimate: LowRank | ArrayLike, truth: LowRank | ArrayLike) -> float:
    """Return the root sum of squares of `phase_distance` over the signals on the first axis."""
    estimate, truth = (x.reshape(len(x), -1) for x in _convert_pair(estimate, truth))
    phases = np.sign(np.vecdot(estimate, truth))
    return (
        float(abs_squared(estimate * np.where(phases == 0, 1, phases)[:, None] - truth).sum())
        ** 0.5
    )


def aligned(
    estimate: ArrayLike, truth: ArrayLike, *, fourier: bool = False, conjugate: bool = False
) -> Array:
    """Return `estimate` at the global sign or phase that minimises its distance to `truth`.

    Parameters
    ----------
    estimate, truth
        Signals or images of one shape.
    fourier
        Also search over circular shifts and the reversed, conjugated twin, which have the same
        Fourier magnitudes.
    conjugate
        Also try the conjugate, which has the same magnitudes under a real matrix.

    Returns
    -------
    Array
    """
    estimate, truth = _convert_pair(estimate, truth)
    candidates = [estimate, estimate.conj()] if conjugate else [estimate]
    if fourier:
        candidates += [np.flip(candidate).conj() for candidate in candidates]
        candidates = [_align_shift(candidate, truth) for candidate in candidates]
    rotated = (candidate * (np.sign(np.vdot(candidate, truth)) or 1) for candidate in candidates)
    return min(rotated, key=lambda candidate: compute_rms(candidate - truth))


def phase_error(
    estimate: ArrayLike, truth: ArrayLike, *, fourier: bool = False, conjugate: bool = False
) -> float:
    """The `relative_error` of one signal or image, once it is `aligned` with the truth."""
    return relative_error(aligned(estimate, truth, fourier=fourier, conjugate=conjugate), truth)


def _align_shift(image: Array, truth: Array) -> Array:
    """Shift `image` circularly to the peak of its cross-correlation with `truth`."""
    first, second = (np.fft.fftn(x / (compute_rms(x) or 1)) for x in (image, truth))
    correlation = np.abs(np.fft.ifftn(first.conj() * second))
    shift = np.unravel_index(correlation.argmax(), image.shape)
    return np.roll(image, shift, tuple(range(image.ndim)))


def _compute_basis(columns: ArrayLike) -> Array:
    matrix = np.asarray(move_to_host(columns))
    U, s, _ = np.linalg.svd(matrix.reshape(len(matrix), -1), full_matrices=False)
    return U[:, s > s.max(initial=0) * 10 * np.finfo(s.dtype).eps]


def _convert_pair(estimate: LowRank | ArrayLike, truth: LowRank | ArrayLike) -> tuple[Array, Array]:
    first, second = np.asarray(move_to_host(estimate)), np.asarray(move_to_host(truth))
    _check_same_shape(first.shape, second.shape)
    dtype = np.result_type(first, second, np.float32)
    return first.astype(dtype, copy=False), second.astype(dtype, copy=False)


def _check_same_shape(first: tuple[int, ...], second: tuple[int, ...]) -> None:
    if first != second:
        raise InputError(f"The estimate has shape {first}, but the truth has shape {second}.")
