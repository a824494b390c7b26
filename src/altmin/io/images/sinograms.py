"""Reading of CT sinograms and their angles."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.io.images import arrays as images

AXES = ("slices", "detectors", "views")
# The last names of each row are those of Data Exchange files (De Carlo et al., 2014).
SINOGRAM_NAMES = ("sinogram", "sinograms", "sino", "projections", "data")
AUXILIARY_NAMES = {
    "angles": ("angles", "degrees", "theta"),
    "flat": ("flat", "flats", "datawhite"),
    "dark": ("dark", "darks", "datadark"),
}
# The floor on the transmitted fraction of a ray, which keeps its logarithm finite.
MIN_TRANSMISSION = 1e-6


def read_sinograms(
    path: Path,
    name: str | None,
    sources: Mapping[str, str | None],
    angle_range: tuple[float, float] | None,
    axes: Sequence[str],
    slice_number: int | None,
) -> tuple[Array, Array, list[str]]:
    """Return line integrals ([slices,] detectors, views), angles, and notes on the conversion.

    `sources` maps keys of `AUXILIARY_NAMES` to an array name or to another file. `angle_range`
    gives evenly spaced angles, `axes` labels the stored axes, and `slice_number` selects a slice,
    from 1.
    """
    arrays = images.open_arrays(path)
    name = name or images.select_array_name(path, arrays, SINOGRAM_NAMES, "--sinogram")
    values = images.read_array(path, name, arrays).squeeze()
    others = {key: read for key, read in arrays.items() if key != name}
    auxiliary = images.read_auxiliary_arrays(path, others, sources, AUXILIARY_NAMES)
    if angle_range is None and "angles" not in auxiliary:
        raise InputError(
            f"{path} holds no angles. Pass --angles, or --range (such as --range 0 180)."
        )
    view_count = None if angle_range else auxiliary["angles"].size
    labels = _infer_axis_labels(values.shape, view_count, axes)
    sizes = dict(zip(labels, values.shape, strict=True))
    notes = [f"Read the scan as {', '.join(f'{n} {axis}' for axis, n in sizes.items())}."]
    if slice_number and slice_number > sizes.get("slices", 1):
        raise InputError(f"There is no slice {slice_number}: {path} has {sizes.get('slices', 1)}.")

    def arrange_axes(array: Array) -> Array:
        array = array.transpose([labels.index(axis) for axis in AXES if axis in labels])
        return array[slice_number - 1] if slice_number and array.ndim == 3 else array

    sinograms = arrange_axes(values)
    if "flat" in auxiliary:
        flat, dark = (
            arrange_axes(
                _average_exposures(key, auxiliary.get(key), values.shape, labels.index("views"))
            )
            for key in ("flat", "dark")
        )
        if not (flat > dark).all():
            raise InputError("The flat field must be brighter than the dark one in every cell.")
        sinograms = -np.log(np.maximum((sinograms - dark) / (flat - dark), MIN_TRANSMISSION))
        notes.append("Divided by the flat field, and took the negative logarithm.")
    elif "dark" in auxiliary:
        raise InputError("A dark field needs a flat field too: give --flat.")
    if angle_range:
        return sinograms, np.linspace(*angle_range, sizes["views"], endpoint=False), notes
    return sinograms, auxiliary["angles"].reshape(-1), notes


def _infer_axis_labels(
    shape: tuple[int, ...], view_count: int | None, axes: Sequence[str]
) -> list[str]:
    """Return `axes` if given, or else the first conventional order that has `view_count` views."""
    if len(shape) not in (2, 3):
        raise InputError(f"A scan has two or three axes, not shape {shape}.")
    if axes:
        if sorted(labels := [axis.lower() for axis in axes]) != sorted(AXES[-len(shape) :]):
            raise InputError(f"--axes must be {', '.join(AXES[-len(shape) :])}, in any order.")
        return labels
    orders = [["detectors", "views"], ["views", "detectors"]]
    if len(shape) == 3:
        orders = [["views", "slices", "detectors"], *(["slices", *order] for order in orders)]
    for order in orders:
        if view_count in (None, shape[order.index("views")]):
            return order
    raise InputError(f"There are {view_count:,} angles, but the scan has shape {shape}.")


def _average_exposures(
    name: str, field: Array | None, shape: tuple[int, ...], view_axis: int
) -> Array:
    """Average the exposures of a flat or dark `field`, in the shape of one view of the scan."""
    view_shape = (*shape[:view_axis], *shape[view_axis + 1 :])
    field = np.zeros(view_shape) if field is None else field.squeeze()
    field = np.expand_dims(field, view_axis) if field.shape == view_shape else field
    if (
        field.ndim != len(shape)
        or (*field.shape[:view_axis], *field.shape[view_axis + 1 :]) != view_shape
    ):
        raise InputError(f"The {name} field has shape {field.shape}, but a view has {view_shape}.")
    return field.mean(view_axis, np.float32, keepdims=True)
