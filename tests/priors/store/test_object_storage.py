"""A store on a real S3-compatible server, on loopback."""

import json
import os
import shutil
import subprocess
import time
from contextlib import suppress

import pytest
from helpers import assert_same_store, fumo, write_pairs
from vllm_on_cpu import free_port

import fumo_priors
from fumo_priors import DamagedStore, FumoError, inspect_store, open_store

s3fs = pytest.importorskip("s3fs")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed (conda-forge has it as seaweedfs)")
    folder = tmp_path_factory.mktemp("seaweedfs")
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", f"-dir={folder}"]
    command += [f"-s3.config={folder}/s3.json", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.minFreeSpace=10MiB", *(f"-{name}={port}" for name, port in ports.items())]
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]}, cwd=folder)
        try:
            for name, value in environment.items():
                patch.setenv(name, value)
            files, deadline = s3fs.S3FileSystem(use_listings_cache=False), time.monotonic() + 90
            while not _made_bucket(files):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.5)
            yield files
        finally:
            server.kill()
            server.wait()


def _made_bucket(files):
    with suppress(Exception):
        files.makedirs("bucket", exist_ok=True)
        files.pipe("bucket/other/file", b"not a store")
        return True
    return False


def test_precompute_inspect_and_train_work_on_s3(bucket, tmp_path, store, precompute, train_tiny):
    url, pairs = "s3://bucket/sets/priors.zarr", write_pairs(tmp_path / "pairs", 4)
    fumo("precompute", pairs, "-o", url, "--model", "light", "--size", 48, "--workers", 1)
    precompute(pairs, store, model="light", size=48)
    assert_same_store(url, store)
    remote, local = (inspect_store(one, verify=True) for one in (url, store))
    assert (remote["complete"], remote["agreement"], remote["damaged"]) == (4, local["agreement"], [])
    assert remote["bytes"] == bucket.du("bucket/sets")
    assert train_tiny("coarse", tmp_path / "run", priors=url).step == 6
    assert fumo_priors.precompute(pairs, url).mapped == 0

    bucket.rm(bucket.glob("bucket/sets/priors.zarr/images/*/*/images/c.*")[0])
    with pytest.raises(DamagedStore, match="missing"):
        open_store(url)
    assert fumo_priors.precompute(pairs, url, workers=1).mapped > 0
    assert_same_store(url, store)


def test_other_prefixes_and_buckets_are_refused(bucket, tmp_path):
    pairs = write_pairs(tmp_path / "pairs", 1)
    for url, message in (("s3://bucket/other", "not a fumo store"), ("s3://absent/a.zarr", "Cannot reach")):
        with pytest.raises(FumoError, match=message):
            fumo_priors.precompute(pairs, url, model="brightness")
    assert bucket.find("bucket/other") == ["bucket/other/file"]


def test_nothing_outside_the_stores_prefix_is_listed(bucket, tmp_path, monkeypatch):
    call, prefixes = s3fs.S3FileSystem._lsdir, []

    def recorded(self, path, *arguments, **options):
        prefixes.append(path)
        return call(self, path, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_lsdir", recorded)
    fumo_priors.precompute(write_pairs(tmp_path, 1), "s3://bucket/mine/a.zarr", model="brightness", only="scores")
    assert prefixes and all(prefix.startswith("bucket/mine") for prefix in prefixes)
