"""Export to the authors' format, and import from it."""

from pathlib import Path

import numpy as np
import pytest
import reference
from helpers import fumo, photo, read_lines, save, snapshot, write_lines, write_pairs, write_photos
from PIL import Image

from fumo_priors import FumoError, export_store, inspect_store, open_store


def test_export_gives_source_size_priors_and_import_takes_them_back(tmp_path, store, served, server, precompute):
    server.reply = "[[30, 30, 200, 150]]"
    pairs = write_pairs(tmp_path / "d", 2, height=300, width=400)
    save(pairs / "blended/0.bmp", photo(5, 300, 400))
    (turned := Image.Exif())[0x0112] = 6
    save(pairs / "blended/1.png", np.rot90(photo(6, 300, 400)), exif=turned)
    served(pairs, store, size=128)
    fumo("export", store, "-o", tmp_path / "out")

    rows = read_lines(tmp_path / "out/priors.jsonl")
    assert len({row["prior"] for row in rows}) == 3
    for row in rows:
        sample, prior = open_store(store)[row["id"]], np.load(row["prior"])
        mixed = np.array(Image.open(row["conditioning_image"]))
        assert prior.dtype == np.float32 and prior.shape == mixed.shape[:2] == (300, 400)
        assert np.abs(prior - reference.intensity(mixed, sample.scores, sample.boxes)).max() < 1.5 / 255
        assert row["text"] == "remove glass reflection" and Path(row["image"]).parent.name == "transmission_layer"

    result = precompute(tmp_path / "out/priors.jsonl", tmp_path / "again.zarr", import_priors=True, size=128)
    assert (result.complete, result.scored) == (3, 0)
    for name, sample in open_store(tmp_path / "again.zarr").items():
        assert np.abs(sample.intensity - open_store(store)[name].intensity).mean() < 1.5 / 255
        assert sample.scores.shape == (4, 5) and sample.box_status == "not asked"
    assert inspect_store(tmp_path / "again.zarr", html=tmp_path / "r.html")["scorer"]["model"] == "imported"
    assert export_store(tmp_path / "again.zarr", tmp_path / "out2").exported == 3


def test_a_second_export_never_keeps_stale_priors(tmp_path, store, precompute):
    precompute(photos := write_photos(tmp_path / "photos", 2), store)
    first = read_lines(export_store(store, tmp_path / "out").manifest)
    precompute(photos, store, config={"maps": {"score_range": [1, 2]}})
    save(photos / "1.png", photo(9))
    result = export_store(store, tmp_path / "out")
    (row,) = read_lines(result.manifest)
    assert np.load(row["prior"]).mean() > 2 * np.load(first[0]["prior"]).mean()
    assert "has changed" in result.failures["1.png"]


def test_export_stays_inside_its_own_folder(tmp_path, store, precompute):
    photos = write_photos(tmp_path / "photos", 1)
    precompute(write_lines(photos / "m.jsonl", [{"mixed": "0.png", "id": "../../../escape.png"}]), store)
    (row,) = read_lines(export_store(store, tmp_path / "out").manifest)
    assert Path(row["prior"]).resolve().parent == tmp_path / "out/priors"
    before = snapshot(photos)
    with pytest.raises(FumoError, match="not made by this command"):
        export_store(store, photos)
    assert snapshot(photos) == before


def test_bad_priors_are_refused_by_name(tmp_path, store, precompute):
    good = np.full((120, 170), 0.5, np.float32)
    priors = {
        "good": (good[None], None),
        "nan": (np.where(np.eye(120, 170), np.nan, good), "nan.npy has 120 non-finite"),
        "levels": (good * 255, "outside [0, 1]"),
        "small": (good[:60], "sizes differ"),
        "objects": (good.astype(object), "not a two-dimensional map of floats"),
    }
    write_photos(tmp_path, 1)
    for name, (prior, _) in priors.items():
        np.save(tmp_path / f"{name}.npy", prior)
    rows = [{"id": name, "conditioning_image": "0.png", "prior": f"{name}.npy"} for name in priors]
    manifest = write_lines(tmp_path / "m.jsonl", [*rows, {"id": "none", "mixed": "0.png"}])
    failures = precompute(manifest, store, import_priors=True).failures
    assert open_store(store).ids == ["good"] and "no `prior`" in failures.pop("none")
    assert len(failures) == 4 and all(priors[name][1] in cause for name, cause in failures.items())
