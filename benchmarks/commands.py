"""Every command and its Python function, on small and large pairs: python -m benchmarks.commands

The command's time includes its start-up. The function's is that of a call with everything imported.
"""

import contextlib

from fumo_priors import (
    compare_stores,
    curate_store,
    export_store,
    inspect_store,
    make_manifest,
    precompute,
    prune_store,
)
from fumo_train import evaluate, remove, synthesize, train
from tests.helpers import photo, save, with_glare, write_toml

from .harness import command, scratch, seconds

INPUTS = {"warm-up": (2, (240, 320)), "4 pairs of 0.3 megapixels": (4, (480, 640)), "4 of 12": (4, (3000, 4000))}
TRAIN = "--priors s.zarr --preset small --steps 20"
SMALL = {"preset": "small", "steps": 20}
# Each runs in a folder of its own beside `pairs`, and may use what the earlier ones wrote there.
STEPS = {
    "manifest ../pairs -o m.jsonl --holdout 0.3": lambda: make_manifest("../pairs", "m.jsonl", holdout=0.3),
    "synth ../pairs -o synth --count 50": lambda: synthesize("../pairs", "synth", 50),
    "precompute ../pairs -o s.zarr --model light": lambda: precompute("../pairs", "s.zarr", model="light"),
    "precompute ../pairs -o s.zarr": lambda: precompute("../pairs", "s.zarr"),
    "inspect s.zarr": lambda: inspect_store("s.zarr"),
    "inspect s.zarr --verify": lambda: inspect_store("s.zarr", verify=True),
    "inspect s.zarr --html r.html --png r.png": lambda: inspect_store("s.zarr", html="r.html", png="r.png"),
    "curate s.zarr -o good.jsonl": lambda: curate_store("s.zarr", "good.jsonl"),
    "compare s.zarr --maps ../maps.toml": lambda: compare_stores("s.zarr", maps=["../maps.toml"]),
    "precompute ../pairs -o s.zarr --config ../maps.toml": lambda: precompute(
        "../pairs", "s.zarr", config="../maps.toml"
    ),
    "prune s.zarr": lambda: prune_store("s.zarr"),
    "remove ../pairs --model light -o png": lambda: remove("../pairs", "light", "png"),
    "remove ../pairs --model light -o jpeg --format jpeg": lambda: remove("../pairs", "light", "jpeg", format="jpeg"),
    "export s.zarr -o export": lambda: export_store("s.zarr", "export"),
    f"train coarse -o coarse {TRAIN}": lambda: train("coarse", "s.zarr", "coarse", **SMALL),
    f"train refine -o refine --coarse coarse {TRAIN}": lambda: train(
        "refine", "s.zarr", "refine", coarse="coarse", **SMALL
    ),
    f"train ragnet -o ragnet {TRAIN}": lambda: train("ragnet", "s.zarr", "ragnet", **SMALL),
    "remove ../pairs --model refine -o clean": lambda: remove("../pairs", "refine", "clean"),
    "remove ../pairs --model ragnet -o rag": lambda: remove("../pairs", "ragnet", "rag"),
    "evaluate clean --truth ../pairs": lambda: evaluate("clean", "../pairs"),
}


def main(folder, label, count, shape):
    for seed in range(count):
        target = photo(seed, *shape)
        save(folder / f"pairs/transmission_layer/{seed}.jpg", target, quality=92)
        save(folder / f"pairs/blended/{seed}.jpg", with_glare(target, seed), quality=92)
    write_toml(folder / "maps.toml", {"maps": {"radius_in_patches": 1.0}})
    for name in ("command", "function"):
        (folder / name).mkdir()
    for line, function in STEPS.items():
        with contextlib.chdir(folder / "function"):
            called = seconds(function)
        if label != "warm-up":
            with contextlib.chdir(folder / "command"):
                print(f"{label}: fumo {line}: {command(*line.split())[0]:.1f} s; function {called:.2f} s", flush=True)


if __name__ == "__main__":
    for label, (count, shape) in INPUTS.items():
        with scratch() as folder:
            main(folder, label, count, shape)
