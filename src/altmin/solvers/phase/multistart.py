"""The default method: multi-start minimisation of ``‖|A x| − y‖²``.

Each block of signals runs a sequence of attempts (`dense_attempts`, `sparse_attempts` or
`fourier_attempts`) until `search` confirms a candidate. Noisy intensities are then refitted by
maximum likelihood under the noise model that `noise` estimates.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from altmin.core.arrays import Array, iter_slices
from altmin.core.driver import State
from altmin.solvers.phase.dense_attempts import generate_dense_attempts
from altmin.solvers.phase.fourier_attempts import generate_fourier_attempts, is_noiseless
from altmin.solvers.phase.local_optimization import Candidate, minimize_on_nonzeros
from altmin.solvers.phase.noise import apply_noise_model
from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.search import BlockSearch
from altmin.solvers.phase.sparse_attempts import generate_sparse_attempts

# The target number of measurements in a block of signals.
BLOCK_ENTRIES = 1 << 15
# The smallest block for an explicit matrix, which keeps its matrix products efficient.
MIN_BLOCK_SIGNALS = 48

type BatchState = State[list[Array], None]
"""The estimate is a list of row blocks, so that an iteration copies none of them."""


class MultiStartSearch:
    """One `BlockSearch` for each block of a batch. Iteration runs them concurrently."""

    def __init__(self, problem: PhaseProblem) -> None:
        self.problem = problem
        slices = iter_slices(len(problem.data), _choose_block_size(problem))
        self.blocks = [BlockSearch(problem[rows]) for rows in slices]
        self.is_finished = False

    def __iter__(self) -> Iterator[BatchState]:
        executor = self.problem.operator.executor
        pending = iter(enumerate(self.blocks))
        initial = [block.reported for block in self.blocks]
        signals = [candidate.x for candidate in initial]
        squared_norms = [candidate.residual_rms @ candidate.residual_rms for candidate in initial]
        running: dict[int, Iterator[Candidate]] = {}
        while True:
            while len(running) < executor.workers and (entry := next(pending, None)):
                running[entry[0]] = _solve_block(entry[1])
            if not running:
                break
            candidates = executor.map(lambda steps: next(steps, None), list(running.values()))
            for index, candidate in zip(list(running), candidates, strict=True):
                if candidate is None:
                    del running[index]
                    candidate = Candidate(self.blocks[index].x, self.blocks[index].residual_rms)
                signals[index] = candidate.x
                squared_norms[index] = candidate.residual_rms @ candidate.residual_rms
            self.is_finished = not running and signals[-1] is self.blocks[-1].x
            yield State(signals.copy(), sum(squared_norms) ** 0.5, stoppable=False, is_best=True)


def _choose_block_size(problem: PhaseProblem) -> int:
    if problem.sparsity or problem.nonnegative or problem.is_fourier:
        return 1
    A = problem.operator
    target = max(BLOCK_ENTRIES // A.shape[0], 1 if A.matrix is None else MIN_BLOCK_SIGNALS)
    signal_count = len(problem.data)
    return -(-signal_count // max(round(signal_count / target), 1))


def _solve_block(search: BlockSearch) -> Iterator[Candidate]:
    problem = search.problem
    if problem.is_fourier:
        yield from search.run_attempts(generate_fourier_attempts(problem), is_noiseless(problem))
    elif problem.sparsity:
        yield from search.run_attempts(generate_sparse_attempts(problem))
    else:
        yield from search.run_attempts(generate_dense_attempts(problem))
    noisy_rows = np.flatnonzero(search.residual_rms > problem.precision)
    if problem.data.intensities is None or not len(noisy_rows):
        return
    for _ in range(2):
        subproblem = problem[noisy_rows]
        x = search.x[noisy_rows]
        data = apply_noise_model(subproblem, subproblem.operator.forward(x))
        subproblem = replace(subproblem, data=data)
        refit = yield from search.report_progress(noisy_rows, minimize_on_nonzeros(subproblem, x))
        search.x[noisy_rows] = refit.x
        search.residual_rms[noisy_rows] = refit.residual_rms
