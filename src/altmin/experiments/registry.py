"""The registry of planted problems: each one's generator, solver and error metric."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import altmin
from altmin import metrics
from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.validation import check_choice, check_count
from altmin.experiments import instances
from altmin.experiments.instances import Instance

COUNT_SETTINGS = ("measurements", "size", "rank", "sparsity", "groups")


@dataclass(frozen=True, eq=False)
class Problem:
    """A family of random problems with known ground truth."""

    solver: str | Callable[..., Any]
    """The name of a solver in `altmin`, or a function that returns a result or an estimate."""
    make: Callable[..., Instance]
    """Generates an instance from the settings and `rng`, passed as keywords."""
    error: Callable[[Any, Any], float] = metrics.relative_error
    """The true error of an estimate, given the truth."""
    example: Mapping[str, Any] = field(default_factory=dict)
    """Settings of a small instance that the default method solves."""

    def __post_init__(self) -> None:
        if isinstance(self.solver, str):
            names = [
                name for name in dir(altmin) if name.islower() and callable(getattr(altmin, name))
            ]
            check_choice("solver", self.solver, names)
        elif getattr(altmin, name := getattr(self.solver, "__name__", ""), None) is self.solver:
            object.__setattr__(self, "solver", name)

    def solve(self, instance: Instance, *, known: bool = False, **options: Any) -> Any:
        """Run the solver with these keywords, and with the true rank or sparsity if `known`."""
        solver = getattr(altmin, self.solver) if isinstance(self.solver, str) else self.solver
        structure = instance.structure if known else {}
        return solver(*instance.arguments, **{**instance.keywords, **structure, **options})

    def completed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `settings` with the defaults of `make`. Raise `InputError` if they do not bind."""
        signature = inspect.signature(self.make)
        try:
            bound = signature.bind(**settings, rng=0)
        except TypeError as error:
            names = ", ".join(name for name in signature.parameters if name != "rng")
            cause = str(error).replace("keyword argument", "setting").replace("argument", "setting")
            raise InputError(f"{cause[0].upper()}{cause[1:]}. The problem takes {names}.") from None
        bound.apply_defaults()
        return {name: value for name, value in bound.arguments.items() if name != "rng"}


def check_settings(settings: Mapping[str, Any]) -> None:
    """Raise `InputError` for values that no registered problem accepts."""
    for name in COUNT_SETTINGS:
        check_count(name, settings.get(name))
    shape = settings.get("shape", (1, 1))
    if np.shape(shape) != (2,):
        raise InputError(f"shape must be two sizes, as in (100, 50), not {shape!r}.")
    for length in shape:
        check_count("Each side of shape", length)
    if not 1 <= settings.get("condition", 1) <= 1e16:
        raise InputError(f"condition must be from 1 to 1e16, not {settings['condition']}.")
    if not 0 <= settings.get("outliers", 0) < 1:
        raise InputError(
            f"outliers must be a fraction from 0 to below 1, not {settings['outliers']}."
        )
    if not 0 <= settings.get("noise", 0) < np.inf:
        raise InputError(f"noise must be finite and not negative, not {settings['noise']}.")


def _compute_phaseless_error(estimate: LowRank, truth: LowRank) -> float:
    return metrics.summed_phase_distance(estimate, truth) / truth.norm()


def _compute_subspace_error(estimate: LowRank, truth: LowRank) -> float:
    leading = estimate.truncated(truth.rank)
    return metrics.subspace_distance(leading.right, truth.right) if leading.rank else 1.0


def _compute_centred_error(scores: Array, truth: Array) -> float:
    return metrics.relative_error(scores - scores.mean(), truth)


def _compute_label_error(labels: Array, truth: Array) -> float:
    from altmin.solvers.communities.problem import compute_mislabelled_fraction

    return compute_mislabelled_fraction(labels, truth)


def _build_matrix_settings(measurements: int, shape: tuple[int, int] = (40, 30)) -> dict[str, Any]:
    return {"measurements": measurements, "shape": shape, "rank": 2}


_PCA_PROBLEM = Problem(
    "pca", instances.make_pca, example={"measurements": 60, "size": 30, "rank": 2}
)

PROBLEMS: Mapping[str, Problem] = {
    "matrix_completion": Problem(
        "matrix_completion", instances.make_completion, example=_build_matrix_settings(600)
    ),
    "compressive_pca": Problem(
        "compressive_pca",
        partial(instances.make_compressive, False),
        example=_build_matrix_settings(12),
    ),
    "low_rank_phase_retrieval": Problem(
        "low_rank_phase_retrieval",
        partial(instances.make_compressive, True),
        _compute_phaseless_error,
        _build_matrix_settings(30),
    ),
    "matrix_sensing": Problem(
        "matrix_sensing",
        partial(instances.make_sensing, False),
        example=_build_matrix_settings(150, (15, 12)),
    ),
    "rank_one_sensing": Problem(
        "matrix_sensing",
        partial(instances.make_sensing, True),
        example=_build_matrix_settings(150, (15, 12)),
    ),
    "reduced_rank_regression": Problem(
        "reduced_rank_regression",
        instances.make_regression,
        example=_build_matrix_settings(40, (20, 15)),
    ),
    "phase_retrieval": Problem(
        "phase_retrieval",
        instances.make_phase_retrieval,
        metrics.phase_error,
        {"measurements": 160, "size": 40},
    ),
    "sparse_recovery": Problem(
        "sparse_recovery",
        instances.make_sparse_recovery,
        example={"measurements": 50, "size": 100, "sparsity": 6},
    ),
    "correct_errors": Problem(
        "correct_errors", instances.make_error_correction, example={"measurements": 80, "size": 20}
    ),
    "pca": _PCA_PROBLEM,
    "principal_subspace": replace(_PCA_PROBLEM, error=_compute_subspace_error),
    "robust_pca": Problem(
        "robust_pca",
        partial(instances.make_robust_pca, outliers=0.1),
        example=_build_matrix_settings(3000, (60, 50)),
    ),
    "nmf": Problem("nmf", instances.make_nmf, example=_build_matrix_settings(1200)),
    "communities": Problem(
        "communities",
        instances.make_block_model,
        _compute_label_error,
        {"measurements": 1000, "size": 100},
    ),
    "ranking": Problem(
        "ranking",
        instances.make_comparisons,
        _compute_centred_error,
        {"measurements": 4000, "size": 20},
    ),
}


def resolve_problem(problem: str | Problem) -> Problem:
    if isinstance(problem, Problem):
        return problem
    check_choice("problem", problem, PROBLEMS)
    return PROBLEMS[problem]
