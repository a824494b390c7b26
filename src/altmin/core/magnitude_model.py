"""The model of a measurement y that is the magnitude of a prediction z, on the array API."""

from typing import Any

from array_api_compat import array_namespace


def apply_phases(z: Any, y: Any) -> Any:
    """Return the value of magnitude `y` that is nearest to `z`. A zero `z` has phase 0."""
    xp = array_namespace(z, y)
    return y * xp.where(z == 0, xp.ones_like(z), xp.sign(z))


def apply_smoothed_phases(z: Any, y: Any, variance: Any) -> Any:
    """Return `y` with the phase of `z`, shrunk where ``t = y |z| / variance`` is small.

    The shrinkage t / √(1 + t²) approximates the posterior mean of the phase: tanh for real data,
    and a ratio of Bessel functions for complex data. `variance` must be positive.
    """
    xp = array_namespace(z, y)
    return z * (y * y / xp.sqrt(y * y * xp.real(z * xp.conj(z)) + variance**2))


def compute_smoothed_loss(z: Any, y: Any, variance: Any) -> Any:
    """Compute the loss whose half gradient is ``z − apply_smoothed_phases(z, y, variance)``.

    It tends to ``(|z| − y)²`` as `variance` tends to zero.
    """
    xp = array_namespace(z, y)
    magnitude = xp.abs(z)
    return (magnitude - y) ** 2 - 2 * variance**2 / (
        xp.sqrt((y * magnitude) ** 2 + variance**2) + y * magnitude
    )
