import shutil

import pytest
from helpers import REPOSITORY, assert_same_sample, fumo, snapshot, write_pairs

from fumo_priors import DamagedStore, FumoError, inspect_store, open_store, prune_store
from fumo_priors.runtime.files import sole_writer
from fumo_priors.store import prune
from fumo_priors.store.location import bytes_below
from fumo_priors.store.records import Catalog, read_record, write_record


@pytest.fixture
def pairs(tmp_path, store, precompute):
    """Eight pairs under two map settings, of which five are still listed."""
    folder = write_pairs(tmp_path / "pairs", 8)
    precompute(folder, store, size=64)
    precompute(folder, store, size=96)
    for file in folder.glob("*/[036].png"):
        file.unlink()
    precompute(folder, store)
    shutil.copytree(store, tmp_path / "before")
    return folder


def assert_unchanged(store):
    before, after = open_store(store.with_name("before")), open_store(store)
    assert after.ids == before.ids and after.samples_fingerprint == before.samples_fingerprint
    for name in before:
        assert_same_sample(after[name], before[name])
    assert not inspect_store(store, verify=True)["damaged"]


def test_it_frees_what_inspect_and_the_dry_run_say_and_keeps_the_evidence(pairs, store, precompute):
    files, size, promised = snapshot(store), bytes_below(store), inspect_store(store)["prunable_bytes"]
    assert "would free about" in fumo("prune", store, "--dry-run").stdout and snapshot(store) == files
    result = prune_store(store)
    assert result.old_maps and result.unlisted and result.freed == size - bytes_below(store)
    assert result.freed == pytest.approx(promised, rel=0.1)
    assert inspect_store(store)["prunable_bytes"] == prune_store(store).freed == 0
    assert_unchanged(store)
    back = precompute(write_pairs(pairs, 8), store)
    assert (back.scored, back.mapped) == (0, 3)


def test_evidence_goes_only_on_request_and_only_for_unlisted_photos(pairs, store, precompute):
    assert prune_store(store, evidence=True).evidence > 0
    assert_unchanged(store)
    assert precompute(write_pairs(pairs, 8), store).scored == 3


def test_a_kill_at_any_removal_loses_nothing(pairs, store, monkeypatch):
    remove, allowed = prune.remove_folder, iter([True, False] * 100)

    def die_at_every_second(folder):
        remove(folder) if next(allowed) else 1 / 0

    monkeypatch.setattr(prune, "remove_folder", die_at_every_second)
    kills = 0
    while inspect_store(store)["prunable_bytes"] or not kills:
        try:
            prune_store(store, evidence=True)
        except ZeroDivisionError:
            kills += 1
        assert_unchanged(store)
    monkeypatch.undo()
    prune_store(store, evidence=True)
    assert kills > 2 and not (store / "images/64").exists()
    assert all((part / "zarr.json").exists() for part in store.glob("*/*/*_*"))


def test_a_reader_goes_on_while_its_store_is_pruned(pairs, store):
    reader = open_store(store)
    prune_store(store, evidence=True)
    for name, sample in open_store(store.with_name("before")).items():
        assert_same_sample(reader[name], sample)


def test_it_refuses_beside_a_job_and_before_one_has_finished(pairs, store, precompute):
    with sole_writer(store, "1-of-2"), pytest.raises(FumoError, match="is writing to"):
        prune_store(store)
    precompute(pairs, store, size=80, only="scores")
    with pytest.raises(FumoError, match="5 pending samples"):
        prune_store(store)
    precompute(pairs, store)
    next(store.glob("images/96/*/images/c.*")).unlink()
    with pytest.raises(DamagedStore):
        prune_store(store)
    assert (store / "images/80").exists() or (store / "images/64").exists()


def test_a_format_1_part_is_pruned_into_format_2(tmp_path, store):
    shutil.copytree(REPOSITORY / "tests/released/format-1/pairs", store)
    catalog = read_record(store / "catalog", Catalog)
    write_record(store / "catalog", Catalog(catalog.sources, catalog.samples[1:]))
    shutil.copytree(store, tmp_path / "before")
    assert prune_store(store).unlisted > 0 and inspect_store(store)["prunable_bytes"] == 0
    assert_unchanged(store)
