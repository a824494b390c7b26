"""The result of `pca`."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.records import NOT_STORED, Key
from altmin.core.result import Result
from altmin.solvers.matrix_validation import validate_matrix
from altmin.solvers.pca.equalization import compute_weighted_scores
from altmin.solvers.pca.noise_model import NoiseModel


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PCAResult(Result[LowRank]):
    """The estimate is ``scores @ components + mean``."""

    components: Annotated[Array, Key("components")]
    """Orthonormal rows, in decreasing order of variance. The largest entry of each is positive."""
    scores: Annotated[Array, Key("scores")]
    mean: Annotated[Array, Key("mean")]
    explained_variance: Annotated[Array, Key("explained_variance")]
    explained_variance_ratio: Annotated[Array, Key("explained_variance_ratio")]
    subspace_error: Annotated[float, Key("subspace_error")]
    """The estimated sine of the largest angle between the components and the noise-free ones."""
    noise_model: Annotated[NoiseModel | None, NOT_STORED] = None
    """The learned noise that weighted the fit, or None for a plain least-squares fit."""

    @property
    def rank(self) -> int:
        """The number of components, which does not count the mean."""
        return len(self.components)

    def transform(self, X: Any) -> Array:
        """Return the scores of the rows of a dense or sparse `X` with no missing values."""
        matrix, has_missing = validate_matrix(X)
        if has_missing or matrix.shape[1] != len(self.mean):
            raise InputError(f"X must have {len(self.mean)} columns and no missing values.")
        if self.noise_model is not None:
            scales = self.noise_model.column_scales
            return compute_weighted_scores(matrix, self.mean, self.components.T, scales)
        directions = self.components.conj().T
        return matrix @ directions - self.mean @ directions

    def summary(self) -> dict[str, Any]:
        explained = float(self.explained_variance_ratio.sum())
        pca_fields = {
            "rank": self.rank,
            "explained": explained,
            "subspace_error": self.subspace_error,
        }
        return super().summary() | pca_fields


def build_component_fields(
    centred: LowRank, mean: Array | None, total_norm: float
) -> dict[str, Any]:
    """Return the array fields of a `PCAResult`.

    `centred` holds the scores and the orthonormal directions, and `total_norm` is the Frobenius
    norm of the centred data.
    """
    scores, directions = centred.left, centred.right
    peaks = directions[np.abs(directions).argmax(0), np.arange(centred.rank)]
    phases = np.sign(np.where(peaks == 0, 1, peaks))
    estimate = LowRank(scores * phases, directions / phases)
    variance_ratios = np.linalg.norm(scores / (total_norm or 1), axis=0) ** 2
    arrays = {
        "scores": estimate.left,
        "components": estimate.right.T,
        "mean": np.zeros(len(directions), centred.dtype) if mean is None else mean,
        "explained_variance": variance_ratios * (total_norm / max(len(scores) - 1, 1) ** 0.5) ** 2,
        "explained_variance_ratio": variance_ratios,
    }
    if mean is not None:
        estimate += LowRank(np.ones((len(scores), 1), mean.dtype), mean[:, None])
    return {"estimate": estimate, **arrays}
