"""What a release has written must open in every later one. Never regenerate the files in released/."""

import json
import shutil

import numpy as np
import pytest
from helpers import REPOSITORY, assert_same_sample, read_lines, write_lines

from fumo_priors import curate_store, inspect_store, open_store, prune_store
from fumo_train import Remover, train
from fumo_train.training.stepper import Stepper

FORMAT_1 = REPOSITORY / "tests/released/format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.mark.parametrize("number", [1, 2])
def test_a_store_of_each_format_opens_whole(number):
    folder = FORMAT_1.with_name(f"format-{number}")
    store, recorded = open_store(folder / "store"), json.loads((folder / "expected.json").read_text())
    summary = inspect_store(store.path, verify=True)
    assert store.ids == list(recorded["samples"]) and (summary["format"], summary["damaged"]) == (number, [])
    assert {name: one.sum() for name, one in store[store.ids[0]].extra.items()} == recorded.get("extra", {})
    for sample_id, expected in recorded["samples"].items():
        for name, total in expected.items():
            array = getattr(store[sample_id], name)
            assert (None if array is None else np.abs(array).sum(dtype=float)) == pytest.approx(total), name


def test_a_format_1_store_is_continued_without_new_work(tmp_path, precompute):
    copy = shutil.copytree(FORMAT_1 / "store", tmp_path / "store")
    result = precompute(
        REPOSITORY / "manifests/example/cup_1.jpg", copy, model=None, size=None, only="scores", add=True
    )
    assert (result.scored, result.failures) == (0, {})
    assert open_store(copy).maps_fingerprint == open_store(FORMAT_1 / "store").maps_fingerprint


def test_a_format_1_store_grows_in_format_2_and_its_run_goes_on(tmp_path, precompute):
    store = shutil.copytree(FORMAT_1 / "pairs", tmp_path / "pairs")
    shutil.copytree(REPOSITORY / "manifests/example", tmp_path / "example")
    rows, old = read_lines(REPOSITORY / "manifests/example.jsonl")[:2], open_store(FORMAT_1 / "pairs")
    assert [inspect_store(store, verify=verify)["unchecked"] for verify in (False, True)] == [2, 0]
    np.save(tmp_path / "depth.npy", np.ones((8, 8)))
    manifest = write_lines(tmp_path / "m.jsonl", [row | {"extra": {"depth": "depth.npy"}} for row in rows])
    assert precompute(manifest, store, size=None).scored == 0 and not list(store.glob("images/*/*_*"))
    assert inspect_store(store)["format"] == 2 and curate_store(store, tmp_path / "good.jsonl").kept == 2
    for temperature in (2, 1):
        precompute(manifest, store, size=None, config={"maps": {"temperature": temperature}})
        assert prune_store(store).old_maps
    assert not list(store.glob("maps/*/*_*"))
    for name, sample in open_store(store).items():
        assert_same_sample(sample, old[name])
    assert train("coarse", store, shutil.copytree(FORMAT_1 / "coarse", tmp_path / "run"), steps=21).step == 21


@pytest.mark.parametrize("kind", ["coarse", "refine", "ragnet"])
def test_a_format_1_run_removes_as_it_did_and_continues(tmp_path, kind):
    result = Remover(FORMAT_1 / kind, precision="float32")(open_store(FORMAT_1 / "pairs")["example/cup_1.jpg"].mixed)
    assert np.abs(result[::8, ::8] - np.array(EXPECTED["results"][kind])).max() <= 1
    assert train(kind, FORMAT_1 / "pairs", shutil.copytree(FORMAT_1 / kind, tmp_path / "run"), steps=21).step == 21


def test_new_stores_of_scorers_that_read_no_prompt_match_format_1s(tmp_path, precompute):
    made = open_store(precompute(REPOSITORY / "manifests/example.jsonl", tmp_path / "store").store)
    assert made.scorer_fingerprint == open_store(FORMAT_1 / "pairs").scorer_fingerprint


@pytest.mark.parametrize("preset", ["paper", "small"])
def test_a_format_1_ragnet_of_either_kind_removes_and_continues_as_it_did(tmp_path, monkeypatch, preset):
    folder, losses, step = FORMAT_1.with_name("format-1-ragnets"), [], Stepper.step
    expected = json.loads((folder / "expected.json").read_text())[preset]
    result = Remover(folder / preset, precision="float32")(open_store(FORMAT_1 / "pairs")["example/cup_1.jpg"].mixed)
    assert np.abs(result[::8, ::8] - np.array(expected["result"])).max() <= 1
    monkeypatch.setattr(Stepper, "step", lambda *arguments: losses.append(step(*arguments)) or losses[-1])
    train("ragnet", FORMAT_1 / "pairs", shutil.copytree(folder / preset, tmp_path / "run"), steps=22)
    assert losses == [pytest.approx(one, rel=1e-2, abs=1e-5) for one in expected["next_losses"]]
