import os
import signal
import subprocess
import sys
from importlib.metadata import version

import cv2
import pytest
from helpers import FUMO, REPOSITORY, fumo, wait_until, write_photos, write_toml

from fumo_priors import FumoError, open_store
from fumo_priors.settings import Settings, combine, read_config


def test_help_imports_nothing_heavy():
    script = "import sys, cli\ntry: cli.main()\nfinally: print({'torch', 'numpy', 'zarr', 'dask'} & set(sys.modules))"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    assert "precompute" in output and output.endswith("set()\n")


def test_results_go_to_stdout_and_progress_to_stderr(tmp_path, store):
    result = fumo("precompute", write_photos(tmp_path / "photos", 3), "-o", store, "--model", "brightness")
    counts = "by source: photos 3; this run scored 3 and mapped 3"
    assert result.stdout == f"{store}: 3 of 3 samples complete, 0 paired ({counts})\n"
    assert "3/3 [" in result.stderr and "<00:00" in result.stderr and "photo" in result.stderr
    assert "Maps: 100% 3/3" in result.stderr and "\n\n" not in result.stderr and "|" not in result.stderr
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
        (["photos", "--size", "64", "--size=96"], "--size is given 2 times"),
        (["photos", "--add", "--replace"], "exclude each other"),
        (["photos", "--config", "deep.toml"], "nested too deeply"),
        (["photos", "--workers", "1000000"], "run.workers"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tmp_path, store, arguments, message):
    write_photos(tmp_path / "photos", 1)
    (tmp_path / "typo.toml").write_text("[maps]\ntempreature = 2\n")
    (tmp_path / "deep.toml").write_text("[maps]\nsize = " + "[" * 5000 + "]" * 5000)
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


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"scorer": {"patch_prompt": "Glare?"}}, "`patch_prompt` .* no effect"),
        ({"maps": {"boost": 2}}, "`boost` .* no effect"),
        ({"vllm": {"max_num_seqs": 2}}, "`max_num_seqs` .* no effect"),
        ({"run": {"workers": 2}}, "--workers.* no effect"),
        ({"maps": {"guide_blur": 2_000_000_001}}, "<= 10001"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(tmp_path, store, precompute, config, message):
    with pytest.raises(FumoError, match=message):
        precompute(write_photos(tmp_path / "photos", 1), store, config=config)
    assert not store.exists()


def test_a_setting_kept_from_an_earlier_run_is_announced(tmp_path, store, precompute):
    precompute(photos := write_photos(tmp_path / "photos", 1), store, config={"maps": {"temperature": 2}})
    second = write_toml(tmp_path / "c.toml", {"run": {"checkpoint_seconds": 5}})
    errors = fumo("precompute", photos, "-o", store, "--config", second).stderr
    assert "maps.size = 96, maps.temperature = 2.0, run.checkpoint_seconds = 5.0." in errors


@pytest.mark.parametrize("moment", ["images/*/zarr.json", "images/*/*-of-1"])
def test_ctrl_c_in_the_map_stage_is_quiet_and_the_job_continues(tmp_path, store, moment):
    command = ["precompute", write_photos(tmp_path / "photos", 40), "-o", store, "--model=brightness"]
    # A shell's background job would pass on that it ignores the signal.
    as_in_a_terminal = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subprocess.Popen([FUMO, *command], stderr=subprocess.PIPE, text=True, **as_in_a_terminal)
    wait_until(lambda: any(store.glob(moment)), process)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in errors and "distributed" not in errors, errors
    assert "40 of 40" in fumo(*command).stdout


def test_the_version():
    assert fumo("--version").stdout == f"fumo {version('fumo')}\n"
