"""Validation of the arguments of `phase_retrieval`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from altmin.backends.devices import Device, find_remote_device, to_host, wrap_device_array
from altmin.core.arrays import Array, get_float_info, get_working_dtype
from altmin.core.errors import InputError
from altmin.core.validation import (
    check_choice,
    check_count,
    convert_array,
    format_first_index,
    validate_measurements,
    validate_signals,
)
from altmin.operators import (
    CodedDiffraction,
    Fourier,
    FromFunctions,
    Mask,
    Matrix,
    Operator,
    as_basis,
)
from altmin.operators.base import validate_mask
from altmin.operators.checks import validate_operator
from altmin.operators.supported import SupportedFourier


@dataclass(frozen=True, eq=False, kw_only=True)
class PhaseInputs:
    """The validated arguments, in the user's units."""

    A: Operator
    synthesis: Operator | None
    """Maps the unknowns to the signal. None if they are its entries."""
    composite: Operator
    """``A @ synthesis``."""
    y: Array
    """One row per signal, with NaN at missing measurements."""
    batch_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    """The dtype of the signals."""
    device: Device | None
    support: Array
    sparsity: int | str | None
    squared: bool
    nonnegative: bool
    has_basis: bool
    may_be_complex: bool
    """Whether the signals are real only by default, and could be refitted as complex."""
    estimates_noise_model: bool
    start: Array | None
    """Flattened, one row per signal, as is `truth`."""
    truth: Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the estimate."""
        return self.batch_shape + self.A.in_shape


def validate_inputs(
    A: Any,
    y: Any,
    sparsity: int | str | None,
    *,
    squared: bool,
    noise: str,
    basis: str | Array | Operator | None,
    support: Any,
    nonnegative: bool,
    real: bool | None,
    shape: tuple[int, ...] | None,
    start: Any,
    truth: Any,
) -> PhaseInputs:
    """Validate the arguments of `phase_retrieval` that describe the problem."""
    check_choice("noise", noise, ("auto", "poisson"))
    squared = squared or noise == "poisson"
    device = find_remote_device(A, y)
    y = to_host(y)
    operator = _validate_operator(wrap_device_array(A), shape)
    rows, batch_shape = _validate_magnitudes(y, operator, squared)
    if isinstance(operator, Fourier) and operator.centred:
        # Centring the image changes only phases, so one shift of y replaces one per iteration.
        rows = np.fft.ifftshift(rows.reshape(-1, *operator.out_shape), operator.axes)
        rows = rows.reshape(len(rows), -1)
        operator = Fourier(operator.in_shape, ndim=len(operator.axes), centred=False)
    support = _validate_support(support, operator)
    synthesis = _build_synthesis(operator, basis, support, real, nonnegative)
    composite = _compose_operators(operator, synthesis, support)
    sparsity = _validate_sparsity(sparsity, basis, composite.shape[1])
    is_real = nonnegative or (composite.dtype.kind != "c" if real is None else real)
    if start is not None:
        start = _validate_signals(start, "start", batch_shape, operator)
        start = start.real if is_real else start
        start = start if start.any() else None
    return PhaseInputs(
        A=operator,
        synthesis=synthesis,
        composite=composite,
        y=rows,
        batch_shape=batch_shape,
        dtype=_choose_signal_dtype(operator, y, is_real),
        device=device,
        support=support,
        sparsity=sparsity,
        squared=squared,
        nonnegative=nonnegative,
        has_basis=basis is not None,
        may_be_complex=is_real and real is None and not nonnegative and basis is None,
        estimates_noise_model=noise == "auto",
        start=start,
        truth=None if truth is None else _validate_signals(truth, "truth", batch_shape, operator),
    )


def _validate_operator(A: Any, shape: Any) -> Operator:
    operator = validate_operator(A, shape, trusted_types=(CodedDiffraction, Fourier))
    if isinstance(operator, CodedDiffraction) and not np.isfinite(operator.masks).all():
        raise InputError("The masks of A contain NaN or infinity.")
    return operator


def _validate_magnitudes(y: Any, A: Operator, squared: bool) -> tuple[Array, tuple[int, ...]]:
    """Return one row per signal, with NaN at missing measurements, and the batch shape."""
    values, is_missing = validate_measurements(y)
    m = A.shape[0]
    if values.dtype.kind == "c":
        if np.any(np.nan_to_num(values.imag)):
            raise InputError("y is complex, but phase retrieval takes magnitudes: pass abs(y).")
        values = values.real
    if values.shape[-len(A.out_shape) :] == A.out_shape:
        batch_shape = values.shape[: -len(A.out_shape)]
    elif values.size == m and (len(A.out_shape) == 1 or values.squeeze().ndim == 1):
        batch_shape = ()
    elif values.shape[-1:] == (m,):
        batch_shape = values.shape[:-1]
    else:
        hint = " The leading axis indexes signals: transpose y." * (values.shape[:1] == (m,))
        raise InputError(f"A has output shape {A.out_shape}, but y has shape {values.shape}.{hint}")
    rows = np.where(is_missing, np.nan, values.astype(float, copy=False)).reshape(-1, m)
    if not squared and (rows < 0).any():
        index = format_first_index((rows < 0).reshape(values.shape))
        raise InputError(
            f"y[{index}] is negative, which a magnitude cannot be. For "
            "intensities, which dark subtraction can leave negative, pass squared=True. For noisy "
            "magnitudes, clip them at zero."
        )
    return rows, batch_shape


def _choose_signal_dtype(A: Operator, y: Any, real: bool) -> np.dtype[Any]:
    """Promote the precisions of `A` and `y`. An integer `y` takes that of an explicit matrix."""
    y_dtype = np.asarray(y).dtype
    uses_matrix_dtype = y_dtype.kind in "biu" and isinstance(A, Matrix)
    precision = get_float_info(
        A.dtype if uses_matrix_dtype else np.result_type(A.dtype, get_working_dtype(y_dtype))
    ).dtype
    return precision if real else np.result_type(precision, 1j)


def _validate_sparsity(sparsity: Any, basis: Any, size: int) -> int | str | None:
    if isinstance(sparsity, str):
        if sparsity != "auto":
            raise InputError(f"sparsity must be an integer, 'auto' or None, not {sparsity!r}.")
        return sparsity
    check_count("sparsity", sparsity)
    if sparsity is None:
        return None if basis is None else "auto"
    if sparsity > size:
        raise InputError(f"sparsity={sparsity} is too high: the signal has {size:,} entries.")
    return int(sparsity)


def _validate_support(support: Any, A: Operator) -> Array:
    """Return a mask of shape ``A.in_shape``, or of the image's shape if `A` flattens it."""
    if support is None:
        return np.ones(A.in_shape, bool)
    mask = validate_mask(convert_array(support, "support"))
    if mask.size != A.shape[1] or (1 < mask.ndim == len(A.in_shape) and mask.shape != A.in_shape):
        raise InputError(f"support has shape {mask.shape}, but A acts on {A.in_shape}.")
    if not mask.any():
        raise InputError("support is empty: it must be true where the signal may be non-zero.")
    return mask if mask.squeeze().ndim > len(A.in_shape) else mask.reshape(A.in_shape)


def _build_synthesis(
    A: Operator, basis: Any, support: Array, real: bool | None, nonnegative: bool
) -> Operator | None:
    """Return the operator from the unknowns to the signal, or None if it is the identity."""
    if nonnegative and real is False:
        raise InputError("nonnegative=True requires a real signal, but real=False.")
    if basis is not None and (nonnegative or not support.all()):
        raise InputError("`basis` cannot be combined with `support` or `nonnegative`.")
    if not support.all():
        return Mask(support).H
    if basis is None:
        return None
    atoms = as_basis(basis, A.in_shape)
    if atoms.dtype.kind != "c" or real is False or (real is None and A.dtype.kind == "c"):
        return atoms
    if not isinstance(basis, str):
        raise InputError("A complex basis produces complex signals: pass real=False.")

    def apply_hartley(x: Array) -> Array:
        # For a real signal, Hartley coefficients are real and as sparse as Fourier coefficients.
        spectrum = atoms.forward(x)
        return spectrum.real + spectrum.imag

    return FromFunctions(apply_hartley, apply_hartley, A.in_shape, A.in_shape, np.float32)


def _compose_operators(A: Operator, synthesis: Operator | None, support: Array) -> Operator:
    """Return ``A @ synthesis`` in its fastest representation."""
    if synthesis is None:
        return A
    if not support.all():
        if isinstance(A, Matrix):
            return Matrix(A.matrix[:, np.flatnonzero(support)])
        if isinstance(A, Fourier) and len(A.axes) == len(A.in_shape):
            return SupportedFourier(support.reshape(A.in_shape))
    if isinstance(A, Matrix) and isinstance(A.matrix, np.ndarray):
        rows = synthesis.adjoint(A.matrix.conj().reshape(-1, *synthesis.out_shape))
        return Matrix(rows.reshape(len(rows), -1).conj())
    return A @ synthesis


def _validate_signals(values: Any, name: str, batch_shape: tuple[int, ...], A: Operator) -> Array:
    """Flatten `start` or `truth` to one row per signal. One signal broadcasts over a batch."""
    signals = validate_signals(values, name, batch_shape, A.in_shape, allow_reshape=False)
    return signals.reshape(len(signals), -1).astype(get_working_dtype(signals.dtype), copy=False)
