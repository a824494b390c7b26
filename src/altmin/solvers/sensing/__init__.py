"""Matrix sensing: a low-rank matrix from linear measurements."""

from altmin.solvers.sensing.solver import matrix_sensing

__all__ = ["matrix_sensing"]
