import numpy as np
import pytest
from scipy.sparse.linalg import cg

from altmin.core.arrays import draw_gaussian
from altmin.linalg.conjugate_gradient import iterate_cg, solve_cg


def make_system(dtype=float):
    rng = np.random.default_rng(0)
    factor = draw_gaussian(rng, (60, 20), dtype) * np.geomspace(1, 10, 20)
    return factor.conj().T @ factor, draw_gaussian(rng, (20,), dtype)


@pytest.mark.parametrize("dtype", [float, complex])
def test_solution_matches_direct_solver(dtype):
    matrix, rhs = make_system(dtype)
    actual = solve_cg(matrix.__matmul__, rhs, max_iter=200)
    np.testing.assert_allclose(actual, np.linalg.solve(matrix, rhs), rtol=1e-9)


@pytest.mark.parametrize("max_iter", [1, 5])
def test_preconditioned_iterates_match_scipy(max_iter):
    matrix, rhs = make_system()
    preconditioner = np.diag(1 / matrix.diagonal())
    expected = cg(matrix, rhs, M=preconditioner, maxiter=max_iter, rtol=0)[0]
    actual = solve_cg(
        matrix.__matmul__, rhs, max_iter=max_iter, precondition=preconditioner.__matmul__
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


def test_solver_stops_at_first_iterate_within_tol():
    matrix, rhs = make_system()
    iterates = (x for x, _ in iterate_cg(matrix.__matmul__, rhs))
    expected = next(
        x for x in iterates if np.linalg.norm(matrix @ x - rhs) <= 0.1 * np.linalg.norm(rhs)
    )
    np.testing.assert_array_equal(solve_cg(matrix.__matmul__, rhs, tol=0.1, max_iter=99), expected)


def test_zero_rhs_gives_zero_solution():
    matrix, _ = make_system()
    assert solve_cg(matrix.__matmul__, np.zeros(20), max_iter=5).tolist() == [0] * 20
