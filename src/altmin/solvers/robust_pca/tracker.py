"""Recursive robust PCA: tracking of a changing subspace in a stream of frames."""

import warnings
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.linalg import block_diag

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, Seed, abs_squared
from altmin.core.assessment import Assessment, Decision, decide_verdict
from altmin.core.errors import InputError, UnreliableWarning
from altmin.core.interrupts import raise_on_interrupt
from altmin.core.lowrank import LowRank
from altmin.core.result import Verdict, get_working_precision
from altmin.core.validation import check_count
from altmin.linalg.truncated_svd import step_subspace
from altmin.solvers.matrix_validation import densify_matrix, validate_matrix
from altmin.solvers.robust_pca.projection import compute_robust_scores
from altmin.solvers.robust_pca.solver import RobustResult, robust_pca

# A change is suspected when the spectral norm of a residual exceeds this multiple of baseline.
CHANGE_THRESHOLD = 2.5
# The weight of the previous subspace in each update, which lets it follow a slow drift.
FORGETTING_FACTOR = 0.9
# The minimum `window`, in frames.
MIN_WINDOW = 10


class SubspaceTracker:
    """Split frames into a low-rank part and outliers as they arrive, in constant memory.

    After ReProCS (Narayanamurthy and Vaswani, 2018). Each frame is regressed robustly on the
    current subspace, and each `window` of cleaned frames refines it. When the spectral norm of
    their residual exceeds that of noise, the subspace is relearned from the next `window` frames.

    Parameters
    ----------
    rank
        The dimension of the subspace. By default it is learned, and again after each change.
    window
        The number of frames from which a subspace is learned, and that are buffered in memory.
    rng, workers
        The same for every solver; see docs/solvers.md.

    Attributes
    ----------
    components : array or None
        The subspace as orthonormal rows. None until `window` frames have been received.
    estimate : LowRank or None
        The low-rank part of the last batch.
    outliers : sparse array or None
        The residuals of the last batch at its outliers.
    changes : list of int
        The zero-based index of the first frame of each new subspace, appended once confirmed.
    verdict, reason, noise_level
        Those of the last subspace that was learned. The verdict is lower while frames of the
        last batch lie outside the subspace.
    """

    def __init__(
        self,
        rank: int | None = None,
        *,
        window: int = 100,
        rng: Seed = 0,
        workers: int | None = None,
    ) -> None:
        check_count("rank", rank)
        check_count("window", window)
        if (window or 0) < (min_window := max(MIN_WINDOW, 3 * (rank or 0))):
            raise InputError(f"window must be at least {min_window} for {rank=}, not {window}.")
        self.rank = rank
        self.window = window
        self.rng = rng
        self.workers = workers
        self._reset()

    def _reset(self) -> None:
        self.components: Array | None = None
        self.estimate: LowRank | None = None
        self.outliers: sp.csr_array | None = None
        self.changes: list[int] = []
        self.verdict = Verdict.UNRELIABLE
        self.reason = f"Fewer than {self.window} frames have been received."
        self.noise_level = float("nan")
        self.frames_seen = 0
        self._buffer = np.empty((0, 0))
        self._buffered_count = 0
        self._needs_learning = True
        self._baseline_norm = 0.0
        self._batch_error = 0.0

    def fit(self, frames: Any) -> Self:
        """Reset the tracker, and process `frames`."""
        self._reset()
        return self.partial_fit(frames)

    @raise_on_interrupt()
    def partial_fit(self, frames: Any) -> Self:
        """Process one flat frame, or a batch of frames along the first axis.

        NaN marks a missing entry. The subspace does not depend on the batch boundaries.
        """
        X = self._validate_frames(frames)
        chunk_results = []
        self._batch_error = 0.0
        with ThreadExecutor(self.workers):
            while len(X):
                chunk, X = np.split(X, [self.window - self._buffered_count])
                chunk_results.append(self._process_chunk(chunk))
        if self.components is not None:
            self.estimate = _stack_estimates([estimate for estimate, _ in chunk_results])
            self.outliers = sp.csr_array(np.vstack([outliers for _, outliers in chunk_results]))
            self.verdict, self.reason = self._assess_batch()
        return self

    def _assess_batch(self) -> Decision:
        """Lower the verdict of the learned subspace if the last batch does not lie in it."""
        if not self._batch_error or self._learned_decision.verdict is Verdict.UNRELIABLE:
            return self._learned_decision
        remedy = "the subspace may have changed, and is then relearned from the next window"
        reason = (
            f"Frames of the last batch are at a relative distance of {self._batch_error:.2g} from "
            f"the subspace: {remedy}."
        )
        assessment = Assessment[None](Verdict.APPROXIMATE, reason, self._batch_error, remedy=remedy)
        return decide_verdict(assessment)

    def _validate_frames(self, frames: Any) -> Array:
        if isinstance(frames, np.ndarray | list) and len(frames) and np.ndim(frames[0]) != 1:
            if len({np.shape(frame) for frame in frames}) > 1:
                raise InputError("The frames differ in shape.")
            frames = np.asanyarray(frames)
            frames = frames.reshape(len(frames) if frames.ndim > 1 else 1, -1)
        X = densify_matrix(validate_matrix(frames, allow_all_missing=True)[0])
        if not self.frames_seen:
            self._buffer, self._cleaned_buffer = np.empty((2, self.window, X.shape[1]), X.dtype)
        if X.shape[1] != self._buffer.shape[1] or not np.can_cast(
            X.dtype, self._buffer.dtype, "same_kind"
        ):
            raise InputError(
                f"Frame {self.frames_seen} has {X.shape[1]:,} entries of {X.dtype}, but the "
                f"earlier ones have {self._buffer.shape[1]:,} of {self._buffer.dtype}."
            )
        return X.astype(self._buffer.dtype, copy=False)

    def _process_chunk(self, chunk: Array) -> Any:
        """Buffer `chunk`, and return its estimate and outliers, or None without a subspace."""
        rows = slice(self._buffered_count, self._buffered_count + len(chunk))
        self._buffer[rows] = chunk
        self._buffered_count = rows.stop
        self.frames_seen += len(chunk)
        is_window_full = self._buffered_count == self.window
        if is_window_full and self._needs_learning:
            result = self._learn_subspace()
            estimate = LowRank(result.estimate.left[rows], result.estimate.right)
            return estimate, result.outliers[rows].toarray()
        if self.components is None:
            return None
        scores, outlier_mask = compute_robust_scores(chunk, self.components.T, self._units)
        estimate = LowRank(scores, self.components.T)
        fitted = estimate.to_dense()
        self._cleaned_buffer[rows] = np.where(outlier_mask | np.isnan(chunk), fitted, chunk)
        # One frame's residual is a lower bound on the spectral norm that detects a change.
        residual_norms = np.linalg.norm(self._cleaned_buffer[rows] - fitted, axis=1)
        if residual_norms.max() > CHANGE_THRESHOLD * self._baseline_norm:
            error = np.linalg.norm(residual_norms) / np.linalg.norm(self._cleaned_buffer[rows])
            self._batch_error = max(self._batch_error, float(error))
        if is_window_full:
            self._update_subspace()
        return estimate, np.where(outlier_mask, chunk - fitted, 0)

    def _learn_subspace(self) -> RobustResult:
        """Run `robust_pca` on the full buffer, and record a change if the subspace differs."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UnreliableWarning)
            options: dict[str, Any] = {"rng": self.rng, "workers": self.workers, "progress": False}
            result = robust_pca(self._buffer, self.rank, **options)
        self._buffered_count = 0
        fitted = result.estimate.to_dense()
        inlier_residual = np.nan_to_num(self._buffer - fitted) * (result.outliers.toarray() == 0)
        baseline_norm = max(
            _compute_spectral_norm(inlier_residual),
            100 * get_working_precision(fitted.dtype) * result.estimate.norm(),
        )
        if self.components is not None and _compute_spectral_norm(
            self._project_out_subspace(fitted)
        ) > CHANGE_THRESHOLD * max(baseline_norm, self._baseline_norm):
            self.changes.append(self.frames_seen - self.window)
        _, s, V = result.estimate.svd()
        self.components = V.T
        self._singular_values = s
        self._baseline_norm = baseline_norm
        self._units = result.column_units
        self._learned_decision = Decision(result.verdict, result.reason)
        self.noise_level = result.noise_level
        self._needs_learning = False
        return result.warn_if_unreliable()

    def _update_subspace(self) -> None:
        """Refine the subspace from a full window, unless it has changed within it."""
        assert self.components is not None
        residual = self._project_out_subspace(self._cleaned_buffer)
        self._buffered_count = 0
        if _compute_spectral_norm(residual) > CHANGE_THRESHOLD * self._baseline_norm:
            # A fully corrupted frame also triggers this; `_learn_subspace` then records no change.
            change_index = _find_change_index(abs_squared(residual).sum(1), self._baseline_norm)
            self._needs_learning = True
            self._buffered_count = self.window - change_index
            self._buffer[: self._buffered_count] = self._buffer[change_index:].copy()
            if not change_index:
                self._learn_subspace()
            return
        history = FORGETTING_FACTOR * self._singular_values[:, None] * self.components
        rows = np.vstack([history, self._cleaned_buffer])
        # One step of subspace iteration suffices, since it starts near the solution.
        iterate = step_subspace(rows.__matmul__, rows.T.__matmul__, self.components.T)
        self._singular_values = iterate.singular_values
        self.components = np.ascontiguousarray(iterate.right_vectors.T)

    def _project_out_subspace(self, frames: Array) -> Array:
        assert self.components is not None
        return frames - (frames @ self.components.conj().T) @ self.components


def _compute_spectral_norm(matrix: Array) -> float:
    max_abs = float(np.abs(matrix).max()) or 1.0
    wide = (matrix if len(matrix) <= matrix.shape[1] else matrix.T) / max_abs
    return max_abs * float(np.abs(np.linalg.eigvalsh(wide @ wide.conj().T)).max()) ** 0.5


def _find_change_index(energies: Array, baseline_norm: float) -> int:
    """Return the index of the most significant increase in mean log energy (CUSUM), or else 0."""
    log_energies = np.log(np.maximum(energies / baseline_norm**2, 1e-4))
    prefix_lengths = np.arange(1, len(log_energies))
    sums = np.cumsum(log_energies - log_energies.mean())[:-1]
    scores = -sums * np.sqrt(
        len(log_energies) / (prefix_lengths * (len(log_energies) - prefix_lengths))
    )
    median_difference = float(np.median(np.abs(np.diff(log_energies)))) + 1e-3
    return int(scores.argmax()) + 1 if scores.max() > 4 * median_difference else 0


def _stack_estimates(estimates: list[LowRank]) -> LowRank:
    """Stack `estimates` vertically, keeping the basis of each."""
    if len(estimates) == 1:
        return estimates[0]
    left = block_diag(*(estimate.left for estimate in estimates))
    return LowRank(left, np.hstack([estimate.right for estimate in estimates]))
