import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from altmin.backends.threads import ThreadExecutor
from altmin.core.driver import CallCounter
from altmin.recommend.item_index import ItemIndex, find_most_popular
from altmin.sampling.compressed_rows import SparseRows
from altmin.sampling.entries import SparsityPattern
from altmin.sampling.weighted_als import decompose_gram, solve_weighted_rows


@pytest.mark.parametrize("compiled", [False, True])
def test_a_half_step_solves_the_weighted_problem_over_all_cells(compiled):
    rng = np.random.default_rng(0)
    matrix = sp.random_array((30, 40), density=0.2, format="csr", dtype=np.float32, rng=rng)
    other, start = (rng.standard_normal((size, 5), np.float32) for size in (40, 30))
    ridge, (power, axes) = rng.uniform(1, 3, 30), decompose_gram(other)
    rows = SparseRows(matrix, ThreadExecutor(1), CallCounter(), compiled)
    found = solve_weighted_rows(rows, start, ridge, other @ axes, power, axes, 4.0, 8)
    weights, target = 1 + 4 * matrix.toarray(), matrix.toarray() > 0
    for i, w in enumerate(weights):
        exact = np.linalg.solve(other.T * w @ other + ridge[i] * np.eye(5), other.T * w @ target[i])
        np.testing.assert_allclose(axes @ found.mean[i], exact, atol=1e-4)
    np.testing.assert_allclose(
        found.squared_residual, (weights * (target - start @ other.T) ** 2).sum(1), 1e-4
    )


@given(st.integers(1, 300), st.integers(1, 320), st.floats(0, 1), st.booleans())
def test_search_returns_the_top_items_that_are_not_excluded(size, count, density, compiled):
    rng = np.random.default_rng(size)
    queries = rng.normal(size=(70, 6))
    items = rng.normal(size=(size, 6)) * rng.lognormal(0, 2, (size, 1))
    excluded = rng.random((70, size)) < density
    pattern = SparsityPattern.from_indices(*excluded.nonzero(), excluded.shape)
    found, scores = ItemIndex(items, compiled).search_top(
        queries, count, pattern, ThreadExecutor(1)
    )
    popularity = rng.integers(20, size=size)
    popular = find_most_popular(popularity, count, pattern)
    for i, query in enumerate(queries):
        allowed = np.flatnonzero(~excluded[i])
        for lists, item_scores in ((found, items @ query), (popular, popularity)):
            best = allowed[np.argsort(-item_scores[allowed], kind="stable")][:count].tolist()
            assert lists[i].tolist() == best + [-1] * (count - len(best))
        expected = np.where(found[i] < 0, np.nan, items[found[i]] @ query)
        np.testing.assert_allclose(scores[i], expected, atol=1e-9)
