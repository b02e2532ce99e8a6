"""`fumo manifest`: pair up a dataset, and split it so that no scene falls on both sides."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import FumoError
from .files import local_output, write_whole
from .images import content_hash
from .layouts import folded
from .manifest import Entry, manifest_bytes
from .sources import Source, read_source, report_unmatched


@dataclass
class ManifestResult:
    written: dict[Path, int]  # The number of samples in each file.
    failures: dict[str, str]  # Mixed images that were left out, and why.
    unmatched: dict[str, str]  # Other images that were left out, and why.


def make_manifest(
    source: Source,
    output: str | Path,
    *,
    holdout: float = 0.0,
    seed: int = 0,
    unpaired: bool = False,
    split_real: bool = True,
    overwrite: bool = False,
) -> ManifestResult:
    """Write the samples of `source` to `output`.

    About `holdout` of them, in whole scenes, go to `NAME.holdout.jsonl` instead, and the Real dataset's
    published test pairs to `NAME.test.jsonl`. A file with other contents is kept, unless `overwrite`.
    """
    output = local_output(output)
    if output.suffix != ".jsonl":
        raise FumoError(f"A manifest's name must end in .jsonl, which {output} does not.")
    listing = read_source(source, unpaired)
    report_unmatched(listing)
    failures = {entry.id: why for entry in listing.entries if (why := entry.problem or _missing_file(entry))}
    test = {entry.id for entry in listing.real_test} if split_real else set()
    usable = [entry for entry in listing.entries if entry.id not in failures]
    training = [entry for entry in usable if entry.id not in test]
    held_out = hold_out(_scene_marks(training), holdout, seed) if holdout else set()
    files = {
        output: [entry for index, entry in enumerate(training) if index not in held_out],
        output.with_suffix(".holdout.jsonl"): [training[index] for index in sorted(held_out)],
        output.with_suffix(".test.jsonl"): [entry for entry in usable if entry.id in test],
    }
    contents = {path: manifest_bytes(entries, path.parent) for path, entries in files.items()}
    for path, content in contents.items():
        if not overwrite and path.exists() and path.read_bytes() != content:
            raise FumoError(f"{path} exists and would change. Give --overwrite, or another name.")
    for path, content in contents.items():
        if content:
            write_whole(path, content)
        else:  # An earlier split's file would overlap the new ones.
            path.unlink(missing_ok=True)
    written = {path: len(entries) for path, entries in files.items() if entries}
    return ManifestResult(written, failures, listing.unmatched)


def hold_out(marks: Sequence[Iterable[Hashable]], fraction: float, seed: int) -> set[int]:
    """Indices of about `fraction` of the samples. Samples that share any mark are one scene."""
    if not 0 < fraction < 1:
        raise FumoError(f"The held-out fraction must lie between 0 and 1, not {fraction}.")
    leaders = list(range(len(marks)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_with: dict[Hashable, int] = {}
    for index, sample_marks in enumerate(marks):
        for mark in filter(None, sample_marks):
            low, high = sorted((leader(index), leader(first_with.setdefault(mark, index))))
            leaders[high] = low
    scenes = defaultdict(list)
    for index in range(len(marks)):
        scenes[leader(index)].append(index)
    if len(scenes) < 2:
        raise FumoError("All samples show one scene, so none can be held out.")

    shuffled = sorted(scenes, key=lambda scene: hashlib.sha256(f"{seed} {scene}".encode()).digest())
    wanted, chosen = fraction * len(marks), set[int]()
    for scene in shuffled:
        size = len(scenes[scene])
        if len(chosen) + size / 2 <= wanted and len(chosen) + size < len(marks):
            chosen.update(scenes[scene])
    smallest = min(scenes.values(), key=len)
    return chosen or set(smallest)


def _missing_file(entry: Entry) -> str | None:
    files = (entry.mixed, entry.target, entry.reflection, entry.prior)
    return next((f"{file} is missing" for file in files if file and not Path(file).is_file()), None)


def _scene_marks(entries: list[Entry]) -> list[list[Hashable]]:
    """Each sample's group and clean picture. Some datasets copy one target for every frame of a scene."""
    sizes = {file: Path(file).stat().st_size for file in {entry.target or entry.mixed for entry in entries}}
    files_of_size = Counter(sizes.values())
    contents = {}
    for file, size in sizes.items():
        if files_of_size[size] > 1:
            with Path(file).open("rb") as opened:
                contents[file] = content_hash(opened)
    pictures = (entry.target or entry.mixed for entry in entries)
    return [
        [contents.get(file, file), folded(entry.group or "")] for file, entry in zip(pictures, entries, strict=True)
    ]
