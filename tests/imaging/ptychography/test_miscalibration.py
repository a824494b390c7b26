"""Images that contradict the declared optics or units."""

from dataclasses import replace

import numpy as np
import pytest

from altmin import UnreliableWarning
from altmin.imaging import fourier_ptychography
from benchmarks.imaging.ptychography import simulate_stack
from benchmarks.structured import ptychography as families


@pytest.fixture(scope="module")
def simulation():
    return simulate_stack((32, 32), 5, photons=1e5)


@pytest.mark.parametrize(
    ("distort", "squared", "description"),
    [
        (np.sqrt, True, "squared=False"),
        (np.asarray, False, "squared=True"),
        (lambda images: images + 0.0305, True, "background intensity of 0.030"),
    ],
)
def test_model_is_corrected_and_reported(simulation, distort, squared, description):
    result = fourier_ptychography(distort(simulation.images), simulation.optics, squared=squared)
    assert simulation.compute_error(result) < 0.015
    assert description in result.reason


def test_mirrored_axis_is_unreliable(simulation):
    optics = replace(simulation.optics, leds_mm=simulation.optics.leds_mm * [-1, 1])
    with pytest.warns(UnreliableWarning, match="x or y reversed"):
        fourier_ptychography(simulation.images, optics)


def test_raster_pattern_is_removed_from_the_pupil():
    problem = families.make_overstated_aperture(1)
    assert problem.compute_error(problem.solve().estimate) < 0.02


@pytest.mark.parametrize(
    "make_problem",
    [families.make_short_exposure, families.make_overstated_aperture, families.make_read_noise],
)
def test_error_estimate_is_within_a_factor_of_two(make_problem):
    problem = make_problem(0)
    result = problem.solve()
    assert 0.5 < result.error_estimate / problem.compute_error(result.estimate) < 2


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize("kind", ["uniform", "repeated", "bright_field_only"])
def test_degenerate_images_give_finite_answers(simulation, kind):
    means = simulation.images.mean((1, 2), keepdims=True)
    images = {
        "uniform": means * np.ones((32, 32)),
        "repeated": means * simulation.images[12],
        "bright_field_only": simulation.images * (means > 0.3 * means.max()),
    }[kind]
    result = fourier_ptychography(images, simulation.optics)
    assert np.isfinite(result.estimate).all()
    assert result.verdict == "unreliable" or np.isfinite(result.error_estimate)
