"""fumo's own scorer, which needs no GPU."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ...errors import FumoError
from ...runtime.files import expanded
from ...runtime.weights import KEPT_HEAD, LATEST, is_hub_id, read_description, weights_file, weights_hash
from ...settings import LIGHT, QWEN, ScorerIdentity, ScorerSettings, Settings
from ..kind import Scorer, ScorerKind

SHIPPED_HEAD = Path(__file__).with_name("head.safetensors")


def _head_file(model: str) -> Path:
    return SHIPPED_HEAD if model == LIGHT else weights_file(model)


def _pin(settings: ScorerSettings, recorded: ScorerIdentity | None, served: bool) -> ScorerIdentity | None:
    run, shipped = expanded(settings.model), settings.model == LIGHT
    is_local = not shipped and (run.is_file() or (run / LATEST).exists())
    may_be_ours = not served and settings.model != QWEN and (not recorded or recorded.family == LIGHT)
    if not (shipped or is_local or (may_be_ours and _is_run_on_hub(settings.model))):
        return None
    head = _head_file(settings.model)
    if (kind := read_description(head)["kind"]) != "scorer":
        raise FumoError(f"{settings.model} is a {kind} run. A scorer comes from `fumo train scorer`.")
    settings = replace(settings, model=str(run.resolve()) if is_local else settings.model, revision=weights_hash(head))
    return ScorerIdentity(settings, LIGHT, from_folder=not shipped)


def _is_run_on_hub(name: str) -> bool:
    if not is_hub_id(name):
        return False
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    with suppress(Exception):  # Then it may be a vision-language model, whose loading says what is wrong.
        return bool(hf_hub_download(repository, LATEST, revision=revision or None))
    return False


def _load(identity: ScorerIdentity, settings: Settings, home: Path) -> Scorer:
    from .scorer import LightScorer

    return LightScorer(home / KEPT_HEAD)


KIND = ScorerKind(_pin, _load, head=_head_file)
