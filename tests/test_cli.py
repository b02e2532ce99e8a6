import subprocess
import sys

import cv2
import pytest
from helpers import REPOSITORY, fumo, write_photos

from fumo_priors import FumoError, open_store
from fumo_priors.settings import Settings, combine, read_config


def test_help_imports_nothing_heavy():
    script = "import sys, cli\ntry: cli.main()\nfinally: print({'torch', 'numpy', 'zarr', 'dask'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert "precompute" in output and output.endswith("set()\n")


def test_results_go_to_stdout_and_progress_to_stderr(tmp_path, store):
    result = fumo("precompute", write_photos(tmp_path / "photos", 3), "-o", store, "--model", "brightness")
    assert result.stdout == f"{store}: 3 of 3 samples complete (this run scored 3 and mapped 3)\n"
    assert "3/3 [" in result.stderr and "<00:00" in result.stderr and "photo" in result.stderr
    assert open_store(store)["0.png"].mixed.shape == (768, 1088, 3)


def test_a_script_needs_no_main_guard(tmp_path):
    write_photos(tmp_path / "photos", 2)
    (tmp_path / "job.py").write_text(
        "import os, fumo_priors\nbefore = dict(os.environ)\n"
        "print(fumo_priors.precompute('photos', 's.zarr', model='brightness').complete)\n"
        "print(os.environ.get('OMP_NUM_THREADS') == before.get('OMP_NUM_THREADS'))"
    )
    result = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr) == ("2\nTrue\n", "")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: No such file"),
        (["photos", "--size", "big"], "maps.size"),
        (["photos", "--size", "0"], "maps.size"),
        (["photos", "--shard", "3/2"], "--shard"),
        (["photos", "--backend", "server"], "--server URL"),
        (["photos", "--config", "absent.toml"], "absent.toml"),
        (["photos", "--config", "typo.toml"], "`tempreature`"),
        (["photos", "--config", "photos/0.png"], "not TOML"),
        (["photos", "--model", "photos"], "not a model"),
        (["typo.toml"], "not a folder, a manifest"),
        (["--mixed", "photos"], "go together"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, store, arguments, message):
    write_photos(tmp_path / "photos", 1)
    (tmp_path / "typo.toml").write_text("[maps]\ntempreature = 2\n")
    result = fumo("precompute", *arguments, "-o", store, status=2, cwd=tmp_path)
    assert message in result.stderr and not result.stdout and not store.exists()


def test_an_overwritten_opencv_is_reported_before_any_scoring(tmp_path, store, served, server, monkeypatch):
    monkeypatch.delattr(cv2.ximgproc, "guidedFilter")
    with pytest.raises(FumoError, match="pip install --force-reinstall --no-deps opencv-contrib-python-headless"):
        served(write_photos(tmp_path / "photos", 1), store)
    assert server.queries == 0


def test_the_example_settings_are_the_defaults(tmp_path):
    text = (REPOSITORY / "manifests/precompute.toml").read_text()
    (tmp_path / "notepad.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert combine(Settings, read_config(tmp_path / "notepad.toml")) == Settings()
