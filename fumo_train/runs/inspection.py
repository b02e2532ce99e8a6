"""`inspect_runs`: what runs were trained on and how they did. It loads no weights and runs no method's code."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fumo_priors.interface import BEST, weights_file

from .description import describe, store_label


def inspect_runs(runs: str | Path | Sequence[str | Path]) -> list[dict[str, Any]]:
    """For each run, the record that `fumo inspect RUN... --json` prints (docs/training.md)."""
    return [_summary(run) for run in ([runs] if isinstance(runs, str | Path) else runs)]


def format_runs(runs: list[dict[str, Any]]) -> str:
    """Side by side. Among several, a star marks each setting that differs."""
    columns = [_facts(run) for run in runs]
    names = sorted(dict.fromkeys(name for column in columns for name in column), key=lambda name: name[0])
    rows = []
    for name in names:
        cells = [column.get(name, "") for column in columns]
        rows.append([("* " if name[0] == 3 and len(set(cells)) > 1 else "  ") + name[1], *cells])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _summary(run: str | Path) -> dict[str, Any]:
    description = describe(file := weights_file(run))
    logged = sorted(one for one in file.parent.glob("validation/[0-9]*.json") if int(one.stem) <= description.step)
    latest = None
    if description.validation:
        latest = {"step": description.step} | description.validation
    elif logged:
        latest = {"step": int(logged[-1].stem)} | json.loads(logged[-1].read_bytes())
    best = describe(file.with_name(BEST)) if file.with_name(BEST).exists() else None
    return {
        "run": str(run),
        "method": description.kind,
        "preset": description.preset,
        "step": description.step,
        "steps": description.loop.steps,
        "examples_per_step": description.examples_per_step,
        "stores": description.stores,
        "validation_store": description.validation_store,
        "scorer": description.scorer.settings.model,
        "size": description.maps.size,
        "init": description.init,
        "coarse_weights": description.coarse_hash,
        "skipped": description.skipped,
        "earlier_rates": description.earlier_rates,
        "latest": latest,
        "best": best and {"step": best.step} | best.validation,
        "settings": description.settings,
    }


def _facts(run: dict[str, Any]) -> dict[tuple[int, str], str]:
    """By the section and the name of each row."""
    general = {
        "run": run["run"],
        "method": f"{run['method']} ({run['preset']})",
        "step": f"{run['step']:,} of {run['steps']:,}",
        "examples a step": str(run["examples_per_step"]),
        "stores": ", ".join(map(store_label, run["stores"])),
        "validated on": run["validation_store"] and store_label(run["validation_store"]),
        "priors": f"{run['scorer']} at size {run['size']}",
        "started from": run["init"]
        and ("{name} at step {step:,}" if run["init"]["step"] else "{name}").format(**run["init"]),
        "coarse weights": run["coarse_weights"],
        "skipped steps": run["skipped"] and f"{len(run['skipped']):,}",
        "earlier rates": ", ".join(f"{rate:g} to step {step:,}" for step, rate in run["earlier_rates"]),
    }
    facts = {(0, name): text for name, text in general.items() if text}
    for section, which in enumerate(("best", "latest"), 1):
        for name, value in (run[which] or {}).items():
            facts[section, f"{which} {name}"] = f"{value:,}" if name == "step" else f"{value:.4f}"
    settings = ((f"{table}.{name}", value) for table, some in run["settings"].items() for name, value in some.items())
    return facts | {(3, name): json.dumps(value, ensure_ascii=False) for name, value in settings}
