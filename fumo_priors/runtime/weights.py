"""Finding a run's weights, and reading the description that they carry."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..errors import FumoError
from .files import expanded, write_whole
from .local_names import restore_paths

RUN_FORMAT = 1
LATEST, BEST = "latest.safetensors", "best.safetensors"
KEPT_HEAD = "scorer.safetensors"  # A store or a run keeps its light scorer's head under this name.


def weights_file(run: str | Path) -> Path:
    """A run folder's latest weights, or the file of a run that the user has named."""
    path = expanded(run).resolve()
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


def keep_head(head: Path, home: Path) -> None:
    """Copy a light scorer's head into a store or a run, which then never depends on the original."""
    kept, content = home / KEPT_HEAD, head.read_bytes()
    if not kept.exists() or kept.read_bytes() != content:
        write_whole(kept, content, durable=True)
