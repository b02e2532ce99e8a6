"""The light scorer's quality and rate: python -m benchmarks.light REAL_PAIRS_FOLDER"""

import sys
from pathlib import Path

from fumo_priors import inspect_store, precompute
from fumo_priors.priors.evidence import Evidence
from fumo_priors.scorers.registry import identify, load_scorer
from fumo_priors.settings import Settings, combine
from tests.helpers import photo, save

from .harness import command, scratch, seconds

MEGAPIXEL = (816, 1226)


def quality(pairs, folder):
    mixed = inspect_store(precompute(pairs, folder / "pairs.zarr", model="light").store)
    clean = inspect_store(precompute(pairs / "transmission_layer", folder / "clean.zarr", model="light").store)
    print(f"Agreement: {mixed['agreement']}")
    print(f"Mean intensity: {mixed['scores']['mean_intensity']} mixed, {clean['scores']['mean_intensity']} clean")


def rate(folder, count=150):
    for seed in range(count):
        save(folder / f"photos/{seed}.jpg", photo(seed, *MEGAPIXEL), quality=92)
    stores = (folder / f"rate-{number}.zarr" for number in range(5))
    ours = min(command("precompute", folder / "photos", "-o", one, "--model", "light")[0] for one in stores) / count
    print(f"light: {1 / ours:.1f} photos a second, for the whole command with its start-up and maps")

    settings = combine(Settings, {"scorer": {"model": "HuggingFaceTB/SmolVLM-256M-Instruct"}})
    scorer = load_scorer(identify(settings.scorer, None, served=False), settings, folder)
    theirs = seconds(lambda: scorer.fill(photo(0, *MEGAPIXEL), Evidence.blank(MEGAPIXEL, settings.scorer)))
    scorer.close()
    print(f"SmolVLM-256M: {theirs:.1f} s a photo for scoring alone; light is {theirs / ours:.0f}× as fast")


if __name__ == "__main__":
    with scratch() as folder:
        quality(Path(sys.argv[1]), folder)
        rate(folder)
        print(f"fumo demo: {command('demo', '-o', folder / 'demo')[0]:.0f} s")
