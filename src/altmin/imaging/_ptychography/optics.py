"""The description of a microscope with an LED array."""

import math
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.validation import check_choice, validate_array
from altmin.imaging.validation import validate_positive

# The largest number of LEDs that `led_grid` generates.
MAX_LED_COUNT = 100_000


def led_grid(side: int, pitch_mm: float, order: str = "rows", offset_mm: Any = (0.0, 0.0)) -> Array:
    """Return the (x, y) positions of a square LED array in millimetres, in illumination order.

    Parameters
    ----------
    side
        The number of LEDs along each edge.
    pitch_mm
        The distance between neighbouring LEDs.
    order
        "rows" and "columns" start at the smallest x and y, and "snake" reverses every other row.
        "spiral" starts at the centre, and steps first along x and then along y.
    offset_mm
        The position of the array's centre.

    Returns
    -------
    Array
        (side², 2), for `Optics.leds_mm`.
    """
    check_choice("order", order, ("rows", "columns", "snake", "spiral"))
    if not isinstance(side, int | np.integer) or not 2 <= side <= MAX_LED_COUNT**0.5:
        raise InputError(f"side must be the number of LEDs along an edge, not {side!r}.")
    y, x = np.indices((side, side)).reshape(2, -1) - (side - 1) / 2
    ring = np.maximum(np.abs(x), np.abs(y))
    keys = {
        "rows": (x, y),
        "columns": (y, x),
        "snake": (x * (-1) ** (y - y[0]), y),
        "spiral": ((np.arctan2(y, x) + np.pi / 4 - 1e-9) % (2 * np.pi), ring),
    }
    positions = np.stack([x, y], 1)[np.lexsort(keys[order])] * validate_positive(
        "pitch_mm", pitch_mm
    )
    return positions + validate_array(offset_mm, "offset_mm", (2,), real=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class Optics:
    """A microscope for Fourier ptychography. x runs along an image's rows, and y down them."""

    wavelength_nm: float
    na: float
    """The objective's numerical aperture."""
    pixel_um: float
    """The camera's pixel; with no magnification, its width at the sample."""
    leds_mm: Any
    """(LEDs, 2): the (x, y) of each LED from the axis, as `led_grid` gives."""
    height_mm: float
    """From the LEDs to the slide."""
    magnification: float = 1.0
    slide_mm: float = 0.0
    """The thickness of the glass between the LEDs and the sample."""
    slide_index: float = 1.52
    defocus_um: float = 0.0
    """Only an initial value, since the pupil is fitted."""

    def __post_init__(self) -> None:
        for name in ("wavelength_nm", "na", "pixel_um", "height_mm", "magnification"):
            validate_positive(name, getattr(self, name))
        if not 10 <= self.wavelength_nm <= 20_000:
            raise InputError(
                f"wavelength_nm must be from 10 to 20,000 nanometres, not {self.wavelength_nm:g}."
            )
        validate_array(self.defocus_um, "defocus_um", (), real=True)
        thickness, index = (
            validate_array(getattr(self, name), name, (), real=True)
            for name in ("slide_mm", "slide_index")
        )
        if thickness < 0 or index < 1:
            raise InputError("slide_mm cannot be negative, nor slide_index below 1.")
        leds = validate_array(self.leds_mm, "leds_mm", real=True).astype(float)
        if leds.ndim != 2 or leds.shape[1] != 2 or len(leds) < 2:
            raise InputError(
                f"leds_mm must have a row (x, y) for each LED, not shape {leds.shape}."
            )
        object.__setattr__(self, "leds_mm", leds)

    @classmethod
    def from_toml(cls, path: str | Path) -> "Optics":
        """Read the fields from TOML. `leds_mm` may be a table of the arguments of `led_grid`."""
        try:
            settings = tomllib.loads(Path(path).read_text("utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{path} is not a TOML file: {error}.") from None
        settings = {key.lower(): value for key, value in settings.items()}
        try:
            if isinstance(settings.get("leds_mm"), dict):
                settings["leds_mm"] = led_grid(**settings["leds_mm"])
            return cls(**settings)
        except OverflowError:
            raise InputError(f"{path} has a number that is too large.") from None
        except TypeError as error:
            message = (
                str(error).split("() ")[-1].replace("keyword-only ", "").replace("keyword ", "")
            )
            keys = ", ".join(cls.__annotations__)
            raise InputError(
                f"{path}: {message.replace('argument', 'key')}. The keys are {keys}; a table "
                "[leds_mm] takes side, pitch_mm, order and offset_mm."
            ) from None

    @property
    def sines(self) -> Array:
        """(LEDs, 2): the sine of each LED's angle in air, along x and y."""
        distances = np.hypot(*self.leds_mm.T)
        depth = self.height_mm + self.slide_mm
        # Fixed-point iteration for the apparent depth under refraction in the slide.
        for _ in range(20):
            sines = distances / np.hypot(distances, depth)
            tangent_ratio = np.sqrt((1 - sines**2) / (self.slide_index**2 - sines**2))
            depth = self.height_mm + self.slide_mm * tangent_ratio
        return self.leds_mm / np.hypot(distances, depth)[:, None]

    def steps(self, shape: tuple[int, ...]) -> Array:
        """Return the frequency bins per unit of sine, along y and x, for an image of `shape`."""
        return np.multiply(shape, 1e3 * self.pixel_um / self.magnification / self.wavelength_nm)

    @property
    def upsampling(self) -> int:
        """The smallest upsampling factor whose spectrum contains every LED's window."""
        return math.ceil(2 * (np.abs(self.sines).max() + self.na) * self.steps((1,))[0])

    def pupil(self, shape: tuple[int, ...]) -> Array:
        """Return the nominal pupil, centred, on the spectrum of an image of `shape`."""
        y_sines, x_sines = (
            (np.arange(side) - side // 2) / step
            for side, step in zip(shape, self.steps(shape), strict=True)
        )
        squared_sines = y_sines[:, None] ** 2 + x_sines**2
        path_difference = (
            1e3 * self.defocus_um / self.wavelength_nm * (np.sqrt(np.abs(1 - squared_sines)) - 1)
        )
        return (squared_sines <= self.na**2) * np.exp(2j * math.pi * path_difference)
