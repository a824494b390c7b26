"""``altmin ptychography``: reconstruct a complex image from one intensity image per LED."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from altmin.cli.execution import report_result
from altmin.cli.images import ImageFile, check_image_outputs, create_image_option
from altmin.cli.options import Rank, ReportOptions, SolverOptions

DEFAULT_ARRAY_NAMES = (
    "images",
    "intensities",
    "intensity",
    "ptychogram",
    "stack",
    "amplitudes",
    "amplitude",
)
AUXILIARY_ARRAY_NAMES = {"leds": ("leds",), "pupil": ()}


def ptychography(
    file: Annotated[
        Path, Argument(help="Images: TIFF, a directory of TIFFs, HDF5, MATLAB, npy, npz or cfl.")
    ],
    optics: Annotated[Path, Argument(help="A TOML file that describes the microscope.")],
    *,
    out: ImageFile = None,
    phase: Annotated[
        Path | None, Option(metavar="FILE", help="Write the phase too, in radians.")
    ] = None,
    report_options: ReportOptions,
    images: Annotated[str | None, create_image_option("The array of images.", "NAME")] = None,
    leds: Annotated[
        str | None, create_image_option("The LED of each image, from 0.", "NAME|FILE")
    ] = None,
    pupil: Annotated[
        str | None, create_image_option("An initial estimate of the pupil.", "NAME|FILE")
    ] = None,
    amplitudes: Annotated[
        bool, Option("--amplitudes", help="The images are the square roots of intensities.")
    ] = False,
    upsampling: Annotated[int | None, Option(min=1, help="Output pixels per input pixel.")] = None,
    align: Annotated[bool, Option(help="Estimate the LED positions.")] = True,
    rank: Rank = None,
    solver_options: SolverOptions,
) -> None:
    """Recover a sample's amplitude and phase by Fourier ptychography."""
    import numpy as np

    from altmin import imaging
    from altmin.io.images import arrays as files

    check_image_outputs([file, optics, leds, pupil], out, phase, report=report_options.report)
    files.check_image_name(phase)
    microscope = imaging.Optics.from_toml(optics)
    arrays = files.open_arrays(file)
    name = images or files.select_array_name(file, arrays, DEFAULT_ARRAY_NAMES, "--images")
    stack = files.read_array(file, name, arrays).squeeze()
    auxiliary = files.read_auxiliary_arrays(
        file, arrays, {"leds": leds, "pupil": pupil}, AUXILIARY_ARRAY_NAMES
    )
    auxiliary = {role: array.squeeze() for role, array in auxiliary.items()}
    image_count_shape = (
        auxiliary["leds"].shape[-1:] if "leds" in auxiliary else (len(microscope.leds_mm),)
    )
    if stack.ndim == 3 and stack.shape[:1] != image_count_shape == stack.shape[2:]:
        stack = np.moveaxis(stack, 2, 0)
    if file.suffix.lower() in files.BART_SUFFIXES and not stack.imag.any():
        stack = stack.real
    amplitudes = amplitudes or name.lower().startswith("amplitude")
    kind = "amplitudes" if amplitudes else "intensities"
    notes = [f"Read {' × '.join(map(str, stack.shape))} {kind}."]
    keywords: dict[str, Any] = {"rank": rank, "upsampling": upsampling, "align": align, **auxiliary}
    result = imaging.fourier_ptychography(
        stack, microscope, squared=not amplitudes, **keywords, **asdict(solver_options)
    )
    for path, image in ((out, result.estimate), (phase, np.angle(result.estimate))):
        if path:
            files.write_image(path, image, spacing=[result.pixel_um / 1000] * 3)
    metadata = {"phase": str(phase) if phase else None}
    title = f"Fourier ptychography of {file.name}"
    report_result(result, report_options, title=title, out=out, metadata=metadata, notes=notes)
