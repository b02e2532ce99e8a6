"""Held-out samples must show nothing that training sees."""

import pytest
from helpers import photo, read_lines, save, with_glare, write_lines, write_pairs, write_photos
from PIL import Image

from fumo_priors import FumoError, export_store, inspect_store, make_manifest
from fumo_train import synthesize


def pair(folder, mixed, target, **keys):
    save(folder / "m.png", mixed)
    save(folder / "t.png", target)
    return write_lines(folder / "pair.jsonl", [{"mixed": "m.png", "target": "t.png"} | keys])


def smaller(image):
    return Image.fromarray(image).resize((102, 72), Image.Resampling.LANCZOS)


GLARED = with_glare(photo(0), 0)
OTHERS = {
    "shared target": (with_glare(photo(0), 5), photo(0), {}),
    "resized copy": (smaller(GLARED), smaller(photo(0)), {}),
    "roles swapped": (photo(0), photo(1), {}),
    "shared scene": (photo(2), photo(3), {"group": "Kitchen"}),
    "nothing": (photo(2), photo(3), {"group": "garden"}),
}


@pytest.mark.parametrize("shared", OTHERS)
def test_train_refuses_exactly_what_inspect_reports(tmp_path, precompute, train_tiny, shared):
    mixed, target, keys = OTHERS[shared]
    training = precompute(pair(tmp_path / "a", GLARED, photo(0), group="kitchen"), tmp_path / "a.zarr").store
    held_out = precompute(pair(tmp_path / "b", mixed, target, **keys), tmp_path / "b.zarr").store
    options = {"priors": training, "validate": held_out, "steps": 1}
    assert bool(inspect_store(training, against=held_out)["overlap"]) == (shared != "nothing")
    if shared != "nothing":
        with pytest.raises(FumoError, match=r"(?s)1 of the 1 sample .*--allow-overlap"):
            train_tiny("ragnet", tmp_path / "run", allow_overlap=False, **options)
    assert train_tiny("ragnet", tmp_path / "run", allow_overlap=shared != "nothing", **options).validation


def test_synthetic_pairs_overlap_by_their_photos_contents_and_not_by_names(tmp_path, precompute):
    def store(name, photos, seed=0):
        return precompute(
            synthesize(photos, tmp_path / name, 4, seed=seed, size=32).manifest, tmp_path / f"{name}.zarr"
        )

    pairs = write_pairs(tmp_path / "pairs", 2)
    for number in range(2):
        save(tmp_path / f"others/blended/{number}.png", photo(number + 2))
        save(tmp_path / f"renamed/x{number}.png", smaller(photo(number)))
    first = store("first", pairs).store
    against = {
        precompute(pairs, tmp_path / "pairs.zarr").store: 4,
        store("second", tmp_path / "renamed", seed=1).store: 4,
        store("third", tmp_path / "others").store: 0,
    }
    assert {other: len(inspect_store(first, against=other)["overlap"]) for other in against} == against


def test_a_holdout_keeps_targets_that_were_saved_anew_together(tmp_path, precompute):
    for scene in range(4):
        for frame in range(3):
            save(tmp_path / f"d/blended/{scene}{frame}.png", with_glare(photo(scene), frame))
            save(tmp_path / f"d/transmission_layer/{scene}{frame}.jpg", photo(scene), quality=80 + frame)
    files = list(make_manifest(tmp_path / "d", tmp_path / "m.jsonl", holdout=0.4).written)
    assert [len(read_lines(file)) % 3 for file in files] == [0, 0]
    training, held_out = (precompute(file, file.with_suffix(".zarr")).store for file in files)
    assert inspect_store(training, against=held_out)["overlap"] == []


def test_synthesis_never_cuts_from_a_test_half(tmp_path):
    write_pairs(tmp_path / "d/train", 2)
    write_pairs(tmp_path / "d/test", 2, first=2)
    rows = read_lines(synthesize(tmp_path / "d", tmp_path / "out", 6, size=16).manifest)
    assert {row["group"].partition("/")[0] for row in rows} == {"train"}
    with pytest.raises(FumoError, match="1,000,000"):
        synthesize(write_photos(tmp_path / "photos", 2), tmp_path / "many", 10**12)


def test_two_datasets_that_number_their_scenes_alike_do_not_overlap(tmp_path, precompute):
    for seed, place in enumerate(("a/1/Focus/11", "a/1/Focus/13", "b/1/Focus/11")):
        pair(tmp_path / place, with_glare(photo(seed), seed), photo(seed), group="1")
    first, second, other = (
        precompute(one, one.with_suffix(".zarr")).store for one in sorted(tmp_path.rglob("*.jsonl"))
    )
    assert inspect_store(first, against=second)["overlap"] and not inspect_store(first, against=other)["overlap"]


def test_an_edited_manifest_is_never_written_anew(tmp_path, pairs_store):
    photos = write_photos(tmp_path / "photos", 2)
    for job in (
        lambda: synthesize(photos, tmp_path / "pairs", 3, size=16),
        lambda: export_store(pairs_store, tmp_path / "ex"),
    ):
        assert job().manifest.read_bytes() == job().manifest.read_bytes()
        write_lines(manifest := job().manifest, read_lines(manifest)[1:])
        with pytest.raises(FumoError, match="has been edited"):
            job()
