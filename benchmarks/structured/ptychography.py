"""Families for `imaging.fourier_ptychography`.

The error covers the frequencies that the LEDs reveal, at the best global phase and sub-pixel
shift: no image distinguishes a shift of the sample from a tilt of the pupil.
"""

from functools import partial

import numpy as np
from scipy.ndimage import shift as shift_image
from scipy.optimize import minimize

from altmin import imaging
from altmin.metrics import phase_error
from altmin.synthetic.microscopy import cells, led_images
from benchmarks.structured import generators as gen
from benchmarks.structured.problem import Problem, bind_solver, register_family

IMAGE_SHAPE = 32, 32
LEDS_MM = imaging.led_grid(5, 4)
NOMINAL_OPTICS = {
    "wavelength_nm": 530,
    "na": 0.1,
    "pixel_um": 1.6,
    "leds_mm": LEDS_MM,
    "height_mm": 75,
}


def compute_passband_error(estimate, truth, passband):
    estimated_spectrum = np.fft.fft2(estimate)[passband]
    true_spectrum = np.fft.fft2(truth)[passband]
    frequencies = np.fft.fftfreq(len(truth))[np.argwhere(passband)]

    def compute_shifted_error(shift):
        phase_ramp = np.exp(2j * np.pi * frequencies @ shift)
        return phase_error(estimated_spectrum * phase_ramp, true_spectrum)

    options = {"initial_simplex": [[0, 0], [0.5, 0], [0, 0.5]]}
    return minimize(compute_shifted_error, [0, 0], method="Nelder-Mead", options=options).fun


def build_problem(rng, photon_range=(1e3, 1e5), distort_images=np.asarray, **optics_changes):
    """Simulate optics with `optics_changes`, and give the solver the nominal optics."""
    nominal_optics = imaging.Optics(**NOMINAL_OPTICS)
    true_optics = imaging.Optics(**NOMINAL_OPTICS | optics_changes)
    size = nominal_optics.upsampling * IMAGE_SHAPE[0]
    truth = np.sqrt(gen.draw_log_uniform(rng, *photon_range)) * cells((size, size), rng=rng)
    pupil = true_optics.pupil(IMAGE_SHAPE)
    shifts = np.rint(true_optics.sines[:, ::-1] * true_optics.steps(IMAGE_SHAPE)).astype(int)
    images = distort_images(rng.poisson(led_images(truth, pupil, shifts)).astype(float))

    indices = (np.argwhere(pupil) - IMAGE_SHAPE[0] // 2 + shifts[:, None]) % size
    passband = np.zeros(truth.shape, bool)
    passband[indices[..., 0], indices[..., 1]] = True
    solve = bind_solver(imaging.fourier_ptychography, images, nominal_optics)
    return Problem(solve, truth, partial(compute_passband_error, passband=passband))


@register_family
def make_short_exposure(rng):
    """Calibrated optics, with 30 to 1000 photons per bright-field pixel."""
    return build_problem(rng, photon_range=(30, 1000))


@register_family
def make_misaligned_board(rng):
    """An unreported defocus, and an LED board that is rotated by up to 6°."""
    angle = np.radians(rng.uniform(-6, 6))
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    return build_problem(rng, leds_mm=LEDS_MM @ rotation, defocus_um=rng.uniform(-40, 40))


@register_family
def make_overstated_aperture(rng):
    """An iris reduces the numerical aperture by 5% to 20% from its nominal value."""
    return build_problem(rng, na=rng.uniform(0.08, 0.095))


@register_family
def make_stray_light(rng):
    """A uniform background, which dominates the dark-field images, was not subtracted."""
    fraction = gen.draw_log_uniform(rng, 0.003, 0.05)
    return build_problem(rng, distort_images=lambda images: images + fraction * images.max())


@register_family
def make_mirrored_board(rng):
    """One axis of the LED board is reversed, or the axes are swapped."""
    return build_problem(rng, leds_mm=LEDS_MM[:, ::-1] if rng.random() < 0.5 else LEDS_MM * [-1, 1])


@register_family
def make_wrong_height(rng):
    """The LED board is up to 12% nearer or further than reported."""
    return build_problem(rng, height_mm=75 * rng.uniform(0.88, 1.12))


@register_family
def make_saturated_bright_field(rng):
    """The camera clips the brightest 5% to 20% of all pixels."""
    quantile = rng.uniform(0.8, 0.95)
    return build_problem(
        rng, distort_images=lambda images: np.minimum(images, np.quantile(images, quantile))
    )


@register_family
def make_uneven_leds(rng):
    """The LEDs' brightness varies by up to 30%."""
    gains = 1 + rng.uniform(0.1, 0.3) * rng.uniform(-1, 1, (len(LEDS_MM), 1, 1))
    return build_problem(rng, distort_images=lambda images: images * gains)


@register_family
def make_amplitudes_as_intensities(rng):
    """Amplitudes that are passed without `squared=False`."""
    return build_problem(rng, distort_images=np.sqrt)


@register_family
def make_read_noise(rng):
    """Read noise of 0.2% to 2% of the peak, which leaves negative pixels in the dark field."""
    fraction = gen.draw_log_uniform(rng, 0.002, 0.02)
    return build_problem(
        rng, distort_images=lambda images: rng.normal(images, fraction * images.max())
    )


@register_family
def make_vibration(rng):
    """The sample moves between exposures, by 0.1 to 0.5 pixels."""
    offsets = rng.uniform(0.1, 0.5) * rng.normal(size=(len(LEDS_MM), 2))

    def shift_images(images):
        pairs = zip(images, offsets, strict=True)
        return np.array([shift_image(image, offset, mode="grid-wrap") for image, offset in pairs])

    return build_problem(rng, distort_images=shift_images)
