"""Messages and progress bars. Both go to stderr, and show when the `fumo` logger is at INFO."""

import logging
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

log = logging.getLogger("fumo")
_COUNTS = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class _Lines:
    """Turns a bar's redraws into plain lines, for a log file."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


def progress_bar(
    label: str, total: int | None = None, unit: str = "photo", over: Iterable[Any] | None = None, done: int = 0
) -> tqdm:
    on_terminal = sys.stderr.isatty()
    plain: dict[str, Any] = {"file": _Lines(), "bar_format": "{desc}: {percentage:.0f}% " + _COUNTS, "position": 0}
    return tqdm(
        over,
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        disable=not log.isEnabledFor(logging.INFO) or total == 0,
        mininterval=0.2 if on_terminal else 30,
        smoothing=0.05,  # Results arrive in bursts.
        **{"dynamic_ncols": True} if on_terminal else plain,
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(lines: Sequence[str], limit: int = 20) -> str:
    """An indented list that ends by saying how many lines it left out."""
    rest = [f"... and {len(lines) - limit:,} more"] if len(lines) > limit else []
    return "\n".join(f"  {line}" for line in [*lines[:limit], *rest])


def human_bytes(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))
