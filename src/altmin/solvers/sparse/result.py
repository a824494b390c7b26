"""The results of `sparse_recovery` and `correct_errors`."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.records import Key
from altmin.core.result import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CorrectionResult(Result[Array]):
    """An estimate and the gross errors in its measurements. A batch adds a leading axis."""

    outliers: Annotated[Array | None, Key("outliers")]
    """Shaped like y: true where a measurement has a gross error. None without `robust`."""
    errors: Annotated[Array | None, Key("errors")]
    """Shaped like y: those errors, and zero elsewhere."""
    verdicts: Annotated[Array, Key("verdicts")]
    """The verdict of each signal. `verdict` is the worst of them."""
    error_estimates: Annotated[Array, Key("error_estimates")]
    """Each signal's estimated relative error, or NaN."""

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        if self.outliers is not None:
            summary["gross_errors"] = int(self.outliers.sum())
        if self.verdicts.ndim:
            names, counts = np.unique(self.verdicts, return_counts=True)
            summary["signals"] = dict(zip(names.tolist(), counts.tolist(), strict=True))
        return summary


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SparseResult(CorrectionResult):
    """A recovered signal, with its coefficients in the basis."""

    coefficients: Annotated[Array, Key("coefficients")]
    support: Annotated[Array, Key("support")]
    """Shaped like `coefficients`: true for those that are estimated to be non-zero."""
    ambiguous: Annotated[Array, Key("ambiguous")]
    """Shaped like `coefficients`: true for columns in a linear dependency with the support."""
    unseen: Annotated[Array, Key("unseen")]
    """The flat indices of the coefficients that no measurement depends on. They are set to 0."""

    @property
    def sparsity(self) -> int:
        """The size of the support; for a batch, of the largest."""
        return int(self.support.reshape(self.verdicts.size, -1).sum(1).max())

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"sparsity": self.sparsity}
