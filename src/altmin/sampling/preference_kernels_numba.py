"""Numba forms of `preference_kernels`. The last array arguments are the outputs."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from altmin.backends import simd as v
from altmin.backends.compilation import compile_kernel
from altmin.core.arrays import Array
from altmin.sampling.kernels_numba import PREFETCH_DISTANCE

# The items in a tile, whose scores fill eight wide SIMD registers.
TILE_SIZE = 128
# The queries in a batch: one for each bit of a word in `exclusion_bits`.
QUERY_BATCH_SIZE = 64
_TILE_LANES = (0,) * TILE_SIZE


@compile_kernel
def solve_preference_rows(
    lanes: Any, indptr: Array, indices: Array, values: Array, confidence: Any,
    B: Array, gram_diagonal: Array, ridge: Array, start: Array, steps: int,
    mean: Array, variance: Array, squared_residuals: Array,
) -> None:  # fmt: skip
    """Solve for the first ``len(start)`` rows. Row 1 of `gram_diagonal` holds ones."""
    end = len(indices) - 1
    tiny = np.float32(1e-30)
    one = values.dtype.type(1)
    squared_norms = v.load(gram_diagonal, 0, lanes)
    ones = v.load(gram_diagonal, 1, lanes)
    for i in range(len(start)):
        x = v.load(start, i, lanes)
        diagonal = hessian_diagonal = v.add(squared_norms, v.scale_vector(ridge[i], ones))
        rhs = v.subtract(v.zeros(B, lanes), v.multiply(diagonal, x))
        squared_residual = v.dot(x, v.multiply(squared_norms, x))
        for e in range(np.uint32(indptr[i]), np.uint32(indptr[i + 1])):
            v.prefetch(B, indices[min(int(e) + PREFETCH_DISTANCE, end)], lanes)
            b = v.load(B, np.uint32(indices[e]), lanes)
            w = confidence * values[e]
            score = v.dot(b, x)
            coefficient = one + w * (one - score)
            rhs = v.add(rhs, v.scale_vector(coefficient, b))
            squared_residual = squared_residual + coefficient * (one - score) - score
            hessian_diagonal = v.add(hessian_diagonal, v.multiply(v.scale_vector(w, b), b))
        inverse_diagonal = v.divide(ones, hessian_diagonal)
        direction = v.multiply(inverse_diagonal, rhs)
        rho = v.dot(direction, rhs)
        for _ in range(steps):
            product = v.multiply(diagonal, direction)
            for e in range(np.uint32(indptr[i]), np.uint32(indptr[i + 1])):
                b = v.load(B, np.uint32(indices[e]), lanes)
                product = v.add(
                    product, v.scale_vector(confidence * values[e] * v.dot(b, direction), b)
                )
            step_size = rho / max(v.dot(direction, product), tiny)
            x = v.add(x, v.scale_vector(step_size, direction))
            rhs = v.subtract(rhs, v.scale_vector(step_size, product))
            preconditioned = v.multiply(inverse_diagonal, rhs)
            previous_rho = max(rho, tiny)
            rho = v.dot(preconditioned, rhs)
            direction = v.add(preconditioned, v.scale_vector(rho / previous_rho, direction))
        v.store(mean, i, x)
        v.store(variance, i, inverse_diagonal)
        squared_residuals[i] = squared_residual


@v.intrinsic
def any_exceeds(_: Any, vector: Any, threshold: Any) -> Any:
    """Return whether any lane of the real `vector` exceeds `threshold`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        first_lane = builder.insert_element(vector.llvm(ir.Undefined), args[1], ir.IntType(32)(0))
        thresholds = builder.shuffle_vector(
            first_lane, first_lane, ir.VectorType(ir.IntType(32), vector.count)(None)
        )
        bits = builder.bitcast(
            builder.fcmp_ordered(">", args[0], thresholds), ir.IntType(vector.count)
        )
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector, vector.real), generate_code


@compile_kernel
def select_top_items(
    queries: Array, query_norms: Array, indptr: Array, excluded: Array,
    tiles: Array, tile_norms: Array, exclusion_bits: Array, work: Array,
    top_items: Array, scores: Array,
) -> None:  # fmt: skip
    """Collect each query's top items in a min-heap: its row of `scores`, initially very low.

    `tiles` holds the transposed items in order of descending norm, and `tile_norms` the largest
    norm in each tile. A tile is skipped if the Cauchy-Schwarz bound is at most the heap's minimum.
    `indptr` and `excluded` list each query's excluded items. `exclusion_bits` has a zero per item.
    """
    rank = queries.shape[1]
    count = scores.shape[1]
    for first in range(0, len(queries), QUERY_BATCH_SIZE):
        last = min(first + QUERY_BATCH_SIZE, len(queries))
        for i in range(first, last):
            for e in range(indptr[i], indptr[i + 1]):
                exclusion_bits[excluded[e]] |= 1 << (i - first)
        for tile in range(len(tile_norms)):
            for i in range(first, last):
                min_score = scores[i, 0]
                if query_norms[i] * tile_norms[tile] <= min_score:
                    continue
                tile_scores = v.zeros(tiles, _TILE_LANES)
                for k in range(rank):
                    row = v.load(tiles, tile * rank + k, _TILE_LANES)
                    tile_scores = v.add(tile_scores, v.scale_vector(queries[i, k], row))
                if not any_exceeds(tile_scores, min_score):
                    continue
                v.store(work, 0, tile_scores)
                for lane in range(min(TILE_SIZE, len(exclusion_bits) - tile * TILE_SIZE)):
                    score = work[0, lane]
                    item = tile * TILE_SIZE + lane
                    if score <= min_score or exclusion_bits[item] >> (i - first) & 1:
                        continue
                    parent, child = 0, 1
                    while child < count:
                        child += scores[i, min(child + 1, count - 1)] < scores[i, child]
                        if scores[i, child] >= score:
                            break
                        scores[i, parent], top_items[i, parent] = (
                            scores[i, child],
                            top_items[i, child],
                        )
                        parent, child = child, 2 * child + 1
                    scores[i, parent], top_items[i, parent] = score, item
                    min_score = scores[i, 0]
        for e in range(indptr[first], indptr[last]):
            exclusion_bits[excluded[e]] = 0
