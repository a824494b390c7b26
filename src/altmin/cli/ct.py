"""``altmin ct``: reconstruct slices from projections."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from altmin.cli.execution import report_result
from altmin.cli.images import ImageFile, check_image_outputs, create_image_option
from altmin.cli.options import ReportOptions, SolverOptions, parse_names


def _create_geometry_option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Geometry")


def ct(
    file: Annotated[
        Path,
        Argument(help="Projections: HDF5, MATLAB, npy, npz, cfl, TIFF or a directory of TIFFs."),
    ],
    *,
    out: ImageFile = None,
    report_options: ReportOptions,
    sinogram: Annotated[
        str | None, create_image_option("The array of projections.", "NAME")
    ] = None,
    angles: Annotated[
        str | None, create_image_option("The views' angles, in degrees.", "NAME|FILE")
    ] = None,
    angle_range: Annotated[
        tuple[float, float] | None,
        create_image_option("Evenly spaced angles in degrees, excluding TO.", "FROM TO", "--range"),
    ] = None,
    flat: Annotated[
        str | None, create_image_option("Intensities with no object.", "NAME|FILE")
    ] = None,
    dark: Annotated[
        str | None, create_image_option("Intensities with no beam.", "NAME|FILE")
    ] = None,
    axes: Annotated[
        str, create_image_option("The order of slices, detectors and views.", "A,B,C")
    ] = "",
    slice_number: Annotated[
        int | None, create_image_option("One slice only, from 1.", "N", "--slice", min=1)
    ] = None,
    size: Annotated[int | None, _create_geometry_option("The image width, in pixels.")] = None,
    centre: Annotated[
        float | None, _create_geometry_option("The detector cell of the rotation axis, from 0.")
    ] = None,
    spacing: Annotated[
        float | None, _create_geometry_option("The width of a detector cell, in mm.")
    ] = None,
    source_distance: Annotated[
        float | None, _create_geometry_option("From the rotation axis to a fan-beam source, in mm.")
    ] = None,
    detector_distance: Annotated[
        float, _create_geometry_option("From the rotation axis to the detector, in mm.")
    ] = 0.0,
    detector: Annotated[
        str, _create_geometry_option("The fan-beam detector: flat or arc.")
    ] = "flat",
    nonnegative: Annotated[
        bool | None,
        _create_geometry_option("Whether the image can be negative.", "--nonnegative/--signed"),
    ] = None,
    solver_options: SolverOptions,
) -> None:
    """Reconstruct CT slices from few or noisy projections."""
    from altmin import imaging
    from altmin.io.images.arrays import write_image
    from altmin.io.images.sinograms import read_sinograms

    sources = {"angles": angles, "flat": flat, "dark": dark}
    check_image_outputs([file, *sources.values()], out, report=report_options.report)
    values, degrees, notes = read_sinograms(
        file, sinogram, sources, angle_range, parse_names(axes), slice_number
    )
    result = imaging.ct(
        values,
        degrees,
        size=size,
        centre=centre,
        spacing=1.0 if spacing is None else spacing,
        source_distance=source_distance,
        detector_distance=detector_distance,
        detector=detector,
        nonnegative=nonnegative,
        **asdict(solver_options),
    )
    if out:
        voxel = [result.pixel] * 3 if spacing else None
        write_image(out, result.estimate, "ZYX"[-values.ndim :], voxel)
    report_result(result, report_options, title=f"CT of {file.name}", out=out, notes=notes)
