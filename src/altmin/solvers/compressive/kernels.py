"""The portable reference kernels: fit each signal's coefficients b, given W = A[k] @ U.

With noise variance v and the prior b ~ N(0, I), the loss of one signal is
``min_b ‖W b − y‖² + v ‖b‖² + v log det(W'W + v I)``,
where the last term comes from marginalising b. For magnitudes, `compute_smoothed_loss` replaces
the first term. The kernels use only the array API.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from array_api_compat import array_namespace

from altmin.core.magnitude_model import apply_smoothed_phases, compute_smoothed_loss
from altmin.core.records import Key, register_record

# The relative increase of the Gram matrix's diagonal that keeps it nonsingular.
JITTER = 1e-14
# A fit to magnitudes stops when the squared change in W b is at most this fraction of the squared
# residual norm, or after this many iterations.
PHASE_FIT_TOL = 1e-3
MAX_PHASE_FIT_ITERATIONS = 25


@register_record("signal_fits")
class SignalFits(NamedTuple):
    """The posterior of the coefficients and the residual, with one row per signal."""

    coefficients: Annotated[Any, Key("coefficients")]
    covariance: Annotated[Any, Key("covariance")]
    residual: Annotated[Any, Key("residual")]
    """Half the gradient of the loss with respect to the prediction ``W b``."""
    loss: Annotated[Any, Key("loss")]
    squared_residual_norm: Annotated[Any, Key("squared_residual_norm")]
    """``‖W b − y‖²``, or ``‖|W b| − y‖²`` for magnitudes."""


def fit_signals(W: Any, y: Any, variance: float, starts: Any, real: bool) -> tuple[SignalFits, Any]:
    """Fit W (q, m, r) to y (q, m), and return the fits and half the loss's gradient in W.

    If `starts` (q, start_count, r) is not empty, y holds magnitudes and the start with the
    lowest loss is selected. If `real`, the coefficients are constrained to be real.
    """
    xp = array_namespace(W, y, starts)

    def project_onto_field(x: Any) -> Any:
        return xp.astype(xp.real(x), W.dtype) if real else x

    adjoint = xp.conj(W).mT
    y = y[..., None]
    gram = project_onto_field(adjoint @ W)
    identity = xp.eye(W.shape[2], dtype=W.dtype, device=W.device)
    gram = gram + identity * (JITTER * gram + variance)
    inverse = xp.linalg.solve(gram, adjoint)
    if starts.shape[1]:
        y = xp.real(y)
        b = _fit_magnitudes(
            W, lambda target: project_onto_field(inverse @ target), y, variance, starts.mT
        )
        z = W @ b
        loss = xp.sum(
            compute_smoothed_loss(z, y, variance), axis=1, keepdims=True
        ) + variance * _compute_squared_norms(b)
        best = xp.argmin(loss, axis=2, keepdims=True)
        b, z, loss = (xp.take_along_axis(x, best, axis=2) for x in (b, z, loss))
        residual = z - apply_smoothed_phases(z, y, variance)
        squared_residual_norm = _compute_squared_norms(xp.abs(z) - y)
    else:
        b = project_onto_field(inverse @ y)
        residual = W @ b - y
        squared_residual_norm = _compute_squared_norms(residual)
        loss = squared_residual_norm + variance * _compute_squared_norms(b)
    loss = loss[:, 0, 0] + variance * xp.linalg.slogdet(gram).logabsdet
    fits = SignalFits(
        b[..., 0],
        identity - project_onto_field(inverse @ W),
        residual[..., 0],
        loss,
        squared_residual_norm[:, 0, 0],
    )
    return fits, residual * xp.conj(b).mT + variance * xp.conj(inverse).mT


def _compute_squared_norms(columns: Any) -> Any:
    xp = array_namespace(columns)
    return xp.real(xp.vecdot(columns, columns, axis=-2))[:, None, :]


def _fit_magnitudes(W: Any, solve: Callable[[Any], Any], y: Any, variance: float, b: Any) -> Any:
    """Alternate between phase estimation and ridge regression, from each column of `b`."""
    xp = array_namespace(W)
    z = W @ b
    is_active = xp.ones((b.shape[0], 1, b.shape[2]), dtype=xp.bool, device=W.device)
    for _ in range(MAX_PHASE_FIT_ITERATIONS):
        target = apply_smoothed_phases(z, y, variance)
        b = xp.where(is_active, solve(target), b)
        z, previous_z = W @ b, z
        is_active = is_active & (
            _compute_squared_norms(z - previous_z)
            > PHASE_FIT_TOL * _compute_squared_norms(z - target)
        )
        if not xp.any(is_active):
            break
    return b


def apply_spectral_terms(W: Any, vector: Any, diagonal: Any) -> Any:
    """Return ``(v v' + diag(d)) W`` for each signal's `vector` v and `diagonal` d."""
    xp = array_namespace(W, vector, diagonal)
    return vector[..., None] * (xp.conj(vector)[:, None, :] @ W) + diagonal[..., None] * W
