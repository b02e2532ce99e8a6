"""The one training loop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from fumo_priors import FumoError
from fumo_priors.interface import log
from fumo_priors.interface.models import best_device

from ..data.loader import batches
from ..methods.base import Method
from ..runs.checkpoint import load_optimisers, optimiser_file
from ..runs.description import Description
from .memory import most_examples
from .recorder import Recorder
from .stepper import Stepper

_MOST_SKIPPED = {3: 2, 100: 10}  # Among this many latest steps, this many may be skipped.


def make_accelerator() -> Accelerator:
    """Follows `accelerate launch` or `torchrun`. Precision is ours to set, as it is at inference."""
    sharing = DistributedDataParallelKwargs(gradient_as_bucket_view=True, broadcast_buffers=False)
    # The others wait while the first process downloads, validates or saves.
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=3))
    return Accelerator(cpu=best_device().type == "cpu", mixed_precision="no", kwargs_handlers=[sharing, patience])


def run_loop(method: Method, description: Description, run: Path, accelerator: Accelerator) -> None:
    """Train from `description.step` to the last step, or until Ctrl-C or SIGTERM. Updates `description`."""
    settings, first = method.loop, description.step + 1
    stepper = Stepper(method, accelerator, most_examples(method.memory, description.preset, method.data.crop))
    if description.step:
        load_optimisers(stepper.optimisers, method.discriminator, optimiser_file(run, description.step))
    # Pass n of the whole run takes the n-th block of examples, however the blocks are shared out.
    starts = range((first - 1) * settings.accumulation, settings.steps * settings.accumulation)
    blocks = (start * accelerator.num_processes + accelerator.process_index for start in starts)
    indices = (range(block * settings.batch, (block + 1) * settings.batch) for block in blocks)

    with ExitStack() as stack:
        stop = stack.enter_context(_stop_requests())
        passes = stack.enter_context(
            closing(batches(method.example, indices, settings.loader_threads, accelerator.device))
        )
        recorder = (
            stack.enter_context(closing(Recorder(stepper, description, run))) if accelerator.is_main_process else None
        )
        for step in range(first, settings.steps + 1):
            if (losses := stepper.step(step, passes)) is None:
                _count_as_skipped(step, description, run)
            description.step = step
            stopping = bool(accelerator.reduce(torch.tensor(float(stop.is_set()), device=accelerator.device), "sum"))
            if recorder:
                recorder.record(losses, stopping)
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
