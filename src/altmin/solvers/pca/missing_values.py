"""PCA of a matrix with missing entries, as the principal axes of its completion."""

import warnings
from dataclasses import fields
from typing import Any

import numpy as np

from altmin.core.arrays import Array, abs_squared, compute_rms
from altmin.core.errors import UnreliableWarning
from altmin.core.lowrank import LowRank
from altmin.core.result import Result, get_working_precision
from altmin.solvers.completion import matrix_completion
from altmin.solvers.pca.assessment import estimate_subspace_error
from altmin.solvers.pca.result import PCAResult, build_component_fields


def compute_pca_by_completion(
    X: Array, rank: int | None, center: bool, **options: Any
) -> PCAResult:
    """Complete `X` with `matrix_completion(**options)`, whose verdict the result inherits."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UnreliableWarning)
        completed = matrix_completion(X, rank and min(rank + center, *X.shape), **options)
    left, right = completed.estimate.left, completed.estimate.right
    mean_scores = left.mean(0) * center
    U, s, V = LowRank(left - mean_scores, right).svd()
    observed_mask = ~np.isnan(X)
    noise = completed.noise_level / float(observed_mask.mean()) ** 0.5
    if rank is None:
        noise_edge = noise * (X.shape[0] ** 0.5 + X.shape[1] ** 0.5)
        rank = int(
            (
                s > max(noise_edge / 2, get_working_precision(X.dtype) * completed.estimate.norm())
            ).sum()
        )
        # The completion uses a component for the mean. After centring, it contains only noise.
        has_mean = abs_squared(np.linalg.qr(left)[0].sum(0)).sum() > len(left) / 2
        rank -= bool(center and has_mean and rank == len(s) and s[-1] < 1.5 * noise_edge)
    centred = LowRank(U[:, :rank] * s[:rank], V[:, :rank])
    residual_norm = compute_rms((X - completed.estimate.to_dense())[observed_mask]) * X.size**0.5
    component_fields = build_component_fields(
        centred,
        right @ mean_scores if center else None,
        float(np.hypot.reduce(np.r_[s, residual_norm])),
    )
    common_fields = {field.name: getattr(completed, field.name) for field in fields(Result)}
    # `estimate_subspace_error` expects noisy singular values, so undo the completion's shrinkage.
    noisy_values = np.hypot(s[:rank], noise * (2 * sum(X.shape)) ** 0.5)
    return PCAResult(
        **common_fields | component_fields,
        subspace_error=estimate_subspace_error(noisy_values, rank, noise, X.shape),
    )
