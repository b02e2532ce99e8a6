"""One optimiser step of any method."""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..data.loader import Batch
from ..inference.restore import autocast
from ..methods.base import Method
from ..settings import LoopSettings

_ROOMY_GPU_BYTES = 30 * 2**30


def learning_rate(step: int, settings: LoopSettings) -> float:
    if settings.schedule == "constant":
        return settings.learning_rate
    warm = min(1, step / (0.05 * settings.steps))
    return settings.learning_rate * warm * (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2


class Stepper:
    """A method on its device with its optimisers."""

    def __init__(self, method: Method, accelerator: Accelerator) -> None:
        self.method, self.accelerator = method, accelerator
        device, settings = accelerator.device, method.loop
        method.place_on(device)
        checkpointing = settings.gradient_checkpointing
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            if checkpointing is None:
                checkpointing = torch.cuda.get_device_properties(device).total_memory < _ROOMY_GPU_BYTES
        if checkpointing and hasattr(method.network, "enable_gradient_checkpointing"):
            method.network.enable_gradient_checkpointing()
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(
                [parameter for parameter in module.parameters() if parameter.requires_grad],
                weight_decay=settings.weight_decay,
                fused=True,
            )
            for module in (method.network, method.discriminator)
            if module is not None
        ]
        self.shared = accelerator.prepare_model(method)

    def step(self, step: int, passes: Iterator[Batch]) -> dict[str, float] | None:
        """Take one optimiser step, and give its losses as the mean over all passes and processes.

        If a loss or a gradient is not finite, nothing changes and this gives None.
        """
        buffers = {buffer: buffer.clone() for buffer in self.method.buffers()}
        settings, accelerator = self.method.loop, self.accelerator
        totals: dict[str, Tensor] = {}
        for number in range(1, settings.accumulation + 1):
            with accelerator.no_sync(self.shared) if number < settings.accumulation else nullcontext():
                with autocast(accelerator.device, settings.precision):
                    losses = self.shared(self.method.laid_out(next(passes)), step)
                means = {name: loss.mean() / settings.accumulation for name, loss in losses.items()}
                torch.stack(list(means.values())).sum().backward()
            totals = {name: totals.get(name, 0) + mean.detach() for name, mean in means.items()}

        groups = [optimiser.param_groups[0] for optimiser in self.optimisers]
        norms = [nn.utils.get_total_norm([p.grad for p in group["params"] if p.grad is not None]) for group in groups]
        values = accelerator.reduce(torch.stack([*totals.values(), *norms]), "mean").tolist()
        if not all(map(math.isfinite, values)):
            self.method.zero_grad()
            for buffer, before in buffers.items():
                buffer.copy_(before)
            return None
        for number, (optimiser, group, norm) in enumerate(zip(self.optimisers, groups, norms, strict=True)):
            if number == 0 or self.method.discriminator_learns_at(step):
                if settings.clip_norm and values[len(totals) + number] > settings.clip_norm:
                    nn.utils.clip_grads_with_norm_(group["params"], settings.clip_norm, norm)
                group["lr"] = learning_rate(step, settings)
                optimiser.step()
            optimiser.zero_grad()
        self.method.reached(step)
        return dict(zip(totals, values, strict=False))
