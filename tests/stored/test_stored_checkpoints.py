import json
import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import altmin
from altmin.core import records
from altmin.core.records import Key, get_field_keys, get_record_types, register_record
from altmin.io.storage.checkpoint import compute_fingerprint
from altmin.io.storage.state_codec import decode_state, encode_states
from altmin.metrics import relative_error
from tests.stored.checkpoint_cases import FITS

pytestmark = pytest.mark.filterwarnings("ignore::altmin.UnreliableWarning")

DIRECTORY = Path(__file__).parent
FIXTURES = sorted(DIRECTORY.glob("format_*/*.npz"))
FORMAT_2_FIXTURES = sorted(DIRECTORY.glob("format_2/*.npz"))


def get_test_id(path):
    return f"{path.parent.name}-{path.stem}"


def read_manifest(path):
    with np.load(path) as archive:
        return json.loads(str(archive["manifest"]))


def read_residual_history(path):
    """Read the history from the JSON of either format, without altmin's decoder."""
    with np.load(path) as archive:
        if archive["format_version"] == 1:
            run_state = json.loads(str(archive["described"]))["tree"]["tuple"][0]["record"][1]
            return [row["tuple"][2] for row in run_state["rows"]["list"]]
    rows = read_manifest(path)["run_state"]["fields"]["history"]["items"]
    return [row["items"][2] for row in rows]


def read_keys_by_tag(paths):
    keys_by_tag = defaultdict(set)

    def collect_keys(node):
        if node.get("type") == "record":
            keys_by_tag[node["tag"]].update(node["fields"])
        return node

    for path in paths:
        with np.load(path) as archive:
            json.loads(str(archive["manifest"]), object_hook=collect_keys)
    return keys_by_tag


@cache
def run_uninterrupted(name):
    return FITS[name]()


@pytest.mark.parametrize("fixture", FIXTURES, ids=get_test_id)
def test_a_stored_checkpoint_continues_from_its_history(fixture, tmp_path):
    name, status = fixture.stem.split(".")
    path = shutil.copyfile(fixture, tmp_path / "fit.npz")
    stored_residuals = read_residual_history(fixture)
    states = []
    result = FITS[name](checkpoint=path, callback=states.append)
    expected_iterations = [len(stored_residuals) + 1] if status == "unfinished" else []
    assert [state.iteration for state in states[:1]] == expected_iterations
    assert result.history.residual[: len(stored_residuals)].tolist() == stored_residuals
    expected = run_uninterrupted(name)
    # Phase retrieval determines each signal up to its sign.
    magnitudes = [abs(fit.estimate.to_dense()) for fit in (result, expected)]
    assert relative_error(*magnitudes) < 0.02
    assert result.verdict == expected.verdict
    assert read_residual_history(path) == result.history.residual.tolist()


def test_the_tags_and_keys_are_those_of_the_format_2_fixtures():
    FITS["implicit"](max_iter=1)  # Imports the records of implicit feedback.
    declared = {
        tag: set(get_field_keys(record_type).values()) - {None}
        for tag, record_type in get_record_types().items()
    }
    assert declared == read_keys_by_tag(FORMAT_2_FIXTURES)


@pytest.mark.parametrize("name", ["completion", "sensing", "compressive", "robust", "implicit"])
def test_a_new_checkpoint_has_the_layout_and_settings_of_its_fixture(name, tmp_path):
    FITS[name](checkpoint=(path := tmp_path / "fit.npz"))
    manifest = read_manifest(path)
    assert manifest.keys() == {"settings", "run_state", "rng_state"}
    expected = read_manifest(DIRECTORY / "format_2" / f"{name}.unfinished.npz")
    assert manifest["settings"] == expected["settings"]
    assert "altmin" not in json.dumps(manifest)


def test_a_record_opens_after_its_class_and_fields_are_renamed_and_reordered(monkeypatch):
    def clear_registry():
        monkeypatch.setattr(records, "_TAG_BY_TYPE", {})
        monkeypatch.setattr(records, "_TYPE_BY_TAG", {})

    clear_registry()

    @register_record("interval")
    @dataclass
    class Original:
        low: Annotated[int, Key("start")]
        high: Annotated[int, Key("stop")]

    trees, arrays = encode_states({"state": Original(low=1, high=2)}, {})
    clear_registry()

    @register_record("interval")
    @dataclass
    class Renamed:
        upper: Annotated[int, Key("stop")]
        lower: Annotated[int, Key("start")]

    assert decode_state(trees["state"], arrays, {}) == Renamed(lower=1, upper=2)
    assert encode_states({"state": Renamed(lower=1, upper=2)}, {})[0] == trees


def test_a_field_without_a_key_is_an_error():
    @dataclass
    class Incomplete:
        count: int

    with pytest.raises(TypeError, match=r"Incomplete\.count must be annotated"):
        get_field_keys(Incomplete)


def test_the_fingerprint_of_a_built_in_method_is_independent_of_its_function_name(monkeypatch):
    generator = altmin.methods(altmin.matrix_completion)["svp"]
    expected = compute_fingerprint(partial(generator, step=1.0))
    monkeypatch.setattr(generator, "__qualname__", "renamed")
    assert compute_fingerprint(generator) == "svp"
    assert compute_fingerprint(partial(generator, step=1.0)) == expected


def test_a_custom_method_with_its_own_records_resumes(tmp_path):
    @dataclass
    class Diagnostics:
        step_size: float

    def run_custom_method(problem, rank):
        for state in altmin.methods(altmin.matrix_completion)["svp"](problem, rank):
            yield replace(state, learned=Diagnostics(0.5))

    fit = partial(FITS["completion"], 2, method=run_custom_method, checkpoint=tmp_path / "fit.npz")
    fit(max_iter=2)
    states = []
    fit(callback=states.append)
    assert states[0].iteration == 3
