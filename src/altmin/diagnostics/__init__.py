"""Properties of measurement matrices, signals and graphs that determine whether recovery works."""

from altmin.diagnostics.coherence import Bounds, mutual_coherence, spark, welch_bound
from altmin.diagnostics.graphs import degree_bounds, detection_threshold
from altmin.diagnostics.isometry import (
    recovery_conditions,
    restricted_isometry,
    restricted_orthogonality,
)
from altmin.diagnostics.perturbation import davis_kahan_bound, effective_rank, wedin_bound
from altmin.diagnostics.signals import compressibility, condition_number, incoherence

__all__ = [
    "Bounds",
    "compressibility",
    "condition_number",
    "davis_kahan_bound",
    "degree_bounds",
    "detection_threshold",
    "effective_rank",
    "incoherence",
    "mutual_coherence",
    "recovery_conditions",
    "restricted_isometry",
    "restricted_orthogonality",
    "spark",
    "wedin_bound",
    "welch_bound",
]
