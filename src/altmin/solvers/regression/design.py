"""The design matrix: standardised features, rotated to orthogonal columns if few enough."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, get_float_info, get_working_dtype, iter_slices
from altmin.core.driver import CallCounter
from altmin.sampling.compressed_rows import SparseRows

# A matrix with at most this fraction of non-zeros is stored as sparse, whatever its input format.
MAX_SPARSE_DENSITY = 0.1
# The largest `min(X.shape)` at which the eigendecomposition saves more time than it takes.
MAX_ROTATED_DENSE_SIZE = 5000
MAX_ROTATED_SPARSE_SIZE = 1000
# Sparse products use the compiled kernel above this many multiplications.
MIN_COMPILED_OPERATIONS = 2e7
# The number of columns that the compiled kernel multiplies in one call.
LANES = 32


class DesignMatrix:
    """The matrix that multiplies the coefficients, with their conversion to the user's units.

    `energy` is the squared norm of each column. If `is_orthogonal`, the columns are the principal
    components of the features, without the directions that the samples do not span.
    """

    def __init__(
        self, X: Any, dtype: DTypeLike, *, center: bool, scale: bool = True, output_count: int = 1
    ) -> None:
        self.sample_count, self.feature_count = X.shape
        self.matrix, self.shift, self.scale, self._mean = _standardize_features(
            X, dtype, center, scale
        )
        self.is_sparse = sp.issparse(self.matrix)
        self.is_compiled = (
            self.is_sparse and self.matrix.nnz * output_count > MIN_COMPILED_OPERATIONS
        )
        self.energy = (
            abs_squared(self.matrix).sum(0) if not self.is_sparse else self._squares.sum(1)
        )
        self.energy = np.maximum(self.energy - self.sample_count * abs_squared(self._mean), 0)
        self._rotation: Array | None = None
        self._unrotated: Any = None
        max_rotated_size = MAX_ROTATED_SPARSE_SIZE if self.is_sparse else MAX_ROTATED_DENSE_SIZE
        self.is_orthogonal = min(X.shape) <= max_rotated_size and (
            not self.is_sparse or dtype != np.float32
        )
        if self.is_orthogonal:
            self._orthogonalize_columns(
                float(get_float_info(get_working_dtype(X.dtype)).eps), is_unscaled=not scale
            )

    @property
    def width(self) -> int:
        return len(self.energy)

    def forward(self, W: Array) -> Array:
        W = W if self._rotation is None else self._rotation @ W
        if not self.is_sparse:
            return self.matrix @ W
        scores = self._multiply_sparse(0, W)
        scores -= self._mean @ W
        return scores

    def adjoint(self, R: Array) -> Array:
        R = R.conj()
        if self.is_sparse:
            G = self._multiply_sparse(1, R) - np.outer(self._mean, np.ones(len(R), R.dtype) @ R)
        else:
            G = self.matrix.T @ R
        return (G if self._rotation is None else self._rotation.T @ G).conj()

    def estimate_weighted_energy(self, weights: Array) -> Array:
        """Approximate ``|matrix|².T @ weights``: column energies under each column of `weights`."""
        mean = np.ones(len(weights), weights.dtype) @ weights / len(weights)
        if self.is_orthogonal or not self.is_sparse:
            return np.outer(self.energy, mean).astype(weights.dtype)
        uncentred_energy = self.energy + self.sample_count * abs_squared(self._mean)
        return (
            self._multiply_sparse(2, weights)
            * (self.energy / np.where(uncentred_energy, uncentred_energy, 1))[:, None]
        )

    def to_user_units(self, W: Array) -> Array:
        """Return the coefficients of the user's features that predict the same as `W`."""
        if self._rotation is not None:
            W = self._rotation @ W
        elif self._unrotated is not None:
            matrix, mean = self._unrotated
            dual = self.matrix @ (W / self.energy[:, None])
            W = (matrix.T @ dual.conj()).conj() - np.outer(mean.conj(), dual.sum(0))
        return W / self.scale[:, None]

    def to_internal_units(self, W: Array) -> Array:
        """Return the coefficients of this design that predict the same as the user's `W`."""
        W = W * self.scale[:, None]
        if self._unrotated is not None:
            matrix, mean = self._unrotated
            return self.adjoint(matrix @ W - mean @ W) / self.energy[:, None]
        return W if self._rotation is None else self._rotation.conj().T @ W

    @cached_property
    def _squares(self) -> Any:
        return abs(self.matrix).power(2).T.tocsr()

    @cached_property
    def _sparse_forms(self) -> list[SparseRows]:
        forms = self.matrix, self.matrix.T.tocsr(), self._squares
        return [SparseRows(form, ThreadExecutor(1), CallCounter()) for form in forms]

    def _multiply_sparse(self, form: int, B: Array) -> Array:
        """Multiply the matrix (`form` 0), its transpose (1) or its squared transpose (2) by `B`."""
        sparse_rows = self._sparse_forms[form]
        if not self.is_compiled or B.dtype != sparse_rows.values.dtype or not B.size:
            return sparse_rows.matrix @ B
        products = [
            sparse_rows.matmul(sparse_rows.values, B[:, columns])
            for columns in iter_slices(B.shape[1], LANES)
        ]
        return np.hstack(products) if len(products) > 1 else np.ascontiguousarray(products[0])

    def _orthogonalize_columns(self, input_eps: float, is_unscaled: bool) -> None:
        """Replace the columns by their principal components.

        If `is_unscaled`, this uses an SVD, since a Gram matrix would lose the small columns.
        """
        X = self.matrix
        mean = self._mean
        is_tall = self.sample_count >= self.feature_count
        relative_tol = 20 * float(get_float_info(X.dtype).eps)
        if is_unscaled and not self.is_sparse:
            _, values, vectors = np.linalg.svd(X, full_matrices=False)
            values, vectors = values**2, vectors.conj().T
            is_tall = True
            relative_tol = relative_tol**2
        else:
            gram = X.conj().T @ X if is_tall else X @ X.conj().T
            if self.is_sparse and is_tall:
                gram = gram.toarray() - self.sample_count * np.outer(mean.conj(), mean)
            elif self.is_sparse:
                overlap = X @ mean.conj()
                gram = gram.toarray() - overlap[:, None] - overlap.conj() + abs_squared(mean).sum()
            values, vectors = np.linalg.eigh(gram)
            relative_tol = max(relative_tol, 10 * input_eps**2)
        is_kept = values > relative_tol * values.max()
        self.energy = values[is_kept]
        vectors = vectors[:, is_kept]
        if is_tall:
            self._rotation = vectors
        else:
            self._unrotated = X, mean
            self.is_sparse = False
            self.matrix = vectors * np.sqrt(self.energy)


def _standardize_features(
    X: Any, dtype: Any, center: bool, scale: bool
) -> tuple[Any, Array, Array, Array]:
    """Return (matrix, shift, scale, mean) such that ``matrix - mean = (X - shift) / scale``.

    The row vector `mean` is subtracted implicitly, so that a sparse `matrix` stays sparse.
    """
    sample_count = X.shape[0]
    double_dtype = np.result_type(X.dtype, float)
    nonzero_count = X.count_nonzero() if sp.issparse(X) else np.count_nonzero(X)
    if nonzero_count <= MAX_SPARSE_DENSITY * sample_count * X.shape[1]:
        X = sp.csr_array(X).astype(double_dtype)
        X.sum_duplicates()
        X.eliminate_zeros()
        density = np.bincount(X.indices, minlength=X.shape[1]) / sample_count
        max_abs = abs(X).max(0).toarray().ravel()
        X.data /= (max_abs := np.where(max_abs, max_abs, 1))[X.indices]
        mean = X.sum(0) / sample_count
        nonzero_variance = (
            np.bincount(X.indices, abs_squared(X.data - mean[X.indices]), X.shape[1]) / sample_count
        )
        variance = nonzero_variance + (1 - density) * abs_squared(mean)
        # Centre mostly non-zero columns explicitly: a large mean would cancel a small variance.
        subtracted_mean = mean * (center & (density > 0.5))
        X = X - sp.csr_array(np.ones((sample_count, 1))) @ sp.csr_array(subtracted_mean[None])
    else:
        X = X.toarray() if sp.issparse(X) else X
        density = (
            np.count_nonzero(X, axis=0) / sample_count
            if nonzero_count < X.size
            else np.ones(X.shape[1])
        )
        max_abs = np.abs(X).max(0).astype(float)
        X = np.divide(X, max_abs := np.where(max_abs, max_abs, 1), dtype=double_dtype)
        mean = X.mean(0)
        subtracted_mean = mean * center
        centred = np.subtract(X, mean, out=X if center else None)
        variance = np.einsum("ij,ij->j", centred, centred.conj()).real / sample_count
    is_constant = variance < (sample_count * get_float_info(double_dtype).eps) ** 2
    # Indicator columns keep their scale at any density, and dense columns get unit variance.
    unit = np.sqrt(
        variance / np.maximum(density * np.maximum(density, 1 - density), 1 / sample_count**2)
    )
    unit = np.where(is_constant, 1.0, unit) if scale else 1 / max_abs
    if scale and sp.issparse(X) and not is_constant.all():
        unit[~is_constant] *= _compute_pooling_factors(
            (unit * max_abs)[~is_constant], sample_count * density[~is_constant]
        )
        unit[density == 0] = np.median((unit * max_abs)[~is_constant])
    factor = np.where(is_constant & center, 0, 1 / unit)
    if sp.issparse(X):
        X.data *= factor[X.indices]
    else:
        X *= factor
    implicit_mean = (mean * center - subtracted_mean) * factor
    return (
        X.astype(dtype, copy=False),
        mean * center * max_abs,
        unit * max_abs,
        implicit_mean.astype(dtype),
    )


def _compute_pooling_factors(scales: Array, counts: Array) -> Array:
    """Return factors that shrink `scales` to their geometric mean, more for smaller `counts`.

    Otherwise a feature with a single small non-zero would get a very large coefficient.
    """
    log_deviations = np.log(scales) - np.average(np.log(scales), weights=counts)
    between_variance = max(float(np.mean(log_deviations**2 - 1 / counts)), 0)
    return np.exp(
        -np.clip(
            log_deviations / (1 + between_variance * counts), -5 / counts**0.5, 5 / counts**0.5
        )
    )
