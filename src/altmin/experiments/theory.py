"""Degrees-of-freedom bounds and published sample complexities of the registered problems.

In the formulas, a matrix is q × n of rank r and condition number κ, and d = n + q. A signal has n
entries, of which s are not zero. ε is the target error.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf, log
from typing import Any, NamedTuple

import numpy as np

from altmin.core.errors import InputError
from altmin.core.validation import check_rank
from altmin.experiments.instances import count_parameters, count_weighted_pairs

JAIN = "Jain, Netrapalli and Sanghavi, 2013"
DHILLON = "Jain and Dhillon, 2013"
NAYER = "Nayer and Vaswani, 2021"
# The approximate values that a solver stores per sampled entry, edge or comparison.
VALUES_PER_RECORD = 10


class Order(NamedTuple):
    """A published sample complexity, with its unknown constant taken as 1."""

    method: str
    formula: str
    measurements: float
    source: str


@dataclass(frozen=True)
class Theory:
    """The bounds on a problem's measurement count, and the memory of one instance."""

    unit: str
    """What `measurements` counts."""
    limit: float
    """The lower bound: no method recovers the truth from fewer measurements."""
    initial_measurements: float
    """The initial count of a search without noise."""
    values_per_measurement: float
    """The values that an instance stores per measurement, in addition to `fixed_values`."""
    orders: tuple[Order, ...] = ()
    max_measurements: float = inf
    """The number of distinct measurements that exist."""
    fixed_values: float = 0


def _analyze_completion(
    shape: Any, rank: int, condition: float, min_count: int, **_: Any
) -> Theory:
    r = rank
    d = sum(shape)
    limit = count_parameters(shape, rank)
    if min_count > min(shape):
        raise InputError(
            f"min_count={min_count} is more than the {min(shape):,} in a row or column."
        )
    base = d * log(d)
    orders = (
        Order("alternation", "r⁷ κ⁶ d log d", r**7 * condition**6 * base, JAIN),
        Order("alternation", "r κ⁸ d log d", r * condition**8 * base, "Keshavan, 2012"),
        Order("trace norm", "r d log d", r * base, "as quoted by Jain"),
    )
    # Uniform sampling needs r entries in its sparsest row, often the stricter condition.
    entries_per_row = 0 if min_count >= r else r + log(10 * d) + (r * log(10 * d)) ** 0.5
    initial = max(1.4 * limit, entries_per_row * max(shape))
    lower_bound = max(limit, max(r, min_count) * max(shape))
    return Theory("entries", lower_bound, initial, VALUES_PER_RECORD, orders, shape[0] * shape[1])


def _analyze_compressive(shape: Any, rank: int, error: float, **_: Any) -> Theory:
    (q, n) = shape
    r = rank
    log_accuracy = log(1 / error)
    limit = count_parameters(shape, r) / q
    orders = (
        Order("alternation", "n r² log(1/ε) / q", n * r**2 * log_accuracy / q, NAYER),
        Order("convex", "d r / (q ε²)", (n + q) * r / q / error**2, "Srinivasa et al., 2019"),
        Order(
            "SL-ECM", "n √(r/q) / ε²", n * (r / q) ** 0.5 / error**2, "Krishnamurthy et al., 2014"
        ),
    )
    return Theory("measurements of each signal", limit, 1.3 * limit, q * n, orders)


def _analyze_phaseless(
    shape: Any, rank: int, condition: float, error: float, dtype: Any, **_: Any
) -> Theory:
    (q, n) = shape
    r = rank
    limit = count_parameters(shape, r) / q
    limit = 2 * limit - 1 if np.dtype(dtype).kind == "c" else limit
    guaranteed = condition**6 * n * r**2 * (r + log(1 / error)) / q
    orders = (
        Order("AltMinLowRaP", "κ⁶ n r² (r + log(1/ε)) / q", guaranteed, NAYER),
        Order("signal by signal", "n", n, "Chen and Candès, 2015"),
    )
    return Theory("magnitudes of each signal", limit, 2.5 * limit, q * n, orders)


def _analyze_sensing(shape: Any, rank: int, condition: float, **_: Any) -> Theory:
    r = rank
    base = sum(shape) * log(sum(shape))
    limit = count_parameters(shape, rank)
    orders = (
        Order("alternation", "r³ κ² d log d", r**3 * condition**2 * base, JAIN),
        Order("stagewise alternation", "r⁴ d log d", r**4 * base, JAIN),
        Order("trace norm", "r d log d", r * base, "Recht, Fazel and Parrilo, 2010"),
    )
    return Theory("measurements", limit, 1.15 * limit, shape[0] * shape[1], orders)


def _analyze_rank_one(shape: Any, rank: int, condition: float, **_: Any) -> Theory:
    r = rank
    base = sum(shape) * log(sum(shape))
    limit = count_parameters(shape, rank)
    orders = (
        Order("alternation", "r⁴ κ² d log d", r**4 * condition**2 * base, DHILLON),
        Order("stagewise alternation", "r⁵ d log d", r**5 * base, DHILLON),
    )
    return Theory("measurements", limit, 1.15 * limit, sum(shape), orders)


def _analyze_regression(shape: Any, rank: int, **_: Any) -> Theory:
    check_rank(rank, shape)
    order = Order("trace norm", "r × features", rank * shape[0], "Negahban and Wainwright, 2011")
    return Theory("samples", shape[0], 1.1 * shape[0], sum(shape), (order,))


def _analyze_phase(size: int, sparsity: int | None, dtype: Any, **_: Any) -> Theory:
    n = size
    s = _validate_sparsity(sparsity or size, size)
    limit = 2 * s - 1 if np.dtype(dtype).kind == "c" else s
    if sparsity:
        order = Order("CoPRAM", "s² log n", s**2 * log(n), "Jagatap and Hegde, 2017")
        return Theory("magnitudes", limit, 2.2 * s * (1 + log(n / s)), n, (order,))
    orders = (
        Order("AltMinPhase", "n log³ n", n * log(n) ** 3, "Netrapalli, Jain and Sanghavi, 2013"),
        Order("truncated Wirtinger flow", "n", n, "Chen and Candès, 2015"),
    )
    return Theory("magnitudes", limit, 1.25 * limit + 2 * n**0.5, n, orders)


def _analyze_sparse(size: int, sparsity: int, **_: Any) -> Theory:
    n = size
    s = _validate_sparsity(sparsity, size)
    order = Order("basis pursuit", "s log(n/s)", s * log(n / s), "as quoted by Vaswani")
    return Theory("measurements", s, 0.8 * s * (1 + log(n / s)) + 2 * log(n), n, (order,))


def _analyze_correction(size: int, outliers: float, **_: Any) -> Theory:
    limit = size / (1 - outliers) + 1
    return Theory("measurements", limit, limit / (1 - outliers) ** 1.5 + 5, size)


def _analyze_subspace(size: int, rank: int, error: float, **_: Any) -> Theory:
    order = Order("sample covariance", "n / ε²", size / error**2, "as quoted by Vaswani")
    return Theory("samples", rank, 3 * rank, size, (order,))


def _analyze_table(shape: Any, rank: int, outliers: float = 0.0, **_: Any) -> Theory:
    cells = shape[0] * shape[1]
    limit = count_parameters(shape, rank) / (1 - outliers)
    return Theory("entries", limit, 4 * limit, 1, max_measurements=cells, fixed_values=cells)


def _analyze_communities(size: int, groups: int, contrast: float, error: float, **_: Any) -> Theory:
    upper_bound = count_weighted_pairs(size, groups, contrast) / contrast
    edges = size / 2 * ((contrast + groups - 1) / (contrast - 1)) ** 2
    order = Order("detection", "the threshold itself", edges, "Kesten and Stigum, 1966")
    # The label of a node without edges is correct only by chance.
    limit = max(size * (1 - error * groups / (groups - 1)) / 2, 1)
    return Theory(
        "edges",
        limit,
        2 * edges * (1 + log(1 / error) / 2),
        VALUES_PER_RECORD,
        (order,),
        upper_bound,
    )


def _analyze_ranking(size: int, spread: float, error: float, **_: Any) -> Theory:
    if not spread > 0:
        raise InputError(f"spread must be positive, not {spread}.")
    return Theory("comparisons", size - 1, 3 * size / (spread * error) ** 2, VALUES_PER_RECORD)


def _validate_sparsity(sparsity: int, size: int) -> int:
    if sparsity > size:
        raise InputError(f"sparsity={sparsity} is too high: the signal has {size:,} entries.")
    return sparsity


THEORIES: Mapping[str, Callable[..., Theory]] = {
    "matrix_completion": _analyze_completion,
    "compressive_pca": _analyze_compressive,
    "low_rank_phase_retrieval": _analyze_phaseless,
    "matrix_sensing": _analyze_sensing,
    "rank_one_sensing": _analyze_rank_one,
    "reduced_rank_regression": _analyze_regression,
    "phase_retrieval": _analyze_phase,
    "sparse_recovery": _analyze_sparse,
    "correct_errors": _analyze_correction,
    "pca": _analyze_subspace,
    "principal_subspace": _analyze_subspace,
    "robust_pca": _analyze_table,
    "nmf": _analyze_table,
    "communities": _analyze_communities,
    "ranking": _analyze_ranking,
}
"""Each takes the problem's completed settings, and `error`."""
