import shutil

import numpy as np
import pytest
import torch
from helpers import fumo, method_on, real_data, write_lines, write_pairs, write_photos
from transformers import Dinov2Config, Dinov2Model

from fumo_priors import FumoError, inspect_store, open_store
from fumo_priors.priors.evidence import BoxQuery, Evidence
from fumo_priors.priors.intensity import boosted_patch_scores
from fumo_priors.priors.patches import logits_of, spread_over_labels
from fumo_priors.runtime import devices
from fumo_priors.scorers import choice, light
from fumo_priors.scorers.light import SHIPPED_HEAD
from fumo_priors.settings import QWEN, MapSettings, Settings, combine
from fumo_train import Remover, remove, run_demo, train


@pytest.fixture(scope="module")
def tiny_head(tmp_path_factory):
    """Settings for a head on a small random backbone."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("backbone")
    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=56)
    Dinov2Model(config).save_pretrained(folder)
    scorer = {"backbone": str(folder), "layers": [1, 2], "tokens": 48, "width": 16, "holdout": 0.25}
    return {"scorer": scorer, "train": {"learning_rate": 1e-2, "weight_decay": 0}}


def test_the_demo_runs_the_shipped_head_to_a_report(tmp_path):
    result = fumo("demo", "-o", tmp_path / "demo")
    assert f"Open the report: {tmp_path / 'demo/report.html'}" in result.stdout
    assert "before-and-after.jpg" in result.stdout and (tmp_path / "demo/before-and-after.jpg").exists()
    summary = inspect_store(tmp_path / "demo/priors.zarr")
    assert summary["complete"] == summary["samples"] == 24 and summary["scorer"]["model"] == "light"
    assert summary["agreement"]["pooled"] > summary["agreement"]["brightness"]["pooled"] + 0.2
    sample = next(iter(open_store(tmp_path / "demo/priors.zarr").values()))
    assert (sample.evidence.logits.shape, sample.boxes.shape, sample.box_status) == ((7, 7, 5), (0, 4), "not asked")


def test_the_demo_goes_on_to_train_remove_and_evaluate(tmp_path):
    result = run_demo(tmp_path / "demo", train=True, pairs=1, steps=2)
    assert result.scores["count"] == 1 and result.scores["psnr"] > 10
    assert (result.outputs / "blended/000000.compare.png").exists()


def test_the_shipped_head_is_small_and_names_no_path():
    content = SHIPPED_HEAD.read_bytes()
    assert len(content) < 2_000_000 and b'"/' not in content[:10_000]


def test_real_photos_without_reflections_score_low(tmp_path, precompute):
    def mean_intensity(role):
        store = precompute(real_data("real20") / role, tmp_path / role, model="light").store
        return inspect_store(store)["scores"]["mean_intensity"]

    assert mean_intensity("transmission_layer") <= mean_intensity("blended") / 2


def test_the_default_follows_the_hardware(monkeypatch, caplog):
    caplog.set_level("WARNING", "fumo")

    def default(gpus, photos=1000, **tables):
        monkeypatch.setattr(devices, "usable_gpus", lambda: {name: size * 2**30 for name, size in enumerate(gpus)})
        return choice.default_model(combine(Settings, tables), photos)

    assert default([23.6], photos=10**6) == default([], server={"urls": ["x"]}) == QWEN
    assert default([16, 16], vllm={"tensor_parallel_size": 2}) == QWEN and not caplog.text
    assert default([]) == default([16, 16]) == "light" and "not the paper's prior" in caplog.text
    with pytest.raises(FumoError, match="--model light"):
        default([8], photos=1001)


def test_many_photos_need_a_named_model_unless_the_store_has_one(tmp_path, store, precompute, monkeypatch):
    monkeypatch.setattr(devices, "usable_gpus", dict)
    write_photos(tmp_path, 1)
    manifest = write_lines(tmp_path / "m.jsonl", [{"mixed": "0.png", "id": n} for n in range(1001)])
    with pytest.raises(FumoError, match="1,001 photos"):
        precompute(manifest, store, model=None)
    assert not store.exists()
    precompute(tmp_path / "0.png", store)
    assert precompute(manifest, store, model=None).complete == 1001 and open_store(store).scorer.model == "brightness"


def test_a_distilled_head_reproduces_its_teacher_and_outlives_its_run(
    tmp_path, store, served, server, precompute, tiny_head
):
    server.reply = "[[0, 0, 84, 999]]"
    write_photos(tmp_path / "photos", 24, height=160, width=240)
    served(write_photos(tmp_path / "photos", 8, first=24, height=240, width=160), store)
    result = train("scorer", store, tmp_path / "head", steps=200, config=tiny_head)
    assert result.validation["teacher_correlation"] > 0.85 and not (tmp_path / "head/features").exists()

    unseen = write_photos(tmp_path / "unseen", 4, first=100, height=160, width=240)
    taught = open_store(served(unseen, tmp_path / "teacher.zarr").store)
    learned = open_store(precompute(unseen, tmp_path / "student.zarr", model=tmp_path / "head").store)
    boosted = np.array([boosted_patch_scores(sample.evidence, taught.maps) for sample in taught.values()])
    raw, ours = (np.array([sample.scores for sample in one.values()]) for one in (taught, learned))
    assert np.abs(ours - boosted).mean() < min(0.2, np.abs(ours - raw).mean())

    shutil.rmtree(tmp_path / "head")
    assert precompute(write_photos(unseen, 1), tmp_path / "student.zarr", model=None).scored == 1


def test_a_head_learns_from_the_truth_and_goes_with_a_run(tmp_path, store, precompute, train_tiny, tiny_head):
    precompute(pairs := write_pairs(tmp_path / "pairs", 32, height=160, width=240), store, size=48)
    figures = train("scorer", store, tmp_path / "head", steps=200, config=tiny_head).validation
    assert figures["agreement"] > figures["brightness_agreement"]

    precompute(pairs, tmp_path / "light.zarr", model=tmp_path / "head/best.safetensors", size=48)
    with pytest.raises(FumoError, match="--allow-light"):
        train_tiny("coarse", tmp_path / "run", priors=tmp_path / "light.zarr", preset="paper")
    train_tiny("coarse", tmp_path / "run", priors=tmp_path / "light.zarr")
    for folder in ("head", "light.zarr"):
        shutil.rmtree(tmp_path / folder)
    assert remove(pairs / "blended/0.png", tmp_path / "run", tmp_path / "out").made == 1
    assert Remover(tmp_path / "run")(pairs / "blended/0.png").shape == (160, 240, 3)


def test_a_store_keeps_its_head_when_fumo_ships_another(tmp_path, store, precompute, tiny_head, monkeypatch):
    pairs = write_pairs(tmp_path / "pairs", 4)
    train("scorer", precompute(pairs, tmp_path / "b.zarr").store, tmp_path / "head", steps=2, config=tiny_head)
    with monkeypatch.context() as patch:
        patch.setattr(light, "SHIPPED_HEAD", tmp_path / "head/latest.safetensors")
        precompute(pairs, store, model="light")
        precompute(write_pairs(pairs, 5), tmp_path / "whole.zarr", model="light")
    assert precompute(pairs, store, model="light").scored == 1
    ours, whole = (open_store(one)["blended/4.png"].scores for one in (store, tmp_path / "whole.zarr"))
    np.testing.assert_allclose(ours, whole, atol=1e-3)


def test_held_out_lessons_come_from_other_scenes(tmp_path, store, precompute):
    write_photos(tmp_path, 12)
    precompute(write_lines(tmp_path / "m.jsonl", [{"mixed": f"{n}.png", "group": n % 4} for n in range(12)]), store)
    method = method_on(store, "scorer", {"scorer": {"teacher": "evidence", "holdout": 0.25}})
    training, held_out = ({one.sample().group for one in part} for part in (method.photos, method.validation_photos))
    assert (len(training), len(held_out), training & held_out) == (3, 1, set())


def test_the_teachers_boost_counts_by_area():
    logits = logits_of(spread_over_labels(np.array([[2.0, 2.0]])))
    evidence = Evidence((80, 120), 80, logits, BoxQuery((80, 120), (80, 120), "[[60, 0, 120, 40]]"))
    np.testing.assert_allclose(boosted_patch_scores(evidence, MapSettings()), [[2 + 1 / 8, 2.5]], atol=1e-5)


@pytest.mark.parametrize("swiglu", [False, True])
def test_our_dinov2_gives_what_transformers_does(tmp_path, swiglu):
    from fumo_priors.scorers.light.dinov2 import Dinov2

    sizes = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 70}
    theirs = Dinov2Model(Dinov2Config(**sizes, use_swiglu_ffn=swiglu))
    for parameter in theirs.parameters():  # Or the biases would be zero, and the scales all alike.
        parameter.data.normal_(0, 0.3)
    theirs.eval().save_pretrained(tmp_path)
    for shape in ((70, 70), (42, 98)):
        images = torch.randn(2, 3, *shape)
        expected = theirs(images, output_hidden_states=True).hidden_states[1:3]
        torch.testing.assert_close(
            Dinov2(tmp_path, 2, torch.device("cpu"))(images), list(expected), atol=1e-4, rtol=1e-4
        )
