"""Data that violates a model gets a calibrated error, and a reason that names the cause."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import altmin
from altmin.metrics import relative_error
from benchmarks.structured.runner import select_families

pytestmark = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")


def solve_instance(family, seed):
    problem = select_families([family])[family](seed)
    result = problem.solve()
    return result, problem.compute_error(result.estimate)


@pytest.mark.parametrize(
    ("family", "seed", "cause"),
    [
        ("regression.omitted_intercept", 1, "intercept=True"),
        ("regression.random_walks", 0, "consecutive samples"),
        ("regression.replicated_samples", 4, "more independent samples"),
        ("regression.leveraged_noise", 2, "noise level differs"),
        ("regression.saturated_outputs", 0, "saturation"),
        ("regression.noisy_features", 0, "features are noisy"),
        ("sensing.dead_rows", 4, "barely measures"),
        ("sensing.beam_codebook", 3, "barely measures"),
        ("sensing.copied_records", 2, "duplicates"),
        ("sensing.saturated_detector", 2, "saturation"),
        ("compressive_pca.anomalous_signals", 1, "weak_signals"),
        ("compressive_pca.jittered_matrix", 104, "vary the matrices"),
        ("low_rank_phase.complex_signals_real_patterns", 102, "complex signals"),
        ("low_rank_phase.shared_matrix", 1, "distant solution"),
        ("ranking.shuffled_duplicates", 1, "duplicate rows"),
        ("ranking.races", 3, "finishing order"),
        ("ranking.careless_votes", 2, "coin flips"),
        ("ranking.ladder", 3, "rarely meet"),
        ("ranking.disconnected_divisions", 0, "between components"),
        ("communities.small_worlds", 1, "smaller count"),
        ("communities.mixed_membership", 4, "mislabelled"),
    ],
)
def test_the_error_is_calibrated_and_the_cause_is_named(family, seed, cause):
    result, error = solve_instance(family, seed)
    assert 0.5 < result.error_estimate / error < 2
    assert cause in result.reason


def test_intensities_passed_as_magnitudes_are_unreliable():
    result, _ = solve_instance("low_rank_phase.intensities_as_magnitudes", 0)
    assert result.verdict == "unreliable"
    assert "square root" in result.reason


@pytest.mark.parametrize(("count", "expected"), [(1, "unreliable"), (6, "exact")])
def test_sensing_and_compressive_pca_agree_on_zero_measurements(count, expected):
    A = np.random.default_rng(0).normal(size=(5, count, 5))
    dense = np.einsum("kl,kmn->kmln", np.eye(5), A).reshape(-1, 5, 5)
    assert altmin.compressive_pca(A, np.zeros((5, count))).verdict == expected
    assert altmin.matrix_sensing(dense, np.zeros(5 * count)).verdict == expected


@pytest.mark.parametrize("method", ["auto", "zermelo", "rank_centrality"])
@pytest.mark.parametrize("scale", [0, 1000, 1e300])
def test_ranking_converges_from_any_finite_start(method, scale):
    winners, losers, _ = altmin.synthetic.comparisons(8, 600)
    expected = altmin.ranking(winners, losers, method=method).estimate
    result = altmin.ranking(winners, losers, method=method, start=scale * np.arange(8.0))
    np.testing.assert_allclose(result.estimate, expected, atol=0.01)


@pytest.mark.parametrize("method", ["auto", "altmin"])
@pytest.mark.parametrize("name", ["matrix_sensing", "compressive_pca", "reduced_rank_regression"])
def test_a_dense_start_of_full_rank_is_accepted(name, method):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(12, 2)) @ rng.normal(size=(2, 10))
    shape, measure = {
        "matrix_sensing": ((160, 12, 10), np.tensordot),
        "compressive_pca": ((12, 9, 10), np.matvec),
        "reduced_rank_regression": ((40, 12), np.matmul),
    }[name]
    A = rng.normal(size=shape)
    start = truth + 0.1 * rng.normal(size=truth.shape)
    result = getattr(altmin, name)(A, measure(A, truth), 2, method=method, start=start)
    assert result.verdict == "exact"
    assert relative_error(result.estimate, truth) < 1e-6


@pytest.mark.parametrize("name", ["matrix_sensing", "compressive_pca", "reduced_rank_regression"])
@given(st.integers(0, 10_000), st.sampled_from(["random", "constant", "repeated", "zero"]))
def test_degenerate_designs_give_finite_answers_and_no_false_exact(name, seed, kind):
    rng = np.random.default_rng(seed)
    row_count, column_count, count = rng.integers(1, [5, 5, 25])
    truth = np.outer(rng.normal(size=row_count), rng.normal(size=column_count))
    shape, measure = {
        "matrix_sensing": ((count, row_count, column_count), np.tensordot),
        "compressive_pca": ((row_count, count, column_count), np.matvec),
        "reduced_rank_regression": ((count, row_count), np.matmul),
    }[name]
    A = np.ones(shape) if kind == "constant" else rng.normal(size=shape)
    if kind == "repeated":
        A = A[np.arange(len(A)) % 2]
    truth *= kind != "zero"
    result = getattr(altmin, name)(A, measure(A, truth), workers=1)
    estimate = result.estimate.to_dense()
    assert np.isfinite(estimate).all()
    assert result.verdict != "exact" or np.allclose(estimate, truth, atol=1e-6)
