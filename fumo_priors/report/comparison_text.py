"""A comparison as people read it in a terminal."""

from typing import Any

from ..runtime.progress import counted
from .text import figure

_LEGEND = (
    "Agreement is the rank correlation with the true reflection, over all cells (pooled) and within each photo.\n"
    "The last column says how far each is behind the highest pooled agreement, with a paired 95% interval."
)


def format_comparison(result: dict[str, Any]) -> str:
    chosen = f", of which a seeded sample of {result['photos']:,} is used" * (result["photos"] < result["shared"])
    blocks = [f"{counted(result['shared'], 'photo')} in common{chosen}."]
    if result["pairs"]:
        sources = result["by_source"] if len(result["by_source"]) > 1 else {}
        blocks += [_table("All", result), *(_table(name, one) for name, one in sources.items()), _LEGEND]
    alike = [
        f"  {' and '.join(one['names'])}: correlation {figure(one['correlation'])}, "
        f"intensities {one['mean_difference']:.3f} apart on average"
        for one in result["likeness"]
    ]
    differing = [f"  {one['id']}: by {one['difference']:.3f}" for one in result["differ_most"]]
    blocks += ["\n".join(["How alike they are:", *alike]), "\n".join(["Where they differ most:", *differing])]
    return "\n\n".join([*blocks, result["verdict"]])


def _table(title: str, judged: dict[str, Any]) -> str:
    leads = {
        one["other"]: f"{one['lead']:.3f}" + _bracketed(one["interval"])
        for one in judged["differences"]
        if one["lead"] is not None
    }
    rows = [(f"{title}, {counted(judged['pairs'], 'pair')}", "pooled", "within", "behind by")]
    for name, one in [*judged["agreement"].items(), ("(plain brightness)", judged["brightness"])]:
        rows.append((f"  {name}", figure(one["pooled"], 3), figure(one["within_image"], 3), leads.get(name, "")))
    width = max(len(row[0]) for row in rows)
    return "\n".join(
        f"{name:<{width}}  {pooled:>9}  {within:>9}  {lead}".rstrip() for name, pooled, within, lead in rows
    )


def _bracketed(interval: list[float] | None) -> str:
    return " [{:+.3f}, {:+.3f}]".format(*interval) if interval else ""
