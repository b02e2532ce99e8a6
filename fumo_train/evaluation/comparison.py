"""Methods side by side on benchmarks, as the papers print them: in text, Markdown or LaTeX."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from .differences import ALL
from .metrics import INPUT, LABELS, LOWER_IS_BETTER, METRICS
from .tables import aligned, capped_notes, heading, methods_in

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", '"': "''", "`": "{`}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
_LEAD = "lead of the best (95% interval)"


class _Style(NamedTuple):
    text: Callable[[str], str]  # Makes a name mean nothing but itself.
    best: str
    other: str
    arrows: tuple[str, str]


_STYLES = {
    "text": _Style(str, "{}*", "{} ", ("↑", "↓")),
    "markdown": _Style(lambda name: re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", name), "**{}**", "{}", ("↑", "↓")),
    "latex": _Style(
        lambda name: "".join(_LATEX.get(one, one) for one in name),
        r"\textbf{{{}}}",
        "{}",
        (r"$\uparrow$", r"$\downarrow$"),
    ),
}


def as_comparison(scores: dict[str, Any], form: str = "text") -> str:
    """`scores` is what `evaluate` gives, and `form` is text, markdown or latex."""
    style = _STYLES[form]
    header, *rows = _rows(scores, style._replace(text=lambda name: style.text(" ".join(name.split()))))
    notes = [f"{heading(scores)}.", *capped_notes(scores)]
    if form == "text":
        return "\n".join([*aligned([header, *rows], left=2), "", "A star marks the best. " + notes[0], *notes[1:]])
    if form == "markdown":
        rule = ["---", "---", *["--:"] * (len(header) - 2)]
        return "\n".join([*(f"| {' | '.join(row)} |" for row in (header, rule, *rows)), "", *map(style.text, notes)])
    lines = [rf"\begin{{tabular}}{{ll{'r' * (len(header) - 2)}}}", r"\hline", " & ".join(header) + r" \\"]
    for row in rows:
        lines += [r"\hline"] * bool(row[0]) + [" & ".join(row) + r" \\"]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", *(f"% {' '.join(note.split())}" for note in notes)])


def _rows(scores: dict[str, Any], style: _Style) -> list[list[str]]:
    methods = methods_in(scores)
    first = next(iter(methods.values()))
    parts = {name: {method: one["datasets"][name] for method, one in methods.items()} for name in first["datasets"]}
    sections = [(name, name, part) for name, part in parts.items()] + [("Average", ALL, methods)] * (len(parts) > 1)
    columns = [INPUT] * bool(first[INPUT]) + list(methods)
    rivals = set(columns if len(methods) == 1 else methods)  # A lone method is measured against the input.
    rows = [["dataset", "metric", *map(style.text, columns), *[style.text(_LEAD)] * (len(rivals) > 1)]]
    for title, dataset, part in sections:
        some = next(iter(part.values()))
        label = style.text(f"{title} ({some['count']:,})")
        for metric in (name for name in METRICS if name in some):
            values = {name: some[INPUT][metric] if name == INPUT else part[name][metric] for name in columns}
            shown = {name: f"{value:.{METRICS[metric]}f}" for name, value in values.items()}
            best = (min if metric in LOWER_IS_BETTER else max)(float(shown[name]) for name in rivals)
            is_best = {name: len(rivals) > 1 and name in rivals and float(shown[name]) == best for name in columns}
            cells = [(style.best if is_best[name] else style.other).format(shown[name]) for name in columns]
            # They are sorted, so the first between two rivals is that of the best and the next.
            leads = [
                _lead(one, METRICS[metric], style)
                for one in scores["differences"]
                if (one["dataset"], one["metric"]) == (dataset, metric) and {one["better"], one["worse"]} <= rivals
            ]
            lead = (leads[:1] or [""]) if len(rivals) > 1 else []
            rows.append([label, LABELS[metric] + style.arrows[metric in LOWER_IS_BETTER], *cells, *lead])
            label = ""
    return rows


def _lead(one: dict[str, Any], digits: int, style: _Style) -> str:
    interval = "one scene" if one["low"] is None else f"{one['low']:+.{digits}f} to {one['high']:+.{digits}f}"
    return style.text(f"{one['difference']:+.{digits}f} ({interval}) on {one['worse']}")
