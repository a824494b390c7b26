import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import normalized_mutual_info_score

import altmin
from altmin import InputError, UnreliableWarning, communities
from altmin.solvers.communities.problem import compute_mislabelled_fraction
from altmin.synthetic import block_model
from benchmarks.solvers.communities import load_labelled_graph

GRAPH, TRUTH = block_model([50, 40, 30], 0.3, 0.02)
EDGES = np.array(sp.triu(GRAPH).nonzero()).T
ignore_unreliable = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


def draw_weights(graph, truth, draw):
    upper = sp.triu(graph).tocoo()
    upper.data = draw(np.random.default_rng(0), truth[upper.row] == truth[upper.col])
    return upper


@pytest.mark.parametrize("is_count_given", [False, True])
@pytest.mark.parametrize(
    ("sizes", "inside", "across"),
    [
        ([50, 40, 30], 0.3, 0.02),
        ([300] * 6, 0.04, 0.002),
        ([1000, 500, 200, 100], 0.08, 0.004),
        ([2000, 500], 0.008, 0.0008),
        ([100, 100], 0.62, 0.45),
        ([30] * 60, 0.4, 0.001),
    ],
    ids=["small", "six", "hidden by denser groups", "sparse minority", "dense", "sixty"],
)
def test_planted_groups_are_recovered(sizes, inside, across, is_count_given):
    graph, truth = block_model(sizes, inside, across, rng=1)
    result = communities(graph, len(sizes) if is_count_given else None)
    assert result.count == len(sizes)
    assert compute_mislabelled_fraction(result.estimate, truth) < 0.04
    assert result.verdict == "approximate"
    assert (np.diff(np.bincount(result.estimate)) <= 0).all()


def test_confidence_is_calibrated_near_the_threshold():
    graph, truth = block_model([10_000] * 2, 8 / 20_000, 2 / 20_000)
    result = communities(graph, truth=truth)
    is_correct = result.estimate == truth
    is_correct = is_correct if is_correct.mean() > 0.5 else ~is_correct
    assert result.history.error[-1] == pytest.approx(1 - is_correct.mean())
    assert result.error_estimate == pytest.approx(1 - is_correct.mean(), abs=0.02)
    for low, high in ((0.5, 0.7), (0.7, 0.9), (0.9, 1)):
        in_bin = (low < result.confidence) & (result.confidence <= high)
        assert is_correct[in_bin].mean() == pytest.approx(
            result.confidence[in_bin].mean(), abs=0.04
        )


@pytest.mark.parametrize(
    "graph",
    [
        block_model([100], 0.1, 0).adjacency,
        block_model([200], 0.5, 0).adjacency,
        block_model([3000], 0.001, 0).adjacency,
        block_model([1000] * 2, 0.003, 0.002).adjacency,
        draw_weights(
            *block_model([500], 0.03, 0), lambda rng, same: rng.lognormal(0, 2, len(same))
        ),
        nx.barabasi_albert_graph(1000, 3, seed=0),
        nx.star_graph(400),
        nx.complete_graph(20),
        [(0, 1)],
    ],
)
def test_unstructured_graph_gives_one_group_and_a_warning(graph):
    with pytest.warns(UnreliableWarning, match="no community structure"):
        result = communities(graph)
    assert not result.estimate.any()


def test_unsupported_count_is_used_with_a_warning():
    with pytest.warns(UnreliableWarning, match="do not support"):
        assert communities(block_model([400], 0.03, 0).adjacency, 3).count == 3


@pytest.mark.parametrize(
    ("inside", "across", "draw"),
    [
        (1, 1, lambda rng, same: np.abs(rng.normal(1 + 0.2 * same, 0.3))),
        (0.1, 0.1, lambda rng, same: 1.0 + rng.poisson(1 + 3 * same)),
        (0.12, 0.02, lambda rng, same: rng.lognormal(0, 2, len(same))),
    ],
    ids=["similarities", "counts", "meaningless"],
)
def test_weighted_recovery_is_scale_invariant(inside, across, draw):
    graph, truth = block_model([100] * 3, inside, across)
    graph = draw_weights(graph, truth, draw)
    labels = communities(graph).estimate
    assert compute_mislabelled_fraction(labels, truth) < 0.03
    for unit in (1e-60, 1e60):
        assert np.array_equal(communities(graph * unit).estimate, labels)


@pytest.mark.parametrize(
    "graph",
    [
        GRAPH.toarray(),
        GRAPH.toarray().tolist(),
        sp.triu(GRAPH).astype(bool),
        sp.csc_matrix(GRAPH + 7 * sp.eye_array(120)),
        EDGES,
        np.vstack([EDGES, EDGES[:50], EDGES[40:90, ::-1], [[3, 3]]]),
        [*map(tuple, EDGES.tolist())],
        pd.DataFrame(EDGES),
        pl.DataFrame({"a": EDGES[:, 1], "b": EDGES[:, 0], "weight": 2.5}),
        pd.DataFrame(GRAPH.toarray()).iloc[::-1, ::-1],
        nx.Graph(EDGES[::-1].tolist()),
        nx.MultiDiGraph([*EDGES.tolist(), *EDGES[:9].tolist()]),
    ],
    ids=lambda graph: type(graph).__name__,
)
def test_every_form_of_a_graph_gives_the_same_answer(graph):
    result, expected = communities(graph), communities(GRAPH)
    assert np.array_equal(result.ids, np.arange(120))
    assert np.array_equal(result.confidence, expected.confidence)
    assert np.array_equal(result.estimate, expected.estimate)


def test_nodes_keep_their_own_ids():
    graph = nx.relabel_nodes(nx.barbell_graph(6, 0), lambda node: ("left" if node < 6 else 0, node))
    groups = [set(ids) for ids in communities(graph).groups()]
    assert {node for node in graph if node[0]} in groups
    modularity = nx.community.modularity(graph, groups)
    assert communities(graph).modularity == pytest.approx(modularity)


def test_components_are_reported_and_isolated_nodes_join_the_largest_group():
    parts = [GRAPH, 1 - np.eye(5), np.zeros((2, 2)), 1 - np.eye(2)]
    result = communities(sp.block_diag(parts))
    assert np.bincount(result.components).tolist() == [120, 5, 2, 1, 1]
    assert result.estimate[120:].tolist() == [3] * 5 + [0] * 4
    assert np.flatnonzero(result.isolated).tolist() == [125, 126, 127, 128]
    assert (result.confidence[result.isolated] < 0.5).all()
    assert "5 components" in result.reason


def test_a_count_is_shared_among_components():
    graph = sp.block_diag([GRAPH, 1 - np.eye(40)])
    assert (
        compute_mislabelled_fraction(communities(graph, 4).estimate, np.append(TRUTH, [3] * 40))
        < 0.02
    )
    assert communities(graph, 2).estimate.tolist() == [0] * 120 + [1] * 40


def test_spectral_is_the_sign_of_the_second_eigenvector():
    graph, truth = block_model([200, 200], 0.2, 0.1)
    signs = np.linalg.eigh(graph.toarray())[1][:, -2] > 0
    result = communities(graph, method="spectral")
    assert compute_mislabelled_fraction(result.estimate, signs.astype(int)) == 0
    assert compute_mislabelled_fraction(result.estimate, truth) < 0.05
    assert list(altmin.methods(communities)) == [result.method]


def test_the_common_keywords():
    states, original = [], GRAPH.copy()
    noisy_labels = np.where(np.arange(120) % 4, TRUTH, 0)
    result = communities(GRAPH, start=noisy_labels, callback=states.append, truth=TRUTH)
    assert result.history.error[-1] < 0.02
    assert np.array_equal(states[-1].estimate, result.estimate)
    assert not communities(GRAPH, 3, start=noisy_labels, max_iter=1).converged
    assert (original != GRAPH).nnz == 0
    large = block_model([4000] * 2, 0.004, 0.001).adjacency
    one, two = (communities(large, workers=workers).confidence for workers in (1, 2))
    assert np.array_equal(one, two)


@ignore_unreliable
@given(st.lists(st.tuples(*[st.integers(0, 14)] * 2), min_size=1, max_size=40), st.integers(0, 5))
def test_small_graphs_give_valid_partitions(edges, count):
    edges = [*edges, (0, 1)]
    linked = {node for edge in edges if edge[0] != edge[1] for node in edge}
    count = min(count, len(linked)) or None
    result = communities(edges, count)
    assert np.bincount(result.estimate).all()
    assert count in (None, result.count)
    assert ((result.confidence >= 0) & (result.confidence <= 1)).all()


@pytest.mark.parametrize(
    ("graph", "keywords", "message"),
    [
        ([], {}, "no edges"),
        (np.eye(4), {}, "no edges"),
        (np.ones((5, 4)), {}, "square"),
        (-GRAPH, {}, "not negative"),
        (GRAPH * np.nan, {}, "finite"),
        (GRAPH * 1j, {}, "real"),
        ([("a", None), ("a", "b")], {}, "no id at position 0"),
        ([("a", "b", "heavy")], {}, "real numbers"),
        (pd.DataFrame(EDGES), {"columns": [0, 5]}, "two columns of ids"),
        (GRAPH, {"count": 121}, "too many"),
        (GRAPH, {"count": 0}, "positive"),
        (GRAPH, {"start": [0, 1]}, "2 labels"),
        (GRAPH, {"count": 3, "method": "spectral"}, "two groups"),
    ],
)
def test_invalid_input_raises(graph, keywords, message):
    with pytest.raises(InputError, match=message):
        communities(graph, **keywords)


def test_political_blogs(data_directory):
    graph, camps = load_labelled_graph(data_directory / "graphs/polblogs.npz")
    assert compute_mislabelled_fraction(communities(graph, 2).estimate, camps) * len(camps) <= 60


@pytest.mark.parametrize(("count", "min_nmi"), [(12, 0.92), (None, 0.89)])
def test_college_football(data_directory, count, min_nmi):
    graph, conferences = load_labelled_graph(data_directory / "graphs/football.npz")
    assert normalized_mutual_info_score(conferences, communities(graph, count).estimate) >= min_nmi
