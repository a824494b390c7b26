"""Convert the manifest of a format 1 checkpoint, which altmin 0.1.0 wrote, to format 2.

Format 1 stored class paths and attribute names. Here they are data that describes existing files:
they refer to no code, and must stay as they are when classes and fields are renamed.
"""

from collections.abc import Mapping
from typing import Any

# By format 1 class path: the format 2 tag, and the format 2 key of each format 1 field.
FORMAT_1_RECORDS: dict[str, tuple[str, dict[str, str]]] = {
    "altmin.core.driver:Course": (
        "run_state",
        {
            "rows": "history",
            "best": "best_state",
            "last": "last_state",
            "lowest": "best_loss",
            "mark": "stall_reference_loss",
            "marked": "stall_reference_iteration",
            "converged": "converged",
        },
    ),
    "altmin.core.driver:State": (
        "iterate",
        {
            "estimate": "estimate",
            "residual": "residual",
            "stoppable": "is_stoppable",
            "loss": "loss",
            "learned": "learned_parameters",
            "iteration": "iteration",
            "resume": "resume_state",
        },
    ),
    "altmin.core.lowrank:LowRank": ("low_rank", {"left": "left", "right": "right"}),
    "altmin.algorithms.bayes.posterior:Prior": (
        "factor_prior",
        {"design": "design_matrix", "slopes": "coefficients", "covariance": "covariance"},
    ),
    "altmin.algorithms.bayes.posterior:Factor": (
        "factor_posterior",
        {"mean": "mean", "covariance": "covariance", "prior": "prior"},
    ),
    "altmin.algorithms.bayes.posterior:Posterior": (
        "completion_posterior",
        {"factors": "factors", "noise": "noise_variance"},
    ),
    "altmin.algorithms.bayes.propagation:Component": (
        "component_statistics",
        {"power": "mean_square", "gain": "loss_reduction"},
    ),
    "altmin.algorithms.bayes.propagation:Beliefs": (
        "propagation_state",
        {
            "posterior": "posterior",
            "messages": "column_messages",
            "spreads": "message_variances",
            "swept": "last_sweep",
            "weakest": "weakest_component",
            "damping": "damping",
        },
    ),
    "altmin.algorithms.bayes.propagation:Sweep": (
        "propagation_sweep",
        {
            "errors": "prediction_errors",
            "variances": "prediction_variances",
            "noise": "noise_variance",
            "incoming": "row_messages",
        },
    ),
    "altmin.algorithms.bayes.growth:Growth": (
        "rank_growth_state",
        {"best": "best_state", "failures": "failure_count"},
    ),
    "altmin.algorithms.bayes.variational:Season": (
        "variational_rank_stage",
        {
            "posterior": "posterior",
            "quiet": "noise_floor",
            "size": "initial_rank",
            "first": "initial_noise_variance",
            "kept": "previous_rank",
            "sweeps": "sweep_count",
            "is_over": "is_finished",
        },
    ),
    "altmin.algorithms.implicit.sweeps:Settings": (
        "implicit_hyperparameters",
        {
            "rank": "rank",
            "regularisation": "regularisation",
            "confidence": "confidence",
            "damping": "damping",
        },
    ),
    "altmin.algorithms.implicit.search:Trial": (
        "implicit_trial",
        {"settings": "hyperparameters", "estimate": "estimate", "hits": "holdout_hits"},
    ),
    "altmin.algorithms.implicit.search:Search": (
        "implicit_search_state",
        {
            "trial": "current_trial",
            "sweeps_left": "remaining_sweep_count",
            "best": "best_trial",
            "tried": "evaluated_hyperparameters",
            "is_last": "is_final_fit",
        },
    ),
    "altmin.algorithms.shared_basis:SharedBasis": (
        "shared_basis_state",
        {
            "basis": "basis",
            "fits": "signal_fits",
            "variance": "noise_variance",
            "weights": "signal_weights",
            "ridge": "prior_precision",
            "memory": "lbfgs_memory",
        },
    ),
    "altmin.kernels.signals:Fits": (
        "signal_fits",
        {
            "coefficients": "coefficients",
            "covariance": "covariance",
            "residual": "residual",
            "loss": "loss",
            "misfit": "squared_residual_norm",
        },
    ),
    "altmin.algorithms.factored.steps:Components": (
        "truncated_svd",
        {"U": "left_vectors", "s": "singular_values", "V": "right_vectors"},
    ),
    "altmin.algorithms.factored.ridge:Ridge": (
        "sensing_ridge",
        {"edge": "noise_edge", "spare": "residual_dof_fraction"},
    ),
    "altmin.algorithms.factored.default:Fit": (
        "sensing_fit",
        {"point": "svd", "residual": "residual", "ridge": "ridge"},
    ),
    "altmin.algorithms.factored.default:Leg": (
        "sensing_stage",
        {
            "fit": "fit",
            "most": "max_rank",
            "guess": "candidate_vectors",
            "sizes": "residual_norms",
            "lows": "running_minima",
            "heat": "penalty_scale",
            "warm": "reference_fit",
            "coolings": "remaining_schedule",
            "last": "is_final",
            "rough": "is_single_precision",
        },
    ),
    "altmin.algorithms.robust.scales:Spread": (
        "residual_scale",
        {
            "level": "global_scale",
            "units": "axis_units",
            "factors": "axis_factors",
            "doubts": "log_factor_standard_errors",
            "held": "is_scale_frozen",
        },
    ),
    "altmin.algorithms.robust.default:_Fit": (
        "robust_pca_state",
        {
            "most": "max_rank",
            "estimate": "estimate",
            "spread": "residual_scale",
            "probe": "probe_vectors",
            "insists": "is_rank_forced",
            "struggles": "is_convergence_slow",
            "races": "is_convergence_fast",
            "moved": "factor_change",
            "passes": "pass_count",
            "polishes": "refinement_count",
            "counters": "annealing_counters",
        },
    ),
}


def migrate_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the format 2 equivalent of a format 1 `manifest`. Array names do not change."""
    run_state, rng_state = manifest["tree"]["tuple"]
    return {
        "settings": manifest["settings"],
        "run_state": _migrate_node(run_state),
        "rng_state": _migrate_node(rng_state),
    }


def _migrate_node(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    [(node_type, content)] = node.items()
    match node_type:
        case "live":
            return {"type": "external", "name": content}
        case "array" | "scalar":
            return {"type": node_type, "name": content}
        case "dict":
            items = {key: _migrate_node(item) for key, item in content.items()}
            return {"type": "dict", "items": items}
        case "deque":
            elements = list(map(_migrate_node, content[1:]))
            return {"type": "deque", "items": elements, "max_length": content[0]}
        case "list" | "tuple":
            return {"type": node_type, "items": list(map(_migrate_node, content))}
        case "record":
            return _migrate_record(*content)
    raise ValueError(f"unknown node type {node_type!r}")


def _migrate_record(class_path: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    if class_path not in FORMAT_1_RECORDS:
        raise ValueError(f"unknown record class {class_path!r}")
    if class_path == "altmin.algorithms.bayes.growth:Growth":
        # Format 1 stored this nested record as a dictionary of its fields.
        nested_record = ["altmin.algorithms.bayes.propagation:Beliefs", fields["best"]["dict"]]
        fields = {**fields, "best": {"record": nested_record}}
    tag, keys = FORMAT_1_RECORDS[class_path]
    migrated_fields = {key: _migrate_node(fields[name]) for name, key in keys.items()}
    return {"type": "record", "tag": tag, "fields": migrated_fields}
