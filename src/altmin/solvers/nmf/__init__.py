"""Non-negative matrix factorisation."""

from altmin.solvers.nmf.solver import nmf

__all__ = ["nmf"]
