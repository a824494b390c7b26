"""Conversion between the user's units and the normalised units of the solver."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, abs_squared, get_working_dtype
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.operators.base import Shape
from altmin.solvers.compressive.operator_passes import OperatorPasses
from altmin.solvers.compressive.problem import MagnitudeMeasurements, SignalMeasurements
from altmin.solvers.compressive.validation import check_measurements, validate_stack


@dataclass(frozen=True, eq=False)
class SignalScaling:
    """The normalised problem and its scale factors. Zero signals have zero gain in `signals`."""

    signals: SignalMeasurements
    gains: Array
    """The gains of `signals`, with nonzero values for the zero signals too."""
    measurement_rms: Array
    """The root mean square of each signal's measurements."""
    scales: Array
    """The factor that converts each normalised signal to the user's units."""

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the returned estimate."""
        passes = self.signals.passes
        return np.finfo(passes.dtype).dtype if passes.real else passes.dtype

    def to_user_units(self, estimate: LowRank) -> LowRank:
        return LowRank(estimate.left * self.scales[:, None], estimate.right).astype(self.dtype)

    def to_internal_units(self, estimate: LowRank) -> LowRank:
        return divide_rows(estimate.astype(self.signals.dtype), self.scales)

    def to_common_units(self) -> tuple[SignalMeasurements, Array]:
        """Return the problem with one scale for all signals, and the factors into those units."""
        signals = self.signals
        gains = self.gains.max(1)
        is_measured = signals.counts > 0
        relative_rms = self.measurement_rms / self.measurement_rms.max()
        common_gain = np.mean((gains[is_measured] / gains.max()) ** -2) ** -0.5 * gains.max()
        relative_rms = relative_rms / np.mean(relative_rms[is_measured] ** 2) ** 0.5
        rescaled = replace(
            signals, y=signals.y * relative_rms[:, None], gains=common_gain * (signals.gains > 0)
        )
        return rescaled, relative_rms * gains / common_gain


def divide_rows(estimate: LowRank, scales: Array) -> LowRank:
    """Divide each row of `estimate` by its scale. A row with scale 0 becomes zero."""
    return LowRank(estimate.left / np.where(scales > 0, scales, np.inf)[:, None], estimate.right)


def normalize_signals(
    A: Any,
    y: Any,
    phaseless: bool,
    real: bool,
    shape: int | Shape | None,
    executor: ThreadExecutor,
    rng: np.random.Generator,
    min_dtype: DTypeLike = np.float32,
) -> SignalScaling:
    """Validate `A` and `y`, and scale each y[k] and A[k] to entries of unit mean square.

    The working dtype can represent `min_dtype`. `A` may be the `OperatorPasses` of an earlier
    call.
    """
    stack, y = validate_stack(
        A.stack if isinstance(A, OperatorPasses) else A, executor.compute_array(y), shape
    )
    observed_mask = (np.arange(y.shape[1]) < stack.counts[:, None]) & ~np.ma.getmaskarray(y)
    values = np.where(observed_mask, np.ma.getdata(y), 0)
    check_measurements(values, phaseless)
    values = values.real if phaseless else values
    dtype = get_working_dtype(stack.dtype, get_working_dtype(values.dtype), min_dtype)
    if isinstance(A, OperatorPasses):
        passes = A.copy_with_zero_count()
    else:
        passes = OperatorPasses(stack, dtype, real, executor)
    squared_norms = passes.compute_operator_norms(rng)
    if len(invalid := np.flatnonzero(~np.isfinite(squared_norms))):
        raise InputError(f"A[{invalid[0]}] holds NaN or infinity, or numbers too large to square.")
    gains = np.sqrt(
        stack.counts * stack.signal_size / np.where(squared_norms > 0, squared_norms, np.inf)
    )
    values = values.astype(np.result_type(dtype, float))
    peaks = np.abs(values).max(1)
    values /= np.where(peaks > 0, peaks, 1)[:, None]  # Prevents overflow in the squares.
    if len(invalid := np.flatnonzero((peaks > 0) & (gains == 0))):
        raise InputError(f"A[{invalid[0]}] is all zero, but y[{invalid[0]}] is not.")
    relative_rms = np.sqrt(abs_squared(values).sum(1) / np.maximum(observed_mask.sum(1), 1))
    values /= np.where(relative_rms > 0, relative_rms, 1)[:, None]
    measurement_rms = peaks * relative_rms
    measurement_gains = gains[:, None] * observed_mask
    energy = np.maximum(measurement_rms / (measurement_rms.max() or 1), 1e-100) ** 2
    problem_type = MagnitudeMeasurements if phaseless else SignalMeasurements
    signals = problem_type(
        passes, values, measurement_gains * (measurement_rms > 0)[:, None], energy
    )
    return SignalScaling(signals, measurement_gains, measurement_rms, measurement_rms * gains)
