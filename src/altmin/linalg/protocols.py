"""The forms in which the iterative methods accept a matrix."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from altmin.core.arrays import Array

type LinearMap = Callable[[Array], Array]


class MatrixLike(Protocol):
    """A dense, sparse or implicit matrix that can multiply a block of column vectors."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def T(self) -> "MatrixLike": ...
    def __matmul__(self, block: Array, /) -> Array: ...


def apply_identity(vector: Array) -> Array:
    """Return `vector`: the default preconditioner."""
    return vector
