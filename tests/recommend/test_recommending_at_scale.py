import warnings

import numpy as np
import pytest

from altmin import InputError, Recommender
from altmin.solvers.completion import problem as completion_problem
from benchmarks.backends.clusters import open_local_cluster


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("distributed")
    with open_local_cluster(2, processes=False, protocol="tcp") as connected:
        yield connected


@pytest.mark.parametrize("stop", [3, 12])
def test_a_fit_resumes_from_its_checkpoint(implicit_model, events, tmp_path, stop):
    path, steps = tmp_path / "fit.npz", []
    with warnings.catch_warnings(action="ignore"):
        Recommender("implicit", checkpoint=path, max_iter=stop).fit(events)
    model = Recommender("implicit", checkpoint=path, callback=steps.append).fit(events)
    assert steps[0].iteration == stop + 1
    for resumed in (model, Recommender("implicit", checkpoint=path).fit(events)):
        np.testing.assert_allclose(
            resumed.recommend().scores, implicit_model.recommend().scores, atol=1e-5
        )
    with pytest.raises(InputError, match="differs in its data"):
        Recommender("implicit", checkpoint=path).fit(events[10:])


def test_a_cluster_gives_the_same_lists_and_keeps_the_pairs(client, events, monkeypatch):
    frames = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr(completion_problem, "MAX_SMALL_ENTRIES", 0)
    settings = {"rank": 6, "regularisation": 0.5, "confidence": 1, "damping": 0}
    expected = Recommender("implicit", **settings).fit(events).recommend().scores
    model = Recommender("implicit", workers=client, **settings).fit(frames.from_pandas(events, 3))
    with pytest.raises(InputError, match="seen="):
        model.recommend()
    np.testing.assert_allclose(model.recommend(seen=events).scores, expected, atol=1e-3)
    np.testing.assert_allclose(model.fit(events).recommend().scores, expected, atol=1e-3)
