"""Reading of named arrays from image and measurement files, and writing of images."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.core.extras import import_optional
from altmin.io.formatting import format_names, quote_text
from altmin.io.images import cfl
from altmin.io.options import check_array_size
from altmin.io.storage.atomic import atomic_write
from altmin.io.variables import Variables, open_variables

TIFF_SUFFIXES = (".tif", ".tiff")
HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".mrd")
BART_SUFFIXES = (".cfl", ".hdr")
OUTPUT_SUFFIXES = (".nii", ".nii.gz", *TIFF_SUFFIXES, ".cfl", ".npy")


def resolve_path(path: Path) -> Path:
    """Return `path`, with ".cfl" appended if only that file exists: BART names omit the suffix."""
    cfl_path = Path(f"{path}.cfl")
    return cfl_path if not path.exists() and cfl_path.exists() else path


def list_source_files(path: Path) -> list[Path]:
    """Return the files that `path` denotes: a directory's TIFFs, a BART pair, or itself."""
    path = resolve_path(path)
    if path.is_dir():
        return list_files(path, TIFF_SUFFIXES)
    if path.suffix.lower() in BART_SUFFIXES:
        return [path.with_suffix(suffix) for suffix in BART_SUFFIXES]
    return [path]


def open_arrays(path: Path) -> Variables:
    """Map each array name in a file, or in a directory of TIFFs, to a function that reads it.

    A cfl file has BART's 16 axes. TIFF pages, or files in natural order, are on the leading axis.
    """
    path = resolve_path(path)
    path.stat()
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in TIFF_SUFFIXES:
        return {path.stem: partial(_read_tiffs, path)}
    if suffix in BART_SUFFIXES:
        return {path.stem: partial(cfl.read_cfl, path)}
    if suffix in HDF5_SUFFIXES:
        names: list[str] = []
        with open_hdf5(path) as file:
            file.visititems(lambda name, item: names.append(name) if _is_numeric(item) else None)
        return {name: partial(_read_dataset, path, name) for name in names}
    if suffix in (".npy", ".npz", ".mat"):
        return open_variables(path)
    raise InputError(f"{path} is not an npy, npz, MATLAB, HDF5, cfl or TIFF file.")


def find_array_name(arrays: Variables, default_names: Sequence[str]) -> str | None:
    """Match the first of `default_names`, ignoring case, underscores and enclosing groups."""
    normalized_names = {
        re.split(r"[./]", name)[-1].lower().replace("_", ""): name for name in arrays
    }
    return next(
        (normalized_names[name] for name in default_names if name in normalized_names), None
    )


def read_array(path: Path, name: str, arrays: Variables | None = None) -> Array:
    """Read the numeric array whose exact name is `name`."""
    arrays = open_arrays(path) if arrays is None else arrays
    if name not in arrays:
        raise InputError(
            f"{path} has no {quote_text(name)}. It holds {_format_array_names(arrays)}."
        )
    array = arrays[name]()
    if hasattr(array, "toarray"):
        check_array_size(path, array.shape, array.dtype.itemsize)
        array = array.toarray()
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufc" or not array.size:
        raise InputError(f"{quote_text(name)} in {path} is not an array of numbers.")
    return array


def select_array_name(
    path: Path, arrays: Variables, default_names: Sequence[str], option: str
) -> str:
    """Return one of `default_names`, or the only name. Otherwise ask the user for `option`."""
    if name := find_array_name(arrays, default_names) or (
        next(iter(arrays)) if len(arrays) == 1 else None
    ):
        return name
    raise InputError(
        f"{path} holds {_format_array_names(arrays)}. Name the one to use with {option}."
    )


def read_auxiliary_arrays(
    path: Path,
    arrays: Variables,
    sources: Mapping[str, str | None],
    default_names: Mapping[str, Sequence[str]],
) -> dict[str, Array]:
    """Read an array for each role in `default_names` that has one.

    `sources` maps a role to an array name or to another file, and overrides its default names.
    """
    auxiliary = {}
    for role, names in default_names.items():
        source = sources.get(role) or find_array_name(arrays, names)
        if source and source not in arrays and resolve_path(other_path := Path(source)).exists():
            other_arrays = open_arrays(other_path)
            name = select_array_name(other_path, other_arrays, names, f"the name {role}")
            auxiliary[role] = read_array(other_path, name, other_arrays)
        elif source:
            auxiliary[role] = read_array(path, source, arrays)
    return auxiliary


def _format_array_names(arrays: Variables) -> str:
    return format_names(list(map(quote_text, arrays))) or "no arrays"


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    h5py = import_optional("h5py", "imaging", f"Reading {path}")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is cut short, damaged or not an HDF5 file: {error}") from None


def _is_numeric(item: Any) -> bool:
    dtype = getattr(item, "dtype", np.dtype(object))
    return dtype.kind in "biufc" or dtype.names == ("real", "imag")


def _read_dataset(path: Path, name: str) -> Array:
    with open_hdf5(path) as file:
        dataset = file[name]
        is_self_contained = not (dataset.is_virtual or dataset.external)
        check_array_size(path, dataset.shape or (), dataset.dtype.itemsize, is_self_contained)
        array = np.asarray(dataset[()])
    return array["real"] + 1j * array["imag"] if array.dtype.names else array


def list_files(directory: Path, suffixes: Sequence[str]) -> list[Path]:
    """Return the non-hidden files of `directory` that have these `suffixes`, in natural order."""

    def get_natural_sort_key(file: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", file.name.lower())]

    files = (file for file in directory.iterdir() if not file.name.startswith("."))
    return sorted(
        (file for file in files if file.suffix.lower() in suffixes), key=get_natural_sort_key
    )


def _read_tiffs(path: Path) -> Array:
    tifffile = import_optional("tifffile", "imaging", f"Reading {path}")
    pages = []
    for file in list_source_files(path):
        try:
            with tifffile.TiffFile(file) as tiff:
                for series in tiff.series:
                    check_array_size(
                        file, series.shape, series.dtype.itemsize, not series.is_multifile
                    )
                    pages.append((file, series.asarray()))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A corrupt file raises many exception types.
            raise InputError(f"{file} cannot be read as a TIFF file: {error}") from None
    if not pages:
        raise InputError(f"{path} holds no TIFF images.")
    for file, page in pages:
        if page.shape != (first := pages[0][1].shape):
            raise InputError(f"{file} has an image of shape {page.shape}, and others {first}.")
    return pages[0][1] if len(pages) == 1 else np.stack([page for _, page in pages])


def check_image_name(path: Path | None) -> None:
    """Raise `InputError` if `write_image` has no format for `path`. Call it before solving."""
    if path and not path.name.lower().endswith(OUTPUT_SUFFIXES):
        raise InputError(f"Cannot write {path}: the name must end in {', '.join(OUTPUT_SUFFIXES)}.")


def write_image(
    path: Path, image: Array, axes: str | None = None, spacing: Sequence[float] | None = None
) -> None:
    """Write an image in the format that the suffix of `path` selects, atomically.

    `axes` is "YX", "TYX" for frames, "ZYX" for slices or "TZYX"; three are frames by default.
    `spacing` is the (z, y, x) size of a voxel in millimetres. npy and cfl keep complex values, and
    NIfTI and TIFF, which are for viewers, hold their magnitudes in single precision.
    """
    check_image_name(path)
    axes = axes or {2: "YX", 3: "TYX", 4: "TZYX"}[image.ndim]
    if (suffix := path.suffix.lower()) == ".cfl":
        bart_axes = {"T": cfl.FRAME_AXIS, "Z": cfl.SLICE_AXIS, "Y": 0, "X": 1}
        cfl.write_cfl(path, image, tuple(bart_axes[axis] for axis in axes))
        return
    with atomic_write(path) as temporary:
        if suffix == ".npy":
            with temporary.open("wb") as stream:
                np.save(stream, image)
            return
        volume = np.expand_dims(image, tuple(k for k, axis in enumerate("TZ") if axis not in axes))
        volume = (np.abs(volume) if np.iscomplexobj(volume) else volume).astype(np.float32)
        if suffix in TIFF_SUFFIXES:
            _write_tiff(temporary, volume, spacing)
        else:
            _write_nifti(temporary, volume, spacing)


def _write_tiff(path: Path, volume: Array, spacing: Sequence[float] | None) -> None:
    """Write an ImageJ hyperstack."""
    depth, pixel_height, pixel_width = spacing or (1, 1, 1)
    metadata = {"axes": "TZYX"} | ({"unit": "mm", "spacing": depth} if spacing else {})
    import_optional("tifffile", "imaging", "Writing TIFF").imwrite(
        path, volume, imagej=True, resolution=(1 / pixel_width, 1 / pixel_height), metadata=metadata
    )


def _write_nifti(path: Path, volume: Array, spacing: Sequence[float] | None) -> None:
    """Write axes (x, y, z, t), without a patient orientation."""
    nibabel = import_optional("nibabel", "imaging", "Writing NIfTI")
    image = nibabel.Nifti1Image((volume if len(volume) > 1 else volume[0]).T, None)
    image.header.set_zooms((*reversed(spacing or (1, 1, 1)), 1)[: image.ndim])
    image.header.set_xyzt_units("mm" if spacing else "unknown")
    with nibabel.openers.Opener(path, "wb") as stream:
        image.to_stream(stream)
