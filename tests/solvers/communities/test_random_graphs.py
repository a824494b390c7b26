import numpy as np
import pytest

from altmin import InputError, communities
from altmin.diagnostics import degree_bounds, detection_threshold
from altmin.solvers.communities.problem import compute_mislabelled_fraction
from altmin.synthetic import block_model


def test_block_model_has_the_requested_densities():
    graph, truth = block_model([300, 200], 0.2, 0.05)
    dense, same = graph.toarray(), truth[:, None] == truth
    assert np.array_equal(dense, dense.T)
    assert not dense.diagonal().any()
    assert np.bincount(truth).tolist() == [300, 200]
    assert [dense[same].mean(), dense[~same].mean()] == pytest.approx([0.2, 0.05], rel=0.05)


@pytest.mark.parametrize(("probability", "dense"), [(0.2, True), (0.004, False)])
def test_degree_bounds_hold_and_are_tight(probability, dense):
    bounds = degree_bounds(500, probability)
    graphs = (block_model([500], probability, 0, rng=seed).adjacency for seed in range(30))
    degrees = np.array([graph.sum(axis=1) for graph in graphs])
    assert ((degrees < bounds.low) | (degrees > bounds.high)).any(axis=1).mean() <= 0.2
    assert np.median(degrees.max(axis=1)) > 0.75 * bounds.high
    assert bounds.dense == dense


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize(
    ("inside", "across", "detectable", "recoverable"),
    [(6, 4, False, False), (9, 1, True, False), (40, 2, True, True)],
)
def test_the_threshold_predicts_the_solver(inside, across, detectable, recoverable):
    threshold = detection_threshold(4000, inside / 4000, across / 4000)
    ratio = (inside - across) ** 2 / (2 * (inside + across))
    assert threshold.signal_to_noise == pytest.approx(ratio, rel=0.01)
    assert (threshold.detectable, threshold.recoverable) == (detectable, recoverable)
    graph, truth = block_model([2000] * 2, inside / 4000, across / 4000)
    error = compute_mislabelled_fraction(communities(graph).estimate, truth)
    assert (error < 0.4, error == 0) == (detectable, recoverable)


def test_invalid_model_parameters_raise():
    for call in (
        lambda: block_model([5, 5], 1.5, 0),
        lambda: block_model(10, 0.5, 0),
        lambda: degree_bounds(10, -0.1),
        lambda: detection_threshold(10, 0.5, 0.1, 1),
    ):
        with pytest.raises(InputError):
            call()
