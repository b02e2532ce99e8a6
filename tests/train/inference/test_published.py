"""The authors' published weights, against what their own code gives for random ones in the same layouts."""

import os
import shutil

import numpy as np
import pytest
import torch
from helpers import cache_on_hub, fumo, photo, save, write_photos
from random_published import PUBLISHED, save_ragnet
from safetensors.torch import load_file, save_file

from fumo_priors import FumoError, open_store
from fumo_priors.images.pixels import read_image
from fumo_priors.runtime import devices
from fumo_priors.scorers.light import SHIPPED_HEAD
from fumo_train import Remover, evaluate, inspect_runs, remove, train
from fumo_train.inference.restore import restore
from fumo_train.runs.weights import open_weights

FUMO = PUBLISHED / "fumo"
WEIGHTS = FUMO / "weights"
BARELY = {"train": {"learning_rate": 1e-9, "steps": 1, "examples": 1}, "data": {"crop": 128}}


@pytest.fixture(scope="module")
def imported(precompute, tmp_path_factory):
    return precompute(
        FUMO / "photos.jsonl", tmp_path_factory.mktemp("imported"), import_priors=True, size="native"
    ).store


@pytest.fixture(scope="module")
def ragnet(tmp_path_factory):
    return save_ragnet(tmp_path_factory.mktemp("ragnet") / "pretrain.pth")


@pytest.fixture(scope="module")
def larger_store(precompute, pairs_store, tmp_path_factory):
    return precompute(pairs_store.parent / "pairs", tmp_path_factory.mktemp("larger"), size=128).store


def gap(file, expected):
    return np.abs(read_image(file) - read_image(expected).astype(int))


def test_both_stages_give_the_authors_results(tmp_path, imported):
    command = ["remove", FUMO / "photos", "-o", tmp_path, "--model", WEIGHTS, "--priors", imported, "--coarse"]
    assert "as its authors published it" in fumo(*command, "--size", "published", "--precision", "float32").stderr
    for name in ("exact", "odd"):
        assert gap(tmp_path / f"{name}.coarse.png", FUMO / f"expected/{name}_diff.png").mean() < 1
        assert gap(tmp_path / f"{name}.png", FUMO / f"expected/{name}_refine.png").mean() < 1


def test_ragnet_gives_the_authors_results(ragnet):
    remover, image = Remover(ragnet, size="published", precision="float32"), read_image(PUBLISHED / "ragnet/photo.png")
    outputs = remover.restore(remover.prepare(image, None))
    for ours, name in ((remover(image), "scene"), (255 * outputs["reflection"], "reflection")):
        assert np.abs(ours - read_image(PUBLISHED / f"ragnet/expected_{name}.png").astype(float)).max() <= 2
    assert remover(image[:37, :51]).shape == (37, 51, 3)


def test_the_result_has_the_photos_size_unless_the_published_one_is_asked_for(tmp_path):
    for role in ("blended", "transmission_layer"):
        save(tmp_path / "pairs" / role / "a.jpg", photo(0, 150, 1300))
    for size, shape in ((128, (150, 1300)), ("published", (118, 1024))):
        result = remove(tmp_path / "pairs", WEIGHTS, tmp_path / str(size), size=size, scorer="brightness")
        assert read_image(result.outputs["blended/a.jpg"]).shape[:2] == shape
    scores = evaluate([tmp_path / "128", tmp_path / "published"], tmp_path / "pairs", size="published")
    assert len(scores["methods"]) == 2


def test_their_scorer_is_qwen_with_their_boost_and_another_is_said_plainly(
    tmp_path, server, served, pairs_store, monkeypatch, caplog
):
    monkeypatch.setattr(devices, "usable_gpus", dict)
    photos = write_photos(tmp_path / "photos", 1)
    with pytest.raises(FumoError, match="--scorer light"):
        remove(photos, WEIGHTS, tmp_path / "out")
    with pytest.raises(FumoError, match=r"another scorer \(brightness\)"):
        remove(photos, WEIGHTS, tmp_path / "out", priors=pairs_store)
    assert not (tmp_path / "out").exists()

    server.reply = "[[0, 0, 100, 100], [20, 20, 100, 100]]"
    theirs = served(photos, tmp_path / "s.zarr", size=128, config={"maps": {"boost_rule": "authors"}})
    remover = Remover(WEIGHTS, size=128, server=server.url, config={"scorer": {"model": server.model}})
    prepared = remover.prepare(image := read_image(photos / "0.png"), remover.scorer.score([image])[0])
    np.testing.assert_array_equal(prepared.inputs["intensity"][..., 0], open_store(theirs.store)["0.png"].intensity)
    assert remove(photos, WEIGHTS, tmp_path / "out", priors=theirs.store, size=128).made == 1

    caplog.set_level("WARNING", "fumo")
    result = remove(photos, WEIGHTS, tmp_path / "out", scorer="light", size=128)
    assert "effect on quality is unmeasured" in caplog.text and "other priors" in result.failures["0.png"]
    assert remove(photos, WEIGHTS, tmp_path / "out", scorer="light", size=128, overwrite=True).made == 1


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("refine/nafnet_refine_final.pth", "encoders.1.0.conv3.bias"),
        ("refine/nafnet_refine_head_final.pth", "bias"),
        ("diffusion/unet/diffusion_pytorch_model.safetensors", "conv_in.bias"),
        ("diffusion/controlnet/diffusion_pytorch_model.safetensors", "conv_in.bias"),
        ("base_model/vae/diffusion_pytorch_model.safetensors", "quant_conv.bias"),
        ("base_model/text_encoder/model.safetensors", "final_layer_norm.bias"),
    ],
)
def test_a_missing_or_unknown_key_is_refused_by_name(tmp_path, file, key):
    path = shutil.copytree(WEIGHTS, tmp_path / "weights") / file
    read, write = (torch.load, torch.save) if path.suffix == ".pth" else (load_file, save_file)
    state = {name: value.clone() for name, value in read(path).items()}
    state["surplus"] = state.pop(min((name for name in state if name.endswith(key)), key=len))
    write(state, path)
    with pytest.raises(FumoError, match=f"(?s){key} is missing.*surplus is unknown"):
        open_weights(tmp_path / "weights").load()


class Malicious:
    def __reduce__(self):
        return os.mkdir, (self.place,)


def test_a_pth_file_runs_no_code_and_must_be_ragnets(tmp_path):
    (trap := Malicious()).place = str(tmp_path / "ran")
    for content, message in [
        ({"GR_state": trap}, "more than plain weights"),
        ({"weight": torch.zeros(1)}, "GR_state is missing"),
        ({"GR_state": {"upz9": torch.zeros(1)}, "GT_state": {}}, r"GR_state\.encoder\.features\.0\.bias is missing"),
    ]:
        torch.save(content, tmp_path / "a.pth")
        with pytest.raises(FumoError, match=message):
            Remover(tmp_path / "a.pth")(photo(0))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "option"), [("coarse", "init"), ("refine", "init"), ("refine", "coarse"), ("fine-decoder", "coarse")]
)
def test_training_starts_from_them(tmp_path, larger_store, kind, option):
    own = {} if kind == "coarse" else {kind: {"lpips": 0} | ({"width": 4} if kind == "refine" else {})}
    train(kind, larger_store, tmp_path, allow_light=True, config=BARELY | own, **{option: WEIGHTS})
    theirs = open_weights(WEIGHTS, kind if option == "init" else "coarse").load()
    remover = Remover(tmp_path, precision="float32")
    prepared = remover.prepare(photo(0, 128, 128), np.full((4, 4), 0.5, np.float32))
    expected = restore(theirs.eval(), prepared.inputs, "float32")["result"]
    np.testing.assert_allclose(remover.restore(prepared)["result"], expected, atol=2e-3)
    assert option != "init" or inspect_runs(tmp_path)[0]["init"]["name"] == "weights"


def test_ragnet_is_fine_tuned_from_its_file(tmp_path, pairs_store, ragnet):
    config = {"data": {"crop": 32, "short_sides": [32, 32]}, "ragnet": {"perceptual": 0}}
    train("ragnet", pairs_store, tmp_path, init=ragnet, steps=1, config=config | {"train": {"learning_rate": 1e-9}})
    ours, theirs = (Remover(one, size=32, precision="float32")(photo(0, 32, 48)) for one in (tmp_path, ragnet))
    assert np.abs(ours - theirs.astype(int)).max() <= 1


def test_the_fine_decoder_tunes_only_its_decoder_and_skips_and_needs_a_vae(tmp_path, larger_store, runs, pairs_store):
    options = {"preset": "small", "config": {"train": {"batch": 1, "gradient_checkpointing": True}}}
    for steps in (1, 2):
        train("fine-decoder", larger_store, tmp_path / "run", coarse=WEIGHTS, steps=steps, **options)
    trained = load_file(tmp_path / "run/latest.safetensors")
    assert {name.partition(".")[0] for name in trained if "prompt" not in name and "alphas" not in name} == {
        "decoder",
        "skips",
    }
    assert all(trained[f"skips.{level}.weight"].any() for level in range(4))
    assert remove(pairs_store.parent / "pairs/blended/0.png", tmp_path / "run", tmp_path / "out", coarse=True).made == 1
    with pytest.raises(FumoError, match="has none"):
        train("fine-decoder", pairs_store, tmp_path / "other", coarse=runs / "coarse", preset="small")


def test_weights_and_runs_load_from_a_hub_id(tmp_path, runs, imported):
    cache_on_hub(WEIGHTS, "LulululuDe/FUMO", tmp_path)
    cache_on_hub(runs / "refine", "someone/run", tmp_path, "optimiser-*")
    shutil.copy(SHIPPED_HEAD, (head := tmp_path / "head").mkdir() or head / "latest.safetensors")
    offline = cache_on_hub(head, "someone/head", tmp_path)
    file, options = FUMO / "photos/odd.png", {"env": offline, "cwd": tmp_path}
    fumo("remove", file, "-o", "a", "--model", "LulululuDe/FUMO", "--priors", imported, "--size", 64, **options)
    fumo("remove", file, "-o", "b", "--model", "someone/run", **options)
    np.testing.assert_array_equal(read_image(tmp_path / "b/odd.png"), Remover(runs / "refine")(file))
    assert "refine (small)" in fumo("inspect", "someone/run", **options).stdout
    fumo("precompute", file, "-o", "s.zarr", "--model", "someone/head", "--only", "maps", status=1, **options)
    assert (tmp_path / "s.zarr/scorer.safetensors").read_bytes() == SHIPPED_HEAD.read_bytes()
    for name, message in (("someone/else", "cannot be had from the Hugging Face hub"), ("a/typo", "does not exist")):
        assert message in fumo("remove", file, "-o", "c", "--model", name, status=2, **options).stderr


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    (shutil.copytree(WEIGHTS, tmp_path / "weights") / "base_model/tokenizer/tokenizer.json").unlink()
    with pytest.raises(FumoError, match="tokenizer"):
        open_weights(tmp_path / "weights").load()
