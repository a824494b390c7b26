"""Ranking: scores for items, from comparisons of pairs."""

from altmin.solvers.ranking.solver import ranking

__all__ = ["ranking"]
