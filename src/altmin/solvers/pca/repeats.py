"""Repeated rows and columns, whose noise is repeated too and so looks like a low rank."""

from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array
from altmin.solvers.pca.principal_axes import SingularSpectrum

# Fewer repeats move the edge of the noise spectrum by less than its margin.
MAX_DISTINCT_FRACTION = 0.9
# Fewer distinct rows cannot show a noise floor, and count as noise-free patterns.
MIN_DISTINCT_COUNT = 8
# Rows of integers with fewer non-zeros, on average, may be equal by chance.
MIN_INTEGER_NONZEROS = 16


class RowGroups(NamedTuple):
    """The index of one row from each group of equal rows, and the group index of each row."""

    representatives: Array
    labels: Array

    @classmethod
    def from_matrix(cls, X: Any) -> "RowGroups":
        """Group the rows of a dense `X` that has many copies. Otherwise each row is a group."""
        indices = np.arange(X.shape[0])
        max_count = MAX_DISTINCT_FRACTION * len(indices)
        # Equal rows are equal in every column, so one column rules out most matrices.
        if not isinstance(X, np.ndarray) or len(np.unique(X[:, -1])) > max_count:
            return cls(indices, indices)
        first_row = X[0].real
        if (first_row == np.rint(first_row)).all() and (
            np.count_nonzero(X) < MIN_INTEGER_NONZEROS * len(X)
        ):
            return cls(indices, indices)
        keys = np.ascontiguousarray(X).view(f"V{X.shape[1] * X.itemsize}")[:, 0]
        _, representatives, labels = np.unique(keys, return_index=True, return_inverse=True)
        if not MIN_DISTINCT_COUNT <= len(representatives) <= max_count:
            return cls(indices, indices)
        # Keep the order of the rows, on which the correlation of neighbours depends.
        order = np.argsort(representatives)
        return cls(representatives[order], np.argsort(order)[labels])

    @property
    def repeat_count(self) -> int:
        return len(self.labels) - len(self.representatives)


def has_repeated_noise(X: Any, exact_rank: int | None) -> bool:
    """Return whether `X` has many copies of noisy rows or columns.

    If `X` has an `exact_rank`, the copies must account for it, and the distinct rows and columns
    must show components above a noise floor.
    """
    if not isinstance(X, np.ndarray):
        return False
    rows, cols = RowGroups.from_matrix(X), RowGroups.from_matrix(X.T)
    if not (rows.repeat_count or cols.repeat_count):
        return False
    if exact_rank is None:
        return True
    n, q = len(rows.representatives), len(cols.representatives)
    if exact_rank < min(n, q) - 1:
        return False
    distinct = X[np.ix_(rows.representatives, cols.representatives)]
    values = np.linalg.svdvals(distinct - distinct.mean(0))[: min(n - 1, q)]
    spectrum = SingularSpectrum(values / values[0], 0.0, (n - 1, q))
    return spectrum.find_exact_rank() == len(values) and spectrum.estimate_signal_rank() > 0
