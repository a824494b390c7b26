"""Split a batch of signals into blocks, and run one method on all blocks in lockstep."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, iter_slices
from altmin.core.context import Method, SolveContext
from altmin.core.driver import RunOutcome, State
from altmin.metrics import relative_error
from altmin.solvers.sparse.assessment import RecoveredSignals, SignalChangeTest, assess_block
from altmin.solvers.sparse.dictionary import DenseDictionary
from altmin.solvers.sparse.problem import SparseProblem, SparseState

# The target number of measurements and coefficients in one block.
BLOCK_ENTRIES = 1 << 19
# The lower bound on the block size limit of a dense dictionary, in signals.
MIN_DENSE_BLOCK_SIZE = 32
# The default method terminates by itself, so its `max_iter` is effectively unlimited.
CASCADE_MAX_ITER = 1_000_000

type BatchRun = RunOutcome[list[SparseState], None]


@dataclass
class _DrivenBatch:
    """The driver's view of a batch. Each signal has norm 1 or 0, so residuals are relative."""

    problem: SparseProblem
    norm: float = 1.0

    @property
    def call_count(self) -> int:
        return self.problem.A.call_counter.count // len(self.problem.y)


def solve_batch(
    problem: SparseProblem,
    context: SolveContext,
    to_user_units: Callable[[Array], Array],
    changes_signal: SignalChangeTest | None = None,
) -> tuple[RecoveredSignals, BatchRun]:
    """Run the method of `context` on every block, and apply `assess_block` to the final states.

    `to_user_units` converts the x of all signals for the callback and the history.
    """
    blocks = _split_blocks(problem)
    method = context.algorithm
    max_iter = context.options.max_iter or (None if method else CASCADE_MAX_ITER)
    with context.open_executor() as executor:
        run = context.run_fit(
            _iterate_in_lockstep([_start_method(block, method) for block in blocks], executor),
            _DrivenBatch(problem),
            problem.y.dtype,
            to_user_units=lambda states: to_user_units(
                np.concatenate([state.estimate for state in states])
            ),
            compute_error=relative_error,
            label="Recovering",
            max_iter=max_iter,
        )
        # The comparison is a full run of the default method, so an interrupt skips it.
        compare_with_default = method is not None and not run.interrupted
        final_states = run.state.estimate
        block_signals = executor.map(
            lambda index: assess_block(
                blocks[index], final_states[index], compare_with_default, changes_signal
            ),
            list(range(len(blocks))),
        )
    return RecoveredSignals(*map(np.concatenate, zip(*block_signals, strict=True))), run


def _split_blocks(problem: SparseProblem) -> list[SparseProblem]:
    signal_count = len(problem.y)
    max_block_size = max(BLOCK_ENTRIES // sum(problem.A.shape), 1)
    if isinstance(problem.A, DenseDictionary):
        max_block_size = max(max_block_size, MIN_DENSE_BLOCK_SIZE)
    block_count = math.ceil(signal_count / max_block_size)
    block_size = math.ceil(signal_count / block_count)
    return [problem.select_signals(rows) for rows in iter_slices(signal_count, block_size)]


def _start_method(block: SparseProblem, method: Method | None) -> Iterator[SparseState]:
    if not block.y.any() or block.A.is_zero_column.all():
        return iter([State(block.zeros(), np.linalg.norm(block.y, axis=1))])
    return (method or block.default_method)(block)


def _iterate_in_lockstep(
    iterators: list[Iterator[SparseState]], executor: ThreadExecutor
) -> Iterator[State[list[SparseState], None]]:
    """Advance all blocks. Each state has the largest of their residuals and the sum of losses."""
    latest_states: dict[int, SparseState] = {}
    active_indices = list(range(len(iterators)))
    while True:
        results = executor.map(lambda index: next(iterators[index], None), active_indices)
        new_states = {
            index: state
            for index, state in zip(active_indices, results, strict=True)
            if state is not None
        }
        latest_states |= new_states
        if not new_states or len(latest_states) < len(iterators):
            return
        active_indices = list(new_states)
        states = list(latest_states.values())
        residual_norms = [_compute_max_residual_norm(state) for state in states]
        losses = [
            norm if state.loss is None else state.loss
            for norm, state in zip(residual_norms, states, strict=True)
        ]
        stoppable = all(state.stoppable for state in new_states.values())
        yield State(states, max(residual_norms), stoppable, sum(losses))


def _compute_max_residual_norm(state: SparseState) -> float:
    residuals = np.reshape(state.residual, (len(state.estimate), -1))
    return float(np.linalg.norm(residuals, axis=1).max())
