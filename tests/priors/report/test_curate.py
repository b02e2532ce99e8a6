import json
import shutil

import cv2
import numpy as np
import pytest
from helpers import fumo, photo, read_lines, save, snapshot, with_glare, write_lines, write_pairs

from fumo_priors import FumoError, curate_store, inspect_store, open_store
from fumo_priors.images.pixels import read_image

SHAPE = (200, 280)
FAULTS = {"0": "other-scene", "1": "turned", "2": "swapped", "3": "no-difference", "4": "shifted", "copy": "duplicate"}


def moved(image, x, y):
    return cv2.warpAffine(
        image, np.c_[np.eye(2), (x, y)], SHAPE[::-1], flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )


@pytest.fixture(scope="module")
def faulty(tmp_path_factory, precompute):
    folder = tmp_path_factory.mktemp("faulty")
    pairs = {str(seed): [with_glare(clean := photo(seed, *SHAPE), seed), clean] for seed in range(9)}
    pairs["0"][1] = photo(21, *SHAPE)
    pairs["1"][1] = pairs["1"][1][::-1, ::-1]
    pairs["2"].reverse()
    pairs["3"][0] = pairs["3"][1]
    pairs["4"][1] = moved(pairs["4"][1], 4.5, -3)
    pairs["copy"] = [cv2.resize(one, None, fx=0.8, fy=0.8, interpolation=cv2.INTER_AREA) for one in pairs["5"]]
    pairs["clean"] = [photo(30, *SHAPE)] * 2 + [np.zeros((*SHAPE, 3), np.uint8)]
    rows = [{"id": "broken", "mixed": "missing.png"}]
    for name, images in pairs.items():
        files = {
            role: save(folder / f"d/{role}/{name}.png", one)
            for role, one in zip(("mixed", "target", "reflection"), images, strict=False)
        }
        rows.append({"id": name, "group": f"scene {name}"} | {role: str(file) for role, file in files.items()})
    return precompute(write_lines(folder / "all.jsonl", rows), folder / "s.zarr", size=160).store


def ids(manifest):
    return [line["id"] for line in read_lines(manifest)]


def test_each_fault_gets_its_own_flag_and_no_sound_pair_any(faulty):
    summary = inspect_store(faulty, ["clean", "3", "6"])
    assert [(one["id"], one["kind"]) for one in summary["flags"]] == list(FAULTS.items())
    assert [one["agreement"] is None for one in summary["details"]] == [True, True, False]


def test_the_manifest_lacks_the_flagged_and_replaces_the_list_without_scoring(tmp_path, faulty, precompute):
    before = snapshot(faulty.parent)
    assert "5 samples kept" in fumo("curate", faulty, "-o", manifest := tmp_path / "good.jsonl").stdout
    assert ids(manifest) == ["5", "6", "7", "8", "clean"] and snapshot(faulty.parent) == before
    left_out = {line["id"]: line["flags"][0] for line in read_lines(tmp_path / "good.left-out.jsonl") if line["why"]}
    assert left_out == FAULTS | {"broken": "failed"}
    result = precompute(manifest, store := shutil.copytree(faulty, tmp_path / "s.zarr"), size=160, replace=True)
    assert (result.scored, result.mapped, result.failures) == (0, 0, {})
    assert open_store(store).ids == ids(manifest) and open_store(store)["6"].group == "scene 6"
    assert not inspect_store(store)["flags"]


def test_ids_outrank_kinds_and_one_of_a_set_of_duplicates_stays(tmp_path, faulty):
    arguments = ["--keep", "turned,swapped", "0", "--drop", "5", "2"]
    fumo("curate", faulty, "-o", tmp_path / "a.jsonl", *arguments)
    assert ids(tmp_path / "a.jsonl") == ["0", "1", "6", "7", "8", "copy", "clean"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": ["shiftd"]}, "Did you mean 'shifted'"),
        ({"keep": ["6"], "drop": ["6"]}, "both --keep and --drop"),
        ({"keep": ["broken"]}, "it has failed"),
        ({"keep": ["shifted"], "align": True}, "--align says"),
        ({"drop": ["5,6,7,8,clean,copy"]}, "would be left"),
    ],
)
def test_unclear_choices_are_refused(tmp_path, faulty, options, message):
    with pytest.raises(FumoError, match=message):
        curate_store(faulty, tmp_path / "a.jsonl", **options)
    assert not list(tmp_path.iterdir())


def test_it_replaces_no_other_manifest(faulty):
    original = (manifest := faulty.with_name("all.jsonl")).read_bytes()
    with pytest.raises(FumoError, match="--overwrite"):
        curate_store(faulty, manifest, align=True)
    assert manifest.read_bytes() == original and not list(faulty.parent.glob("all.[al]*"))


def test_overlap_with_every_other_store_is_dropped(tmp_path, faulty, precompute):
    others = [
        precompute(write_pairs(tmp_path / f"{n}", 1, n, height=100, width=140), tmp_path / f"{n}.zarr").store
        for n in (6, 8)
    ]
    fumo("curate", faulty, "-o", tmp_path / "a.jsonl", "--against", *others)
    assert ids(tmp_path / "a.jsonl") == ["5", "7", "clean"]
    assert "8.zarr" in json.dumps(read_lines(tmp_path / "a.left-out.jsonl"))


def test_a_shifted_pair_is_aligned_without_scoring_it_again(tmp_path, faulty, precompute):
    assert curate_store(faulty, manifest := tmp_path / "a.jsonl", align=True).aligned == 1
    error = np.abs(read_image(tmp_path / read_lines(manifest)[0]["target"]) - photo(4, *SHAPE).astype(int))
    assert error[8:-8, 8:-8].mean() < 2.5 and error[:3].mean() < 3 and error[:, -4:].mean() < 3
    result = precompute(manifest, store := shutil.copytree(faulty, tmp_path / "s.zarr"), size=160, replace=True)
    assert (result.scored, result.mapped) == (0, 1) and not inspect_store(store)["flags"]


def test_moved_photos_and_unfinished_stores_are_refused(tmp_path, store, precompute):
    precompute(pairs := write_pairs(tmp_path / "d", 2), store, only="scores")
    with pytest.raises(FumoError, match="2 pending samples"):
        curate_store(store, tmp_path / "a.jsonl")
    precompute(pairs, store)
    pairs.rename(tmp_path / "elsewhere")
    with pytest.raises(FumoError, match="If its source has moved"):
        curate_store(store, tmp_path / "a.jsonl")
