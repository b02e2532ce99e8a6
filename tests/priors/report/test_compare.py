import json

import cv2
import numpy as np
import pytest
from helpers import fumo, photo, save, snapshot, with_glare, write_lines, write_pairs, write_photos, write_toml
from PIL import Image

from fumo_priors import FumoError, compare_stores, inspect_store
from fumo_priors.priors.agreement import BRIGHTNESS, Cells


@pytest.fixture(scope="module")
def stores(tmp_path_factory, precompute):
    """Of brightness on two sources, and of a nearly true prior on most of the same pairs under other names."""
    folder, rows = tmp_path_factory.mktemp("compare"), []
    sources = [write_pairs(folder / "one", 14), write_pairs(folder / "two", 4, first=14)]
    for seed in range(2, 18):
        np.save(folder / f"{seed}.npy", cv2.absdiff(with_glare(photo(seed), seed), photo(seed)).mean(2) / 255)
        files = {
            role: str(sources[seed >= 14] / name / f"{seed}.png")
            for role, name in (("mixed", "blended"), ("target", "transmission_layer"))
        }
        rows.append({"id": f"${seed}$", "prior": f"{seed}.npy"} | files)
    oracle = precompute(write_lines(folder / "m.jsonl", rows), folder / "oracle.zarr", import_priors=True, size=120)
    return precompute(sources, folder / "bright.zarr").store, oracle.store


def test_the_better_prior_wins_on_the_shared_photos(tmp_path, stores):
    result = json.loads(fumo("compare", *stores, "--json", "--png", tmp_path / "c.png").stdout)
    assert (result["shared"], result["best"]) == (16, "oracle.zarr")
    assert result["agreement"]["oracle.zarr"]["pooled"] == inspect_store(stores[1])["agreement"]["pooled"] > 0.99
    ((lead,), (alike,)) = result["differences"], result["likeness"]
    assert 0 < lead["interval"][0] < lead["lead"] < lead["interval"][1] and 0 < alike["correlation"] < 0.99
    assert {name: one["pairs"] for name, one in result["by_source"].items()} == {"one": 12, "two": 4}
    assert Image.open(tmp_path / "c.png").height > 8 * 150
    assert fumo("compare", *stores).stdout.splitlines()[-1].startswith("oracle.zarr is better")


def test_few_photos_or_no_targets_give_no_winner(tmp_path, stores, precompute):
    assert compare_stores(stores, limit=6)["verdict"].startswith("Too few photos to tell")
    photos = write_photos(tmp_path / "photos", 3)
    result = compare_stores([precompute(photos, tmp_path / f"{size}/s", size=size).store for size in (60, 96)])
    assert result["best"] is None and "no targets" in result["verdict"]
    assert result["likeness"][0]["names"] == ["60/s", "96/s"] and result["likeness"][0]["correlation"] > 0.95


def test_frames_of_one_scene_count_once_however_their_target_was_saved(tmp_path, precompute):
    for frame in range(12):
        save(tmp_path / f"d/blended/{frame}.png", with_glare(photo(frame % 2), frame))
        save(tmp_path / f"d/transmission_layer/{frame}.jpg", photo(frame % 2), quality=80 + frame)
    stores = [precompute(tmp_path / "d", tmp_path / f"{size}.zarr", size=size).store for size in (60, 96)]
    assert inspect_store(stores[0])["agreement"]["scenes"] == 2
    assert compare_stores(stores)["verdict"].startswith("Too few")


def test_tried_map_settings_score_as_they_would_once_applied(tmp_path, stores, precompute):
    change, before = {"maps": {"radius_in_patches": 0.2, "epsilon": 1.0}}, snapshot(stores[0])
    arguments = [
        "--maps",
        write_toml(tmp_path / "a.toml", change),
        "--maps",
        write_toml(tmp_path / "b.toml", {"maps": {"temperature": 1.0}}),
    ]
    result = json.loads(fumo("compare", stores[0], *arguments, "--json").stdout)["agreement"]
    applied = precompute([stores[0].with_name(name) for name in ("one", "two")], tmp_path / "s", config=change).store
    assert result["a.toml"]["pooled"] == inspect_store(applied)["agreement"]["pooled"] != result["b.toml"]["pooled"]
    assert result["b.toml"] == result["bright.zarr"] and snapshot(stores[0]) == before
    assert "equally good" in compare_stores(stores[0], maps=[{"maps": {"temperature": 1.0}}])["verdict"]


def test_what_cannot_be_compared_is_refused(tmp_path, stores, precompute):
    other = precompute(save(tmp_path / "x.png", photo(50)), tmp_path / "s").store
    for named, maps, message in [
        ([stores[0]], [], "two stores"),
        ([stores[0], stores[0]], [], "named twice"),
        ([stores[0], other], [], "no complete sample in common"),
        ([stores[0]], [{"maps": {"size": 50}}], "can have no effect"),
        ([stores[0]], [{"maps": {"boost": 2}}], "gives no boxes"),
        ([stores[1]], [{"maps": {"boost": 2}}], "imported"),
    ]:
        with pytest.raises(FumoError, match=message):
            compare_stores(named, maps=maps)


def test_inspect_gives_agreement_by_source(tmp_path, stores, precompute):
    alone = inspect_store(precompute(stores[0].with_name("two"), tmp_path / "s").store)["agreement"]
    assert inspect_store(stores[0])["agreement"]["by_source"]["two"] == alone["by_source"]["two"]
    assert "two, 4 pairs" in fumo("inspect", stores[0]).stdout


@pytest.mark.parametrize(("scenes", "frames"), [(12, 1), (15, 5), (100, 1)])
def test_equal_priors_are_told_apart_about_one_time_in_twenty(scenes, frames):
    rng, wrong = np.random.default_rng(0), 0
    for _ in range(400):
        parts = rng.normal(size=(scenes, 1, 3)) + rng.normal(size=(scenes, 12, 3))
        parts[..., :2] += parts[..., 2:]
        cells, labels = (
            Cells([one.astype("<f4").tobytes() for one in parts.repeat(frames, 0)]),
            np.arange(scenes).repeat(frames),
        )
        low, high = cells.pooled(labels).minus(cells.pooled(labels, BRIGHTNESS)).interval()
        wrong += not low <= 0 <= high
    assert 0.01 < wrong / 400 < 0.08
