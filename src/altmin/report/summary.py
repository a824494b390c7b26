"""Formatting of `Result.summary()` for a terminal or an HTML page."""

from collections.abc import Mapping
from typing import Any

from altmin.io.formatting import format_names

# The heading states these, or they are of use to programs only.
_OMITTED_KEYS = {"distrusted", "verdict", "reason", "notes", "out", "report", "ranking", "labels"}
_LABELS = {
    "error_estimate": "Estimated relative error",
    "seconds": "Seconds iterating",
    "holdout_rmse": "Held-out RMSE",
    "baseline_rmse": "Baseline RMSE",
    "holdout_ndcg": "Held-out NDCG",
    "baseline_ndcg": "NDCG of popular items",
    "holdout_error": "Held-out error",
    "pixel_um": "Pixel in µm",
    "weak_rows": "Weak rows",
    "weak_cols": "Weak columns",
}


def format_summary(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return (label, text) for each entry of `summary` that is informative to a reader."""
    return [
        (
            _LABELS.get(name, name.replace("_", " ").capitalize().replace("rmse", "RMSE")),
            _format_field(name, value),
        )
        for name, value in summary.items()
        if name not in _OMITTED_KEYS and value is not None and (name != "interrupted" or value)
    ]


def _format_field(name: str, value: Any) -> str:
    if name.endswith("shape"):
        return " × ".join(map(_format_value, value))
    return (
        _format_value(value).replace("_", " ")
        if name in ("noise", "prior")
        else _format_value(value)
    )


def _format_value(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        value = [f"{name} {_format_value(part)}" for name, part in value.items()]
    if isinstance(value, list | tuple):
        return format_names(list(map(_format_value, value))) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
