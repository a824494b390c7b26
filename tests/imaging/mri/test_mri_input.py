import numpy as np
import pytest

from altmin import InputError
from altmin.imaging import dynamic_mri, mri
from altmin.metrics import relative_error
from altmin.synthetic import scans
from benchmarks.imaging.scans import simulate, to_kspace

SHAPE = (40, 36)
MAPS = scans.coil_sensitivities(SHAPE, 3)
CASE = simulate(scans.phantom(SHAPE, 6), scans.radial_mask(SHAPE, 10, 6), noise=0.02)
KSPACE, MASK, FULL = CASE.kspace, CASE.mask, to_kspace(CASE.truth)
POINTS = scans.radial_trajectory(SHAPE, 8, 6)
TRAJECTORY_VALUES = np.ones(POINTS.shape[:-1], complex)


def undo_centring(array, axes=(1, 2)):
    return np.fft.ifftshift(array, axes)


@pytest.mark.parametrize(
    ("kspace", "keywords", "message"),
    [
        (undo_centring(KSPACE), {}, r"not centred.*axes=\(-2, -1\)"),
        (undo_centring(KSPACE, 2), {}, r"not centred.*axes=\(-1,\)"),
        (undo_centring(KSPACE), {"mask": undo_centring(MASK)}, "not centred"),
        (FULL, {"mask": undo_centring(MASK)}, "mask is not centred"),
        (KSPACE, {"mask": ~MASK}, "inverted"),
        (KSPACE, {"mask": MASK[:, 1:]}, r"mask has shape \(6, 39, 36\)"),
        (KSPACE, {"mask": MASK.T}, "another order"),
        (KSPACE, {"mask": MASK * 0.5}, "True and False"),
        (KSPACE, {"sensitivities": MAPS}, r"needs \(coils, y, x\) = \(1, 40, 36\)"),
        (KSPACE, {"sensitivities": np.zeros(SHAPE)}, "not all zero"),
        (KSPACE, {"start": np.zeros(SHAPE)}, "start must be"),
        (KSPACE, {"method": "tv"}, "altgdmin_mri"),
        (KSPACE[0], {}, "use mri"),
        (np.moveaxis(KSPACE, 0, -1), {}, "to the front"),
        (np.moveaxis(np.tile(KSPACE, (3, 1, 1)), 0, -1), {}, "first two axes"),
        (np.stack([KSPACE.real, KSPACE.imag], -1), {}, "imaginary parts"),
        (CASE.truth.clip(0), {}, "seems to be an image"),
        (0 * KSPACE, {}, "no measurements"),
        (np.where(MASK, KSPACE, np.inf), {}, "infinite"),
        (TRAJECTORY_VALUES, {"trajectory": POINTS / SHAPE}, "grid steps"),
        (TRAJECTORY_VALUES, {"trajectory": POINTS[:, 1:]}, "does not fit"),
        (TRAJECTORY_VALUES, {"trajectory": POINTS, "shape": (20, 20)}, "past half"),
        (TRAJECTORY_VALUES, {"trajectory": POINTS * 1e6}, "limit"),
        (TRAJECTORY_VALUES, {"trajectory": POINTS, "mask": MASK}, "not both"),
    ],
)
def test_invalid_input_raises(kspace, keywords, message):
    with pytest.raises(InputError, match=message):
        dynamic_mri(kspace, **keywords)


def test_series_passed_to_mri_raises():
    with pytest.raises(InputError, match="Use dynamic_mri"):
        mri(KSPACE)


def test_missing_value_encodings_are_equivalent():
    expected = dynamic_mri(KSPACE).estimate
    for arguments in (
        (np.where(MASK, KSPACE, 9), MASK.astype(np.uint8)),
        (np.where(MASK, KSPACE, np.nan),),
        (np.ma.array(KSPACE + ~MASK, mask=~MASK),),
        (KSPACE[:, None], MASK[:, None]),
    ):
        np.testing.assert_array_equal(dynamic_mri(*arguments).estimate, expected)


@pytest.mark.parametrize("scale", [1e-8, 1e8, 1e-25, 1e25])
def test_result_is_scale_equivariant(scale):
    kspace = simulate(CASE.truth, MASK, MAPS, 0.02).kspace.astype(np.complex64)
    scaled = kspace * scale
    scaled.flags.writeable = False
    unscaled, result = dynamic_mri(kspace), dynamic_mri(scaled)
    assert result.estimate.dtype == np.complex64
    assert relative_error(result.estimate / scale, unscaled.estimate) < 1e-3
    assert result.noise_level / scale == pytest.approx(unscaled.noise_level, rel=1e-2)
