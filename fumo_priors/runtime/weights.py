"""Finding a run's weights, and reading the description that they carry."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from ..errors import FumoError
from .files import expanded, write_whole
from .local_names import restore_paths

RUN_FORMAT = 1
LATEST, BEST = "latest.safetensors", "best.safetensors"
KEPT_HEAD = "scorer.safetensors"  # A store or a run keeps its light scorer's head under this name.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.pth)(?<!\.safetensors)(@[\w./-]+)?", re.ASCII)
# Of a run, all but what only continuing needs; and the FUMO authors' folders.
_HUB_FILES = [LATEST, "frozen.safetensors", KEPT_HEAD, "base_model/*", "diffusion/*", "refine/*.pth"]
_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 2**16


def is_hub_id(name: str | Path) -> bool:
    """`runs/refin` is a slip if there is a folder `runs`, and must not fetch a stranger's weights."""
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    return bool(match) and not Path(str(name).partition("/")[0]).exists()


def names_a_run(name: str) -> bool:
    """As opposed to a store."""
    is_folder = any((expanded(name) / file).exists() for file in ("run.json", LATEST))
    return is_folder or name.endswith(".safetensors") or (is_hub_id(name) and not name.endswith(".zarr"))


def local_weights(name: str | Path) -> Path:
    """The file or folder, which is downloaded first if `name` is `owner/repository[@revision]` on the hub."""
    if not is_hub_id(name):
        path = expanded(name)
        return path.resolve() if path.is_dir() else path.parent.resolve() / path.name  # A run's files may be links.
    from huggingface_hub import snapshot_download

    repository, _, revision = str(name).partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=_HUB_FILES))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        reason = str(error).strip().partition("\n")[0]
        raise FumoError(f"{name} is not a folder, and cannot be had from the Hugging Face hub ({reason}).") from None


def weights_file(run: str | Path) -> Path:
    """A run's latest weights, or the file of a run that the user has named."""
    path = local_weights(run)
    file = path / LATEST if path.is_dir() else path
    if not file.is_file():
        raise FumoError(f"{run} is not a run with saved weights: {file} does not exist.")
    return file


def read_description(file: Path) -> dict[str, Any]:
    try:
        with safe_open(file, "numpy") as opened:
            description = dict(restore_paths(json.loads(opened.metadata()["fumo"])))
    except (SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise FumoError(f"{file} is damaged, or was not written by `fumo train`.") from None
    if description["format"] > RUN_FORMAT:
        raise FumoError(
            f"{file} has run format {description['format']}, and this fumo reads up to {RUN_FORMAT}. Upgrade fumo."
        )
    return description


def weights_hash(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()[:32]


def files_digest(files: list[Path]) -> str:
    """A hash of a model's files. Those over 16 MB are sampled throughout, so that gigabytes are quick."""
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        digest.update(msgspec.json.encode([path.name, size]))
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]


def keep_head(head: Path, home: Path) -> None:
    """Copy a light scorer's head into a store or a run, which then never depends on the original."""
    kept, content = home / KEPT_HEAD, head.read_bytes()
    if not kept.exists() or kept.read_bytes() != content:
        write_whole(kept, content, durable=True)
