"""Principal component analysis."""

from altmin.solvers.pca.solver import pca

__all__ = ["pca"]
