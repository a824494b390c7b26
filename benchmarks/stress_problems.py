"""Small seeded problems for every solver, many of them meant to mislead its verdict."""

from dataclasses import dataclass, replace

import numpy as np

import altmin
from altmin import LowRank
from altmin.core.arrays import compute_rms
from altmin.experiments import PROBLEMS
from altmin.experiments.instances import Instance
from altmin.experiments.theory import THEORIES
from altmin.operators import RankOne

SOLVERS = [name for name in PROBLEMS if name != "principal_subspace"]
STOCHASTIC_SOLVERS = ("communities", "ranking")
TABLE_SOLVERS = ("matrix_completion", "pca", "robust_pca", "nmf")
METHODS_WITH_REQUIRED_OPTIONS = ("modified_cs", "weighted_l1", "hybrid_input_output")
SPARSE_PHASE = ("sparse_altmin_phase", "copram")
# Each is drawn in proportion to its weight.
KINDS = {
    "threshold": 4,
    "noise": 4,
    "wrong rank": 2,
    "ill-conditioned": 1,
    "coherent": 2,
    "heavy-tailed": 2,
    "repeated": 1,
    "early stop": 2,
    "named method": 1,
}


@dataclass(frozen=True)
class StressProblem:
    name: str
    kind: str
    settings: dict
    instance: Instance
    options: dict

    def solve(self):
        return PROBLEMS[self.name].solve(self.instance, workers=1, progress=False, **self.options)


def make_stress_problem(number):
    """The problem with this number. The solvers take turns."""
    rng, name = np.random.default_rng(number), SOLVERS[number % len(SOLVERS)]
    problem, settings = PROBLEMS[name], _draw_sizes(name, rng)
    parameters = problem.completed(problem.example)
    kinds = {
        kind: weight for kind, weight in KINDS.items() if _is_applicable(kind, name, parameters)
    }
    kind = str(rng.choice(list(kinds), p=np.divide([*kinds.values()], sum(kinds.values()))))
    if kind == "noise" or (kind not in ("threshold", "repeated") and rng.random() < 0.3):
        settings["noise"] = _draw_log_uniform(
            rng, *((1e-7, 1e-2) if rng.random() < 0.2 else (1e-2, 0.4))
        )
    settings["condition"] = _draw_log_uniform(
        rng, *((1e2, 1e7) if kind == "ill-conditioned" else (1, 5))
    )
    settings["dtype"] = complex if rng.random() < 0.2 and name != "nmf" else float
    settings = {key: value for key, value in settings.items() if key in parameters}
    settings["measurements"] = _draw_measurement_count(name, kind, settings, rng)
    instance = problem.make(**settings, rng=rng)
    while name == "communities" and not instance.arguments[0].nnz:
        instance = problem.make(**settings, rng=rng)
    if kind in ("coherent", "heavy-tailed", "repeated"):
        instance = (_reweight_table if name in TABLE_SOLVERS else _replace_design)(
            name, kind, instance, rng
        )
    return StressProblem(name, kind, settings, instance, _draw_options(name, kind, instance, rng))


def _is_applicable(kind, name, parameters):
    if name in STOCHASTIC_SOLVERS:
        return kind in ("threshold", "early stop")
    return {
        "wrong rank": "rank" in parameters or name == "sparse_recovery",
        "ill-conditioned": "condition" in parameters,
        "repeated": name not in TABLE_SOLVERS,
    }.get(kind, True)


def _draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _draw_sizes(name, rng):
    def draw_integer(low, high):
        return int(_draw_log_uniform(rng, low, high + 1))

    size_range = (4, 12) if "sensing" in name else (10, 60) if name in TABLE_SOLVERS else (6, 24)
    shape = draw_integer(*size_range), draw_integer(*size_range)
    size = (
        draw_integer(20, 120)
        if name in ("sparse_recovery", *STOCHASTIC_SOLVERS)
        else draw_integer(6, 40)
    )
    sparse = name == "sparse_recovery" or rng.random() < 0.3
    return {
        "shape": shape,
        "size": size,
        "rank": draw_integer(1, min(3, min(*shape, size) // 3)),
        "sparsity": draw_integer(1, size // 5) if sparse else None,
        "outliers": rng.uniform(0, 0.3),
        "missing": rng.choice([0, 0, rng.uniform(0, 0.6)]),
        "groups": draw_integer(2, 3),
        "contrast": _draw_log_uniform(rng, 3, 20),
        "spread": _draw_log_uniform(rng, 0.5, 2),
    }


def _draw_measurement_count(name, kind, settings, rng):
    """From below the counting limit, or from about the number needed, to three times that."""
    known = PROBLEMS[name].completed(settings | {"measurements": 1})
    theory = THEORIES[name](**known, error=0.3)
    if name in ("robust_pca", "nmf") and rng.random() < 0.5:
        return int(theory.max_measurements)
    is_near_limit = kind == "threshold" or not settings.get("noise")
    low = 0.7 * theory.limit if is_near_limit else theory.initial_measurements
    high = 10 if name in ("pca", "reduced_rank_regression") else 3
    count = _draw_log_uniform(
        rng, min(low, theory.initial_measurements), high * theory.initial_measurements
    )
    # Fewer than this are refused.
    min_count = settings["size"] + 1 if name == "correct_errors" else settings.get("sparsity") or 1
    return int(min(max(round(count), settings.get("rank", min_count), 2), theory.max_measurements))


def _draw_options(name, kind, instance, rng):
    options = dict(instance.structure) if rng.random() < 0.4 else {}
    if kind == "wrong rank":
        ((key, true),) = instance.structure.items()
        wrong = true + rng.choice([-1, 1, 2] if true > 1 else [1, 2])
        options[key] = int(min(wrong, *instance.truth.shape, instance.arguments[-1].size))
    elif kind == "early stop":
        loose = {"tol": _draw_log_uniform(rng, 1e-7, 1e-1)}
        options |= loose if rng.random() < 0.4 else {"max_iter": int(_draw_log_uniform(rng, 1, 40))}
    elif kind == "named method":
        names = altmin.methods(getattr(altmin, PROBLEMS[name].solver))
        if name == "phase_retrieval":
            names = [key for key in names if (key in SPARSE_PHASE) == bool(instance.structure)]
        method = str(rng.choice([key for key in names if key not in METHODS_WITH_REQUIRED_OPTIONS]))
        needs_structure = "sparsity" not in instance.structure or method in (
            "omp",
            "iht",
            *SPARSE_PHASE,
        )
        options = {
            **(instance.structure if needs_structure else {}),
            "method": method,
            "max_iter": 200,
        }
    return options


def _draw_weights(kind, count, rng):
    """Sizes for rows: a few that dominate, or the tails of Student's t with 2 degrees."""
    if kind == "coherent":
        return rng.permutation(np.arange(1, count + 1.0)) ** -rng.uniform(0.5, 1.5)
    return rng.chisquare(2, count) ** -0.5


def _reweight_table(name, kind, instance, rng):
    """A table whose truth has uneven rows and columns, with the same noise and outliers."""
    (table,), old = instance.arguments, np.asarray(instance.truth)
    rows, cols = (_draw_weights(kind, side, rng)[:, None] for side in old.shape)
    new = rows * old * cols.T
    new *= compute_rms(old) / (compute_rms(new) or 1)
    if name == "matrix_completion":
        table = table.copy()
        table.data += (new - old)[table.coords]
    else:
        table = np.maximum(table - old + new, 0) if name == "nmf" else table - old + new
    return replace(instance, arguments=(table,), truth=new)


def _replace_design(name, kind, instance, rng):
    """The same noise and outliers, with a correlated, heavy-tailed or repetitive design."""
    (A, y), old = instance.arguments, instance.truth
    rank_one, stacked = isinstance(A, RankOne), name in SOLVERS[1:3]
    parts = [A.left, A.right] if rank_one else [A]
    if kind == "coherent":
        correlation = 1 - _draw_log_uniform(rng, 0.01, 0.5)
        parts = [_correlate_columns(part, correlation) for part in parts]
    elif kind == "heavy-tailed":
        parts = [part / np.sqrt(rng.chisquare(2, part.shape)) for part in parts]
    else:
        count = parts[0].shape[stacked]
        repeated_indices = np.arange(count) % max(round(count * rng.uniform(0.2, 0.9)), 1)
        parts = [part.take(repeated_indices, int(stacked)) for part in parts]
    new, truth = RankOne(*parts) if rank_one else parts[0], old
    if kind == "heavy-tailed" and isinstance(old, LowRank):
        truth = LowRank(old.left * _draw_weights(kind, len(old.left), rng)[:, None], old.right)
    elif kind == "heavy-tailed":
        truth = old * _draw_weights(kind, len(old), rng) ** 2
    before = _apply_measurements(name, A, old)
    truth = truth * (compute_rms(before) / compute_rms(_apply_measurements(name, new, truth)))
    y = y - before + _apply_measurements(name, new, truth)
    y = np.maximum(y, 0) if "phase" in name else y
    return replace(instance, arguments=(new, y), truth=truth)


def _correlate_columns(A, correlation):
    """Neighbours on the last axis have this correlation."""
    indices = np.arange(A.shape[-1])
    return A @ np.linalg.cholesky(correlation ** abs(indices - indices[:, None])).T


def _apply_measurements(name, A, truth):
    X = np.asarray(truth)
    if isinstance(A, RankOne):
        return ((A.left @ X) * A.right).sum(1)
    if name == "matrix_sensing":
        return np.tensordot(A, X)
    clean = (A @ X[..., None])[..., 0] if A.ndim == 3 else A @ X
    return abs(clean) if "phase" in name else clean
