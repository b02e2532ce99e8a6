"""What is to be scored: each benchmark's photos, and each method's output for them."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fumo_priors import FumoError
from fumo_priors.interface import BadInput, counted, first_few
from fumo_priors.interface.datasets import MIXED_FOLDERS, Entry, Source, folded, read_source

from .outputs import PLAIN, find_outputs, outputs_as_photos


@dataclass
class Item:
    id: str
    dataset: str
    mixed: str | None  # None where only the outputs are known.
    target: str | None
    scene: str  # Photos of one scene rise and fall together, so an interval counts them as one.
    outputs: list[str]  # A file for each method.


def list_items(folders: Sequence[Path], patterns: Sequence[str], truths: Sequence[Source]) -> list[Item]:
    if not truths:
        if set(patterns) != {PLAIN}:
            raise FumoError("--pattern needs the photos that the outputs are named after. Give them as --truth.")
        entries = outputs_as_photos(folders[0])
        files = [_found(entries, [folder], PLAIN, "", check=False) for folder in folders]
        return [
            Item(one.id, "photos", None, None, one.id, list(some)) for one, *some in zip(entries, *files, strict=True)
        ]

    listings = list({one.origin: one for one in (read_source(truth, "scoring") for truth in truths)}.values())
    items = []
    for listing, name in zip(listings, distinct_names([Path(one.origin) for one in listings]), strict=True):
        entries, prefix = listing.entries, f"{name}/" * (len(listings) > 1)
        problems = {one.id: one.problem for one in entries if one.problem} | listing.unread
        if any(one.target for one in entries):
            problems = {one.id: "it has no target" for one in entries if not one.target} | problems
        refuse({prefix + one: cause for one, cause in problems.items()})
        own_names = {folded(name), folded(Path(listing.origin).name)}
        files = []
        for folder, pattern in zip(folders, patterns, strict=True):
            own = [child for child in folder.iterdir() if folded(child.name) in own_names and child.is_dir()]
            files.append(_found(entries, [*own, folder], pattern, prefix))
        for entry, *some in zip(entries, *files, strict=True):
            dataset = name if prefix else _dataset(entry.id) or name
            scene = f"{dataset}/{entry.group or entry.target or entry.mixed}"
            items.append(Item(prefix + entry.id, dataset, entry.mixed, entry.target, scene, list(some)))
    if len(listings) > 1:
        _refuse_shared_outputs(items)
    return items


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Each one's last name, with as many of its folders as tell it from the others."""
    parts = [(*path.parent.parts[1:], path.stem if path.is_file() else path.name) for path in paths]
    names = [some[-1] for some in parts]
    for depth in range(2, max(map(len, parts)) + 1):
        taken = Counter(names)
        names = ["/".join(some[-depth:]) if taken[name] > 1 else name for name, some in zip(names, parts, strict=True)]
    return [name if names.count(name) == 1 else path.name for name, path in zip(names, paths, strict=True)]


def refuse(problems: dict[str, str]) -> None:
    if lines := [f"{name}: {cause}" for name, cause in problems.items()]:
        raise FumoError(f"{counted(len(lines), 'image')} cannot be scored, so no mean is given:\n{first_few(lines)}")


def _found(entries: list[Entry], places: list[Path], pattern: str, prefix: str, check: bool = True) -> list[str]:
    """From the first of `places` that has the most."""
    tries = (find_outputs(entries, place, pattern, check) for place in places)
    files = max(tries, key=lambda found: sum(isinstance(file, str) for file in found))
    refuse({prefix + one.id: str(file) for one, file in zip(entries, files, strict=True) if isinstance(file, BadInput)})
    return list(map(str, files))


def _refuse_shared_outputs(items: list[Item]) -> None:
    owners: dict[str, Item] = {}
    for item in items:
        for file in item.outputs:
            other = owners.setdefault(file, item)
            if (
                other.mixed != item.mixed
                and Path(other.mixed or "").read_bytes() != Path(item.mixed or "").read_bytes()
            ):
                raise FumoError(
                    f"{file} could be the output for {other.id} or for {item.id}. Put each benchmark's outputs into a "
                    f"folder of its name, such as {item.dataset}/."
                )


def _dataset(sample_id: str) -> str:
    """The path up to the folder of mixed images, or in other layouts the first folder."""
    folders = posixpath.dirname(sample_id).split("/")
    role = next((place for place, name in enumerate(folders) if folded(name) in MIXED_FOLDERS), 1)
    return "/".join(folders[:role])
