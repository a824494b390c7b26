from functools import partial

import numpy as np
import pytest
from scipy.optimize import linprog
from sklearn.linear_model import Lasso, orthogonal_mp

from altmin import State, methods, sparse_recovery
from altmin.metrics import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
METHODS = methods(sparse_recovery)


def solve_linear_program(weights, equality=None, inequality=None, nonnegative=False):
    """Minimize the weighted l1 norm with HiGHS. Each constraint is a pair (matrix, rhs)."""
    constraints = {}
    for kind, pair in ("eq", equality), ("ub", inequality):
        if pair:
            constraints |= {f"A_{kind}": np.hstack([pair[0], -pair[0]]), f"b_{kind}": pair[1]}
    bounds = [(0, None)] * len(weights) + [(0, 0 if nonnegative else None)] * len(weights)
    return np.subtract(*np.split(linprog(np.tile(weights, 2), bounds=bounds, **constraints).x, 2))


@pytest.fixture
def system(make_problem):
    """Too dense for l1 to recover, so that the optimum is not simply the truth."""
    A, x = make_problem(20, 50, 16)
    A *= np.linspace(0.5, 3, 50)
    return A, A @ np.abs(x)


@pytest.mark.parametrize("name", sorted(set(METHODS) - {"minimum_energy"}))
@pytest.mark.parametrize("dtype", [float, complex, np.float32])
def test_every_method_recovers_an_easy_batch(make_problem, name, dtype):
    A, x = make_problem(60, 120, 5, dtype=dtype, signal_count=2)
    known = {"known_support": [0, 1]} if name in ("modified_cs", "weighted_l1") else {}
    result = sparse_recovery(A, x @ A.T, method=name, **known)
    assert (result.verdict, result.method, result.estimate.dtype) == ("exact", name, dtype)
    assert relative_error(result.estimate, x) < (1e-4 if dtype is np.float32 else 1e-8)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"method": "basis_pursuit"}, np.ones(50)),
        ({"method": "basis_pursuit", "nonnegative": True}, np.ones(50)),
        ({"method": "modified_cs", "known_support": range(6)}, np.arange(50) >= 6),
        ({"method": "weighted_l1", "weights": np.arange(1, 51)}, np.arange(1, 51)),
    ],
)
def test_equality_constrained_methods_match_highs(system, options, weights):
    expected = solve_linear_program(1.0 * weights, system, nonnegative="nonnegative" in options)
    assert relative_error(sparse_recovery(*system, **options).estimate, expected) < 1e-7


def test_the_dantzig_selector_matches_highs(system):
    A, y = system
    gram = A.T @ A
    correlations = A.T @ y
    expected = solve_linear_program(
        np.ones(50),
        inequality=(np.vstack([gram, -gram]), 9 + np.append(correlations, -correlations)),
    )
    result = sparse_recovery(A, y, method=partial(METHODS["dantzig_selector"], bound=9))
    assert relative_error(result.estimate, expected) < 1e-6


def test_denoising_matches_the_lasso_with_the_same_residual(system):
    A, y = system
    expected = Lasso(0.3, fit_intercept=False, tol=1e-14, max_iter=10**5).fit(A, y).coef_
    method = partial(METHODS["basis_pursuit_denoising"], epsilon=np.linalg.norm(A @ expected - y))
    assert relative_error(sparse_recovery(A, y, method=method).estimate, expected) < 1e-7


def test_omp_matches_scikit_learn(system):
    A, y = system
    column_norms = np.linalg.norm(A, axis=0)
    expected = orthogonal_mp(A / column_norms, y, n_nonzero_coefs=9) / column_norms
    assert np.allclose(sparse_recovery(A, y, method="omp", sparsity=9).estimate, expected)


def test_minimum_energy_is_the_pseudo_inverse(system):
    A, y = system
    assert np.allclose(
        sparse_recovery(A, y, method="minimum_energy").estimate, np.linalg.pinv(A) @ y
    )


@pytest.mark.parametrize("name", ["basis_pursuit_denoising", "matching_pursuit", "omp", "iht"])
def test_methods_estimate_their_parameters_on_noisy_data(make_problem, add_noise, name):
    A, x = make_problem(100, 200, 10)
    result = sparse_recovery(A, add_noise(A @ x, 0.03)[0], method=name)
    assert result.verdict == "approximate"
    assert relative_error(result.estimate, x) < 0.06


def test_a_custom_generator_is_accepted(make_problem):
    def hard_thresholding(problem):
        x = problem.zeros()
        while True:
            x = x + 0.7 * problem.A.adjoint(problem.residual(x))
            x = x * (np.abs(x) >= np.sort(np.abs(x))[:, [-3]])
            yield State(x, problem.residual(x))

    A, x = make_problem(80, 120, 3)
    result = sparse_recovery(A, A @ x, method=hard_thresholding)
    assert (result.verdict, result.method) == ("exact", "hard_thresholding")
