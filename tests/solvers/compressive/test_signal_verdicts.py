import numpy as np
import pytest
from scipy.fft import dct

from altmin import InputError, UnreliableWarning
from altmin import operators as ops
from altmin.synthetic import compressive, low_rank


def assert_unreliable(solve, reason, *arguments, **options):
    with pytest.warns(UnreliableWarning, match=reason):
        assert solve(*arguments, **options).verdict == "unreliable"


@pytest.mark.parametrize("noise", [0.001, 0.03, 0.2])
def test_the_error_and_the_noise_are_estimated(variant, noise):
    A, y, truth = variant.generate_problem(noise=noise)
    result = variant.solve(A, y)
    assert (result.verdict, result.rank) == ("approximate", 3)
    assert 0.5 < result.error_estimate / variant.compute_error(result.estimate, truth) < 2
    assert result.noise_level == pytest.approx(
        np.std(y - variant.compute_measurements(A, truth)), rel=0.2
    )


def test_the_error_is_estimated_where_noise_exceeds_the_weak_signals(linear):
    A, _, truth = linear.generate_problem()
    X = truth.to_dense() * np.geomspace(1e-2, 1e2, 80)[:, None]
    y = linear.compute_measurements(A, X) + 0.1 * np.random.default_rng(0).standard_normal(
        A.shape[:2]
    )
    result = linear.solve(A, y)
    assert 0.5 < result.error_estimate / linear.compute_error(result.estimate, X) < 2
    assert 0 < len(result.weak_signals) < 20


def test_deviation_from_the_subspace_counts_as_error(linear):
    A, _, truth = linear.generate_problem(measurements=30)
    rng = np.random.default_rng(0)
    X = truth.to_dense() + 0.1 * rng.standard_normal((80, 40)) * rng.random((80, 1)) ** 2
    result = linear.solve(A, linear.compute_measurements(A, X), 3)
    assert 0.7 < result.error_estimate / linear.compute_error(result.estimate, X) < 1.5


def test_an_underestimated_rank_is_reported(variant):
    A, y, truth = variant.generate_problem(condition=10)
    result = variant.solve(A, y, 2)
    assert "raise the rank" in result.reason
    assert 0.5 < result.error_estimate / variant.compute_error(result.estimate, truth) < 2


def test_an_early_stop_is_reported(linear):
    A, y, truth = linear.generate_problem()
    result = linear.solve(A, y, 3, max_iter=8)
    assert not result.converged
    assert "stopped early" in result.reason
    assert 0.5 < result.error_estimate / linear.compute_error(result.estimate, truth) < 2


def test_undetermined_signals_are_listed_and_do_not_affect_the_others(variant):
    A, y, truth = variant.generate_problem()
    counts = [{3: 2, 9: 0}.get(k, variant.m) for k in range(80)]
    result = variant.solve(*([rows[:m] for rows, m in zip(x, counts, strict=True)] for x in (A, y)))
    assert (result.verdict, result.undetermined.tolist()) == ("approximate", [3, 9])
    determined = (np.delete(x.to_dense(), [3, 9], 0) for x in (result.estimate, truth))
    assert variant.compute_error(*determined) < 1e-8


@pytest.mark.parametrize("tiled", [False, True])
def test_one_short_matrix_for_all_signals(variant, tiled):
    A, _, truth = variant.generate_problem()
    A = np.tile(A[0], (80, 1, 1)) if tiled else A[0]
    assert_unreliable(variant.solve, "share one A", A, variant.compute_measurements(A, truth), 3)


def test_too_few_measurements(linear):
    A, y, _ = linear.generate_problem(measurements=4)
    assert_unreliable(linear.solve, "underdetermined", A, y, 3)


def test_noise_alone_is_unreliable(linear):
    A, y, _ = linear.generate_problem(measurements=8)
    assert_unreliable(
        linear.solve, "insufficient improvement", A, np.random.default_rng(0).normal(size=y.shape)
    )


@pytest.mark.parametrize("m", [14, 60])
def test_one_unmeasured_direction_is_not_exact(linear, m):
    A, _, truth = compressive((200, 20), 2, m)
    A -= A.mean(2, keepdims=True)
    result = linear.solve(A, linear.compute_measurements(A, truth), 2)
    assert result.verdict == "approximate"
    assert "directions free" in result.reason


@pytest.mark.parametrize("name", ["fourier", "cosines", "halves"])
def test_magnitudes_with_ambiguous_signs_are_unreliable(phaseless, name):
    rng, truth = np.random.default_rng(0), low_rank((40, 16), 2)
    A = {
        "fourier": ops.MaskedFourierStack(rng.random((40, 16)) < 0.8),
        "cosines": dct(np.eye(16))[rng.random((40, 16)).argsort()[:, :12]],
        "halves": rng.normal(size=(40, 24, 16)) * np.kron(np.eye(2), np.ones((12, 8))),
    }[name]
    assert_unreliable(
        phaseless.solve,
        "independent phases",
        A,
        phaseless.compute_measurements(A, truth),
        2,
        start=truth,
    )


def test_the_conjugate_ambiguity_of_real_matrices_is_reported(phaseless):
    A, truth = phaseless.generate_problem().A.astype(complex), low_rank((80, 40), 3, dtype=complex)
    assert_unreliable(
        phaseless.solve, "conjugates", A, phaseless.compute_measurements(A, truth), start=truth
    )


def test_all_zero_measurements(variant):
    A, y, _ = variant.generate_problem()
    result = variant.solve(A, 0 * y)
    assert result.verdict == "exact"
    assert not result.estimate.to_dense().any()


def replace_entry(array, index, value):
    array = array.astype(np.result_type(array, value))
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (lambda A, y: (A, y.T), r"\(80, 24\).*signals seem to be in columns: pass y.T"),
        (lambda A, y: (A.transpose(1, 2, 0), y.T), r"in columns.*A.transpose\(2, 0, 1\) and y.T"),
        (lambda A, y: (A, y[:, :5]), r"Expected y of shape \(80, 24\)"),
        (lambda A, y: (A, y[0]), "a row for each signal"),
        (lambda A, y: (list(A), [*y[:-1], y[-1, :3]]), r"y\[79\] holds 3"),
        (lambda A, y: (A, replace_entry(y, (4, 2), np.nan)), r"y\[4\]\[2\] is NaN"),
        (lambda A, y: (A, replace_entry(y, (4, 2), np.inf)), r"y\[4\]\[2\] is infinite"),
        (lambda A, y: (A, replace_entry(y, (5, 1), -1)), r"y\[5\]\[1\] is negative"),
        (lambda A, y: (A, replace_entry(y, (5, 1), 1j)), "is complex"),
        (lambda A, y: (replace_entry(A, (7, 0, 0), np.nan), y), r"A\[7\] holds NaN"),
        (lambda A, y: (replace_entry(A, 7, 0), y), r"A\[7\] is all zero"),
        (lambda A, y: (A, y, 41), "rank=41 is too high"),
    ],
)
def test_invalid_input_raises_a_specific_error(phaseless, corrupt_input, message):
    with pytest.raises(InputError, match=message):
        phaseless.solve(*corrupt_input(*phaseless.generate_problem()[:2]))
