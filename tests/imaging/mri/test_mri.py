from functools import partial

import numpy as np
import pytest

import altmin
from altmin.imaging import dynamic_mri, mri
from altmin.metrics import relative_error
from altmin.operators.kspace import TrajectorySamples
from altmin.synthetic import scans
from benchmarks.imaging import scans as cases
from benchmarks.imaging.scans import simulate

SHAPE = (61, 54)
IMAGE, SERIES = scans.phantom(SHAPE), scans.phantom(SHAPE, 12)


def assert_accurate(result, truth, max_error):
    error = relative_error(result.estimate, truth)
    assert error < max_error
    assert result.verdict == "approximate"
    assert 0.5 < result.error_estimate / error < 2


@pytest.mark.parametrize("real", [True, False])
def test_a_phantom_is_exact(real):
    truth = scans.phantom((96, 101)) * (1 if real else 1 - 2j)
    result = mri(simulate(truth, scans.radial_mask(truth.shape, 24)).kspace, real=real)
    assert result.verdict == "exact"
    assert result.estimate.dtype == truth.dtype
    assert relative_error(result.estimate, truth) < 1e-10


def test_low_noise_is_not_exact():
    result = mri(simulate(IMAGE, scans.radial_mask(SHAPE, 30), noise=1e-6).kspace)
    assert result.verdict == "approximate"
    assert relative_error(result.estimate, IMAGE) < 1e-4


@pytest.mark.parametrize("method", ["auto", "tv", "wavelets"])
def test_a_noisy_image(method):
    case = simulate(IMAGE, scans.radial_mask(SHAPE, 30), noise=0.1)
    result = mri(case.kspace, case.mask, method=method)
    assert_accurate(result, IMAGE, 0.5 * relative_error(result.naive, IMAGE))
    assert result.noise_level == pytest.approx(0.1 * np.sqrt(np.mean(IMAGE**2)), rel=0.7)


@pytest.mark.parametrize("mask", [scans.radial_mask(SHAPE, 12, 12), scans.line_mask(SHAPE, 20, 12)])
def test_a_noisy_series(mask):
    case = simulate(SERIES, mask, noise=0.1)
    result, preview = (dynamic_mri(case.kspace, method=m) for m in ("auto", "altgdmin_mri"))
    assert_accurate(result, SERIES, relative_error(preview.estimate, SERIES))
    assert_accurate(preview, SERIES, 0.6 * relative_error(preview.naive, SERIES))


def test_empty_frame_is_interpolated():
    truth, mask = scans.phantom((32, 32), 75), scans.radial_mask((32, 32), 8, 75)
    mask[40] = False
    result = dynamic_mri(simulate(truth, mask).kspace, real=True)
    assert "no samples" in result.reason
    assert relative_error(result.estimate[40], truth[40]) < 0.15


@pytest.mark.parametrize("coils", [4, 20])
def test_coils_given_or_estimated(coils):
    maps = scans.coil_sensitivities(SHAPE, coils)
    uneven = maps * np.linspace(10, 50, SHAPE[1])
    mask = scans.radial_mask(SHAPE, 10, 6)
    assert_accurate(
        dynamic_mri(simulate(SERIES[:6], mask, uneven, 3).kspace, sensitivities=uneven),
        SERIES[:6],
        0.15,
    )
    result = dynamic_mri(simulate(SERIES[:6], mask, maps, 0.05).kspace)
    assert (
        relative_error(result.estimate[:, None] * result.sensitivities, SERIES[:6, None] * maps)
        < 0.15
    )


def test_a_spiral():
    turns = np.linspace(0, 1, 600) * np.exp(
        2j * np.pi * (np.linspace(0, 6, 600) + np.arange(3)[:, None] / 3)
    )
    points = np.stack([turns.real, turns.imag], -1) * np.array(SHAPE) / 2
    values = TrajectorySamples((1, *SHAPE), points.reshape(-1, 2)) @ IMAGE[None]
    result = mri(values.reshape(3, -1), trajectory=points, shape=SHAPE)
    assert relative_error(result.estimate, IMAGE) < 0.3 * relative_error(result.naive, IMAGE)


def test_full_sampling_gives_the_inverse_transform():
    truth = IMAGE + 0.02 * np.random.default_rng(0).standard_normal(SHAPE)
    result = mri(cases.to_kspace(truth))
    assert relative_error(result.estimate, truth) < 1e-12
    assert_accurate(result, IMAGE, 0.1)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [(np.arange(64) % 2 == 0, "Evenly spaced"), (np.arange(64) != 32, "never sampled")],
)
def test_unrecoverable_sampling_is_unreliable(rows, reason):
    with pytest.warns(altmin.UnreliableWarning, match=reason):
        mri(cases.to_kspace(scans.phantom((64, 64))), rows[:, None])


def test_regular_sampling_needs_calibration_or_maps():
    maps, rows = scans.coil_sensitivities((64, 64), 4), np.arange(64)[:, None] % 2 == 0
    case = simulate(scans.phantom((64, 64)), np.tile(rows, 64), maps, noise=0.05)
    with pytest.warns(altmin.UnreliableWarning, match="sample the centre"):
        mri(case.kspace)
    assert relative_error(mri(case.kspace, sensitivities=maps).estimate, case.truth) < 0.1


@pytest.mark.parametrize("rows", [scans.line_mask(SHAPE, 20)[:, 0], abs(np.arange(61) - 30) < 12])
def test_error_estimate_includes_never_sampled_points(rows):
    result = dynamic_mri(cases.to_kspace(SERIES), rows)
    assert 0.4 < result.error_estimate / relative_error(result.estimate, SERIES) < 2


def test_noise_alone_is_unreliable():
    noise = np.random.default_rng(0).standard_normal(SERIES.shape)
    with pytest.warns(altmin.UnreliableWarning):
        dynamic_mri(simulate(noise, scans.radial_mask(SHAPE, 8, 12)).kspace)


def test_the_common_keywords():
    kspace, states = simulate(SERIES, scans.radial_mask(SHAPE, 12, 12), noise=0.05).kspace, []
    result = dynamic_mri(kspace, truth=SERIES, callback=states.append, workers=1)
    assert result.history.error[-1] == relative_error(states[-1].estimate, SERIES)
    np.testing.assert_array_equal(dynamic_mri(kspace, workers=3).estimate, result.estimate)
    warm = dynamic_mri(kspace, start=result.estimate, truth=SERIES, max_iter=10)
    assert (warm.iterations, warm.converged) == (10, False)
    assert warm.history.error[0] < result.history.error[0]
    preview = partial(altmin.methods(dynamic_mri)["altgdmin_mri"], rank=2)
    assert dynamic_mri(kspace, method=preview).method == "altgdmin_mri"


@pytest.mark.parametrize(
    ("name", "lines", "bart_error"), [("brain", 4, 0.011), ("dce_abdomen", 16, 0.018)]
)
def test_real_series_beat_tuned_bart(data_directory, name, lines, bart_error):
    case = cases.load_series(data_directory, name, lines)
    assert_accurate(dynamic_mri(case.kspace, case.mask), case.truth, bart_error**0.5)


def test_real_coil_scan_predicts_held_out_samples(data_directory):
    kspace, mask, is_held_out = cases.load_coil_scan(data_directory)
    result = mri(kspace, mask)
    predicted = cases.to_kspace(result.estimate * result.sensitivities)
    assert relative_error(predicted[:, is_held_out], kspace[:, is_held_out]) < 0.29
