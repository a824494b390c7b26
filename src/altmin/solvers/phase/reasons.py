"""The text of the reasons for each verdict."""

from altmin.solvers.phase.problem import PhaseProblem
from altmin.solvers.phase.residual_effects import ResidualEffects

MODEL_ERROR = "The relative residual is {:.2g}, and the error is about {:.2g}: {}."
EXACT = "The estimate reproduces the measurements, with {:,} residual degrees of freedom."
NOISY = "The relative residual is {:.2g}, which indicates noise and an error of about {:.2g}."
NEAR_SOLUTION = "The estimate is within about {:.2g} of a signal that reproduces the measurements."
NO_SUPPORT = "Two starts found this sparse image, but uniqueness cannot be shown without `support`."
STOPPED = "The run was stopped before the estimate was confirmed. Increase `max_iter`."
LOCAL_MINIMUM = "The method stalled far from a solution with a lower residual. Use method='auto'."
NOISE_REMEDY = "add measurements, or reduce the noise"
AS_INTENSITIES = "y was fitted as intensities (squared=True)"
AS_MAGNITUDES = "y was fitted as magnitudes (squared=False)"
AS_COMPLEX = "the signal was fitted as complex (real=False)"
OFFSET = "an offset of {:.3g} was subtracted from y"
SATURATED = "{:,} saturated measurements were treated as missing"
DEAD = "{:,} zero measurements were treated as missing"
SPURIOUS = (
    "There are so few residual degrees of freedom that a wrong signal could fit equally well. "
    "Add measurements."
)
NOT_UNIQUE = (
    "The solution is not unique: other signals fit these magnitudes equally well. Add "
    "measurements that combine the entries differently, or tighten `support`."
)
UNCONFIRMED = (
    "The estimate reproduces the magnitudes, but only one start found it, so it may not be "
    "unique. Tighten `support`."
)
CONVOLUTION = (
    "The estimate reproduces the magnitudes, but may be a convolution of two images, and "
    "reflecting either preserves the magnitudes. Add coded diffraction masks."
)
UNDETERMINED = (
    "Part of the signal, or the relative phase of its parts, is undetermined. Add measurements "
    "that combine more of the entries, or pass `support`."
)
ONE_DIMENSIONAL = (
    "Fourier magnitudes do not determine a one-dimensional signal, whatever its support. Add "
    "coded diffraction masks."
)


def describe_model_error(effects: ResidualEffects, problem: PhaseProblem) -> str:
    """Return a clause on the significant `effects` and their likely causes."""
    if not effects.has_trend:
        return (
            f"adjacent residuals have a correlation of {effects.correlation.size:.2f}, so check "
            "the calibration of A, and y for drift"
        )
    causes = "saturation, an offset, a blur"
    if not problem.operator.has_complex_output:
        causes += ", a complex signal (real=False)"
    return (
        f"{effects.trend.size:.0%} of the residual variance is a trend against the fit, so check "
        f"for {causes} or a wrong `squared`"
    )


def describe_underdetermined(
    measurement_count: int, parameter_count: int, problem: PhaseProblem
) -> str:
    if problem.is_fourier:
        remedy = "Fourier magnitudes need a `support` that covers less than half of the image"
    elif problem.sparsity:
        remedy = "Add measurements"
    else:
        remedy = "Add measurements, or pass `sparsity` if x is sparse"
    return (
        f"The problem is underdetermined: {measurement_count:,} distinct measurements cannot "
        f"confirm {parameter_count:,} real parameters. {remedy}."
    )


def describe_failed_search(residual_rms: float, problem: PhaseProblem) -> str:
    checks = ["y holds magnitudes (for intensities, pass squared=True)"]
    if problem.data.intensities is not None:
        checks = ["y holds intensities"]
    if not problem.operator.has_complex_output:
        checks.append("the signal is real (if not, pass real=False)")
    if problem.is_fourier:
        checks.append("y is centred as A is")
    remedy = "Tighten `support`" if problem.is_fourier else "Add measurements"
    return (
        f"No solution was confirmed, and the lowest relative residual is {residual_rms:.2g}. "
        f"{remedy}, and check that {' and that '.join(checks)}."
    )
