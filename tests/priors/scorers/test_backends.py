"""The three backends on real libraries, with a small random Qwen2.5-VL."""

import subprocess
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import vllm_on_cpu
from helpers import FUMO, fumo, photo, save, snapshot, wait_until, write_toml
from PIL import Image
from qwen_vl_utils import process_vision_info
from transformers import AutoModelForImageTextToText, AutoProcessor

from fumo_priors import FumoError, open_store
from fumo_priors.runtime import devices
from fumo_priors.scorers.vlm import vllm_backend
from fumo_priors.scorers.vlm.backend import label_token_ids
from fumo_priors.scorers.vlm.transformers_backend import widen_head
from fumo_priors.scorers.vlm.vllm_backend import engine_options
from fumo_priors.settings import LABELS, NEW_STORE, ScorerIdentity, ScorerSettings
from fumo_priors.store.contents import Contents

SHORT_REPLIES = {"scorer": {"box_max_tokens": 12}}
SHAPES = [(120, 170), (90, 200), (140, 780), (1, 1), (180, 1010), (1400, 2000)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for seed, shape in enumerate(SHAPES):
        save(folder / f"{seed}.png", photo(seed, *shape))
    return folder


@pytest.fixture(scope="module")
def by_transformers(photos, tiny_qwen, precompute, tmp_path_factory):
    store = tmp_path_factory.mktemp("transformers")
    assert not precompute(photos, store, model=tiny_qwen, backend="transformers", config=SHORT_REPLIES).failures
    return open_store(store)


def assert_agrees(store, expected):
    store = open_store(store)
    assert store.ids == expected.ids and store.scorer_fingerprint == expected.scorer_fingerprint
    for sample_id in store.ids:
        np.testing.assert_allclose(store[sample_id].scores, expected[sample_id].scores, atol=1e-3, rtol=0)
        # Random tokens can end inside a character, which vLLM holds back and transformers shows.
        assert store[sample_id].box_reply.replace("\ufffd", "") == expected[sample_id].box_reply.replace("\ufffd", "")


def test_transformers_matches_one_plain_generate_call(by_transformers, tiny_qwen):
    assert np.concatenate([sample.scores.ravel() for sample in by_transformers.values()]).std() > 0.1
    processor = AutoProcessor.from_pretrained(tiny_qwen)
    model = AutoModelForImageTextToText.from_pretrained(tiny_qwen)
    corner = Image.fromarray(np.pad(photo(0, *SHAPES[0]), ((0, 40), (0, 70), (0, 0)), "edge")[80:, 160:])
    content = [{"type": "image", "image": corner}, {"type": "text", "text": ScorerSettings().patch_prompt}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[text], images=process_vision_info(messages)[0], return_tensors="pt")
    logits = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0][0]
    score = logits[processor.tokenizer.convert_tokens_to_ids(list(LABELS))].softmax(0) @ torch.arange(1.0, 6)
    assert by_transformers["0.png"].scores[1, 2] == pytest.approx(float(score), abs=1e-4)


def test_two_offline_vllm_engines_agree_with_transformers(
    photos, tiny_qwen, by_transformers, precompute, store, monkeypatch
):
    pytest.importorskip("vllm")
    for name, value in (
        vllm_on_cpu.ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    ).items():
        monkeypatch.setenv(name, value)
    config = tomllib.loads(vllm_on_cpu.ENGINE_CONFIG.read_text()) | SHORT_REPLIES | {"run": {"engines": 2}}
    before = set(psutil.Process().children(recursive=True))
    assert not precompute(photos, store, model=tiny_qwen, backend="vllm", config=config).failures
    assert_agrees(store, by_transformers)
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_vllm_serve_agrees_with_transformers_even_if_it_is_killed_and_restarted(
    photos, tiny_qwen, by_transformers, store, tmp_path, monkeypatch
):
    pytest.importorskip("vllm")
    key, port = "key-that-must-stay-secret", vllm_on_cpu.free_port()
    patient = {"server": {"concurrency": 4, "attempts": 200, "backoff": 0.1}, "run": {"checkpoint_seconds": 0.1}}
    config = write_toml(tmp_path / "short.toml", SHORT_REPLIES | patient)
    with vllm_on_cpu.serving(tiny_qwen, api_key=key, port=port) as url:
        command = ("precompute", photos, "-o", store, "--model", tiny_qwen, "--server", f"{url}/v1", "--config", config)
        monkeypatch.setenv("VLLM_API_KEY", "wrong-" + key)
        refused = fumo(*command, "--only", "scores", status=2)
        monkeypatch.setenv("VLLM_API_KEY", key + "\n")
        job = subprocess.Popen([FUMO, *command, "--size", "96"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        wait_until(lambda: any(store.glob("evidence/*/*/zarr.json")), job)
    assert len(Contents(store).scored) < len(SHAPES)
    with vllm_on_cpu.serving(tiny_qwen, api_key=key, port=port):
        output = job.communicate(timeout=300)[0].decode()
    assert job.returncode == 0, output
    assert "VLLM_API_KEY" in refused.stderr
    assert key not in refused.stderr + output
    assert not any(key.encode() in content for content in snapshot(store).values())
    assert_agrees(store, by_transformers)


def test_an_engine_that_cannot_start_is_reported(photos, tiny_qwen, precompute, store):
    pytest.importorskip("vllm")
    with pytest.raises(FumoError, match="no_such_option"):
        precompute(photos, store, model=tiny_qwen, backend="vllm", config={"vllm": {"no_such_option": 1}})


def test_engine_defaults_hold_the_largest_query_and_yield_to_the_config():
    identity = ScorerIdentity(ScorerSettings(**NEW_STORE), "qwen2_5_vl", from_folder=False)
    options = engine_options(identity, {"max_num_seqs": 8, "mm_processor_kwargs": {"a": 1}}, on_gpu=True)
    assert options["dtype"] == "bfloat16" and options["max_num_seqs"] == 8
    assert 2_000_000 / 28**2 + 200 + 150 < options["max_model_len"] <= 4096
    assert options["mm_processor_kwargs"].keys() == {"max_pixels", "a"}
    assert options["hf_overrides"] == {"head_dtype": "float32"}
    with pytest.raises(FumoError, match="logprobs_mode"):
        engine_options(identity, {"logprobs_mode": "processed_logprobs"}, on_gpu=True)


def test_each_engine_gets_its_own_gpus_and_none_that_is_too_small_or_old(monkeypatch):
    cards = [(24, 8), (80, 9), (4, 8), (24, 8), (32, 7), (24, 8), (24, 8)]
    properties = [
        SimpleNamespace(total_memory=size * 2**30, major=major, uuid=f"u{size}-{n}")
        for n, (size, major) in enumerate(cards)
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,2,0, MIG-x,1,4,6")
    assert devices.gpu_groups(1) == ["GPU-u24-0", "GPU-u80-1", "MIG-x", "GPU-u24-5", "GPU-u24-6"]
    assert devices.gpu_groups(2) == ["GPU-u24-0,GPU-u80-1", "MIG-x,GPU-u24-5"]


def test_label_tokens_come_from_the_rendered_template():
    def spaced(messages, add_generation_prompt):
        return [7] if add_generation_prompt else [7, 50 + LABELS.index(messages[1]["content"][0]["text"]), 9]

    assert label_token_ids(spaced) == [50, 51, 52, 53, 54]
    with pytest.raises(FumoError, match="five distinct"):
        label_token_ids(lambda messages, prompt: [7] if prompt else [7, ord(messages[1]["content"][0]["text"][0])])


def test_a_gpu_that_torch_cannot_use_is_refused_naming_the_driver(monkeypatch, photos, precompute, store, train_tiny):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for job in (lambda: precompute(photos, store, model=None), lambda: train_tiny("ragnet", store)):
        with pytest.raises(FumoError, match="NVIDIA driver"):
            job()


def test_the_float32_head_resolves_what_bfloat16_rounds_and_leaves_tied_embeddings_alone(tiny_qwen):
    model = AutoModelForImageTextToText.from_pretrained(tiny_qwen, dtype=torch.bfloat16)
    model.lm_head.weight = model.get_input_embeddings().weight
    widen_head(model)
    logits = model(torch.tensor([[5, 6, 7]])).logits
    assert (logits != logits.bfloat16()).any() and model.get_input_embeddings().weight.dtype == torch.bfloat16


def test_a_killed_front_end_is_noticed_although_it_has_forked_its_core(tmp_path, monkeypatch):
    (tmp_path / "forking_engine.py").write_text(
        "import os, sys, time\nfrom fumo_priors.scorers.vlm import vllm_engine as engine\n"
        "engine._serve = lambda *_: os.kill(os.getpid(), 9) if os.fork() else time.sleep(600)\n"
        "engine.main(engine.Connection(int(sys.argv[1])))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(vllm_backend, "vllm_engine", SimpleNamespace(__name__="forking_engine"))
    engine = vllm_backend._Engine({}, {})
    assert engine.pipe.poll(60)
    with pytest.raises(FumoError, match="its process ended"):
        engine.receive()
    engine.stop()
    Path(engine.log_path).unlink()
    others = psutil.process_iter(["cmdline"])
    assert not psutil.wait_procs([one for one in others if "forking_engine" in (one.info["cmdline"] or [])], 10)[1]
