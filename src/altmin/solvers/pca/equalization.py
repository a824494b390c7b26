"""PCA under a learned `NoiseModel`, by alternating between the noise and the components.

The model is ``X = mean + L + A Z B.T``, with L of low rank and Z white. A and B each combine a
diagonal scaling with an AR(1) filter. Each iteration

1. clips the residuals, which gives the pseudo-observations of a redescending M-estimator;
2. decomposes ``A⁻¹ (X − mean) B⁻ᵀ``, and selects its rank against the Marchenko-Pastur edge;
3. estimates A and B from the residuals.

Equalising before rank selection follows Landa and Kluger's Dyson equalizer. The scales here come
from the residuals instead, which needs no full SVD and so applies to sparse matrices too.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import aslinearoperator

from altmin.core.arrays import Array, abs_squared
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.residuals import measure_heavy_tails, measure_neighbor_correlation
from altmin.operators.matrices import as_operator
from altmin.solvers.pca import noise_model
from altmin.solvers.pca.noise_estimation import Residuals, update_scales
from altmin.solvers.pca.noise_model import NoiseModel, scale_matrix
from altmin.solvers.pca.principal_axes import SingularSpectrum, block_lanczos
from altmin.solvers.pca.problem import PCAProblem
from altmin.solvers.pca.repeats import RowGroups

# A smaller sparse matrix is densified (8 MB), so that its result equals that of the dense one.
MAX_DENSIFIED_ENTRIES = 1 << 20
# The first iterations use leave-one-out variances, which a spurious component cannot reduce.
LEAVE_ONE_OUT_ITERATIONS = 2
MIN_ITERATIONS = 4
MAX_ITERATIONS = 25
# The iteration ends when a step is below this fraction of the estimated error.
MAX_FINAL_STEP = 0.15
# The eigenvalue residual of each decomposition, far below the statistical error.
DECOMPOSITION_TOL = 1e-3
# An unconverged fit is assumed to be at most this many steps from its limit.
MAX_REMAINING_STEPS = 5
# The fraction of the distance to an unconfirmed alternative that counts as error. The estimate is
# then within a factor of 2.5 if the alternative is right.
AMBIGUOUS_FRACTION = 0.4
# A smooth signal is distinct from correlated noise above this spectral gap; a random walk has 3.
MIN_WHITENED_GAP = 3.5
# Whitened residuals with a lower lag-1 correlation contain white noise.
MIN_WHITENED_CORRELATION = -0.15
# The lowest singular value over the noise edge. This is the optimal hard threshold of a square
# matrix, 4 / √3 over 2: a weaker component adds more noise than signal.
MIN_EDGE_RATIO = 1.15
# A component with this fraction of its energy in the one row or column that supports it is noise.
MAX_CONFINED_FRACTION = 0.5
# Huber's threshold in standard deviations, which clips 0.3% of Gaussian noise.
CLIP_LIMIT = 3.0
# With fewer non-zeros, robust scales would treat the non-zeros of some columns as outliers.
MIN_ROBUST_DENSITY = 0.8
# Alternations of the row and column scales, before the first fit and after each fit.
INITIAL_SCALING_SWEEPS = 5
SCALING_SWEEPS = 2


class EqualizedFit(NamedTuple):
    """The estimate ``centred + mean`` and its statistics, in the user's units."""

    centred: LowRank
    """Scores with zero mean if the problem is centred, and orthonormal directions."""
    mean: Array
    noise_model: NoiseModel
    error_norm: float
    """The expected Frobenius norm of the error."""
    spectrum: SingularSpectrum
    """The spectrum of the equalised matrix."""

    def build_estimate(self) -> LowRank:
        ones = np.ones((len(self.centred.left), 1), self.mean.dtype)
        return self.centred + LowRank(ones, self.mean[:, None])


# Builds the fit on demand: most iterates are never converted to the user's units.
type FitBuilder = Callable[[], EqualizedFit]


class _Decomposition(NamedTuple):
    """A fit of the active submatrix. With centring, the first component is the mean."""

    estimate: LowRank
    spectrum: SingularSpectrum
    leverages: list[Array]
    confining_masks: list[Array]
    suspect_index: int | None
    error_norm: float
    residual_norm: float
    """The norm that the noise model predicts for the residuals."""


class _Iterate(NamedTuple):
    fit: _Decomposition
    model: NoiseModel
    residuals: Residuals
    relative_step: float


def iterate_equalized_pca(
    problem: PCAProblem, suspect_index: int | None
) -> Iterator[State[FitBuilder, None]]:
    """Learn the noise model and the components. The residual is the relative size of the step.

    Smooth weak components and correlated noise can explain the same data. The noise is first
    taken as independent, and a correlated model replaces that only if the data confirm it.
    `suspect_index` is the index from which the least-squares components may be correlated noise.
    """
    active = _ActiveSubmatrix(problem)
    for iterate in _iterate_fits(active, allows_correlation=False):
        yield active.build_state(iterate)
    fit, model = iterate.fit, iterate.model
    is_correlated = any(iterate.residuals.estimate_correlations(model))
    if suspect_index is None or suspect_index >= fit.estimate.rank - problem.center:
        suspect_index = fit.suspect_index
    if (is_correlated or suspect_index) and not sp.issparse(active.values):
        *_, alternative = _iterate_fits(active, allows_correlation=True, max_rank=suspect_index)
        if any(alternative.model.correlations):
            rank = alternative.fit.estimate.rank - problem.center
            values = np.r_[alternative.fit.spectrum.values, np.inf]
            has_gap = rank and values[rank - 1] > MIN_WHITENED_GAP * values[rank]
            if rank and ((is_correlated and has_gap) or _confirms_correlation(alternative)):
                iterate = alternative
            else:
                distance = (alternative.fit.estimate - fit.estimate).norm()
                error_norm = float(np.hypot(fit.error_norm, AMBIGUOUS_FRACTION * distance))
                iterate = iterate._replace(fit=fit._replace(error_norm=error_norm))
    model = active.classify_noise(iterate.model, iterate.fit)
    yield active.build_state(iterate._replace(model=model))


def _iterate_fits(
    active: "_ActiveSubmatrix", allows_correlation: bool, max_rank: int | None = None
) -> Iterator[_Iterate]:
    problem, X = active.problem, active.values
    estimate = LowRank.zeros(X.shape, X.dtype)
    residuals = initial_residuals = Residuals(X, estimate, active.is_mostly_nonzero)
    # Start from the total variance, which bounds the noise variance.
    model = NoiseModel(np.ones(X.shape[0]), np.ones(X.shape[1]))
    zero_leverages = [np.zeros(size) for size in X.shape]
    for _ in range(INITIAL_SCALING_SWEEPS if active.is_mostly_nonzero else SCALING_SWEEPS):
        model = update_scales(model, residuals, zero_leverages)
        model = replace(model, clip_limit=active.clip_limit)
    total_model = model
    for iteration in range(1, MAX_ITERATIONS + 1):
        observations = residuals.build_pseudo_observations(model)
        fit = _decompose(problem, observations, model)
        if max_rank and fit.estimate.rank - problem.center > max_rank:
            fit = _decompose(problem, observations, model, max_rank)
        estimate = fit.estimate
        previous_residuals = residuals
        residuals = Residuals(X, estimate, active.is_mostly_nonzero)
        step_norm = residuals.compute_distance(previous_residuals)
        is_final = step_norm <= MAX_FINAL_STEP * fit.error_norm and iteration >= MIN_ITERATIONS
        model = replace(model, clip_limit=active.clip_limit)
        masks = fit.confining_masks if iteration > LEAVE_ONE_OUT_ITERATIONS else [True, True]
        if not active.is_mostly_nonzero:
            # With many zeros, exact equalisation may not exist, and the scales would diverge.
            model = replace(model, row_scales=np.ones(X.shape[0]))
        for _ in range(SCALING_SWEEPS):
            model = update_scales(model, residuals, fit.leverages, masks, total_model)
        # Later estimates would feed back: more whitening leaves a smoother residual.
        if allows_correlation and iteration < MIN_ITERATIONS:
            model = replace(model, correlations=residuals.estimate_correlations(model))
        # A fit that is still drifting may have as far to go again.
        remaining_norm = step_norm * (1 if is_final else min(iteration - 1, MAX_REMAINING_STEPS))
        # Scales that do not factor into rows and columns can overstate the total noise.
        error_norm = fit.error_norm * min(residuals.compute_norm() / (fit.residual_norm or 1), 1)
        fit = fit._replace(error_norm=float(np.hypot(error_norm, remaining_norm)))
        estimate_norm = residuals.compute_distance(initial_residuals)
        yield _Iterate(fit, model, residuals, step_norm / (estimate_norm or step_norm or 1))
        if is_final:
            return


def _confirms_correlation(iterate: _Iterate) -> bool:
    """Return whether the signal is unlike the noise, and the noise has no white floor.

    A smooth signal in white noise fails both tests: its weakest fitted component is smooth too,
    and whitening its remainder leaves a negative correlation.
    """
    estimate, model = iterate.fit.estimate, iterate.model
    sample = iterate.residuals.extract_standardized_sample(model)
    axes = (
        (estimate.left, model.row_scales, sample),
        (estimate.right, model.column_scales, sample.T),
    )
    for (factor, scales, rows), correlation in zip(axes, model.correlations, strict=True):
        if not correlation:
            continue
        smoothness = measure_neighbor_correlation(factor[:, -1] / scales).size
        remainder = measure_neighbor_correlation(_whiten_rows(rows, correlation), 0).size
        if smoothness > noise_model.MAX_ROUGH_CORRELATION or remainder < MIN_WHITENED_CORRELATION:
            return False
    return True


def compute_weighted_scores(X: Any, mean: Array, directions: Array, column_scales: Array) -> Array:
    """Regress each row of ``X − mean`` on `directions`, with weights ``column_scales ** -2``."""
    weights = (column_scales.min() / column_scales).astype(directions.real.dtype)[:, None]
    projection = weights * np.linalg.pinv(weights * directions).T
    return X @ projection - mean @ projection


class _ActiveSubmatrix:
    """The matrix without zero rows, constant columns or repeats, shifted and divided by `unit`."""

    def __init__(self, problem: PCAProblem) -> None:
        self.problem = problem
        X = problem.X.astype(np.result_type(problem.dtype, float), copy=False)
        if sp.issparse(X) and np.prod(X.shape, dtype=float) <= MAX_DENSIFIED_ENTRIES:
            X = X.toarray()
        is_nonzero = X != 0
        self.rows = np.flatnonzero(is_nonzero.sum(1))
        self.offset = np.zeros(X.shape[1], X.dtype)
        is_count_valued = noise_model.has_count_values(X)
        X = X[self.rows]
        if problem.center and not sp.issparse(X):
            self.offset += np.median(X.real, 0)
            X -= self.offset
        self.cols = np.flatnonzero((X != 0).sum(0))
        X = X[:, self.cols]
        size = len(self.rows) * len(self.cols)
        self.row_groups = RowGroups.from_matrix(problem.X[self.rows])
        self.column_groups = RowGroups.from_matrix(problem.X[:, self.cols].T)
        distinct_cols = self.column_groups.representatives
        self.values = X[self.row_groups.representatives][:, distinct_cols] / problem.unit
        self.distinct_offset = self.offset[self.cols[distinct_cols]]
        self.is_count_valued = is_count_valued
        # Clipping biases skewed noise, so counts are clipped only where one entry would approach
        # the noise edge, at size^(1/4). The non-zeros of a sparse matrix are not outliers either.
        count_limit = max(size**0.25 / 2, CLIP_LIMIT + 1) if is_count_valued else CLIP_LIMIT
        density = is_nonzero.sum() / size
        self.clip_limit = max(count_limit, 2 / density**0.5)
        self.is_mostly_nonzero = density >= MIN_ROBUST_DENSITY

    def classify_noise(self, model: NoiseModel, fit: _Decomposition) -> NoiseModel:
        """Return `model` with the results of the tests for heavy tails and for counts."""
        estimate = fit.estimate
        run_count = 8 * noise_model.SAMPLE_RUN_COUNT
        rows, cols = (noise_model.select_sample_indices(size, run_count) for size in estimate.shape)
        fitted = estimate.left[rows] @ estimate.right[cols].T
        residuals = noise_model.extract_submatrix(self.values, rows, cols) - fitted
        residual_fractions = np.outer(1 - fit.leverages[0][rows], 1 - fit.leverages[1][cols])
        residuals /= np.sqrt(np.maximum(residual_fractions, 1e-12))
        sample_model = NoiseModel(
            model.row_scales[rows], model.column_scales[cols], clip_limit=model.clip_limit
        )
        tails = measure_heavy_tails(
            residuals / model.row_scales[rows, None] / sample_model.column_scales
        )
        dispersion = None
        if self.is_count_valued:
            unit = self.problem.unit
            dispersion = noise_model.estimate_dispersion(
                fitted * unit + self.distinct_offset[cols],
                sample_model.clip_residuals(residuals) * unit,
            )
        has_heavy_tails = tails.exceeds(noise_model.MIN_EXCESS_KURTOSIS)
        return replace(model, has_heavy_tails=has_heavy_tails, dispersion=dispersion)

    def build_state(self, iterate: _Iterate) -> State[FitBuilder, None]:
        build_fit = partial(self._build_user_fit, iterate.fit, iterate.model)
        # A zero residual would end the run before the noise is classified.
        return State(build_fit, max(iterate.relative_step, 1e-16), is_best=True)

    def _build_user_fit(self, fit: _Decomposition, model: NoiseModel) -> EqualizedFit:
        """Restore the omitted rows and columns and the units, and rotate to principal axes."""
        problem = self.problem
        n, q = problem.X.shape
        row_labels, column_labels = self.row_groups.labels, self.column_groups.labels
        multiplicity = (
            len(row_labels) * len(column_labels) / np.prod(self.values.shape, dtype=float)
        )
        # An omitted row or column gets the lowest noise level of its axis.
        row_scales = np.full(n, model.row_scales.min())
        row_scales[self.rows] = model.row_scales[row_labels]
        column_scales = np.full(q, model.column_scales.min())
        column_scales[self.cols] = model.column_scales[column_labels]
        right = np.zeros((q, fit.estimate.rank), self.offset.dtype)
        right[self.cols] = fit.estimate.right[column_labels]
        mean = self.offset / problem.unit
        if problem.center:
            mean = mean + right[:, 0] * fit.estimate.left[0, 0]
            right = right[:, 1:]
        left = np.empty((n, right.shape[1]), right.dtype)
        left[:] = compute_weighted_scores(np.zeros(q), mean, right, column_scales)
        left[self.rows] = fit.estimate.left[row_labels, int(problem.center) :]
        mean_scores = left.mean(0) * problem.center
        U, s, V = LowRank(left - mean_scores, right).svd()
        return EqualizedFit(
            LowRank(U * (s * problem.unit), V).astype(problem.dtype),
            ((mean + right @ mean_scores) * problem.unit).astype(problem.dtype),
            replace(
                model,
                row_scales=row_scales,
                column_scales=column_scales * problem.unit,
                repeat_counts=(self.row_groups.repeat_count, self.column_groups.repeat_count),
            ),
            fit.error_norm * problem.unit * float(multiplicity) ** 0.5,
            fit.spectrum,
        )


def _decompose(
    problem: PCAProblem, X: Any, model: NoiseModel, rank: int | None = None
) -> _Decomposition:
    """Fit the mean and `rank` components, or all significant ones, by generalised least squares."""
    row_correlation, column_correlation = model.correlations
    Y = scale_matrix(X, 1 / model.row_scales, 1 / model.column_scales)
    Y = _whiten_rows(_whiten_rows(Y, row_correlation).T, column_correlation).T
    mean_basis = _whiten_rows(1 / model.row_scales[:, None], row_correlation)
    mean_basis = (mean_basis / np.linalg.norm(mean_basis))[:, : int(problem.center)]
    mean_term = LowRank(mean_basis, Y.T @ mean_basis)
    if not sp.issparse(Y):
        Y = Y - mean_term.to_dense()
    elif problem.center:
        offset = aslinearoperator(mean_basis) @ aslinearoperator(mean_term.right.T)
        Y = as_operator(aslinearoperator(Y) - offset)
    equalized = PCAProblem(Y, False, problem.pool, problem.rng, None)
    equalized.row_dof -= problem.center
    *_, state = block_lanczos(equalized, rank, DECOMPOSITION_TOL)
    problem.call_count += equalized.call_count
    # Ritz vectors have orthogonal scores, so normalising the scores completes the SVD.
    score_norms = np.linalg.norm(state.estimate.left, axis=0)
    U, V = state.estimate.left / score_norms, state.estimate.right
    if equalized.transposed:
        U, V = V, U
    s = score_norms * equalized.unit
    noise = float(state.learned.estimate_noise(len(s))) * equalized.unit
    suspect_index = noise_model.find_suspect_index(state.learned.values, (U, V))
    values = s / max(noise, 1e-30)
    confining_masks = [noise_model.find_confining_indices(basis, values) for basis in (U, V)]
    is_signal = values > MIN_EDGE_RATIO * np.sqrt(Y.shape).sum()
    for basis, mask in zip((U, V), confining_masks, strict=True):
        is_signal &= (abs_squared(basis[mask]) < MAX_CONFINED_FRACTION).all(0)
    U, s, V = U[:, is_signal], s[is_signal], V[:, is_signal]
    bases = np.hstack([mean_basis, U]), V
    left = model.row_scales[:, None] * _color_rows(bases[0], row_correlation)
    right = model.column_scales[:, None] * _color_rows(
        np.hstack([mean_term.right, V * s]), column_correlation
    )
    # To first order, the error is the noise projected on the tangent space of the estimate.
    left_energy = abs_squared(left).sum()
    right_energy = abs_squared(right[:, int(problem.center) :] / s).sum()
    error_energy = (
        left_energy * ((model.column_scales**2).sum() - right_energy)
        + right_energy * (model.row_scales**2).sum()
    )
    residual_energy = ((model.row_scales**2).sum() - left_energy) * (
        (model.column_scales**2).sum() - right_energy
    )
    return _Decomposition(
        LowRank(left, right),
        state.learned,
        [abs_squared(basis).sum(1) for basis in bases],
        confining_masks,
        suspect_index,
        noise * float(error_energy) ** 0.5,
        noise * max(float(residual_energy), 0.0) ** 0.5,
    )


def _whiten_rows(matrix: Any, correlation: float) -> Any:
    """Map rows that form an AR(1) process of unit variance to independent rows."""
    if not correlation:
        return matrix
    innovations = (matrix[1:] - correlation * matrix[:-1]) / (1 - correlation**2) ** 0.5
    return np.vstack([matrix[:1], innovations])


def _color_rows(matrix: Array, correlation: float) -> Array:
    """Invert `_whiten_rows`."""
    if not (correlation and matrix.size):
        return matrix
    from scipy.signal import lfilter

    innovations = np.vstack([matrix[:1], matrix[1:] * (1 - correlation**2) ** 0.5])
    return np.asarray(lfilter([1], [1, -correlation], innovations, axis=0))
