"""The real vLLM engine and server without a GPU."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import contextmanager
from pathlib import Path

import httpx

FOLDER = Path(__file__).parent
ENGINE_CONFIG = FOLDER / "engine.toml"
ENVIRONMENT = dict(re.findall(r"export (\w+)=(.*)", (FOLDER / "environment.sh").read_text())) | {
    "PYTHONPATH": str(FOLDER)
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(model, *arguments, api_key=None, port=None):
    """Run `vllm serve` on loopback, and give its address. Leaving the block kills it without warning."""
    port = port or free_port()
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--max-model-len=4096", '--limit-mm-per-prompt={"image": 1, "video": 0}']
    for name, value in tomllib.loads(ENGINE_CONFIG.read_text())["vllm"].items():
        flag = "--" + name.replace("_", "-")
        command.append(flag if value is True else f"{flag}={value if isinstance(value, str) else json.dumps(value)}")
    environment = os.environ | ENVIRONMENT | ({"VLLM_API_KEY": api_key} if api_key else {})
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*command, *arguments], env=environment, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + 400
            while not _is_healthy(url):
                assert process.poll() is None and time.monotonic() < deadline, Path(log.name).read_text()
                time.sleep(0.5)
            yield url
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait(60)


def _is_healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
