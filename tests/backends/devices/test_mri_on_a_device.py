import numpy as np
import pytest

from altmin.imaging import dynamic_mri
from altmin.metrics import relative_error
from altmin.operators import Fourier
from altmin.synthetic.scans import coil_sensitivities, phantom, radial_mask

SHAPE, FRAMES = (32, 40), 6


def simulate_scan(coils, frames=FRAMES):
    truth, mask = phantom(SHAPE, frames), radial_mask(SHAPE, 10, frames)
    images = truth[:, None] * (coil_sensitivities(SHAPE, coils) if coils > 1 else 1)
    return (Fourier(SHAPE).forward(images) * mask[:, None]).astype(np.complex64), mask


@pytest.mark.parametrize(
    ("coils", "options"), [(1, {"real": True}), (3, {}), (3, {"method": "altgdmin_mri"})]
)
def test_the_series_is_that_of_the_host(remote, monkeypatch, coils, options):
    kspace, mask = simulate_scan(coils)
    expected = dynamic_mri(kspace, mask, **options)
    monkeypatch.setattr("altmin.imaging._mri.device_problem.BLOCK_PIXELS", 12 * mask[0].size)
    monkeypatch.setattr("altmin.imaging._mri.problem.MRIProblem._forward", None)
    result = dynamic_mri(remote.put(kspace), remote.put(mask), **options)
    actual = remote.read(result.estimate)
    assert (actual.dtype, result.verdict) == (expected.estimate.dtype, expected.verdict)
    assert relative_error(actual, expected.estimate) < 0.01
    assert relative_error(remote.read(result.naive), expected.naive) < 1e-5


def test_neither_kspace_nor_the_steps_come_to_the_host(remote):
    kspace, mask = simulate_scan(2)
    result = dynamic_mri(remote.put(kspace))
    assert max(remote.sizes) < kspace.size
    assert remote.sizes.count(mask.size) < 8 < result.iterations


def test_a_frame_without_samples_is_filled_in(remote):
    kspace, _ = simulate_scan(1)
    kspace[2] = 0
    actual = remote.read(dynamic_mri(remote.put(kspace)).estimate)
    assert relative_error(actual, dynamic_mri(kspace).estimate) < 0.01
