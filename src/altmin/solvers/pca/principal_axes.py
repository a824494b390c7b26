"""The leading singular vectors of the centred matrix M, and the number that exceed the noise.

The objective is ``max ‖M V‖²`` over orthonormal V. Block Lanczos keeps an orthonormal basis B,
takes V from the eigenvectors of ``B' M'M B`` (Rayleigh-Ritz), and appends the residuals
``M'M V − V Λ`` to B. The rank is selected against the Marchenko-Pastur edge (Johnstone, 2001).

A state's `estimate` has the scores on the left and orthonormal directions on the right. Its
`residual` is the largest ``‖M'M v − λ v‖ / λ``, and `learned` is the `SingularSpectrum`.
"""

from collections.abc import Iterator
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np

from altmin.core.arrays import Array, draw_gaussian, get_float_info
from altmin.core.driver import State
from altmin.core.lowrank import LowRank
from altmin.core.result import get_working_precision
from altmin.linalg.lanczos import iterate_lanczos
from altmin.linalg.orthogonalization import orthonormalize, orthonormalize_against
from altmin.solvers.pca.problem import PCAProblem

# The initial block width if `rank` is not specified.
INITIAL_BLOCK_WIDTH = 16
# The block has this many more vectors than the rank.
OVERSAMPLING = 4
# The basis is restarted when it holds this many blocks.
MAX_KRYLOV_BLOCKS = 6
# The maximum number of Lanczos steps on the Gram matrix.
MAX_GRAM_STEPS = 24
# The limit on an automatic rank without the Gram matrix, where each component costs more passes.
MAX_SELECTED_RANK = 100
# The largest Gram matrix that is decomposed in full, and the largest that is formed.
MAX_EIGH_SIZE = 300
MAX_GRAM_SIZE = 3000
# The default tolerance, as a multiple of the relative norm that the components leave unexplained.
DEFAULT_RELATIVE_TOL = 6e-7


class SingularSpectrum(NamedTuple):
    """The leading singular values of a matrix of this shape, and the energy of all the others."""

    values: Array
    remaining_energy: float
    shape: tuple[int, int]

    def compute_tail_energies(self) -> Array:
        """Return the energy after the first k values, for k from 0."""
        energies = np.zeros(len(self.values) + 1)
        energies[:-1] = (self.values[::-1].astype(float) ** 2).cumsum()[::-1]
        return energies + self.remaining_energy

    def estimate_noise(self, rank: Any) -> Any:
        """Return the noise standard deviation, assuming that all values after `rank` are noise."""
        residual_dof = np.maximum(self.shape[0] - rank, 1) * np.maximum(self.shape[1] - rank, 1)
        return np.sqrt(self.compute_tail_energies()[rank] / residual_dof)

    def find_exact_rank(self) -> int | None:
        """Return the lowest rank that reproduces the matrix to working precision, or None."""
        tail_energies = self.compute_tail_energies()
        is_negligible = (
            tail_energies <= (get_working_precision(self.values.dtype) / 2) ** 2 * tail_energies[0]
        )
        return int(is_negligible.argmax()) if is_negligible.any() else None

    def estimate_signal_rank(self) -> int:
        """Return the number of values up to the last that exceeds the noise after it.

        The largest singular value of noise is at the edge of the Marchenko-Pastur law, with
        Tracy-Widom fluctuations (Johnstone, 2001).
        """
        if (exact_rank := self.find_exact_rank()) is not None and exact_rank < min(self.shape):
            if exact_rank <= 0.75 * min(self.shape):
                return exact_rank
            # A few constant or duplicate rows or columns give zero values even with noise.
            nonzero_spectrum = SingularSpectrum(
                self.values[:exact_rank], 0.0, (max(self.shape), exact_rank)
            )
            return nonzero_spectrum.estimate_signal_rank() or exact_rank
        ranks = np.arange(1, len(self.values) + 1)
        n, q = (np.maximum(dimension - ranks, 0) for dimension in self.shape)
        roots = np.sqrt(n + 1), np.sqrt(q + 1)
        noise_edge = 1.05 * (roots[0] + roots[1]) + 1.5 * (1 / roots[0] + 1 / roots[1]) ** (1 / 3)
        is_significant = self.values > noise_edge * self.estimate_noise(ranks)
        # The second half of the values counts as noise, unless a gap shows where the noise begins.
        has_gap = (self.values > 2 * np.append(self.values[1:], np.inf)) & (
            6.0 * n * q >= np.prod(self.shape)
        )
        is_significant &= has_gap | (2 * ranks <= min(self.shape))
        return int(ranks[is_significant].max(initial=0))


type PCAState = State[LowRank, SingularSpectrum]


def block_lanczos(
    problem: PCAProblem, rank: int | None, tol: float | None = None
) -> Iterator[PCAState]:
    """Run restarted block Lanczos on M'M, from the Gram matrix's eigenvectors if M is dense.

    Single precision forms a large Gram matrix in half the time, and one pass then confirms it.
    """
    dimension = problem.shape[1]
    max_rank = (
        dimension
        if problem.is_dense and dimension <= MAX_GRAM_SIZE
        else min(MAX_SELECTED_RANK, dimension)
    )
    width = min(rank + OVERSAMPLING if rank else INITIAL_BLOCK_WIDTH, dimension)
    block = _compute_initial_block(problem, rank, width)
    space = _RitzSubspace(problem, block)
    width = block.shape[1]
    while True:
        spectrum = space.compute_spectrum(width)
        target_rank = rank or min(spectrum.estimate_signal_rank(), max_rank)
        if width < min(target_rank + OVERSAMPLING, dimension):
            width = min(2 * width, max_rank + OVERSAMPLING, dimension)
            space.extend(draw_gaussian(problem.rng, (dimension, width // 2), problem.dtype))
            width = min(width, space.size)
            continue
        max_residual = space.compute_max_residual(target_rank)
        tail_energies = spectrum.compute_tail_energies()
        # The next Ritz value must also converge, since it could still exceed the noise edge.
        if not rank and spectrum.find_exact_rank() is None and space.size < dimension:
            max_residual = max(
                max_residual, float(space.compute_max_residual(target_rank + 1) > 0.03)
            )
        yield State(
            space.build_estimate(target_rank),
            max_residual,
            learned=spectrum,
            stoppable=max_residual < 1e-3,
        )
        unexplained = (tail_energies[target_rank] / (tail_energies[0] or 1)) ** 0.5
        if (
            max_residual <= (DEFAULT_RELATIVE_TOL * unexplained if tol is None else tol)
            or space.size == dimension
        ):
            return
        space.extend(
            space.residuals,
            restart_size=2 * width if space.size >= MAX_KRYLOV_BLOCKS * width else None,
        )


def subspace_iteration(
    problem: PCAProblem, rank: int, *, oversampling: int = 10
) -> Iterator[PCAState]:
    """Run the block power method with `oversampling` extra vectors.

    After Halko, Martinsson and Tropp (2011).
    """
    width = min(rank + oversampling, problem.shape[1])
    block = _draw_random_block(problem, width)
    while True:
        space = _RitzSubspace(problem, block)
        spectrum = space.compute_spectrum(width)
        yield State(space.build_estimate(rank), space.compute_max_residual(rank), learned=spectrum)
        block = space.normal_products


def compute_restricted_spectrum(problem: PCAProblem, estimate: LowRank) -> SingularSpectrum:
    """Return the spectrum of M restricted to the row space of another method's `estimate`."""
    return _RitzSubspace(problem, estimate.right.conj()).compute_spectrum(estimate.rank)


class _RitzSubspace:
    """An orthonormal basis B, with ``M @ B`` and ``M' @ M @ B``."""

    def __init__(self, problem: PCAProblem, block: Array) -> None:
        self.problem = problem
        self.basis = orthonormalize(block)
        image, self.normal_products = problem.apply_normal(self.basis)
        # The blocks of M @ B are tall, so they are not concatenated.
        self.images = [image]

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    def extend(self, block: Array, restart_size: int | None = None) -> None:
        """Append `block`, after restarting from `restart_size` Ritz vectors if that is given."""
        if restart_size:
            rotation = self.rotation[:, :restart_size]
            self.basis = self.basis @ rotation
            self.normal_products = self.normal_products @ rotation
            self.images = [self._compute_image(rotation)]
        block = orthonormalize_against(self.basis, block[:, : len(block) - self.size])
        image, normal_product = self.problem.apply_normal(block)
        self.basis = np.hstack([self.basis, block])
        self.normal_products = np.hstack([self.normal_products, normal_product])
        self.images.append(image)

    def compute_spectrum(self, width: int) -> SingularSpectrum:
        """Compute the leading `width` Ritz pairs and their residuals; return their spectrum."""
        problem = self.problem
        eps = float(get_float_info(problem.dtype).eps)
        eigenvalues, rotation = np.linalg.eigh(self.basis.conj().T @ self.normal_products)
        if eigenvalues[-width] > eps**0.5 * eigenvalues[-1]:
            values = np.sqrt(eigenvalues[::-1][:width])
            self.rotation = rotation[:, ::-1]
        else:
            # Squaring has lost the small singular values, so decompose M @ B instead.
            _, values, rotation = np.linalg.svd(np.linalg.qr(np.hstack(self.images), "r"))
            self.rotation = rotation.conj().T
        self.values = values[:width]
        rotation = self.rotation[:, :width]
        self.vectors = self.basis @ rotation
        self.residuals = self.normal_products @ rotation - self.vectors * self.values**2
        total_energy = problem.energy
        remaining_energy = (total_energy or 0) - float((self.values.astype(float) ** 2).sum())
        if total_energy is None or remaining_energy < 1e3 * eps * total_energy:
            remaining_energy = (
                problem.estimate_remaining_energy(self.vectors) if width < problem.shape[1] else 0.0
            )
        shape = max(problem.row_dof, 1), problem.X.shape[1]
        return SingularSpectrum(self.values, remaining_energy, shape)

    def compute_max_residual(self, rank: int) -> float:
        """Return the largest relative residual of the first `rank` Ritz pairs, less rounding."""
        problem = self.problem
        values = self.values[:rank]
        # A mean that is subtracted after each product adds rounding errors proportional to it.
        offset = 0 if problem.is_dense else np.linalg.norm(problem.mean / problem.unit)
        matrix_norm = self.values[0] + offset * problem.X.shape[0] ** 0.5
        rounding_error = 30 * get_float_info(problem.dtype).eps * matrix_norm * self.values[0]
        excess = np.linalg.norm(self.residuals[:, :rank], axis=0) - rounding_error
        return float((excess / np.maximum(values**2, rounding_error or 1)).max(initial=0))

    def build_estimate(self, rank: int) -> LowRank:
        return LowRank(self._compute_image(self.rotation[:, :rank]), self.vectors[:, :rank].conj())

    def _compute_image(self, rotation: Array) -> Array:
        """Return ``M @ B @ rotation``."""
        parts = np.split(
            rotation, np.cumsum([image.shape[1] for image in self.images[:-1]], dtype=int)
        )
        return reduce(iadd, map(np.matmul, self.images, parts))


def _draw_random_block(problem: PCAProblem, width: int) -> Array:
    block = draw_gaussian(problem.rng, (problem.shape[1], width), problem.dtype)
    if problem.start is not None:
        start_directions = problem.start.svd()[2][:, :width].conj()
        block[:, : start_directions.shape[1]] = start_directions
    return block


def _compute_initial_block(problem: PCAProblem, rank: int | None, width: int) -> Array:
    """Return rank + `OVERSAMPLING` eigenvectors of the Gram matrix, or else a random block."""
    dimension = problem.shape[1]
    if not problem.is_dense or dimension > MAX_GRAM_SIZE or (problem.start is not None and rank):
        return _draw_random_block(problem, width)
    single_dtype = np.complex64 if problem.dtype.kind == "c" else np.float32
    gram_dtype = problem.dtype if dimension <= 2 * MAX_EIGH_SIZE else single_dtype
    gram = problem.compute_gram(gram_dtype)
    eps = float(get_float_info(gram_dtype).eps)
    total_energy = float(np.trace(gram).real)
    while True:
        if dimension <= MAX_EIGH_SIZE or 16 * width > dimension:
            eigenvalues, vectors = (part[..., ::-1] for part in np.linalg.eigh(gram))
        else:
            eigenvalues, vectors = _compute_gram_eigenpairs(
                problem, gram, width, rank or width // 2, eps
            )
        # Clamp the eigenvalues, so that rounding errors in `gram` are not selected as signal.
        min_eigenvalue = 10 * eps * float(eigenvalues[0])
        values = np.sqrt(np.maximum(eigenvalues, min_eigenvalue))
        remaining_energy = max(
            total_energy - float(eigenvalues.sum()), min_eigenvalue * (dimension - len(values))
        )
        target_rank = (
            rank or SingularSpectrum(values, remaining_energy, problem.shape).estimate_signal_rank()
        )
        if min(target_rank + OVERSAMPLING, dimension) <= len(values):
            return vectors[:, : target_rank + OVERSAMPLING].astype(problem.dtype)
        width *= 3


def _compute_gram_eigenpairs(
    problem: PCAProblem, gram: Array, width: int, target_rank: int, eps: float
) -> tuple[Array, Array]:
    """Return `width` leading eigenpairs of `gram`, the first `target_rank` accurate to `eps`."""
    dimension = len(gram)
    steps = min(MAX_GRAM_STEPS, dimension // (2 * width))
    halves = [gram[:, : dimension // 2], gram[:, dimension // 2 :]]

    def apply_gram(block: Array) -> Array:
        return np.hstack(problem.pool.map(block.conj().T.__matmul__, halves)).conj().T

    spaces = iterate_lanczos(apply_gram, _draw_random_block(problem, width), steps, gram.dtype)
    for step, space in enumerate(spaces, 1):
        if step % 3 == 0 or step == steps:
            eigenvalues, coordinates = (part[..., :width] for part in space.compute_ritz_pairs())
            vectors = space.basis @ coordinates
            residuals = (space.products @ coordinates - vectors * eigenvalues)[:, :target_rank]
            if np.linalg.norm(residuals, axis=0).max() <= max(eps / 5, 1e-14) * eigenvalues[0]:
                break
    return eigenvalues, vectors
