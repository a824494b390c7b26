"""Detection of measurements that are copies of others, noise included."""

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.solvers.sensing.problem import MatrixSensingProblem

# Two A[i] are equal if their measurements of a random matrix agree to this fraction of the RMS.
PROBE_TOL = 1e-5
# Quantised values also tie by chance. Ties count as copies only if this fraction have equal A[i].
MIN_COPY_FRACTION = 0.9


def find_copied_measurements(problem: MatrixSensingProblem) -> Array:
    """Return a mask of the nonzero measurements whose y[i] and A[i] repeat an earlier one's.

    A copy adds no information, but would count as independent evidence that its noise is signal.
    """
    probe = problem.probe_measurements
    indices = np.flatnonzero(problem.observed_mask & (problem.y != 0))
    order = indices[np.argsort(problem.y[indices], kind="stable")]
    is_tie = np.diff(problem.y[order]) == 0
    is_copy = is_tie & (np.abs(np.diff(probe[order])) <= PROBE_TOL * compute_rms(probe))
    copy_mask = np.zeros(len(problem.y), bool)
    if is_copy.sum() >= MIN_COPY_FRACTION * is_tie.sum():
        copy_mask[order[1:][is_copy]] = True
    return copy_mask
