"""Panels for a `SparseResult` or a `CorrectionResult`."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from altmin.core.arrays import Array
from altmin.report.panels import (
    BLUE,
    ORANGE,
    Panel,
    build_subsample_slice,
    convert_to_real,
    evidence,
    set_integer_ticks,
)
from altmin.solvers.sparse.result import CorrectionResult, SparseResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@evidence.register
def _build_sparse_panels(result: CorrectionResult) -> list[Panel]:
    panels = []
    signal_count = result.verdicts.size
    suffix = " This is the first signal." * (signal_count > 1)
    if isinstance(result, SparseResult):
        caption = f"Sorted non-zeros. A slow decay suggests undetected smaller ones.{suffix}"
        first = result.coefficients.reshape(signal_count, -1)[0]
        panels.append(Panel("Coefficients", caption, partial(_draw_coefficients, first)))
    if result.errors is not None:
        caption = f"The corrupted measurements, and their estimated errors.{suffix}"
        errors = result.errors.reshape(signal_count, -1)[0]
        panels.append(Panel("Gross errors", caption, partial(_draw_errors, errors)))
    return panels


def _draw_coefficients(coefficients: Array, axes: "Axes") -> None:
    magnitudes = np.sort(np.abs(coefficients[coefficients != 0]))[::-1]
    subsample = build_subsample_slice(len(magnitudes))
    axes.plot(np.arange(1, len(magnitudes) + 1)[subsample], magnitudes[subsample], ".", color=BLUE)
    axes.set(xlabel="rank", ylabel="magnitude", yscale="log" if len(magnitudes) else "linear")
    set_integer_ticks(axes)


def _draw_errors(errors: Array, axes: "Axes") -> None:
    indices = np.flatnonzero(errors)
    indices = indices[build_subsample_slice(len(indices))]
    axes.vlines(indices, 0, convert_to_real(errors[indices]), color=ORANGE)
    axes.set(xlabel="measurement", ylabel="error", xlim=(-1, len(errors)))
    set_integer_ticks(axes)
