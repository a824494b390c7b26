import numpy as np
import pytest

from altmin.imaging import ct
from altmin.metrics import relative_error
from altmin.operators import Radon
from altmin.synthetic.scans import phantom

ANGLES = np.arange(36) * 5.0


def simulate_scan(image, angles=ANGLES):
    sinogram = Radon(len(image), angles) @ image
    return sinogram + np.random.default_rng(0).normal(0, 0.005 * sinogram.max(), sinogram.shape)


def assert_calibrated(result, truth, factor=2):
    assert 1 / factor < result.error_estimate / relative_error(result.estimate, truth) < factor


@pytest.mark.parametrize("method", ["auto", "tv", "fbp"])
def test_error_estimate_includes_detail_that_the_projector_attenuates(method):
    image = phantom((64, 64))
    angles = np.arange(60) * 3.0
    result = ct(Radon(64, angles) @ image, angles, method=method)
    assert result.verdict == "approximate"
    assert_calibrated(result, image)


CORRUPTIONS = {
    "ring artefacts": lambda y: y + np.random.default_rng(1).normal(0, 0.03 * y.max(), (48, 1)),
    "beam hardening": lambda y: y - 0.2 * y**2 / y.max(),
    "through air": lambda y: y + 0.08 * y.max(),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_systematic_errors_are_measured_and_named(textured_phantom, cause):
    result = ct(CORRUPTIONS[cause](simulate_scan(textured_phantom)), ANGLES)
    assert cause in result.reason
    assert_calibrated(result, textured_phantom, 2.5)


def test_wrong_angles_are_measured_and_named(textured_phantom):
    result = ct(simulate_scan(textured_phantom), 1.07 * ANGLES)
    assert "check `angles`" in result.reason
    assert_calibrated(result, textured_phantom, 3)


def test_a_blank_view_that_is_not_held_out_is_counted(textured_phantom):
    sinogram = simulate_scan(textured_phantom)
    sinogram[:, 7] = 0
    assert_calibrated(ct(sinogram, ANGLES), textured_phantom)


def test_an_object_that_fills_the_disc_has_no_artefact():
    image = 1.0 * Radon(48, ANGLES).disc * np.linspace(1, 2, 48)
    assert "comes from" not in ct(simulate_scan(image), ANGLES).reason


@pytest.mark.parametrize(
    "angles", [np.arange(36) * 3.0, np.add.outer([0, 90], np.arange(18) * 2.0).ravel()]
)
def test_error_estimate_includes_missing_wedges(textured_phantom, angles):
    result = ct(simulate_scan(textured_phantom, angles), angles)
    assert "missing wedge" in result.reason
    assert_calibrated(result, textured_phantom, 2.5)


def test_a_slice_of_noise_does_not_affect_the_stack(textured_phantom):
    noise = np.random.default_rng(0).normal(0, 0.02, (48, len(ANGLES)))
    sinogram = simulate_scan(textured_phantom)
    result = ct([noise, sinogram], ANGLES)
    assert result.verdict == "approximate"
    assert "unreliable (1)" in result.reason
    assert "those of slice 2" in result.reason
    assert result.regularisation == pytest.approx(ct(sinogram, ANGLES).regularisation, rel=0.1)
    assert_calibrated(result, [0 * textured_phantom, textured_phantom])


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("seed", range(8))
def test_degenerate_scans_give_finite_results(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(8, 12)
    angles = rng.choice(np.arange(0.0, 180, 15), rng.integers(2, 10), replace=False).repeat(2)
    image = [np.zeros, np.ones, rng.standard_normal, rng.random][seed % 4]((size, size))
    result = ct([Radon(size, angles) @ image] * 2, angles)
    assert np.isfinite(result.estimate).all()
    assert result.error_estimate is None or np.isfinite(result.error_estimate)
    assert result.verdict != "exact"
