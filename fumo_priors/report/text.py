"""The summary as people read it in a terminal."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.progress import counted, first_few, human_bytes
from ..store.contents import REPAIR
from .flags import KINDS

_BARS = " ▁▂▃▄▅▆▇█"


def overview(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """(heading, text) lines, which the HTML report shows too."""
    scorer, maps = summary["scorer"], summary["maps"]
    coverage = "{complete:,} of {samples:,} complete, {failed:,} failed, {pending:,} pending; {pairs:,} paired"
    settings = ", ".join(f"{name} {value}" for name, value in maps.items() if name != "fingerprint")
    revision = f" at {scorer['revision'][:12]}" if scorer["revision"] else ""
    lines = [
        ("Samples", coverage.format(**summary)),
        ("Scorer", f"{scorer['model']}{revision} (fingerprint {scorer['fingerprint']})"),
        ("Maps", f"{settings} (fingerprint {maps['fingerprint']})"),
        ("On disk", human_bytes(summary["bytes"])),
    ]
    if summary["repeats"]:
        lines.insert(1, ("", f"{summary['repeats']:,} more in its sources only repeat these, and are not listed"))
    if size := summary["prunable_bytes"]:
        lines.append(("", f"`fumo prune` would free about {human_bytes(size)} of old maps and unlisted samples"))
    if extra := summary["extra"]:
        lines.append(("Extra", ", ".join(f"{name} for {counted(count, 'sample')}" for name, count in extra.items())))
    if scores := summary["scores"]:
        lines.append(
            ("Scores", "{min:.2f} to {max:.2f}, mean {mean:.2f}; mean intensity {mean_intensity:.3f}".format(**scores))
        )
        lines.append(("Boxes", ", ".join(f"{status}: {count:,}" for status, count in summary["boxes"].items())))
    if share := summary["label_share"]:
        text = "{mean:.1%} of the model's probability fell on the five labels (lowest patch {min:.1%})"
        lines.append(("Labels", text.format(**share)))
    if agreement := summary["agreement"]:
        lines.append(("Agreement", f"{_correlations(agreement)} with the true reflection"))
        lines.append(("", f"{_correlations(agreement['brightness'])} for plain brightness, the level to beat"))
        for name, one in agreement["by_source"].items() if len(summary["sources"]) > 1 else ():
            level = figure(one["brightness"]["pooled"])
            lines.append(("", f"{name}, {counted(one['pairs'], 'pair')}: {_correlations(one)} (brightness {level})"))
    if count := summary["unchecked"]:
        text = "from store format 1 are checked only for shifts and copies; --verify and `fumo curate` check the rest"
        lines.append(("Unchecked", f"{counted(count, 'pair')} {text}"))
    return lines


class Finding(NamedTuple):
    kind: str
    headline: str
    advice: str
    cases: list[tuple[str, str]]  # An id, if it is about a sample, and what is wrong.


def findings(summary: dict[str, Any]) -> list[Finding]:
    """What needs attention."""
    failed = [(one["id"], one["cause"]) for one in summary["failures"]]
    sections = [
        ("damaged", "damaged part", "", REPAIR, [("", text) for text in summary["damaged"]]),
        ("failed", "failed sample", "", "Mend their files and precompute again, or drop them.", failed),
    ]
    for name, kind in KINDS.items():
        cases = [(one["id"], one["why"]) for one in summary["flags"] if one["kind"] == name]
        sections.append((name, kind.noun, f" {kind.rest}".rstrip(), kind.advice, cases))
    return [
        Finding(kind, counted(len(cases), noun) + rest, advice, cases)
        for kind, noun, rest, advice, cases in sections
        if cases
    ]


def curate_command(summary: dict[str, Any]) -> str:
    against = ["--against", _as_typed(summary["against"])] if "against" in summary else []
    return shlex.join(["fumo", "curate", _as_typed(summary["store"]), "-o", "curated.jsonl", *against])


def _as_typed(store: str) -> str:
    """Its path from the current folder, for a command to paste."""
    return str(Path(store).relative_to(Path.cwd())) if Path(store).is_relative_to(Path.cwd()) else store


def format_summary(summary: dict[str, Any]) -> str:
    rows = [("Store", summary["store"]), *overview(summary)]
    if scores := summary["scores"]:
        counts = scores["histogram"]
        bars = "".join(_BARS[-(-count * 8 // max(counts))] for count in counts)
        rows.insert([heading for heading, _ in rows].index("Scores") + 1, ("", f"1 |{bars}| 5"))
    if summary["verified"] and not summary["damaged"]:
        rows.append(("Verified", "every checksum matches"))
    if summary.get("overlap") == []:
        rows.append(("Overlap", f"none with {summary['against']}"))
    blocks = ["\n".join(f"{heading:<11}{text}" for heading, text in rows), summary["verdict"]["text"]]
    for finding in findings(summary):
        cases = [f"{name}: {why}" if name else why for name, why in finding.cases]
        blocks.append(f"{finding.headline}. {finding.advice}\n{first_few(cases)}")
    if summary["flags"]:
        blocks.append(f"To list the samples without the flagged ones:\n  {curate_command(summary)}")
    return "\n\n".join(blocks + [_format_sample(sample) for sample in summary.get("details", [])])


def _correlations(agreement: dict[str, float | None]) -> str:
    return f"{figure(agreement['pooled'])} pooled, {figure(agreement['within_image'])} within images"


def figure(value: float | None, places: int = 2) -> str:
    return "undefined" if value is None else f"{value:.{places}f}"


def _format_sample(sample: dict[str, Any]) -> str:
    width, height = sample["source_size"]
    lines = [
        f"{width}×{height}, mean intensity {sample['intensity']:.3f}, agreement {figure(sample['agreement'])}",
        f"from {sample['source']}" + ", with no reflection" * (sample["has_reflection"] is False),
        *sample["flags"],
        *("{name}: {type}, from {low:g} to {high:g}".format(name=name, **one) for name, one in sample["extra"].items()),
        f"scores of its {sample['patch']}-pixel patches:",
        *("  " + " ".join(f"{score:.2f}" for score in row) for row in sample["scores"]),
        f"boxes: {sample['box_status']} {sample['boxes'] or ''}".strip(),
    ]
    if sample["box_reply"] is not None:
        lines.append(f"reply: {sample['box_reply']!r}")
    return "\n  ".join([sample["id"], *lines])
