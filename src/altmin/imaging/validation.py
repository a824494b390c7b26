"""Checks that tomography and ptychography share."""

import math
from numbers import Real
from typing import Any

from altmin.core.errors import InputError


def validate_positive(name: str, value: Any) -> float:
    """Return `value` as a float, or raise `InputError` unless it is finite and positive."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return float(value)
