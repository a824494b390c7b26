"""Attempts for dense signals, from the fastest to those that need the fewest measurements."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from altmin.core.arrays import Array, compute_rms, draw_gaussian
from altmin.solvers.phase.local_optimization import (
    LINEAR_REGIME_RMS,
    Candidate,
    Optimization,
    StopCondition,
    compute_spectral_start,
    map_candidates,
    minimize_locally,
    minimize_on_nonzeros,
)
from altmin.solvers.phase.magnitudes import TINY, MagnitudeData, compute_squared_row_norms
from altmin.solvers.phase.preconditioning import PreconditionedOperator
from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.projections import run_projection_reflection
from altmin.solvers.phase.search import Attempt
from altmin.solvers.phase.vamp import GaussianPrior, run_vamp

# Measurements per real parameter from which local minimisation succeeds, by `has_complex_output`.
MIN_LOCAL_OVERSAMPLING = {True: 1.7, False: 3.5}
# Limits on the starts that run as one batch: multiplications per product, and starts per signal.
MAX_BATCH_MULTIPLICATIONS = 1 << 21
MAX_START_COUNT = 32
# The cosine between y and the magnitudes of a constant signal, from which that signal is a start.
# It is π/4 for unrelated Rayleigh magnitudes, and at least √π/2 in near-field diffraction.
MIN_CONSTANT_COSINE = 0.85
# The relative noise on the later constant starts, which lets them reach other local minima.
CONSTANT_PERTURBATION = 0.5

type GlobalMethod = Callable[
    [PreconditionedOperator, MagnitudeData, np.random.Generator, StopCondition], Optimization
]


def generate_dense_attempts(problem: PhaseProblem) -> Iterator[Attempt]:
    """Yield the attempts. For a non-negative signal, each ends with a constrained refit."""
    if not problem.nonnegative:
        yield from _generate_unconstrained_attempts(problem)
        return
    if problem.start is None:
        n = problem.operator.shape[1]
        yield partial(minimize_on_nonzeros, x=np.full((1, n), n**-0.5))
    for attempt in _generate_unconstrained_attempts(problem):
        yield partial(_refit_nonnegative, attempt)


def _refit_nonnegative(attempt: Attempt, problem: PhaseProblem) -> Optimization:
    candidate = yield from attempt(problem)
    return (yield from minimize_on_nonzeros(problem, candidate.x))


def _generate_unconstrained_attempts(problem: PhaseProblem) -> Iterator[Attempt]:
    A = problem.operator
    oversampling = np.median(problem.data.valid_counts) / A.count_parameters(A.shape[1])
    if problem.start is not None:
        yield _minimize_from_user_start
    is_near_constant = oversampling > 1 and _is_near_constant(problem)
    if is_near_constant:
        yield partial(_minimize_from_constant, 0)
    if oversampling <= 1 or (
        oversampling >= MIN_LOCAL_OVERSAMPLING[A.has_complex_output]
        and not (A.equilibrated.is_ill_conditioned and A.row_balancing)
    ):
        yield _minimize_from_spectral_start
    for _ in range(3 if oversampling > 1 else 0):
        if is_near_constant:
            yield partial(_minimize_from_constant, CONSTANT_PERTURBATION)
        yield partial(_minimize_globally, _start_vamp)
        yield partial(_minimize_globally, _start_projection_reflection)
        yield partial(_minimize_globally, partial(_start_vamp, is_isotropic=True))


def _is_near_constant(problem: PhaseProblem) -> bool:
    """Return whether a constant signal fits much better than an unrelated signal does."""
    A = problem.operator
    data = problem.data
    modulus = data.apply_mask(A.constant_magnitudes)
    norms = np.sqrt(compute_squared_row_norms(modulus) * data.valid_counts)
    cosines = np.vecdot(modulus, data.y) / np.maximum(norms, TINY)
    return bool(np.median(cosines) > MIN_CONSTANT_COSINE)


def _minimize_from_constant(perturbation: float, problem: PhaseProblem) -> Optimization:
    """Start from a constant, as for a transparent sample, plus noise of that relative size."""
    A = problem.operator
    B = A.whitened if A.equilibrated.is_ill_conditioned else A.equilibrated
    shape = len(problem.data), A.shape[1]
    x = np.ones(shape, B.dtype)
    if perturbation:
        x += perturbation * draw_gaussian(problem.rng, shape, B.dtype)
    return minimize_locally(
        problem, B, B.to_search_coordinates(x / compute_rms(A.constant_magnitudes))
    )


def _minimize_from_user_start(problem: PhaseProblem) -> Optimization:
    assert problem.start is not None
    B = problem.operator.equilibrated
    return minimize_locally(problem, B, B.to_search_coordinates(problem.start))


def _minimize_from_spectral_start(problem: PhaseProblem) -> Optimization:
    A = problem.operator
    should_whiten = A.batch_size >= A.shape[1] / 16 or A.equilibrated.is_ill_conditioned
    B = A.whitened if should_whiten else A.equilibrated
    # A random vector has correlation 1 / √n with x, which grows geometrically: O(log n) steps.
    c = compute_spectral_start(B, problem.data, problem.rng, 7 + round(np.log(A.shape[1])))
    return minimize_locally(problem, B, c, 200)


def _minimize_globally(method: GlobalMethod, problem: PhaseProblem) -> Optimization:
    """Run `method` from several starts per signal, and minimise locally from the best one."""
    balanced, scales = problem.balance_measurements()
    signal_count = len(balanced.data)
    multiplications = signal_count * np.prod(balanced.operator.shape)
    start_count = int(np.clip(MAX_BATCH_MULTIPLICATIONS // multiplications, 1, MAX_START_COUNT))
    shape = signal_count, start_count
    repeated_data = balanced.data[np.repeat(np.arange(signal_count), start_count)]

    def select_best(candidate: Candidate) -> Candidate:
        best_starts = candidate.residual_rms.reshape(shape).argmin(1)
        rows = best_starts + start_count * np.arange(signal_count)
        return Candidate(candidate.x[rows] * scales, candidate.residual_rms[rows])

    def should_stop(candidate: Candidate, is_converged: Array) -> bool:
        is_solved = (candidate.residual_rms < LINEAR_REGIME_RMS).reshape(shape).any(1)
        return bool((is_solved | is_converged.reshape(shape).all(1)).all())

    optimization = method(balanced.operator.whitened, repeated_data, problem.rng, should_stop)
    best = yield from map_candidates(optimization, select_best)
    B = problem.operator.whitened
    return (yield from minimize_locally(problem, B, B.to_search_coordinates(best.x)))


def _start_vamp(
    B: PreconditionedOperator,
    data: MagnitudeData,
    rng: np.random.Generator,
    should_stop: StopCondition,
    is_isotropic: bool = False,
) -> Optimization:
    # The first message assumes a correlation of 0.3, which leaves a variance of 1 − 0.3².
    c = compute_spectral_start(B, data, rng, 20)
    variance = np.full((len(c), 1), 0.91, np.float32)
    prior = GaussianPrior(B, c, is_isotropic)
    return run_vamp(B, data, prior, 0.3 * B.forward(c), variance, 1000, should_stop)


def _start_projection_reflection(
    B: PreconditionedOperator,
    data: MagnitudeData,
    rng: np.random.Generator,
    should_stop: StopCondition,
) -> Optimization:
    m, n = B.shape
    c = draw_gaussian(rng, (len(data), n), B.dtype) * (m / n) ** 0.5
    return run_projection_reflection(B, data, c, 600, should_stop)
