"""A matrix stored as two thin factors."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from altmin.core.arrays import Array, iter_slices
from altmin.core.errors import InputError
from altmin.core.records import Key, register_record


@register_record("low_rank")
@dataclass(frozen=True, eq=False, repr=False)
class LowRank:
    """The matrix ``left @ right.T``. Neither factor is conjugated, and only `to_dense` expands it.

    Parameters
    ----------
    left
        The left factor, of shape (rows, rank).
    right
        The right factor, of shape (columns, rank).
    """

    left: Annotated[Array, Key("left")]
    right: Annotated[Array, Key("right")]

    # Makes NumPy defer to the operators below, so that `array @ low_rank` stays thin.
    __array_ufunc__ = None

    def __post_init__(self) -> None:
        if (self.left.ndim, self.right.ndim) != (2, 2) or self.rank != self.right.shape[1]:
            raise InputError(
                "The factors must be matrices with the same number of columns, "
                f"not of shapes {self.left.shape} and {self.right.shape}."
            )

    @classmethod
    def zeros(cls, shape: tuple[int, int], dtype: DTypeLike = float, rank: int = 0) -> Self:
        return cls(np.zeros((shape[0], rank), dtype), np.zeros((shape[1], rank), dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    @property
    def rank(self) -> int:
        """The number of columns in each factor."""
        return self.left.shape[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.left, self.right)

    @property
    def T(self) -> "LowRank":
        return LowRank(self.right, self.left)

    def at(self, rows: ArrayLike, cols: ArrayLike) -> Array:
        """Return the entries at indices `rows` and `cols`, which broadcast as in NumPy indexing."""
        i, j, shape = flatten_indices(rows, cols)
        entries = np.empty(i.size, self.dtype)
        for part in iter_slices(i.size, 1 << 13):
            pair = self.left.take(i[part], axis=0), self.right.take(j[part], axis=0)
            entries[part] = np.einsum("er,er->e", *pair)
        return entries.reshape(shape)[()]

    def to_dense(self) -> Array:
        """Return the full matrix."""
        return self.left @ self.right.T

    def astype(self, dtype: DTypeLike) -> "LowRank":
        return LowRank(self.left.astype(dtype, copy=False), self.right.astype(dtype, copy=False))

    def svd(self) -> tuple[Array, Array, Array]:
        """Return orthonormal U, decreasing s and orthonormal V: the matrix is ``(U * s) @ V.T``."""
        P, R = np.linalg.qr(self.left)
        Q, S = np.linalg.qr(self.right)
        U, s, Vt = np.linalg.svd(R @ S.T, full_matrices=False)
        return P @ U, s, Q @ Vt.T

    def singular_values(self) -> Array:
        """Return the singular values in decreasing order."""
        R, S = (np.asarray(np.linalg.qr(factor, "r")) for factor in (self.left, self.right))
        return np.linalg.svd(R @ S.T, compute_uv=False)

    def truncated(self, rank: int | None = None, *, tol: float = 0.0) -> "LowRank":
        """Return the best approximation of at most `rank`, with balanced orthogonal factors.

        Singular values up to `tol` times the largest are dropped too.
        """
        U, s, V = self.svd()
        root = np.sqrt(s[s > tol * s.max(initial=0)][:rank])
        return LowRank(U[:, : len(root)] * root, V[:, : len(root)] * root)

    def norm(self) -> float:
        """Return the Frobenius norm, accurate even for a difference of nearly equal matrices."""
        return float(np.hypot.reduce(self.singular_values(), initial=0.0))

    def __add__(self, other: "LowRank") -> "LowRank":
        if not isinstance(other, LowRank):
            return NotImplemented
        return LowRank(np.hstack([self.left, other.left]), np.hstack([self.right, other.right]))

    def __sub__(self, other: "LowRank") -> "LowRank":
        return self + other * -1

    def __mul__(self, scalar: complex) -> "LowRank":
        if np.ndim(scalar):
            return NotImplemented
        return LowRank(self.left * scalar, self.right)

    __rmul__ = __mul__

    def __matmul__(self, other: Array) -> Array:
        return self.left @ (self.right.T @ other)

    def __rmatmul__(self, other: Array) -> Array:
        return (other @ self.left) @ self.right.T

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.to_dense(), dtype)

    def __repr__(self) -> str:
        return f"LowRank(shape={self.shape}, rank={self.rank}, dtype={self.dtype})"


def flatten_indices(rows: ArrayLike, cols: ArrayLike) -> tuple[Array, Array, tuple[int, ...]]:
    """Broadcast `rows` against `cols`, and return both flattened, with their common shape."""
    i, j = np.broadcast_arrays(rows, cols)
    if i.size and not (i.dtype.kind in "iu" and j.dtype.kind in "iu"):
        raise InputError(f"Positions must be integers, not {i.dtype} and {j.dtype}.")
    return i.reshape(-1), j.reshape(-1), i.shape
