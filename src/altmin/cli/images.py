"""Options and output checks that the imaging commands share."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from altmin.cli.execution import check_outputs
from altmin.cli.options import create_read_option

ImageFile = Annotated[
    Path | None,
    Option("--out", "-o", metavar="FILE", help="Write .nii, .nii.gz, .tif, .cfl or .npy."),
]


def create_image_option(text: str, metavar: str, *names: str, **settings: Any) -> Any:
    return create_read_option(text, *names, metavar=metavar, **settings)


def check_image_outputs(
    inputs: Sequence[Path | str | None],
    out: Path | None,
    *other_outputs: Path | None,
    report: Path | None,
) -> None:
    """Apply `check_outputs` to all files of each input and output, such as a cfl and hdr pair."""
    from altmin.io.images.arrays import check_image_name, list_source_files

    check_image_name(out)
    input_files = [path for name in filter(None, inputs) for path in list_source_files(Path(name))]
    outputs = [path for path in (out, *other_outputs) if path]
    output_files = [[path] if path.is_dir() else list_source_files(path) for path in outputs]
    check_outputs(input_files, *chain.from_iterable(output_files), report=report)
