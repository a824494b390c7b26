"""Matrix completion."""

from altmin.solvers.completion.solver import matrix_completion

__all__ = ["matrix_completion"]
