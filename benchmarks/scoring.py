"""Scoring beside the baseline, offline, on random weights: python -m benchmarks.scoring

On a GPU the model has the shape of Qwen2.5-VL-7B; on a CPU, 40M parameters. Loading it is not timed.
"""

import gc
import os
import tomllib
from importlib.util import find_spec

import numpy as np
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from fumo_priors.jobs.scoring import Unscored, score
from fumo_priors.priors.evidence import Evidence
from fumo_priors.priors.patches import expected_scores
from fumo_priors.runtime.weights import weights_hash
from fumo_priors.scorers.registry import identify, load_scorer
from fumo_priors.settings import Settings, combine
from fumo_priors.store.arrays import read_evidence
from tests import vllm_on_cpu
from tests.helpers import photo, save
from tests.random_qwen import save_random_qwen, shape

from . import baseline
from .harness import DEVICE, ON_GPU, compare, scratch, seconds

SEVEN_B = shape((3584, 18944, 28, 28, 4), (1280, 3420, 32, 16), [16, 24, 24])
SEVEN_B["text"]["vocab_size"] = 152_064
SMALL = shape((512, 2048, 8, 4, 1), (320, 856, 6, 4), [16, 24, 24])
SHAPES = [(480, 640), (768, 1024), (1080, 1920), (2000, 3000)] if ON_GPU else [(300, 450), (480, 640), (768, 1024)]
BOX_TOKENS = 48  # Random weights never stop by themselves; this is about two boxes.


def main(folder):
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    save_random_qwen(folder / "model", SEVEN_B if ON_GPU else SMALL, 0.02, DEVICE, dtype)
    # The baseline takes each size once. We take several photos of each, as batching across photos is the point.
    copies, photos = 16 if ON_GPU else 3, []
    for seed, size in enumerate(SHAPES * copies):
        file = save(folder / f"{seed}.png", photo(seed, *size), compress_level=1)
        photos.append(Unscored(weights_hash(file), str(file), size, None))

    model = AutoModelForImageTextToText.from_pretrained(folder / "model", dtype=dtype).to(DEVICE)
    processor, expected = AutoProcessor.from_pretrained(folder / "model"), {}

    def theirs(some):
        expected.update({one.hash: baseline.score(one.path, model, processor, BOX_TOKENS) for one in some})

    theirs(photos[:1])
    slow = seconds(lambda: theirs(photos[: len(SHAPES)])) / len(SHAPES)
    model = None
    gc.collect()
    torch.cuda.empty_cache()

    engine = {}
    if not ON_GPU:
        os.environ.update(vllm_on_cpu.ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING="0")
        engine = tomllib.loads(vllm_on_cpu.ENGINE_CONFIG.read_text())
    for backend in ["transformers", "vllm"][: 2 if find_spec("vllm") else 1]:
        ours = {
            "scorer": {"model": str(folder / "model"), "box_max_tokens": BOX_TOKENS},
            "run": {"backend": backend, "engines": 1},
        }
        fast, found = time_backend(combine(Settings, engine, ours), photos, folder)
        compare(f"Scoring a photo, {backend}", slow, fast / len(photos))
        gap = max(
            np.abs(expected_scores(read_evidence(found[key]).logits, 1).ravel() - expected[key]).max()
            for key in expected
        )
        print(f"  the largest difference from the baseline's scores is {gap:.1e}")


def time_backend(settings, photos, folder):
    scorer, found = load_scorer(identify(settings.scorer, None, served=False), settings, folder), {}
    scorer.fill(photo(0), Evidence.blank(photo(0).shape[:2], settings.scorer))

    def run():
        for outcomes in score(lambda: iter(photos), lambda: scorer, folder, "bench", settings):
            found.update(outcomes)

    return seconds(run), found


if __name__ == "__main__":
    with scratch() as folder:
        main(folder)
