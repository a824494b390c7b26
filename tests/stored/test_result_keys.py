"""The keys of the result files that ``altmin solve`` writes."""

import typing

import pytest

import altmin
from altmin.cli.solver_signatures import list_problem_names
from altmin.core.records import get_field_keys
from altmin.core.result import History

COMMON_KEYS = (
    "estimate verdict reason error_estimate noise_level method converged interrupted history"
)
CORRECTION_KEYS = "outliers errors verdicts error_estimates"
COMPRESSIVE_KEYS = "undetermined weak_signals signal_residuals phaseless prior outliers"
KEYS_BY_SOLVER = {
    "matrix_completion": "row_counts col_counts weak_rows weak_cols per_column_noise outliers",
    "matrix_sensing": "",
    "compressive_pca": COMPRESSIVE_KEYS,
    "low_rank_phase_retrieval": COMPRESSIVE_KEYS,
    "pca": "components scores mean explained_variance explained_variance_ratio subspace_error",
    "robust_pca": "outliers threshold column_noise weak_rows weak_cols",
    "nmf": "scores components residual",
    "reduced_rank_regression": "intercept ridge output_noise weak_outputs",
    "phase_retrieval": "verdicts error_estimates noise_levels sparsity noise_model ambiguity",
    "correct_errors": CORRECTION_KEYS,
    "sparse_recovery": f"{CORRECTION_KEYS} coefficients support ambiguous unseen",
    "ranking": "ids std wins losses ties components prior_std home_advantage tie_margin "
    "log_loss baseline_log_loss",
    "communities": "ids confidence components isolated modularity eigenvalues",
}


@pytest.mark.parametrize("solver_name", list_problem_names())
def test_a_result_declares_the_keys_of_format_1(solver_name):
    annotation = typing.get_type_hints(getattr(altmin, solver_name))["return"]
    keys = set(get_field_keys(typing.get_origin(annotation) or annotation).values()) - {None}
    assert keys == set(f"{COMMON_KEYS} {KEYS_BY_SOLVER[solver_name]}".split())


def test_the_history_declares_the_keys_of_format_1():
    assert set(get_field_keys(History).values()) == {"seconds", "calls", "residual", "error"}
