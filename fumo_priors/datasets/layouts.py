"""Pairing the images in a folder, by the layouts of the public datasets."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..errors import FumoError
from .manifest import Entry, Listing
from .roles import (
    LAYER_WORDS,
    MIXED_WORDS,
    TARGET_WORDS,
    folded,
    looks_like_targets,
    may_be_targets,
    role_twins,
    without_role,
)
from .tree import Tree

# Sibling folders of mixed images and targets, in lower case. The first match for a target wins.
_FOLDER_PAIRS = (
    ("blended", "transmission_layer"),
    ("blend", "transmission_layer"),
    ("natural_i", "natural_t"),
    ("testb", "testa1"),
    ("blend", "transmission"),
    ("blended", "transmission"),
    ("reflection", "transmission"),  # RR4K
)
MIXED_FOLDERS = {mixed for mixed, _ in _FOLDER_PAIRS}
_ROLE_OF = {word: role for role, some in enumerate((MIXED_WORDS, TARGET_WORDS, LAYER_WORDS)) for word in some}
_ROLE_WORD = re.compile(rf"(?<![^-_. ])({'|'.join(_ROLE_OF)})(?![^-_. ])")  # m.jpg, ab-5-m-11.png or 7_gt.png
_AS_PHOTOS = "take every image as a photo with `fumo manifest FOLDER --unpaired`."

Named = dict[str, list[str]]  # Images by the name that pairing goes by.


def pair_folder(
    root: Path, unpaired: bool = False, skip: Path | None = None, with_outputs: bool = False, with_loose: bool = False
) -> Listing:
    """Recognise every dataset below `root`. Without any, or with `unpaired`, each image is a photo.

    `with_loose` takes the images beside a dataset as photos too, unless they look like targets.
    """
    tree = Tree(root, skip=skip, with_outputs=with_outputs)
    if not unpaired:
        for folder in list(tree.subfolders):
            _pair_sibling_folders(tree, folder)
            _pair_video_frames(tree, folder)
            _pair_role_words(tree, folder)
        if not tree.listing.entries:
            _refuse_unclaimed_targets(tree)
    is_dataset = bool(tree.listing.entries)
    for image in tree.take(""):
        if not is_dataset or "blended" in image.lower().split("/")[:-1] or (with_loose and not _is_suspect(image)):
            _add(tree, image)
        else:
            tree.listing.unmatched[image] = "outside the paired folders"
    tree.listing.entries.sort(key=lambda entry: entry.id)
    return tree.listing


def pair_named_folders(mixed: Path, target: Path, reflection: Path | None = None) -> Listing:
    """Pair the images of folders whose roles the user has stated, by their names."""
    folders = [folder for folder in (mixed, target, reflection) if folder]
    for folder in folders:
        if not folder.is_dir():
            raise FumoError(f"{folder} is not a folder.")
    if len(set(folders)) < len(folders):
        raise FumoError("The mixed, target and reflection folders must differ.")
    root = Path(os.path.commonpath(folders))
    tree = Tree(root, folders)
    _pair_by_name(tree, *("/".join(folder.relative_to(root).parts) for folder in folders))
    tree.listing.origin = str(mixed)
    return tree.listing


def _add(
    tree: Tree,
    mixed: str,
    targets: list[str] | None = None,
    reflections: list[str] | None = None,
    group: str | None = None,
) -> None:
    """`targets` are the candidates: None for a plain photo, and a problem unless there is exactly one."""
    entry = Entry(mixed, f"{tree.listing.origin}/{mixed}", group=group)
    for role, candidates in (("target", targets), ("reflection", reflections)):
        if candidates and len(candidates) > 1:
            candidates = [c for c in candidates if _suffix(c) == _suffix(mixed)] or candidates
        if candidates and len(candidates) > 1:
            entry.problem = f"several files could be its {role}: {', '.join(candidates)}"
        elif candidates:
            setattr(entry, role, f"{tree.listing.origin}/{candidates[0]}")
    if targets == []:
        entry.problem = "no target matches its name"
    tree.listing.entries.append(entry)


def _leave_unmatched(tree: Tree, by_name: Named, used: Iterable[str]) -> None:
    for name in sorted(by_name.keys() - used):
        tree.listing.unmatched |= dict.fromkeys(by_name[name], "no mixed image matches its name")


def _is_suspect(image: str) -> bool:
    *folders, name = image.rpartition(".")[0].split("/")
    return without_role(name)[1] in TARGET_WORDS or any(looks_like_targets(f) or may_be_targets(f) for f in folders)


def _suffix(image: str) -> str:
    return image.rpartition(".")[2].lower()


def _name_within(image: str, folder: str) -> str:
    """The path below `folder`, without its ending."""
    return image[len(folder) :].lstrip("/").rpartition(".")[0]


def _by_name(images: Iterable[str], folder: str, ignoring_roles: bool = False) -> Named:
    named = defaultdict(list)
    for image in images:
        name = _name_within(image, folder)
        named[" ".join(without_role(name)[0]) if ignoring_roles else folded(name)].append(image)
    return dict(named)


def _pair_sibling_folders(tree: Tree, folder: str) -> None:
    children = tree.children(folder)
    for mixed, target in _FOLDER_PAIRS:
        for name in list(children):
            # OpenRR has `val_300_blended` beside `val_300_transmission`.
            before, found, after = name.partition(mixed)
            is_word = not (before[-1:] + after[:1]).strip("_- ") and (name == mixed or mixed != "reflection")
            if not (found and is_word and {name, before + target + after} <= children.keys()):
                continue
            layers = children.pop(f"{before}reflection_layer{after}", None)
            _pair_by_name(tree, children.pop(name), children.pop(before + target + after), layers)
            if doubtful := children.pop(f"{before}reflection{after}", None):
                why = "reflection/ may hold mixed images or layers; say which with --mixed or --reflection"
                tree.listing.unmatched |= dict.fromkeys(tree.take(doubtful), why)


def _pair_by_name(tree: Tree, mixed: str, target: str, reflection: str | None = None) -> None:
    folders = [folder for folder in (mixed, target, reflection) if folder is not None]
    # The deepest folder first, in case one lies inside another.
    images = {folder: tree.take(folder) for folder in sorted(folders, key=len, reverse=True)}
    for ignoring_roles in (False, True):  # The second for `0_m` and `0_g`.
        photos, targets, *layers = (_by_name(images[folder], folder, ignoring_roles) for folder in folders)
        if photos.keys() & targets.keys():
            break
    reflections = layers[0] if layers else {}
    for name, some in photos.items():
        for image in some:
            _add(tree, image, targets.get(name, []), reflections.get(name))
    for layer in (targets, reflections):
        _leave_unmatched(tree, layer, photos)


def _pair_video_frames(tree: Tree, folder: str) -> None:
    """RRW: `<scene>/frame.jpg` beside `GT_*/<scene>_GT.png`."""
    children = tree.children(folder)
    truth = [children.pop(name) for name in list(children) if name == "gt" or name.startswith("gt_")]
    names = {name for place in truth for name in _by_name(tree.peek(place), place)}
    if not any(f"{scene}_gt" in names for scene in children):
        return
    targets: Named = defaultdict(list)
    for place in truth:
        for name, images in _by_name(tree.take(place), place).items():
            targets[name] += images
    for scene, place in children.items():
        for frame in tree.take(place):
            _add(tree, frame, targets.get(f"{scene}_gt", []), group=place)
    _leave_unmatched(tree, targets, {f"{scene}_gt" for scene in children})


def _pair_role_words(tree: Tree, folder: str) -> None:
    """SIR², and the like: one folder holds the mixed (m), clean (g) and reflection (r) images."""
    roles: list[Named] = [defaultdict(list) for _ in range(3)]
    others = []
    for image in tree.images[folder]:
        name = folded(_name_within(image, folder))
        if found := list(_ROLE_WORD.finditer(name)):
            word = found[-1]
            roles[_ROLE_OF[word[0]]][f"{name[: word.start()]}*{name[word.end() :]}"].append(image)
        else:
            others.append(image)
    photos, targets, reflections = roles
    if not photos.keys() & targets.keys() or 2 * len(others) > len(tree.images[folder]):
        return
    tree.images[folder] = others
    for name, images in photos.items():
        for image in images:
            _add(tree, image, targets.get(name, []), reflections.get(name), _scene(tree, folder, name, len(photos)))
    for layer in (targets, reflections):
        _leave_unmatched(tree, layer, photos)


def _scene(tree: Tree, folder: str, name: str, photos_in_folder: int) -> str | None:
    """SIR² shoots each scene at several settings, each in a folder of its own."""
    if postcard := re.match(r"([a-z]+)-\d+-\*", name):  # `ab` in ab-5-m-11.
        return postcard[1]
    if solid := re.fullmatch(r"(.*?)/?\b(focus|thickness)/[^/]+", folder, re.IGNORECASE):
        return solid[1] or tree.root.name
    return folder if folder and photos_in_folder == 1 else None


def _refuse_unclaimed_targets(tree: Tree) -> None:
    """Stop where taking the images as photos could feed clean targets in as mixed images."""
    ambiguous = f"The layout of {tree.root} is ambiguous:"
    for folder in tree.subfolders:
        if doubt := _doubt_about_folders(tree, folder):
            raise FumoError(f"{ambiguous} {doubt}. Name the folders with --mixed DIR --target DIR, or {_AS_PHOTOS}")
        names = [_name_within(image, folder) for image in tree.images[folder]]
        marked = [name for name in names if re.search(r"[_-](gt|target|transmission)$", name, re.IGNORECASE)]
        if clean := role_twins(names) or marked[:1]:
            raise FumoError(
                f"{ambiguous} names like {clean[-1]} in {folder or '.'}/ look like clean targets. Pair them in a "
                f"manifest, such as a CSV file with the columns `mixed` and `target`, or {_AS_PHOTOS}"
            )


def _doubt_about_folders(tree: Tree, folder: str) -> str | None:
    places = {posixpath.basename(place): place for place in tree.subfolders[folder] if any(tree.peek(place))}
    has_mixed = any(len(word := without_role(name)[1]) > 1 and word in MIXED_WORDS for name in places)
    if twins := role_twins(places, both_marked=True):
        return f"{places[twins[1]]}/ looks like the clean targets of {places[twins[0]]}/, which is no known layout"
    if {"blended", "blend"} & (children := tree.children(folder)).keys() and "reflection" in children:
        return f"{children['reflection']}/ could hold mixed images or reflection layers, and there are no targets"
    for name, place in places.items():
        if looks_like_targets(name):
            return f"{place}/ looks like clean targets, and no folder beside it matches in a known layout"
        if may_be_targets(name, places) or (has_mixed and without_role(name)[1] not in MIXED_WORDS):
            ours = _by_name(tree.peek(place), place, ignoring_roles=True).keys()
            for other in [*places.values(), folder]:
                theirs = tree.images[folder] if other == folder else tree.peek(other)
                if other != place and ours & _by_name(theirs, other, ignoring_roles=True).keys():
                    return f"{place}/ looks like clean targets, as {other or '.'}/ has the same names"
    return None
