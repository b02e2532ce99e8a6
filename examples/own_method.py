"""A method of your own, in one file: fumo train example --plugin examples/own_method.py --priors STORE -o RUN"""

import torch
from torch import nn
from torch.nn import functional as F

from fumo_train import Method, Settings, register


def block(before, after, stride=1):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, padding=1), nn.BatchNorm2d(after), nn.ReLU())


class Network(nn.Module):
    """Estimates the reflection from the photo and both priors, and takes it away."""

    multiple = 4  # fumo pads a photo so that its sides are multiples of this.

    def __init__(self, width):
        super().__init__()
        self.encoder = nn.Sequential(block(7, width, stride=2), block(width, width, stride=2), block(width, width))
        self.decoder = nn.Conv2d(width, 3, 3, padding=1)
        for parameter in self.decoder.parameters():  # So that it starts by changing nothing.
            nn.init.zeros_(parameter)

    def forward(self, inputs):
        features = self.encoder(torch.cat([inputs["mixed"], inputs["intensity"], inputs["residual"]], dim=1))
        reflection = F.interpolate(self.decoder(features).float(), scale_factor=4, mode="bilinear")
        return {"result": inputs["mixed"] - reflection, "reflection": reflection}


class ExampleSettings(Settings):  # The table [example] in a --config file.
    width: int = 24
    encoder_rate: float = 0.5  # Times the learning rate.
    reflection_weight: float = 0.1


@register
class Example(Method):
    name = "example"
    Settings = ExampleSettings
    reads = ("intensity", "residual", "reflection")

    def build(self):
        return Network(self.settings.width)

    def losses(self, outputs, batch):
        # Real pairs have no reflection layer, and `has_reflection` is 0 for them.
        layer_error = (outputs["reflection"] - batch["reflection"]).abs().mean((1, 2, 3))
        return {
            "l1": F.l1_loss(outputs["result"], batch["target"]),
            "reflection": self.settings.reflection_weight * batch["has_reflection"] * layer_error,
        }

    def parameter_groups(self):
        slower = self.settings.encoder_rate * self.loop.learning_rate
        encoder, decoder = self.network.encoder.parameters(), self.network.decoder.parameters()
        return [{"params": encoder, "lr": slower}, {"params": decoder}]
