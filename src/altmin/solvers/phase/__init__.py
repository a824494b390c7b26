"""Phase retrieval: a signal from the magnitudes of its measurements."""

from altmin.solvers.phase.solver import phase_retrieval

__all__ = ["phase_retrieval"]
