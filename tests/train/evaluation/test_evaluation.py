import csv
import json
import re
import sys
import types

import numpy as np
import pytest
from helpers import fumo, photo, real_data, save, with_glare, write_pairs
from PIL import Image
from random_diffusion import save_random_alexnet
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from fumo_priors import FumoError
from fumo_train import evaluate
from fumo_train.evaluation.metrics import ssim


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs", 3)


@pytest.fixture
def outputs(tmp_path):
    for seed in range(3):
        save(tmp_path / f"out/{seed}.bmp", (photo(seed) * [0.99, 0.9, 0.7]).astype(np.uint8))
    return tmp_path / "out"


@pytest.mark.parametrize(("protocol", "psnr", "input_psnr"), [("rgb", 22.793, 18.884), ("per-channel", 22.947, 19.115)])
def test_the_published_values_are_reproduced(protocol, psnr, input_psnr):
    scores = evaluate(real_data("real20_ragnet_output"), real_data("real20"), protocol=protocol)
    found = (scores["psnr"], scores["ssim"], scores["input"]["psnr"], scores["input"]["ssim"])
    assert found == pytest.approx((psnr, 0.7930, input_psnr, 0.7248), abs=1e-3)


@pytest.mark.parametrize("shape", [(7, 7), (39, 2100), (700, 300)])
def test_ssim_matches_scikit_image_across_strips_and_at_the_extremes(shape):
    scene, white = photo(0, *shape), np.full((*shape, 3), 255, np.uint8)
    noise = np.random.default_rng(0).choice(np.uint8([0, 255]), scene.shape)
    for pair in ((scene, with_glare(scene, 1)), (white, white - 1), (white, noise), (noise, ~noise)):
        assert ssim(*pair) == pytest.approx(structural_similarity(*pair, channel_axis=2), abs=1e-6)


def test_the_protocols_match_scikit_image(pairs, outputs):
    images = [(photo(seed), (photo(seed) * [0.99, 0.9, 0.7]).astype(np.uint8)) for seed in range(3)]
    scores = json.loads(fumo("evaluate", outputs, "--truth", pairs, "--json").stdout)
    assert (scores["protocol"], scores["count"]) == ("rgb", 3)
    assert scores["psnr"] == pytest.approx(np.mean([peak_signal_noise_ratio(*pair) for pair in images]))
    assert scores["ssim"] == pytest.approx(np.mean([structural_similarity(*pair, channel_axis=2) for pair in images]))
    assert scores["images"][1]["input"]["psnr"] == pytest.approx(
        peak_signal_noise_ratio(photo(1), with_glare(photo(1), 1))
    )
    per_channel = np.mean([peak_signal_noise_ratio(a[..., c], b[..., c]) for a, b in images for c in range(3)])
    assert evaluate(outputs, pairs, protocol="per-channel")["psnr"] == pytest.approx(per_channel)
    for options in ({"protocol": "multiple-of-32"}, {"protocol": "per-channel", "size": 60}):
        assert 0 < abs(evaluate(outputs, pairs, **options)["psnr"] - per_channel) < 1


def test_a_missing_wrongly_sized_or_ambiguous_output_is_an_error(pairs, outputs):
    save(outputs / "1.bmp", photo(1, 96, 160))
    with pytest.raises(FumoError, match=r"blended/1.png: its output .* is 160×96, and its target 170×120"):
        evaluate(outputs, pairs)
    assert evaluate(outputs, pairs, protocol="multiple-of-32")["count"] == 3
    (outputs / "1.bmp").rename(outputs / "2.png")
    result = fumo("evaluate", outputs, "--truth", pairs, status=2)
    assert "has no 1.png" in result.stderr and "several files" in result.stderr and not result.stdout


def test_tables_go_by_image_and_dataset_and_names_stay_text(tmp_path):
    for name, count in (("=SUM(1,2)", 1), ("wild/set", 2)):
        write_pairs(tmp_path / "truth" / name, count)
        for seed in range(count):
            save(tmp_path / "out" / name / f"{seed}.png", photo(seed))
    command = ("evaluate", tmp_path / "out", "--truth", tmp_path / "truth")
    rows = list(csv.DictReader(fumo(*command, "--csv").stdout.splitlines()))
    assert [(row["level"], row["name"], row["count"]) for row in rows[2:]] == [
        ("image", "wild/set/blended/1.png", "1"),
        ("dataset", "'=SUM(1,2)", "1"),
        ("dataset", "wild/set", "2"),
        ("all", "all", "3"),
    ]
    assert {(row["protocol"], row["psnr"]) for row in rows} == {("rgb", "100.0")}
    table = fumo(*command).stdout
    assert "Protocol: rgb" in table and "input_psnr" in table and "wild/set" in table


def test_lpips_is_torchmetrics_value(pairs, outputs, tmp_path, monkeypatch):
    import torch
    from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    save_random_alexnet(tmp_path)
    images = [torch.tensor(image).permute(2, 0, 1)[None] / 255 for image in (with_glare(photo(0), 0), photo(0))]
    expected = LearnedPerceptualImagePatchSimilarity("alex", normalize=True)(*images).item()
    assert evaluate(outputs, pairs, metrics=["lpips"])["images"][0]["input"]["lpips"] == pytest.approx(expected)


def test_metrics_that_cannot_be_had_are_refused(pairs, outputs, monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    for module, message in ((None, "`metrics` extra"), (types.SimpleNamespace(create_metric=offline), "no network")):
        monkeypatch.setitem(sys.modules, "pyiqa", module)
        with pytest.raises(FumoError, match=message):
            evaluate(outputs, pairs, metrics=["musiq"])


def test_the_table_says_how_many_scores_were_capped(pairs, outputs):
    assert evaluate(outputs, pairs)["capped"] == 0
    save(outputs / "1.bmp", photo(1))
    assert "1 of the 3 PSNR scores were capped" in fumo("evaluate", outputs, "--truth", pairs).stdout
    with pytest.raises(FumoError, match="--size must be"):
        evaluate(outputs, pairs, size=100_000)


@pytest.mark.parametrize("pattern", ["{name}_output", "{name}/errnet"])
def test_other_methods_names_are_found_through_the_pattern_that_the_refusal_gives(pairs, outputs, tmp_path, pattern):
    for seed in range(3):
        save(tmp_path / "theirs" / f"{pattern.format(name=seed)}.png", Image.open(outputs / f"{seed}.bmp"))
    with pytest.raises(FumoError, match=re.escape(f"--pattern '{pattern}'")):
        evaluate(tmp_path / "theirs", pairs)
    assert evaluate(tmp_path / "theirs", pairs, pattern=f"{pattern}.png") == evaluate(outputs, pairs)
