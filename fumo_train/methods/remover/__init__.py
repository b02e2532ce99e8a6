"""`train remover`: fumo's light remover, a small decoder on the light scorer's frozen backbone."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta
from torch import Tensor, nn

from fumo_priors.interface import Few, Positive, Table

from ...data.loader import Batch
from ...settings import SHORT_RUN, Depth, Width
from ..base import Method
from ..inputs import Images
from ..losses import sample_mean
from ..registry import register
from .network import Network, NetworkConfig, new_network
from .repeats import repeating


class RemoverSettings(Table, frozen=True):
    backbone: str = "facebook/dinov2-small"
    revision: str = "main"
    layers: Annotated[tuple[Depth, ...], Meta(min_length=1, max_length=64)] = (2, 4, 6, 8, 10, 12)
    # At 1/4, 1/8 and 1/16 of the size.
    widths: tuple[Width, Width, Annotated[int, Meta(ge=4, le=2048, multiple_of=4)]] = (32, 64, 128)
    error_floor: Positive = 2e-4  # Below this squared error, a photo's loss hardly falls any more.
    repeats: Few = 5  # How often each example is used. The backbone, which costs most, then sees it only once.


@register
class LightRemover(Method):
    name, Settings, shipped = "remover", RemoverSettings, Path(__file__).with_name("light.safetensors")
    channels_last = uses_all_parameters = True
    presets: ClassVar = {
        "small": {
            # The rate suits fine-tuning, where a higher one undoes more than a short run learns.
            "train": SHORT_RUN | {"steps": 2000, "learning_rate": 3e-4, "weight_decay": 0.05},
            "data": {"crop": 192, "short_sides": [192, 384], "upside_down": False, "cache_gb": 1},
        }
    }

    def idle_settings(self, has_validation: bool, has_init: bool) -> dict[str, str]:
        return dict.fromkeys(("remover.backbone", "remover.revision") if has_init else (), "it comes with --init")

    def build(self) -> nn.Module:
        return new_network(self.settings.backbone, self.settings.revision, self.settings.layers, self.settings.widths)

    def rebuild(self, config: Any) -> nn.Module:
        return Network(msgspec.convert(config, NetworkConfig))

    def fine_tune(self, earlier: Method) -> nn.Module:
        return earlier.network if self.agrees_with(earlier, "layers", "widths") else super().fine_tune(earlier)

    def parameter_groups(self) -> list[dict[str, Any]]:
        named = dict(self.network.named_parameters())
        hidden = [named.pop(name) for name in list(named) if named[name].ndim > 1 and not name.startswith("head.")]
        return [{"params": named.values()}, {"params": hidden, "muon": True}]

    def prepare(self, cache: Path) -> None:
        if self.settings.repeats > 1 and self.data.crop:
            self.example = repeating(self.example, self.network, self.settings.repeats, self.loop, self.data.crop)

    def objective(self, batch: Batch) -> dict[str, Tensor]:
        return self.losses(self.network(batch), batch)

    def losses(self, outputs: Images, batch: Batch) -> dict[str, Tensor]:
        """The logarithm weighs each photo as a mean PSNR does, so harm to a clean one counts for much."""
        error = sample_mean((outputs["result"] - batch["target"].contiguous()).square())
        return {"log_error": (error / self.settings.error_floor).log1p()}
