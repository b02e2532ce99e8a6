"""Training at full size beside the baseline, offline, on random weights.

python -m benchmarks.training [PAIRS_FOLDER]

Crops are 256, and 128 for the coarse step, so that a CPU can do it. PAIRS_FOLDER adds the loader.
benchmarks.gpu times the paper's own steps.
"""

import gc
import os
import sys
from pathlib import Path

import cv2
import torch
from msgspec.structs import replace

from fumo_priors import export_store, open_store, precompute
from fumo_train.data.loader import collate
from fumo_train.methods.fumo.refiner import new_refined_model
from fumo_train.methods.inputs import autocast
from fumo_train.methods.losses import Lpips, l1, sobel
from fumo_train.methods.registry import find_method
from fumo_train.training.loop import make_accelerator
from fumo_train.training.stepper import Stepper
from tests.helpers import method_on, read_lines, write_pairs
from tests.random_diffusion import coarse_model, save_random_alexnet, text_encoder

from . import baseline
from .harness import DEVICE, ON_GPU, compare, one_core, scratch, seconds

CROP = 256
REPEATS = {"repeats": 5, "warm_up": 1}


def report(label, theirs, ours):
    for precision, fast in ours.items():
        compare(f"{label} (float32 against {precision})", theirs["float32"], fast)


def time_their_steps(parameters, passes, clip, **repeats):
    """Seconds by precision. Each of `passes` gives a loss. On a GPU, the baseline is also timed with bfloat16."""
    optimiser = torch.optim.AdamW(parameters := [one for one in parameters if one.requires_grad], 1e-5)

    def step(precision):
        for loss in passes:
            with autocast(DEVICE, precision):
                value = loss() / len(passes)
            value.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        optimiser.zero_grad()

    precisions = ["float32", "bfloat16"] if ON_GPU else ["float32"]
    return {precision: seconds(lambda precision=precision: step(precision), **repeats) for precision in precisions}


def their_refiner_loss(refiner, lpips, stacked, target):
    result = refiner(stacked).float()
    return (0.5 * l1(result, target) + 0.25 * lpips(result, target) + 0.25 * sobel(result, target)).mean()


def time_our_steps(method, batch):
    times, loop = {}, method.loop
    for precision in ("float32", "auto"):
        gc.collect()
        method.loop = replace(loop, precision=precision)
        stepper = Stepper(method, make_accelerator())
        times[precision] = seconds(lambda stepper=stepper: stepper.step(1, iter([batch])), **REPEATS)
        del stepper
    return times


def paper_method(store, kind, crop):
    return method_on(store, kind, find_method(kind).presets["paper"], {"data": {"crop": crop}})


def one_batch(store, kind, crop):
    method = paper_method(store, kind, crop)
    batch = {name: value.to(DEVICE) for name, value in collate([method.example(0)]).items()}
    return method, batch, [batch[name].contiguous() for name in ("mixed", "target", "intensity")]


def coarse_step(model, store, prompt):
    method, batch, plain = one_batch(store, "coarse", CROP // 2)
    with baseline.Coarse(model) as theirs:
        slow = time_their_steps(model.parameters(), [lambda: theirs.loss(*plain, prompt())], True, **REPEATS)
    method.network = model
    report("Coarse step", slow, time_our_steps(method, batch))


def refine_step(model, store, prompt):
    method, batch, (mixed, target, prior) = one_batch(store, "refine", CROP)
    refiner, lpips = baseline.refiner().to(DEVICE), Lpips().to(DEVICE)
    with baseline.Coarse(model) as coarse:
        stacked = coarse.refiner_input(mixed, prior, prompt())
    passes = [lambda: their_refiner_loss(refiner, lpips, stacked, target)]
    slow = time_their_steps(refiner.parameters(), passes, False, **REPEATS)
    method.network = new_refined_model(model, method.settings)
    method.prepare(None)
    model.forward = lambda inputs: {"result": inputs["mixed"]}
    report("Refiner's step alone", slow, time_our_steps(method, batch))


def loader(pairs, folder, count=40):
    store = open_store(precompute(pairs, folder / "loader.zarr", model="brightness").store)
    rows = read_lines(export_store(store.path, folder / "loader").manifest) * (count // len(store))
    files = [(row["conditioning_image"], row["image"], row["prior"]) for row in rows]
    crops = method_on(store.path, "coarse", find_method("coarse").presets["paper"]).example
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    with one_core():
        slow = seconds(lambda: [len(baseline.load_example(*one, 768)) for one in files], 2) / len(files)
        fast = seconds(lambda: [len(collate([crops(index)])) for index in range(count)], 2) / count
    compare("Loader, an example on one core", slow, fast)
    torch.set_num_threads(threads)


def random_setting(folder, crop, full_size=True):
    """A store's path, a coarse model, and the baseline's way to get its prompt."""
    os.environ["TORCH_HOME"] = str(folder)
    save_random_alexnet(folder)
    pairs = write_pairs(folder / "pairs", 3, height=2 * crop, width=3 * crop)
    store = precompute(pairs, folder / "s.zarr", model="brightness", size=crop).store
    with torch.device(DEVICE):
        model, text = coarse_model(full_size), text_encoder(full_size).requires_grad_(False)
    return store, model.to(DEVICE), lambda: text(torch.zeros(1, 77, dtype=torch.long, device=DEVICE))[0]


if __name__ == "__main__":
    with scratch() as folder:
        if sys.argv[1:]:
            loader(Path(sys.argv[1]), folder)
        store, model, prompt = random_setting(folder, CROP)
        coarse_step(model, store, prompt)
        refine_step(model, store, prompt)
