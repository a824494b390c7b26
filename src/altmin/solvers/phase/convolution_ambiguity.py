"""A test of whether an image is a convolution of two others.

Reflecting one factor preserves the Fourier magnitudes. In two or more dimensions, this is the only
ambiguity besides the shift and the twin (Hayes, 1982).
"""

from itertools import islice

import numpy as np

from altmin.core.arrays import Array, abs_squared, draw_gaussian
from altmin.linalg.conjugate_gradient import iterate_cg
from altmin.linalg.orthogonalization import orthonormalize

# With a second factor, a random probe has a null-space component with a norm of about one.
NULL_COMPONENT_TOL = 0.02
# An image is assumed to be reducible if CG does not decide within this many iterations.
MAX_CG_ITER = 5000


def may_be_convolution(image: Array) -> bool:
    """Return False only if the z-transform of `image` is shown to be irreducible."""
    moduli = np.abs(image.squeeze())
    nonzero_indices = np.nonzero(moduli > 1e-7 * moduli.max())
    image = image.squeeze()[
        tuple(slice(indices.min(), indices.max() + 1) for indices in nonzero_indices)
    ].squeeze()
    if image.ndim < 2:
        return image.size > 2
    rng = np.random.default_rng(0)
    # Each factor varies along some axis, and so remains in a random section through that axis.
    for axis in range(0, image.ndim, 2):
        section = np.moveaxis(image, (axis, (axis + 1) % image.ndim), (0, 1))
        while section.ndim > 2:
            section = section @ np.exp(2j * np.pi * rng.random() * np.arange(section.shape[-1]))
        if _has_factors(section.astype(complex), rng):
            return True
    return False


def _has_factors(f: Array, rng: np.random.Generator) -> bool:
    """Test the polynomial with coefficients `f` for reducibility (Ruppert, 1999; Gao, 2003).

    Each irreducible factor gives one pair (g, h), no larger than f, for which the field
    (g / f, h / f) has zero curl. CG searches for such a pair besides the three trivial ones.
    """
    from scipy.fft import fft2, ifft2, next_fast_len

    row_count, column_count = f.shape
    padded_shape = [next_fast_len(2 * length - 1) for length in f.shape]
    u, v = (np.indices(f.shape).T - np.subtract(f.shape, 1) / 2).T / max(f.shape)
    terms = fft2([f, -v * f, u * f], padded_shape)
    terms /= np.sqrt(abs_squared(terms).sum(0)) + 1e-12 * np.abs(terms).max()

    def apply_gram(pair: Array) -> Array:
        g, h = pair
        curl = (terms * fft2([v * g - u * h, g, h], padded_shape)).sum(0)
        cross_term, g, h = ifft2(terms.conj() * curl)[:, :row_count, :column_count]
        return np.array([g + v * cross_term, h - u * cross_term])

    trivial_solutions = orthonormalize(
        np.reshape([[f, 0 * f], [0 * f, f], [u * f, v * f]], (3, -1)).T
    )
    probe = draw_gaussian(rng, (2 * f.size,), complex)
    probe = (probe - trivial_solutions @ (trivial_solutions.conj().T @ probe)).reshape(
        2, row_count, column_count
    )
    for projection, relative_residual in islice(
        iterate_cg(apply_gram, apply_gram(probe)), MAX_CG_ITER
    ):
        if np.linalg.norm(probe - projection) < NULL_COMPONENT_TOL:
            return False
        if relative_residual < 1e-9:
            break
    return True
