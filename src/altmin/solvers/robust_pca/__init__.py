"""Robust PCA: a low-rank matrix plus sparse outliers."""

from altmin.solvers.robust_pca.solver import robust_pca

__all__ = ["robust_pca"]
