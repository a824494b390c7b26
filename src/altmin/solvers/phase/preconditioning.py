"""The measurement matrix in single precision, with equilibrated or orthonormal columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from altmin.backends.devices import Device, to_host
from altmin.backends.threads import ThreadExecutor
from altmin.core.arrays import Array, draw_gaussian
from altmin.core.driver import CallCounter
from altmin.linalg.conjugate_gradient import solve_cg
from altmin.operators.base import Operator
from altmin.operators.matrices import Matrix
from altmin.solvers.phase.magnitudes import to_single_precision

# CG iterations in a least-squares solve with columns that are not orthonormal.
LEAST_SQUARES_MAX_ITER = 8
# Up to this many signals, matrix-vector products beat BLAS's matrix product, which repacks A.
MAX_MATVEC_SIGNALS = 8


@dataclass(eq=False)
class PreconditionedOperator:
    """The operator B with unit-norm columns for which ``A x = B c``.

    The search coordinates are ``c = scales * (x @ right_vectors.conj())``, one row per signal.
    B is stored as row `blocks`, which are distributed over threads and stay in the cache between
    a product and its adjoint.
    """

    blocks: list[Operator]
    scales: Array
    """The column norms of A, or its singular values if there are `right_vectors`."""
    is_real: bool
    """Whether the signals are real."""
    executor: ThreadExecutor
    call_counter: CallCounter
    right_vectors: Array | None = None
    """The right singular vectors of A, which make B orthonormal. None for diagonal scaling."""

    def __post_init__(self) -> None:
        ends = list(accumulate(block.shape[0] for block in self.blocks))
        self._sliced_blocks = list(zip(self.blocks, map(slice, [0, *ends], ends), strict=False))
        self.shape = ends[-1], len(self.scales)
        self.dtype = np.dtype(np.float32 if self.is_real else np.complex64)
        # The real dimension of an entry of B c, divided by that of an entry of c.
        self.real_dimension_ratio = 2 if self.is_real and self.blocks[0].dtype.kind == "c" else 1
        self._inverse_scales = to_single_precision(
            1 / np.where(self.scales > 0, self.scales, np.inf)
        )

    def to_signal_coordinates(self, c: Array) -> Array:
        x = c * self._inverse_scales
        return x if self.right_vectors is None else x @ self.right_vectors.T

    def to_search_coordinates(self, x: Array) -> Array:
        rotated = x if self.right_vectors is None else (x.conj() @ self.right_vectors).conj()
        return to_single_precision(rotated) * self.scales

    def forward(self, c: Array) -> Array:
        self.call_counter.add()
        products = self.executor.map(lambda block: _apply_forward(block, c), self.blocks)
        return products[0] if len(products) == 1 else np.hstack(products)

    def adjoint(self, z: Array) -> Array:
        self.call_counter.add()
        terms = self.executor.map(
            lambda pair: _apply_adjoint(pair[0], z[:, pair[1]]), self._sliced_blocks
        )
        return self._sum_terms(terms)

    def apply_fused[Extra](
        self, c: Array, function: Callable[[Array, slice], tuple[Array, Extra]]
    ) -> tuple[Array, list[Extra]]:
        """Return ``Bᴴ function(B c)``, computed in one pass, and each block's extra output.

        `function` takes a block of ``B c``, which it may overwrite, and that block's slice.
        """

        def process_block(pair: tuple[Operator, slice]) -> tuple[Array, Extra]:
            block, columns = pair
            values, extra = function(_apply_forward(block, c), columns)
            return _apply_adjoint(block, values), extra

        self.call_counter.add()
        outputs = self.executor.map(process_block, self._sliced_blocks)
        return self._sum_terms([term for term, _ in outputs]), [extra for _, extra in outputs]

    def apply_gram(self, c: Array) -> Array:
        """Return ``Bᴴ B c``."""
        return self.apply_fused(c, lambda z, _: (z, None))[0]

    @property
    def is_orthonormal(self) -> bool:
        return self.right_vectors is not None or self._distortion <= 1e-5

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether the singular values vary more than those of a Gaussian matrix."""
        return self._distortion > 1.3 * (self.shape[1] / self.shape[0]) ** 0.5

    @cached_property
    def _distortion(self) -> float:
        """``‖Bᴴ B c − c‖ / ‖c‖`` for a random c."""
        c = draw_gaussian(np.random.default_rng(0), (1, self.shape[1]), self.dtype)
        c = c * (self.scales > 0)
        return float(np.linalg.norm(self.apply_gram(c) - c) / np.linalg.norm(c))

    def solve_least_squares(self, z: Array, start: Array) -> Array:
        """Minimise ``‖B c − z‖``: exactly if B is orthonormal, otherwise by CG from `start`."""
        if self.is_orthonormal:
            return self.adjoint(z)
        rhs = self.apply_fused(start, lambda product, columns: (z[:, columns] - product, None))[0]
        return start + solve_cg(self.apply_gram, rhs, max_iter=LEAST_SQUARES_MAX_ITER)

    def _sum_terms(self, terms: list[Array]) -> Array:
        total = terms[0] if len(terms) == 1 else terms[0] + terms[1]
        for term in terms[2:]:
            total += term
        return np.ascontiguousarray(total.real) if self.is_real else total


class DenseBlock(Operator):
    """A row block of a dense matrix."""

    def __init__(self, matrix: Array) -> None:
        super().__init__(matrix.shape[1], len(matrix), matrix.dtype)
        self.operator = Matrix(matrix)

    def _forward(self, x: Array) -> Array:
        if len(x) > MAX_MATVEC_SIGNALS or x.dtype != self.dtype:
            return self.operator.forward(x)
        return (x[:, None] @ self.operator.matrix.T)[:, 0]

    def _adjoint(self, y: Array) -> Array:
        if len(y) > MAX_MATVEC_SIGNALS or y.dtype != self.dtype:
            return self.operator.adjoint(y)
        return (y.conj()[:, None] @ self.operator.matrix)[:, 0].conj()


class DiffractionBlock(Operator):
    """Coded diffraction through a subset of the masks, with no intermediate copies."""

    def __init__(self, masks: Array) -> None:
        super().__init__(masks.shape[1:], masks.shape, np.complex64)
        self.masks = masks
        self.conjugate_masks = masks.conj()
        self.axes = tuple(range(1 - masks.ndim, 0))

    def _forward(self, x: Array) -> Array:
        from scipy.fft import fftn

        return fftn(x[:, None] * self.masks, axes=self.axes, norm="ortho", overwrite_x=True)

    def _adjoint(self, y: Array) -> Array:
        from scipy.fft import ifftn

        terms = ifftn(y, axes=self.axes, norm="ortho")
        terms *= self.conjugate_masks
        return terms.sum(1) if len(self.masks) > 1 else terms


class DeviceDiffractionBlock(Operator):
    """Coded diffraction whose masks and transforms are on `device`."""

    def __init__(self, masks: Array, device: Device) -> None:
        super().__init__(masks.shape[1:], masks.shape, np.complex64)
        self.device = device
        self.masks = device.put(masks, np.complex64)
        self.axes = tuple(range(2, masks.ndim + 1))

    def _forward(self, x: Array) -> Array:
        modulated = self.device.put(x[:, None], np.complex64) * self.masks
        return to_host(self.device.xp.fft.fftn(modulated, axes=self.axes, norm="ortho"))

    def _adjoint(self, y: Array) -> Array:
        xp = self.device.xp
        terms = xp.fft.ifftn(self.device.put(y, np.complex64), axes=self.axes, norm="ortho")
        return to_host(xp.sum(terms * xp.conj(self.masks), axis=1))


def _apply_forward(block: Operator, c: Array) -> Array:
    product = block.forward(c.reshape(len(c), *block.in_shape))
    return to_single_precision(product).reshape(len(c), -1)


def _apply_adjoint(block: Operator, z: Array) -> Array:
    product = block.adjoint(z.reshape(len(z), *block.out_shape))
    return to_single_precision(product).reshape(len(z), -1)
