"""What a SOURCE holds: an image, a folder in any known layout, or a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import FumoError
from ..runtime.files import expanded
from ..runtime.progress import counted, first_few, log
from .layouts import pair_folder, pair_named_folders
from .manifest import MANIFEST_SUFFIXES, Entry, Listing, read_manifest
from .roles import looks_like_targets, role_twins
from .splits import half_named_in, mark_halves
from .tree import IMAGE_SUFFIXES, SYNTHESIS_MANIFEST, SYNTHESIS_RECORD, UNREAD_SUFFIXES, is_own_record, unread_cause


@dataclass(frozen=True)
class Folders:
    """A source whose layout the user states: images in these folders pair up by name."""

    mixed: str | Path
    target: str | Path
    reflection: str | Path | None = None


Source = str | Path | Folders
# Of a dataset that has both halves, `training` takes the one and `scoring` the other. `removal` takes
# both, and the loose photos beside them.
Use = Literal["training", "scoring", "removal", "all"]
_TOGETHER = (
    "Name only the folders to train on, or list them all with `fumo manifest FOLDER --no-split-real` and name that."
)


def read_source(source: Source, use: Use, unpaired: bool = False, skip: Path | None = None) -> Listing:
    """List a source's samples without opening any image, and say what is left out.

    With `unpaired`, every image is a photo. `skip` is a folder to leave out: a job's own output.
    """
    try:
        listing = _list(source, unpaired, skip, use == "removal")
    except OSError as error:
        raise FumoError(f"Cannot read {error.filename}: {error.strerror}.") from None
    _say_what_is_left_out(listing)
    if not listing.entries and (not listing.unread or Path(listing.origin).is_dir()):
        raise FumoError(f"{listing.origin} holds no photos that fumo reads ({' '.join(IMAGE_SUFFIXES)}).")
    for entry in listing.entries:
        if not _is_text(entry.mixed + (entry.target or "") + (entry.reflection or "")):
            entry.id = entry.mixed = entry.id.encode(errors="replace").decode()
            entry.target = entry.reflection = entry.group = None
            entry.problem = "its name is not UTF-8; rename it"
    if use in ("training", "scoring"):
        _take_half(listing, use)
    return listing


def read_sources(sources: Source | Sequence[Source], use: Use, skip: Path | None = None) -> list[Listing]:
    """List each distinct source."""
    sources = [sources] if isinstance(sources, str | Path | Folders) else sources
    listings = list({one.origin: one for one in (read_source(source, use, skip=skip) for source in sources)}.values())
    if not any(listing.entries for listing in listings):
        causes = [f"{name}: {cause}." for name, cause in unread_in(listings).items()]
        raise FumoError(causes[0] if causes else "Name at least one source: an image, a folder or a manifest.")
    named = {half_named_in(Path(one.origin).name): one.origin for one in listings if Path(one.origin).is_dir()}
    if use == "training" and {"train", "test"} <= named.keys():
        raise FumoError(f"{named['test']} looks like the test half of {named['train']}. {_TOGETHER}")
    plain = [Path(one.origin) for one in listings if one.entries and not one.entries[0].target]
    # A shell's `data/*` names the mixed images and their targets as if each were a source.
    paths = {str(path.with_suffix("") if path.is_file() else path): path for path in plain}
    targets = [path for path in plain if looks_like_targets(path.name) and path.is_dir()]
    twins = role_twins(paths, both_marked=True)
    beside = [path for path in targets if any(other != path and other.parent == path.parent for other in plain)]
    if doubtful := paths[twins[1]] if twins else next(iter(beside), None):
        raise FumoError(f"{doubtful} looks like the targets of a source beside it. Name {doubtful.parent} alone.")
    for path in targets:
        log.warning(f"{path} looks like clean targets. As it was named, they are taken for photos.")
    return listings


def unread_in(listings: Sequence[Listing]) -> dict[str, str]:
    """The cause, by name, for each photo that is no sample because fumo cannot read its kind."""
    return {name: cause for listing in listings for name, cause in listing.unread.items()}


def _say_what_is_left_out(listing: Listing) -> None:
    if lines := [f"{image}: {why}" for image, why in listing.unmatched.items()]:
        log.warning(f"{counted(len(lines), 'image')} in {listing.origin} left unmatched:\n{first_few(lines, 100)}")
    if endings := listing.unread_endings:
        counts = ", ".join(f"{count:,} {ending}" for ending, count in endings.most_common())
        log.warning(f"{listing.origin} has {counted(endings.total(), 'photo')} that fumo cannot read: {counts}.")
    if listing.own_outputs:
        folders = ", ".join(f"{folder}/" for folder in listing.own_outputs)
        log.warning(f"Leaving out fumo's own output in {listing.origin}: {folders}. To use such a folder, name it.")


def _take_half(listing: Listing, use: Use) -> None:
    unwanted, name = ("test", "test") if use == "training" else ("train", "training")
    kept = [entry for entry in listing.entries if entry.half != unwanted]
    if count := len(listing.entries) - len(kept):
        if not any(entry.half for entry in kept):
            example = next(entry.id for entry in listing.entries if entry.half)
            raise FumoError(f"{listing.origin} holds test pairs, such as {example}, beside others. {_TOGETHER}")
        real = " (it is numbered as the Real dataset is)" * listing.holds_real
        listing.entries = kept
        log.warning(
            f"{listing.origin} holds both training and test pairs{real}. Leaving out {counted(count, f'{name} pair')}. "
            "`fumo manifest` lists the halves apart, or together if given --no-split-real."
        )


def _list(source: Source, unpaired: bool, skip: Path | None, with_loose: bool) -> Listing:
    if unpaired and (isinstance(source, Folders) or not _absolute(source).is_dir()):
        raise FumoError("--unpaired is for a folder whose layout is not named. Leave it out.")
    if isinstance(source, Folders):
        folders = (source.mixed, source.target, source.reflection)
        listing = pair_named_folders(*(_absolute(folder) for folder in folders if folder))
    elif not (path := _absolute(source)).is_dir():
        return _list_file(path)
    elif is_own_record(path / SYNTHESIS_RECORD) and not unpaired:
        return _list_synthesised(path)
    else:
        listing = pair_folder(path, unpaired, skip, with_loose=with_loose)
    mark_halves(listing)
    return listing


def _list_file(path: Path) -> Listing:
    path.stat()
    ending = path.suffix.lower()
    if ending in IMAGE_SUFFIXES:
        return Listing(str(path), [Entry(path.name, str(path))])
    if ending in MANIFEST_SUFFIXES:
        return read_manifest(path)
    if ending in UNREAD_SUFFIXES:
        return Listing(str(path), [], unread={path.name: unread_cause(ending)})
    raise FumoError(f"{path} is not a folder, a manifest (.jsonl, .csv) or an image ({' '.join(IMAGE_SUFFIXES)}).")


def _list_synthesised(folder: Path) -> Listing:
    """Only its manifest knows which pairs share a scene."""
    if not (folder / SYNTHESIS_MANIFEST).exists():
        raise FumoError(f"`fumo synth` has not finished {folder}. Run it again to continue.")
    return Listing(str(folder), read_manifest(folder / SYNTHESIS_MANIFEST).entries)


def _absolute(source: str | Path) -> Path:
    path = expanded(source)
    # A linked file keeps its own name and folder: that is where its id and relative paths come from.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _is_text(name: str) -> bool:
    return name.isascii() or name.encode(errors="replace").decode() == name
