"""Pinning down which model a name means, so that two scorers never mix in one store."""

import hashlib
import json
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..errors import FumoError
from ..local_names import require_path
from ..settings import BRIGHTNESS, IMPORTED, LIGHT, NEW_STORE, ScorerIdentity, ScorerSettings
from ..weights import LATEST, read_description, weights_file, weights_hash

SHIPPED_HEAD = Path(__file__).with_name("light.safetensors")
UNKNOWN_REVISION = "unknown"
_MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "merges.txt", "*.model")
_SAMPLED_BLOCKS, _BLOCK_BYTES = 256, 2**16


def identify(settings: ScorerSettings, recorded: ScorerIdentity | None, served: bool) -> ScorerIdentity:
    """Resolve `settings`, and refuse them if they differ from those that a store's results came from."""
    folder = Path(settings.model).expanduser()
    if settings.model in (IMPORTED, BRIGHTNESS):
        identity = ScorerIdentity(replace(settings, revision=""), settings.model, from_folder=False)
    elif settings.model == LIGHT or folder.is_file() or (folder / LATEST).exists():
        head = head_file(settings.model)
        if (kind := read_description(head)["kind"]) != "scorer":
            raise FumoError(f"{settings.model} is a {kind} run. A scorer comes from `fumo train scorer`.")
        shipped = settings.model == LIGHT
        settings = replace(settings, model=LIGHT if shipped else str(folder.resolve()), revision=weights_hash(head))
        identity = ScorerIdentity(settings, LIGHT, from_folder=not shipped)
    elif folder.is_dir():
        settings = replace(settings, model=str(folder.resolve()), revision=_folder_digest(folder))
        identity = ScorerIdentity(settings, _model_type(folder / "config.json"), from_folder=True)
    elif recorded and settings.model != recorded.settings.model:
        identity = ScorerIdentity(replace(settings, revision=recorded.settings.revision), "", from_folder=False)
    elif recorded and settings.revision == recorded.settings.revision:
        identity = replace(recorded, settings=settings)
    else:
        identity = _identify_on_hub(settings, served)
    if not recorded and identity.family not in (LIGHT, BRIGHTNESS, IMPORTED):
        unset = {name: value for name, value in NEW_STORE.items() if getattr(settings, name) is None}
        identity = replace(identity, settings=replace(identity.settings, **unset))
    if recorded and identity.fingerprint != recorded.fingerprint:
        raise FumoError(
            f"This store was made by another scorer. What differs:\n{_differences(recorded, identity)}\n"
            "Leave these settings out to go on with the store's own scorer, or name a new store."
        )
    return identity


def head_file(model: str) -> Path:
    return SHIPPED_HEAD if model == LIGHT else weights_file(model)


def model_folder(model: str, revision: str) -> str:
    """A local folder with the model's files, downloaded first if it is on the hub."""
    if Path(model).is_dir():
        return model
    require_path(model, "`model` under [scorer]")
    from huggingface_hub import snapshot_download

    revision = "main" if revision == UNKNOWN_REVISION else revision
    try:
        return str(snapshot_download(model, revision=revision, allow_patterns=list(_MODEL_FILES)))
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise _unavailable(model, error, "") from None


def pin_revision(model: str, revision: str) -> str:
    """The hub commit that `revision` stands for now, or a digest if `model` is a folder."""
    return identify(ScorerSettings(model=model, revision=revision), None, served=False).settings.revision


def _identify_on_hub(settings: ScorerSettings, served: bool) -> ScorerIdentity:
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


def _folder_digest(folder: Path) -> str:
    """A hash of the model's files. Those over 16 MB are sampled throughout, so that 7B weights are quick."""
    digest = hashlib.sha256()
    for path in sorted({path for pattern in (*_MODEL_FILES, "*.bin") for path in folder.glob(pattern)}):
        size = path.stat().st_size
        digest.update(msgspec.json.encode([path.name, size]))
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _SAMPLED_BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:32]


def _differences(recorded: ScorerIdentity, wanted: ScorerIdentity) -> str:
    old, new = (msgspec.structs.asdict(identity.settings) for identity in (recorded, wanted))
    names = [name for name in old if old[name] != new[name]]
    return "\n".join(f"  {name}: {old[name]!r} in the store, {new[name]!r} now" for name in names)
