"""The summary as people read it in a terminal."""

from typing import Any

from ..runtime.progress import counted, first_few, human_bytes
from ..settings import RunSettings
from ..store.contents import REPAIR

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
    for folder, size in summary["other_maps"].items():
        lines.append(("", f"{human_bytes(size)} of it is {folder}, from other settings; it can be deleted"))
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
    return lines


def findings(summary: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """What needs attention: (headline, the cases)."""
    found = []
    if why := summary["scores"] and summary["scores"]["uninformative"]:
        found.append((f"This scorer is uninformative here: {why}. Training will gain nothing from it.", list[str]()))
    if (share := summary["label_share"]) and share["mean"] < RunSettings().least_label_share:
        found.append(("The model would rather answer with other words than the labels, so its scores mean little.", []))
    sections = [
        ("damaged part", f". {REPAIR}", summary["damaged"]),
        ("failed sample", "", ["{id}: {cause}".format(**one) for one in summary["failures"]]),
        ("set", " of duplicates", [" = ".join(ids[:6]) + " = ..." * (len(ids) > 6) for ids in summary["duplicates"]]),
        ("shifted pair", "", ["{id}: the target is off by ({x:g}, {y:g}) px".format(**o) for o in summary["shifted"]]),
        (
            "sample",
            f" also in {summary.get('against')}",
            ["{id} = {other}".format(**o) for o in summary.get("overlap", [])],
        ),
    ]
    return found + [(counted(len(cases), noun) + rest, cases) for noun, rest, cases in sections if cases]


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
    blocks = ["\n".join(f"{heading:<11}{text}" for heading, text in rows)]
    blocks += [f"{headline}\n{first_few(cases)}".strip() for headline, cases in findings(summary)]
    return "\n\n".join(blocks + [_format_sample(sample) for sample in summary.get("details", [])])


def _correlations(agreement: dict[str, float | None]) -> str:
    return f"{_number(agreement['pooled'])} pooled, {_number(agreement['within_image'])} within images"


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.2f}"


def _format_sample(sample: dict[str, Any]) -> str:
    width, height = sample["source_size"]
    lines = [
        f"{width}×{height}, mean intensity {sample['intensity']:.3f}, agreement {_number(sample['agreement'])}",
        *sample["flags"],
        f"scores of its {sample['patch']}-pixel patches:",
        *("  " + " ".join(f"{score:.2f}" for score in row) for row in sample["scores"]),
        f"boxes: {sample['box_status']} {sample['boxes'] or ''}".strip(),
    ]
    if sample["box_reply"] is not None:
        lines.append(f"reply: {sample['box_reply']!r}")
    return "\n  ".join([sample["id"], *lines])
