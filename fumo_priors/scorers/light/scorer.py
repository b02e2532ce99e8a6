"""The light scorer: one pass of a small frozen backbone, and a head that rates each of its cells."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec import Struct
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn import functional as F

from ...priors.evidence import NOT_ASKED, Evidence
from ...priors.patches import averaging, logits_of
from ...runtime.devices import best_device, where
from ...runtime.progress import log
from ...runtime.weights import read_description
from ...settings import LABELS, ScorerSettings, Shape
from ..hub import model_folder, pin_model
from .backbone import Backbone

_MOST_THREADS = 8


class HeadConfig(Struct, frozen=True):
    backbone: str
    revision: str
    layers: tuple[int, ...]
    tokens: int
    channels: int
    width: int
    dilations: tuple[int, ...]


class Head(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.project = nn.Linear(config.channels, width)
        self.whole_photo = nn.ModuleList(nn.Linear(width, width) for _ in config.dilations)
        self.neighbours = nn.ModuleList(
            nn.Conv2d(width, width, 3, padding=dilation, dilation=dilation) for dilation in config.dilations
        )
        self.labels = nn.Linear(width, len(LABELS))

    def forward(self, features: Tensor) -> Tensor:
        """(B, h, w, 5) float32 label probabilities from (B, h, w, channels) backbone features."""
        state = self.project(features)
        for whole_photo, neighbours in zip(self.whole_photo, self.neighbours, strict=True):
            active = F.gelu(state)
            around = neighbours(active.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            state = state + around + whole_photo(active.mean((1, 2), keepdim=True))
        return self.labels(F.gelu(state)).float().softmax(-1)


def pool_to_patches(cells: Tensor, source_shape: Shape, patch: int) -> Tensor:
    """(rows, columns, 5) means of (h, w, 5) cells that span the photo."""
    down, across = (
        torch.from_numpy(averaging(side, patch, count)).to(cells.device)
        for side, count in zip(source_shape, cells.shape, strict=False)
    )
    with torch.autocast(cells.device.type, enabled=False):
        return (down @ cells.permute(2, 0, 1) @ across.T).permute(1, 2, 0)


def pin_backbone(model: str, revision: str) -> tuple[str, str]:
    pinned = pin_model(ScorerSettings(model=model, revision=revision)).settings
    return pinned.model, pinned.revision


def new_head(
    backbone: str, revision: str, layers: tuple[int, ...], tokens: int, width: int, dilations: tuple[int, ...]
) -> Head:
    source = (*pin_backbone(backbone, revision), layers, tokens)
    return Head(HeadConfig(*source, load_backbone(*source).channels, width, dilations))


def load_backbone(model: str, revision: str, layers: tuple[int, ...], tokens: int) -> Backbone:
    return Backbone(Path(model_folder(model, revision, ("config.json", "model.safetensors"))), layers, tokens)


class LightScorer:
    def __init__(self, head_file: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:  # It may lie on object storage, and safetensors needs a file.
            (local := Path(folder, "head")).write_bytes(head_file.read_bytes())
            config = msgspec.convert(read_description(local)["model"], HeadConfig)
            weights = load(local.read_bytes())
        log.info(f"Scoring with the light scorer {where(best_device())}.")
        self._backbone = load_backbone(config.backbone, config.revision, config.layers, config.tokens)
        self._head = Head(config).to(best_device())
        self._head.load_state_dict(weights)
        # A photo for each core. A team of threads on one photo would stall whenever a map worker takes a core.
        threads = min(torch.get_num_threads(), _MOST_THREADS) if best_device().type == "cpu" else 1
        self._model_threads = _sharing_the_cores(threads)
        self.photos_in_flight = threads + 3  # The others are being decoded.

    def fill(self, image: np.ndarray, evidence: Evidence) -> None:
        probabilities = self._model_threads.submit(self._rate, self._backbone.shrink(image), evidence).result()
        evidence.logits[...] = logits_of(probabilities)
        evidence.box_query = NOT_ASKED

    def close(self) -> None:
        self._model_threads.shutdown()

    @torch.inference_mode()
    def _rate(self, image: np.ndarray, evidence: Evidence) -> np.ndarray:
        cells = self._head(self._backbone.features(image)[None])[0]
        return pool_to_patches(cells, evidence.shape, evidence.patch).cpu().numpy()


def _sharing_the_cores(threads: int) -> ThreadPoolExecutor:
    """Threads among which torch's own are divided. The caller's number stays as it is."""
    team, pool, started = torch.get_num_threads(), ThreadPoolExecutor(threads), threading.Barrier(threads)

    def take_share(_: int) -> None:
        torch.get_num_threads()  # Or the thread's first operation would go back to the whole team.
        torch.set_num_threads(team // threads)
        started.wait()

    list(pool.map(take_share, range(threads)))
    torch.set_num_threads(team)  # New threads start from the last number that was set.
    return pool
