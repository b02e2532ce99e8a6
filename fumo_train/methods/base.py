"""What a method declares and does. Nothing outside a method's own files asks which one it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from fumo_priors import FumoError, Store
from fumo_priors.interface import MapSettings, Table, Tables, first_few

from ..data.augment import Example
from ..data.crops import PRIORS, Crops, extra_names
from ..data.fresh import FreshPairs
from ..data.loader import Batch
from ..data.stores import require_extra, require_paired, require_same_priors
from ..settings import SHORT_RUN, TrainSettings
from .inputs import Images, run_network
from .published import Published

Validation = tuple[dict[str, float], np.ndarray | None]  # Figures by name, and an (H, W, 3) uint8 picture.


class Memory(NamedTuple):
    """The GiB that a step takes, with no gradient checkpointing."""

    fixed: float  # The weights, their gradients and their moments.
    example: float  # For each one in the batch, at a crop of 768.


class Method(nn.Module):
    """A network and how to train it. A subclass sets `name`, and writes `build` and `losses`.

    The network maps a dict of (B, C, H, W) inputs to the result, or to a dict with `result` among its images. If its
    input's sides must be multiples of some number, it has that as `multiple`.
    """

    name: ClassVar[str]
    Settings: ClassVar[type[Table]] = Table  # Its own table in a settings file, which has its name.
    presets: ClassVar[dict[str, Tables]] = {"small": {"train": SHORT_RUN}}  # The first is the default.
    reads: ClassVar[tuple[str, ...]] = ()  # `intensity`, `residual`, extra maps and, for the losses, `reflection`.
    tiled: ClassVar[bool] = False  # Whether a photo of more than two crops' area may be cut into tiles.
    channels_last: ClassVar[bool] = False  # Whether it runs in that memory layout.
    first_stage: ClassVar[str | None] = None  # The method of the run that it takes as --coarse.
    uses_all_parameters: ClassVar[bool] = False  # In every step. Then several processes need not check.
    shipped: ClassVar[Path | None] = None  # The weights that the name `light` stands for.
    memory: ClassVar[Memory | None] = None  # Of its `paper` preset, from which the batch on a GPU is chosen.
    removes: ClassVar[bool] = True  # Otherwise it brings its own `example` and `validate`.
    best_by: ClassVar[str] = "psnr"  # The validation figure whose highest value marks the best weights.

    network: Any
    stores: list[Store]
    held_out: Store | None
    fresh: FreshPairs | None = None  # Set before `open`, where pairs are to be blended from clean photos.
    example: Callable[[int], Example]  # Example i follows from the seed and i alone.

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__()
        self.settings, self.loop, self.data = settings.own, settings.train, settings.data
        # Trains beside the network with an optimiser of its own, and is needed only to continue.
        self.discriminator: nn.Module | None = None

    @classmethod
    def reads_priors(cls) -> bool:
        return bool(PRIORS & set(cls.reads))

    @classmethod
    def extra(cls) -> list[str]:
        """The names of the user's own maps that it reads."""
        return extra_names(cls.reads)

    @classmethod
    def published(cls, path: Path) -> Published | None:
        """If `path` has weights for this method in its authors' own layout."""
        return None

    @property
    def maps(self) -> MapSettings:
        """Those of the images that it trains on."""
        return self.stores[0].maps if self.stores else MapSettings(size=self.data.crop or "native")

    def agrees_with(self, other: "Method", *names: str) -> bool:
        return all(getattr(self.settings, name) == getattr(other.settings, name) for name in names)

    def place_on(self, device: torch.device) -> None:
        self.to(device)
        if self.channels_last:
            self.to(memory_format=torch.channels_last)

    def laid_out(self, batch: Batch) -> Batch:
        """Images come in channels-last memory, on which an ordinary network's `view` would fail."""
        return batch if self.channels_last else {name: one.contiguous() for name, one in batch.items()}

    def build(self) -> nn.Module:
        """A new network."""
        raise NotImplementedError

    def rebuild(self, config: Any) -> nn.Module:
        """A network that saved weights will fill. `config` is what `network_config` gave when they were saved."""
        return self.build()

    def network_config(self) -> Any:
        """What `rebuild` needs besides the settings, as JSON values or a struct."""
        config = getattr(self.network, "config", None)
        return config if isinstance(config, Struct) else None

    def fine_tune(self, earlier: "Method") -> nn.Module:
        """The network to go on from, given the method of --init with its trained network."""
        return with_weights_of(earlier.network, self.build())

    def parameter_groups(self) -> list[dict[str, Any]]:
        """As torch's AdamW takes them. The schedule scales each group's `lr`, by default the run's.

        A group of hidden layers' weights with `"muon": True` is trained by Muon instead.
        """
        return [{"params": self.network.parameters()}]

    def losses(self, outputs: Images, batch: Batch) -> dict[str, Tensor]:
        """Weighted losses by name, each a scalar or (B,). Their sum is minimised."""
        raise NotImplementedError

    def forward(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """For a method that trains otherwise than by running its network on the inputs. Steps count from 1."""
        return self.objective(batch)

    def objective(self, batch: Batch) -> dict[str, Tensor]:
        """The part of a step that `compile` compiles. It must draw nothing at random, and not know the step."""
        return self.losses(run_network(self.network, batch, self.extra()), batch)

    def idle_settings(self, has_validation: bool, has_init: bool) -> dict[str, str]:
        """Why each of its settings that cannot act, given the others, cannot, by `table.name`."""
        return {}

    def open(self, stores: list[Store], held_out: Store | None) -> None:
        """Take the stores or refuse them, before any network loads. This may fill in settings."""
        self.stores, self.held_out = stores, held_out
        everything = [*stores, held_out] if held_out else stores
        require_paired(everything)
        require_extra(everything, self.extra())
        if self.reads_priors() and stores:
            require_same_priors(everything)
        self.example = crops = Crops(stores, self.data, self.loop.seed, self.reads, self.fresh)
        self.data = replace(self.data, crop=crops.crop)

    def take_first_stage(self, network: nn.Module) -> None:
        """Called before `build` or `fine_tune`, with the network of --coarse."""
        raise NotImplementedError

    def prepare(self, cache: Path) -> None:
        """Load what only training needs, once `network` is there. `cache` is a folder that goes when the run ends."""

    def discriminator_learns_at(self, step: int) -> bool:
        return True

    def reached(self, step: int) -> dict[str, float]:
        """Called after each step, for a schedule of its own. Gives the values to log."""
        return {}

    def validate(self) -> Validation:
        raise NotImplementedError


def misfits(network: nn.Module, state: dict[str, Tensor]) -> list[str]:
    ours, theirs = ({name: tuple(one.shape) for name, one in some.items()} for some in (network.state_dict(), state))
    return [
        f"{name} is {theirs.get(name, 'missing')} in the weights and {ours.get(name, 'unknown')} in the network"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]


def with_weights_of(earlier: nn.Module, network: nn.Module) -> nn.Module:
    if lines := misfits(network, earlier.state_dict()):
        raise FumoError(
            f"The weights of --init do not fit the network that these settings give:\n{first_few(lines, 5)}"
        )
    network.load_state_dict(earlier.state_dict())
    return network
