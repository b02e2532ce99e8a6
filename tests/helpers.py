"""Photos, datasets and commands for the tests."""

import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from PIL import Image
from vllm_on_cpu import free_port

from fumo_priors import open_store
from fumo_priors.settings import combine
from fumo_train.settings import settings_type

FUMO = str(Path(sys.executable).with_name("fumo"))
REPOSITORY = Path(__file__).parents[1]
_TINY_TRAINING = {
    "train": {"steps": 6, "batch": 2, "validate_every": 3, "validate_samples": 2},
    "data": {"crop": 32},
    "coarse": {"widths": [8, 16], "timesteps": 1000, "zero_input": 0.3},
    "refine": {"width": 8, "encoder_blocks": [1, 1], "decoder_blocks": [1, 1]},
    "ragnet": {"widths": [4, 4, 8, 8, 8]},
}
HUB_COMMIT = "a1" * 20
_SCENES = ("astronaut", "coffee", "chelsea", "rocket")


def tiny_settings(kind, config=None, has_base=False):
    """The smallest model of this kind, with `config` on top."""
    config = config or {}
    tables = {name: _TINY_TRAINING.get(name, {}) | config.get(name, {}) for name in ("train", "data", kind, *config)}
    if has_base and kind == "coarse":
        del tables["coarse"]["widths"]
    return tables


def method_on(store, kind, *tables):
    """A method with these settings that has opened the store, and has no network yet."""
    from fumo_train.methods.registry import find_method

    method_type = find_method(kind)
    method = method_type(combine(settings_type(kind, method_type.Settings), *tables))
    method.open([open_store(store)], None)
    return method


def real_data(name):
    folder = REPOSITORY.parent / "shared" / "data" / name
    if not folder.exists():
        pytest.skip(f"the benchmark photos ({name}) are not beside this checkout")
    return folder


@functools.cache
def _scene(number):
    return Image.fromarray(getattr(skimage.data, _SCENES[number % len(_SCENES)])())


def photo(seed, height=120, width=170):
    """A different piece of a real photo for each seed."""
    scene, rng = _scene(seed), np.random.default_rng(seed)
    left, top, right, bottom = rng.uniform(0, 0.3, 4)
    box = (left * scene.width, top * scene.height, (1 - right) * scene.width, (1 - bottom) * scene.height)
    return np.array(scene.resize((width, height), Image.Resampling.BICUBIC, box))


def with_glare(image, seed):
    height, width = image.shape[:2]
    y, x = np.random.default_rng(seed).uniform(0, 1, 2)
    glare = 150 * np.exp(-8 * ((np.arange(height)[:, None] / height - y) ** 2 + (np.arange(width) / width - x) ** 2))
    return np.clip(image + glare[..., None], 0, 255).astype(np.uint8)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def write_photos(folder, count, first=0, **size):
    for seed in range(first, first + count):
        save(folder / f"{seed}.png", photo(seed, **size))
    return folder


def write_pairs(folder, count, first=0, **size):
    for seed in range(first, first + count):
        save(folder / "transmission_layer" / f"{seed}.png", photo(seed, **size))
        save(folder / "blended" / f"{seed}.png", with_glare(photo(seed, **size), seed))
    return folder


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fumo(*arguments, status=0, **options):
    """Run the installed command, and check its exit status and that it shows no traceback."""
    result = subprocess.run([FUMO, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stdout + result.stderr
    return result


def doc_commands(page):
    """The arguments of each `fumo` line in a page's shell blocks."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    return [shlex.split(line, comments=True)[1:] for line in blocks.splitlines() if line.startswith("fumo ")]


def cache_on_hub(folder, name, home, *left_out):
    """Put a folder into a hub cache in `home`, as if it had been downloaded. Gives the environment that uses it."""
    cached = home / "hub" / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, cached / "snapshots" / HUB_COMMIT, ignore=shutil.ignore_patterns(*left_out))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(HUB_COMMIT)
    return os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home / "hub")}


def launch_two(*arguments):
    """Run the command on two processes, and give what they print."""
    command = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}", "--no-python", FUMO, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def before_step(monkeypatch, number, action):
    from fumo_train.training.stepper import Stepper

    step = Stepper.step

    def patched(self, current, passes):
        if current == number:
            action(self)
        return step(self, current, passes)

    monkeypatch.setattr(Stepper, "step", patched)


def write_toml(path, tables):
    lines = [
        line
        for name, table in tables.items()
        for line in (f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items()))
    ]
    path.write_text("\n".join(lines))
    return path


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_sample(one, other):
    for name in ("mixed", "target", "reflection", "intensity", "residual", "scores", "boxes"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name), err_msg=f"{one.id}: {name}")


def assert_same_store(first, second):
    first, second = open_store(first), open_store(second)
    assert first.ids == second.ids and first.ids
    for sample_id in first.ids:
        assert_same_sample(first[sample_id], second[sample_id])
