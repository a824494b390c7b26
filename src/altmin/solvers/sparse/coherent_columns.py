"""The estimate and its error where columns near the support are correlated.

Message passing approximates the posterior by one mode with independent entries. With correlated
columns it has several modes, one for each support that fits, and directions that A barely measures.
"""

from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.solvers.sparse.coherence import (
    MIN_COHERENCE,
    has_contiguous_support,
    measure_coherence,
    sample_coherence,
)
from altmin.solvers.sparse.dictionary import DenseDictionary
from altmin.solvers.sparse.error_model import (
    TAIL_PROBABILITY,
    estimate_tail_energy,
    summarize_least_squares,
)
from altmin.solvers.sparse.noise_model import fit_noise_model
from altmin.solvers.sparse.problem import SparseFit, SparseProblem
from altmin.solvers.sparse.pursuit import fit_support
from altmin.solvers.sparse.support_search import (
    SupportModel,
    SupportPrior,
    SupportSearch,
    get_score,
)
from altmin.solvers.sparse.unmeasured_error import (
    estimate_gaussian_error,
    smooth_over_bands,
    smooth_over_indices,
    smooth_over_neighbors,
)

# Structured columns are searched from this correlation, at which message passing splits spikes.
MIN_SEARCHED_COHERENCE = 0.3
# The search is for sparse signals: it is abandoned at this fraction of m, or at this many columns.
MAX_SUPPORT_FRACTION = 0.5
MAX_SUPPORT_SIZE = 200
# In a transform, a search that multiplies the risk by more has taken part of the signal for noise.
MAX_RISK_RATIO = 4
# Columns and errors that have a smaller posterior probability are ignored. Averaging in a support
# of probability p changes the error by a factor of √p from its root mean square: 3 at p = 0.1.
MIN_PROBABILITY = 0.1
# The number of draws from the posterior over supports.
SUPPORT_DRAW_COUNT = 100
# A support that has this many coefficients within `MAX_WEAK_Z_SCORE` standard errors of zero
# has no gap below it, and may be a truncation. Sparse truths in benchmarks/structured have fewer.
MIN_WEAK_COUNT = 4
MAX_WEAK_Z_SCORE = 10
# A column overlaps others of the support if they inflate its variance by this factor.
MIN_VARIANCE_INFLATION = 1.3
# All columns count as overlapping in a support above this fraction of m, which can fit by chance.
MAX_ISOLATED_FRACTION = 0.25
# The weight of the smoothed prior in a geometric mean with the sparse posterior, for such a support
# of overlapping columns. It balances the errors in both directions on benchmarks/structured.
SMOOTHED_PRIOR_WEIGHT = 0.7
# A coefficient is a satellite if one among this fraction of most correlated columns is this many
# times larger. The fraction excludes designs in which all columns are correlated.
MAX_NEIGHBOR_FRACTION = 0.08
MIN_SATELLITE_RATIO = 3
# The search runs first from this coherence, which Gaussian columns reach only below m = 25, and up
# to this n / m, beyond which a residual of small coefficients resembles white noise.
MIN_KERNEL_COHERENCE = 0.75
MAX_KERNEL_OVERSAMPLING = 2
# ``‖A.H @ residual‖²`` over its value for white noise. A residual that is more signal lies along
# the large singular values, and gives a ratio far above 1.
MAX_BACKPROJECTION_RATIO = 1.5
# Beyond this n, a posterior for wavelets or a contiguous support costs more than the recovery.
MAX_SMOOTHED_SIZE = 1 << 13


def fit_distinct_spikes(problem: SparseProblem, fit: SparseFit) -> tuple[SparseFit, Array]:
    """Try the search first on a deconvolution, where message passing is slow and inaccurate.

    Returns the fit, and a mask of the signals that need no other stage.
    """
    m, n = problem.A.shape
    is_final = np.zeros(len(fit.x), bool)
    rows = np.flatnonzero(fit.risk > 0)
    if not (len(rows) and _can_search(problem) and n <= MAX_KERNEL_OVERSAMPLING * m):
        return fit, is_final
    if sample_coherence(problem).maximum[0] < MIN_KERNEL_COHERENCE:
        return fit, is_final
    for row in rows[:, None]:
        subproblem = problem.select_signals(row)
        search = _create_search(subproblem, int(MAX_ISOLATED_FRACTION * m))
        best = search.optimize(())
        if _list_overlapping_columns(search, best).size:
            best = search.escape_local_maxima(best)
        if _is_decisive(subproblem, best):
            fit = fit.replace_signals(row, _summarize_search(subproblem, search, best))
            is_final[row] = True
    return fit, is_final


def _is_decisive(problem: SparseProblem, model: SupportModel) -> bool:
    """Test that the support is small and distinct, and that the residual is not more signal."""
    m, n = problem.A.shape
    variances = model.noise_variance * np.abs(model.inverse_gram.diagonal())
    backprojection = problem.A.adjoint(model.residual[None])
    white_energy = abs_squared(model.residual).sum() * n / m
    return bool(
        0 < len(model.support) < MAX_ISOLATED_FRACTION * m / 2
        and not _has_weak_coefficients(model.mean, variances)
        and abs_squared(backprojection).sum() < MAX_BACKPROJECTION_RATIO * white_energy
    )


def _can_search(problem: SparseProblem) -> bool:
    """The search needs exact column norms, and one prior variance for all coefficients."""
    return (
        isinstance(problem.A, DenseDictionary)
        and problem.wavelet_bands is None
        and not problem.error_column_count
    )


def refine_coherent_fits(problem: SparseProblem, fit: SparseFit, is_final: Array) -> SparseFit:
    """Search the supports of inexact signals with coherent columns, and correct their errors."""
    rows = np.flatnonzero((fit.risk > 0) & np.isfinite(fit.squared_error) & ~is_final)
    has_wavelets = problem.wavelet_bands is not None
    is_small = problem.A.shape[1] <= MAX_SMOOTHED_SIZE
    if not len(rows) or (has_wavelets and not is_small):
        return fit
    coherence = measure_coherence(problem, fit.x[rows], fit.support[rows])
    is_searched = coherence.is_structured & (coherence.maximum > MIN_SEARCHED_COHERENCE)
    is_searched &= _can_search(problem)
    is_contiguous = has_contiguous_support(problem, fit.support[rows]) & is_small
    is_contiguous |= coherence.is_structured & (is_small and problem.has_transform_basis)
    is_smoothed = (
        coherence.is_structured if has_wavelets else coherence.is_clustered | is_contiguous
    )
    for index in np.flatnonzero(is_searched | is_smoothed):
        row = rows[index : index + 1]
        subproblem = problem.select_signals(row)
        current = fit.select_signals(row)
        candidate = _fit_by_search(subproblem, current) if is_searched[index] else None
        fit = fit.replace_signals(row, candidate or _add_unmeasured_error(subproblem, current))
    return fit


def _add_unmeasured_error(problem: SparseProblem, fit: SparseFit) -> SparseFit:
    """Raise the error of one signal to that under a smoothed prior, unless it is clearly sparse."""
    x = fit.x[0]
    noise_variance = float(fit.noise_variance[0])
    is_contiguous = has_contiguous_support(problem, fit.support)[0]
    is_band = is_contiguous and problem.has_transform_basis
    if problem.wavelet_bands is not None:
        variances = smooth_over_bands(problem, x)
    elif is_band or _has_weak_coefficients(x[fit.support[0]], noise_variance):
        variances = smooth_over_neighbors(problem.A, x, fit.support[0])
        if is_contiguous or problem.has_transform_basis:
            variances = smooth_over_indices(problem, variances)
    else:
        return fit
    squared_error = estimate_gaussian_error(problem, x, variances, noise_variance)
    return replace(fit, squared_error=np.maximum(fit.squared_error, squared_error))


def _has_weak_coefficients(values: Array, variances: Array | float) -> bool:
    return bool((abs_squared(values) < MAX_WEAK_Z_SCORE**2 * variances).sum() >= MIN_WEAK_COUNT)


def _create_search(problem: SparseProblem, max_size: int) -> SupportSearch:
    assert isinstance(problem.A, DenseDictionary)
    dtype = np.result_type(problem.A.dtype, float)
    prior = SupportPrior(
        problem.group_labels,
        problem.is_nonnegative is not None,
        min(problem.sparsity or max_size, max_size, MAX_SUPPORT_SIZE),
        (problem.noise_std / problem.y_norms[0]) ** 2 if problem.noise_std else None,
    )
    columns = problem.A.get_transpose().astype(dtype, copy=False)
    return SupportSearch(columns, problem.y[0].astype(dtype), prior)


def _fit_by_search(problem: SparseProblem, fit: SparseFit) -> SparseFit | None:
    """Return the posterior mean over supports for one signal, or None if it is not sparse."""
    size_limit = min(int(MAX_SUPPORT_FRACTION * problem.A.shape[0]), MAX_SUPPORT_SIZE)
    search = _create_search(problem, size_limit)
    largest = np.argsort(-np.abs(fit.x[0]))[: min(fit.support.sum(), search.prior.max_size)]
    best = _find_best_model(search, tuple(sorted(largest.tolist())))
    if not 0 < len(best.support) < size_limit:
        return None
    candidate = _summarize_search(problem, search, best)
    if problem.has_transform_basis and candidate.risk[0] > MAX_RISK_RATIO * fit.risk[0]:
        return None
    return candidate


def _summarize_search(
    problem: SparseProblem, search: SupportSearch, best: SupportModel
) -> SparseFit:
    """Return the exact fit on the support of `best` if there is one, or else the posterior mean."""
    m = problem.A.shape[0]
    columns = search.columns
    y = search.y
    prior = search.prior
    indices = list(best.support)
    support = np.isin(np.arange(len(columns)), indices)[None]
    least_squares = summarize_least_squares(problem, *fit_support(problem, support))
    if least_squares.risk[0] == 0:
        return least_squares

    # Under the wrong noise model, extra columns fit the noise and appear to be certain.
    if not problem.noise_std and (
        noise_model := fit_noise_model(columns[indices], y - best.residual, best.residual)
    ):
        white_y = noise_model.whiten(y)
        norm = np.linalg.norm(white_y)
        search = SupportSearch(noise_model.whiten(columns) / norm, white_y / norm, prior)
        best = _find_best_model(search, best.support)
    x, squared_error = _average_models(problem, search, best)
    residual_norms = problem.compute_residual_norms(x).astype(float)
    residual_dof = max(m - len(best.support), 1)
    noise_variance = np.full(1, prior.noise_variance or residual_norms[0] ** 2 / residual_dof)
    risk = noise_variance * m * m / residual_dof
    fit = SparseFit(x, x != 0, residual_norms, noise_variance, squared_error, risk)
    return _add_model_error(problem, fit, search, best)


def _find_best_model(search: SupportSearch, start: tuple[int, ...]) -> SupportModel:
    best = max(search.optimize(()), search.optimize(start), key=get_score)
    return search.escape_local_maxima(best)


def _average_models(
    problem: SparseProblem, search: SupportSearch, best: SupportModel
) -> tuple[Array, Array]:
    """Return the posterior mean on the probable columns, and its squared error."""
    rng = np.random.default_rng(problem.seed)
    models, weights = search.collect_posterior(best, rng)
    columns = search.columns
    mean = np.zeros(len(columns), columns.dtype)
    inclusion = np.zeros(len(columns))
    for model, weight in zip(models, weights, strict=True):
        mean[list(model.support)] += weight * model.mean
        inclusion[list(model.support)] += weight
    is_probable = inclusion > MIN_PROBABILITY
    is_probable[list(models[weights.argmax()].support)] = True

    # The probable columns take over the part of the fit that the others contributed.
    probable = columns[is_probable]
    gram = probable.conj() @ probable.T + best.ridge * np.eye(len(probable))
    x = mean * is_probable
    x[is_probable] += np.linalg.solve(gram, probable.conj() @ ((mean - x) @ columns))
    x = problem.clip_negatives(x[None])

    draws = np.zeros((SUPPORT_DRAW_COUNT, len(columns)), columns.dtype)
    model_indices = rng.choice(len(models), SUPPORT_DRAW_COUNT, p=weights)
    for index in np.unique(model_indices):
        model = models[index]
        rows = np.flatnonzero(model_indices == index)
        variances, axes = np.linalg.eigh(model.noise_variance * model.inverse_gram)
        noise = draw_gaussian(rng, (len(rows), len(variances)), columns.dtype)
        deviations = (noise * np.sqrt(np.abs(variances))) @ axes.T
        draws[np.ix_(rows, list(model.support))] = model.mean + deviations
    squared_errors = problem.compute_synthesis_energy(draws - x)
    limit = np.quantile(squared_errors, 1 - MIN_PROBABILITY)
    return x.astype(problem.y.dtype), np.minimum(squared_errors, limit).mean(keepdims=True)


def _add_model_error(
    problem: SparseProblem, fit: SparseFit, search: SupportSearch, best: SupportModel
) -> SparseFit:
    """Raise the error of a searched signal whose support may be a truncation.

    A tail of small coefficients, an extended source and a kernel of the wrong width all give weak
    coefficients. A sparse posterior is then certain of detail that rests on an exact model.
    """
    x = fit.x[0]
    noise_variance = float(fit.noise_variance[0])
    pseudo_data = fit.x + problem.A.adjoint(problem.residual(fit.x))
    tail_energy = estimate_tail_energy(pseudo_data, fit.support, len(x))
    tail_variances = np.minimum(tail_energy, min(problem.A.shape) * noise_variance) / len(x)
    tail_error = problem.compute_signal_energy(np.full((1, len(x)), tail_variances[0]))
    reported = search.fit_model(tuple(np.flatnonzero(x).tolist()), best.ridge)
    variances = reported.noise_variance * np.abs(reported.inverse_gram.diagonal())
    has_satellites = _count_satellites(problem, best) >= MIN_WEAK_COUNT
    is_truncated = has_satellites or _has_weak_coefficients(reported.mean, variances)
    squared_error = fit.squared_error + is_truncated * TAIL_PROBABILITY * tail_error
    if problem.has_transform_basis:
        return _add_unmeasured_error(problem, replace(fit, squared_error=squared_error))
    if not is_truncated:
        return fit

    is_overlapping = np.isin(np.arange(len(x)), _list_overlapping_columns(search, best))
    if np.count_nonzero(x) > MAX_ISOLATED_FRACTION * problem.A.shape[0]:
        is_overlapping = x != 0
    if is_overlapping.sum() >= MIN_WEAK_COUNT:
        variances = smooth_over_neighbors(problem.A, x, is_overlapping)
        smoothed_error = estimate_gaussian_error(problem, x, variances, noise_variance)
        weight = SMOOTHED_PRIOR_WEIGHT
        geometric_mean = smoothed_error**weight * squared_error ** (1 - weight)
        squared_error = np.maximum(squared_error, geometric_mean)
    return replace(fit, squared_error=squared_error)


def _count_satellites(problem: SparseProblem, model: SupportModel) -> int:
    """Count the coefficients beside a much larger one, which correct the shape of its column."""
    columns = problem.A.get_columns(np.array(model.support, int))
    magnitudes = np.abs(model.mean)
    correlations = np.abs(problem.A.adjoint(columns))
    thresholds = np.quantile(correlations, 1 - MAX_NEIGHBOR_FRACTION, axis=1, keepdims=True)
    is_neighbor = correlations[:, list(model.support)] > np.maximum(thresholds, MIN_COHERENCE)
    neighbor_magnitudes = is_neighbor * magnitudes
    return int((neighbor_magnitudes.max(1, initial=0) > MIN_SATELLITE_RATIO * magnitudes).sum())


def _list_overlapping_columns(search: SupportSearch, model: SupportModel) -> Array:
    indices = np.array(model.support, int)
    inflations = np.abs(model.inverse_gram.diagonal()) * search.squared_norms[indices]
    return indices[inflations > MIN_VARIANCE_INFLATION]
