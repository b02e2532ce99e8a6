import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_gpu_benchmark_runs_in_its_tiny_mode():
    # Compiling for a CPU takes minutes, and the training tests trace these steps.
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], env=environment, text=True)
    for kind in ("coarse", "refine"):
        assert len(re.findall(rf"^{kind}, batch .*: [\d.]+ s", output, re.MULTILINE)) == 8
        assert f"{kind}, baseline in float32" in output
