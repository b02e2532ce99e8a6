"""One optimiser step of any method."""

import functools
import math
import random
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from fumo_priors import FumoError
from fumo_priors.interface import log
from fumo_priors.interface.models import uses_bfloat16

from ..data.loader import Batch
from ..methods.base import Method
from ..methods.inputs import autocast
from ..runs.checkpoint import parameters_of
from ..settings import LoopSettings
from .muon import Muon


def learning_rate(step: int, settings: LoopSettings) -> float:
    if settings.schedule == "constant":
        return settings.learning_rate
    warm = min(1, step / (0.05 * settings.steps))
    return settings.learning_rate * warm * (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2


def seed_generators(seed: int) -> None:
    """Every global one that a method might draw from."""
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))


class Stepper:
    """A method on its device with its optimisers. `room` is how many examples fit without checkpointing, if known."""

    def __init__(self, method: Method, accelerator: Accelerator, room: int | None = None) -> None:
        self.method, self.accelerator = method, accelerator
        device, settings = accelerator.device, method.loop
        method.place_on(device)
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        if (checkpointing := settings.gradient_checkpointing) is None:
            checkpointing = room is not None and room < settings.batch
        if checkpointing and hasattr(method.network, "enable_gradient_checkpointing"):
            method.network.enable_gradient_checkpointing()
        if settings.compile:
            log.info("The first step compiles the model, which can take several minutes.")
            method.objective = torch.compile(method.objective, dynamic=False)  # type: ignore[method-assign]
        self._frozen = {name: one for name, one in method.network.named_parameters() if not one.requires_grad}
        adamw, self._discriminators, muon = _optimisers(method, device)
        # A checkpoint knows them by this order.
        self.optimisers: list[Optimizer] = [one for one in (adamw, self._discriminators, muon) if one]
        self._rates = [[group["lr"] / settings.learning_rate for group in one.param_groups] for one in self.optimisers]
        self.schedule: dict[str, float] = {}  # Where the learning rate and the method's own schedules stand.
        accelerator.ddp_handler.find_unused_parameters = not method.uses_all_parameters
        self.shared = accelerator.prepare_model(method)

    def step(self, step: int, passes: Iterator[Batch]) -> dict[str, float] | None:
        """Take one optimiser step, and give its losses as the mean over all passes and processes.

        If a loss or a gradient is not finite, nothing changes and this gives None.
        """
        buffers = {buffer: buffer.clone() for buffer in self.method.buffers()}
        settings, accelerator = self.method.loop, self.accelerator
        totals: dict[str, Tensor] = {}
        for number in range(1, settings.accumulation + 1):
            # So that dropout and the like come out the same after resuming.
            block = (step * settings.accumulation + number) * accelerator.num_processes + accelerator.process_index
            seed_generators((settings.seed << 31) + block)
            with accelerator.no_sync(self.shared) if number < settings.accumulation else nullcontext():
                with autocast(accelerator.device, settings.precision):
                    losses = self.shared(self.method.laid_out(next(passes)), step)
                if not isinstance(losses, dict):
                    raise FumoError(f'{self.method.name} must give its losses by name, such as {{"l1": loss}}.')
                tensors = {name: torch.as_tensor(loss, device=accelerator.device) for name, loss in losses.items()}
                means = {name: loss.float().mean() / settings.accumulation for name, loss in tensors.items()}
                torch.stack(list(means.values())).sum().backward()
            totals = {name: totals.get(name, 0) + mean.detach() for name, mean in means.items()}

        if thawed := [name for name, one in self._frozen.items() if one.requires_grad]:
            raise FumoError(
                f"{thawed[0]} was frozen when training began, so it cannot learn. To hold it back for some steps, "
                "leave it trainable and detach its output until then."
            )
        trained = list(map(parameters_of, self.optimisers))
        norms = [nn.utils.get_total_norm([one.grad for one in some if one.grad is not None]) for some in trained]
        values = accelerator.reduce(torch.stack([*totals.values(), *norms]), "mean").tolist()
        if not all(map(math.isfinite, values)):
            self.method.zero_grad()
            for buffer, before in buffers.items():
                buffer.copy_(before)
            return None
        rate = learning_rate(step, settings)
        for number, (optimiser, parameters, norm) in enumerate(zip(self.optimisers, trained, norms, strict=True)):
            if optimiser is not self._discriminators or self.method.discriminator_learns_at(step):
                if settings.clip_norm and values[len(totals) + number] > settings.clip_norm:
                    nn.utils.clip_grads_with_norm_(parameters, settings.clip_norm, norm)
                for group, share in zip(optimiser.param_groups, self._rates[number], strict=True):
                    group["lr"] = share * rate
                optimiser.step()
            optimiser.zero_grad()
        self.schedule = {"learning_rate": rate} | self.method.reached(step)
        return dict(zip(totals, values, strict=False))


def _optimisers(method: Method, device: torch.device) -> tuple[AdamW, AdamW | None, Muon | None]:
    """The network's, the discriminator's, and that of the network's groups that ask for Muon."""
    settings, groups = method.loop, _trained_groups(method)
    rate, decay = settings.learning_rate, settings.weight_decay
    for_adamw = [group for group in groups if not group.get("muon")]
    for_muon = [group for group in groups if group.get("muon")]
    if not for_adamw or any(one.ndim < 2 for group in for_muon for one in group["params"]):
        raise FumoError(f"Muon takes hidden layers' matrices and kernels. Give {method.name} a group for the rest.")
    dtype = torch.bfloat16 if uses_bfloat16(device, settings.precision) else torch.float32
    adamw = functools.partial(AdamW, lr=rate, weight_decay=decay, fused=True)
    return (
        adamw(for_adamw),
        adamw(method.discriminator.parameters()) if method.discriminator else None,
        Muon(for_muon, rate, decay, dtype) if for_muon else None,
    )


def _trained_groups(method: Method) -> list[dict[str, Any]]:
    groups = [
        group | {"params": [one for one in group["params"] if one.requires_grad]} for group in method.parameter_groups()
    ]
    grouped = {one for group in groups for one in group["params"]}
    if left := [name for name, one in method.network.named_parameters() if one.requires_grad and one not in grouped]:
        raise FumoError(f"{left[0]} is in none of {method.name}'s parameter groups. Add it to one, or freeze it.")
    if grouped - set(method.network.parameters()):
        raise FumoError(f"{method.name} trains parameters that no checkpoint would hold. Put them in its network.")
    return groups
