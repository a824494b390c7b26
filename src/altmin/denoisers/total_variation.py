"""Total-variation denoising by projected gradient steps on the dual (Chambolle, 2005).

For an image f, minimise ``‖x − f‖² / 2 + λ Σ ‖(D x)ᵢ‖``, where D takes periodic forward
differences and the sum is over pixels. The solution is ``x = f − Dᴴ p``, and each step is

    p ← P(p + D (f − Dᴴ p) / 8)

where P projects each pixel's vector onto the ball of radius λ, and 8 bounds ``‖D‖²``.
"""

from dataclasses import dataclass

from altmin.core.arrays import Array
from altmin.denoisers.tv_kernels import (
    compute_gradient,
    compute_gradient_adjoint,
    project_onto_ball,
)

# The dual variable persists between calls, so the outer iteration supplies the remaining steps.
STEPS_PER_CALL = 3


@dataclass(eq=False)
class TotalVariationDenoiser:
    """A denoiser for a slowly changing sequence of images, warm-started from its previous call.

    Parameters
    ----------
    dual
        The initial p, usually zeros, of shape (2, *image.shape).
    weight
        λ divided by the `level` of a call.
    """

    dual: Array
    weight: float

    def __call__(self, image: Array, level: float) -> Array:
        """Update the dual variable for `image`, and return the denoised image."""
        for _ in range(STEPS_PER_CALL):
            ascent_step = compute_gradient(image - compute_gradient_adjoint(self.dual)) / 8
            self.dual = project_onto_ball(self.dual + ascent_step, self.weight * level)
        return image - compute_gradient_adjoint(self.dual)
