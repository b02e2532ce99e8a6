"""The first steps' losses of every method. A change that moves them changes what users' runs learn.

After a change that is meant to, record them anew: FUMO_RECORD_GOLDEN=1 pytest -k golden
"""

import json
import os
from pathlib import Path

import pytest
import torch
from random_diffusion import save_random_alexnet, save_random_vgg, save_tiny_pipeline
from transformers import Dinov2Config, Dinov2Model

from fumo_train import train
from fumo_train.training.stepper import Stepper

GOLDEN = Path(__file__).with_name("golden_losses.json")
EXACT = {"train": {"precision": "float32", "steps": 4}}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    save_tiny_pipeline((folder := tmp_path_factory.mktemp("weights")) / "base")
    torch.manual_seed(0)
    save_random_alexnet(folder)
    save_random_vgg(folder / "vgg.pth")
    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=56)
    Dinov2Model(config).save_pretrained(folder / "backbone")
    return folder


@pytest.mark.parametrize(
    "case",
    [
        "coarse small",
        "coarse paper",
        "refine small",
        "refine paper",
        "ragnet small",
        "ragnet paper",
        "scorer small",
        "remover small",
        "fine-decoder paper",
    ],
)
def test_the_losses_are_the_recorded_ones(case, tmp_path, train_tiny, pairs_store, precompute, weights, monkeypatch):
    kind, preset = case.split()
    options = {"preset": preset, "allow_light": True, "config": EXACT}
    base = {"base": weights / "base"} if preset == "paper" else {}
    monkeypatch.setenv("TORCH_HOME", str(weights))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    if kind in ("refine", "fine-decoder"):
        options["coarse"] = train_tiny("coarse", tmp_path / "coarse", **options, **base).run
    if case == "ragnet paper":
        options["config"] = EXACT | {"ragnet": {"vgg": str(weights / "vgg.pth")}, "data": {"short_sides": [32, 64]}}
    if case == "ragnet small":  # Large enough for its cells.
        options["priors"] = precompute(pairs_store.parent / "pairs", tmp_path / "s.zarr", size=128).store
        options["config"] = EXACT | {"data": {"crop": 128}}

    losses, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *arguments: losses.append(step(*arguments)) or losses[-1])
    if kind == "scorer":
        head = {"backbone": str(weights / "backbone"), "layers": [1, 2], "tokens": 48, "width": 16}
        train(kind, pairs_store, tmp_path / "run", config=EXACT | {"scorer": head})
    elif kind == "remover":
        own = {"remover": {"backbone": str(weights / "backbone"), "layers": [1, 2]}, "data": {"crop": 32}}
        train(kind, None, tmp_path / "run", clean=pairs_store.parent / "pairs/transmission_layer", config=EXACT | own)
    else:
        train_tiny(kind, tmp_path / "run", **options, **(base if kind == "coarse" else {}))

    golden = json.loads(GOLDEN.read_text())
    if os.environ.get("FUMO_RECORD_GOLDEN"):
        golden[case] = [{name: float(f"{value:.7g}") for name, value in one.items()} for one in losses]
        GOLDEN.write_text(json.dumps(golden, indent=1) + "\n")
    assert len(losses) == 4 and losses == [pytest.approx(one, rel=1e-3, abs=1e-6) for one in golden[case]]
