"""The one training loop."""

import json
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from fumo_priors.errors import FumoError
from fumo_priors.files import PARTIAL_PREFIX, write_whole
from fumo_priors.images import encode
from fumo_priors.progress import log, progress_bar
from fumo_priors.scorers.devices import best_device

from .checkpoint import Description, load_optimisers, optimiser_file, optimiser_state, save_checkpoint, save_frozen
from .data import Batch, batches
from .inference import autocast, evaluating
from .objectives import Objective
from .settings import LoopSettings

_LOG_EVERY = 20
_MOST_SKIPPED = {3: 2, 100: 10}  # Among this many latest steps, this many may be skipped.
_ROOMY_GPU_BYTES = 30 * 2**30


def make_accelerator() -> Accelerator:
    """Follows `accelerate launch` or `torchrun`. Precision is ours to set, as it is at inference."""
    sharing = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
    # The others wait while the first process downloads, validates or saves.
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=3))
    return Accelerator(cpu=best_device().type == "cpu", mixed_precision="no", kwargs_handlers=[sharing, patience])


def learning_rate(step: int, settings: LoopSettings) -> float:
    if settings.schedule == "constant":
        return settings.learning_rate
    warm = min(1, step / (0.05 * settings.steps))
    return settings.learning_rate * warm * (1 + math.cos(math.pi * (step - 1) / settings.steps)) / 2


class Stepper:
    """An objective on its device with its optimisers."""

    def __init__(self, objective: Objective, settings: LoopSettings, accelerator: Accelerator) -> None:
        self.objective, self.settings, self.accelerator = objective, settings, accelerator
        device = accelerator.device
        objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        checkpointing = settings.gradient_checkpointing
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            if checkpointing is None:
                checkpointing = torch.cuda.get_device_properties(device).total_memory < _ROOMY_GPU_BYTES
        if checkpointing and hasattr(objective.model, "enable_gradient_checkpointing"):
            objective.model.enable_gradient_checkpointing()
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(
                [parameter for parameter in module.parameters() if parameter.requires_grad],
                weight_decay=settings.weight_decay,
                fused=True,
            )
            for module in (objective.model, objective.helpers())
            if module is not None
        ]
        self.shared = accelerator.prepare_model(objective)

    def step(self, step: int, passes: Iterator[Batch]) -> dict[str, float] | None:
        """Take one optimiser step, and give its losses as the mean over all passes and processes.

        If a loss or a gradient is not finite, nothing changes and this gives None.
        """
        buffers = {buffer: buffer.clone() for buffer in self.objective.buffers()}
        settings, accelerator = self.settings, self.accelerator
        totals: dict[str, Tensor] = {}
        for number in range(1, settings.accumulation + 1):
            with accelerator.no_sync(self.shared) if number < settings.accumulation else nullcontext():
                with autocast(accelerator.device, settings.precision):
                    losses = self.shared(next(passes), step)
                means = {name: loss.mean() / settings.accumulation for name, loss in losses.items()}
                torch.stack(list(means.values())).sum().backward()
            totals = {name: totals.get(name, 0) + mean.detach() for name, mean in means.items()}

        groups = [optimiser.param_groups[0] for optimiser in self.optimisers]
        norms = [nn.utils.get_total_norm([p.grad for p in group["params"] if p.grad is not None]) for group in groups]
        values = accelerator.reduce(torch.stack([*totals.values(), *norms]), "mean").tolist()
        if not all(map(math.isfinite, values)):
            self.objective.zero_grad()
            for buffer, before in buffers.items():
                buffer.copy_(before)
            return None
        for number, (optimiser, group, norm) in enumerate(zip(self.optimisers, groups, norms, strict=True)):
            if number == 0 or self.objective.helpers_learn_at(step):
                if settings.clip_norm and values[len(totals) + number] > settings.clip_norm:
                    nn.utils.clip_grads_with_norm_(group["params"], settings.clip_norm, norm)
                group["lr"] = learning_rate(step, settings)
                optimiser.step()
            optimiser.zero_grad()
        self.objective.reached(step)
        return dict(zip(totals, values, strict=False))


def run_loop(objective: Objective, description: Description, run: Path, accelerator: Accelerator) -> None:
    """Train from `description.step` to the last step, or until Ctrl-C or SIGTERM. Updates `description`."""
    settings, first = description.settings.train, description.step + 1
    stepper = Stepper(objective, settings, accelerator)
    if description.step:
        load_optimisers(stepper.optimisers, objective.helpers(), optimiser_file(run, description.step))
    # Pass n of the whole run takes the n-th block of examples, however the blocks are shared out.
    starts = range((first - 1) * settings.accumulation, settings.steps * settings.accumulation)
    blocks = (start * accelerator.num_processes + accelerator.process_index for start in starts)
    indices = (range(block * settings.batch, (block + 1) * settings.batch) for block in blocks)

    with ExitStack() as stack:
        stop = stack.enter_context(_stop_requests())
        passes = stack.enter_context(
            closing(batches(objective.example, indices, settings.loader_threads, accelerator.device))
        )
        keeper = (
            stack.enter_context(closing(_Keeper(stepper, description, run))) if accelerator.is_main_process else None
        )
        for step in range(first, settings.steps + 1):
            if (losses := stepper.step(step, passes)) is None:
                _count_as_skipped(step, description, run)
            description.step = step
            stopping = bool(accelerator.reduce(torch.tensor(float(stop.is_set()), device=accelerator.device), "sum"))
            if keeper:
                keeper.record(losses, stopping)
            if stopping:
                break
    accelerator.wait_for_everyone()


def _count_as_skipped(step: int, description: Description, run: Path) -> None:
    description.skipped = [*description.skipped, step]
    for window, most in _MOST_SKIPPED.items():
        if (count := sum(skipped > step - window for skipped in description.skipped)) > most:
            raise FumoError(
                f"The loss or its gradient is not finite at step {step}, as in {count} of the last {window} steps, so "
                f"training has stopped. {run} keeps its last checkpoint, if it had one. Continue with a lower "
                '`learning_rate` or with precision = "float32" under [train].'
            )
    log.warning(f"Skipping step {step}: its loss or gradient is not finite ({len(description.skipped)} so far).")


class _Keeper:
    """The main process's duties: progress, logs, validation and checkpoints."""

    def __init__(self, stepper: Stepper, description: Description, run: Path) -> None:
        self.stepper, self.description, self.run = stepper, description, run
        self.settings = description.settings.train
        for partial in run.glob(f"{PARTIAL_PREFIX}{'[0-9a-f]' * 32}"):  # Checkpoints that a crash cut short.
            partial.unlink()
        if not description.step:
            description.model = stepper.objective.model.config
            save_frozen(stepper.objective.model, description, run)
        self.board = SummaryWriter(str(run / "logs"), purge_step=description.step + 1)
        self.bar = progress_bar(f"Training {description.kind}", self.settings.steps, "step", done=description.step)
        self.recent: list[dict[str, float]] = []

    def record(self, losses: dict[str, float] | None, stopping: bool) -> None:
        description, objective = self.description, self.stepper.objective
        step, is_last = description.step, description.step == self.settings.steps
        description.model, description.validation = objective.model.config, {}
        self.recent += [losses] if losses else []
        self.bar.update()
        if self.recent and (step % _LOG_EVERY == 0 or is_last):
            means = {name: sum(one[name] for one in self.recent) / len(self.recent) for name in self.recent[0]}
            self.recent = []
            self.bar.set_postfix(means, refresh=False)
            for name, value in means.items():
                self.board.add_scalar(f"loss/{name}", value, step)
        is_best = (step % self.settings.validate_every == 0 or is_last) and self._validate()
        if step % self.settings.checkpoint_every == 0 or description.validation or is_last or stopping:
            moments = optimiser_state(self.stepper.optimisers, objective.helpers())
            save_checkpoint(objective.model, moments, description, self.run, is_best)

    def close(self) -> None:
        self.bar.close()
        self.board.close()

    def _validate(self) -> bool:
        """Whether these are the best weights so far."""
        description, objective = self.description, self.stepper.objective
        with evaluating(objective):
            if not (result := objective.validate()):
                return False
        (description.validation, picture), step = result, description.step
        log.info(f"Step {step}: " + ", ".join(f"{name} {value:.3f}" for name, value in description.validation.items()))
        write_whole(self.run / f"validation/{step:07}.json", json.dumps(description.validation).encode())
        for name, value in description.validation.items():
            self.board.add_scalar(f"validation/{name}", value, step)
        if picture is not None:
            write_whole(self.run / f"validation/{step:07}.png", encode(picture))
            self.board.add_image("validation", picture, step, dataformats="HWC")
        figure = description.validation[objective.best_by]
        is_best = description.best is None or figure > description.best
        description.best = figure if is_best else description.best
        return is_best


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    stop, signals = threading.Event(), (signal.SIGINT, signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    before = [signal.signal(number, lambda *_: stop.set()) for number in signals]
    try:
        yield stop
    finally:
        for number, handler in zip(signals, before, strict=True):
            signal.signal(number, handler)
