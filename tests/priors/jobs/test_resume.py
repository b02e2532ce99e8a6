"""What a rerun costs, and what survives a crash."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from helpers import FUMO, assert_same_store, fumo, photo, save, snapshot, wait_until, write_pairs, write_photos

from fumo_priors import DamagedStore, FumoError, inspect_store, open_store
from fumo_priors.jobs import coordinator
from fumo_priors.runtime.files import sole_writer

QUERIES = 7  # For each of the default test photos.


def test_sigkill_at_any_stage_loses_little_and_changes_nothing(tmp_path, store, served, server):
    pairs = write_pairs(tmp_path / "pairs", 16, height=400, width=560)
    served(pairs, tmp_path / "calm.zarr", size=400)
    needed = server.queries
    server.patches, server.boxes, server.delay = [], [], 0.03
    (config := tmp_path / "c.toml").write_text("[run]\ncheckpoint_seconds = 0.25\n[server]\nconcurrency = 2\n")
    command = ["precompute", pairs, "-o", store, "--size", "400", "--workers", "1", "--config", config]
    command += ["--model", server.model, "--server", server.url]

    def half_written_part():
        return any(not (part / "zarr.json").exists() for part in store.glob("images/*/*_*"))

    moments = [store.exists, lambda: server.queries > 20, half_written_part, lambda: server.queries >= needed]
    for moment in moments:
        process = subprocess.Popen([FUMO, *command], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        wait_until(moment, process)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        alive = psutil.wait_procs(children, timeout=3)[1]
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    fumo(*command)

    assert_same_store(store, tmp_path / "calm.zarr")
    assert not half_written_part() and not inspect_store(store, verify=True)["damaged"]
    # Three kills fall during scoring. Each may lose about a checkpoint's worth, at 67 queries a second.
    assert server.queries - needed <= 3 * 45


def test_sigterm_saves_a_half_scored_photo(tmp_path, store, server):
    file = save(tmp_path / "one.png", photo(0, 700, 700))
    server.delay = 0.05
    (config := tmp_path / "c.toml").write_text("[server]\nconcurrency = 1\n")
    command = ["precompute", file, "-o", store, "--only", "scores", "--config", config]
    command += ["--model", server.model, "--server", server.url]
    process = subprocess.Popen([FUMO, *command], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: server.queries >= 15, process)
    process.terminate()
    assert "Traceback" not in process.communicate()[1] and process.returncode == 130
    server.delay = 0
    fumo(*command)
    assert server.queries <= 82 + 2


def test_a_rerun_with_nothing_to_do_loads_no_model_and_writes_nothing(tmp_path, store, served):
    photos = write_photos(tmp_path / "photos", 2)
    served(photos, store)
    before = snapshot(store)
    script = (
        f"import sys, fumo_priors; result = fumo_priors.precompute({str(photos)!r}, {str(store)!r});"
        "print(result.complete, result.scored, result.mapped, {'torch', 'distributed'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2 0 0 set()\n"
    assert snapshot(store) == before


def test_a_file_that_still_fails_loads_no_model(tmp_path, store, served, monkeypatch):
    photos = write_photos(tmp_path / "photos", 2)
    (photos / "0.png").write_bytes((photos / "0.png").read_bytes()[:5000])
    served(photos, store)
    monkeypatch.setattr(coordinator, "load_scorer", lambda *_: pytest.fail("a model was loaded"))
    assert served(photos, store).failures.keys() == {"0.png"}


def test_new_edited_and_renamed_photos_cost_only_themselves(tmp_path, store, served, server):
    pairs = write_pairs(tmp_path / "pairs", 4)
    served(pairs, store)
    write_pairs(pairs, 1, first=4)
    save(pairs / "blended/0.png", photo(50))
    save(pairs / "transmission_layer/1.png", photo(51))
    for folder in ("blended", "transmission_layer"):
        (pairs / folder / "2.png").rename(pairs / folder / "two.png")
    result = served(pairs, store)
    assert (result.scored, result.mapped, server.queries) == (2, 3, 6 * QUERIES)
    served(pairs, tmp_path / "fresh.zarr")
    assert_same_store(store, tmp_path / "fresh.zarr")


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, store, precompute):
    file = save(tmp_path / "a.bmp", photo(0))
    precompute(file, store, size="native")
    status = file.stat()
    os.utime(save(file, photo(1)), ns=(status.st_atime_ns, status.st_mtime_ns))
    precompute(file, store, size="native")
    np.testing.assert_array_equal(open_store(store)["a.bmp"].mixed, photo(1))


def test_new_map_settings_cost_no_scoring_and_are_remembered(tmp_path, store, served, server):
    photos = write_photos(tmp_path / "photos", 2)
    served(photos, store)
    before = open_store(store)
    result = served(photos, store, size=64, config={"maps": {"temperature": 3.0, "radius_in_patches": 0.5}})
    assert (result.scored, result.mapped, server.queries) == (0, 2, 2 * QUERIES)
    after = open_store(store)
    assert after["0.png"].mixed.shape == (64, 91, 3) and before["0.png"].mixed.shape == (96, 136, 3)
    assert not np.allclose(after["0.png"].scores, before["0.png"].scores)
    assert after.scorer_fingerprint == before.scorer_fingerprint and after.maps_fingerprint != before.maps_fingerprint
    assert served(photos, store, size=None).mapped == 0 and open_store(store).maps.temperature == 3
    assert set(inspect_store(store)["other_maps"]) == set(before.contents.root.folders().values())


def test_the_stages_can_run_apart(tmp_path, store, precompute):
    photos = write_photos(tmp_path / "photos", 3)
    assert all("not been scored" in why for why in precompute(photos, store, only="maps").failures.values())
    result = precompute(photos, store, only="scores")
    assert (result.scored, result.complete, result.failures, inspect_store(store)["pending"]) == (3, 0, {}, 3)
    result = precompute(photos, store, only="maps")
    assert (result.scored, result.complete) == (0, 3)


def test_maps_are_made_while_scoring_goes_on(tmp_path, store, served, server):
    server.delay, mapped_before = 0.05, []
    server.fault = lambda body: mapped_before.append(any(store.glob("intensity/*/*/zarr.json")))
    config = {"run": {"checkpoint_seconds": 0.1}, "server": {"concurrency": 1}}
    served(write_photos(tmp_path / "photos", 8), store, config=config)
    assert not mapped_before[0] and mapped_before[-1]


def test_another_scorer_is_refused_by_name(tmp_path, store, served, precompute, tiny_qwen):
    photos = write_photos(tmp_path / "photos", 1)
    served(photos, store)
    before = snapshot(store)
    with pytest.raises(FumoError, match=r"model: .*tiny-qwen' in the store, 'other/model' now"):
        served(photos, store, model="other/model")
    with pytest.raises(FumoError, match=r"patch_prompt: .* in the store, 'Glare\?' now"):
        served(photos, store, config={"scorer": {"patch_prompt": "Glare?"}})
    copy = shutil.copytree(tiny_qwen, tmp_path / "copy")
    weights = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").write_bytes(weights[:-1] + b"!")
    with pytest.raises(FumoError, match="revision"):
        served(photos, store, model=copy)
    assert snapshot(store) == before
    (copy / "model.safetensors").write_bytes(weights)
    assert precompute(photos, store, model=copy).complete == 1


def test_a_folder_that_is_not_a_store_is_never_written_into(tmp_path, precompute):
    photos = write_photos(tmp_path / "photos", 1)
    (other := tmp_path / "theirs.zarr").mkdir()
    (other / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group", "attributes": {}}')
    before = snapshot(tmp_path)
    for path in (photos, other, photos / "0.png"):
        with pytest.raises(FumoError, match="not a fumo store"):
            precompute(photos, path)
    assert snapshot(tmp_path) == before


def test_a_newer_format_is_refused_by_name(tmp_path, store, precompute):
    precompute(photos := write_photos(tmp_path / "photos", 1), store)
    record = json.loads((store / "zarr.json").read_text())
    record["attributes"] = {"fumo_format": 99, "fumo": {"unheard": "of"}}
    (store / "zarr.json").write_text(json.dumps(record))
    for use in (open_store, inspect_store, lambda path: precompute(photos, path)):
        with pytest.raises(FumoError, match="format 99"):
            use(store)


def test_the_same_job_cannot_run_twice_at_once(tmp_path, store, precompute):
    with sole_writer(store, "0-of-1"), pytest.raises(FumoError, match="Another"):
        precompute(write_photos(tmp_path / "photos", 1), store)


def test_two_shards_at_once_equal_one_job(tmp_path, store, precompute, scheduler):
    pairs = write_pairs(tmp_path / "pairs", 12)
    precompute(pairs, tmp_path / "one.zarr")
    command = [FUMO, "precompute", pairs, "-o", store, "--model=brightness", "--size=96", "--scheduler", scheduler]
    shards = [subprocess.Popen([*command, "--shard", shard]) for shard in ("1/2", "2/2")]
    assert [shard.wait() for shard in shards] == [0, 0]
    assert_same_store(store, tmp_path / "one.zarr")


def test_a_photo_that_changes_during_the_run_is_not_stored(tmp_path, store, served, server):
    photos = write_photos(tmp_path / "photos", 1)
    server.fault = lambda body: None if body.get("logprobs") else save(photos / "0.png", photo(9)) and None
    assert "has changed" in served(photos, store).failures["0.png"]
    assert open_store(store).ids == []


def flip_bits(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 0xFF
    file.write_bytes(data)


@pytest.mark.parametrize("harm", [os.remove, flip_bits, lambda file: file.write_bytes(b"{")])
@pytest.mark.parametrize(
    "pattern",
    ["intensity/*/*/intensity/c.*", "images/*/*/images/c.*", "lowpass/*/*/lowpass/c.*", "evidence/*/*/logits/c.*"],
)
def test_damage_is_reported_never_read_and_repaired_by_a_rerun(tmp_path, store, precompute, pattern, harm):
    pairs = write_pairs(tmp_path / "pairs", 3)
    precompute(pairs, tmp_path / "intact.zarr")
    precompute(pairs, store)
    opened_earlier = open_store(store)
    time.sleep(0.02)  # File times are coarse.
    harm(next(store.glob(pattern)))

    with pytest.raises(DamagedStore, match="--verify"):
        for sample in opened_earlier.values():
            assert sample.intensity.any() and sample.target.any() and sample.scores.any() and sample.residual.any()
    summary = inspect_store(store, verify=True)
    assert len(summary["damaged"]) == 1 and summary["complete"] < 3
    assert not precompute(pairs, store).failures
    assert_same_store(store, tmp_path / "intact.zarr")


def test_silent_rot_is_repaired_with_verify(tmp_path, store, precompute):
    precompute(photos := write_photos(tmp_path / "photos", 1), store)
    flip_bits(file := next(store.glob("images/*/*/images/c.*")))
    os.utime(file, (0, 0))
    assert "damaged part" in fumo("inspect", store, "--verify", status=1).stdout
    assert precompute(photos, store, verify=True).mapped == 1
    assert "every checksum matches" in fumo("inspect", store, "--verify").stdout


@pytest.mark.parametrize("place", ["evidence", "logits"])
def test_a_passing_io_error_stops_the_job_and_deletes_nothing(tmp_path, store, precompute, monkeypatch, place):
    precompute(photos := write_photos(tmp_path / "photos", 2), store)
    before, scandir = snapshot(store), os.scandir

    def stale(path):
        if place in str(path):
            raise OSError(errno.ESTALE, "Stale file handle", str(path))
        return scandir(path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, "scandir", stale)
        precompute(photos, store)
    with monkeypatch.context() as patch, pytest.raises(FumoError, match="store is unchanged"):
        patch.setattr("fumo_priors.store.shards.read_range", Mock(side_effect=RuntimeError("can't start new thread")))
        precompute(photos, store, verify=True)
    assert snapshot(store) == before


def test_damaged_evidence_is_moved_aside(tmp_path, store, precompute):
    precompute(photos := write_photos(tmp_path / "photos", 2), store)
    (logits := next(store.glob("evidence/*/*/logits/c.*"))).write_bytes(remains := logits.read_bytes()[:-1])
    assert precompute(photos, store).complete == 2
    assert next(store.glob("damaged/evidence/*/logits/c.*")).read_bytes() == remains
