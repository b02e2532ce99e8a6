import gc
import pickle
import re
import shutil

import numpy as np
import pytest
import zarr
from distributed import LocalCluster
from helpers import assert_same_sample, photo, real_data, save, snapshot, write_lines, write_pairs, write_photos

from fumo_priors import FumoError, open_store
from fumo_priors.images.pixels import read_image
from fumo_priors.jobs import map_task, mapping
from fumo_priors.jobs.map_task import MapWork
from fumo_priors.store.arrays import checksum, read_stored, write_part
from fumo_priors.store.contents import Contents
from fumo_priors.store.location import bytes_below
from fumo_priors.store.records import read_record, write_record
from fumo_priors.store.shelf import Stored


def test_samples_have_the_documented_arrays_and_need_no_source(tmp_path, store, precompute):
    pairs = write_pairs(tmp_path / "pairs", 2)
    save(pairs / "reflection_layer/1.png", photo(7))
    precompute(pairs, store, size="native")
    shutil.rmtree(pairs)
    opened = open_store(store.rename(tmp_path / "moved"))
    assert opened.ids == ["blended/0.png", "blended/1.png"] and len(opened) == 2
    sample = opened["blended/1.png"]
    np.testing.assert_array_equal(sample.target, photo(1))
    np.testing.assert_array_equal(sample.reflection, photo(7))
    assert opened["blended/0.png"].reflection is None
    assert (sample.mixed.dtype, sample.mixed.shape, sample.intensity.shape) == (np.uint8, (120, 170, 3), (120, 170))
    assert (sample.scores.shape, sample.probabilities.shape, sample.boxes.shape) == ((2, 3), (2, 3, 5), (0, 4))
    assert_same_sample(pickle.loads(pickle.dumps(opened))["blended/1.png"], sample)
    with pytest.raises(KeyError, match="no complete sample"):
        opened["1.png"]


def test_plain_zarr_reads_the_arrays(tmp_path, store, precompute):
    precompute(write_photos(tmp_path / "photos", 1), store, size="native")
    root = zarr.open_group(store, mode="r")
    (sample,) = open_store(store).values()
    for kind, name in (("images", "mixed"), ("lowpass", "lowpass"), ("intensity", "intensity")):
        ((part,),) = (folder.group_values() for folder in root[kind].group_values())
        assert part[kind].shards and part[kind].metadata.zarr_format == 3
        np.testing.assert_array_equal(part[kind][0], sample.stored(name))
    np.testing.assert_array_equal(sample.mixed, photo(0))


def test_a_shared_target_is_kept_once_even_if_its_first_frame_fails(tmp_path, store, precompute):
    write_photos(tmp_path, 9)
    (tmp_path / "1.png").write_bytes((tmp_path / "1.png").read_bytes()[:3000])
    rows = [{"mixed": f"{frame}.png", "target": "0.png"} for frame in range(1, 9)]
    assert precompute(write_lines(tmp_path / "m.jsonl", rows), store).complete == 7
    assert sum(len(stack.index.keys) for stack in Contents(store).shelves["images"].stacks) == 7 + 1


@pytest.mark.parametrize("count", [0, 1, 1000, 2001])
def test_a_record_of_any_length_is_a_zarr_group(tmp_path, count):
    record = {f'"{{{number}': "é" for number in range(count)}
    write_record(tmp_path, record)
    assert read_record(tmp_path, dict[str, str]) == zarr.open_group(tmp_path, mode="r").attrs["fumo"] == record


def test_the_map_stage_lets_go_of_finished_batches(tmp_path, store, precompute, monkeypatch):
    monkeypatch.setattr(mapping, "PART_SAMPLES", 1)
    collect, held = mapping.MapJob._collect, []

    def count_and_collect(*arguments):
        held.append(sum(type(one) is MapWork and one.sample.shape == (20, 30) for one in gc.get_objects()))
        collect(*arguments)

    monkeypatch.setattr(mapping.MapJob, "_collect", count_and_collect)
    photos = write_photos(tmp_path / "photos", 60, height=20, width=30)
    assert precompute(photos, store, size=16, scheduler=None, workers=1).complete == 60
    assert max(held) < 30


def test_copies_of_a_photo_are_scored_once(tmp_path, store, precompute):
    for name in ("a.png", "b.png"):
        save(tmp_path / "photos" / name, photo(0))
    result = precompute(tmp_path / "photos", store)
    assert (result.scored, result.complete) == (1, 2)


def test_sources_with_the_same_names_stay_apart(tmp_path, store, precompute):
    sources = [write_photos(tmp_path / name / "test", 1) for name in "ab"]
    save(sources[1] / "0.png", photo(1))
    precompute(sources, store, size="native")
    assert open_store(store).ids == ["a/test/0.png", "b/test/0.png"]
    np.testing.assert_array_equal(open_store(store)["b/test/0.png"].mixed, photo(1))


def test_a_later_source_adds_to_the_store_and_keeps_earlier_ids(tmp_path, store, precompute):
    precompute(first := write_photos(tmp_path / "first", 2), store)
    shutil.rmtree(first)
    later = save(tmp_path / "later/0.png", photo(8)).parent
    for _ in range(2):
        precompute(later, store)
        assert open_store(store).ids == ["0.png", "1.png", "later/0.png"]


def test_a_removed_photo_leaves_the_list_and_comes_back_for_free(tmp_path, store, precompute):
    precompute(photos := write_photos(tmp_path / "photos", 2), store)
    (photos / "0.png").unlink()
    precompute(photos, store)
    assert open_store(store).ids == ["1.png"]
    result = precompute(write_photos(photos, 2), store)
    assert (result.complete, result.scored, result.mapped) == (2, 0, 0)


def test_opening_something_else_says_so(tmp_path):
    for path, message in ((tmp_path, "not a fumo store"), (tmp_path / "no", "does not exist")):
        with pytest.raises(FumoError, match=message):
            open_store(path)


@pytest.mark.parametrize(("count", "side", "together"), [(1, 64, 1), (23, 64, 10), (3, 256, 1), (5, 7, 5)])
def test_small_images_share_chunks_and_the_last_may_be_short(tmp_path, count, side, together):
    images = np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)
    array = zarr.open_array(write_part(tmp_path, "0-of-1", "mixed", images, None) / "mixed", mode="r")
    assert array.chunks[0] == together and np.array_equal(array[...], images)
    for place, image in enumerate(images):
        assert np.array_equal(read_stored(Stored(str(array.store.root), place, (side, side), checksum(image))), image)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64", "float32"])
@pytest.mark.parametrize("channels", [(), (2,), (3,), (16,)])
def test_plain_zarr_reads_every_type_and_finds_zeros_around_the_smaller_images(tmp_path, dtype, channels):
    rng, shapes = np.random.default_rng(0), [(90, 41), (33, 120), (1, 1), (64, 64), (90, 120)]
    images = [rng.integers(1, 256, (*shape, *channels)).astype(dtype)[::-1] for shape in shapes]
    path = write_part(tmp_path, "0-of-1", "extra", images, None) / "extra"
    for place, (padded, image) in enumerate(zip(zarr.open_array(path, mode="r")[...], images, strict=True)):
        height, width = image.shape[:2]
        assert np.array_equal(padded[:height, :width], image) and np.count_nonzero(padded) == image.size
        assert np.array_equal(read_stored(Stored(str(path), place, (height, width), checksum(image))), image)


@pytest.mark.parametrize("size", ["native", 64, 160])
@pytest.mark.parametrize(
    ("change", "written"), [({"temperature": 2.0, "epsilon": 0.1}, "intensity"), ({"residual_levels": 6}, "lowpass")]
)
def test_a_map_setting_writes_only_what_it_changes(tmp_path, store, precompute, monkeypatch, size, change, written):
    precompute(pairs := write_pairs(tmp_path / "pairs", 4), store, size=size)
    precompute(pairs, tmp_path / "fresh", size=size, config={"maps": change})
    before = snapshot(store)
    monkeypatch.setattr(map_task, "open_picture", None)  # So that decoding a source would fail.
    with LocalCluster(
        processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=1
    ) as here:
        assert (
            precompute(pairs, store, size=size, config={"maps": change}, scheduler=here.scheduler_address).mapped == 4
        )
    new = {str(name) for name in snapshot(store).keys() - before.keys()}
    assert new and all(f"{written}/" in name for name in new)
    for name, sample in open_store(store).items():
        assert_same_sample(sample, open_store(tmp_path / "fresh")[name])


@pytest.mark.parametrize("name", ["real_full_size", "real89"])
def test_real_pairs_take_under_four_and_a_half_bytes_a_pixel(store, precompute, name):
    precompute(real_data(name), store, size="native")
    pixels, first = sum(one.mixed[..., 0].size for one in open_store(store).values()), bytes_below(store)
    precompute(real_data(name), store, size="native", config={"maps": {"epsilon": 0.01}})
    assert first <= 4.5 * pixels and bytes_below(store) <= 1.15 * first


def test_a_job_says_when_it_enlarges(tmp_path, store, precompute, caplog):
    caplog.set_level("INFO", "fumo")
    precompute(photos := write_photos(tmp_path / "photos", 2), store, size=120)
    assert "enlarges" not in caplog.text
    precompute(photos, store, size=400)
    assert re.search(r"enlarges 2 photos to short side 400.*--size native.* [\d.]+[kM]B less", caplog.text)


def test_a_large_jpeg_is_stored_as_its_whole_decoding_would_be(tmp_path, store, precompute):
    for name, shape in (("even", (960, 1280)), ("odd", (961, 1283))):
        file = save(tmp_path / f"photos/{name}.jpg", photo(0, *shape), quality=92)
        precompute(file.parent, store, size=150)
        stored = open_store(store)[file.name].mixed
        assert np.abs(stored - read_image(file, size=stored.shape[:2]).astype(int)).mean() < 2 * (name == "even") + 1e-9


def test_limit_takes_a_seeded_sample_that_grows(tmp_path, store, precompute):
    photos = write_photos(tmp_path / "photos", 12)
    precompute(photos, store, limit=4)
    first = open_store(store).ids
    assert len(first) == 4 and open_store(precompute(photos, tmp_path / "other", limit=4).store).ids == first
    assert precompute(photos, store, limit=7).scored == 3 and set(first) < set(open_store(store).ids)
    with pytest.raises(FumoError, match="would take some off its list"):
        precompute(photos, store, limit=5)
    assert precompute(photos, store).scored == 5


@pytest.mark.parametrize("change", [{"residual_levels": 2}, {"residual_levels": 4}, {"temperature": 0.5}])
def test_a_job_knows_about_how_much_a_changed_setting_writes(store, precompute, caplog, change):
    caplog.set_level("INFO", "fumo")
    precompute(real_data("real89"), store, size="native")
    before = bytes_below(store)
    precompute(real_data("real89"), store, size="native", config={"maps": change})
    said = float(re.findall(r"will take about ([\d.]+)MB", caplog.text)[-1])
    assert said * 1e6 == pytest.approx(bytes_below(store) - before, rel=0.3)
