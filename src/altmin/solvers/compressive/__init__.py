"""Compressive PCA and low-rank phase retrieval: each signal has its own measurement matrix."""

from altmin.solvers.compressive.result import CompressiveResult
from altmin.solvers.compressive.solver import compressive_pca, low_rank_phase_retrieval

__all__ = ["CompressiveResult", "compressive_pca", "low_rank_phase_retrieval"]
