"""Community detection in undirected graphs."""

from altmin.solvers.communities.solver import communities

__all__ = ["communities"]
