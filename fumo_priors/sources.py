"""What a SOURCE holds: an image, a folder in any known layout, or a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import FumoError
from .layouts import IMAGE_SUFFIXES, looks_like_targets, pair_folder, pair_named_folders
from .manifest import Entry, Listing, read_manifest
from .progress import counted, first_few, log


@dataclass(frozen=True)
class Folders:
    """A source whose layout the user states: images in these folders pair up by name."""

    mixed: str | Path
    target: str | Path
    reflection: str | Path | None = None


Source = str | Path | Folders


def read_source(source: Source, unpaired: bool = False, skip: Path | None = None) -> Listing:
    """List a source's samples without opening any image. With `unpaired`, every image is a photo.

    `skip` is a folder to leave out: a job's own output, which may lie inside its source.
    """
    try:
        listing = _list(source, unpaired, skip)
    except OSError as error:
        raise FumoError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not listing.entries:
        raise FumoError(f"{listing.origin} holds no photos ({', '.join(IMAGE_SUFFIXES)}).")
    for entry in listing.entries:
        if not _is_text(entry.mixed + (entry.target or "") + (entry.reflection or "")):
            entry.id = entry.mixed = entry.id.encode(errors="replace").decode()
            entry.target = entry.reflection = entry.group = None
            entry.problem = "its name is not UTF-8; rename it"
    return listing


def read_sources(sources: Source | Sequence[Source], skip: Path | None = None) -> list[Listing]:
    """List each distinct source, and say which of its images are left unmatched."""
    sources = [sources] if isinstance(sources, str | Path | Folders) else sources
    if not sources:
        raise FumoError("Name at least one source: an image, a folder or a manifest.")
    listings = list({listing.origin: listing for listing in (read_source(one, skip=skip) for one in sources)}.values())
    for listing in listings:
        report_unmatched(listing)
        folder = Path(listing.origin)
        if looks_like_targets(folder.name) and not listing.entries[0].target:
            if any(other is not listing and Path(other.origin).parent == folder.parent for other in listings):
                raise FumoError(f"{folder} looks like the targets of a folder beside it. Name {folder.parent} alone.")
            log.warning(f"{folder} looks like clean targets. As it was named, they are taken for photos.")
    return listings


def report_unmatched(listing: Listing) -> None:
    if lines := [f"{image}: {why}" for image, why in listing.unmatched.items()]:
        log.warning(f"{counted(len(lines), 'image')} in {listing.origin} left unmatched:\n{first_few(lines, 100)}")


def _list(source: Source, unpaired: bool, skip: Path | None) -> Listing:
    if isinstance(source, Folders):
        folders = (source.mixed, source.target, source.reflection)
        return pair_named_folders(*(_absolute(folder) for folder in folders if folder))
    path = _absolute(source)
    path.stat()
    if path.is_dir():
        return pair_folder(path, unpaired, skip)
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return Listing(str(path), [Entry(path.name, str(path))])
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".txt"):
        return read_manifest(path)
    raise FumoError(f"{source} is not a folder, a manifest (.jsonl) or an image ({' '.join(IMAGE_SUFFIXES)}).")


def _absolute(source: str | Path) -> Path:
    path = Path(source).expanduser()
    # A linked file keeps its own name and folder: that is where its id and relative paths come from.
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _is_text(name: str) -> bool:
    return name.isascii() or name.encode(errors="replace").decode() == name
