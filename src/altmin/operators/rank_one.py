"""Bilinear and quadratic measurements of a matrix."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from altmin.core.arrays import Array, iter_slices
from altmin.core.errors import InputError
from altmin.core.validation import convert_array
from altmin.operators.base import Operator

# The size of the temporary arrays of one chunk of measurements.
CHUNK_ENTRIES = 1 << 19


class RankOne(Operator):
    """``y[i] = left[i] @ X @ right[i]``. The outer products are never formed.

    Parameters
    ----------
    left, right
        One row for each measurement. Without `right` the measurements are quadratic: ``y[i] =
        left[i] @ X @ left[i].conj()``. Dask arrays stay unevaluated in `vectors`, for the workers
        of a cluster to load.
    """

    def __init__(self, left: ArrayLike, right: ArrayLike | None = None) -> None:
        left_vectors = _validate_vectors(left, "left")
        right_vectors = left_vectors if right is None else _validate_vectors(right, "right")
        if len(left_vectors) != len(right_vectors):
            raise InputError(
                f"left has {len(left_vectors):,} rows and right has {len(right_vectors):,}, but "
                "each needs one row for each measurement."
            )
        dtype = np.result_type(left_vectors, right_vectors)
        super().__init__((left_vectors.shape[1], right_vectors.shape[1]), len(left_vectors), dtype)
        arrays = [left_vectors] if right is None else [left_vectors, right_vectors]
        self.vectors = [array.astype(self.dtype, copy=False) for array in arrays]

    @cached_property
    def left(self) -> Array:
        return np.asarray(self.vectors[0])

    @cached_property
    def right(self) -> Array | None:
        return np.asarray(self.vectors[1]) if self.vectors[1:] else None

    def rights(self, part: slice) -> Array:
        """Return the right vectors of the measurements in `part`."""
        return self.left[part].conj() if self.right is None else self.right[part]

    def _iter_chunks(self, batch_size: int) -> Iterator[slice]:
        chunk_size = max(CHUNK_ENTRIES // (batch_size * max(self.in_shape)), 64)
        return iter_slices(len(self.left), chunk_size)

    def _forward(self, x: Array) -> Array:
        chunks = self._iter_chunks(len(x))
        return np.hstack(
            [np.einsum("bmq,mq->bm", self.left[chunk] @ x, self.rights(chunk)) for chunk in chunks]
        )

    def _adjoint(self, y: Array) -> Array:
        total = np.zeros((len(y), *self.in_shape), np.result_type(y, self.dtype))
        for chunk in self._iter_chunks(len(y)):
            total += self.left[chunk].T @ (y[:, chunk, None].conj() * self.rights(chunk))
        return total.conj()


def _validate_vectors(values: ArrayLike, name: str) -> Array:
    vectors = convert_array(
        values.toarray() if hasattr(values, "toarray") else values, name, lazy=True
    )
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"Expected {name} of shape (measurements, n), not {vectors.shape}.")
    return vectors
