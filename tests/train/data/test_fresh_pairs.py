"""The `glass` and `faint` recipes, and pairs that the loader blends afresh."""

import os
import signal
from collections import Counter

import cv2
import numpy as np
import pytest
import torch
from helpers import before_step, photo, snapshot, write_photos
from safetensors.torch import load_file

from fumo_priors import FumoError
from fumo_train import synthesize, train
from fumo_train.data.fresh import FreshPairs
from fumo_train.data.glass import faint, fresnel, glass
from fumo_train.methods.remover import repeats
from fumo_train.methods.remover.network import Network

SHORT = {"train": {"steps": 4, "batch": 6, "precision": "float32"}, "data": {"crop": 32}}


@pytest.fixture
def clean(tmp_path):
    return write_photos(tmp_path / "clean", 3, first=70)


@pytest.fixture
def panoramas(tmp_path):
    (folder := tmp_path / "panoramas").mkdir()
    cv2.imwrite(str(folder / "room.hdr"), np.exp(photo(9, 64, 128) / np.float32(40)))
    return folder


def test_a_pane_reflects_eight_percent_head_on_and_everything_at_a_graze():
    assert fresnel(np.radians([0, 60, 90])) == pytest.approx([0.0817, 0.156, 1], abs=2e-3)


def test_glass_adds_light_and_leaves_some_pairs_clean():
    made = [glass(photo(0, 64, 64), photo(1, 64, 64), np.random.default_rng(seed)) for seed in range(200)]
    untouched = [np.array_equal(mixed, target) for mixed, target, layer in made if not layer.any()]
    assert all(untouched) and 10 < len(untouched) < 60
    assert np.median([mixed.mean() - target.mean() for mixed, target, _ in made]) > 5


def test_faint_pairs_differ_less_and_have_lamps_that_belong_to_the_scene():
    def made(recipe):
        dark, other = np.full((64, 64, 3), 30, np.uint8), photo(1, 64, 64)
        pairs = np.array([recipe(dark, other, np.random.default_rng(seed))[:2] for seed in range(200)], float)
        return np.median(np.abs(pairs[:, 0] - pairs[:, 1]).mean((1, 2, 3))), (pairs[:, 1].max((1, 2, 3)) == 255).sum()

    (strong, glass_lamps), (weak, faint_lamps) = made(glass), made(faint)
    assert 0 < weak < 0.8 * strong and glass_lamps < 5 and 30 < faint_lamps < 70


def test_panoramas_change_the_pairs_and_a_rerun_may_not_drop_them(tmp_path, clean, panoramas):
    options = {"recipe": "glass", "size": 32}
    for name, folder in (("with", panoramas), ("again", panoramas), ("without", None)):
        synthesize(clean, tmp_path / name, 8, panoramas=folder, **options)
    first, again, without = (
        [file.read_bytes() for file in sorted((tmp_path / name).glob("blended/*"))]
        for name in ("with", "again", "without")
    )
    assert first == again != without
    before = snapshot(tmp_path / "with")
    with pytest.raises(FumoError, match="other"):
        synthesize(clean, tmp_path / "with", 9, **options)
    assert snapshot(tmp_path / "with") == before


def test_bad_panoramas_are_named_before_any_work(tmp_path, clean, panoramas):
    with pytest.raises(FumoError, match="only glass and faint"):
        synthesize(clean, tmp_path / "out", 1, panoramas=panoramas)
    (panoramas / "cut.hdr").write_bytes(b"")
    with pytest.raises(FumoError, match=r"cut\.hdr is not"):
        FreshPairs(clean, panoramas, tmp_path / "run").open("glass", 32)


@pytest.mark.parametrize("has_store", [False, True])
def test_training_on_them_resumes_exactly(tmp_path, clean, panoramas, pairs_store, monkeypatch, has_store):
    def run(name):
        store = pairs_store if has_store else None
        return train("remover", store, tmp_path / name, clean=clean, panoramas=panoramas, config=SHORT)

    monkeypatch.setattr(repeats, "_MOST_EXAMPLES", 8)  # So that it continues in the midst of repeating.
    run("whole")
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert run("parts").step == 2
    run("parts")
    whole, parts = (load_file(tmp_path / name / "latest.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    write_photos(clean, 1, first=80)
    with pytest.raises(FumoError, match="clean photos"):
        run("parts")


def test_the_remover_uses_each_pair_as_often_as_asked_and_runs_the_backbone_on_it_once(tmp_path, clean, monkeypatch):
    seen, looked_at, forward, frozen_features = Counter(), [], Network.forward, Network.frozen_features

    def watched(network, batch):
        seen.update(batch["seed"].tolist())
        afresh = frozen_features(network, batch["mixed"].contiguous())
        for name, features in afresh.items():
            torch.testing.assert_close(batch[name].float(), features, atol=0.02, rtol=0)
        return forward(network, batch)

    monkeypatch.setattr(repeats, "_MOST_EXAMPLES", 16)
    monkeypatch.setattr(Network, "forward", watched)
    monkeypatch.setattr(Network, "frozen_features", lambda *both: looked_at.extend(both[1]) or frozen_features(*both))
    train("remover", None, tmp_path / "run", clean=clean, steps=16, config=SHORT | {"remover": {"repeats": 3}})
    assert list(seen.values()) == [3] * 32 and len(looked_at) == 32


def test_any_method_without_priors_takes_them_and_no_other(tmp_path, clean):
    assert train("ragnet", None, tmp_path / "a", preset="small", clean=clean, steps=1).step == 1
    for kind in ("coarse", "scorer"):
        with pytest.raises(FumoError, match=r"priors|stores"):
            train(kind, None, tmp_path / kind, preset="small", clean=clean)


def test_validating_on_the_clean_photos_is_refused(tmp_path, pairs_store):
    clean = pairs_store.parent / "pairs/transmission_layer"
    with pytest.raises(FumoError, match="allow-overlap"):
        train("remover", None, tmp_path, clean=clean, validate=pairs_store, config=SHORT)
