import json

import numpy as np
import pytest
from helpers import fumo, photo, save, snapshot, with_glare, write_pairs, write_photos
from PIL import Image
from scipy.stats import spearmanr

from fumo_priors import FumoError, inspect_store, open_store
from fumo_priors.priors.agreement import spearman


def cells(values):
    side = min(values.shape[:2]) // 3
    rows, columns = (length // side for length in values.shape[:2])
    return values[: rows * side, : columns * side].reshape(rows, side, columns, side, -1).mean((1, 3, 4)).ravel()


def test_agreement_follows_its_definition(tmp_path, store, precompute):
    write_pairs(tmp_path / "d", 5)
    precompute(write_pairs(tmp_path / "d", 4, first=5, height=290, width=130), store, size=100)
    samples = list(open_store(store).values())
    truth = [cells(np.abs(s.mixed - s.target.astype(float))) for s in samples]
    summary = json.loads(fumo("inspect", store, "--json").stdout)
    assert (summary["samples"], summary["complete"], summary["failed"]) == (9, 9, 0)
    for figures, name in ((summary["agreement"], "intensity"), (summary["agreement"]["brightness"], "mixed")):
        values = [cells(getattr(sample, name)) for sample in samples]
        pooled = spearmanr(np.concatenate(values), np.concatenate(truth))[0]
        within = np.mean([spearmanr(*pair)[0] for pair in zip(values, truth, strict=True)])
        assert (figures["pooled"], figures["within_image"]) == pytest.approx((pooled, within), abs=1e-3)


def test_ties_get_their_mean_rank():
    first, second = np.random.default_rng(0).integers(0, 4, (2, 6, 15))
    np.testing.assert_allclose(
        spearman(first, second), [spearmanr(a, b)[0] for a, b in zip(first, second, strict=True)]
    )
    assert np.isnan(spearman(np.ones(4), np.arange(4)))


def test_the_summary_says_when_a_scorer_is_uninformative(tmp_path, store, served, server, precompute):
    server.edit_logprobs = lambda logprobs: {token: value / 100 for token, value in logprobs.items()}
    served(photos := write_photos(tmp_path / "photos", 4), store)
    text = fumo("inspect", store).stdout
    for words in ("4 of 4 complete", "tiny-qwen", "size 96", "On disk", "none: 4", "uninformative"):
        assert words in text
    precompute(photos, tmp_path / "bright.zarr")
    summary = inspect_store(tmp_path / "bright.zarr")
    assert summary["scores"]["uninformative"] is None and summary["agreement"] is None


def test_undefined_figures_and_empty_stores_stay_valid(tmp_path, store, precompute):
    for role in ("blended", "transmission_layer"):
        save(tmp_path / "d" / role / "flat.png", np.zeros((9, 9, 3), np.uint8))
        save(tmp_path / "d" / role / "dot.png", photo(0, 1, 1))
    precompute(tmp_path / "d", store, size="native", only="scores")
    assert "2 pending" in fumo("inspect", store, "--html", tmp_path / "r.html").stdout
    precompute(tmp_path / "d", store, size="native")
    summary = inspect_store(store, html=tmp_path / "r.html", png=tmp_path / "s.png")
    assert json.loads(json.dumps(summary, allow_nan=False))["agreement"]["pooled"] is None


def test_duplicates_are_flagged_also_when_resized_or_saved_again(tmp_path, store, precompute):
    photos = write_photos(tmp_path / "photos", 24, height=300, width=400)
    save(photos / "copy.png", photo(1, 300, 400))
    save(photos / "jpeg.jpg", photo(2, 300, 400), quality=70)
    save(photos / "small.png", Image.fromarray(photo(3, 300, 400)).resize((200, 150)))
    for seed in (4, 5):
        save(photos / f"dark {seed}.png", photo(seed) // 64)
    precompute(photos, store)
    assert inspect_store(store)["duplicates"] == [["1.png", "copy.png"], ["2.png", "jpeg.jpg"], ["3.png", "small.png"]]


def test_shifted_pairs_are_flagged_in_source_pixels(tmp_path, store, precompute):
    pairs = write_pairs(tmp_path / "d", 6, height=400, width=600)
    for seed, (x, y) in enumerate([(5, -3), (0, 2)]):
        save(pairs / f"transmission_layer/{seed}.png", np.roll(photo(seed, 400, 600), (y, x), (0, 1)))
    precompute(pairs, store, size=768)
    shifted = {one["id"]: (one["x"], one["y"]) for one in inspect_store(store)["shifted"]}
    assert shifted == {
        "blended/0.png": pytest.approx((5, -3), abs=0.6),
        "blended/1.png": pytest.approx((0, 2), abs=0.6),
    }


def test_overlap_finds_shared_photos_and_shared_scenes(tmp_path, store, precompute):
    precompute(write_pairs(tmp_path / "train", 8), store)
    test = write_pairs(tmp_path / "test", 3, first=7)
    save(test / "blended/x.png", with_glare(photo(2), 99))
    save(test / "transmission_layer/x.jpg", photo(2), quality=85)
    precompute(test, tmp_path / "test.zarr", size=128)
    overlap = inspect_store(store, against=tmp_path / "test.zarr")["overlap"]
    assert overlap == [
        {"id": "blended/2.png", "other": "blended/x.png"},
        {"id": "blended/7.png", "other": "blended/7.png"},
    ]


def test_the_sheet_has_a_row_for_each_sample_and_changes_no_store(tmp_path, store, served, server):
    server.reply = "[[10, 10, 100, 80]]"
    pairs = write_pairs(tmp_path / "d", 3)
    for role in ("blended", "transmission_layer"):
        (pairs / role / "0.png").rename(pairs / role / "$\\bad{$ 照片.png")
    served(pairs, store)
    before = snapshot(store)
    inspect_store(store, png=tmp_path / "all.png", verify=True)
    text = fumo("inspect", store, "blended/1.png", "--png", tmp_path / "one.png").stdout
    assert "[[10, 10, 100, 80]]" in text and snapshot(store) == before
    whole, one = (np.array(Image.open(tmp_path / name).convert("RGB")) for name in ("all.png", "one.png"))
    assert whole.shape[1] == one.shape[1] and len(whole) > 2 * len(one)
    assert (one == (0x22, 0xD3, 0xEE)).all(axis=2).sum() > 300  # The box.
    with pytest.raises(FumoError, match=r"Did you mean 'blended/1\.png'"):
        inspect_store(store, ["1.png"])


def test_names_cannot_steer_the_terminal(tmp_path, store, precompute):
    (write_photos(tmp_path / "photos", 1) / "\x1b[2Jx.png").touch()
    precompute(tmp_path / "photos", store)
    text = fumo("inspect", store).stdout
    assert "\x1b" not in text and r"\x1b[2Jx.png" in text


@pytest.mark.parametrize("option", ["png", "html"])
def test_a_picture_replaces_only_its_own_kind(tmp_path, pairs_store, option):
    file = tmp_path / f"a.{option}"
    for _ in range(2):
        inspect_store(pairs_store, ["blended/0.png"], **{option: file})
    theirs = save(file, photo(0), format="PNG").read_bytes()
    with pytest.raises(FumoError, match="not made by this command"):
        inspect_store(pairs_store, **{option: file})
    assert file.read_bytes() == theirs
