"""`fumo manifest`: pair up a dataset, and split it so that no scene falls on both sides."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..datasets.manifest import Entry, manifest_bytes, manifest_path, write_manifests
from ..datasets.scenes import Shown, scene_labels
from ..datasets.sources import Source, read_source
from ..datasets.splits import hold_out
from ..errors import BadInput, FumoError
from ..images.decoder import Picture
from ..images.pixels import content_hash, decode, fit_short_side, read_bytes
from ..runtime.progress import log, progress_bar
from ..runtime.threads import thread_count
from ..store.records import SIGNATURE_SIDE
from ..store.statistics import signature


@dataclass
class ManifestResult:
    written: dict[Path, int]  # The number of samples in each file.
    paired: dict[Path, int]  # How many of them have a target.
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

    About `holdout` of them, in whole scenes, go to `NAME.holdout.jsonl` instead, and a dataset's
    published test pairs to `NAME.test.jsonl`. A file with other contents is kept, unless `overwrite`.
    """
    output = manifest_path(output)
    if not 0 <= holdout < 1:
        raise FumoError(f"The held-out fraction must lie between 0 and 1, not {holdout}.")
    if seed and not holdout:
        raise FumoError("--seed can have no effect without --holdout. Leave it out.")
    listing = read_source(source, "all", unpaired)
    failures = {entry.id: why for entry in listing.entries if (why := entry.problem or _missing_file(entry))}
    usable = [entry for entry in listing.entries if entry.id not in failures]
    training = [entry for entry in usable if not (split_real and entry.half == "test")]
    held_out = hold_out(scene_labels(_shown(training)), holdout, seed) if holdout else set()
    files = {
        output: [entry for index, entry in enumerate(training) if index not in held_out],
        output.with_suffix(".holdout.jsonl"): [training[index] for index in sorted(held_out)],
        output.with_suffix(".test.jsonl"): [entry for entry in usable if split_real and entry.half == "test"],
    }
    contents = {path: manifest_bytes(entries, path.parent) for path, entries in files.items() if entries}
    with write_manifests(contents, overwrite):
        for path in files:
            if path not in contents and path.exists():
                log.warning(f"{path} is no part of this split, and stays as it is.")
    written = {path: len(files[path]) for path in contents}
    paired = {path: sum(bool(entry.target) for entry in files[path]) for path in contents}
    return ManifestResult(written, paired, failures | listing.unread, listing.unmatched)


def _missing_file(entry: Entry) -> str | None:
    files = (entry.mixed, entry.target, entry.reflection, entry.prior, *(entry.extra or {}).values())
    return next((f"{file} is missing" for file in files if file and not Path(file).is_file()), None)


def _shown(entries: list[Entry]) -> list[Shown]:
    """It takes the pictures to see that two frames' targets are copies, saved anew."""
    files = [[file for file in (entry.mixed, entry.target) if file] for entry in entries]
    distinct = list(dict.fromkeys(file for some in files for file in some))
    with ThreadPoolExecutor(thread_count()) as pool:
        looks = progress_bar("Finding scenes", len(distinct), "file", pool.map(_look, distinct))
        pictures = dict(zip(distinct, looks, strict=True))
    return [
        Shown(entry.id, [pictures[file] for file in some], entry.group or "", entry.cut_from or "")
        for entry, some in zip(entries, files, strict=True)
    ]


def _look(file: str) -> tuple[str, bytes]:
    """Its hash and signature. `precompute` reports what cannot be decoded; here it is simply like no other picture."""
    content = file
    with suppress(BadInput):
        content = content_hash(data := read_bytes(file))
        picture = Picture(data, file)
        return content, signature(decode(picture, fit_short_side(picture.shape, min(256, *picture.shape))))
    return content, bytes(SIGNATURE_SIDE**2)
