"""The weighting of a matrix by its learned noise, and the conversion back to the user's units."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.lowrank import LowRank
from altmin.solvers.nmf.hals import MIN_ENTRY
from altmin.solvers.pca.noise_model import NoiseModel, scale_matrix


class Scaling(NamedTuple):
    """Positive divisors of the rows and the columns, which keep a factorisation non-negative."""

    row_scales: Array
    column_scales: Array

    @classmethod
    def from_noise_model(cls, model: NoiseModel | None, matrix: Any) -> "Scaling":
        """Return the scales of `model` in the dtype of `matrix`, or ones if it is None."""
        if model is None:
            return cls(*(np.ones(size, matrix.dtype) for size in matrix.shape))
        column_scales = model.column_scales / model.column_scales.max()
        return cls(model.row_scales.astype(matrix.dtype), column_scales.astype(matrix.dtype))

    def scale_start(self, start: LowRank | None) -> LowRank | None:
        if start is None:
            return None
        return LowRank(
            start.left / self.row_scales[:, None], start.right / self.column_scales[:, None]
        )

    def equalize_matrix(self, matrix: Any, model: NoiseModel, reference: LowRank) -> Any:
        """Clip the residuals of a dense `matrix` from `reference`, and divide by the scales."""
        if not sp.issparse(matrix):
            fitted = reference.to_dense()
            clipped = np.maximum(fitted + model.clip_residuals(matrix - fitted), 0)
            matrix = clipped.astype(matrix.dtype, copy=False)
        return scale_matrix(matrix, 1 / self.row_scales, 1 / self.column_scales)

    def to_user_units(self, unit: float, estimate: LowRank) -> LowRank:
        """Undo the scaling, restore exact zeros, and sort the components, each of unit norm."""
        W, H = (
            np.where(factor > 2 * MIN_ENTRY, factor * scales[:, None], 0)
            for factor, scales in zip((estimate.left, estimate.right), self, strict=True)
        )
        component_norms = np.linalg.norm(H, axis=0)
        W, H = W * component_norms, H / np.where(component_norms > 0, component_norms, 1)
        order = np.argsort(-np.linalg.norm(W, axis=0), kind="stable")
        return LowRank(W[:, order] * unit, H[:, order])
