import json

import numpy as np
import pytest
import tifffile
from skimage.transform import iradon, radon
from typer.testing import CliRunner

from altmin import InputError, UnreliableWarning
from altmin.cli import app
from altmin.imaging import ct
from altmin.metrics import relative_error
from altmin.operators import Radon
from altmin.synthetic.scans import phantom
from benchmarks.imaging.ct import load_head, simulate_sinogram

ANGLES = np.arange(20) * 9.0


@pytest.fixture(scope="module")
def sinogram(textured_phantom):
    return radon(textured_phantom, ANGLES)


@pytest.mark.parametrize("method", ["auto", "tv"])
@pytest.mark.parametrize("noise", [0.02, 0.05])
def test_beats_fbp_and_estimates_error(textured_phantom, method, noise):
    values, angles = simulate_sinogram(textured_phantom, 30, noise)
    result = ct(values, angles, method=method, truth=textured_phantom)
    error = relative_error(result.estimate, textured_phantom)
    assert error < 0.8 * relative_error(result.naive, textured_phantom)
    assert result.verdict == "approximate"
    assert 0.5 < result.error_estimate / error < 2
    assert result.noise_level == pytest.approx(
        np.std(values - radon(textured_phantom, angles)), rel=0.35
    )
    assert result.history.error[-1] == pytest.approx(error)


def test_piecewise_constant_prior_is_selected():
    image = phantom((128, 128))
    result = ct(*simulate_sinogram(image, 22))
    assert result.prior == "flat_regions"
    assert relative_error(result.estimate, image) < 0.02


def test_fbp_matches_scikit_image(sinogram):
    actual, expected = ct(sinogram, ANGLES, method="fbp").estimate, iradon(sinogram, ANGLES)
    inner = np.pad(Radon(44, [0]).disc, 2)
    np.testing.assert_allclose(actual * inner, expected * inner, atol=1e-5)


@pytest.mark.parametrize("method", ["auto", "fbp"])
@pytest.mark.parametrize("detector", ["flat", "arc"])
def test_fan_beam_matches_analytic_integrals(detector, method):
    centre, width, rotations = 4 - 3j, 2.5, np.exp(1j * np.radians(np.arange(60) * 6.0))
    cell_offsets = 1.5 * (np.arange(48) - 24)[:, None]
    # With x + iy and y upwards, the source starts above the image and turns anticlockwise.
    heading = -1j * np.exp(1j * cell_offsets / 120) if detector == "arc" else cell_offsets - 120j
    distances = ((centre / rotations - 40j) * np.conj(heading) / np.abs(heading)).imag
    values = np.sqrt(2 * np.pi) * width * np.exp(-(distances**2) / (2 * width**2))
    fan = {"spacing": 1.5, "source_distance": 40, "detector_distance": 80, "detector": detector}
    result = ct(values, np.arange(60) * 6, method=method, **fan)
    axis = 0.5 * (np.arange(48) - 24)
    image = np.exp(-(np.abs(axis - 1j * axis[:, None] - centre) ** 2) / (2 * width**2))
    assert result.pixel == pytest.approx(0.5)
    assert relative_error(result.estimate, image) < 0.04


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_scale_and_precision(sinogram, scale):
    values = (sinogram * scale).astype(np.float32)
    original, result = values.copy(), ct(values, ANGLES)
    assert result.estimate.dtype == np.float32
    assert relative_error(result.estimate / scale, ct(sinogram, ANGLES).estimate) < 1e-3
    np.testing.assert_array_equal(values, original)


def test_offset_rotation_axis_is_estimated(textured_phantom):
    result = ct(Radon(48, ANGLES, np.arange(48) - 22.5) @ textured_phantom, ANGLES)
    assert result.centre == pytest.approx(22.5, abs=0.02)
    assert relative_error(result.estimate, textured_phantom) < 0.1


def test_signed_images_shuffled_full_turns_and_corners(textured_phantom):
    angles = np.random.default_rng(0).permutation(np.arange(40) * 9.0)
    signed = textured_phantom * np.linspace(-1, 1, 48)
    result = ct(radon(signed, angles, circle=False), angles, size=48)
    assert not result.nonnegative
    assert relative_error(result.estimate, signed) < 0.2


def test_a_stack_with_a_blank_slice(textured_phantom, sinogram):
    result = ct([sinogram, 0 * sinogram, 3 * sinogram], ANGLES, start=[textured_phantom] * 3)
    assert (
        relative_error(
            result.estimate, [textured_phantom, 0 * textured_phantom, 3 * textured_phantom]
        )
        < 0.1
    )
    assert result.verdict == "approximate"


@pytest.mark.parametrize("message", ["wedge", "too few", "past the ends", "contradict"])
def test_unrecoverable_scans_are_unreliable(textured_phantom, sinogram, message):
    narrow = np.arange(40) * 1.0
    values, angles = {
        "wedge": (radon(textured_phantom, narrow), narrow),
        "too few": (sinogram[:, ::7], ANGLES[::7]),
        "past the ends": (sinogram[12:-12], ANGLES),
        "contradict": (sinogram, np.random.default_rng(0).permutation(ANGLES)),
    }[message]
    with pytest.warns(UnreliableWarning, match=message):
        ct(values, angles)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (lambda y: {"angles": np.radians(ANGLES)}, "radians"),
        (lambda y: {"angles": 0 * ANGLES}, "one angle"),
        (lambda y: {"sinogram": y.T}, "axis of views"),
        (lambda y: {"sinogram": y[0]}, "must be"),
        (lambda y: {"sinogram": np.where(y > 9, np.nan, y)}, "NaN"),
        (lambda y: {"sinogram": y + 0j}, "real"),
        (lambda y: {"sinogram": 1000 * np.exp(-y / 9)}, "intensities"),
        (lambda y: {"source_distance": 10}, "one unit"),
        (lambda y: {"detector_distance": 10}, "source_distance"),
        (lambda y: {"centre": 90}, "centre"),
        (lambda y: {"spacing": 0}, "spacing"),
        (lambda y: {"size": 10**6}, "size"),
        (lambda y: {"start": y}, "start"),
    ],
)
def test_invalid_input_raises(sinogram, override, message):
    with pytest.raises(InputError, match=message):
        ct(**{"sinogram": sinogram, "angles": ANGLES} | override(sinogram))


@pytest.mark.parametrize(
    ("views", "noise", "max_error"),
    [(22, 0, 0.065), (60, 0, 0.012), (22, 0.01, 0.09), (60, 0.01, 0.05)],
)
def test_a_real_head(data_directory, views, noise, max_error):
    image = load_head(data_directory / "imaging/ct_head.npz")
    result = ct(*simulate_sinogram(image, views, noise, seed=3))
    assert (error := relative_error(result.estimate, image)) < max_error
    assert 0.5 < result.error_estimate / error < 2.2


def run_ct(*arguments, code=0):
    outcome = CliRunner().invoke(
        app, ["ct", *map(str, arguments), "--json"], catch_exceptions=False
    )
    assert outcome.exit_code == code, outcome.output
    return json.loads(outcome.stdout)


def test_the_command_reads_either_layout(tmp_path, monkeypatch, sinogram):
    monkeypatch.chdir(tmp_path)
    np.savez("scan.npz", Sino=sinogram.T, theta=ANGLES)
    tifffile.imwrite("scan.tif", sinogram)
    run_ct("scan.npz", "-o", "first.npy", "--report", "page.html")
    run_ct("scan.tif", "--range", 0, 180, "-o", "second.tif")
    expected = ct(sinogram, ANGLES).estimate
    np.testing.assert_allclose(np.load("first.npy"), expected, atol=1e-4)
    np.testing.assert_allclose(tifffile.imread("second.tif"), expected, atol=1e-4)
    assert "one grey scale" in (tmp_path / "page.html").read_text("utf-8")
    assert "--range" in run_ct("scan.tif", code=1)["error"]
    assert "input" in run_ct("scan.tif", "-o", "scan.tif", code=1)["error"]


def test_the_command_reads_data_exchange(tmp_path, monkeypatch, textured_phantom, sinogram):
    monkeypatch.chdir(tmp_path)
    flat = np.random.default_rng(0).uniform(2e4, 4e4, (2, 48))
    counts = 100 + flat * np.exp(-sinogram.T[:, None] * [[0.1], [0.05]])
    with pytest.importorskip("h5py").File("scan.h5", "w") as file:
        file["exchange/data"], file["exchange/theta"] = counts.astype(np.uint16), ANGLES
        file["exchange/data_white"] = [flat + 90, flat + 110]
        file["exchange/data_dark"] = np.full((1, 2, 48), 100)
    run_ct("scan.h5", "--spacing", 0.1, "-o", "both.npy")
    assert relative_error(np.load("both.npy"), [textured_phantom, textured_phantom / 2]) < 0.1
    assert run_ct("scan.h5", "--slice", 2)["shape"] == [48, 48]
    assert "no slice 3" in run_ct("scan.h5", "--slice", 3, code=1)["error"]
