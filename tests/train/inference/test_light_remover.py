"""The remover that ships with fumo."""

import cv2
import numpy as np
import pytest
import skimage.data
import torch
from helpers import fumo, photo, real_data, save, write_photos
from PIL import Image, ImageCms
from skimage.metrics import peak_signal_noise_ratio as psnr

from fumo_priors import FumoError
from fumo_priors.datasets.sources import read_source
from fumo_priors.interface import open_picture, read_image
from fumo_train import Remover, inspect_runs, remove, train
from fumo_train.inference import remover as remover_module
from fumo_train.inference.full_resolution import apply_curve
from fumo_train.methods.inputs import along_curve
from fumo_train.methods.remover import LightRemover
from fumo_train.methods.remover.network import agreed


@pytest.fixture(scope="module")
def light():
    return Remover("light")


def test_the_shipped_weights_are_small_and_name_no_path():
    content = LightRemover.shipped.read_bytes()
    assert len(content) < 10**7 and b'"/' not in content[: 8 + int.from_bytes(content[:8], "little")]


@pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU changes the default.")
def test_the_command_needs_no_model_and_says_what_it_chose(tmp_path):
    result = fumo("remove", write_photos(tmp_path / "photos", 2), "-o", tmp_path / "out", "--format", "jpeg")
    assert "light remover" in result.stderr and "--model LulululuDe/FUMO" in result.stderr
    assert [Image.open(file).format for file in (tmp_path / "out").glob("*.jpg")] == ["JPEG"] * 2


def test_with_a_server_the_default_is_the_published_fumo(monkeypatch):
    asked, real = [], remover_module.open_weights
    monkeypatch.setattr(remover_module, "open_weights", lambda name: asked.append(name) or real("light"))
    with pytest.raises(FumoError, match="reads no priors"):
        Remover(server="http://127.0.0.1:1")
    assert asked == ["LulululuDe/FUMO"]


def test_a_run_that_is_named_light_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "light").mkdir()
    (tmp_path / "light/latest.safetensors").symlink_to(LightRemover.shipped)
    with pytest.raises(FumoError, match=r"Write \./light"):
        Remover("light")
    assert Remover("./light").description.kind == "remover"


def test_it_helps_real_photos_and_harms_at_most_one_in_ten(light):
    pairs = [map(read_image, (one.mixed, one.target)) for one in read_source(real_data("real89"), "all").entries]
    gains = np.array([psnr(target, light(mixed)) - psnr(target, mixed) for mixed, target in pairs])
    assert gains.mean() > 2.2 and np.mean(gains < -0.5) <= 0.1


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "rocket"])
def test_it_leaves_a_photo_without_glass_alone(light, name):
    clean = getattr(skimage.data, name)()
    assert cv2.PSNR(clean, light(clean)) > 38


def test_views_that_disagree_change_less():
    colours, darken = torch.full((1, 3, 4, 4), 0.5), torch.full((1, 9, 4, 4), -0.2)
    for share, expected in ((1, 1), (0.5, 2 / 3), (0, 0), (-1, 0)):
        torch.testing.assert_close(agreed(darken, share * darken, colours), expected * darken)


@pytest.mark.parametrize("shape", [(1, 1), (17, 300), (900, 601)])
def test_strength_scales_the_change_at_any_size(light, shape):
    image = np.ascontiguousarray(photo(0, 900, 900)[: shape[0], : shape[1]] // 2 + 80)
    none, half, whole = (light(image, strength).astype(float) for strength in (0, 0.5, 1))
    assert np.array_equal(none, image) and np.abs(half - (none + whole) / 2).max() <= 1


def test_the_curves_at_full_size_are_the_enlarged_field():
    curve = np.random.default_rng(0).normal(0, 0.1, (7, 9, 9)).astype(np.float32)
    image = photo(0, 101, 130)
    field = torch.nn.functional.interpolate(torch.tensor(curve).permute(2, 0, 1)[None], (101, 130), mode="bilinear")
    expected = along_curve(image / 255, *np.split(field[0].permute(1, 2, 0).numpy(), 3, axis=2))
    assert np.abs(apply_curve(image, curve) - 255 * expected.clip(0, 1)).max() < 0.51


def test_fine_tuning_starts_from_it(tmp_path, pairs_store, light):
    config = {"train": {"steps": 1, "batch": 1, "learning_rate": 1e-9}, "data": {"crop": 32}}
    train("remover", pairs_store, tmp_path, init="light", config=config)
    assert inspect_runs(tmp_path)[0]["init"]["name"] == "light"
    assert np.abs(Remover(tmp_path)(photo(0)) - light(photo(0)).astype(int)).max() <= 1


def test_a_jpeg_result_keeps_colour_and_date_but_no_location(tmp_path, light):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    tags, adobe = Image.Exif(), Image.Exif()
    tags[0x0112], tags[0x8769], tags[0x8825] = 6, {0x9003: "2020:01:02 03:04:05"}, {1: "N", 2: (1.0, 2.0, 3.0)}
    adobe[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    save(tmp_path / "in/a.jpg", photo(0), exif=tags, icc_profile=profile)
    save(tmp_path / "in/adobe.jpg", photo(1), exif=adobe)
    save(tmp_path / "in/clear.png", np.dstack([photo(2), photo(3)[..., 0]]))
    save(tmp_path / "in/p3.heic", photo(4), color_primaries=12, transfer_characteristics=13)

    result = remove(tmp_path / "in", light, tmp_path / "out", format="jpeg")
    assert len(result.failures) == 2 and all("--format png" in cause for cause in result.failures.values())
    made = Image.open(tmp_path / "out/a.jpg")
    assert made.info["icc_profile"] == profile and list(made.getexif()) == [0x8769]
    assert made.getexif().get_ifd(0x8769) == {0x9003: "2020:01:02 03:04:05"}
    assert psnr(np.asarray(made), light(tmp_path / "in/a.jpg")) > 35
    assert open_picture(tmp_path / "out/adobe.jpg").tags["interoperability"] == "R03"

    assert remove(tmp_path / "in", light, tmp_path / "out", format="jpeg").made == 0
    save(tmp_path / "out/a.jpg", read_image(tmp_path / "out/a.jpg") // 2)
    assert "edited" in remove(tmp_path / "in", light, tmp_path / "out", format="jpeg").failures["a.jpg"]


@pytest.mark.parametrize(
    ("shape", "working"), [((100, 1200), (288, 3456)), ((9, 2000), (15, 3456)), ((60_000, 1), (3456, 1))]
)
def test_a_strip_costs_no_more_than_a_panorama(light, shape, working):
    strip = cv2.resize(photo(0), shape[::-1])
    assert light.prepare(strip, None).working.shape[:2] == working and light(strip).shape == strip.shape
