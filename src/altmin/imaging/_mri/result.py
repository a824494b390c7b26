"""The result of `mri` and `dynamic_mri`."""

from dataclasses import dataclass
from typing import Any

from altmin.core.arrays import Array
from altmin.imaging.result import ImageResult


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MRIResult(ImageResult):
    """An image or a series reconstructed from k-space, with its zero-filled or gridded baseline."""

    prior: str | None
    """The name of the image prior, or None if the method used none."""
    sensitivities: Array | None
    """The coil maps, (coils, y, x), as given or estimated."""

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"prior": self.prior}
