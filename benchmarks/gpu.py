"""The paper's training steps in every way that they can run, offline and on random weights.

python -m benchmarks.gpu [--tiny] [coarse] [refine]

A step has four examples at 768. The baseline accumulates them one by one, as the authors' script does on one GPU.
It needs about 80 GB of GPU memory; a way that does not fit is reported as such. --tiny runs the same code on the
smallest models, which a CPU can do. benchmarks.scoring and benchmarks.removal also use a GPU where there is one.
"""

import argparse
import gc
import itertools
import sys
from typing import NamedTuple

import torch
from msgspec.structs import replace

from fumo_priors.runtime.devices import where
from fumo_train.data.loader import collate
from fumo_train.methods.fumo.refiner import new_refined_model
from fumo_train.training.loop import make_accelerator
from fumo_train.training.stepper import Stepper

from . import baseline
from .harness import DEVICE, ON_GPU, scratch, seconds
from .training import paper_method, random_setting, their_refiner_loss, time_their_steps

EXAMPLES = 4


class Way(NamedTuple):
    batch: int
    channels_last: bool = True
    gradient_checkpointing: bool = False
    compile: bool = False

    def __str__(self):
        return ", ".join([f"batch {self.batch}", *(name for name in self._fields[1:] if getattr(self, name))])


WAYS = [
    Way(4, compile=True),
    Way(4),
    Way(2),
    Way(1),
    Way(4, channels_last=False),
    Way(1, channels_last=False),
    Way(4, gradient_checkpointing=True),
    Way(1, gradient_checkpointing=True),
]


def batches_of(method, size):
    examples = [method.example(index) for index in range(EXAMPLES)]
    batches = [collate(examples[start : start + size]) for start in range(0, EXAMPLES, size)]
    return [{name: value.to(DEVICE) for name, value in batch.items()} for batch in batches]


def time_ours(method, way, repeats):
    """The seconds of the first step and of the fastest later one, and the peak GiB."""
    settings = {name: getattr(way, name) for name in ("batch", "gradient_checkpointing", "compile")}
    method.loop = replace(method.loop, accumulation=EXAMPLES // way.batch, **settings)
    method.channels_last = way.channels_last
    method.to(memory_format=torch.contiguous_format)
    stepper, passes = Stepper(method, make_accelerator()), itertools.cycle(batches_of(method, way.batch))
    try:
        first = seconds(lambda: stepper.step(1, passes))
        if ON_GPU:  # After cuDNN's trials, which take what memory there is.
            torch.cuda.reset_peak_memory_stats()
        assert stepper.step(1, passes), "the loss is not finite"
        later = seconds(lambda: stepper.step(1, passes), repeats)
        return first, later, torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else 0
    finally:
        vars(method).pop("objective", None)
        method.zero_grad()


def time_theirs(kind, method, model, prompt, repeats):
    refiner = baseline.refiner().to(DEVICE) if kind == "refine" else None
    examples = [[one[name].contiguous() for name in ("mixed", "target", "intensity")] for one in batches_of(method, 1)]

    def loss(mixed, target, prior):
        if not refiner:
            return coarse.loss(mixed, target, prior, prompt())
        return their_refiner_loss(refiner, method.lpips, coarse.refiner_input(mixed, prior, prompt()), target)

    with baseline.Coarse(model) as coarse:
        passes = [lambda one=one: loss(*one) for one in examples]
        return time_their_steps((refiner or model).parameters(), passes, not refiner, repeats=repeats, warm_up=1)


def main(folder, kind, tiny):
    crop, repeats = (32, 1) if tiny else (768, 3)
    store, model, prompt = random_setting(folder, crop, full_size=not tiny)
    method = paper_method(store, kind, crop)
    if tiny and kind == "refine":
        method.settings = replace(method.settings, width=4, encoder_blocks=(1,), decoder_blocks=(1,))
    method.network = new_refined_model(model, method.settings) if kind == "refine" else model
    method.prepare(None)

    times = {}
    for way in WAYS:  # Checkpointing comes last, as it stays on.
        gc.collect()
        try:
            first, times[way], peak = time_ours(method, way, repeats)
            print(f"{kind}, {way}: {times[way]:.3f} s, {peak:.1f} GiB; the first step took {first:.0f} s", flush=True)
        except torch.OutOfMemoryError:
            print(f"{kind}, {way}: does not fit", flush=True)
    for network in (model.unet, model.control):
        network.disable_gradient_checkpointing()
    eager = min(time for way, time in times.items() if not way.compile)
    for precision, slow in time_theirs(kind, method, model, prompt, repeats).items():
        ratios = f"{slow / eager:.2f}× the best eager way, {slow / min(times.values()):.2f}× the best of all"
        print(f"{kind}, baseline in {precision}: {slow:.3f} s, {ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("kinds", nargs="*", default=["coarse", "refine"])
    options = parser.parse_args()
    if not (ON_GPU or options.tiny):
        sys.exit("No GPU is visible. Give --tiny to try this on a CPU.")
    print(f"Steps {where(DEVICE)}, with torch {torch.__version__}.", flush=True)
    for kind in options.kinds:
        with scratch() as folder:
            main(folder, kind, options.tiny)
