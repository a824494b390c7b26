"""Compressed sensing: a sparse signal from linear measurements, and error correction."""

from altmin.solvers.sparse.error_correction import correct_errors
from altmin.solvers.sparse.result import CorrectionResult, SparseResult
from altmin.solvers.sparse.solver import sparse_recovery

__all__ = ["CorrectionResult", "SparseResult", "correct_errors", "sparse_recovery"]
