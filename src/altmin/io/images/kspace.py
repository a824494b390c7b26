"""Reading of k-space, masks, coil maps and trajectories, with inference of their axes."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from altmin.core.arrays import Array
from altmin.core.errors import InputError
from altmin.io.images import arrays as images
from altmin.io.images import cfl
from altmin.io.images.ismrmrd import Header, find_ismrmrd_group, read_ismrmrd
from altmin.io.images.raw_scan import AXES, RawScan, transform_readout_axis

# The array names that are recognised for each role, in order of precedence.
DEFAULT_NAMES = {
    "kspace": ("kspace", "kdata", "ksp", "kspacedata", "rawdata", "raw", "data", "k", "y"),
    "mask": ("mask", "samp", "sampling", "samplingmask", "pattern"),
    "sensitivities": ("sensitivities", "sens", "smaps", "sensmaps", "maps", "csm", "b1"),
    "trajectory": ("trajectory", "traj", "ktraj", "coord", "coords", "k"),
}
ALIASES = {"spokes": "y", "readouts": "y", "samples": "x", "ky": "y", "kx": "x", "time": "frames"}
ALIASES |= {axis[:-1]: axis for axis in AXES[:3]}
# A longer axis is taken to index frames.
MAX_COILS = 128


def read_scan(path: Path, sources: Mapping[str, str | None], axes: Sequence[str] = ()) -> RawScan:
    """Read an MRI scan.

    `sources` maps keys of `DEFAULT_NAMES` to an array name or to another file. `axes` labels the
    axes of k-space; if it is empty, they are inferred from the format and the data.
    """
    path = images.resolve_path(path)
    arrays = images.open_arrays(path)
    suffix = path.suffix.lower()
    if (
        suffix in images.HDF5_SUFFIXES
        and not sources.get("kspace")
        and (group := find_ismrmrd_group(path))
    ):
        scan = read_ismrmrd(path, group)
        arrays = {}
        auxiliary = _read_auxiliary(path, arrays, sources)
        labels = list(AXES)
        kspace = scan.kspace
    else:
        name = sources.get("kspace") or images.select_array_name(
            path, arrays, DEFAULT_NAMES["kspace"], "--kspace"
        )
        kspace = images.read_array(path, name, arrays)
        auxiliary = _read_auxiliary(
            path, {key: arrays[key] for key in arrays if key != name}, sources
        )
        is_fastmri = suffix in images.HDF5_SUFFIXES and name == "kspace" and kspace.ndim in (3, 4)
        if axes:
            kspace, labels = _apply_user_axes(kspace, axes)
        elif suffix in images.BART_SUFFIXES:
            labels = _label_bart_axes(path, kspace.shape, "trajectory" in auxiliary)
        elif is_fastmri:
            labels = [*["slices", "coils"][: kspace.ndim - 2], "y", "x"]
        else:
            kspace = kspace.squeeze()
            labels = _infer_axis_labels(kspace, auxiliary, matlab=suffix == ".mat")
        scan = RawScan(_arrange_axes(kspace, labels))
        if suffix in images.BART_SUFFIXES and not axes and labels[0] == "slices":
            scan.kspace = transform_readout_axis(scan.kspace)
        if is_fastmri:
            _add_geometry(path, scan)
    sizes = dict(zip(labels, kspace.shape, strict=True))
    sizes = {label: size for label, size in sizes.items() if size > 1}
    scan.notes.append(f"Read k-space as {', '.join(f'{n} {axis}' for axis, n in sizes.items())}.")
    if "trajectory" in auxiliary:
        parts = [
            _align_auxiliary("trajectory", component, sizes, labels)
            for component in _split_trajectory(auxiliary)
        ]
        scan.trajectory = np.stack(parts, -1)
    if "mask" in auxiliary:
        scan.mask = _align_auxiliary("mask", auxiliary["mask"], sizes, labels)
    if (maps := auxiliary.get("sensitivities")) is not None:
        # BART's ecalib writes two sets of maps by default. Use the first.
        maps = maps[:, :, :, :, :1] if maps.ndim == cfl.DIMENSION_COUNT else maps
        if scan.trajectory is None:
            scan.sensitivities = _align_auxiliary("sensitivities", maps, sizes, labels)
        else:
            coils_first = maps.squeeze().shape[0] == scan.kspace.shape[2] or maps.squeeze().ndim < 3
            order = ["coils", "y", "x"] if coils_first else ["y", "x", "coils"]
            scan.sensitivities = _arrange_axes(maps.squeeze(), order[-maps.squeeze().ndim :])
            scan.shape = scan.sensitivities.shape[-2:]
    return scan


def _read_auxiliary(
    path: Path, arrays: images.Variables, sources: Mapping[str, str | None]
) -> dict[str, Array]:
    auxiliary = images.read_auxiliary_arrays(
        path, arrays, sources, dict(list(DEFAULT_NAMES.items())[1:])
    )
    # BART stores everything as complex.
    if "mask" in auxiliary and auxiliary["mask"].dtype.kind == "c":
        auxiliary["mask"] = np.abs(auxiliary["mask"])
    return auxiliary


def _apply_user_axes(kspace: Array, axes: Sequence[str]) -> tuple[Array, list[str]]:
    labels = [ALIASES.get(axis.lower(), axis.lower()) for axis in axes]
    if len(set(labels) & set(AXES)) < len(labels):
        raise InputError(f"--axes takes each of {', '.join(AXES)} once at most, not {list(axes)}.")
    if len(labels) not in (kspace.ndim, kspace.squeeze().ndim):
        shape = kspace.squeeze().shape
        raise InputError(f"--axes names {len(labels)} axes, but k-space has shape {shape}.")
    return (kspace if len(labels) == kspace.ndim else kspace.squeeze()), labels


def _label_bart_axes(path: Path, shape: tuple[int, ...], on_trajectory: bool) -> list[str]:
    labels = [f"dimension {axis}" for axis in range(cfl.DIMENSION_COUNT)]
    spatial = [1, 2] if on_trajectory else [axis for axis in range(3) if shape[axis] > 1]
    for axis, label in zip(spatial[::-1], ("x", "y", "slices"), strict=False):
        labels[axis] = label
    time_axes = (axis for axis in (cfl.FRAME_AXIS, 5, 11) if shape[axis] > 1)
    labels[cfl.COIL_AXIS] = "coils"
    labels[next(time_axes, cfl.FRAME_AXIS)] = "frames"
    if len(spatial) < 3:
        labels[cfl.SLICE_AXIS] = "slices"
    for label, size in zip(labels, shape, strict=True):
        if size > 1 and label not in AXES:
            raise InputError(f"{path} has {size} entries in {label}. Name its axes with --axes.")
    return labels


def _infer_axis_labels(kspace: Array, auxiliary: Mapping[str, Array], matlab: bool) -> list[str]:
    """Label the axes of `kspace`. The sampling mask varies between frames, but not coils."""
    shape = kspace.shape
    if not 2 <= len(shape) <= len(AXES):
        raise InputError(f"K-space of shape {shape} has too few or too many axes; see --axes.")
    front, back = min(shape[:2]), min(shape[-2:])
    has_space_first = not front <= min(32, back - 1) if matlab else back <= min(32, front - 1)
    has_space_first = matlab if "trajectory" in auxiliary else has_space_first
    other_axes = list(range(2, len(shape)) if has_space_first else range(len(shape) - 2))
    is_nonzero = np.nan_to_num(kspace) != 0

    def is_frame_axis(axis: int) -> bool:
        planes = np.count_nonzero(np.moveaxis(is_nonzero, axis, 0).reshape(shape[axis], -1), 1)
        if is_nonzero.any(axis).sum() > 1.05 * planes.max() or shape[axis] > MAX_COILS:
            return True
        if (maps := auxiliary.get("sensitivities")) is not None:
            return shape[axis] not in maps.shape
        auxiliary_shapes = [other.squeeze().shape for role, other in auxiliary.items()]
        min_ndim = 3 + ("trajectory" in auxiliary and auxiliary["trajectory"].dtype.kind != "c")
        return any(min_ndim <= len(other) and shape[axis] in other for other in auxiliary_shapes)

    is_frames = [is_frame_axis(axis) for axis in other_axes[-2:]]
    other_labels = list(AXES[3 - len(other_axes) : 3])
    if is_frames == [True]:
        other_labels = ["frames"]
    elif is_frames == [False, True]:
        other_labels[-2:] = "coils", "frames"
    return ["y", "x", *other_labels] if has_space_first else [*other_labels, "y", "x"]


def _arrange_axes(array: Array, labels: Sequence[str]) -> Array:
    """Transpose and expand `array` to the five `AXES`. Other labels must have length one."""
    known = [label for label in labels if label in AXES]
    array = array.reshape(
        [n for label, n in zip(labels, array.shape, strict=True) if label in AXES]
    )
    array = array.transpose([known.index(axis) for axis in AXES if axis in known])
    return np.expand_dims(array, tuple(k for k, axis in enumerate(AXES) if axis not in known))


def _align_auxiliary(
    role: str, array: Array, sizes: Mapping[str, int], labels: Sequence[str]
) -> Array:
    """Arrange an auxiliary array, whose axes are a subsequence of those of k-space."""
    if array.ndim == len(labels):
        lengths = zip(labels, array.shape, strict=True)
        if all(length in (1, sizes.get(label)) for label, length in lengths):
            return _arrange_axes(array, labels)
    shape = array.squeeze().shape
    unlikely_label = "frames" if role == "sensitivities" else "coils"
    candidates = [
        candidate
        for candidate in combinations(sizes, len(shape))
        if tuple(map(sizes.get, candidate)) == shape
    ]
    if not candidates:
        expected = ", ".join(f"{n} {axis}" for axis, n in sizes.items() if axis != unlikely_label)
        raise InputError(f"The shape {shape} of the {role} does not fit k-space's {expected}.")
    best = max(
        candidates,
        key=lambda candidate: (
            unlikely_label not in candidate,
            "x" in candidate,
            "y" in candidate,
            "frames" in candidate,
        ),
    )
    return _arrange_axes(array.squeeze(), best)


def _split_trajectory(auxiliary: Mapping[str, Array]) -> tuple[Array, Array]:
    """Return the trajectory's ky and kx."""
    points = auxiliary["trajectory"]
    if points.ndim == cfl.DIMENSION_COUNT and len(points) == 3:
        if points[2].any():
            raise InputError("The trajectory is three-dimensional, and only planes are supported.")
        return points[:1].real, points[1:2].real
    if points.dtype.kind == "c":
        return points.real, points.imag
    if 2 not in (points.shape[0], points.shape[-1]):
        raise InputError(f"A trajectory has (ky, kx) on its last axis, not shape {points.shape}.")
    ky, kx = np.moveaxis(points, -1 if points.shape[-1] == 2 else 0, 0)
    return ky, kx


def _add_geometry(path: Path, scan: RawScan) -> None:
    """Set the crop and spacing from a fastMRI file's ISMRMRD header. Its readout axis is y."""
    with images.open_hdf5(path) as file:
        if "ismrmrd_header" not in file:
            return
        header = Header.parse(path, file["ismrmrd_header"][()])
    crop_shape, spacing = header.compute_geometry(np.array([*scan.kspace.shape[-2:], 1]))
    scan.crop = tuple(crop_shape[:2].tolist())
    scan.spacing = None if spacing is None else tuple(spacing[[2, 0, 1]].tolist())
