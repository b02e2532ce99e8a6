import re
import shutil
import urllib.error

import pytest
import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from helpers import HUB_COMMIT, cache_on_hub, fumo, method_on, tiny_settings, write_pairs, write_toml
from random_diffusion import coarse_model, networks, save_random_alexnet, save_tiny_pipeline
from safetensors.torch import load_file
from scipy import ndimage

from fumo_priors import FumoError, open_store
from fumo_priors.priors.gate import gate
from fumo_train import Remover
from fumo_train.data.loader import collate
from fumo_train.methods.fumo.attention import UpcastingAttention
from fumo_train.methods.fumo.bases import new_coarse_model
from fumo_train.methods.fumo.coarse import CoarseSettings, beta_at
from fumo_train.methods.fumo.refine import RefineSettings
from fumo_train.methods.fumo.refiner import new_refined_model
from fumo_train.methods.inputs import model_inputs
from fumo_train.methods.losses import sobel
from fumo_train.runs.checkpoint import load_method
from fumo_train.runs.description import describe
from fumo_train.training import loop
from fumo_train.training.stepper import Stepper


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    save_tiny_pipeline(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    images = {"mixed": torch.rand(2, 3, 32, 48), "intensity": torch.rand(2, 1, 32, 48)}
    return model_inputs(images | {"residual": torch.randn(2, 3, 32, 48) / 10})


@pytest.fixture
def alexnet(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    save_random_alexnet(tmp_path / "torch")


def denoised(model, inputs, beta, **noisy):
    with torch.no_grad():
        return model.denoise(model.autoencoder.encode_mixed(inputs["mixed"]), inputs, beta, **noisy)


def test_the_forward_pass_equals_diffusers_own(pipeline, inputs):
    model = new_coarse_model(CoarseSettings(base=str(pipeline)))
    unet = UNet2DConditionModel.from_pretrained(pipeline / "unet")
    control = ControlNetModel.from_unet(unet)
    control.controlnet_down_blocks = torch.nn.ModuleList(torch.nn.Identity() for _ in control.controlnet_down_blocks)
    control.controlnet_mid_block = torch.nn.Identity()
    condition, prompt = model.autoencoder.encode_mixed(inputs["mixed"]), model.prompt.expand(2, -1, -1)

    def gated(residual):
        priors = [
            torch.nn.functional.interpolate(inputs[name], residual.shape[2:], mode="area")
            for name in ("intensity", "high_frequency")
        ]
        return residual * (1 + 0.25 * priors[0] * priors[1])

    def theirs(noisy, t):
        # A new ControlNet's pixel branch ends in zeros, so it adds nothing.
        down, middle = control(condition, t, prompt, torch.zeros(2, 3, 128, 192), return_dict=False)
        residuals = {
            "down_block_additional_residuals": list(map(gated, down)),
            "mid_block_additional_residual": gated(middle),
        }
        return unet(noisy, t, prompt, **residuals).sample

    noisy, t = torch.randn_like(condition), torch.tensor([3, 700])
    torch.testing.assert_close(denoised(model, inputs, 0.25, noisy=noisy, t=t), theirs(noisy, t), atol=1e-4, rtol=0)
    calls = []
    model.unet.mid_block.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.testing.assert_close(denoised(model, inputs, 0.25), theirs(0 * noisy, 0 * t), atol=1e-4, rtol=0)
    assert len(calls) == 1  # The frozen half runs once for each size.


def test_beta_zero_is_no_gate_and_each_ablation_ignores_the_other_prior(pipeline, inputs):
    def result(mode, beta=0.25, **changed):
        return denoised(new_coarse_model(CoarseSettings(base=str(pipeline), gate=mode)), inputs | changed, beta)

    ones = torch.ones_like(inputs["intensity"])
    assert torch.equal(result("both", beta=0), result("none")) and not torch.allclose(result("both"), result("none"))
    torch.testing.assert_close(result("intensity"), result("both", high_frequency=ones))
    torch.testing.assert_close(result("high_frequency"), result("both", intensity=ones))


def test_the_gate_and_its_views_stay_in_bounds(inputs):
    wild = torch.linspace(-3, 3, 50)
    assert gate(wild, wild[:, None], beta=0.25).aminmax() == (1, 1.25)
    magnitude = (residual := torch.randn(1, 3, 8, 8)).abs().mean(1, keepdim=True)
    views = model_inputs(inputs | {"residual": torch.cat([residual, 0 * residual])})
    torch.testing.assert_close(views["high_frequency"][:1], (magnitude / magnitude.mean()).clamp(0, 1))
    assert views["scaled_residual"][0].aminmax() == (0, 1)
    assert not views["high_frequency"][1].any() and not views["scaled_residual"][1].any()


def test_beta_waits_and_then_rises_to_its_maximum():
    betas = [beta_at(step, 1000, CoarseSettings()) for step in (1, 100, 550, 1000)]
    assert betas == pytest.approx([0, 0, 0.125, 0.25])


def test_the_loss_compares_with_the_target_noised_by_the_same_noise(pairs_store, monkeypatch):
    objective = method_on(pairs_store, "coarse", {"coarse": {"base": "none", "widths": [8]}, "data": {"crop": 16}})
    objective.network = model = objective.build()
    batch = collate([objective.example(index) for index in range(100)])
    clean, seen = model.autoencoder.encode_target(batch["target"], batch["mixed"], None), {}

    def oracle(condition, inputs, beta, noisy, t):
        last, level = model.alphas_cumprod[999], model.alphas_cumprod[t].view(-1, 1, 1, 1)
        seen.update(t=t, zeroed=~noisy.flatten(1).any(1))
        return level.sqrt() * clean + (1 - level).sqrt() * (noisy - last.sqrt() * clean) / (1 - last).sqrt()

    monkeypatch.setattr(model, "denoise", oracle)
    loss = objective(batch, 1)["latent"]
    assert loss[~seen["zeroed"]].max() < 1e-10 and 3 <= seen["zeroed"].sum() <= 20
    assert seen["t"].min() < 100 and seen["t"].max() > 900


def test_the_paper_path_trains_only_what_it_should(tmp_path, pipeline, train_tiny, pairs_store, alexnet):
    base = shutil.copytree(pipeline, tmp_path / "base")
    start = new_coarse_model(CoarseSettings(base=str(base))).state_dict()
    options = {"preset": "paper", "allow_light": True, "steps": 2}
    train_tiny("coarse", tmp_path / "coarse", base=base, **options)
    shutil.rmtree(base)
    coarse = load_method(tmp_path / "coarse/latest.safetensors").network.state_dict()
    changed = {name for name in start if not torch.equal(start[name], coarse[name])}
    assert changed == set(load_file(tmp_path / "coarse/latest.safetensors")) - {"prompt", "alphas_cumprod"}
    assert changed == {name for name in start if name.startswith(("control.", "unet.up_blocks."))}

    train_tiny("refine", tmp_path / "refine", coarse=tmp_path / "coarse", **options)
    assert describe(tmp_path / "refine/latest.safetensors").settings["refine"]["lpips"] == 0.25
    refined = load_method(tmp_path / "refine/latest.safetensors").network
    torch.testing.assert_close(refined.coarse.state_dict(), coarse, rtol=0, atol=0)
    assert refined.refiner.head.weight.any()
    image = open_store(pairs_store)["blended/0.png"].mixed[:45, :67]
    assert Remover(tmp_path / "refine")(image).shape == image.shape


def test_weights_that_cannot_be_had_stop_the_run_before_step_one(tmp_path, train_tiny, runs, monkeypatch):
    def offline(*_, **__):
        raise urllib.error.URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    for kind, options, advice in [
        ("coarse", {"base": tmp_path}, "--base FOLDER"),
        ("refine", {"coarse": runs / "coarse"}, "save it as .*torch/hub/checkpoints/alexnet"),
        ("ragnet", {}, "`vgg` under"),
    ]:
        with pytest.raises(FumoError, match=advice):
            train_tiny(kind, tmp_path / kind, preset="paper", allow_light=True, **options)
        assert not list((tmp_path / kind).glob("*.safetensors"))


def test_the_refiner_starts_as_the_coarse_result(runs, inputs):
    outputs = new_refined_model(load_method(runs / "coarse/latest.safetensors").network, RefineSettings(width=4))(
        {name: image[..., :32] for name, image in inputs.items()}
    )
    assert torch.equal(outputs["result"], outputs["coarse"])


def test_the_sobel_loss_matches_scipy():
    first, second = torch.rand(2, 1, 3, 9, 11)
    planes = (first - second)[0].numpy()
    expected = sum(abs(ndimage.sobel(plane, axis, mode="nearest")).mean() for plane in planes for axis in (0, 1)) / 3
    assert sobel(first, second).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_both_stages_take_a_step_at_full_size(tmp_path, precompute, alexnet):
    store = precompute(write_pairs(tmp_path / "pairs", 1), tmp_path / "s.zarr", size=128).store

    def step(kind, network, watched):
        method, before = method_on(store, kind, {"data": {"crop": 128}}), watched.detach().clone()
        method.network = network
        method.prepare(tmp_path)
        losses = Stepper(method, loop.make_accelerator()).step(1, iter([collate([method.example(0)])]))
        assert all(loss > 0 for loss in losses.values()) and not torch.equal(watched, before)

    coarse = coarse_model()
    assert sum(one.numel() for one in coarse.unet.parameters()) == 865_910_724
    step("coarse", coarse, coarse.control.conv_in.weight)
    refined = new_refined_model(coarse, RefineSettings())
    assert sum(one.numel() for one in refined.refiner.parameters()) == pytest.approx(68e6, rel=0.01)
    step("refine", refined, refined.refiner.head.weight)


def test_attention_keeps_large_products_apart_under_bfloat16_where_the_config_asks():
    attention = networks(full_size=False)[0].mid_block.attentions[0].transformer_blocks[0].attn1
    attention.set_processor(UpcastingAttention())
    state = torch.randn(1, 30, 16) + 300  # Large products that differ little.
    seen = {}
    attention.to_k.register_forward_hook(lambda _, __, keys: seen.update({attention.upcast_attention: keys}))
    exact = attention.to_k(state)
    for attention.upcast_attention in (True, False):
        with torch.autocast("cpu", torch.bfloat16):
            assert attention(state).dtype == torch.bfloat16
    assert torch.equal(seen[True], exact) and (seen[False] - exact).abs().max() > 0.1


def test_a_downloaded_base_loads_offline_and_its_commit_is_recorded(tmp_path, pipeline, pairs_store):
    offline = cache_on_hub(pipeline, "some/base", tmp_path)
    config = write_toml(tmp_path / "c.toml", tiny_settings("coarse", has_base=True))
    command = ["train", "coarse", "--priors", pairs_store, "-o", tmp_path / "run", "--base", "some/base", "--steps", 1]
    errors = fumo(*command, "--allow-light", "--config", config, env=offline).stderr
    assert describe(tmp_path / "run/latest.safetensors").model["base_commit"] == HUB_COMMIT
    assert re.search(r"Training on the .*, in b?float\d\d, with 4 examples a step", errors)


def test_lpips_is_the_one_of_torchmetrics(tmp_path, monkeypatch):
    from random_diffusion import save_random_alexnet

    from fumo_train.methods.losses import Lpips

    save_random_alexnet(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    lpips, pair = Lpips(), torch.rand(2, 3, 3, 64, 80)
    torch.testing.assert_close(lpips(*pair), lpips.network(*pair, normalize=True).flatten())
