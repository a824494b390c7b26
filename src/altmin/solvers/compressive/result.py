"""The result type of `compressive_pca` and `low_rank_phase_retrieval`."""

import warnings
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from altmin.backends.device_results import preserve_device
from altmin.backends.threads import create_executor
from altmin.core.arrays import Array, Seed
from altmin.core.errors import InputError, UnreliableWarning
from altmin.core.lowrank import LowRank
from altmin.core.records import Key
from altmin.core.result import Result
from altmin.solvers.compressive.scaling import normalize_signals
from altmin.solvers.compressive.uniqueness import find_undetermined_signals


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CompressiveResult(Result[LowRank]):
    """The estimate's right factor is an orthonormal basis, and its left one the coefficients."""

    undetermined: Annotated[Array, Key("undetermined")]
    """The indices of signals that their measurements do not determine, even given the basis."""
    weak_signals: Annotated[Array, Key("weak_signals")]
    """The indices of undetermined signals, and of those that are mostly noise or off the basis."""
    signal_residuals: Annotated[Array, Key("signal_residuals")]
    """Each signal's residual norm, divided by the norm of its measurements."""
    phaseless: Annotated[bool, Key("phaseless")]
    prior: Annotated[Array, Key("prior")]
    """A basis in which normalised signals have coefficients of unit variance."""
    outliers: Annotated[sp.csr_array | None, Key("outliers")] = None
    """With `robust`, in the shape of y: each rejected measurement minus its prediction."""

    @property
    def rank(self) -> int:
        return self.estimate.rank

    @property
    def basis(self) -> Array:
        """Orthonormal columns that span the signals, by decreasing singular value."""
        return self.estimate.right

    @preserve_device("A")
    def encode(self, A: Any, y: Any, *, rng: Seed = 0, workers: Any = None) -> Any:
        """Recover new signals in the learned subspace, from about `rank` measurements of each.

        Parameters
        ----------
        A, y
            The operators and measurements of the new signals, as for the fit. One matrix and one
            vector describe a single signal.
        rng, workers
            The same for every solver; see docs/solvers.md.

        Returns
        -------
        LowRank or array
            The signals, or an array for a single signal. An `UnreliableWarning` reports any that
            are undetermined.
        """
        if len(y) and np.ndim(y[0] if isinstance(y, list | tuple) else np.asarray(y)[0]) == 0:
            return self.encode([A], np.asanyarray(y)[None], rng=rng).to_dense()[0]
        rng = np.random.default_rng(rng)
        real = self.estimate.dtype.kind != "c"
        with create_executor(workers) as executor:
            scaling = normalize_signals(
                A, y, self.phaseless, real, None, executor, rng, self.estimate.dtype
            )
            signals = replace(scaling.signals, gains=scaling.gains)
            signal_size, rank = self.prior.shape
            if signals.signal_size != signal_size:
                raise InputError(
                    f"A acts on {signals.signal_size} entries, but the signals have {signal_size}."
                )
            W = signals.project(self.prior)
            subproblem = signals.restrict_to_basis(W)
            b = np.zeros((len(W), rank), signals.dtype)
            # Start at a high variance, whose smoothed phases have fewer local minima.
            variance = 0.05
            residual_dof = np.maximum(signals.equation_counts - rank, 0)
            has_dof = residual_dof > 0
            for restart_count in (60, 60, 0, 0, 0, 0) if self.phaseless else (0,) * 6:
                starts = subproblem.draw_initial_coefficients(b, restart_count, rng)
                fits = subproblem.fit_coefficients(variance, starts)
                b = fits.coefficients
                variances = fits.squared_residual_norm[has_dof] / residual_dof[has_dof]
                variance = (np.median(variances) if has_dof.any() else self._noise_variance) + 1e-30
            column_norms = np.linalg.norm(self.prior, axis=0)
            is_undetermined = find_undetermined_signals(
                signals, W / column_norms, b * column_norms, rng
            )
        if is_undetermined.any():
            warnings.warn(
                f"{is_undetermined.sum():,} of the new signals have too few measurements for rank "
                f"{rank}. The first has index {is_undetermined.argmax()}.",
                UnreliableWarning,
                stacklevel=2,
            )
        estimate = scaling.to_user_units(LowRank(b, self.prior))
        return LowRank(estimate.left @ (estimate.right.T @ self.basis.conj()), self.basis)

    @property
    def _noise_variance(self) -> float:
        return float(np.median(self.signal_residuals)) ** 2

    def summary(self) -> dict[str, Any]:
        counts = {"undetermined": len(self.undetermined), "weak_signals": len(self.weak_signals)}
        if self.outliers is not None:
            counts["outliers"] = self.outliers.nnz
        return {**super().summary(), **counts}
