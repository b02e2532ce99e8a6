import math

import pytest
import torch
from helpers import method_on, photo, write_pairs
from random_diffusion import save_random_vgg
from safetensors.torch import load_file
from torchvision.models import vgg

from fumo_priors import FumoError
from fumo_train import Remover, train
from fumo_train.data.loader import collate
from fumo_train.methods.cells import spread, summarise
from fumo_train.methods.losses import decibels
from fumo_train.methods.ragnet.losses import Perceptual, exclusion, mask_loss
from fumo_train.methods.ragnet.network import PartialConv
from fumo_train.methods.ragnet.small import fitting_cell, unveiled
from fumo_train.methods.registry import find_method
from fumo_train.training import loop
from fumo_train.training.stepper import Stepper


def objective_on(store, *layers):
    method = method_on(store, "ragnet", *layers, {"data": {"crop": 32}})
    method.network = method.build()
    method.prepare(None)
    examples = sorted(map(method.example, range(8)), key=lambda example: example["has_reflection"])
    batch = collate([examples[0], examples[-1]])
    assert batch["has_reflection"].tolist() == [0, 1]
    return method, batch


def test_partial_convolution():
    layer, features = PartialConv(4, 3), torch.randn(2, 4, 8, 9)
    inner = (..., slice(1, -1), slice(1, -1))
    for level in (1.0, 0.25):
        torch.testing.assert_close(
            layer.masked(features, torch.full_like(features, level))[inner], layer(features)[inner]
        )
    torch.testing.assert_close(layer.masked(features, 0 * features), layer(0 * features))


def test_the_mask_loss_by_hand():
    reflection = torch.full((1, 3, 4, 4), 0.1)
    reflection[..., 0, 0], reflection[..., 3, 1:] = 0.9, 0  # One heavy pixel and three weak ones.
    masks = [torch.tensor([0.2, 0.6]).view(1, 2, 1, 1).expand(1, 2, side, side) for side in (2, 4)]
    expected = (1 / 4 + 1 / 16) * 0.2 + (2 / 4 + 3 / 16) * (0.8 + 0.4) / 2
    assert mask_loss(masks, reflection).item() == pytest.approx(expected)


def test_the_exclusion_loss_by_hand():
    ramp = torch.arange(8.0).expand(1, 3, 8, 8)
    # The scene's x step doubles at each scale, α makes the reflection's twice that, and no y step exists.
    expected = sum((math.tanh(step / 2) * math.tanh(step)) ** 0.5 for step in (0.1, 0.2, 0.4)) / 6
    assert exclusion(0.1 * ramp, 0.03 * ramp).item() == pytest.approx(expected, abs=1e-4)
    assert exclusion(0.1 * ramp, 0.03 * ramp.transpose(2, 3)).item() < 2e-4


@pytest.mark.parametrize("textured", [(False, False), (True, False), (False, True)])
def test_the_losses_stay_finite_on_flat_images(textured):
    scene, reflection = ((torch.rand(1, 3, 16, 16) * one).requires_grad_() for one in textured)
    loss = exclusion(scene, reflection) + mask_loss([torch.zeros(1, 2, 8, 8)], reflection)
    loss.backward()
    assert all(value.isfinite().all() for value in (loss, scene.grad, reflection.grad))


def test_the_perceptual_loss_taps_the_second_convolution_of_each_level(tmp_path):
    file = save_random_vgg(tmp_path / "vgg.pth")
    layers = vgg.make_layers(vgg.cfgs["E"])
    layers.load_state_dict({name.removeprefix("features."): value for name, value in torch.load(file).items()})
    places = [index for index, layer in enumerate(layers) if isinstance(layer, torch.nn.Conv2d)]
    first, second = torch.rand(2, 1, 3, 32, 32)
    expected = sum(
        weight * (layers[: places[number] + 1](first) - layers[: places[number] + 1](second)).abs().mean()
        for number, weight in zip((1, 3, 5, 9, 13), (1 / 2.6, 1 / 4.8, 1 / 3.7, 1 / 5.6, 10 / 1.5), strict=True)
    )
    assert Perceptual(str(file))(first, second).item() == pytest.approx(expected.item(), rel=1e-5)
    file.write_text("not weights")
    with pytest.raises(FumoError, match="VGG-19"):
        Perceptual(str(file))


def test_each_sample_of_a_mixed_batch_counts_as_it_would_alone(pairs_store):
    objective, batch = objective_on(pairs_store, find_method("ragnet").presets["small"])
    together = objective(batch, 1)
    for index in range(2):
        alone = objective({name: value[index : index + 1] for name, value in batch.items()}, 1)
        torch.testing.assert_close(
            {name: loss[index : index + 1] for name, loss in together.items()}, alone, atol=1e-4, rtol=0
        )
    batch["reflection"][0] = 1
    assert together["mask"][0] == 0 and objective(batch, 1)["reconstruction"][0] == together["reconstruction"][0]


def test_each_player_learns_from_its_own_loss_only(pairs_store):
    objective, batch = objective_on(pairs_store, find_method("ragnet").presets["small"])
    for name, learner, other in (
        ("adversarial", objective.network, objective.discriminator),
        ("discriminator", objective.discriminator, objective.network),
    ):
        objective.zero_grad()
        objective(batch, 1)[name].sum().backward()
        assert all(one.grad is None for one in other.parameters())
        assert any(one.grad is not None and one.grad.any() for one in learner.parameters())


@pytest.mark.parametrize(("crop", "cell"), [(32, 1), (48, 1), (64, 2), (96, 2), (128, 4), (144, 1), (256, 4)])
def test_cells_shrink_to_fit_the_crop(crop, cell):
    assert fitting_cell(4, crop) == cell


def test_a_cell_summary_tells_a_veil_and_blur_apart():
    sharp = (torch.arange(8) % 2).expand(1, 3, 8, 8) / 2
    plain, veiled, blurred = (summarise(image, 4)[0, :, 0, 0] for image in (sharp, sharp + 0.25, 0 * sharp + 0.25))
    torch.testing.assert_close(plain[:9], torch.tensor([-1.0, 0, -2]).repeat_interleave(3))
    torch.testing.assert_close(veiled - plain, torch.tensor([1.0] * 9 + [0] * 2))
    assert torch.equal(blurred[:3], plain[:3]) and blurred[9] < plain[9] - 5


def test_spreading_is_bilinear_and_stays_exact_under_autocast():
    cells = torch.randn(2, 3, 5, 7)
    with torch.autocast("cpu", torch.bfloat16):
        pixels = spread(cells, 4)
    torch.testing.assert_close(pixels, torch.nn.functional.interpolate(cells, scale_factor=4, mode="bilinear"))


def test_unveiling_inverts_the_papers_blend():
    scene, dimming, veil = torch.rand(1, 3, 8, 8), *(0.3 + 0.6 * torch.rand(2, 1, 3, 1, 1))
    mixed = dimming * scene + veil - dimming * scene * veil
    losses = -torch.cat([1 - veil, dimming], dim=1).log().expand(1, 6, 2, 2)
    torch.testing.assert_close(unveiled(mixed, losses, 4), scene)
    assert torch.equal(unveiled(mixed, 0 * losses, 4), mixed)


def test_a_run_on_cells_learns_and_removes_at_any_size(tmp_path, precompute):
    store = precompute(write_pairs(tmp_path / "pairs", 8), tmp_path / "pairs.zarr", size=64).store
    config = {"train": {"batch": 4, "precision": "float32"}}
    figures = train(
        "ragnet", store, tmp_path / "run", preset="small", steps=60, validate=store, config=config, allow_overlap=True
    ).validation
    assert figures["psnr"] > figures["input_psnr"] + 1
    remover = Remover(tmp_path / "run")
    outputs = remover.restore(remover.prepare(photo(0, 64, 91), None))
    assert remover.method.network.config.cell == 2 and {one.shape[:2] for one in outputs.values()} == {(64, 91)}


def test_the_decibel_loss_follows_psnr_and_ends_at_zero():
    errors = torch.tensor([0.0, 0.1, 0.2]).view(3, 1, 1, 1).expand(3, 3, 4, 4)
    assert decibels(errors, 0 * errors).tolist() == pytest.approx([0, 30, 36.02], abs=0.01)


def test_the_discriminator_steps_half_as_often(runs):
    state = load_file(runs / "ragnet/optimiser-6.safetensors")
    assert (state["0/0/step"], state["1/0/step"]) == (6, 3)


@pytest.mark.slow
def test_the_full_size_takes_a_step(pairs_store, tmp_path):
    local = {"ragnet": {"vgg": str(save_random_vgg(tmp_path / "vgg.pth"))}}
    objective, batch = objective_on(pairs_store, find_method("ragnet").presets["paper"], local)
    assert sum(one.numel() for one in objective.network.parameters()) == pytest.approx(147e6, rel=0.01)
    watched = objective.network.reflection_encoder.levels[0][0].weight
    before = watched.detach().clone()
    losses = Stepper(objective, loop.make_accelerator()).step(1, iter([batch]))
    assert losses.keys() == {"reconstruction", "perceptual", "exclusion", "adversarial", "mask", "discriminator"}
    assert all(loss > 0 for loss in losses.values()) and not torch.equal(watched, before)
