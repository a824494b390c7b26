import base64
import re
from pathlib import Path

import nibabel
import numpy as np
import pytest
import scipy.io
import tifffile

from altmin.io.images.arrays import open_arrays
from altmin.io.images.cfl import read_cfl, write_cfl
from altmin.io.images.kspace import read_scan
from altmin.metrics import relative_error
from altmin.operators import Fourier
from altmin.operators.kspace import TrajectorySamples
from altmin.synthetic import scans
from benchmarks.imaging.scans import simulate, to_kspace

SHAPE, FRAMES, COILS = (40, 36), 5, 3
MAPS = scans.coil_sensitivities(SHAPE, COILS)
CASE = simulate(scans.phantom(SHAPE, FRAMES), scans.line_mask(SHAPE, 24, FRAMES), MAPS)
KSPACE = CASE.kspace.astype(np.complex64)
ZERO_FILLED_OPTIONS = "--method", "zero_filled"


def build_header(encoded, recon, trajectory="cartesian", extra=""):
    def format_space(name, sides):
        size = "".join(f"<{a}>{n}</{a}>" for a, n in zip("xyz", sides, strict=True))
        mm = "".join(f"<{a}>{n * k}</{a}>" for a, n, k in zip("xyz", sides, (2, 3, 5), strict=True))
        return (
            f"<{name}><matrixSize>{size}</matrixSize><fieldOfView_mm>{mm}</fieldOfView_mm></{name}>"
        )

    return (
        '<?xml version="1.0"?><ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD"><encoding>'
        f"{format_space('encodedSpace', encoded)}{format_space('reconSpace', recon)}{extra}"
        f"<trajectory>{trajectory}</trajectory></encoding></ismrmrdHeader>"
    )


def write_ismrmrd(text, readouts):
    """Each readout is its values, its flags, its counters and maybe its trajectory."""
    ismrmrd = pytest.importorskip("ismrmrd")
    with ismrmrd.Dataset("scan.h5") as file:
        file.write_xml_header(text)
        for values, flags, counters, *points in readouts:
            readout = ismrmrd.Acquisition.from_array(values.astype(np.complex64), *points)
            readout.center_sample = counters.pop("centre", values.shape[1] // 2)
            for flag in flags:
                readout.set_flag(flag)
            for name, value in counters.items():
                setattr(readout.idx, name, value)
            file.append_acquisition(readout)


def test_a_series_is_reconstructed_and_reported(run_cli):
    np.savez("scan.npz", KSpace=KSPACE, mask=CASE.mask, sens=MAPS, notes=np.arange(3))
    summary = run_cli("mri", "scan.npz", "-o", "x.npy", "--report", "x.html", "--json", "--strict")
    assert summary["notes"] == ["Read k-space as 5 frames, 3 coils, 40 y, 36 x."]
    assert relative_error(np.load("x.npy"), CASE.truth) < 0.05
    svg = base64.b64decode(re.search('base64,([^"]+)', Path("x.html").read_text("utf-8"))[1])
    assert svg.count(b"<animate ") == FRAMES
    assert b"Zero filling" in svg


@pytest.mark.parametrize(
    "layout", ["matlab", "matlab_coils_first", "matlab73", "cfl", "hdf5", "npy_last", "stated"]
)
def test_every_layout_gives_the_same_scan(run_cli, layout):
    last, axes, sources = KSPACE.transpose(2, 3, 0, 1), (), {}
    if layout.startswith("matlab"):
        name, stored = "s.mat", last.swapaxes(2, 3) if "coils" in layout else last
        variables = {"kdata": stored, "b1": np.moveaxis(MAPS, 0, -1)}
        scipy.io.savemat(name, variables)
        if layout == "matlab73":
            with pytest.importorskip("h5py").File(name, "w", userblock_size=512) as file:
                for key, array in variables.items():
                    file[key] = np.rec.fromarrays([array.T.real, array.T.imag], names="real,imag")
                    file[key].attrs["MATLAB_class"] = np.bytes_("double")
            with open(name, "r+b") as stream:
                stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    elif layout == "cfl":
        name, sources = "s", {"sensitivities": "maps", "mask": "pattern.hdr"}
        Path("s.hdr").write_text("# Dimensions\n40 36 1 3 1 1 1 1 1 1 5\n# Creator\nBART\n")
        KSPACE.transpose(0, 1, 3, 2).tofile("s.cfl")
        write_cfl(Path("maps.cfl"), np.stack([MAPS, 0 * MAPS]), (4, 3, 0, 1))
        write_cfl(Path("pattern.cfl"), CASE.mask[..., 0], (10, 0))
    elif layout == "hdf5":
        with pytest.importorskip("h5py").File(name := "s.hdf5", "w") as file:
            file["scan/ksp"], file["scan/sampling"] = KSPACE, CASE.mask
    else:
        np.save(name := "s.npy", last if layout == "npy_last" else KSPACE.transpose(2, 0, 3, 1))
        axes = () if layout == "npy_last" else ("y", "Frame", "x", "coils")
    scan = read_scan(Path(name), sources, axes)
    np.testing.assert_array_equal(scan.kspace, KSPACE[None])
    if scan.sensitivities is not None:
        np.testing.assert_allclose(scan.sensitivities, MAPS[None, None], atol=1e-6)
    if scan.mask is not None:
        assert (scan.mask == CASE.mask[None, :, None]).all()


def test_three_axes_are_coils_or_frames_by_their_sampling(run_cli):
    np.save("coils.npy", KSPACE[0])
    tifffile.imwrite("frames.tif", KSPACE[:, 0])
    assert run_cli("mri", "coils.npy", *ZERO_FILLED_OPTIONS, "--json")["shape"] == [40, 36]
    assert run_cli("mri", "frames.tif", *ZERO_FILLED_OPTIONS, "--json")["shape"] == [5, 40, 36]


def test_fastmri_slices_are_cropped_and_sized(run_cli):
    truth, mask = CASE.truth[:2], CASE.mask[0, 2:-2, 0]
    with pytest.importorskip("h5py").File("knee.h5", "w") as file:
        file["kspace"], file["mask"] = to_kspace(truth), mask
        file["ismrmrd_header"] = build_header((40, 36, 1), (20, 30, 1))
    run_cli("mri", "knee.h5", *ZERO_FILLED_OPTIONS, "-o", "x.nii.gz")
    image, expected = nibabel.load("x.nii.gz"), Fourier(SHAPE).H @ (to_kspace(truth) * mask)
    assert image.header.get_zooms() == (3, 2, 5)
    np.testing.assert_allclose(image.get_fdata().T, abs(expected)[:, 10:30, 3:33], atol=1e-5)
    assert run_cli("mri", "knee.h5", *ZERO_FILLED_OPTIONS, "--slice", 2, "--json")["shape"] == [
        20,
        30,
    ]
    assert "no slice 3" in run_cli("mri", "knee.h5", "--slice", 3, code=1).output


def test_ismrmrd_readouts_are_indexed_by_their_headers(run_cli):
    ismrmrd = pytest.importorskip("ismrmrd")
    readouts = [(np.ones((COILS, 7)), [ismrmrd.ACQ_IS_NOISE_MEASUREMENT], {})]
    for frame, row in np.argwhere(CASE.mask[..., 0]).tolist():
        line, counters = KSPACE[frame, :, row], {"phase": frame, "kspace_encode_step_1": row + 3}
        if row == 20:
            readouts += [(line * k, [], counters | {"average": k}) for k in (0, 2)]
        elif row == 21:
            readouts.append((line[:, ::-1], [ismrmrd.ACQ_IS_REVERSE], counters))
        else:
            readouts.append((line[:, 4:], [], counters | {"centre": 14}))
    step = "<kspace_encoding_step_1><center>23</center></kspace_encoding_step_1>"
    limits = f"<encodingLimits>{step}</encodingLimits>"
    write_ismrmrd(build_header((36, 40, 1), (18, 40, 1), extra=limits), readouts)
    scan = read_scan(Path("scan.h5"), {})
    np.testing.assert_array_equal(scan.kspace[0, ..., 4:], KSPACE[..., 4:])
    assert (scan.crop, scan.spacing) == ((40, 18), (5, 3, 2))


def test_ismrmrd_with_a_separate_calibration_scan(run_cli):
    ismrmrd = pytest.importorskip("ismrmrd")
    full, flags = to_kspace(CASE.truth[0] * MAPS), [ismrmrd.ACQ_IS_PARALLEL_CALIBRATION]
    readouts = [(full[:, row], [], {"kspace_encode_step_1": row}) for row in range(0, 40, 2)]
    readouts += [(7 * full[:, row], flags, {"kspace_encode_step_1": row}) for row in range(8, 32)]
    mode = "<parallelImaging><calibrationMode>separate</calibrationMode></parallelImaging>"
    write_ismrmrd(build_header((36, 40, 1), (36, 40, 1), extra=mode), readouts)
    run_cli("mri", "scan.h5", "-o", "x.tif")
    assert relative_error(tifffile.imread("x.tif"), CASE.truth[0]) < 0.1


def test_volumes_become_slices_along_the_readout(run_cli):
    volume = np.moveaxis(scans.phantom((10, 12), 4), 0, -1) + 1
    full = Fourier(volume.shape) @ volume
    steps = [{"kspace_encode_step_2": z, "kspace_encode_step_1": y} for z, y in np.ndindex(10, 12)]
    readouts = [(full[*step.values()][None], [], step) for step in steps]
    write_ismrmrd(build_header((4, 12, 10), (4, 12, 10)), readouts)
    write_cfl(Path("scan.cfl"), full, (1, 2, 0))
    for name in ("scan.h5", "scan.cfl"):
        run_cli("mri", name, *ZERO_FILLED_OPTIONS, "-o", "x.npy")
        np.testing.assert_allclose(np.load("x.npy"), np.moveaxis(volume, -1, 0), atol=1e-5)


@pytest.mark.parametrize("name", ["scan.h5", "scan.cfl", "scan.npz", "scan.mat"])
def test_trajectories(run_cli, name):
    points = scans.radial_trajectory(SHAPE, 20, 2)
    values = [
        TrajectorySamples((1, *SHAPE), frame_points.reshape(-1, 2)) @ (image * MAPS)[:, None]
        for image, frame_points in zip(CASE.truth, points, strict=False)
    ]
    values = np.reshape(values, (2, COILS, 20, -1))
    np.savez("scan.npz", kspace=values, traj=points)
    scipy.io.savemat("scan.mat", {"kdata": values.T.swapaxes(2, 3), "k": (points @ [1, 1j]).T})
    write_cfl(Path("scan.cfl"), values, (10, 3, 2, 1))
    write_cfl(Path("traj.cfl"), points @ np.eye(2, 3), (10, 2, 1, 0))
    units = (points / SHAPE)[..., ::-1].astype(np.float32)
    readouts = [(values[t, :, s], [], {"repetition": t}, units[t, s]) for t, s in np.ndindex(2, 20)]
    write_ismrmrd(build_header((80, 20, 1), (36, 40, 1), "radial"), readouts)
    extra = ["--trajectory", "traj"] * (name == "scan.cfl") + ["--shape", *SHAPE] * (
        "h5" not in name
    )
    run_cli("mri", name, *extra, "-o", "x.cfl")
    estimate = np.moveaxis(read_cfl(Path("x.cfl")).squeeze(), -1, 0)
    assert relative_error(abs(estimate), CASE.truth[:2]) < 0.3


def test_tiff_directory_is_read_in_natural_order(run_cli):
    Path("stack").mkdir()
    for number in (1, 2, 10):
        tifffile.imwrite(f"stack/view{number}.TIF", np.full((4, 5), number, np.uint16))
    assert open_arrays(Path("stack"))["stack"]()[:, 0, 0].tolist() == [1, 2, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["two.npz"], "Name the one to use with --kspace"),
        (["two.npz", "--kspace", "c"], "has no 'c'"),
        (["two.npz", "--kspace", "a", "--mask", "b"], "of the mask does not fit"),
        (["two.npz", "--kspace", "a", "--axes", "y,x"], "names 2 axes"),
        (["two.npz", "-o", "x.png"], "must end in"),
        (["cut.cfl"], "header calls for"),
        (["cut", "-o", "cut.cfl"], "also an input"),
        (["junk.h5"], "not an HDF5 file"),
        (["junk.tif"], "cannot be read as a TIFF"),
        (["gone.npy"], "No such file"),
    ],
)
def test_invalid_files_report_their_cause(run_cli, arguments, message):
    if "junk.h5" in arguments:
        pytest.importorskip("h5py")
    np.savez("two.npz", a=KSPACE, b=np.ones((7, 7)))
    Path("cut.hdr").write_text("# Dimensions\n40 36\n")
    for name in ("cut.cfl", "junk.h5", "junk.tif"):
        Path(name).write_bytes(b"12345678")
    assert message in run_cli("mri", *arguments, code=1).output
