"""Speed and quality measurements. docs/performance.md gives the commands and the current figures."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # The tests' helpers import each other by plain names.
