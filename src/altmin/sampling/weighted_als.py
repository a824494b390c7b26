"""Weighted alternating least squares over all cells (Hu, Koren and Volinsky, 2008).

The objective is ``Σ c[i, j] (p[i, j] - U[i] @ V[j])² + Σ λ[i] |U[i]|² + Σ μ[j] |V[j]|²``. At an
entry, p = 1 and c = 1 + confidence × value. At any other cell, p = 0 and c = 1. The ridge
parameters λ and μ grow with the entry count. A sweep runs a few CG steps on each row of U, then V.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from altmin.core.arrays import Array, allocate_aligned, get_padded_width, pad_factor
from altmin.core.lowrank import LowRank
from altmin.core.records import Key, register_record
from altmin.sampling import preference_kernels
from altmin.sampling.compressed_rows import SparseRows
from altmin.sampling.entries import SampledMatrix

# A ridge parameter is proportional to (entry count + offset) ** exponent. This is the offset, and
# the exponent for rows. The exponent for columns is a hyperparameter.
RIDGE_COUNT_OFFSET = 3
ROW_RIDGE_EXPONENT = 0.5


@register_record("implicit_hyperparameters")
@dataclass(frozen=True)
class AlsHyperparameters:
    rank: Annotated[int, Key("rank")]
    regularisation: Annotated[float, Key("regularisation")]
    """The ridge parameter, relative to the largest singular value of a random pattern."""
    confidence: Annotated[float, Key("confidence")]
    damping: Annotated[float, Key("damping")]
    """The exponent of an item's count in its ridge parameter. A higher one favours rare items."""

    def compute_ridges(self, entries: SampledMatrix) -> tuple[Array, Array]:
        """Return the ridge parameter of each row and of each column."""
        ridges = []
        noise_edge = 0
        for rows, exponent in zip(entries.by_axis, (ROW_RIDGE_EXPONENT, self.damping), strict=True):
            relative = (rows.counts + RIDGE_COUNT_OFFSET) ** exponent
            # On both axes, normalise the harmonic mean over the entries to 1.
            relative = relative * np.average(1 / relative, weights=rows.counts)
            noise_edge += np.average(rows.counts / relative, weights=rows.counts) ** 0.5
            ridges.append(relative)
        scale = self.regularisation * (1 + self.confidence) * noise_edge
        return scale * ridges[0], scale * ridges[1]


class PreferenceSolution(NamedTuple):
    """See `preference_kernels.solve_preference_rows`."""

    mean: Array
    variance: Array
    squared_residual: Array


def run_als_sweep(
    entries: SampledMatrix,
    estimate: LowRank,
    confidence: float,
    ridges: tuple[Array, Array],
    steps: int,
) -> tuple[LowRank, float]:
    """Update U and then V. Return the estimate, and the squared residual between the updates."""
    factors = [estimate.left, estimate.right]
    for axis, rows in enumerate(entries.by_axis):
        gram_diagonal, rotation = decompose_gram(factors[1 - axis])
        rotated = allocate_aligned(len(factors[1 - axis]), len(rotation), rotation.dtype)
        factors[1 - axis] = np.matmul(factors[1 - axis], rotation, out=rotated)
        shared = rotated, gram_diagonal, rotation, confidence, steps
        solution = rows.map_blocks(solve_weighted_rows, [factors[axis], ridges[axis]], *shared)
        factors[axis] = solution.mean
    return LowRank(*factors), float(solution.squared_residual.sum(dtype=float))


def decompose_gram(factor: Array) -> tuple[Array, Array]:
    """Return the descending eigenvalues and the eigenvectors of ``factor.T @ factor``.

    In that basis the term of all cells is diagonal, so it is cheap and preconditions each row.
    """
    eigenvalues, eigenvectors = np.linalg.eigh((factor.T @ factor).astype(float))
    dtype = factor.dtype
    return eigenvalues[::-1].clip(0).astype(dtype), eigenvectors[:, ::-1].astype(dtype)


def solve_weighted_rows(
    block: SparseRows,
    start: Array,
    ridge: Array,
    right: Array,
    gram_diagonal: Array,
    rotation: Array,
    confidence: float,
    steps: int,
) -> PreferenceSolution:
    """Run `steps` of CG for each row from ``start @ rotation``. `right` is already rotated."""
    block.call_counter.add()
    rank = len(gram_diagonal)
    dtype = block.dtype
    width = get_padded_width(rank) if block.compiled else rank
    ridge = ridge.astype(dtype)
    mean, variance = (allocate_aligned(len(block), width, dtype) for _ in range(2))
    out = PreferenceSolution(mean, variance, np.empty_like(ridge))
    if not block.compiled:
        for rows, indices, mask in block.batches:
            B = right[block.indices[indices]]
            weights = dtype.type(confidence) * block.values[indices] * mask
            results = preference_kernels.solve_preference_rows(
                B, weights, gram_diagonal, ridge[rows], start[rows] @ rotation, steps
            )
            for output, result in zip(out, results, strict=True):
                output[rows] = result
        return out
    from altmin.sampling.preference_kernels_numba import solve_preference_rows

    B, rotation, diagonal = (
        pad_factor(array, width, dtype) for array in (right, rotation, gram_diagonal[None])
    )
    shared = dtype.type(confidence), B, np.vstack([diagonal, np.ones_like(diagonal)])

    def solve_range(row_range: tuple[int, int]) -> None:
        rows = slice(*row_range)
        csr = block.indptr[rows.start :], block.indices, block.values
        rotated_start = np.matmul(start[rows], rotation, out=mean[rows])
        outputs = (output[rows] for output in out)
        solve_preference_rows(
            (0,) * width, *csr, *shared, ridge[rows], rotated_start, steps, *outputs
        )

    block.pool.map(solve_range, block.blocks)
    return out._replace(mean=mean[:, :rank], variance=variance[:, :rank])
