"""Finding a model, in a folder or on the Hugging Face hub, and pinning its revision."""

import json
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ..errors import FumoError
from ..runtime.files import expanded
from ..runtime.local_names import require_path
from ..runtime.weights import files_digest
from ..settings import ScorerIdentity, ScorerSettings

UNKNOWN_REVISION = "unknown"
_MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "merges.txt", "*.model")


def model_folder(model: str, revision: str, enough: Sequence[str] = ()) -> str:
    """A local folder with the model's files, downloaded first if it is on the hub.

    If the cache has the files that are `enough` for this commit, the hub is not asked.
    """
    if Path(model).is_dir():
        return model
    require_path(model, "`model` under [scorer]")
    from huggingface_hub.constants import HF_HUB_CACHE

    cached = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots", revision)
    if enough and all((cached / name).exists() for name in enough):
        return str(cached)
    from huggingface_hub import snapshot_download

    revision = "main" if revision == UNKNOWN_REVISION else revision
    try:
        return str(snapshot_download(model, revision=revision, allow_patterns=list(_MODEL_FILES)))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise _unavailable(model, error, "") from None


def pin_model(settings: ScorerSettings, served: bool = False) -> ScorerIdentity:
    """With the hub commit that its revision stands for now, or with a digest if it is a folder."""
    if (folder := expanded(settings.model)).is_dir():
        files = sorted({path for pattern in (*_MODEL_FILES, "*.bin") for path in folder.glob(pattern)})
        settings = replace(settings, model=str(folder.resolve()), revision=files_digest(files))
        return ScorerIdentity(settings, _model_type(folder / "config.json"), from_folder=True)
    from huggingface_hub import hf_hub_download

    try:
        config = Path(hf_hub_download(settings.model, "config.json", revision=settings.revision))
    except Exception as error:
        if not served:
            raise _unavailable(settings.model, error, ", or name a local folder") from None
        return ScorerIdentity(replace(settings, revision=UNKNOWN_REVISION), settings.model, from_folder=False)
    return ScorerIdentity(replace(settings, revision=config.parent.name), _model_type(config), from_folder=False)


def _unavailable(model: str, error: Exception, other_way: str) -> FumoError:
    reason = str(error).strip().partition("\n")[0]
    return FumoError(
        f"{model} is not a folder, and cannot be had from the Hugging Face hub ({reason}). "
        f"Copy hub/models--{model.replace('/', '--')} into the Hugging Face cache (HF_HOME) from another machine"
        f"{other_way}."
    )


def _model_type(config: Path) -> str:
    try:
        return str(json.loads(config.read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise FumoError(f"{config.parent} is not a model: it has no config.json with a model_type.") from None
