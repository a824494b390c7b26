import numpy as np
import pytest

from altmin import UnreliableWarning
from altmin.imaging import dynamic_mri, mri
from altmin.imaging._mri.slices import reconstruct_slices
from altmin.io.images.raw_scan import RawScan
from altmin.metrics import relative_error
from altmin.synthetic import scans
from benchmarks.structured.generators import add_noise, draw_complex, draw_smooth
from benchmarks.structured.kspace import compute_kspace, draw_anatomy
from benchmarks.structured.mri import sample_trajectory

IMAGE = draw_anatomy(np.random.default_rng(0))
ROWS = np.indices(IMAGE.shape)[0] - len(IMAGE) // 2


def simulate_kspace(images, noise=0.02):
    return add_noise(np.random.default_rng(0), compute_kspace(images), noise, noise)


def assert_calibrated(result, truth, factor=2):
    assert result.verdict == "approximate"
    assert 1 / factor < result.error_estimate / relative_error(result.estimate, truth) < factor


def test_error_estimate_includes_the_corners_beyond_radial_spokes():
    image = scans.phantom((64, 64))
    trajectory = scans.radial_trajectory(image.shape, 30, 4)[:, :, ::2]
    result = dynamic_mri(
        sample_trajectory(image, trajectory), trajectory=trajectory, shape=(64, 64)
    )
    assert "region of k-space" in result.reason
    assert_calibrated(result, [image] * 4)


def test_golden_angle_corners_are_estimated_without_a_refit(monkeypatch):
    monkeypatch.setattr(
        "altmin.imaging._mri.solver._refit_without_samples",
        lambda *_: pytest.fail("Expected no refit."),
    )
    series = scans.phantom((64, 64), 12)
    mask = scans.radial_mask((64, 64), 10, 12)
    assert_calibrated(dynamic_mri(compute_kspace(series) * mask, mask), series, 1.3)


def test_spikes_are_measured_and_named():
    kspace = simulate_kspace(IMAGE)
    kspace[5, 9] += 0.3 * np.abs(kspace).max()
    result = mri(kspace)
    assert "spikes" in result.reason
    assert_calibrated(result, IMAGE, 1.2)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_ghosts_are_measured_and_named(axes):
    kspace = simulate_kspace(IMAGE) * np.exp(0.3j * (ROWS % 2 - 0.5))
    result = mri(kspace.transpose(axes))
    assert "ghosts" in result.reason
    assert_calibrated(result, IMAGE.transpose(axes))


@pytest.mark.parametrize("seed", range(4))
def test_a_smooth_or_periodic_object_has_no_artefact(seed):
    image = draw_smooth(np.random.default_rng(seed), IMAGE.shape, 3) + seed * np.cos(
        np.pi * ROWS / 2
    )
    assert "comes from" not in mri(simulate_kspace(image)).reason


@pytest.mark.parametrize("fraction", [0.85, 1])
def test_zero_filling_has_a_calibrated_estimate(fraction):
    mask = scans.line_mask(IMAGE.shape, round(fraction * len(IMAGE)))
    assert_calibrated(mri(simulate_kspace(IMAGE, 0.05), mask, method="zero_filled"), IMAGE)


def test_uniform_undersampling_is_reliable_only_if_the_coils_unfold_it():
    maps = scans.coil_sensitivities(IMAGE.shape, 6)
    result = mri(simulate_kspace(maps * IMAGE), ROWS % 2 == 0, sensitivities=maps)
    assert_calibrated(result, IMAGE, 3)
    maps = np.broadcast_to(maps[:, :1], maps.shape)
    with pytest.warns(UnreliableWarning):
        mri(simulate_kspace(maps * IMAGE), ROWS % 2 == 0, sensitivities=maps)


def test_empty_slices_do_not_affect_the_stack():
    noise = 0.003 * draw_complex(np.random.default_rng(1), IMAGE.shape)
    kspace = np.stack([0 * noise, noise, simulate_kspace(IMAGE)])
    kspace *= scans.line_mask(IMAGE.shape, len(IMAGE) * 3 // 4)
    result = reconstruct_slices(RawScan(kspace[:, None, None]), range(3))
    assert "those of slice 3" in result.reason
    assert_calibrated(result, [0 * IMAGE, 0 * IMAGE, IMAGE])


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("method", ["auto", "zero_filled"])
@pytest.mark.parametrize("seed", range(6))
def test_degenerate_scans_give_finite_results(seed, method):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(8, 12, 2))
    image = [np.ones(shape), np.eye(*shape), rng.random(shape)][seed % 3]
    mask = scans.line_mask(shape, rng.integers(1, 9), rng=rng)
    result = mri(compute_kspace(image) * mask, method=method)
    assert np.isfinite(result.estimate).all()
    assert result.error_estimate is None or np.isfinite(result.error_estimate)
    assert result.verdict != "exact" or relative_error(result.estimate, image) < 1e-6
