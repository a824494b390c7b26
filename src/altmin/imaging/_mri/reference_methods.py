"""Published methods for MRI."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, abs_squared
from altmin.core.driver import State
from altmin.imaging._mri import priors
from altmin.imaging._mri.continuation import ContinuationState, iterate_single_image
from altmin.imaging._mri.holdout import Holdout
from altmin.imaging._mri.problem import MRIProblem
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.linalg.orthogonalization import orthonormalize


def tv(problem: MRIProblem, holdout: Holdout) -> Iterator[ContinuationState]:
    """Total variation, as in Lustig, Donoho and Pauly (2007), with its weight from the data."""
    return iterate_single_image(problem, holdout, total_variation=priors.build_tv_denoiser)


def wavelets(problem: MRIProblem, holdout: Holdout) -> Iterator[ContinuationState]:
    """Shift-invariant Haar wavelets (Coifman and Donoho, 1995), with a threshold from the data."""
    return iterate_single_image(problem, holdout, wavelets=priors.build_wavelet_denoiser)


def zero_filled(problem: MRIProblem, holdout: Holdout) -> Iterator[State[Array, None]]:
    """The inverse transform with zeros for the missing samples; for a trajectory, gridding."""
    images = problem.compute_zero_filled()
    yield State(images, problem.compute_squared_residuals(images).sum() ** 0.5)


def altgdmin_mri(
    problem: MRIProblem, holdout: Holdout, rank: int | None = None, steps: int = 70
) -> Iterator[State[Array, None]]:
    """altGDmin-MRI1 (Babu, Lingala and Vaswani, 2023): a mean, a low-rank part and a remainder.

    The low-rank part of frame k is ``U @ B[k]``. Each step solves for B, and takes one gradient
    step on U. Every frame sees the same U, so one transform of each column serves them all.
    """
    frames = problem.samples.frames
    merged = replace(problem, samples=problem.samples.merge_frames())
    mean = _solve_least_squares(merged, problem.values, 10)
    y = problem.values - merged.forward(mean)
    U = _compute_spectral_start(
        problem, y if problem.start is None else problem.forward(problem.start - mean), rank
    )
    step_size = 0.0
    for _ in range(steps):
        AU = np.stack([merged.forward(u.reshape(mean.shape)) for u in U.T], -1)
        B = _solve_coefficients(problem, AU, y)
        residual = y - np.einsum("csr,sr->cs", AU, B[frames])
        images = (B @ U.T).reshape(problem.shape)
        images += mean
        yield State(images, residual, stoppable=False)
        negative_gradient = np.stack(
            [merged.adjoint(residual * b[frames].conj()).ravel() for b in B.T], -1
        )
        step_size = step_size or 0.14 / (float(np.linalg.norm(negative_gradient, 2)) or math.inf)
        previous_U = U
        U = orthonormalize(U + step_size * negative_gradient)
        if np.linalg.norm(previous_U - U @ (U.conj().T @ previous_U)) <= 0.01 * U.shape[1] ** 0.5:
            break
    images = images + _solve_least_squares(problem, residual, 3)
    yield State(images, problem.compute_squared_residuals(images).sum() ** 0.5)


def _solve_least_squares(problem: MRIProblem, values: Array, steps: int) -> Array:
    """Approximate ``argmin ‖values − A x‖`` with at most `steps` conjugate-gradient iterations."""
    return solve_cg(
        lambda images: problem.adjoint(problem.forward(images)),
        problem.adjoint(values),
        tol=1e-3,
        max_iter=steps,
    )


def _compute_spectral_start(problem: MRIProblem, y: Array, rank: int | None) -> Array:
    """Return the initial U: the top singular vectors of the truncated back-projection of `y`.

    If `rank` is None, it is the smallest that has 85% of the energy of the leading tenth of the
    components.
    """
    frame_count = problem.shape[0]
    energy = abs_squared(y)
    sample_counts = np.maximum(np.bincount(problem.samples.frames, minlength=frame_count), 1)
    X = problem.adjoint(y * (energy <= 36 * energy.mean())).reshape(frame_count, -1)
    X *= (sample_counts**-0.5)[:, None]
    eigenvalues, V = np.linalg.eigh(X.conj() @ X.T)
    cumulative_energy = np.cumsum(
        eigenvalues[::-1][: max(min(frame_count, X.shape[1], sample_counts.max()) // 10, 1)]
    )
    rank = rank or int((cumulative_energy >= 0.85 * cumulative_energy[-1]).argmax()) + 1
    return orthonormalize(X.T @ V[:, ::-1][:, :rank])


def _solve_coefficients(problem: MRIProblem, AU: Array, y: Array) -> Array:
    """Return B: each frame's least-squares fit of `y` by `AU`, of shape (coils, samples, rank)."""
    boundaries = np.searchsorted(problem.samples.frames, np.arange(problem.shape[0] + 1))
    augmented = np.concatenate([AU, y[..., None]], -1)
    blocks = (
        augmented[:, sample_range].reshape(-1, augmented.shape[-1])
        for sample_range in map(slice, boundaries, boundaries[1:])
    )
    gram = problem.apply_constraint(np.array([block.conj().T @ block for block in blocks]))
    return (np.linalg.pinv(gram[:, :-1, :-1], 1e-6, hermitian=True) @ gram[:, :-1, -1:])[..., 0]
