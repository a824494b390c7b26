"""The result of `ct`."""

from dataclasses import dataclass
from typing import Any

from altmin.imaging.result import ImageResult


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CTResult(ImageResult):
    """A slice or a stack of slices, with filtered back-projection as the baseline."""

    prior: str | None
    """The name of the image prior, or None if the method used none."""
    centre: float
    """The position of the rotation axis on the detector, in cells, as given or estimated."""
    pixel: float
    """The width of a pixel, in the unit of `spacing`."""
    nonnegative: bool
    """Whether the image was constrained to be non-negative."""

    def summary(self) -> dict[str, Any]:
        names = "prior", "centre", "pixel", "nonnegative"
        return super().summary() | {name: getattr(self, name) for name in names}
