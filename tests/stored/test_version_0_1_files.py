"""Models and checkpoints that altmin 0.1.0 wrote for synthetic data, with the answers it gave."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import altmin

DIRECTORY = Path(__file__).parent / "version_0_1"
MODEL_NAMES = "completion", "features", "explicit", "implicit"


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_model_gives_its_recorded_predictions(name):
    expected = pd.read_csv(DIRECTORY / f"{name}_predictions.csv")
    model = altmin.CompletionModel.load(DIRECTORY / f"{name}_model.npz")
    prediction = model.predict(expected.user.to_numpy(), expected.item.to_numpy())
    for column, values in prediction._asdict().items():
        np.testing.assert_allclose(values, expected[column], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_recommender_saves_every_array_of_a_model_under_its_key(name, tmp_path):
    original = DIRECTORY / f"{name}_model.npz"
    altmin.Recommender.load(original).save(tmp_path / "copy.npz")
    with np.load(original) as expected, np.load(tmp_path / "copy.npz") as actual:
        assert set(actual) == set(expected) - {"table_id_names"} >= {"seen_starts", "seen_cols"}
        for key in actual:
            np.testing.assert_array_equal(actual[key], expected[key], strict=True)


def test_an_implicit_model_gives_its_recorded_recommendations():
    expected = pd.read_csv(DIRECTORY / "implicit_recommendations.csv")
    recommender = altmin.Recommender.load(DIRECTORY / "implicit_model.npz")
    for user, rows in expected.groupby("user"):
        assert recommender.recommend(user, n=len(rows)).items.tolist() == rows.item.tolist()


@pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")
@pytest.mark.parametrize(
    "name", sorted(path.stem.removesuffix("_checkpoint") for path in DIRECTORY.glob("*_checkp*"))
)
def test_a_checkpoint_resumes_and_ends_near_the_recorded_estimate(name, tmp_path):
    path = shutil.copyfile(DIRECTORY / f"{name}_checkpoint.npz", tmp_path / "fit.npz")
    with np.load(DIRECTORY / f"{name}_inputs.npz") as archive:
        inputs = list(archive.values())
    states = []
    keywords = {"checkpoint": path, "callback": states.append, "workers": 1}
    if name.startswith("recommender_"):
        recommender = altmin.Recommender(name.removeprefix("recommender_"), **keywords)
        recommender.fit(pd.DataFrame(inputs[0]).add_prefix("column_"))
        estimate = recommender.predict(recommender.users[:, None], recommender.items)
    else:
        estimate = getattr(altmin, name)(*inputs, **keywords).estimate.to_dense()
    expected = np.load(DIRECTORY / f"{name}_expected.npy")
    assert states[0].iteration > 1
    assert np.corrcoef(estimate.ravel(), expected.ravel())[0, 1] > 0.9
