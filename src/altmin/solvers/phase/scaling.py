"""Conversion between the user's units and internal ones, where A and y have unit mean square."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, get_float_info
from altmin.core.context import SolveContext
from altmin.core.errors import InputError
from altmin.core.result import get_working_precision
from altmin.operators import Operator
from altmin.solvers.phase.magnitudes import MagnitudeData
from altmin.solvers.phase.measurement_operator import MeasurementOperator
from altmin.solvers.phase.problem import PhaseProblem, align_phase
from altmin.solvers.phase.validation import PhaseInputs


@dataclass(frozen=True, eq=False)
class PhaseScaling:
    """The user's signals are ``signal_scales[:, None] * synthesis(x)``."""

    magnitude_scales: Array
    """The RMS of each signal's magnitudes, in the user's units."""
    signal_scales: Array
    synthesis: Operator | None
    shape: tuple[int, ...]
    """The shape of the estimate, including the batch axes."""
    dtype: np.dtype[Any]
    phase_reference: Array | None
    """Flattened signals that fix the global phase of each estimate."""

    def to_user_units(self, x: Array) -> Array:
        if self.synthesis:
            x = self.synthesis.forward(x.reshape(-1, *self.synthesis.in_shape)).reshape(len(x), -1)
        reference = self.phase_reference
        if reference is None:
            # A positive ramp keeps non-negative signals so, and correlates with zero-mean ones.
            reference = np.linspace(1, 2, x.shape[1])
        signals = align_phase(x, reference) * self.signal_scales[:, None]
        return signals.astype(self.dtype).reshape(self.shape)

    def to_internal_units(self, signals: Array) -> Array:
        x = self.normalize_unknowns(signals)
        if self.synthesis:
            x = self.synthesis.adjoint(x.reshape(-1, *self.synthesis.out_shape)).reshape(len(x), -1)
        return x.astype(self.dtype)

    def normalize_unknowns(self, values: Array) -> Array:
        """Divide each row of `values` by its signal's scale."""
        return values / np.where(self.signal_scales > 0, self.signal_scales, np.inf)[:, None]


def normalize_problem(
    inputs: PhaseInputs, context: SolveContext, executor: ThreadExecutor
) -> tuple[PhaseScaling, PhaseProblem]:
    """Return the scaling, and the problem in internal units."""
    dtype = inputs.dtype
    data, magnitude_scales = _normalize_magnitudes(inputs.y, inputs.squared, dtype)
    A = MeasurementOperator(inputs.composite, dtype, executor, len(data), device=inputs.device)
    if not 0 < A.scale < np.inf:
        raise InputError("A is zero." if A.scale == 0 else "A contains NaN or infinity.")
    signal_scales = magnitude_scales / A.scale
    scaling = PhaseScaling(
        magnitude_scales, signal_scales, inputs.synthesis, inputs.shape, dtype, inputs.start
    )
    precision = get_working_precision(dtype)
    problem = PhaseProblem(
        operator=A,
        data=data,
        rng=context.rng,
        tol=min(context.options.get_tolerance(dtype), precision),
        precision=precision,
        start=None if inputs.start is None else scaling.to_internal_units(inputs.start),
        sparsity=inputs.sparsity,
        nonnegative=inputs.nonnegative,
        estimates_noise_model=inputs.estimates_noise_model,
    )
    if not inputs.has_basis:
        unrestricted = A
        if inputs.synthesis is not None:
            unrestricted = MeasurementOperator(inputs.A, dtype, executor, device=inputs.device)
        if unrestricted.has_twin_ambiguity:
            problem = replace(problem, fourier_support=inputs.support)
    return scaling, problem


def _normalize_magnitudes(
    rows: Array, squared: bool, dtype: np.dtype[Any]
) -> tuple[MagnitudeData, Array]:
    """Return magnitudes with unit mean square in each row, and the RMS that was divided out."""
    is_valid = ~np.isnan(rows)
    rows = np.where(is_valid, rows, 0)
    y = np.sqrt(np.maximum(rows, 0)) if squared else rows
    # Divide by the maximum first, so that the squares neither overflow nor underflow.
    maximum = y.max(1, keepdims=True)
    y = y / np.where(maximum > 0, maximum, 1)
    rms = np.sqrt(np.vecdot(y, y) / np.maximum(is_valid.sum(1), 1))[:, None]
    y = (y / np.where(rms > 0, rms, 1)).astype(get_float_info(dtype).dtype)
    scales = maximum * rms
    intensities = rows / np.where(scales > 0, scales, np.inf) ** 2 if squared else None
    return MagnitudeData(y, None if is_valid.all() else is_valid, intensities), scales[:, 0]
