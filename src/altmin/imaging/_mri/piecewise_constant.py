"""Refinement of a piecewise-constant image to working precision.

Segment the image at its edges, and solve ``min ‖y − A L c‖`` for the value c of each region, where
L maps regions to pixels.
"""

import numpy as np

from altmin.core.arrays import Array, draw_gaussian
from altmin.core.result import get_working_precision
from altmin.denoisers.tv_kernels import compute_gradient
from altmin.imaging._mri.problem import MRIProblem
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.operators.kspace import GridSamples

# The refinement is tried only if the denoiser's level fell to this fraction of the peak intensity.
MAX_RELATIVE_LEVEL = 1e-3
# A difference between adjacent pixels above this multiple of the level is an edge.
EDGE_THRESHOLD = 10
# The oversampling that the least-squares problem must have.
MIN_SAMPLES_PER_REGION = 4
# The iteration limit of each conjugate-gradient solve.
MAX_CG_ITERATIONS = 300


def fit_regions(
    problem: MRIProblem, images: Array, level: float, peak: float
) -> tuple[Array, float, int] | None:
    """Return (image, residual norm, region count) if the fit is exact and unique, else None."""
    samples = problem.samples
    if level > MAX_RELATIVE_LEVEL * peak or len(images) > 1 or not samples.is_cartesian:
        return None
    labels = _label_regions(np.abs(compute_gradient(images[0])) <= EDGE_THRESHOLD * level)
    sizes = np.bincount(labels)
    if MIN_SAMPLES_PER_REGION * len(sizes) > len(samples.frames):
        return None
    sampling = GridSamples(problem.shape, samples.frames, samples.points)
    maps = np.ones((1, 1, 1, 1)) if problem.maps is None else problem.maps[:, None]

    def forward(values: Array) -> Array:
        return sampling.forward(maps * values[labels].reshape(problem.shape))

    def adjoint(measured: Array) -> Array:
        image = problem.apply_constraint((maps.conj() * sampling.adjoint(measured)).sum(0))
        sums = np.zeros(len(sizes), image.dtype)
        np.add.at(sums, labels, image.reshape(-1))
        return sums

    def solve(measured: Array, tol: float) -> Array:
        return solve_cg(
            lambda v: adjoint(forward(v)),
            adjoint(measured),
            tol=tol,
            max_iter=MAX_CG_ITERATIONS,
            precondition=lambda v: v / sizes,
        )

    measured = samples.values.astype(complex)
    values = solve(measured, 1e-14)
    residual_norm = float(np.linalg.norm(forward(values) - measured))
    if residual_norm > get_working_precision(np.float32) * problem.norm:
        return None
    # Uniqueness test: a random probe is recovered only if A L has no null space. Without the centre
    # of k-space, for example, the constant image is in the null space.
    probe = draw_gaussian(problem.rng, sizes.shape, values.dtype)
    if np.abs(solve(forward(probe), 1e-9) - probe).max() > 1e-5:
        return None
    return values[labels].reshape(problem.shape), residual_norm, len(sizes)


def _label_regions(is_joined: Array) -> Array:
    """Label the connected components of `is_joined`, (2, y, x): the links down and to the right."""
    from scipy.sparse import coo_array, csgraph

    pixels = np.arange(is_joined[0].size).reshape(is_joined.shape[1:])
    ends = np.stack([pixels, pixels])[is_joined], (compute_gradient(pixels) + pixels)[is_joined]
    adjacency = coo_array((np.ones(len(ends[0]), bool), ends), shape=(pixels.size, pixels.size))
    return csgraph.connected_components(adjacency, directed=False)[1]
