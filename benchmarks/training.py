"""Training at full size beside the baseline, offline, on random weights.

python -m benchmarks.training [PAIRS_FOLDER]

Crops are 768 on a GPU. On a CPU they are 256, and 128 for the coarse step. PAIRS_FOLDER adds the loader.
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
from fumo_train.inference.restore import autocast
from fumo_train.methods.fumo.refiner import new_refined_model
from fumo_train.methods.inputs import model_inputs
from fumo_train.methods.losses import Lpips, l1, sobel
from fumo_train.methods.registry import find_method
from fumo_train.training.loop import make_accelerator
from fumo_train.training.stepper import Stepper
from tests.helpers import method_on, read_lines, write_pairs
from tests.random_diffusion import full_size_model, save_random_alexnet, text_encoder

from . import baseline
from .harness import DEVICE, ON_GPU, compare, one_core, scratch, seconds

CROP = 768 if ON_GPU else 256
REPEATS = {"repeats": 5, "warm_up": 2} if ON_GPU else {"repeats": 2, "warm_up": 1}
# The baseline with bfloat16 switched on is a row of its own, on a GPU.
THEIR_PRECISIONS = ["float32", "bfloat16"] if ON_GPU else ["float32"]
OUR_PRECISIONS = ["auto"] if ON_GPU else ["float32", "auto"]


def report(label, theirs, ours):
    for their_precision, slow in theirs.items():
        for our_precision, fast in ours.items():
            compare(f"{label} ({their_precision} against {our_precision})", slow, fast)


def time_their_steps(parameters, loss, clip):
    optimiser = torch.optim.AdamW(parameters := [one for one in parameters if one.requires_grad], 1e-5)

    def step(precision):
        with autocast(DEVICE, precision):
            value = loss()
        value.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimiser.step()
        optimiser.zero_grad()

    return {
        precision: seconds(lambda precision=precision: step(precision), **REPEATS) for precision in THEIR_PRECISIONS
    }


def time_our_steps(method, batch, **changes):
    times, loop = {}, method.loop
    for precision in OUR_PRECISIONS:
        gc.collect()
        method.loop = replace(loop, precision=precision, **changes)
        stepper = Stepper(method, make_accelerator())
        times[precision] = seconds(lambda stepper=stepper: stepper.step(1, iter([batch])), **REPEATS)
        del stepper
    return times


def one_batch(store, kind, crop):
    method = method_on(store.path, kind, find_method(kind).presets["paper"], {"data": {"crop": crop}})
    batch = {name: value.to(DEVICE) for name, value in collate([method.example(0)]).items()}
    return method, batch, [batch[name].contiguous() for name in ("mixed", "target", "intensity")]


def coarse_step(model, store, prompt):
    objective, batch, plain = one_batch(store, "coarse", CROP if ON_GPU else 128)
    with baseline.Coarse(model.to(DEVICE)) as theirs:
        slow = time_their_steps(model.parameters(), lambda: theirs.loss(*plain, prompt()), clip=True)
    objective.network = model
    report("Coarse step", slow, time_our_steps(objective, batch))
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        elapsed = time_our_steps(objective, batch, gradient_checkpointing=True)["auto"]
        print(f"  with gradient checkpointing: {elapsed:.3f} s, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def refine_step(model, store, prompt):
    objective, batch, (mixed, target, prior) = one_batch(store, "refine", CROP)
    refiner, lpips = baseline.refiner().to(DEVICE), Lpips().to(DEVICE)

    def their_loss(stacked):
        result = refiner(stacked).float()
        return (0.5 * l1(result, target) + 0.25 * lpips(result, target) + 0.25 * sobel(result, target)).mean()

    def stack():
        return coarse.refiner_input(mixed, prior, prompt())

    with baseline.Coarse(model) as coarse:
        stacked = stack()
        slow_alone = time_their_steps(refiner.parameters(), lambda: their_loss(stacked), clip=False)
        slow = time_their_steps(refiner.parameters(), lambda: their_loss(stack()), clip=False) if ON_GPU else {}
    objective.network = new_refined_model(model, objective.settings)
    objective.prepare(None)
    if ON_GPU:
        report("Refine step, with the frozen stage", slow, time_our_steps(objective, batch))
    first_stage = {"result": model_inputs(batch)["mixed"]}
    model.forward = lambda inputs: first_stage
    report("Refiner's step alone", slow_alone, time_our_steps(objective, batch))
    del model.forward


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


def main(folder):
    os.environ["TORCH_HOME"] = str(folder)
    save_random_alexnet(folder)
    pairs = write_pairs(folder / "pairs", 3, height=2 * CROP, width=3 * CROP)
    store = open_store(precompute(pairs, folder / "s.zarr", model="brightness", size=CROP).store)
    with torch.device(DEVICE):
        model, text = full_size_model(), text_encoder(full_size=True).requires_grad_(False)

    def prompt():
        return text(torch.zeros(1, 77, dtype=torch.long, device=DEVICE))[0]

    coarse_step(model, store, prompt)
    model.unet.disable_gradient_checkpointing()
    refine_step(model, store, prompt)


if __name__ == "__main__":
    with scratch() as folder:
        if sys.argv[1:]:
            loader(Path(sys.argv[1]), folder)
        main(folder)
