import json

import pytest
import torch
from helpers import fumo, write_pairs
from safetensors.torch import load_file

from fumo_priors import FumoError
from fumo_train import inspect_runs, train
from fumo_train.runs.checkpoint import load_method

BARELY = {"train": {"learning_rate": 1e-9, "steps": 2, "batch": 1}}


@pytest.fixture(scope="module")
def other_store(precompute, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    return precompute(write_pairs(folder / "pairs", 3, first=20), folder / "other.zarr", size=64).store


def weights(run):
    return load_method(run / "latest.safetensors").network.state_dict()


@pytest.mark.parametrize("kind", ["coarse", "refine", "ragnet"])
def test_it_starts_from_the_weights_with_new_stores_and_a_fresh_optimiser(tmp_path, runs, other_store, kind):
    assert train(kind, other_store, tmp_path, init=runs / kind, config=BARELY).step == 2
    torch.testing.assert_close(weights(tmp_path), weights(runs / kind), atol=1e-6, rtol=0)
    assert load_file(tmp_path / "optimiser-2.safetensors")["0/0/step"] == 2
    (summary,) = inspect_runs(tmp_path)
    assert (summary["init"]["name"], summary["init"]["step"], summary["stores"][0]["name"]) == (kind, 6, "other.zarr")
    assert train(kind, other_store, tmp_path, init=runs / kind, steps=3).step == 3
    assert train(kind, other_store, tmp_path, steps=4).step == 4


def test_a_refiner_can_move_onto_another_first_stage(tmp_path, runs, other_store):
    train(
        "coarse", other_store, tmp_path / "coarse", init=runs / "coarse", steps=2, config={"coarse": {"gate": "none"}}
    )
    train("refine", other_store, tmp_path / "refine", init=runs / "refine", coarse=tmp_path / "coarse", config=BARELY)
    network = load_method(tmp_path / "refine/latest.safetensors").network
    torch.testing.assert_close(network.coarse.state_dict(), weights(tmp_path / "coarse"), atol=0, rtol=0)
    assert network.coarse.config.gate == "none"


@pytest.mark.parametrize(
    ("kind", "init", "config", "message"),
    [
        ("refine", "refine", {"refine": {"width": 4}}, r"intro\.weight is \(8, 10, 3, 3\) in the weights and \(4,"),
        ("coarse", "coarse", {"coarse": {"widths": [8, 8]}}, "do not fit"),
        ("coarse", "coarse", {"coarse": {"base": "some/base"}}, "comes with --init"),
        ("coarse", "ragnet", {}, "needs a coarse run"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(tmp_path, runs, other_store, kind, init, config, message):
    with pytest.raises(FumoError, match=message):
        train(kind, other_store, tmp_path, init=runs / init, config=config)


def test_a_refusal_to_continue_says_which_store_differs(runs, pairs_store, other_store):
    with pytest.raises(FumoError, match=r"validation store was pairs.zarr \(8 samples\) and is now other.zarr \(3"):
        train("ragnet", pairs_store, runs / "ragnet", validate=other_store)


def test_runs_are_inspected_side_by_side(runs):
    lines = [line.split() for line in fumo("inspect", runs / "coarse", runs / "ragnet").stdout.splitlines()]
    assert ["stores", *["pairs.zarr", "(8", "samples)"] * 2] in lines and ["train.batch", "2", "2"] in lines
    assert ["*", "train.learning_rate", "0.001", "0.002"] in lines
    (summary,) = json.loads(fumo("inspect", runs / "refine", "--json").stdout)
    logged = [json.loads(file.read_text())["psnr"] for file in sorted((runs / "refine/validation").glob("*.json"))]
    assert (summary["best"]["psnr"], summary["latest"]["psnr"], summary["step"]) == (max(logged), logged[-1], 6)
