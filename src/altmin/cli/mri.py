"""``altmin mri``: reconstruct images from k-space."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from altmin.cli.execution import report_result
from altmin.cli.images import ImageFile, check_image_outputs, create_image_option
from altmin.cli.options import ReportOptions, SolverOptions, parse_names
from altmin.core.errors import InputError


def mri(
    file: Annotated[
        Path, Argument(help="K-space: ISMRMRD, fastMRI or other HDF5, cfl, MATLAB, npy, npz, TIFF.")
    ],
    *,
    out: ImageFile = None,
    report_options: ReportOptions,
    real: Annotated[bool, Option("--real", help="The image is real.")] = False,
    kspace: Annotated[
        str | None, create_image_option("The array that contains k-space.", "NAME")
    ] = None,
    mask: Annotated[
        str | None, create_image_option("The k-space sampling mask.", "NAME|FILE")
    ] = None,
    sensitivities: Annotated[
        str | None, create_image_option("Coil sensitivity maps.", "NAME|FILE")
    ] = None,
    trajectory: Annotated[
        str | None, create_image_option("(ky, kx) in grid steps.", "NAME|FILE")
    ] = None,
    shape: Annotated[
        tuple[int, int] | None, create_image_option("The image's size, for a trajectory.", "Y X")
    ] = None,
    axes: Annotated[
        str, create_image_option("K-space's axes, from slices, frames, coils, y and x.", "A,B,C")
    ] = "",
    slice_number: Annotated[
        int | None, create_image_option("One slice only, from 1.", "N", "--slice", min=1)
    ] = None,
    solver_options: SolverOptions,
) -> None:
    """Reconstruct an MRI image or series from part of its k-space."""
    from altmin.imaging._mri.slices import reconstruct_slices
    from altmin.io.images.arrays import write_image
    from altmin.io.images.kspace import read_scan

    sources = {"mask": mask, "sensitivities": sensitivities, "trajectory": trajectory}
    check_image_outputs([file, *sources.values()], out, report=report_options.report)
    scan = read_scan(file, sources | {"kspace": kspace}, parse_names(axes))
    scan.shape = shape or scan.shape
    slice_count, frame_count = scan.kspace.shape[:2]
    if slice_number and slice_number > slice_count:
        raise InputError(f"There is no slice {slice_number}: {file} has {slice_count}.")
    slices = [slice_number - 1] if slice_number else range(slice_count)
    result = reconstruct_slices(scan, slices, real=real, **asdict(solver_options))
    if out:
        order = "T" * (frame_count > 1) + "Z" * (len(slices) > 1) + "YX"
        write_image(out, result.estimate, order, scan.spacing)
    report_result(result, report_options, title=f"MRI of {file.name}", out=out, notes=scan.notes)
