"""Conversion between the user's units and the normalised, whitened units of the solver."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from altmin.backends.block_store import BlockStore
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, compute_rms, draw_gaussian, get_float_info, iter_slices
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.operators import Operator, RankOne
from altmin.solvers.sensing.measurement_blocks import RankOneBlock, build_blocks
from altmin.solvers.sensing.problem import MAX_BUFFERED_ENTRIES, MatrixSensingProblem
from altmin.solvers.sensing.weights import MeasurementWeighting

# Vectors are whitened if the mean square of their Gram matrix's normalised eigenvalues is at least
# this multiple of 1 + n / m, its value for random vectors.
MAX_SPECTRAL_DISPERSION = 1.5


@dataclass(frozen=True, eq=False)
class SensingScaling:
    """The user's matrix is ``scale * P @ X @ Q.T``, for `bases` (P, Q). None is the identity."""

    scale: float
    bases: tuple[Array | None, Array | None]
    dtype: np.dtype[Any]

    def to_user_units(self, X: LowRank) -> LowRank:
        return self._transform_factors(X, np.matmul, self.scale**0.5).astype(self.dtype)

    def to_internal_units(self, X: LowRank) -> LowRank:
        return self._transform_factors(X, np.linalg.solve, self.scale**-0.5)

    def _transform_factors(
        self, X: LowRank, apply_basis: Callable[[Array, Array], Array], scale: float
    ) -> LowRank:
        pairs = zip(self.bases, (X.left, X.right), strict=True)
        return LowRank(
            *(scale * (F if basis is None else apply_basis(basis, F)) for basis, F in pairs)
        )


def normalize_problem(
    A: Operator,
    y: Array,
    observed_mask: Array | None,
    executor: ThreadExecutor,
    rng: np.random.Generator,
    *,
    psd: bool,
    real: bool,
    whiten: bool,
) -> tuple[SensingScaling, MatrixSensingProblem]:
    """Return the scaling and the problem in units where X has a norm of about 1.

    `observed_mask` is None if no measurement is missing. If `whiten`, the vectors of rank-one
    measurements are transformed to have identity covariance.
    """
    # An explicit A sets the precision: promoting it to match y would copy it for no accuracy gain.
    source_dtype = (
        A.dtype if isinstance(A, RankOne) or hasattr(A, "matrix") else np.result_type(A.dtype, y)
    )
    precision = get_float_info(source_dtype).dtype
    measurement_dtype = (
        np.result_type(precision, 1j) if "c" in (A.dtype.kind, y.dtype.kind) else precision
    )
    dtype = precision if real else measurement_dtype
    shape = (A.in_shape[0], A.in_shape[1])
    bases: tuple[Array | None, Array | None] = None, None
    with np.errstate(invalid="ignore", over="ignore"):
        blocks, block_type, dense_entry_count = build_blocks(A, executor)
        if whiten and isinstance(A, RankOne):
            blocks, bases = _whiten_blocks(A, blocks, psd, real)
        problem = MatrixSensingProblem(
            blocks,
            block_type,
            dense_entry_count,
            y,
            shape,
            dtype,
            psd,
            rng,
            weighting=MeasurementWeighting(observed_mask),
        )
        if not np.isfinite(problem.probe_measurements).all():
            raise InputError("A holds NaN or infinity.")
    if not abs(math.log2(problem.step)) < 0.85 * get_float_info(precision).maxexp:
        raise InputError(f"The entries of A are too large or small for {precision}: rescale them.")
    scale = compute_rms(y) * (len(y) * problem.step) ** 0.5 or 1.0
    normalized_y = (y / scale).astype(measurement_dtype)
    return SensingScaling(scale, bases, dtype), problem.with_measurements(normalized_y)


def _whiten_blocks(
    A: RankOne, blocks: BlockStore, psd: bool, real: bool
) -> tuple[BlockStore, tuple[Array | None, Array | None]]:
    P = _compute_whitening_basis(A, blocks, 0, real)
    Q = None if P is None else P.conj()
    if len(A.vectors) > 1 and not psd:
        Q = _compute_whitening_basis(A, blocks, 1, real)
    if P is not None or Q is not None:
        blocks = blocks.transform_blocks(_change_bases, P, Q)
    return blocks, (P, Q)


def _change_bases(block: RankOneBlock, P: Array | None, Q: Array | None) -> RankOneBlock:
    left = block.left if P is None else block.left @ P
    return RankOneBlock(left, block.right if block.right is None or Q is None else block.right @ Q)


def _compute_whitening_basis(A: RankOne, blocks: BlockStore, axis: int, real: bool) -> Array | None:
    """Return a basis that whitens the vectors of `axis`, or None if they are nearly white."""
    m, n = A.vectors[axis].shape
    probes = draw_gaussian(np.random.default_rng(0), (n, 4), A.dtype)
    block_results = zip(*blocks.map_blocks(_probe_gram, (), axis, probes), strict=True)
    diagonal, products = (np.sum(term, axis=0) for term in block_results)
    dispersion = (compute_rms(products) / compute_rms(probes) / (diagonal.mean() or 1)) ** 2 / (
        1 + n / m
    )
    if not np.isfinite(dispersion) or (
        dispersion < MAX_SPECTRAL_DISPERSION and diagonal.min() >= diagonal.mean() / 4
    ):
        return None
    scales = np.where(diagonal > 0, diagonal, diagonal.max()) ** -0.5
    groups = iter_slices(len(blocks), max(MAX_BUFFERED_ENTRIES // n**2, 1))
    gram: Any = sum(
        term
        for group in groups
        for term in blocks[group].map_blocks(_compute_gram, (), axis, scales)
    )
    eigenvalues, eigenvectors = np.linalg.eigh(gram.real if real else gram)
    # Do not amplify rounding errors in the null space of the vectors.
    is_nonzero = eigenvalues > eigenvalues[-1] * max(get_float_info(A.dtype).eps ** 1.5, 1e-13)
    basis = (
        scales[:, None]
        * eigenvectors
        * (m / np.where(is_nonzero, eigenvalues, eigenvalues[-1])) ** 0.5
    )
    return basis.astype(get_float_info(A.dtype).dtype if real else A.dtype)


def _probe_gram(block: RankOneBlock, axis: int, probes: Array) -> tuple[Array, Array]:
    """Return the diagonal of the vectors' Gram matrix, and its products with `probes`."""
    vectors: Any = block.right if axis else block.left
    diagonal = np.zeros(len(probes))
    products = np.zeros_like(probes.T)
    for chunk in block.chunks:
        chunk_vectors = vectors[chunk]
        diagonal += np.einsum("mn,mn->n", chunk_vectors.conj(), chunk_vectors).real
        products += (chunk_vectors @ probes).T.conj() @ chunk_vectors
    return diagonal, products


def _compute_gram(block: RankOneBlock, axis: int, scales: Array) -> Any:
    vectors: Any = block.right if axis else block.left
    scaled_chunks = (vectors[chunk] * scales for chunk in iter_slices(len(vectors), 2048))
    return sum(chunk_vectors.conj().T @ chunk_vectors for chunk_vectors in scaled_chunks)
