"""Published methods for the plain Bradley-Terry model. A tie counts as half a win each way."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.solvers.ranking.problem import RankingProblem, WinCounts


def zermelo(problem: RankingProblem, rank: int | None = None) -> Iterator[State[Array, None]]:
    """Maximum likelihood by minorisation (Zermelo, 1929; Hunter, 2004)."""
    wins, strengths = _initialize_strengths(problem)
    won = wins.sum_by_item(wins.counts)[0]
    while True:
        rates = wins.counts / (strengths[wins.winners] + strengths[wins.losers])
        previous = strengths
        strengths = won / np.add(*wins.sum_by_item(rates))
        yield _build_state(problem, strengths, previous)


def rank_centrality(
    problem: RankingProblem, rank: int | None = None
) -> Iterator[State[Array, None]]:
    """The stationary distribution of a loser-to-winner walk (Negahban, Oh and Shah, 2012)."""
    wins, strengths = _initialize_strengths(problem)
    win_matrix = wins.build_matrix(wins.counts).copy()
    win_matrix.sum_duplicates()
    match_counts = win_matrix + win_matrix.T
    transitions = win_matrix.multiply(match_counts.power(-1)) / np.diff(match_counts.indptr).max()
    self_transitions = 1 - transitions.sum(axis=0)
    while True:
        previous = strengths
        strengths = transitions @ strengths + self_transitions * strengths
        yield _build_state(problem, strengths, previous)


def _initialize_strengths(problem: RankingProblem) -> tuple[WinCounts, Array]:
    """Check that the win graph is strongly connected, and return the initial strengths."""
    wins = problem.wins
    win_matrix = wins.build_matrix(wins.counts)
    component_count = sp.csgraph.connected_components(win_matrix, connection="strong")[0]
    if wins.venues is not None or component_count > 1:
        raise InputError(
            "This method does not support `home`, and requires a chain of wins from every item to "
            "every other. method='auto' has neither restriction."
        )
    return wins, np.ones(wins.size) if problem.start is None else np.exp(problem.start)


def _build_state(problem: RankingProblem, strengths: Array, previous: Array) -> State[Array, None]:
    problem.call_counter.add()
    scores = np.log(strengths)
    change = float(np.std(scores - np.log(previous)))
    return State(scores - scores.mean(), change, stoppable=False, is_best=True)
