"""The public function `reduced_rank_regression` and its result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from altmin.core.arrays import Array, Seed, compute_rms, get_working_dtype
from altmin.core.assessment import Assessment, build_result_fields
from altmin.core.context import Method, SolveContext, needs_rank, register_methods
from altmin.core.driver import State
from altmin.core.errors import InputError
from altmin.core.lowrank import LowRank
from altmin.core.records import Key
from altmin.core.result import Result, return_on_interrupt
from altmin.core.validation import check_rank, validate_low_rank_start
from altmin.solvers.lowrank_methods.altmin import altmin, stagewise_altmin
from altmin.solvers.lowrank_methods.svp import svp
from altmin.solvers.lowrank_methods.trace_norm import trace_norm
from altmin.solvers.regression.assessment import assess_fit
from altmin.solvers.regression.fitting import RegressionFit, RegressionOptions
from altmin.solvers.regression.holdout import cross_validate
from altmin.solvers.regression.validation import validate_regression_data

METHODS: dict[str, Method] = {
    "altmin": altmin,
    "stagewise_altmin": stagewise_altmin,
    "svp": svp,
    "trace_norm": trace_norm,
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RegressionResult(Result[LowRank]):
    """The estimate is W, features by outputs, in ``Y = X @ W + intercept``."""

    intercept: Annotated[Array, Key("intercept")]
    ridge: Annotated[Array, Key("ridge")]
    """The ridge of each component: as specified, or as estimated for standardised features."""
    output_noise: Annotated[Array, Key("output_noise")]
    """The standard deviation of each output's noise."""
    weak_outputs: Annotated[Array, Key("weak_outputs")]
    """The outputs that have too few measurements to be determined."""

    @property
    def rank(self) -> int:
        return self.estimate.rank

    def predict(self, X: Any) -> Array:
        """Return the predicted outputs for the samples `X`."""
        X = X if sp.issparse(X) else np.asarray(X)
        features = self.estimate.shape[0]
        if X.shape[-1:] != (features,):
            raise InputError(f"X must have {features:,} features, but has shape {X.shape}.")
        return X @ self.estimate.left @ self.estimate.right.T + self.intercept


@register_methods(METHODS)
@return_on_interrupt
def reduced_rank_regression(
    X: Any,
    Y: Any,
    rank: int | None = None,
    *,
    ridge: float | None = None,
    intercept: bool = False,
    method: str | Method = "auto",
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    rng: Seed = 0,
    workers: int | None = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    truth: Any = None,
) -> RegressionResult:
    """Fit ``Y = X @ W`` with a W of low rank.

    Parameters
    ----------
    X
        Samples by features, dense or sparse. There may be more features than samples.
    Y
        Samples by outputs. NaN and masked entries are missing.
    rank
        The rank of W. By default it is estimated from the data.
    ridge
        Minimise ``‖Y − X W‖² + ridge ‖W‖²``, in the units given. By default a ridge is estimated
        for each component, and the units of features and outputs do not matter.
    intercept
        Whether each output also has a constant term.
    method, tol, max_iter, start, rng, workers, progress, callback, truth
        The same for every solver; see docs/solvers.md.

    Returns
    -------
    RegressionResult
        The coefficients W as `estimate`, the `intercept`, the noise levels, and the verdict.

    Notes
    -----
    The default method is empirical Bayes: it places Gaussian priors on the factors of W, and
    selects the priors, the noise and the rank by maximising the evidence (MacKay, 1992).
    """
    context = SolveContext(METHODS, method, tol, max_iter, rng, workers, progress, callback, truth)
    # Validate.
    _validate_ridge(ridge, context)
    X, Y = validate_regression_data(X, Y)
    if not (has_outputs := ~np.isnan(Y).all(1)).all():
        X, Y = X[has_outputs], Y[has_outputs]
    shape = X.shape[1], Y.shape[1]
    check_rank(rank, shape)
    initial_estimate = validate_low_rank_start(start, shape)
    dtype = get_working_dtype(X.dtype if X.dtype.kind in "fc" else Y.dtype, Y.dtype)
    options = RegressionOptions(rank, ridge, bool(intercept), context.algorithm, dtype)
    # Scale and solve: `RegressionFit` standardises the data, since each fold has its own scales.
    if not options.is_automatic and rank is None and needs_rank(context.algorithm or altmin):
        pilot = RegressionFit(
            X, Y, replace(options, ridge=None, method=None), context.derive_pilot()
        )
        options = replace(options, rank=max(pilot.estimate.rank, 1))
    regression_fit = RegressionFit(X, Y, options, context, initial_estimate)
    # Assess.
    refit = partial(RegressionFit, options=options, context=context.derive_refit())
    assessment = assess_fit(regression_fit, partial(cross_validate, X, Y, regression_fit, refit))
    return _build_result(regression_fit, rank, assessment, context.method_name).warn_if_unreliable()


def _validate_ridge(ridge: float | None, context: SolveContext) -> None:
    if ridge is not None and not (isinstance(ridge, Real) and 0 <= ridge < np.inf):
        raise InputError(f"ridge must be a finite non-negative number or None, not {ridge!r}.")
    if ridge and context.algorithm in (svp, trace_norm):
        raise InputError(
            f"method={context.method_name!r} does not support `ridge`. Pass ridge=None, or use "
            "method='altmin'."
        )


def _build_result(
    regression_fit: RegressionFit, rank: int | None, assessment: Assessment[None], method_name: str
) -> RegressionResult:
    """Convert `regression_fit` to the user's units, and pad its estimate with zeros to `rank`."""
    dtype = regression_fit.options.dtype
    estimate, intercept = regression_fit.compute_coefficients()
    min_count = max(estimate.rank, 1) + regression_fit.options.intercept
    output_noise = regression_fit.output_scale / np.sqrt(regression_fit.posterior.precision)
    assessment = replace(assessment, noise_level=compute_rms(output_noise))
    padding = max((rank or 0) - estimate.rank, 0)
    return RegressionResult(
        estimate=(estimate + LowRank.zeros(estimate.shape, dtype, padding)).astype(dtype),
        intercept=intercept.astype(dtype),
        ridge=np.append(regression_fit.compute_ridges(), [np.inf] * padding),
        output_noise=output_noise,
        weak_outputs=np.flatnonzero(regression_fit.problem.observed_counts < min_count),
        **build_result_fields(assessment, regression_fit.run, method_name),
    )
