"""Measured magnitudes and their loss functions, on the array API."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from array_api_compat import array_namespace

from altmin.core.arrays import Array

# Guards divisions by zero. Its square is still a normal float32.
TINY = 1e-18


def to_single_precision(values: Any) -> Any:
    """Cast to float32 or complex64, with no copy if `values` already has that dtype."""
    xp = array_namespace(values)
    dtype = xp.complex64 if values.dtype in (xp.complex64, xp.complex128) else xp.float32
    return xp.astype(values, dtype, copy=False)


def compute_squared_row_norms(rows: Any) -> Any:
    """Return the squared Euclidean norm of each row."""
    xp = array_namespace(rows)
    return xp.real(xp.vecdot(rows, rows))


@dataclass(frozen=True, eq=False)
class MagnitudeData:
    """Magnitudes `y`, one row per signal, each row with unit mean square.

    Throughout the package, ``z = A x`` denotes the predicted measurements with their phases.
    """

    y: Array
    valid_mask: Array | None = None
    """False at missing measurements, where `y` is zero."""
    intensities: Array | None = None
    """The measured y², if the input was squared. Noise can make these negative."""
    variance_offset: Array | None = None
    """For each row, the c for which an intensity μ has a variance proportional to μ + c."""

    def __len__(self) -> int:
        return self.y.shape[0]

    def __getitem__(self, rows: Any) -> "MagnitudeData":
        optional_fields = self.valid_mask, self.intensities, self.variance_offset
        selected = (field if field is None else field[rows, ...] for field in optional_fields)
        return MagnitudeData(self.y[rows, ...], *selected)

    @cached_property
    def xp(self) -> Any:
        return array_namespace(self.y)

    @cached_property
    def valid_counts(self) -> Array:
        """The number of valid measurements in each row, at least one."""
        indicator = self.apply_mask(self.xp.ones_like(self.y))
        return self.xp.maximum(self.xp.sum(indicator, axis=1, dtype=self.xp.float64), 1.0)

    def to_single_precision(self) -> "MagnitudeData":
        return replace(self, y=to_single_precision(self.y))

    def apply_mask(self, values: Array, columns: slice = slice(None)) -> Array:
        """Zero `values`, which covers the measurements in `columns`, where they are missing."""
        if self.valid_mask is None:
            return values
        return self.xp.where(self.valid_mask[:, columns], values, 0)

    def compute_row_rms(self, values: Array) -> Array:
        """Return the root mean square of each row of `values` over its valid measurements."""
        return self.xp.sqrt(compute_squared_row_norms(self.apply_mask(values)) / self.valid_counts)

    def compute_residual_rms(self, z: Array) -> Array:
        """Return the root mean square of ``|z| − y`` for each row."""
        return self.compute_row_rms(self.xp.abs(z) - self.y)

    def compute_loss(self, z: Array, columns: slice) -> tuple[Array, tuple[float, Array]]:
        """Return half the gradient in `z`, the loss, and each row's squared residual norm.

        The loss is ``Σ (|z| − y)²``. With a `variance_offset` c it is the deviance of counts
        shifted by c, which ranges from Poisson (c = 0) to least squares on the intensities
        (large c). The gradient overwrites `z`.
        """
        xp = self.xp
        modulus = xp.abs(z)
        residual = self.apply_mask(modulus - self.y[:, columns], columns)
        squared_norms = compute_squared_row_norms(residual)
        if self.variance_offset is None or self.intensities is None:
            modulus += TINY
            residual /= modulus
            z *= residual
            return z, (float(xp.sum(squared_norms, dtype=xp.float64)), squared_norms)
        c = self.variance_offset
        measured = self.intensities[:, columns]
        mean = xp.astype(modulus, xp.float64) ** 2
        clipped = xp.maximum(measured, 0.0)
        deviance = mean - clipped - (measured + c) * xp.log1p((mean - clipped) / (clipped + c))
        derivative = (1 + c) / 2 * (mean - measured) / (mean + c)
        z *= to_single_precision(self.apply_mask(derivative, columns))
        return z, (float(xp.sum(self.apply_mask((1 + c) / 2 * deviance, columns))), squared_norms)

    def compute_offset_derivative(self, z: Array) -> Array:
        """Return the derivative of `linearize`'s residuals in an offset of the predictions."""
        c = self.variance_offset
        if c is None:
            return self.apply_mask(self.xp.ones_like(self.y))
        return self.apply_mask(self.xp.sqrt((1 + c) / (self.xp.abs(z) ** 2 + c)) / 2)

    def linearize(self, z: Array) -> tuple[Array, Array]:
        """Return residuals r of equal variance, and u such that ``dr = Re(conj(u) dz)``."""
        xp = self.xp
        modulus = xp.abs(z)
        c = self.variance_offset
        if c is not None and self.intensities is not None:
            weight = self.apply_mask(xp.sqrt((1 + c) / (modulus * modulus + c)))
            return weight * (modulus * modulus - self.intensities) / 2, weight * z
        phases = z * (1 / (modulus + TINY**2))
        if xp.min(modulus) < TINY:
            # The phase of zero is undefined. Distinct substitutes constrain both the real and
            # the imaginary part of a complex signal.
            angles = xp.astype(xp.arange(z.shape[1], device=z.device), z.dtype)
            substitutes = xp.exp(1j * angles) if z.dtype != modulus.dtype else 1.0
            phases = xp.where(modulus < TINY, substitutes, phases)
        return self.apply_mask(modulus - self.y), self.apply_mask(phases)
