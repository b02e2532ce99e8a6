"""fumo's own scorer, which needs no GPU."""

from pathlib import Path

from msgspec.structs import replace

from ...errors import FumoError
from ...runtime.files import expanded
from ...runtime.weights import KEPT_HEAD, LATEST, read_description, weights_file, weights_hash
from ...settings import LIGHT, ScorerIdentity, ScorerSettings, Settings
from ..kind import Scorer, ScorerKind

SHIPPED_HEAD = Path(__file__).with_name("head.safetensors")


def _head_file(model: str) -> Path:
    return SHIPPED_HEAD if model == LIGHT else weights_file(model)


def _pin(settings: ScorerSettings, *_: object) -> ScorerIdentity | None:
    run, shipped = expanded(settings.model), settings.model == LIGHT
    if not (shipped or run.is_file() or (run / LATEST).exists()):
        return None
    head = _head_file(settings.model)
    if (kind := read_description(head)["kind"]) != "scorer":
        raise FumoError(f"{settings.model} is a {kind} run. A scorer comes from `fumo train scorer`.")
    settings = replace(settings, model=LIGHT if shipped else str(run.resolve()), revision=weights_hash(head))
    return ScorerIdentity(settings, LIGHT, from_folder=not shipped)


def _load(identity: ScorerIdentity, settings: Settings, home: Path) -> Scorer:
    from .scorer import LightScorer

    return LightScorer(home / KEPT_HEAD)


KIND = ScorerKind(_pin, _load, head=_head_file)
