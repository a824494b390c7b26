"""Many outputs from the same features, through coefficients of low rank."""

from altmin.solvers.regression.solver import reduced_rank_regression

__all__ = ["reduced_rank_regression"]
