"""`curate_store`: a manifest of a store's samples without the flagged ones."""

import difflib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..datasets.manifest import ROLES, Entry, manifest_bytes, manifest_path, write_manifests
from ..datasets.tree import ALIGNMENT_RECORD
from ..errors import BadInput, FumoError
from ..images.alignment import LARGEST_SHIFT, aligned
from ..images.pixels import encode, read_image
from ..runtime.files import claim_folder, exists, write_whole
from ..runtime.progress import counted, progress_bar
from ..runtime.threads import thread_count
from ..settings import fingerprint
from ..store.contents import SourceFiles
from ..store.reader import Store, open_store
from ..store.records import SampleRow
from .flags import KINDS, Flag, spare_copies
from .survey import Survey


@dataclass
class CurationResult:
    manifest: Path
    left_out_list: Path
    kept: int
    aligned: int
    left_out: dict[str, list[Flag]]  # By id. Besides the kinds of flag, a reason may be `failed` or `named`.


def curate_store(
    store: str | Path,
    output: str | Path,
    *,
    against: str | Path | Sequence[str | Path] = (),
    keep: Sequence[str] = (),
    drop: Sequence[str] = (),
    align: bool = False,
    overwrite: bool = False,
) -> CurationResult:
    """Write the samples that stay to `output`, and the others with their reasons to `NAME.left-out.jsonl`.

    `keep` and `drop` take ids and kinds of flag, and an id outranks a kind. With `align`, a pair that is only shifted
    stays, with a moved copy of its target in `NAME.aligned/`. Neither the store nor a photo is changed.
    """
    manifest, opened = manifest_path(output), _open_finished(store)
    others = [_open_finished(one, True) for one in ([against] if isinstance(against, str | Path) else against)]
    if any(other.path == opened.path for other in others):
        raise FumoError("--against names the store itself, so every sample would go.")
    choices = _Choices(opened, keep, drop)
    if align and "shifted" in (*choices.keep, *choices.drop):
        raise FumoError("--align says what becomes of shifted pairs, so leave `shifted` out of --keep and --drop.")
    survey = Survey(opened.contents, [other.contents for other in others], thorough=True)
    rows, to_align = survey.rows, _alignable(survey) if align else set()
    reasons = {}
    for index, row in enumerate(rows):
        faults = [flag for flag in survey.faults.get(index, ()) if flag.kind != "shifted" or index not in to_align]
        if found := choices.reasons(row.id, faults):
            reasons[index] = found
    for index, flag in list(spare_copies(survey.duplicate_sets, rows, reasons.get)):
        if found := reasons.get(index) or choices.reasons(rows[index].id, [flag]):
            reasons[index] = found
    left_out = {rows[index].id: reasons[index] for index in sorted(reasons)}
    left_out |= {name: [Flag("failed", cause)] for name, cause in opened.failures.items()}
    if len(reasons) == len(rows):
        raise FumoError(f"No sample of {store} would be left. `fumo inspect` says why, and --keep keeps some.")

    files, folder = SourceFiles(opened.path), manifest.with_suffix(".aligned")
    entries = {index: _entry(row, files) for index, row in enumerate(rows) if index not in reasons}
    originals = {index: entries[index].target for index in sorted(to_align & entries.keys())}
    for index in originals:
        entries[index].target = str(folder / f"{fingerprint(rows[index].pair)}.png")
    lines = (
        {"id": name, "flags": [flag.kind for flag in flags], "why": "; ".join(flag.why for flag in flags)}
        for name, flags in left_out.items()
    )
    contents = {
        manifest.with_suffix(".left-out.jsonl"): msgspec.json.Encoder().encode_lines(lines),
        manifest: manifest_bytes(entries.values(), manifest.parent),
    }

    def write_aligned(index: int) -> None:
        entry, row, shift = entries[index], rows[index], survey.statistics[index].shift
        if shift and not exists(file := Path(str(entry.target))):
            pair = read_image(entry.mixed, row.mixed), read_image(str(originals[index]), row.target)
            write_whole(file, encode(aligned(*pair, shift)))

    with write_manifests(contents, overwrite), ThreadPoolExecutor(thread_count()) as pool:
        if originals:
            claim_folder(folder, ALIGNMENT_RECORD, {"format": 1})
        list(progress_bar("Aligning", len(originals), "pair", pool.map(write_aligned, originals)))
    return CurationResult(manifest, next(iter(contents)), len(entries), len(originals), left_out)


class _Choices:
    def __init__(self, store: Store, keep: Sequence[str], drop: Sequence[str]) -> None:
        ids = {row.id for row in store.contents.catalog.samples}
        self.keep, self.drop = (_words(given, ids) for given in (keep, drop))
        if both := self.keep & self.drop:
            raise FumoError(f"{min(both)} is given to both --keep and --drop.")
        if failed := self.keep & store.failures.keys():
            raise FumoError(f"{min(failed)} cannot be kept, as it has failed: {store.failures[min(failed)]}.")

    def reasons(self, sample_id: str, flags: Sequence[Flag]) -> list[Flag]:
        if sample_id in self.drop:
            return [Flag("named", "it was named with --drop"), *flags]
        return [] if sample_id in self.keep else [flag for flag in flags if flag.kind not in self.keep]


def _words(given: Sequence[str], ids: set[str]) -> set[str]:
    """Ids and kinds, which may also come with commas between them."""
    given = [given] if isinstance(given, str) else given
    words = {word for one in given for word in ([one] if one in ids else map(str.strip, one.split(",")))}
    for word in sorted(words):
        if word in ids and word in KINDS:
            raise FumoError(f"{word!r} is both an id and a kind of flag. Give that sample another `id`.")
        if word not in ids and word not in KINDS:
            similar = difflib.get_close_matches(word, KINDS, 1) or sorted(one for one in ids if word in one)
            hint = f" Did you mean {similar[0]!r}?" if similar else ""
            raise FumoError(f"{word!r} is no sample's id, and none of the flags {', '.join(KINDS)}.{hint}")
    return words


def _open_finished(path: str | Path, is_other: bool = False) -> Store:
    store = open_store(path)
    if pending := store.contents.pending:
        unknown = "overlap with them" if is_other else "their faults"
        raise FumoError(
            f"{path} has {counted(pending, 'pending sample')}, and {unknown} would go unseen. Finish it first."
        )
    return store


def _alignable(survey: Survey) -> set[int]:
    shifted = (index for index, flags in survey.faults.items() if any(flag.kind == "shifted" for flag in flags))
    return {
        index
        for index in shifted
        if max(map(abs, survey.statistics[index].shift or ())) <= LARGEST_SHIFT * min(survey.rows[index].shape)
    }


def _entry(row: SampleRow, files: SourceFiles) -> Entry:
    def path(content: str) -> str:
        try:
            if os.access(file := files.find(content, row.id), os.F_OK):
                return file
            raise BadInput(f"{file} is missing. If its source has moved, run `fumo precompute` on the new place first")
        except BadInput as error:
            raise FumoError(f"{row.id} cannot be listed: {error}.") from None

    mixed, target, reflection, prior = (path(one) if (one := getattr(row, role)) else "" for role in ROLES)
    extra = {name: path(content) for name, content in row.extra}
    return Entry(row.id, mixed, target, reflection, prior, row.group, row.cut_from, extra)
