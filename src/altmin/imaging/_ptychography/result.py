"""The result of Fourier ptychography."""

from dataclasses import dataclass
from typing import Any

from altmin.core.arrays import Array
from altmin.imaging.result import ImageResult


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PtychographyResult(ImageResult):
    """The estimate is a complex amplitude: its squared magnitude is in the units of intensity."""

    pupil: Array
    """Centred, on the spectrum of one image."""
    brightness: Array
    """Each LED's relative intensity."""
    sines: Array
    """(LEDs, 2): each LED's fitted direction along x and y, rounded to a frequency bin."""
    pixel_um: float
    """The width of the estimate's pixels."""
    overlap: float
    """The fraction of its spectral window that a typical LED shares with its neighbour."""
    misfit: float
    """The relative error of the predicted amplitudes, with each image at its optimal gain."""
    rank: int | None
    """The rank of a series, or None for a single frame."""

    def summary(self) -> dict[str, Any]:
        names = "pixel_um", "overlap", "misfit", "rank"
        return super().summary() | {name: getattr(self, name) for name in names}
