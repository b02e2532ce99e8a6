"""A user's own method, as examples/own_method.py shows it."""

import json
import os
import shutil
import signal

import pytest
import torch
from helpers import REPOSITORY, before_step, fumo, launch_two, write_pairs, write_toml
from safetensors.torch import load_file

from fumo_priors import FumoError
from fumo_train import PriorDataset, Remover, evaluate, inspect_runs, remove, train
from fumo_train.methods import registry

EXAMPLE = REPOSITORY / "examples/own_method.py"
SHORT = {"train": {"steps": 6, "batch": 2, "precision": "float32"}, "data": {"crop": 32}}
# What ordinary research code does: dropout, tied, unused and averaged weights, `view`, extra outputs, a file beside it.
AWKWARD = """
import copy, random, numpy, torch
from torch import nn
from fumo_train import Method, register
from beside import WIDTH

SEEN = []

class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(3))
        self.tied.weight, self.dropout, self.config = self.first.weight, nn.Dropout(0.5), object()
        self.average, self.fixed = (copy.deepcopy(self.first).requires_grad_(False) for _ in range(2))

    def forward(self, inputs):
        mixed = inputs["mixed"].view(len(inputs["mixed"]), -1).view_as(inputs["mixed"])
        return {"result": mixed + self.tied(self.dropout(self.first(mixed))), "code": mixed.mean((2, 3))}

@register
class Awkward(Method):
    name, reads = "awkward", ("intensity",)

    def build(self):
        return Network()

    def losses(self, outputs, batch):
        SEEN.append(batch)
        error = (outputs["result"] - batch["target"]).square().mean()
        return {"error": error * (1 + random.random() + numpy.random.rand()), "off": 0.0}

    def reached(self, step):
        if step < 3:
            self.network.average.bias.data.fill_(step)
        return {}
"""


@pytest.fixture(autouse=True)
def _forget_plugins(monkeypatch):
    registry.find_method("coarse")
    monkeypatch.setattr(registry, "_METHODS", dict(registry._METHODS))


@pytest.fixture
def awkward(tmp_path):
    (tmp_path / "beside.py").write_text("WIDTH = 3")
    (tmp_path / "awkward.py").write_text(AWKWARD)
    return tmp_path / "awkward.py"


def test_the_example_is_short_and_is_what_the_docs_show():
    text = EXAMPLE.read_text()
    assert len(text.splitlines()) < 60
    assert text.partition("\n\n")[2] in (REPOSITORY / "docs/extending.md").read_text()


def test_the_example_learns_removes_and_is_scored(tmp_path, precompute, pairs_store):
    held = precompute(pairs := write_pairs(tmp_path / "held", 2, first=40), tmp_path / "held.zarr", size=48).store
    figures = train("example", pairs_store, tmp_path / "run", plugin=EXAMPLE, steps=150, validate=held).validation
    assert figures["psnr"] > figures["input_psnr"] + 1
    fumo("remove", pairs, "--model", tmp_path / "run", "-o", tmp_path / "out", "--plugin", EXAMPLE, "--compare")
    assert evaluate(tmp_path / "out", pairs)["psnr"] == pytest.approx(figures["psnr"], abs=0.5)


@pytest.mark.parametrize("name", ["example", "awkward"])
def test_it_resumes_exactly(tmp_path, pairs_store, awkward, monkeypatch, name):
    options = {"plugin": awkward if name == "awkward" else EXAMPLE, "config": SHORT}
    options |= {"validate": pairs_store, "allow_overlap": True}
    train(name, pairs_store, tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        before_step(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert train(name, pairs_store, tmp_path / "parts", **options).step == 3
    train(name, pairs_store, tmp_path / "parts", **options)
    for file in ("latest.safetensors", "optimiser-6.safetensors"):
        whole, parts = (load_file(tmp_path / run / file) for run in ("whole", "parts"))
        torch.testing.assert_close(whole, parts, rtol=0, atol=0)
    assert remove(pairs_store.parent / "pairs", tmp_path / "whole", tmp_path / "out", compare=True).made == 8


def test_frozen_weights_that_the_method_changes_are_saved(tmp_path, pairs_store, awkward):
    train("awkward", pairs_store, tmp_path / "run", plugin=awkward, config=SHORT)
    assert Remover(tmp_path / "run", plugin=awkward).method.network.average.bias.tolist() == [2, 2, 2]
    assert "fixed.bias" not in load_file(tmp_path / "run/latest.safetensors")


def test_a_part_that_is_thawed_too_late_to_learn_is_refused(tmp_path, pairs_store, awkward):
    awkward.write_text(AWKWARD.replace("SEEN.append(batch)", "self.network.fixed.requires_grad_()"))
    with pytest.raises(FumoError, match=r"fixed\.weight was frozen"):
        train("awkward", pairs_store, tmp_path / "run", plugin=awkward, config=SHORT)


def test_a_crash_in_validation_loses_no_training(tmp_path, pairs_store, precompute):
    held = precompute(write_pairs(tmp_path / "held", 1, first=40, width=175), tmp_path / "held.zarr", size=48).store
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("multiple = 4", "pass"))
    with pytest.raises(RuntimeError, match="lack a `multiple`"):
        train("example", pairs_store, tmp_path / "run", plugin=tmp_path / "mine.py", config=SHORT, validate=held)
    assert inspect_runs(tmp_path / "run")[0]["step"] == 6


def test_a_preset_that_disagrees_with_the_weights_of_init_is_refused(tmp_path, pairs_store):
    presets = '    presets = {"small": {}, "big": {"example": {"width": 32}}}\n    reads ='
    (plugin := tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("    reads =", presets))
    train("example", pairs_store, tmp_path / "run", plugin=plugin, config=SHORT)
    with pytest.raises(FumoError, match="`width` is 32 in the big preset, and 24 in"):
        train("example", pairs_store, tmp_path / "new", plugin=plugin, init=tmp_path / "run", preset="big")


def test_it_trains_on_two_processes(tmp_path, pairs_store, awkward):
    config = write_toml(tmp_path / "c.toml", SHORT)
    launch_two(
        "train", "awkward", "--plugin", awkward, "--priors", pairs_store, "-o", tmp_path / "run", "--config", config
    )
    assert inspect_runs(tmp_path / "run")[0]["examples_per_step"] == 4


def test_the_encoder_gets_its_lower_rate(tmp_path, pairs_store, monkeypatch):
    rates = []
    before_step(monkeypatch, 2, lambda stepper: rates.extend(one["lr"] for one in stepper.optimisers[0].param_groups))
    train("example", pairs_store, tmp_path, plugin=EXAMPLE, config=SHORT | {"example": {"encoder_rate": 0.25}})
    assert rates == pytest.approx([2.5e-4, 1e-3])


def test_the_dataset_draws_the_very_examples_that_a_method_gets(tmp_path, pairs_store, awkward):
    train("awkward", pairs_store, tmp_path / "run", plugin=awkward, seed=3, config=SHORT | {"data": {"hue": 0.1}})
    seen = registry.find_method("awkward").losses.__globals__["SEEN"]
    for name, tensor in PriorDataset(pairs_store, seed=3, hue=0.1).drawn(5).items():
        assert torch.equal(tensor, seen[2][name][1].cpu())


def test_a_run_never_runs_code_that_was_not_named_or_installed(tmp_path, pairs_store):
    plugin = shutil.copy(EXAMPLE, tmp_path / "example.py")
    train("example", pairs_store, run := tmp_path / "run", plugin=plugin, config=SHORT)
    for place in (plugin, run / "example.py"):
        place.write_text("raise SystemExit('it ran')")
    command = ("remove", pairs_store.parent / "pairs/blended/0.png", "--model", run, "-o", tmp_path / "out")
    assert "--plugin FILE.py" in fumo(*command, status=2, cwd=tmp_path).stderr
    assert json.loads(fumo("inspect", run, "--json").stdout)[0]["settings"]["example"]["width"] == 24

    (info := tmp_path / "site/mine-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fumo.methods]\nexample = mine:Example\nother = missing\n")
    shutil.copy(EXAMPLE, tmp_path / "site/mine.py")
    fumo(*command, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name = "example"', 'name = "ragnet"', "one of fumo's own"),
        ("@register", "", "no class marked with @register"),
        ('"residual", "reflection")', '"depth")', "no extra map named 'depth'"),
        ('"residual", "reflection")', '"target")', "not 'target'"),
        (', {"params": decoder}', "", "decoder.weight is in none"),
        ('{"params": decoder}', '{"params": [*decoder, nn.Parameter(torch.ones(1))]}', "no checkpoint would hold"),
        ("width: int = 24", "width: torch.dtype = 24", "only what TOML can hold"),
        ('("intensity", "residual", "reflection")', '("intensity")', "a tuple of .* not 'intensity'"),
        ("        return {\n", "        return layer_error\n        {\n", "losses by name"),
    ],
)
def test_mistakes_in_a_method_are_named(tmp_path, pairs_store, old, new, message):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(FumoError, match=message):
        train("example", pairs_store, tmp_path / "run", plugin=tmp_path / "mine.py", config=SHORT)


def test_weights_that_no_longer_fit_an_edited_method_are_named(tmp_path, pairs_store):
    train("example", pairs_store, tmp_path / "run", plugin=EXAMPLE, config=SHORT)
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace("block(7,", "block(8,"))
    with pytest.raises(FumoError, match=r"encoder\.0\.0\.weight is \(24, 7, 3, 3\) in the weights"):
        Remover(tmp_path / "run", plugin=tmp_path / "mine.py")(pairs_store.parent / "pairs/blended/0.png")
