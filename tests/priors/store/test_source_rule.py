"""Which samples a store lists, as its sources come, change and go."""

import random
import shutil
from collections import Counter

import pytest
from helpers import fumo, photo, save, snapshot, with_glare, write_lines, write_pairs

from fumo_priors import Folders, FumoError, inspect_store, open_store
from fumo_priors.images.pixels import content_hash
from fumo_priors.store.contents import Contents
from fumo_priors.store.records import Catalog, write_record


class PlainModel:
    """The rule for sources, on sets of (photo, target)."""

    def __init__(self):
        self.sources = {}

    def run(self, named, mode):
        """Whether the command is accepted."""
        others = {path: pairs for path, pairs in self.sources.items() if path not in named}
        new = [pairs for path, pairs in named.items() if path not in self.sources]
        strangers = [pairs for pairs in new if pairs not in others.values()]
        others = {path: pairs for path, pairs in others.items() if pairs not in new}
        listed_photos = {mixed for pairs in others.values() for mixed, _ in pairs}
        if not mode and any(mixed in listed_photos for pairs in strangers for mixed, _ in pairs):
            return False
        self.sources = named if mode == "replace" else others | named
        return True


class Disk:
    """Folders and manifests of pairs from a small pool, under names that say nothing about their contents."""

    def __init__(self, root, rng):
        self.root, self.rng, self.sources, self.made = root, rng, {}, 0
        self.images = [save(root / f"pool/{n}.png", photo(n, 12, 16)).read_bytes() for n in range(30)]

    def some_pairs(self):
        photos = self.rng.sample(range(24), self.rng.randint(1, 4))
        return [(mixed, 24 + (mixed + (self.rng.random() < 0.1)) % 6) for mixed in photos]

    def write(self, pairs, path=None):
        self.made += 1
        path = path or self.root / f"{self.made}" / self.rng.choice(["data", "data.jsonl"])
        shutil.rmtree(path.parent, ignore_errors=True)
        rows = []
        for name, pair in zip(self.rng.sample(range(20), len(pairs)), pairs, strict=True):
            files = [path.with_suffix("") / role / f"{name}.png" for role in ("blended", "transmission_layer")]
            for file, image in zip(files, pair, strict=True):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.images[image])
            rows.append({"mixed": str(files[0]), "target": str(files[1])})
        if path.suffix:
            write_lines(path, rows)
        self.sources[path] = pairs
        return path

    def act(self):
        """Change something, and give the sources that a command then names."""
        action = self.rng.choice(["add", "add", "edit", "split", "move", "merge", "again"]) if self.sources else "add"
        if action == "add":
            return [self.write(self.some_pairs()) for _ in range(self.rng.randint(1, 2))]
        path = self.rng.choice(list(self.sources)[-5:])
        pairs = self.sources[path]
        part = self.rng.sample(pairs, self.rng.randint(1, len(pairs)))[:8]
        if action == "edit":
            return [self.write(part + self.some_pairs()[: self.rng.randint(0, 2)], path)]
        if action == "merge":
            return [self.write(part + self.rng.choice(list(self.sources.values()))[:8])]
        return [path if action == "again" else self.write(part if action == "split" else pairs)]

    def contents(self, path):
        return {tuple(content_hash(self.images[image]) for image in pair) for pair in self.sources[path]}


@pytest.mark.parametrize("seed", range(8))
def test_the_list_is_what_a_plain_model_of_the_rule_says(tmp_path, store, precompute, seed):
    rng, model, outcomes = random.Random(seed), PlainModel(), Counter()
    disk = Disk(tmp_path, rng)
    for _ in range(60):
        paths, mode = disk.act(), rng.choice([None] * 5 + ["add"] * 2 + ["replace"])
        options = {"only": "scores", "size": 8} | ({mode: True} if mode else {})
        accepted = model.run({path: disk.contents(path) for path in paths}, mode)
        outcomes[accepted] += 1
        if accepted:
            assert not precompute(paths, store, **options).failures
        else:
            before = snapshot(store)
            with pytest.raises(FumoError, match=r"(?s)shares \d+ photo.*--replace.*--add"):
                precompute(paths, store, **options)
            assert snapshot(store) == before
        contents = Contents(store)
        rows = contents.catalog.samples
        assert Counter(row.pair for row in rows) == Counter(set().union(*model.sources.values()))
        assert {source.origin for source in contents.catalog.sources} == set(map(str, model.sources))
        assert len({row.id for row in rows}) == len(rows) and all(map(contents.is_scored, rows))
    assert outcomes[True] > 10 < 3 * outcomes[False]


def test_the_command_refuses_with_counts_and_closes_with_the_whole_store(tmp_path, store, precompute, scheduler):
    precompute(write_pairs(tmp_path / "all", 5), store)
    command = ("precompute", write_pairs(tmp_path / "few", 3, first=3), "-o", store, "--scheduler", scheduler)
    refusal = fumo(*command, "--size", 32, status=2).stderr
    assert "few (3 samples) shares 2 photos with" in refusal and open_store(store).maps.size == 96
    assert "6 of 6 samples complete, 6 paired (by source: all 5, few 1;" in fumo(*command, "--add").stdout
    assert (
        "3 of 3 samples complete, 3 paired (by source: few 3; this run scored 0" in fumo(*command, "--replace").stdout
    )


def test_a_moved_dataset_keeps_its_ids_and_costs_nothing(tmp_path, store, precompute):
    precompute([write_pairs(tmp_path / "a", 2), write_pairs(tmp_path / "b", 1, first=2)], store)
    ids = open_store(store).ids
    assert precompute((tmp_path / "a").rename(tmp_path / "moved"), store).mapped == 0
    assert open_store(store).ids == ids and inspect_store(store)["sources"][0] == str(tmp_path / "moved")


def test_a_copied_pair_is_listed_once_and_reported(tmp_path, store, precompute):
    precompute(pairs := write_pairs(tmp_path / "pairs", 2, first=1), store)
    save(pairs / "blended/0.png", with_glare(photo(1), 1))
    save(pairs / "transmission_layer/0.png", photo(1))
    assert precompute(pairs, store).samples == 2
    assert inspect_store(store)["duplicates"] == [["blended/1.png", "blended/0.png"]]


def test_naming_the_mixed_folder_alone_does_not_unpair_a_source(tmp_path, store, precompute):
    pairs = write_pairs(tmp_path / "pairs", 2)
    precompute(Folders(pairs / "blended", pairs / "transmission_layer"), store)
    with pytest.raises(FumoError, match=r"2 photos .* with targets"):
        precompute(pairs / "blended", store)


def test_copies_that_a_run_may_have_recorded_stay_until_replaced(tmp_path, store, precompute):
    for role in (pairs := write_pairs(tmp_path / "pairs", 2)).iterdir():
        shutil.copy(role / "1.png", role / "2.png")
    precompute(pairs, store)
    catalog = Contents(store).catalog
    write_record(store / "catalog", Catalog(catalog.sources, catalog.samples + catalog.repeats))
    assert [precompute(pairs, store, replace=replace).samples for replace in (False, True)] == [3, 2]
