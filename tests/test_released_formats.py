"""What a release has written must open in every later one. Never regenerate the files in released/."""

import json
import shutil

import numpy as np
import pytest
from helpers import REPOSITORY

from fumo_priors import inspect_store, open_store
from fumo_train import Remover, train
from fumo_train.training.stepper import Stepper

FORMAT_1 = REPOSITORY / "tests/released/format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


def test_a_format_1_store_opens_whole():
    store = open_store(FORMAT_1 / "store")
    assert store.ids == list(EXPECTED["samples"]) and not inspect_store(store.path, verify=True)["damaged"]
    for sample_id, expected in EXPECTED["samples"].items():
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
