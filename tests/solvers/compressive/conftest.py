from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import altmin
from altmin.metrics import relative_error, summed_phase_distance
from altmin.synthetic import compressive


def build_variant(phaseless):
    def compute_error(estimate, truth):
        if phaseless:
            return summed_phase_distance(estimate, truth) / np.linalg.norm(truth)
        return relative_error(estimate, truth)

    def compute_measurements(A, X):
        stack = altmin.operators.as_stack(A, len(np.asarray(X)))
        z = stack @ np.asarray(X).reshape(stack.in_shape)
        return np.abs(z) if phaseless else z

    solver = altmin.low_rank_phase_retrieval if phaseless else altmin.compressive_pca
    m = 24 if phaseless else 14
    return SimpleNamespace(
        phaseless=phaseless,
        solve=solver,
        m=m,
        generate_problem=partial(compressive, (80, 40), 3, measurements=m, phaseless=phaseless),
        compute_measurements=compute_measurements,
        compute_error=compute_error,
    )


@pytest.fixture(params=["linear", "phaseless"])
def variant(request):
    """The linear or phaseless solver, with a generator of problems of size 80 × 40 and rank 3."""
    return build_variant(request.param == "phaseless")


@pytest.fixture
def linear():
    return build_variant(False)


@pytest.fixture
def phaseless():
    return build_variant(True)
