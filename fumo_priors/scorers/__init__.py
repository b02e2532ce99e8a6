"""Scorers: from a photo to its evidence. Importing this package loads no model library."""

from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from ..errors import FumoError
from ..evidence import Evidence
from ..progress import log
from ..settings import BRIGHTNESS, LIGHT, ScorerIdentity, Settings, changed, refuse_idle
from ..weights import KEPT_HEAD
from .backend import Backend
from .brightness import BrightnessScorer
from .idle import idle_settings


class Scorer(Protocol):
    photos_in_flight: int  # How many threads should call `fill` at once to keep it busy.

    def fill(self, image: np.ndarray, evidence: Evidence) -> None:
        """Complete `evidence` in place for an (H, W, 3) uint8 photo, or raise `BadInput`."""

    def close(self) -> None:
        """Free the model, and end any `fill` that is waiting for it."""


def load_scorer(identity: ScorerIdentity, settings: Settings, home: Path) -> Scorer:
    """`home` is the store or the run that `identity` is from, which keeps a light scorer's head."""
    if identity.family == BRIGHTNESS:
        log.info("Scoring by brightness on the CPU, in float32.")
        return BrightnessScorer()
    if identity.family == LIGHT:
        from .light import LightScorer

        return LightScorer(home / KEPT_HEAD)
    from .vlm import VlmScorer

    return VlmScorer(_load_backend(identity, settings), identity)


def _load_backend(identity: ScorerIdentity, settings: Settings) -> Backend:
    name = settings.run.backend
    if name == "auto":
        name = "server" if settings.server.urls else "vllm" if _vllm_can_run(settings) else "transformers"
        chosen = replace(settings, run=replace(settings.run, backend=name))
        tables = {k: v for k, v in changed(settings, Settings()).items() if not k.startswith("scorer.")}
        refuse_idle(tables, idle_settings(identity, chosen))
    log.info(f"Scoring with {identity.settings.model} on the {name} backend.")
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
    from .devices import usable_gpus

    return find_spec("vllm") is not None and bool(settings.vllm or usable_gpus())
