"""Scoring with a vision-language model, on any of three backends."""

from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from ...errors import FumoError
from ...runtime.files import expanded
from ...runtime.progress import log
from ...settings import NEW_STORE, ScorerIdentity, ScorerSettings, Settings, changed, refuse_idle
from ..hub import pin_model
from ..kind import Scorer, ScorerKind
from .backend import Backend

# The settings that no other scorer reads.
SETTINGS = (
    *(f"scorer.{name}" for name in ("patch_prompt", "box_prompt", "box_max_pixels", "box_max_tokens", *NEW_STORE)),
    *("server", "transformers", "vllm", "run.backend", "run.engines", "run.least_label_share"),
)


def idle_on_backend(settings: Settings, backend: str) -> dict[str, str]:
    backend = "server" if settings.server.urls else backend
    owners = {"vllm": "vllm", "run.engines": "vllm", "transformers": "transformers"}
    idle = {
        name: f"it is for the {owner} backend, and this job uses {backend}"
        for name, owner in owners.items()
        if backend not in ("auto", owner)
    }
    return idle if settings.server.urls else idle | {"server": "no --server is given"}


def _pin(settings: ScorerSettings, recorded: ScorerIdentity | None, served: bool) -> ScorerIdentity:
    if not recorded:
        settings = replace(settings, **{name: new for name, new in NEW_STORE.items() if not getattr(settings, name)})
    elif not expanded(settings.model).is_dir():  # Then the hub need not be asked.
        if settings.model != recorded.settings.model:
            return ScorerIdentity(replace(settings, revision=recorded.settings.revision), "", from_folder=False)
        if settings.revision == recorded.settings.revision:
            return replace(recorded, settings=settings)
    return pin_model(settings, served)


def _load(identity: ScorerIdentity, settings: Settings, home: Path) -> Scorer:
    from .scorer import VlmScorer

    name = settings.run.backend
    if name == "auto":
        name = "server" if settings.server.urls else "vllm" if _vllm_can_run(settings) else "transformers"
        refuse_idle(changed(settings, Settings()), idle_on_backend(settings, name))
    log.info(f"Scoring with {identity.settings.model} on the {name} backend.")
    return VlmScorer(_start_backend(name, identity, settings), identity)


def _start_backend(name: str, identity: ScorerIdentity, settings: Settings) -> Backend:
    if name == "server":
        from .server_backend import ServerBackend

        return ServerBackend(identity, settings.server)
    if name == "transformers":
        from .transformers_backend import TransformersBackend

        return TransformersBackend(identity, settings.transformers)
    if not find_spec("vllm"):
        raise FumoError("vLLM is not installed. Install the `vllm` extra, or use --backend transformers.")
    from .vllm_backend import VllmBackend

    return VllmBackend(identity, settings)


def _vllm_can_run(settings: Settings) -> bool:
    from ...runtime.devices import usable_gpus

    return find_spec("vllm") is not None and bool(settings.vllm or usable_gpus())


KIND = ScorerKind(_pin, _load, is_papers_prior=True, reads_prompts=True, gives_boxes=True)
