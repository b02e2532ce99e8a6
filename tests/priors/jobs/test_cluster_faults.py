"""A scheduler and workers as their own processes, and a disk that fills up."""

import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from distributed import Client
from helpers import FUMO, assert_same_store, fumo, wait_until, write_pairs
from vllm_on_cpu import free_port

from fumo_priors import FumoError, inspect_store, open_store

DASK = Path(sys.executable).with_name("dask")


def test_a_worker_killed_in_mid_part_costs_nothing(tmp_path, store, precompute):
    pairs = write_pairs(tmp_path / "pairs", 24)
    precompute(pairs, tmp_path / "calm.zarr", size=768)
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        start(DASK, "scheduler", "--port", str(port), *loopback)
        workers = [start(DASK, "worker", address, "--no-nanny", "--nthreads", "1", *loopback)]
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(1, timeout=60)
        job = start(FUMO, "precompute", pairs, "-o", store, "--model", "brightness", "--scheduler", address)
        wait_until(lambda: any(not (part / "zarr.json").exists() for part in store.glob("images/*/*_*")), job)
        workers[0].kill()
        workers += [start(DASK, "worker", address, "--no-nanny", "--nthreads", "1", *loopback) for _ in range(2)]
        assert job.wait(120) == 0
    assert_same_store(store, tmp_path / "calm.zarr")


def test_a_job_that_cannot_fit_is_refused_before_scoring(tmp_path, store, served, server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(FumoError, match=r"2 samples will take about [\d.]+MB, .* has 1.00MB free"):
        served(write_pairs(tmp_path / "pairs", 2), store, size=768)
    assert server.queries == 0


def test_a_disk_that_fills_up_loses_nothing_that_was_committed(tmp_path, served, server):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        store, pairs = disk / "s.zarr", write_pairs(tmp_path / "pairs", 2)
        served(pairs, store, size=400)

        def fill_up(body):
            if not (disk / "filler").exists():
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 200_000))

        server.fault = fill_up
        command = ("precompute", write_pairs(pairs, 6), "-o", store, "--server", server.url, "--workers", 1)
        assert "No space left" in fumo(*command, status=2).stderr
        assert len(open_store(store)) == 2 and not inspect_store(store, verify=True)["damaged"]
        (disk / "filler").write_bytes(b"")
        fumo(*command)
        assert server.queries == 6 * 7
        assert_same_store(store, served(pairs, tmp_path / "calm.zarr", size=400).store)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_refused_size_leaves_the_store_as_it_was(tmp_path, store, precompute, monkeypatch):
    precompute(pairs := write_pairs(tmp_path / "pairs", 2), store)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    with pytest.raises(FumoError, match="Make room"):
        precompute(pairs, store, size=768)
    assert (len(open_store(store)), open_store(store).maps.size) == (2, 96)
