"""Slice-by-slice reconstruction of a `RawScan`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from altmin.core.arrays import Array, compute_rms
from altmin.core.errors import UnreliableWarning
from altmin.core.interrupts import raise_on_interrupt
from altmin.core.result import Verdict
from altmin.imaging._mri.coils import estimate_maps
from altmin.imaging._mri.result import MRIResult
from altmin.imaging._mri.solver import dynamic_mri, mri
from altmin.imaging._mri.validation import validate_samples
from altmin.imaging.result import stack_results
from altmin.io.images.raw_scan import RawScan, crop_images


@raise_on_interrupt()
def reconstruct_slices(raw_scan: RawScan, slices: Sequence[int], **keywords: Any) -> MRIResult:
    """Reconstruct `slices` into ([frames,] [slices,] y, x), with one verdict on them all."""
    if len(slices) == 1:
        return _reconstruct_slice(raw_scan, slices[0], **keywords)
    # The solvers reject k-space that is all zeros, which is right only if every slice is.
    nonzero_slices = [index for index in slices if raw_scan.kspace[index].any()] or slices
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        results = {
            index: _reconstruct_slice(raw_scan, index, **keywords) for index in nonzero_slices
        }
    first = results[nonzero_slices[0]]
    zeros = np.zeros_like(first.estimate)
    blank = replace(first, estimate=zeros, naive=zeros, verdict=Verdict.APPROXIMATE)
    stack = stack_results([results.get(index, blank) for index in slices], slices)
    return replace(stack, sensitivities=None).warn_if_unreliable()


def _reconstruct_slice(raw_scan: RawScan, slice_index: int, **keywords: Any) -> MRIResult:
    """Run `mri` or `dynamic_mri` on one slice, and crop the scanner's oversampling."""

    def select_slice(array: Array) -> Array:
        return array[slice_index if len(array) > 1 else 0]

    kspace = select_slice(raw_scan.kspace)
    frames = slice(None) if len(kspace) > 1 else 0
    if raw_scan.mask is not None:
        keywords["mask"] = select_slice(raw_scan.mask)[frames]
    if raw_scan.trajectory is not None:
        points = np.broadcast_to(
            select_slice(raw_scan.trajectory)[:, 0], (len(kspace), *kspace.shape[2:], 2)
        )
        keywords["trajectory"] = points[frames]
    if raw_scan.sensitivities is not None:
        keywords["sensitivities"] = select_slice(raw_scan.sensitivities)[frames]
    elif raw_scan.calibration is not None and kspace.shape[1] > 1:
        calibration = validate_samples(
            select_slice(raw_scan.calibration), None, None, None, dynamic=True
        )
        normalized = replace(
            calibration, values=calibration.values / compute_rms(calibration.values)
        )
        keywords["sensitivities"] = estimate_maps(normalized, keywords.get("real", False))
    solver = dynamic_mri if len(kspace) > 1 else mri
    result = solver(kspace[frames], shape=raw_scan.shape, **keywords)
    return replace(
        result,
        estimate=crop_images(result.estimate, raw_scan.crop),
        naive=crop_images(result.naive, raw_scan.crop),
    )
